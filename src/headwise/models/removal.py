"""Cut heads, or other units, out of a model's matrices."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from headwise.models.adapters.transformers import models_in, renumber_alignment_heads, size_static_cache, trial_inputs
from headwise.models.configs import unshare_configs
from headwise.models.copies import frozen_copy
from headwise.models.edits import Edit, is_in_use, set_for_good
from headwise.models.heads import attention_sites, structure_of
from headwise.models.linear import features, keep_rows
from headwise.models.manifest import manifest_entry
from headwise.models.names import Head, Heads, choose_heads
from headwise.models.saved_code import always_save_code
from headwise.models.structure import Site, Structure, UnitGroup

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Model = TypeVar("Model", bound=nn.Module)


def remove_heads(model: Model, heads: Heads) -> Model:
    """Remove `heads` (Heads or names) in place. The smaller model computes what it did with those heads gated to zero.

    The other heads keep their names. The parameters that shrink are new objects, so make any optimiser afterwards.
    If this raises, nothing has changed.
    """
    if heads is None:
        raise TypeError('heads must be Heads or names, as in ["5.3"], got None')
    structure = structure_of(model)
    doomed = set(choose_heads(structure.heads, heads))
    cuts = {site: _kept(site, doomed) for site in structure.sites if doomed.intersection(site.heads)}
    check_cuttable(structure, list(cuts))
    _try_out(model, {site: kept for site, kept in cuts.items() if site.is_guess})
    with Edit(lasting=True) as edit:
        unshare_configs(edit, model)
        keep_units(model, cuts.items())
    return model


def keep_units(model: nn.Module, cuts: Iterable[tuple[UnitGroup, Sequence[int]]]) -> None:
    """Cut each of these sublayers to the units at these positions, and note it where a checkpoint will need it."""
    changed = {group: kept for group, kept in cuts if len(kept) < group.count}
    sites = [group for group in changed if isinstance(group, Site)]
    doomed = {head for site in sites for position, head in enumerate(site.heads) if position not in changed[site]}
    for group, kept in changed.items():
        cut(group, kept)
    for owner in models_in(model):
        inside = set(owner.modules())
        if any(group.module in inside for group in changed):
            renumber_alignment_heads(owner, [site for site in sites if site.module in inside], doomed)
            note_removal(owner, getattr(owner.config, "headwise", {}).get("added_biases", ()))


def check_removable(structure: Structure) -> None:
    """Raise unless every layer of the model can lose heads."""
    sites = [site for site in structure.sites if site.heads]
    check_cuttable(structure, sites)
    _try_out(structure.model, {site: range(1, site.count) for site in sites if site.is_guess})


def check_cuttable(structure: Structure, groups: Sequence[UnitGroup]) -> None:
    """Raise unless these sublayers have plain weights of their own, and nothing counts on their shapes."""
    model = structure.model
    users = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    users.update(id(part) for group in structure.groups for part in _projections(group))
    for group in groups:
        problem = f"cannot remove {'heads' if isinstance(group, Site) else 'units'} from "
        problem += group.path or type(model).__name__
        if isinstance(group, Site) and (is_in_use(group.module) or is_in_use(group.output.module)):
            raise ValueError(
                f"{problem} inside a `gate_heads` or `record` block, which counts on the heads that it started with: "
                "leave the block first"
            )
        if isinstance(group, Site) and group.obstacle:
            raise TypeError(f"{problem}: {group.obstacle}")
        for linear in (*group.inputs.values(), group.output):
            if not linear.is_plain:
                raise ValueError(
                    f"{problem}: its {type(linear.module).__name__} does not hold plain weights. Merge any adapters, "
                    "and remove heads before quantising, sharding or offloading"
                )
            if any(users[id(thing)] > 1 for thing in (linear.module, *linear.parameters())):
                raise ValueError(f"{problem}: it shares weights with another module. Untie them")


def cut(group: UnitGroup, kept: Sequence[int]) -> None:
    """Keep only the units at these positions, given in rising order."""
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


def note_removal(model: "PreTrainedModel", added_biases: Iterable[str]) -> None:
    """Let a transformers model generate, and let its own `save_pretrained` write a folder that opens again."""
    smaller = structure_of(model)
    model.config.headwise = entry = manifest_entry(smaller, added_biases)
    if entry["kept_heads"]:
        size_static_cache(model, smaller.sites)
    if entry["kept_heads"] or "widths" in entry:
        always_save_code(model)


def _kept(site: Site, doomed: set[Head]) -> list[int]:
    return [position for position, head in enumerate(site.heads) if head not in doomed]


def _projections(group: UnitGroup) -> set[nn.Module]:
    return {linear.module for linear in (*group.inputs.values(), group.output)}


def _try_out(model: nn.Module, cuts: dict[Site, Sequence[int]]) -> None:
    """For a family that is not in the table, raise unless cutting heads from a copy equals gating them."""
    waiting, cause = {site.module: kept for site, kept in cuts.items()}, None
    for owner in models_in(model) if cuts else ():
        if inside := {path: waiting[module] for path, module in owner.named_modules() if module in waiting}:
            try:
                gated, smaller = _head_outputs(owner, inside, gate=True), _head_outputs(owner, inside, gate=False)
            except Exception as error:
                cause = error
                continue
            for path, wanted in gated.items():
                tolerance = max(1e-3, 16 * torch.finfo(wanted.dtype).eps) * wanted.float().norm()
                if wanted.shape == smaller[path].shape and (wanted - smaller[path]).float().norm() <= tolerance:
                    del waiting[owner.get_submodule(path)]
    if waiting:
        raise ValueError(
            f"cannot remove heads from {type(model).__name__}: {type(next(iter(waiting))).__name__} is not of a family "
            "that headwise knows, and a trial pass did not show that cutting its heads equals gating them. gate_heads "
            "can still switch them off"
        ) from cause


def _head_outputs(model: "PreTrainedModel", cuts: dict[str, Sequence[int]], *, gate: bool) -> dict[str, Tensor]:
    """What the kept heads of each of these modules give in a copy of the model, with the others gated or cut."""
    twin, seen = frozen_copy(model), {}

    def watch(site: Site, columns: list[int], _: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        seen[site.path] = args[0][..., columns]
        return torch.zeros_like(args[0]).index_copy(-1, args[0].new_tensor(columns, dtype=torch.int64), seen[site.path])

    for site in attention_sites(twin):
        if (kept := cuts.get(site.path)) is not None:
            if not gate:
                cut(site, kept)
            columns = features(kept if gate else range(len(kept)), site.size)
            site.output.module.register_forward_pre_hook(partial(watch, site, columns))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):  # both passes draw the same numbers
        twin(**trial_inputs(twin))
    return seen
