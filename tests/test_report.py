import csv
import re
from pathlib import Path

import pytest

import linearbench
from linearbench.report.advice import advise
from linearbench.results import record as records
from linearbench.results import verdicts
from linearbench.results.table import seconds, size

ROOT = Path(__file__).parents[1]
FIGURES = {("linear", batch): 1 for batch in (1, 2, 4, 8)} | {
    ("fused", 1): 1.3,
    ("fused", 2): 0.98,
    ("fused", 4): 0.5,
    ("fused", 8): 0.4,
}


def test_advice_says_where_the_winner_changes(stored):
    assert [(a.batches, a.choice, a.gain) for a in advise(stored("a", FIGURES).rows)] == [
        ("1", "linear", "1.00×"),
        ("2", "no clear winner: fused, linear", "1.02×"),
        ("4 to 8", "fused", "2.00× to 2.50×"),
    ]


def test_report_and_compare_never_import_torch(stored, python):
    stored("a", FIGURES)
    script = "import sys; from linearbench.cli import main"
    script += "; assert main(['report', 'a']) == main(['compare', 'a', 'a']) == 0"
    script += "; import linearbench; assert linearbench.compare(linearbench.load('a'), 'a').passed"
    result = python("-c", script + "; assert not {'torch', 'pytest'} & set(sys.modules)")
    assert result.returncode == 0, result.stderr


def test_users_text_stays_text(cli, stored, here):
    name = "=<script>$\\frac$|x"
    stored("a", {("linear", 1): 1, (name, 1): 2, (name, 2): {"status": "error", "detail": "<img src=x>"}})
    assert cli("report", "a").returncode == 0
    page, markdown = ((here / "a" / file).read_text() for file in ("report.html", "report.md"))
    assert page.count("<script>") == 1 and "<img src=x>" not in page and not re.search(r"(?<!\\)<", markdown)
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    with (here / "a/results.csv").open() as file:
        assert [row["layer"] for row in csv.DictReader(file)][1] == f"'{name}"


def test_several_runs_stand_side_by_side(cli, stored, here):
    (
        stored("a", {("fused", 1): 0.5}),
        stored("b", {("fused", 1): 4, ("fused", 2): {"status": "pending"}}, torch="2.10.0"),
    )
    result = cli("report", "a", "b")
    markdown = (here / "results/report/report.md").read_text()
    assert "b: This run is incomplete: 1 of 2" in result.stdout and "incomplete" in markdown
    assert "2.00×" in markdown and "0.25×" in markdown and "| torch | 2.9.0 | 2.10.0 |" in markdown
    assert cli("report", "a", "--out", "b").returncode == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.replace(b'"version":2', b'"version":3'), "has format 3"),
        (lambda data: data.replace(b'"ratio":0.5', b'"ratio":"fast"'), "damaged at line 8"),
        (lambda data: data[:50], "damaged at line 1"),
        (lambda data: b"\xff\x00\n" + data, "damaged at line 1"),
        (lambda data: b"[]\n", "damaged at line 1"),
    ],
)
def test_damaged_and_newer_records(cli, stored, damage, message):
    path = stored("a", FIGURES).folder / records.FILE_NAME
    path.write_bytes(damage(path.read_bytes()))
    result = cli("report", "a")
    assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1


def test_a_torn_last_line_costs_only_itself_and_git_may_change_line_ends(stored):
    path = stored("a", FIGURES).folder / records.FILE_NAME
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n")[:-9])
    assert [row.status for row in records.load("a").rows] == ["ok"] * 7 + ["pending"]


def test_format_1_keeps_opening():
    record = records.load(ROOT / "tests/format_1")
    assert not record.pending and record.ceilings and all(row.time_s and row.visits for row in record.rows)


def test_units():
    assert [seconds(v) for v in (1.5e-6, 0.0009996, 12.34)] == ["1.5 µs", "1 ms", "12.3 s"]
    assert [size(v) for v in (0, 4096, 2.42e9)] == ["0 B", "4.1 kB", "2.42 GB"]


def test_verdicts_of_format_1_keep_opening():
    found, layers = verdicts.load(ROOT / "tests/format_1/agreement.json")
    assert [(v.layer, v.outcome) for v in found] == [("Tiled", "disagrees")] and layers[-1] == "Tiled"
    assert found[0].findings[0].cause == "the last input feature is ignored" and found[0].error_by_width


def test_a_report_opens_with_the_answer_and_explains_its_keys_and_its_cliffs(cli, stored, here):
    cliff = {"ratio": 34, "page_faults": 9217, "kept_pages_s": 0.002, "peak_bytes": 38 * 10**6}
    figures = {
        (layer, batch): ratio for layer, ratio in (("linear", 1), ("fused", 0.5)) for batch in range(8, 17)
    }
    stored("a", figures | {("broadcast", 8): {"page_faults": 0}, ("broadcast", 16): cliff})
    assert cli("report", "a").returncode == 0
    markdown = (here / "a/report.md").read_text()
    opening = markdown.partition("\n## ")[0]
    assert "fused is the fastest overall: it is 2.00× as fast as linear" in opening and "38 MB" in opening
    assert "| linear | torch's nn.Linear" in markdown and "0.50×" not in markdown
    assert "from batch 8 to 16 a call takes 34 times as long, since it then has 9,217 page faults" in markdown
    assert "34 ms falls to 2 ms, so 94% of that time is the allocator's" in markdown
    for page in markdown, (here / "a/report.html").read_text():
        assert re.search(r"<details><summary>8 → 4.*\(20 rows\)", page)


def test_a_single_batch_size_is_drawn_as_bars(stored):
    stored("a", {("linear", 4): 1, ("fused", 4): 0.5, ("broadcast", 4): {"status": "skipped_memory"}})
    (axes,) = linearbench.load("a").plot("speed").axes
    assert [bar.get_width() for bar in axes.patches] == [1, 2]
    assert [text.get_text() for text in axes.texts] == ["1.00×", "2.00×", "skipped memory"]


def test_a_record_is_saved_whole(here):
    for folder in ROOT / "tests/format_1", ROOT / "results/cpu":
        records.write(record := records.load(folder), here / folder.name)
        assert vars(records.load(folder.name)) == vars(record) | {"folder": Path(folder.name)}


def test_a_layer_that_sometimes_raises_is_not_the_answer(cli, stored, here):
    stored("a", FIGURES | {("Mine", 1): 0.1, ("Mine", 2): {"status": "error", "detail": "KeyError"}})
    assert cli("report", "a").returncode == 0
    markdown = (here / "a/report.md").read_text()
    assert "fused is the fastest overall" in markdown and "| Mine | does not always run |" in markdown


def test_a_very_slow_layer_is_drawn_apart_only_from_other_rivals(stored):
    slow = {("broadcast", batch): 50 for batch in (1, 2)}
    stored("a", {("linear", 1): 1, **slow}), stored("b", FIGURES | slow)
    assert [len(linearbench.load(name).plot("speed").axes) for name in "ab"] == [1, 2]
