"""MNIST and Fashion-MNIST from their four IDX files."""

import gzip
import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from sys import stderr

import numpy as np
import torch
from torch import Tensor

from linearbench.errors import UsageError, one_line
from linearbench.results.ownership import scratch
from linearbench.training.network import CLASSES, CROP

DATASETS = {"fashion-mnist": "FashionMNIST", "mnist": "MNIST"}  # torchvision's class and folder
DOWNLOADS = Path("data")


@dataclass(frozen=True)
class Split:
    images: Tensor  # (count, height, width) bytes
    labels: Tensor  # (count,)

    def random_crops(self, batch_size: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Shuffled batches without end. Each image gets a crop of its own in each epoch."""
        random = torch.Generator().manual_seed(seed)
        windows = self.images.unfold(1, CROP, 1).unfold(2, CROP, 1)  # (count, tops, lefts, 24, 24), a view
        while True:
            for chosen in torch.randperm(len(self.labels), generator=random).split(batch_size):
                top, left = (
                    torch.randint(size, chosen.shape, generator=random) for size in windows.shape[1:3]
                )
                yield windows[chosen, top, left], self.labels[chosen]

    def centre_crops(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        top, left = ((size - CROP) // 2 for size in self.images.shape[1:])
        crops = self.images[:, top : top + CROP, left : left + CROP]
        return zip(crops.split(batch_size), self.labels.split(batch_size), strict=True)


def load(folder: Path | None, dataset: str | None) -> tuple[Split, Split]:
    """The training and the test split. Without a folder, torchvision downloads them."""
    if folder is None:
        folder, dataset = DOWNLOADS, dataset or "fashion-mnist"
        _download(DATASETS[dataset])
    if not folder.is_dir():
        raise UsageError(f"there is no folder {folder}")
    classes = [DATASETS[dataset]] if dataset else DATASETS.values()
    places = [
        place
        for place in (folder, folder / "raw", *(folder / name / "raw" for name in classes))
        if _find(place, "train-images")
    ]
    if len(places) > 1 and places[0] != folder:
        raise UsageError(f"{folder} holds both MNIST and Fashion-MNIST: choose one with --dataset")
    home = next(iter(places), folder)
    return _split(home, "train"), _split(home, "t10k")


def identify(test: Split) -> str:
    """A name for the data in results, since a folder's name may be anything."""
    first_labels = tuple(test.labels[:8].tolist()) if len(test.labels) == 10_000 else ()
    known = {(9, 2, 1, 1, 6, 1, 4, 6): "Fashion-MNIST", (7, 2, 1, 0, 4, 1, 4, 9): "MNIST"}
    return known.get(first_labels, "other IDX data")


def _download(name: str) -> None:
    """Into a folder of its own first: torchvision would unpack over files that are already there."""
    if (DOWNLOADS / name).exists():
        return
    try:
        import torchvision.datasets

        with redirect_stdout(stderr), scratch(DOWNLOADS) as draft:
            getattr(torchvision.datasets, name)(draft, download=True)
            (draft / name).rename(DOWNLOADS / name)
    except (ImportError, OSError, RuntimeError, EOFError) as error:
        raise UsageError(
            f"cannot download {name} ({one_line(error)}): give --data DIR with its four IDX files"
        ) from error


def _find(folder: Path, stem: str) -> Path | None:
    """Also as `train-images.idx3-ubyte`, or in a folder of its own name, as unzip tools leave it."""
    found = (
        path
        for pattern in ("{}?idx?-ubyte", "{}?idx?-ubyte.gz", "{0}*/{0}?idx?-ubyte")
        for path in sorted(folder.glob(pattern.format(stem)))
    )
    return next((path for path in found if path.is_file()), None)


def _split(folder: Path, prefix: str) -> Split:
    images, labels = _read(folder, f"{prefix}-images", 3), _read(folder, f"{prefix}-labels", 1)
    if len(images) != len(labels) or not len(labels):
        raise UsageError(f"{folder} has {len(images)} {prefix} images and {len(labels)} labels for them")
    if min(images.shape[1:]) < CROP or labels.max() >= CLASSES:
        raise UsageError(
            f"the {prefix} data in {folder} must have {CLASSES} classes and at least {CROP} x {CROP} pixels"
        )
    return Split(images, labels.long())


def _read(folder: Path, stem: str, dimensions: int) -> Tensor:
    path = _find(folder, stem)
    if path is None:
        raise UsageError(f"{folder} has no {stem}-idx{dimensions}-ubyte, gzipped or not")
    data, start = path.read_bytes(), 4 + 4 * dimensions
    try:
        # By content: browsers unpack a download and keep its name, or the reverse.
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", data)
    except (EOFError, OSError, zlib.error, struct.error) as error:
        raise UsageError(f"{path} is cut off or damaged ({one_line(error)})") from error
    if magic != 0x800 + dimensions:
        raise UsageError(f"{path} is not an IDX file of {stem.partition('-')[2]}")
    if len(data) - start != math.prod(shape):
        raise UsageError(
            f"{path} is cut off or damaged: it has {len(data) - start:,} of {math.prod(shape):,} bytes"
        )
    return torch.tensor(np.frombuffer(data, np.uint8, offset=start).reshape(shape))
