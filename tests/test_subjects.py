"""Layers as people write them."""

import pytest
import torch
from torch import nn

from linearbench import assert_agrees
from linearbench.errors import UsageError
from linearbench.subjects import specs
from linearbench.subjects.subject import subject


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
    ("factory", "message"),
    [
        (
            lambda n, m: nn.Sequential(nn.Linear(n, 4), nn.Linear(4, m)),
            r"cannot match .* found 0.weight \(4, 36\)",
        ),
        (lambda n, m: nn.Identity(), "found none"),
        (lambda n, m: nn.LazyLinear(m), "lazy"),
        (lambda n, m, rank: None, "missing 1 required positional argument: 'rank'"),
        (lambda n, m: 3, "not an nn.Module"),
        (nn.Linear(2, 2), "a built layer"),
    ],
)
def test_layers_that_cannot_be_matched(factory, message):
    with pytest.raises(UsageError, match=message):
        subject(factory)


def test_namesakes_get_their_own_neighbours(write):
    for name in "old", "new":
        write(f"{name}/helpers.py", f"AGE = {name!r}")
        write(f"{name}/layers.py", "import torch, helpers\nclass L(torch.nn.Linear): age = helpers.AGE")
    assert [subject(f"{name}/layers.py:L").factory.age for name in ("old", "new")] == ["old", "new"]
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
    assert subject("my, layer.PY:L").factory is nn.Linear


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
