"""Devices, cores and free memory, a container's limits included; and torch's settings for a case."""

import math
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch

from linearbench.copies import random_state_kept
from linearbench.errors import UsageError
from linearbench.kernels.torch_private import compiler_settings, is_compiler_loaded
from linearbench.measure import allocator, precision

_NO_MEMORY = re.compile(
    r"out.of.memory|(not enough|insufficient) (\w+ )?memory|alloc(ation)?_failed|bad.alloc"
    r"|(can't|cannot|could not|failed to|unable to) allocate|allocation failed",
    re.IGNORECASE,
)
_MEMORY_FILES = (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes"))


def devices(asked: Sequence[str] = ()) -> list[str]:
    present = ["cpu", *(f"cuda:{i}" if i else "cuda" for i in range(torch.cuda.device_count()))]
    for device in asked:
        if device not in present:
            raise UsageError(
                f"device {device} is not available: torch {torch.__version__} finds {', '.join(present)}"
            )
    return list(asked) or present[:2]


def all_cores() -> int:
    """torch's own count, which obeys OMP_NUM_THREADS, or a container's quota if that is lower."""
    counts = [torch.get_num_threads()]
    for folder in _cgroups("cpu") if "OMP_NUM_THREADS" not in os.environ else ():
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(
            folder / "cpu.cfs_period_us"
        )
        if words and words[0].isdecimal():
            counts.append(math.ceil(int(words[0]) / int(words[1])))
    return min(counts)


def free_bytes(device: str, root: Path = Path("/")) -> int:
    if device != "cpu":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    amounts = [psutil.virtual_memory().available]
    for folder in _cgroups("memory", root):
        for limit_file, usage_file in _MEMORY_FILES:
            limit, words = _words(folder / limit_file), _words(folder / "memory.stat")
            if limit and limit[0].isdecimal():
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                cache = sum(
                    stat.get(f"total_{key}", stat.get(key, 0)) for key in ("inactive_file", "active_file")
                )
                amounts.append(int(limit[0]) - int(_words(folder / usage_file)[0]) + cache)
    return min(amounts)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whatever allocator failed, and whatever exception the layer made of that."""
    if error is None:
        return False
    failed = isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(error))
    return bool(failed) or is_out_of_memory(error.__cause__)


@contextmanager
def settings(device: str, threads: int | None = None, tf32: bool = False) -> Iterator[None]:
    """Set the thread count, and give conv and matmul the same arithmetic."""
    before = torch.get_num_threads()
    try:
        if threads not in (None, before):
            torch.set_num_threads(threads or before)
        with precision.pinned(device, tf32):
            yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)


@contextmanager
def apart(device: str = "cpu") -> Iterator[None]:
    """Clear of the caller's modes, and with no effect on the caller's settings or random state."""
    if device != "cpu":
        torch.cuda.init()
    with (
        settings(device),
        random_state_kept(),
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(torch.device(device).type, enabled=False),
    ):
        yield


@contextmanager
def steady_state() -> Iterator[None]:
    """Keep a case's figure from depending on what ran before it.

    torch.compile goes over to dynamic shapes at its second shape, so it is made to compile each afresh.
    """
    allocator.age()
    # Loading the compiler takes over a second, and a layer that uses it has done so.
    with any_number_of_compiles(automatic_dynamic_shapes=False) if is_compiler_loaded() else nullcontext():
        yield


def any_number_of_compiles(**more: Any) -> AbstractContextManager[Any]:
    """torch.compile would give up on a function at its ninth shape."""
    return compiler_settings(recompile_limit=10**4, accumulated_recompile_limit=10**5, **more)


def _cgroups(controller: str, root: Path = Path("/")) -> list[Path]:
    """This process's control group and its ancestors, in versions 1 and 2."""
    folders = []
    for entry in _words(root / "proc/self/cgroup"):
        _, controllers, group = [*entry.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / controllers / part for part in (own, *own.parents)]
    return folders


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []
