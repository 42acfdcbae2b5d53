"""What a verdict leaves out, and the limits that no single trial shows."""

from collections.abc import Iterator

from linearbench.agreement.standard import Standard
from linearbench.agreement.traits import Mode
from linearbench.results.notes import Note
from linearbench.results.properties import Property
from linearbench.results.verdicts import Finding, Verdict


def add(
    verdict: Verdict, standard: Standard, surrogate_gradients: bool, hint: Note | None, whole: bool
) -> None:
    """`hint` is for wrong values against a reference that the user did not name. `whole`: every trial ran."""
    values = next((finding for finding in verdict.findings if finding.property == Property.VALUES), None)
    if hint and not standard.is_self and values and values.outcome == "fail" and not values.raised:
        verdict.noted[hint] = ""
    if standard.is_self:
        verdict.noted[Note.HELD_TO_ITSELF] = ""
    if whole and values and not values.raised:
        for topic, message in _limits(standard):
            verdict.findings.append(Finding(str(topic), "limited", message, topic.cause, cure=topic.cure))
        found = _notes(standard, verdict, surrogate_gradients)
        verdict.noted |= {note: "" if about is True else str(about) for note, about in found.items() if about}


def _limits(standard: Standard) -> Iterator[tuple[Property, str]]:
    layer, reference = standard.layer, standard.reference
    is_chosen = layer.example or "bias" in layer.maker.arguments.keywords
    if reference.has_bias and layer.has_one_weight and not layer.has_bias and not is_chosen:
        yield Property.BIAS, "it has no bias, so it was checked without one"
    if standard.is_self and not standard.traits.differentiable:
        yield Property.BACKWARD, "it gives no gradient, so only its output was checked"
    if layer.multiple > reference.multiple:
        yield Property.WIDTHS, f"it runs only with widths that are multiples of {layer.multiple}"


def _notes(standard: Standard, verdict: Verdict, surrogate_gradients: bool) -> dict[Note, object]:
    """For each note, whether it holds, or what it is about."""
    layer, reference, traits, is_self = standard.layer, standard.reference, standard.traits, standard.is_self
    tried = {finding.property for finding in verdict.findings}
    # Finite differences are due in the dtype in which the other trials that run once are.
    is_left_out = surrogate_gradients or (
        Property.UNINITIALISED in tried and Property.DIFFERENCES not in tried
    )
    return {
        Note.NO_DIFFERENCES: is_self and traits.differentiable and is_left_out,
        Note.NARROWER: is_self and traits.narrowest,
        Note.UNUSED: is_self and ", ".join(traits.unused),
        Note.NO_FLOAT64: not traits.wide,
        Note.COMPARED_IN_EVAL: not standard.trains,
        Note.SAME_SEED: traits.eval.random and not is_self,
        Note.RANDOM_IN_EVAL: is_self and traits.eval.random and not traits.eval.drops,
        Note.EVAL_DIFFERS: is_self and traits.eval_as is Mode.EVAL,
        Note.COUPLED_ROWS: is_self and traits.eval.coupled,
        Note.WIDTHS_ROUNDED: reference.multiple > 1 and reference.multiple,
        Note.SQUARE: reference.square,
        Note.SMALLER_INPUT: standard.given and layer.example and (4, *layer.example.shape[1:]),
        Note.FIRST_OUTPUT: layer.first_output,
    }
