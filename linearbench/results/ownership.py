"""Tell the files that we wrote from the user's, so that only ours are ever replaced.

A page or an SVG ends with a digest of itself, so an edited one counts as the user's. A PNG names us in
its metadata, and the CSV and JSON files are known by how they begin.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from linearbench.errors import UsageError

PNG_METADATA = {"Software": "linearbench"}
_SEAL = b"linearbench replaces this file unless it has been edited: "
_OPENINGS = {
    "results.csv": (
        b"layer,device,dtype,threads,in_features,out_features,batch,mode,status,time_s,ratio,ratio_low,"
        b"ratio_high,peak_bytes,saved_bytes,outside_bytes,time_low_s,time_high_s,noisy,gflops,backend,"
        b"reference,error_over_bound,detail"
    ),
    "benchmark.json": b'{"machine_info":{"python":',
}
# The pages of release 0.1.0 have no seal.
_FIRST_MARKDOWN = b"# linearbench report\n\n## Which layer to use\n"
_FIRST_HTML = (
    b'<meta name="viewport" content="width=device-width, initial-scale=1">\n<title>linearbench report<'
)


def seal(path: Path) -> None:
    content = _content(path)
    path.write_bytes(content + _seal(content, path))


def is_foreign(path: Path) -> bool:
    """Whether something lies there that is not a file of ours, as we left it."""
    if not path.is_file():
        return os.path.lexists(path)
    if path.suffix == ".png":
        return b"Software\0linearbench" not in path.read_bytes() and not _in_first_release_report(path)
    content = _content(path)
    if path.name in _OPENINGS:
        return not content.startswith(_OPENINGS[path.name])
    if _comment(path)[0] + _SEAL in content:
        body = content[: content.rindex(_comment(path)[0] + _SEAL)]
        return content != body + _seal(body, path)
    return not (
        content.startswith(_FIRST_MARKDOWN) or _FIRST_HTML in content or _in_first_release_report(path)
    )


def require_ours(paths: Iterable[Path]) -> None:
    for path in filter(is_foreign, paths):
        raise UsageError(
            f"nothing was written, since {path} is your own file or has been edited: "
            "move it, or choose another --out"
        )


@contextmanager
def drafts(folder: Path) -> Iterator[Path]:
    """Yields a new folder to write in. Its files then go into `folder`, each in one step.

    If any would replace a file of the user's, none does.
    """
    with scratch(folder) as draft:
        yield draft
        moves = {path: folder / path.relative_to(draft) for path in draft.rglob("*") if path.is_file()}
        require_ours(moves.values())
        for target in moves.values():
            target.parent.mkdir(parents=True, exist_ok=True)
        for path, target in moves.items():
            path.replace(target)


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A new folder inside this one, so that a file moves out of it in one step."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".linearbench-", dir=folder) as name:
        yield Path(name)


def _content(path: Path) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n")  # git may change line ends


def _seal(content: bytes, path: Path) -> bytes:
    opening, closing = _comment(path)
    return opening + _SEAL + hashlib.sha256(content).hexdigest()[:12].encode() + closing


def _comment(path: Path) -> tuple[bytes, bytes]:
    return (b"\n[//]: # (", b")\n") if path.suffix == ".md" else (b"<!-- ", b" -->\n")


def _in_first_release_report(plot: Path) -> bool:
    for folder in plot.parents[:3]:
        if (page := folder / "report.md").is_file() and (content := _content(page)).startswith(
            _FIRST_MARKDOWN
        ):
            return f"]({plot.relative_to(folder).with_suffix('.png').as_posix()})".encode() in content
    return False
