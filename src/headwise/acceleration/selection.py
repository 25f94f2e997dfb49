"""Which weights are rounded, which of them share an input, and which may take 4 bits."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from torch import Tensor, nn

from headwise.acceleration.matrices import is_packable
from headwise.acceleration.parts import linears_of, own_modules
from headwise.backends.cpu.packed import GROUP
from headwise.models.adapters.tokens import token_embedding
from headwise.models.adapters.transformers import models_in
from headwise.models.linear import Linear, Rows
from headwise.models.own_code import weights_read_directly
from headwise.models.structure import Site, Structure

_NARROW = 16  # outside the blocks, a projection with fewer inputs or outputs, such as a classifier, is not rounded
_LARGE_SHARE = 0.02  # of a model's weights, from which any table is rounded

Weight = tuple[nn.Module, str]
Holders = list[Weight]  # of one parameter
Group = list[Holders]  # parameters that read the same input
Blocks = Mapping[nn.Module, object]  # each with what tells its stack from the others


def as_matrix(holders: Holders) -> Tensor:
    """[outputs, inputs]."""
    module, name = holders[0]
    return Linear(module, Rows(name)).weight.detach()


def chosen_weights(model: nn.Module, structure: Structure | None, called: Collection[nn.Module] | None) -> list[Weight]:
    """`called` has the tables that calibration saw in use. It is None if nothing could be run."""
    groups = structure.groups if structure else []
    in_blocks = {linear.base for group in groups for linear in (*group.inputs.values(), group.output)}
    tokens = {id(table.weight) for inner in models_in(model) if (table := token_embedding(inner)) is not None}
    large = _LARGE_SHARE * sum(weight.numel() for weight in model.parameters())
    chosen, past_rounding = set(), weights_read_directly(model)
    for module in (each for each in own_modules(model) if each not in past_rounding):
        for linear in linears_of(module):
            if min(linear.weight.shape) >= (1 if module in in_blocks else _NARROW):
                chosen.add((module, linear.weights.name))
        if not (isinstance(module, nn.Embedding) and module.max_norm is None and "weight" in module._parameters):
            continue
        # A model that reads a table's weight without calling it would get past the rounding.
        is_looked_up = called is None or module in called
        is_large = type(module) is nn.Embedding and module.weight.numel() >= large
        if id(module.weight) in tokens or (is_large and is_looked_up):
            chosen.add((module, "weight"))
    # A checkpoint has one form of a tied weight, so it is rounded for all of its holders or for none.
    held = {(module, name): weight for module in model.modules() for name, weight in module._parameters.items()}
    barred = {id(weight) for place, weight in held.items() if place not in chosen}
    return [place for place, weight in held.items() if id(weight) not in barred and _is_float(weight)]


def _is_float(weight: Tensor | None) -> bool:
    return type(weight) is nn.Parameter and is_packable(weight)


def sharing_inputs(structure: Structure | None, chosen: list[Weight]) -> list[Group]:
    """Weights that read one input share its scales, so that the core rounds it once."""
    leaders: dict[int, int] = {}
    for sublayer in structure.groups if structure else ():
        roles: Sequence[str] = list(sublayer.inputs)
        if isinstance(sublayer, Site):  # outside transformers, each of q, k and v may be given an input of its own
            roles = "" if not sublayer.family else "kv" if sublayer.cross else "qkv"
        linears = [sublayer.inputs[role] for role in roles]
        if len({linear.in_features for linear in linears}) == 1:
            ids = [id(linear.base._parameters.get(linear.weights.name)) for linear in linears]
            leaders |= dict.fromkeys(ids, ids[0])
    groups: dict[int, dict[int, Holders]] = defaultdict(lambda: defaultdict(list))
    for module, name in chosen:
        weight = id(module._parameters[name])
        groups[leaders.get(weight, weight)][weight].append((module, name))
    return [list(group.values()) for group in groups.values()]


def blocks_of(model: nn.Module, structure: Structure | None) -> Blocks:
    """Where the structure is not known, they are the items of the outermost lists."""
    if structure is not None:
        return {block.module: stack for stack in structure.stacks for block in stack.blocks}
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    inner = {module for each in lists for block in each for module in block.modules()}
    return {block: each for each in lists if each not in inner for block in each}


def by_block(groups: list[Group], blocks: Blocks) -> tuple[Mapping[nn.Module, list[Group]], list[Group]]:
    """Those that int4 takes, and the others."""
    block_of = {module: block for block in blocks for module in block.modules() if linears_of(module)}
    in_blocks, others = defaultdict(list), []
    for group in groups:
        modules = [module for holders in group for module, _ in holders]
        if not block_of.keys() >= set(modules) or as_matrix(group[0]).shape[1] < GROUP:
            others.append(group)
        else:
            in_blocks[block_of[modules[0]]].append(group)
    return dict(in_blocks), others
