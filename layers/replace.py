"""Swap a model's Linear layers for another formulation, in place."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from linearbench.copies import private_copy, random_state_kept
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
    go on working. With `example_input`, a copy of the model runs once to find layers that it never
    calls. `replace_linears(model, "linear")` undoes a plan.
    """
    result = Replacement()
    targets = _targets(model, formulation)
    if isinstance(formulation, Mapping):
        result.skipped.update({name: "not in the plan" for name in linears(model) if name not in targets})
    if example_input is not None:
        calls = linear_inputs(*private_copy((model, example_input)))
        called = {model.get_submodule(name) for name, inputs in calls.items() if inputs}
        result.never_ran.extend(name for name in targets if model.get_submodule(name) not in called)
    # Nothing changes until all is decided, so that an error leaves the model whole.
    changes: list[tuple[Any, type[nn.Module], dict[str, Any]]] = []
    for name, target in targets.items():
        module = model.get_submodule(name)
        try:
            changes.append((module, target, _attributes_to_add(module, target)))
            result.replaced[name] = target.__name__
        except _LeftAlone as reason:
            result.skipped[name] = str(reason)
    for module, target, attributes in changes:
        _become(module, target, attributes)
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
    """For each Linear, the input of each of its calls in one pass, as meta tensors.

    The model and the input must be private copies: the pass may change both.
    """
    seen: dict[str, list[Tensor]] = {name: [] for name in linears(model)}

    def record(name: str, forward: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not input.is_nested:
            layout = torch.empty_strided(input.shape, input.stride(), dtype=input.dtype, device="meta")
            seen[name].append(layout.requires_grad_(input.requires_grad))
        return forward(input, *args, **kwargs)

    # Not forward hooks: they switch off TransformerEncoderLayer's fast path, which skips its Linears.
    for name, module in linears(model).items():
        vars(module)["forward"] = partial(record, name, module.forward)
    with random_state_kept(), torch.set_grad_enabled(grad):
        call(model, example_input)
    return seen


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


class _LeftAlone(Exception):
    """Why a module keeps its class."""


def _attributes_to_add(module: Any, target: type[nn.Module]) -> dict[str, Any]:
    """What `target`'s constructor would have set and the module lacks."""
    if type(module) is target:
        raise _LeftAlone(f"already a {target.__name__}")
    if reason := why_irreplaceable(module):
        raise _LeftAlone(reason)
    if target in FORMULATIONS.values():
        return {}
    options = {"bias": False} if module.bias is None else {}
    with random_state_kept():
        fresh = target(module.in_features, module.out_features, **options)
    if _shapes(fresh) != _shapes(module) or [*fresh.children(), *fresh.buffers()]:
        held = ", ".join(_shapes(module))
        raise _LeftAlone(f"{target.__name__} does not hold just this layer's parameters ({held})")
    attributes = {name: value for name, value in vars(fresh).items() if name not in vars(module)}
    if not computes_linear(_become(private_copy(module), target, attributes)):
        raise _LeftAlone(
            f"{target.__name__} does not compute x @ weight.T + bias from this layer's parameters"
        )
    return attributes


def _become(module: Any, target: type[nn.Module], attributes: dict[str, Any]) -> Any:
    """Change the module's class. Its hooks, mode and every reference to it stay."""
    vars(module).update(attributes)
    module.__class__ = target
    return module


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in module.state_dict().items()}


@torch.no_grad()
def computes_linear(trial: Any) -> bool:
    """A class may read a square weight as in x out, or hold on to the weight that it was built with.

    `trial` must be a private copy: its parameters are overwritten.
    """
    # Whole numbers this small make the comparison exact in every dtype.
    random = torch.Generator().manual_seed(0)
    for parameter in trial.parameters():
        parameter.copy_(torch.randint(-50, 50, parameter.shape, generator=random))
    weight, bias = trial.weight, trial.bias
    x = torch.eye(4, trial.in_features).to(weight)
    with random_state_kept():
        return x.is_meta or torch.equal(trial.forward(x), nn.functional.linear(x, weight, bias))
