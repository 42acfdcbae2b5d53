from argparse import Namespace
from pathlib import Path
from typing import Any

from linearbench import isolation
from linearbench.cli.progress import progress
from linearbench.errors import UsageError
from linearbench.measure.options import Options, given
from linearbench.report import agreement_text
from linearbench.report.text import plain_table
from linearbench.results.verdicts import Finding, Verdict, dump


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
    print(f"Output and gradients against {verdicts[0].reference} in float64")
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
    if arguments.json:
        arguments.json.write_text(dump(verdicts, facts["layers"], arguments.strict, facts["environment"]))
    if arguments.junit:
        arguments.junit.write_bytes(agreement_text.junit(verdicts, arguments.strict))
    plots = []
    if arguments.plot:
        from linearbench.report.error_plot import draw_errors

        plots = [plot.path for plot in draw_errors(verdicts, facts["layers"], arguments.plot)]
    return [*filter(None, (arguments.json, arguments.junit)), *plots]
