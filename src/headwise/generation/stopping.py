"""Which texts are finished, by transformers' stopping criteria. The common ones are read, and the others called."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation import stopping_criteria as stock

from headwise.generation.sampling import Ids, token_list
from headwise.models.stock_code import has_stock_method


class Stopper:
    def __init__(self, criteria: Sequence[Callable]) -> None:
        self._stages = [(each, _shortcut_of(each)) for each in criteria]
        self.calls_other_code = any(shortcut is None for _, shortcut in self._stages)
        self.pads = any(hasattr(each, "eos_token_id") for each in criteria)  # otherwise a finished text goes on

    def unfinished(self, ids: Ids, scores: tuple[Tensor, ...] | None, rows: list[int]) -> list[int]:
        """Those of `rows` that go on."""
        for criterion, shortcut in self._stages:
            left = None if shortcut is None else shortcut(criterion, ids, rows)
            if left is None:
                is_done = stock.StoppingCriteriaList([criterion])(torch.from_numpy(ids), scores).tolist()
                left = [row for row in rows if not is_done[row]]
            rows = left
        return rows


# A shortcut gives the rows that go on, or None to have the criterion called.


def _max_length(criterion: Any, ids: Ids, rows: list[int]) -> list[int] | None:
    length, positions = ids.shape[1], criterion.max_position_embeddings
    if length >= criterion.max_length:
        return []
    return rows if positions is None or length <= positions else None  # the criterion gives a warning


def _end_token(criterion: Any, ids: Ids, rows: list[int]) -> list[int] | None:
    ends = token_list(criterion.eos_token_id)
    return None if ends is None else [row for row in rows if ids.item(row, -1) not in ends]


def _stop_string(criterion: Any, ids: Ids, rows: list[int]) -> list[int] | None:
    """A token's row of the table ends with how much of each string it can finish, and its length. Most finish none."""
    table = criterion.embedding_vec.numpy()
    start = criterion.max_valid_positions * criterion.num_stop_strings
    return None if (table.take(ids[rows, -1], 0, mode="clip")[:, start:-1] >= 0).any() else rows


_SHORTCUTS: dict[type, Callable[[Any, Ids, list[int]], list[int] | None]] = {
    stock.MaxLengthCriteria: _max_length,
    stock.EosTokenCriteria: _end_token,
    stock.StopStringCriteria: _stop_string,
}


def _shortcut_of(criterion: object) -> Callable[[Any, Ids, list[int]], list[int] | None] | None:
    kind = type(criterion)
    return _SHORTCUTS[kind] if kind in _SHORTCUTS and has_stock_method(kind, "__call__") else None
