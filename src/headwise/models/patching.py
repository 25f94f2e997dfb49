"""Run a whole model's attention on headwise, and put it back."""

import re
import sys
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from headwise import compat
from headwise.models.adapters.layouts import Place
from headwise.models.adapters.transformers import NAME, stand_in_attributes, uses_attention_interface
from headwise.models.edits import Change, Edit, all_or_nothing, lasting_attribute, note, notes, undo
from headwise.models.heads import is_known_attention, unwrapped
from headwise.models.torch_layers import patch_torch_layers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Model = TypeVar("Model", bound=nn.Module)

_IMPLEMENTATION = "_attn_implementation_internal"

# Per-token sinks and block selection change the answer. Any other module that asks for them is refused as it runs.
_UNSUPPORTED = {"sinks": r"Inkling2\w*(Sliding|Full)Attention", "block_indices": "MiniMaxM3VLAttention"}


def patch(model: Model) -> Model:
    """Run `model`'s attention on headwise, in place. Its parameters and what it saves stay as they were.

    `model` is a transformers model, or any module that holds such models, torch's attention layers or ours. If any of
    its transformers attention cannot be patched, this raises TypeError and changes nothing.
    """
    with Edit(lasting=True) as edit:
        patch_with(edit, model)
    return model


def patch_with(edit: Edit, model: nn.Module) -> None:
    """Patch `model` for as long as `edit` lasts."""
    _check_patchable(model)
    patch_torch_layers(edit, model)
    users: dict[int, tuple[PreTrainedConfig, list[nn.Module]]] = {}
    for holder in _config_holders(model):
        from headwise.models.backend import attend

        edit.set(holder, "_headwise_attention", attend)  # unpickling this imports, and so registers, the backend
        for config in _config_tree(holder.config):
            users.setdefault(id(config), (config, []))[1].append(holder)
        if holder.config.model_type == "whisper" and hasattr(holder, "layers"):
            edit.before(holder, _stay_patched, with_kwargs=True)
        if hasattr(holder, "save_pretrained") and any(part.output_attentions for part in _config_tree(holder.config)):
            edit.set(holder, "save_pretrained", partial(_save_as_eager, holder))
    for config, holders in users.values():
        edit.set(config, _IMPLEMENTATION, NAME, owners=holders)
    modules = dict(model.named_modules())
    for path in [path for path, module in modules.items() if lasting_attribute(module, "config") is None]:
        for name, value in stand_in_attributes(Place(modules, path)).items():
            edit.set(modules[path], name, value)


def unpatch(model: Model) -> Model:
    """Give `model` back the attention that it had before `patch`, in place."""
    with all_or_nothing(unwrapped(model)):
        for name, module in model.named_modules():
            _read_first_release(module)
            swapped = any(change.after is compat.MultiheadAttention for change in notes(module))
            if swapped and module.num_heads * module.head_dim != module.embed_dim:
                raise ValueError(
                    f"cannot unpatch {name or 'the layer'}: it has lost heads, "
                    "and torch's layer cannot run without them"
                )
        undo(model)
        # What is left was built from a patched config, so it gets what transformers would have chosen.
        for holder in _config_holders(model):
            for config in _config_tree(holder.config):
                if lasting_attribute(config, _IMPLEMENTATION) == NAME:
                    usual = "sdpa" if getattr(holder, "_supports_sdpa", False) else "eager"
                    note(holder, Change(config, (None, _IMPLEMENTATION), usual, NAME))
        undo(model)
    return model


def _read_first_release(module: Any) -> None:
    """Turn the marks on a model that the first release patched and pickled into notes."""
    if vars(module).pop("_headwise_swapped", False):
        note(module, Change(None, (None, "__class__"), nn.MultiheadAttention, compat.MultiheadAttention))
        ours = compat.insist_on_being_called
    elif (replaced := vars(module).pop("_headwise_replaced", None)) is not None:
        for config, earlier in zip(_config_tree(module.config), replaced.implementations, strict=False):
            note(module, Change(config, (None, _IMPLEMENTATION), earlier, NAME))
        ours = _stay_patched  # type: ignore[assignment]
    else:
        return
    for key in [key for key, hook in module._forward_pre_hooks.items() if hook is ours]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def _stay_patched(module: Any, args: object, kwargs: dict[str, object]) -> None:
    """Whisper's `generate` switches the model to eager attention for good when asked for token timestamps."""
    if kwargs.get("output_attentions") and module.config._attn_implementation == "eager":
        setattr(module.config, _IMPLEMENTATION, NAME)


def _save_as_eager(model: Any, *args: object, **kwargs: object) -> None:
    """transformers will not save a config that has `output_attentions` set unless its attention is eager."""
    with Edit() as edit:
        for config in _config_tree(model.config):
            edit.set(config, _IMPLEMENTATION, "eager")
        type(model).save_pretrained(model, *args, **kwargs)


def _check_patchable(model: nn.Module) -> None:
    model = unwrapped(model)
    holders = _config_holders(model)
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
        for keyword, classes in _UNSUPPORTED.items():
            if re.fullmatch(classes, kind.__name__):
                return f"needs the option `{keyword}`, which headwise lacks"
    elif kind.__name__.endswith("Attention") and not any(map(is_known_attention, module.modules())):
        return "computes attention itself, and not through transformers' AttentionInterface"
    return None


def _config_holders(model: nn.Module) -> list[Any]:
    """The modules with a transformers config, outermost first. Each reads its attention's name from there."""
    configuration = sys.modules.get("transformers.configuration_utils")
    if configuration is None:
        return []
    kind = configuration.PretrainedConfig
    return [module for module in model.modules() if isinstance(module.__dict__.get("config"), kind)]


def _config_tree(config: "PreTrainedConfig") -> list["PreTrainedConfig"]:
    children = [getattr(config, name, None) for name in config.sub_configs]
    return [
        config,
        *(below for child in filter(None, children) if hasattr(child, "sub_configs") for below in _config_tree(child)),
    ]
