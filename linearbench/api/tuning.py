from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from linearbench.errors import WrongType
from linearbench.running import progress as progress_bar
from linearbench.running.supervisor import Activity
from linearbench.tuning import search
from linearbench.tuning.search import Plan


def tune(
    model: nn.Module,
    example_input: Any,
    *,
    training: bool = False,
    formulations: Sequence[str] = (),
    progress: bool | Callable[[str, float], None] = True,
) -> Plan:
    """The plan that makes a model fastest on this machine. Only copies of it and its input are run.

    A layer is in the plan only if its gain is outside the noise, and the plan is empty unless the whole
    model then agrees with the stock one and is faster.

    Args:
        example_input: a tensor, a tuple of arguments or a dict of keyword arguments.
        training: time forward and backward, not inference.
        formulations: the keys to try. By default, all.
        progress: whether to show a bar, or a function of what is being timed and the share done.

    Example:
        replace_linears(model, linearbench.tune(model, torch.randn(4, 3, 224, 224)))
    """
    if not isinstance(model, nn.Module):
        raise WrongType(f"expected an nn.Module, got a {type(model).__name__}")
    keys = [formulations] if isinstance(formulations, str) else formulations
    with progress_bar.shown(progress is True) as hear:
        tell = progress if callable(progress) else lambda what, share: hear(Activity("", None, what, share))
        return search.tune(model, example_input, training, keys, tell)
