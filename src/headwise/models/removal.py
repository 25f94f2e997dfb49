"""Cut heads, or other units, out of a model's matrices."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from torch import Tensor, nn

from headwise.models.adapters.transformers import models_in, renumber_alignment_heads, size_static_cache
from headwise.models.configs import unshare_configs
from headwise.models.cutting import cut, projections_of
from headwise.models.edits import Edit, is_in_use
from headwise.models.heads import structure_of
from headwise.models.made_up import Call, sandbox
from headwise.models.manifest import manifest_entry
from headwise.models.names import Head, Heads, choose_heads
from headwise.models.saved_code import always_save_code, stop_saving_code
from headwise.models.structure import Site, Structure, UnitGroup
from headwise.models.trial import check_heads_can_go

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Model = TypeVar("Model", bound=nn.Module)


def remove_heads(model: Model, heads: Heads, *, inputs: Tensor | tuple | Mapping[str, object] | None = None) -> Model:
    """Remove `heads` (Heads or names) in place. The smaller model computes what it did with those heads gated to zero.

    The other heads keep their names. The parameters that shrink are new objects, so make any optimiser afterwards.
    If this raises, nothing has changed. A module of your own must first pass a trial on a copy. `inputs` are the
    arguments for that, which by default are made up.
    """
    if heads is None:
        raise TypeError('heads must be Heads or names, as in ["5.3"], got None')
    structure = structure_of(model)
    doomed = set(choose_heads(structure.heads, heads))
    cuts = {site: _kept(site, doomed) for site in structure.sites if doomed.intersection(site.heads)}
    check_cuttable(structure, list(cuts))
    call = None if inputs is None else Call.of(inputs)
    if call is not None:
        call.run(sandbox(structure.model))  # so that wrong inputs raise their own error
    check_heads_can_go(structure.model, cuts, call)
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


def check_removable(structure: Structure, call: Call | None = None) -> None:
    """Raise unless every layer of the model can lose heads."""
    sites = [site for site in structure.sites if site.heads]
    check_cuttable(structure, sites)
    check_heads_can_go(structure.model, {site: range(1, site.count) for site in sites}, call)


def check_cuttable(structure: Structure, groups: Sequence[UnitGroup]) -> None:
    """Raise unless these sublayers have plain weights of their own, and nothing counts on their shapes."""
    model = structure.model
    users = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    users.update(id(part) for group in structure.groups for part in projections_of(group))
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


def note_removal(model: "PreTrainedModel", added_biases: Iterable[str]) -> None:
    """Let a transformers model generate, and let its own `save_pretrained` write a folder that opens again."""
    smaller = structure_of(model)
    model.config.headwise = entry = manifest_entry(smaller, added_biases)
    if entry["kept_heads"]:
        size_static_cache(model, smaller.sites)
    if entry["kept_heads"] or entry["format"] != 1:
        always_save_code(model)
    elif not entry["added_biases"]:  # a stock model again, once its short heads are undone
        del model.config.headwise
        stop_saving_code(model)


def _kept(site: Site, doomed: set[Head]) -> list[int]:
    return [position for position, head in enumerate(site.heads) if head not in doomed]
