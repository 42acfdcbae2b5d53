"""The back end of `torch.compile(module, backend="linearbench")`."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from linearbench.kernels import torch_private
from linearbench.kernels.fusion import rewriting
from linearbench.kernels.fusion.notes import Note

_LOG = logging.getLogger("linearbench.fuse")
_TWO_RESULTS = (torch.ops.aten.log_sigmoid_forward.default, torch.ops.aten.log_sigmoid_backward.default)


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], hear: Callable[[Note], None] = _LOG.info
) -> Callable[..., Any]:
    """Both passes are fused in one graph, before torch decides what to save, so that it never saves a cube."""
    notes: list[Note] = []

    def for_inference(graph: fx.GraphModule) -> None:
        notes.extend(rewriting.fuse(graph))

    def for_training(graph: fx.GraphModule, forward_outputs: int) -> None:
        notes.extend(rewriting.fuse(graph, forward_outputs))

    table = torch_private.decompositions([])
    compiled = torch_private.with_both_passes(
        module, inputs, for_inference, for_training, {function: table[function] for function in _TWO_RESULTS}
    )
    for note in notes:
        hear(note)
    return compiled if any(note.is_fused for note in notes) else module.forward
