"""The attention function for transformers. Importing this module registers it under the name "headwise"."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from headwise import masks
from headwise.functional import attention, attention_weights
from headwise.masks import Mask
from headwise.models.adapters.families import UNSUPPORTED_OPTIONS
from headwise.models.adapters.transformers import NAME, replaced_attention, was_eager
from headwise.models.backend_masks import ModelMask, make_mask
from headwise.nn.observers import Pass, is_observed, report

try:
    from transformers.utils.output_capturing import _active_collector
except ImportError as error:  # a private name, for which there is no public one
    raise ImportError(
        "headwise does not support this release of transformers: pip install 'transformers==5.27.*'"
    ) from error


class Replaced(NamedTuple):
    """In models that the first release pickled: what a config and its sub-configs used before patching."""

    implementations: tuple[str | None, ...]


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: ModelMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output [B, Q, H, Dv], and the weights where the model was asked for them."""
    for keyword in UNSUPPORTED_OPTIONS:
        if kwargs.get(keyword) is not None:
            raise TypeError(f"{type(module).__name__} needs the option `{keyword}`, which headwise lacks")
    users_own = None if torch.compiler.is_compiling() else replaced_attention(module)
    weights_wanted = kwargs.get("output_attentions") or _model_collects_weights()
    given = {"softcap": softcap, "position_bias": position_bias, "s_aux": s_aux}
    offset: int | Tensor | None = None
    first_key, blind = 0, None
    if isinstance(attention_mask, ModelMask) and attention_mask.has_one_key and key.shape[2] > 1:
        # A chunked prefill cuts an encoder's mask to one column. Stock broadcasts it, and adds it to any position bias.
        attention_mask = attention_mask.additive() == 0 if position_bias is None else attention_mask.additive()
    if isinstance(attention_mask, ModelMask):
        mask, offset, first_key = attention_mask.mask, attention_mask.offset, attention_mask.first_key
        if weights_wanted:  # activation checkpointing repeats this call after the model has stopped collecting
            attention_mask.weights_wanted = True
        weights_wanted = attention_mask.weights_wanted
        # Stock masks by a finite bias in these cases, so a query that sees no key spreads its weight over them all.
        if s_aux is None and (was_eager(module) or position_bias is not None):
            blind = attention_mask.blind_queries()
    elif attention_mask is None:
        mask = _implied_mask(module, kwargs)
    else:
        mask, position_bias = _split_tensor_mask(attention_mask, position_bias, query)

    if weights_wanted or is_observed(module):
        options: dict[str, Any] = {"offset": offset, "scale": scaling, "softcap": softcap}
        options.update(score_bias=position_bias, sink_logits=s_aux)
        if is_observed(module):
            past = first_key + int(key.shape[2] - query.shape[2] if offset is None else offset)
            extends_cache = past > 0 and (offset is not None or _is_causal(module, kwargs))
            report(module, Pass(query, key, mask, options, extends_cache, first_key))
        if weights_wanted and users_own is None:
            # As in eager attention, the output is made from the weights returned, so that gradients reach them.
            weights = attention_weights(query, key, mask, **options)
            weights = weights if blind is None else weights.masked_fill(blind, 1 / key.shape[2])
            weights = nn.functional.dropout(weights, dropout)
            output = weights @ value.repeat_interleave(query.shape[1] // max(1, value.shape[1]), 1)
            return output.transpose(1, 2).contiguous(), weights

    if users_own is not None:
        dense = attention_mask.additive() if isinstance(attention_mask, ModelMask) else attention_mask
        kwargs |= {name: value for name, value in given.items() if value is not None}
        return users_own(module, query, key, value, dense, dropout=dropout, scaling=scaling, **kwargs)

    output = attention(
        query,
        key,
        value,
        mask,
        offset=offset,
        scale=scaling,
        softcap=softcap,
        score_bias=position_bias,
        sink_logits=s_aux,
        dropout=dropout or 0.0,
    )
    if blind is not None:
        means = value.mean(2, keepdim=True).repeat_interleave(query.shape[1] // max(1, value.shape[1]), 1)
        output = torch.where(blind, means.to(output.dtype), output)
    return output.transpose(1, 2).contiguous(), None


def _model_collects_weights() -> bool:
    """Some models (GPT-2, and any that is told by its config) keep `output_attentions` from their modules."""
    collected = _active_collector.global_var if torch.compiler.is_compiling() else _active_collector.get()
    return bool(collected) and any(name.endswith("attentions") for name in collected)


def _is_causal(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    causal = kwargs.get("is_causal")
    return getattr(module, "is_causal", False) if causal is None else causal


def _implied_mask(module: nn.Module, kwargs: dict[str, Any]) -> Mask | None:
    causal, width = _is_causal(module, kwargs), kwargs.get("sliding_window")
    if width is not None:
        return masks.window(width - 1, 0 if causal else width - 1)
    return masks.causal() if causal else None


def _split_tensor_mask(tensor: Tensor, bias: Tensor | None, query: Tensor) -> tuple[Mask | None, Tensor | None]:
    """A ready-made mask says everything: booleans are True where seen, and numbers are added to the scores."""
    tensor = tensor[(None,) * (4 - tensor.ndim)]
    if tensor.dtype == torch.bool:
        return masks.allow(tensor), bias
    if not tensor.is_floating_point():
        raise TypeError(f"a 4-D attention mask must hold booleans (True is seen) or floats to add; got {tensor.dtype}")
    if tensor.dtype == torch.float64 != query.dtype:
        tensor = tensor.float()
    return None, tensor if bias is None else bias + tensor


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
