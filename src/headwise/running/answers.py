"""What a model made of each example, small enough to keep and to send to another process."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwise.data.batching import SOURCES, Batch, Source
from headwise.running.predictions import Prediction
from headwise.running.spans import Span, best_spans

_TOP_CLASSES = 8  # of the original's logits are remembered


class Reference(NamedTuple):
    """What is kept of the original model's prediction for a batch."""

    rows: Tensor
    classes: Tensor | None  # which logits the rows hold

    @classmethod
    def of(cls, prediction: Prediction) -> "Reference":
        if prediction.kind != "logits":
            return cls(prediction.rows, None)
        return cls(*prediction.rows.topk(min(_TOP_CLASSES, prediction.rows.shape[1])))


class Answer(NamedTuple):
    """Each array has a row for each of the example's predictions."""

    source: Source
    fingerprint: int
    harms: np.ndarray  # the mean squared change from the original's numbers
    targets: np.ndarray | None = None
    chosen: np.ndarray | None = None  # the likeliest class; -1 where the logits hold a NaN
    losses: np.ndarray | None = None
    values: np.ndarray | None = None  # an embedding at its own length, or an example's scores
    moments: np.ndarray | None = None  # the mean of a row of values, and of their squares
    span: Span | None = None
    written: Sequence[int] = ()  # the tokens that an encoder-decoder generated


def answers_of(
    prediction: Prediction, batch: Batch, reference: Reference, *, finds_spans: bool, written: Sequence[list[int]] = ()
) -> list[Answer]:
    rows, counts = prediction.rows, prediction.real.sum(1).tolist()
    parts = {"targets": prediction.targets}
    if reference.classes is not None:
        change = rows.gather(1, reference.classes) - reference.rows
        top, chosen = rows.max(-1)
        parts["harms"] = (change - change.mean(-1, keepdim=True)).square().mean(-1)
        parts["chosen"] = chosen.masked_fill(top.isnan(), -1)
        parts["losses"] = None if prediction.targets is None else prediction.label_losses()
        parts["values"] = rows[:, 1:] - rows[:, :1] if rows.shape[1] == 2 else None
    else:
        wide = rows.cpu().double()
        parts["harms"] = (rows - reference.rows).square().mean(-1)
        parts["moments"] = torch.stack([wide.mean(-1), wide.square().mean(-1)], 1)
        if prediction.real.shape[1] == 1:
            parts["values"] = rows if prediction.lengths is None else rows * prediction.lengths
        else:
            parts["targets"] = None  # no measure reads values that come a token at a time
    ends = np.cumsum(counts)[:-1]
    split = {name: np.split(part.cpu().numpy(), ends) for name, part in parts.items() if part is not None}
    sources = batch.get(SOURCES) or [Source()] * len(counts)
    spans = best_spans(prediction, batch, sources) if finds_spans else [None] * len(counts)
    tokens = written or [[]] * len(counts)
    return [
        Answer(
            source,
            fingerprint,
            span=span,
            written=tokens[place],
            **{name: part[place] for name, part in split.items()},
        )
        for place, (source, fingerprint, span) in enumerate(zip(sources, prediction.seeds.tolist(), spans, strict=True))
        if counts[place]
    ]


def mean_harm(answers: Sequence[Answer], *, by_loss: bool) -> float:
    """A smooth figure for which lower is better: `by_loss`, the labels' loss if there are any; or else the harm."""
    parts = [answer.losses if by_loss and answer.losses is not None else answer.harms for answer in answers]
    return np.concatenate(parts).mean(dtype=float).item()
