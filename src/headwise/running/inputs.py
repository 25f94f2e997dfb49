"""What a batch says about its examples."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from headwise import masks
from headwise.data.batching import Batch
from headwise.masks.terms import unpadded_tokens
from headwise.running.probes import seed_of

AnyBatch = Mapping[str, Any] | Tensor | Sequence[Tensor]

LABELS = ("labels", "start_positions", "end_positions")
DECODER = ("tgt", "decoder")  # how the names of a decoder's arguments start
FIRST_ARGUMENT = "0"  # a Batch holds positional arguments under their numbers


def checked_batches(batches: Iterable[AnyBatch]) -> Iterator[Batch]:
    """Keyword arguments, bare tensors and (x, y) pairs, all as dictionaries. Empty batches are left out."""
    if isinstance(batches, Mapping | Tensor | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be a list or other iterable of batches, got {type(batches).__name__}: use [batch]"
        )
    for given in batches:
        if not is_batch(given):
            raise TypeError(
                "a batch must be the model's keyword arguments, as a tokenizer gives with return_tensors='pt'; or for "
                f"a module of your own, a tensor or an (x, y) pair of them. Got {given!r:.60}"
            )
        parts = [given] if isinstance(given, Tensor) else given
        batch = dict(parts if isinstance(parts, Mapping) else zip((FIRST_ARGUMENT, "labels"), parts, strict=False))
        if main_input(batch).numel():
            yield batch


def is_batch(item: object) -> bool:
    if isinstance(item, tuple | list):
        return len(item) in (1, 2) and all(isinstance(part, Tensor) for part in item)
    return isinstance(item, Mapping | Tensor)


def by_position(*arguments: object) -> Batch:
    return {str(place): argument for place, argument in enumerate(arguments)}


def as_given(batch: Batch) -> AnyBatch:
    """In the form that `checked_batches` took, for a function of the user's."""
    if FIRST_ARGUMENT not in batch:
        return batch
    return tuple(batch.values()) if "labels" in batch else batch[FIRST_ARGUMENT]


def main_input(batch: Mapping[str, Any]) -> Tensor:
    names = sorted(batch, key=lambda name: (name != "input_ids", "mask" in name or name in LABELS))
    for name in names:
        if isinstance(batch[name], Tensor):
            return batch[name]
    raise TypeError(f"a batch must hold tensors, got only {names}: call the tokenizer with return_tensors='pt'")


def real_positions(batch: Batch, shape: tuple[int, ...]) -> Tensor | None:
    """Booleans [B, T], False on padding, from whichever of the batch's masks has that shape."""
    for name, value in sorted(batch.items(), key=lambda item: not item[0].startswith(DECODER)):
        found = unpadded_tokens(value, shape[-1], torch) if isinstance(value, masks.Mask) else None
        if isinstance(value, Tensor) and name.endswith("attention_mask"):
            found = value != 0
        elif isinstance(value, Tensor) and name.endswith("key_padding_mask"):
            found = ~value.isneginf() if value.is_floating_point() else value == 0
        if found is not None and found.shape == shape:
            return found
    return None


def source_positions(batch: Batch, shape: tuple[int, ...]) -> Tensor | None:
    """As `real_positions`, but a decoder's masks do not count."""
    return real_positions({name: value for name, value in batch.items() if not name.startswith(DECODER)}, shape)


def fingerprints(batch: Batch, examples: int, *, batch_first: bool) -> Tensor:
    """A number for each example that depends on its content alone: not on its place, its batch or its padding."""
    rows = _unpadded_rows(main_input(batch), batch, examples, batch_first)
    return torch.tensor([seed_of(row.float().numpy()) for row in rows])


def identities(batch: Batch, examples: int, *, batch_first: bool) -> list[bytes]:
    """A digest of each example's inputs, without labels or masked padding. Only equal examples share one."""
    digests = [hashlib.sha256() for _ in range(examples)]
    for name in sorted(batch.keys() - LABELS):
        if isinstance(batch[name], Tensor):
            masks_of = {} if name.startswith(DECODER) else batch
            rows = _unpadded_rows(batch[name], masks_of, examples, batch_first or "mask" in name)
            for digest, row in zip(digests, rows, strict=True):
                digest.update(row.double().numpy().tobytes())
    return [digest.digest() for digest in digests]


def _unpadded_rows(values: Tensor, batch: Batch, examples: int, batch_first: bool) -> list[Tensor]:
    """Each example's part of `values`, less what the masks of the batch's source hide."""
    values = values.detach().cpu()
    if not batch_first and values.shape[1:2] == (examples,):
        values = values.transpose(0, 1)
    if values.shape[:1] != (examples,):
        values = values.expand(examples, *values.shape)
    real = source_positions(batch, values.shape[:2])
    return list(values) if real is None else [row[keep] for row, keep in zip(values, real.cpu(), strict=True)]
