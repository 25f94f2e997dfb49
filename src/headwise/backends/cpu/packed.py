"""Projections, feed-forward blocks and whole encoders whose weights the core holds packed.

They take float32 tensors on the CPU and know nothing of autograd. Any number of threads may call one. Packing suits the
instruction set that is selected when a part is built, so no part is ever copied or stored: build it again.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from headwise.backends.cpu import core

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu", "tanh")
_ACTIVATION_CODES = {name: (code,) for code, name in enumerate((None, *ACTIVATIONS))}
_MOST_AXES = 4

uses_dot_instructions = True  # VNNI or sdot, where the processor has them


class _Kind(IntEnum):
    PROJECTION, NORM, FEED_FORWARD, SELF_ATTENTION, STACK = range(5)


class Quantized(NamedTuple):
    """Stands for weight * scale[:, None] * input_scale. Inputs take `input_scale` before they are quantized."""

    weight: Tensor  # int8 [N, K]
    scale: Tensor  # [N]
    input_scale: Tensor | None = None  # [K]


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centred: bool = True  # False for an RMS norm


Term = tuple[Tensor, Tensor | None, bool]
"""(table [V, D], ids [B or 1, L], whether rows are rounded to int8), or (values [B or 1, L or 1, D], None, False)."""


def instruction_set() -> str:
    """The one that parts are built for now, such as "avx512_vnni"."""
    return core.native.projection_instruction_set(uses_dot_instructions)


class Projection:
    def __init__(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> None:
        matrix, *scales = weight if isinstance(weight, Quantized) else (weight.float(), None, None)
        self.out_features, self.in_features = matrix.shape
        self.part = core.native.build(_Kind.PROJECTION, [uses_dot_instructions], (matrix, *_floats(bias, *scales)), ())

    @property
    def nbytes(self) -> int:
        return self.part.bytes()

    def __call__(self, x: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
        """activation(x @ weight.T + bias) + residual."""
        out = x.new_empty((*x.shape[:-1], self.out_features))
        inputs = (_rows(x), None if residual is None else _rows(residual))
        self.part.run(_ACTIVATION_CODES[activation], inputs, (_rows(out),))
        return out


class FeedForward:
    """down(activation(up(x))), or with a gate down(activation(gate(x)) * up(x))."""

    def __init__(
        self,
        up: Projection,
        down: Projection,
        activation: str | None,
        gate: Projection | None = None,
        norm_before: Norm | None = None,
        norm_after: Norm | None = None,
    ) -> None:
        self.width = up.in_features
        parts = (up.part, down.part, *_norms(self.width, norm_before, norm_after), gate and gate.part)
        self.part = core.native.build(_Kind.FEED_FORWARD, _ACTIVATION_CODES[activation], (), parts)

    def __call__(self, x: Tensor) -> Tensor:
        """With its norms, but with no residual."""
        out = x.new_empty(x.shape)
        self.part.run((), (_rows(x),), (_rows(out),))
        return out


class SelfAttention:
    """`qkv` gives all queries, then all keys, then all values. `window` is how many keys are seen on each side.

    `rotation` chooses among a call's `rotations`, and `bias_heads` gives each head's row of its `relative_bias`.
    """

    def __init__(
        self,
        qkv: Projection,
        out: Projection,
        heads: int,
        scale: float,
        window: int | None = None,
        rotation: int | None = None,
        bias_heads: Sequence[int] | None = None,
        norm_before: Norm | None = None,
        norm_after: Norm | None = None,
    ) -> None:
        self.width = qkv.in_features
        numbers = [heads, scale, *(-1 if number is None else number for number in (window, rotation))]
        rows = None if bias_heads is None else torch.tensor(bias_heads, dtype=torch.int64, device="cpu")
        parts = (qkv.part, out.part, *_norms(self.width, norm_before, norm_after))
        self.part = core.native.build(_Kind.SELF_ATTENTION, numbers, (rows,), parts)


class Stack:
    """An encoder: the sum of some terms, `first_norm`, `widen`, blocks of sublayers with residuals, `last_norm`."""

    def __init__(
        self,
        blocks: Sequence[Sequence[SelfAttention | FeedForward]],
        first_norm: Norm | None = None,
        widen: Projection | None = None,
        last_norm: Norm | None = None,
    ) -> None:
        sublayers = [sublayer for block in blocks for sublayer in block]
        if not sublayers:
            raise ValueError("a stack needs at least one sublayer")
        self.width = sublayers[0].width
        self._state_counts = {"none": 0, "last": 1, "all": len(blocks) + 1}
        parts = (
            *_norms(widen.in_features if widen else self.width, first_norm),
            widen and widen.part,
            *_norms(self.width, last_norm),
            *(sublayer.part for sublayer in sublayers),
        )
        self.part = core.native.build(_Kind.STACK, [self.width, *map(len, blocks)], (), parts)

    def __call__(
        self,
        terms: Sequence[Term],
        keep: Tensor | None,
        *,
        skip_padding: bool = True,
        states: Literal["none", "last", "all"] = "last",
        relative_bias: Tensor | None = None,
        rotations: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> tuple[list[Tensor], Tensor]:
        """The states [B, L, D], and the last one at slot 0, which is computed even where that slot is padding.

        The first term gives B and L. "all" is each block's input and then the last state. `keep` is [B, L], zero at
        padding. `relative_bias` is [H, 2L - 1], at L - 1 + key - query. A rotation is cos and sin, [B or 1, L, size].
        """
        table, ids, _ = terms[0]
        batch, length = (table if ids is None else ids).shape[:2]
        numbers, inputs = [batch, length, skip_padding], [keep, relative_bias]
        for values, ids, is_rounded in terms:
            inputs += values, ids
            numbers.append(bool(is_rounded))
        for cos, sin in rotations:
            inputs += cos.contiguous(), sin.contiguous()
        first = table.new_empty((batch, self.width))
        shown = [table.new_empty((batch, length, self.width)) for _ in range(self._state_counts[states])]
        self.part.run(numbers, tuple(inputs), (first, *shown))
        return shown, first


def _rows(x: Tensor) -> Tensor:
    return (x if x.ndim <= _MOST_AXES else x.flatten(0, -2)).contiguous()


def _floats(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else tensor.float() for tensor in tensors)


def _norms(width: int, *norms: Norm | None) -> list[object]:
    return [
        norm and core.native.build(_Kind.NORM, [width, norm.eps, norm.centred], _floats(norm.weight, norm.bias), ())
        for norm in norms
    ]
