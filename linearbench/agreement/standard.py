"""What a layer is held to, and all that trials need to know about the two."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from linearbench.agreement.filling import Builder, Templates
from linearbench.agreement.module_oracle import ModuleOracle
from linearbench.agreement.oracles import Oracle
from linearbench.agreement.probes import Shape
from linearbench.agreement.traits import Traits
from linearbench.results.case import SELF
from linearbench.subjects.discovery import runs
from linearbench.subjects.inputs import Example
from linearbench.subjects.subject import Subject


@dataclass(frozen=True, eq=False)
class Standard:
    build: Builder  # the layer's
    build_reference: Builder
    oracle: Oracle
    traits: Traits = Traits()  # noqa: RUF009 (it is frozen)
    templates: Templates | None = None  # None with the linear oracle
    is_self: bool = False
    given: Example | None = None  # the user's input, where the layer's example is a smaller one

    @property
    def layer(self) -> Subject:
        return self.build.subject

    @property
    def reference(self) -> Subject:
        return self.build_reference.subject

    @property
    def reference_name(self) -> str:
        return SELF if self.is_self else self.reference.name

    @property
    def trains(self) -> bool:
        """Whether training mode can be compared. Two layers need not use random numbers alike."""
        return self.is_self or self.traits.eval.random or not self.traits.train.random

    @property
    def takes_integers(self) -> bool:
        """Whether probes of whole numbers sharpen the comparison with another reference."""
        return self.traits.whole and not self.is_self

    @cached_property
    def as_given(self) -> "Standard":
        """On the user's input."""
        if not (self.given and self.layer.example):
            return self
        times = math.prod(self.given.shape[1:]) / math.prod(self.layer.example.shape[1:])
        traits = replace(self.traits, row_elements=round(times * self.traits.row_elements))

        def enlarged(build: Builder) -> Builder:
            return replace(build, subject=replace(build.subject, example=self.given))

        return replace(self, traits=traits, given=None)._rebuilt(enlarged)

    def without_bias(self) -> "Standard":
        return self._rebuilt(lambda build: replace(build, bias=False))

    def _rebuilt(self, change: Callable[[Builder], Builder]) -> "Standard":
        changed = replace(
            self, build=change(self.build), build_reference=(other := change(self.build_reference))
        )
        if not isinstance(self.oracle, ModuleOracle):
            return changed
        return replace(changed, oracle=replace(self.oracle, build=other), templates=Templates(other))

    def with_reference_as_layer(self) -> "Standard":
        return replace(self, build=self.build_reference)

    def takes(self, shape: Shape) -> bool:
        """Whether the reference runs at these widths. A rank or a group may need larger ones."""
        return self.oracle.is_linear or runs(replace(self.reference, widths=shape.widths))

    def elements(self, shape: Shape) -> float:
        """About how many the reference writes at a shape: at most in proportion to what it wrote before."""
        if self.oracle.is_linear:
            return 0
        (width, outputs), traits = self.reference.widths, self.traits
        wider, taller = shape.in_features / width, shape.out_features / outputs
        growth = max(wider, taller) ** 2 if traits.squares_a_width else wider * taller
        rows = (
            traits.row_elements
            * shape.batch
            * (growth if traits.row_elements > width * outputs else max(wider, taller))
        )
        return traits.elements * growth + rows

    def fitted(self, shape: Shape) -> Shape:
        """The nearest shape that both layers take."""
        sides = (self.layer,) if self.oracle.is_linear else (self.reference, self.layer)
        widths = shape.widths
        for side in sides:
            widths = side.fitted(*widths)
        return Shape(shape.batch, *widths)
