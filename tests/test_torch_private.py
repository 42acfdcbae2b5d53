import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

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


def test_what_is_watching():
    seen = []

    def look(x):
        seen.append(torch_private.is_transformed())
        with torch_private.outside_torch_func():
            seen.append(torch_private.is_transformed())
        seen.append(torch_private.may_hook_saved())
        return x.sum()

    torch.func.grad(look)(torch.ones(1))
    assert seen == [True, False, False] and torch_private.may_hook_saved()
    with torch.autograd.forward_ad.dual_level():
        assert torch_private.is_transformed() and torch_private.is_in_forward_mode()
    with FlopCounterMode(display=False):
        assert torch_private.is_watched()
        with torch_private.outside_dispatch_modes():
            assert not torch_private.is_watched()
    with torch.profiler.profile():
        assert torch_private.is_watched()


def test_autograds_nodes_and_batches():
    seen = []

    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(
            lambda ctx, grad: seen.append(torch_private.is_batched_gradient(grad)) or grad
        )

    x = torch.ones(2, requires_grad=True)
    y = Same.apply(x)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True] and torch_private.function_of(y.grad_fn) is Same


def test_decompositions():
    aten = torch.ops.aten
    assert {aten.silu.default, aten.gelu.default} <= torch_private.decompositions([aten.gelu]).keys()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_packed_product():
    x, weight, bias = torch.randn(3, 5), torch.randn(4, 5), torch.randn(4)
    torch.testing.assert_close(torch_private.packed_product(weight, 3)(x, bias), x @ weight.T + bias)


def test_never_compiled():
    ask = torch_private.never_compiled(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: (x + 1, ask()), backend="eager")(torch.ones(1))[1] is False


def test_both_passes_with_a_changing_size():
    seen = []

    def change(graph, forward_outputs):
        size = next(
            call.meta["val"] for call in graph.graph.nodes if torch.is_tensor(call.meta.get("val"))
        ).shape[0]
        symbols, formula = torch_private.size_formula(2 * size + 1)
        seen.append((forward_outputs, torch_private.size_hint(size), len(symbols), formula(10)))

    def backend(graph, inputs):
        return torch_private.with_both_passes(graph, inputs, change, {})

    y = torch.compile(lambda x: x.sin(), backend=backend, dynamic=True)(torch.ones(3, requires_grad=True))
    assert seen == [(1, 3, 1, 21)] and torch_private.is_compiled_step(y.grad_fn)


def test_the_compilers_errors():
    with pytest.raises(RuntimeError) as caught:
        torch.compile(lambda x: x + x[1:], backend="eager")(torch.ones(3))
    assert torch_private.is_tracing_error(caught.value) and torch_private.is_compiler_signal(caught.value)
    assert not torch_private.is_compiler_signal(RuntimeError())
