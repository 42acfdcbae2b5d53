"""What a verdict leaves out or takes for granted."""

from enum import StrEnum, auto


class Note(StrEnum):
    NOT_LINEAR = auto()
    DIFFERS_FROM_OLD = auto()
    HELD_TO_ITSELF = auto()
    UNJUDGED = auto()  # comes with the results' names
    CANCELS_NEAR_A_WEIGHT = auto()
    NO_DIFFERENCES = auto()
    NARROWER = auto()  # with the dtype
    UNUSED = auto()  # with the parameters' names
    NO_FLOAT64 = auto()
    COMPARED_IN_EVAL = auto()
    SAME_SEED = auto()
    RANDOM_IN_EVAL = auto()
    EVAL_DIFFERS = auto()
    COUPLED_ROWS = auto()
    WIDTHS_ROUNDED = auto()  # with their multiple
    SQUARE = auto()
    SMALLER_INPUT = auto()  # with its shape
    FIRST_OUTPUT = auto()


# It also ends the `detail` of a case in a record.
NOT_LINEAR_HINT = (
    "if it is not meant to compute x W' + b, give --reference self, or its plain form as the reference"
)
