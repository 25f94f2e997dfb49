"""The mask arguments of torch's attention layer, as headwise's masks. In their booleans, True hides a key."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from headwise import masks
from headwise.backends.call import is_readable
from headwise.masks import Mask

CAUSAL = masks.causal()


def translate_masks(
    scores: tuple[int, ...],
    device: torch.device,
    batched: bool,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    is_causal: bool,
    *,
    extra_keys: int = 0,
    need_weights: bool = False,
) -> tuple[Tensor | None, Mask | None, Tensor | None]:
    """For scores of shape [B, H, Q, K]: the keys to keep [B, K], any other mask, and the score bias.

    The last `extra_keys` are not in the given masks, and every query sees them.
    """
    if attn_mask is None and key_padding_mask is None and not is_causal:
        return None, None, None
    batch, heads, queries, keys = scores
    keys -= extra_keys
    keep = mask = bias = None
    if attn_mask is not None:
        _check_mask(attn_mask, "attn_mask", [queries, keys], [batch * heads, queries, keys])
        # As in torch, is_causal replaces attn_mask unchecked only with no padding mask and no weights.
        if not (is_causal and key_padding_mask is None and not need_weights):
            pairs = _as_flags_if_possible(attn_mask) if attn_mask.ndim == 2 else attn_mask
            is_causal = is_causal and hides_just_the_future(pairs)
            if not is_causal:
                pairs = pad(pairs, (0, extra_keys)) if extra_keys else pairs
                pairs = pairs.unflatten(0, (batch, heads)) if pairs.ndim == 3 else pairs
                mask, bias = (masks.block(pairs), None) if pairs.dtype == torch.bool else (None, pairs)
    if is_causal:
        mask = CAUSAL
        if extra_keys:
            mask = mask | masks.padding(torch.arange(keys + extra_keys, device=device)[None] >= keys)
    if key_padding_mask is not None:
        _check_mask(key_padding_mask, "key_padding_mask", [batch, keys] if batched else [keys])
        padding = _as_flags_if_possible(key_padding_mask if batched else key_padding_mask[None])
        padding = pad(padding, (0, extra_keys)) if extra_keys else padding
        if padding.dtype == torch.bool:
            keep = ~padding
        else:
            bias = padding[:, None, None] if bias is None else bias + padding[:, None, None]
    return keep, mask, bias


def hides_just_the_future(mask: Tensor) -> bool:
    if mask.dtype != torch.bool or mask.ndim != 2 or not is_readable(mask):
        return False
    return torch.equal(mask, torch.ones_like(mask).triu_(1))


def check_mask_type(mask: object, name: str) -> None:
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{name} must be a boolean or floating-point tensor; got {found}")


def _check_mask(mask: Tensor, name: str, *allowed: list[int]) -> None:
    check_mask_type(mask, name)
    if not any(mask.ndim == len(shape) and list(mask.shape) == shape for shape in allowed):
        raise ValueError(f"expected {name} of shape {' or '.join(map(str, allowed))}; got {list(mask.shape)}")


def _as_flags_if_possible(mask: Tensor) -> Tensor:
    """torch's transformer layers turn boolean masks into 0 and -inf. As booleans again, they let work be skipped."""
    if mask.dtype == torch.bool or mask.requires_grad or not is_readable(mask):
        return mask
    hidden = mask == -math.inf
    return hidden if torch.equal(hidden, mask != 0) else mask
