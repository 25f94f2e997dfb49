"""CSV and TSV files: their separator, header and quoting, and then their rows."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from headwise.data.columns import Columns, are_names, header_strength, heads_rows, is_header
from headwise.data.text import TextFile, mistake, quote, without_fences

_SEPARATORS = "\t,;|"
_CELL = re.compile(r'(?:"[^"\t]*"|[^\t,;|\n"]+|")++')
_LOOK_AHEAD, _SNIFFED = 50, 10  # lines
_LONGEST_TITLE = 5  # lines, where a title is as wide as its table
_LONGEST_CELL = 1 << 26

Start = list[tuple[int, str]]  # the first lines that are not blank, with their numbers


@dataclass(frozen=True)
class Table:
    file: TextFile
    separator: str
    names: tuple[str, ...]
    first_line: int  # of the rows, below any title and header
    has_header: bool
    quoted: bool = True

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        width, header = len(self.names), [name.casefold() for name in self.names]
        for line, cells in self._cells():
            if self.has_header and [cell.casefold() for cell in cells[:width]] == header:
                continue  # joined files repeat their header
            if any(cells[width:]):
                cure = "remove the stray tab" if self.separator == "\t" else f"quote cells that hold {self.separator!r}"
                raise mistake(self.file.path, line, f"{len(cells)} cells for {width} columns: {cure}")
            if len(cells) < width:
                problem = f"{quote(self.separator.join(cells))} fills {len(cells)} of {width} columns"
                raise mistake(self.file.path, line, f"{problem}: complete the row or remove it")
            yield line, dict(zip(self.names, cells, strict=False))

    def _lines(self) -> Iterator[str]:
        return islice(without_fences(self.file.lines()), self.first_line - 1, None)

    def _cells(self) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader = csv.reader(
            self._lines(), delimiter=self.separator, quoting=quoting, skipinitialspace=True, strict=True
        )
        line = self.first_line
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield line, cells
                line = self.first_line + reader.line_num
        except csv.Error:
            problem = 'a quote does not close at the end of its cell: quote the whole cell, and write " in it as ""'
            raise mistake(self.file.path, line, problem) from None


def open_table(file: TextFile, asked: Columns) -> Table:
    start = _start(file)
    if not start:
        raise ValueError(f"{file.path} is empty: give a file with at least one example")
    table = _named_header(file, start, asked) or _first_full_row(file, start, asked)
    return replace(table, quoted=_uses_quotes(table)) if table.separator == "\t" else table


def looks_like_table(file: TextFile) -> bool:
    """For a file whose name does not say so: spreadsheets save tab-separated tables as .txt."""
    start = _start(file)
    if sum("\t" in line.strip() for _, line in start) >= max(2, len(start) * 2 / 3):
        return True
    table = _named_header(file, start, Columns())
    return table is not None and len(table.names) > 1 and _fits(table, start)


def _table_at(file: TextFile, start: Start, place: int) -> Table:
    """The table that has this line for its header."""
    number, line = start[place]
    # With only the separators left, no apostrophe passes for a quote and no long line slows the sniffer.
    sample = _CELL.sub("x", "".join(line for _, line in start[place : place + _SNIFFED]))
    marks = [mark for mark in _SEPARATORS if mark in sample.partition("\n")[0]]
    separator = max(marks, key=line.count, default="," if file.path.suffix.lower() == ".csv" else "\t")
    if len(marks) > 1:
        sniffer = csv.Sniffer()
        sniffer.preferred = marks
        with suppress(csv.Error):
            separator = sniffer.sniff(sample, "".join(marks)).delimiter
    cells = _split(line, separator)
    while len(cells) > 1 and not cells[-1]:  # a spreadsheet leaves nameless columns on the right
        cells.pop()
    return Table(file, separator, tuple(cells), number + 1, has_header=True)


def _named_header(file: TextFile, start: Start, asked: Columns) -> Table | None:
    """The table under the line that names a text column. Titles and rows may hold such a name too."""
    if asked.text is not None and asked.text.isdecimal():
        return None
    tables = [
        table
        for place in range(len(start))
        if is_header((table := _table_at(file, start, place)).names, asked)
        and (sum(map(bool, table.names)) > 1 or place < _LONGEST_TITLE)
    ]
    tables = [table for table in tables if _fits(table, start)] or tables
    if not tables:
        return None
    near_the_top = [table for table in tables if table.first_line <= tables[0].first_line + _LONGEST_TITLE]
    best = max(near_the_top, key=lambda table: header_strength(table.names))
    # Many such lines, all different, are data: one of its labels is a word such as "question".
    is_one_of_many = best.first_line > start[0][0] + 1 and len({table.names for table in tables}) > 2
    is_data = is_one_of_many or (asked.text is None and len(best.names) > 1 and _recurs(best, start))
    return None if is_data and not header_strength(best.names) else best


def _first_full_row(file: TextFile, start: Start, asked: Columns) -> Table:
    """A table whose header has no familiar name, or that has no header and whose columns go by number."""
    tables = [_table_at(file, start, place) for place in range((len(start) + 1) // 2)]
    table = next((table for table in tables if sum(map(bool, table.names)) > 1 and _fits(table, start)), tables[0])
    numbers = tuple(str(place + 1) for place in range(len(table.names)))
    headless = Table(file, table.separator, numbers, table.first_line - 1, has_header=False)
    if asked.text is not None and asked.text.isdecimal():
        return replace(headless, first_line=headless.first_line + is_header(table.names, Columns()))
    if len(numbers) > 1 and (_recurs(table, start) or not are_names(table.names)):
        problem = f"{quote(table.separator.join(table.names))} does not look like a header"
        cure = "add one, or give columns by number, as in --text 1 --label 2"
        raise mistake(file.path, headless.first_line, f"{problem}: {cure}")
    # Where nothing shows that the row is a header it stays an example, since that loses no data.
    is_named = any(name in table.names for name in asked)
    return table if is_named or heads_rows(table.names, _rows_under(table, start)) else headless


def _rows_under(table: Table, start: Start) -> list[list[str]]:
    return [_split(line, table.separator) for number, line in start if number >= table.first_line]


def _recurs(table: Table, start: Start) -> bool:
    """A name that is also in its own column is a value, such as a label."""
    rows = [row for row in _rows_under(table, start) if tuple(row[: len(table.names)]) != table.names]
    return any(name and name == cell for row in rows for name, cell in zip(table.names, row, strict=False))


def _fits(table: Table, start: Start) -> bool:
    """Whether most of the first rows are as wide as the header, be they one a line or quoted over several."""
    readings, lines = [_rows_under(table, start)], (line for number, line in start if number >= table.first_line)
    with suppress(csv.Error):
        readings.append(list(csv.reader(lines, delimiter=table.separator, skipinitialspace=True)))
    return any(2 * sum(_has_width(row, len(table.names)) for row in rows) > len(rows) for rows in readings)


def _has_width(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(cell.strip() for cell in cells[width:])


def _start(file: TextFile) -> Start:
    lines = enumerate(without_fences(file.lines()), 1)
    filled = ((number, line[:100_000]) for number, line in lines if line.strip(_SEPARATORS + ' "\n'))
    return list(islice(filled, _LOOK_AHEAD))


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
