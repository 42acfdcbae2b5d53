import math
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func
from torch.nn import functional
from torch.testing import assert_close

from linearbench.kernels.cpu import launch
from linearbench.kernels.problem import Reduction
from linearbench.layers import BroadcastReduce, FusedLinear, broadcast_reduce, execution_path
from linearbench.measure.memory import usage
from linearbench.measure.steps import step

PLAIN = {
    "product": lambda x, w: x * w,
    "l1": lambda x, w: (x - w).abs(),
    "sqdist": lambda x, w: (x - w) ** 2,
    "add": lambda x, w: x + w,
}
IN_KERNELS = {
    "gaussian": lambda x, w: (-0.3 * (x - w) ** 2).exp(),
    "extremes": lambda x, w: torch.maximum(x, w) - torch.minimum(x, 2 * w).clamp(-0.7, 0.9),
    "branches": lambda x, w: torch.where((x > w) & ~(w < -1), 1 - x, w / 3) + (x >= 0.2) * w,
    "roots": lambda x, w: (x * x + w * w + 0.1).sqrt() + (1.5 + w * w).rsqrt() / (2 + x.abs()),
    "activations": lambda x, w: (x * w).sigmoid() + functional.leaky_relu(x - w, 0.2) + (x + w).relu_(),
    "of w alone": lambda x, w: x * (w.sigmoid() + w.relu() + w.clamp(-0.5, 0.5)) + w**2,
    "in place on a copy": lambda x, w: x.clone().mul_(3) * w,
    "straight through": lambda x, w: x * (w + (w.sign() - w).detach()),
    "sine": lambda x, w: torch.sin(x * w),
    "softplus": lambda x, w: functional.softplus(x - w),
}
IN_TILES = {"lgamma": lambda x, w: torch.lgamma((x * w).abs() + 1)}


def plain(x, weight, op, reduce="sum"):
    values = PLAIN.get(op, op)(x.unsqueeze(-2), weight)
    found = getattr(values, reduce)(-1)
    return found.values if reduce in ("max", "min") else found


def results(function, x, weight, *args):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = function(x, weight, *args)
    grad = (torch.arange(y.numel()) % 7 - 2.5).view(y.shape).to(y)
    return y, *torch.autograd.grad(y, (x, weight), grad, materialize_grads=True)


def operands(batch, width, outputs, dtype=torch.float64, device="cpu"):
    return (torch.randn(rows, width, dtype=dtype, device=device) for rows in (batch, outputs))


def assert_as_plain(x, weight, *args, **tolerance):
    assert_close(results(broadcast_reduce, x, weight, *args), results(plain, x, weight, *args), **tolerance)


def assert_exact(x, weight, *args):
    """For operands with which only the last rounding can err."""
    expected = [tensor.to(x.dtype) for tensor in results(plain, x.double(), weight.double(), *args)]
    assert_close(results(broadcast_reduce, x, weight, *args), expected, atol=0, rtol=0)


@settings(max_examples=30)
@given(
    kind=st.sampled_from([*((op, "sum") for op in PLAIN), ("add", "max"), ("l1", "min")]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
    sizes=st.tuples(st.integers(0, 45), st.integers(1, 140), st.integers(0, 140)),
    step=st.integers(1, 2),
)
def test_any_size_and_stride_exactly(device, kind, dtype, sizes, step):
    """Small integers make every sum exact, and give max and min many ties."""
    batch, width, outputs = sizes
    x = torch.randint(-9, 10, (batch, width * step), device=device).to(dtype)[:, ::step]
    weight = torch.randint(-9, 10, (width, outputs), device=device).to(dtype).T
    assert_exact(x, weight, *kind)


@pytest.mark.parametrize("shape", [(20, 2500, 70), (2100, 3, 10), (40, 19, 2100), (1, 700, 900)])
@pytest.mark.parametrize(("op", "reduce"), [("product", "sum"), ("l1", "sum"), ("add", "max")])
def test_several_blocks_and_threads(device, threads, shape, op, reduce):
    threads(3)
    assert_as_plain(*operands(*shape, device=device), op, reduce)


@pytest.mark.parametrize("name", IN_KERNELS | IN_TILES)
def test_users_ops_and_their_paths(device, name):
    op, (x, weight) = (IN_KERNELS | IN_TILES)[name], operands(19, 37, 21, device=device)
    assert_as_plain(x, weight, op)
    paths = set(execution_path(x, weight, op).values())
    assert (
        paths == {f"{device} kernel"} if name in IN_KERNELS else all(p.startswith("tiles: ") for p in paths)
    )


@pytest.mark.parametrize("reduce", ["sum", "max", "min"])
def test_tiles_over_many_blocks(reduce):
    assert_as_plain(*operands(70, 300, 90), IN_TILES["lgamma"], reduce)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("batch", [3, 19])
@pytest.mark.parametrize(("op", "reduce"), [("product", "sum"), ("l1", "sum"), ("add", "max"), ("l1", "min")])
def test_nan_and_inf(device, value, batch, op, reduce):
    x, weight = operands(batch, 37, 21, device=device)
    x[0, 5] = x[0, 9] = weight[-1, -1] = value
    x[1] = -math.inf
    assert_as_plain(x, weight, op, reduce, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_accumulate_in_float32(dtype):
    y = broadcast_reduce(torch.ones(2, 3, 4096, dtype=dtype), torch.zeros(5, 4096, dtype=dtype), "l1")
    assert y.dtype == dtype and y.shape == (2, 3, 5) and (y == 4096).all()


class Surrogate(torch.autograd.Function):
    """Written for broadcast shapes, as such functions usually are."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return -(x - w).abs()

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return -(grad * functional.hardtanh(x - w)).sum(1, keepdim=True), (grad * (x - w)).sum(0)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_an_ops_own_backward(reduce):
    assert_as_plain(*operands(19, 37, 21), Surrogate.apply, reduce)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_a_backward_that_is_not_a_sum_of_rows(reduce):
    class Decayed(Surrogate):
        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            return grad * w, (grad * x).sum(0) + 1e-4 * w

    assert_as_plain(*operands(5, 7, 3), Decayed.apply, reduce)


def test_the_operator_checks_what_a_traced_graph_gives_it():
    x, weight = operands(5, 7, 3)
    for args in (
        (x.repeat(1, 9), weight, None),
        (x.float(), weight, None),
        (x[None, None], weight, None),
        (x, weight, x[0, :2]),
    ):
        with pytest.raises(RuntimeError, match=r"expected|same dtype"):
            torch.ops.linearbench.reduce(*args, "product", "sum", False)


def test_after_a_layer_under_autocast():
    first, second, x = torch.nn.Linear(8, 8), BroadcastReduce(8, 4, False, op="l1"), torch.randn(3, 8)
    with torch.autocast("cpu"):
        assert_close(second(first(x)), plain(first(x), second.weight, "l1"))


SCALE = 1.0


def test_changing_values_never_go_stale(monkeypatch):
    x, weight = operands(5, 7, 3)
    tensor, settings = torch.tensor(1.0), {"scale": 1.0}
    ops = [
        lambda x, w: x * w * SCALE,
        lambda x, w: x * w * closed,
        lambda x, w: x * w * tensor,
        lambda x, w: x * w * tensor.item(),
        lambda x, w: x * w * settings["scale"],
    ]
    for closed in (3.0, 4.5):
        monkeypatch.setitem(globals(), "SCALE", closed)
        tensor.data.fill_(closed)
        settings["scale"] = closed
        for op in ops:
            assert_as_plain(x, weight, op)


def test_a_value_changed_before_backward_does_not_reach_it():
    (x, weight), settings = operands(5, 7, 3), {"scale": 3.0}
    y = broadcast_reduce(x.requires_grad_(), weight, lambda x, w: x * w * settings["scale"])
    settings["scale"] = 7.0
    assert_close(torch.autograd.grad(y.sum(), x)[0], 3 * weight.sum(0).expand_as(x))


def test_an_op_may_draw_a_number_or_read_the_width():
    x, weight = operands(5, 7, 3)
    first, second = (broadcast_reduce(x, weight, lambda x, w: x * w * torch.rand(())) for _ in range(2))
    assert not torch.equal(first, second)
    assert_as_plain(x, weight, lambda x, w: x * w / x.shape[-1])


LEARNT, PER_FEATURE = torch.tensor(2.0, requires_grad=True), torch.ones(7)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (lambda x, w: x * w * LEARNT, "requires grad"),
        (lambda x, w: x * w * LEARNT.exp(), "requires grad"),
        (lambda x, w: x * w * PER_FEATURE, "single numbers only"),
        (lambda x, w: (x - x.mean(-1, keepdim=True)) * w, "elementwise"),
        (lambda x, w: x * w if x.sum() > 0 else w, "elementwise"),
        (lambda x, w: x * w * torch.rand_like(x), "elementwise"),
        (lambda x, w: x.detach().mul_(2) * w, "in place"),
        (lambda x, w: torch.from_numpy(x.detach().numpy() * 2) * w, "stay in torch"),
        (lambda x, w: (x.view(torch.int64) + w.view(torch.int64)).view(x.dtype), "elementwise"),
        (lambda x, w: 1.0, "elementwise"),
        ("l2", "product, l1, sqdist, add"),
    ],
)
def test_ops_that_are_refused(op, message):
    with pytest.raises(ValueError, match=message):
        broadcast_reduce(*operands(5, 7, 3), op)


def test_bad_operands():
    x, weight = operands(5, 7, 3)
    with pytest.raises(ValueError, match="sum, max, min or logsumexp"):
        broadcast_reduce(x, weight, "l1", "mean")
    for args in (x[:, :1], weight), (x.float(), weight), (x, weight[0]), (x.long(), weight.long()):
        with pytest.raises(RuntimeError, match=r"expected|same dtype"):
            broadcast_reduce(*args, "l1")
    with pytest.raises(RuntimeError, match="0 input features"):
        broadcast_reduce(x[:, :0], weight[:, :0], "add", "max")


@pytest.mark.parametrize(
    ("op", "reduce"), [(IN_KERNELS["gaussian"], "logsumexp"), (IN_TILES["lgamma"], "sum"), ("sqdist", "min")]
)
def test_higher_derivatives_and_torch_func(op, reduce):
    x, weight = (t.requires_grad_() for t in operands(3, 4, 2))
    assert torch.autograd.gradgradcheck(
        lambda *t: broadcast_reduce(*t, op, reduce), (x, weight), check_fwd_over_rev=True
    )

    def transforms(function):
        def loss(row, weight):
            return function(row, weight, op, reduce).square().sum()

        per_sample = func.vmap(func.grad(loss, (0, 1)), (0, None))(x, weight)
        return (
            per_sample,
            func.hessian(loss, 1)(x, weight),
            torch.autograd.functional.jacobian(lambda x: function(x, weight, op, reduce), x, vectorize=True),
            func.vmap(loss, (None, 0))(x, torch.stack([weight, -weight])),
        )

    assert_close(transforms(broadcast_reduce), transforms(plain))


@pytest.mark.parametrize(("op", "reduce"), [("l1", "sum"), ("add", "max"), ("add", "logsumexp")])
def test_compile_named_ops_as_one_graph(op, reduce):
    torch.compiler.reset()
    x, weight = operands(5, 7, 3)
    compiled = torch.compile(broadcast_reduce, fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, x, weight, op, reduce), results(plain, x, weight, op, reduce))
    torch.library.opcheck(
        torch.ops.linearbench.reduce, (x.requires_grad_(), weight, None, op, reduce, reduce == "max")
    )


def test_compile_and_export_a_users_op():
    torch.compiler.reset()
    (x, _), settings = operands(5, 7, 3), {}
    layer = BroadcastReduce(7, 3, False, dtype=x.dtype, op=lambda x, w: x * w * settings["scale"])
    compiled = torch.compile(layer, backend="aot_eager")
    for settings["scale"] in (3.0, 4.5):
        assert_close(compiled(x), x @ layer.weight.T * settings["scale"])
    assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_an_exported_op_keeps_its_program(tmp_path):
    layer = BroadcastReduce(
        7, 3, op=lambda x, w: torch.lgamma((0.3 * x - w).abs() + 1).tanh(), reduce="logsumexp"
    )
    x, rows = torch.randn(5, 7), {0: torch.export.Dim("rows", min=2)}
    torch.export.save(torch.export.export(layer, (x,), dynamic_shapes=[rows]), tmp_path / "layer.pt2")
    assert_close(torch.export.load(tmp_path / "layer.pt2").module()(x[:4]), layer(x[:4]))


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4, 1e30])
def test_logsumexp_at_any_scale(device, scale):
    x, weight = (scale * t for t in operands(9, 37, 21, torch.float32, device))
    x[0, 3:], x[1], x[2, 0], x[3, 0] = -math.inf, -math.inf, math.inf, math.nan
    assert_close(
        broadcast_reduce(x, weight, "add", "logsumexp"), plain(x, weight, "add", "logsumexp"), equal_nan=True
    )
    assert_as_plain(x[4:].double(), weight.double(), "product", "logsumexp")


def test_logsumexp_of_many_outputs_and_of_no_features():
    assert_as_plain(*operands(300, 2, 2000), "l1", "logsumexp")
    assert (broadcast_reduce(*operands(2, 0, 3), "add", "logsumexp") == -math.inf).all()


@pytest.mark.parametrize(("reduce", "width"), [("max", 5), ("min", 300)])
def test_indices_are_torchs(device, reduce, width):
    x, weight = (t.round().requires_grad_() for t in operands(6, width, 21, device=device))
    x.data[0, 1::2] = math.nan
    for mode in torch.no_grad(), torch.enable_grad():
        with mode:
            found = broadcast_reduce(x.view(2, 3, -1), weight, "l1", reduce, return_indices=True)
        expected = getattr((x.view(2, 3, 1, -1) - weight).abs(), reduce)(-1)
        assert_close(found, tuple(expected), equal_nan=True)
    with pytest.raises(ValueError, match="return_indices needs"):
        broadcast_reduce(x, weight, "l1", return_indices=True)


@pytest.mark.parametrize(
    ("x_shape", "leading"),
    [((2, 3, 5), (3,)), ((3, 1, 5), (3, 2)), ((5,), (2,)), ((), (2, 3)), ((2, 0, 5), (1,))],
)
def test_batched_weights_broadcast_as_in_matmul(device, x_shape, leading):
    x, weight, bias = (
        torch.randn(s, dtype=torch.float64, device=device) for s in ((*x_shape, 7), (*leading, 4, 7), 4)
    )
    ours = results(lambda x, w: broadcast_reduce(x, w, "product", bias=bias), x, weight)
    assert_close(ours, results(lambda x, w: x @ w.mT + bias, x, weight))
    if x_shape:
        assert_close(
            results(broadcast_reduce, x, weight, "add", "max"),
            results(lambda x, w: plain(x, w.unsqueeze(-3), "add", "max"), x, weight),
        )


def test_leading_dimensions_that_do_not_broadcast():
    with pytest.raises(RuntimeError, match=r"input \(2, 5, 7\) and weight \(3, 4, 7\) do not broadcast"):
        broadcast_reduce(torch.ones(2, 5, 7), torch.ones(3, 4, 7), "l1")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_weight_is_not_converted(dtype):
    layer, x = FusedLinear(2048, 2048, dtype=dtype), torch.randn(16, 2048, dtype=dtype, requires_grad=True)
    grad = torch.ones(16, 2048, dtype=dtype)
    layer(x).backward(grad)  # compiles
    assert usage(step(lambda: layer(x), (), x, "forward")).peak_bytes < 2e6
    both = step(lambda: layer(x), (x, layer.weight), grad, "forward_backward")
    assert usage(both).peak_bytes < layer.weight.nbytes + 3e6


def test_tensors_whose_values_are_not_at_their_address():
    layer, x = FusedLinear(7, 3).requires_grad_(False), torch.randn(1, 7, dtype=torch.complex64).conj().imag
    assert_close(layer(x), layer(x.resolve_neg()))
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        layer(x.resolve_neg())


def test_module():
    layer, x = BroadcastReduce(7, 3, op="add", reduce="max"), torch.randn(2, 5, 7)
    assert_close(pickle.loads(pickle.dumps(layer))(x), plain(x, layer.weight, "add", "max") + layer.bias)
    assert repr(layer) == "BroadcastReduce(in_features=7, out_features=3, bias=True, op=add, reduce=max)"


@pytest.mark.parametrize(
    ("op", "reduce"),
    [("product", "sum"), ("l1", "sum"), ("add", "max"), ("add", "logsumexp"), (torch.fmax, "sum")],
)
def test_peak_memory(device, op, reduce):
    x, weight = (t.requires_grad_() for t in operands(512, 576, 1024, torch.float32, device))
    grad = torch.randn(512, 1024, device=device)
    both = step(lambda: broadcast_reduce(x, weight, op, reduce), (x, weight), grad, "forward_backward")
    both.run(None)
    assert usage(both).peak_bytes <= grad.nbytes + 2 * (x.nbytes + weight.nbytes) + 16e6


def test_calls_from_several_threads(threads):
    threads(2)
    inputs = [(*operands(40, 200, 90), IN_KERNELS["gaussian"] if i % 2 else "l1") for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda args: results(broadcast_reduce, *args), inputs))
    assert_close(actual, [results(plain, *args) for args in inputs])


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this system")
def test_forked_workers(threads):
    threads(2)
    x, weight = operands(40, 200, 90)
    settings = {"scale": 3.0}

    def collate(_):
        torch.set_num_threads(2)
        return broadcast_reduce(x, weight, lambda x, w: x * w * settings["scale"])

    expected = collate(None)
    loader = torch.utils.data.DataLoader(
        [0, 1], num_workers=1, collate_fn=collate, multiprocessing_context="fork", timeout=60
    )
    assert_close(list(loader), [expected, expected])


def test_obeys_the_thread_count(threads, monkeypatch, replanned):
    used = []
    monkeypatch.setattr(
        launch, "_openmp", lambda: lambda function, shared, *_: (used.append(1), function(shared))
    )
    for count, teams in (1, 0), (3, 1):
        threads(count)
        FusedLinear(200, 200)(torch.randn(64, 200))
        assert len(used) == teams


TRITON_SCRIPT = """
import sys, torch
from linearbench.layers import broadcast_reduce
from linearbench.kernels import cuda, dispatch
sys.path.insert(0, sys.argv[1])
import test_fused as t
"""


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_triton_kernels_in_the_interpreter(python):
    script = """
dispatch._backend = lambda device: cuda
ops = [("product", "sum"), ("l1", "min"), ("add", "max"), *((op, "sum") for op in t.IN_KERNELS.values())]
for op, reduce in ops:
    t.assert_as_plain(*t.operands(5, 7, 3), op, reduce)
x, weight = t.operands(66, 9, 67, torch.float32)
x[0, 2] = torch.nan
t.assert_as_plain(x, weight, "add", "max", equal_nan=True)
t.assert_as_plain(x, weight, "l1", "sum", equal_nan=True)
"""
    result = python(
        "-c", TRITON_SCRIPT + script, Path(__file__).parent, env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize(
    ("op", "reduce", "kind"), [(IN_KERNELS["gaussian"], "sum", "fp32"), ("l1", "max", "fp64")]
)
def test_triton_kernels_compile_for_hopper(op, reduce, kind, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from linearbench.kernels import cuda, ops

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    term = ops.term_of(op, 2, torch.float64 if kind == "fp64" else torch.float32)
    ((result,),) = term.program(Reduction(reduce), True, reduce != "sum").steps
    kernel, pointers = cuda.kernel(result), {"winners": "*i32", "numbers": "*fp64"}
    signature = {
        name: pointers.get(name, f"*{kind}" if name[0] in "op" else "i32") for name in kernel.arg_names
    }
    source = triton.compiler.ASTSource(kernel, signature)
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]


TEAM = """
import os, torch
from linearbench.layers import FusedLinear

torch.set_num_threads(16)
layers, x = [FusedLinear(64, width) for width in (8, 100, 300, 2000)], torch.randn(40, 64)

def threads_after_a_pass():
    for layer in layers:
        torch.ones(1 << 20).sum()
        torch.testing.assert_close(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))
        layer(x).sum().backward()
    torch.ones(1 << 20).sum()
    return set(os.listdir("/proc/self/task"))

threads_after_a_pass()
assert threads_after_a_pass() >= threads_after_a_pass()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="OpenMP's pool is only joined on Linux")
def test_kernels_leave_the_thread_pool_alone(python):
    result = python("-c", TEAM)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("op", [lambda x, w: x * w / len(x), lambda x, w: x * w * w.shape[0] ** -0.5])
def test_an_op_that_reads_the_batch_or_output_size_is_refused(op):
    with pytest.raises(ValueError, match="no other size"):
        broadcast_reduce(torch.ones(4, 3), torch.ones(5, 3), op)


def test_the_second_derivative_of_a_kink_is_zero():
    x, weight = (torch.randn(rows, 4, dtype=torch.float64, requires_grad=True) for rows in (3, 5))
    assert torch.autograd.gradgradcheck(lambda x, w: broadcast_reduce(x, w, "l1"), (x, weight))
