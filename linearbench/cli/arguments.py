import argparse
from typing import Any, NoReturn

import linearbench
from linearbench.errors import UsageError
from linearbench.measure import values
from linearbench.measure.options import DEFAULT_FOLDER, FLAGS, add_flags

_SPEC = (
    "A SPEC is a formulation's key, path/to/file.py:Name or package.module:Name. It may take literal "
    "arguments: 'loralib:Linear(r=4)' still gets the widths from us, and 'torch.nn:Conv2d(64, 128, 1)' is "
    "built as written and needs --input-shape."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"linearbench {linearbench.__version__}")
        parser.exit()


def parser() -> argparse.ArgumentParser:
    root = _Parser(
        prog="linearbench", description="Do the forms of a linear layer agree, and what does each cost?"
    )
    root.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, epilog: str | None = None) -> Any:
        return commands.add_parser(
            name, help=purpose, description=purpose.capitalize() + ".", epilog=epilog
        ).add_argument

    def out(add: Any, default: object) -> None:
        add("--out", type=values.path, metavar="DIR", help=f"default: {default}")

    def timeout(add: Any, default: float = 120) -> None:
        purpose = f"a silent layer has hung (default: {default})"
        add("--timeout", type=values.seconds, default=default, metavar="SECONDS", help=purpose)

    def placement(add: Any) -> None:
        add("--device", type=values.device, default="cpu", help="cpu (the default) or cuda")
        add("--dtype", type=values.dtype, default="float32", help="default: float32")

    add = command("run", "measure time and memory, and draw the plots", _SPEC)
    add_flags(add)
    out(add, f"{DEFAULT_FOLDER}, with the previous run moved aside")
    add("--resume", action="store_true", help="finish an incomplete run")
    add("--pytest", action="store_true", help="measure through the pytest-benchmark suites")
    timeout(add)

    add = command("check", "check that layers agree with the reference", _SPEC)
    add_flags(
        add,
        ("layers", "reference", "input_shape", "surrogate_gradients", "fuse", "devices", "dtypes", "seed"),
    )
    add("--strict", action="store_true", help="fail on limited layers too")
    add("--json", type=values.path, metavar="FILE", help="write the verdicts as JSON")
    add("--junit", type=values.path, metavar="FILE", help="write the verdicts as JUnit XML")
    add("--plot", type=values.path, metavar="FILE", help="draw error against width, as PNG and SVG")
    timeout(add)

    add = command("report", "draw plots and pages from stored runs")
    add(
        "folders",
        type=values.path,
        nargs="*",
        default=[DEFAULT_FOLDER],
        metavar="DIR",
        help=f"default: {DEFAULT_FOLDER}",
    )
    out(add, "the run's own folder, or results/report for several")

    add = command("compare", "compare two versions of a layer or two runs, and exit 1 on a regression", _SPEC)
    add("old", metavar="OLD", help="a SPEC, or the folder of a run")
    add("new", metavar="NEW", help="the same; two SPECs are checked, and timed in turns")
    add_flags(add, [name for name in FLAGS if name not in ("layers", "fuse")])
    timeout(add)
    add(
        "--threshold",
        type=values.percentage,
        default=0.1,
        metavar="PERCENT",
        help="the minimum effect (default: 10%%)",
    )
    add("--all", action="store_true", help="list every case, however long that gets")

    add = command("tune", "find the fastest formulation for each Linear of a model")
    add(
        "model",
        metavar="MODEL",
        help="a torchvision name, or the SPEC of a model or of a function that makes one",
    )
    add("--input-shape", type=values.dimensions, metavar="SHAPE", help="such as 4,3,224,224")
    add("--training", action="store_true", help="time forward and backward, not inference")
    add("--compile", action="store_true", help="also time torch.compile of the stock model")
    placement(add)
    out(add, "results/tune, with the previous plan moved aside")
    timeout(add, 3600)

    add = command("train", "train the reference CNN with each layer", _SPEC)
    add(
        "--data",
        type=values.path,
        metavar="DIR",
        help="a folder with the four IDX files (default: download to ./data)",
    )
    add("--dataset", type=str.lower, choices=("fashion-mnist", "mnist"), help="default: fashion-mnist")
    add_flags(add, ("layers", "seed"))
    add("--epochs", type=values.positive, metavar="N", help="default: 1, or as many as --max-steps needs")
    add("--max-steps", type=values.positive, metavar="N", help="stop after this many batches")
    placement(add)
    out(add, "results/training, with the previous run moved aside")
    timeout(add)
    return root
