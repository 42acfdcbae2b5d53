import os
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from linearbench.api import arguments
from linearbench.api.checking import Devices, Dtypes
from linearbench.api.results import Results, as_folder
from linearbench.measure.options import Options
from linearbench.results import statistics
from linearbench.results.folder import claimed
from linearbench.results.record import Record
from linearbench.running import progress as progress_bar
from linearbench.running.run_job import RunJob
from linearbench.running.supervisor import work_here
from linearbench.subjects import specs
from linearbench.subjects.discovery import Given


def run(
    *layers: Given,
    reference: Given | None = None,
    example_input: Any = None,
    preset: str = "quick",
    shapes: Iterable[tuple[int, int] | str] | tuple[int, int] | None = None,
    batch_sizes: Iterable[int] | int | None = None,
    modes: Iterable[str] | None = None,
    device: Devices | None = None,
    dtype: Dtypes | None = None,
    threads: Iterable[int] | int | None = None,
    budget: float | None = None,
    max_call: float | None = None,
    seed: int = 0,
    tf32: bool = False,
    surrogate_gradients: bool = False,
    fuse: bool = False,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Results:
    """Measure time and memory beside a reference, as `linearbench run` does. Each case is checked first.

    Args:
        layers, reference, example_input, fuse: as for `check`.
        preset: "quick", "default", "full" or "kernels". The next six replace its values, with one or several.
        shapes: (in_features, out_features) pairs.
        modes: "forward", "backward" and "forward_backward".
        budget: seconds of sampling for one case.
        max_call: a case is skipped if one call would take more seconds than this.
        out: a folder for the record and the report. With None, nothing is written.

    Returns:
        The results. After Ctrl-C they hold what was measured.

    Example:
        results = linearbench.run(MyLayer, "conv_1x1", batch_sizes=[1, 32], modes=["forward"])
        results.plot("speed")
    """
    folder = None if out is None else as_folder(out)
    chosen = arguments.flattened(layers)
    dtype = arguments.own_dtype(chosen) if dtype is None else dtype
    cases = {"shapes": shapes, "batch_sizes": batch_sizes, "modes": modes, "device": device, "dtype": dtype}
    limits = {"preset": preset, "threads": threads, "budget": budget, "max_call": max_call}
    flags = {"seed": seed, "tf32": tf32, "surrogate_gradients": surrogate_gradients, "fuse": fuse}
    with claimed(folder) if folder else nullcontext():
        with arguments.caller_unchanged():
            options, example = arguments.options(chosen, reference, example_input, **cases, **limits, **flags)
            job = RunJob(options, folder, example_input=example, command=_as_python(options))
            try:
                with progress_bar.shown(progress) as hear:
                    work_here(hear, job)
            except KeyboardInterrupt:
                if not job.record:
                    raise
                keep_what_was_measured(job.record)
        assert job.record
        results = Results(job.record)
        if folder:
            results.publish(folder)
    return results


def keep_what_was_measured(record: Record) -> None:
    """Give each unfinished case the figures that its visits allow. It stays pending, so it can be resumed."""
    for index, row in enumerate(record.rows):
        if row.status == "pending" and row.visits:
            record.append(case=index, **statistics.figures(row.visits, row.case.layer == row.case.reference))


def _as_python(options: Options) -> str:
    """The call that repeats a run, or nothing if a command would."""

    def source(spec: specs.Spec) -> str:
        return spec.name if isinstance(spec, specs.Named) else repr(specs.shareable(spec))

    if all(isinstance(spec, str) for spec in (*options.layers, options.reference)):
        return ""
    names = {"devices": "device", "dtypes": "dtype", "input_shape": "example_input"}
    given = {name: value for name, value in options.stored().items() if value and name != "layers"}
    keywords = [
        f"{names.get(name, name)}={source(options.reference) if name == 'reference' else repr(value)}"
        for name, value in given.items()
    ]
    return f"linearbench.run({', '.join([*map(source, options.layers), *keywords])})"
