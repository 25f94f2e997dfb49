"""Run a whole model's attention on headwise, and put it back."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from headwise import compat
from headwise.models.adapters.layouts import Location
from headwise.models.adapters.transformers import (
    NAME,
    STOCK_ATTENTION,
    attention_name,
    is_attention,
    model_in_pipeline,
    subclass_attributes,
    switches_to_eager,
    unsupported_option,
    uses_attention_interface,
)
from headwise.models.configs import ATTENTION, config_tree, configs_in, override_attention, unshare_configs
from headwise.models.edits import Change, Edit, changes, lasting_attribute, note, undo
from headwise.models.heads import is_known_attention, unwrapped
from headwise.models.quantized import restore_floats
from headwise.models.short_heads import shortening_of
from headwise.models.torch_layers import patch_torch_layers
from headwise.models.writes import clear_flags

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Model = TypeVar("Model")  # a module, or a transformers pipeline


def patch(model: Model) -> Model:
    """Run `model`'s attention on headwise, in place. Its parameters and what it saves stay as they were.

    `model` is a transformers model, or any module that holds such models, torch's attention layers or ours. If any of
    its transformers attention cannot be patched, this raises TypeError and changes nothing.
    """
    with Edit(lasting=True) as edit:
        patch_with(edit, model_in_pipeline(model))
    return model


def patch_with(edit: Edit, model: nn.Module) -> None:
    """Patch `model` for as long as `edit` lasts."""
    _check_patchable(model)
    patch_torch_layers(edit, model)
    modules = dict(model.named_modules())
    for path in [path for path, module in modules.items() if is_attention(module)]:
        if (name := attention_name(Location(modules, path))) in ("eager", "sdpa"):
            edit.set(modules[path], STOCK_ATTENTION, name)
    if configs_in(model):  # not kept, as `unshare_configs` counts who holds them
        from headwise.models.backend import attend

        _choose_attention(edit, model)
    for holder, config in configs_in(model).items():
        if edit.lasting:
            edit.set(holder, "_headwise_attention", attend)  # unpickling this imports, and so registers, the backend
        if switches_to_eager(holder):
            edit.before(holder, _stay_patched, with_kwargs=True)
        if hasattr(holder, "save_pretrained") and any(part.output_attentions for part in config_tree(config)):
            edit.set(holder, "save_pretrained", partial(_save_as_eager, holder))
    # Inside another edit's block, modules hold views of their configs. A lasting edit must not keep one.
    unviewed = {id(holder.config): config for holder, config in configs_in(model).items() if edit.lasting}
    for path in [path for path, module in modules.items() if lasting_attribute(module, "config") is None]:
        for name, value in subclass_attributes(Location(modules, path)).items():
            edit.set(modules[path], name, unviewed.get(id(value), value))


def unpatch(model: Model) -> Model:
    """Give `model` back the attention that it had before `patch`, in place. One with short heads stays patched."""
    _unpatch(model_in_pipeline(model))
    return model


def _unpatch(model: nn.Module) -> None:
    with Edit(lasting=True) as edit:
        unshare_configs(edit, unwrapped(model), from_models_only=True)
        for name, module in model.named_modules():
            _read_first_release(module)
            swapped = any(change.after is compat.MultiheadAttention for change in changes(module))
            if swapped and module.num_heads * module.head_dim != module.embed_dim:
                raise ValueError(
                    f"cannot unpatch {name or 'the layer'}: it has lost heads, "
                    "and torch's layer cannot run without them"
                )
        undo(model)
        # A model that was built from a patched config has no record, so it gets what transformers would have chosen.
        for holder, config in _every_config(model):
            if config._attn_implementation == NAME:
                setattr(config, ATTENTION, "sdpa" if getattr(holder, "_supports_sdpa", False) else "eager")
        if any(map(shortening_of, model.modules())):
            patch_with(edit, model)
    restore_floats(model.parameters())
    clear_flags(model.parameters())


def _choose_attention(edit: Edit, model: nn.Module) -> None:
    if not edit.lasting:
        override_attention(edit, model, NAME)
    elif any(config._attn_implementation != NAME for _, config in _every_config(model)):
        unshare_configs(edit, model, from_models_only=True)
        # Each holder notes the change, so that any part of the model can be copied and then unpatched.
        earlier = [(holder, config, config._attn_implementation) for holder, config in _every_config(model)]
        for holder, config, name in earlier:
            if name != NAME:
                note(holder, Change(config, (None, ATTENTION), name, NAME))
                setattr(config, ATTENTION, NAME)


def _every_config(model: nn.Module) -> list[tuple[nn.Module, "PreTrainedConfig"]]:
    return [(holder, part) for holder, config in configs_in(model).items() for part in config_tree(config)]


def _read_first_release(module: Any) -> None:
    """A model that the first release patched and pickled has two attributes in place of a record of changes."""
    if vars(module).pop("_headwise_swapped", False):
        note(module, Change(None, (None, "__class__"), nn.MultiheadAttention, compat.MultiheadAttention))
        ours = compat.insist_on_being_called
    elif (replaced := vars(module).pop("_headwise_replaced", None)) is not None:
        for config, earlier in zip(config_tree(module.config), replaced.implementations, strict=False):
            note(module, Change(config, (None, ATTENTION), earlier, NAME))
        ours = _stay_patched  # type: ignore[assignment]
    else:
        return
    for key in [key for key, hook in module._forward_pre_hooks.items() if hook is ours]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def _stay_patched(module: Any, args: object, kwargs: dict[str, object]) -> None:
    """Whisper's `generate` switches the model to eager attention for good when asked for token timestamps."""
    if kwargs.get("output_attentions") and module.config._attn_implementation == "eager":
        setattr(module.config, ATTENTION, NAME)


def _save_as_eager(model: Any, *args: object, **kwargs: object) -> None:
    """transformers will not save a config that has `output_attentions` set unless its attention is eager."""
    with Edit() as edit:
        override_attention(edit, model, "eager")
        type(model).save_pretrained(model, *args, **kwargs)


def _check_patchable(model: nn.Module) -> None:
    model = unwrapped(model)
    holders = configs_in(model)
    if holders and (version := sys.modules["transformers"].__version__).partition(".")[0] != "5":
        raise ImportError(f'headwise needs transformers 5; got {version}: pip install "headwise[transformers]"')
    for owner in holders:
        served = any(map(is_known_attention, owner.modules()))
        for module in owner.modules():
            # Beside attention that can be patched, a user's own pooling head is no reason to refuse.
            from_library = type(module).__module__.startswith("transformers")
            if (from_library or not served) and (reason := _obstacle(module)):
                name = type(model).__name__ + ("" if owner is model else f", which holds {type(owner).__name__}")
                raise TypeError(f"cannot patch {name}: its {type(module).__name__} {reason}. Nothing was changed")
    if not any(map(is_known_attention, model.modules())):
        raise TypeError(
            f"cannot patch {type(model).__name__}: it has no attention that headwise knows (transformers' "
            "AttentionInterface, torch.nn.MultiheadAttention or headwise's layers)"
        )


def _obstacle(module: nn.Module) -> str | None:
    kind = type(module)
    if uses_attention_interface(module):
        if (option := unsupported_option(module)) is not None:
            return f"needs the option `{option}`, which headwise lacks"
    elif kind.__name__.endswith("Attention") and not any(map(is_known_attention, module.modules())):
        return "computes attention itself, and not through transformers' AttentionInterface"
    return None
