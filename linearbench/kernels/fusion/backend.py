"""The back end of `torch.compile(module, backend="linearbench")`."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from linearbench.kernels import torch_private
from linearbench.kernels.fusion import notes, rewriting, twice
from linearbench.kernels.fusion.notes import Note

_LOG = logging.getLogger("linearbench.fuse")
_TWO_RESULTS = (torch.ops.aten.log_sigmoid_forward.default, torch.ops.aten.log_sigmoid_backward.default)


class _Failure(Exception):
    """Ours, and not one of the exceptions by which torch.compile restarts."""


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], hear: Callable[[Note], None] = _LOG.info
) -> Callable[..., Any]:
    """Both passes are fused in one graph before torch decides what to save, so it never saves a cube."""
    found: list[Note] = []
    runs_again = False

    def fuse(graph: fx.GraphModule, forward_outputs: int | None) -> None:
        nonlocal runs_again
        runs_again = forward_outputs is not None and twice.can_run_again(module, graph, forward_outputs)
        try:
            found.extend(rewriting.fuse(graph, forward_outputs))
        except Exception as error:
            raise _Failure from error

    table = torch_private.decompositions([])
    try:
        compiled = torch_private.with_both_passes(
            module, inputs, fuse, {own: table[own] for own in _TWO_RESULTS}
        )
    except _Failure as failure:
        found = [notes.failed(failure.__cause__)]
    for note in found:
        hear(note)
    if not any(note.is_fused for note in found):
        return module.forward
    return twice.differentiable_twice(compiled, module) if runs_again else compiled
