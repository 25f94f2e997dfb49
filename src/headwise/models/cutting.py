"""Cut one sublayer's matrices to some of its units."""

from collections.abc import Sequence

import torch

from headwise.models.edits import set_for_good
from headwise.models.linear import features, keep_rows
from headwise.models.structure import Site, UnitGroup

STOCK_SHAPE = "stock_shape"  # on a projection that has lost feed-forward units: the shape that its weight had


def cut(group: UnitGroup, kept: Sequence[int]) -> None:
    """Keep only the units at these positions, given in rising order."""
    for module in () if isinstance(group, Site) else projections_of(group):
        set_for_good(module, STOCK_SHAPE, vars(module).get(STOCK_SHAPE, tuple(module.get_parameter("weight").shape)))
    with torch.inference_mode(False), torch.no_grad():
        choices = []
        for role, linear in group.inputs.items():
            parts, count = group.feeding(role, kept)
            choices.append((linear, features(parts, len(linear.weight) // max(1, count))))
        keep_rows(choices)
        group.output.keep_columns(features(kept, group.size))
        group.after_cut(group, kept)
    if isinstance(group, Site):
        set_for_good(group.module, "stock_heads", group.stock_count)
        set_for_good(group.module, "kept_heads", tuple(group.heads[position].index for position in kept))
    else:
        set_for_good(group.module, "units_were_cut", True)


def projections_of(group: UnitGroup) -> set[torch.nn.Module]:
    return {linear.module for linear in (*group.inputs.values(), group.output)}
