"""Turn the stacks and sublayers of a `Structure` into the core's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.packing import Packer, Unsupported
from headwise.backends.cpu import specs
from headwise.models.short_heads import short_heads_of, shortening_of
from headwise.models.stock_code import is_library_function
from headwise.models.structure import Embeddings, FeedForward, Norm, Site, Stack, UnitGroup

_ACTIVATIONS: dict[specs.Activation, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu,
    "gelu_tanh": partial(torch.ops.aten.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": torch.ops.aten.relu,
    "silu": torch.ops.aten.silu,
    "tanh": torch.ops.aten.tanh,
}
_CACHE_TYPES: dict[torch.dtype, specs.CacheType] = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def stack_spec(stack: Stack, packer: Packer, dtype: torch.dtype) -> specs.StackSpec:
    blocks = []
    for block in stack.blocks:
        *sites, last = block.sublayers
        crossing = [site.cross if isinstance(site, Site) else None for site in sites]
        if crossing not in ([False], [False, True]) or not isinstance(last, FeedForward):
            raise Unsupported("a layer is not self-attention, perhaps cross attention, and a feed-forward sublayer")
        attention, *cross = (_attention_spec(site, stack, packer) for site in sites if isinstance(site, Site))
        feed_forward = feed_forward_spec(last, packer)._replace(norms=_norms_of(last))
        blocks.append(specs.BlockSpec(attention, feed_forward, *cross))
    linear = None if stack.embeddings is None else stack.embeddings.projection
    widen = None if linear is None else packer.projection(linear)
    stored = cache_type(dtype, packer.precisions, is_turned=packer.is_turned)
    return specs.StackSpec(tuple(blocks), norm_spec(stack.first_norm), widen, norm_spec(stack.last_norm), stored)


def cache_type(dtype: torch.dtype, precisions: set[str], *, is_turned: bool) -> specs.CacheType:
    """What a model of this dtype, with weights of these precisions, holds its keys and values in."""
    # The unturned int8 of format 2 ran on a float32 cache, and a narrower one would change its outputs.
    is_narrow = is_turned if "int8" in precisions else "int4" in precisions
    return _CACHE_TYPES.get(dtype, "float16" if is_narrow else "float32")


def feed_forward_spec(group: FeedForward, packer: Packer) -> specs.FeedForwardSpec:
    """Without its norms."""
    activation, is_gated = activation_name(group.activation), "gate" in group.inputs
    up = packer.projection(*(group.inputs[role] for role in ("gate", "up") if role in group.inputs))
    return specs.FeedForwardSpec(up, packer.projection(group.output), activation, is_gated)


def activation_name(activation: Any) -> specs.Activation:
    """Found by its values, since a class may compute one of several. A module's code has been checked by now."""
    if isinstance(activation, nn.Identity):
        return "none"
    if isinstance(activation, nn.Module) or is_library_function(activation):
        sizes = torch.logspace(-5, 4, 64, dtype=torch.float32, device="cpu")
        probe = torch.cat([-sizes, sizes])
        found = getattr(activation, "forward", activation)(probe.clone())
        for name, formula in _ACTIVATIONS.items():
            if found.shape == probe.shape and torch.allclose(found, formula(probe), rtol=1e-5, atol=1e-6):
                return name
    raise Unsupported(f"the core lacks its activation, {activation!r:.40}")


def _attention_spec(site: Site, stack: Stack, packer: Packer) -> specs.AttentionSpec:
    if site.softcap is not None and not site.softcap > 0:
        raise Unsupported("its soft-cap is not positive")
    spec = specs.AttentionSpec(
        qkv=packer.projection(*(site.inputs[role] for role in ("q" if site.cross else "qkv"))),
        output=packer.projection(site.output),
        head_size=site.head_size,
        kv_index=site.kv_index,
        scale=site.scale,
        softcap=site.softcap or 0.0,
        norms=_norms_of(site),
        query_norm=norm_spec(site.query_norm),
        key_norm=norm_spec(site.key_norm),
    )
    if site.cross:
        return spec._replace(source=packer.projection(site.inputs["k"], site.inputs["v"]))
    spec = spec._replace(causal=site.causal or stack.causal, window=site.window)
    if (shortening := shortening_of(site.module)) and (kv_heads := tuple(sorted({*short_heads_of(site).values()}))):
        spec = spec._replace(short_heads=specs.ShortHeads(kv_heads, shortening.first, shortening.window))
    if site.rotation is not None:
        return spec._replace(positions="rotary", rotation=stack.rotations.index(site.rotation))
    if stack.embeddings is not None and stack.embeddings.relative_bias is not None:
        return spec._replace(positions="relative", bias_rows=tuple(head.index for head in site.heads))
    if stack.embeddings is not None and site.position_inputs and site.heads:
        keys, queries = (_projected_positions(site, role, stack.embeddings, packer) for role in "kq")
        return spec._replace(positions="disentangled", position_keys=keys, position_queries=queries)
    return spec


def _projected_positions(site: Site, role: str, embeddings: Embeddings, packer: Packer) -> Tensor | None:
    """[heads, buckets, head size]. They depend on no input, so they are made once."""
    if role not in site.position_inputs:
        return None
    table, norm = embeddings.relative_states, embeddings.relative_norm
    if table is None or (norm is not None and type(norm) is not nn.LayerNorm):
        raise Unsupported("its relative positions are not the family's own")
    states = table.weight if norm is None else norm.forward(table.weight)
    projected = packer.projection(site.inputs[site.position_inputs[role]])(states.float())
    return projected.unflatten(1, (-1, site.head_size)).transpose(0, 1).contiguous()


def _norms_of(group: UnitGroup) -> specs.SublayerNorms:
    norms = specs.SublayerNorms(*map(norm_spec, (group.norm_before, group.norm_output, group.norm_after)))
    if group.output_scale is None:
        return norms
    if norms.output is not None:
        raise Unsupported("the core lacks a scale after a norm")
    return norms._replace(output=specs.NormSpec("scale", group.output_scale.float(), None, 0.0))


def norm_spec(norm: Norm | None) -> specs.NormSpec | None:
    if norm is None:
        return None
    if norm.kind is None:
        raise Unsupported(f"the core lacks its {type(norm.module).__name__}")
    weight, bias = (None if each is None else each.float() for each in (norm.weight, norm.bias))
    return specs.NormSpec(norm.kind, weight, bias, norm.eps)
