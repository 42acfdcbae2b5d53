"""Whatever the op, `broadcast_reduce` equals the plain expression or raises ValueError."""

import contextvars
import itertools
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_fused import assert_as_plain, operands, plain, results
from torch import func
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from linearbench.kernels.cpu import launch
from linearbench.layers import BroadcastReduce, FusedLinear, broadcast_reduce, execution_path

LEAVES = (
    *("x", "w", "(x > 0)", "(w > 0)", "(x >= w)", "(3 * (x > 0).long())", "(w > 1).int()"),
    *("(x > 0).to(torch.uint8)", "(w > 0).half()", "(w < 1).float()"),
)
FORMS = (
    *("({} + {})", "({} * {})", "({} - {})", "({} & {})", "({} | {})", "torch.maximum({}, {})"),
    *("(~{} + {})", "(0.3 * {} + {})", "torch.where(x > w, {}, {})", "(200 * {} + {})", "({} == {})"),
    *("((0.3 * {}).tanh() * {})", "({} ^ {})", "({} / (2 + {} ** 2))", "({}.clamp(0, 1) - 3 * {})"),
)
EXPRESSIONS = st.recursive(
    st.sampled_from(LEAVES),
    lambda parts: st.builds(str.format, st.sampled_from(FORMS), parts, parts),
    max_leaves=5,
)


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (lambda x, w: (x > 0) * (w > 0) + (x >= w), 2),
        (lambda x, w: x * ((3 * (x > 0).long()) & (2 * (w > 0).long())), 4),
    ],
)
def test_booleans_and_integers_keep_their_arithmetic(op, expected):
    assert broadcast_reduce(torch.ones(1, 2), torch.ones(1, 2), op).item() == expected


@settings(max_examples=30)
@given(EXPRESSIONS, st.sampled_from([torch.float32, torch.float64]))
def test_expressions_of_mixed_dtypes(text, dtype):
    op, (x, weight) = eval(f"lambda x, w: {text} * (x - w)", {"torch": torch}), operands(3, 5, 4, dtype)
    try:
        expected = results(plain, x, weight, op)
    except (RuntimeError, TypeError):  # torch has no such operation for these dtypes
        return
    # Tight enough to show a float32 or half constant in a float64 op.
    tolerance = 1e-5 if dtype == torch.float32 or "tanh" in text else 1e-12
    largest = 1 + max(tensor.abs().max().item() for tensor in expected)
    assert_close(results(broadcast_reduce, x, weight, op), expected, rtol=0, atol=tolerance * largest)


def with_backward(rule):
    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value: value.clone())
        backward = staticmethod(lambda ctx, grad: rule(grad))

    return Function.apply


@pytest.mark.parametrize("reduce", ["sum", "max", "logsumexp"])
def test_a_backward_before_the_broadcast_sees_the_summed_gradient(reduce):
    clipped, halved = with_backward(lambda g: g.clamp(-1, 1)), with_backward(lambda g: g / 2)
    for op in (
        lambda x, w: clipped(halved(x) * halved(w)),
        lambda x, w: clipped(x) * w,
        lambda x, w: x * clipped(w) + (clipped(w * 3) - x).square(),
    ):
        assert_as_plain(*operands(3, 2, 5), op, reduce)
    x = torch.ones(1, 2, requires_grad=True)
    broadcast_reduce(x, torch.ones(5, 2), lambda x, w: clipped(x) * w).sum().backward()
    assert x.grad.tolist() == [[1, 1]]


@pytest.mark.parametrize("transform", [func.grad, func.jacfwd, lambda f: lambda s: func.vmap(f)(s[None])])
def test_a_closed_over_tensor_under_torch_func_is_refused(transform):
    x = torch.ones(1, 2)
    with pytest.raises(ValueError, match="outside the op"):
        transform(lambda s: broadcast_reduce(x, x, lambda x, w: x * w * s).sum())(torch.tensor(1.0))


@pytest.mark.parametrize("read", [lambda x: x.tolist()[0][0][0], lambda x: float(x.detach().numpy().max())])
def test_reading_an_arguments_values_is_refused(read):
    with pytest.raises(ValueError, match="stay in torch"):
        broadcast_reduce(*operands(3, 2, 5), lambda x, w: w * read(x))


def test_an_op_sees_the_callers_context_and_thread():
    variable, local = contextvars.ContextVar("scale", default=1.0), threading.local()
    variable.set(3.0)
    local.scale, (x, weight) = 5.0, operands(3, 2, 5)
    assert_as_plain(x, weight, lambda x, w: x * w * variable.get() * getattr(local, "scale", 1.0))
    ours, theirs = (
        func.grad(lambda x, f=f: f(x, weight, lambda x, w: x * w * getattr(local, "scale", 1.0)).sum())(x)
        for f in (broadcast_reduce, plain)
    )
    assert_close(ours, theirs)


def test_tracing_is_clear_of_the_callers_modes():
    values, (x, weight) = {"scale": 3.0}, operands(3, 2, 5, torch.float32)

    def op(x, w):
        return (x * w).square() * values["scale"]

    def checkpointed(x, weight, op):
        return checkpoint(broadcast_reduce, x, weight, op, use_reentrant=False)

    assert_close(results(checkpointed, x, weight, op), results(plain, x, weight, op))
    for mode in torch.inference_mode(), torch.autocast("cpu"):
        with mode:
            assert_close(broadcast_reduce(x, weight, op), plain(x, weight, op))


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize(
    "hessian", [func.hessian, lambda f: lambda x: torch.autograd.functional.hessian(f, x)]
)
def test_detach_holds_in_second_derivatives(reduce, hessian):
    x, weight = operands(2, 3, 4)
    ours, theirs = (
        hessian(lambda x, f=f: f(x, weight, lambda x, w: x.detach() * x * x * w, reduce).sum())(x)
        for f in (broadcast_reduce, plain)
    )
    assert_close(ours, theirs)


def test_a_first_call_inside_another_op_or_after_the_main_thread(python):
    script = """if True:
        import threading, torch
        from linearbench.layers import broadcast_reduce
        x = torch.ones(1, 2)
        def late():
            threading.main_thread().join()
            inner = lambda: broadcast_reduce(x, x, "sqdist").item() + 3
            print(broadcast_reduce(x, x, lambda x, w: x * w * inner()).item())
        threading.Thread(target=late).start()
    """
    result = python("-c", script, timeout=120)
    assert result.stdout == "6.0\n", result.stderr


def losses(name):
    return lambda x, w: getattr(functional, name)(*torch.broadcast_tensors(x, w), reduction="none")


def zeroed_below(x, w):
    difference = x - w
    difference[difference < 0] = 0
    return difference


ACTIVATIONS = ("logsigmoid", "silu", "mish", "gelu", "softshrink", "elu", "hardswish")
USUAL = {name: lambda x, w, name=name: getattr(functional, name)(x - w) for name in ACTIVATIONS}
USUAL |= {name: losses(name) for name in ("smooth_l1_loss", "binary_cross_entropy_with_logits")}
USUAL |= {"abs_": lambda x, w: (x - w).abs_(), "mask": zeroed_below, "pow": lambda x, w: (x.abs() + 1) ** w}


@pytest.mark.parametrize("name", USUAL)
def test_usual_functions_run_in_kernels(device, name):
    x, weight = operands(3, 19, 4, device=device)
    assert_as_plain(x, weight, USUAL[name])
    assert set(execution_path(x, weight, USUAL[name]).values()) == {f"{device} kernel"}


@pytest.mark.parametrize(
    "make",
    [lambda n: lambda x, w: (x - w * n).abs(), lambda n: lambda x, w: functional.softplus(x - w, n + 17)],
)
def test_a_changing_int_needs_no_new_kernel(make):
    x, weight = operands(3, 19, 4)
    assert_as_plain(x, weight, make(5))
    before = launch._compiled.cache_info().misses
    for n in range(3):
        assert_as_plain(x, weight, make(n))
    assert launch._compiled.cache_info().misses == before


def test_an_ops_own_jvp_is_not_passed_over():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value: value.clone())
        backward = staticmethod(lambda ctx, grad: grad)
        jvp = staticmethod(lambda ctx, tangent: 2 * tangent)

    x, weight = operands(3, 2, 5)
    with pytest.raises(ValueError, match=r"Doubled\.jvp"):
        func.jvp(lambda x: broadcast_reduce(x, weight, lambda x, w: Doubled.apply(x) * w), (x,), (x,))


def test_transforms_under_torch_compile():
    torch.compiler.reset()
    layer, x = FusedLinear(7, 5, dtype=torch.float64), torch.randn(4, 7, dtype=torch.float64)
    gradient = torch.compile(func.grad(lambda x: layer(x).sum()), backend="aot_eager")
    assert_close(gradient(x), layer.weight.sum(0).expand_as(x))
    assert_close(
        torch.compile(lambda x: func.jvp(layer, (x,), (x,))[1], backend="aot_eager")(x), x @ layer.weight.T
    )


@pytest.mark.parametrize("op", ["l1", lambda x, w: x * w * 0.3])
def test_traced_graphs_give_no_false_tangents(op):
    layer, x = BroadcastReduce(7, 5, op=op), torch.randn(4, 7)
    assert_close(torch.jit.trace(layer, x)(x + 1), layer(x + 1))
    with pytest.raises(RuntimeError, match=r"not a traced graph|functorch"):
        func.jvp(torch.export.export(layer, (x,)).module(), (x,), (x,))


def test_a_vectorized_jacobian_keeps_its_graph():
    def penalty(function):
        def of(x, weight):
            return torch.autograd.functional.jacobian(
                lambda x: function(x, weight, "sqdist").tanh(), x, True, vectorize=True
            )

        return results(of, *(tensor / 3 for tensor in pair))

    pair = tuple(operands(2, 3, 4))
    assert_close(penalty(broadcast_reduce), penalty(plain))


@pytest.mark.filterwarnings("ignore:Anomaly")
def test_an_op_sees_the_callers_torch_settings():
    (x, weight), learnt = operands(3, 2, 5), torch.tensor(2.0, requires_grad=True)
    with torch.autograd.detect_anomaly(), torch.device("meta"):
        assert_close(*(f(x, weight, lambda x, w: torch.atan2(x, 0.3 * w)) for f in (broadcast_reduce, plain)))
    with torch.autograd.detect_anomaly():
        assert_as_plain(x, weight, lambda x, w: x * w * learnt.detach())
    for grad, dtype in itertools.product((True, False), (torch.float64, torch.float32)):
        torch.set_default_dtype(dtype)
        with torch.set_grad_enabled(grad):
            ours, theirs = (
                f(x, weight, lambda x, w: (x > 0) * 0.1 * w * (1 + torch.is_grad_enabled()))
                for f in (broadcast_reduce, plain)
            )
        assert_close(ours, theirs, rtol=1e-14, atol=1e-14)


def test_a_hook_reaches_the_losers_of_a_max():
    def op(x, w):
        (product := x * w).register_hook(lambda grad: grad + 0.25)
        return product

    assert_as_plain(*operands(3, 2, 5), op, "max")


@pytest.mark.parametrize(
    "op",
    [
        lambda x, w: x * w + (torch.arange(w.shape[0])[:, None] >= 10),
        lambda x, w: x * w * (2 if x.requires_grad else 1),
        lambda x, w: (x + 1j * w).abs(),
        lambda x, w: with_backward(lambda grad: grad / len(grad))(x * w),
        lambda x, w: with_backward(lambda grad: grad * float(grad.detach().numpy().max()))(x * w),
    ],
)
def test_what_stand_ins_cannot_show_is_refused(op):
    with pytest.raises(ValueError, match="op "):
        results(broadcast_reduce, *operands(3, 2, 20), op)
