"""Positions as users count them: over each sample's real tokens, whichever side its padding is on."""

from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher

import torch
from torch import Tensor

from headwise.data.batching import IGNORED, Batch
from headwise.models.names import stack_kind
from headwise.running.inputs import DECODER, source_positions
from headwise.running.runner import Runner

Positions = int | slice | Sequence[int] | Tensor

_MOST_SHOWN = 12  # tokens, of a stretch that differs


def real_queries(runner: Runner, batch: Batch, stack: str, shape: tuple[int, ...]) -> Tensor:
    """Booleans [B, Q], False where a stack's queries are padding."""
    is_decoder = stack_kind(stack) in ("decoder", "cross") and (runner.has_decoder or not runner.is_transformers)
    real = runner.real_tokens({name: batch[name] for name in batch if name.startswith(DECODER) == is_decoder}, shape)
    if real is None and is_decoder and isinstance(labels := batch.get("labels"), Tensor) and labels.shape == shape:
        real = labels != IGNORED
    return torch.ones(shape, dtype=torch.bool) if real is None else real.cpu()


def chosen_places(positions: Positions, real: Tensor) -> Tensor:
    """Booleans shaped like `real`, True at `positions`. Booleans given as `positions` are taken as they stand."""
    counts, numbers = real.sum(1, keepdim=True), real.cumsum(1) - 1
    if isinstance(positions, slice):
        chosen = torch.zeros_like(real)
        for row, kept in zip(chosen, real, strict=True):
            row[kept.nonzero()[:, 0][positions]] = True
        return chosen
    try:
        given = torch.as_tensor(positions, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"positions must be whole numbers, a slice or booleans; got {positions!r:.60}") from None
    if not given.numel():
        raise ValueError("positions is empty: name some, or leave it out for all")
    if given.is_floating_point():
        raise TypeError(f"positions must be whole numbers, a slice or booleans; got {given.dtype}")
    if given.dtype == torch.bool:
        if given.shape not in (real.shape, real.shape[1:]):
            raise ValueError(f"as booleans, positions must be [B, Q] = {list(real.shape)}; got {list(given.shape)}")
        return given.expand_as(real)
    given = torch.atleast_2d(given)
    if given.ndim > 2 or len(given) not in (1, len(real)):
        raise ValueError(f"expected positions for each of {len(real)} samples, got shape {list(given.shape)}")
    given = given.expand(len(real), -1)
    if len(wrong := ((given < -counts) | (given >= counts)).nonzero()):
        sample, column = wrong[0].tolist()
        raise ValueError(
            f"there is no position {int(given[sample, column])} in sample {sample}, which has {int(counts[sample])} "
            "tokens without its padding"
        )
    return torch.zeros_like(real).scatter_(1, given % counts, True).gather(1, numbers.clamp(min=0)) & real


def check_lined_up(clean: Batch, corrupt: Batch, given: Sequence[object]) -> None:
    """Raise unless each position of one batch has its match in the other. Those `given` may know their tokens."""
    if clean.keys() != corrupt.keys():
        raise ValueError(f"clean and corrupt must have the same arguments; got {sorted(clean)} and {sorted(corrupt)}")
    batches = clean, corrupt
    if all(isinstance(batch.get("input_ids"), Tensor) and batch["input_ids"].ndim == 2 for batch in batches):
        (ours, our_padding), (theirs, their_padding) = map(_real_tokens, batches, given)
        if len(ours) != len(theirs):
            raise ValueError(f"clean has {len(ours)} samples and corrupt has {len(theirs)}: give a pair for each")
        for sample, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            if len(one) != len(other):
                raise ValueError(f"in sample {sample}, " * (len(ours) > 1) + misalignment(one, other))
        if our_padding != their_padding:
            raise ValueError("clean and corrupt are padded differently: pad them on one side, and to one length")
    for name, value in clean.items():
        if isinstance(value, Tensor) and value.shape != (shape := getattr(corrupt[name], "shape", ())):
            which = "the input" if name.isdigit() else name
            raise ValueError(
                f"clean and corrupt must have one shape, but {which} is {list(value.shape)} and {list(shape)}"
            )


def misalignment(clean: Sequence[str | int], corrupt: Sequence[str | int]) -> str:
    """Shows the first stretch that has more tokens in one prompt than in the other."""

    def spelled(tokens: Sequence[str | int]) -> str:
        return " ".join(map(repr, tokens[:_MOST_SHOWN])) + " ..." * (len(tokens) > _MOST_SHOWN) or "nothing"

    changes = SequenceMatcher(None, clean, corrupt).get_opcodes()
    _, start, stop, other_start, other_stop = next(span for span in changes if span[2] - span[1] != span[4] - span[3])
    return (
        f"the prompts do not line up: clean has {len(clean)} tokens and corrupt has {len(corrupt)}. At position "
        f"{start}, clean has {spelled(clean[start:stop])} and corrupt has {spelled(corrupt[other_start:other_stop])}. "
        "Choose words that have as many tokens as those they replace"
    )


def _real_tokens(batch: Batch, given: object) -> tuple[list[list[str | int]], list[list[bool]]]:
    """Each sample's tokens, or their ids, without padding; and which slots hold them."""
    ids = batch["input_ids"]
    real = source_positions(batch, ids.shape)
    slots = (torch.ones_like(ids, dtype=torch.bool) if real is None else real).tolist()
    rows = ids.tolist()
    encodings = getattr(given, "encodings", None) if isinstance(given, Mapping) else None
    if encodings and [encoding.ids for encoding in encodings] == rows:
        rows = [encoding.tokens for encoding in encodings]
    pairs = zip(rows, slots, strict=True)
    return [[token for token, kept in zip(*pair, strict=True) if kept] for pair in pairs], slots
