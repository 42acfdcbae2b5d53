"""Layers as people write them."""

import copy
import importlib
import shlex
import sys

import kinds
import pytest
import torch
from torch import nn

from linearbench import assert_agrees
from linearbench.cli.arguments import parser
from linearbench.errors import UsageError
from linearbench.measure.steps import layer_step
from linearbench.subjects import specs
from linearbench.subjects.discovery import subject
from linearbench.subjects.homes import callers_imports_kept
from linearbench.subjects.layer import Slot
from linearbench.subjects.matching import matched


class Conv1D(nn.Module):
    """Hugging Face's order of arguments and layout."""

    def __init__(self, nf, nx):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.zeros(nx, nf)), nn.Parameter(torch.zeros(nf))

    def forward(self, x):
        return x @ self.w + self.b


class Nested(nn.Module):
    def __init__(self, n, m, device=None, dtype=None):
        super().__init__()
        self.inner = nn.Sequential(nn.Conv2d(n, m, 1, device=device, dtype=dtype))

    def forward(self, x):
        return self.inner(x[:, :, None, None]).flatten(1)


class Transposed(nn.ConvTranspose1d):
    def __init__(self, n, m):
        super().__init__(n, m, 1)

    def forward(self, x):
        return super().forward(x[:, :, None])[:, :, 0]


class Compiled(nn.Linear):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.function = torch.compile(lambda x, w, b: x @ w.T + b, backend="eager", fullgraph=True)

    def forward(self, x):
        return self.function(x, self.weight, self.bias)


def test_more_shapes_than_torch_compile_allows():
    assert assert_agrees(Compiled, device="cpu", dtype="float32", only="odd sizes")[0].trials == 30


def unbiased(n, m):
    return nn.Linear(n, m, bias=False)


@pytest.mark.parametrize("factory", [Conv1D, Nested, Transposed, Compiled, unbiased])
def test_layouts_and_signatures(factory):
    for only in "values", "odd sizes/4x4x4":
        assert [v.outcome for v in assert_agrees(factory, device="cpu", only=only)] == ["agrees"] * 2


@pytest.mark.parametrize(
    ("factory", "reference"),
    [
        (lambda n, m: nn.LazyLinear(m), "linear"),
        (lambda out_features, in_features: nn.Linear(in_features, out_features), "linear"),
        (lambda n, m: nn.Sequential(nn.Linear(n, 4), nn.Linear(4, m)), "self"),
        (lambda n, m: nn.Identity(), "self"),
        (kinds.Scaled, "self"),
        (kinds.RBF, "self"),
    ],
)
def test_the_default_reference(factory, reference):
    (verdict,) = assert_agrees(factory, device="cpu", dtype="float32", only="values")
    assert (verdict.reference, verdict.outcome) == (
        reference,
        "consistent" if reference == "self" else "agrees",
    )


NEEDY = """
    import torch
    def Ranked(in_features, out_features, rank):
        return torch.nn.Sequential(torch.nn.Linear(in_features, rank), torch.nn.Linear(rank, out_features))

    class OnMaps(torch.nn.Linear):
        def forward(self, x):
            return torch.einsum("bixy,oi->boxy", x, self.weight) + self.bias[:, None, None]
"""


@pytest.mark.parametrize(
    ("spec", "cause", "works"),
    [
        ("my.py:Ranked", "missing 1 required positional argument: 'rank'", "'my.py:Ranked(rank=4)'"),
        ("my.py:Ranked(rank=2, rnak=3)", "unexpected keyword argument 'rnak'", "'my.py:Ranked(rank=2)'"),
        ("torch.nn:Conv2d(6, 8, 3)", "needs an input", "'torch.nn:Conv2d(6, 8, 3)' --input-shape 8,6,16,16"),
        ("torch.nn:Conv2d(kernel_size=1)", "cannot be called on input of shape", "--input-shape 8,64,16,16"),
        ("my.py:OnMaps", "cannot be called on input of shape", "--input-shape 8,64,16,16"),
        ("torch.nn:Conv1d(kernel_size=3)", "cannot be called on input of shape", "--input-shape 8,64,16"),
    ],
)
def test_a_layer_that_cannot_be_built_or_called_gets_a_spec_that_works(write, spec, cause, works):
    write("my.py", NEEDY)
    with pytest.raises(UsageError) as error:
        assert_agrees(spec)
    message = str(error.value)
    assert cause in message and message.endswith(works) and "\n" not in message
    arguments = parser().parse_args(["check", *shlex.split(message.partition("This works: ")[2])])
    assert assert_agrees(arguments.layers[0][0], example_input=arguments.input_shape, only="values")


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda n, m: 3, "not an nn.Module"),
        (nn.Conv2d(3, 4, 3), r"example_input=torch.randn\(8, 3, 16, 16\)"),
        ("torch.nn:Linear(__import__('os').mkdir('made'))", "is not a literal"),
        ("torch.nn:Linear(bias=false)", "false in Linear.* is not a literal"),
        ("torch.nn:Linear(**{'bias': 1})", "is not a literal"),
        ("torch.nn:Linear(3, 4", "cannot read the arguments"),
        ("torch.nn:Linear(3, 4).half()", "cannot read the arguments"),
    ],
)
def test_what_is_no_layer(here, layer, message):
    with pytest.raises(UsageError, match=message):
        subject(layer)
    assert not list(here.iterdir())


def test_arguments_stay_with_their_spec_and_its_label(write):
    write("a (1), b/f.py", "")
    typed = [
        "f.py:A(r=4, tag='x),y:z')",
        "f.py:A(r=8)",
        "a (1), b/f.py:B(1, 2)",
        "linear(bias=False)",
        "linear",
    ]
    assert specs.several(",".join(typed)) == typed
    assert list(specs.names([*typed, "./f.py:A( r = 8 )"]).values()) == [
        "A(r=4, tag='x),y:z')",
        *("A(r=8)", "B(1, 2)", "linear(bias=False)", "linear", "A(r=8)"),
    ]
    secret = [f"f.py:A(file='/data/{who}/w.pt')" for who in ("one", "two")]
    assert list(specs.names(secret).values()) == ["A(file='w.pt')", "A(file='w.pt') #2"]


def holding(**shapes):
    def build(n, m):
        module = nn.Linear(n, m, bias=False)
        for name, shape in shapes.items():
            module.register_parameter(name, nn.Parameter(torch.ones(shape(n, m))))
        return module

    return subject(build, "Other" if "b" in shapes else "Mine")


def test_state_is_matched_by_name_and_then_by_shape():
    vector, flat, tall = (lambda n, m: m), (lambda n, m: (3, n)), (lambda n, m: (n, 3))
    layer, *_ = matched(
        holding(gain=vector, shift=vector, a=tall), holding(shift=vector, gain=vector, b=flat)
    )
    assert layer.slots == {name: Slot(name) for name in ("weight", "gain", "shift")} | {"b": Slot("a", True)}
    with pytest.raises(UsageError, match=r"Mine has p \(21,\), q \(21,\); Other has a \(21,\), b \(21,\)"):
        matched(holding(p=vector, q=vector), holding(a=vector, b=vector))
    with pytest.raises(UsageError, match=r"Other has no other.*--reference self"):
        matched(holding(a=flat, extra=vector), holding(b=flat))


@pytest.mark.parametrize("wrap", [lambda mine: mine, lambda mine: lambda n, m: nn.Sequential(mine)])
def test_the_users_own_module_and_random_state_are_left_alone(wrap):
    mine, x = kinds.MergedLoRA(37, 21).eval(), torch.randn(5, 37)
    before = copy.deepcopy(mine.state_dict()), x.clone(), torch.get_rng_state()
    assert_agrees(wrap(mine), example_input=x, device="cpu", dtype="float32", only="train and eval")
    torch.testing.assert_close((mine.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert mine.merged and not mine.training and mine.a.grad is None


LAYER = """
    import torch
    {at_the_top}
    class L(torch.nn.Linear):
        def forward(self, x):
            {in_a_call}
            return super().forward(x) * 0 + AGE
"""
UP = "import sys, pathlib; sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))"


@pytest.mark.parametrize(
    ("file", "helper", "imports", "package"),
    [
        ("layers.py", "helpers.py", "from helpers import AGE", None),
        ("pkg/fc.py", "pkg/helpers.py", "from .helpers import AGE", "pkg"),
        ("src/pkg/fc.py", "src/pkg/ops.py", "from pkg.ops import AGE", "src/pkg"),
        ("models/fc.py", "utils/ops.py", "from utils.ops import AGE", None),
        ("models/fc.py", "lib/ops.py", f"{UP}; from lib.ops import AGE", None),
    ],
)
@pytest.mark.parametrize("lazily", [False, True])
def test_two_checkouts_keep_their_own_modules(write, monkeypatch, file, helper, imports, package, lazily):
    for age, folder in enumerate(("old", "new")):
        write(f"{folder}/{helper}", f"AGE = {age}")
        write(f"{folder}/{package or 'docs'}/__init__.py", "")
        write(f"{folder}/{file}", LAYER.format(at_the_top=imports * (not lazily), in_a_call=imports * lazily))
    monkeypatch.chdir("new" if UP not in imports else ".")
    path, found = list(sys.path), []
    with callers_imports_kept():
        names = (f"{'..' if UP not in imports else '.'}/{folder}/{file}:L" for folder in ("new", "old"))
        layers = [subject(name).build(2, 1, True, "cpu", torch.float32) for name in names]
        for layer in layers * 2:
            step = layer_step(layer, torch.ones(1, 2), torch.ones(1, 1), "forward")
            found.append(step.run(step.prepare()).item())
    assert found == [1, 0, 1, 0] and sys.path == path


@pytest.mark.parametrize(
    ("old", "new", "helper", "folder", "on_path"),
    [
        ("base/src/pk/nn/my.py", "pr/src/pk/nn/my.py", "src/pk/ops.py", "pr", "pr/src"),
        ("base/bench/my.py", "pr/bench/my.py", "src/pk/ops.py", "pr", "pr/src"),
        ("base/models/my.py", "pr/models/my.py", "pk/ops.py", ".", "pr"),
        ("base/models/my.py", "pr/models/renamed.py", "pk/ops.py", "pr", "elsewhere"),
        ("pr/base/models/my.py", "pr/models/my.py", "pk/ops.py", "pr", "elsewhere"),
    ],
)
def test_an_old_checkout_does_not_import_from_the_new_one(
    write, here, monkeypatch, old, new, helper, folder, on_path
):
    write(f"{old.partition('base/')[0]}base/{helper}", "AGE = 0"), write(f"pr/{helper}", "AGE = 1")
    files = [
        write(file, "import torch, pk.ops\nclass L(torch.nn.Linear): age = pk.ops.AGE") for file in (old, new)
    ]
    monkeypatch.syspath_prepend(here / on_path)
    monkeypatch.chdir(folder)
    assert [subject(f"{file}:L").maker.source.age for file in files] == [0, 1]


def test_an_edited_neighbour_is_read_again_and_the_callers_namesake_stays(write, monkeypatch):
    monkeypatch.syspath_prepend(write("mine/my_helpers.py", "AGE = 'mine'").parent)
    mine = importlib.import_module("my_helpers")
    write("a/fc.py", "import torch, my_helpers\nclass L(torch.nn.Linear): age = my_helpers.AGE")
    for age in 1, 2:
        write("a/my_helpers.py", f"AGE = {age}")
        with callers_imports_kept():
            assert subject("a/fc.py:L").maker.source.age == age
        assert sys.modules["my_helpers"] is mine


def test_namesakes_are_told_apart():
    assert list(specs.names(["old/layers.py:L", "new/layers.py:L", "a.py:M"]).values()) == [
        "old.layers.L",
        "new.layers.L",
        "M",
    ]


def test_packages_and_relative_imports(write):
    write("a_package/__init__.py", "")
    write("a_package/base.py", "from torch.nn import Linear")
    write("a_package/fc.py", "from .base import Linear\nclass L(Linear): pass")
    assert subject("a_package/fc.py:L").name == subject("a_package.fc:L").name == "L"


def test_a_file_as_windows_saves_it(here):
    (here / "my, layer.PY").write_bytes("\ufeff# Größe\r\nfrom torch.nn import Linear as L\r\n".encode())
    assert subject("my, layer.PY:L").maker.source is nn.Linear


@pytest.mark.parametrize(
    ("text", "spec", "message"),
    [
        ("import no_such_module", "my.py:L", "cannot import my.py: ModuleNotFoundError"),
        ("def f(:", "my.py:L", "SyntaxError"),
        ("raise SystemExit(4)", "my.py:L", "SystemExit"),
        ("class Other: pass", "my.py:L", "my.py has no L; it defines Other"),
        ("L = 3", "my.py:L", "not a class or a factory"),
        ("", "gone.py:L", "there is no file gone.py"),
        ("", "my.py", "file.py:Name"),
        ("", "conv", "one of linear, broadcast"),
    ],
)
def test_specs_that_fail(write, text, spec, message):
    write("my.py", text)
    with pytest.raises(UsageError, match=message) as error:
        subject(spec)
    assert "\n" not in str(error.value)


def test_the_command_exits_2_with_one_line(cli, write):
    write("my.py", "raise RuntimeError('first line\\nsecond line')")
    result = cli("check", "--layer", "my.py:L")
    assert (result.returncode, result.stderr) == (
        2,
        "linearbench: cannot import my.py: RuntimeError: first line\n",
    )
