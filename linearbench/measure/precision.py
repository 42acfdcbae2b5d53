"""Fix float32's arithmetic while layers are judged or timed, whichever of torch's two APIs they use.

Torch refuses to read `allow_tf32` or the matmul precision once an `fp32_precision` contradicts it,
so we keep the two in step and put both back.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.backends import cuda, cudnn


@contextmanager
def pinned(device: str, tf32: bool) -> Iterator[None]:
    """Full precision in matmul and conv alike; with `tf32`, TF32 in both on CUDA."""
    backends: Any = torch.backends
    on_cpu = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    on_gpu = [] if device == "cpu" else [cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    with ExitStack() as undo:
        for operator in on_cpu + on_gpu:
            undo.callback(_restore, operator, operator.fp32_precision)
            operator.fp32_precision = "ieee"
        if on_gpu:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            undo.callback(setattr, cudnn, "allow_tf32", _old_cudnn_flag())
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
            cudnn.allow_tf32 = tf32
            for operator in on_cpu + on_gpu:
                operator.fp32_precision = "tf32" if tf32 and operator in on_gpu else "ieee"
            for flag in "allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction":
                undo.callback(setattr, cuda.matmul, flag, getattr(cuda.matmul, flag))
                setattr(cuda.matmul, flag, False)
        yield


@contextmanager
def deterministic_convolutions() -> Iterator[None]:
    """Not `cudnn.flags`, which reads `allow_tf32`."""
    with ExitStack() as undo:
        for flag, value in ("deterministic", True), ("benchmark", False):
            undo.callback(setattr, cudnn, flag, getattr(cudnn, flag))
            setattr(cudnn, flag, value)
        yield


@contextmanager
def flags_kept() -> Iterator[None]:
    """Put back the global flags that scripts tend to set."""
    backends: Any = torch.backends
    operators = [backends, cudnn, backends.mkldnn, cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    operators += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with ExitStack() as undo:
        for operator in reversed(operators):  # parents are restored first
            undo.callback(_restore, operator, operator.fp32_precision)
        with suppress(RuntimeError):  # the caller has used the newer API
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        for owner, flag in (
            (cudnn, "benchmark"),
            (cudnn, "deterministic"),
            (cudnn, "enabled"),
            (backends.mkldnn, "enabled"),
        ):
            undo.callback(_put_back, owner, flag, getattr(owner, flag))
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(
            torch.set_anomaly_enabled, torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        )
        yield


def _put_back(owner: Any, flag: str, value: bool) -> None:
    if getattr(owner, flag) != value:  # torch's test tools forbid setting them
        setattr(owner, flag, value)


def _old_cudnn_flag() -> bool:
    """Its value while every `fp32_precision` is "ieee": torch answers only if it is off."""
    try:
        return bool(cudnn.allow_tf32)
    except RuntimeError:
        return True


def _restore(operator: Any, precision: str) -> None:
    operator.fp32_precision = "none"  # a value that it inherited must go on following its parent
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision
