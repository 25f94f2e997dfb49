"""Role labels: those that `find_roles` gave, or the plain ones that a single map shows."""

from typing import Any, NamedTuple

import numpy as np

from headwise.models.names import Head, parse_head
from headwise.viewer.axes import Axis, Picture

_MEANINGS = {
    "previous": "attends to the previous token",
    "next": "attends to the next token",
    "self": "attends to its own token",
    "first": "attends to the first token",
    "adjacent": "attends to the eight patches around its own",
}
_MARGIN = 0.4  # of the way from chance to 1. One input is little evidence, so this is stricter than find_roles
_FEWEST_TOKENS = 4


class Role(NamedTuple):
    meaning: str
    score: float
    chance: float
    held: bool


def measure(weights: np.ndarray, axis: Axis | None) -> tuple[dict[str, float], dict[str, Role]]:
    """A map's mean entropy; and if its queries are its keys, along `axis`, its mean distance and positional roles."""
    weights = weights.astype(np.float32, copy=False)
    live = np.count_nonzero(weights, axis=1) > 0
    rows = max(int(live.sum()), 1)
    measures = {"entropy": _total_entropy(weights) / rows}
    if axis is None:
        return measures, {}
    distances = _distances(len(weights), axis.picture)
    measures["distance"] = float(np.einsum("qk,qk->q", weights, distances).sum()) / rows
    if len(weights) < _FEWEST_TOKENS or not np.isfinite(measures["entropy"]):
        return measures, {}

    # Chance is an even spread over the keys in reach. The first query is left out: a causal one has no choice.
    queries = np.flatnonzero(live[1:]) + 1
    reach = np.full_like(queries, len(weights)) if np.triu(weights, 1).any() else queries + 1
    targets = {"self": queries, "first": 0 * queries} | (
        {} if axis.picture else {"previous": queries - 1, "next": queries + 1}
    )
    found = {
        name: (weights[queries[within], keys[within]].mean(), (1 / reach[within]).mean())
        for name, keys in targets.items()
        if (within := keys < reach).any()
    }
    if axis.picture and (around := (distances > 0) & (distances < 1.5)).any():
        patches = len(weights) - axis.picture.first
        found["adjacent"] = weights[around].sum() / patches, around.sum() / patches / len(weights)
    return measures, {
        name: Role(_MEANINGS[name], float(score), float(chance), bool(score > chance + _MARGIN * (1 - chance)))
        for name, (score, chance) in sorted(found.items(), key=lambda item: -item[1][0])
    }


def _total_entropy(weights: np.ndarray) -> float:
    logs = np.maximum(weights, np.finfo(np.float32).tiny)
    return abs(float(np.einsum("qk,qk->q", weights, np.log(logs, out=logs)).sum()))


def _distances(length: int, picture: Picture | None) -> np.ndarray:
    """In tokens, or in patches across an image, whose leading tokens are at no distance from anything."""
    if picture is None:
        positions = np.arange(length, dtype=np.float32)
        return np.abs(positions[:, None] - positions)
    rows, columns = np.divmod(np.arange(length - picture.first, dtype=np.float32), picture.columns)
    return np.pad(np.hypot(rows[:, None] - rows, columns[:, None] - columns), (picture.first, 0))


def read_roles(roles: Any) -> dict[Head, dict[str, Role]]:
    """From what `find_roles` returns. A head's most telling label comes first."""
    if not hasattr(roles, "baselines"):
        raise TypeError(f"roles must be True, False or what find_roles returns, not {roles!r:.60}")
    from headwise.analysis.roles.result import figure_of, meaning

    # Of a treebank's dozens of relations, keep those that some head is labelled with.
    earned = {label for labels in roles.labels.values() for label in labels}
    found = {}
    for head, scores in roles.heads.items():
        labels = roles.labels[head]
        others = [
            name for name in scores if name in earned or (":" not in name and name not in ("entropy", "distance"))
        ]
        found[parse_head(head)] = {
            name: Role(
                meaning(name) + f", scored by mean {figure}" * (figure != name),
                scores[figure],
                roles.baselines[head][figure],
                name in labels,
            )
            for name in [*labels, *others]
            for figure in [figure_of(name)]
        }
    return found
