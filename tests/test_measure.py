import ctypes
import itertools
import math
import random
import sys

import numpy as np
import pytest
import torch

from linearbench.measure import allocator, clock, machine, paging
from linearbench.measure.forecast import Cost, Forecast
from linearbench.measure.memory import usage
from linearbench.measure.steps import Step, layer_step
from linearbench.results import statistics
from linearbench.results.case import MODES, Case
from linearbench.running import schedule
from linearbench.subjects.discovery import subject

MB = 1 << 20


def case(batch, layer="broadcast"):
    return Case(layer, "linear", "cpu", "float32", 1, 576, 1024, batch, "forward")


def step_of(key, mode, device="cpu"):
    layer = subject(key).build(576, 1024, True, device, torch.float32)
    return layer, layer_step(
        layer, torch.randn(32, 576, device=device), torch.randn(32, 1024, device=device), mode
    )


def test_allocations_of_known_size(device):
    def block(megabytes):
        return torch.empty(megabytes * MB, dtype=torch.uint8, device=device)

    kept = []

    def run(earlier):
        kept.append(block(1))
        block(8)
        return block(2)

    for _ in range(2):  # the profiler's own running total would drift
        used = usage(Step(run, lambda: block(64), device))
        assert (used.peak_bytes, used.kept_bytes, used.outside_bytes) == (9 * MB, MB, 0)


def test_the_broadcast_tensor_is_seen():
    output, products = 32 * 1024 * 4, 32 * 1024 * 576 * 4
    assert usage(step_of("linear", "forward")[1]).peak_bytes == output
    assert usage(step_of("broadcast", "forward")[1]).peak_bytes == products + 2 * output
    _, both = step_of("broadcast", "forward_backward")
    both.run(None)  # torch imports more at its first backward
    assert 2 * products < usage(both).peak_bytes < 2.1 * products


def test_numpy_is_counted():
    used = usage(Step(lambda _: np.ones(5 * MB, np.uint8).sum()))
    assert 5 * MB <= used.peak_bytes == used.outside_bytes < 5.1 * MB


@pytest.mark.skipif(not allocator.glibc(), reason="needs glibc")
def test_native_memory_is_flagged():
    def run(_):
        block = ctypes.c_void_p(allocator.glibc().malloc(40 * MB))
        ctypes.memset(block, 1, 40 * MB)
        allocator.glibc().free(block)

    used = usage(Step(run))
    assert used.outside_bytes > 35 * MB and used.peak_bytes == 0


@pytest.mark.parametrize("mode", MODES)
def test_steps_give_all_three_gradients_and_accumulate_none(mode):
    layer, step = step_of("linear", mode)
    result = step.run(step.prepare())
    shapes = [(32, 1024)] if mode == "forward" else [(32, 576), (1024, 576), (1024,)]
    assert [tensor.shape for tensor in ([result] if mode == "forward" else result)] == shapes
    assert layer.module.weight.grad is None


def test_pairing_cancels_drift_and_set_up_is_off_the_clock(monkeypatch):
    now = [0.0]

    def costing(seconds):
        def spend(_=None):
            now[0] += seconds * (1 + now[0] / 30)  # the machine gets slower and slower

        return spend

    monkeypatch.setattr(clock, "perf_counter", lambda: now[0])
    monkeypatch.setattr(schedule, "perf_counter", lambda: now[0])
    visits = schedule.paired_visits(lambda: (Step(costing(3e-3), costing(1e-3)), Step(costing(1e-3))), 10)
    ratio = statistics.ratio(visits)
    assert ratio.value == pytest.approx(3, rel=1e-3) and len(visits) == statistics.ENOUGH_VISITS


def test_a_first_call_that_compiles_spends_none_of_the_budget(monkeypatch):
    now, costs = [0.0], itertools.chain([5.0], itertools.repeat(1e-3))

    def spend(_):
        now[0] += next(costs)

    for module in clock, schedule:
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    assert len(schedule.paired_visits(lambda: (Step(spend), Step(spend)), 0.3)) == statistics.ENOUGH_VISITS


@pytest.mark.parametrize("count", [3, 8, 20])
def test_the_interval_covers_when_blocks_of_a_visit_are_dependent(count):
    draw = random.Random(0).gauss

    def visit():
        luck = draw(0, 0.05)
        return [1.5 * math.exp(luck + draw(0, 0.01)) for _ in range(5)], [1.0] * 5

    ratios = [statistics.ratio([visit() for _ in range(count)]) for _ in range(600)]
    assert 0.92 < sum(ratio.low <= 1.5 <= ratio.high for ratio in ratios) / len(ratios) < 0.98


@pytest.mark.parametrize(
    ("batch", "free", "status", "text"),
    [
        (4096, 4e9, "skipped_memory", "needs about 10 GB"),
        (10**9, 4e9, "skipped_memory", "TB"),
        (65536, 1e12, "skipped_time", "needs about 65.5 s"),
        (512, 4e9, None, ""),
    ],
)
def test_forecast(monkeypatch, batch, free, status, text):
    monkeypatch.setattr(machine, "free_bytes", lambda device: free)
    probed = []

    def probe(smaller):
        probed.append(smaller.batch)
        return Cost(1e-3 * smaller.batch, 4 * smaller.products)

    found, detail = Forecast(10).objection(case(batch), probe) or (None, "")
    assert found == status and text in detail and max(probed, default=0) <= batch / 4


def test_noise_at_small_batches_skips_nothing(monkeypatch):
    monkeypatch.setattr(machine, "free_bytes", lambda device: 4e9)
    forecast = Forecast(10)
    forecast.learn(case(1), Cost(0.04, 0)), forecast.learn(case(8), Cost(0.2, 0))
    assert forecast.objection(case(1024), lambda smaller: Cost(0.05, 0)) is None


def test_a_lean_layer_is_not_taken_for_a_broadcast(monkeypatch):
    monkeypatch.setattr(machine, "free_bytes", lambda device: 4e9)
    assert (
        Forecast(10).objection(case(8192, "linear"), lambda c: Cost(1e-5 * c.batch, 4096 * c.batch)) is None
    )


@pytest.mark.skipif(sys.platform != "linux", reason="control groups")
@pytest.mark.parametrize(
    ("entry", "folder", "limit", "used"),
    [
        ("0::/pod/job", "pod", "memory.max", "memory.current"),
        ("4:memory:/docker/abc", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_a_containers_limit_counts(write, here, entry, folder, limit, used):
    write("proc/self/cgroup", entry)
    for name, text in {
        limit: "1000000",
        used: "400000",
        "memory.stat": "anon 1\ninactive_file 100000",
    }.items():
        write(f"sys/fs/cgroup/{folder}/{name}", text)
    assert machine.free_bytes("cpu", here) == 700_000


def test_settings_are_restored():
    def state():
        return torch.get_num_threads(), torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    before = state()
    for tf32 in False, True:
        with machine.settings("cuda", 3, tf32):
            assert state() == (3, tf32, tf32)
    assert state() == before


PRECISION = """
import torch
from torch.backends import cuda, cudnn, mkldnn
from linearbench.measure import environment, machine, precision

def state():
    readers = torch.get_float32_matmul_precision, lambda: cudnn.allow_tf32, lambda: cuda.matmul.allow_tf32
    found = [op.fp32_precision for op in (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv)]
    for read in readers:
        try:
            found.append(read())
        except RuntimeError:
            found.append("refused")
    return found

for setting in (
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('highest'); cuda.matmul.fp32_precision = 'tf32'",
    "cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.fp32_precision = 'tf32'",
    "cudnn.allow_tf32 = False",
):
    exec(setting)
    before = state()
    environment.environment(0)
    with machine.settings("cuda"), precision.deterministic_convolutions():
        assert state() == ["ieee"] * 5 + ["highest", False, False], (setting, state())
    with machine.settings("cuda", tf32=True):
        assert state() == ["tf32"] * 3 + ["ieee"] * 2 + ["high", True, True], (setting, state())
    with machine.settings("cpu"):
        assert state()[3:5] == ["ieee"] * 2
    assert state() == before, (setting, state(), before)
"""


def test_either_precision_api_is_overridden_and_put_back(python):
    result = python("-c", PRECISION)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes.", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", True),
        ("CUDA error: out of memory", True),
        ("std::bad_alloc", True),
        ("[Errno 12] Cannot allocate memory", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("unsupported memory format Preserve", False),
    ],
)
def test_allocators_have_many_words_for_out_of_memory(text, answer):
    wrapped = ValueError("my layer failed")
    wrapped.__cause__ = RuntimeError(text)
    assert machine.is_out_of_memory(wrapped.__cause__) == machine.is_out_of_memory(wrapped) == answer


def test_a_layer_with_much_state_is_skipped_before_its_check_fills_memory(monkeypatch):
    monkeypatch.setattr(machine, "free_bytes", lambda device: 4e9)
    assert Forecast(10).objection(case(1), None) is None
    assert Forecast(10).objection(case(1), None, state=10**8)[0] == "skipped_memory"


@pytest.mark.skipif(not allocator.glibc(), reason="needs glibc's malloc")
def test_page_faults_are_counted_and_go_away_when_malloc_keeps_its_pages():
    step, size = Step(lambda _: torch.ones(10 << 20)), 40 << 20
    with allocator.fresh_large_blocks(size):
        (watch := clock.Stopwatch(step)).block()
        assert watch.page_faults[0] >= size >> 21  # huge pages are 2 MiB
        assert paging.time_with_pages_kept(lambda: step, size >> 12, size)
        watch.block()
        assert watch.page_faults[1] >= size >> 21
