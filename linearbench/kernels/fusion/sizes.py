"""Sizes that change from call to call, as nodes of the graph."""

import functools
from typing import Any

import torch
from torch import fx

from linearbench.kernels import torch_private
from linearbench.kernels.fusion.calls import meta_like


def size_node(anchor: fx.Node, size: Any) -> Any:
    """An int, or a node before `anchor` that works the size out from the graph's inputs."""
    symbols, formula = torch_private.size_formula(size)
    if not symbols:
        return formula()
    inputs = anchor.graph.find_nodes(op="placeholder")
    given = {str(own.meta["val"]): own for own in inputs if isinstance(own.meta.get("val"), torch.SymInt)}
    if str(size) in given:
        return given[str(size)]
    remembered = functools.lru_cache(maxsize=256)(formula)

    def derived_size(*values: int) -> int:
        return remembered(*values)

    with anchor.graph.inserting_before(anchor):
        call = anchor.graph.call_function(derived_size, tuple(given[symbol] for symbol in symbols))
    call.meta = meta_like(anchor, size)
    return call
