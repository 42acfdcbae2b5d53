"""A model and an input for it, from the command line's words."""

import difflib
import importlib.util

import torch
from torch import Tensor, nn

from linearbench.errors import UsageError, one_line
from linearbench.layers.replace import call
from linearbench.measure import machine
from linearbench.subjects import specs
from linearbench.subjects.loading import load
from linearbench.tuning.confirmation import stand_in


def load_model(name: str) -> nn.Module:
    """A torchvision model with random weights, or the model or model-making function that a SPEC names."""
    if specs.split(name)[0]:
        found, (positional, keywords) = load(name), specs.arguments(name)
        try:
            model = found if isinstance(found, nn.Module) else found(*positional, **keywords)
        except Exception as error:
            how = "" if positional or keywords else " with no arguments"
            raise UsageError(f"cannot build {name}{how}: {one_line(error)}") from error
        if not isinstance(model, nn.Module):
            raise UsageError(f"{name} gives a {type(model).__name__}, not an nn.Module")
        return model
    if not importlib.util.find_spec("torchvision"):
        raise UsageError(f"{name} is not a SPEC such as file.py:build, and torchvision is not installed")
    from torchvision import models

    key = name.strip().lower().replace("-", "_")
    if key not in models.list_models(models):
        close = ", ".join(difflib.get_close_matches(key, models.list_models(models))) or "vit_b_16"
        raise UsageError(f"unknown model {name!r}: give a torchvision classifier ({close}) or file.py:build")
    model = models.get_model(key)
    for module in model.modules():
        if isinstance(module, nn.Linear) and not module.weight.any():
            module.reset_parameters()  # ViT's head starts at zero, and all-zero outputs are no evidence
    return model


def example_input(
    model: nn.Module, shape: tuple[int, ...] | None, device: str, dtype: torch.dtype, training: bool
) -> Tensor:
    """Token numbers if the model begins with an embedding; by default, rows or four images."""
    first = next(
        (module for module in model.modules() if next(module.parameters(False), None) is not None), None
    )
    if isinstance(first, nn.Embedding):
        shape = shape or (4, 128)
    shape = shape or ((4, first.in_features) if isinstance(first, nn.Linear) else (4, 3, 224, 224))
    if 100 * torch.Size(shape).numel() > machine.free_bytes(device):
        raise UsageError(f"an input of shape {shape} is too large for this machine's memory")
    x = (
        torch.randint(first.num_embeddings, shape)
        if isinstance(first, nn.Embedding)
        else torch.randn(shape).to(dtype)
    )
    try:
        with torch.no_grad():
            call(*stand_in(model, x := x.to(device), training))
    except Exception as error:
        raise UsageError(
            f"the model does not run on --input-shape {','.join(map(str, shape))}: {one_line(error)}"
        ) from error
    return x
