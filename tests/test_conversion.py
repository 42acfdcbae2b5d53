import copy

import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torchvision import models

from linearbench.layers import (
    FORMULATIONS,
    BroadcastReduce,
    FusedLinear,
    PointwiseConvLinear,
    replace_linears,
    to_conv2d,
    to_fully_convolutional,
)
from linearbench.layers.base import Formulation
from linearbench.training.network import reference_cnn


def test_to_conv2d_flattens_as_c_h_w():
    linear = nn.Linear(8, 1, bias=False)
    linear.weight.data = torch.arange(8.0)[None]
    conv = to_conv2d(linear, input_shape=(2, 2, 2))
    assert type(conv) is nn.Conv2d and conv(torch.arange(8.0).view(1, 2, 2, 2)).item() == 140
    with pytest.raises(ValueError, match=r"= 8, got \(1, 3, 3\)"):
        to_conv2d(linear, (1, 3, 3))


def test_to_conv2d_keeps_flags_and_draws_no_random_numbers():
    linear = nn.Linear(4, 2, dtype=torch.float64).eval().requires_grad_(False)
    state, conv = torch.get_rng_state(), to_conv2d(linear)
    assert torch.equal(state, torch.get_rng_state()) and not conv.training and not conv.bias.requires_grad
    x = torch.randn(3, 4, dtype=torch.float64)
    assert_close(conv(x[:, :, None, None]).flatten(1), linear(x))


def slid(head, features, height, width):
    windows = features.unfold(2, height, 1).unfold(3, width, 1).permute(0, 2, 3, 1, 4, 5)
    return head(windows.flatten(0, 2)).unflatten(0, windows.shape[:3]).permute(0, 3, 1, 2)


@torch.no_grad()
@pytest.mark.parametrize("size", [(3, 3), (5, 7)])
def test_the_reference_cnns_head(size):
    head, features = reference_cnn()[6:], torch.randn(2, 64, *size)
    convolutional = to_fully_convolutional(head, (64, 3, 3))
    assert [m.kernel_size for m in convolutional if isinstance(m, nn.Conv2d)] == [(3, 3), (1, 1)]
    assert_close(convolutional(features), slid(head, features, 3, 3))


@torch.no_grad()
def test_alexnet_on_a_larger_image():
    model = models.alexnet().eval()
    head = nn.Sequential(model.avgpool, nn.Flatten(), model.classifier)
    features = model.features(torch.randn(1, 3, 320, 320))
    scores = to_fully_convolutional(head, (256, 6, 6))(features)
    assert scores.shape == (1, 1000, 4, 4)
    assert_close(scores, slid(head, features, 6, 6))


def test_vgg_and_batch_norm_heads():
    with torch.device("meta"):
        assert to_fully_convolutional(models.vgg16().classifier, (512, 7, 7))(
            torch.ones(1, 512, 9, 8)
        ).shape == (1, 1000, 3, 2)
    head = nn.Sequential(
        nn.Flatten(), nn.Linear(12, 5), nn.BatchNorm1d(5), nn.GELU(), nn.Linear(5, 3), nn.LogSoftmax(-1)
    )
    head(torch.randn(9, 12))
    features = torch.randn(2, 2, 4, 4)
    assert_close(to_fully_convolutional(head.eval(), (2, 2, 3))(features), slid(head, features, 2, 3))


@pytest.mark.parametrize("module", [nn.LayerNorm(4), nn.AdaptiveAvgPool2d(1), nn.Softmax(0)])
def test_heads_that_cannot_slide(module):
    with pytest.raises(ValueError, match=type(module).__name__):
        to_fully_convolutional(nn.Sequential(module, nn.Linear(4, 4)), (1, 2, 2))


class Mine(nn.Module):
    def __init__(self, n, m, bias=True):
        super().__init__()
        self.weight, self.bias, self.pattern = (
            nn.Parameter(torch.ones(m, n)),
            nn.Parameter(torch.ones(m)),
            "...k,jk->...j",
        )

    def forward(self, x):
        return torch.einsum(self.pattern, x, self.weight) + self.bias


@pytest.mark.parametrize("target", ["fused", PointwiseConvLinear, Mine])
def test_ties_frozen_flags_and_a_live_optimizer(target):
    twice, tied, frozen = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2).requires_grad_(False)
    tied.weight = twice.weight
    model, x = nn.Sequential(twice, nn.Tanh(), twice, tied, frozen), torch.randn(3, 4)
    stock, parameters = copy.deepcopy(model), list(model.parameters())
    optimizers = [torch.optim.Adam(m.parameters(), 0.1) for m in (model, stock)]
    assert list(replace_linears(model, target).replaced) == ["0", "3", "4"]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model[0] is model[2] and type(model[2]) is (FusedLinear if target == "fused" else target)
    for network, optimizer in zip((model, stock), optimizers, strict=True):
        network(x).square().sum().backward()
        optimizer.step()
    assert_close(model.state_dict(), stock.state_dict())


def test_what_is_kept_and_what_is_left_alone():
    class Subclass(nn.Linear):
        pass

    pruned, shifted = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5), nn.Linear(4, 4).eval()
    shifted.register_forward_hook(lambda module, args, y: y + 1)
    model = nn.Sequential(pruned, shifted, parametrizations.weight_norm(nn.Linear(4, 4)), Subclass(4, 4))
    expected = model(x := torch.randn(3, 4))
    result = replace_linears(nn.Sequential(*model, nn.LazyLinear(4)), "conv_full")
    assert list(result.replaced) == ["0", "1"] and not shifted.training
    assert [
        word in reason
        for word, reason in zip(("parametrization", "subclass", "lazy"), result.skipped.values(), strict=True)
    ] == [True] * 3
    assert_close(model(x), expected)


def test_a_bad_plan_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for plan in {"0": "fused", "7": "fused"}, {"0": "fused", "1": "quick"}:
        with pytest.raises(ValueError, match=r"'7'|'quick'"):
            replace_linears(model, plan)
    assert type(model[0]) is nn.Linear
    assert replace_linears(model, {"1": "fused"}).skipped == {"0": "not in the plan"}
    assert "does not hold" in replace_linears(model, Wrapper).skipped["0"]


def test_a_class_that_would_change_the_function_is_left_out():
    class InByOut(Mine):
        def forward(self, x):
            return x @ self.weight + self.bias

    class Bound(Mine):
        def __init__(self, n, m):
            super().__init__(n, m)
            self.function = lambda x: Mine.forward(self, x)

        def forward(self, x):
            return self.function(x)

    for target in InByOut, Bound:
        assert "does not compute" in replace_linears(layer := nn.Linear(4, 4), target).skipped[""]
        assert type(layer) is nn.Linear


class Wrapper(nn.Sequential):
    def __init__(self, n, m):
        super().__init__(nn.Linear(n, m))


@pytest.mark.parametrize(
    ("build", "shape", "idle", "total"),
    [
        (
            lambda: models.VisionTransformer(32, 16, 12, 2, 8, 16),
            (1, 3, 32, 32),
            12,
            37,
        ),  # vit_b_16, narrowed
        (
            lambda: models.SwinTransformer([4, 4], 6, [2, 2, 6, 2], [1] * 4, [7, 7]),
            (1, 3, 32, 32),
            24,
            52,
        ),  # swin_t
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 3, 8), 3, 3),
    ],
)
def test_layers_that_never_run_are_named(build, shape, idle, total):
    model = build().eval()
    result = replace_linears(model, "fused", torch.randn(shape))
    assert (len(result.never_ran), len(result.replaced) + len(result.skipped)) == (idle, total)
    assert not any("forward" in vars(module) for module in model.modules())


def hooked(module, hook=lambda module, args, y: y.clamp(max=1e6)):
    module.register_forward_hook(hook)
    return module


def patched(module):
    stock = module.forward
    module.forward = lambda x: 2 * stock(x)
    return module


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Distance(Formulation):
    @staticmethod
    def compute(x, weight, bias):
        return torch.cdist(x, weight) + bias


def parametrized(module, step):
    return parametrize.register_parametrization(module, "weight", step)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda linear: prune.l1_unstructured(prune.l1_unstructured(linear, "weight", 0.5), "bias", 2),
    ],
)
def test_a_worked_out_weight_is_converted_as_it_is_now(wrap, training):
    head = nn.Sequential(nn.Flatten(), wrap(nn.Linear(12, 5)), nn.Tanh()).train(training)
    with torch.no_grad():  # as an optimizer step would, after the hooks last ran
        for parameter in head.parameters():
            parameter.add_(torch.randn_like(parameter))
    before, x = copy.deepcopy(head.state_dict()), torch.randn(2, 3, 2, 2)
    whole, single = to_fully_convolutional(head, (3, 2, 2)), to_conv2d(head[1], (3, 2, 2))
    assert_close(head.state_dict(), before, atol=0, rtol=0)
    expected = head(x)
    assert_close([whole(x).flatten(1), single(x).tanh().flatten(1)], [expected] * 2)
    assert single.weight.requires_grad


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (hooked(nn.Linear(4, 4)), "forward hook"),
        (patched(nn.Linear(4, 4)), "patched"),
        (Doubled(4, 4), "forward of its own"),
        (Distance(4, 4), "does not compute"),
        (nn.LazyLinear(4), "lazy"),
        (parametrized(nn.Linear(4, 4), nn.Dropout()), "at random"),
    ],
)
def test_a_layer_that_may_compute_something_else_is_refused(module, cause):
    with pytest.raises(ValueError, match=f"{type(module).__name__}: .*{cause}"):
        to_conv2d(module)
    with pytest.raises(ValueError, match=rf"head\[1\] \({type(module).__name__}\): .*{cause}"):
        to_fully_convolutional(nn.Sequential(nn.Flatten(), module), (1, 2, 2))


@pytest.mark.parametrize(
    "module",
    [hooked(nn.ReLU()), hooked(nn.Sequential()), hooked(nn.Flatten()), patched(nn.Tanh()), nn.Flatten(0)],
)
def test_the_other_modules_of_a_head_are_held_to_the_same(module):
    with pytest.raises(ValueError, match=rf"head\[1\] \({type(module).__name__}\)"):
        to_fully_convolutional(nn.Sequential(nn.Linear(4, 4), module), (1, 2, 2))


def test_a_frozen_batch_norm_stays_frozen():
    head = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3).requires_grad_(False).eval()).double()
    head[1].running_mean.normal_()
    converted, x = to_fully_convolutional(head, (4, 1, 1)), torch.randn(5, 4).double()
    assert [p.requires_grad for p in converted.parameters()] == [True, True, False, False]
    assert_close(converted(x[:, :, None, None]).flatten(1), head(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_a_model_with_a_plan_exports_to_onnx(here, dynamo):
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in FORMULATIONS), BroadcastReduce(6, 2, op="l1")).eval()
    replace_linears(model, {str(position): key for position, key in enumerate(FORMULATIONS)})
    sizes = {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"x": [0]}}
    torch.onnx.export(model, (torch.randn(2, 3, 6),), "m.onnx", input_names=["x"], dynamo=dynamo, **sizes)
    x = torch.randn(5, 3, 6)
    assert_close(torch.tensor(ReferenceEvaluator("m.onnx").run(None, {"x": x.numpy()})[0]), model(x))


def test_a_plan_can_be_undone():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    replace_linears(model, {"0": "fused", "1": "conv_full"})
    replace_linears(model, "linear")
    assert [type(module) for module in model] == [nn.Linear] * 2


def test_a_class_that_fails_halfway_changes_nothing():
    class Picky(Mine):
        def __init__(self, n, m):
            assert n == m
            super().__init__(n, m)

    with pytest.raises(AssertionError):
        replace_linears(model := nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), Picky)
    assert type(model[0]) is nn.Linear
