"""Layers with any state: held to themselves, or to another reference."""

import kinds
import pytest
import torch
from bugs import BUGS, Distance, PlainMaxPlus
from torch import nn
from zoo import REWRITTEN, made

from linearbench import assert_agrees
from linearbench.agreement.check import Check
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.probes import GRAD_INPUT, Shape
from linearbench.report import note_text
from linearbench.results.notes import Note


def verdict(layer, only="", device="cpu", **options):
    return next(Check.of(layer, **options).verdicts([device], ["float32"], only))


@pytest.mark.parametrize("kind", kinds.KINDS, ids=lambda kind: kind.__name__)
def test_honest_kinds_pass(kind, device):
    """One seed each here; `scripts/zoo_score.py` runs twenty."""
    (found,) = assert_agrees(
        kind, device=device, dtype="float32", seed=len(kind.__name__), **kinds.KINDS[kind]
    )
    assert found.trials > 25


@pytest.mark.parametrize("name", BUGS)
def test_bugs_are_reported_with_a_cause_and_a_cure(name):
    bug = BUGS[name]
    (finding,) = verdict(bug.layer, bug.property, **bug.options).findings
    assert finding.outcome == bug.outcome and finding.cause and finding.cure


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("BiasFollowsTheWeight", "with weight frozen"),
        ("DetachedAdapter", "a gets no gradient"),
        ("UndeclaredSurrogate", "--surrogate-gradients"),
        ("LooseMask", "mask is a plain attribute"),
        ("PlainScale", "scale takes a gradient"),
        ("EmptyAdapter", "the memory of b"),
    ],
)
def test_findings_name_the_tensor_or_the_option(name, text):
    bug = BUGS[name]
    assert text in str(verdict(bug.layer, bug.property, **bug.options).findings)


def test_consistent_says_what_it_leaves_out_and_one_weight_gets_a_hint():
    found = verdict(kinds.Cosine, "values", reference="self")
    assert found.outcome == "consistent" and found.passes(strict=True) and Note.HELD_TO_ITSELF in found.noted
    with pytest.raises(AssertionError, match="give --reference self"):
        assert_agrees(kinds.Cosine, only="values")


def test_torchs_own_wrong_second_derivative_is_not_laid_at_the_layer():
    (finding,) = verdict(kinds.WeightNorm, "second derivatives").findings
    assert finding.outcome in ("inexact", "pass") and ("weight_norm" in finding.cause) == (
        finding.outcome != "pass"
    )


@pytest.mark.parametrize("name", REWRITTEN)
def test_another_form_of_a_function_agrees(name):
    other, reference = REWRITTEN[name]
    for only in "values", "precision", "signs and zeros", "magnitudes", "input near a weight", "NaN and inf":
        assert assert_agrees(other, reference=reference, device="cpu", dtype="float32", only=only)[0].trials


@pytest.mark.parametrize(
    "kind",
    [kinds.Masked, kinds.Scaled, kinds.AdderConv, kinds.Float32Only, kinds.MergedLoRA, kinds.Normalised],
)
def test_a_layer_agrees_with_itself_as_the_reference(kind):
    options = kinds.MAPS if kind is kinds.AdderConv else {}
    assert verdict(kind, reference=kind, **options).outcome == "agrees"


def test_buffers_are_copied_from_the_reference():
    class Unseeded(kinds.Masked):
        def __init__(self, in_features, out_features):
            super().__init__(in_features, out_features)
            self.mask = torch.rand(self.mask.shape, generator=torch.Generator().manual_seed(id(self))) < 0.5

    assert verdict(Unseeded, "values", reference=kinds.Masked).outcome == "agrees"


def test_a_tie_excuses_only_the_elements_that_it_touches():
    exam = Examiner(Check.of(PlainMaxPlus, PlainMaxPlus).standard, "cpu", torch.float32, 0)
    probe = exam.normal(Shape(3, 5, 4))
    probe.weight[:, :2], probe.x[0, :2] = 0.25, 100
    tolerance = exam.standard.oracle.expect(probe, [GRAD_INPUT]).whole()[GRAD_INPUT].tolerance
    assert (tolerance > 1e-3).nonzero().tolist() == [[0, 0], [0, 1]]


def test_a_reference_that_finds_its_winners_again_keeps_a_tight_bound():
    class Recomputing(PlainMaxPlus):
        def forward(self, x):
            best = (x.unsqueeze(-2) + self.weight).amax(-1, keepdim=True)
            sums = x.unsqueeze(-2) + self.weight
            return (sums * (sums == best)).sum(-1) + self.bias

    off = made(lambda m, x, w, b: (x.unsqueeze(-2) + (1.01 * w - 0.01 * w.detach())).amax(-1) + b)
    assert "scaled by 1.01" in verdict(off, "values", reference=Recomputing).findings[0].cause


def test_the_bound_holds_for_a_long_sum_of_equal_terms():
    exam = Examiner(Check.of(Distance, Distance).standard, "cpu", torch.float32, 0)
    probe = exam.normal(Shape(1, 60_000, 2)).map(torch.zeros_like)
    probe.x.fill_(0.1)
    one_by_one = probe.x.square().numpy().cumsum(dtype="float32")[-1]
    exam.judge(exam.build(Shape(1, 1, 1)), probe, {"output": torch.full((1, 2), one_by_one)})
    assert abs(one_by_one - 600) > 0.1


@pytest.mark.parametrize(
    ("module", "x", "reference"),
    [
        (lambda: nn.Conv2d(6, 6, 1), torch.randn(3, 6, 9, 6), "linear"),
        (lambda: nn.Conv2d(6, 8, 3, stride=2), torch.randn(3, 6, 9, 9), "self"),
        (lambda: nn.Linear(5, 5).double(), torch.randn(2, 5, 5, dtype=torch.float64), "linear"),
        (lambda: nn.Embedding(11, 4), torch.randint(11, (3, 5)), "self"),
        (lambda: nn.GRU(4, 6, batch_first=True), torch.randn(3, 2, 4), "self"),
    ],
)
def test_built_modules(module, x, reference):
    for only in "values", "strides", "odd sizes":
        assert assert_agrees(module(), example_input=x, device="cpu", only=only)[0].reference == reference


def test_a_linear_layer_whose_constructor_wants_whole_blocks_is_limited():
    class Blocks(nn.Linear):
        def __init__(self, in_features, out_features, bias=True):
            assert in_features % 16 == 0
            super().__init__(in_features, out_features, bias)

    assert [finding.property for finding in verdict(Blocks).having("fail", "limited")] == ["widths"]


def test_a_parameter_that_breaks_the_second_backward_is_named():
    assert [finding.property for finding in verdict(BUGS["ScaledParameter"].layer).having("fail")] == [
        "values",
        "unregistered",
    ]


def test_notes_say_what_a_copy_cannot_judge():
    class Careless(BUGS["ExpandedRBF"].layer):
        def __init__(self, in_features, out_features):
            super().__init__(in_features, out_features)
            self.spare = nn.Parameter(torch.ones(3))

        def forward(self, x):
            return super().forward(x).half().to(x.dtype)

    notes = " ".join(note_text.notes(verdict(Careless)))
    assert all(text in notes for text in ("partly in torch.float16", "depend on spare", "loses its digits"))
    assert len(verdict(kinds.RBF).noted) == 1


def test_a_trial_that_cannot_run_passes_nothing():
    with pytest.raises(ValueError, match="cannot be tried"):
        assert_agrees("linear", dtype="float64", only="autocast")


def test_a_wrong_backward_fails_in_each_dtype_though_it_is_tried_once():
    assert [v.outcome for v in Check.of(BUGS["DetachedNorm"].layer).verdicts(["cpu"])] == ["disagrees"] * 2
