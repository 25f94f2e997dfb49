"""Progress as plain lines on stderr, which read as well in a log as in a terminal."""

import sys
import time
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import TypeVar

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
            print(f"[{minutes}:{seconds:02}] {text}", file=sys.stderr, flush=True)

    def track(self, items: Iterable[Item], name: str, total: int | None = None) -> Iterator[Item]:
        """Count the items aloud whenever nothing has been said for a while."""
        total = total or length_hint(items)
        for done, item in enumerate(items, 1):
            if time.monotonic() - self.last > _QUIET_SECONDS:
                self.say(f"{name} {done}" + (f" of {total}" if total else ""))
            yield item
