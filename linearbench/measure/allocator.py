"""Keep glibc's malloc from carrying one case's history into the next. Elsewhere these do nothing."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

LARGE = 32 << 20  # from here on a block is mapped afresh, and its pages are faulted in on each call
_UNDER_LARGE = LARGE - (64 << 10)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def glibc() -> Any:
    if platform.libc_ver()[0] != "glibc":
        return None
    library = ctypes.CDLL(None)
    library.malloc.restype, library.malloc_usable_size.restype = ctypes.c_void_p, ctypes.c_size_t
    return library


@cache
def age() -> None:
    """Go at once to the threshold that malloc creeps up to in a long program, by freeing one large block."""
    if glibc():
        glibc().free(ctypes.c_void_p(glibc().malloc(_UNDER_LARGE)))


def settle() -> None:
    """Also keep the top of the heap, whose size depends on history. There is no way back."""
    if glibc():
        glibc().mallopt(_M_MMAP_THRESHOLD, LARGE)
        glibc().mallopt(_M_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def fresh_large_blocks(peak_bytes: int) -> Iterator[None]:
    """Plug the heap's large holes. A 75 MB tensor that falls into one runs six times as fast."""
    plugs: list[ctypes.c_void_p] = []
    try:
        while glibc() and peak_bytes >= LARGE and len(plugs) < 1000:
            plugs.append(ctypes.c_void_p(glibc().malloc(LARGE)))
            if not 0 <= glibc().malloc_usable_size(plugs[-1]) - LARGE < 1024:
                break  # rounded up to a page, so it was mapped: no hole is left
        yield
    finally:
        for plug in plugs:
            glibc().free(plug)


@contextmanager
def pages_kept(size: int) -> Iterator[None]:
    """Make a hole of this size in the heap. Large tensors fall into it, and its pages stay when they go.

    This changes no setting of malloc's, since none can be read, and so none could be put back.
    """
    age()
    count = -(-size // _UNDER_LARGE) + 1 if glibc() else 0
    blocks = sorted(glibc().malloc(_UNDER_LARGE - (64 << 10)) or 0 for _ in range(count))
    try:
        for block in blocks[:-1]:  # the last keeps the hole from being the top, which malloc gives back
            glibc().free(ctypes.c_void_p(block))
        yield
    finally:
        for block in blocks[-1:]:
            glibc().free(ctypes.c_void_p(block))
            glibc().malloc_trim(0)
