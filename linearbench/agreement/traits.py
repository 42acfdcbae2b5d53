"""What an honest layer may do that nn.Linear does not.

Each trait switches off just the trials that it makes meaningless.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum

from torch import nn

from linearbench.agreement.watchers import MeanDraws


class Mode(Enum):
    TRAIN, EVAL = "train", "eval"
    # The layer's own code for training, with torch's modules in eval and every random draw at its mean.
    CALM = "calm"

    @contextmanager
    def applied(self, module: nn.Module, draws: bool) -> Iterator[None]:
        """For a module in training mode. `draws` says whether it takes random numbers there."""
        if self is Mode.EVAL:
            module.eval()
        for part in module.modules() if self is Mode.CALM else ():
            part.training &= not type(part).__module__.startswith("torch.nn.")
        with MeanDraws() if self is Mode.CALM and draws else nullcontext():
            yield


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
    same_in_eval: bool = True  # as in plain training
    moving: frozenset[str] = field(default_factory=frozenset)  # state that calls change
    switched: frozenset[str] = field(default_factory=frozenset)  # state that eval() changes
    merges: bool = False  # eval() changes parameters
    differentiable: bool = True
    rounds: bool = False
    narrowest: str = ""  # a dtype that it computes in, if that is narrower than its own
    unused: tuple[str, ...] = ()  # trainable parameters that get no gradient
    wide: bool = True  # it runs in float64
    whole: bool = False  # whole numbers in, whole numbers out
    # Its cost at the subject's widths: elements that a call reads or writes in any case, and for each row.
    elements: int = 0
    row_elements: int = 0
    squares_a_width: bool = False  # it has state of in x in or out x out

    @property
    def differs_in_eval(self) -> bool:
        """For no reason that a call shows."""
        return self.eval_as is Mode.EVAL and self.train.row_wise and self.eval.row_wise and not self.moving

    def habits(self, training: bool) -> Habits:
        return self.train if training else self.eval
