"""Top-k, top-p and min-p over one text's scores, with no sort of the whole vocabulary.

Each takes float32 scores whose highest is finite.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Places = NDArray[np.intp]

_FOLDS = 32


class Kept(NamedTuple):
    places: Places  # in order
    tie: np.float32 | None = None  # a score that several have, of which only some should have stayed


def top_k(scores: Floats, k: int) -> Kept:
    """Whatever ties with the kth stays too."""
    if k >= len(scores):
        return Kept(np.arange(len(scores)))
    columns = len(scores) // _FOLDS
    if columns < 4 * k:
        return Kept((scores >= _kth_highest(scores, k)).nonzero()[0])
    # At least k scores reach the kth highest of the columns' maxima, and seldom many more.
    maxima = scores[: _FOLDS * columns].reshape(_FOLDS, columns).max(0)
    places = (scores >= _kth_highest(maxima, k)).nonzero()[0]
    return Kept(places[scores[places] >= _kth_highest(scores[places], k)])


@np.errstate(all="ignore")
def top_p(scores: Floats, p: float, least: int) -> Kept:
    """The lowest go while their total chance is at most 1 - p."""
    weights = weights_of(scores)
    allowance = (1 - p) * float(weights.sum())
    # Lighter ones cannot use up the allowance even together, so only these are sorted.
    places = (weights >= allowance / len(scores)).nonzero()[0]
    if len(places) < least:
        places = np.arange(len(scores))
    heavy = scores[places]
    ascending = np.sort(heavy)
    totals = weights_of(ascending).cumsum(dtype=np.float64)
    weights[places] = 0
    going = int(totals.searchsorted(allowance - float(weights.sum()), "right"))
    going = max(0, min(going, len(places) - least))
    lowest = ascending[going]
    return Kept(places[heavy >= lowest], lowest if going and ascending[going - 1] == lowest else None)


@np.errstate(all="ignore")
def min_p(scores: Floats, share: float) -> Kept:
    """Those with at least this share of the likeliest one's chance."""
    return Kept((weights_of(scores) >= share).nonzero()[0])


def weights_of(scores: Floats) -> Floats:
    """In proportion to the chances, with 1 for the likeliest."""
    return np.exp(scores - scores[scores.argmax()])


def _kth_highest(scores: Floats, k: int) -> np.float32:
    return np.partition(scores, -k)[-k]
