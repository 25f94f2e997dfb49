"""What crosses to the core. csrc/linear/projection.h and csrc/model/spec.h have structs of the same names and fields.

Axis letters: B texts, L slots, D features, H heads, N outputs, K inputs, V rows of a table. Tensors are on the CPU.
"""

from typing import Literal, NamedTuple, Protocol

from torch import Tensor

Activation = Literal["none", "gelu", "gelu_tanh", "relu", "silu", "tanh"]


class Packed(Protocol):
    """A projection that the core has built."""

    native: object
    in_features: int


class ProjectionSpec(NamedTuple):
    weight: Tensor  # float32 or int8 [N, K]
    bias: Tensor | None
    scale: Tensor | None  # [N], for int8
    input_scale: Tensor | None  # [K], for int8
    uses_dot_instructions: bool


class ProjectionCall(NamedTuple):
    """out = activation(x @ weight.T + bias) + residual."""

    x: Tensor
    out: Tensor
    activation: Activation
    residual: Tensor | None


class NormSpec(NamedTuple):
    kind: Literal["layer", "rms"]
    weight: Tensor | None
    bias: Tensor | None
    eps: float


class SublayerNorms(NamedTuple):
    """x becomes after(x + output(sublayer(before(x))))."""

    before: NormSpec | None = None
    output: NormSpec | None = None
    after: NormSpec | None = None


class AttentionSpec(NamedTuple):
    qkv: Packed  # gives all queries, then all keys, then all values
    output: Packed
    head_size: int
    kv_index: tuple[int, ...]  # each head's key-value head
    scale: float
    softcap: float = 0.0  # 0 for none
    causal: bool = False
    window: int | None = None  # how many keys a query sees on each side of its own
    positions: Literal["none", "rotary", "relative"] = "none"
    rotation: int = 0  # which of a call's `rotations` it uses
    bias_rows: tuple[int, ...] = ()  # each head's row of a call's `relative_bias`
    norms: SublayerNorms = SublayerNorms()


class FeedForwardSpec(NamedTuple):
    """down(activation(up(x))), or with a gate down(activation(gate(x)) * up(x))."""

    up: Packed
    down: Packed
    activation: Activation
    gate: Packed | None = None
    norms: SublayerNorms = SublayerNorms()


class FeedForwardCall(NamedTuple):
    x: Tensor
    out: Tensor


class BlockSpec(NamedTuple):
    attention: AttentionSpec
    feed_forward: FeedForwardSpec


class StackSpec(NamedTuple):
    """The sum of the embeddings goes through `first_norm`, `widen`, the blocks and `last_norm`."""

    blocks: tuple[BlockSpec, ...]
    first_norm: NormSpec | None = None
    widen: Packed | None = None
    last_norm: NormSpec | None = None


class Embedding(NamedTuple):
    values: Tensor  # a table [V, D], or with no ids the rows themselves, [B or 1, L or 1, D]
    ids: Tensor | None = None  # int64 [B or 1, L]
    rounds_to_int8: bool = False


class Rotation(NamedTuple):
    cos: Tensor  # [B or 1, L, head size], with contiguous rows
    sin: Tensor


class StackCall(NamedTuple):
    length: int
    embeddings: tuple[Embedding, ...]
    keep: Tensor | None  # bool or int64 [B, L], zero at padding
    padding_until: int  # padding before this slot is computed. The rest is skipped, and gives zeros
    first_output: int  # the slot at which `out` starts
    out: Tensor  # [B, any number of slots, D]: the last state
    block_inputs: tuple[Tensor, ...]  # none, or [B, L, D] for each block
    relative_bias: Tensor | None  # [H, 2L - 1], at L - 1 + key - query
    rotations: tuple[Rotation, ...]
