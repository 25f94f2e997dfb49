"""The shapes that a model could be cut to, from the largest to the smallest, each the least harmful for its cost."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product, repeat

from headwise.compression.projection import Removal
from headwise.models.adapters import stock
from headwise.models.heads import structure_of
from headwise.models.removal import keep_units
from headwise.models.structure import Site, Structure, UnitGroup

Orders = Sequence[Sequence[Removal]]  # for each sublayer, its removals from first to last
Step = tuple[int, Removal]  # with its sublayer's index in `Structure.groups`


@dataclass(frozen=True, eq=False)
class Subnetwork:
    steps: Sequence[Step] = ()
    weights: float = 1.0  # the share that is left of the attention and feed-forward matrices
    cost: float = 1.0  # the share that is left of the units' total price
    harm: float = 0.0  # the sum of the steps' estimates
    dropped: frozenset[int] | None = None  # for a portable model, the indices of the blocks that it loses

    @property
    def is_whole(self) -> bool:
        return not (self.steps or self.dropped)

    def kept(self, groups: Sequence[UnitGroup]) -> list[list[int]]:
        """The positions of the units that each sublayer keeps."""
        gone = {(at, unit) for at, removal in self.steps for unit in removal.units}
        return [[unit for unit in range(group.count) if (at, unit) not in gone] for at, group in enumerate(groups)]

    def cut(self, structure: Structure) -> None:
        """Give that model this shape, in place and with no repair."""
        keep_units(structure.model, zip(structure.groups, self.kept(structure.groups), strict=True))
        if self.dropped is not None:
            smaller = structure_of(structure.model)
            stock.restate(smaller, [smaller.blocks[number] for number in self.dropped])


def weights_of(group: UnitGroup, kept: Sequence[int] | None = None) -> int:
    """How many its matrices hold with just these units."""
    kept = range(group.count) if kept is None else kept
    total = len(group.output.weight) * group.size * len(kept)
    for role, linear in group.inputs.items():
        parts, count = group.feeding(role, kept)
        total += linear.weight.numel() * len(parts) // max(1, count)
    return total


def unit_weights(group: UnitGroup) -> float:
    return max(1.0, weights_of(group) / max(1, group.count))


def cheapest_first(orders: Orders, prices: Sequence[float]) -> Iterator[Step]:
    """Merge the sublayers' orders by harm for what is saved. `prices` are of one unit of each sublayer."""
    steps = [zip(repeat(at), order) for at, order in enumerate(orders)]
    return heapq.merge(*steps, key=lambda step: step[1].harm / (len(step[1].units) * prices[step[0]]))


def uneven_subnetworks(
    groups: Sequence[UnitGroup], steps: Sequence[Step], prices: Sequence[float], *, fewest_heads: int, fixed: int = 0
) -> list[Subnetwork]:
    """The subnetwork after each of the steps. The layers hold `fixed` weights beside those of these sublayers."""
    sizes = [_sizes(group, [removal for own, removal in steps if own == at]) for at, group in enumerate(groups)]
    weights = whole = fixed + sum(each[0] for each in sizes)
    cost = full = sum(price * group.count for price, group in zip(prices, groups, strict=True))
    heads, taken = sum(group.count for group in groups if isinstance(group, Site)), [0] * len(groups)
    found = [Subnetwork()]
    for at, removal in steps:
        if isinstance(groups[at], Site) and (heads := heads - 1) < fewest_heads:
            continue
        taken[at] += 1
        weights -= sizes[at][taken[at] - 1] - sizes[at][taken[at]]
        cost -= prices[at] * len(removal.units)
        last = found[-1]
        found.append(Subnetwork((*last.steps, (at, removal)), weights / whole, cost / full, last.harm + removal.harm))
    return found[1:]


def portable_subnetworks(structure: Structure, orders: Orders, prices: Sequence[float]) -> list[Subnetwork]:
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
    best: list[Subnetwork] = []
    least = float("inf")
    for cost, harm, weights, taken, dropped in sorted(found):
        if weights < 1 and (harm < least or not best):
            steps = [(at, removal) for at, count in enumerate(taken) for removal in orders[at][:count]]
            best.append(Subnetwork(steps, weights, cost, harm, frozenset(dropped)))
            least = harm
    return best[::-1]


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
    """How many weights it has before any removal and after each."""
    if not isinstance(group, Site):
        whole = weights_of(group)
        return [whole * left // max(1, group.count) for left in _lefts(group, order)]
    units = [unit for removal in order for unit in removal.units]
    return [weights_of(group, units[len(units) - left :]) for left in _lefts(group, order)]
