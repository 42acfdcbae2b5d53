"""`tune` and `replace_linears(..., example_input)` run a model, and must leave no trace of that."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import linearbench
from linearbench.copies import private_copy
from linearbench.layers import replace_linears
from linearbench.results.statistics import Ratio
from linearbench.tuning import confirmation, search
from linearbench.tuning.sites import Timing

LOOKS = {
    "tune": linearbench.tune,
    "tune for training": lambda model, x: linearbench.tune(model, x, training=True),
    "replace": lambda model, x: replace_linears(model, {}, x),
}


@pytest.fixture(autouse=True)
def fused_always_wins(monkeypatch):
    """So that the whole model is run too, a few times for each side."""

    def paired_ratio(*steps):
        for step in steps * 3:
            with torch.set_grad_enabled(step.needs_grad):
                step.run(step.prepare())
        return Ratio(0.6, 0.5, 0.7), 1e-2

    monkeypatch.setattr(search, "race", lambda *_: {"fused": Timing(Ratio(0.5, 0.4, 0.6), 1e-3)})
    monkeypatch.setattr(confirmation, "paired_ratio", paired_ratio)


@pytest.fixture(params=LOOKS)
def look(request):
    return LOOKS[request.param]


class Restless(nn.Module):
    """Changes all that it can reach."""

    def __init__(self, error=None):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.pruned = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
        self.register_buffer("stat", torch.zeros(4))
        self.calls, self.seen, self.merged, self.error, self.lock = 0, [], False, error, threading.Lock()
        self.through_a_lambda = lambda x: self.norm(x)
        self.linear.register_forward_hook(lambda module, args, y: self.seen.append(len(y)))

    def train(self, mode=True):
        if not mode and not self.merged:  # as LoRA does with its adapter
            self.linear.weight.data += 1
            self.merged = True
        return super().train(mode)

    def forward(self, x):
        self.calls += 1
        y = self.through_a_lambda(self.pruned(self.linear(x.relu_())))
        self.stat = 0.5 * self.stat + y.mean(0)
        if self.error:
            raise self.error
        return y + self.stat + random.random() + np.random.rand() + torch.rand(())


def state(model, x):
    facts = model.calls, model.seen, model.merged, [module.training for module in model.modules()]
    generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    tensors = {**model.state_dict(), "x": x, "torch": torch.get_rng_state()}
    return copy.deepcopy((facts, generators, {name: value.tolist() for name, value in tensors.items()}))


def test_nothing_changes(look):
    model, x = Restless(), torch.randn(5, 4)
    before = state(model, x)
    look(model, x)
    assert state(model, x) == before and all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_nothing_changes_when_it_is_cut_short(look, error):
    model, x = Restless(error), torch.randn(5, 4)
    before = state(model, x)
    with pytest.raises(error):
        look(model, x)
    assert state(model, x) == before


def test_a_pending_backward_still_runs(look):
    gradients = []
    for looks in (False, True):
        torch.manual_seed(0)
        model, x = Restless(), torch.randn(5, 4)
        loss = model(x).square().sum() * 0 + model.stat.sum() + model.norm(model.linear(x)).square().sum()
        if looks:
            look(model, x)
        loss.backward()
        gradients.append(model.linear.weight.grad)
    assert_close(*gradients, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_fresh_quantisation_observers(look):
    observer = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)
    look(nn.Sequential(nn.Linear(4, 4), observer), torch.randn(5, 4))
    assert observer.min_val.numel() == 0


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)

    def forward(self, token, cache):
        assert len(cache) == 16, "a pass has met an earlier one's cache"
        cache.append(self.project(token))
        return torch.cat(cache).cumsum(0)


@pytest.mark.parametrize("pack", [lambda *both: both, lambda token, cache: {"cache": cache, "token": token}])
def test_each_pass_gets_a_fresh_cache(pack):
    model = Decoder()
    cache = [model.project(torch.randn(1, 4)) for _ in range(16)]
    assert (
        linearbench.tune(model, pack(torch.randn(1, 4), cache)) == {"project": "fused"} and len(cache) == 16
    )


def test_a_lazy_model_stays_lazy(look):
    look(model := nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 4)), torch.randn(5, 3))
    assert model[0].has_uninitialized_params()


def test_a_copy_keeps_layouts_and_ties_but_not_the_data_set():
    data, weight = torch.zeros(1 << 20, 8), torch.ones(3)
    rows, first, second = private_copy((data[:4, ::2], weight, weight))
    assert rows.stride() == (8, 2) and rows.untyped_storage().nbytes() < 200
    assert first is second is not weight


def test_a_copy_keeps_a_parameters_attributes_and_shares_python_modules():
    layer = nn.Linear(2, 2)
    layer.weight.notes, layer.library = ["no decay"], np
    own = private_copy(layer)
    assert (
        own.weight.notes == ["no decay"] and own.weight.notes is not layer.weight.notes and own.library is np
    )


def test_a_hook_that_names_a_global_model_is_given_the_copy():
    scope = {"model": nn.ReLU()}
    exec("model.register_forward_hook(lambda module, args, y: setattr(model, 'last', y))", scope)
    own = private_copy(scope["model"])
    own(torch.ones(1))
    assert hasattr(own, "last") and not hasattr(scope["model"], "last")


def test_a_scripted_model_gets_no_gradient_from_its_copy():
    model = torch.jit.script(nn.Sequential(nn.Linear(3, 2)))
    (twin := private_copy(model))(torch.ones(1, 3)).sum().backward()
    assert all(p.grad is None for p in model.parameters()) and all(p.grad.any() for p in twin.parameters())
