"""Choose the weights that int8 takes, and move their inputs' outliers into them (SmoothQuant, Xiao et al. 2023)."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.acceleration.parts import linears_of, own_modules
from headwise.acceleration.rounding import coarse, quantize
from headwise.backends.cpu.packed import Quantized
from headwise.models.adapters.tokens import longest_input, token_embedding
from headwise.models.adapters.transformers import models_in, trial_inputs
from headwise.models.edits import Edit
from headwise.models.linear import Linear, Rows
from headwise.models.structure import Structure
from headwise.running.inputs import AnyBatch, Batch, checked_batches
from headwise.running.runner import Runner, measuring

_ALPHA = 0.5  # how much of an input's size moves into the weights
_NARROW = 16  # outside the blocks, a projection with fewer inputs or outputs, such as a classifier, stays in float32
_LARGE_SHARE = 0.02  # of a model's weights, from which any table is rounded
_MADE_UP_TOKENS = 64
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

Weight = tuple[nn.Module, str]


def quantize_weights(
    model: nn.Module, structure: Structure | None, precision: str, batches: Iterable[AnyBatch] | None
) -> Iterator[tuple[list[Weight], Quantized]]:
    """Each parameter that is to be rounded, once: all that hold it, and its integers as [outputs, inputs]."""
    scales, holders = input_scales(model, structure, batches), defaultdict(list)
    for module, name in scales:
        holders[id(module._parameters[name])].append((module, name))
    groups = structure.groups if structure else []
    in_blocks = {linear.base for group in groups for linear in (*group.inputs.values(), group.output)}
    for places in holders.values():
        module, name = places[0]
        own = precision if module in in_blocks else "int8"
        yield places, quantize(Linear(module, Rows(name)).weight, scales[module, name], own)


def input_scales(
    model: nn.Module, structure: Structure | None, batches: Iterable[AnyBatch] | None
) -> dict[Weight, Tensor]:
    """For each weight that is to run as int8, what its inputs are multiplied by."""
    chosen = _int8_weights(model, structure)
    sizes = (
        _made_up_sizes(model)
        if batches is None
        else _sizes_on(Runner(model, needs_heads=structure is not None), model, batches)
    )
    scales: dict[Weight, Tensor] = {}
    for group in _sharing_a_scale(structure, chosen):
        seen = [sizes[weight] for weight in group if weight in sizes]
        views = [Linear(module, Rows(name)).weight.detach() for module, name in group]
        scale = (
            _smoothing(torch.stack(seen).amax(0).float(), views)
            if seen
            else views[0].new_ones(views[0].shape[1]).float()
        )
        scales |= dict.fromkeys(group, scale)
    return scales


def _smoothing(input_sizes: Tensor, weights: list[Tensor]) -> Tensor:
    weight_sizes = torch.stack([torch.maximum(weight.amax(0), -weight.amin(0)) for weight in weights]).amax(0)
    scale = _floored(weight_sizes.float()) ** (1 - _ALPHA) / _floored(input_sizes) ** _ALPHA
    return coarse(scale / scale.median())


def _floored(sizes: Tensor) -> Tensor:
    """A channel that happened to be quiet must not be magnified, as it may not stay so."""
    usable = sizes[sizes.isfinite() & (sizes > 0)]
    typical = float(usable.median()) if len(usable) else 1.0
    return sizes.nan_to_num(typical, typical).clamp(typical / 4, typical * 1e6)


def _int8_weights(model: nn.Module, structure: Structure | None) -> list[Weight]:
    groups = structure.groups if structure else []
    in_blocks = {linear.base for group in groups for linear in (*group.inputs.values(), group.output)}
    tokens = {id(table.weight) for inner in models_in(model) if (table := token_embedding(inner)) is not None}
    large = _LARGE_SHARE * sum(weight.numel() for weight in model.parameters())
    chosen = set()
    for module in own_modules(model):
        for linear in linears_of(module):
            if min(linear.weight.shape) >= (1 if module in in_blocks else _NARROW):
                chosen.add((module, linear.weights.name))
        if not (isinstance(module, nn.Embedding) and module.max_norm is None and "weight" in module._parameters):
            continue
        if id(module.weight) in tokens or (type(module) is nn.Embedding and module.weight.numel() >= large):
            chosen.add((module, "weight"))
    # A checkpoint has one form of a tied weight, so it is int8 for all of its holders or for none.
    held = {(module, name): weight for module in model.modules() for name, weight in module._parameters.items()}
    barred = {id(weight) for place, weight in held.items() if place not in chosen}
    return [place for place, weight in held.items() if id(weight) not in barred and _is_float(weight)]


def _is_float(weight: Tensor | None) -> bool:
    return type(weight) is nn.Parameter and weight.dtype in _FLOATS and weight.is_cpu


def _sharing_a_scale(structure: Structure | None, chosen: list[Weight]) -> Iterable[list[Weight]]:
    """Tied weights, and those of a q, k and v that may be packed as one."""
    leaders: dict[int, int] = {}
    for site in structure.sites if structure else ():
        linears = [site.inputs[role] for role in "qkv"]
        if site.family and not site.cross and len({linear.in_features for linear in linears}) == 1:
            ids = [id(linear.base._parameters.get(linear.weights.name)) for linear in linears]
            leaders |= dict.fromkeys(ids, ids[0])
    groups = defaultdict(list)
    for module, name in chosen:
        weight = id(module._parameters[name])
        groups[leaders.get(weight, weight)].append((module, name))
    return groups.values()


def _made_up_sizes(model: nn.Module) -> dict[Weight, Tensor]:
    """A trained model's outliers lie in the same channels whatever it reads, so made-up input finds most of them."""
    sizes: dict[Weight, Tensor] = {}
    reached: set[nn.Module] = set()
    for inner in reversed(models_in(model)):
        if inner not in reached:
            # A model that needs more than one kind of input is left to its parts.
            with suppress(TypeError, ValueError, AttributeError, IndexError, RuntimeError):
                sizes |= _sizes_on(Runner(inner, needs_heads=False), inner, [_made_up_batch(inner)])
                reached.update(inner.modules())
    return sizes


def _made_up_batch(model: Any) -> Batch:
    batch = trial_inputs(model)
    if "input_ids" in batch and (table := token_embedding(model)) is not None:
        # Vocabularies put their common tokens early, so each power of ten gets as many draws.
        shape, generator = (2, longest_input(model, most=_MADE_UP_TOKENS)), torch.Generator().manual_seed(0)
        draws = torch.rand(shape, generator=generator, device="cpu") * math.log(table.num_embeddings)
        batch = dict.fromkeys(batch, draws.exp().long().clamp(max=table.num_embeddings - 1))
    return batch


def _sizes_on(runner: Runner, model: nn.Module, batches: Iterable[AnyBatch]) -> dict[Weight, Tensor]:
    """The greatest finite size of each input channel, over the real tokens."""
    sizes: dict[Weight, Tensor] = {}
    batch: Batch = {}

    def see(linears: list[Linear], _: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        given = [*args, *(kwargs[name] for name in ("query", "key", "value") if name in kwargs)]
        for linear, x in zip(linears, given, strict=False):
            if isinstance(x, Tensor) and not x.is_nested and x.ndim:
                real = runner.real_tokens(batch, tuple(x.shape[:2])) if x.ndim == 3 and runner.batch_first else None
                if (rows := x.reshape(-1, x.shape[-1]) if real is None else x[real]).numel():
                    weight, found = (linear.module, linear.weights.name), rows.abs().nan_to_num_(0, 0).amax(0)
                    sizes[weight] = torch.maximum(sizes.get(weight, found), found)

    with measuring(), Edit() as edit:
        for module, twin in zip(model.modules(), runner.model.modules(), strict=True):
            if linears := [linear for linear in linears_of(module) if linear.weight.numel()]:
                edit.before(twin, partial(see, linears), with_kwargs=True)
        for given in checked_batches(batches):
            batch = runner.prepare(given)
            runner.run(batch)
    if not batch:
        raise ValueError("batches is empty: give some to calibrate on, or None")
    return sizes
