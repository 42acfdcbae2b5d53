"""`report.html`, `report.md`, the plots and `results.csv`."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from linearbench.report import cliffs
from linearbench.report.blocks import as_markdown
from linearbench.report.content import describe, environments
from linearbench.report.text import escape
from linearbench.results.ownership import drafts, require_ours, seal
from linearbench.results.record import Record
from linearbench.results.table import write_results

_PAGES = ("report.html", "report.md")


def write_report(records: Sequence[Record], folder: Path) -> list[Path]:
    """Several runs stand side by side, and are never pooled. Returns the plots, then the rest."""
    require_ours(folder / name for name in _PAGES)  # before the slow part
    with drafts(folder) as draft:
        return [folder / path.relative_to(draft) for path in _draw(records, draft)]


def _labels(records: Sequence[Record]) -> list[str]:
    """Each run's folder name, unless that lies outside the current folder."""
    folders = [(record.folder or Path()).resolve() for record in records]
    names = [folder.name if Path.cwd().resolve() in folder.parents else "run" for folder in folders]
    return [name if names.count(name) == 1 else f"{name} ({i})" for i, name in enumerate(names, 1)]


def _draw(records: Sequence[Record], folder: Path) -> list[Path]:
    order = list(dict.fromkeys(layer for record in records for layer in record.layers))
    places = (
        [folder / "plots"]
        if len(records) == 1
        else [folder / "plots" / str(i + 1) for i in range(len(records))]
    )
    runs = [describe(*run, order) for run in zip(records, _labels(records), places, strict=True)]

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(text=escape, table=lambda table: as_markdown([table]), embedded=_embedded)
    templates.filters["link"] = lambda path: path.relative_to(folder).as_posix()
    templates.globals["why_faults"] = cliffs.WHY
    written = [plot.path for run in runs for plot in run.plots]
    for name in _PAGES:
        page = templates.get_template(f"{name}.jinja").render(runs=runs, environments=environments(runs))
        (folder / name).write_text(page, encoding="utf-8")
        seal(folder / name)
        written.append(folder / name)
    return written + ([write_results(records[0], folder)] if len(records) == 1 else [])


def _embedded(png: Path) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(png.with_suffix(".svg").read_bytes()).decode()
