"""Where the right passage comes in a model's ranking, and how alike it finds two texts."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from headwise.running.answers import Answer

Similarity = Callable[[Tensor, Tensor], Tensor]  # [Q, D] and [P, D] to [Q, P]

_QUERIES_AT_ONCE = 256


def cosines(queries: Tensor, passages: Tensor) -> Tensor:
    return nn.functional.normalize(queries, dim=-1) @ nn.functional.normalize(passages, dim=-1).T


def values_of(answers: Sequence[Answer]) -> Tensor:
    return torch.from_numpy(np.concatenate([answer.values for answer in answers])).double()


def grouped(answers: Sequence[Answer]) -> list[list[int]]:
    """The places of the answers that share a group. One with no group is alone."""
    groups = defaultdict(list)
    for place, answer in enumerate(answers):
        groups[(place,) if answer.source.group is None else answer.source.group].append(place)
    return list(groups.values())


def passage_ranks(answers: Sequence[Answer], similarity: Similarity) -> list[int]:
    """For each query whose passage is here, that passage's rank among all."""
    passages = [answer for answer in answers if answer.source.role == "passage"]
    places = {answer.source.group: place for place, answer in enumerate(passages)}
    queries = [answer for answer in answers if places.keys() & answer.source.relevant]
    return [
        _rank(scores, [places[group] for group in query.source.relevant if group in places])
        for query, scores in zip(queries, _scores(queries, passages, similarity), strict=True)
    ]


def neighbour_ranks(answers: Sequence[Answer], originals: Sequence[Answer], similarity: Similarity) -> list[int]:
    """For each distinct text, the rank among the others of the one that the original model finds nearest."""
    places = _distinct(answers)
    if len(places) < 2:
        return []
    ours, theirs = ([each[place] for place in places] for each in (answers, originals))
    ranks = []
    rows = zip(_scores(ours, ours, similarity), _scores(theirs, theirs, similarity), strict=True)
    for place, (scores, wanted) in enumerate(rows):
        scores[place] = wanted[place] = -np.inf
        ranks.append(_rank(scores, np.flatnonzero(wanted == wanted.max()).tolist()))
    return ranks


def candidate_ranks(answers: Sequence[Answer], originals: Sequence[Answer]) -> list[int]:
    """For each of a reranker's queries, the rank of its best relevant candidate, or else of the original's choice."""
    ranks = []
    for places in grouped(answers):
        scores, wanted = (values_of([each[place] for place in places])[:, 0].numpy() for each in (answers, originals))
        labels = [answers[place].source.score for place in places]
        right = np.flatnonzero(wanted == wanted.max() if None in labels else np.array(labels) > 0).tolist()
        if right and len(places) > 1:
            ranks.append(_rank(scores, right))
    return ranks


def pair_similarities(answers: Sequence[Answer], similarity: Similarity) -> list[tuple[float, float | None]]:
    """Each pair's similarity and its label. Texts that came alone are paired in an order that their contents fix."""
    if any(answer.source.role == "half" for answer in answers):
        pairs = [places for places in grouped(answers) if len(places) == 2]
    else:
        order = _distinct(answers)
        pairs = [order[place : place + 2] for place in range(0, len(order) - 1, 2)]
    return [
        (similarity(values_of([answers[one]]), values_of([answers[other]])).item(), answers[one].source.score)
        for one, other in pairs
    ]


def _distinct(answers: Sequence[Answer]) -> list[int]:
    return [place for _, place in sorted({answer.fingerprint: place for place, answer in enumerate(answers)}.items())]


def _scores(queries: Sequence[Answer], passages: Sequence[Answer], similarity: Similarity) -> Iterator[np.ndarray]:
    if queries:
        corpus = values_of(passages)
        for some in values_of(queries).split(_QUERIES_AT_ONCE):
            yield from similarity(some, corpus).numpy()


def _rank(scores: np.ndarray, right: list[int]) -> int:
    """From 1. A tie or a NaN counts against, so that a model which scores everything alike does not come first."""
    return 1 + int((~(np.delete(scores, right) < scores[right].max())).sum())
