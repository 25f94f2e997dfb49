"""Text files as lines, whatever their compression, encoding and line ends."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chardet
from xopen import xopen

from headwise.support.files import PathLike

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_ENCODINGS = (*_UNICODE, *(f"cp{page}" for page in (*range(1250, 1258), 874, 932, 936, 949, 950)))
_START, _SAMPLE = 256, 1 << 14  # bytes
_UNDECODED = re.compile("[\udc80-\udcff]")
_FENCE = re.compile(r"```(?:csv|tsv|jsonl?|text)?\s*")
LONGEST_HELD = 1 << 30  # characters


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
    encoding: str = "utf-8"
    is_guessed: bool = False  # nearly any bytes are valid in a code page, so the user is told which was chosen
    is_sheet: bool = False  # of a workbook, whose cells cannot hold a stray separator

    @classmethod
    def open(cls, path: Path, encoding: str | None = None) -> "TextFile":
        if encoding is not None:
            try:
                "a".encode(encoding)
            except (LookupError, UnicodeError):
                raise ValueError(f"there is no encoding {quote(encoding)}: give one such as utf-8 or cp850") from None
            return cls(path, encoding)
        sample = b""
        for line in _read_lines(path, "rb", _SAMPLE // 4):
            # Keep only a little ASCII: it shows the language, but only the other lines tell encodings apart.
            sample += line if b"\0" in line or not line.isascii() else line[: max(0, _START - len(sample))]
            if len(sample) >= _SAMPLE:
                break
        found = chardet.detect(sample.rstrip(b"\x1a"), include_encodings=_ENCODINGS, compat_names=False)["encoding"]
        return cls(path, found or "utf-8", found not in (None, *_UNICODE) and not sample.isascii())

    @property
    def suffix(self) -> str:
        return Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", self.path.name.lower())).suffix

    def lines(self, longest: int = LONGEST_HELD) -> Iterator[str]:
        """Lines that end in a plain newline. With `longest`, a longer line comes in pieces."""
        number = 1
        try:
            for line in _read_lines(self.path, "rt", longest, encoding=self.encoding, errors="surrogateescape"):
                if len(line) >= LONGEST_HELD:
                    raise mistake(self.path, number, f"a line's limit is {LONGEST_HELD:,} characters: split this one")
                if "\0" in line or (number == 1 and line.startswith("%PDF-")):
                    raise mistake(self.path, number, "this is binary data, not text: save the file again as UTF-8")
                if not line.isascii() and _UNDECODED.search(line):
                    raise UnicodeError
                number += line.endswith("\n")
                # Joined files have a byte-order mark in the middle, and DOS tools end a file with Ctrl-Z.
                yield line.lstrip("\ufeff").removesuffix("\x1a")
        except UnicodeError:
            cure = "name its encoding, as in --encoding cp850, or save it again as UTF-8"
            raise mistake(self.path, number, f"the file is not all {self.encoding.upper()}: {cure}") from None

    def notes(self) -> list[str]:
        if not self.is_guessed:
            return []
        words = (word for line in self.lines(_SAMPLE) for word in line.split() if not word.isascii())
        seen = f"was read as {self.encoding}, which gives {quote(next(words, ''))}"
        return [f"{self.path.name} is not UTF-8 and {seen}: if that is misspelt, name its encoding with --encoding"]


def _read_lines(path: Path, mode: Any, longest: int, **decoding: Any) -> Iterator[Any]:
    try:
        with xopen(path, mode, threads=0, **decoding) as file:
            while line := file.readline(longest):
                yield line
    except (UnicodeError, PermissionError, MemoryError):
        raise
    except Exception as error:  # each kind of compression has errors of its own
        raise ValueError(f"{path} is damaged ({quote(str(error))}): fetch or compress it again") from None
