import json
from argparse import Namespace
from collections import Counter, defaultdict
from pathlib import Path

import torch

from linearbench.errors import one_line
from linearbench.measure import machine
from linearbench.report.text import counted, plain_table
from linearbench.results.folder import claimed, make_room
from linearbench.results.statistics import Ratio
from linearbench.results.table import factor, seconds
from linearbench.running.progress import progress
from linearbench.subjects import specs
from linearbench.tuning.confirmation import Confirmation, compiled_ratio
from linearbench.tuning.models import example_input, load_model
from linearbench.tuning.search import Plan, tune

_DEFAULT_FOLDER = Path("results/tune")


def main(arguments: Namespace) -> int:
    folder, dtype = arguments.out or _DEFAULT_FOLDER, getattr(torch, arguments.dtype)
    machine.devices([arguments.device])
    with claimed(folder), machine.settings(arguments.device, machine.all_cores()):
        torch.manual_seed(0)
        model = load_model(arguments.model).to(arguments.device, dtype)
        x = example_input(model, arguments.input_shape, arguments.device, dtype, arguments.training)
        aside = make_room(folder, ("plan.json", "tune.txt"), default=_DEFAULT_FOLDER)
        with progress() as bar:
            plan = tune(model, x, training=arguments.training, progress=bar.show)
        (folder / "plan.json").write_text(json.dumps(plan, indent=1) + "\n")
        purpose = "training" if arguments.training else "inference"
        title = f"{specs.shareable(arguments.model)} on {tuple(x.shape)}, {purpose}"
        lines = [title, *_shapes(plan), "", *_outcome(plan)]
        print("\n".join(lines))
        if arguments.compile:
            try:
                outcome = _speed_up(compiled_ratio(model, x, arguments.training))
            except RuntimeError as error:
                outcome = f"failed ({one_line(error)})"
            lines.append(f"torch.compile of the stock model: {outcome}")
            print(lines[-1])
        (folder / "tune.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(
        f"\nWrote {folder / 'plan.json'}, for replace_linears."
        + (f" The previous plan is now in {aside}." if aside else "")
    )
    confirmation = plan.report.confirmation
    return 1 if confirmation and not confirmation.agrees else 0


def _shapes(plan: Plan) -> list[str]:
    """A row for each shape: the stock time, each formulation's speed-up, and what the plan chose."""
    report, users = plan.report, defaultdict(list)
    for name, sites in report.sites.items():
        for site in sites:
            users[site].append(plan.get(name, "stock"))
    keys = list(dict.fromkeys(key for timings in report.timings.values() for key in timings))
    rows = [
        [
            f"{site.shape.batch} x {site.shape.in_features} → {site.out_features}",
            *(", ".join(dict.fromkeys(users[site])), str(len(users[site]))),
            seconds(min((timing.stock_s for timing in timings.values()), default=None)),
            *(factor(1 / timings[key].ratio.value) if key in timings else "" for key in keys),
        ]
        for (site, _), timings in report.timings.items()
    ]
    return (
        ["", plain_table(("rows x in → out", "choice", "calls", "stock", *keys), rows, left=2)]
        if rows
        else []
    )


def _outcome(plan: Plan) -> list[str]:
    report = plan.report
    lines = [
        f"The plan replaces {len(plan)} of {counted(len(plan) + len(report.left_alone), 'Linear layer')}."
    ]
    for reason, count in Counter(report.left_alone.values()).items():
        example = next(name for name, why in report.left_alone.items() if why == reason)
        lines.append(f"  {count} left alone, such as {example or 'the model itself'}: {reason}")
    return lines + (_whole_model(report.confirmation, report.saved_s) if report.confirmation else [])


def _whole_model(whole: Confirmation, predicted_s: float) -> list[str]:
    if whole.difference is None:
        outputs = "The outputs are all zero, which is no evidence. Each shape was checked by itself."
    else:
        outputs = f"The outputs {'agree' if whole.agrees else 'DISAGREE'}: they differ by "
        outputs += f"{whole.difference:.1e}, and rounding allows {whole.allowed:.1e}."
    tuned_s = whole.stock_s * whole.ratio.value
    share = (whole.stock_s - tuned_s) / predicted_s
    return [
        outputs,
        f"Whole model: {_speed_up(whole.ratio)}, from {seconds(whole.stock_s)} to {seconds(tuned_s)}.",
        f"That is {share:.0%} of the {seconds(predicted_s)} saving that the layers' figures predict.",
    ]


def _speed_up(ratio: Ratio) -> str:
    interval = f"{factor(1 / ratio.high)} to {factor(1 / ratio.low)}"
    return f"{factor(1 / ratio.value)} as fast (95% interval {interval})"
