"""A step's scores on their way through the processors: all of them, or the few candidates that filters have left."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from headwise.generation.filters import Floats, Kept, Places


class Candidates(NamedTuple):
    """What filters have left of one text's vocabulary."""

    tokens: Places | None  # None for all
    scores: Floats
    tie: np.float32 | None = None  # as in `Kept`


class Scores:
    """One step's [B, V], of which only `rows` matter. It writes only to memory that nobody else has seen.

    Where top-p cuts through equal scores, as it often does in 16 bits, torch's unstable sort decides which of them
    stay. So all are candidates, and that sort runs only if one of them wins or the scores are read.
    """

    _left: list[Candidates]  # of each row, once there is a filter
    _filters: list[Any]  # which the array has not been through yet
    has_ties: bool

    def __init__(self, array: Floats, rows: Sequence[int], is_private: bool) -> None:
        self.rows = rows
        self._hold(array, is_private)

    def candidates(self) -> list[Candidates]:
        return self._left or [Candidates(None, self._array[row]) for row in self.rows]

    def has_finite_peaks(self) -> bool:
        """Not if a row has a NaN, which `argmax` finds first. That is quicker than `max`."""
        return bool(self._left) or all(math.isfinite(row[row.argmax()]) for _, row, _ in self.candidates())

    def filter(self, processor: Any, keep: Callable[[Floats], Kept]) -> bool:
        """`keep` does the processor's work on a row. False, with nothing done, if the processor must be called."""
        if processor.filter_value != -math.inf or not self.has_finite_peaks():
            return False
        before, self._left = self.candidates(), []
        for tokens, scores, earlier_tie in before:
            places, tie = keep(scores)
            left = places if tokens is None else tokens[places]
            self._left.append(Candidates(left, scores[places], earlier_tie if tie is None else tie))
            self.has_ties |= tie is not None
        self._filters.append(processor)
        return True

    def writable(self) -> Floats:
        array = self.dense()
        if not self._is_private:
            self._hold(array.copy())
        return self._array

    def dense(self) -> Floats:
        if self.has_ties:
            tensor = torch.from_numpy(self._array)
            for processor in self._filters:
                tensor = processor(None, tensor)
            self._hold(tensor.numpy())
        elif self._left:
            array = np.full(self._array.shape, -np.inf, np.float32)
            for row, (tokens, scores, _) in zip(self.rows, self._left, strict=True):
                array[row, tokens] = scores
            self._hold(array)
        return self._array

    def _hold(self, array: Floats, is_private: bool = True) -> None:
        self._array, self._is_private, self.has_ties = array, is_private, False
        self._left, self._filters = [], []
