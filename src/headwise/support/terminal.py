"""The one way to print. Users' text is never markup, and its control characters never reach the terminal."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

# Control characters but tab and newline, bidirectional overrides, lone surrogates, and two that XML forbids.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_UNLIMITED = 1 << 20  # characters in a line


def printable(text: str) -> str:
    """With its control characters spelt as Python spells them."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class _Console(Console):
    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, force_jupyter=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        """Every string passes through here, be it a line, a cell or a title."""
        return super().render_str(printable(text), **options)


results = _Console()
progress = _Console(stderr=True)


def aligned(rows: Iterable[Sequence[str]], justify: Sequence[Literal["left", "right"]]) -> str:
    """A table as plain text, never made to fit the terminal, since that would drop digits."""
    columns = (Column(justify=side) for side in justify)
    table = Table(*columns, box=None, show_header=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    lines = _Console(width=_UNLIMITED).render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)
