"""Find a model's attention modules, name their heads, and gather them into a `Structure`."""

from collections.abc import Iterator, Sequence
from types import ModuleType

from torch import nn

from headwise.models.adapters import torch as torch_adapter
from headwise.models.adapters import transformers as transformers_adapter
from headwise.models.adapters.base_models import with_embeddings
from headwise.models.adapters.layouts import BlockLayout, Location, norm_at, read_block
from headwise.models.following.findings import Findings, findings_of, with_findings
from headwise.models.names import Head
from headwise.models.naming import is_named_cross, layer_list, stack_names
from headwise.models.structure import Block, Site, Stack, Structure
from headwise.support.extras import is_mlx_module


def is_known_attention(module: nn.Module) -> bool:
    return torch_adapter.is_attention(module) or transformers_adapter.is_attention(module)


def unwrapped(model: object) -> nn.Module:
    """`model`, or the module inside torch.compile's or a data-parallel wrapper, which would hide its class."""
    if is_mlx_module(model):
        raise TypeError(
            "this function is for torch, and got an MLX module. Use headwise.mlx.list_heads, headwise.mlx.record, "
            "headwise.mlx.gate_heads, headwise.mlx.score_heads or headwise.mlx.remove_heads"
        )
    if not isinstance(model, nn.Module):
        cure = ": pass its .model" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise TypeError(f"expected a torch.nn.Module, such as a transformers model; got {type(model).__name__}{cure}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._modules["_orig_mod"]) if "_orig_mod" in model._modules else model


def list_heads(model: nn.Module) -> list[Head]:
    """The heads that `model` has now, in the order of its modules."""
    return structure_of(model).heads


def attention_sites(model: nn.Module, *, emptied: bool = False) -> list[Site]:
    """The model's attention modules. Those that have lost every head are left out, unless `emptied` is set."""
    return [site for site in structure_of(model).sites if site.heads or emptied]


def check_unsharded(sites: Sequence[Site]) -> None:
    """Every rank would change a head of its own in the same pass, and each would be credited with all the effects."""
    if any(getattr(site.module, "is_sharded", False) for site in sites):
        raise ValueError("cannot measure one head of a sharded layer at a time: score or trace it before shard_heads")


def removed_heads(sites: Sequence[Site]) -> list[Head]:
    every = (
        (site, Head(site.stack, site.layer, index))
        for site in sites
        if site.is_cut
        for index in range(site.stock_count)
    )
    return [head for site, head in every if head not in site.heads]


def structure_of(model: nn.Module, findings: Findings | None = None) -> Structure:
    """The adapters describe it. `findings`, or else any that are noted on it, add what they do not know."""
    model = unwrapped(model)
    modules = dict(model.named_modules())
    paths = [path for path, module in modules.items() if _is_attention(module)]
    if not paths:
        raise ValueError(
            f"found no attention layers in {type(model).__name__}: it must be a transformers model, or hold "
            "headwise.MultiHeadAttention or torch.nn.MultiheadAttention"
        )
    names = dict(zip(paths, stack_names(paths, [_is_cross(path, modules) for path in paths]), strict=True))
    layers: dict[str, int] = {}
    for stack in set(names.values()):
        layers |= _layer_numbers([path for path in paths if names[path] == stack], modules)
    found = [
        _adapter(modules[path]).describe(Location(modules, path), names[path], layers[path], _is_cross(path, modules))
        for path in paths
    ]
    stacks = tuple(_stacks(found, modules))
    groups = [group for stack in stacks for block in stack.blocks for group in block.sublayers]
    sites = {group.path: group for group in groups if isinstance(group, Site)}
    return with_findings(Structure(model, stacks, tuple(sites[path] for path in paths)), findings or findings_of(model))


def _adapter(attention: nn.Module) -> ModuleType:
    return torch_adapter if torch_adapter.is_attention(attention) else transformers_adapter


def _is_attention(module: nn.Module) -> bool:
    # Hand-written attention in transformers counts too, so that it is refused and never silently left out.
    return is_known_attention(module) or (
        transformers_adapter.is_named_attention(module)
        and next(module.parameters(), None) is not None
        and not any(_is_attention(part) for part in module.modules() if part is not module)
    )


def _stacks(sites: Sequence[Site], modules: dict[str, nn.Module]) -> Iterator[Stack]:
    members: dict[str, tuple[BlockLayout | None, list[Site]]] = {}
    for site in sites:
        path, layout = _block_of(site, modules)
        members.setdefault(path, (layout, []))[1].append(site)
    stacks: dict[str, tuple[BlockLayout | None, list[Block]]] = {}
    for path, (layout, inside) in members.items():
        location = Location(modules, path)
        block = layout and read_block(location, layout, inside, _adapter(inside[0].module).after_units_cut)
        is_listed = path.rpartition(".")[2].isdigit()
        holder = location.up(layout.depth if layout else 2) if is_listed else None
        stacks.setdefault(holder.path if holder else path.rpartition(".")[0], (holder and layout, []))[1].append(
            block or Block(path, location.module, tuple(inside), described=False)
        )
    for path, (layout, blocks) in stacks.items():
        location = Location(modules, path)
        first, last = (
            (norm_at(location, norm, layout) for norm in (layout.first_norm, layout.last_norm))
            if layout
            else (None, None)
        )
        stack = Stack(path, location.module, location.nearest("base_model_prefix"), tuple(blocks), first, last)
        yield with_embeddings(stack, location)


def _block_of(site: Site, modules: dict[str, nn.Module]) -> tuple[str, BlockLayout | None]:
    """The block that a layout names. Failing that, the numbered module that holds this one, or this one itself."""
    parts = site.path.split(".")
    for depth in reversed(range(len(parts))):
        path, within = ".".join(parts[:depth]), ".".join(parts[depth:])
        for layout in _adapter(site.module).block_layouts(site, modules[path]):
            if within and within in layout.sublayers and layout.when(modules[path]):
                return path, layout
    numbered = next((depth for depth, part in enumerate(parts) if part.isdigit() and depth), len(parts))
    return ".".join(parts[: numbered + 1]), None


def _layer_numbers(paths: list[str], modules: dict[str, nn.Module]) -> dict[str, int]:
    """A transformers model numbers its own layers, those with no attention too. Any other's go by their order."""
    if within := layer_list(paths[0]):
        own = [path.split(".")[len(within)] for path in paths if path != ".".join(within)]
        is_numbered = len(set(own)) == len(paths) and all(map(str.isdigit, own))
        if is_numbered and transformers_adapter.family_of(modules[".".join(within[:-1])]) != "other":
            return dict(zip(paths, map(int, own), strict=True))
    return {path: number for number, path in enumerate(paths)}


def _is_cross(path: str, modules: dict[str, nn.Module]) -> bool:
    parent, _, name = path.rpartition(".")
    if (cross := torch_adapter.cross_attention_name(modules[parent])) is not None:
        return name == cross
    return is_named_cross(path)
