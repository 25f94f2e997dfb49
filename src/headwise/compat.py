"""torch's attention layer and function, with their arguments, mask polarity and state dict, on headwise's kernels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from headwise import masks
from headwise.backends import jagged
from headwise.backends.call import TorchFramework
from headwise.backends.dropout import dropped
from headwise.functional import attention, attention_weights
from headwise.masks import shapes
from headwise.masks.kinds import Dense, Mask, Padding
from headwise.masks.layer_settings import check_count
from headwise.nn import cache  # noqa: F401 (a saved program may take one, and this module is imported to load it)
from headwise.nn.observers import Pass, is_observed, padded_input, report
from headwise.nn.projections import check_tokens, in_projections, merge_heads, not_scriptable, project, split_heads
from headwise.nn.torch_masks import CAUSAL, check_mask_type, translate_masks

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias

__all__ = ["MultiheadAttention", "scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`. In a boolean `attn_mask`, True lets a pair take part."""
    if jagged.any_jagged(query, key, value):
        jagged.check_options(None, None, attn_mask=attn_mask)
        options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return jagged.attend(scaled_dot_product_attention, query, key, value, **options)
    q, k, v = _with_matching_heads(query, key, value, enable_gqa)
    mask, bias, offset = CAUSAL if is_causal else None, None, 0
    if type(attn_mask).__name__ == "CausalBias":  # importing this class would load the compiler
        mask, offset, attn_mask = CAUSAL, _causal_bias_offset(cast("CausalBias", attn_mask), q, k, is_causal), None
    elif attn_mask is not None:
        check_mask_type(attn_mask, "attn_mask")
        attn_mask = _with_rank(attn_mask, q.ndim)
        if attn_mask.dtype == torch.bool:
            mask = _both(mask, Dense(attn_mask, true_blocks=False))
        else:
            bias = attn_mask
    scale, dropout_p = None if scale is None else _number(scale), _number(dropout_p)
    try:
        output = attention(q, k, v, mask, offset=offset, scale=scale, score_bias=bias, dropout=dropout_p)
    except ValueError:
        if attn_mask is not None:  # if it is the cause, call it by the caller's name
            shapes.per_score(attn_mask, "attn_mask", shapes.check_sizes(q.shape, k.shape, v.shape), TorchFramework(q))
        raise
    return output[0] if query.ndim == key.ndim == value.ndim == 2 else output


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`. In its boolean masks, True hides a key."""

    # Heads may have been removed, so num_heads x head_dim is not always embed_dim.

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if check_count(embed_dim, "embed_dim") % check_count(num_heads, "num_heads"):
            raise ValueError(
                f"embed_dim must be divisible by num_heads; got {embed_dim} and {num_heads}. "
                "headwise.MultiHeadAttention takes any head_dim"
            )
        super().__init__(
            embed_dim, num_heads, dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first, device, dtype
        )
        self.register_forward_pre_hook(insist_on_being_called)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the weights that made it (after dropout) if `need_weights`."""
        if jagged.any_jagged(query, key, value):
            jagged.check_options(None, None, key_padding_mask=key_padding_mask, attn_mask=attn_mask)
            output, weights = self._forward_jagged(query, key, value, need_weights, is_causal)
        elif isinstance(query, Tensor) and query.is_nested:
            if not (query is key is value and key_padding_mask is None and attn_mask is None):
                raise ValueError("a strided nested tensor must be the query, the key and the value, with no mask")
            output, weights = self._forward_nested(query, need_weights, is_causal)
        else:
            q, k, v = self._project(query, key, value)
            batched = query.ndim == 3
            keep, mask, bias = translate_masks(
                (*q.shape[:3], k.shape[2]), q.device, batched, key_padding_mask, attn_mask, is_causal,
                extra_keys=self._extra_keys, need_weights=need_weights,
            )  # fmt: skip
            if keep is not None:
                mask = _both(mask, Padding(keep))
                v = torch.where(keep[:, None, :, None], v, 0) if need_weights else v  # 0 x NaN is NaN
            output, weights = self._attend(q, k, v, mask, bias, need_weights)
            if not batched:
                output, weights = output[0], None if weights is None else weights[0]
            elif not self.batch_first:
                output = output.transpose(0, 1).contiguous()
        if weights is not None and average_attn_weights:
            weights = weights.mean(-3) if self.num_heads else weights.sum(-3)
        return output, weights

    def __prepare_scriptable__(self) -> None:
        raise not_scriptable(self)

    def _forward_jagged(
        self, query: Tensor, key: Tensor, value: Tensor, need_weights: bool, is_causal: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The projections take all the texts' tokens at once. Only the weights are padded."""
        if self._extra_keys:
            raise ValueError("add_bias_kv and add_zero_attn cannot go with jagged tensors: pad them")
        if not (self.batch_first or (query.is_nested and key.is_nested and value.is_nested)):
            raise ValueError("jagged tensors are batch first, so dense ones can go with them only under batch_first")
        batches = jagged.unpack(3, query=query, key=key, value=value)
        projected = self._project(*(texts.rows for texts in batches))
        q, k, v = (texts.with_rows(heads.squeeze(0)) for texts, heads in zip(batches, projected, strict=True))
        causal, weights = CAUSAL if is_causal else None, []

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            heads, shares = self._heads(q, k, v, causal, None, need_weights)
            if shares is not None:
                weights.append(shares)
            return heads

        heads = jagged.attend_each(attend, q, k, v)
        if is_observed(self):
            report(self, Pass(*jagged.as_padded(q, k, causal, 0)[:3], {"offset": 0}, False))
        output = jagged.pack(heads.with_rows(self.out_proj(merge_heads(heads.rows))), query)
        queries, keys = max(q.lengths), max(k.lengths)
        weights = [pad(shares, (0, keys - shares.shape[3], 0, queries - shares.shape[2])) for shares in weights]
        return output, torch.cat(weights) if need_weights else None

    def _forward_nested(self, x: Tensor, need_weights: bool, is_causal: bool) -> tuple[Tensor, Tensor | None]:
        """The input that nn.TransformerEncoder makes of a padded batch in inference."""
        if x.ndim != 3 or self.in_proj_weight is None or self._extra_keys:
            raise ValueError(
                "a strided nested tensor must be [batch, length, embed_dim], in a layer without kdim, vdim, "
                "add_bias_kv or add_zero_attn"
            )
        samples = x.unbind()
        counts = [len(sample) for sample in samples]
        tokens = torch.cat(samples)
        check_tokens(tokens, "query", self.embed_dim)
        packed = self._linear(tokens, "query", self.in_proj_weight, self.in_proj_bias)
        padded = nn.utils.rnn.pad_sequence(list(packed.split(counts)), batch_first=True)
        if is_observed(self) and padded.shape[1] < padded_input.length:
            padded = pad(padded, (0, 0, 0, padded_input.length - padded.shape[1]))
        q, k, v = (split_heads(part, self.num_heads, self.head_dim) for part in padded.chunk(3, -1))
        mask = _both(masks.lengths(counts, counts), CAUSAL if is_causal else None)
        output, weights = self._attend(q, k, v, mask, None, need_weights)
        return torch.nested.as_nested_tensor([row[:count] for row, count in zip(output, counts, strict=True)]), weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as [B, H, length, D], with any extra keys and values at the end."""
        inputs = (query, "query", self.embed_dim), (key, "key", self.kdim), (value, "value", self.vdim)
        packed = self.in_proj_weight if query is key and key is value else None
        for x, name, width in inputs if packed is None else inputs[:1]:
            check_tokens(x, name, width)
        batch_axis = 0 if self.batch_first else 1
        if query.ndim > 3 or (packed is None and not _agree(query.shape, key.shape, value.shape, batch_axis)):
            layout = "[batch, length, width]" if self.batch_first else "[length, batch, width]"
            raise ValueError(
                f"expected query, key and value all {layout} with one batch size, or all [length, width], and as many "
                f"values as keys; got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
            )
        parts: Sequence[Tensor]
        if packed is not None:
            parts = self._linear(query, "query", packed, self.in_proj_bias).chunk(3, -1)
        else:
            parts = [
                self._linear(x, name, weight, bias)
                for (x, name, _), (weight, bias) in zip(inputs, in_projections(self), strict=True)
            ]
        if query.ndim == 2 or not self.batch_first:
            parts = [part[None] if part.ndim == 2 else part.transpose(0, 1) for part in parts]
        q, k, v = parts
        if self._extra_keys:
            k, v = self._with_extra(k, self.bias_k), self._with_extra(v, self.bias_v)
        heads, size = self.num_heads, self.head_dim
        return split_heads(q, heads, size), split_heads(k, heads, size), split_heads(v, heads, size)

    def _with_extra(self, tokens: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            tokens = torch.cat([tokens, learned.to(tokens.dtype).expand(tokens.shape[0], 1, tokens.shape[2])], 1)
        return pad(tokens, (0, 0, 0, 1)) if self.add_zero_attn else tokens

    def _linear(self, x: Tensor, name: str, weight: Tensor, bias: Tensor | None) -> Tensor:
        return project(lambda x: linear(x, weight, bias), x, name, self)

    @property
    def _extra_keys(self) -> int:
        return int(self.bias_k is not None) + int(bool(self.add_zero_attn))

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, bias: Tensor | None, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The output [B, Q, embed_dim], and the weights [B, H, Q, K]."""
        heads, weights = self._heads(q, k, v, mask, bias, need_weights)
        if is_observed(self):
            report(self, Pass(q, k, mask, {"offset": 0, "score_bias": bias}, False))
        return self.out_proj(merge_heads(heads)), weights

    def _heads(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, bias: Tensor | None, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The heads' outputs and weights."""
        share = _number(self.dropout) if self.training else 0.0
        if not need_weights:
            return attention(q, k, v, mask, offset=0, score_bias=bias, dropout=share), None
        weights = dropped(attention_weights(q, k, mask, offset=0, score_bias=bias), share)
        return weights @ v, weights


def insist_on_being_called(module: nn.Module, args: tuple[object, ...]) -> None:
    """Without a hook, nn.TransformerEncoderLayer in inference reads its attention's weights and never calls it."""


def _both(left: Mask | None, right: Mask | None) -> Mask | None:
    return right if left is None else left if right is None else left & right


def _number(value: float | Tensor) -> float:
    """torch takes an int, a bool, or a constant tensor with no axes, for a float."""
    if type(value) is float:
        return value
    if isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad:
        return value.item()
    return float(value) if isinstance(value, int) else cast(float, value)


def _agree(query: Sequence[int], key: Sequence[int], value: Sequence[int], batch_axis: int) -> bool:
    """Whether these shapes have one rank and batch size, and as many values as keys."""
    return len(query) == len(key) and key[:-1] == value[:-1] and (len(key) == 2 or query[batch_axis] == key[batch_axis])


def _causal_bias_offset(bias: "CausalBias", q: Tensor, k: Tensor, is_causal: bool) -> int:
    if is_causal:
        raise ValueError("pass a CausalBias or is_causal=True, not both")
    made_for, lengths = [bias.seq_len_q, bias.seq_len_kv], [q.shape[-2], k.shape[-2]]
    if made_for != lengths:
        raise ValueError(f"expected a CausalBias for the query and key lengths {lengths}; got one for {made_for}")
    return lengths[1] - lengths[0] if bias.variant.name == "LOWER_RIGHT" else 0


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim >= rank else tensor.view(*[1] * (rank - tensor.ndim), *tensor.shape)


def _with_matching_heads(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v of one rank, with torch's broadcasting of the head axis written out."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor) or x.is_nested:
            found = "a strided nested one" if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{name} must be a dense or a jagged torch.Tensor; got {found}")
    q, k, v = query, key, value
    if not q.ndim == k.ndim == v.ndim >= 3:
        if min(q.ndim, k.ndim, v.ndim) < 2:
            found = f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
            raise ValueError(f"expected query, key and value of shape [..., length, width]; got {found}")
        rank = max(3, q.ndim, k.ndim, v.ndim)
        q, k, v = _with_rank(q, rank), _with_rank(k, rank), _with_rank(v, rank)
    counts = q.shape[-3], k.shape[-3], v.shape[-3]
    if counts[0] == counts[1] == counts[2]:
        return q, k, v
    heads = counts[0] if enable_gqa else max(counts)
    if not all(count == heads or count == 1 or (enable_gqa and count and heads % count == 0) for count in counts):
        rule = "the key's and value's to divide the query's" if enable_gqa else "them equal or 1 (see enable_gqa)"
        raise ValueError(f"query, key and value have {list(counts)} heads along axis -3; expected {rule}")
    kv_heads = counts[1] if counts[1] == counts[2] else heads
    return _with_heads(q, heads), _with_heads(k, kv_heads), _with_heads(v, kv_heads)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] == heads:
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]).flatten(-4, -3)
