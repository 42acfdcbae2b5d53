"""Every way to lay a problem out gives the same values, whichever the planner would choose."""

import itertools

import pytest
import torch
from test_fused import assert_exact

from linearbench.kernels.cpu import blocking, launch, planning, tiling
from linearbench.layers import broadcast_reduce


def integers(batch, width, outputs, dtype):
    return (torch.randint(-3, 4, (rows, width)).to(dtype) for rows in (batch, outputs))


@pytest.fixture
def tiny_caches(monkeypatch, replanned, threads):
    """Small problems then take several blocks, tasks and threads."""
    for name, value in {"_HELD_ROW": 128, "_SWEPT_BLOCK": 8192, "_PER_THREAD": 1}.items():
        monkeypatch.setattr(blocking, name, value)
    monkeypatch.setattr(tiling, "_FAR_APART", 16)
    threads(3)


@pytest.mark.parametrize("choice", range(4))
@pytest.mark.parametrize(
    ("op", "reduce", "dtype"),
    [("product", "sum", torch.bfloat16), ("l1", "sum", torch.float32), ("add", "max", torch.float64)],
)
def test_each_role_for_the_axes(tiny_caches, monkeypatch, choice, op, reduce, dtype):
    every = planning._roles
    monkeypatch.setattr(
        planning, "_roles", lambda axes: itertools.islice(itertools.cycle(every(axes)), choice, choice + 1)
    )
    assert_exact(*integers(53, 77, 71, dtype), op, reduce)


@pytest.mark.parametrize("joins", [False, True])
def test_a_sum_split_among_threads(tiny_caches, monkeypatch, joins):
    monkeypatch.setattr(blocking, "_JOINING", -1e9)
    monkeypatch.setattr(launch, "_WORTH_JOINING", 100 * joins)
    assert_exact(*integers(70, 67, 101, torch.float16), lambda x, w: torch.relu(x - w.abs()) * x + w * w)


def test_a_weight_streamed_in_place(tiny_caches):
    assert_exact(*integers(2, 150, 70, torch.float32), "product")


@pytest.mark.parametrize("features", [(32, 16), (16, 32)], ids=["AVX2", "NEON"])
def test_other_processors(processor, features):
    processor(*features)
    assert_exact(*integers(3, 37, 29, torch.bfloat16), "product")
    assert_exact(*integers(21, 37, 29, torch.float32), "l1")
    assert_exact(*integers(21, 37, 29, torch.float64), "add", "max")


def test_a_changing_batch_size_needs_few_kernels(replanned):
    x, weight = integers(400, 64, 64, torch.float32)
    before = launch._compiled.cache_info().misses
    for rows in range(9, 400, 7):
        assert torch.equal(broadcast_reduce(x[:rows], weight, "product"), x[:rows] @ weight.T)
    assert launch._compiled.cache_info().misses - before <= 6
