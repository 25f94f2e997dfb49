"""Switch the torch attention layers inside a model to headwise's drop-in, and back.

Each layer changes class and stays the same object, so its parameters, hooks and ties to other modules all remain.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from headwise import compat

_SWAPPED = "_headwise_swapped"


def is_torchs(module: nn.Module) -> bool:
    """torch's own layer, and not our drop-in for it."""
    return isinstance(module, nn.MultiheadAttention) and not isinstance(module, compat.MultiheadAttention)


def stock_attention(model: nn.Module) -> dict[str, nn.Module]:
    """The layers in `model` that are torch's and not headwise's, by path."""
    return {name: module for name, module in model.named_modules() if is_torchs(module)}


def swap_in(model: nn.Module) -> None:
    """Make every nn.MultiheadAttention in `model` headwise's. A refusal changes none."""
    found = stock_attention(model)
    if "" in found:
        raise TypeError(
            "a bare nn.MultiheadAttention cannot be patched: make a headwise.compat.MultiheadAttention with the same "
            "arguments and load its state dict, or patch the model that holds it"
        )
    for name, module in found.items():
        if parametrize.type_before_parametrizations(module) is not nn.MultiheadAttention:
            raise TypeError(
                f"cannot patch {name}: {type(module).__name__} is a subclass of nn.MultiheadAttention, and its own "
                "behaviour would be lost. Derive it from headwise.compat.MultiheadAttention instead"
            )
        if "forward" in vars(module):
            raise TypeError(f"cannot patch {name}: its forward has been replaced. Patch the model before wrapping it")
    for module in found.values():
        _change_class(module, compat.MultiheadAttention)
        vars(module)[_SWAPPED] = True
        module.register_forward_pre_hook(compat.insist_on_being_called)


def swap_out(model: nn.Module) -> None:
    """Undo `swap_in`. Layers that were built as headwise's stay so."""
    found: dict[str, Any] = {name: module for name, module in model.named_modules() if _SWAPPED in vars(module)}
    for name, module in found.items():
        if module.num_heads * module.head_dim != module.embed_dim:
            raise ValueError(
                f"cannot unpatch {name or 'the layer'}: it has lost heads, and torch's layer cannot run without them"
            )
    for module in found.values():
        _change_class(module, nn.MultiheadAttention)
        del vars(module)[_SWAPPED]
        for key, hook in list(module._forward_pre_hooks.items()):
            if hook is compat.insist_on_being_called:
                del module._forward_pre_hooks[key]


def _change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    if parametrize.is_parametrized(module):  # its class is a subclass made for it, which holds the properties
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind


@contextmanager
def keeping_padded_length(model: nn.Module) -> Iterator[None]:
    """Give maps the length of an nn.TransformerEncoder's input, which is lost when it nests a padded batch."""

    def tell(encoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        source = args[0] if args else kwargs.get("src")
        if isinstance(source, Tensor) and source.ndim == 3 and not source.is_nested:
            for module in encoder.modules():
                if isinstance(module, compat.MultiheadAttention):
                    module._padded_length = source.shape[1]

    def forget(encoder: nn.Module, *_: Any) -> None:
        for module in encoder.modules():
            vars(module).pop("_padded_length", None)

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder):
                stack.enter_context(module.register_forward_pre_hook(tell, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(forget, always_call=True))
        yield
