"""Cut a long call into chunks that need little scratch memory, and between which Ctrl-C is heard."""

from collections.abc import Iterator
from math import ceil
from time import perf_counter

from torch import Tensor

SECONDS = 0.6  # for a chunk. Each reads every weight, which in a large model takes much of that
MOST_SLOTS = 512
_LEAST_ROWS, _MOST_ROWS, _STEP = 32, 2048, 16


class Chunker:
    """Learns how many rows a stack runs in that time. Where a text is cut changes no bit of its result."""

    def __init__(self) -> None:
        self._rows = _LEAST_ROWS

    def slots(self, texts: int) -> int:
        """In the next chunk."""
        return max(1, min(MOST_SLOTS, self._rows // texts))

    def chunks(self, texts: int, length: int, keep: Tensor | None, whole_end: int) -> Iterator[range]:
        """Each is timed until the next is asked for. The last `whole_end` slots lie in one."""
        start = 0
        while start < length:
            stop = start + self.slots(texts)
            stop = length if stop > length - whole_end else stop
            began = perf_counter()
            yield range(start, stop)
            if stop < length:  # the last may be too short to tell
                rows = texts * (stop - start) if keep is None else int(keep[:, -length:][:, start:stop].count_nonzero())
                in_time = rows * SECONDS / (perf_counter() - began)
                self._rows = max(_LEAST_ROWS, min(_MOST_ROWS, _STEP * ceil(in_time / _STEP)))
            start = stop
