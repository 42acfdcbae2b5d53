"""Each formulation is a drop-in for nn.Linear."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import func, nn
from torch.testing import assert_close

from linearbench.layers import FORMULATIONS

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
OURS = {key: cls for key, cls in FORMULATIONS.items() if cls is not nn.Linear}


@pytest.fixture(params=OURS.values(), ids=OURS, scope="module")
def cls(request):
    return request.param


def holding(cls, weight, bias=None, dtype=torch.float32, device="cpu"):
    weight = torch.as_tensor(weight, dtype=dtype)
    layer = cls(weight.shape[1], len(weight), bias is not None, device=device, dtype=dtype)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": torch.tensor(bias)}))
    return layer


def pair(cls, *args, **kwargs):
    reference, layer = nn.Linear(*args, **kwargs), cls(*args, **kwargs)
    layer.load_state_dict(reference.state_dict())
    return layer, reference


def results(layer, x):
    y = layer(x := x.detach().requires_grad_())
    grad = (torch.arange(y.numel()) % 5 - 1.5).view(y.shape).to(y)
    return y, torch.autograd.grad(y, (x, *layer.parameters()), grad)


def test_notebook_figures(cls):
    torch.manual_seed(123)
    layer = cls(4, 2)
    assert_close(layer(torch.tensor([[1.0, 2, 3, 4]])), torch.tensor([[-0.4775, -2.1469]]), atol=5e-5, rtol=0)
    assert_close(layer.weight[0], torch.tensor([-0.2039, 0.0166, -0.2483, 0.1886]), atol=5e-5, rtol=0)


def test_bit_equality_is_no_general_rule():
    (layer, reference), x = pair(FORMULATIONS["broadcast"], 576, 1024), torch.randn(16, 576)
    assert 0 < (layer(x) == reference(x)).float().mean() < 0.9
    assert_close(layer(x), reference(x))


def test_repr_parameters_and_seeded_initialisation(cls):
    torch.manual_seed(5)
    expected, after = nn.Linear(576, 1024).state_dict(), torch.rand(1)
    torch.manual_seed(5)
    layer = cls(576, 1024)
    assert repr(layer) == f"{cls.__name__}(in_features=576, out_features=1024, bias=True)"
    assert [(name, p.shape) for name, p in layer.named_parameters()] == [
        ("weight", (1024, 576)),
        ("bias", (1024,)),
    ]
    assert_close((layer.state_dict(), torch.rand(1)), (expected, after), atol=0, rtol=0)


def test_one_dimensional_input(cls):
    assert holding(cls, [[1, 2], [3, 4]])(torch.tensor([1.0, 2])).tolist() == [5, 11]


@pytest.mark.parametrize("leading", [(2, 3), (2, 5), (), (0,), (2, 0), (1, 2, 3, 4)])
def test_leading_dimensions(cls, device, leading):
    (layer, reference), x = pair(cls, 4, 3, device=device), torch.randn(*leading, 4, device=device)
    assert layer(x).shape == (*leading, 3) and layer(x).is_contiguous()
    assert_close(results(layer, x), results(reference, x))


@given(batch=st.integers(0, 40), width=st.integers(1, 70), outputs=st.integers(1, 70), bias=st.booleans())
def test_any_size_with_transposed_input(cls, batch, width, outputs, bias):
    layer, reference = pair(cls, width, outputs, bias, dtype=torch.float64)
    x = torch.randn(width, batch, dtype=torch.float64).T
    assert_close(results(layer, x), results(reference, x))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("sizes", [(7, 3), (577, 3), (4099, 3), (0, 3), (4, 0), (0, 0)])
def test_prime_and_zero_widths(cls, sizes):
    (layer, reference), x = pair(cls, *sizes), torch.randn(5, sizes[0])
    assert_close(results(layer, x), results(reference, x))


@pytest.mark.parametrize("shape", [(4, 1), (2, 8), (0, 5), ()])
def test_wrong_width_names_both(cls, shape):
    with pytest.raises(RuntimeError) as error:
        cls(4, 3)(torch.ones(shape))
    assert "(..., 4)" in str(error.value) and str(shape) in str(error.value)


@pytest.mark.parametrize(
    "x", [torch.ones(2, 4).double(), torch.ones(2, 4).half(), torch.ones(2, 4).long(), [1.0] * 4]
)
def test_raises_where_linear_does(cls, x):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        nn.Linear(4, 3)(x)
    with pytest.raises(expected.type):
        cls(4, 3)(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(cls, device, dtype):
    (layer, reference), x = pair(cls, 8, 3, device=device), torch.randn(5, 8, device=device)
    with torch.autocast(device, dtype):
        assert layer(x).dtype == layer(x.to(dtype)).dtype == dtype
        actual, expected = results(layer, x), results(reference, x)
        assert layer.double()(x.double()).dtype == torch.float64
    assert_close(actual, expected, atol=0, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize(
    ("dtype", "x", "weight", "bias", "expected"),
    [
        (torch.float16, [300, 300], [300, -300], None, 0),
        (torch.float16, [1e-4] * 4096, [1e-4] * 4096, None, 4.1e-5),
        (torch.float16, [200, 200], [200, 200], [-40_000], 40_000),
        (torch.bfloat16, [256, 1], [1, 1], [1], 258),
    ],
)
def test_half_types_accumulate_in_float32(cls, device, grad, dtype, x, weight, bias, expected):
    with torch.set_grad_enabled(grad):
        y = holding(cls, [weight], bias, dtype, device)(torch.tensor([x], dtype=dtype, device=device))
    assert y.dtype == dtype and y.item() == pytest.approx(expected, rel=2e-3, abs=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weight_gradient_over_many_rows(cls, device, dtype):
    layer = cls(4, 2, device=device, dtype=dtype)
    layer(torch.ones(4096, 4, dtype=dtype, device=device)).sum().backward()
    assert (layer.weight.grad == 4096).all() and (layer.bias.grad == 4096).all()


def test_a_bias_of_another_size(cls):
    (layer, reference), x = pair(cls, 4, 3), torch.randn(2, 4)
    layer.bias = reference.bias = nn.Parameter(torch.ones(1))
    assert_close(layer(x), reference(x))
    layer.bias = nn.Parameter(torch.ones(2))
    with pytest.raises(RuntimeError):
        layer(x)


def test_factory_arguments(cls):
    assert nn.utils.skip_init(cls, 4, 3, dtype=torch.float64).weight.dtype == torch.float64
    assert cls(4, 3, device="meta")(torch.ones(2, 4, device="meta")).shape == (2, 3)
    assert cls(4, 3, bias=False).bias is None


def test_complex(cls):
    (layer, reference), x = pair(cls, 4, 3, dtype=torch.complex64), torch.randn(2, 4, dtype=torch.complex64)
    assert_close(results(layer, x), results(reference, x))


def test_derivatives_of_any_order_and_direction(cls):
    layer = cls(4, 3, dtype=torch.float64)
    inputs = torch.randn(2, 4, dtype=torch.float64, requires_grad=True), layer.weight, layer.bias

    def function(x, weight, bias):
        return func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


def test_torch_func(cls):
    def transforms(layer, x):
        def loss(parameters, row):
            return func.functional_call(layer, parameters, row).square().sum()

        parameters = dict(layer.named_parameters())
        ensemble = {name: torch.stack([p, 2 * p]) for name, p in parameters.items()}
        return (
            func.vmap(func.grad(loss), (None, 0))(parameters, x),
            func.vmap(loss, (0, None))(ensemble, x),
            func.vmap(layer, 1)(x),
            func.jacrev(layer)(x),
            func.jacfwd(layer)(x),
            func.hessian(loss, 1)(parameters, x[0]),
        )

    (layer, reference), x = pair(cls, 4, 4), torch.randn(4, 4)
    assert_close(transforms(layer, x), transforms(reference, x))


def test_compile_as_one_graph(cls):
    torch.compiler.reset()
    layer, reference = pair(cls, 6, 3)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for x in torch.randn(2, 5, 6), torch.randn(3, 7, 6):
        assert_close(results(compiled, x), results(reference, x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(cls, strict):
    layer, reference = pair(cls, 6, 3)
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(layer, (torch.randn(5, 6),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    x = torch.randn(9, 6)
    assert_close(torch.export.load(file).module()(x), reference(x))


def test_pickle_copy_and_checkpoint(cls):
    (layer, reference), x = pair(cls, 4, 3), torch.randn(2, 4)
    layer(x)
    for other in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert type(other) is cls and torch.equal(other(x), layer(x))
    assert not any(reference.load_state_dict(layer.state_dict()))


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_hidden_matmul(cls, dtype):
    with torch.profiler.profile() as profile:
        results(cls(64, 32, dtype=dtype), torch.randn(40, 64, dtype=dtype))
    names = {event.name.removeprefix("aten::") for event in profile.events()}
    assert not names & {"mm", "addmm", "bmm", "linear", "matmul", "einsum"}
    assert ("conv2d" in names) == ("Conv" in cls.__name__)


def test_pytorch_samples(python):
    """In a process of its own: importing the samples freezes the torch.backends flags."""
    script = """
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from linearbench.layers import FORMULATIONS

info = next(info for info in module_db if info.module_cls is torch.nn.Linear)
samples = []
for sample in info.module_inputs_func(info, "cpu", torch.float32, True, True):
    layer = torch.nn.Linear(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    samples.append((sample.forward_input.args, sample.forward_input.kwargs, layer.weight, layer.bias))
functional = next(op for op in op_db if op.name == "nn.functional.linear")
for sample in functional.sample_inputs("cpu", torch.float32):
    samples.append(((sample.input,), {}, *(*sample.args, None)[:2]))
for cls in FORMULATIONS.values():
    for args, kwargs, weight, bias in samples:
        layer = cls(*weight.shape[::-1], bias is not None)
        layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
        expected = torch.nn.functional.linear(*args, **kwargs, weight=weight, bias=bias)
        torch.testing.assert_close(layer(*args, **kwargs), expected)
print(len(samples))
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) >= 21  # 23 in torch 2.14


def test_import_changes_no_torch_setting(python):
    script = """
import torch
def state():
    return (torch.get_num_threads(), torch.get_default_dtype(), torch.backends.cudnn.allow_tf32,
            torch.get_float32_matmul_precision(), torch.is_grad_enabled(), torch.get_rng_state().tolist())
before = state()
import linearbench, linearbench.layers
linearbench.tune, linearbench.assert_agrees("fused", dtype="float32", only="values")
assert state() == before
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
