"""Text files as lines, whatever their encoding and line ends."""

import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from headwise.support.files import PathLike

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark starts the same way
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY = {
    b"PK\x03\x04": "a spreadsheet or a zip archive: save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Office file: save it as CSV",
    b"\x1f\x8b": "compressed: unpack it first",
    b"%PDF-": "a PDF: save its text as a text file",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff\ufeff]")
# In Windows-1252, an accented letter before a closing quote, a dash or the like happens to spell a UTF-8 character.
_ACCIDENT = re.compile(rb"[^\xc2\xc3\xe2][\x85\x91-\x94\x96\x97\x99\xa0\xab\xae\xbb]+")
_FENCE = re.compile(r"```(?:csv|tsv|jsonl?|text)?\s*")
_BLOCK = 1 << 16


def mistake(path: Path, line: int, problem: str, unit: str = "line") -> ValueError:
    return ValueError(f"{path}, {unit} {line}: {problem}")


def quote(value: object) -> str:
    """A value from a file, short and escaped enough for a message."""
    shown = repr(value)
    return shown if len(shown) <= 50 else shown[:47] + "..."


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

    @classmethod
    def open(cls, path: Path) -> "TextFile":
        return cls(path, _find_encoding(path))

    def lines(self, longest: int = -1) -> Iterator[str]:
        """Lines that end in a plain newline. With `longest`, a longer line comes in pieces."""
        with self.path.open(encoding=self.encoding, errors="replace") as file:
            number = 1
            while line := file.readline(longest):
                if "\0" in line:
                    raise mistake(self.path, number, "this is binary data, not text: save the file again as UTF-8")
                number += line.endswith("\n")
                # Joined files have a byte-order mark in the middle, and DOS tools end a file with Ctrl-Z.
                yield line.lstrip("\ufeff").removesuffix("\x1a")


def _find_encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
    for signature, kind in _BINARY.items():
        if start.startswith(signature):
            raise ValueError(f"{path} is {kind}")
    wide = next((encoding for mark, encoding in _MARKS if start.startswith(mark)), None) or _unmarked_utf16(start)
    if wide is None:
        return _utf8_or_windows(path)
    try:
        with path.open(encoding=wide) as file:
            while file.read(_BLOCK):
                pass
    except UnicodeError:
        raise ValueError(f"{path} is {wide.upper()} that is damaged or cut short: save it again as UTF-8") from None
    return wide


def _unmarked_utf16(start: bytes) -> str | None:
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) <= max(len(start) // 16, 8 * min(even, odd)):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _utf8_or_windows(path: Path) -> str:
    """Any bytes pass for Windows-1252, so it is chosen only where the text looks Western and none of it is UTF-8."""
    first_stray, line, strays, in_runs, has_utf8, undefined = 0, 1, 0, 0, False, False
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        while block := file.read(_BLOCK):
            if not block.isascii():
                has_utf8 = has_utf8 or not all(_ACCIDENT.fullmatch(it[0].encode()) for it in _DECODED.finditer(block))
                if stray := _UNDECODED.search(block):
                    first_stray = first_stray or line + block.count("\n", 0, stray.start())
                    strays += len(_UNDECODED.findall(block))
                    in_runs += sum(map(len, re.findall("[\udc80-\udcff]{4,}", block)))
                    undefined = undefined or re.search("[\udc81\udc8d\udc8f\udc90\udc9d]", block) is not None
            line += block.count("\n")
    if not strays:
        return "utf-8"
    if has_utf8 or undefined or in_runs > strays / 3:
        raise mistake(path, first_stray, "the file is neither all UTF-8 nor Windows-1252: save it again as UTF-8")
    return "cp1252"
