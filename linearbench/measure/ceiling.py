"""The most arithmetic that this machine is seen to do."""

from contextlib import suppress
from functools import partial

import torch

from linearbench.layers import FORMULATIONS
from linearbench.measure.clock import Stopwatch
from linearbench.measure.steps import step


def ceiling(device: str, dtype: torch.dtype, with_our_kernel: bool) -> float:
    """GFLOP/s of the best call of a large product, through BLAS, the conv library or our kernel."""
    best = 0.0
    for key in ("linear", "conv_1x1_nhwc", *["fused"] * with_our_kernel):
        size, seconds = 96, 0.0
        # A way that cannot run here sets no ceiling, and must not end a run that never asked for it.
        with suppress(Exception), torch.no_grad():
            while seconds < 0.002 and size < 8192:  # grown, since half types can be very slow
                size *= 2
                x = torch.randn(size, size).to(device, dtype)
                watch = Stopwatch(step(partial(FORMULATIONS[key](size, size).to(x), x), (), x, "forward"))
                seconds = min(watch.call() for _ in range(8))
                best = max(best, 2 * size**3 / seconds / 1e9)
    return best
