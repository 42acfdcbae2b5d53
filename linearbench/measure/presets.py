from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from linearbench.results.case import MODES
from linearbench.subjects.specs import Spec


@dataclass(frozen=True)
class Sweep:
    """Every combination of these values is a case."""

    shapes: tuple[tuple[int, int], ...] = ((576, 1024),)
    batch_sizes: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)
    modes: tuple[str, ...] = MODES
    dtypes: tuple[str, ...] = ("float32",)
    threads: tuple[int, ...] = ()  # empty: all cores
    layers: tuple[Spec, ...] = ()  # empty: every formulation
    reference: Spec = "linear"


@dataclass(frozen=True)
class Preset:
    sweeps: tuple[Sweep, ...]
    budget: float  # seconds of sampling for one case
    max_call: float = 10.0  # a case is skipped if one call is predicted to take longer
    surrogate_gradients: bool = False  # a layer of its own has them


_SPARSE = Sweep(batch_sizes=(1, 8, 64, 512))
_HEADS = ((2048, 1000), (4096, 4096), (9216, 4096))  # ResNet-50; the middle of VGG; AlexNet
_TRANSFORMER_MLP = ((768, 3072), (3072, 768))

_PEERS = "linearbench.benchmarks.peers"
_BOTH_PASSES = ("forward", "forward_backward")
_SKINNY = (
    Sweep(((3, 10), (16, 16)), (100_000,), _BOTH_PASSES),
    Sweep(((2048, 16384), (128, 200_000)), (1,), _BOTH_PASSES),  # too large for the caches
)
_POINTS = (((576, 1024), 32), ((1237, 709), 200), ((5, 12), 50_000), ((128, 100_000), 1))
_MODULES = ("tutorial", "l1", "max_plus", "logsumexp", "rbf", "kan", "attention", "adder")
_MODULE_POINTS = (((576, 1024), 32), ((384, 512), 128))


def _product_race(sweep: Sweep) -> Iterator[Sweep]:
    """Our kernel is the reference, so that each peer's ratio is our speed-up over it."""
    sweep = replace(sweep, reference="fused", dtypes=("float32", "bfloat16"))
    yield replace(sweep, layers=("linear", "conv_1x1_nhwc"))
    yield replace(sweep, layers=(f"{_PEERS}:packed_product",), modes=("forward",))
    yield replace(sweep, layers=("linear",), dtypes=("float64",), shapes=sweep.shapes[:2])


def _race(op: str, *others: str, points: Sequence[tuple[tuple[int, int], int]] = _POINTS) -> Iterator[Sweep]:
    reference, *layers = (f"{_PEERS}:{way}{op}" for way in ("", "compiled_", *others))
    for shape, batch in points:
        yield Sweep((shape,), (batch,), _BOTH_PASSES, layers=tuple(layers), reference=reference)


PRESETS = {
    "quick": Preset((Sweep(batch_sizes=(1, 8, 64)),), budget=0.15),
    "default": Preset((Sweep(),), budget=0.4),
    "full": Preset(
        (
            Sweep(),
            replace(_SPARSE, shapes=((4, 2), *_TRANSFORMER_MLP, *_HEADS)),
            Sweep(shapes=((25088, 4096),), batch_sizes=(1, 32)),  # VGG's first
            replace(_SPARSE, dtypes=("bfloat16", "float16")),
            replace(_SPARSE, threads=(1,)),
        ),
        budget=0.4,
        max_call=3.0,
    ),
    "kernels": Preset(
        (
            *_product_race(Sweep(((576, 1024), (1237, 709), (4096, 4096)), (1, 8, 64, 512), _BOTH_PASSES)),
            *_product_race(Sweep(((200, 120),), (1,), _BOTH_PASSES)),
            *(race for sweep in _SKINNY for race in _product_race(sweep)),
            *_race("l1", "cdist_"),
            *_race("sqdist", "cdist_"),
            *_race("max_plus", "tropical_"),
            *(
                race
                for op in ("logsumexp", "user_op", "tanh", "log", "sin", "gelu", "power")
                for race in _race(op)
            ),
            *(race for name in _MODULES for race in _race(f"{name}_module", points=_MODULE_POINTS)),
        ),
        budget=0.4,
        max_call=2.5,
        surrogate_gradients=True,
    ),
}
