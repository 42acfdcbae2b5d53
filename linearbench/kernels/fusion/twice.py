"""Second derivatives, which torch.compile's backward pass does not have. They come from the plain graph."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from linearbench.kernels import torch_private
from linearbench.kernels.fusion.calls import is_random


def can_run_again(plain: fx.GraphModule, joint: fx.GraphModule, forward_outputs: int) -> bool:
    """Not if it draws random numbers, or changes an input, which then is one more output."""
    results: Any = plain.graph.output_node().args[0]
    return forward_outputs == len(results) and not any(map(is_random, joint.graph.nodes))


def differentiable_twice(compiled: Callable[..., Any], plain: fx.GraphModule) -> Callable[..., Any]:
    # torch.compile calls this graph only under the autocast that it has now.
    casts = {own: torch.get_autocast_dtype(own) for own in ("cpu", "cuda") if torch.is_autocast_enabled(own)}

    def run(*inputs: Any) -> Any:
        outputs = compiled(*inputs)
        steps = {output.grad_fn for output in outputs if getattr(output, "requires_grad", False)}
        if len(steps) == 1 and torch_private.is_compiled_step(step := steps.pop()):
            places = [own.output_nr if getattr(own, "requires_grad", False) else None for own in outputs]
            step.register_hook(partial(_redo, plain, casts, inputs, step.next_functions, places))
        return outputs

    return run


@torch_private.never_compiled
def _redo(
    plain: fx.GraphModule,
    casts: dict[str, torch.dtype],
    inputs: Sequence[Any],
    edges: Sequence[tuple[Any, int]],
    places: Sequence[int | None],
    gradients: Sequence[Tensor | None],
    incoming: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...] | None:
    """After the compiled backward pass: if its gradients are to have a graph, work them out again."""
    if not torch.is_grad_enabled():
        return None
    # Views, so that an input that comes from another does not pass its gradient on to that one here.
    views = {n: own.view_as(own) for n, own in enumerate(inputs) if getattr(own, "requires_grad", False)}
    with ExitStack() as stack:
        for device, dtype in casts.items():
            stack.enter_context(torch.autocast(device, dtype))
        outputs = plain.forward(*(views.get(n, own) for n, own in enumerate(inputs)))
    given = {place: output for output, place in zip(outputs, places, strict=True) if place is not None}
    used = [place for place in given if incoming[place] is not None]
    if not used:
        return (None,) * len(gradients)
    grads: Any = [incoming[place] for place in used]
    found = torch.autograd.grad(
        [given[place] for place in used], [*views.values()], grads, create_graph=True, allow_unused=True
    )
    by_edge = {get_gradient_edge(inputs[n])[:2]: gradient for n, gradient in zip(views, found, strict=True)}
    return tuple(
        None if old is None else by_edge.pop(edge, None) for edge, old in zip(edges, gradients, strict=True)
    )
