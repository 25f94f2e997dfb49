"""Change a model's transformers configs without touching the config objects, which other models may share."""

import copy
import gc
import sys
from collections import Counter
from functools import cache, partial
from itertools import compress, repeat
from typing import TYPE_CHECKING, Any, cast

from torch import nn

from headwise.models.copies import is_frozen_copy
from headwise.models.edits import Edit, changes, lasting_attribute, replace_config

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

ATTENTION = "_attn_implementation_internal"  # where a config keeps the name of its attention function


def configs_in(model: nn.Module) -> dict[nn.Module, "PreTrainedConfig"]:
    """The modules that have a transformers config, outermost first, apart from temporary edits."""
    library = sys.modules.get("transformers.configuration_utils")
    found = {module: lasting_attribute(module, "config") for module in model.modules()}
    return {module: each for module, each in found.items() if library and isinstance(each, library.PreTrainedConfig)}


def config_tree(config: "PreTrainedConfig") -> list["PreTrainedConfig"]:
    children: list[Any] = [getattr(config, name, None) for name in config.sub_configs]
    return [config, *(below for child in children if hasattr(child, "sub_configs") for below in config_tree(child))]


def unshare_configs(edit: Edit, model: nn.Module, *, from_models_only: bool = False) -> None:
    """Back `model` up, and give it copies of its configs if anything else has them. Call this first in an edit.

    With `from_models_only`, a config that the user holds but no other model uses stays the model's own.
    """
    is_held = not is_frozen_copy(model) and _is_held_elsewhere(model)
    edit.back_up(model)
    if not is_held:
        return
    configs = set(_configs_by_id(model))
    # A base model must keep one config with the task model around it, and does not know what holds it.
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    everything = gc.get_objects()
    models = compress(everything, map(issubclass, map(type, everything), repeat(kind)))
    models_in_use = [each for each in models if "config" in vars(each)]
    users = [each for each in models_in_use if not configs.isdisjoint(map(id, config_tree(each.config)))]
    whole = max([model, *(each for each in users if model in each.modules())], key=lambda each: len([*each.modules()]))
    if not (from_models_only and set(users) <= set(whole.modules())):
        edit.back_up(whole)
        own_copy = partial(copy.deepcopy, memo={})
        for module in _config_users(whole):
            replace_config(module, own_copy)


def override_attention(edit: Edit, model: nn.Module, name: str) -> None:
    """For as long as a temporary edit lasts, `model` reads `name` as its attention. All other settings stay shared."""
    trees = _configs_by_id(model)
    if all(config._attn_implementation == name for config in trees.values()):
        return
    views = {key: object.__new__(_view_class(cast(type, type(config)))) for key, config in trees.items()}
    for key, config in trees.items():
        views[key].__dict__ = vars(config)
        setattr(views[key], ATTENTION, name)
        for role in config.sub_configs:
            child = getattr(config, role, None)
            setattr(views[key], role, views.get(id(child), child))
    for module in _config_users(model):
        # `views` is the memo, so all that is copied is the wrapper that a pruned module has around its config.
        edit.set(module, "config", copy.deepcopy(lasting_attribute(module, "config"), views))


def _configs_by_id(model: nn.Module) -> dict[int, "PreTrainedConfig"]:
    return {id(part): part for config in configs_in(model).values() for part in config_tree(config)}


def _is_held_elsewhere(model: nn.Module) -> bool:
    """By counting references, which spares most models a search of all objects."""
    own = Counter(id(vars(module).get("config")) for module in model.modules())
    own.update(id(change.config) for module in model.modules() for change in changes(module))
    things = [object(), *_configs_by_id(model).values()]
    unheld, *others = (sys.getrefcount(thing) - own[id(thing)] for thing in things)
    return any(count > unheld for count in others)


def _config_users(model: nn.Module) -> list[nn.Module]:
    """With the pruned modules, whose config is a wrapper."""
    kinds = {module: type(lasting_attribute(module, "config")) for module in model.modules()}
    return [module for module, kind in kinds.items() if hasattr(kind, "_attn_implementation")]


@cache
def _view_class(kind: Any) -> Any:
    """Each instance shares a config's `__dict__`, and has slots for an attention and sub-configs of its own."""
    members = {
        "__slots__": (ATTENTION, *kind.sub_configs),
        # Any other instance, whether new or a copy, is a plain config.
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),
        "__reduce_ex__": lambda view, _: (object.__new__, (kind,), vars(view)),
    }
    return type(kind.__name__, (kind,), members)
