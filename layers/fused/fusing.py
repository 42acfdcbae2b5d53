"""`fuse`: unchanged broadcast code, with its cubes in the kernels."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn

from linearbench.copies import with_own_code
from linearbench.kernels import torch_private

if TYPE_CHECKING:  # it needs sympy, which is slow to import
    from linearbench.kernels.fusion.notes import Note

_NUMBERS = itertools.count()
# Modes, dtypes, and one row or several soon make more than the usual 8 graphs. Old torch has no option.
_LIMIT: dict[str, Any] = (
    {"recompile_limit": 64} if "recompile_limit" in inspect.signature(torch.compile).parameters else {}
)


class Explanation(list["Note"]):
    """A note for each reduction that was fused and each cube that is stored, in the calls so far."""

    has_run = False

    def __repr__(self) -> str:
        if self:
            return "\n".join(map(str, self))
        nothing = "no call so far had a broadcast that ends in a reduction; with one row there may be none"
        return nothing if self.has_run else "it has not been called yet"


class FusedFunction:
    def __init__(self, function: Callable[..., Any]):
        functools.update_wrapper(self, function, updated=())
        self._plain, self._explanation = function, Explanation()
        own = with_own_code(_call, f"fused_{next(_NUMBERS)}")
        self._compiled = torch.compile(own, backend=self._compile_graph, **_LIMIT)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch_private.is_transformed():
            return self._plain(*args, **kwargs)
        self._explanation.has_run = True
        try:
            return self._compiled(self._plain, *args, **kwargs)
        except RuntimeError as error:
            if not torch_private.is_tracing_error(error):
                raise
        return self._plain(*args, **kwargs)  # to raise in its own words

    def __reduce__(self) -> tuple[Any, ...]:
        return fuse, (self._plain,)

    def explain(self) -> Explanation:
        return self._explanation

    def _compile_graph(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        from linearbench.kernels.fusion.backend import compile_graph

        return compile_graph(graph, inputs, hear=self._hear)

    def _hear(self, note: "Note") -> None:
        if not any(note._replace(shape=known.shape) == known for known in self._explanation):
            self._explanation.append(note)


def fuse(module: Callable[..., Any]) -> Any:
    """The same module or function, with each broadcast that ends in a reduction run as one kernel.

    A module's fused form is a second face of it: parameters, buffers, hooks and mode are the same objects.
    What cannot be fused runs as before.

    Returns:
        A callable, whose `explain()` says what was fused, what was not, and why.

    Example:
        >>> fast = fuse(MyLayer(576, 1024))
        >>> fast(x).sum().backward()
        >>> print(fast.explain())
    """
    if not callable(module) or isinstance(module, type):
        raise TypeError(f"fuse takes a built module or a function, got {module!r}")
    if isinstance(module, FusedFunction | _FusedModule):
        return module
    if not isinstance(module, nn.Module):
        return FusedFunction(module)
    plain: Any = type(module)
    fused: Any = object.__new__(_fused_class(plain))
    object.__setattr__(fused, "__dict__", vars(module))
    object.__setattr__(fused, "_faces", (module, FusedFunction(module.forward)))
    return fused


class _FusedModule:
    __slots__ = ()
    _faces: tuple[nn.Module, FusedFunction]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "_faces"):  # made from the class, as a slice of a Sequential is
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return self._faces[1](*args, **kwargs)

    def explain(self) -> Explanation:
        return self._faces[1].explain()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return fuse, (self._faces[0],)


@functools.lru_cache(maxsize=256)
def _fused_class(plain: type[nn.Module]) -> type:
    # A slot, since the instance's dict is the plain module's.
    return type(plain)(f"Fused{plain.__name__}", (_FusedModule, plain), {"__slots__": ("_faces",)})  # type: ignore[misc]


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
