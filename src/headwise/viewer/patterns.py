"""Role labels: those that `find_roles` gave, or the plain ones that a single map shows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from headwise.viewer.names import Place, place_of

_OFFSETS = {"previous": (-1, "the previous token"), "next": (1, "the next token"), "self": (0, "its own token")}
_MARGIN = 0.4  # of the way from chance to 1. One input is little evidence, so this is stricter than find_roles
_FEWEST_TOKENS = 4


class Role(NamedTuple):
    meaning: str
    score: float | None = None
    chance: float | None = None
    held: bool = True


def measure(weights: np.ndarray, in_sequence: bool) -> tuple[dict[str, float], dict[str, Role]]:
    """A map's mean entropy and distance, and its positional roles. `in_sequence`: query i is key i, in a line."""
    weights = weights.astype(np.float32)
    live = weights.any(axis=1)
    rows = max(int(live.sum()), 1)
    logs = np.log(np.maximum(weights, np.finfo(np.float32).tiny))
    measures = {"entropy": abs(float(np.einsum("qk,qk->", weights, logs))) / rows}
    if not in_sequence:
        return measures, {}
    positions = np.arange(len(weights), dtype=np.float32)
    measures["distance"] = float(np.einsum("qk,qk->", weights, np.abs(positions[:, None] - positions))) / rows
    if len(weights) < _FEWEST_TOKENS or not np.isfinite(measures["entropy"]):
        return measures, {}

    # Chance is an even spread over the keys in reach. The first query is left out: a causal one has no choice.
    is_causal = not np.triu(weights, 1).any()
    queries = np.flatnonzero(live[1:]) + 1
    roles = {}
    targets = {name: (queries + step, words) for name, (step, words) in _OFFSETS.items()}
    for name, (keys, words) in {**targets, "first": (0 * queries, "the first token")}.items():
        reach = queries + 1 if is_causal else np.full_like(queries, len(weights))
        if (within := keys < reach).any():
            score, chance = float(weights[queries[within], keys[within]].mean()), float((1 / reach[within]).mean())
            roles[name] = Role(f"attends to {words}", score, chance, score > chance + _MARGIN * (1 - chance))
    return measures, dict(sorted(roles.items(), key=lambda item: -(item[1].score or 0)))


def read_roles(roles: Any) -> dict[Place, dict[str, Role]]:
    """From what `find_roles` returns, or from {head: label or labels}. A head's most telling label comes first."""
    if isinstance(roles, Mapping):
        return {
            place_of(head): {str(label): Role("") for label in ([labels] if isinstance(labels, str) else labels)}
            for head, labels in roles.items()
        }
    if not hasattr(roles, "baselines"):
        raise TypeError(f"roles must be what find_roles returns, a dict of labels by head, or False, not {roles!r:.60}")
    from headwise.analysis.roles.result import figure_of, meaning

    # Of a treebank's dozens of relations, keep those that some head is labelled with.
    earned = {label for labels in roles.labels.values() for label in labels}
    found = {}
    for head, scores in roles.heads.items():
        labels = roles.labels[head]
        others = [
            name for name in scores if name in earned or (":" not in name and name not in ("entropy", "distance"))
        ]
        found[place_of(head)] = {
            name: Role(meaning(name), scores[figure_of(name)], roles.baselines[head][figure_of(name)], name in labels)
            for name in [*labels, *others]
        }
    return found
