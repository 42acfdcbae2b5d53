import torch
from torch import nn

from linearbench.kernels import torch_private


def test_forward_hooks():
    module = nn.ReLU()
    module.register_forward_pre_hook(print)
    module.register_forward_hook(repr)
    assert torch_private.forward_hooks(module) == [print, repr]


def test_dispatch_modes_see_operators():
    seen = []

    class Watch(torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(1)
    with Watch():
        x.neg()
    assert seen == [torch.ops.aten.neg.default]


def test_compiler_settings_reach_the_compiler():
    graphs = []
    function = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch_private.compiler_settings(automatic_dynamic_shapes=False):
        for size in (2, 3, 4):
            function(torch.ones(size))
    assert len(graphs) == 3 and torch_private.is_compiler_loaded()
