"""What a verdict leaves out, and the limits that no single trial shows."""

from collections.abc import Iterator

from linearbench.agreement.standard import Standard
from linearbench.agreement.traits import Mode
from linearbench.results.properties import Property
from linearbench.results.verdicts import Finding, Verdict

NOT_LINEAR = (
    "if it is not meant to compute x W' + b, give --reference self, or its plain form as the reference"
)


def add(
    verdict: Verdict, standard: Standard, surrogate_gradients: bool, by_default: bool, whole: bool
) -> None:
    """`whole` says that every trial was run."""
    values = next((finding for finding in verdict.findings if finding.property == Property.VALUES), None)
    if by_default and not standard.is_self and values and values.outcome == "fail" and not values.raised:
        verdict.notes.insert(0, NOT_LINEAR)
    if standard.is_self:
        verdict.notes.insert(0, "it was held to a copy of itself, so the formula itself was not checked")
    if whole and values and not values.raised:
        for topic, message in _limits(standard):
            verdict.findings.append(Finding(str(topic), "limited", message, topic.cause, cure=topic.cure))
        verdict.notes += _notes(standard, verdict, surrogate_gradients)


def _limits(standard: Standard) -> Iterator[tuple[Property, str]]:
    layer, reference = standard.layer, standard.reference
    is_chosen = layer.example or "bias" in layer.maker.arguments.keywords
    if reference.has_bias and layer.has_one_weight and not layer.has_bias and not is_chosen:
        yield Property.BIAS, "it has no bias, so it was checked without one"
    if standard.is_self and not standard.traits.differentiable:
        yield Property.BACKWARD, "it gives no gradient, so only its output was checked"
    if layer.multiple > reference.multiple:
        yield Property.WIDTHS, f"it runs only with widths that are multiples of {layer.multiple}"


def _notes(standard: Standard, verdict: Verdict, surrogate_gradients: bool) -> Iterator[str]:
    layer, reference, traits = standard.layer, standard.reference, standard.traits
    tried = {finding.property for finding in verdict.findings}
    # Finite differences are due in the dtype in which the other trials that run once are.
    is_left_out = surrogate_gradients or (
        Property.UNINITIALISED in tried and Property.DIFFERENCES not in tried
    )
    if standard.is_self and traits.differentiable and is_left_out:
        yield "its gradients were not held to finite differences"
    if standard.is_self and traits.narrowest:
        yield f"it computes partly in {traits.narrowest}, and so did its copy"
    if standard.is_self and traits.unused:
        yield f"the output does not depend on {', '.join(traits.unused)} through autograd, so it never trains"
    if not traits.wide:
        yield "the reference has no float64 kernel, so it ran in its own dtype"
    if not standard.trains:
        yield "the reference draws random numbers in training, so the two were compared in eval"
    if traits.eval.random and not standard.is_self:
        yield "both draw random numbers, and were given the same seed"
    if standard.is_self and traits.eval.random and not traits.eval.drops:
        yield "it draws random numbers in eval too"
    if standard.is_self and traits.eval_as is Mode.EVAL:
        yield "eval computes something other than training does, so each mode was only held to itself"
    if traits.eval.coupled and standard.is_self:
        yield "in eval too, a row's output depends on the other rows"
    if reference.multiple > 1:
        yield f"widths were rounded up to multiples of {reference.multiple}"
    if reference.square:
        yield "it takes only equal widths"
    if standard.given and layer.example:
        yield f"most trials used a smaller input, of shape {(4, *layer.example.shape[1:])}"
    if layer.first_output:
        yield "only the first tensor that it returns was checked"
