"""What torch's Transformer layers, and the encoder and decoder that list them, compute, and how they are called."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headwise import compat
from headwise.models.adapters.layouts import Location, norm_at
from headwise.models.adapters.torch import block_layouts
from headwise.models.structure import Stack, Structure

_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_LISTS = (nn.TransformerEncoder, nn.TransformerDecoder)


class Keys(NamedTuple):
    """What one kind of attention reads, with torch's masks."""

    states: Tensor
    attn_mask: Tensor | None
    key_padding_mask: Tensor | None
    is_causal: bool | None


Arguments = tuple[Keys, Keys | None]  # of self-attention, and of any cross attention


def is_torch_stack(module: nn.Module) -> bool:
    """A lone layer is a stack of one block. A subclass counts while it keeps torch's forward."""
    return any(isinstance(module, kind) and type(module).forward is kind.forward for kind in (*_LAYERS, *_LISTS))


def stack_of(module: Any, structure: Structure) -> Stack | str:
    """The blocks in running order, where a shared layer comes more than once. Or why they are not all that it runs."""
    is_list = isinstance(module, _LISTS)
    if is_list and type(module.layers) not in (nn.ModuleList, nn.Sequential):
        return f"its layers are in a {type(module.layers).__name__}"
    layers = list(module.layers) if is_list else [module]
    kind = _LAYERS[isinstance(module, nn.TransformerDecoder | nn.TransformerDecoderLayer)]
    blocks = {block.module: block for block in structure.blocks if block.described}
    if not layers or not all(isinstance(layer, kind) and layer in blocks for layer in layers):
        return f"it is not made of torch's own {kind.__name__}"
    stack = Stack("", module, None, tuple(blocks[layer] for layer in layers))
    sublayers = 2 + (kind is nn.TransformerDecoderLayer)
    for block in stack.blocks:
        dropouts = [getattr(block.module, f"dropout{number or ''}") for number in range(sublayers + 1)]
        if len(block.sublayers) != sublayers or any(type(each) not in (nn.Dropout, nn.Identity) for each in dropouts):
            return "a layer has a part that torch's own does not"
    attentions: list[Any] = [site.module for site in stack.sites]
    if any(not isinstance(each, compat.MultiheadAttention) or each._extra_keys for each in attentions):
        return "an attention layer has extra keys, or is not patched"
    if len({each.batch_first for each in attentions}) > 1:
        return "only some of its attention layers are batch first"
    layout = block_layouts(stack.sites[0], layers[0])[0]
    last_norm = norm_at(Location({"": module}, ""), layout.last_norm, layout) if is_list else None
    return Stack("", module, None, stack.blocks, last_norm=last_norm)


def argument_reader(module: nn.Module) -> Callable[..., Arguments]:
    """It has the signature of the module's forward."""
    if isinstance(module, nn.TransformerEncoder):
        return _of_encoder
    return _of_encoder_layer if isinstance(module, nn.TransformerEncoderLayer) else _of_decoder


def nested_tokens(module: nn.Module, keys: Keys) -> Tensor | None:
    """The tokens [B, L] that an encoder would put in a nested tensor, if it would. The rest leave its layers as zeros.

    Raises ValueError where it would nest without checking that the padding comes last, and it does not.
    """
    states, attn_mask, padding, _ = keys
    if padding is None or attn_mask is not None or states.ndim != 3 or not isinstance(module, nn.TransformerEncoder):
        return None
    if not (getattr(module, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()):
        return None
    if torch.is_autocast_enabled() or torch.overrides.has_torch_function((states,)):
        return None
    if is_padded_at_end(keep := padding.logical_not()):
        return keep
    if not getattr(module, "mask_check", True):
        raise ValueError("mask_check was off, and the padding did not come last")
    return None


def is_padded_at_end(keep: Tensor) -> bool:
    return not (keep[:, 1:] > keep[:, :-1]).any()


def _of_encoder(src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Arguments:
    return Keys(src, mask, src_key_padding_mask, is_causal), None


def _of_encoder_layer(
    src: Any, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = False
) -> Arguments:
    return Keys(src, src_mask, src_key_padding_mask, is_causal), None


def _of_decoder(
    tgt: Any,
    memory: Any,
    tgt_mask: Any = None,
    memory_mask: Any = None,
    tgt_key_padding_mask: Any = None,
    memory_key_padding_mask: Any = None,
    tgt_is_causal: Any = None,
    memory_is_causal: Any = False,
) -> Arguments:
    source = Keys(memory, memory_mask, memory_key_padding_mask, memory_is_causal)
    return Keys(tgt, tgt_mask, tgt_key_padding_mask, tgt_is_causal), source
