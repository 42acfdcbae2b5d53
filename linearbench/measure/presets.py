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


_SPARSE = Sweep(batch_sizes=(1, 8, 64, 512))
_HEADS = ((2048, 1000), (4096, 4096), (9216, 4096))  # ResNet-50; the middle of VGG; AlexNet
_TRANSFORMER_MLP = ((768, 3072), (3072, 768))

_PEERS = "linearbench.benchmarks.peers"
_KERNELS = Sweep(((576, 1024), (4096, 4096), (1237, 709)), (32, 200, 1024), ("forward", "forward_backward"))


def _race(ours: str, *peers: str) -> Sweep:
    """Our kernel is the reference, so that each peer's ratio is our speed-up over it."""
    reference, *layers = (f"{_PEERS}:{name}" for name in (ours, *peers))
    return replace(_KERNELS, reference=reference, layers=tuple(layers))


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
            replace(
                _KERNELS,
                batch_sizes=(1, 8, *_KERNELS.batch_sizes),
                reference="fused",
                layers=("linear", "conv_full", "conv_1x1", "conv_1x1_nhwc"),
            ),
            replace(_KERNELS, shapes=((576, 1024),), reference="fused", layers=("broadcast",)),
            replace(_KERNELS, reference="fused", layers=(f"{_PEERS}:compiled_product",)),
            _race("l1", "compiled_l1", "cdist_l1"),
            _race("sqdist", "compiled_sqdist", "cdist_sqdist"),
            _race("max_plus", "compiled_max_plus", "tropical_max_plus"),
            _race("user_op", "compiled_user_op"),
        ),
        budget=0.4,
        max_call=2.5,
    ),
}
