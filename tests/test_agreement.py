import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from zoo import HONEST, WRONG, made

from linearbench import assert_agrees
from linearbench.agreement.check import Check
from linearbench.agreement.oracles import relative_bound
from linearbench.agreement.trials import trials
from linearbench.layers import FORMULATIONS, BroadcastReduce

EXAMPLES = Path(__file__).parents[1] / "examples"


def findings(cls, dtype="float32", **options):
    (verdict,) = Check.of(cls).verdicts(["cpu"], [dtype], **options)
    return {finding.property: finding for finding in verdict.findings}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_layers_are_caught(name):
    check = Check.of(WRONG[name])
    topics = dict.fromkeys(trial.topic for trial in trials(check.standard, 0))
    verdicts = (verdict for topic in topics for verdict in check.verdicts(["cpu"], only=topic))
    assert any(not failure.raised for verdict in verdicts for failure in verdict.having("fail"))


@pytest.mark.parametrize(("seed", "name"), list(enumerate(HONEST)))
def test_honest_layers_pass(seed, name):
    """One seed and one dtype each here; `scripts/zoo_score.py` runs twenty and both."""
    dtype = ("float32", "float64")[name in ("reversed_order", "own_backward", "conv1d")]
    assert assert_agrees(HONEST[name], device="cpu", dtype=dtype, seed=seed)[0].trials > 100


@pytest.mark.parametrize("key", [key for key in FORMULATIONS if key != "linear"])
def test_our_layers_in_half_types(key, device):
    """`tox -e agreement` runs every trial in every dtype."""
    for only in ("values", "precision", "magnitudes", "repeated calls"):
        verdicts = assert_agrees(key, device=device, dtype=[torch.bfloat16, "fp16"], strict=True, only=only)
        assert [finding.outcome for verdict in verdicts for finding in verdict.findings] == ["pass"] * 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_accumulation_and_scaling_are_caught(dtype):
    running_sum = made(lambda m, x, w, b: sum(x[..., k, None] * w[:, k] for k in range(w.shape[1])) + b)
    for cls in running_sum, WRONG["input_gradient_scaled"]:
        assert findings(cls, dtype, only="values")["values"].outcome == "fail"


@pytest.mark.parametrize(
    ("name", "property", "cause"),
    [
        ("last_feature_dropped", "values", "the last input feature is ignored"),
        ("bias_dropped", "values", "the bias is left out"),
        ("bias_doubled", "values", "the bias is added twice"),
        ("weights_swapped", "values", "weights [0, 0] and [0, 1] are swapped"),
        ("inputs_in_bfloat16", "values", "inputs are rounded to bfloat16"),
        ("inputs_in_tf32", "precision", "inputs are rounded to TF32 or float16"),
        ("small_inputs_flushed", "magnitudes", "small inputs are flushed to zero"),
        ("last_row_wrong", "values", "only the last row is wrong"),
        ("weight_gradient_zero", "values", "grad_weight is all zeros"),
        ("input_gradient_scaled", "values", "grad_input is scaled by 1.01"),
        ("weight_gradient_misses_a_row", "values", "the last row is left out of grad_weight"),
        ("nan_swallowed", "NaN and inf", "NaN or inf does not come through as it should"),
        ("input_changed_in_place", "values", "the input is changed in place"),
        ("output_cached", "repeated calls", "something from an earlier call is used again"),
        ("weights_packed_once", "weight updates", "the weights are stale after an optimizer step"),
    ],
)
def test_likely_causes(name, property, cause):
    assert findings(WRONG[name], only=property)[property].cause == cause


def test_the_pasted_case_repeats_the_failure():
    finding = findings(f"{EXAMPLES}/my_layer.py:Tiled", only="odd sizes")["odd sizes"]
    with pytest.raises(AssertionError) as error:
        exec(finding.rerun)
    assert finding.message in str(error.value)


def test_an_inexact_library_is_named():
    if not torch.backends.nnpack.is_available():
        pytest.skip("this build has no NNPACK")
    finding = findings(HONEST["conv_without_onednn"], only="values")["values"]
    assert finding.outcome == "inexact" and "NNPACK" in finding.cause


def test_a_wrong_conv_layer_cannot_blame_the_library():
    rounded = made(lambda m, x, w, b: FORMULATIONS["conv_1x1"].compute(x.bfloat16().float(), w, b))
    assert findings(rounded, only="values")["values"].outcome == "fail"


def test_a_conv_layer_that_is_wrong_once_cannot_blame_the_library():
    offsets = iter([1])
    flaky = made(lambda m, x, w, b: FORMULATIONS["conv_1x1"].compute(x, w, b) + next(offsets, 0))
    assert findings(flaky, only="values")["values"].outcome == "fail"


def test_limited_fails_only_when_strict():
    flat_only = made(lambda m, x, w, b: torch.addmm(b, x, w.T))
    (verdict,) = assert_agrees(flat_only, device="cpu", dtype="float32", only="3-D input")
    assert verdict.outcome == "limited"
    with pytest.raises(AssertionError, match="LIMITED 3-D input"):
        assert_agrees(flat_only, dtype="float32", only="3-D input", strict=True)


def test_a_float32_only_layer_is_limited_unless_float64_is_asked_for():
    narrow = made(lambda m, x, w, b: x @ w.float().T + b)
    assert [v.outcome for v in assert_agrees(narrow, device="cpu", only="values")] == ["agrees", "limited"]
    with pytest.raises(AssertionError, match="it raises"):
        assert_agrees(narrow, dtype="float64", only="values")


def test_repeatability_is_reported_and_fails_nothing():
    def shuffled(m, x, w, b):
        order = torch.randperm(w.shape[1])
        return x[..., order] @ w[:, order].T + b

    (verdict,) = assert_agrees(made(shuffled), device="cpu", dtype="float32")
    assert (verdict.repeats, verdict.batch_invariant) == (False, False)
    Check.of(made(shuffled)).add_error_by_width(verdict)
    assert (
        all(0 < error < bound for _, error, bound in verdict.error_by_width)
        and len(verdict.error_by_width) == 8
    )


def test_the_bound():
    unit = 2.0**-24
    assert relative_bound(576, torch.float32) == pytest.approx(578 * unit / (1 - 578 * unit))
    assert relative_bound(576, torch.bfloat16) - relative_bound(576, torch.float32) == pytest.approx(
        3 * 2.0**-8
    )


PLAIN_L1 = made(lambda m, x, w, b: (x.unsqueeze(-2) - w).abs().sum(-1) + b)


@pytest.mark.parametrize(
    ("fast", "plain"),
    [
        (lambda i, o, bias=True: BroadcastReduce(i, o, bias, op="l1"), PLAIN_L1),
        (f"{EXAMPLES}/adder.py:Adder", f"{EXAMPLES}/adder.py:PlainAdder"),
        (f"{EXAMPLES}/max_plus.py:MaxPlus", f"{EXAMPLES}/max_plus.py:PlainMaxPlus"),
    ],
)
def test_other_references(fast, plain):
    assert all(
        verdict.trials > 90
        for verdict in assert_agrees(fast, reference=plain, device="cpu", dtype="float32", strict=True)
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, w, b: (x.unsqueeze(-2) - w)[..., :4096].abs().sum(-1) + b,
        lambda m, x, w, b: (x.unsqueeze(-2).half().float() - w).abs().sum(-1) + b,
        lambda m, x, w, b: (x.unsqueeze(-2) - (1.01 * w - 0.01 * w.detach())).abs().sum(-1) + b,
        lambda m, x, w, b: nn.functional.linear(x, w, b),
    ],
)
def test_wrong_layers_against_another_reference(function):
    with pytest.raises(AssertionError, match="FAIL"):
        for only in "values", "large sizes":
            assert_agrees(made(function), reference=PLAIN_L1, device="cpu", dtype="float32", only=only)


def test_a_users_linear_reference_gets_the_exact_probes():
    assert (
        Check.of("linear", HONEST["einsum"]).standard.oracle.is_linear
        and not Check.of("linear", PLAIN_L1).standard.oracle.is_linear
    )


TWO_D_ONLY = """
    import os
    import torch

    class Naive(torch.nn.Module):
        def __init__(self, in_features, out_features, bias=True):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(out_features, in_features))
            self.bias = torch.nn.Parameter(torch.randn(out_features)) if bias else None

        def forward(self, x):
            y = (x[:, None] * self.weight[None]).sum(-1)
            return y if self.bias is None else y + self.bias[None]

    class Crashes(Naive):
        def forward(self, x):
            os._exit(3)
"""


def test_command(supervised_cli, write, here):
    write("layers.py", TWO_D_ONLY)
    layers = "--layer", "layers.py:Crashes", "--layer", "layers.py:Naive", "--layer", "conv_full"
    files = "--json", "out/a.json", "--junit", "out/a.xml", "--plot", "out/error.png"
    result = supervised_cli("check", *layers, "--dtype", "fp32", "--device", "cpu", *files)
    assert result.returncode == 1
    for text in (
        "FAIL 1-D input",
        "FAIL 3-D input",
        "right on 2-D input",
        "exited with code 3",
        "[-0.4775, -2.1469]",
    ):
        assert text in result.stdout
    stored = json.loads((here / "out/a.json").read_text())
    assert [v["outcome"] for v in stored["verdicts"]] == ["disagrees", "disagrees", "agrees"] and not stored[
        "passed"
    ]
    suite = ElementTree.parse(here / "out/a.xml").getroot()[1]
    assert [case.get("name") for case in suite if case.find("failure") is not None][:2] == [
        "1-D input",
        "3-D input",
    ]
    assert (here / "out/error.png").stat().st_size and (here / "out/error.svg").stat().st_size
