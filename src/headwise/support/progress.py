"""Progress on stderr: a bar in a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import TypeVar

import rich.progress

from headwise.support import terminal

Item = TypeVar("Item")

_QUIET_SECONDS = 10


class Progress:
    def __init__(self, shown: bool) -> None:
        self.shown = shown
        self.start = self.last = time.monotonic()

    def say(self, text: str) -> None:
        self.last = time.monotonic()
        if self.shown:
            minutes, seconds = divmod(int(self.last - self.start), 60)
            terminal.progress.print(f"[{minutes}:{seconds:02}] {text}", soft_wrap=True)

    def track(self, items: Iterable[Item], name: str, total: int | None = None) -> Iterator[Item]:
        total = total or length_hint(items) or None
        if self.shown and terminal.progress.is_interactive:
            # Left to itself, rich would send the whole process's stdout through stderr.
            with rich.progress.Progress(console=terminal.progress, transient=True, redirect_stdout=False) as bars:
                yield from bars.track(items, total, description=name)
            return
        for done, item in enumerate(items, 1):
            if time.monotonic() - self.last > _QUIET_SECONDS:
                self.say(f"{name} {done}" + (f" of {total}" if total else ""))
            yield item
