"""Keep the user's folders out of stored files, which get shared."""

import os
import re
from pathlib import Path

# A drive, a root, a home or a way up, where a word could begin. "1/2" and "https://" are none.
_PATH_START = re.compile(r"(?<![\w.:/\\)\]])(?:[A-Za-z]:|~|\.\.)?[/\\]+(?=[^\s/\\])|(?<=file:)/+")
# Names of folders that need not exist. They may hold spaces, but not what ends a phrase.
_FOLDERS = re.compile(r"""(?:[^/\\'"\s:](?:(?!, | [/\\~]| \.\.)[^/\\'":])*(?<!\s)[/\\]+)*""")


def shareable_path(path: Path) -> str:
    """Relative to the current folder if the file lies in it, or else just its name."""
    path, here = path.expanduser().resolve(), Path.cwd().resolve()
    return path.relative_to(here).as_posix() if path.is_relative_to(here) else path.name


def without_folders(text: str) -> str:
    """The text with each absolute path cut down as `shareable_path` would cut it."""
    text = text.replace(f"{Path.cwd()}{os.sep}", "") if Path.cwd().name else text
    kept = ""
    while start := _PATH_START.search(text):
        kept, path = kept + text[: start.start()], text[start.start() :]
        end = _existing_folder(path)
        if end > len(start[0]) and path[end - 1] not in "/\\":  # the path is itself a folder
            kept, text = f"{kept}...", path[end:]
        else:
            folders = _FOLDERS.match(path, max(end, len(start[0])))
            assert folders
            text = path[folders.end() :]
    return kept + text


def _existing_folder(text: str) -> int:
    """The length of the longest start of the text that names a folder, whatever characters it holds."""
    ends = [match.start() + (match[0] in ("/", "\\")) for match in re.finditer(r"[^\w-]|$", text[:1000])]
    # Not Path.is_dir, which raises on a name that is too long.
    return max((end for end in ends if os.path.isdir(os.path.expanduser(text[:end]))), default=0)  # noqa: PTH111, PTH112
