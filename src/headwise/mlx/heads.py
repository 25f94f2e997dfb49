"""Find the attention layers of an MLX module, and name their heads as torch's are named."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from mlx import nn

from headwise.mlx.layer import MultiHeadAttention
from headwise.models.names import Head
from headwise.models.naming import is_named_cross, stack_names


class Site(NamedTuple):
    path: str
    layer: MultiHeadAttention
    heads: list[Head]  # those that survive, in the arrays' order
    removed: list[Head]


def list_heads(model: nn.Module) -> list[Head]:
    """The heads that `model` has now, in the order of its modules."""
    return heads_of(sites_of(model))


def heads_of(sites: list[Site]) -> list[Head]:
    return [head for site in sites for head in site.heads]


def sites_of(model: nn.Module) -> list[Site]:
    if not isinstance(model, nn.Module):
        cure = ". The functions for torch are in headwise itself" if hasattr(model, "register_forward_hook") else ""
        raise TypeError(f"expected an mlx.nn.Module; got {type(model).__name__}{cure}")
    layers = {path: module for path, module in _modules(model, (), set()) if isinstance(module, MultiHeadAttention)}
    if not layers:
        raise ValueError(
            f"found no attention layers in {type(model).__name__}: it must hold headwise.mlx.MultiHeadAttention"
        )
    sites, counts = [], Counter[str]()
    stacks = stack_names(list(layers), [is_named_cross(path) for path in layers])
    for stack, (path, layer) in zip(stacks, layers.items(), strict=True):
        every = [Head(stack, counts[stack], index) for index in range(getattr(layer, "stock_heads", layer.num_heads))]
        heads = [every[index] for index in layer.get("kept_heads", range(layer.num_heads))]
        sites.append(Site(path, layer, heads, [head for head in every if head not in heads]))
        counts[stack] += 1
    return sites


def _modules(part: object, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, in the order of definition, which MLX's own `named_modules` does not keep."""
    if not isinstance(part, dict | list | tuple) or id(part) in seen:  # a module is a dict
        return
    seen.add(id(part))
    if isinstance(part, nn.Module):
        yield ".".join(path), part
    for name, child in part.items() if isinstance(part, dict) else enumerate(part):
        is_own_list = isinstance(part, nn.Sequential) and name == "layers"  # torch's has no such level
        yield from _modules(child, path if is_own_list else (*path, str(name)), seen)
