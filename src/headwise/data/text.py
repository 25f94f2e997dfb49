"""Text files as lines, whatever their encoding and line ends."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import chardet

from headwise.support.files import PathLike

# Among single-byte encodings a detector is often wrong, so the others must be named.
_WESTERN = "cp1252"
_FOUND = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _WESTERN)
_BINARY = {
    b"PK\x03\x04": "a spreadsheet or a zip archive: save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Office file: save it as CSV",
    b"\x1f\x8b": "compressed: unpack it first",
    b"%PDF-": "a PDF: save its text as a text file",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
# What another script, stray UTF-8, or DOS's and the old Mac's accents look like in Windows-1252.
_NOT_WESTERN = re.compile("[\udc80-\udcff]|[À-ÿ]{5}|[ÂÃ][\xa0-¿]|â€|[a-z][\u201aƒ‡\u02c6¤]|[a-z][„ŠŽ‰\u2039¡¢][a-z]")
_FENCE = re.compile(r"```(?:csv|tsv|jsonl?|text)?\s*")
_BLOCK = 1 << 16


def mistake(path: Path, line: int, problem: str, unit: str = "line") -> ValueError:
    return ValueError(f"{path}, {unit} {line}: {problem}")


def quote(value: object, longest: int = 50) -> str:
    """A value from a file, short and escaped enough for a message."""
    shown = repr(value)
    return shown if len(shown) <= longest else shown[: longest - 3] + "..."


def without_fences(lines: Iterable[str]) -> Iterator[str]:
    """Blank the Markdown fences around data that was pasted from a chat or a page."""
    return ("\n" if line.startswith("```") and _FENCE.fullmatch(line) else line for line in lines)


def existing_file(path: PathLike) -> Path:
    found = Path(path).expanduser()
    if found.is_dir():
        raise IsADirectoryError(f"{found} is a folder: name one file in it")
    if not found.exists():
        raise FileNotFoundError(f"{found} does not exist: check the path")
    if not found.is_file():
        raise ValueError(f"{found} is not a regular file, and data is read more than once: save it to a file first")
    return found


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    is_assumed: bool = False  # any bytes pass for Windows-1252, so the user is told when it was not asked for

    @classmethod
    def open(cls, path: Path, encoding: str | None = None) -> "TextFile":
        with path.open("rb") as file:
            if kind := next((kind for mark, kind in _BINARY.items() if file.peek(8).startswith(mark)), None):
                raise ValueError(f"{path} is {kind}")
            if encoding is not None:
                return cls(path, _known(encoding))
            blocks = iter(partial(file.read, _BLOCK), b"")
            telling = next((block for block in blocks if b"\0" in block or not block.isascii()), b"")
        found = chardet.detect(telling.rstrip(b"\x1a"), include_encodings=_FOUND, compat_names=False)["encoding"]
        return cls(path, found or "utf-8", found == _WESTERN)

    def lines(self, longest: int = -1) -> Iterator[str]:
        """Lines that end in a plain newline. With `longest`, a longer line comes in pieces."""
        wrong, number = _NOT_WESTERN if self.is_assumed else _UNDECODED, 1
        with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
            try:
                while line := file.readline(longest):
                    if "\0" in line:
                        raise mistake(self.path, number, "this is binary data, not text: save the file again as UTF-8")
                    if not line.isascii() and wrong.search(line):
                        raise UnicodeError
                    number += line.endswith("\n")
                    # Joined files have a byte-order mark in the middle, and DOS tools end a file with Ctrl-Z.
                    yield line.lstrip("\ufeff").removesuffix("\x1a")
            except UnicodeError:
                what = "neither all UTF-8 nor Windows-1252" if self.is_assumed else f"not all {self.encoding.upper()}"
                cure = "name its encoding, as in --encoding cp850, or save it again as UTF-8"
                raise mistake(self.path, number, f"the file is {what}: {cure}") from None

    def notes(self) -> list[str]:
        if not self.is_assumed:
            return []
        word = next((word for line in self.lines(_BLOCK) for word in line.split(" ") if not word.isascii()), "")
        seen = f"was read as Windows-1252, which gives {quote(word.strip())}"
        return [f"{self.path.name} is not UTF-8 and {seen}: if that is misspelt, name its encoding with --encoding"]


def _known(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, UnicodeError):
        raise ValueError(f"there is no encoding {quote(encoding)}: give one such as utf-8, cp1250 or cp850") from None
    return encoding
