"""What was fused, what was not, and why."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from linearbench.kernels import torch_private
from linearbench.kernels.fusion.calls import name_of
from linearbench.kernels.fusion.reading import Stored


class Note(NamedTuple):
    """About one reduction that was fused, or one cube that has to be stored."""

    is_fused: bool
    in_forward: bool
    shape: tuple[int, ...]  # of the cube, in the call that was compiled
    what: str
    code: str  # the user's line

    def __str__(self) -> str:
        if not self.shape:
            return f"not fused: {self.what}"
        when, cube = "forward" if self.in_forward else "backward", " × ".join(map(str, self.shape))
        verdict = f"fused: {when}, {cube}" if self.is_fused else f"not fused: {when}, {cube} is stored"
        return f"{verdict}: {self.what}" + (f"\n    {self.code}" if self.code else "")


def fused(call: fx.Node, shape: Sequence[Any], path: str, in_forward: bool) -> Note:
    where = path if path.startswith("tiles") else f"a {path}"
    return _note(True, in_forward, shape, f"{name_of(call)}, in {where}", call)


def stored(found: Stored, in_forward: bool) -> Note:
    cube, user, why = found
    if user.op == "output":
        return _note(
            False, in_forward, cube.meta["val"].shape, "it is a result, or crosses a graph break", cube
        )
    return _note(
        False, in_forward, cube.meta["val"].shape, why or f"{name_of(user) or user.name} needs it whole", user
    )


def failed(error: Exception) -> Note:
    return Note(False, True, (), f"a graph runs as before, since fusing it raised: {error!r}", "")


def _note(is_fused: bool, in_forward: bool, shape: Sequence[Any], what: str, call: fx.Node) -> Note:
    lines = [line.strip() for line in (call.stack_trace or "").splitlines() if line.strip(" ^~")]
    code = lines[-1] if lines and not lines[-1].startswith("File ") else ""
    return Note(is_fused, in_forward, tuple(map(torch_private.size_hint, shape)), what, code)
