"""Relative positions: the bucket of each distance, from a family's own code, and what attention reads by them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_REACH = 512  # so that most generations never build the table again


def mpnet_buckets(model: Any, distances: Tensor) -> Tensor:
    return model.encoder.relative_position_bucket(distances)


def t5_buckets(model: Any, distances: Tensor) -> Tensor:
    attention = model.block[0].layer[0].SelfAttention
    sizes = attention.relative_attention_num_buckets, attention.relative_attention_max_distance
    return attention._relative_position_bucket(distances, not attention.is_decoder, *sizes)


def deberta_buckets(model: Any, distances: Tensor) -> Tensor:
    """It counts from the key to the query, and reads only the lengths of the states that it is given."""
    keys, query = distances.new_empty((int(distances.abs().max()) + 1, 0)), distances.new_empty((1, 0))
    ahead = model.encoder.get_rel_pos(keys, query).flatten()
    rows = len(model.encoder.rel_embeddings.weight)
    return (ahead[distances.abs()] * distances.sign() + rows // 2).clamp(0, rows - 1)


class Distances:
    """Tables by a key's place less its query's, with 0 in the middle. It is a snapshot."""

    def __init__(self, buckets: Callable[[Tensor], Tensor], bias: nn.Embedding | None) -> None:
        self._find_buckets, self._bias = buckets, bias
        self._table = torch.empty(0, device="cpu")

    def bias(self, slots: int) -> Tensor | None:
        """float32 [heads, at least 2 slots - 1], where the model has such a bias."""
        return None if self._bias is None else self._reaching(slots)

    def buckets(self, slots: int) -> Tensor | None:
        """int64 [2 slots - 1], where it has none."""
        if self._bias is not None:
            return None
        table = self._reaching(slots)
        return table[len(table) // 2 + 1 - slots : len(table) // 2 + slots]

    def _reaching(self, slots: int) -> Tensor:
        if (table := self._table).shape[-1] < 2 * slots - 1:
            reach = max(_LEAST_REACH, 2 * slots)
            table = self._find_buckets(torch.arange(1 - reach, reach, device="cpu"))
            if self._bias is not None:
                table = self._bias.weight.detach()[table].T.float().contiguous()
            self._table = table
        return table
