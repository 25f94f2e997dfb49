"""For each family that computes attention itself, a subclass that calls transformers' attention interface instead.

A module takes its subclass, and its model's config, while it is patched and once it has lost heads.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.bloom.modeling_bloom import BloomAttention
from transformers.models.deberta_v2.modeling_deberta_v2 import DisentangledSelfAttention
from transformers.models.mpnet.modeling_mpnet import MPNetSelfAttention

from headwise.models.stock_code import class_defining, stock_method

Attended = tuple[Tensor, Tensor | None]


def _unless_replaced(forward: Callable) -> Any:
    """Ours does the work of the family's own forward. One that the user has put on that class runs as it is."""

    @wraps(forward)
    def choose(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        base = type(self).__mro__[1]
        return (forward if _has_stock_forward(base, base.forward) else base.forward)(self, *args, **kwargs)  # type: ignore[attr-defined]

    return choose


@torch.compiler.assume_constant_result
def _has_stock_forward(kind: type, forward: Callable) -> bool:
    return stock_method(class_defining(kind, "forward"), "forward") is not None


class MPNet(MPNetSelfAttention):
    @_unless_replaced
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_bias: Tensor | None = None,
        output_attentions: bool = False,
        **kwargs: object,
    ) -> tuple[Tensor | None, ...]:
        size = self.attention_head_size
        q, k, v = (_by_head(project(hidden_states), size) for project in (self.q, self.k, self.v))
        merged, weights = _attend(
            self, q, k, v, attention_mask, position_bias, size**-0.5, self.dropout, output_attentions
        )
        return (self.o(merged), weights) if output_attentions else (self.o(merged),)


class Deberta(DisentangledSelfAttention):
    @_unless_replaced
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor,
        output_attentions: bool = False,
        query_states: Tensor | None = None,
        relative_pos: Tensor | None = None,
        rel_embeddings: Tensor | None = None,
    ) -> Attended:
        size = self.attention_head_size
        q = _by_head(self.query_proj(hidden_states if query_states is None else query_states), size)
        k, v = _by_head(self.key_proj(hidden_states), size), _by_head(self.value_proj(hidden_states), size)
        terms = 1 + len({"c2p", "p2c"} & {*self.pos_att_type})
        # The stock module spreads a padded query evenly over all keys.
        seen = attention_mask.bool()
        padded = ~seen.any(-1, keepdim=True)
        bias = None
        if self.relative_attention and terms > 1:
            positions = self.pos_dropout(rel_embeddings)
            bias = self.disentangled_attention_bias(q.flatten(0, 1), k.flatten(0, 1), relative_pos, positions, terms)
            bias = bias.unflatten(0, q.shape[:2]).masked_fill(padded, 0)
        q, scale = q.masked_fill(padded, 0), (size * terms) ** -0.5
        merged, weights = _attend(self, q, k, v, seen | padded, bias, scale, self.dropout, output_attentions)
        return merged, weights if output_attentions else None


class Bloom(BloomAttention):
    is_causal = True

    @_unless_replaced
    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor,
        alibi: Tensor,
        attention_mask: Tensor | None,
        layer_past: Cache | None = None,
        use_cache: bool = False,
        output_attentions: bool = False,
        **kwargs: object,
    ) -> Attended:
        q, k, v = self._reshape(self.query_key_value(hidden_states))
        if layer_past is not None:
            k, v = layer_past.update(k, v, self.layer_idx)  # type: ignore[arg-type]
        bias = alibi.unflatten(0, (len(q), -1))
        merged, weights = _attend(
            self, q, k, v, attention_mask, bias, self.inv_norm_factor, self.attention_dropout, output_attentions
        )
        return residual + nn.functional.dropout(self.dense(merged), self.hidden_dropout, self.training), weights


def eager_attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Attended:
    """Runs while the model is not patched. pruned.py finds it by this name, as in transformers' own files."""
    scores = query @ key.mT * options["scaling"]
    if options["position_bias"] is not None:
        scores = scores + options["position_bias"]
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attention_mask, torch.finfo(scores.dtype).min)
    elif attention_mask is not None:
        scores = scores + attention_mask
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
    weights = nn.functional.dropout(weights, options["dropout"], module.training)
    return (weights @ value).transpose(1, 2), weights


def _by_head(projected: Tensor, size: int) -> Tensor:
    return projected.unflatten(-1, (-1, size)).transpose(1, 2)


def _attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float,
    dropout: nn.Dropout,
    weights_wanted: bool,
) -> Attended:
    config = vars(module).get("config")  # gone if another thread's `record` block has just ended
    function = ALL_ATTENTION_FUNCTIONS.get(getattr(config, "_attn_implementation", ""), eager_attention_forward)
    options = {"position_bias": bias, "scaling": scale, "dropout": dropout.p * dropout.training}
    output, weights = function(module, q, k, v, mask, output_attentions=weights_wanted, **options)
    return output.flatten(2), weights
