"""Cut a long call into chunks that need little scratch memory. Where a text is cut changes no bit of its result."""

from collections.abc import Iterator
from itertools import chain

MOST_SLOTS = 512
_MOST_ROWS = 2048
_CROPPABLE = 32  # slots


def chunks_of(texts: int, length: int, whole_end: int) -> Iterator[range]:
    """The last `whole_end` slots lie in one."""
    size, start = max(1, min(MOST_SLOTS, _MOST_ROWS // texts)), 0
    while start < length:
        stop = length if start + size > length - whole_end else start + size
        yield range(start, stop)
        start = stop


def freeing_chunks_of(texts: int, length: int, whole_end: int, window: int) -> Iterator[range]:
    """With a small last one, since short heads free what lies before their `window` only as the next call starts."""
    if (cut := length - max(whole_end, _CROPPABLE)) <= window:
        return chunks_of(texts, length, whole_end)
    return chain(chunks_of(texts, cut, 0), [range(cut, length)])
