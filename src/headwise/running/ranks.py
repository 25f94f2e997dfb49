"""The one place where scoring and pruning talk to other processes."""

import zlib
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from headwise.data.batching import Batch

Item = TypeVar("Item")

_DIFFERENT = (
    "the processes were given different batches: give each one all of them in the same order, with no "
    "DistributedSampler, and they will share the work"
)


@dataclass
class Ranks:
    """The processes of a group, which all hold the same model. With no group, this process alone."""

    group: "dist.ProcessGroup | None"
    device: torch.device

    @property
    def is_first(self) -> bool:
        return self.group is None or self.group.rank() == 0

    def share(self, batches: Iterable[Batch], *, may_differ: bool = False) -> Iterator[Batch]:
        """This process's part of batches that all were given, which may be none. It must be read to its end.

        If they `may_differ`, and do from the first one on, each process was given its part already.
        """
        if self.group is None:
            yield from batches
            return
        batches = iter(batches)
        first = list(islice(batches, 1))
        if not self._all_have(_checksum(first[0], 0) if first else 0):
            if not may_differ:
                raise ValueError(_DIFFERENT)
            yield from chain(first, batches)
            return
        checksum = 0
        for number, batch in enumerate(chain(first, batches)):
            checksum = _checksum(batch, checksum)
            if number % self.group.size() == self.group.rank():
                yield batch
        if not self._all_have(checksum):
            raise ValueError(_DIFFERENT)

    def total(self, sums: Tensor) -> Tensor:
        if self.group is None:
            return sums
        shared = sums.to(self.device).contiguous()
        with _together():
            dist.all_reduce(shared, group=self.group)
        return shared.to(sums.device)

    def gathered(self, items: list[Item]) -> list[Item]:
        """Those of all processes, in the same order for each."""
        if self.group is None:
            return items
        parts: list[list[Item]] = [[] for _ in range(self.group.size())]
        with _together():
            dist.all_gather_object(parts, items, group=self.group)
        return list(chain.from_iterable(parts))

    def agree(self, value: Item) -> Item:
        """The first process's value, so that rounding or a clock can never send processes different ways."""
        if self.group is None:
            return value
        box = [value]
        with _together():
            dist.broadcast_object_list(box, group=self.group, group_src=0, device=self.device)
        return box[0]

    def _all_have(self, value: int) -> bool:
        return not self.total(torch.tensor([int(self.agree(value) != value)])).item()


def without_repeats(batches: Iterable[Item]) -> Iterable[Item]:
    """A loader without the examples that its `DistributedSampler` repeats to even out the processes."""
    if type(batches) is not DataLoader or type(sampler := batches.sampler) is not DistributedSampler:
        return batches
    own = len(range(sampler.rank, len(cast("Sized", sampler.dataset)), sampler.num_replicas))
    settings = ("batch_size", "collate_fn", "drop_last", "num_workers", "worker_init_fn", "multiprocessing_context")
    return DataLoader(
        batches.dataset, sampler=list(sampler)[:own], **{name: getattr(batches, name) for name in settings}
    )


def _checksum(batch: Batch, start: int) -> int:
    for _, value in sorted(batch.items()):
        if isinstance(value, Tensor):
            start = zlib.crc32(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data, start)
    return start


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(f"lost touch with another process, so see its error and run again: {error}") from error
