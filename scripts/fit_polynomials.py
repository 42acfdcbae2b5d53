"""Write linearbench/kernels/coefficients.py: the shortest polynomials that are within half an ulp."""

from pathlib import Path

from mpmath import mp

mp.dps = 60
HEADER = '''"""Polynomials by significand bits, lowest power first. Written by scripts/fit_polynomials.py."""

# fmt: off
'''
# For each: the function, what an error in it does to the caller's result, and the interval.
FITS = {
    "EXP": (lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r), lambda bits: (-0.35, 0.351)),
    "LOG": (lambda f: (mp.log1p(f) - f) / f**2, lambda f: f**2 / mp.log1p(f), lambda bits: (-0.25, 0.501)),
    "SIN": (
        lambda s: (mp.sin(mp.sqrt(s)) - mp.sqrt(s)) / s**1.5,
        lambda s: s**1.5 / mp.sin(mp.sqrt(s)),
        lambda bits: (0, 2.56),
    ),
    "ERF": (
        lambda a: mp.log(mp.erfc(a)) / a,
        lambda a: a * mp.erfc(a) / mp.erf(a),
        lambda bits: (0, 4 if bits == 24 else 6),
    ),
}


def fit(function, weight, interval, length):
    """Lawson's reweighted least squares, toward the smallest largest error."""
    low, high = interval
    points = [low + (high - low) * (1 + mp.cospi((n + 0.5) / 120)) / 2 for n in range(120)]
    rows = [[weight(x) * x**power for power in range(length)] for x in points]
    wanted, shares = [weight(x) * function(x) for x in points], [mp.one] * len(points)
    for _ in range(5):
        roots = [mp.sqrt(share) for share in shares]
        matrix = mp.matrix([[root * cell for cell in row] for root, row in zip(roots, rows, strict=True)])
        found = mp.lu_solve(matrix, [root * value for root, value in zip(roots, wanted, strict=True)])
        errors = [abs(mp.fdot(row, found) - value) for row, value in zip(rows, wanted, strict=True)]
        shares = [share * error / max(errors) for share, error in zip(shares, errors, strict=True)]
    return [float(coefficient) for coefficient in found], max(errors)


def table(name, function, weight, interval):
    lines = [f"{name} = {{"]
    for bits, digits in ((24, 9), (53, 17)):
        fits = (fit(function, weight, interval(bits), length) for length in range(3, 40))
        texts = [f"{c:.{digits}g}," for c in next(found for found, error in fits if error < 0.6 * 2**-bits)]
        body = [" " * 8 + " ".join(texts[start : start + 4]) for start in range(0, len(texts), 4)]
        lines += [f"    {bits}: (", *body, "    ),"]
    return "\n".join([*lines, "}\n"])


if __name__ == "__main__":
    target = Path(__file__).parents[1] / "linearbench" / "kernels" / "coefficients.py"
    target.write_text(HEADER + "".join(table(name, *parts) for name, parts in FITS.items()))
