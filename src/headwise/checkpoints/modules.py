"""Save a module of the user's own with no code, and fill a fresh one from that folder.

The "module" entry of the config says what a state dict cannot: which names share a tensor, what shapes the module was
built in, and what it gave for a made-up input.
"""

import gc
import json
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from headwise.acceleration.accelerate import reset
from headwise.acceleration.matrices import Rounding, holders_of
from headwise.acceleration.storage import quantized_weights, settings_of
from headwise.backends.cpu.packed import Quantized
from headwise.checkpoints.checksums import add_checksums
from headwise.checkpoints.fingerprint import differing_part, fingerprint
from headwise.checkpoints.rounded import give_integers
from headwise.checkpoints.rounded_file import RoundedFile, pieces_of
from headwise.checkpoints.sources import explaining_failure
from headwise.models.configs import unshare_configs
from headwise.models.copies import frozen_copy
from headwise.models.cutting import STOCK_SHAPE
from headwise.models.edits import Edit, is_in_use, set_for_good
from headwise.models.heads import structure_of
from headwise.models.linear import PLAIN_PARAMETERS, Linear
from headwise.models.manifest import MODULE_FORMAT, Manifest, in_format, layer_name, manifest_entry, read_manifest
from headwise.models.patching import patch_with
from headwise.models.quantized import drop_floats, is_quantized
from headwise.models.removal import check_cuttable, keep_units
from headwise.models.shortening import shorten_layers
from headwise.models.structure import Site, Structure, UnitGroup


class WrongModule(ValueError):
    """Says how a module differs from the one that was saved."""


def check_storable(model: nn.Module) -> None:
    structure_of(model)
    for name, value in model.state_dict(keep_vars=True).items():
        problem = f"cannot save {type(model).__name__}: its {name}"
        if type(value) not in (Tensor, *PLAIN_PARAMETERS) or value.layout != torch.strided or value.is_quantized:
            raise TypeError(f"{problem} is a {type(value).__name__} and not a plain tensor. Store it with torch.save")
        if value.is_meta:
            raise ValueError(f"{problem} is on the meta device, and has no values")
        if ":" in name:
            raise ValueError(f"{problem} has a colon in its name, which the format keeps for rounded weights")


def write_module(model: nn.Module, folder: Path) -> None:
    """Into an empty folder. A tensor that has several names is stored under the first."""
    structure, state, rounded = structure_of(model), model.state_dict(keep_vars=True), quantized_weights(model)
    tied = _ties(state)
    tensors = _unshared({name: state[name] for name in state.keys() - tied.keys() - set(rounded)})
    for name, quantized in rounded.items():
        tensors |= pieces_of(name, quantized, Linear(model.get_submodule(name.rpartition(".")[0])).is_transposed)
    entry = in_format(manifest_entry(structure, []), MODULE_FORMAT)
    if rounded:
        entry["acceleration"] = {name: (settings_of(model) or {}).get(name) for name in ("precision", "skip_padding")}
    unstored = {name: buffer for name, buffer in model.named_buffers() if name not in state}
    entry["module"] = {
        "class": type(model).__name__,
        "attention": {site.path: _geometry(site) for site in structure.sites},
        "stock_shapes": {path: _stock_shape(part) for path, part in model.named_modules() if STOCK_SHAPE in vars(part)},
        "tied": tied,
        "dtypes": {
            name: str(each.dtype) for name, each in (unstored | {name: state[name] for name in rounded}).items()
        },
        # A gate would be no part of the module that is loaded.
        "outputs": {} if any(map(is_in_use, model.modules())) else fingerprint(_on_integers(model, rounded)),
    }
    manifest = read_manifest(entry)
    save_file(tensors, folder / manifest.weights_file)
    add_checksums(folder / manifest.weights_file, manifest)
    (folder / "config.json").write_text(json.dumps({"headwise": entry}) + "\n", encoding="utf-8")
    gc.collect()  # until the copies are gone, each fast call must read the weights that they share


def fill_module(
    edit: Edit, model: nn.Module, folder: Path, manifest: Manifest, device: torch.device | None, *, strict: bool
) -> None:
    """Give `model` the saved shapes, dtypes and values. No tensor is written to, so `edit` can take it all back."""
    structure, saved = structure_of(model), manifest.module
    assert saved is not None
    with explaining_failure(str(folder)):
        file = RoundedFile(folder / manifest.weights_file, manifest)
        tensors = file.unrounded()
        dtypes = {name: getattr(torch, dtype.removeprefix("torch.")) for name, dtype in saved["dtypes"].items()}
        for name, shape in file.shapes.items():
            tensors[name] = torch.full((), torch.nan, dtype=dtypes[name], device="cpu").expand(shape)
    unshare_configs(edit, model)
    if settings_of(model) is not None:
        reset(edit, model)
    try:
        _reshape(structure, manifest, saved, tensors)
        if manifest.short_heads:
            patch_with(edit, model)
        shorten_layers(model, manifest.short_heads)
        _assign(model, tensors, saved["tied"], dtypes, device)
        if manifest.acceleration is not None:
            with explaining_failure(str(folder)):
                give_integers(model, manifest.acceleration, file, {name: name for name in file.shapes}, str(folder))
        if strict and (part := differing_part(model, saved["outputs"])) is not None:
            raise WrongModule(
                f"the weights fit, but {part or 'it'} computes something else with them. If that is what you mean, "
                "pass strict=False"
            )
    except WrongModule as difference:
        raise ValueError(
            f"cannot load {folder} into this {type(model).__name__}: {difference}. The folder is for a "
            f"{saved['class']}, built as the saved one first was. Nothing was changed"
        ) from None


def _on_integers(model: nn.Module, rounded: Mapping[str, Quantized]) -> nn.Module:
    """A copy with the weights that `load` will give. The model itself may still hold its floats."""
    holders = holders_of(twin := frozen_copy(model))
    for name in rounded:
        if not is_quantized(weight := twin.get_parameter(name)):
            drop_floats(weight, Rounding.of(rounded[name], holders[id(weight)], None))
    return twin


def _reshape(structure: Structure, manifest: Manifest, saved: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    model = structure.model
    _compare("attention layer", {site.path: _geometry(site) for site in structure.sites}, saved["attention"])
    parts = dict(model.named_modules())
    narrowed = {path: parts[path] for path in saved["stock_shapes"] if Linear(parts.get(path, model)).is_plain}
    _compare("projection", {path: _stock_shape(part) for path, part in narrowed.items()}, saved["stock_shapes"])

    cuts: dict[UnitGroup, Any] = {}
    for site in structure.sites:
        wanted = manifest.kept_heads.get(layer_name(site), range(site.stock_count))
        cuts[site] = [position for position, head in enumerate(site.heads) if head.index in wanted]
        if len(cuts[site]) < len(wanted):
            raise WrongModule(f"its {site.path or 'layer'} has lost heads that the saved one has")
    cuts |= {group: range(manifest.widths.get(layer_name(group), group.count)) for group in structure.feed_forwards}
    check_cuttable(structure, [group for group, kept in cuts.items() if len(kept) < group.count])
    keep_units(model, cuts.items())
    # Any other feed-forward sublayer was found by a pass, and is known here only by its projections.
    for path, part in narrowed.items():
        set_for_good(part, STOCK_SHAPE, tuple(saved["stock_shapes"][path]))
        if type(part) is nn.Linear and (weight := tensors.get(f"{path}.weight")) is not None and weight.ndim == 2:
            part.out_features, part.in_features = weight.shape
            for name, old in list(part.named_parameters()):
                setattr(part, name, nn.Parameter(old.new_empty(()).expand(weight.shape[: old.ndim]), old.requires_grad))


def _assign(
    model: nn.Module,
    tensors: Mapping[str, Tensor],
    tied: Mapping[str, str],
    dtypes: Mapping[str, torch.dtype],
    device: torch.device | None,
) -> None:
    state = {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    sources = {name: name for name in tensors} | {name: first for name, first in tied.items() if first in tensors}
    shapes = {name: f"of shape {list(tensors[first].shape)}" for name, first in sources.items()}
    _compare("weight", {name: f"of shape {list(value.shape)}" for name, value in state.items()}, shapes)
    ours, theirs = (
        {frozenset(pair) for pair in ties.items() if isinstance(state.get(pair[0]), nn.Parameter)}
        for ties in (_ties({name: state[name] for name in chain(tensors, sources)}), tied)
    )
    for pair in sorted(map(sorted, ours ^ theirs))[:1]:
        raise WrongModule(f"{' and '.join(pair)} are tied in only one of the two")

    def place_of(old: Tensor) -> torch.device:
        return device or (torch.device("cpu") if old.is_meta else old.device)

    new = {name: value.to(place_of(state[name])) for name, value in tensors.items()}
    for name in (name for name in new if isinstance(state[name], nn.Parameter)):
        new[name] = nn.Parameter(new[name], state[name].requires_grad and new[name].is_floating_point())
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in state:
            if buffer.is_meta:
                raise WrongModule(f"its {name} is not stored and is on the meta device, so nothing gives it values")
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, buffer.to(place_of(buffer), dtypes.get(name)))
    model.load_state_dict({name: new[first] for name, first in sources.items()}, assign=True)
    model.eval()


def _compare(kind: str, ours: Mapping[str, object], theirs: Mapping[str, object]) -> None:
    for name in chain(theirs, ours):
        if name not in ours:
            raise WrongModule(f"it has no {kind} {name}".strip())
        if name not in theirs:
            raise WrongModule(f"the saved one has no {kind} {name}".strip())
        if ours[name] != theirs[name]:
            raise WrongModule(f"its {kind} {name} is {ours[name]}, and the saved one's was {theirs[name]}")


def _geometry(site: Site) -> str:
    """Other heads in matrices of the same shapes would load, and give wrong answers."""
    return f"{site.stock_count} heads of {site.head_size}"


def _stock_shape(projection: nn.Module) -> list[int]:
    return list(vars(projection).get(STOCK_SHAPE, projection.get_parameter("weight").shape))


def _ties(state: Mapping[str, Tensor]) -> dict[str, str]:
    """For each later name of a tensor, its first."""
    first: dict[int, str] = {}
    return {name: first[id(value)] for name, value in state.items() if first.setdefault(id(value), name) != name}


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A file cannot hold two views of one storage."""

    def each() -> Iterator[Tensor]:
        seen = set()
        for value in tensors.values():
            value = value.detach().cpu().contiguous()
            yield value.clone() if (storage := value.untyped_storage()._cdata) in seen else value
            seen.add(storage)

    return dict(zip(tensors, each(), strict=True))
