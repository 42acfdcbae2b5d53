from collections.abc import Sequence
from typing import Any

import torch

from linearbench.agreement.check import Check
from linearbench.api import arguments
from linearbench.api.verdicts import Verdicts
from linearbench.report.agreement_text import explain
from linearbench.results.verdicts import Verdict
from linearbench.running import progress as progress_bar
from linearbench.running.check_job import CheckJob
from linearbench.running.supervisor import work_here
from linearbench.subjects.discovery import Given

Devices = str | torch.device | Sequence[str | torch.device]
Dtypes = str | torch.dtype | Sequence[str | torch.dtype]


def check(
    *layers: Given,
    reference: Given | None = None,
    example_input: Any = None,
    device: Devices | None = None,
    dtype: Dtypes | None = None,
    strict: bool = False,
    surrogate_gradients: bool = False,
    fuse: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Verdicts:
    """Put layers through the trials of `linearbench check`.

    Args:
        layers: each a key, a SPEC, a class or factory of (in_features, out_features), or a built module,
            of which only copies are run. With none, every formulation.
        reference: another such layer, or "self". By default it is nn.Linear for a layer with one
            out x in weight and at most a bias, and "self" for any other.
        example_input: a tensor or a shape, with the batch first, for a module that does not take rows.
        device, dtype: one or several. By default every device, and the layer's own dtype and float64.
        strict: whether a limited layer fails.
        surrogate_gradients: leave out finite differences.
        fuse: add what `linearbench.layers.fuse` makes of each layer, held to the layer or to `reference`.

    Returns:
        A list with a verdict for each layer, device and dtype. After Ctrl-C it has those that were reached.

    Example:
        verdicts = linearbench.check(MyLayer, dtype="float32")
        assert verdicts.passed, verdicts
    """
    with arguments.caller_unchanged():
        job = CheckJob(
            *arguments.options(
                arguments.flattened(layers),
                reference,
                example_input,
                device=device,
                dtype=dtype,
                surrogate_gradients=surrogate_gradients,
                fuse=fuse,
                seed=seed,
            )
        )
        try:
            with progress_bar.shown(progress) as hear:
                work_here(hear, job)
        except KeyboardInterrupt:
            return Verdicts(job.verdicts, job.preamble, strict, interrupted=True)
    return Verdicts(job.verdicts, job.preamble, strict)


def assert_agrees(
    layer: Given,
    *,
    reference: Given | None = None,
    example_input: Any = None,
    device: Devices = (),
    dtype: Dtypes = (),
    strict: bool = False,
    surrogate_gradients: bool = False,
    fuse: bool = False,
    seed: int = 0,
    only: str = "",
) -> list[Verdict]:
    """`check` for a test: silent, and raises AssertionError with the findings unless the layer passes.

    `only` names one property or trial. With `fuse`, it is the layer's fused form that must pass.

    Example:
        assert_agrees(nn.Conv2d(8, 16, 3), example_input=torch.randn(4, 8, 10, 10))
    """
    __tracebackhide__ = True
    with arguments.caller_unchanged():
        options, _ = arguments.options([layer], None, None, device=device or None, dtype=dtype or None)
        one = Check.of(layer, reference, seed, (None, None), example_input, surrogate_gradients, fuse)
        verdicts = list(one.verdicts(options.devices, options.dtypes, only))
    if failed := [verdict for verdict in verdicts if not verdict.passes(strict)]:
        raise AssertionError(explain(failed))
    return verdicts
