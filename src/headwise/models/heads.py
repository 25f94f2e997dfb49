"""Find a model's attention modules, and the heads in each."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from headwise import compat
from headwise.models import families
from headwise.models.names import Head, Heads, choose_heads
from headwise.nn.layer import MultiHeadAttention

_CROSS = re.compile(r"cross|encdec|encoder_attn|src_attn|xattn", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Site:
    """One attention module, as it is now: list the sites again after removing heads."""

    stack: str
    layer: int
    path: str
    heads: tuple[Head, ...]  # those that survive, in tensor order
    head_size: int  # of a value head
    module: Any = field(repr=False)
    output: Any = field(repr=False)  # the output projection; gates.intercepting shows its input
    layout: families.Layout | None = field(repr=False)  # None outside transformers

    @property
    def output_weight(self) -> Tensor:
        """A view [width, heads * head_size] of the output projection's weight."""
        return self.output.weight.T if is_transposed(self.output) else self.output.weight

    @property
    def output_bias(self) -> Tensor | None:
        return self.output.bias


def is_transposed(projection: nn.Module) -> bool:
    """GPT-2's Conv1D keeps its weight as [inputs, outputs]."""
    return hasattr(getattr(projection, "base_layer", projection), "nf")


def is_known_attention(module: nn.Module) -> bool:
    return isinstance(module, MultiHeadAttention | nn.MultiheadAttention) or families.uses_attention_interface(module)


def is_torchs(module: nn.Module) -> bool:
    """torch's own layer, and not our drop-in for it."""
    return isinstance(module, nn.MultiheadAttention) and not isinstance(module, compat.MultiheadAttention)


def unwrapped(model: Any) -> nn.Module:
    """`model`, or the module inside torch.compile's or a data-parallel wrapper, which would hide its class."""
    if not isinstance(model, nn.Module):
        cure = ": pass its .model" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise TypeError(f"expected a torch.nn.Module, such as a transformers model; got {type(model).__name__}{cure}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def list_heads(model: nn.Module) -> list[Head]:
    """The heads that `model` has now, in the order of its modules."""
    return [head for site in attention_sites(model) for head in site.heads]


def attention_sites(model: nn.Module, *, emptied: bool = False) -> list[Site]:
    """The model's attention modules. Those that have lost every head are left out, unless `emptied` is set."""
    model = unwrapped(model)
    modules = dict(model.named_modules())
    paths = [path for path, module in modules.items() if _is_attention(module)]
    if not paths:
        raise ValueError(
            f"found no attention layers in {type(model).__name__}: it must be a transformers model, or hold "
            "headwise.MultiHeadAttention or torch.nn.MultiheadAttention"
        )
    sites = []
    layers: Counter[str] = Counter()
    for path, stack in zip(paths, _stack_names(paths, modules), strict=True):
        sites.append(_site(stack, layers[stack], path, modules))
        layers[stack] += 1
    return [site for site in sites if site.heads or emptied]


def resolve_heads(model: nn.Module, heads: Heads | None) -> list[Head]:
    """The model's heads for these Heads, names or patterns, in the order given and without repeats. None means all."""
    return choose_heads(list_heads(model), heads)


def _is_attention(module: nn.Module) -> bool:
    # Hand-written attention in transformers counts too, so that it is refused and never silently left out.
    return is_known_attention(module) or (
        type(module).__module__.startswith("transformers")
        and type(module).__name__.endswith("Attention")
        and next(module.parameters(), None) is not None
        and not any(_is_attention(part) for part in module.modules() if part is not module)
    )


def _site(stack: str, layer: int, path: str, modules: dict[str, nn.Module]) -> Site:
    module: Any = modules[path]
    output: Any
    layout = None
    if isinstance(module, MultiHeadAttention):
        output, count, size = module.out_proj, module.num_heads, module.value_head_dim
    elif isinstance(module, nn.MultiheadAttention):
        output, count, size = module.out_proj, module.num_heads, module.head_dim
    else:
        parent = modules[path.rpartition(".")[0]] if path else None
        layout = families.layout_of(module, parent) if families.uses_attention_interface(module) else None
        output = layout and families.output_of(module, parent, layout)
        width = getattr(output, "in_features", None) or getattr(output, "nx", None)
        size = families.head_size_of(module) or 0
        if not (width and size) or width % size or getattr(module, "v_head_dim", size) != size:
            raise ValueError(
                f"headwise cannot tell where the heads of {type(module).__name__} are. It knows "
                f"{', '.join(families.FAMILIES)}, and families whose attention is laid out like theirs"
            )
        count = width // size
    heads = tuple(Head(stack, layer, index) for index in getattr(module, "kept_heads", range(count)))
    return Site(stack, layer, path, heads, size, module, output, layout)


def _stack_names(paths: list[str], modules: dict[str, nn.Module]) -> list[str]:
    """A stack is the self or the cross attention of one list of layers."""
    keys = [(_layer_list(path), _is_cross(path, modules)) for path in paths]
    stacks = list(dict.fromkeys(keys))
    if len(stacks) == 1:
        return [""] * len(paths)
    names = {}
    for place, cross in stacks:
        side = next((part for part in place if part in ("encoder", "decoder")), "")
        names[place, cross] = "cross" if cross else "decoder" if (place, True) in stacks else side
    if "" in names.values() or len(set(names.values())) < len(stacks):
        places = {place for place, _ in stacks}
        for place, cross in stacks:
            # Unnumbered layers go by the path of the first.
            prefix = _shortest_prefix(place, places) or (paths[keys.index((place, cross))],)
            names[place, cross] = ".".join((*prefix, "cross") if cross and place else prefix)
    return [names[key] for key in keys]


def _layer_list(path: str) -> tuple[str, ...]:
    """The path of the numbered list that holds this module. Unnumbered layers share a list."""
    parts = path.split(".")
    for depth, part in enumerate(parts):
        if part.isdigit() and depth:
            return tuple(parts[:depth])
    return tuple(part for part in parts[:1] if part in ("encoder", "decoder"))


def _is_cross(path: str, modules: dict[str, nn.Module]) -> bool:
    parent, _, name = path.rpartition(".")
    if isinstance(modules[parent], nn.TransformerDecoderLayer):
        return name == "multihead_attn"
    within_layer = path.split(".")[len(_layer_list(path)) :]
    return any(_CROSS.search(part) for part in within_layer[-2:])


def _shortest_prefix(place: tuple[str, ...], places: set[tuple[str, ...]]) -> tuple[str, ...]:
    for length in range(1, len(place)):
        if not any(other[:length] == place[:length] for other in places - {place}):
            return place[:length]
    return place
