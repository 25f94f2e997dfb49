"""The random numbers behind `torch.multinomial`, worked out only for the tokens that can still be chosen."""

import threading
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from headwise.backends.cpu import core
from headwise.generation.filters import Floats, Places

_drawing = threading.Lock()


def exponential_noise(shape: tuple[int, ...], rows: Sequence[int], columns: Sequence[Places | None]) -> list[Floats]:
    """Some of `torch.empty(shape).exponential_()`: each row's columns, or all for None. The generator moves as far."""
    if not _is_torchs_way():
        return _picked(torch.empty(shape, dtype=torch.float32, device="cpu").exponential_().numpy(), rows, columns)
    return list(map(_exponential, _picked(_word_pairs(torch.default_generator, shape), rows, columns)))


def _picked(table: NDArray, rows: Sequence[int], columns: Sequence[Places | None]) -> list[NDArray]:
    return [table[row] if places is None else table[row, places] for row, places in zip(rows, columns, strict=True)]


def _word_pairs(generator: torch.Generator, shape: tuple[int, ...]) -> NDArray[np.uint64]:
    out = torch.empty((shape[0] * shape[1] * 8,), dtype=torch.uint8, device="cpu")
    with _drawing:
        while True:
            before = (state := generator.get_state()).numpy().tobytes()
            core.native.draw_words(state, out)
            if generator.get_state().numpy().tobytes() == before:  # else another thread has drawn, or set a seed
                generator.set_state(state)
                return out.numpy().view(np.uint64).reshape(shape)


def _exponential(pairs: NDArray[np.uint64]) -> Floats:
    """The first word's low 21 bits, and then the second's 32, make a double in [0, 1)."""
    words = pairs.view(np.uint32)
    minus_uniform = (words[::2] & 0x1FFFFF) * -(2.0**-21) - words[1::2] * 2.0**-53
    return -np.log1p(minus_uniform).astype(np.float32)


@cache
def _is_torchs_way() -> bool:
    """PyTorch does not promise how it draws, and some builds have used MKL for this."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    expected = torch.empty(999, dtype=torch.float32, device="cpu").exponential_(generator=theirs)
    found = _exponential(_word_pairs(ours, (1, 999))[0])
    return np.allclose(found, expected.numpy()) and torch.equal(ours.get_state(), theirs.get_state())
