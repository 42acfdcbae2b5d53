"""Note which ATen calls an op and its backward make on small stand-ins, and have torch trace them.

Tracing takes 5 to 30 ms, and noting the calls 0.2 ms. So the calls are the key of a cache, with the
numbers that may change left out, and an op that reads changing values is not traced again.
"""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from linearbench.kernels import torch_private
from linearbench.kernels.apart import is_plain
from linearbench.kernels.expression import FLOATS

aten = torch.ops.aten
# These take a tensor where they were given a number, with the same result.
_TAKE_NUMBERS = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.rsub.Scalar}
_TAKE_NUMBERS |= {aten.add_.Tensor, aten.sub_.Tensor, aten.mul_.Tensor, aten.div_.Tensor}
_TAKE_NUMBERS |= {aten.lt.Scalar, aten.le.Scalar, aten.gt.Scalar, aten.ge.Scalar}
_FILLS = (aten.zeros, aten.ones, aten.full, aten.empty)
_READS_VALUES = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)
_READS_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_META = torch.device("meta")
_TRACING = threading.Lock()  # make_fx keeps its state in globals


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_number: bool


class Earlier(NamedTuple):
    """The value of an earlier entry."""

    position: int
    item: int = 0  # where the call gave several


class Exact(NamedTuple):
    """An argument in a key, where 1 must differ from 1.0, and 0.0 from -0.0."""

    value: Any
    text: str


class Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


Entries = tuple[Input | Call, ...]


class Recording(torch_private.TorchDispatchMode):
    """Within a `with` block, notes each call that involves a stand-in."""

    def __init__(self, differentiable: bool):
        super().__init__()
        self.differentiable, self.drew_random, self.has_hooks = differentiable, False, False
        self.entries: list[Input | Call] = []
        self.numbers: list[float] = []
        # Holding each tensor keeps its address from being used again.
        self._noted: dict[tuple[Any, ...], tuple[Earlier, Tensor]] = {}
        self._operand_addresses: set[int] = set()

    def continued(self) -> "Recording":
        """A copy, to go on with a backward pass."""
        copy = Recording(self.differentiable)
        copy.entries, copy.numbers, copy._noted = self.entries.copy(), self.numbers.copy(), self._noted.copy()
        copy._operand_addresses = self._operand_addresses.copy()
        return copy

    def stand_in(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.ones(
            shape, dtype=dtype, device="cpu", requires_grad=self.differentiable and dtype in FLOATS
        )
        self._operand_addresses.add(tensor.data_ptr())
        self._noted[_place(tensor)] = self._add(Input(tuple(shape), dtype, False)), tensor
        return tensor

    def has(self, tensor: Tensor) -> bool:
        return _place(tensor) in self._noted

    def source(self, tensor: Tensor) -> Earlier:
        if self.has(tensor):
            return self._noted[_place(tensor)][0]
        if _is_zeros(tensor):
            return self._add(self._call(aten.zeros.default, [tensor.shape], {"dtype": tensor.dtype}))
        if tensor.numel() != 1 or tensor.is_complex():
            raise ValueError(
                f"op uses a tensor of shape {tuple(tensor.shape)} that torch did not compute from its "
                "arguments; it may close over single numbers only"
            )
        return self._number(tensor.item(), tuple(tensor.shape), tensor.dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = _tensors(args, kwargs)
        if any(tensor.is_meta for tensor in tensors) or kwargs.get("device") == _META:
            return func(*args, **kwargs)  # autograd works out the shape of its zeros
        outside = [tensor for tensor in tensors if not (self.has(tensor) or _is_zeros(tensor))]
        if (
            self.differentiable
            and func is not aten.detach.default
            and any(tensor.requires_grad for tensor in outside)
        ):
            raise ValueError(
                "op closes over a tensor that requires grad, and only x and weight get gradients: "
                "detach it, or apply it to x, weight or the result outside the op"
            )
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if len(outside) == len(tensors) and not (func.overloadpacket in _FILLS and len(args[0]) > 1):
            self.drew_random |= is_random
            return func(*args, **kwargs)
        if is_random:
            raise ValueError(f"op must be elementwise and repeatable, but it calls {func}")
        if torch_private.changes_arguments(func):
            written = kwargs.get("out", args[0])
            if not self.has(written) or written.data_ptr() in self._operand_addresses:
                raise ValueError("op must not change its arguments, or what it closes over, in place")
        earlier = self._add(self._call(func, args, kwargs))
        # The stand-ins are on the CPU, wherever a closed-over number is.
        result = func(*(arg.cpu() if isinstance(arg, Tensor) else arg for arg in args), **kwargs)
        for item, value in enumerate(result if isinstance(result, list | tuple) else [result]):
            if not isinstance(value, Tensor):
                raise ValueError(f"op must be elementwise, but it reads a value with {func}")
            self._noted[_place(value)] = earlier._replace(item=item), value
        return result

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        takes_number = func in _TAKE_NUMBERS and len(args) == 2 and isinstance(args[1], int | float)
        if takes_number and getattr(args[0], "dtype", None) in FLOATS:
            first, number = self.source(args[0]), self._number(args[1], (), args[0].dtype)
            return Call(func.overloadpacket.Tensor, (first, number), self._keywords(kwargs))
        return Call(func, self._encoded(args), self._keywords(kwargs))

    def _keywords(self, kwargs: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
        return tuple((name, self._encoded(value)) for name, value in kwargs.items())

    def _encoded(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._encoded, value))
        if isinstance(value, complex):
            raise ValueError("op must compute with real numbers")
        return self.source(value) if isinstance(value, Tensor) else Exact(value, repr(value))

    def _number(self, value: float, shape: tuple[int, ...], dtype: torch.dtype) -> Earlier:
        self.numbers.append(value)
        return self._add(Input(shape, dtype, True))

    def _add(self, entry: Input | Call) -> Earlier:
        self.entries.append(entry)
        return Earlier(len(self.entries) - 1)


class Boundary(TorchFunctionMode):
    """Refuses what never reaches the dispatcher, and so would go unnoted."""

    def __init__(self, recording: Recording, in_backward: bool = False):
        super().__init__()
        self._recording, self._in_backward = recording, in_backward

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._in_backward:
            self._require_no_autograd(func, _tensors(args, kwargs))
        if func in _READS_VALUES and self._recording.has(args[0]):
            raise ValueError(f"op must stay in torch, but it calls {func.__name__} on what it is given")
        self._recording.has_hooks |= func is Tensor.register_hook
        return func(*args, **kwargs)

    def _require_no_autograd(self, func: Any, tensors: Sequence[Tensor]) -> None:
        if not all(map(is_plain, tensors)):
            raise ValueError(
                "op closes over a tensor that torch.func or forward-mode autograd follows, and only x and "
                "weight are followed: apply it to x, weight or the result outside the op"
            )
        if func == _READS_REQUIRES_GRAD and self._recording.has(tensors[0]):
            raise ValueError("op must not ask whether its arguments require grad: it is given stand-ins")


def traced(entries: Entries, outputs: Sequence[Earlier]) -> fx.Graph:
    """The calls that lead to `outputs`, in core ATen with nothing in place. Its inputs are the `Input`s."""

    def replay(*inputs: Tensor) -> list[Tensor]:
        values: list[Any] = []
        remaining = iter(inputs)

        def decoded(value: Any) -> Any:
            if isinstance(value, Earlier):
                found = values[value.position]
                return found if isinstance(found, Tensor) else found[value.item]
            return value.value if isinstance(value, Exact) else list(map(decoded, value))

        for entry in entries:
            if isinstance(entry, Input):
                values.append(next(remaining))
            else:
                values.append(
                    entry.function(*decoded(entry.args), **{k: decoded(v) for k, v in entry.kwargs})
                )
        return decoded(tuple(outputs))

    inputs = [
        torch.ones(own.shape, dtype=own.dtype, device="cpu") for own in entries if isinstance(own, Input)
    ]
    with _TRACING:
        graph = make_fx(torch.func.functionalize(replay), _decompositions())(*inputs).graph
    graph.eliminate_dead_code()
    return graph


@cache
def _decompositions() -> dict[Any, Any]:
    return torch_private.decompositions([aten.elu, aten.gelu, aten.hardtanh, aten.leaky_relu])


def _is_zeros(tensor: Tensor) -> bool:
    """Whether it is autograd's zeros, which it makes without the dispatcher: with no memory, or expanded."""
    if tensor.numel() < 2:
        return False
    return not tensor.data_ptr() or not (any(tensor.stride()) or tensor.requires_grad or tensor.any())


def _place(tensor: Tensor) -> tuple[Any, ...]:
    """Tells tensors apart by their elements, since autograd hands back what it saved as new objects."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _tensors(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    lists = (item if isinstance(item, list | tuple) else [item] for item in (*args, *kwargs.values()))
    return [leaf for items in lists for leaf in items if isinstance(leaf, Tensor)]
