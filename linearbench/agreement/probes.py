"""Inputs on which every honest layer must give the right value, however it orders its sums."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from linearbench.subjects.layer import BIAS, WEIGHT
from linearbench.subjects.state import State


def gradient_of(name: str) -> str:
    return f"grad_{name}"


OUTPUT = "output"
GRAD_INPUT, GRAD_WEIGHT, GRAD_BIAS = map(gradient_of, ("input", WEIGHT, BIAS))


class Shape(NamedTuple):
    batch: int
    in_features: int
    out_features: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    @property
    def widths(self) -> tuple[int, int]:
        return self.in_features, self.out_features


@dataclass(frozen=True, eq=False)
class Probe:
    """An input, a layer's state and an incoming gradient."""

    x: Tensor
    filled: State  # the floating-point parameters
    grad: Tensor
    widths: tuple[int, int]
    dtype: torch.dtype  # the layer's
    copied: State = field(default_factory=dict)  # the rest of the state, as the reference built it
    moved: State = field(default_factory=dict)  # what earlier calls have made of the state
    exact: bool = False  # no rounding can happen in the quantities that are judged
    judged: tuple[str, ...] | None = None  # None: all
    seed: int | None = None  # for a layer that draws random numbers
    coarser: torch.dtype | None = None  # a dtype whose rounding is allowed too

    @property
    def state(self) -> State:
        return self.copied | self.filled

    @property
    def weight(self) -> Tensor:
        return self.filled[WEIGHT]

    @property
    def bias(self) -> Tensor | None:
        return self.filled.get(BIAS)

    @property
    def operands(self) -> State:
        return {"x": self.x, **self.filled, "grad": self.grad}

    def having(self, **operands: Tensor | None) -> "Probe":
        """With other values for some of `operands`. None takes a parameter away."""
        new = {name: value for name, value in (self.operands | operands).items() if value is not None}
        return replace(self, x=new.pop("x"), grad=new.pop("grad"), filled=new)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Probe":
        return self.having(**{name: change(t) for name, t in self.operands.items() if t.is_floating_point()})

    def wanted(self, results: Iterable[str]) -> list[str]:
        """Those of the results that it can judge."""
        return [name for name in results if self.judged is None or name in self.judged]

    def rows(self, index: slice | list[int]) -> "Probe":
        return replace(self, x=self.x[index], grad=self.grad[index])


def significand_bits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


class Probes:
    """Seeded probes of one dtype for x W' + b."""

    def __init__(self, dtype: torch.dtype, device: str, seed: int):
        self.dtype, self.device, self._random = dtype, device, torch.Generator().manual_seed(seed)
        self._work = torch.float64 if dtype == torch.float64 else torch.float32

    def integers(self, shape: Shape, bits: int | None = None) -> Probe:
        """Dense non-zero integers, as large as lets every partial sum be exact, or fit in `bits`."""
        room = 2 ** (bits or significand_bits(self._work) - 2) // (max(shape) + 1)
        largest = math.isqrt(room)
        if self.dtype.itemsize == 2 and not bits:
            return self._cancelling(shape, min(127, largest))
        return self._probe(shape, lambda *size: self._whole(max(1, largest), size), exact=largest > 0)

    def normal(self, shape: Shape, scale: float = 1.0) -> Probe:
        probe = self._probe(shape, lambda *size: torch.randn(size, generator=self._random, dtype=self._work))
        weight, bias = probe.weight / math.sqrt(shape.in_features), probe.weight[:, 0].roll(1) * scale
        return probe.having(x=probe.x * scale, weight=weight, bias=bias.flip(0) * 0.75)

    def significand(self, shape: Shape, single: str, spread: bool) -> Probe:
        """One product for each result: +-1 in the `single` operand, times a value that needs every bit.

        With `spread`, the values' exponents cover the dtype's normal range.
        """
        bits, info = significand_bits(self.dtype), torch.finfo(self.dtype)
        lowest, highest = (round(math.log2(info.tiny)), int(math.log2(info.max)) - 2) if spread else (0, 0)

        def full(*size: int) -> Tensor:
            odd = 2 * torch.randint(2 ** (bits - 2), size, generator=self._random) + 1
            exponent = torch.randint(lowest, highest + 1, size, generator=self._random).double()
            return (1 + odd.double() * 2.0 ** (1 - bits)) * 2**exponent * self._whole(1, size)

        probe = self._probe(shape, full, exact=True)
        zeros = torch.zeros_like(probe.weight[:, 0])
        if single == "bias":
            return replace(
                probe, x=torch.zeros_like(probe.x), judged=(OUTPUT, GRAD_WEIGHT), grad=probe.grad.sign()
            )
        ones = torch.zeros_like(probe.operands[single])
        count = min(ones.shape)
        rows, columns = (torch.randperm(size, generator=self._random)[:count] for size in ones.shape)
        ones[rows, columns] = self._whole(1, (count,)).to(ones)
        judged = {
            "x": (OUTPUT, GRAD_WEIGHT),
            "weight": (OUTPUT, GRAD_INPUT),
            "grad": (GRAD_INPUT, GRAD_WEIGHT, GRAD_BIAS),
        }[single]
        return replace(probe.having(bias=zeros, **{single: ones}), judged=judged)

    def _cancelling(self, shape: Shape, largest: int) -> Probe:
        """For half types: partial sums need float32, but each total fits in 8 bits.

        Along every axis, all but a few positions come in scattered pairs whose products cancel.
        """
        (b, sign_b, free_b), (k, sign_k, free_k), (o, sign_o, free_o) = map(self._pairs, shape)

        def paired(rows: Tensor, columns: Tensor, free_rows: Tensor, free_columns: Tensor) -> Tensor:
            size = len(rows), len(columns)
            large, small = (self._whole(limit, size)[rows][:, columns] for limit in (max(1, largest), 7))
            return torch.where(free_rows[:, None] | free_columns, small, large)

        x, weight = paired(b, k, free_b, free_k), paired(o, k, free_o, free_k) * sign_k
        grad = paired(b, o, free_b, free_o) * sign_b[:, None] * sign_o
        return self._placed(x, weight, self._whole(7, (shape.out_features,)), grad, exact=largest > 0)

    def _pairs(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each position: its pair's number, its sign in the pair, and whether it has no partner."""
        free = min(size, 4 - size % 2)
        order = torch.randperm(size, generator=self._random)
        is_free = order < free
        second = ~is_free & ((order - free) % 2 == 1)
        return order - second.long(), 1 - 2 * second.long(), is_free

    def _whole(self, largest: int, size: tuple[int, ...]) -> Tensor:
        values = torch.randint(-largest, largest, size, generator=self._random, dtype=self._work)
        return values.add_(values >= 0)

    def _probe(self, shape: Shape, draw: Callable[..., Tensor], exact: bool = False) -> Probe:
        batch, width, outputs = shape
        return self._placed(
            draw(batch, width), draw(outputs, width), draw(outputs), draw(batch, outputs), exact
        )

    def _placed(self, x: Tensor, weight: Tensor, bias: Tensor, grad: Tensor, exact: bool) -> Probe:
        probe = Probe(
            x, {WEIGHT: weight, BIAS: bias}, grad, (x.shape[1], len(weight)), self.dtype, exact=exact
        )
        return probe.map(lambda tensor: tensor.to(self.device, self.dtype))
