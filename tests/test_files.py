"""No file of the user's is replaced, no folder of theirs is named, and no damage gives a traceback."""

import json
import shutil
from pathlib import Path

import pytest

from linearbench.cli.arguments import parser
from linearbench.errors import UsageError
from linearbench.measure.options import given
from linearbench.privacy import without_folders
from linearbench.results import record as records

ROOT = Path(__file__).parents[1]
ONE_CASE = [
    "--shape",
    "12x6",
    "--device",
    "cpu",
    "--budget",
    "0.01",
    "--batch-sizes",
    "2",
    "--modes",
    "forward",
]
FIGURES = {("linear", 1): 1, ("fused", 1): 0.5}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["report.md", "report.html", "results.csv", "plots/time_8x4_float32_cpu_t2.png"]
)
def test_report_keeps_the_users_files(cli, stored, write, name):
    stored("a", FIGURES), write(f"notes/{name}", "mine")
    before = contents("notes")
    result = cli("report", "a", "--out", "notes")
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and Path(name).name in result.stderr
    assert contents("notes") == before


def test_report_replaces_its_own_files_until_they_are_edited(cli, stored, here):
    stored("a", FIGURES)
    assert [cli("report", "a", "--out", "notes").returncode for _ in range(2)] == [0, 0]
    page = here / "notes/report.md"
    page.write_text(edited := page.read_text().replace("Which layer", "My notes on which layer"))
    assert cli("report", "a", "--out", "notes").returncode == 2 and page.read_text() == edited


def test_a_report_of_the_first_release_is_redrawn(cli, write):
    shutil.copytree(ROOT / "tests/format_1", "a")
    plot = write("a/plots/time_4x2_float32_cpu_t2.png", "with no mark of ours")
    write("a/report.md", f"# linearbench report\n\n## Which layer to use\n![](plots/{plot.name})")
    assert cli("report", "a").returncode == 0 and b"PNG" in plot.read_bytes()


def test_check_replaces_only_the_plot_that_was_named(cli, write):
    named, sibling = write("error.png", "mine"), write("error.svg", "mine")
    result = cli("check", "--layer", "linear", "--dtype", "float32", "--device", "cpu", "--plot", named)
    assert "Kept" in result.stdout and sibling.read_text() == "mine" and b"PNG" in named.read_bytes()


def test_resuming_refuses_an_edit_to_what_the_layer_imported(supervised_cli, write, here):
    write("helpers.py", "import torch\nproduct = torch.nn.functional.linear")
    write(
        "my.py",
        """
        import torch
        class L(torch.nn.Linear):
            def forward(self, x):
                import helpers
                return helpers.product(x, self.weight, self.bias)
        """,
    )
    assert supervised_cli("run", *ONE_CASE, "--layer", "my:L", "--out", "a").returncode == 0
    path = here / "a/record.jsonl"
    path.write_text("".join(line for line in path.open() if '"status"' not in line))
    write("helpers.py", "product = lambda x, w, b: x @ w.T + b")
    before = records.load("a").rows[-1]
    result = supervised_cli("run", "--out", "a", "--resume")
    assert result.returncode == 2 and "helpers.py has changed" in result.stderr
    assert records.load("a").rows[-1] == before


def test_no_stored_file_names_a_folder_outside_the_current_one(cli, here):
    (outside := here.parent / "data/some one's secret").mkdir(parents=True)
    (outside / "l.py").write_text(
        "import torch\nclass L(torch.nn.Linear):\n"
        "    def forward(self, x): return open(__file__ + '.txt') if len(x) == 2 else super().forward(x)"
    )
    layer = "--layer", f"{outside}/l.py:L"
    cli("check", *layer, "--dtype", "float32", "--json", "a.json", "--junit", "a.xml")
    cli("run", *layer, *ONE_CASE, "--out", "run")
    written = contents(here)
    assert all(b"l.py" in written[here / name] for name in ("a.json", "a.xml", "run/record.jsonl"))
    for part in b"secret", b"some one", here.parent.name.encode():
        assert [path.name for path, content in written.items() if part in content] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No such file: '/home/a b/my data/w.pt'", "No such file: 'w.pt'"),
        (r"cannot open C:\Users\A B\w.pt", "cannot open w.pt"),
        ("in ../other/w.pt and ~/x/y.pt", "in w.pt and y.pt"),
        ("1/2 of https://pytorch.org/docs", "1/2 of https://pytorch.org/docs"),
    ],
)
def test_messages_lose_their_folders(text, expected):
    assert without_folders(text) == expected


def test_commas_separate_specs_unless_a_file_has_one(write):
    write("f.py", ""), write("a,b.py", "")
    for typed, expected in ("f.py:A,conv_1x1", ("f.py:A", "conv_1x1")), ("a,b.py:A", ("a,b.py:A",)):
        assert given(parser().parse_args(["run", "--layer", typed]))["layers"] == expected


def edits(value):
    """Copies of a JSON value with one part of another type."""
    for other in None, "text", -1.5, [[]], {"a": []}:
        if type(other) is not type(value):
            yield other
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for edited in edits(value[key]):
            yield (
                {**value, key: edited}
                if isinstance(value, dict)
                else [*value[:key], edited, *value[key + 1 :]]
            )


def test_a_field_of_the_wrong_type_is_refused_with_its_line_or_does_no_harm(here):
    from linearbench.report.summary import summary
    from linearbench.results.comparison import of_runs

    lines = [json.loads(line) for line in (ROOT / "tests/format_1/record.jsonl").open()]
    kinds = {tuple(line): number for number, line in enumerate(lines)}
    accepted = set()
    for number in kinds.values():
        for edited in edits(lines[number]):
            changed = [*lines[:number], edited, *lines[number + 1 :]]
            (here / "record.jsonl").write_text("".join(json.dumps(line) + "\n" for line in changed))
            try:
                record = records.load(here)
            except UsageError as error:
                assert f"damaged at line {number + 1}: " in str(error)
            else:
                assert summary(record) and of_runs(record, record, 0.1)
                accepted |= {key for key in edited if edited[key] != lines[number][key]}
    # These may be null, and the environment is only ever shown.
    assert accepted == {"environment", "peak_bytes", "saved_bytes", "outside_bytes", "error_over_bound"}


def test_damaged_verdicts_are_one_line(cli, stored, write):
    (
        stored("a", FIGURES),
        write("a/agreement.json", '{"version": 1, "layers": [], "verdicts": [{"layer": 3}]}'),
    )
    result = cli("report", "a")
    assert result.returncode == 2 and "agreement.json is damaged" in result.stderr
