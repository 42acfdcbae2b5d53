import csv
import gzip
import json
import os
import struct
from pathlib import Path

import pytest
import torch

from linearbench.errors import UsageError
from linearbench.layers import FORMULATIONS
from linearbench.results.curves import Curve
from linearbench.subjects.discovery import subject
from linearbench.training import data
from linearbench.training.loop import Recipe, train

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
EXAMPLE = Path(__file__).parents[1] / "examples/my_layer.py"


def write_idx(folder, suffix="", count=8):
    folder.mkdir(parents=True, exist_ok=True)
    images = torch.randint(256, (count, 28, 28), dtype=torch.uint8)
    for prefix in "train", "t10k":
        for kind, tensor in ("images-idx3", images), ("labels-idx1", torch.arange(count).byte() % 10):
            content = (
                struct.pack(f">{tensor.dim() + 1}I", 0x800 + tensor.dim(), *tensor.shape)
                + tensor.numpy().tobytes()
            )
            (folder / f"{prefix}-{kind}-ubyte{suffix}").write_bytes(
                gzip.compress(content) if suffix else content
            )
    return images


def trained(spec, splits, steps, dtype=torch.float32, seed=0, device="cpu"):
    curve = Curve(spec)
    list(train(subject(spec), Recipe(*splits, steps, steps, seed, device, dtype), curve))
    return curve


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("layout", ["", "raw", "FashionMNIST/raw", "MNIST/raw"])
def test_layouts(here, layout, suffix):
    images = write_idx(here / layout, suffix)
    assert all(torch.equal(split.images, images) for split in data.load(here, None))


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("keep", "message"), [(None, "has no t10k-images"), (-9, "cut off"), (3, "cut off"), (0, "cut off")]
)
def test_missing_and_cut_off_files(here, suffix, keep, message):
    write_idx(here, suffix)
    path = here / f"t10k-images-idx3-ubyte{suffix}"
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UsageError, match=message):
        data.load(here, None)


def test_two_data_sets_in_one_folder_are_ambiguous(here):
    write_idx(here / "FashionMNIST/raw")
    images = write_idx(here / "MNIST/raw")
    with pytest.raises(UsageError, match="--dataset"):
        data.load(here, None)
    assert torch.equal(data.load(here, "mnist")[0].images, images)


def test_download_or_a_clear_error(here, monkeypatch):
    def offline(root, download):
        raise RuntimeError("Error downloading")

    monkeypatch.setattr("torchvision.datasets.FashionMNIST", offline)
    with pytest.raises(UsageError, match=r"cannot download FashionMNIST .* --data DIR"):
        data.load(None, None)
    monkeypatch.setattr("torchvision.datasets.MNIST", lambda root, download: write_idx(root / "MNIST/raw"))
    assert len(data.load(None, "mnist")[0].labels) == 8


def test_crops():
    split = data.Split(torch.arange(28 * 28).view(1, 28, 28).expand(500, -1, -1), torch.arange(500))
    crops, labels = next(split.random_crops(500, 0))
    assert set(crops[:, 0, 0].tolist()) == {28 * top + left for top in range(5) for left in range(5)}
    assert sorted(labels.tolist()) == list(range(500)) and crops.shape == (500, 24, 24)
    assert next(split.centre_crops(1))[0][0, 0, 0] == 28 * 2 + 2


def test_fifty_losses_agree_in_float64(here, device):
    write_idx(here)
    first, *others = (
        trained(key, data.load(here, None), 50, torch.float64, device=device) for key in FORMULATIONS
    )
    assert len(first.losses) == 50 and first.losses[-1] < first.losses[0] / 2
    for curve in others:
        assert curve.losses == pytest.approx(first.losses, abs=1e-9, rel=0)


def test_a_seed_repeats_exactly(here, device):
    write_idx(here)
    first, again, other = (
        trained("fused", data.load(here, None), 5, seed=seed, device=device).losses for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.skipif(
    not FASHION.is_dir(), reason="set FASHION_MNIST, or install Debian's dataset-fashion-mnist"
)
def test_it_learns_fashion_mnist():
    splits = data.load(FASHION, None)
    assert (
        data.identify(splits[1]) == "Fashion-MNIST" and trained("fused", splits, 60).accuracies[-1][1] > 0.6
    )


def test_command(cli, write, here):
    write_idx(here / "idx files", ".gz")
    write(
        "bad.py",
        "import torch\nclass Bad(torch.nn.Linear):\n    def forward(self, x): raise KeyError('mine')",
    )
    layers = "--layer", "linear", "--layer", "bad.py:Bad", "--layer", f"{EXAMPLE}:MyLayer"
    result = cli("train", "--data", "idx files", *layers, "--max-steps", "3", "--out", "a")
    assert result.returncode == 1 and "Bad failed: KeyError" in result.stdout, result.stderr
    with (here / "a/training.csv").open() as file:
        header, *rows = csv.reader(file)
    assert (
        header == ["layer", "step", "loss"] and [row[0] for row in rows] == ["linear"] * 3 + ["MyLayer"] * 3
    )
    assert [float(row[2]) for row in rows[3:]] == pytest.approx([float(row[2]) for row in rows[:3]], abs=1e-4)
    assert json.loads((here / "a/training.json").read_text())["curves"][0]["peak_bytes"] > 1e6
    assert (here / "a/training.png").exists()
