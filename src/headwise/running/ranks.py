"""The one place where scoring and pruning talk to other processes. Every statistic is a sum over examples."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")


@dataclass
class Ranks:
    """The processes of a group, which all hold the same model and batches. With no group, this process alone."""

    group: Any
    device: torch.device

    @property
    def is_first(self) -> bool:
        return self.group is None or self.group.rank() == 0

    def share(self, items: Iterable[Item]) -> Iterator[Item]:
        """This process's part of the items, which may be none."""
        return iter(items) if self.group is None else islice(items, self.group.rank(), None, self.group.size())

    def total(self, sums: Tensor) -> Tensor:
        if self.group is None:
            return sums
        shared = sums.to(self.device).contiguous()
        with _together():
            dist.all_reduce(shared, group=self.group)
        return shared.to(sums.device)

    def agree(self, value: Item) -> Item:
        """The first process's value, so that rounding or a clock can never send processes different ways."""
        if self.group is None:
            return value
        box = [value]
        with _together():
            dist.broadcast_object_list(box, group=self.group, group_src=0, device=self.device)
        return box[0]


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(f"lost touch with another process, so see its error and run again: {error}") from error
