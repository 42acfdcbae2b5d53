import re


class UsageError(ValueError):
    """The call or an input file is wrong. The message is one line that names the cause."""


def one_line(error: BaseException) -> str:
    """An exception's type and first line, with paths cut to the file name: records get shared."""
    first = next(iter(str(error).strip().splitlines()), "")
    first = re.sub(r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][^/\\\s'\"()]+)+[/\\]", "", first)
    return f"{type(error).__name__}: {first[:300]}".removesuffix(": ")
