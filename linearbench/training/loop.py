"""Train the reference CNN: Adam at 0.001, batch 100, the loss taken on the logits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from time import perf_counter

import torch
from torch import Tensor, nn

from linearbench.measure import machine, memory, precision
from linearbench.measure.steps import Step
from linearbench.results.curves import Curve
from linearbench.subjects.subject import Subject
from linearbench.training.data import Split
from linearbench.training.network import network_with

BATCH_SIZE, LEARNING_RATE = 100, 0.001


@dataclass(frozen=True)
class Recipe:
    training: Split
    test: Split
    epochs: int
    max_steps: int | None
    seed: int
    device: str
    dtype: torch.dtype

    @property
    def epoch_steps(self) -> int:
        return math.ceil(len(self.training.labels) / BATCH_SIZE)

    @property
    def steps(self) -> int:
        return min(self.epochs * self.epoch_steps, self.max_steps or self.epochs * self.epoch_steps)

    def prepared(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return images.to(self.device, self.dtype).div_(255).unsqueeze(1), labels.to(self.device)


def train(subject: Subject, recipe: Recipe, curve: Curve) -> Iterator[bool]:
    """Fill in the curve. Yields after each step whether the test accuracy was taken."""
    with machine.settings(recipe.device), precision.deterministic_convolutions():
        curve.peak_bytes = _peak_bytes(subject, recipe)
        logits = network_with(subject, recipe.seed, recipe.device, recipe.dtype)[:-1]
        optimizer, batches = _optimizer(logits), recipe.training.random_crops(BATCH_SIZE, recipe.seed)
        step_times, data_times = [], []
        for step in range(1, recipe.steps + 1):
            start = perf_counter()
            batch = recipe.prepared(*next(batches))
            data_times.append(perf_counter() - start)
            curve.losses.append(_step(logits, optimizer, *batch))
            step_times.append(perf_counter() - start)
            if tested := step % recipe.epoch_steps == 0 or step == recipe.steps:
                curve.accuracies.append((step, _accuracy(logits, recipe)))
                curve.step_s, curve.data_share = median(step_times), sum(data_times) / sum(step_times)
            yield tested
    curve.status = "ok" if math.isfinite(curve.losses[-1]) else "the loss is not finite"


def _optimizer(network: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)


def _step(logits: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor) -> float:
    loss = nn.functional.cross_entropy(logits(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@torch.no_grad()
def _accuracy(logits: nn.Module, recipe: Recipe) -> float:
    logits.eval()
    batches = (recipe.prepared(*batch) for batch in recipe.test.centre_crops(BATCH_SIZE))
    right = sum(int((logits(images).argmax(1) == labels).sum()) for images, labels in batches)
    logits.train()
    return right / len(recipe.test.labels)


def _peak_bytes(subject: Subject, recipe: Recipe) -> int:
    """Of a second step, on a network of its own: the first also makes the optimizer's state."""
    logits = network_with(subject, recipe.seed, recipe.device, recipe.dtype)[:-1]
    optimizer, batch = _optimizer(logits), recipe.prepared(*next(recipe.training.random_crops(BATCH_SIZE, 0)))
    _step(logits, optimizer, *batch)
    return memory.usage(
        Step(lambda _: _step(logits, optimizer, *batch), device=recipe.device, needs_grad=True)
    ).peak_bytes
