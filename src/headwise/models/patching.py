"""Run a whole model's attention on headwise, and put it back."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import nn

from headwise.models.adapters.transformers import uses_attention_interface
from headwise.models.heads import is_known_attention, unwrapped
from headwise.models.torch_layers import stock_attention, swap_in, swap_out

Model = TypeVar("Model", bound=nn.Module)

# Per-token sinks and block selection change the answer, and reach the attention function by these keywords alone.
_UNSUPPORTED_KEYWORDS = ("sinks", "block_indices")


def patch(model: Model) -> Model:
    """Run `model`'s attention on headwise, in place. Its parameters and what it saves stay as they were.

    `model` is a transformers model, or any module that holds such models, torch's attention layers or ours. If any of
    its transformers attention cannot be patched, this raises TypeError and changes nothing.
    """
    _check_patchable(model)
    holders = _config_holders(model)
    swap_in(model)
    if holders:
        from headwise.models import quirks
        from headwise.models.backend import NAME, Replaced

        trees = [_config_tree(holder.config) for holder in holders]
        for holder, tree in zip(holders, trees, strict=True):
            if holder.config._attn_implementation != NAME:
                holder._headwise_replaced = Replaced(tuple(config._attn_implementation for config in tree))
            quirks.hold_on(holder)
        for tree in trees:
            for config in tree:
                config._attn_implementation_internal = NAME
                quirks.allow_saving(config)
    return model


def unpatch(model: Model) -> Model:
    """Give `model` back the attention that it had before `patch`, in place."""
    holders = _config_holders(unwrapped(model))
    swap_out(model)
    if not holders:
        return model
    from headwise.models.backend import NAME

    for holder in holders:
        if (replaced := _unmark(holder)) is not None:
            for config, earlier in zip(_config_tree(holder.config), replaced.implementations, strict=False):
                if config._attn_implementation == NAME:
                    config._attn_implementation_internal = earlier
    # What is left was built from a patched config, so it gets what transformers would have chosen.
    for holder in holders:
        for config in _config_tree(holder.config):
            if config._attn_implementation == NAME:
                config._attn_implementation_internal = "sdpa" if getattr(holder, "_supports_sdpa", False) else "eager"
    return model


@contextmanager
def patched(model: Model) -> Iterator[Model]:
    """Patch `model` for a block, then leave every part of it as it was, patched or not."""
    _check_patchable(model)
    holders = _config_holders(model)
    configs = [(config, config._attn_implementation) for holder in holders for config in _config_tree(holder.config)]
    unmarked = [holder for holder in holders if "_headwise_replaced" not in vars(holder)]
    stock_layers = nn.ModuleList(stock_attention(model).values())
    try:
        yield patch(model)
    finally:
        for config, implementation in configs:
            config._attn_implementation_internal = implementation
        for holder in unmarked:
            _unmark(holder)
        swap_out(stock_layers)


def _unmark(holder: nn.Module) -> Any:
    """Take off what `patch` put on a module, and return its note of the attention that it replaced."""
    from headwise.models import quirks

    quirks.let_go(holder)
    return holder.__dict__.pop("_headwise_replaced", None)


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
        constants = inspect.unwrap(kind.forward).__code__.co_consts
        for keyword in _UNSUPPORTED_KEYWORDS:
            if any(isinstance(names, tuple) and keyword in names for names in constants):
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


def _config_tree(config: Any) -> list[Any]:
    children = [getattr(config, name, None) for name in config.sub_configs]
    return [config, *(below for child in children if hasattr(child, "sub_configs") for below in _config_tree(child))]
