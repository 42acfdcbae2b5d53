"""Which trials a layer gets, property by property and from small to large."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from linearbench.agreement import at_shape, differences, features, lifecycle, sequences, values
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.probes import Shape
from linearbench.agreement.standard import Standard
from linearbench.results.properties import Property

SMALL, MEDIUM = Shape(3, 5, 4), Shape(18, 36, 21)

_TILES = (
    *((1, 1, 1), (1, 7, 3), (5, 1, 2), (2, 3, 1), (4, 4, 4), (2, 2, 2), (8, 8, 8), (7, 9, 11), (16, 16, 16)),
    *((17, 15, 33), (33, 17, 15), (15, 33, 17), (32, 64, 32), (31, 63, 65), (65, 129, 63), (64, 64, 64)),
    *((1, 576, 1024), (1, 577, 129), (127, 31, 257), (257, 67, 35), (9, 259, 131), (128, 256, 128)),
)
_WIDEST = ((8209, 5, 3), (2, 8209, 3), (2, 5, 8209), (2, 2053, 515))
_LARGE = (
    (1031, 13, 7),
    (3, 1031, 7),
    (3, 13, 1031),
    (4096, 8, 8),
    (4, 4096, 8),
    (4, 8, 4096),
    (1031, 131, 67),
)
_HUGE = ((66000, 3, 2), (2, 66000, 3), (2, 3, 66000))  # past 16-bit indices and CUDA's grid limit
_LARGEST = ((260, 520, 260), (33, 576, 1024))
_BATCHES = (2, 7, 33, 129, 257, 1031, 4099)
# Sizes that coincide let a wrong broadcast go through.
_LEADING = ((2, 3), (2, 1), (1, 4), (3, 3), (4, 4), (2, 5), (2, 3, 4), (1, 1, 1), (3, 2, 1, 5))
# A reference runs several times in float64 for each probe, so a shape is left out if it would write more
# elements than this. A layer that writes a tenth as many for a few rows gets fewer repeats of a trial, and
# one that writes more gets only the first trial of each property.
_MOST_ELEMENTS = 3 * 10**6
_MOST_PRODUCTS = 4 * 10**7  # widths that are rounded up can make a thin shape a large one


@dataclass(frozen=True)
class Trial:
    topic: Property
    name: str
    run: Callable[[Examiner], None]
    plain: bool = False  # raising here is a failure, since the input is plain. Anywhere else it is a limit
    relative: bool = False  # a wrong value does not count if another reference, put to it, is wrong too
    once: bool = False  # the dtype makes no difference

    @property
    def id(self) -> str:
        return f"{self.topic}/{self.name}"


def trials(standard: Standard, seed: int, surrogate_gradients: bool = False) -> Iterator[Trial]:
    """Shapes are written batch x in x out."""
    plan, topics = _Plan(standard), set()
    groups = plan.sizes(seed), plan.data(), plan.layouts(), plan.sequences(), plan.lifecycle()
    for trial in itertools.chain(*groups, plan.derivatives(surrogate_gradients), plan.features()):
        if trial.topic not in topics or not plan.is_huge:
            yield replace(trial, once=trial.once or (plan.is_huge and trial.topic != Property.VALUES))
        topics.add(trial.topic)


class _Plan:
    def __init__(self, standard: Standard):
        self._standard, self._traits = standard, standard.traits
        self._is_linear, self._example = standard.oracle.is_linear, standard.layer.example
        elements = standard.elements(Shape(4, *standard.reference.widths))
        self._is_heavy, self.is_huge = elements > _MOST_ELEMENTS / 10, elements > _MOST_ELEMENTS
        self._has_rows = not self._example and standard.reference.has_rows
        if self._example:
            self._medium = standard.fitted(Shape(4, 0, 0))
            self._usual = [self._medium]
        else:
            own = standard.reference.widths if not self._is_linear else MEDIUM.widths
            self._medium = standard.fitted(Shape(MEDIUM.batch, *own))
            small = [shape for shape in self._shapes([SMALL]) if standard.takes(shape)]
            self._usual = list(dict.fromkeys([*small, self._medium]))

    def sizes(self, seed: int) -> Iterator[Trial]:
        is_self, draw = self._standard.is_self, random.Random(seed).randint
        yield from self._each(
            Property.VALUES, values.usual if self._is_heavy else values.plain, self._usual, plain=True
        )
        if self._example:
            given = self._standard.given or self._example
            shape = self._medium._replace(batch=given.shape[0])
            if at_shape.is_affordable(self._standard.as_given, shape):
                run = partial(at_shape.on_the_given_input, shape=shape)
                yield Trial(Property.ODD_SIZES, f"the input {given.shape}", run, plain=True, once=True)
            batches = (1, 2, 9)
            shapes = self._shapes((batch, 0, 0) for batch in batches)
            yield from self._each(
                Property.ODD_SIZES, partial(values.usual, thorough=False), shapes, plain=not is_self
            )
        else:
            if not is_self:
                shapes = self._usual + self._shapes([(64, 64, 64), (3, 1031, 5), (1031, 5, 3)])
                yield from self._each(Property.PRECISION, values.precision, shapes, plain=True)
            drawn = [(draw(1, 70), draw(1, 150), draw(1, 150)) for _ in range(8 if self._is_linear else 3)]
            # With a width of 1 or 2, what normalises its input has only rounding error left.
            odd = self._shapes(shape for shape in (*_TILES, *drawn) if not is_self or min(shape[1:]) > 2)
            yield from self._each(Property.ODD_SIZES, values.usual, odd, plain=not is_self)
            yield from self._large_sizes()
        if is_self and (self._traits.train.row_wise or self._traits.eval.row_wise):
            narrow = self._usual[0].widths
            picks = [(batch, [batch - 1, batch // 2, 0]) for batch in _BATCHES] + [(5, [3])]
            for batch, rows in picks:
                for shape in self._shapes([(batch, *narrow)]):
                    run = partial(values.some_rows, shape=shape, rows=list(dict.fromkeys(rows)))
                    yield Trial(Property.BATCHES, str(shape), run)

    def _large_sizes(self) -> Iterator[Trial]:
        topic, plain = Property.LARGE_SIZES, not self._standard.is_self
        yield from self._each(topic, values.large, self._shapes(_LARGE[: None if plain else 3]), plain=plain)
        if plain:
            yield from self._each(topic, values.large, self._shapes(_LARGEST * self._is_linear), plain=True)
            yield from self._each(
                topic, partial(values.large, widest=True), self._shapes(_WIDEST), plain=True
            )
            yield from self._each(topic, partial(values.large, grad=False), self._shapes(_HUGE), plain=True)

    def data(self) -> Iterator[Trial]:
        """A copy of the layer would do the same with any values, so this takes a reference."""
        if self._standard.is_self or (self._example and self._example.holds_indices):
            return
        options: dict[str, Any] = {"plain": True, "relative": True}
        if not self._standard.reference.positive:
            yield from self._each(Property.SIGNS, values.signs, self._usual, **options)
        for shape in self._usual:
            for number in range(4 if self._is_linear else 2):
                run = partial(_scaled, shape=shape, number=number)
                yield Trial(Property.MAGNITUDES, f"{_SCALE_NAMES[number]} {shape}", run, **options)
        if self._is_linear:
            yield from self._each(Property.MAGNITUDES, values.exponents, self._usual, plain=True)
        else:
            many = self._shapes([(33, 8, 40)])  # cdist changes its method above 25 rows
            yield from self._each(Property.NEAR_A_WEIGHT, values.near_a_weight, self._usual + many, **options)
        yield from self._each(Property.NON_FINITE, values.non_finite, self._usual, relative=True)

    def layouts(self) -> Iterator[Trial]:
        rank = len(self._example.shape) if self._example else 2
        for name in values.LAYOUTS:
            if (name != "channels last" or rank > 2) and not (
                self._is_heavy and name in ("offset", "padded rows")
            ):
                for shape in self._usual[0 if self._is_linear else -1 :]:
                    yield Trial(
                        Property.STRIDES, f"{name} {shape}", partial(values.strided, shape=shape, layout=name)
                    )
        if self._has_rows:
            for shape in self._shapes([(3, 4, 3), (3, 4, 4)]):
                run = partial(values.leading_dimensions, shape=shape, leading=())
                yield Trial(Property.ONE_D, f"{shape.in_features} -> {shape.out_features}", run)
            (narrow, *_) = [*self._shapes([(3, 4, 3)]), self._medium]
            narrow = narrow if self._standard.takes(narrow) else self._medium
            ranked = partial(values.leading_dimensions, shape=narrow)
            for leading in _LEADING:
                topic = Property.THREE_D if len(leading) == 2 else Property.MORE_D
                yield Trial(topic, "x".join(map(str, leading)), partial(ranked, leading=leading))
            yield Trial(Property.THREE_D, "2x3, transposed", partial(ranked, leading=(3, 2), swapped=True))
            if self._traits.train.row_wise or self._is_linear:
                yield Trial(Property.EMPTY, "0", partial(ranked, leading=(0,)), relative=True)
        if (
            self._standard.layer.has_one_weight
            and self._standard.reference.has_one_weight
            and not self._example
        ):
            yield from self._each(Property.NO_BIAS, values.no_bias, self._usual)
        for what in values.REFUSED if self._is_linear and not self._example else ():
            yield Trial(Property.REFUSALS, what, partial(values.refusal, shape=self._usual[0], what=what))

    def sequences(self) -> Iterator[Trial]:
        traits, trains = self._traits, self._standard.trains
        settings = [(True, True), (True, False), (False, True), (False, False)]
        for training, grad in settings[:: 3 if self._is_heavy else 1]:
            if training and not trains:
                continue
            setting = f"{'train' if training else 'eval'}{'' if grad else ', no_grad'}"
            options: dict[str, Any] = {"shape": self._medium, "training": training, "grad": grad}
            calls = 12 if self._is_linear else 1 if self._is_heavy else 4
            yield Trial(
                Property.REPEATS, setting, partial(sequences.new_inputs, calls=calls, **options), plain=True
            )
            for how in list(sequences.UPDATES)[1:2] if self._is_heavy else sequences.UPDATES:
                yield Trial(
                    Property.UPDATES, f"{how}, {setting}", partial(sequences.update, how=how, **options)
                )
        habits = traits.habits(trains)
        if not self._is_heavy:
            yield self._one(Property.REPEATS, sequences.many_calls, plain=True)
        # State that a call changes in place may be needed by the backward pass of the call before.
        yield self._one(Property.REPEATS, sequences.overlapping_calls, plain=not traits.moving)
        if traits.differentiable:
            if habits.row_wise and habits.additive and not traits.moving:
                yield self._one(Property.GRADIENT_FLOW, sequences.accumulation, plain=True)
            yield self._one(Property.GRADIENT_FLOW, sequences.frozen, plain=True)
        yield self._one(Property.GRADIENT_FLOW, sequences.stays_frozen)
        if not self._is_heavy:
            yield self._one(Property.MODES, sequences.mode_switches, plain=True)
        yield self._one(Property.MODES, sequences.back_to_training, plain=True)
        yield self._one(Property.MODES, sequences.steady_in_eval)
        yield self._one(Property.MODES, sequences.inference_mode)

    def lifecycle(self) -> Iterator[Trial]:
        yield replace(self._one(Property.UNINITIALISED, lifecycle.initialised), once=True)
        yield self._one(Property.UNREGISTERED, lifecycle.registered)
        yield self._one(Property.CAST, lifecycle.cast_later)
        for name, used in ("into a new layer", False), ("into a used layer", True):
            yield Trial(
                Property.STATE_DICT, name, partial(lifecycle.round_trip, shape=self._medium, used=used)
            )

    def derivatives(self, surrogate: bool) -> Iterator[Trial]:
        traits = self._traits
        if surrogate or not traits.differentiable:
            return
        # What a call remembers is a constant to autograd, but finite differences would move it.
        modes = [
            mode
            for mode in (True, False)
            if not traits.habits(mode).remembers and (mode or not traits.merges)
        ]
        shapes = self._usual[::-1] if self._example else [self._medium, *self._shapes([(4, 8, 8), (1, 7, 3)])]
        for training in modes if self._standard.is_self else ():
            for shape in shapes if training == modes[0] and traits.habits(training).row_wise else shapes[:1]:
                run = partial(differences.first_derivatives, shape=shape, training=training)
                yield Trial(
                    Property.DIFFERENCES, f"{shape}, {'train' if training else 'eval'}", run, once=True
                )
        for training in modes[:1]:
            run = partial(differences.second_derivatives, shape=self._medium, training=training)
            yield Trial(Property.SECOND_DERIVATIVES, str(self._medium), run, relative=True, once=True)

    def features(self) -> Iterator[Trial]:
        few = self._medium._replace(batch=4)
        for name, narrow in ("float32 input", False), ("narrow input", True):
            run = partial(features.autocast, shape=self._medium, narrow_input=narrow)
            yield Trial(Property.AUTOCAST, name, run, relative=True)
        ranks = [("2-D", False), ("3-D", True)] if self._has_rows else [("its input", False)]
        for name, leading in ranks:
            yield Trial(Property.IN_PLACE, name, partial(features.output_changed, shape=few, leading=leading))
        # With equal sizes, a batch axis that is taken for another raises nothing.
        square = [shape for shape in self._shapes([(4, 4, 4)]) if self._standard.takes(shape)]
        yield from self._each(Property.FUNC, features.vmap, dict.fromkeys([few, *square]), once=True)
        for name, leading in ranks:
            yield Trial(
                Property.COMPILE, name, partial(features.compiled, shape=few, leading=leading), once=True
            )

    def _shapes(self, sizes: Iterable[Sequence[int]]) -> list[Shape]:
        """Each fitted to the layer, once, unless the reference would take too long over it."""
        fitted = dict.fromkeys(self._standard.fitted(Shape(*size)) for size in sizes)
        if self._traits.train.coupled:  # statistics of one or two rows are no statistics
            fitted = {shape: None for shape in fitted if shape.batch > 2}
        return [
            shape
            for shape in fitted
            if self._standard.elements(shape) <= _MOST_ELEMENTS
            and (self._example or math.prod(shape) <= _MOST_PRODUCTS)
        ]

    def _each(
        self, topic: Property, run: Callable[..., None], shapes: Iterable[Shape], **options: bool
    ) -> Iterator[Trial]:
        for shape in shapes:
            yield Trial(topic, str(shape), partial(run, shape=shape), **options)

    def _one(self, topic: Property, run: Callable[..., None], plain: bool = False) -> Trial:
        return Trial(topic, run.__name__.replace("_", " "), partial(run, shape=self._medium), plain)


_SCALE_NAMES = ("small", "large", "tiny", "huge")


def _scaled(exam: Examiner, shape: Shape, number: int) -> None:
    scales = (1e-3, 30) if str(exam.dtype) == "torch.float16" else (1e-6, 1e4, 1e-15, 1e15)
    for scale in scales[number : number + 1]:
        values.magnitudes(exam, shape, scale)
