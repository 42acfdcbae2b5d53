import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from linearbench.results.folder import claimed, make_room
from linearbench.running import progress
from linearbench.running.supervisor import Casualty, supervise
from linearbench.tuning.job import Compiled, Loaded, Planned, TuneJob

_DEFAULT_FOLDER = Path("results/tune")


def main(arguments: Namespace) -> int:
    folder = arguments.out or _DEFAULT_FOLDER
    job = TuneJob(
        arguments.model,
        arguments.input_shape,
        arguments.device,
        arguments.dtype,
        arguments.training,
        arguments.compile,
    )
    lines: list[str] = []

    def hear(news: Any) -> None:
        """The plan is stored as soon as it is known, since torch.compile may take minutes more."""
        match news:
            case Loaded(title):
                lines.append(f"{title}\n")
                if aside := make_room(folder, ("plan.json", "tune.txt"), default=_DEFAULT_FOLDER):
                    show(f"The previous plan is now in {aside}")
            case Planned(keys, text):
                (folder / "plan.json").write_text(json.dumps(keys, indent=1) + "\n")
                lines.append(text)
            case Compiled(outcome):
                lines.append(f"torch.compile of the stock model: {outcome}")
            case Casualty(activity, _, detail):
                lines.append(f"It stopped at {activity.label or 'loading the model'}: {detail}")
            case _:
                show(news)

    with claimed(folder):
        try:
            with progress.shown() as show:
                supervise(hear, job, arguments.timeout)
        finally:
            if job.planned:
                (folder / "tune.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print("\n".join(lines))
    if job.planned:
        print(f"\nWrote {folder / 'plan.json'}, for replace_linears.")
    return 0 if job.planned and job.planned.agrees and not job.casualties else 1
