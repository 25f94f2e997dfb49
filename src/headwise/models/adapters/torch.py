"""Describe torch's attention and Transformer layers, and our own layer, and keep them working once they are cut."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from headwise.models.adapters.layouts import BlockLayout, FeedForwardLayout, Location, site_at
from headwise.models.edits import set_for_good
from headwise.models.linear import Linear, Rows, features, keep_along
from headwise.models.structure import FeedForward, Norm, Site
from headwise.models.torch_layers import is_torchs, swap_in
from headwise.nn.layer import MultiHeadAttention

_ENCODER = BlockLayout(
    {"self_attn": "norm1", "": "norm2"},
    (FeedForwardLayout({"linear1": "up"}, "linear2", "activation"),),
    last_norm="norm",
)
_BLOCKS: dict[type, BlockLayout] = {
    nn.TransformerEncoderLayer: _ENCODER,
    nn.TransformerDecoderLayer: replace(
        _ENCODER, sublayers={"self_attn": "norm1", "multihead_attn": "norm2", "": "norm3"}
    ),
}


def is_attention(module: nn.Module) -> bool:
    return isinstance(module, MultiHeadAttention | nn.MultiheadAttention)


def cross_attention_name(block: nn.Module) -> str | None:
    return "multihead_attn" if isinstance(block, nn.TransformerDecoderLayer) else None


def block_layouts(site: Site, block: Any) -> tuple[BlockLayout, ...]:
    return (replace(_BLOCKS[type(block)], pre_norm=block.norm_first),) if type(block) in _BLOCKS else ()


def describe(location: Location, stack: str, layer: int, cross: bool) -> Site:
    module: Any = location.module
    if isinstance(module, MultiHeadAttention):
        roles = ("q", "k", "v", "gate") if module.gated else "qkv"
        facts: dict[str, Any] = {
            "inputs": {role: Linear(getattr(module, f"{role}_proj")) for role in roles},
            "size": module.value_head_dim,
            "group": module.num_heads // max(1, module.num_kv_heads),
            "kv_index": module.kv_index,
            "scale": module.head_dim**-0.5 if module.scale is None else module.scale,
            "after_cut": _after_ours_cut,
        }
        if module.qk_norm is not None:
            facts |= {"query_norm": _head_norm(module.q_norm), "key_norm": _head_norm(module.k_norm)}
    else:
        facts = {"inputs": input_projections(module), "size": module.head_dim, "scale": module.head_dim**-0.5}
        facts["after_cut"] = _after_torchs_cut
        if is_torchs(module) and (
            not location.path or type(module) is not nn.MultiheadAttention or "forward" in vars(module)
        ):
            facts["obstacle"] = (
                "a bare or customised nn.MultiheadAttention cannot be swapped in place. Use "
                "headwise.compat.MultiheadAttention, which loads its state dict"
            )
    return site_at(location, stack, layer, module.num_heads, output=Linear(module.out_proj), cross=cross, **facts)


def input_projections(module: Any) -> dict[str, Linear]:
    """Of torch's attention, by role."""
    inputs, width = {}, module.num_heads * module.head_dim
    for part, role in enumerate("qkv"):
        span = part * width, (part + 1) * width
        weights = Rows("in_proj_weight", *span) if module._qkv_same_embed_dim else Rows(f"{role}_proj_weight")
        inputs[role] = Linear(module, weights, Rows("in_proj_bias", *span))
    return inputs


def after_units_cut(group: FeedForward, kept: Sequence[int]) -> None:
    """torch's layers read every width from their weights."""


def _head_norm(module: nn.Module) -> Norm:
    return Norm(module, "rms" if type(module) is nn.RMSNorm else "layer" if type(module) is nn.LayerNorm else None)


def _after_ours_cut(site: Site, kept: Sequence[int]) -> None:
    layer: Any = site.module
    keep_along(layer, "score_weight", kept)
    if not isinstance(layer.alibi, tuple):
        keep_along(layer, "alibi", kept)
    layer._keep_heads(kept)


def _after_torchs_cut(site: Site, kept: Sequence[int]) -> None:
    swap_in(nn.ModuleList([site.module]))
    for name in ("bias_k", "bias_v"):
        keep_along(site.module, name, features(kept, site.size), axis=-1)
    set_for_good(site.module, "num_heads", len(kept))
