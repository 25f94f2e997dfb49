"""Parallel work whose results do not depend on the number of threads.

PyTorch divides a sum by its threads, so the last bits vary, and rounding can make a whole step of such a bit. Here the
jobs are fixed, each runs on one thread, and their results come in order.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST = 8  # each holds a job's memory


class Workers:
    """Autograd is off in them. A job must not wait for another."""

    def __init__(self) -> None:
        threads = torch.get_num_threads()
        self._count = min(threads, _MOST)
        self._pool = ThreadPoolExecutor(self._count, initializer=_work_alone, initargs=(threads,))

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        """Reads only a few jobs ahead of the result that it gives."""
        started: deque[Future[Result]] = deque()
        for job in jobs:
            started.append(self._pool.submit(work, job))
            if len(started) > self._count:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def _work_alone(threads: int) -> None:
    torch.set_grad_enabled(False)
    torch.get_num_threads()  # a thread's first use of PyTorch sets its count, and would undo the next line
    torch.set_num_threads(1)
    # That also set the count for threads yet to start, which only another thread can put back.
    restorer = threading.Thread(target=torch.set_num_threads, args=(threads,))
    restorer.start()
    restorer.join()
