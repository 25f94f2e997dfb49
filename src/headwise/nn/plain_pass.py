"""Self attention in inference, on a layer that nothing hooks or wraps, in as few operations as it takes.

On a few tokens, calling four modules and reshaping their results takes longer than the arithmetic does.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.modules import module as every_module

from headwise import functional
from headwise.backends.call import is_readable
from headwise.masks import Mask

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")
_LINEAR_FORWARD = nn.Linear.forward


def attend(layer: Any, x: Tensor, mask: Mask | None) -> Tensor | None:
    """The layer's output, or None if it must take its usual steps."""
    if torch.is_grad_enabled() or not (
        is_readable(x) and x.layout is torch.strided and not x.is_nested and x.ndim == 3
    ):
        return None
    if layer.training or layer._forward_pre_hooks or "head_outputs" in vars(layer) or layer.scoring != "dot":
        return None
    if len(layer._modules) != len(_PROJECTIONS) or layer.rotary is not None or layer.kv_index is not None:
        return None
    if (weights := _bare_weights(layer._modules)) is None:
        return None
    batch, length, width = x.shape
    heads, groups, size, value_size = layer.num_heads, layer.num_kv_heads, layer.head_dim, layer.value_head_dim
    try:
        rows = x.reshape(batch * length, width)
        q = _heads(linear(rows, *weights[0]), batch, length, heads, size)
        k = _heads(linear(rows, *weights[1]), batch, length, groups, size)
        v = _heads(linear(rows, *weights[2]), batch, length, groups, value_size)
    except RuntimeError:  # the usual steps say what is wrong with x
        return None
    found = functional.attention(q, k, v, mask, scale=layer.scale, softcap=layer.softcap, alibi=layer.alibi)
    return linear(found.transpose(1, 2).flatten(2), *weights[3])


def _bare_weights(modules: dict[str, Any]) -> list[tuple[Tensor, Tensor | None]] | None:
    """Each projection's weight and bias, if calling it would do nothing but apply them."""
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return None
    found: list[tuple[Any, Any]] = []
    for name in _PROJECTIONS:
        module = modules.get(name)
        if type(module) is not nn.Linear or module._forward_hooks or module._forward_pre_hooks:
            return None
        parameters = module._parameters
        if "forward" in vars(module) or type(parameters.get("weight")) is not nn.Parameter or "bias" not in parameters:
            return None
        found.append((parameters["weight"], parameters["bias"]))
    return found if nn.Linear.forward is _LINEAR_FORWARD else None


def _heads(rows: Tensor, batch: int, length: int, heads: int, size: int) -> Tensor:
    """`split_heads`, in one operation."""
    step = heads * size
    if rows.stride() != (step, 1):
        raise RuntimeError("the projection is not as wide as the heads")
    return rows.as_strided((batch, heads, length, size), (length * step, size, step, 1))
