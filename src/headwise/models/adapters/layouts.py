"""The terms in which an adapter states where a family keeps things, and how such a statement is read.

Paths have dots, and each "../" before one goes up a module.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from headwise.models.linear import Linear, Rows
from headwise.models.names import Head
from headwise.models.stock_code import class_defining
from headwise.models.structure import Block, FeedForward, Norm, Site, UnitGroup


@dataclass(frozen=True)
class FeedForwardLayout:
    """The attribute names of one kind of feed-forward sublayer."""

    inputs: Mapping[str, str]  # each input projection, and what it gives: "up", "gate", or both side by side
    output: str
    activation: str
    adds_residual: bool = False


@dataclass(frozen=True)
class BlockLayout:
    """One kind of block. Paths start at the block, and those of the first and last norms at what runs the blocks."""

    sublayers: Mapping[str, str]  # in running order, each module and its norm; any that a block lacks is passed over
    feed_forwards: tuple[FeedForwardLayout, ...]  # the first that fits is taken
    pre_norm: bool = False
    first_norm: str | None = None
    last_norm: str | None = None
    output_norms: Mapping[str, str] = field(default_factory=dict)  # by sublayer: a norm before the residual is added
    output_scales: Mapping[str, str] = field(default_factory=dict)
    head_norms: Mapping[str, str] = field(default_factory=dict)  # from its attention: "query_norm" and "key_norm"
    rms_norm: str = "RMSNorm"  # the end of the name of the family's own such class
    norm_offset: float = 0.0  # what the family's own norms add to their weights
    depth: int = 2  # how far a block lies below what runs it
    when: Callable[[Any], bool] = lambda block: True


class Location(NamedTuple):
    """A path among a model's modules."""

    modules: Mapping[str, nn.Module]
    path: str

    @property
    def module(self) -> nn.Module:
        return self.modules[self.path]

    def up(self, levels: int = 1) -> "Location | None":
        parts = self.path.split(".") if self.path else []
        return Location(self.modules, ".".join(parts[: len(parts) - levels])) if levels <= len(parts) else None

    def find(self, path: str | None) -> Any:
        """What lies at a path from here, or None."""
        if path is None or (start := self.up(path.count("../"))) is None:
            return None
        found: object = start.module
        for name in filter(None, path.replace("../", "").split(".")):
            found = getattr(found, name, None)
        return found

    def nearest(self, attribute: str) -> nn.Module | None:
        """This module or the first above it that has an attribute."""
        if hasattr(self.module, attribute):
            return self.module
        return None if (above := self.up()) is None else above.nearest(attribute)


def site_at(location: Location, stack: str, layer: int, count: int, group: int = 1, **facts: Any) -> Site:
    """The attention module here, with `count` heads unless some were removed, `group` of them to a key-value head."""
    heads = tuple(Head(stack, layer, index) for index in getattr(location.module, "kept_heads", range(count)))
    facts["kv_index"] = facts.get("kv_index") or tuple(position // group for position in range(len(heads)))
    return Site(
        stack=stack, layer=layer, path=location.path, module=location.module, heads=heads, count=len(heads), **facts
    )


def split(module: nn.Module, widths: Mapping[str, int], repeats: int = 1) -> dict[str, Linear]:
    """The parts of a projection that lie side by side with these widths, `repeats` times over."""
    if len(widths) == 1:
        return dict.fromkeys(widths, Linear(module))
    parts, start = {}, 0
    for role, width in widths.items():
        span = start, (start := start + width // repeats), repeats
        parts[role] = Linear(module, Rows("weight", *span), Rows("bias", *span))
    return parts


def norm_at(location: Location, path: str | None, layout: BlockLayout) -> Norm | None:
    module = location.find(path)
    if module is None or isinstance(module, nn.Identity):
        return None
    kind = type(module)
    if kind.__module__ != class_defining(type(location.module), "forward").__module__:
        return Norm(module, "layer" if kind is nn.LayerNorm and len(module.normalized_shape) == 1 else None)
    return Norm(module, "rms" if kind.__name__.endswith(layout.rms_norm) else None, layout.norm_offset)


def read_block(
    location: Location,
    layout: BlockLayout,
    sites: Sequence[Site],
    after_cut: Callable[[FeedForward, Sequence[int]], None],
) -> Block | None:
    """The block here, which holds `sites`, if the layout accounts for all of it."""
    sublayers: list[UnitGroup] = []
    for path, norm in layout.sublayers.items():
        if (module := location.find(path)) is None:
            continue
        group: UnitGroup | None = next((site for site in sites if site.module is module), None)
        if (group := group or _feed_forward(location, path, layout, sites[0], after_cut)) is None:
            return None
        norms: dict[str, Any] = {"norm_before" if layout.pre_norm else "norm_after": norm_at(location, norm, layout)}
        norms["norm_output"] = norm_at(location, layout.output_norms.get(path), layout)
        if isinstance(group, Site):
            norms |= {role: norm_at(location, f"{path}.{name}", layout) for role, name in layout.head_norms.items()}
        sublayers.append(replace(group, **norms, output_scale=location.find(layout.output_scales.get(path))))
    homes = ("torch.nn.modules.normalization", type(location.module).__module__)
    found = [norm.module for group in sublayers for norm in group.norms]
    is_whole = sum(isinstance(group, Site) for group in sublayers) == len(sites)
    if not is_whole or any(type(norm).__module__ not in homes for norm in found):
        return None
    return Block(location.path, location.module, tuple(sublayers), described=True)


def _feed_forward(
    block: Location, path: str, layout: BlockLayout, site: Site, after_cut: Callable[[FeedForward, Sequence[int]], None]
) -> FeedForward | None:
    whole_path = ".".join(filter(None, (block.path, path)))
    location = Location({whole_path: block.find(path)}, whole_path)
    for mlp in layout.feed_forwards:
        *projections, output, activation = map(location.find, (*mlp.inputs, mlp.output, mlp.activation))
        if None in (*projections, output, activation):
            continue
        count = Linear(output).in_features
        inputs: dict[str, Linear] = {}
        for projection, roles in zip(projections, mlp.inputs.values(), strict=True):
            inputs |= split(projection, dict.fromkeys(roles.split(), count))
        return FeedForward(
            stack=site.stack,
            layer=site.layer,
            path=whole_path,
            module=location.module,
            inputs=inputs,
            output=Linear(output),
            count=count,
            activation=activation,
            alone=bool(path) and not mlp.adds_residual,
            after_cut=after_cut,
        )
    return None
