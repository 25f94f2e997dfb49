"""Projections, feed-forward sublayers and whole stacks whose weights the core holds packed.

They take float32 tensors on the CPU and know nothing of autograd. Any number of threads may call one. Packing suits the
instruction set that is selected when one is built, so none is ever copied or stored: build it again.
"""

from typing import NamedTuple

from torch import Tensor

from headwise.backends.cpu import core, specs

_MOST_AXES = 4

uses_dot_instructions = True  # VNNI or sdot, where the processor has them


class Quantized(NamedTuple):
    """Stands for weight * scale[:, None] * input_scale. Inputs take `input_scale` before they are quantized."""

    weight: Tensor  # int8 [N, K]
    scale: Tensor  # [N]
    input_scale: Tensor | None = None  # [K]


def instruction_set() -> str:
    """The one that projections are packed for now, such as "avx512_vnni"."""
    return core.native.projection_instruction_set(uses_dot_instructions)


class Projection:
    def __init__(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> None:
        matrix, *scales = weight if isinstance(weight, Quantized) else (weight.float(), None, None)
        bias, scale, input_scale = (None if vector is None else vector.float() for vector in (bias, *scales))
        self.out_features, self.in_features = matrix.shape
        self.native = core.native.Projection(
            specs.ProjectionSpec(matrix, bias, scale, input_scale, uses_dot_instructions)
        )

    @property
    def nbytes(self) -> int:
        return self.native.bytes()

    def __call__(self, x: Tensor, activation: specs.Activation = "none", residual: Tensor | None = None) -> Tensor:
        out = x.new_empty((*x.shape[:-1], self.out_features))
        residual = None if residual is None else _rows(residual)
        self.native.run(specs.ProjectionCall(_rows(x), _rows(out), activation, residual))
        return out


class FeedForward:
    def __init__(self, spec: specs.FeedForwardSpec) -> None:
        self.native = core.native.FeedForward(spec)

    def __call__(self, x: Tensor) -> Tensor:
        """With its norms, but with no residual."""
        out = x.new_empty(x.shape)
        self.native.run(specs.FeedForwardCall(_rows(x), _rows(out)))
        return out


class Stack:
    def __init__(self, spec: specs.StackSpec) -> None:
        self.native = core.native.Stack(spec)
        self._width, self._depth = spec.blocks[0].attention.qkv.in_features, len(spec.blocks)

    def __call__(
        self,
        embeddings: tuple[specs.Embedding, ...],
        keep: Tensor | None,
        *,
        padding_until: int,
        slots: range | None = None,
        with_block_inputs: bool = False,
        relative_bias: Tensor | None = None,
        rotations: tuple[specs.Rotation, ...] = (),
    ) -> list[Tensor]:
        """Each block's input, if asked for, and then the last state at `slots`. The first embedding gives B and L."""
        values, ids, _ = embeddings[0]
        batch, length = (values if ids is None else ids).shape[:2]
        slots = range(length) if slots is None else slots
        out = values.new_empty((batch, len(slots), self._width))
        inputs = [values.new_empty((batch, length, self._width)) for _ in range(self._depth * with_block_inputs)]
        self.native.run(
            specs.StackCall(
                length, embeddings, keep, padding_until, slots.start, out, tuple(inputs), relative_bias, rotations
            )
        )
        return [*inputs, out]


def _rows(x: Tensor) -> Tensor:
    return (x if x.ndim <= _MOST_AXES else x.flatten(0, -2)).contiguous()
