"""Find the folders of a file's own checkout that stand for those of another checkout on the path."""

from collections.abc import Iterable
from pathlib import Path


def counterparts(file: Path, folders: Iterable[Path]) -> list[Path]:
    """For `../base/src/pkg/my.py` and `./src`, that is `../base/src`."""
    return [found for folder in folders if (found := _counterpart(file, folder))]


def _counterpart(file: Path, folder: Path) -> Path | None:
    for other_root in (folder, *folder.parents):
        for root in reversed(file.parents):
            twin = root / folder.relative_to(other_root)
            if not folder.is_relative_to(root) and _are_alike(file, root, other_root) and twin.is_dir():
                return twin
    return None


def _are_alike(file: Path, root: Path, other_root: Path) -> bool:
    """Whether two folders look like checkouts of one project. The file may have another name in the other."""
    inside = file.relative_to(root)
    if file.is_relative_to(other_root) and not (root / ".git").exists():
        return (other_root / inside).is_file()  # any project repeats a folder's name at some depth
    return (other_root / inside.parts[0]).exists()
