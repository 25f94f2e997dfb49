"""Everything that a page or a figure shows, checked and free of padding."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headwise.viewer.arrays import to_numpy
from headwise.viewer.axes import Axis, Side
from headwise.viewer.names import Place
from headwise.viewer.patterns import Role, measure

MOST_WEIGHTS = 50_000_000
DIGITS = 4  # of each weight, after the point
NOT_A_NUMBER = 0xFFFF
_ROUNDING = 0.01  # how far past 1 a half-precision weight can land


@dataclass(frozen=True)
class Map:
    """One head on one sample."""

    place: Place
    steps: np.ndarray  # [Q, K] weights, in whole steps of the last digit
    queries: Axis
    keys: Axis
    measures: dict[str, float]
    patterns: dict[str, Role]

    def weights(self) -> np.ndarray:
        return np.where(self.steps == NOT_A_NUMBER, np.nan, self.steps / 10**DIGITS)


@dataclass
class Scene:
    samples: list[list[Map]]
    title: str = "Attention"
    roles: dict[Place, dict[str, Role]] = field(default_factory=dict)  # measured on more than these samples
    notes: list[str] = field(default_factory=list)

    def roles_of(self, shown: Map) -> dict[str, Role]:
        return self.roles.get(shown.place, shown.patterns)


def check_size(shapes: Mapping[Place, tuple[int, ...]]) -> None:
    """Refuse maps of these [B, Q, K] shapes if together they would stall a browser."""
    total = sum(map(math.prod, shapes.values()))
    if total <= MOST_WEIGHTS:
        return
    place, shape = max(shapes.items(), key=lambda item: math.prod(item[1]))
    fit = MOST_WEIGHTS // math.prod(shape)
    size = f"{shape[1]:,} x {shape[2]:,}" + (f" for {shape[0]:,} samples" if shape[0] > 1 else "")
    layer = str(place).rpartition(".")[0] + ".*"
    example = layer if fit >= sum(other[:2] == place[:2] for other in shapes) else str(place)
    cure = f'choose at most {fit:,} heads, as in heads=["{example}"] or --heads "{example}", or ' if fit else ""
    raise ValueError(
        f"{len(shapes):,} heads of up to {size} are {total:,} weights, and a view holds {MOST_WEIGHTS:,}: "
        f"{cure}give {'fewer or shorter inputs' if shape[0] > 1 else 'a shorter input'}"
    )


def sides_of(place: Place, source: Side, target: Side | None, *, has_cross: bool) -> tuple[Side, Side]:
    """Whose queries and whose keys a head has. `target` is the decoder's side, or the queries' where they differ."""
    if not has_cross:
        return target or source, source
    target = target or Side()
    return {"decoder": (target, target), "cross": (target, source)}.get(place.stack, (source, source))


def build_samples(maps: Mapping[Place, Any], source: Side, target: Side | None) -> list[list[Map]]:
    """Cut each head's [B, Q, K] weights into labelled maps, one list a sample."""
    shapes = {place: tuple(weights.shape) for place, weights in maps.items()}
    check_size(shapes)
    counts = sorted({shape[0] for shape in shapes.values()})
    if len(counts) > 1:
        raise ValueError(f"every head must hold the same number of samples, not {counts}: choose heads that do")
    if any(0 in shape for shape in shapes.values()):
        raise ValueError("there is nothing to show: the weights have an empty axis")
    has_cross = any(place.stack in ("encoder", "cross") for place in maps) or (
        target is not None and any(place.stack == "decoder" for place in maps)
    )
    sides = {place: sides_of(place, source, target, has_cross=has_cross) for place in maps}
    for side in (source, target or Side()):
        side.check_samples(counts[0])
        _check_length(
            side, {n for place in maps for n, used in zip(shapes[place][1:], sides[place], strict=True) if used is side}
        )

    arrays = {place: to_numpy(weights) for place, weights in maps.items()}
    return [_build_sample(sample, arrays, sides) for sample in range(counts[0])]


def _check_length(side: Side, lengths: set[int]) -> None:
    if not lengths:
        return
    found = " or ".join(map(str, sorted(lengths)))
    if side.images is not None:
        if not any(side.axis(0, length).picture for length in lengths):
            raise ValueError(f"{found} positions do not tile this image: give the image as the model saw it")
    elif side.length() not in (None, *lengths):
        raise ValueError(
            f"there are {side.length()} tokens, but the weights have {found} positions: "
            "give a token for each, special and padding tokens included"
        )


def _build_sample(
    sample: int, arrays: Mapping[Place, np.ndarray], sides: Mapping[Place, tuple[Side, Side]]
) -> list[Map]:
    axes: dict[tuple[int, int], Axis] = {}

    def axis(side: Side, length: int) -> Axis:
        if (id(side), length) not in axes:
            # With no mask to say where the padding is, it shows as a first key that the last query never sees.
            left = not any(arrays[place][sample, -1, 0] for place in arrays if sides[place][1] is side)
            axes[id(side), length] = side.axis(
                sample, length, padded_left=left and any(s[1] is side for s in sides.values())
            )
        return axes[id(side), length]

    shown = []
    for place, array in arrays.items():
        queries, keys = (axis(side, length) for side, length in zip(sides[place], array.shape[1:], strict=True))
        if not (len(queries.slots) and len(keys.slots)):
            raise ValueError(f"sample {sample} is all padding: leave it out")
        weights = array[sample]
        if (len(queries.slots), len(keys.slots)) != weights.shape:
            weights = weights[np.ix_(queries.slots, keys.slots)]
        weights = weights.astype(np.float64)
        steps = _steps(weights, place)
        in_sequence = queries is keys and keys.picture is None
        shown.append(Map(place, steps, queries, keys, *measure(weights, in_sequence)))
    return shown


def _steps(weights: np.ndarray, place: Place) -> np.ndarray:
    low, high = np.fmin.reduce(weights, axis=None), np.fmax.reduce(weights, axis=None)
    if low < 0 or high > 1 + _ROUNDING:
        raise ValueError(
            f"attention weights lie between 0 and 1, but head {place} runs from {low:.3g} to {high:.3g}: "
            "apply the softmax, and turn dropout off"
        )
    steps = np.rint(weights * 10**DIGITS)
    steps[np.isnan(steps)] = NOT_A_NUMBER
    return steps.astype(np.uint16)
