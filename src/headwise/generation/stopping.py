"""Which texts are finished, by transformers' stopping criteria. The common ones are read, and the others called."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation import stopping_criteria as stock

from headwise.generation.processors import Ids
from headwise.models.stock_code import has_stock_method


class Stopper:
    def __init__(self, criteria: Sequence[Callable]) -> None:
        self._stages = [(each, _fast_version_of(each)) for each in criteria]
        self.calls_other_code = any(fast is None for _, fast in self._stages)
        self.pads = any(hasattr(each, "eos_token_id") for each in criteria)  # otherwise a finished text goes on

    def unfinished(self, ids: Ids, scores: tuple[Tensor, ...] | None, rows: list[int]) -> list[int]:
        """Those of `rows` that go on."""
        for criterion, fast in self._stages:
            left = None if fast is None else fast(criterion, ids, rows)
            if left is None:
                is_done = stock.StoppingCriteriaList([criterion])(torch.from_numpy(ids), scores).tolist()
                left = [row for row in rows if not is_done[row]]
            rows = left
        return rows


# A fast version gives the rows that go on, or None to have the criterion called.


def _max_length(criterion: Any, ids: Ids, rows: list[int]) -> list[int] | None:
    length, positions = ids.shape[1], criterion.max_position_embeddings
    if length >= criterion.max_length:
        return []
    return rows if positions is None or length <= positions else None  # the criterion gives a warning


def _end_token(criterion: Any, ids: Ids, rows: list[int]) -> list[int] | None:
    if criterion.eos_token_id.ndim != 1:
        return None
    ends, last = criterion.eos_token_id.tolist(), ids[:, -1].tolist()
    return [row for row in rows if last[row] not in ends]


def _stop_string(criterion: Any, ids: Ids, rows: list[int]) -> list[int] | None:
    """A token's row of the table ends with how much of each string it can finish, and its length. Most finish none."""
    table = criterion.embedding_vec.numpy()
    start = criterion.max_valid_positions * criterion.num_stop_strings
    return None if (table.take(ids[rows, -1], 0, mode="clip")[:, start:-1] >= 0).any() else rows


_FAST_VERSIONS: dict[type, Callable[[Any, Ids, list[int]], list[int] | None]] = {
    stock.MaxLengthCriteria: _max_length,
    stock.EosTokenCriteria: _end_token,
    stock.StopStringCriteria: _stop_string,
}


def _fast_version_of(criterion: object) -> Callable[[Any, Ids, list[int]], list[int] | None] | None:
    kind = type(criterion)
    return _FAST_VERSIONS[kind] if kind in _FAST_VERSIONS and has_stock_method(kind, "__call__") else None
