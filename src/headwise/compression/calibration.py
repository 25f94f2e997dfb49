"""Draw a sample from the user's batches, hold part of it out, and batch it again without the padding."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from torch import Tensor

from headwise.compression.options import COMPRESS_TOKENS, DEFAULT_TOKENS
from headwise.data.batching import SOURCES, Batch, Piece, batched
from headwise.models.edits import Edit
from headwise.models.gates import intercept
from headwise.models.tasks import medium_of
from headwise.running.inputs import AnyBatch, checked_batches, identities, main_input
from headwise.running.predictions import Predictor

BATCH_TOKENS = 512
_FEWEST_PIECES = 6
_FEWEST_EXAMPLES = 24
_FEWEST_PREDICTIONS = 128  # a classifier makes one however long its input, so by default it gets more tokens
_VALIDATION_EVERY = 8
_READ_AHEAD = 4  # times `tokens` are read from a stream, to sample from


@dataclass(frozen=True)
class Split:
    fitted: list[Batch]
    validation: list[Batch]  # these choose each regression's ridge
    held_out: list[list[Batch]]  # a part for each share; the fitted batches, if there was too little to divide
    pieces: list[Piece]  # all that were not held out
    typical: Batch  # the batch to time
    used: list[Piece]  # in `fitted` and `validation`
    held: list[list[Piece]]  # in each part of `held_out`

    @property
    def sample(self) -> list[Piece]:
        return list(chain(self.used, *self.held))

    @property
    def examples(self) -> int:
        return _examples(self.sample)

    @property
    def held_out_examples(self) -> int:
        return sum(map(_examples, self.held)) * all(self.held)


def split(
    predictor: Predictor, batches: Iterable[AnyBatch], tokens: int | None, shares: Sequence[float], *, heads_only: bool
) -> Split:
    """Hold out up to these shares of the examples, and fit about `tokens` tokens of the rest.

    The sample is seeded, so every process draws the same one.
    """
    wanted = 0 if tokens else _FEWEST_PREDICTIONS
    tokens = tokens or (DEFAULT_TOKENS if heads_only or predictor.is_language_model else COMPRESS_TOKENS)
    rest, fewest, seen = _draw(predictor, batches, tokens, wanted)
    held, total = [], len(rest)
    for share in shares:
        most = len(_take(rest, round(3 * share * tokens), round(6 * share * fewest)))
        count = _boundary(rest, min(round(share * total) or 1, most))
        held.append(rest[:count])
        rest = rest[count:]
    # The repair holds every sublayer's stream for every token, so with feed-forward layers it affords fewer examples.
    fewest = fewest if heads_only else min(fewest, 2 * _FEWEST_EXAMPLES)
    used = _take(rest, tokens, _FEWEST_EXAMPLES if predictor.gives_text else fewest)
    validated = math.ceil((len(used) - 1) / _VALIDATION_EVERY)
    if heads_only:
        # Losing an eighth of the sample harms this fit. Spare examples validate instead, or else held-out ones.
        spare = rest[len(used) :]
        if len(spare) >= validated:
            used = spare[:validated] + used
        elif taken := len(held[0]) > 1 and _boundary(held[0], min(validated, len(held[0]) // 2)):
            used, held[0], validated = held[0][:taken] + used, held[0][taken:], taken
    fitted = joined(used[validated:], predictor)
    # Among a few passages any search looks good, so the fitted ones stand beside them as wrong answers.
    passages = [piece for piece in used if SOURCES in piece.batch and piece.batch[SOURCES][0].role == "passage"]
    # An accelerated model gains by skipping padding, so it is timed on one of the user's own batches.
    timed = sorted(fitted if heads_only else seen, key=lambda batch: main_input(batch).numel())
    return Split(
        fitted=fitted,
        validation=joined(used[:validated], predictor) if validated else [],
        held_out=[joined(part + passages, predictor) if part else fitted for part in held],
        pieces=rest,
        typical=timed[len(timed) // 2],
        used=used,
        held=held,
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


def identities_of(pieces: Iterable[Piece], predictor: Predictor) -> list[bytes]:
    return [
        each for piece in pieces for each in identities(piece.batch, piece.examples, batch_first=predictor.batch_first)
    ]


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
    made = examples if predictor.gives_text else made  # a text's errors come together, so it counts as one prediction
    fewest = max(_FEWEST_EXAMPLES, predictions * examples // max(made, 1))
    divisible = predictor.batch_first and examples == len(main_input(first)) and _is_divisible(first)
    is_sound = medium_of(predictor.model) == "sound"
    seen: list[Batch] = []

    def pieces() -> Iterator[Piece]:
        for batch in chain([first], stream):
            seen.append(batch)
            if divisible:
                # Clips differ in length, and their positions with it.
                size = main_input(batch)[0].numel() / main_input(first)[0].numel() if is_sound else 1
                yield from _split(predictor, batch, math.ceil(positions * size))
            else:
                yield _whole(predictor, batch, first, examples, positions)

    drawn = list(pieces()) if isinstance(batches, Sequence) else _take(pieces(), _READ_AHEAD * tokens, fewest)
    if not drawn:
        raise ValueError(
            "there are no examples to prune with: attention_mask is 0 everywhere, and 1 marks a real token"
        )
    return _shuffled(drawn, predictor), fewest, seen


def _boundary(pieces: Sequence[Piece], start: int) -> int:
    """The first index from `start` at which to split without dividing a group or leaving nothing; or else 0."""
    return next((place for place in range(start, len(pieces)) if not _are_grouped(*pieces[place - 1 : place + 1])), 0)


def _examples(pieces: Iterable[Piece]) -> int:
    return sum(piece.examples for piece in pieces)


def _shuffled(pieces: list[Piece], predictor: Predictor) -> list[Piece]:
    """The pieces of a group, such as a passage and its queries, stay side by side.

    A repeated example is kept once, so that it cannot be both fitted and held out.
    """
    groups: dict[object, list[Piece]] = {}
    for place, piece in enumerate(pieces):
        groups.setdefault((place,) if piece.group is None else piece.group, []).append(piece)
    order = list(groups.values())
    random.Random(0).shuffle(order)
    distinct = {frozenset(identities_of(group, predictor)): group for group in order}
    return list(chain.from_iterable(distinct.values()))


def _are_grouped(one: Piece, other: Piece) -> bool:
    return one.group is not None and one.group == other.group


def _size(predictor: Predictor, batch: Batch) -> tuple[int, int, int]:
    """The batch's examples, the positions of each, and its predictions. This also finds a bad batch early."""
    lengths: list[int] = []
    with Edit() as edit:
        intercept(edit, predictor.sites[0], lambda outputs: lengths.append(outputs.shape[-3]))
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


def spread(batches: Sequence[Batch], count: int = 4) -> Sequence[Batch]:
    """A few from all parts of them, which are enough to see how large the activations are."""
    return batches[:: math.ceil(len(batches) / count)]
