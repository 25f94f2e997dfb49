"""Perplexity and long-range recall, since the first hides the loss of the second."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from headwise.compression.caches.contexts import Context
from headwise.compression.caches.report import Recall
from headwise.running import formulas
from headwise.running.figures import Figure
from headwise.running.judge import paired_figure
from headwise.support.progress import Progress

_CHUNK = 256  # tokens whose logits are in memory at once
_BANDS = 4  # of distances


class Outcome(NamedTuple):
    """Of one context."""

    loss: float  # summed over its prose
    recalled: list[bool]  # for each question, whether greedy search gives the whole answer


def outcomes_of(model: Any, contexts: Sequence[Context], progress: Progress) -> list[Outcome]:
    return [_outcome(model, context) for context in progress.track(contexts, "measuring: text")]


def _outcome(model: Any, context: Context) -> Outcome:
    ids = torch.tensor(context.tokens, device=model.device)
    losses, hits, cache = [0.0], [False], None
    for given, following in zip(ids[:-1].split(_CHUNK), ids[1:].split(_CHUNK), strict=True):
        output = model(input_ids=given[None], cache=cache, use_cache=True, return_dict=True)
        logits, cache = output.logits[0].float(), output.cache
        following = following.to(logits.device)
        losses += nn.functional.cross_entropy(logits, following, reduction="none").tolist()
        hits += (logits.argmax(1) == following).tolist()
    recalled = [all(hits[place] for place in question.answer) for question in context.questions]
    return Outcome(sum(losses[place] for place in context.prose), recalled)


def perplexity(contexts: Sequence[Context], before: Sequence[Outcome], after: Sequence[Outcome]) -> Figure:
    rows = (
        [(outcome.loss, len(context.prose)) for context, outcome in zip(contexts, each, strict=True)]
        for each in (before, after)
    )
    return paired_figure("perplexity", formulas.mean, next(rows), next(rows))


def recalls(contexts: Sequence[Context], before: Sequence[Outcome], after: Sequence[Outcome]) -> list[Recall]:
    """At all distances, and then in each band of them. A context's facts err together, so it is one example."""
    distances = [question.distance for context in contexts for question in context.questions]
    nearest, beyond = min(distances), max(distances) + 1
    edges = [nearest + (beyond - nearest) * band // _BANDS for band in range(_BANDS + 1)]
    found = []
    for band in [range(nearest, beyond), *(range(*pair) for pair in pairwise(edges))]:
        first, second = (_counts(contexts, each, band) for each in (before, after))
        if first:
            figure = paired_figure("recall", formulas.share, first, second)
            found.append(Recall(band[0], band[-1], sum(asked for _, asked in first), figure))
    return found


def _counts(contexts: Sequence[Context], outcomes: Sequence[Outcome], band: range) -> list[tuple[int, int]]:
    """The facts recalled and those asked for, in each context that has any at these distances."""
    answers = (
        [hit for question, hit in zip(context.questions, outcome.recalled, strict=True) if question.distance in band]
        for context, outcome in zip(contexts, outcomes, strict=True)
    )
    return [(sum(hits), len(hits)) for hits in answers if hits]
