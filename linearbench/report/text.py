"""Tables for the terminal and for Markdown."""

import re
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def plain_table(header: Sequence[str], rows: Rows, left: int = 1) -> str:
    """The first `left` columns are text, and the rest are figures."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = (
        "  ".join(
            cell.ljust(w) if i < left else cell.rjust(w)
            for i, (cell, w) in enumerate(zip(row, widths, strict=True))
        )
        for row in (header, *rows)
    )
    return "\n".join(line.rstrip() for line in lines)


def markdown_table(header: Sequence[str], rows: Rows) -> str:
    lines = [map(escape, header), ["---"] * len(header), *(map(escape, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def escape(text: object) -> str:
    """Users' text stays text: no markup, no HTML and no mention."""
    special = r"[\\`*\[\]<>|&~$#!@]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"
    return re.sub(special, r"\\\g<0>", " ".join(str(text).split()))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def span(first: str, last: str) -> str:
    return first if first == last else f"{first} to {last}"


def mode_name(mode: str) -> str:
    return mode.replace("_", " + ")
