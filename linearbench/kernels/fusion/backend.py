"""The back end of `torch.compile(module, backend="linearbench")`."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx

from linearbench.kernels import torch_private
from linearbench.kernels.fusion import notes, rewriting, twice
from linearbench.kernels.fusion.notes import Note

_LOG = logging.getLogger("linearbench.fuse")
# Elementwise, but with two results, which a lazy value cannot stand for.
_TWO_RESULTS = ("log_sigmoid_forward", "log_sigmoid_backward", "_prelu_kernel_backward")


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], hear: Callable[[Note], None] = _LOG.info
) -> Callable[..., Any]:
    """Both passes are fused in one graph before torch decides what to save, so it never saves a cube."""
    found: list[Note] = []
    runs_again = False

    def fuse(graph: fx.GraphModule, forward_outputs: int | None) -> None:
        nonlocal runs_again
        runs_again = forward_outputs is not None and twice.can_run_again(module, graph, forward_outputs)
        found.extend(rewriting.fuse(graph, forward_outputs))

    try:
        compiled = torch_private.with_both_passes(module, inputs, fuse, _decompositions())
    except Exception as error:
        if torch_private.is_compiler_signal(error):
            raise
        found = [notes.failed(error)]
    for note in found:
        hear(note)
    if not any(note.is_fused for note in found):
        return module.forward
    return twice.differentiable_twice(compiled, module) if runs_again else compiled


@cache
def _decompositions() -> dict[Any, Any]:
    every = torch_private.decompositions([])
    return {own: every[own] for own in (getattr(torch.ops.aten, name).default for name in _TWO_RESULTS)}
