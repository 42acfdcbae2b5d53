"""What `compare OLD_SPEC NEW_SPEC` is to do: time two versions in turns, and check both."""

import importlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from linearbench.errors import UsageError
from linearbench.measure.options import Options
from linearbench.results import record as records
from linearbench.results.comparison import NEW, OLD
from linearbench.running.check_job import CheckJob, Trying
from linearbench.running.run_job import Gate, RunJob
from linearbench.running.supervisor import Casualty
from linearbench.subjects import specs
from linearbench.subjects.specs import Named, Spec


@dataclass
class GateJob:
    versions: tuple[Spec, ...]
    threshold: float
    timing: RunJob
    checks: CheckJob
    worker: str = "linearbench.running.gating:work"
    settles_malloc: bool = True

    @classmethod
    def of(
        cls, options: Options, threshold: float, folder: Path | None = None, example_input: Any = None
    ) -> "GateJob":
        """`options.layers` are the old and the new version."""
        if options.preset == "kernels":
            raise UsageError("the kernels preset has layers of its own: choose quick, default or full")
        old, new = (
            Named(spec.source if isinstance(spec, Named) else spec, name)
            for spec, name in zip(options.layers, (OLD, NEW), strict=True)
        )
        timed, gate = replace(options, layers=(new,), reference=old), Gate(threshold, options.reference)
        dtypes = tuple(dict.fromkeys(dtype for sweep in timed.sweeps() for dtype in sweep.dtypes))
        return cls(
            options.layers,
            threshold,
            RunJob(timed, folder, example_input=example_input, gate=gate),
            CheckJob(replace(options, layers=(old, new), dtypes=dtypes), example_input),
        )

    def note(self, news: Any) -> None:
        if isinstance(news, Casualty):
            (self.checks if isinstance(news.activity.task, Trying) else self.timing).note(news)
        else:
            self.timing.note(news)
            self.checks.note(news)


def are_layers(old: object, new: object) -> bool:
    """Whether `compare` was given two layers, and not two runs."""
    if (answer := _is_layer(old)) != _is_layer(new):
        layer, run = (old, new) if answer else (new, old)
        if isinstance(run, str) and not os.path.exists(run):  # noqa: PTH110 (Path raises if it is too long)
            return True  # a mistyped SPEC gets the message that suits it
        name = repr(layer) if isinstance(layer, str) else "one"
        raise UsageError(f"give two layers or two stored runs: {name} is a layer, and the other is not")
    return answer


def _is_layer(given: object) -> bool:
    if not isinstance(given, str):
        return callable(given)
    if os.path.isfile(os.path.expanduser(f"{given}/{records.FILE_NAME}")):  # noqa: PTH111, PTH113
        return False
    source, attribute = specs.split(given)
    if source:
        return bool(re.fullmatch(r"[\w.]+", attribute)) and not os.path.isdir(given)  # noqa: PTH112
    # Only a bare word that is no run costs the time that torch takes to load.
    return (
        attribute.isidentifier() and attribute in importlib.import_module("linearbench.layers").FORMULATIONS
    )
