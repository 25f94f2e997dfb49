"""The roles. Each is a set of target keys for each query, and a head's score is the weight that it puts on them.

They are written with operators alone, as the viewer applies them to NumPy arrays without importing torch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Array = Any  # torch's or NumPy's
# Facts about tokens, as integers; -1 is "none". A query's are [..., Q, 1] and a key's [..., 1, K].
Facts = dict[str, Array]
Pairs = Callable[[Facts, Facts], Array]


class Detector(NamedTuple):
    name: str
    description: str
    targets: Pairs
    # The pairs that might have been targets. With it, the baseline is matched for distance.
    rivals: Pairs | None = None
    crosses: bool = False  # has a meaning in cross attention
    margin: float = 0.25  # a label needs this share of the way from the baseline to 1 ...
    ratio: float = 1.0  # ... and this multiple of the baseline


def gain(score: Array, baseline: Array) -> Array:
    """The share of the way from the baseline to 1."""
    return (score - baseline) / (1 - baseline).clip(min=0.01)


def _other_content(q: Facts, k: Facts) -> Array:
    return (q["content"] >= 0) & (k["content"] >= 0) & (q["content"] != k["content"])


def _similar(q: Facts, k: Facts) -> Array:
    return _other_content(q, k) & ((k["content"] == q["nearest"]) | (k["content"] == q["second_nearest"]))


def _other_parts(q: Facts, k: Facts) -> Array:
    return _other_content(q, k) & (q["part"] != k["part"])


def _in_first_copy(step: int) -> Pairs:
    return lambda q, k: (q["copy"] == 1) & (k["copy"] == 0) & (k["item"] == q["item"] + step)


def _around(q: Facts, k: Facts) -> Array:
    rows, columns = abs(q["row"] - k["row"]), abs(q["column"] - k["column"])
    return (q["row"] >= 0) & (k["row"] >= 0) & (rows <= 1) & (columns <= 1) & (rows + columns > 0)


def _at_offset(step: int) -> Pairs:
    return lambda q, k: k["position"] == q["position"] + step


SELF = Detector("self", "attends to its own token", _at_offset(0))
FIRST = Detector(
    "first", "attends to the first token", lambda q, k: (k["position"] == 0) & (q["position"] > 0), crosses=True
)
POSITIONAL = (
    Detector("previous", "attends to the previous token", _at_offset(-1)),
    Detector("next", "attends to the next token", _at_offset(1)),
    SELF,
    FIRST,
)
OF_PATCHES = (SELF, FIRST, Detector("adjacent", "attends to the eight patches around its own", _around))
DELIMITER = Detector(
    "delimiter",
    "attends to separators and punctuation",
    lambda q, k: (k["delimiter"] == 1) & (q["delimiter"] != 1),
    crosses=True,
)
COPYING = (
    Detector("duplicate", "attends to an earlier copy of its token", _in_first_copy(0)),
    Detector("induction", "attends to the token after an earlier copy of its token", _in_first_copy(1)),
)
RETRIEVAL = Detector(
    "retrieval", "attends to the token after a copy of its token that lies far back", _in_first_copy(1)
)
SEMANTIC = Detector(
    "semantic", "attends to other words of similar meaning (a proxy)", _similar, _other_content, margin=0.03, ratio=2.0
)
TOPICAL = Detector(
    "topical",
    "attends to content words of the same passage (a proxy)",
    lambda q, k: _other_parts(q, k) & (q["passage"] == k["passage"]),
    _other_parts,
    margin=0.03,
    ratio=1.5,
)

# Heads attend to these when they have nothing to do (attention sinks), so these labels are listed last.
RESTING = ("first", "delimiter")

DESCRIPTIONS = {
    **{
        detector.name: detector.description
        for detector in (*POSITIONAL, DELIMITER, *COPYING, RETRIEVAL, SEMANTIC, TOPICAL)
    },
    "local": "attends at short range",
    "distant": "attends at long range",
}
