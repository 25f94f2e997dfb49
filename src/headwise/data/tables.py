"""CSV and TSV files: their separator, header and quoting, and then their rows."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from operator import eq, itemgetter
from threading import Lock
from typing import Any, NamedTuple

from headwise.data.columns import NUMBER, SURE_HEADER, Columns, are_names, header_strength, is_header
from headwise.data.media import medium_named
from headwise.data.text import TextFile, mistake, quote, without_fences

_SEPARATORS = "\t,;|"
_TOTAL = re.compile(rf"(?i)((grand |sub-?)?tota(l[es]?|al)|sum(me)?|gesamt|(?P<average>average)){NUMBER.pattern}")
_LOOK_AHEAD = 50  # lines
_LONGEST_TITLE = 5  # lines, where a title is as wide as its table
_LONGEST_HEADER, _LONGEST_CELL = 1 << 20, 1 << 26  # characters
_limit_lock = Lock()


@dataclass(frozen=True)
class Table:
    file: TextFile
    separator: str
    names: tuple[str, ...]
    first_line: int  # of the rows, below any title and header
    has_header: bool
    quoted: bool = True

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Totals under the table come as empty rows."""
        width, header = len(self.names), [name.casefold() for name in self.names]
        held: list[tuple[int, dict[str, Any]]] = []
        for line, cells in self._cells():
            if self.has_header and [cell.casefold() for cell in cells[:width]] == header:
                continue  # joined files repeat their header
            if any(cells[width:]) and not self.file.is_sheet:
                cure = "remove the stray tab" if self.separator == "\t" else f"quote cells that hold {self.separator!r}"
                raise mistake(self.file.path, line, f"{len(cells)} cells for {width} columns: {cure}")
            if len(cells) < width:
                problem = f"{quote(self.separator.join(cells))} fills {len(cells)} of {width} columns"
                raise mistake(self.file.path, line, f"{problem}: complete the row or remove it")
            held.append((line, dict(zip(self.names, cells, strict=False))))
            total = width > 1 and _TOTAL.fullmatch("\t".join(cells).strip())
            if not total or (total["average"] and len(held) == 1) or len(held) > _LONGEST_TITLE:  # a review may say so
                yield from held
                held = []
        yield from ((line, {}) for line, _ in held)

    def _cells(self) -> Iterator[tuple[int, list[str]]]:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        lines = islice(without_fences(self.file.lines()), self.first_line - 1, None)
        reader = csv.reader(lines, delimiter=self.separator, quoting=quoting, skipinitialspace=True, strict=True)
        line = self.first_line
        try:
            while (row := _next_row(reader)) is not None:
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield line, cells
                line = self.first_line + reader.line_num
        except csv.Error:
            problem = 'a quote does not close at the end of its cell: quote the whole cell, and write " in it as ""'
            raise mistake(self.file.path, line, problem) from None


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """csv's limit on a cell holds for the whole process, so it is raised only while a row is read."""
    with _limit_lock:
        usual = csv.field_size_limit(_LONGEST_CELL)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(usual)


class _Header(NamedTuple):
    """A candidate for the header, among a file's first lines."""

    table: Table
    is_wide: bool  # with two names or more
    fits: bool  # most of the rows under it are as wide as it is
    recurs: bool  # a name is also in its own column, so it is a value, such as a label
    strength: int


def open_table(file: TextFile, asked: Columns) -> Table:
    if not (headers := _headers(file, start := _start(file))):
        return Table(file, ",", (), 1, has_header=False)
    is_numbered = asked.text is not None and asked.text.isdecimal()
    named = [] if is_numbered else _named(headers, asked)
    full = [each for each in headers[: (len(headers) + 1) // 2] if each.is_wide and each.fits]
    top = (named or full or headers)[0]
    # A title can pass for a header, so the likeliest of the next few lines is taken.
    rivals = named if named and asked.text else [each for each in named + full if not each.recurs]
    near = [each for each in rivals if 0 < each.table.first_line - top.table.first_line <= _LONGEST_TITLE]
    best = max([top, *near], key=lambda each: each.strength)
    table, names, line = best.table, best.table.names, best.table.first_line - 1
    if cut := [at for at in start if at <= line and len(start[at]) == _LONGEST_HEADER and len(names) > 1000]:
        raise mistake(file.path, cut[0], f"a header's limit is {_LONGEST_HEADER:,} characters: remove some columns")
    headless = Table(file, table.separator, tuple(str(place + 1) for place in range(len(names))), line, False)
    if is_numbered:
        has_names = is_header(names, Columns()) or (best.strength > 1 and not best.recurs)
        table = replace(headless, first_line=line + has_names)
    elif not named and any(map(medium_named, names)):
        table = headless
    elif not named and len(names) > 1 and (best.recurs or not are_names(names)):
        cure = "add one, or give columns by number, as in --text 1 --label 2"
        raise mistake(file.path, line, f"{quote(table.separator.join(names))} does not look like a header: {cure}")
    elif not (named or best.strength or any(name in names for name in asked)):
        table = headless  # nothing shows that the row is a header, and as an example it loses no data
    return replace(table, quoted=_uses_quotes(table)) if table.separator == "\t" else table


def looks_like_table(file: TextFile, asked: Columns) -> bool:
    """For a file whose name does not say so: spreadsheets save tab-separated tables as .txt."""
    start = _start(file)
    has_tabs = sum("\t" in line.strip() for line in start.values()) >= max(2, len(start) * 2 / 3)
    return has_tabs or any(len(each.table.names) > 1 and each.fits for each in _named(_headers(file, start), asked))


def _start(file: TextFile) -> dict[int, str]:
    """The first lines that are not blank, by their numbers."""
    start: dict[int, str] = {}
    for number, line in enumerate(without_fences(file.lines()), 1):
        if line.strip(_SEPARATORS + ' "\n'):
            start[number] = line[:_LONGEST_HEADER]
            if len(start) == _LOOK_AHEAD or sum(map(len, start.values())) > 3 * _LONGEST_HEADER:
                break
    return start


def _headers(file: TextFile, start: dict[int, str]) -> list[_Header]:
    """Each line, split by the separator that suits the lines under it."""
    ways, usual = defaultdict(list), "," if file.suffix == ".csv" else "\t"
    for mark in _SEPARATORS:
        rows = [_split(line, mark) for line in start.values()]
        reader, quoted = csv.reader(start.values(), delimiter=mark, skipinitialspace=True), []
        with suppress(csv.Error):  # the rows, if quotes can span lines
            quoted = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        for place, (number, cells) in enumerate(zip(start, rows, strict=True)):
            if len(cells) == 1 and mark != usual:
                continue
            width = max([1, *(at for at, cell in enumerate(cells, 1) if cell)])  # spreadsheets add nameless columns
            names, readings = cells[:width], ([row for end, row in quoted if end > place + 1], rows[place + 1 :])
            fitting = [each for each in readings if 2 * sum(_has_width(row, width) for row in each) > len(each)]
            repeats = [row[:width] != names and any(map(eq, (name or None for name in names), row)) for row in rows]
            recurs = any(repeats[place:]) or sum(repeats) > 1  # one title may share a word with its header
            table, is_wide = Table(file, mark, tuple(names), number + 1, True), sum(map(bool, names)) > 1
            header = _Header(table, is_wide, bool(fitting), recurs, header_strength(names, (fitting or readings)[0]))
            ways[number].append(((len(cells) > 1, header.fits, width), header))
    return [max(ways[number], key=itemgetter(0))[1] for number in start]


def _named(headers: list[_Header], asked: Columns) -> list[_Header]:
    """The lines that name a text column. Titles and rows may hold such a name too."""
    found = [each for at, each in enumerate(headers) if each.is_wide or at < _LONGEST_TITLE]
    found = [each for each in found if is_header(each.table.names, asked)]
    found = [each for each in found if each.fits] or found
    # If many lines match, or one recurs, they are rows whose label happens to be a word such as "question".
    is_data = len({each.table.names for each in found}) > 2 and found[0] is not headers[0]
    is_data |= not asked.text and any(each.recurs and each.is_wide for each in found[:1])
    return [each for each in found if each.strength >= SURE_HEADER or not is_data]


def _has_width(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(cells[width:])


def _split(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def _uses_quotes(table: Table) -> bool:
    """In GLUE's TSV files a quote is just text; spreadsheets and pandas wrap cells in quotes, as in CSV.

    Quotes wrap cells only if the whole file obeys CSV's rules, and something in it shows that a writer needed them.
    """
    needed = table.has_header and '"' in next(islice(table.file.lines(), table.first_line - 2, None))
    wrapped = 0
    for _, cells in replace(table, quoted=False)._cells():
        if any('"' in cell.strip('"').replace('""', "") for cell in cells):
            return False
        needed |= not _has_width(cells, len(table.names)) or any('""' in cell and cell != '""' for cell in cells)
        wrapped += any(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells)
    try:
        return (needed or wrapped > 1) and all(_has_width(cells, len(table.names)) for _, cells in table._cells())
    except ValueError:
        return False
