"""The `linearbench` command: arguments, messages and exit codes. Heavy imports wait for their command."""

import importlib
import io
import sys
from collections.abc import Sequence

from linearbench.cli.arguments import parser
from linearbench.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """0: all is well. 1: a layer disagrees, regressed or crashed. 2: the call or a file is wrong."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)  # µ and → on a legacy console
    try:
        arguments = parser().parse_args(argv)
        return importlib.import_module(f"linearbench.cli.{arguments.command}").main(arguments)
    except UsageError as error:
        print(f"linearbench: {error}", file=sys.stderr)
    except OSError as error:
        print(
            f"linearbench: {error.strerror or error}{f': {error.filename}' if error.filename else ''}",
            file=sys.stderr,
        )
    except KeyboardInterrupt:
        print("linearbench: interrupted", file=sys.stderr)
        return 130
    return 2
