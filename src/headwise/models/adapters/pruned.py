"""What a pruned transformers module needs beyond smaller matrices, under whichever attention function is active.

A module finds its attention function by the name in its config. One with uneven query groups, a shared position bias,
short heads or no heads gets a wrapper around its config that names `attend` below, which adapts the call and passes it
on.
"""

import copy
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from headwise.models.backend_masks import ModelMask
from headwise.models.edits import delete_for_good, set_for_good
from headwise.models.short_heads import SHORTENING, Shortening, shortening_of
from headwise.models.short_masks import shortened, shortened_tensor
from headwise.nn.observers import is_observed

_NAME = "headwise_pruned"
_FEW_QUERIES = 32


class PrunedConfig:
    """The model's own config in all but the name of its attention function, and its number of heads."""

    _attn_implementation = _NAME

    def __init__(self, config: "PreTrainedConfig | PrunedConfig", kv_index: tuple[int, ...] | None) -> None:
        self.real: PreTrainedConfig = config.real if isinstance(config, PrunedConfig) else config
        self.kv_index = kv_index  # each query head's KV head, where the groups are uneven

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "real":
            raise AttributeError(name)
        return getattr(self.real, name)


StandInConfig = PrunedConfig  # the name in older pickles


class EmptiedProjection(nn.Linear):
    """A projection of a layer with no heads. Its weight is empty, and it acts as if for one head of zeros.

    That placeholder keeps reshapes valid, and lets the KV cache count its length.
    """

    def forward(self, input: Tensor) -> Tensor:
        output = input.new_zeros((*input.shape[:-1], self.out_features))
        if self.bias is not None and self.bias.numel():
            output = output + self.bias
        return _depending_on(output, input, *self.parameters()) if self.training else output


def shorten(module: Any, shortening: Shortening | None) -> None:
    """Give an attention module these short heads, or none."""
    if shortening is not None:
        set_for_good(module, SHORTENING, shortening)
        if not isinstance(module.config, PrunedConfig):
            module.config = PrunedConfig(module.config, None)
    elif shortening_of(module) is not None:
        delete_for_good(module, SHORTENING)
        if "kept_heads" not in vars(module):
            module.config = module.config.real


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    kept = list(getattr(module, "kept_heads", range(query.shape[1])))
    if not kept:
        if is_observed(module):  # recording takes the position of cross attention's queries from this pass
            ALL_ATTENTION_FUNCTIONS["headwise"](module, query, key, value, attention_mask)
        output = _depending_on(query, key, value) if module.training else query
        return output.transpose(1, 2), query.new_zeros((query.shape[0], 0, query.shape[2], key.shape[2]))
    if options.get("position_bias") is not None:
        options["position_bias"] = options["position_bias"][:, kept]

    config, kv_index = module.config.real, module.config.kv_index
    name = config._attn_implementation
    function = ALL_ATTENTION_FUNCTIONS.get_interface(name, sys.modules[type(module).__module__].eager_attention_forward)
    if "flash" in name:  # these pick their kernel by the name in the module's config
        module = copy.copy(module)
        module.config = config

    def call(heads: Sequence[int], query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
        mask = attention_mask
        if (shortening := shortening_of(module)) is not None:
            is_short = [head in shortening.heads for head in heads]
            if not isinstance(mask, ModelMask):
                mask = _tensor_mask(mask, name, query, key, options.get("sliding_window"))
            narrow: Any = shortened if isinstance(mask, ModelMask) else shortened_tensor
            mask = narrow(mask, is_short, shortening.first, shortening.window)
        return function(module, query, key, value, mask, **options)

    if kv_index is None:
        return call(kept, query, key, value)
    if name == "headwise" and (is_observed(module) or query.shape[2] > _FEW_QUERIES):
        return call(kept, query, key[:, list(kv_index)], value[:, list(kv_index)])

    # Filling the short groups with repeats of a query head costs less than copying the whole cache on every step.
    size = module.num_key_value_groups
    filled = [
        kv_index.index(kv) + min(slot, kv_index.count(kv) - 1) for kv in range(key.shape[1]) for slot in range(size)
    ]
    real = [kv * size + head - kv_index.index(kv) for head, kv in enumerate(kv_index)]
    output, weights = call([kept[head] for head in filled], query[:, filled], key, value)
    return output[:, :, real], None if weights is None else weights[:, real]


def _tensor_mask(mask: Any, name: str, query: Tensor, key: Tensor, sliding_window: int | None) -> Tensor:
    """All that the attention function of this name would hide."""
    queries, keys = query.shape[2], key.shape[2]
    if name not in ("headwise", "sdpa", "eager"):
        raise ValueError(f"this model has short heads, which the attention {name!r} cannot obey: call headwise.patch")
    if sliding_window is not None and keys >= sliding_window:
        raise ValueError(
            "this model has short heads, and past its sliding window a 4-D mask does not say where a text starts: "
            "call headwise.patch, and give a 2-D attention_mask"
        )
    if mask is None:  # sdpa is then causal from the first key, or has one query that sees them all
        return query.new_ones((1, 1, queries, keys), dtype=torch.bool).tril(0 if queries > 1 else keys)
    return mask[..., :keys]


def _depending_on(result: Tensor, *sources: Tensor) -> Tensor:
    """Give `sources` gradients of zero, not None: distributed training waits for every parameter."""
    return result + sum(source[..., :0].sum().to(result.dtype) for source in sources)


AttentionInterface.register(_NAME, attend)
