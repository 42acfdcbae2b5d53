import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


class Progress:
    """A bar on a terminal; in a log, a line for each tenth."""

    def __init__(self, bar: tqdm):
        self._bar, self._tenths = bar, -1

    def show(self, what: str, share: float) -> None:
        share = min(share, 1)
        if not self._bar.disable:
            self._bar.set_description_str(what, refresh=False)
            self._bar.update(max(0, share - self._bar.n))
        elif int(share * 10) > self._tenths:
            self._tenths = int(share * 10)
            print(f"{share:4.0%} {what}", file=sys.stderr)

    def say(self, line: str) -> None:
        if line:
            self._bar.write(line, file=sys.stderr)


@contextmanager
def progress() -> Iterator[Progress]:
    layout = "{percentage:3.0f}% |{bar:20}| {elapsed} {desc}"
    with tqdm(total=1, bar_format=layout, disable=None, leave=False, miniters=0, mininterval=0.25) as bar:
        yield Progress(bar)
