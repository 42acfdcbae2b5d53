import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torchvision import models

from linearbench.layers import (
    FusedLinear,
    PointwiseConvLinear,
    replace_linears,
    to_conv2d,
    to_fully_convolutional,
)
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

    pruned, hooked = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5), nn.Linear(4, 4).eval()
    hooked.register_forward_hook(lambda module, args, y: y + 1)
    model = nn.Sequential(pruned, hooked, parametrizations.weight_norm(nn.Linear(4, 4)), Subclass(4, 4))
    expected = model(x := torch.randn(3, 4))
    result = replace_linears(nn.Sequential(*model, nn.LazyLinear(4)), "conv_full")
    assert list(result.replaced) == ["0", "1"] and not hooked.training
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
