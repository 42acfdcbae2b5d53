"""A plan from `tune`, with its evidence."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from linearbench.report.blocks import Block, Table, Verbatim
from linearbench.report.text import counted
from linearbench.results.statistics import Ratio
from linearbench.results.table import seconds, speed

if TYPE_CHECKING:
    from linearbench.tuning.confirmation import Confirmation
    from linearbench.tuning.search import Plan


def report(plan: Plan) -> list[Block]:
    return [*_shapes(plan), Verbatim("\n".join(_outcome(plan)))]


def _shapes(plan: Plan) -> list[Block]:
    """A row for each shape: the stock time, each formulation's speed-up, and what the plan chose."""
    report, users = plan.report, defaultdict(list)
    for name, sites in report.sites.items():
        for site in sites:
            users[site].append(plan.get(name, "stock"))
    keys = list(dict.fromkeys(key for timings in report.timings.values() for key in timings))
    rows = [
        [
            f"{site.shape.batch} x {site.shape.in_features} → {site.out_features}",
            *(", ".join(dict.fromkeys(users[site])), str(len(users[site]))),
            seconds(min((timing.stock_s for timing in timings.values()), default=None)),
            *(speed(timings[key].ratio.value) if key in timings else "" for key in keys),
        ]
        for (site, _), timings in report.timings.items()
    ]
    caption = "A call of the stock layer, and how many times as fast each formulation is"
    return [Table(caption, ("rows x in → out", "choice", "calls", "stock", *keys), rows, 2)] if rows else []


def _outcome(plan: Plan) -> list[str]:
    report = plan.report
    lines = [
        f"The plan replaces {len(plan)} of {counted(len(plan) + len(report.left_alone), 'Linear layer')}."
    ]
    for reason, count in Counter(report.left_alone.values()).items():
        example = next(name for name, why in report.left_alone.items() if why == reason)
        lines.append(f"  {count} left alone, such as {example or 'the model itself'}: {reason}")
    return lines + (_whole_model(report.confirmation, report.saved_s) if report.confirmation else [])


def _whole_model(whole: Confirmation, predicted_s: float) -> list[str]:
    if whole.difference is None:
        outputs = "The outputs are all zero, which is no evidence. Each shape was checked by itself."
    else:
        outputs = f"The outputs {'agree' if whole.agrees else 'DISAGREE'}: they differ by "
        outputs += f"{whole.difference:.1e}, and rounding allows {whole.allowed:.1e}."
    tuned_s = whole.stock_s * whole.ratio.value
    share = (whole.stock_s - tuned_s) / predicted_s
    return [
        outputs,
        f"Whole model: {speed_up(whole.ratio)}, from {seconds(whole.stock_s)} to {seconds(tuned_s)}.",
        f"That is {share:.0%} of the {seconds(predicted_s)} saving that the layers' figures predict.",
    ]


def speed_up(ratio: Ratio) -> str:
    interval = f"{speed(ratio.high)} to {speed(ratio.low)}"
    return f"{speed(ratio.value)} as fast (95% interval {interval})"
