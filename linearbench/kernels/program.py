"""An elementwise function as a list of ATen calls, in a form that can be hashed and stored."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The operands are 2-D, and each has two of the axes b (batch), o (output) and k (input feature).
X, WEIGHT, Y = "bk", "ok", "bo"


class Program(NamedTuple):
    """`text` is JSON: a list of [name, arguments, keywords], of which the last is the result.

    An argument is a literal, {"node": i}, {"constant": i} or {"dtype": name}. Constants are kept
    out of the text so that a changing value needs no new kernel.
    """

    text: str
    constants: tuple[float, ...]


@lru_cache(maxsize=256)
def nodes(text: str) -> list[tuple[str, list[Any], dict[str, Any]]]:
    return json.loads(text)


def reads(program: Program, position: int) -> bool:
    return any(name == "operand" and arguments == [position] for name, arguments, _ in nodes(program.text))


def evaluate(program: Program, operands: Sequence[Tensor]) -> Tensor:
    """Run the program in plain torch, on operands that broadcast against each other."""
    values: list[Tensor] = []

    def resolve(argument: Any) -> Any:
        match argument:
            case {"node": index}:
                return values[index]
            case {"constant": index}:
                return program.constants[index]
            case {"dtype": name}:
                return getattr(torch, name)
        return argument

    for name, arguments, keywords in nodes(program.text):
        args = [resolve(argument) for argument in arguments]
        if name == "operand":
            values.append(operands[args[0]])
        elif name == "scalar":
            values.append(torch.full((), args[0], dtype=args[1], device=operands[0].device))
        elif name == "cast":
            values.append(args[0].to(args[1]))
        else:
            packet, overload = name.split(".")
            function = getattr(getattr(torch.ops.aten, packet), overload)
            values.append(function(*args, **{key: resolve(value) for key, value in keywords.items()}))
    return values[-1]
