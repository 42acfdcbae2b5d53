"""A run's results, which need no torch."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from linearbench.errors import UsageError, WrongType
from linearbench.report.blocks import Block, Printable
from linearbench.report.summary import summary
from linearbench.results import export, table
from linearbench.results import record as records
from linearbench.results.folder import claimed, make_room
from linearbench.results.record import Record
from linearbench.running.run_job import OUTPUTS

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Results(Printable):
    """What `run` measured. It prints as the command's summary."""

    def __init__(self, record: Record):
        self.record = record

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One dict for each case, with the columns of `results.csv`. `pandas.DataFrame` takes the list."""
        return [table.as_dict(row) for row in self.record.rows]

    @property
    def passed(self) -> bool:
        """Whether every case is finished, and no layer was wrong or raised."""
        return not (self.record.failed or self.record.pending)

    def plot(self, quantity: str = "speed") -> "Figure":
        """Draw "speed", "time" or "memory", with a row of panels for each shape, dtype and thread count.

        pyplot does not know the figure. A notebook shows it as a cell's value, and `savefig` writes it.
        """
        from linearbench.report import plots  # Matplotlib takes a while

        return plots.figure(self.record, quantity)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write all that the command would. A folder that holds another run is refused."""
        folder = as_folder(folder)
        with claimed(folder):
            if not (self.record.folder and self.record.folder.resolve() == folder.resolve()):
                make_room(folder, OUTPUTS, default=None)
                records.write(self.record, folder)
            self.publish(folder)
        return folder

    def publish(self, folder: Path) -> list[Path]:
        """Write the files that are made from the record. Returns the plots, then the pages and the CSV."""
        from linearbench.report.pages import write_report

        export.write_tables(self.record, folder)
        return write_report([self.record], folder)

    def blocks(self) -> list[Block]:
        return summary(self.record)


def load(folder: str | os.PathLike[str]) -> Results:
    """Open a run that the command, `run(out=...)` or `Results.save` wrote, finished or not."""
    return Results(records.load(as_folder(folder)))


def as_folder(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise WrongType(f"expected a path, got a {type(given).__name__}")
    if not str(given).strip():
        raise UsageError("expected a path, got nothing")
    return Path(given).expanduser()
