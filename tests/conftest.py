import os
import subprocess
import sys
import textwrap

import pytest
import torch
from hypothesis import HealthCheck, settings

from linearbench.cli import main
from linearbench.results import record as records
from linearbench.results.case import Case
from linearbench.running.supervisor import work_here
from linearbench.subjects.homes import callers_imports_kept

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers share the cores, and OpenMP threads that spin would starve each other.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    from linearbench.measure import machine

    with machine.settings(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def apart():
    torch.manual_seed(0)
    with callers_imports_kept():
        yield


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder, with a space in its name."""
    folder = tmp_path / "my project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def write(here):
    def write_file(name, text):
        (here / name).parent.mkdir(parents=True, exist_ok=True)
        (here / name).write_text(textwrap.dedent(text))
        return here / name

    return write_file


@pytest.fixture
def supervised_cli(here, capfd):
    def call(*arguments):
        with callers_imports_kept():
            code = main([str(argument) for argument in arguments])
        return subprocess.CompletedProcess(arguments, code, *capfd.readouterr())

    return call


@pytest.fixture
def cli(supervised_cli, monkeypatch):
    """The command with its worker in this process, which saves loading torch again."""
    for command in "check", "compare", "run", "tune":
        monkeypatch.setattr(f"linearbench.cli.{command}.supervise", lambda hear, job, _: work_here(hear, job))
    return supervised_cli


@pytest.fixture
def python(here):
    def call(*arguments, **options):
        return subprocess.run(
            [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
        )

    return call


@pytest.fixture
def stored(here):
    """Write a run with chosen figures: {(layer, batch): ratio, or the row's fields}."""

    def store(name, figures, **environment):
        cases = [
            Case(layer, "linear", "cpu", "float32", 2, 8, 4, batch, "forward") for layer, batch in figures
        ]
        layers = list(dict.fromkeys(["linear", *(case.layer for case in cases)]))
        (here / name).mkdir()
        facts = {"torch": "2.9.0", "processor": "a processor", **environment}
        rows = [records.Row(case) for case in cases]
        record = records.Record(here / name, "2027-01-02", "linearbench run", {}, facts, layers, rows)
        records.write(record, record.folder)
        for index, given in enumerate(figures.values()):
            fields = given if isinstance(given, dict) else {"ratio": float(given)}
            if fields.get("status", "ok") == "ok":
                ratio = float(fields.get("ratio", 1))
                times = dict.fromkeys(("time_s", "time_low_s", "time_high_s"), ratio * 1e-3)
                ratios = {"ratio": ratio, "ratio_low": ratio * 0.99, "ratio_high": ratio * 1.01}
                usual = {"status": "ok", "peak_bytes": 10**6, "saved_bytes": 0, "handover_s": 1e-5}
                fields = usual | times | ratios | fields
            record.append(case=index, **{name: value for name, value in fields.items() if value is not None})
        return record

    return store


@pytest.fixture
def replanned():
    """For a test that changes how the kernels are chosen."""
    from linearbench.kernels import dispatch
    from linearbench.kernels.cpu import planning
    from linearbench.layers.fused import inference

    def forget():
        for cached in dispatch.planned, planning._drafts, inference._product:
            cached.cache_clear()

    forget()
    yield forget
    forget()


@pytest.fixture
def processor(monkeypatch, replanned):
    """Have the kernels that another processor would get compiled for this one."""
    from linearbench.kernels.cpu import host

    return lambda *features: monkeypatch.setattr(host, "processor", lambda: host.Processor(*features))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
