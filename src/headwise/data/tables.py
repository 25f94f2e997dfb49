"""CSV and TSV files: their separator, header and quoting, and then their rows."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from headwise.data.columns import Columns, are_names, header_strength, is_header
from headwise.data.text import TextFile, mistake, quote, without_fences

_SEPARATORS = "\t,;|"
_LOOK_AHEAD = 50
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
    if len(start) > 1 and len(tabs := {line.strip().count("\t") for _, line in start}) == 1 and tabs != {0}:
        return True
    table = _named_header(file, start, Columns())
    return table is not None and len(table.names) > 1 and _fits(table, start)


def _named_header(file: TextFile, start: Start, asked: Columns) -> Table | None:
    """The table under the line that names a text column. Titles and rows may hold such a name too."""
    if asked.text is not None and asked.text.isdecimal():
        return None
    tables = []
    for place, (number, line) in enumerate(start):
        splits = [(cells, mark) for mark in _SEPARATORS if is_header(cells := _split(line, mark), asked)]
        if splits:
            cells, separator = max(splits, key=lambda split: len(split[0]))
            separator = separator if len(cells) > 1 else _usual_separator(file)
            if sum(map(bool, cells)) > 1 or place < _LONGEST_TITLE:
                tables.append(Table(file, separator, _trimmed(cells), number + 1, has_header=True))
    tables = [table for table in tables if _fits(table, start)] or tables
    if not tables:
        return None
    near_the_top = [table for table in tables if table.first_line <= tables[0].first_line + _LONGEST_TITLE]
    best = max(near_the_top, key=lambda table: header_strength(table.names))
    # Many such lines, all different, are data: one of its labels is a word such as "question".
    is_doubtful = best.first_line > start[0][0] + 1 and not header_strength(best.names)
    return None if is_doubtful and len({table.names for table in tables}) > 2 else best


def _fits(table: Table, start: Start) -> bool:
    """Whether most of the first rows are as wide as the header, be they one a line or quoted over several."""
    width, lines = len(table.names), [line for number, line in start if number >= table.first_line]
    readings = [[_split(line, table.separator) for line in lines]]
    with suppress(csv.Error):
        readings.append(list(csv.reader(lines, delimiter=table.separator, skipinitialspace=True)))
    return any(2 * sum(_has_width(row, width) for row in rows) > len(rows) for rows in readings)


def _has_width(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(cell.strip() for cell in cells[width:])


def _usual_separator(file: TextFile) -> str:
    return "," if file.path.suffix.lower() == ".csv" else "\t"


def _first_full_row(file: TextFile, start: Start, asked: Columns) -> Table:
    """A table whose header has no familiar name, or that has no header and whose columns are given by number."""

    def agreement(mark: str) -> tuple[int, int]:
        widths = [len(_split(line, mark)) for _, line in start]
        return max(((widths.count(width), width) for width in set(widths) if width > 1), default=(0, 1))

    separator = max(_SEPARATORS, key=lambda mark: agreement(mark)[0])
    count, width = agreement(separator)
    if 2 * count <= len(start):
        separator, width = _usual_separator(file), 1
    rows = [(number, _split(line, separator)) for number, line in start]
    number, cells = next(
        (row for row in rows if len(row[1]) == width and sum(map(bool, row[1])) >= min(2, width)), rows[0]
    )
    if asked.text is not None and asked.text.isdecimal():
        names = tuple(str(place + 1) for place in range(len(cells)))
        return Table(file, separator, names, number + is_header(cells, Columns()), has_header=False)
    # A name that recurs in its own column is a value, such as a label.
    others = [row for line, row in rows if line > number and row != cells]
    recurs = any(name and name == cell for row in others for name, cell in zip(cells, row, strict=False))
    if recurs or not are_names(cells):
        problem = f"{quote(separator.join(cells))} does not look like a header"
        raise mistake(file.path, number, f"{problem}: add one, or give columns by number, as in --text 1 --label 2")
    return Table(file, separator, _trimmed(cells), number + 1, has_header=True)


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


def _trimmed(cells: list[str]) -> tuple[str, ...]:
    """Without the nameless columns that a spreadsheet leaves on the right."""
    return tuple(cells[: max(place for place, cell in enumerate(cells) if cell or not place) + 1])


def _uses_quotes(table: Table) -> bool:
    """In GLUE's TSV files a quote is just text; spreadsheets and pandas wrap cells in quotes, as in CSV.

    Quotes wrap cells only if the whole file obeys CSV's rules, and something in it shows that a writer needed them.
    """
    width = len(table.names)
    needed, all_wrapped, inside, for_commas, other = False, True, False, 0, 0
    for line in table._lines():
        cells = line.rstrip("\n").split("\t")
        if not line.strip():
            continue
        broken = not _has_width(cells, width)
        all_wrapped = all_wrapped and any(cell.lstrip().startswith('"') for cell in cells)
        for cell in cells:
            if inside or cell.lstrip().startswith('"'):
                needed = needed or broken or ('""' in cell and cell.strip() != '""')
                for_commas, other = for_commas + ("," in cell), other + ("," not in cell)
                inside ^= cell.count('"') % 2 == 1
            elif '"' in cell:
                return False
            else:
                other += "," in cell
    header = next(islice(table.file.lines(), table.first_line - 2, None)) if table.has_header else ""
    # Excel also wraps every cell that holds a comma.
    if not (needed or '"' in header or (all_wrapped and for_commas + other > 2) or (for_commas > 1 and not other)):
        return False
    try:
        return all(_has_width(cells, width) for _, cells in table._cells())
    except ValueError:
        return False
