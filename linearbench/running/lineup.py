"""The layers of a run, what each is held to, and the cases that each can take."""

from collections.abc import Callable, Iterator

from torch import nn

from linearbench.agreement.choosing import is_held_to_itself, standard_for
from linearbench.agreement.probes import Shape
from linearbench.agreement.standard import Standard
from linearbench.errors import UsageError
from linearbench.layers import FORMULATIONS
from linearbench.results.case import SELF, Case
from linearbench.running.run_job import RunJob
from linearbench.subjects import specs
from linearbench.subjects.discovery import subject
from linearbench.subjects.inputs import Example
from linearbench.subjects.operators import require_own_operators
from linearbench.subjects.subject import Subject


class Lineup:
    """`begin` is told each layer's name before its code runs."""

    def __init__(self, job: RunJob, begin: Callable[[str], None]):
        self._options = options = job.options
        self._begin, self._lost, self._is_gate = begin, job.lost_while_loading(), bool(job.gate)
        self.held_to = job.gate.held_to if job.gate else options.reference  # empty for the default
        # Two versions are timed beside each other, and checked against a third layer.
        third = ["linear" if self.held_to in ("", SELF) else self.held_to] if job.gate else []
        self.specs = options.specs(list(FORMULATIONS), *third)
        self._third = self.specs[third[0]] if third else None
        self._chosen = {self.specs[spec] for spec in options.layers}
        self._subjects: dict[str, Subject] = {}
        self._standards: dict[tuple[object, ...], Standard] = {}
        self._example: Example | None = None  # the user's, or else the rows that the first built module takes
        # Our formulations stand beside each of the others, on its input and with its widths.
        self._places: dict[tuple[int, int], Example] = {}
        given = options.input_shape if job.example_input is None else job.example_input
        self._load(Example.of(given) if options.input_shape else None)
        self._plain_of = {specs.fused_label(name): name for name in self._chosen if options.fuse}
        self._lost |= {name for name, plain in self._plain_of.items() if plain in self._lost}
        for name, plain in self._plain_of.items():
            if name not in self._lost:
                self._subjects[name] = self._subjects[plain].fused()
        require_own_operators(own.maker.home for own in self._subjects.values())

    def _load(self, given: Example | None) -> None:
        shapes, self._example = self._options.shapes, given
        outputs = shapes[0][1] if shapes else None
        # Those built as written come first, and lend their input and number of outputs to the others.
        for spec in sorted(self.specs, key=lambda spec: not _is_as_written(spec)):
            if (name := self.specs[spec]) not in self._lost:
                self._begin(name)
                example = None if spec in FORMULATIONS else given if _is_as_written(spec) else self._example
                self._subjects[name] = found = subject(spec, name, example, outputs)
                if found.example:
                    self._example, outputs = self._example or found.example, outputs or found.widths[1]
        fixed = {own.widths for own in self._subjects.values() if own.example}
        self._places = {
            own.widths: own.example for own in self._subjects.values() if own.example and own.has_rows
        }
        if given and not fixed:
            self._places[given.shape[-1], outputs or 2 * given.shape[-1]] = given
        if self._example and shapes and set(shapes) != (widths := fixed | self._places.keys()):
            source = "--input-shape and the layer give" if given else "a built module has"
            found_widths = ", ".join(f"{width}x{outputs}" for width, outputs in sorted(widths))
            raise UsageError(f"{source} the widths {found_widths}: leave --shape out")
        if self._is_gate and len(fixed) > 1:
            raise UsageError("the two versions have different numbers of inputs or outputs")

    def descriptions(self) -> dict[str, str]:
        """The first line of each layer's own docstring, for the report."""
        own = {
            name: self._subjects[name].maker.summary if name in self._subjects else ""
            for name in self.specs.values()
        }
        return own | {
            name: f"{plain}, with its broadcasts run in kernels"
            for name, plain in sorted(self._plain_of.items())
        }

    def standard(self, case: Case) -> Standard:
        widths = case.in_features, case.out_features
        if (key := (case.layer, case.reference, self._example and widths)) not in self._standards:
            self._begin(case.layer)
            layer, other = (
                self._placed(name, widths) for name in (case.layer, self._third or case.reference)
            )
            options, reference = self._options, SELF if self._is_held_to_itself(layer) else other
            if reference == SELF and layer.is_fused:
                reference = self._placed(self._plain_of[layer.name], widths)
            self._standards[key] = standard_for(layer, reference, options.seed, options.tf32)
        return self._standards[key]

    def adapt(self, case: Case) -> Iterator[Case]:
        """The case at the widths that its layer takes, beside its reference if it has rows for one."""
        case = case._replace(input_shape=self._example.shape[1:] if self._example else ())
        if case.layer in self._lost or case.reference in self._lost:
            yield from (case._replace(layer=case.reference), case)
            return
        if case.layer == case.reference and self._options.layers and case.layer not in self._chosen:
            return  # it runs wherever a layer needs it
        layer = self._subjects[case.layer]
        if (
            not self._is_gate
            and self._is_held_to_itself(layer)
            and not (layer if self._example else self.standard(case).layer).has_rows
        ):
            case = case._replace(reference=case.layer)
        shape = Shape(case.batch, case.in_features, case.out_features)
        if self._example:
            choices = [layer.widths] if layer.example else list(self._places)
        else:  # a preset's widths are only a suggestion
            for name in () if self._options.shapes else (case.reference, case.layer):
                shape = self.standard(case._replace(layer=name)).fitted(shape)
            choices = [shape.widths]
        for width, outputs in choices:
            own = case._replace(in_features=width, out_features=outputs)
            if example := layer.example or self._places.get((width, outputs)):
                own = own._replace(input_shape=example.shape[1:])
            yield from (own._replace(layer=case.reference), own)

    def has_own_formula(self, case: Case) -> bool:
        return self._is_held_to_itself(self._subjects[case.layer])

    def _is_held_to_itself(self, layer: Subject) -> bool:
        return layer.name != "linear" and is_held_to_itself(layer, self.held_to or None)

    def _placed(self, name: str, widths: tuple[int, int]) -> Subject:
        own = self._subjects[name]
        return own if own.example or widths not in self._places else own.on(self._places[widths], widths)


def _is_as_written(spec: specs.Spec) -> bool:
    source = spec.source if isinstance(spec, specs.Named) else spec
    return (
        bool(specs.arguments(source).positional) if isinstance(source, str) else isinstance(source, nn.Module)
    )
