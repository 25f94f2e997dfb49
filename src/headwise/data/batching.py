"""The one way to join examples into batches."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headwise.models.adapters.sentence import SETTINGS

IGNORED = -100  # the label that transformers' losses skip

SOURCES = "_sources"  # in a batch that was made from a file, a list with a Source a row. No model is given it.

Batch = dict[str, Any]


class Source(NamedTuple):
    """What the measures need to know of a row, beyond its tensors."""

    # The rows of a group are judged together: a passage and its queries, the halves of a scored pair, a reranker's
    # candidates for one query, or the windows of one question.
    group: int | None = None
    role: Literal["query", "passage", "half", "candidate"] | None = None
    relevant: tuple[int, ...] = ()  # the groups of a query's passages
    score: float | None = None  # a pair's, or a candidate's relevance
    word_starts: tuple[int, ...] = ()  # the tokens whose tags count
    context: str = ""
    offsets: tuple[tuple[int, int] | None, ...] = ()  # each token's characters in the context
    answers: tuple[str, ...] | None = None  # empty if the context does not answer the question
    may_abstain: bool = False
    reference: str | None = None  # the transcript, translation or other text that the model should write
    is_translation: bool = False
    first_token: int | None = None  # that the model must write, as it names the language to write in


class Piece(NamedTuple):
    """A batch of one example, or a larger one that cannot be divided."""

    batch: Batch
    tokens: int
    examples: int = 1
    ragged: tuple[str, ...] = ()  # the tensors that can be padded to join others

    @property
    def form(self) -> str:
        """Equal for pieces that can share a batch."""
        free = (*self.ragged, SOURCES)
        shapes = {name: getattr(value, "shape", value) for name, value in self.batch.items() if name not in free}
        return repr((sorted(self.ragged), sorted(shapes.items()), SOURCES in self.batch))

    @property
    def group(self) -> int | None:
        return self.batch[SOURCES][0].group if SOURCES in self.batch else None


def piece_of(row: Mapping[str, list[int] | int], source: Source | None = None, *, pads: bool = True) -> Piece:
    """One tokenised text. Without `pads`, it is batched only with texts of its own length."""
    batch: Batch = {
        name: torch.tensor([value], dtype=torch.int64) for name, value in row.items() if name not in SETTINGS
    }
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    ragged = tuple(name for name, value in batch.items() if pads and value.ndim == 2)
    batch |= {name: row[name] for name in SETTINGS if name in row}  # only pieces that agree on these share a batch
    return Piece(batch if source is None else {**batch, SOURCES: [source]}, batch["input_ids"].shape[1], ragged=ragged)


def padded(rows: Iterable[Mapping[str, list[int]]], pad: int | None = None) -> Batch:
    """Tokenised texts as one batch, in their order."""
    return stack([piece_of(row) for row in rows], pad)


def batched(
    pieces: Iterable[Piece], pad: int | None = None, *, examples: float = math.inf, tokens: float = math.inf
) -> Iterator[Batch]:
    """Shortest first, in batches of at most so many examples and padded tokens. A longer piece goes alone."""
    if examples < 1:
        raise ValueError(f"the batch size must be at least 1; got {examples}")
    for _, alike in groupby(sorted(pieces, key=lambda piece: (piece.form, piece.tokens)), lambda piece: piece.form):
        group: list[Piece] = []
        for piece in alike:
            if group and (len(group) >= examples or (len(group) + 1) * piece.tokens > tokens):
                yield stack(group, pad)
                group = []
            group.append(piece)
        yield stack(group, pad)


def stack(pieces: Sequence[Piece], pad: int | None = None) -> Batch:
    """Padded on the right whatever the tokenizer prefers: positions then start at 0, and no pad token is needed."""
    batch = dict(pieces[0].batch)
    for name in batch:
        values = [piece.batch[name] for piece in pieces]
        if name in pieces[0].ragged:
            filler = {"input_ids": pad or 0, "labels": IGNORED}.get(name, 0)
            batch[name] = pad_sequence([value[0] for value in values], batch_first=True, padding_value=filler)
        elif isinstance(values[0], Tensor):
            batch[name] = torch.cat(values)
        elif name == SOURCES:
            batch[name] = [source for value in values for source in value]
    return batch
