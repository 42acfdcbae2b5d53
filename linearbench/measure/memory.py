"""Exact memory figures, and the back end that ran, from one profiled call."""

import json
import os
import sys
import tempfile
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.autograd.profiler import profile, record_function  # torch.profiler would load the compiler

from linearbench.errors import DiskError
from linearbench.measure.allocator import glibc
from linearbench.measure.steps import Step

_PYTHON_OBJECTS = 64 << 10  # what a call may hold in Python objects without that being data
_RESIDENT_NOISE = 8 << 20
_MARK = "linearbench::measured"
CONV_BACKENDS = {
    "mkldnn_convolution": "oneDNN",
    "cudnn_convolution": "cuDNN",
    "_nnpack_spatial_convolution": "NNPACK",
    "_slow_conv2d": "torch's im2col conv",
}


@dataclass(frozen=True)
class Usage:
    peak_bytes: int  # above what was live before the call, NumPy's arrays included
    kept_bytes: int  # still live when it returned, apart from a tensor that it returned
    outside_bytes: int  # allocated outside torch: all of NumPy's, and a lower limit for native code's
    backend: str
    seconds: float  # rough: the meters slow a call down


def usage(step: Step, dtype: torch.dtype = torch.float32) -> Usage:
    """Memory for one call. Whatever the call sets up once should be in place already."""
    on_gpu = step.device != "cpu"
    with _quiet(), torch.set_grad_enabled(step.needs_grad), tempfile.TemporaryDirectory() as folder:
        # Prepared under the profiler too, which only reports frees of blocks that it saw made.
        with profile(use_kineto=True, profile_memory=not on_gpu) as profiler:
            state = step.prepare()
            with _resident_meter() as resident, _cuda_meter(step.device) as on_device:
                with _python_meter() as outside, record_function(_MARK):
                    start = perf_counter()
                    result = step.run(state)
                    if on_gpu:
                        torch.cuda.synchronize(step.device)
                    seconds = perf_counter() - start
                grown = resident()
        try:
            profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
            events = json.loads(trace.read_bytes())["traceEvents"]
        except (OSError, ValueError, RuntimeError) as error:
            raise DiskError("cannot write the profiler's trace: is the temporary folder full?") from error
    peak, kept, allocated = (*on_device(), grown) if on_gpu else _cpu_bytes(events)
    outside_peak, outside_kept = (n if n > _PYTHON_OBJECTS else 0 for n in outside())
    if not on_gpu:
        peak, kept = peak + outside_peak, kept + outside_kept
    if not outside_peak and grown - allocated > _RESIDENT_NOISE:
        outside_peak = grown - allocated  # flagged only: it is too rough to add to a figure that gates
    if isinstance(result, torch.Tensor):
        returned = result.untyped_storage().nbytes()
        kept -= -(-returned // 512) * 512 if on_gpu else returned  # CUDA's blocks come in 512s
    names = {event.get("name", "") for event in events}
    return Usage(peak, max(0, kept), outside_peak, _backend(names, on_gpu, dtype), seconds)


def _cpu_bytes(events: list[dict[str, Any]]) -> tuple[int, int, int]:
    """The peak, what was kept, and the sum of all allocations.

    Only these raw events see oneDNN's scratch and compiled code; their running total drifts.
    """
    start = next(event["ts"] for event in events if event.get("name") == _MARK)
    memory = sorted(
        (event for event in events if event.get("name") == "[memory]"), key=lambda event: event["ts"]
    )
    live: set[int] = set()
    changes = []
    for event in memory:
        size, address = event["args"]["Bytes"], event["args"]["Addr"]
        if size > 0 or address in live:  # a block from an earlier profile may be freed in this one
            (live.add if size > 0 else live.remove)(address)
            changes += [size] if event["ts"] >= start else []
    totals = list(accumulate(changes, initial=0))
    return max(totals), totals[-1], sum(size for size in changes if size > 0)


@contextmanager
def _cuda_meter(device: str) -> Iterator[Callable[[], tuple[int, int]]]:
    before = 0
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    yield lambda: (
        torch.cuda.max_memory_allocated(device) - before,
        torch.cuda.memory_allocated(device) - before,
    )


@contextmanager
def _python_meter() -> Iterator[Callable[[], tuple[int, int]]]:
    """tracemalloc sees NumPy's arrays and Python's buffers, and no tensors."""
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    tracemalloc.reset_peak()
    before = kept = peak = tracemalloc.get_traced_memory()[0]
    try:
        yield lambda: (peak - before, kept - before)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        if not was_tracing:
            tracemalloc.stop()


@contextmanager
def _resident_meter() -> Iterator[Callable[[], int]]:
    """How far the process's resident memory rose: the only sign of a C or Rust library's buffers."""

    def high_water() -> int:
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    if not glibc() or not os.access(reset := Path("/proc/self/clear_refs"), os.W_OK):
        yield lambda: 0
        return
    glibc().malloc_trim(0)  # or a reused block would not show
    reset.write_text("5")
    before = high_water()
    yield lambda: high_water() - before


def _backend(names: set[str], on_gpu: bool, dtype: torch.dtype) -> str:
    operators = {name.removeprefix("aten::") for name in names}
    found = [label for key, label in CONV_BACKENDS.items() if any(op.startswith(key) for op in operators)]
    if operators & {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}:
        is_mkl = torch.backends.mkl.is_available() and dtype.itemsize >= 4
        found.append("cuBLAS" if on_gpu else "MKL" if is_mkl else "torch's matmul")
    if operators & {"linearbench::reduce", "linearbench::run"}:
        found.append("fused kernel")
    if any(name.startswith(("Torch-Compiled Region", "CompiledFunction")) for name in names):
        found.append("torch.compile")
    return " + ".join(found) or "other torch operators"


@contextmanager
def _quiet() -> Iterator[None]:
    """The profiler logs from C++ straight to the file descriptor."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("w") as null, warnings.catch_warnings(action="ignore"):
            os.dup2(null.fileno(), 2)
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
