"""transformers' masks, kept symbolic."""

import inspect
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils as stock

from headwise import masks
from headwise.backends.call import is_eager, is_transformed
from headwise.functional import attention
from headwise.masks import Mask


class ModelMask:
    """What a model hands to its attention modules in place of a [B, 1, Q, K] tensor.

    A model that computes with it, as a few do, gets the tensor that eager attention would have had.
    """

    ndim = 4

    def __init__(self, mask: Mask | None, offset: int | Tensor, first_key: int, request: dict[str, Any]) -> None:
        self.mask = mask
        self.offset = offset  # the first query's place among the keys
        self.first_key = first_key  # how many keys a sliding cache has dropped
        self.request = request
        self.weights_wanted = False
        self.derived: dict[tuple[int, ...], Any] = {}  # what layers with short heads make of it, and share
        self._blind: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.request["batch_size"], 1, self.request["q_length"], self.request["kv_length"]

    @property
    def has_one_key(self) -> bool:
        return type(self.shape[-1]) is int and self.shape[-1] == 1

    def blind_queries(self) -> Tensor | None:
        """[B, 1, Q, 1], true for those that see no key. None where there are known to be none."""
        if self._blind is None and self.mask is not None and self.request["attention_mask"] is not None:
            batch, _, queries, keys = self.shape
            q, k = (torch.ones(batch, 1, length, 1, device=self.request["device"]) for length in (queries, keys))
            self._blind = attention(q, k, k, self.mask, offset=self.offset) == 0
        return None if self._blind is None or (has_values(self._blind) and not self._blind.any()) else self._blind

    def additive(self) -> Tensor:
        return stock.eager_mask(**self.request)

    def to(self, *args: Any, **kwargs: Any) -> "ModelMask | Tensor":
        """A `device_map` moves every argument to its layer's device. The mask stays symbolic there."""
        here = torch.empty(0, dtype=self.request["dtype"], device=self.request["device"])
        there = here.to(*args, **kwargs)
        if there.dtype != here.dtype:
            return self.additive().to(there)
        if there.device == here.device:
            return self
        request = {**self.request, "device": there.device}
        mask, offset, request = tree_map_only(
            Tensor, lambda part: part.to(there.device), (self.mask, self.offset, request)
        )
        return ModelMask(mask, offset, self.first_key, request)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.additive(), name)

    @classmethod
    def __torch_function__(cls, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.additive, (args, kwargs or {}))
        return function(*args, **kwargs)


def _as_tensor_method(name: str) -> Callable:
    return lambda self, *others: getattr(self.additive(), name)(*others)


for _operator in "getitem add radd sub rsub mul rmul truediv neg eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(ModelMask, f"__{_operator}__", _as_tensor_method(f"__{_operator}__"))


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable = stock.causal_mask_function,
    attention_mask: Tensor | ModelMask | None = None,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: object,
) -> ModelMask | None:
    """The function for `AttentionMaskInterface`. It runs once a forward pass, so work that layers share goes here."""
    if isinstance(attention_mask, ModelMask):  # generation with a static cache prepares the mask, and feeds it back
        return attention_mask
    if isinstance(q_offset, Tensor):  # a static cache's counter, which its first layer is about to advance
        q_offset = int(q_offset) if has_values(q_offset) and q_offset.is_cpu else q_offset.clone()
    request: dict[str, Any] = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "use_vmap": use_vmap,
        "dtype": dtype,
        "device": device,
    }
    offset = q_offset - kv_offset
    parts = _recognise(mask_function)
    if parts is None:
        parts = [masks.allow(cast(Tensor, stock.sdpa_mask(**request, allow_is_causal_skip=False)))]
    else:
        causal = any(isinstance(part, masks.Window) and part.after == 0 for part in parts)
        # A static cache's unwritten slots count as padding, which causality hides anyway.
        reach = offset + q_length if causal and type(offset) is int else kv_length
        if mask_function is stock.causal_mask_function and q_length == 1 and reach == kv_length and type(offset) is int:
            parts = []
        if (keep := stock.prepare_padding_mask(attention_mask, kv_length, kv_offset)) is not None:
            keep = keep[:, kv_offset : kv_offset + kv_length]
            if not (has_values(keep) and keep[:, :reach].all()):
                parts.append(masks.padding(keep))
        if not parts and allow_is_bidirectional_skip:
            return None
    return ModelMask(reduce(operator.and_, parts) if parts else None, offset, kv_offset, request)


def has_values(tensor: Tensor) -> bool:
    return is_eager(tensor) and not tensor.is_meta and not is_transformed()


def _recognise(function: Callable) -> list[Mask] | None:
    """Masks whose intersection is `function`, or None where it is not built wholly from known parts."""
    if function is stock.causal_mask_function:
        return [masks.causal()]
    if function is stock.bidirectional_mask_function:
        return []
    if torch.compiler.is_dynamo_compiling():  # it cannot look inside a closure
        return None
    maker, held = _origin(function)
    if maker == "sliding_window_overlay" and held["sliding_window"] > 0:
        return [masks.window(held["sliding_window"] - 1, None)]
    if maker == "sliding_window_bidirectional_overlay" and held["sliding_window"] >= 0:
        return [masks.window(held["sliding_window"], held["sliding_window"])]
    if maker != "and_masks":
        return None
    match [_origin(operand) for operand in held["mask_functions"]]:
        case [("remap_positions_for_packed_sequence", remapped), ("packed_sequence_mask_function", packed)]:
            # Positions are consecutive within each packed sequence, so windows over positions are windows over slots.
            within = _recognise(remapped["mask_function"])
            return None if within is None else [*within, masks.documents(packed["packed_sequence_mask"])]
    parts: list[Mask] = []
    for operand in held["mask_functions"]:
        if (found := _recognise(operand)) is None:
            return None
        parts += found
    return parts


def _origin(function: Callable) -> tuple[str, Mapping[str, Any]]:
    """Which of transformers' factories made a mask function, and from what."""
    if not inspect.isfunction(function) or function.__module__ != stock.__name__:
        return "", {}
    return function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals
