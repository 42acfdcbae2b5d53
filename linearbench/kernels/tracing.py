"""Record an op, and each derivative that autograd gives it, as a `Program`."""

import json
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from linearbench.kernels.apart import apart, is_plain, on_a_new_thread
from linearbench.kernels.fingerprint import fingerprint
from linearbench.kernels.program import WEIGHT, Program, X
from linearbench.kernels.torch_private import TorchDispatchMode

Op = Callable[[Tensor, Tensor], Tensor]

NAMED_OPS: dict[str, Op] = {
    "product": lambda x, w: x * w,
    "l1": lambda x, w: (x - w).abs(),
    "sqdist": lambda x, w: (x - w).square(),
    "add": lambda x, w: x + w,
}

_SAME_VALUES = {"alias", "detach", "expand", "view", "_unsafe_view", "unsqueeze", "squeeze"}
_FILLS = {"zeros_like": 0, "new_zeros": 0, "ones_like": 1, "new_ones": 1, "full_like": None, "fill": None}
# Elementwise, though torch does not tag them so.
_UNTAGGED = {"rsub", "where", "masked_fill", "floor_divide", "hardswish", "mish", "softplus", "huber_loss"}
_UNTAGGED |= {"leaky_relu", "hardtanh", "hardsigmoid", "elu", "gelu", "silu", "threshold"}
_READS_VALUES = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)
_WIDE_INTEGERS = (torch.int32, torch.int64)  # small ones are exact in floating point
# These stay in the program's text, where the compiler can fold them.
_FOLDED = (0, 1, -1, 2, 0.5)


class Term:
    """An elementwise function of operands that lie on `axes`."""

    def __init__(self, tape: "_Tape", value: Tensor, operands: tuple[Tensor, ...], axes: tuple[str, ...]):
        self._tape, self._value, self._operands, self.axes = tape, value, operands, axes
        self._partials: dict[tuple[int, str], Term] = {}
        self.vet: Callable[[Term, int], None] | None = None  # raises if a partial cannot be trusted
        self.program, self.repeatable = tape.program(value, operands), not tape.drew_random

    def partial(self, index: int, factor_axes: str) -> "Term":
        """The derivative in one operand, times a new last operand that lies on `factor_axes`."""
        if (index, factor_axes) not in self._partials:
            found = apart(self._differentiate, index, factor_axes)
            if self.vet:
                apart(self.vet, found, index)
            self._partials[index, factor_axes] = found
        return self._partials[index, factor_axes]

    def has_own_backward(self) -> bool:
        pending, seen = [self._value.grad_fn], set()
        while pending:
            if (node := pending.pop()) and node not in seen:
                seen.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in seen)

    def _differentiate(self, index: int, factor_axes: str) -> "Term":
        operand, gradient = self._operands[index], None
        factor = self._tape.operand(self._value.shape, operand.dtype)
        if self._value.requires_grad:
            with self._tape:
                (gradient,) = torch.autograd.grad(
                    self._value, operand, factor, create_graph=True, allow_unused=True
                )
        value = torch.zeros((), dtype=operand.dtype) if gradient is None else gradient
        return Term(self._tape, value, (*self._operands, factor), (*self.axes, factor_axes))


def trace(op: str | Op, width: int, dtype: torch.dtype) -> Term:
    """The op is traced again on every call unless nothing that it reads can have changed."""
    if isinstance(op, str):
        return _named(op, dtype)
    identity = fingerprint(op)
    if identity is None:
        return apart(_trace, op, width, dtype, torch.is_grad_enabled())
    slot = _slot(identity, width, dtype)
    if not slot or not slot[0].repeatable:
        slot[:] = [on_a_new_thread(_trace, op, width, dtype, True)]
    return slot[0]


@lru_cache(maxsize=256)
def _slot(*key: Any) -> list[Term]:
    return []


@cache
def _named(name: str, dtype: torch.dtype) -> Term:
    return on_a_new_thread(_trace, NAMED_OPS[name], 2, dtype, True)


def _trace(op: Op, width: int, dtype: torch.dtype, differentiable: bool) -> Term:
    record = partial(_record, op, width=width, dtype=dtype, differentiable=differentiable)
    term = record(1, 1)
    # Once for each op: the stand-ins' sizes are not the operands', so it must not depend on them.
    if not (vetted := _slot("vetted", getattr(op, "__code__", None), term.program.text)):
        if record(2, 3).program != term.program == record(1, 1).program:
            raise ValueError("op must be elementwise: it may read shape[-1], but no other size")
        vetted.append(term)
    if term.has_own_backward():
        term.vet = partial(_require_linear_backward, op, record)
    return term


def _require_linear_backward(op: Op, record: Callable[[int, int], Term], found: Term, index: int) -> None:
    """With several rows and outputs autograd sums over the broadcast, and the tape sees what follows that."""
    if not (vetted := _slot("backward", getattr(op, "__code__", None), index, found.program.text)):
        vetted.append(record(2, 3).partial(index, found.axes[-1]))


def _record(op: Op, rows: int, outputs: int, width: int, dtype: torch.dtype, differentiable: bool) -> Term:
    tape = _Tape(differentiable, dtype)
    # Of the ranks that they have in op(x.unsqueeze(-2), weight).
    x, weight = tape.operand((rows, 1, max(width, 1)), dtype), tape.operand((outputs, max(width, 1)), dtype)
    with tape, _Boundary(tape):
        value = op(x, weight)
        if not isinstance(value, Tensor) or value.shape not in (x.shape, weight.shape, (rows, *weight.shape)):
            raise ValueError("op must be elementwise: it must return a tensor of its arguments' shape")
        value = value.to(dtype)
    tape.in_backward = True
    return Term(tape, value, (x, weight), (X, WEIGHT))


class _Boundary(TorchFunctionMode):
    """Refuses what never reaches the dispatcher, and so would go unrecorded."""

    def __init__(self, tape: "_Tape"):
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [item for item in _flatten([*args, *(kwargs or {}).values()]) if isinstance(item, Tensor)]
        if not all(map(is_plain, tensors)):
            raise ValueError(
                "op closes over a tensor that torch.func or forward-mode autograd follows, and only x and "
                "weight are followed: apply it to x, weight or the result outside the op"
            )
        if func in _READS_VALUES and self._tape.has(args[0]):
            raise ValueError(f"op must stay in torch, but it calls {func.__name__} on what it is given")
        return func(*args, **(kwargs or {}))


class _Node:
    def __init__(self, name: str, args: Any = (), kwargs: Any = None, summed: bool = False):
        self.name, self.args, self.kwargs, self.summed = name, args, kwargs or {}, summed


class _Tape(TorchDispatchMode):
    """Watches ATen calls on small stand-ins for the operands."""

    def __init__(self, differentiable: bool, dtype: torch.dtype):
        super().__init__()
        self._dtype = dtype
        self.differentiable, self.in_backward, self.drew_random = differentiable, False, False
        # By address, so that views follow in-place writes. Holding the tensor keeps its address taken.
        self._traced: dict[int, tuple[_Node, Tensor]] = {}

    def operand(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.ones(shape, dtype=dtype, requires_grad=self.differentiable)
        self._traced[tensor.data_ptr()] = _Node("operand"), tensor
        return tensor

    def has(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() in self._traced

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [item for item in _flatten([*args, *kwargs.values()]) if isinstance(item, Tensor)]
        outside = [tensor for tensor in tensors if tensor.data_ptr() not in self._traced]
        if self.differentiable and any(tensor.requires_grad for tensor in outside):
            raise ValueError(
                "op closes over a tensor that requires grad, and only x and weight get gradients: "
                "detach it, or apply it to x, weight or the result outside the op"
            )
        if len(outside) == len(tensors):
            self.drew_random |= torch.Tag.nondeterministic_seeded in func.tags
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if name.endswith("_") and self._node(args[0]).name == "operand":
            raise ValueError("op must not change its arguments in place")
        node = self._record(func, name.rstrip("_"), args, kwargs)
        # The stand-ins are on the CPU, wherever a closed-over number is.
        result = func(*(arg.cpu() if isinstance(arg, Tensor) else arg for arg in args), **kwargs)
        # The kernels compute in one type, so the program must say where torch uses another.
        if result.dtype not in (self._dtype, *_WIDE_INTEGERS) and node.name not in ("cast", "scalar"):
            node = _Node("cast", (node, result.dtype), summed=node.summed)
        self._traced[result.data_ptr()] = node, result
        return result

    def _record(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> _Node:
        if name in _SAME_VALUES and func is not torch.ops.aten.view.dtype:
            return self._node(args[0])
        if name in _FILLS:
            fill = _FILLS[name]
            return _Node(
                "scalar", (float(args[1] if fill is None else fill), kwargs.get("dtype") or args[0].dtype)
            )
        if name in ("_to_copy", "clone"):
            source = self._node(args[0])
            return _Node("cast", (source, kwargs.get("dtype") or args[0].dtype), summed=source.summed)
        if name == "sum" and self.in_backward and _keeps_features(*args):
            return _Node("cast", (self._node(args[0]), args[0].dtype), summed=True)
        inputs = [self._node(arg) if isinstance(arg, Tensor) else arg for arg in args]
        summed = any(isinstance(item, _Node) and item.summed for item in inputs)
        elementwise = torch.Tag.pointwise in func.tags or name.removesuffix("_backward") in _UNTAGGED
        random = torch.Tag.nondeterministic_seeded in func.tags
        if not elementwise or random:
            raise ValueError(f"op must be elementwise and repeatable, but it calls {func}")
        if summed and not _commutes_with_sum(name, inputs):
            raise ValueError(
                f"op must be elementwise, but a backward calls {func} on a gradient that is a sum over rows "
                "or outputs: apply that function to x or weight outside the op"
            )
        return _Node(f"{name}.{func.__name__.partition('.')[2]}", inputs, kwargs, summed)

    def _node(self, tensor: Tensor) -> _Node:
        if tensor.data_ptr() in self._traced:
            return self._traced[tensor.data_ptr()][0]
        if self.in_backward and not tensor.any():  # autograd makes the derivative of `sgn` from nothing
            return _Node("scalar", (0.0, tensor.dtype))
        if tensor.numel() != 1 or tensor.dim() > 1:
            raise ValueError(
                f"op uses a tensor of shape {tuple(tensor.shape)} that torch did not compute from its "
                "arguments; it may close over single numbers only"
            )
        return _Node("scalar", (tensor.item(), tensor.dtype))

    def program(self, value: Tensor, operands: tuple[Tensor, ...]) -> Program:
        """Only the calls that `value` depends on."""
        positions = {self._node(operand): index for index, operand in enumerate(operands)}
        lines: list[Any] = []
        constants: list[float] = []
        emitted: dict[_Node, int] = {}

        def encode(item: Any, fold: bool = False) -> Any:
            if isinstance(item, _Node):
                if item not in emitted:
                    args = [positions[item]] if item.name == "operand" else item.args
                    fold = item.name == "pow.Tensor_Scalar"
                    keywords = {key: encode(keyword) for key, keyword in item.kwargs.items()}
                    lines.append([item.name, [encode(arg, fold) for arg in args], keywords])
                    emitted[item] = len(lines) - 1
                return {"node": emitted[item]}
            if isinstance(item, torch.dtype):
                return {"dtype": str(item).removeprefix("torch.")}
            if isinstance(item, float) and not fold and item not in _FOLDED:
                constants.append(item)
                return {"constant": len(constants) - 1}
            return item

        encode(self._node(value))
        return Program(json.dumps(lines), tuple(constants))


def _commutes_with_sum(name: str, inputs: list[Any]) -> bool:
    """Whether a call on a gradient that has been summed over rows can be made on each row instead."""
    summed = [isinstance(item, _Node) and item.summed for item in inputs]
    zeros = [
        item.name == "scalar" and item.args[0] == 0 if isinstance(item, _Node) else item == 0
        for item in inputs
    ]
    if name in ("add", "sub", "where", "masked_fill"):
        terms = {"where": (1, 2), "masked_fill": (0, 2)}.get(name, (0, 1))
        return all(summed[i] or zeros[i] for i in terms) and sum(summed) == sum(summed[i] for i in terms)
    is_linear_in_first = name in ("neg", "div") or name.endswith("_backward")
    return sum(summed) == 1 and (name == "mul" or (is_linear_in_first and summed[0]))


def _keeps_features(tensor: Tensor, dims: list[int] | None = None, *_: Any) -> bool:
    return bool(dims) and not {tensor.dim() - 1, -1} & set(dims or ())


def _flatten(items: list[Any]) -> list[Any]:
    return [leaf for item in items for leaf in (item if isinstance(item, list | tuple) else [item])]
