"""The parts of a short report, which is then set as plain text, as Markdown or as HTML."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

from linearbench.report.text import Rows, escape, markdown_table, plain_table


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Verbatim:
    text: str


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Rows
    left: int = 1  # this many columns are text, and the rest are figures
    folded: bool = False  # behind its caption, where the medium can do that


Block = str | Heading | Verbatim | Table  # text is a paragraph


class Printable:
    """Prints as text, and shows as HTML in a notebook."""

    def blocks(self) -> Sequence[Block]:
        raise NotImplementedError

    def __str__(self) -> str:
        return as_text(self.blocks())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return as_html(self.blocks())


def as_text(blocks: Sequence[Block]) -> str:
    def one(block: Block) -> str:
        if isinstance(block, Table):
            return f"{block.caption}\n{plain_table(block.header, block.rows, block.left)}".lstrip("\n")
        return block if isinstance(block, str) else block.text

    return "\n\n".join(map(one, blocks))


def as_markdown(blocks: Sequence[Block]) -> str:
    def one(block: Block) -> str:
        match block:
            case Heading(text):
                return f"### {escape(text)}"
            case Verbatim(text):
                return "\n".join(f"    {line}".rstrip() for line in text.splitlines())
            case Table(caption, header, rows, folded=True):
                summary = f"<details><summary>{html.escape(caption)}</summary>"
                return f"{summary}\n\n{markdown_table(header, rows)}\n\n</details>"
            case Table(caption, header, rows):
                return f"{escape(caption)}\n\n{markdown_table(header, rows)}".lstrip("\n")
        return escape(block)

    return "\n\n".join(map(one, blocks))


def as_html(blocks: Sequence[Block]) -> str:
    def one(block: Block) -> str:
        match block:
            case Heading(text):
                return f"<h4>{html.escape(text)}</h4>"
            case Verbatim(text):
                return f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'
            case Table(caption, folded=True):
                return f"<details><summary>{html.escape(caption)}</summary>{_html_table(block)}</details>"
            case Table(caption):
                return (one(caption) if caption else "") + _html_table(block)
        return f"<p>{html.escape(str(block))}</p>"

    # The classes keep a notebook from reading a $ in a layer's name as the start of a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(one, blocks))}</div>'


def _html_table(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        sides = ("left" if column < table.left else "right" for column in range(len(cells)))
        found = (
            f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )
        return f"<tr>{''.join(found)}</tr>"

    body = "".join(row("td", cells) for cells in table.rows)
    return f"<table><thead>{row('th', table.header)}</thead><tbody>{body}</tbody></table>"
