"""What an honest layer may do that nn.Linear does not.

Each trait switches off just the trials that it makes meaningless.
"""

from dataclasses import dataclass, field
from enum import Enum

from torch import nn

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


class Mode(Enum):
    TRAIN, EVAL, CALM = "train", "eval", "train without dropout"

    def set(self, module: nn.Module) -> None:
        if self is Mode.EVAL:
            module.eval()
        for part in module.modules() if self is Mode.CALM else ():
            if isinstance(part, _DROPOUTS):
                part.eval()


@dataclass(frozen=True)
class Habits:
    """In one mode."""

    random: bool = False
    drops: bool = False  # its randomness is dropout
    coupled: bool = False  # a row's output depends on other rows
    additive: bool = True  # a batch's gradients are those of its parts
    remembers: bool = False  # a call changes what the next one gives

    @property
    def row_wise(self) -> bool:
        return not (self.random or self.coupled)


@dataclass(frozen=True)
class Traits:
    """The defaults are nn.Linear's."""

    train: Habits = Habits()
    eval: Habits = Habits()
    eval_as: Mode = Mode.CALM  # the mode whose results eval must give
    moving: frozenset[str] = field(default_factory=frozenset)  # state that calls change
    switched: frozenset[str] = field(default_factory=frozenset)  # state that eval() changes
    merges: bool = False  # eval() changes parameters
    differentiable: bool = True
    rounds: bool = False
    wide: bool = True  # it runs in float64
    whole: bool = False  # whole numbers in, whole numbers out
    # Its cost at the subject's widths: elements that a call reads or writes in any case, and for each row.
    elements: int = 0
    row_elements: int = 0
    squares_a_width: bool = False  # it has state of in x in or out x out

    def habits(self, training: bool) -> Habits:
        return self.train if training else self.eval
