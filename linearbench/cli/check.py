from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from linearbench.errors import UsageError
from linearbench.measure.options import Options, given
from linearbench.report import agreement_text
from linearbench.report.text import plain_table
from linearbench.results.case import SELF
from linearbench.results.ownership import is_foreign, scratch
from linearbench.results.verdicts import Finding, Verdict, dump
from linearbench.running import isolation
from linearbench.running.progress import progress
from linearbench.subjects import specs


def main(arguments: Namespace) -> int:
    for path in filter(None, (arguments.json, arguments.junit, arguments.plot)):
        if path.is_dir():
            raise UsageError(f"{path} is a folder: give the name of a file")
        path.parent.mkdir(parents=True, exist_ok=True)
    verdicts, facts = _collect(
        Options(**given(arguments)), bool(arguments.plot or arguments.json), arguments.timeout
    )
    reproduced = all(row[-1] == "yes" for row in facts["notebook"])
    if facts["notebook"]:
        print("The notebook's example: seed 123, 4 → 2, input [1, 2, 3, 4]")
        print(
            plain_table(("layer", "output", "first weight row", "as published"), facts["notebook"], left=4),
            end="\n\n",
        )
    references = dict.fromkeys("a copy of itself" if v.reference == SELF else v.reference for v in verdicts)
    print(f"Output and gradients against {' or '.join(references)} in float64")
    print(plain_table(agreement_text.HEADER, agreement_text.rows(verdicts), left=4))
    if details := agreement_text.explain(verdicts):
        print(f"\n{details}")
    if not facts["environment"].get("gpu") and not arguments.devices:
        print("\nCUDA was skipped: torch finds no GPU.")
    for path in _write(arguments, verdicts, facts):
        print(f"Wrote {path}")
    return 0 if reproduced and all(verdict.passes(arguments.strict) for verdict in verdicts) else 1


def _collect(options: Options, widths: bool, timeout: float) -> tuple[list[Verdict], dict[str, Any]]:
    """A layer that takes its worker down gets a verdict that says so, and a new worker does the rest."""
    verdicts: list[Verdict] = []
    facts: dict[str, Any] = {}
    with progress() as bar:
        while True:
            current, trial, done = None, "", {verdict.layer for verdict in verdicts}
            try:
                for kind, news in isolation.messages(
                    "linearbench.cli.workers:check", options, widths, done, timeout=timeout
                ):
                    if kind == "facts":
                        facts |= news
                    elif kind == "verdict":
                        verdicts.append(news)
                    else:
                        current, trial, share = news
                        if current.dtype:  # not while it loads, which may end in a one-line error
                            bar.show(f"{current.layer} {current.dtype}", share)
                return verdicts, facts
            except isolation.WorkerLost as lost:
                if current is None:
                    raise UsageError(f"the check stopped outside any layer: {lost}") from lost
                current.findings = [Finding("survival", "fail", f"{lost}, at {trial}")]
                verdicts.append(current)


def _write(arguments: Namespace, verdicts: list[Verdict], facts: dict[str, Any]) -> list[Path]:
    verdicts = [
        _shareable(verdict, [*Options(**given(arguments)).layers, arguments.reference])
        for verdict in verdicts
    ]
    if arguments.json:
        arguments.json.write_text(dump(verdicts, facts["layers"], arguments.strict, facts["environment"]))
    if arguments.junit:
        arguments.junit.write_bytes(agreement_text.junit(verdicts, arguments.strict))
    plots = _plot(arguments.plot, verdicts, facts["layers"]) if arguments.plot else []
    return [*filter(None, (arguments.json, arguments.junit)), *plots]


def _shareable(verdict: Verdict, typed: Sequence[str | None]) -> Verdict:
    """The terminal shows a rerun line with the SPECs as typed. A file gets them without their folders."""

    def cut(rerun: str) -> str:
        for spec in filter(None, typed):
            rerun = rerun.replace(repr(spec), repr(specs.shareable(spec)))
        return rerun

    return replace(verdict, findings=[replace(f, rerun=cut(f.rerun)) for f in verdict.findings])


def _plot(named: Path, verdicts: list[Verdict], layers: list[str]) -> list[Path]:
    """As PNG and SVG. Only the file that was named may replace one of the user's."""
    from linearbench.report.error_plot import draw_errors

    written = []
    with scratch(named.parent) as draft:
        draw_errors(verdicts, layers, draft / named.name)
        for path in sorted(draft.iterdir()):
            if (target := named.with_name(path.name)) != named and is_foreign(target):
                print(f"Kept {target}, which is your own file or has been edited.")
            else:
                written.append(path.replace(target))
    return written
