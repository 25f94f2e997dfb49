"""The random directions along which a model's sensitivity is measured.

This imports no framework. It takes NumPy's arrays and torch's alike, so that torch and MLX give the same scores.
"""

import zlib
from functools import cache

import numpy as np

from headwise.masks.shapes import Array

_WINDOWS = 65_521  # a prime, so that stepping through them repeats late


def seed_of(example: np.ndarray) -> int:
    """A number that depends on an example's float32 content alone. Zeros are the usual padding, so they are skipped."""
    return zlib.crc32(example[example != 0].tobytes())


def window_starts(seeds: Array, places: Array) -> Array:
    """Where in the noise each row's direction starts, from its example's seed and its place in that example."""
    return (seeds + 7919 * places) % _WINDOWS


def noise_for(width: int) -> np.ndarray:
    """Overlapping windows of one table cost far less than drawing a vocabulary's worth of numbers a token."""
    return _normals((_WINDOWS + width) // 4096 + 1)


def for_values(noise: Array) -> Array:
    """Noise [N, C] as directions v, such that (v . change)^2 estimates a change's squared length."""
    return _at_length(noise, noise.shape[1] ** 0.5)


def for_logits(noise: Array, chances: Array) -> Array:
    """Noise [N, C] as directions v, such that (v . change)^2 / 2 estimates a change's KL divergence.

    Both arguments are overwritten.
    """
    noise *= chances**0.5
    noise -= chances * noise.sum(-1)[:, None]
    # The likeliest class's entry, and 1 - p, would be lost to rounding when the model is sure of it.
    likeliest = list(range(len(chances))), chances.argmax(-1)
    top = chances[likeliest]
    noise[likeliest] = chances[likeliest] = 0
    noise[likeliest] = -noise.sum(-1)
    rest = chances.sum(-1)
    chances *= chances
    return _at_length(noise, (rest * (1 + top) - chances.sum(-1)).clip(0) ** 0.5)


def _at_length(rows: Array, length: Array) -> Array:
    rows *= (length / ((rows * rows).sum(-1) ** 0.5).clip(1e-30))[:, None]
    return rows


@cache
def _normals(blocks: int) -> np.ndarray:
    """Box-Muller, in runs of 16, over the Mersenne Twister. A longer table starts as a shorter one does."""
    words = np.random.RandomState(0).randint(2**32, size=(blocks * 256, 2, 8), dtype=np.uint32)
    first, second = (words % 2**24 / 2**24).swapaxes(0, 1)
    radius, angle = np.sqrt(-2 * np.log1p(-first)), 2 * np.pi * second
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).astype(np.float32).ravel()
