import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import linearbench
from linearbench.layers import FORMULATIONS, BroadcastLinear, replace_linears
from linearbench.results.statistics import Ratio
from linearbench.tuning import confirmation, search
from linearbench.tuning.sites import Timing


@pytest.fixture
def timings(monkeypatch):
    """Chosen figures in place of the clock: fused wins clearly on 8 -> 8, and by luck elsewhere."""
    raced, whole = [], [Ratio(0.6, 0.5, 0.7)]

    def race(site, *_):
        raced.append(site)
        return {"fused": Timing(Ratio(0.5, 0.4, 0.6 if site.out_features == 8 else 1.1), 1e-3)}

    monkeypatch.setattr(search, "race", race)
    monkeypatch.setattr(confirmation, "paired_ratio", lambda *steps: (whole[0], 1e-2))
    return raced, whole


def model():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8), nn.Linear(8, 3))


@pytest.mark.parametrize("training", [False, True])
def test_only_clear_gains_are_planned_and_the_model_is_untouched(timings, training):
    network, x = model(), torch.randn(5, 8, requires_grad=True)
    before, state = {k: v.clone() for k, v in network.state_dict().items()}, torch.get_rng_state()
    plan = linearbench.tune(network, x, training=training)
    assert json.loads(json.dumps(plan)) == {"0": "fused", "3": "fused"} and len(timings[0]) == 2
    assert "The plan replaces 2 of 3" in repr(plan) and "<td" in plan._repr_html_()
    assert plan.report.confirmation.difference < plan.report.confirmation.allowed < 1e-4
    assert network.training and type(network[0]) is nn.Linear and torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in network.parameters())
    assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert list(replace_linears(network, plan).replaced) == ["0", "3"]


def test_no_plan_unless_the_whole_model_is_faster(timings):
    timings[1][0] = Ratio(0.99, 0.95, 1.03)
    plan = linearbench.tune(model(), torch.randn(5, 8))
    assert plan == {} and "not clearly faster" in plan.report.left_alone["0"]


def test_no_plan_unless_the_outputs_agree(timings, monkeypatch):
    class Off(BroadcastLinear):
        def forward(self, x):
            return super().forward(x) * 1.001

    monkeypatch.setitem(FORMULATIONS, "fused", Off)
    plan = linearbench.tune(model(), torch.randn(5, 8))
    assert plan == {} and not plan.report.confirmation.agrees


def test_all_zero_outputs_are_no_evidence(timings):
    network = model()
    nn.init.zeros_(network[-1].weight), nn.init.zeros_(network[-1].bias)
    assert linearbench.tune(network, torch.randn(5, 8)).report.confirmation.difference is None


def test_the_encoders_fast_path_is_not_switched_off(timings):
    plan = linearbench.tune(
        nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), {"src": torch.randn(2, 3, 8)}
    )
    assert plan == {} and list(plan.report.left_alone.values()) == ["its forward never runs"] * 3


def test_beside_torch_compile(timings, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    network = nn.TransformerEncoderLayer(8, 2, 8)
    assert confirmation.compiled_ratio(network, torch.randn(2, 3, 8), training=False) == timings[1][0]


@pytest.mark.parametrize("flags", [[], ["--training"]])
def test_command(cli, write, here, flags):
    write("net.py", "from torch import nn\ndef build(): return nn.Sequential(nn.Linear(24, 8), nn.ReLU())")
    result = cli("tune", "net.py:build", "--input-shape", "2, 3, 24", *flags)
    assert result.returncode == 0 and "6 x 24 → 8" in result.stdout and "conv_full" in result.stdout
    assert set(json.loads((here / "results/tune/plan.json").read_text())) <= {"0"}
    refused = cli("tune", "net.py:build", "--input-shape", "2,5")
    assert refused.returncode == 2 and "does not run on --input-shape 2,5" in refused.stderr


def test_a_model_that_crashes_is_one_line_and_moves_nothing_aside(supervised_cli, write):
    write("net.py", "import os\ndef build(): os._exit(3)")
    earlier = write("results/tune/plan.json", "{}")
    result = supervised_cli("tune", "net.py:build")
    assert result.returncode == 1 and "exited with code 3" in result.stdout and earlier.exists()
