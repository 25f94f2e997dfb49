"""Matrices that the core holds packed, the projections, sublayers and stacks that run on them, and a stack's cache.

They take tensors on the CPU and know nothing of autograd. Any number of threads may call one. Packing suits the
instruction set that is selected when a matrix is built, so a pickle holds it unpacked.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headwise.backends.cpu import core, specs

GROUP = 32  # inputs that share an int4 scale
TURN = 64  # inputs that are turned together

_MOST_AXES = 4

uses_dot_instructions = True  # VNNI or sdot, where the processor has them


class Quantized(NamedTuple):
    """Stands for the matrix turn(integers * scale) * input_scale, of [N, K]. An input is multiplied by `input_scale`,
    turned, and rounded to 8 bits.

    Turning multiplies each run of TURN columns by Sylvester's Hadamard matrix, scaled so that it is its own inverse.
    The columns left over form runs whose lengths are falling powers of two.

    In int4, K is padded to whole groups, and each integer is stored plus 8. Every four bytes hold eight integers: the
    first four in their low halves, and the next four in their high halves.
    """

    weight: Tensor  # int8 [N, K], or for int4 uint8 [N, groups * GROUP / 2]
    scale: Tensor  # float32 [N], or for int4 float16 [N, groups]
    input_scale: Tensor | None = None  # float32 [K]. int4 always has one
    turned: bool = False

    @property
    def precision(self) -> str:
        return "int4" if self.weight.dtype == torch.uint8 else "int8"


def instruction_set() -> str:
    """The one that matrices are packed for now, such as "avx512_vnni"."""
    return core.native.projection_instruction_set(uses_dot_instructions)


class Matrix:
    """Holds its own copy of a weight, which never changes. A table can be looked up, but cannot multiply.

    A bfloat16 matrix may round its inputs to bfloat16, as PyTorch would.
    """

    def __init__(self, weight: Tensor | Quantized, is_table: bool = False) -> None:
        values, scale, input_scale, self.turned = (
            weight if isinstance(weight, Quantized) else (weight, None, None, False)
        )
        self.input_scale, self.is_table = input_scale, is_table
        self.native = core.native.Matrix(
            specs.MatrixSpec(values, scale, input_scale, self.turned, is_table, uses_dot_instructions)
        )
        self.out_features = len(values)
        self.in_features = values.shape[1] if input_scale is None else len(input_scale)
        self.precision = "int4" if values.dtype == torch.uint8 else str(values.dtype).removeprefix("torch.")
        self._arrays = [(each.shape, each.dtype) for each in (values, scale) if each is not None]

    @property
    def nbytes(self) -> int:
        return self.native.bytes()

    def unpacked(self) -> Tensor | Quantized:
        """Equal to what it was built from."""
        values, *scale = (torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in self._arrays)
        self.native.unpack(specs.UnpackCall(values, scale[0] if scale else None))
        return Quantized(values, scale[0], self.input_scale, self.turned) if scale else values

    def rows(self, ids: Tensor) -> Tensor:
        """float32 [..., K], for int64 ids of any shape. A wrong id raises IndexError."""
        out = torch.empty((ids.numel(), self.in_features), dtype=torch.float32, device="cpu")
        self.native.look_up(specs.LookupCall(ids.reshape(-1), out))
        return out.view(*ids.shape, self.in_features)

    def part(self, bias: Tensor | None = None, start: int = 0, stop: int | None = None) -> specs.Part:
        return specs.Part(
            self, start, self.out_features if stop is None else stop, None if bias is None else bias.float()
        )

    def __reduce__(self) -> tuple:
        return Matrix, (self.unpacked(), self.is_table)

    def __deepcopy__(self, _: object) -> "Matrix":
        return self


class Projection:
    """Parts of matrices side by side. It shares their memory, and copies the biases."""

    def __init__(self, *parts: specs.Part) -> None:
        self.parts, self.native = parts, core.native.Projection(specs.ProjectionSpec(parts))
        self.out_features = sum(part.stop - part.start for part in parts)

    def __call__(self, x: Tensor, activation: specs.Activation = "none") -> Tensor:
        """All in float32."""
        out = x.new_empty((*x.shape[:-1], self.out_features))
        self.native.run(specs.ProjectionCall(_rows(x), _rows(out), activation))
        return out


class FeedForward:
    def __init__(self, spec: specs.FeedForwardSpec) -> None:
        self.native = core.native.FeedForward(spec)

    def __call__(self, x: Tensor) -> Tensor:
        """In float32, with its norms, but with no residual."""
        out = x.new_empty(x.shape)
        self.native.run(specs.FeedForwardCall(_rows(x), _rows(out)))
        return out


class Cache:
    """The keys and values of one attention layer, in pages that copies share until one of them writes.

    It counts slots as a dense cache does, but a stack stores nothing for padding, and frees what no query can see.
    """

    def __init__(self, spec: specs.CacheSpec) -> None:
        self.spec, self.native = spec, core.native.Cache(spec)

    @property
    def slots(self) -> int:
        return self.native.slots()

    @property
    def nbytes(self) -> int:
        """A page that several of its texts share counts once."""
        return self.native.bytes()

    def append(self, keys: Tensor, values: Tensor) -> None:
        """[B, key-value heads, slots, head size]. Any padding among them goes when a stack's `keep` first hides it."""
        self.native.append(specs.CacheSlots(keys, values))

    def read(self, slots: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The keys and values of its last `slots`, with zeros where it holds nothing."""
        shape = self.spec.texts, self.spec.kv_heads, slots, self.spec.head_size
        keys, values = (torch.empty(shape, dtype=dtype, device="cpu") for _ in range(2))
        self.native.read(specs.CacheSlots(keys, values))
        return keys, values

    def crop(self, slots: int) -> None:
        """Keep the first `slots`. Raises ValueError if the next token would see keys that have been freed.

        What the latest call added can always be cropped.
        """
        self.native.crop(slots)

    def select(self, texts: Sequence[int]) -> "Cache":
        """Another cache, of these texts in this order. It copies no page."""
        chosen = Cache(self.spec._replace(texts=len(texts)))
        chosen.native.share(self, list(texts))
        return chosen


class States(NamedTuple):
    block_inputs: list[Tensor]
    last: Tensor
    logits: Tensor | None


class Stack:
    def __init__(self, spec: specs.StackSpec) -> None:
        self.native = core.native.Stack(spec)
        self._width, self._depth = spec.blocks[0].attention.output.out_features, len(spec.blocks)
        self._cache_specs = [_cache_spec(block.attention, spec) for block in spec.blocks]
        self._source_specs = [_cache_spec(cross, spec) for _, _, cross in spec.blocks if cross is not None]

    def cache_specs(self, texts: int) -> list[specs.CacheSpec]:
        """Of the caches that it takes, if it is causal."""
        return [spec._replace(texts=texts) for spec in self._cache_specs]

    def source_specs(self, texts: int) -> list[specs.CacheSpec]:
        """Of the caches that its cross attention reads."""
        return [spec._replace(texts=texts) for spec in self._source_specs]

    def project_source(self, states: Tensor, keep: Tensor | None) -> tuple[Cache, ...]:
        """The keys and values of each block's cross attention. Neighbours that share them, as `Cache.select` makes
        beams do, read them once."""
        source = tuple(map(Cache, self.source_specs(len(states))))
        self.native.project_source(specs.SourceCall(states, keep, source))
        return source

    def __call__(
        self,
        embeddings: tuple[specs.Embedding, ...],
        keep: Tensor | None,
        *,
        padding_until: int,
        slots: range | None = None,
        dtype: torch.dtype = torch.float32,
        out: Tensor | None = None,
        with_block_inputs: bool = False,
        with_last_output: bool = False,
        relative_bias: Tensor | None = None,
        buckets: Tensor | None = None,
        score_bias: Tensor | None = None,
        rotations: tuple[specs.Rotation, ...] = (),
        cache: tuple[Cache, ...] = (),
        source: tuple[Cache, ...] = (),
        source_keep: Tensor | None = None,
        source_bias: Tensor | None = None,
        output_layer: Projection | None = None,
        output_scale: float = 1.0,
    ) -> States:
        """Each block's input, if asked for, and the last state and its logits at `slots`, which count from this call's
        first. The last block's output, before any norm, can follow the inputs. The first embedding gives B and L."""
        values, ids = embeddings[0][:2]
        given = values if ids is None else ids
        assert given is not None
        batch, length = given.shape[:2]
        slots = range(length) if slots is None else slots
        out = given.new_empty((batch, len(slots), self._width), dtype=dtype) if out is None else out
        count = (self._depth + with_last_output) * with_block_inputs
        inputs = [out.new_empty((batch, length, self._width)) for _ in range(count)]
        logits = None
        if output_layer is not None:
            logits = out.new_empty((batch, len(slots), output_layer.out_features), dtype=torch.float32)
        call = length, embeddings, keep, padding_until, slots.start, out, tuple(inputs), relative_bias, buckets
        self.native.run(
            specs.StackCall(
                *call,
                score_bias,
                rotations,
                cache,
                source,
                source_keep,
                source_bias,
                output_layer,
                output_scale,
                logits,
            )
        )
        return States(inputs, out, logits)


def _cache_spec(attention: specs.AttentionSpec, stack: specs.StackSpec) -> specs.CacheSpec:
    sizes = 0, len(set(attention.kv_index)), attention.head_size
    return specs.CacheSpec(*sizes, stack.cache_type, attention.window, attention.short_heads)


def _rows(x: Tensor) -> Tensor:
    return (x if x.ndim <= _MOST_AXES else x.flatten(0, -2)).contiguous()
