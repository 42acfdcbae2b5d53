"""Follow a graph with lazy values, to find the reductions whose cube nothing else needs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from linearbench.kernels import torch_private
from linearbench.kernels.expression import Expr, computed_in, literal, node, walk, where
from linearbench.kernels.fusion import composites, elementwise
from linearbench.kernels.fusion.calls import (
    first_result,
    is_plain_tensor,
    is_random,
    name_of,
    takes_plain_tensors,
)
from linearbench.kernels.fusion.composites import add_call
from linearbench.kernels.fusion.lazy import Lazy, Misfit, broadcast, is_one
from linearbench.kernels.fusion.reducing import REDUCTIONS, Reducing
from linearbench.kernels.fusion.sizes import size_node
from linearbench.kernels.fusion.views import VIEWS, viewed

aten = torch.ops.aten
_FILLS = {"zeros": 0, "new_zeros": 0, "zeros_like": 0, "ones": 1, "new_ones": 1, "ones_like": 1}
_LONGEST_EXPRESSION = 300  # nodes
_FEWEST_ELEMENTS, _SHORTEST_REDUCTION = 1 << 14, 32


class Stored(NamedTuple):
    """A cube that has to be stored, and the call that needs it."""

    cube: fx.Node
    user: fx.Node
    why: str = ""  # if it is a reduction that cannot be fused


class Reading:
    def __init__(self, graph: fx.Graph, with_backward: bool):
        self._graph, self._with_backward = graph, with_backward
        self._real: set[fx.Node] = set()
        self._helpers: dict[tuple[Any, ...], fx.Node] = {}
        self._refusals: dict[fx.Node, str] = {}
        self.stored: list[Stored] = []
        self._read()
        while self._store_what_is_needed():
            self._read()
        self.stored += self._copied_views()

    def _copied_views(self) -> Iterator[Stored]:
        """Expanded tensors, which take no memory until a call makes something as large from one."""
        for call, value in self._lazies.items():
            for user in call.users if value.is_cube and len(value.sizes) > 2 else ():
                result = first_result(user)
                is_large = isinstance(result, Tensor) and _elements(result.shape) >= _elements(value.sizes)
                if is_large and not self._takes_lazily(user) and user not in self._real:
                    yield Stored(call, user)

    def _read(self) -> None:
        self._lazies: dict[fx.Node, Lazy] = {}
        self.reductions: dict[fx.Node, Reducing] = {}
        call = next(iter(self._graph.nodes))
        while call.op != "output":
            before = call.prev
            if isinstance(last := self._replacement(call), fx.Node):
                call.replace_all_uses_with(last)
                self._graph.erase_node(call)
                call = before.next
                continue
            if name_of(call) and call not in self._real and takes_plain_tensors(call):
                self._follow(call)
            call = call.next

    def _replacement(self, call: fx.Node) -> Any:
        if call.target is aten.sym_size.int and self._is_computed(call.all_input_nodes[0]):
            return size_node(call, call.meta["val"])  # a cube need not exist to have a size
        return composites.written_out(call) if self._is_worth_writing_out(call) else None

    def _follow(self, call: fx.Node) -> None:
        try:
            if name_of(call) in REDUCTIONS and len(call.all_input_nodes) == 1:
                self._reduce(call)
            elif is_plain_tensor(call.meta["val"]) and (found := self._viewed(call) or self._computed(call)):
                self._lazies[call] = found
        except Misfit:
            pass

    def _store_what_is_needed(self) -> bool:
        """Whether that was anything. A call that torch runs needs its arguments in memory."""
        before = len(self._real)
        for call in reversed(self._graph.nodes):
            if (value := self._lazies.get(call)) and value.is_computed:
                needy = [user for user in call.users if not self._takes_lazily(user)]
                if needy:
                    self._real.add(call)
                    firsts = [user for user in needy if user not in self._real]
                    self.stored += [
                        Stored(call, user, self._refusals.get(user, "")) for user in firsts if value.is_cube
                    ]
        return len(self._real) > before

    def _takes_lazily(self, user: fx.Node) -> bool:
        return user in self.reductions or (user in self._lazies and user not in self._real)

    def _lazy(self, source: fx.Node) -> Lazy:
        if source in self._lazies:
            return self._lazies[source]
        value = source.meta["val"]
        if value.dtype == torch.bool:  # the kernels read no booleans, so `fused_call` converts them
            stored = Lazy.of_tensor(source.name, value.shape, torch.float32)
            return replace(stored, expr=stored.expr.ne(0))
        return Lazy.of_tensor(source.name, value.shape, computed_in(value.dtype))

    def _viewed(self, call: fx.Node) -> Lazy | None:
        name, example = name_of(call), call.meta["val"]
        if name in _FILLS:
            filled = Lazy.of(literal(_FILLS[name], computed_in(example.dtype)), example.shape)
            return replace(filled, is_computed=any(self._is_computed(own) for own in call.all_input_nodes))
        if name not in VIEWS or example.dtype != (source := call.all_input_nodes[0]).meta["val"].dtype:
            return None
        return viewed(call, self._lazy(source))

    def _computed(self, call: fx.Node) -> Lazy | None:
        """If it is elementwise, and on something that is broadcast."""
        name, example = name_of(call), call.meta["val"]
        if name == "index_put":  # its mask is matched to the first dimensions, and not to the last
            mask = call.all_input_nodes[1].meta["val"]
            if mask.dim() != example.dim():
                return None
        if name == "scatter":
            return self._scattered(call)
        shapes = [getattr(source.meta["val"], "shape", ()) for source in call.all_input_nodes]
        is_outer_product = name in ("mm", "bmm") and is_one(call.all_input_nodes[0].meta["val"].shape[-1])
        if not (shapes and all(_stretches(shape, example.shape) for shape in shapes)) or is_random(call):
            return None
        values = broadcast([self._argument(call, source) for source in call.all_input_nodes], example.shape)
        if not (any(value.is_computed for value in values) or _together(values).broadcasts):
            return None
        if is_outer_product:
            expr: Expr | None = elementwise.rounded(values[0].expr * values[-1].expr, example.dtype)
        elif name == "_to_copy":
            expr = elementwise.rounded(values[0].expr, example.dtype)
        else:
            expr = elementwise.applied(call, [value.expr for value in values])
        if expr is None or len(walk([expr])) > _LONGEST_EXPRESSION:
            return None
        return replace(values[0], expr=expr, is_computed=True)

    def _argument(self, call: fx.Node, source: fx.Node) -> Lazy:
        if isinstance(source.meta["val"], Tensor):
            return self._lazy(source)
        dtype = torch.int64 if isinstance(source.meta["val"], int | torch.SymInt) else torch.float64
        return self._helper(
            call, aten.scalar_tensor.default, source, dtype=dtype, device=call.meta["val"].device
        )

    def _scattered(self, call: fx.Node) -> Lazy | None:
        """The backward of `max(dim)`: one element along `dim` is replaced."""
        example, (base, dim, index, source, *_) = call.meta["val"], list[Any](call.args)
        if call.target is not aten.scatter.src or not example.dim():
            return None
        size = example.shape[dim]
        column = [1 if n == dim % example.dim() else own for n, own in enumerate(example.shape)]
        if any(list(map(str, own.meta["val"].shape)) != list(map(str, column)) for own in (index, source)):
            return None
        length = size_node(call, size)
        positions = self._helper(call, aten.arange.default, length, dtype=torch.int32, device=example.device)
        positions = positions.reshaped(
            [size if n == dim % example.dim() else 1 for n in range(example.dim())]
        )
        winners = self._helper(call, aten._to_copy.default, index, dtype=torch.int32)
        values = broadcast([positions, winners, self._lazy(source), self._lazy(base)], example.shape)
        expr = where(values[0].expr.eq(values[1].expr), values[2].expr, values[3].expr)
        return replace(values[0], expr=expr, is_computed=True)

    def _helper(self, call: fx.Node, function: Any, *args: Any, **kwargs: Any) -> Lazy:
        """A small tensor that the graph did not have."""
        if (key := (call, function, *args)) not in self._helpers:
            self._helpers[key] = add_call(call, function, *args, **kwargs)
            self._real.add(self._helpers[key])
        return self._lazy(self._helpers[key])

    def _reduce(self, call: fx.Node) -> None:
        (source,) = call.all_input_nodes
        found = Reducing(call, self._lazy(source))
        is_copy = (
            not (found.factors or found.with_winners) and call.meta["val"].dtype == source.meta["val"].dtype
        )
        if is_copy:
            self._lazies[call] = found.value.reshaped(call.meta["val"].shape)
        elif self._is_worth_fusing(found.value, found.factors):
            self._refusals[call] = found.refusal()
            if not self._refusals[call]:
                self.reductions[call] = found

    def _is_worth_fusing(self, value: Lazy, factors: frozenset[int]) -> bool:
        if not factors or value.is_cube:
            return bool(factors) and len(value.sizes) > 1
        # With one row there is no cube, but a tensor of a weight's size. A backward pass stores one anyway.
        length = _elements([value.sizes[factor] for factor in factors])
        is_large = _elements(value.sizes) >= _FEWEST_ELEMENTS and length >= _SHORTEST_REDUCTION
        return is_large and value.is_computed and bool(value.leaves) and not self._with_backward

    def _is_computed(self, source: fx.Node) -> bool:
        return source in self._lazies and self._lazies[source].is_computed

    def _is_worth_writing_out(self, call: fx.Node) -> bool:
        values = [self._lazies[source] for source in call.all_input_nodes if source in self._lazies]
        if not values or not takes_plain_tensors(call):
            return False
        if call.target in composites.REDUCING:
            return self._is_worth_fusing(values[0], frozenset(range(len(values[0].sizes))))
        if call.target in composites.PRODUCTS:  # with more than a vector, BLAS is quicker
            is_thin = call.target is aten.mv.default or any(map(is_one, call.meta["val"].shape[-2:]))
            return is_thin and not call.kwargs and any(own.is_cube and own.is_computed for own in values)
        return call.target in composites.ON_CUBES and any(
            own.is_cube and len(own.sizes) > 2 for own in values
        )


def _elements(sizes: Sequence[Any]) -> int:
    return math.prod(map(torch_private.size_hint, sizes))


def _together(values: list[Lazy]) -> Lazy:
    return replace(values[0], expr=node("all", torch.bool, tuple(value.expr for value in values)))


def _stretches(shape: Any, to: Any) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(
        is_one(own) or statically_known_true(own == size) for own, size in pairs
    )
