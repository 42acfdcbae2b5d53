"""A call that reduces a lazy value, and whether a kernel can stand for it."""

import json
from typing import Any, NamedTuple

from torch import Tensor, fx

from linearbench.kernels.expression import FLOATS, walk
from linearbench.kernels.fusion import axes
from linearbench.kernels.fusion.calls import first_result, name_of
from linearbench.kernels.fusion.lazy import Lazy
from linearbench.kernels.problem import Reduction

REDUCTIONS = dict.fromkeys(("sum", "mean"), Reduction.SUM)
REDUCTIONS |= dict.fromkeys(("amax", "max", "argmax"), Reduction.MAX)
REDUCTIONS |= dict.fromkeys(("amin", "min", "argmin"), Reduction.MIN)


class Reducing(NamedTuple):
    call: fx.Node
    value: Lazy

    @property
    def name(self) -> str:
        return name_of(self.call)

    @property
    def reduction(self) -> Reduction:
        return REDUCTIONS[self.name]

    @property
    def dims(self) -> set[int]:
        given: Any = self.call.args[1] if len(self.call.args) > 1 else None
        rank = len(self.value.dims)
        return {dim % rank for dim in ([given] if isinstance(given, int) else given or range(rank)) if rank}

    @property
    def factors(self) -> frozenset[int]:
        return frozenset(factor for dim in self.dims for factor in self.value.dims[dim])

    @property
    def gives_only_winners(self) -> bool:
        return self.name in ("argmax", "argmin")

    @property
    def with_winners(self) -> bool:
        return self.gives_only_winners or not isinstance(self.call.meta["val"], Tensor)

    @property
    def demand(self) -> axes.Demand:
        leaves = frozenset(leaf.factors for leaf in self.value.leaves)
        return axes.Demand(leaves, self.factors, self.with_winners)

    def refusal(self) -> str:
        """Why it cannot be fused; empty if it can."""
        if self.reduction.has_winner and self.value.expr.dtype not in FLOATS:
            return f"the kernels have no {self.name} of integers or booleans"
        lacking = [json.loads(expr.detail)[0] for expr in walk([self.value.expr]) if expr.op == "aten"]
        if lacking and self.reduction.has_winner and not self.with_winners:
            # Its backward finds the winners again with ==, and tiles may round differently then.
            return f"the kernels have no {lacking[0].split('.')[1]}, and {self.name} cannot run in tiles"
        if not first_result(self.call).is_contiguous() or not axes.assigned(self.value.sizes, [self.demand]):
            return "its dimensions do not fit the kernels' four axes"
        return ""
