"""A reduction's running state in vectors: the total, and for a max or min perhaps its winner's position."""

from collections.abc import Callable, Sequence

import torch

from linearbench.kernels.cpu.instructions import converted, dot_of_pairs, instruction
from linearbench.kernels.cpu.schedule import Kernel
from linearbench.kernels.cpu.values import Evaluator
from linearbench.kernels.cpu.vectors import Emitter, Value
from linearbench.kernels.expression import Expr, walk
from linearbench.kernels.problem import Reduction, Result

State = Sequence[Value]
_ON_ANY_UNIT = ("abs", "neg", "where", "copysign")


class Reducer:
    def __init__(self, e: Emitter, result: Result, term: Expr, hidden_one: Value, in_pairs: bool):
        """A product with `hidden_one` is added by the multipliers, where they would be idle otherwise."""
        self._e, self.result, self.term, self._one, self._in_pairs = e, result, term, hidden_one, in_pairs
        self._beats = ">" if result.reduction == Reduction.MAX else "<"
        in_loop = [expr.op for expr in walk([term]) if len(expr.axes) == 3 and expr.op not in _ON_ANY_UNIT]
        self._adders_are_busy = 2 * sum(op in ("add", "sub", "at_least", "at_most") for op in in_loop) > len(
            in_loop
        )

    def start(self) -> State:
        total = self._e.literal(self.result.reduction.identity, self.term.dtype)
        return [total, self._e.literal(0, torch.int32)] if self.result.with_winners else [total]

    def needs(self) -> list[Expr]:
        """The parts of the term that `with_term` asks for."""
        is_fused = self.result.reduction == Reduction.SUM and self.term.op == "mul"
        return list(self.term.args) if is_fused else [self.term]

    def with_term(self, state: State, value_of: Callable[[Expr], Value], position: Value) -> State:
        if self.result.reduction == Reduction.SUM:
            return [self._plus(state[0], [*map(value_of, self.needs())])]
        return self._with_later(state, [value_of(self.term), position])

    def merged(self, first: State, second: State) -> State:
        """Of two sets of terms, in any order."""
        e = self._e
        if self.result.reduction == Reduction.SUM:
            return [e.fadd(first[0], second[0])]
        if not self.result.with_winners:
            return self._with_later(first, second)
        wins, loses = self._displaces(second[0], first[0]), self._displaces(first[0], second[0])
        wins = e.or_(wins, e.and_(e.not_(loses), e.icmp_signed("<", second[1], first[1])))
        return [e.select(wins, new, old) for new, old in zip(second, first, strict=True)]

    def _with_later(self, state: State, later: State) -> State:
        e, total, value = self._e, state[0], later[0]
        if self.result.with_winners:
            wins = self._displaces(value, total)
            return [e.select(wins, new, old) for new, old in zip(later, state, strict=True)]
        best = e.select(e.fcmp_ordered(self._beats, total, value), total, value)
        return [e.select(e.fcmp_ordered("==", total, total), best, total)]

    def _displaces(self, value: Value, total: Value) -> Value:
        return self._e.and_(
            self._e.fcmp_ordered("==", total, total), self._e.fcmp_unordered(self._beats, value, total)
        )

    def _plus(self, total: Value, parts: Sequence[Value]) -> Value:
        """Only a term's last product is fused with the sum. Inner ones round as in the plain expression."""
        e = self._e
        if self._in_pairs:
            return dot_of_pairs(e, total, *parts)
        if len(parts) == 1 and not self._adders_are_busy:
            return e.fadd(total, parts[0])
        factors = parts if len(parts) == 2 else [parts[0], self._one]
        return instruction(e, self.term.apply("fma", self.term, self.term), [*factors, total])


def reducers(evaluator: Evaluator, kernel: Kernel, results: Sequence[Result]) -> list[Reducer]:
    e = evaluator.e
    threads = e.index(evaluator.frame.blocking.threads)
    one = converted(e, e.splat(threads.at_most(1).value), torch.int64, kernel.dtype)
    return [Reducer(e, result, term, one, kernel.in_pairs) for result in results for term in result.terms]
