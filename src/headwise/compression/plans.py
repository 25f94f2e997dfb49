"""The shapes that a model could be given, from the largest to the smallest, each the least harmful for its cost."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import NamedTuple

from torch import nn

from headwise.compression.projection import Removal
from headwise.compression.selection import Step, cheapest_first
from headwise.models.adapters import stock
from headwise.models.heads import structure_of
from headwise.models.removal import keep_units
from headwise.models.structure import Site, Structure, UnitGroup

Orders = Sequence[Sequence[Removal]]  # for each of `Structure.groups`


class Plan(NamedTuple):
    steps: Sequence[Step] = ()
    weights: float = 1.0  # the share that is left of the attention and feed-forward matrices
    cost: float = 1.0  # and of what the prices measure
    harm: float = 0.0  # as foreseen
    dropped: frozenset[int] | None = None  # for a portable model, the numbers of the blocks that it loses


def weights_of(group: UnitGroup, kept: Sequence[int] | None = None) -> int:
    """In its matrices, with just these units."""
    kept = range(group.count) if kept is None else kept
    total = len(group.output.weight) * group.size * len(kept)
    for role, linear in group.inputs.items():
        parts, count = group.feeding(role, kept)
        total += linear.weight.numel() * len(parts) // max(1, count)
    return total


def unit_weights(group: UnitGroup) -> float:
    return max(1.0, weights_of(group) / max(1, group.count))


def reshape(model: nn.Module, plan: Plan) -> None:
    """Cut `model` to the plan, and repair nothing."""
    groups = structure_of(model).groups
    gone = {(at, unit) for at, removal in plan.steps for unit in removal.units}
    keep_units(model, [(g, [unit for unit in range(g.count) if (at, unit) not in gone]) for at, g in enumerate(groups)])
    if plan.dropped is not None:
        structure = structure_of(model)
        stock.restate(structure, [structure.blocks[number] for number in plan.dropped])


def uneven_plans(structure: Structure, orders: Orders, prices: Sequence[float]) -> list[Plan]:
    """One for each removal, short of the model's last head. `prices` are of one unit of each sublayer."""
    groups = structure.groups
    sizes = [_sizes(group, order) for group, order in zip(groups, orders, strict=True)]
    weights = whole = sum(each[0] for each in sizes)
    cost = full = sum(price * group.count for price, group in zip(prices, groups, strict=True))
    heads, taken = sum(site.count for site in structure.sites), [0] * len(groups)
    plans = [Plan()]
    for at, removal in cheapest_first(orders, prices):
        if isinstance(groups[at], Site) and (heads := heads - 1) < 1:
            continue
        taken[at] += 1
        weights -= sizes[at][taken[at] - 1] - sizes[at][taken[at]]
        cost -= prices[at] * len(removal.units)
        plans.append(
            Plan((*plans[-1].steps, (at, removal)), weights / whole, cost / full, plans[-1].harm + removal.harm)
        )
    return plans[1:]


def portable_plans(structure: Structure, orders: Orders, prices: Sequence[float]) -> list[Plan]:
    """Every layer has one width and one number of heads, or goes whole. The orders must have been made `evenly`."""
    groups, blocks = structure.groups, structure.blocks
    sizes = [_sizes(group, order) for group, order in zip(groups, orders, strict=True)]
    harms = [list(accumulate((removal.harm for removal in order), initial=0.0)) for order in orders]
    lefts = [_lefts(group, order) for group, order in zip(groups, orders, strict=True)]
    members = [[groups.index(group) for group in block.sublayers] for block in blocks]
    loose = [blocks.index(block) for block in stock.droppable(structure)]
    whole = sum(each[0] for each in sizes)
    full = sum(price * group.count for price, group in zip(prices, groups, strict=True))
    found = []
    for taken in _even_cuts(structure, lefts):
        losses = {number: sum(harms[at][-1] - harms[at][taken[at]] for at in members[number]) for number in loose}
        order = sorted(loose, key=losses.__getitem__)
        harm = sum(each[count] for each, count in zip(harms, taken, strict=True))
        for dropped in (order[:count] for count in range(len(order) + 1)):
            left = [at for number, inside in enumerate(members) if number not in dropped for at in inside]
            cost = sum(prices[at] * lefts[at][taken[at]] for at in left) / full
            weights = sum(sizes[at][taken[at]] for at in left) / whole
            found.append((cost, harm + sum(map(losses.__getitem__, dropped)), weights, taken, dropped))
    plans: list[Plan] = []
    least = float("inf")
    for cost, harm, weights, taken, dropped in sorted(found):
        if weights < 1 and (harm < least or not plans):
            steps = [(at, removal) for at, count in enumerate(taken) for removal in orders[at][:count]]
            plans.append(Plan(steps, weights, cost, harm, frozenset(dropped)))
            least = harm
    return plans[::-1]


def _even_cuts(structure: Structure, lefts: Sequence[list[int]]) -> Iterator[list[int]]:
    """How many of each sublayer's removals to make, for each width and number of heads that the config can state."""
    site, sites = structure.sites[0], len(structure.sites)
    grouped = site.kv_heads < site.count
    heads = [left for left in lefts[0][1:] if stock.states_heads(structure, left, site.kv_heads if grouped else left)]
    widths = set.intersection(*map(set, lefts[sites:])) - {0} if stock.states_width(structure) else set()
    for count, width in product([None, *heads], [None, *sorted(widths)]):
        wanted = [count] * sites + [width] * (len(lefts) - sites)
        yield [0 if left is None else each.index(left) for each, left in zip(lefts, wanted, strict=True)]


def _lefts(group: UnitGroup, order: Sequence[Removal]) -> list[int]:
    return list(accumulate((-len(removal.units) for removal in order), initial=group.count))


def _sizes(group: UnitGroup, order: Sequence[Removal]) -> list[int]:
    """Its weights, before any removal and after each."""
    if not isinstance(group, Site):
        whole = weights_of(group)
        return [whole * left // max(1, group.count) for left in _lefts(group, order)]
    units = [unit for removal in order for unit in removal.units]
    return [weights_of(group, units[len(units) - left :]) for left in _lefts(group, order)]
