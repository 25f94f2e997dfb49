"""Everything that a page or a figure shows, checked and free of padding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from headwise.models.names import Head, Heads, choose_heads, is_vision_stack, stack_kind
from headwise.viewer.arrays import Array, to_numpy
from headwise.viewer.axes import Axis, Sequences
from headwise.viewer.patterns import Role, measure
from headwise.viewer.scores import Scores

MOST_WEIGHTS = 50_000_000
DIGITS = 4  # of each weight, after the point
NOT_A_NUMBER = 0xFFFF
NEGATIVE = 0x8000  # the bit of a step's sign
MEAN = -1  # as the index of a head: the mean over its layer
_ROUNDING = 0.01  # how far past 1 a half-precision weight can land


@dataclass(frozen=True)
class Map:
    """One head on one sample."""

    head: Head
    steps: np.ndarray  # [Q, K] weights, as a sign and whole steps of the last digit
    queries: Axis
    keys: Axis
    measures: dict[str, float]
    patterns: dict[str, Role]

    def weights(self) -> np.ndarray:
        sizes = (self.steps & (NEGATIVE - 1)) / np.float32(10**DIGITS)
        return np.where(self.steps == NOT_A_NUMBER, np.nan, np.where(self.steps & NEGATIVE, -sizes, sizes))


@dataclass
class Scene:
    samples: list[list[Map]]
    title: str
    roles: dict[Head, dict[str, Role]]  # measured on more than these samples
    notes: list[str]
    # These have defaults, which older pickles rely on.
    scores: Scores | None = None
    removed: Sequence[Head] = ()
    predictions: Sequence[str] = ()  # one a sample
    whole_cache: Sequence[Head] = ()  # the heads that have one, in a model where others are short

    @property
    def is_signed(self) -> bool:
        """Whether the maps are differences of weights. Those have no measures."""
        return not self.samples[0][0].measures

    def roles_of(self, shown: Map) -> dict[str, Role]:
        return self.roles.get(shown.head, shown.patterns)

    def score_of(self, shown: Map) -> float | None:
        return None if self.scores is None else self.scores.values.get(shown.head)


def layer_means(maps: Sequence[Map]) -> list[Map]:
    """For each layer, the mean of those of its maps that are given."""
    layers: dict[Head, list[Map]] = {}
    for shown in maps:
        layers.setdefault(Head(shown.head.stack, shown.head.layer, MEAN), []).append(shown)
    means = {head: _steps(np.mean([shown.weights() for shown in own], axis=0), head) for head, own in layers.items()}
    return [Map(head, means[head], first.queries, first.keys, {}, {}) for head, (first, *_) in layers.items()]


def removed_among(present: Sequence[Head], removed: Sequence[Head], heads: Heads | None) -> list[Head]:
    gone = set(removed)
    return [head for head in choose_heads([*present, *removed], heads) if head in gone]


def shown_heads(present: list[Head], heads: Heads | None) -> list[Head]:
    if not (chosen := choose_heads(present, heads)):
        problem = "heads is empty: name some, or leave it out to see all" if present else "every head has been removed"
        raise ValueError(f"there is nothing to show: {problem}")
    return chosen


def check_size(shapes: Mapping[Head, tuple[int, ...]]) -> None:
    """Refuse maps of these [B, Q, K] shapes if together they would stall a browser."""
    total = sum(map(math.prod, shapes.values()))
    if total <= MOST_WEIGHTS:
        return
    head, shape = max(shapes.items(), key=lambda item: math.prod(item[1]))
    fit = MOST_WEIGHTS // math.prod(shape)
    size = f"{shape[1]:,} x {shape[2]:,}" + (f" for {shape[0]:,} samples" if shape[0] > 1 else "")
    layer = str(head).rpartition(".")[0] + ".*"
    example = layer if fit >= len(choose_heads(list(shapes), layer)) else head
    cure = f'choose at most {fit:,} heads, as in heads=["{example}"] or --heads "{example}", or ' if fit else ""
    raise ValueError(
        f"{len(shapes):,} heads of up to {size} are {total:,} weights, and a view holds {MOST_WEIGHTS:,}: "
        f"{cure}give {'fewer or shorter inputs' if shape[0] > 1 else 'a shorter input'}"
    )


def build_samples(
    maps: Mapping[Head, Array], source: Sequences, target: Sequences | None, vision: Sequences | None = None
) -> list[list[Map]]:
    """Cut each head's [B, Q, K] weights into labelled maps, one list a sample.

    `target` is the decoder's side; or with one stack, that of queries which are not the keys. `vision` is that of an
    image tower beside a text one. Either tower's one sample goes with each of the other's.
    """
    shapes = {head: tuple(weights.shape) for head, weights in maps.items()}
    check_size(shapes)
    counts = sorted({shape[0] for shape in shapes.values()})
    if len(counts) > 1 + (vision is not None and counts[0] == 1):
        raise ValueError(f"every head must hold the same number of samples, not {counts}: choose heads that do")
    if any(0 in shape for shape in shapes.values()):
        raise ValueError("there is nothing to show: the weights have an empty axis")
    check_size({head: (counts[-1], *shape[1:]) for head, shape in shapes.items()})
    sides = {head: _sides_of(head.stack, source, target or source, vision) for head in maps}
    lengths: dict[Sequences, set[int]] = {}
    sizes: dict[Sequences, int] = {}
    for head, shape in shapes.items():
        for side, length in zip(sides[head], shape[1:], strict=True):
            lengths.setdefault(side, set()).add(length)
            sizes[side] = shape[0]
    for side, found in lengths.items():
        side.check(sizes[side], found)

    arrays = {head: to_numpy(weights) for head, weights in maps.items()}
    is_signed = any(np.fmin.reduce(array, axis=None) < 0 for array in arrays.values())
    samples: list[list[Map]] = []
    for sample in range(counts[-1]):
        rows = {head: array[sample % len(array)] for head, array in arrays.items()}
        axes: dict[tuple[Sequences, int], Axis] = {}
        for side, found in lengths.items():
            # With no mask to tell, left padding shows as a first key that the last query never sees.
            firsts = [rows[head][-1, 0] for head in maps if sides[head][1] is side]
            padded_left = len(firsts) > 0 and not any(firsts)
            axes |= {(side, length): side.axis(sample % sizes[side], length, padded_left) for length in found}
        predicting = cache(Axis.predicting)
        samples.append([])
        for head, (queries, keys) in sides.items():
            down, across = axes[queries, rows[head].shape[0]], axes[keys, rows[head].shape[1]]
            if queries.is_decoder_input and stack_kind(head.stack) == "cross" and len(down.slots):
                down = predicting(down)
            samples[-1].append(_map(head, rows[head], down, across, keys.keep is None, is_signed))
    return samples


def _sides_of(
    stack: str, source: Sequences, target: Sequences, vision: Sequences | None
) -> tuple[Sequences, Sequences]:
    """Whose queries and whose keys a stack has."""
    if vision is not None and is_vision_stack(stack):
        return vision, vision
    sides = {"": (target, source), "cross": (target, source), "decoder": (target, target)}
    return sides.get(stack_kind(stack), (source, source))


def _map(head: Head, weights: np.ndarray, queries: Axis, keys: Axis, padding_is_inferred: bool, is_signed: bool) -> Map:
    if not (len(queries.slots) and len(keys.slots)):
        raise ValueError("a sample is all padding: leave it out")
    if (len(queries.slots), len(keys.slots)) != weights.shape:
        if padding_is_inferred and np.delete(weights[queries.slots], keys.slots, axis=1).any():
            raise ValueError(
                f"a sample has {len(keys.slots)} tokens, but head {head} gives weight to more of its "
                f"{weights.shape[1]} positions: give a token for each, special tokens included"
            )
        weights = weights[np.ix_(queries.slots, keys.slots)]
    steps = _steps(weights, head)
    measures, patterns = ({}, {}) if is_signed else measure(weights, keys if queries is keys else None)
    return Map(head, steps, queries, keys, measures, patterns)


def _steps(weights: np.ndarray, head: Head) -> np.ndarray:
    low, high = np.fmin.reduce(weights, axis=None), np.fmax.reduce(weights, axis=None)
    if low < -1 - _ROUNDING or high > 1 + _ROUNDING:
        raise ValueError(
            f"attention weights lie between 0 and 1, and their differences between -1 and 1, but head {head} runs "
            f"from {low:.3g} to {high:.3g}: apply the softmax, and turn dropout off"
        )
    steps = np.multiply(weights, 10**DIGITS, dtype=np.float64)
    np.rint(steps, out=steps)
    if low < 0:
        steps = np.where(steps < 0, NEGATIVE - steps, steps)
    steps[np.isnan(steps)] = NOT_A_NUMBER
    return steps.astype(np.uint16)
