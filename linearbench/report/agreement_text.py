"""Verdicts for people and for CI servers."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from xml.etree import ElementTree

from linearbench.report import note_text
from linearbench.report.blocks import Block, Table, Verbatim
from linearbench.results.case import SELF
from linearbench.results.verdicts import VERSION, Finding, Preamble, Verdict

HEADER = ("layer", "device", "dtype", "verdict", "trials", "error / bound", "repeats", "batch-invariant")
_ANSWERS = {True: "yes", False: "no", None: ""}
_OWN_CAUSE = ("uninitialised", "unregistered", "finite differences")
_TWO_D = ("values", "precision", "odd sizes", "large sizes", "signs and zeros", "magnitudes")


def report(verdicts: Sequence[Verdict], preamble: Preamble, interrupted: bool = False) -> list[Block]:
    blocks: list[Block] = []
    if examples := [[*row[:3], "yes" if row.as_published else "NO"] for row in preamble.examples]:
        caption = "The notebook's example: seed 123, 4 → 2, input [1, 2, 3, 4]"
        blocks.append(Table(caption, ("layer", "output", "first weight row", "as published"), examples, 4))
    blocks += tables(verdicts)
    if preamble.environment and not (preamble.environment.get("gpu") or preamble.asked_devices):
        blocks.append("CUDA was skipped: torch finds no GPU.")
    return [*blocks, "The check was interrupted, so it has not passed."] if interrupted else blocks


def tables(verdicts: Sequence[Verdict]) -> list[Block]:
    """The table of verdicts, and then any findings."""
    references = dict.fromkeys("a copy of itself" if v.reference == SELF else v.reference for v in verdicts)
    caption = f"Output and gradients against {' or '.join(filter(None, references))} in float64"
    found: list[Block] = [Table(caption, HEADER, rows(verdicts), left=4)] if verdicts else []
    return [*found, Verbatim(details)] if (details := explain(verdicts)) else found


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
        notes = [note for note in note_text.notes(verdict) if (verdict.layer, note, "note") not in told]
        told |= {(verdict.layer, note, "note"): verdict for note in notes}
        if not findings and not notes:
            continue
        place = f" ({verdict.dtype}, {verdict.device})" if verdict.dtype else ""
        lines += ["", f"{verdict.layer} {_state(verdict)}{place}"]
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
    if not verdict.reference:
        return "cannot be checked"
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


def as_json(verdicts: Sequence[Verdict], preamble: Preamble, strict: bool) -> str:
    document = {
        "version": VERSION,
        "passed": all(verdict.passes(strict) for verdict in verdicts),
        "strict": strict,
        "environment": preamble.environment,
        "layers": preamble.layers,
        "verdicts": [{"outcome": v.outcome, **asdict(v), "notes": note_text.notes(v)} for v in verdicts],
    }
    return json.dumps(document, indent=1) + "\n"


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
