"""Excel and OpenDocument workbooks."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from python_calamine import CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from headwise.data.columns import Columns
from headwise.data.tables import looks_like_table
from headwise.data.text import TextFile, quote


@dataclass(frozen=True, kw_only=True)
class Sheet(TextFile):
    """Reads as CSV with a line for each row, so that its header is found as any table's is."""

    cells: CalamineSheet
    is_sheet: bool = True

    def lines(self, longest: int = -1) -> Iterator[str]:
        for row in self.cells.iter_rows():
            filled = row if row.count("") < len(row) else []  # one stray cell can add a million blank rows
            texts = (str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in filled)
            yield "".join('"' + text.replace('"', '""') + '",' for text in texts) + "\n"

    def notes(self) -> list[str]:
        return [f"only the sheet {quote(self.cells.name)} was read"]


def open_sheet(path: Path, asked: Columns) -> Sheet:
    """The first visible one with a header that names the text, or else the first with any cells."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            sheets = (Sheet(path, cells=book.get_sheet_by_name(name, load_merged_cells=False)) for name in names)
            return max(sheets, key=lambda sheet: (looks_like_table(sheet, asked), sheet.cells.height > 0))
    except Exception as error:
        cure = "unpack it if it is an archive, or else save it again with no password"
        raise ValueError(f"{path} cannot be read as a workbook ({quote(str(error), 80)}): {cure}") from None
