"""Role labels: those that `find_roles` gave, or the plain ones that a single map shows."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from headwise.analysis.roles.detectors import OF_PATCHES, POSITIONAL, Detector, gain
from headwise.analysis.roles.result import Roles, figure_of, meaning
from headwise.models.names import Head, parse_head
from headwise.viewer.axes import Axis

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
    grid = axis.picture and (axis.picture.first, axis.picture.columns)
    distances, targets = _layout(len(weights), grid)
    measures["distance"] = float(np.einsum("qk,qk->q", weights, distances).sum()) / rows
    if len(weights) < _FEWEST_TOKENS or not np.isfinite(measures["entropy"]):
        return measures, {}

    # The baseline is uniform attention over the keys that each query may see.
    reach = np.full(len(weights), len(weights)) if np.triu(weights, 1).any() else np.arange(1, len(weights) + 1)
    roles = {}
    for detector, (queries, keys) in targets.items():
        if count := len(np.unique(queries[live[queries]])):
            score = weights[queries, keys].sum(dtype=np.float64) / count
            chance = (live[queries] * (keys < reach[queries]) / reach[queries]).sum() / count
            held = bool(gain(score, chance) > _MARGIN)
            roles[detector.name] = Role(detector.description, float(score), float(chance), held)
    return measures, dict(sorted(roles.items(), key=lambda item: -item[1].score))


def _total_entropy(weights: np.ndarray) -> float:
    logs = np.maximum(weights, np.finfo(np.float32).tiny)
    return abs(float(np.einsum("qk,qk->q", weights, np.log(logs, out=logs)).sum()))


@lru_cache(maxsize=2)
def _layout(length: int, grid: tuple[int, int] | None) -> tuple[np.ndarray, dict[Detector, tuple[np.ndarray, ...]]]:
    """The distance of each pair of positions, and the pairs that are each role's targets.

    An image's `grid` is its first patch and its columns. Its leading tokens are at no distance from anything.
    """
    facts = {"position": np.arange(length, dtype=np.float32)}
    if grid is None:
        distances = np.abs(facts["position"][:, None] - facts["position"])
    else:
        rows, columns = facts["row"], facts["column"] = np.divmod(facts["position"] - grid[0], grid[1])
        distances = np.hypot(rows[:, None] - rows, columns[:, None] - columns) * np.outer(rows >= 0, rows >= 0)
    queries = {name: fact[:, None] for name, fact in facts.items()}
    return distances, {role: role.targets(queries, facts).nonzero() for role in (OF_PATCHES if grid else POSITIONAL)}


def read_roles(roles: Roles) -> dict[Head, dict[str, Role]]:
    """From what `find_roles` returns. A head's most telling label comes first."""
    if not hasattr(roles, "baselines"):
        raise TypeError(f"roles must be True, False or what find_roles returns, not {roles!r:.60}")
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
