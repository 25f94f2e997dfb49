"""Cut a long call into chunks that need little scratch memory. Where a text is cut changes no bit of its result."""

from collections.abc import Iterator

MOST_SLOTS = 512
_MOST_ROWS = 2048


def chunks_of(texts: int, length: int, whole_end: int) -> Iterator[range]:
    """The last `whole_end` slots lie in one."""
    size, start = max(1, min(MOST_SLOTS, _MOST_ROWS // texts)), 0
    while start < length:
        stop = length if start + size > length - whole_end else start + size
        yield range(start, stop)
        start = stop
