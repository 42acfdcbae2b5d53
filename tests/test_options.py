import shlex

import pytest

from linearbench.cli.arguments import parser
from linearbench.layers import FORMULATIONS
from linearbench.measure.options import Options, given


def parsed(line):
    return Options(**given(parser().parse_args(["run", *shlex.split(line)])))


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        *(
            (f"--shape {shape}", "--shape 576x1024")
            for shape in ("576X1024", "576×1024", "'576 x 1024'", "'576->1024'")
        ),
        *(
            (f"--batch-sizes {sizes}", "--batch-sizes 1,32")
            for sizes in ("'1, 32'", "1, 32", "1 32", "1,32,", "1,32,1")
        ),
        ("--batch-sizes 1e3", "--batch-sizes 1000"),
        ("--dtype fp16,BF16 --dtype torch.float64", "--dtype float16 --dtype bfloat16 --dtype float64"),
        ("--modes Forward-Backward", "--modes forward_backward"),
        ("--device GPU --preset Quick", "--device cuda --preset quick"),
        ("--layer 'fused, conv_full'", "--layer fused --layer conv_full"),
    ],
)
def test_values_as_people_type_them(typed, clean):
    assert parsed(typed) == parsed(clean)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run --shape 576", "IN x OUT"),
        ("run --shape 0x4", "from 1"),
        ("run --batch-sizes 0", "from 1"),
        ("run --batch-sizes 1.5", "whole number"),
        ("run --batch-sizes 1,024", "thousands separators"),
        ("run --batch-sizes ,", "expected a value"),
        ("run --dtype int8", "float64, float32"),
        ("run --threads 100000", "1,024"),
        ("run --budget 0", "positive"),
        ("run --preset fast", "quick"),
        ("run --resume", "holds no run"),
        ("run --out ''", "expected a path"),
        ("compare a b --threshold 0.1", "0.1% or 10%"),
        ("compare a b --threshold ten", "percentage"),
        ("report nowhere", "holds no run"),
        ("check --json .", "is a folder"),
        ("train --epochs 0", "from 1"),
        ("tune vit_b_17", "vit_b_16"),
        ("", "required"),
    ],
)
def test_bad_calls_get_one_line(cli, here, line, cause):
    result = cli(*shlex.split(line))
    assert result.returncode == 2 and cause in result.stderr and result.stderr.count("\n") == 1
    assert not list(here.iterdir())


def test_the_stored_command_gives_the_same_options(here):
    options = parsed("--layer 'my dir/a.py:L' --shape 4x2,8x3 --threads 1,2 --tf32 --seed 7 --budget 50ms")
    assert parsed(options.arguments()) == Options.from_stored(options.stored()) == options


def test_presets():
    default, full = (Options(name).cases(list(FORMULATIONS), ["cpu"], 2) for name in ("default", "full"))
    assert {case.layer for case in default} == set(FORMULATIONS) and len({case.mode for case in default}) == 3
    assert (default[0].batch, default[-1].batch) == (1, 1024) and set(default) < set(full)
    assert {(4, 2), (25088, 4096), (768, 3072)} < {(case.in_features, case.out_features) for case in full}
    assert {case.threads for case in full} == {1, 2} and {case.dtype for case in full} == {
        "float32",
        "bfloat16",
        "float16",
    }
