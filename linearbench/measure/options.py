"""The options of a run, the same for `linearbench run`, `pytest benchmarks` and Python."""

import itertools
import json
import math
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from linearbench.errors import UsageError
from linearbench.measure import values
from linearbench.measure.presets import PRESETS, Sweep
from linearbench.results.case import MODES, SELF, Case
from linearbench.subjects import specs
from linearbench.subjects.specs import Spec

DEFAULT_FOLDER = Path("results/latest")
MOST_CASES = 20_000

# By field of `Options`. Other commands borrow from here too.
FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "preset": ("--preset", {"type": values.preset, "metavar": "NAME", "help": ", ".join(PRESETS)}),
    "layers": (
        "--layer",
        {**values.several(str.strip), "metavar": "SPEC", "help": "default: every formulation"},
    ),
    "reference": (
        "--reference",
        {
            "type": values.reference,
            "metavar": "SPEC",
            "help": "what to compare with, or self (default: linear for one weight, else self)",
        },
    ),
    "input_shape": (
        "--input-shape",
        {"type": values.dimensions, "metavar": "SHAPE", "help": "batch first, such as 8,64,32,32"},
    ),
    "surrogate_gradients": (
        "--surrogate-gradients",
        {"action": "store_true", "default": None, "help": "leave out finite differences"},
    ),
    "fuse": ("--fuse", {"action": "store_true", "default": None, "help": "add each layer's fused form"}),
    "shapes": ("--shape", {**values.several(values.shape), "metavar": "INxOUT", "help": "such as 576x1024"}),
    "batch_sizes": (
        "--batch-sizes",
        {**values.several(values.positive), "metavar": "N", "help": "such as 1,32"},
    ),
    "modes": ("--modes", {**values.several(values.mode), "metavar": "MODE", "help": ", ".join(MODES)}),
    "devices": (
        "--device",
        {**values.several(values.device), "metavar": "DEVICE", "help": "cpu, cuda (default: all present)"},
    ),
    "dtypes": (
        "--dtype",
        {**values.several(values.dtype), "metavar": "DTYPE", "help": "float64, float32, bfloat16, float16"},
    ),
    "threads": (
        "--threads",
        {**values.several(values.threads), "metavar": "N", "help": "default: all cores"},
    ),
    "seed": ("--seed", {"type": values.seed, "metavar": "N", "help": "for the random data (default: 0)"}),
    "tf32": (
        "--tf32",
        {"action": "store_true", "default": None, "help": "allow TF32 in CUDA matmul and conv"},
    ),
    "budget": (
        "--budget",
        {"type": values.seconds, "metavar": "SECONDS", "help": "sampling time for one case"},
    ),
    "max_call": (
        "--max-call",
        {"type": values.seconds, "metavar": "SECONDS", "help": "skip cases with slower calls"},
    ),
}


@dataclass(frozen=True)
class Options:
    """An empty value leaves the choice to the preset."""

    preset: str = "default"
    layers: tuple[Spec, ...] = ()
    reference: Spec = ""
    shapes: tuple[tuple[int, int], ...] = ()
    batch_sizes: tuple[int, ...] = ()
    modes: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    threads: tuple[int, ...] = ()
    seed: int = 0
    tf32: bool = False
    budget: float = 0.0
    max_call: float = 0.0
    input_shape: tuple[int, ...] = ()
    surrogate_gradients: bool = False
    fuse: bool = False

    def __post_init__(self) -> None:
        if self.fuse and not self.layers:
            raise UsageError("--fuse adds the fused form of your layers: name one with --layer")

    def sweeps(self) -> list[Sweep]:
        chosen = {f.name: getattr(self, f.name) for f in fields(Sweep) if getattr(self, f.name)}
        if self.reference == SELF:  # nn.Linear is still timed beside each layer
            chosen["reference"] = "linear"
        if self.input_shape:
            chosen.setdefault("batch_sizes", self.input_shape[:1])
        return [replace(sweep, **chosen) for sweep in PRESETS[self.preset].sweeps]

    def limits(self) -> tuple[float, float]:
        """Seconds: the budget for a case, and the longest call."""
        return self.budget or PRESETS[self.preset].budget, self.max_call or PRESETS[self.preset].max_call

    def names(self, formulations: Sequence[str]) -> dict[Spec, str]:
        """The label of every SPEC that was given."""
        return specs.names([*formulations, *filter(None, [self.reference]), *self.layers])

    def chosen(self, formulations: Sequence[str]) -> dict[str, Spec]:
        """The layers to check or train, by label. Two spellings are one layer."""
        names = self.names(formulations)
        return {names[spec]: spec for spec in self.layers or formulations}

    def specs(self, formulations: Sequence[str], *more: Spec) -> dict[Spec, str]:
        """The name in results of each SPEC that the run needs."""
        used = [
            spec for sweep in self.sweeps() for spec in (sweep.reference, *(sweep.layers or formulations))
        ]
        names = specs.names([*formulations, *used, *more])
        return {spec: names[spec] for spec in (*used, *more)}

    def cases(
        self,
        formulations: Sequence[str],
        devices: Sequence[str],
        all_cores: int,
        adapt: Callable[[Case], Iterable[Case]] = lambda case: [case],
    ) -> list[Case]:
        """Setting by setting, with batches rising so that each predicts the next.

        `adapt` gives the cases that stand for one whose layer has widths of its own, or no rows.
        """
        names, cases = self.specs(formulations), list[Case]()
        for sweep in self.sweeps():
            layers = [names[spec] for spec in (sweep.reference, *(sweep.layers or formulations))]
            layers += [specs.fused_label(name) for name in layers[1:]] if self.fuse else []
            axes = layers, devices, sweep.dtypes, sweep.threads or [all_cores], sweep.shapes
            if len(cases) + math.prod(map(len, (*axes, sweep.batch_sizes, sweep.modes))) > MOST_CASES:
                raise UsageError(f"that makes more than {MOST_CASES:,} cases: split it into several runs")
            for layer, device, dtype, threads, shape in itertools.product(*axes):
                # Host threads make no difference to a GPU's figures.
                threads = threads if device == "cpu" or self.threads else all_cores
                for batch, mode in itertools.product(sweep.batch_sizes, sweep.modes):
                    cases += adapt(Case(layer, layers[0], device, dtype, threads, *shape, batch, mode))
        settings = {setting: i for i, setting in enumerate(dict.fromkeys(case.setting for case in cases))}
        return sorted(dict.fromkeys(cases), key=lambda c: (settings[c.setting], c.batch, MODES.index(c.mode)))

    def stored(self) -> dict[str, Any]:
        shared = replace(
            self, layers=tuple(map(specs.shareable, self.layers)), reference=specs.shareable(self.reference)
        )
        return json.loads(json.dumps(asdict(shared)))

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Options":
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        return cls(**{name: frozen(value) for name, value in stored.items()})

    def arguments(self) -> str:
        """The command-line arguments that give these options."""
        words = []
        for name, value in self.stored().items():
            flag = FLAGS[name][0]
            if name == "layers":
                words += [word for spec in value for word in (flag, spec)]
            elif value and isinstance(value, list):
                words += [
                    flag,
                    ",".join("x".join(map(str, v)) if name == "shapes" else str(v) for v in value),
                ]
            elif value:
                words += [flag] if value is True else [flag, str(value)]
        return shlex.join(words)


def add_flags(add: Callable[..., Any], names: Sequence[str] = tuple(FLAGS)) -> None:
    for name in names:
        add(FLAGS[name][0], dest=name, **FLAGS[name][1])


def given(namespace: Any) -> dict[str, Any]:
    """The options that the user typed."""
    typed = {name: value for name in FLAGS if (value := getattr(namespace, name, None)) is not None}
    return {name: values.flat(value) if isinstance(value, list) else value for name, value in typed.items()}
