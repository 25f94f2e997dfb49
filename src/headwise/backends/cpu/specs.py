"""What crosses to the core. The headers in csrc/linear and csrc/model have structs of the same names and fields.

Axis letters: B texts, L slots, S slots of a source, D features, H heads, N outputs, K inputs, V rows of a table.
Tensors are on the CPU.
"""

from typing import Literal, NamedTuple, Protocol

from torch import Tensor

Activation = Literal["none", "gelu", "gelu_tanh", "quick_gelu", "relu", "sigmoid", "silu", "tanh"]
CacheType = Literal["float32", "bfloat16", "float16"]


class Packed(Protocol):
    """A matrix, a projection or a layer's cache that the core has built."""

    native: object


class Projected(Packed, Protocol):
    out_features: int


class MatrixSpec(NamedTuple):
    """`packed.Quantized` explains the fields from `scale` to `turned`."""

    weight: Tensor  # [N, K] of any float type, or the integers
    scale: Tensor | None
    input_scale: Tensor | None
    turned: bool
    is_table: bool  # its rows are only ever looked up, so each is kept in one piece
    uses_dot_instructions: bool


class UnpackCall(NamedTuple):
    """Fills arrays like those that the matrix was built from."""

    weight: Tensor
    scale: Tensor | None


class LookupCall(NamedTuple):
    ids: Tensor  # int64 [M]
    out: Tensor  # float32 [M, K]


class Part(NamedTuple):
    """Some outputs of a projection: rows `start` to `stop` of a matrix."""

    matrix: Packed
    start: int
    stop: int
    bias: Tensor | None = None  # float32 [stop - start]


class ProjectionSpec(NamedTuple):
    parts: tuple[Part, ...]  # side by side. They read the same input


class ProjectionCall(NamedTuple):
    """out = activation(x @ weight.T + bias)."""

    x: Tensor
    out: Tensor
    activation: Activation


class NormSpec(NamedTuple):
    kind: Literal["layer", "rms", "scale"]  # the last only applies its weight and bias
    weight: Tensor | None  # float32, like the bias
    bias: Tensor | None
    eps: float


class SublayerNorms(NamedTuple):
    """x becomes after(x + output(sublayer(before(x))))."""

    before: NormSpec | None = None
    output: NormSpec | None = None
    after: NormSpec | None = None


class ShortHeads(NamedTuple):
    """Key-value heads of a causal layer that hold only a text's first and last tokens. Padding does not count."""

    kv_heads: tuple[int, ...]
    first: int
    last: int  # the query's own among them


class AttentionSpec(NamedTuple):
    qkv: Packed  # gives all queries, then all keys, then all values; in cross attention the queries alone
    output: Projected
    head_size: int
    kv_index: tuple[int, ...]  # each head's key-value head
    scale: float
    softcap: float = 0.0  # 0 for none
    causal: bool = False
    window: int | None = None  # how many slots a query sees on each side of its own
    positions: Literal["none", "rotary", "relative", "disentangled"] = "none"
    rotation: int = 0  # which of a call's `rotations` it uses
    bias_rows: tuple[int, ...] = ()  # each head's row of a call's `relative_bias`
    norms: SublayerNorms = SublayerNorms()
    query_norm: NormSpec | None = None  # of each head, before it is rotated
    key_norm: NormSpec | None = None
    # With disentangled positions, a score gains scale * (query . position_keys[b] + key . position_queries[b]), where
    # b comes from the call's `buckets`. Each is float32 [H, buckets, head size], or absent.
    position_keys: Tensor | None = None
    position_queries: Tensor | None = None
    source: Packed | None = None  # in cross attention: gives all keys, then all values
    short_heads: ShortHeads | None = None


class FeedForwardSpec(NamedTuple):
    """down(activation(up(x))). If it is gated, `up` gives the gates and then the units that they multiply."""

    up: Packed
    down: Packed
    activation: Activation
    is_gated: bool = False
    norms: SublayerNorms = SublayerNorms()


class FeedForwardCall(NamedTuple):
    x: Tensor
    out: Tensor


class BlockSpec(NamedTuple):
    attention: AttentionSpec
    feed_forward: FeedForwardSpec
    cross_attention: AttentionSpec | None = None  # runs between the other two, in every block or in none


class StackSpec(NamedTuple):
    """The sum of the embeddings goes through `first_norm`, `widen`, the blocks and `last_norm`."""

    blocks: tuple[BlockSpec, ...]
    first_norm: NormSpec | None = None
    widen: Packed | None = None
    last_norm: NormSpec | None = None
    cache_type: CacheType = "float32"  # what causal and cross attention round their keys and values to


class CacheSpec(NamedTuple):
    """The keys and values of one causal or cross attention layer."""

    texts: int
    kv_heads: int
    head_size: int
    type: CacheType
    window: int | None  # as in the layer's AttentionSpec, or None to free nothing
    short_heads: ShortHeads | None  # likewise


class CacheSlots(NamedTuple):
    """The last slots of a layer's cache, as dense arrays of any float type."""

    keys: Tensor  # [B, key-value heads, slots, head size]
    values: Tensor


class Embedding(NamedTuple):
    values: Tensor | None  # of any float type: a table [V, D], or with no ids the rows themselves, [B or 1, L or 1, D]
    ids: Tensor | None = None  # int64 [B or 1, L]
    matrix: Packed | None = None  # the table, in place of `values`
    scale: float = 1.0


class Rotation(NamedTuple):
    """The first R features of each head are turned, and R may be less than the head size."""

    cos: Tensor  # float32, with contiguous rows: [B or 1, L, R], or a table [positions, R]
    sin: Tensor
    positions: Tensor | None = None  # for a table: int64 [B or 1, L]


class SourceCall(NamedTuple):
    """Projects the keys and values that cross attention reads."""

    states: Tensor  # [B, S, any width] of any float type
    keep: Tensor | None  # bool or int64 [B, S], zero at padding
    source: tuple[Packed, ...]  # an empty cache for each block


class StackCall(NamedTuple):
    """Causal or cross attention with a bias on its scores takes no text that has padding between its tokens."""

    length: int
    embeddings: tuple[Embedding, ...]
    keep: Tensor | None  # bool or int64 [B, the cache's slots + L], zero at padding
    padding_until: int  # padding before this slot is computed. The rest is skipped, and gives zeros
    first_output: int  # the slot at which `out` starts
    out: Tensor  # [B, any number of slots, D] of any float type: the last state
    block_inputs: tuple[Tensor, ...]  # none, or [B, L, D] for each block, and perhaps for the last one's output
    relative_bias: Tensor | None  # float32 [H, 2n - 1], at n - 1 + key - query. n is the cache's slots + L, or more
    buckets: Tensor | None  # int64 [2L - 1], at L - 1 + key - query
    score_bias: Tensor | None  # for self-attention: float32 [B or 1, H or 1, L or 1, the cache's slots + L]
    rotations: tuple[Rotation, ...]
    cache: tuple[Packed, ...]  # none, or one for each block. Each gains the L slots, unless the call raises
    source: tuple[Packed, ...]  # with cross attention: what a SourceCall filled
    source_keep: Tensor | None  # as in that call, or hiding more
    source_bias: Tensor | None  # for cross attention: float32 [B or 1, H or 1, L or 1, S]
    output_layer: Packed | None
    output_scale: float  # multiplies `out` on its way to the output layer
    logits: Tensor | None  # float32 [B, the slots of `out`, V], from `out` and rounded like it. Zero where that is


class LayerSpec(NamedTuple):
    """One attention layer by itself: output(heads * sigmoid(gate(query))). It has no residual."""

    query: Packed
    key: Packed
    value: Packed
    output: Packed
    qkv: Packed | None  # the first three side by side, for a call that has one input
    gate: Packed | None
    head_size: int
    value_size: int
    kv_index: tuple[int, ...]
    scale: float
    softcap: float = 0.0
    alibi: Tensor | None = None  # float32 [H]
    score_weight: Tensor | None = None  # float32 [H, head size], for additive scores
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None
    interleaved: bool = False  # features 2i and 2i + 1 are turned together, and not i and i + R / 2
    batch_first: bool = True  # otherwise a call's inputs and output are [L, B, D]


class Angles(NamedTuple):
    """They turn the first R features of each head. Pair i's angle is in column i, and again in column i + R / 2."""

    cos: Tensor  # float32 [B or 1, rows, R], with contiguous rows
    sin: Tensor
    first: int  # the row of the first token


class DenseCache(NamedTuple):
    keys: Tensor  # [B, key-value heads, all slots, head size] of any float type
    values: Tensor
    grows: bool  # the call writes its keys and values into the last slots. Otherwise it brings none


class LayerCall(NamedTuple):
    """No axis is empty. The fields from `mask_program` to `offsets` are those of `launch.Job`."""

    out: Tensor  # [B, L, D] of any float type, like the inputs
    query: Tensor
    key: Tensor | None  # None for the query
    value: Tensor | None  # None for the key
    mask_program: tuple[int, ...]
    mask_operands: tuple[Tensor, ...]
    score_bias: Tensor | None
    offset: int
    offsets: Tensor | None
    query_angles: Angles | None
    key_angles: Angles | None
    cache: DenseCache | None
