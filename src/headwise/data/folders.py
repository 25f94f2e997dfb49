"""Where sound and image files lie: under a folder, or at a path that a table gives."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, NamedTuple

from headwise.data.media import medium_named
from headwise.data.records import Rows
from headwise.data.text import quote

if TYPE_CHECKING:
    from headwise.models.tasks import Medium

MOST_FILES = 5_000_000
_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # as the `datasets` library names them
_LEFT_BY_SYSTEMS = ("__MACOSX", "Thumbs.db", "desktop.ini")


class Listing(NamedTuple):
    names: list[str]  # relative to the folder, in order
    remarks: tuple[str, ...]

    def rows(self) -> Rows:
        """A file's label is the name of the subfolder that holds it."""
        for number, name in enumerate(self.names, 1):
            yield number, {"path": name, "label": ["", *name.split("/")][-2]}


def table_in(folder: Path) -> Path | None:
    return next((folder / name for name in _TABLES if (folder / name).is_file()), None)


def list_folder(folder: Path, medium: "Medium") -> Listing:
    names, others, other = [], 0, ""
    for count, name in enumerate(_walk(folder)):
        if count == MOST_FILES:
            raise ValueError(f"{folder} is past the limit of {MOST_FILES:,} files: name a folder inside it")
        if medium_named(name) == medium:
            names.append(name)
        else:
            others, other = others + 1, other or name
    if not names:
        raise ValueError(
            f"this model takes {medium}, and {folder} holds none: name another folder, or a table of paths"
        )
    skipped = f"files skipped because they are not {medium}, such as {quote(other)}: {others:,}"
    return Listing(names, (skipped,) * bool(others))


def locate(folder: Path, name: str) -> Path:
    """The file that a table in `folder` means, whichever system wrote the table."""
    spellings = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
    for base in (folder, folder / "clips"):  # Common Voice keeps its files there
        for spelling in spellings:
            # Unlike Path's, these functions do not raise on a name that is too long, or on an unknown user.
            if os.path.isfile(found := base / os.path.expanduser(spelling)):  # noqa: PTH111, PTH113
                return found
    if PureWindowsPath(name).drive or name.startswith(("/", "~")) or "://" in name:
        raise ValueError(f"there is no file {quote(name, 200)} on this computer: give its path from the table's folder")
    raise ValueError(f"there is no file {quote(name, 200)} in {folder.resolve()}: paths start at the table's folder")


def _walk(folder: Path) -> Iterator[str]:
    """Links to folders are followed, but no folder is read twice."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for place, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        is_new = (real := Path(place).resolve()) not in seen
        seen.add(real)
        folders[:] = _visible(folders) if is_new else []
        inside = Path(place).relative_to(folder).parts
        yield from ("/".join([*inside, name]) for name in _visible(files) if is_new)


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith(".") and name not in _LEFT_BY_SYSTEMS)
