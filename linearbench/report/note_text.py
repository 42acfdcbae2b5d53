"""The notes of a verdict as sentences."""

from linearbench.results.notes import NOT_LINEAR_HINT, Note
from linearbench.results.properties import Property
from linearbench.results.verdicts import Verdict

_NEAR = Property.NEAR_A_WEIGHT
_WORDING = {
    Note.NOT_LINEAR: NOT_LINEAR_HINT,
    Note.DIFFERS_FROM_OLD: (
        "if its formula is meant to change, or the two differ in state that is no parameter or buffer, "
        "give --reference self"
    ),
    Note.HELD_TO_ITSELF: "it was held to a copy of itself, so the formula itself was not checked",
    Note.UNJUDGED: "rounding alone can change most of {} entirely, so those elements were not judged",
    Note.CANCELS_NEAR_A_WEIGHT: f"it loses its digits on {_NEAR}, far from zero: {_NEAR.cause}; {_NEAR.cure}",
    Note.NO_DIFFERENCES: "its gradients were not held to finite differences",
    Note.NARROWER: "it computes partly in {}, and so did its copy",
    Note.UNUSED: "the output does not depend on {} through autograd, so it never trains",
    Note.NO_FLOAT64: "the reference has no float64 kernel, so it ran in its own dtype",
    Note.COMPARED_IN_EVAL: "the reference draws random numbers in training, so the two were compared in eval",
    Note.SAME_SEED: "both draw random numbers, and were given the same seed",
    Note.RANDOM_IN_EVAL: "it draws random numbers in eval too",
    Note.EVAL_DIFFERS: "eval computes other values than training does, so each mode was only held to itself",
    Note.COUPLED_ROWS: "in eval too, a row's output depends on the other rows",
    Note.WIDTHS_ROUNDED: "widths were rounded up to multiples of {}",
    Note.SQUARE: "it takes only equal widths",
    Note.SMALLER_INPUT: "most trials used a smaller input, of shape {}",
    Note.FIRST_OUTPUT: "only the first tensor that it returns was checked",
}


def notes(verdict: Verdict) -> list[str]:
    return [
        wording.format(verdict.noted[note]) for note, wording in _WORDING.items() if note in verdict.noted
    ]
