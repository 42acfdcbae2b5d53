"""Swap a model's Linear layers for another formulation, in place."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from linearbench.layers.formulations import FORMULATIONS

Choice = str | type[nn.Module]


@dataclass(frozen=True)
class Replacement:
    """What `replace_linears` did, by module name."""

    replaced: dict[str, str] = field(default_factory=dict)  # the new class's name
    skipped: dict[str, str] = field(default_factory=dict)  # the reason
    never_ran: list[str] = field(default_factory=list)  # their forward; needs an example input


def replace_linears(
    model: nn.Module, formulation: Choice | Mapping[str, Choice], example_input: Any = None
) -> Replacement:
    """Make Linear layers compute as `formulation`: a key, a class, or {module name: key}.

    The very same Parameter objects stay, so checkpoints, ties, frozen flags and a live optimizer
    go on working. With `example_input`, the model runs once to find layers that it never calls.
    """
    result = Replacement()
    targets = _targets(model, formulation)
    if isinstance(formulation, Mapping):
        result.skipped.update({name: "not in the plan" for name in linears(model) if name not in targets})
    calls = None if example_input is None else linear_inputs(model, example_input)
    called = {model.get_submodule(name) for name in calls or () if calls and calls[name]}
    for name, target in targets.items():
        module = model.get_submodule(name)
        if type(module) is target:
            result.skipped[name] = f"already a {target.__name__}"
        elif reason := why_irreplaceable(module) or _convert(module, target):
            result.skipped[name] = reason
        else:
            result.replaced[name] = target.__name__
        if calls is not None and module not in called:
            result.never_ran.append(name)
    return result


def linears(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}


def why_irreplaceable(module: nn.Module) -> str | None:
    if parametrize.is_parametrized(module):
        return "it has a parametrization"
    if isinstance(module, nn.LazyLinear):
        return "it is lazy: run the model once first"
    if type(module) not in FORMULATIONS.values():
        return f"{type(module).__name__} is a subclass of nn.Linear, which may compute something else"
    if "forward" in vars(module):
        return "its forward has been patched"
    return None


def call(model: Callable[..., Any], example_input: Any) -> Any:
    """Run a model on a tensor, a tuple of arguments or a mapping of keyword arguments."""
    if isinstance(example_input, Mapping):
        return model(**example_input)
    return model(*example_input) if isinstance(example_input, tuple) else model(example_input)


def linear_inputs(model: nn.Module, example_input: Any, *, grad: bool = False) -> dict[str, list[Tensor]]:
    """For each Linear, the input of each of its calls in one pass, as meta tensors."""
    seen: dict[str, list[Tensor]] = {name: [] for name in linears(model)}

    def record(name: str, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        layout = torch.empty_strided(input.shape, input.stride(), dtype=input.dtype, device="meta")
        seen[name].append(layout.requires_grad_(input.requires_grad))
        return forward(input)

    # Not forward hooks: they switch off TransformerEncoderLayer's fast path, which skips its Linears.
    patches = {module: vars(module).get("forward") for module in linears(model).values()}
    try:
        for name, module in linears(model).items():
            vars(module)["forward"] = partial(record, name, module.forward)
        with state_restored(model), torch.set_grad_enabled(grad):
            call(model, example_input)
    finally:
        for module, patch in patches.items():
            vars(module).pop("forward", None)
            if patch:
                vars(module)["forward"] = patch
    return seen


@contextmanager
def state_restored(model: nn.Module) -> Iterator[None]:
    """Undo what running a model does: running statistics move, and random numbers are drawn."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)]
    try:
        with torch.random.fork_rng({p.device for p in model.parameters() if p.is_cuda}):
            yield
    finally:
        with torch.no_grad():
            for buffer, saved in buffers:
                buffer.copy_(saved)


def _targets(model: nn.Module, formulation: Choice | Mapping[str, Choice]) -> dict[str, type[nn.Module]]:
    """Resolve every name before anything changes, so that a bad plan leaves the model whole."""
    if not isinstance(formulation, Mapping):
        return dict.fromkeys(linears(model), _class(formulation))
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in formulation:
        if not isinstance(modules.get(name), nn.Linear):
            raise ValueError(f"the plan names {name!r}, which is not a Linear layer of this model")
    return {name: _class(choice) for name, choice in formulation.items()}


def _class(choice: Choice) -> type[nn.Module]:
    if isinstance(choice, type) and issubclass(choice, nn.Module):
        return choice
    if choice not in FORMULATIONS:
        raise ValueError(f"{choice!r} is not a module class or one of {', '.join(FORMULATIONS)}")
    return FORMULATIONS[choice]


def _convert(module: Any, target: type[nn.Module]) -> str | None:
    """Change the module's class, or say why not. Its hooks, mode and every reference to it stay."""
    if target in FORMULATIONS.values():
        module.__class__ = target
        return None
    options = {"bias": False} if module.bias is None else {}
    with torch.random.fork_rng([]):
        fresh = target(module.in_features, module.out_features, **options)
    if _shapes(fresh) != _shapes(module) or [*fresh.children(), *fresh.buffers()]:
        return f"{target.__name__} does not hold just this layer's parameters ({', '.join(_shapes(module))})"
    attributes = {name: value for name, value in vars(fresh).items() if name not in vars(module)}
    if not _computes_linear(target, module, attributes):
        return f"{target.__name__} does not compute x @ weight.T + bias from this layer's parameters"
    vars(module).update(attributes)
    module.__class__ = target
    return None


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in module.state_dict().items()}


@torch.no_grad()
def _computes_linear(target: type[nn.Module], module: nn.Linear, attributes: dict[str, Any]) -> bool:
    """A class may read a square weight as in x out, or hold on to the weight that it was built with."""
    trial: Any = copy.deepcopy(module)
    vars(trial).update(attributes)
    trial.__class__ = target
    # Whole numbers this small make the comparison exact in every dtype.
    random = torch.Generator().manual_seed(0)
    for parameter in trial.parameters():
        parameter.copy_(torch.randint(-50, 50, parameter.shape, generator=random))
    x = torch.eye(4, module.in_features).to(module.weight)
    return x.is_meta or torch.equal(trial.forward(x), nn.functional.linear(x, trial.weight, trial.bias))
