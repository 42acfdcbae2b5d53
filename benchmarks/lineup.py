"""The layers of a run, what each is held to, and the cases that each can take."""

from collections.abc import Callable, Collection, Iterator

from linearbench.agreement.choosing import standard_for
from linearbench.agreement.probes import Shape
from linearbench.agreement.standard import Standard
from linearbench.errors import UsageError
from linearbench.layers import FORMULATIONS
from linearbench.measure.options import Options
from linearbench.results.case import SELF, Case
from linearbench.subjects import specs
from linearbench.subjects.discovery import subject
from linearbench.subjects.inputs import Example
from linearbench.subjects.subject import Subject


class Lineup:
    """`begin` is told each layer's name before its code runs. The `lost` ones took a process down then."""

    def __init__(self, options: Options, lost: Collection[str], begin: Callable[[str], None]):
        self._options, self._begin, self._lost = options, begin, lost
        self.specs = options.specs(list(FORMULATIONS))
        self._example = Example.of(options.input_shape) if options.input_shape else None
        self._subjects: dict[str, Subject] = {}
        self._standards: dict[tuple[str, str], Standard] = {}
        outputs = options.shapes[0][1] if options.shapes else None
        # Ours run on the rows of the input, unless they must stand in for a layer that takes it as it is.
        on_rows = options.reference in ("", SELF, *FORMULATIONS)
        # Those built as written come first, and lend their number of outputs to the others.
        for spec in sorted(self.specs, key=lambda spec: not specs.arguments(spec).positional):
            if (name := self.specs[spec]) not in lost:
                begin(name)
                example = None if spec in FORMULATIONS and on_rows else self._example
                self._subjects[name] = found = subject(spec, name, example, outputs)
                outputs = outputs or (found.widths[1] if found.example else None)
        self._fixed_widths = list(
            dict.fromkeys(s.widths for s in self._subjects.values() if s.example and s.has_rows)
        )
        if self._example and not any(own.example for own in self._subjects.values()):
            self._fixed_widths = [(width := self._example.shape[-1], outputs or 2 * width)]
        if self._example and options.shapes and set(options.shapes) != set(self._fixed_widths):
            raise UsageError(
                "--shape does not fit the layer and its --input-shape, which give the widths: leave it out"
            )

    def standard(self, case: Case) -> Standard:
        if (key := (case.layer, case.reference)) not in self._standards:
            self._begin(case.layer)
            layer, options = self._subjects[case.layer], self._options
            reference: Subject | str | None = self._subjects[case.reference]
            if options.reference == SELF and case.layer != "linear":
                reference = SELF
            elif not options.reference and (case.reference == "linear" or not layer.has_rows):
                reference = None
            self._standards[key] = standard_for(layer, reference, options.seed, options.tf32)
        return self._standards[key]

    def adapt(self, case: Case) -> Iterator[Case]:
        """With the widths that the input gives, and alone if it has no rows for nn.Linear."""
        shape = self._example.shape[1:] if self._example else ()
        if case.layer in self._lost or case.reference in self._lost:
            yield case._replace(input_shape=shape)
            return
        standard = self.standard(case)
        layer = standard.layer
        if standard.is_self and not layer.has_rows:
            case = case._replace(reference=case.layer)
        for width, outputs in (
            [layer.widths] if layer.example else self._fixed_widths if shape else [case[5:7]]
        ):
            if not self._options.shapes and not shape:  # a preset's widths are only a suggestion
                width, outputs = standard.fitted(Shape(1, width, outputs)).widths
            own = case._replace(in_features=width, out_features=outputs, input_shape=shape)
            yield from (own._replace(layer=case.reference), own)
