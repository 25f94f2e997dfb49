"""Hide from short heads what a fused stack's cache would not hold, on every path that is not fused."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from transformers.masking_utils import prepare_padding_mask

from headwise import masks
from headwise.functional import attention_scores
from headwise.masks import Mask
from headwise.masks.kinds import Dense, Documents, leaves
from headwise.models.backend_masks import ModelMask, has_values

_HIDDEN = -1e4  # a tensor mask hides a key by adding this, or less


class _ShortMask(ModelMask):
    """A model's mask, for a layer in which some heads see less."""

    def __init__(self, whole: ModelMask, held: Mask, heads: int) -> None:
        super().__init__(
            held if whole.mask is None else whole.mask & held, whole.offset, whole.first_key, whole.request
        )
        self._whole, self._heads = whole, heads

    def blind_queries(self) -> Tensor | None:
        return self._whole.blind_queries()

    def additive(self) -> Tensor:
        (batch, _, *lengths), dtype, device = self.shape, self.request["dtype"], self.request["device"]
        q, k = (torch.zeros(batch, self._heads, length, 1, dtype=dtype, device=device) for length in lengths)
        return attention_scores(q, k, self.mask, offset=self.offset).clamp(min=torch.finfo(dtype).min).to(dtype)


def shortened(mask: ModelMask, is_short: Sequence[bool], first: int, window: int) -> ModelMask:
    """The result takes memory linear in the length, unless a text has padding between its tokens."""
    if (first, window) not in mask.derived:
        mask.derived[first, window] = _held(mask, first, window)
    if (key := (first, window, *is_short)) not in mask.derived:
        held = mask.derived[first, window]
        if not all(is_short):
            held = held | masks.block(torch.tensor(is_short, device=mask.request["device"]).view(1, -1, 1, 1))
        mask.derived[key] = _ShortMask(mask, held, len(is_short))
    return mask.derived[key]


def shortened_tensor(mask: Tensor, is_short: Sequence[bool], first: int, window: int) -> Tensor:
    """A ready-made mask does not say what is padding, so a query's text is taken to be all the keys that it sees."""
    seen = mask if mask.dtype == torch.bool else mask > _HIDDEN
    counts = seen.cumsum(-1, dtype=torch.int32)
    dropped = (counts > first) & (counts <= counts[..., -1:] - window)
    dropped = dropped & torch.tensor(is_short, device=mask.device).view(1, -1, 1, 1)
    return seen & ~dropped if mask.dtype == torch.bool else torch.where(dropped, torch.finfo(mask.dtype).min, mask)


def _held(mask: ModelMask, first: int, window: int) -> Mask:
    (_, _, queries, keys), request = mask.shape, mask.request
    recent = masks.window(window - 1, None)
    if (keep := prepare_padding_mask(request["attention_mask"], keys, mask.first_key)) is None:
        places = _places_in_packed_texts(mask)
        return recent | (
            masks.lengths(max(0, first - mask.first_key)) if places is None else masks.padding(places < first)
        )
    keep = keep.bool()
    counts = keep.cumsum(1)  # of the tokens up to each slot
    at_keys = counts[:, mask.first_key : mask.first_key + keys]
    at_queries = counts[:, torch.arange(queries, device=keep.device) + request["q_offset"]]
    if queries == 1 or (has_values(keep) and not (keep[:, 1:] & ~keep[:, :-1] & (counts[:, :-1] > 0)).any()):
        # A window of slots is then too short only for queries at or past a text's end, which all see its last tokens.
        return recent | masks.padding((at_keys <= first) | (at_keys > at_queries[:, -1:] - window))
    at_keys, at_queries = at_keys[:, None, None], at_queries[:, None, :, None]
    return masks.allow((at_keys <= first) | (at_keys > at_queries - window))


def _places_in_packed_texts(mask: ModelMask) -> Tensor | None:
    """[B, K], if each row may hold several texts. A text starts at a token that does not see the one before it."""
    for leaf in leaves(mask.mask) if mask.mask is not None and mask.shape[2] == mask.shape[3] else ():
        if isinstance(leaf, Documents):
            starts = cast(Tensor, leaf.ids).diff() != 0
        elif isinstance(leaf, Dense):
            starts = ~cast(Tensor, leaf.flags)[:, 0].diagonal(-1, 1, 2)
        else:
            continue
        slots = torch.arange(mask.shape[3], device=starts.device)
        return slots - (nn.functional.pad(starts, (1, 0)) * slots).cummax(1).values
    return None
