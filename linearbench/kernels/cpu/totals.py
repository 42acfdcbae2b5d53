"""A reduction's running state in vectors: the total, and for a max or min perhaps its winner's position."""

from collections.abc import Callable, Sequence

import torch

from linearbench.kernels.cpu.instructions import dot_of_pairs, instruction
from linearbench.kernels.cpu.vectors import Emitter, Value
from linearbench.kernels.expression import Expr
from linearbench.kernels.problem import Reduction, Result

State = Sequence[Value]


class Reducer:
    def __init__(self, e: Emitter, result: Result, term: Expr, hidden_one: Value, in_pairs: bool):
        """A product with `hidden_one` is added by the multipliers, which would be idle otherwise."""
        self._e, self.result, self.term, self._one, self._in_pairs = e, result, term, hidden_one, in_pairs
        self._beats = ">" if result.reduction == Reduction.MAX else "<"

    def start(self) -> State:
        total = self._e.literal(self.result.reduction.identity, self.term.dtype)
        return [total, self._e.literal(0, torch.int32)] if self.result.with_winners else [total]

    def needs(self) -> list[Expr]:
        """The parts of the term that `with_term` asks for."""
        return _parts(self.term) if self.result.reduction == Reduction.SUM else [self.term]

    def with_term(self, state: State, value_of: Callable[[Expr], Value], position: Value) -> State:
        if self.result.reduction == Reduction.SUM:
            return [self._plus(state[0], self.term, value_of)]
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

    def _plus(self, total: Value, term: Expr, value_of: Callable[[Expr], Value]) -> Value:
        """Only a term's last product is fused with the sum. Inner ones round as in the plain expression."""
        e = self._e
        if _skips(term):
            branches = (
                total if arg.is_literal(0) else self._plus(total, arg, value_of) for arg in term.args[1:]
            )
            return e.select(value_of(term.args[0]), *branches)
        factors = [*map(value_of, term.args)] if term.op == "mul" else [value_of(term), self._one]
        if self._in_pairs:
            return dot_of_pairs(e, total, *factors)
        return instruction(e, term.apply("fma", term, term), [*factors, total])


def _skips(term: Expr) -> bool:
    return term.op == "where" and any(arg.is_literal(0) for arg in term.args[1:])


def _parts(term: Expr) -> list[Expr]:
    if _skips(term):
        return [term.args[0], *(part for arg in term.args[1:] for part in _parts(arg))]
    return list(term.args) if term.op == "mul" else [term]
