"""Show what a job is doing: a bar on a terminal or in a notebook, and in a log a line for each tenth."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from linearbench.running.supervisor import Activity, Casualty, Send

_LAYOUT = "{percentage:3.0f}% |{bar:20}| {elapsed} {desc}"


class _Bar(tqdm):
    monitor_interval = 0  # its thread would outlive the call


_Bar.set_lock(threading.RLock())  # tqdm's own would fix the caller's multiprocessing start method


@contextmanager
def shown(wanted: bool = True) -> Iterator[Send]:
    """Yields the function that takes a job's news."""
    is_live = wanted and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    tenths = -1

    def hear(news: Any) -> None:
        nonlocal tenths
        if isinstance(news, Casualty):
            news = f"{news.activity.label or news.activity.layer}: {news.detail}; going on without it"
        if isinstance(news, str):
            bar.write(news, file=sys.stderr)
        elif isinstance(news, Activity) and news.label:  # not while it loads, which may end in one line
            share = min(news.progress, 1)
            if is_live:
                bar.set_description_str(news.label, refresh=False)
                bar.update(max(0, share - bar.n))
            elif wanted and int(share * 10) > tenths:
                tenths = int(share * 10)
                print(f"{share:4.0%} {news.label}", file=sys.stderr)

    with _Bar(
        total=1, bar_format=_LAYOUT, disable=not is_live, leave=False, miniters=0, mininterval=0.25
    ) as bar:
        yield hear
