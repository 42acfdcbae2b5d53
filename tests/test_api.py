"""`linearbench.check`, `run`, `load` and `compare`, as a notebook calls them."""

import copy
import csv
import gc
import random
import sys
import threading
from functools import partial
from pathlib import Path

import matplotlib
import nbclient
import nbformat
import numpy as np
import pandas
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import linearbench

ROOT = Path(__file__).parents[1]
TINY = {"batch_sizes": [1, 4], "modes": ["forward"], "device": "cpu", "budget": 0.01, "progress": False}


class Mine(nn.Linear):
    """A <b>product of my own, with no /sqrt(d)."""

    def forward(self, x):
        y = x @ self.weight.T
        return y if self.bias is None else y + self.bias


class Wrong(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 1.01


def run(*layers, **options):
    return linearbench.run(*layers, **{"shapes": (12, 6)} | TINY | options)


def test_every_way_to_give_a_layer(write):
    write("my.py", "from torch.nn import Linear as L")
    layers = (
        Mine,
        "conv_1x1",
        "my.py:L",
        lambda n, m: Mine(n, m),
        partial(Mine, bias=False),
        Mine(12, 6),
        Mine,
    )
    names = "linear", "Mine", "conv_1x1", "L", "lambda", "Mine(bias=False)", "Mine #2"
    rows = run(*layers).rows
    assert [(row["layer"], row["status"]) for row in rows] == [(name, "ok") for name in names] * 2
    assert all(row["time_s"] and row["ratio"] and row["page_faults"] is not None for row in rows)


def test_built_modules_keep_their_widths_and_their_dtype():
    rows = run(Mine(8, 6).bfloat16(), Mine(16, 4).bfloat16(), "fused", shapes=None, batch_sizes=2).rows
    assert {(row["status"], row["dtype"]) for row in rows} == {("ok", "bfloat16")}
    assert [(row["layer"], row["input_shape"], row["out_features"]) for row in rows] == [
        *((layer, "2x8", 6) for layer in ("linear", "Mine", "fused")),
        *((layer, "2x16", 4) for layer in ("linear", "Mine #2", "fused")),
    ]
    for layer, reference in (Mine, nn.Linear(8, 6)), (Mine(8, 6), Mine), (Mine(8, 6).double(), None):
        assert linearbench.assert_agrees(layer, reference=reference, device="cpu", only="values")


def test_a_built_module_on_its_own_input():
    results = linearbench.run(nn.Embedding(10, 4), example_input=torch.randint(10, (3, 5)), **TINY)
    assert results.passed and [row["input_shape"] for row in results.rows] == ["1x5", "4x5"]


def test_results_print_plot_save_and_load(here):
    results = run(Mine, Wrong, dtype=[torch.float32, "fp64"])
    assert not list(here.iterdir()) and not results.passed
    assert "Mine gave the same results as linear" in repr(results) and "<table>" in results._repr_html_()
    assert pandas.DataFrame(results.rows).groupby("layer").time_s.count().to_dict() == {
        "linear": 4,
        "Mine": 4,
        "Wrong": 0,
    }
    figure = results.plot("time")
    assert isinstance(figure, Figure) and len(figure.subfigs) == 2
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_saved_results_are_those_of_the_command(here, cli):
    results = run(Mine)
    results.save("a")
    assert linearbench.load("a").record.rows == results.record.rows
    with (here / "a/results.csv").open() as file:
        assert list(next(csv.DictReader(file))) == list(results.rows[0])
    page = (here / "a/report.html").read_text()
    assert (
        "A &lt;b&gt;product of my own, with no /sqrt(d)" in page and "linearbench.run(Mine, preset=" in page
    )
    assert linearbench.compare("a", results).passed and cli("compare", "a", "a").returncode == 0
    assert "Python objects" in cli("run", "--resume", "--out", "a").stderr
    with pytest.raises(ValueError, match="already holds"):
        run(Mine, out="a")
    with pytest.raises(ValueError, match="already holds"):
        linearbench.load(ROOT / "tests/format_1").save("a")


def test_verdicts_print_as_the_command_does(cli, write):
    write(
        "my.py", "import torch\nclass L(torch.nn.Linear):\n    def forward(self, x): return x @ self.weight.T"
    )
    verdicts = linearbench.check("my.py:L", dtype="float32", device="cpu", progress=False)
    result = cli("check", "--layer", "my.py:L", "--dtype", "float32", "--device", "cpu")
    assert f"{verdicts}\n" == result.stdout and (verdicts.passed, bool(verdicts)) == (False, False)
    assert verdicts[0].outcome == "disagrees" and "&#x27;my.py:L&#x27;" in verdicts._repr_html_()


def test_the_caller_is_left_as_it_was(write):
    write(
        "my.py",
        """
        import random, torch
        from torch.nn import Linear as L
        torch.set_num_threads(3), torch.manual_seed(5), random.seed(5), torch.set_default_dtype(torch.float64)
        torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
        torch.set_float32_matmul_precision("medium")
        """,
    )
    mine = nn.Sequential(nn.Linear(12, 6), nn.BatchNorm1d(6)).eval()

    def state():
        return (
            (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(), gc.isenabled()),
            (torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision()),
            (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
            (matplotlib.rcParams._get("backend"), matplotlib.rcParams["font.size"]),
            (list(sys.path), threading.active_count()),
            ({name: t.tolist() for name, t in mine.state_dict().items()}, mine.training, mine[0].weight.grad),
        )

    with matplotlib.rc_context({"backend": "svg"}), torch.no_grad():
        before = copy.deepcopy(state())
        results = run(mine, threads=[2], modes=["backward"], batch_sizes=4, progress=True)
        run("my.py:L").plot("memory")
        assert results.passed and state() == before


def test_ctrl_c_keeps_what_was_measured(here):
    class Interrupted(nn.Linear):
        def forward(self, x):
            if len(x) == 5:
                raise KeyboardInterrupt
            return super().forward(x)

    results = run(Interrupted, batch_sizes=[2, 5], out="a")
    assert [bool(row["time_s"]) for row in results.rows] == [True, True, True, False]
    assert "incomplete" in str(results) and not results.passed
    assert linearbench.load("a").rows == results.rows
    verdicts = linearbench.check(Interrupted, progress=False)
    assert not verdicts.passed and "interrupted" in str(verdicts)


@pytest.mark.parametrize(
    ("options", "typed"),
    [
        ({"batch_sizes": [0]}, "--batch-sizes 0"),
        ({"batch_sizes": 1.5}, "--batch-sizes 1.5"),
        ({"shapes": [(576,)]}, "--shape 576"),
        ({"modes": "sideways"}, "--modes sideways"),
        ({"dtype": torch.int8}, "--dtype int8"),
        ({"preset": "fast"}, "--preset fast"),
        ({"budget": -1}, "--budget=-1"),
        ({"reference": "linaer"}, "--reference linaer"),
    ],
)
def test_wrong_arguments_have_the_commands_wording(cli, options, typed):
    with pytest.raises(ValueError) as error:
        run("fused", **options)
    assert str(error.value).removeprefix(f"{next(iter(options))}: ") in cli("run", *typed.split()).stderr


@pytest.mark.parametrize(
    "call",
    [
        lambda: linearbench.run(3),
        lambda: linearbench.check(None),
        lambda: linearbench.load(3),
        lambda: linearbench.compare("a", "b", batch_size=3),
        lambda: linearbench.tune("vit_b_16", torch.ones(1)),
    ],
)
def test_wrong_types(call):
    with pytest.raises(TypeError, match=r"expected|unexpected"):
        call()


def test_importing_is_light_and_running_needs_no_pytest(python):
    script = """if True:
        import sys, linearbench
        assert linearbench.__version__ and not {"torch", "numpy", "matplotlib"} & set(sys.modules)
        sys.modules["pytest"] = sys.modules["pytest_benchmark"] = None
        class Mine(linearbench.layers.PointwiseConvLinear): pass
        assert linearbench.run(Mine, shapes=(8, 4), batch_sizes=2, modes="forward", budget=0.01).passed
    """
    result = python("-c", script)
    assert result.returncode == 0 and "0% linear" in result.stderr, result.stderr


def test_the_notebook(here):
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=here, timeout=300)
    shown = [
        output["data"] for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output
    ]
    assert sum("text/html" in data for data in shown) == 3 and sum("image/png" in data for data in shown) == 2
    assert not list(here.iterdir())
