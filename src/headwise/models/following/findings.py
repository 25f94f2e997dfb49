"""What following a pass found, and the `Structure` that this makes of a model.

Findings are noted on private copies only, and pass to each copy of those. The user's model may change at any time.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor, nn

from headwise.models.adapters.layouts import split
from headwise.models.linear import Linear, Rows
from headwise.models.structure import Block, FeedForward, Norm, OutputLayer, Site, Structure, UnitGroup

FINDINGS = "_headwise_findings"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Expert(FeedForward):
    """A router, or some other gate, decides which tokens it reads or how much of its output joins the stream."""


class Pair(NamedTuple):
    """The projections of a feed-forward sublayer. Here and below, modules go by their paths."""

    inputs: Mapping[str, str]  # each input projection, and what it gives: "up", "gate", or both side by side
    output: str
    activation: nn.Module | None  # None where it takes more than one operation
    alone: bool = False


class Wiring(NamedTuple):
    """How a sublayer meets the residual stream."""

    joins: bool = False  # its output is added to the stream
    norm_before: str | None = None
    norm_output: str | None = None
    norm_after: str | None = None
    output_scale: Tensor | None = None


class Readout(NamedTuple):
    """The model gives scale * linear(norm(stream)), up to a bias."""

    weight: str
    scale: float
    norm: str | None
    terms: frozenset[str]  # the output projections whose results are terms of that stream


class Vocabulary(NamedTuple):
    """The model gives logits over the ids in one entry of its batches."""

    entry: str
    predicts_next: bool
    padding: int | None
    batch_first: bool  # both are, whatever its layers take


class Findings(NamedTuple):
    pairs: Sequence[Pair] = ()
    wirings: Mapping[str, Wiring] = {}  # by output projection, in running order
    norms: Mapping[str, Norm] = {}
    readout: Readout | None = None
    time_first: frozenset[str] = frozenset()  # the norms that read [length, batch, width]; "" if the model gives that
    in_layers: frozenset[str] = frozenset()  # the parameters that are read between the first sublayer and the last
    vocabulary: Vocabulary | None = None
    takes_targets: bool = False  # it gives every position's logits only if it is also given targets


def findings_of(model: nn.Module) -> Findings | None:
    return vars(model).get(FINDINGS)


def with_findings(structure: Structure, findings: Findings | None) -> Structure:
    """A block that an adapter describes stays as it is. Any other gets its feed-forward sublayers and norms."""
    if findings is None:
        return structure
    model = structure.model
    paths = {module: path for path, module in model.named_modules()}
    places = {path: place for place, path in enumerate(findings.wirings)}

    def place_of(group: UnitGroup) -> int:
        return places.get(paths[group.output.module], -1)

    def norm_at(path: str | None) -> Norm | None:
        return None if path is None else replace(findings.norms[path], module=model.get_submodule(path))

    def wired(group: UnitGroup) -> UnitGroup:
        wiring = findings.wirings.get(paths[group.output.module], Wiring())
        norms: dict[str, Any] = {name: norm_at(path) for name, path in wiring._asdict().items() if "norm" in name}
        return replace(group, **norms, output_scale=wiring.output_scale)

    members = {block: list(block.sublayers) for block in structure.blocks if not block.described}
    for pair in findings.pairs:
        if (block := _block_of(pair, structure, [(place_of(site), site) for site in structure.sites], places)) is None:
            continue
        site, joins = block.sublayers[0], findings.wirings.get(pair.output, Wiring(joins=True)).joins
        members.get(block, []).append(feed_forward_of(model, pair, site.stack, site.layer, joins=joins))
    blocks = {
        block: _widened(block, tuple(map(wired, sorted(groups, key=place_of))), structure)
        for block, groups in members.items()
    }
    stacks = [
        replace(stack, blocks=tuple(blocks.get(each, each) for each in stack.blocks)) for stack in structure.stacks
    ]
    if (readout := findings.readout) is not None:
        holder, _, name = readout.weight.rpartition(".")
        layer = OutputLayer(Linear(model.get_submodule(holder), Rows(name)), readout.scale, None, None)
        stacks = [
            replace(stack, last_norm=norm_at(readout.norm), output_layer=layer)
            if all(paths[site.output.module] in readout.terms for site in stack.sites)
            else stack
            for stack in stacks
        ]
    sites = {site.path: site for stack in stacks for site in stack.sites}
    return Structure(model, tuple(stacks), tuple(sites[site.path] for site in structure.sites))


def unrecognised_weights(structure: Structure, findings: Findings | None) -> dict[str, int]:
    """The matrices in the layers that belong to no known sublayer, by name, with their sizes."""
    model = structure.model
    inside = {id(weight) for block in structure.blocks if not block.described for weight in block.module.parameters()}
    known = {id(weight) for module in _accounted_for(structure) for weight in module.parameters()}
    return {
        name: weight.numel()
        for name, weight in model.named_parameters()
        if (id(weight) in inside or (findings is not None and name in findings.in_layers))
        and id(weight) not in known
        and sum(size > 1 for size in weight.shape) > 1
    }


def common_path(paths: Sequence[str]) -> str:
    """Of the innermost module that holds all of these."""
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def is_within(path: str, holder: str) -> bool:
    return not holder or f"{path}.".startswith(f"{holder}.")


def _accounted_for(structure: Structure) -> Iterator[nn.Module]:
    yield from (linear.module for group in structure.groups for linear in (*group.inputs.values(), group.output))
    yield from (module for module in structure.model.modules() if isinstance(module, nn.Embedding))


def _block_of(
    pair: Pair, structure: Structure, sites: Sequence[tuple[int, Site]], places: Mapping[str, int]
) -> Block | None:
    """The block that holds it; or else that of the attention that ran last before it, or is nearest in the tree."""
    holding = [block for block in structure.blocks if is_within(pair.output, block.path)]
    if holding:
        return holding[-1]
    if pair.output in places:
        _, site = max(sites, key=lambda each: each[0] if each[0] < places[pair.output] else -2 - each[0])
    else:
        _, site = max(sites, key=lambda each: len(common_path([each[1].path, pair.output])))
    return next((block for block in structure.blocks if site in block.sublayers), None)


def feed_forward_of(
    model: nn.Module, pair: Pair, stack: str = "", layer: int = 0, *, joins: bool = True
) -> FeedForward:
    output = Linear(model.get_submodule(pair.output))
    inputs: dict[str, Linear] = {}
    for path, roles in pair.inputs.items():
        inputs |= split(model.get_submodule(path), dict.fromkeys(roles.split(), output.in_features))
    path = common_path([*pair.inputs, pair.output])
    return (FeedForward if joins else Expert)(
        stack=stack,
        layer=layer,
        path=path,
        module=model.get_submodule(path),
        inputs=inputs,
        output=output,
        count=output.in_features,
        activation=pair.activation or _unknown,
        alone=pair.alone,
        after_cut=_after_cut,
    )


def _widened(block: Block, sublayers: tuple[UnitGroup, ...], structure: Structure) -> Block:
    """Out to the module that holds all of its sublayers, unless that holds another block too."""
    path = common_path([block.path, *(group.path for group in sublayers)])
    if not path or any(is_within(other.path, path) for other in structure.blocks if other is not block):
        path = block.path
    return Block(path, structure.model.get_submodule(path), sublayers, described=False)


def _unknown(x: Tensor) -> Tensor:
    raise ValueError("its activation takes more than one operation")


def _after_cut(group: FeedForward, kept: Sequence[int]) -> None:
    """A trial pass has shown that the module reads its widths from its weights."""
