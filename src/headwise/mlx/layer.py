"""The multi-head attention layer as an MLX module."""

from collections.abc import Callable

import mlx.core as mx
from mlx import nn

from headwise.masks import Mask, layer_settings
from headwise.masks.shapes import Numbers, Offset, Selection
from headwise.mlx import functional, taps
from headwise.mlx.formula import dropped


class MultiHeadAttention(nn.Module, layer_settings.LayerSettings):
    """`headwise.MultiHeadAttention` without its device, dtype, rotary and cache.

    The parameters have the same names and shapes, so `load_weights` reads the other's safetensors file.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        query_dim: int | None = None,
        key_dim: int | None = None,
        value_dim: int | None = None,
        head_dim: int | None = None,
        value_head_dim: int | None = None,
        num_kv_heads: int | None = None,
        bias: bool = True,
        dropout: float = 0.0,
        output_dropout: float = 0.0,
        scoring: str = "dot",
        scale: float | None = None,
        softcap: float | None = None,
        alibi: Numbers | None = None,
        qk_norm: str | None = None,
        gated: bool = False,
    ) -> None:
        super().__init__()
        self._set_widths(dim, num_heads, query_dim, key_dim, value_dim, head_dim, value_head_dim, num_kv_heads)
        self._set_scoring(scoring, scale, softcap, alibi)
        self._set_dropout(dropout, output_dropout)
        self._set_extras(qk_norm, gated)
        self.alibi = None if alibi is None else layer_settings.check_slopes(alibi, self.num_heads)

        self.q_proj = nn.Linear(self.query_dim, self.num_heads * self.head_dim, bias)
        self.k_proj = nn.Linear(self.key_dim, self.num_kv_heads * self.head_dim, bias)
        self.v_proj = nn.Linear(self.value_dim, self.num_kv_heads * self.value_head_dim, bias)
        self.out_proj = nn.Linear(self.num_heads * self.value_head_dim, self.dim, bias)
        bound = self.head_dim**-0.5
        self.score_weight = (
            mx.random.uniform(-bound, bound, (self.num_heads, self.head_dim)) if scoring == "additive" else None
        )
        if qk_norm is not None:
            norm = nn.RMSNorm if qk_norm == "rms" else nn.LayerNorm
            self.q_norm, self.k_norm = (norm(self.head_dim, layer_settings.NORM_EPS) for _ in "qk")
        if gated:
            self.gate_proj = nn.Linear(self.query_dim, self.num_heads * self.value_head_dim, bias)

    def __call__(
        self,
        query: mx.array,
        key: mx.array | None = None,
        value: mx.array | None = None,
        *,
        mask: Mask | None = None,
        score_bias: Numbers | None = None,
        offset: Offset = None,
    ) -> mx.array:
        """The output, [..., Q, dim]. `key` defaults to `query`, and `value` to `key`."""
        heads = self.head_outputs(query, key, value, mask=mask, score_bias=score_bias, offset=offset)
        merged = heads.swapaxes(-3, -2).flatten(-2, -1)
        if merged.size:
            output = self.out_proj(merged)
        else:  # as when every head was removed: MLX multiplies an empty array only if it has two axes
            output = self.out_proj(merged.flatten(0, -2)).reshape(*merged.shape[:-1], self.dim)
        return dropped(output, self.output_dropout) if self.training else output

    def head_outputs(
        self,
        query: mx.array,
        key: mx.array | None = None,
        value: mx.array | None = None,
        *,
        mask: Mask | None = None,
        score_bias: Numbers | None = None,
        offset: Offset = None,
    ) -> mx.array:
        """Each head's output before `out_proj`, [..., H, Q, Dv]."""
        key = query if key is None else key
        value = key if value is None else value
        q, k = self._queries_and_keys(query, key)
        v = self._for_query_heads(_heads(self.v_proj, value, "value", self.value_dim, self.value_head_dim))
        layer_settings.check_inputs_agree(query.shape, key.shape, value.shape)
        attend: Callable[..., mx.array] = (
            functional.attention if self.scoring == "dot" else functional.additive_attention
        )
        dropout = self.dropout if self.training else 0.0
        options = self._score_options(score_bias, offset)
        heads = attend(q, k, v, mask=mask, dropout=dropout, **options)
        if self.gated:
            heads = heads * mx.sigmoid(_heads(self.gate_proj, query, "query", self.query_dim, self.value_head_dim))
        return taps.tapped(self, taps.Pass(q, k, mask, options), heads)

    def attention_weights(
        self,
        query: mx.array,
        key: mx.array | None = None,
        *,
        mask: Mask | None = None,
        score_bias: Numbers | None = None,
        offset: Offset = None,
        heads: Selection = None,
        rows: Selection = None,
    ) -> mx.array:
        """The weights [..., H, Q, K] before dropout, or the `heads` and `rows` asked for."""
        q, k = self._queries_and_keys(query, query if key is None else key)
        options = self._score_options(score_bias, offset)
        return functional.attention_weights(q, k, mask, heads=heads, rows=rows, **options)

    def _extra_repr(self) -> str:
        return f"dim={self.dim}, num_heads={self.num_heads}, head_dim={self.head_dim}, scoring={self.scoring!r}"

    def _queries_and_keys(self, query: mx.array, key: mx.array) -> tuple[mx.array, mx.array]:
        q = _heads(self.q_proj, query, "query", self.query_dim, self.head_dim)
        k = _heads(self.k_proj, key, "key", self.key_dim, self.head_dim)
        if self.qk_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return q, self._for_query_heads(k)

    def _for_query_heads(self, array: mx.array) -> mx.array:
        return mx.take(array, mx.array(self["kv_index"]), -3) if "kv_index" in self else array


def _heads(projection: nn.Module, x: mx.array, name: str, width: int, head_dim: int) -> mx.array:
    if not isinstance(x, mx.array):
        raise layer_settings.not_an_array(x, name, "an mlx.core.array")
    if x.ndim < 2 or x.shape[-1] != width:
        raise ValueError(f"expected {name} with a length axis and a last axis of {width}; got {list(x.shape)}")
    projected = projection(x)
    return projected.reshape(*x.shape[:-1], projected.shape[-1] // head_dim, head_dim).swapaxes(-3, -2)
