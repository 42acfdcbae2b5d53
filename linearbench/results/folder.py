"""One writer to a folder at a time, and no earlier result overwritten."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from linearbench.errors import UsageError

_LOCK = ".linearbench.lock"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, which the system releases if the process dies."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / _LOCK)
        lock.acquire(blocking=False)
    except Timeout:
        raise UsageError(
            f"another run is writing to {folder}: wait for it, or choose another --out"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()
        if created and not _contents(folder):  # a refused call leaves nothing behind
            (folder / _LOCK).unlink(missing_ok=True)
            for path in itertools.takewhile(lambda path: not any(path.iterdir()), created):
                path.rmdir()


def make_room(folder: Path, names: Sequence[str], *, default: Path | None) -> Path | None:
    """Make sure that none of `names` is in the folder. Returns where its contents went, if anywhere.

    The command's `default` folder is emptied into a new one beside it. Any other is refused.
    """
    if not default or folder.resolve() != default.resolve():
        if taken := [name for name in names if os.path.lexists(folder / name)]:
            raise UsageError(f"{folder} already holds {taken[0]}: choose another --out, or remove the folder")
        return None
    if not (contents := _contents(folder)):
        return None
    stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(max(path.lstat().st_mtime for path in contents)))
    candidates = (
        default.with_name(f"{default.name}-{stamp}{f'-{n}' if n else ''}") for n in itertools.count()
    )
    aside = next(path for path in candidates if not path.exists())
    aside.mkdir()
    for path in contents:  # not the folder itself, which holds our lock
        path.rename(aside / path.name)
    return aside


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name != _LOCK]
