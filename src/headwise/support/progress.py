"""Progress as plain lines on stderr, which read as well in a log as in a terminal."""

import sys
import time
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import TypeVar

Item = TypeVar("Item")

_QUIET_SECONDS = 10
_BAR_WIDTH = 20


class Progress:
    def __init__(self, shown: bool) -> None:
        self.shown = shown
        self.start = self.last = time.monotonic()

    def say(self, text: str) -> None:
        self.last = time.monotonic()
        if self.shown:
            print(f"[{_clock(self.last - self.start)}] {text}", file=sys.stderr, flush=True)

    def bar(self, steps: int, name: str) -> Iterator[int]:
        """Count steps of about equal length, with the time left."""
        start = time.monotonic()
        for done in range(1, steps + 1):
            yield done
            if done == steps or time.monotonic() - self.last > _QUIET_SECONDS:
                filled, left = "#" * (_BAR_WIDTH * done // steps), (time.monotonic() - start) * (steps / done - 1)
                self.say(f"{name} [{filled:.<{_BAR_WIDTH}}] {done} of {steps}, {_clock(left)} left")

    def track(self, items: Iterable[Item], name: str, total: int | None = None) -> Iterator[Item]:
        """Count the items aloud whenever nothing has been said for a while."""
        total = total or length_hint(items)
        for done, item in enumerate(items, 1):
            if time.monotonic() - self.last > _QUIET_SECONDS:
                self.say(f"{name} {done}" + (f" of {total}" if total else ""))
            yield item


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"
