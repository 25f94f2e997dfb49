"""The shapes that a family's own config can state, so that a smaller model needs no headwise to load."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from torch import nn

from headwise.models.adapters.transformers import models_in
from headwise.models.edits import delete_for_good, set_for_good
from headwise.models.saved_code import stop_saving_code
from headwise.models.short_heads import short_heads_of
from headwise.models.structure import Block, Stack, Structure

# A config has some of these. BLOOM's and DINOv2's have none, so those can only lose layers.
_WIDTHS = ("intermediate_size", "hidden_dim", "n_inner", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim")
_DEPTHS = {"encoder": ("encoder_layers", "num_layers"), "decoder": ("decoder_layers", "num_decoder_layers")}
_WITH_HEAD_SIZE = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3")


def check_stock(structure: Structure) -> None:
    """Raise unless the model has the shapes that its config states, and is known well enough to be given others."""
    name = type(structure.model).__name__
    if any(stack.model is None for stack in structure.stacks) or not all(b.described for b in structure.blocks):
        raise ValueError(f"portable needs a transformers model of a family that headwise knows; got {name}")
    if len(structure.stacks) != 1 + bool(_config(structure).is_encoder_decoder) or not _is_one_family(structure):
        raise ValueError(f"portable needs one config to describe the model, and {name} is put together from several")
    if any(site.is_cut for site in structure.sites) or any(group.is_cut for group in structure.feed_forwards):
        raise ValueError(f"portable needs a model with its stock shapes, and this {name} is pruned: use the original")
    if any(map(short_heads_of, structure.sites)):
        raise ValueError(f"portable needs a model with a whole cache: undo this {name}'s prune_cache with keep=1")


def states_width(structure: Structure) -> bool:
    return bool(_width_names(structure))


def states_heads(structure: Structure, heads: int, kv_heads: int) -> bool:
    """For every layer alike."""
    if structure.sites[0].family not in _WITH_HEAD_SIZE or not heads:
        return False
    from huggingface_hub.errors import StrictDataclassError

    config = copy.deepcopy(_config(structure))
    vars(config).update(_head_entries(heads, kv_heads, structure.sites[0].size))
    try:
        config.validate()  # Llama's wants the heads to divide the width, whatever their size
    except StrictDataclassError:
        return False
    return True


def droppable(structure: Structure) -> list[Block]:
    """A stack's first block may hold what the others use, as T5's does. ALBERT's are run over and over."""
    if structure.sites[0].family == "albert" or getattr(_config(structure), "scale_attn_by_inverse_layer_idx", False):
        return []
    if any(name.endswith("layer_weights") for name, _ in structure.model.named_parameters()):  # one for each layer
        return []
    return [block for stack in structure.stacks for block in stack.blocks[1:]]


def restate(structure: Structure, dropped: Collection[Block]) -> None:
    """Take blocks out of a model whose sublayers were cut alike, and make it a stock model of the shapes left.

    Its configs are written in place, so they must be its own: see `unshare_configs`.
    """
    owners, site = models_in(structure.model), structure.sites[0]
    entries: dict[str, object] = {}
    if (first := structure.feed_forwards[0]).is_cut:
        entries |= dict.fromkeys(_width_names(structure), first.count)
    if site.is_cut:
        entries |= _head_entries(site.count, site.kv_heads, site.size)
    for config in {id(owner.config): owner.config for owner in owners}.values():
        vars(config).update(entries)
        vars(config).pop("headwise", None)
    for group in structure.groups:
        delete_for_good(group.module, "kept_heads", "stock_heads", "units_were_cut")
    for owner in owners:
        delete_for_good(owner, "_get_static_cache_init_shape")
        stop_saving_code(owner)
    for stack in structure.stacks:
        kept = [number for number, block in enumerate(stack.blocks) if block not in dropped]
        if len(kept) < len(stack.blocks):
            _keep_blocks(structure, stack, {old: new for new, old in enumerate(kept)})


def _keep_blocks(structure: Structure, stack: Stack, numbers: Mapping[int, int]) -> None:
    holder = structure.model.get_submodule(stack.blocks[0].path.rpartition(".")[0])
    holder._modules.clear()
    for old, new in numbers.items():
        holder.add_module(str(new), stack.blocks[old].module)
        for module in stack.blocks[old].module.modules():
            if vars(module).get("layer_idx") is not None:
                set_for_good(module, "layer_idx", new)
    side = stack.path.rpartition(".")[2] if len(structure.stacks) > 1 else None
    inside: set[nn.Module] = set(stack.module.modules())
    for owner in models_in(structure.model):
        config = owner.config
        if side is None or (owner in inside and config is not _config(structure)):  # T5's stacks have their own
            config.num_hidden_layers = len(numbers)
        if side is not None and (config is _config(structure) or owner in inside):
            vars(config).update({name: len(numbers) for name in _DEPTHS[side] if name in vars(config)})
        if side == "encoder" and "num_hidden_layers" in vars(config):  # older configs of BART and Whisper repeat it
            vars(config)["num_hidden_layers"] = len(numbers)
        if "stage_names" in vars(config):  # a backbone's outputs are named for its layers
            config.stage_names = config.stage_names[: len(numbers) + 1]
            config.set_output_features_output_indices(None, None)
        if len(vars(config).get("layer_types") or ()) == len(stack.blocks):
            config.layer_types = [config.layer_types[old] for old in numbers]
        aligned = getattr(getattr(owner, "generation_config", None), "alignment_heads", None)
        if side == "decoder" and aligned:
            owner.generation_config = copy.deepcopy(owner.generation_config)
            heads = [[numbers[layer], head] for layer, head in aligned if layer in numbers]
            vars(owner.generation_config)["alignment_heads"] = heads


def _width_names(structure: Structure) -> list[str]:
    """A config also keeps entries that its family never reads."""
    declared = {field.name for field in fields(_config(structure))}
    return [name for name in _WIDTHS if name in declared]


def _head_entries(heads: int, kv_heads: int, size: int) -> dict[str, object]:
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}


def _is_one_family(structure: Structure) -> bool:
    return len({site.family for site in structure.sites}) == 1 and not _config(structure).sub_configs


def _config(structure: Structure) -> Any:
    """Of the outermost transformers model."""
    return models_in(structure.model)[-1].config
