"""Verdicts for people and for CI servers."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from linearbench.results.case import SELF
from linearbench.results.verdicts import Finding, Verdict

HEADER = ("layer", "device", "dtype", "verdict", "trials", "error / bound", "repeats", "batch-invariant")
_ANSWERS = {True: "yes", False: "no", None: ""}
_OWN_CAUSE = ("uninitialised", "unregistered", "finite differences")
_TWO_D = ("values", "precision", "odd sizes", "large sizes", "signs and zeros", "magnitudes")


def rows(verdicts: Sequence[Verdict]) -> list[list[str]]:
    return [
        [
            *(
                v.layer,
                v.device,
                v.dtype,
                v.outcome + " (inexact library)" * bool(v.having("inexact")),
                str(v.trials),
            ),
            "" if v.having("fail") else f"{v.error_over_bound:.2f}",
            *(_ANSWERS[v.repeats], _ANSWERS[v.batch_invariant]),
        ]
        for v in verdicts
    ]


def explain(verdicts: Sequence[Verdict]) -> str:
    """Each finding once, though several dtypes or properties may show it."""
    lines: list[str] = []
    told: dict[tuple[str, str, str], Verdict] = {}
    for verdict in verdicts:
        findings = verdict.having("fail") + verdict.having("limited", "inexact")
        notes = [note for note in verdict.notes if (verdict.layer, note, "note") not in told]
        told |= {(verdict.layer, note, "note"): verdict for note in notes}
        if not findings and not notes:
            continue
        lines += ["", f"{verdict.layer} {_state(verdict)} ({verdict.dtype}, {verdict.device})"]
        repeats = [f for f in findings if (verdict.layer, f.property, f.outcome) in told]
        fresh = [f for f in findings if f not in repeats]
        # A fault in the plainest trial shows in most others too.
        echoes = [
            f
            for f in fresh[1:]
            if f.outcome == "fail" and findings[0].property == "values" and f.property not in _OWN_CAUSE
        ]
        inexact = [f for f in fresh if f.outcome == "inexact"][1:]
        for finding in fresh:
            told[verdict.layer, finding.property, finding.outcome] = verdict
            lines += [] if finding in echoes + inexact else _lines(finding)
        for label, group in (("also fails", echoes), ("also inexact", inexact), ("as above", repeats)):
            lines += [f"  {label}: {', '.join(f.property for f in group)}"] if group else []
        passed = [f.property for f in verdict.having("pass", "inexact")]
        if verdict.having("fail") and passed and fresh:
            plain = "on 2-D input: " if all(name in passed for name in _TWO_D) else "in: "
            lines.append(f"  right {plain}{', '.join(passed)}")
        lines += [f"  note: {note}" for note in notes]
    return "\n".join(lines[1:])


def _state(verdict: Verdict) -> str:
    if verdict.reference == SELF:
        states = {"disagrees": "disagrees with itself", "limited": "is consistent, but limited"}
        return states.get(verdict.outcome, "is consistent")
    verb = {"disagrees": "disagrees with", "limited": "is limited beside", "agrees": "agrees with"}
    return f"{verb[verdict.outcome]} {verdict.reference}"


def _lines(finding: Finding) -> list[str]:
    lines = [f"  {finding.outcome.upper()} {finding.property}: {finding.message}"]
    lines += [f"    likely cause: {finding.cause}"] if finding.cause else []
    lines += [f"    usual cure: {finding.cure}"] if finding.cure else []
    return lines + ([f"    rerun: {finding.rerun}"] if finding.outcome == "fail" and finding.rerun else [])


def junit(verdicts: Sequence[Verdict], strict: bool) -> bytes:
    """A suite for each layer, device and dtype, and a test case for each property."""
    root = ElementTree.Element("testsuites", name="linearbench check")
    tags = {"fail": "failure", "limited": "failure" if strict else "skipped", "inexact": "system-out"}
    for verdict in verdicts:
        name = _printable(f"{verdict.layer}.{verdict.device}.{verdict.dtype}")
        kinds = [tags.get(finding.outcome) for finding in verdict.findings]
        counts = {
            "tests": len(kinds),
            "failures": kinds.count("failure"),
            "skipped": kinds.count("skipped"),
            "errors": 0,
        }
        suite = ElementTree.SubElement(
            root, "testsuite", {"name": name, **{k: str(n) for k, n in counts.items()}}
        )
        for finding, tag in zip(verdict.findings, kinds, strict=True):
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=finding.property)
            if tag:
                attributes = {} if tag == "system-out" else {"message": _printable(finding.message)}
                ElementTree.SubElement(case, tag, attributes).text = "\n".join(
                    map(_printable, _lines(finding))
                )
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)


def _printable(text: str) -> str:
    """XML has no way to write control characters, such as colour codes in an error."""
    return re.sub(r"[\x00-\x1f]", " ", text)
