"""Two runs or two versions of a layer. Only the second needs torch."""

import os
from argparse import ArgumentTypeError
from collections.abc import Callable
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from linearbench.api.comparison import Comparison
from linearbench.api.results import Results, load
from linearbench.errors import UsageError, WrongType
from linearbench.measure import values
from linearbench.running import progress as progress_bar
from linearbench.running.gate_job import GateJob, are_layers
from linearbench.running.supervisor import work_here

Side = Results | str | os.PathLike[str] | Callable[..., Any]

_CASE_OPTIONS = (
    *("reference", "example_input", "preset", "shapes", "batch_sizes", "modes", "device", "dtype"),
    *("threads", "budget", "max_call", "seed", "tf32", "surrogate_gradients"),
)


def compare(
    old: Side, new: Side, *, threshold: float | str = 0.1, progress: bool = True, **cases: Any
) -> Comparison:
    """Has a layer become slower, larger or wrong?

    Args:
        old, new: two layers as `check` takes them, which are checked and timed in turns. Or two runs, as
            results or folders, which can show only a change larger than that between identical runs.
        threshold: the minimum effect, as 0.1 or "10%".
        cases: for two layers, `run`'s arguments from `reference` to `surrogate_gradients`.

    Returns:
        The comparison. After Ctrl-C it holds the cases that were decided, and has not passed.

    Example:
        comparison = linearbench.compare(MyLayer, MyFasterLayer, batch_sizes=[1, 32])
        assert comparison.passed, comparison
    """
    if unknown := [name for name in cases if name not in _CASE_OPTIONS]:
        raise WrongType(f"compare() got an unexpected keyword argument {unknown[0]!r}")
    share = _threshold(threshold)
    if are_layers(*(Path() if isinstance(side, Results) else side for side in (old, new))):
        return _in_turns(old, new, share, progress, {"preset": "quick"} | cases)
    if cases:
        raise UsageError(f"{min(cases)} is for two layers: stored runs have their cases already")
    before, after = (side if isinstance(side, Results) else load(side) for side in (old, new))  # type: ignore[arg-type]
    return Comparison.of_runs(before.record, after.record, share)


def _in_turns(old: Side, new: Side, threshold: float, progress: bool, cases: dict[str, Any]) -> Comparison:
    from linearbench.api import arguments

    with arguments.caller_unchanged():
        reference, example_input = cases.pop("reference", None), cases.pop("example_input", None)
        cases["dtype"] = cases.get("dtype") or arguments.own_dtype([old, new])
        options, example = arguments.options([old, new], reference, example_input, **cases)
        job = GateJob.of(options, threshold, example_input=example)
        try:
            with progress_bar.shown(progress) as hear:
                work_here(hear, job)
        except KeyboardInterrupt:
            if not job.timing.record:
                raise
            return Comparison.of_versions(job, job.timing.record, interrupted=True)
    assert job.timing.record
    return Comparison.of_versions(job, job.timing.record)


def _threshold(given: float | str) -> float:
    is_share = isinstance(given, Real) and not isinstance(given, Integral)
    if is_share and float(given) >= 1:
        raise UsageError(f'threshold: {given} could mean {given:g}% or {100 * given:g}%: write it as "10%"')
    try:
        return values.percentage(f"{100 * given:.4f}%" if is_share else str(given))
    except ArgumentTypeError as error:
        raise UsageError(f"threshold: {error}") from None
