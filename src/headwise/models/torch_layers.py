"""Run the torch attention layers inside a model on headwise's drop-in.

Each layer stays the same object, so its parameters, hooks and ties to other modules all remain.
"""

from functools import lru_cache, partial
from types import MethodType
from typing import Any

from torch import Tensor, nn

from headwise import compat
from headwise.models.edits import Edit, lasting_attribute
from headwise.nn.observers import padded_input
from headwise.support.substitution import substituted


def is_torchs(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) and not isinstance(module, compat.MultiheadAttention)


def swap_in(model: nn.Module) -> None:
    """Make every nn.MultiheadAttention in `model` headwise's, until `unpatch`. A refusal changes none."""
    with Edit(lasting=True) as edit:
        patch_torch_layers(edit, model)


def patch_torch_layers(edit: Edit, model: nn.Module) -> None:
    for name, module in model.named_modules():
        if not is_torchs(module):
            continue
        if not edit.lasting:
            lend_forward(edit, module)
        elif not name:
            raise TypeError(
                "a bare nn.MultiheadAttention cannot be patched: make a headwise.compat.MultiheadAttention with the "
                "same arguments and load its state dict, or patch the model that holds it"
            )
        elif lasting_attribute(module, "__class__") is not nn.MultiheadAttention:
            raise TypeError(
                f"cannot patch {name}: {type(module).__name__} is a subclass of nn.MultiheadAttention, and its own "
                "behaviour would be lost. Derive it from headwise.compat.MultiheadAttention instead"
            )
        elif lasting_attribute(module, "forward"):
            raise TypeError(f"cannot patch {name}: its forward has been replaced. Patch the model before wrapping it")
        else:
            edit.set(module, "__class__", compat.MultiheadAttention)
            edit.before(module, compat.insist_on_being_called)


def lend_forward(edit: Edit, module: nn.Module) -> None:
    """Give torch's layer our forward for a while. Its own hides its queries and keys, and never calls `out_proj`.

    Its class stays, since another thread may be half-way through a call when the edit ends.
    """
    if not is_torchs(module):
        return
    stock, ours = MethodType(nn.MultiheadAttention.forward, module), partial(_run_as_drop_in, module)
    name = "_old_forward" if hasattr(module, "_hf_hook") else "forward"  # where accelerate keeps it
    present = lasting_attribute(module, name) or MethodType(type(module).forward, module)
    lent = substituted(present, lambda part: ours if isinstance(part, MethodType) and part == stock else part)
    if lent is present and getattr(present, "func", None) is not _run_as_drop_in:
        raise ValueError(
            f"cannot reach the heads of {type(module).__name__}, which has a forward of its own: "
            "derive it from headwise.compat.MultiheadAttention"
        )
    edit.set(module, name, lent)


def _run_as_drop_in(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    stand_in = object.__new__(_drop_in_for(type(module)))  # type: ignore[arg-type]
    stand_in.__dict__ = vars(module)
    return compat.MultiheadAttention.forward(stand_in, *args, **kwargs)


@lru_cache
def _drop_in_for(kind: type) -> type[compat.MultiheadAttention]:
    """A subclass may hold the weights as properties, as a parametrized layer's does."""
    if issubclass(kind, compat.MultiheadAttention):
        return kind
    return type(kind.__name__, (compat.MultiheadAttention, kind), {})


def leave_fused_kernel(edit: Edit, model: nn.Module) -> None:
    """Once compiled, torch's encoder layer may be one kernel, which calls none of the modules that get hooks."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            edit.reach_compiled_code(module)


def keep_padded_length(edit: Edit, model: nn.Module) -> None:
    """Give maps the length of an nn.TransformerEncoder's input, which is lost when it nests a padded batch."""

    def tell(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        source = args[0] if args else kwargs.get("src")
        if isinstance(source, Tensor) and source.ndim == 3 and not source.is_nested:
            padded_input.length = source.shape[1]

    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            edit.before(module, tell, with_kwargs=True)
            edit.after(module, lambda *_: vars(padded_input).clear(), always_call=True)
