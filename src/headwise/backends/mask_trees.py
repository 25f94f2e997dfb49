"""Masks as pytrees, so that torch.export, ONNX export and torch.func find the tensors in a mask argument.

Saved programs hold these names and contexts, so they must stay as they are.
"""

import torch
from torch.utils import _pytree as pytree

from headwise import masks


def _register(kind: type[masks.Mask], children: tuple[str, ...], constants: tuple[str, ...] = ()) -> None:
    """The kind's fields are `children`, then `constants`."""

    def flatten(mask: masks.Mask) -> tuple[list[object], list[object]]:
        return [getattr(mask, name) for name in children], [getattr(mask, name) for name in constants]

    def flatten_with_keys(mask: masks.Mask) -> tuple[list[tuple[pytree.KeyEntry, object]], list[object]]:
        return [(pytree.GetAttrKey(name), getattr(mask, name)) for name in children], flatten(mask)[1]

    pytree.register_pytree_node(
        kind,
        flatten,
        lambda parts, context: kind(*parts, *context),
        serialized_type_name=f"headwise.masks.{kind.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )
    torch.serialization.add_safe_globals([kind])  # a saved program holds its example inputs


_register(masks.Window, (), ("before", "after"))
_register(masks.KeyLengths, ("counts",))
_register(masks.QueryLengths, ("counts",))
_register(masks.Padding, ("keep",))
_register(masks.Documents, ("ids",))
_register(masks.Dense, ("flags",), ("true_blocks",))
_register(masks.Both, ("left", "right"))
_register(masks.Either, ("left", "right"))
