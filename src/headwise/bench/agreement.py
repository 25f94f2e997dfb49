"""Whether two models give their user the same results."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from headwise.running.predictions import Prediction

_Z = 1.96  # standard errors on each side of a 95% interval


class Agreement(NamedTuple):
    measure: str
    mean: float
    interval: tuple[float, float]
    least: float | None  # of the cosines
    examples: int  # embeddings or predictions: a tagger or language model makes one a token


def agreement_of(predictions: Iterable[tuple[Prediction, Prediction]]) -> Agreement | None:
    """From pairs of the stock prediction and ours. None for a model that neither chooses nor embeds, or gives NaN."""
    grades = []
    for expected, found in predictions:
        if expected.kind == "values" or expected.rows.isnan().any() or found.rows.isnan().any():
            return None
        if expected.kind == "embedding":
            grades.append(torch.cosine_similarity(expected.rows.cpu().double(), found.rows.cpu().double()))
        else:
            grades.append((expected.rows.argmax(-1) == found.rows.argmax(-1)).cpu())
    joined = torch.cat(grades)
    if not len(joined):
        return None
    return _cosine(joined) if joined.is_floating_point() else _share(joined)


def _cosine(cosines: Tensor) -> Agreement:
    mean, count = float(cosines.mean()), len(cosines)
    reach = _Z * float(cosines.std()) / math.sqrt(count) if count > 1 else math.inf
    interval = (max(mean - reach, -1.0), min(mean + reach, 1.0))
    return Agreement("cosine similarity", mean, interval, float(cosines.min()), count)


def _share(same: Tensor) -> Agreement:
    """Wilson's interval, which stays wide when a few predictions all agree."""
    hits, count = int(same.sum()), len(same)
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return Agreement("same prediction", hits / count, (max(centre - reach, 0.0), min(centre + reach, 1.0)), None, count)
