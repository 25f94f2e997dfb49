"""Draw a sample from the user's batches, hold part of it out, and batch it again without the padding."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from torch import Tensor

from headwise.compression.targets import COMPRESS_TOKENS, DEFAULT_TOKENS
from headwise.data.batching import SOURCES, Batch, Piece, batched
from headwise.models.gates import intercepting
from headwise.running.inputs import AnyBatch, checked_batches, main_input
from headwise.running.predictions import Predictor

_PARTS = 4  # rounds take turns with these, and the last repair uses all
BATCH_TOKENS = 512
_FEWEST_PIECES = 6
_FEWEST_EXAMPLES = 24
# A classifier makes one prediction however long its input, so by default it gets more. Accuracy needs most.
_FEWEST_PREDICTIONS, _FEWEST_FOR_A_BUDGET = 128, 384
_READ_AHEAD = 4  # budgets' worth read from a stream, to sample from


@dataclass(frozen=True)
class Calibration:
    parts: list[list[Batch]]
    held_out: list[Batch]  # the same as the one part, if there was too little to divide
    examples: int
    held_out_examples: int


@dataclass(frozen=True)
class Division:
    fitted: list[Batch]
    held_out: list[list[Batch]]  # each the same as those, if there was too little to divide
    pieces: list[Piece]  # all that were not held out
    typical: Batch  # one of the user's own, as it came
    examples: int  # in `fitted`
    held_out_examples: int


def calibrate(
    predictor: Predictor, batches: Iterable[AnyBatch], tokens: int | None, *, for_budget: bool = False
) -> Calibration:
    """The sample is seeded, so every process draws the same one. A quality budget gets more held out."""
    wanted = 0 if tokens else _FEWEST_FOR_A_BUDGET if for_budget else _FEWEST_PREDICTIONS
    tokens = tokens or DEFAULT_TOKENS
    drawn, fewest, _ = _draw(predictor, batches, tokens, wanted)
    drawn = _take(drawn, tokens, fewest)
    held = _boundary(drawn, round(len(drawn) / (3 if for_budget else 6)) or 1)
    count = max(1, min(_PARTS, len(drawn) - held, round(_PARTS * sum(piece.tokens for piece in drawn) / tokens)))
    groups = [drawn[:held] or drawn, *(drawn[held + part :: count] for part in range(count))]
    held_out, *parts = (joined(group, predictor) for group in groups)
    return Calibration(parts, held_out, _examples(drawn), _examples(drawn[:held]))


def divide(predictor: Predictor, batches: Iterable[AnyBatch], tokens: int | None, shares: Sequence[float]) -> Division:
    """Hold out up to these shares of the examples, and fit about `tokens` tokens of the rest."""
    wanted = 0 if tokens else _FEWEST_PREDICTIONS
    tokens = tokens or (DEFAULT_TOKENS if predictor.is_language_model else COMPRESS_TOKENS)
    rest, fewest, seen = _draw(predictor, batches, tokens, wanted)
    held, total = [], len(rest)
    for share in shares:
        most = len(_take(rest, round(3 * share * tokens), round(6 * share * fewest)))
        count = _boundary(rest, min(round(share * total) or 1, most))
        held.append(rest[:count])
        rest = rest[count:]
    fitted = _take(rest, tokens, min(fewest, _FEWEST_EXAMPLES * 2))
    # Among a few passages any search looks good, so the fitted ones stand beside them as wrong answers.
    passages = [piece for piece in fitted if SOURCES in piece.batch and piece.batch[SOURCES][0].role == "passage"]
    return Division(
        fitted=joined(fitted, predictor),
        held_out=[joined(part + passages if part else fitted, predictor) for part in held],
        pieces=rest,
        typical=sorted(seen, key=lambda batch: main_input(batch).numel())[len(seen) // 2],
        examples=_examples(fitted),
        held_out_examples=sum(map(_examples, held)) * all(held),
    )


def evaluation_batches(given: Iterable[AnyBatch] | None) -> list[Batch] | None:
    batches = None if given is None else list(checked_batches(given))
    if batches == []:
        raise ValueError("eval_batches is empty: give it examples, or leave it out")
    return batches


def joined(pieces: Sequence[Piece], predictor: Predictor, tokens: int = BATCH_TOKENS) -> list[Batch]:
    if isinstance(pieces[0], _Undivided):
        return [piece.batch for piece in pieces]
    pad = getattr(predictor.config, "pad_token_id", None)
    # Without a pad token, a decoder that classifies takes one text at a time.
    alone = pad is None and predictor.task == "sequence-classification"
    return list(batched(pieces, pad, tokens=0 if alone else tokens))


class _Undivided(Piece):
    """One of the user's batches, which could not be taken apart and so is not joined to others."""


def _draw(
    predictor: Predictor, batches: Iterable[AnyBatch], tokens: int, predictions: int
) -> tuple[list[Piece], int, list[Batch]]:
    """Shuffled pieces, the fewest examples that make so many predictions, and the batches that were read."""
    stream = checked_batches(batches)
    first = next(stream, None)
    if first is None:
        raise ValueError("there are no examples to prune with: batches is empty, or is an iterator that was used up")
    examples, positions, made = _size(predictor, first)
    fewest = max(_FEWEST_EXAMPLES, predictions * examples // max(made, 1))
    divisible = predictor.batch_first and examples == len(main_input(first)) and _is_divisible(first)
    seen: list[Batch] = []

    def pieces() -> Iterator[Piece]:
        for batch in chain([first], stream):
            seen.append(batch)
            if divisible:
                yield from _split(predictor, batch, positions)
            else:
                yield _whole(predictor, batch, first, examples, positions)

    drawn = list(pieces()) if isinstance(batches, Sequence) else _take(pieces(), _READ_AHEAD * tokens, fewest)
    if not drawn:
        raise ValueError(
            "there are no examples to prune with: attention_mask is 0 everywhere, and 1 marks a real token"
        )
    return _shuffled(drawn), fewest, seen


def _boundary(pieces: Sequence[Piece], start: int) -> int:
    """The first place from `start` that parts no group and leaves something after it, or else 0."""
    return next((place for place in range(start, len(pieces)) if not _are_grouped(*pieces[place - 1 : place + 1])), 0)


def _examples(pieces: Iterable[Piece]) -> int:
    return sum(piece.examples for piece in pieces)


def _shuffled(pieces: list[Piece]) -> list[Piece]:
    """The pieces of a group, such as a passage and its queries, stay side by side."""
    groups: dict[object, list[Piece]] = {}
    for place, piece in enumerate(pieces):
        groups.setdefault((place,) if piece.group is None else piece.group, []).append(piece)
    order = list(groups.values())
    random.Random(0).shuffle(order)
    return list(chain.from_iterable(order))


def _are_grouped(one: Piece, other: Piece) -> bool:
    return one.group is not None and one.group == other.group


def _size(predictor: Predictor, batch: Batch) -> tuple[int, int, int]:
    """The batch's examples, the positions of each, and its predictions. This also finds a bad batch early."""
    lengths: list[int] = []
    with intercepting(predictor.sites[0], lambda outputs: lengths.append(outputs.shape[-3])):
        prediction = predictor(predictor.prepare(batch))
    return len(prediction.real), max(lengths, default=1), len(prediction.rows)


def _take(pieces: Iterable[Piece], tokens: int, examples: int) -> list[Piece]:
    taken: list[Piece] = []
    for piece in pieces:
        if tokens <= 0 and examples <= 0 and len(taken) >= _FEWEST_PIECES and not _are_grouped(taken[-1], piece):
            break
        taken.append(piece)
        tokens, examples = tokens - piece.tokens, examples - piece.examples
    return taken


def _is_divisible(batch: Batch) -> bool:
    def has_a_row_each(name: str, value: object) -> bool:
        if not isinstance(value, Tensor):
            return name == SOURCES or value is None or isinstance(value, int | float | str)
        # A mask over queries and keys may have as many rows as there are examples by chance.
        shared = name.endswith(("mask", "bias")) and not name.endswith(("attention_mask", "padding_mask"))
        return not shared and value.shape[:1] == main_input(batch).shape[:1]

    return all(has_a_row_each(name, value) for name, value in batch.items())


def _whole(predictor: Predictor, batch: Batch, first: Batch, examples: int, positions: int) -> Piece:
    axis, shapes = int(not predictor.batch_first), (main_input(batch).shape, main_input(first).shape)
    size = shapes[0][axis] if shapes[1][axis : axis + 1] == (examples,) else examples
    return _Undivided(batch, size * positions, size)


def _split(predictor: Predictor, batch: Batch, positions: int) -> Iterator[Piece]:
    if not _is_divisible(batch):
        raise ValueError(f"every batch must be laid out like the first, with a row an example; got {sorted(batch)}")
    ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    for row in range(len(main_input(batch))):
        one = {
            name: value[row : row + 1] if name == SOURCES or isinstance(value, Tensor) else value
            for name, value in batch.items()
        }
        if not predictor.is_transformers or ids is None or (mask is not None and mask.shape != ids.shape):
            yield Piece(one, positions)
            continue
        if mask is None:
            yield Piece(one, ids.shape[1])
            continue
        real = mask[row].nonzero()[:, 0].tolist()
        if not real:
            continue
        targets = ("labels", "decoder_input_ids", "decoder_attention_mask") if predictor.has_decoder else ()
        ragged = [name for name in one if name not in targets and getattr(batch[name], "shape", None) == ids.shape]
        # Only a decoder's positions skip padding on the left.
        start = real[0] if predictor.is_decoder else 0
        one.update({name: one[name][:, start : real[-1] + 1] for name in ragged})
        if predictor.writes and "labels" in one and "decoder_input_ids" not in one:
            ragged.append("labels")
        yield Piece(one, len(real), ragged=tuple(ragged))
