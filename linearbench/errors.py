import os
import re
from pathlib import Path


class UsageError(ValueError):
    """The call or an input file is wrong. The message is one line that names the cause."""


class DiskError(UsageError):
    """A disk is full or gone. It is no layer's fault, so it ends the run."""


def one_line(error: BaseException) -> str:
    """An exception's type and first line, with paths cut to the file name: records get shared."""
    first = next(iter(str(error).strip().splitlines()), "")
    first = re.sub(r"""(['"])(?:[A-Za-z]:)?[/\\][^'"]*[/\\]""", r"\1", first)  # quoted, so it may hold spaces
    for folder in (Path.cwd(), Path.home()):
        first = first.replace(f"{folder}{os.sep}", "")
    first = re.sub(r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][^/\\\s'\"()]+)+[/\\]", "", first)
    return f"{type(error).__name__}: {first[:300]}".removesuffix(": ")
