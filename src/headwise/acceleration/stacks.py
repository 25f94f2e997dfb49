"""Turn the stacks and sublayers of a `Structure` into the core's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.packing import Packer, Unsupported
from headwise.backends.cpu import specs
from headwise.models.stock_code import is_library_function
from headwise.models.structure import FeedForward, Norm, Site, Stack, UnitGroup

_ACTIVATIONS: dict[specs.Activation, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu,
    "gelu_tanh": partial(torch.ops.aten.gelu, approximate="tanh"),
    "relu": torch.ops.aten.relu,
    "silu": torch.ops.aten.silu,
    "tanh": torch.ops.aten.tanh,
}
_CACHE_TYPES: dict[torch.dtype, specs.CacheType] = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def stack_spec(stack: Stack, packer: Packer, dtype: torch.dtype) -> specs.StackSpec:
    assert stack.embeddings is not None
    blocks = []
    for block in stack.blocks:
        site, *others = block.sublayers
        if not isinstance(site, Site) or len(others) != 1 or not isinstance(others[0], FeedForward):
            raise Unsupported("a layer is not self-attention and then a feed-forward sublayer")
        feed_forward = feed_forward_spec(others[0], packer)._replace(norms=_norms_of(others[0]))
        blocks.append(specs.BlockSpec(_attention_spec(site, stack, packer), feed_forward))
    widen = None if (linear := stack.embeddings.projection) is None else packer.projection(linear)
    # Format 2 ran on a float32 cache, and a narrower one would change its outputs.
    is_wide = packer.precisions <= {"float32"} or packer.is_unturned_int8
    cache_type = _CACHE_TYPES.get(dtype, "float32" if is_wide else "float16")
    return specs.StackSpec(tuple(blocks), _norm(stack.first_norm), widen, _norm(stack.last_norm), cache_type)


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
    assert stack.embeddings is not None
    if site.softcap is not None and not site.softcap > 0:
        raise Unsupported("its soft-cap is not positive")
    spec = specs.AttentionSpec(
        qkv=packer.projection(*(site.inputs[role] for role in "qkv")),
        output=packer.projection(site.output),
        head_size=site.head_size,
        kv_index=site.kv_index,
        scale=site.scale,
        softcap=site.softcap or 0.0,
        causal=site.causal,
        window=site.window,
        norms=_norms_of(site),
        query_norm=_norm(site.query_norm),
        key_norm=_norm(site.key_norm),
    )
    if site.rotation is not None:
        return spec._replace(positions="rotary", rotation=stack.rotations.index(site.rotation))
    if stack.embeddings.relative_bias is not None:
        return spec._replace(positions="relative", bias_rows=tuple(head.index for head in site.heads))
    return spec


def _norms_of(group: UnitGroup) -> specs.SublayerNorms:
    return specs.SublayerNorms(*map(_norm, (group.norm_before, group.norm_output, group.norm_after)))


def _norm(norm: Norm | None) -> specs.NormSpec | None:
    if norm is None:
        return None
    if norm.kind is None:
        raise Unsupported(f"the core lacks its {type(norm.module).__name__}")
    weight, bias = (None if each is None else each.float() for each in (norm.weight, norm.bias))
    return specs.NormSpec(norm.kind, weight, bias, norm.eps)
