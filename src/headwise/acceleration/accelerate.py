"""Make a whole model faster, in place."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TypeVar

from torch import Tensor, nn

from headwise import compat
from headwise.acceleration.calibration import Weight, input_scales
from headwise.acceleration.engine import SETTINGS
from headwise.acceleration.fast_path import FastPath, PipelineEntry, fast_paths_of
from headwise.acceleration.int8 import int8_scales
from headwise.acceleration.packing import Unsupported, check_weights
from headwise.acceleration.parts import linears_of, own_modules, structure_if_known
from headwise.backends.cpu import core
from headwise.models.adapters.base_models import is_fusable, task_head_of
from headwise.models.adapters.sentence import entry_of, is_pipeline
from headwise.models.adapters.transformers import has_own_attention_function, models_in
from headwise.models.copies import is_frozen_copy
from headwise.models.edits import REPLICATE, Edit, undo_attributes
from headwise.models.heads import unwrapped
from headwise.models.linear import INPUT_SCALES
from headwise.models.patching import patch_with
from headwise.models.structure import Structure
from headwise.models.writes import prepare_to_guard
from headwise.running.inputs import AnyBatch

Model = TypeVar("Model", bound=nn.Module)

PRECISIONS = ("float32", "int8")


def accelerate(
    model: Model,
    *,
    precision: str = "float32",
    batches: Iterable[AnyBatch] | None = None,
    skip_padding: bool | None = None,
) -> Model:
    """Patch `model` and run its inference on packed weights, in place. Its parameters keep their values.

    A second call replaces the first, `unpatch` undoes it, and `explain_model` tells what runs where.

    Args:
        precision: "float32", or "int8" for the projections and the large embedding tables.
        batches: typical inputs, which make int8 more exact. Labels are not needed.
        skip_padding: by default a fused encoder skips padded positions only where `model` is a classifier or a
            pipeline that is known not to read them. True always skips them, and gives zeros there. False never does.
    """
    if precision not in PRECISIONS:
        raise ValueError(f'precision must be "float32" or "int8"; got {precision!r}')
    if skip_padding is not None and not isinstance(skip_padding, bool):
        raise TypeError(f"skip_padding must be True, False or None; got {skip_padding!r}")
    inner = unwrapped(model)
    obstacle = obstacle_of(inner)
    if obstacle is not None and precision == "int8":
        raise ValueError(f"cannot run {type(inner).__name__} in int8, as {obstacle}. Nothing was changed")
    with core.safe_to_fork_afterwards(), Edit(lasting=True) as edit:
        reset(edit, inner)
        if obstacle is None:
            structure = structure_if_known(inner)
            scales = input_scales(inner, structure, batches) if precision == "int8" else {}
            install(edit, inner, structure, scales, {"precision": precision, "skip_padding": skip_padding})
        else:
            warnings.warn(f"{type(inner).__name__} is patched but not accelerated, as {obstacle}", stacklevel=2)
    return model


def obstacle_of(model: nn.Module) -> str | None:
    """Why no part of the model can be packed."""
    if core.absence is not None:
        return core.absence
    weights = [weight for weight in model.parameters() if weight.is_floating_point()]
    try:
        check_weights(sorted(weights, key=lambda weight: (weight.is_cpu, -weight.numel()))[:1])
    except Unsupported as reason:
        return f"{reason}" + ": call model.float() first" * str(reason).endswith("float32")
    return None


def reset(edit: Edit, model: nn.Module) -> None:
    """Patch, and take off any earlier acceleration."""
    if not any(map(has_own_attention_function, models_in(model))):  # patching would put ours in its place
        patch_with(edit, model)
    edit.back_up(model)
    for module in model.modules():
        undo_attributes(module, [INPUT_SCALES, SETTINGS, REPLICATE, *(each.method for each in fast_paths_of(module))])


def install(
    edit: Edit,
    model: nn.Module,
    structure: Structure | None,
    scales: Mapping[Weight, Tensor],
    settings: Mapping[str, object],
) -> None:
    """Give the int8 weights their input scales, and each part the widest fast path that can run it."""
    for (module, name), scale in scales.items():
        edit.set(module, INPUT_SCALES, int8_scales(module) | {name: scale})
    for module in (model, *models_in(model)):
        edit.set(module, SETTINGS, dict(settings))
    if not is_frozen_copy(model):
        prepare_to_guard([weight for weight in model.parameters() if type(weight) is nn.Parameter and weight.is_cpu])

    covered: set[nn.Module] = set()
    installed = []
    for fast_path in _candidates(model, structure):
        if fast_path.module not in covered:
            with suppress(Unsupported):
                if fast_path.kind.path:
                    covered.update(fast_path.prepare(structure).inner_modules(fast_path.module))
                    installed.append(fast_path)
                edit.override(fast_path.module, fast_path.method, fast_path)
    for fast_path in installed:
        fast_path.guard.take_snapshot()  # now that its module has the new attributes
    if is_pipeline(model):
        attach_to_pipeline(edit, model)


def attach_to_pipeline(edit: Edit, pipeline: nn.Module) -> None:
    """So that its fused encoders learn when padded positions are not read."""
    for fast_path in (FastPath(pipeline), PipelineEntry(pipeline, entry_of(pipeline))):
        if fast_path.method not in vars(pipeline):
            edit.override(fast_path.module, fast_path.method, fast_path)


def _candidates(model: nn.Module, structure: Structure | None) -> Iterator[FastPath]:
    """Outermost first."""
    blocks = structure.blocks if structure else []
    feed_forwards = {
        group.module: block.module for block in blocks for group in block.sublayers if getattr(group, "alone", False)
    }
    for module in own_modules(model):
        if isinstance(module, nn.MultiheadAttention):
            if isinstance(module, compat.MultiheadAttention) and linears_of(module):
                yield FastPath(module, "_linear")
        elif module in feed_forwards:
            yield FastPath(module, block=feed_forwards[module])
        elif is_fusable(module) or task_head_of(module) or linears_of(module) or int8_scales(module):
            yield FastPath(module)
