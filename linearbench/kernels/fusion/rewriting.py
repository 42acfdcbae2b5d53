"""Put fused calls in a graph, in place of the reductions of its cubes."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from linearbench.kernels.expression import Expr, walk
from linearbench.kernels.fusion import axes, notes
from linearbench.kernels.fusion.calls import meta_like
from linearbench.kernels.fusion.fused_call import FusedCall
from linearbench.kernels.fusion.reading import Reading
from linearbench.kernels.fusion.reducing import Reducing
from linearbench.kernels.fusion.sizes import size_node


def fuse(module: fx.GraphModule, forward_outputs: int | None = None) -> list[notes.Note]:
    """The graph's outputs past `forward_outputs` are gradients."""
    graph = module.graph
    graph.eliminate_dead_code()
    reading = Reading(graph, with_backward=forward_outputs is not None)
    results: Any = graph.output_node().args[0]
    forward = _reachable(
        [own for own in results[:forward_outputs] if isinstance(own, fx.Node)], "all_input_nodes"
    )
    found = [
        notes.stored(own, (own.cube if own.user.op == "output" else own.user) in forward)
        for own in reading.stored
    ]
    sources, pending = {call.name: call for call in graph.nodes}, list(reading.reductions.values())
    while pending:
        in_forward = pending[0].call in forward
        group = _siblings([own for own in pending if (own.call in forward) == in_forward], sources)
        pending = [own for own in pending if all(own is not member for member in group)]
        found += _replace(group, sources, in_forward)
    graph.eliminate_dead_code()
    graph.lint()
    module.recompile()
    return found


def _siblings(candidates: Sequence[Reducing], sources: dict[str, fx.Node]) -> list[Reducing]:
    """The first, and those that share its work and need not wait for it."""
    first, *others = candidates
    group = [first]
    for other in others:
        members, is_alike = [*group, other], str(other.value.sizes) == str(first.value.sizes)
        if is_alike and _work(other) & _work(first):
            later = _reachable([own.call for own in members], "users")
            is_ready = not any(sources[leaf.name] in later for own in members for leaf in own.value.leaves)
            if is_ready and axes.assigned(first.value.sizes, [own.demand for own in members]):
                group = members
    return group


def _work(reducing: Reducing) -> set[Expr]:
    return {expr for expr in walk([reducing.value.expr]) if expr.args}


def _replace(group: Sequence[Reducing], sources: dict[str, fx.Node], in_forward: bool) -> list[notes.Note]:
    members = [own.call for own in group]
    anchor, sizes = max(members), group[0].value.sizes
    assignment = axes.assigned(sizes, [own.demand for own in group])
    assert assignment
    fused = FusedCall(group, assignment, lambda leaf: sources[leaf.name].meta["val"])
    lengths = [size_node(anchor, size) for size in sizes]
    arguments: Any = lengths, *(sources[leaf.name] for leaf in fused.leaves)

    def fused_reduction(*args: Any) -> list[Tensor]:
        return fused(*args)

    # Whatever uses the earlier members must now wait for the last.
    for user in sorted(_reachable(members, "users") - set(members), reverse=True):
        if user < anchor:
            anchor.append(user)
    with anchor.graph.inserting_before(anchor):
        call = anchor.graph.call_function(fused_reduction, arguments)
        call.meta = meta_like(anchor, [])
        for member in members:
            _take_over(member, call, sources)
    return [notes.fused(own.call, own.value.shape, fused.path(), in_forward) for own in group]


def _take_over(member: fx.Node, call: fx.Node, sources: dict[str, fx.Node]) -> None:
    """Give the member's users the call's next outputs."""
    example = member.meta["val"]
    for position, value in enumerate([example] if isinstance(example, Tensor) else example):
        item = call.graph.call_function(operator.getitem, (call, len(call.meta["val"])))
        item.meta = meta_like(member, value)
        call.meta["val"].append(value)
        olds = (
            [member]
            if isinstance(example, Tensor)
            else [user for user in member.users if user.args[1] == position]
        )
        for old in olds:
            old.replace_all_uses_with(item)
            sources[old.name] = item


def _reachable(start: Sequence[fx.Node], along: str) -> set[fx.Node]:
    found, pending = set(start), list(start)
    while pending:
        new = set(getattr(pending.pop(), along)) - found
        found |= new
        pending += new
    return found
