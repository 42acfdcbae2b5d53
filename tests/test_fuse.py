"""`fuse` gives the plain module's values and gradients, and stores no cube."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import linearbench
from linearbench.benchmarks import broadcasts
from linearbench.kernels.fusion import rewriting
from linearbench.kernels.fusion.backend import compile_graph
from linearbench.layers import fuse
from linearbench.measure.memory import usage
from linearbench.measure.steps import step

# Each takes x (6, 8), w (5, 8), v (8,) and a learned scalar.
WRITTEN = {
    "view": lambda x, w, v, s: (x.view(-1, 1, 8) * w.view(1, 5, 8)).mean(2) * s,
    "expand": lambda x, w, v, s: (
        (x.unsqueeze(1).expand(6, 5, 8) - w.unsqueeze(0).expand(6, 5, 8)).pow(2).sum(-1)
    ),
    "repeat": lambda x, w, v, s: (x.repeat(1, 5).view(30, 8) * w.repeat(6, 1)).relu().sum(1).view(6, 5),
    "first axis": lambda x, w, v, s: (x.T[:, :, None] - w.T[:, None]).abs().permute(2, 0, 1).sum(1),
    "heads": lambda x, w, v, s: (x.view(2, 3, 2, 1, 4) - w.view(5, 2, 4).transpose(0, 1)).square().sum(-1),
    "vectors and a scalar": lambda x, w, v, s: (torch.tanh(s * x[:, None] * w + w[:, :1]) * v).sum(-1),
    "several reductions": lambda x, w, v, s: (
        (d := x[:, None] - w).amax(-1) + d.amin(-1) + d.square().sum(0).sum(-1)
    ),
    "winners": lambda x, w, v, s: (found := (x[:, None] + w).max(-1)).values * found.indices,
    "nearest": lambda x, w, v, s: w[(x[:, None] - w).norm(dim=-1).argmin(1)] + (x[:, None] * w).min(1)[0],
    "norms": lambda x, w, v, s: sum(
        torch.linalg.vector_norm(x[:, None] - w, p, -1) for p in (1, 2, 3, torch.inf)
    ),
    "logsumexp": lambda x, w, v, s: torch.logsumexp(x[:, None] * w / s, dim=(0, 2), keepdim=True),
    "softmax": lambda x, w, v, s: ((x[:, None] * w).softmax(-1) * x[:, None]).sum(-1),
    "two in a row": lambda x, w, v, s: ((x[:, None] - w).abs().sum(-1)[:, :, None] * w).sin().sum(1),
    "with itself": lambda x, w, v, s: functional.gelu(x[:, None] - 2 * x[None]).sum(-1),
    "a mask": lambda x, w, v, s: (x[:, None] + w).masked_fill(w > 1, -torch.inf).logsumexp(-1),
    "in place": lambda x, w, v, s: (x[:, None] - w).abs_().mul_(v).sum((1, 2)),
    "a vector product": lambda x, w, v, s: torch.tanh(x.view(2, 3, 1, 8) + w) @ v,
    "mean losses": lambda x, w, v, s: (
        functional.mse_loss(*torch.broadcast_tensors(x[:, None], w))
        + functional.huber_loss((x[:, None] * w).sum(-1), v[:5].expand(6, 5))
    ),
    "einsum": lambda x, w, v, s: torch.einsum("boi,oi->bo", functional.prelu(x[:, None] - w, s), w),
    "spread": lambda x, w, v, s: (x[:, None] * w).var(-1) + (x[:, None] - w).abs().std(-1, correction=0),
    "in tiles": lambda x, w, v, s: torch.atan(x[:, None] * w).sum(-1),
}


def arguments(device="cpu"):
    return [
        torch.randn(shape, dtype=torch.float64, device=device).requires_grad_()
        for shape in ((6, 8), (5, 8), 8, ())
    ]


def results(function, inputs, parameters=()):
    y = function(*inputs)
    grad = (torch.arange(y.numel()) % 7 - 2.5).view(y.shape).to(y)
    return y, *torch.autograd.grad(y, [*inputs, *parameters], grad, materialize_grads=True)


def assert_all_fused(fast):
    assert fast.explain() and all(note.is_fused for note in fast.explain()), fast.explain()


@pytest.mark.parametrize("name", WRITTEN)
def test_code_as_people_write_it(device, name):
    fast, inputs = fuse(WRITTEN[name]), arguments(device)
    assert_close(results(fast, inputs), results(WRITTEN[name], inputs))
    assert_all_fused(fast)


@pytest.mark.parametrize("name", ["Tutorial", "RBF", "FourierKAN", "AdditiveAttention", "AdderConv"])
def test_layers_store_no_cube(device, name):
    layer = getattr(broadcasts, name)(256, 512).to(device)
    fast, x = fuse(layer), torch.randn(96, 256, device=device, requires_grad=True)
    ours, theirs = (results(own, [x], layer.parameters()) for own in (fast, layer))
    assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * max(tensor.abs().max().item() for tensor in theirs))
    assert_all_fused(fast)
    cube_bytes = 4 * max(torch.Size(note.shape).numel() for note in fast.explain())
    both = step(lambda: fast(x), [x, *layer.parameters()], ours[0].detach(), "forward_backward")
    assert usage(both).peak_bytes < 0.6 * cube_bytes


def test_batch_sizes_and_modes_need_few_graphs():
    layer = nn.Sequential(broadcasts.MaxPlus(8, 5), nn.BatchNorm1d(5)).double()
    twin, graphs = copy.deepcopy(layer), []
    fast = torch.compile(layer, backend=lambda *args: graphs.append(1) or compile_graph(*args))
    for rows in 4, 7, 20, 3, 33:
        x = torch.randn(rows, 8, dtype=torch.float64, requires_grad=True)
        assert_close(results(fast, [x], layer.parameters()), results(twin, [x], twin.parameters()))
    assert len(graphs) in (1, 2)  # one size, and then any
    with torch.no_grad():
        assert_close(fast.eval()(x), twin.eval()(x))


def test_the_back_end_by_name():
    inputs = arguments()
    assert_close(torch.compile(WRITTEN["view"], backend="linearbench")(*inputs), WRITTEN["view"](*inputs))


@pytest.mark.parametrize("name", ["Tutorial", "MaxPlus", "AdditiveAttention"])
def test_half_types_and_autocast(name):
    layer, x = getattr(broadcasts, name)(40, 24), torch.randn(9, 40, requires_grad=True)
    with torch.autocast("cpu"):
        assert_close(
            *(results(own, [x], layer.parameters()) for own in (fuse(layer), layer)), rtol=0.03, atol=0.15
        )
    layer, x = layer.bfloat16(), x.bfloat16()
    assert_close(
        *(results(own, [x], layer.parameters()) for own in (fuse(layer), layer)), rtol=0.03, atol=0.15
    )


def test_what_is_not_fused_runs_as_before_and_says_why():
    def sorts(x, w, v, s):
        return (x[:, None] - w).sort(-1).values[..., :3].sum(-1) + (x[:, None] * w).sum(-1)

    fast, inputs = fuse(sorts), arguments()
    assert repr(fast.explain()) == "it has not been called yet"
    assert_close(results(fast, inputs), results(sorts, inputs))
    text = str(fast.explain())
    assert (
        "not fused: forward, 6 × 5 × 8 is stored: sort needs it whole\n    return (x[:, None] - w).sort"
        in text
    )
    assert "fused: forward, 6 × 5 × 8: sum, in a cpu kernel" in text


def test_a_model_with_no_cube_is_left_alone():
    layer, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Softmax(-1)), torch.randn(3, 8)
    fast = fuse(layer)
    assert torch.equal(fast(x), layer(x)) and repr(fast.explain()).startswith("no call so far")


def test_a_fused_module_is_the_same_module():
    layer, x = broadcasts.Tutorial(8, 5), torch.randn(3, 8)
    fast, seen = fuse(layer), []
    layer.register_forward_hook(lambda *_: seen.append(1))
    assert isinstance(fast, broadcasts.Tutorial) and fast.weight is layer.weight and fuse(fast) is fast
    assert list(fast.state_dict()) == ["weight", "bias"] and not fast.eval().training and not layer.training
    assert_close(torch.func.vmap(fast)(x[:, None]), layer(x)[:, None])
    assert seen == [1, 1]
    for twin in (
        copy.deepcopy(fuse(broadcasts.Tutorial(8, 5))),
        pickle.loads(pickle.dumps(fuse(broadcasts.Tutorial(8, 5)))),
    ):
        assert_close(twin(x), functional.linear(x, twin.weight, twin.bias))
        assert_all_fused(twin)
    with pytest.raises(TypeError, match="a built module or a function"):
        fuse(broadcasts.Tutorial)


def test_second_derivatives_and_a_second_backward():
    layer, x = broadcasts.RBF(8, 5).double(), torch.randn(4, 8, dtype=torch.float64, requires_grad=True)

    def penalised(function):
        function(x).sum().backward()
        y = function(x.tanh())
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (again,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
        return again, torch.autograd.grad(slope.square().sum() + y.sum(), [x, *layer.parameters()])

    assert_close(penalised(fuse(layer)), penalised(layer))


def test_a_graph_with_dropout_is_not_run_again():
    fast, x = fuse(nn.Sequential(nn.Dropout(), broadcasts.RBF(8, 5))), torch.randn(4, 8, requires_grad=True)
    (slope,) = torch.autograd.grad(fast(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        slope.sum().backward()


def test_the_output_may_be_changed_in_place_and_a_sequence_sliced():
    layers, x = nn.Sequential(broadcasts.L1(8, 5), nn.Tanh()), torch.randn(3, 8, requires_grad=True)
    assert_close(results(lambda x: fuse(layers[0])(x).mul_(2), [x]), results(lambda x: 2 * layers[0](x), [x]))
    assert_close(fuse(layers)[:1](x), layers[0](x))


def test_errors_are_the_plain_modules():
    with pytest.raises(RuntimeError, match=r"^The size of tensor a"):
        fuse(broadcasts.L1(8, 5))(torch.ones(3, 7))


def test_a_fault_of_ours_costs_only_speed(monkeypatch):
    monkeypatch.setattr(rewriting, "Reading", None)
    fast, inputs = fuse(WRITTEN["view"]), arguments()
    assert_close(results(fast, inputs), results(WRITTEN["view"], inputs))
    assert "fusing it raised: TypeError" in str(fast.explain())


def test_check_holds_the_fused_form_to_the_layer():
    (verdict,) = linearbench.assert_agrees(
        broadcasts.Tutorial, fuse=True, dtype="float32", device="cpu", only="empty batch"
    )
    assert (verdict.layer, verdict.reference) == ("fuse(Tutorial)", "Tutorial")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[:, None] - x[None]).abs().view(-1, 8).sum(1),
        lambda x: (x[:, None] + x[:3].sin()).view(-1, 8).max(0).values / len(x),
        lambda x: functional.binary_cross_entropy(
            (x[:, None] * x).sum(-1).sigmoid(), x[:, 0].detach().sigmoid().expand(len(x), -1)
        ),
    ],
)
def test_sizes_that_change(function):
    fast = fuse(function)
    for rows in 6, 7, 9:
        inputs = [torch.randn(rows, 8, dtype=torch.float64, requires_grad=True)]
        assert_close(results(fast, inputs), results(function, inputs))
    assert_all_fused(fast)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x, w: torch.atan(x[:, None] - w).amax(-1), "the kernels have no atan"),
        (
            lambda x, w: torch.cat([x[:, None].expand(6, 5, 8), w.expand(6, 5, 8)], -1).sum(-1),
            "cat needs it whole",
        ),
        (lambda x, w: x[:, None] - w, "it is a result"),
    ],
)
def test_reasons(function, why):
    fast, inputs = fuse(function), arguments()[:2]
    with torch.no_grad():
        assert_close(fast(*inputs), function(*inputs))
    assert why in str(fast.explain())


def test_run_suggests_fuse_and_then_measures_it():
    cases = {"shapes": (64, 48), "batch_sizes": 16, "modes": ["forward"], "budget": 0.01, "progress": False}
    assert "RBF seems to store a batch × out × in tensor" in str(
        linearbench.run(broadcasts.RBF, device="cpu", **cases)
    )
    found = linearbench.run(broadcasts.RBF, fuse=True, device="cpu", **cases)
    peaks = {row["layer"]: row["peak_bytes"] for row in found.rows if row["status"] == "ok"}
    assert peaks["fuse(RBF)"] < 4 * 16 * 64 * 48 < peaks["RBF"] and "seems to store" not in str(found)
    with pytest.raises(ValueError, match="name one with --layer"):
        linearbench.check(fuse=True)
