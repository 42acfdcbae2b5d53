from linearbench.privacy import without_folders


class UsageError(ValueError):
    """The call or an input file is wrong. The message is one line that names the cause."""


class WrongType(UsageError, TypeError):
    """An argument from Python is of a kind that it cannot be."""


class DiskError(UsageError):
    """A disk is full or gone. It is no layer's fault, so it ends the run."""


def one_line(error: BaseException) -> str:
    """An exception's type and first line, with paths cut to the file name: records get shared."""
    first = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {without_folders(first[:2000])[:300]}".removesuffix(": ")
