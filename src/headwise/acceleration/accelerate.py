"""Make a whole model faster, in place."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from torch import Tensor, nn

from headwise import compat
from headwise.acceleration.calibration import quantize_weights
from headwise.acceleration.engine import SETTINGS
from headwise.acceleration.fast_path import FastPath, GenerateEntry, PipelineEntry, fast_paths_of, fused_kind
from headwise.acceleration.matrices import ROUNDED, Rounding, holders_of, is_packable, is_packed_table
from headwise.acceleration.packing import Unsupported, check_weights
from headwise.acceleration.parts import linears_of, own_modules, structure_if_known
from headwise.acceleration.selection import Holders, as_matrix
from headwise.backends.cpu import core
from headwise.backends.cpu.packed import Quantized
from headwise.models.adapters.base_models import is_language_model, task_head_of
from headwise.models.adapters.sentence import entry_of, is_pipeline
from headwise.models.adapters.torch_stacks import is_torch_stack
from headwise.models.adapters.transformers import has_own_attention_function, model_in_pipeline, models_in
from headwise.models.copies import is_frozen_copy
from headwise.models.edits import REPLICATE, Edit, lasting_attribute, undo_attributes
from headwise.models.heads import unwrapped
from headwise.models.patching import patch_with
from headwise.models.quantized import INPUT_SCALES, ROUNDINGS, drop_floats, is_quantized, set_rounding, train_on_floats
from headwise.models.structure import Structure
from headwise.models.writes import leave_file, prepare_to_guard, release
from headwise.running.inputs import AnyBatch

Model = TypeVar("Model")  # a module, or a transformers pipeline

PRECISIONS = ("float32", *ROUNDED)


def accelerate(
    model: Model,
    *,
    precision: str = "float32",
    batches: Iterable[AnyBatch] | None = None,
    skip_padding: bool | None = None,
    keep_float: bool = True,
) -> Model:
    """Patch `model` and run its inference on packed weights, in place.

    It may be a `transformers.pipeline`. A second call replaces the first, `unpatch` undoes it, and `explain_model`
    tells what runs where.

    Args:
        precision: "float32" rounds no weight, so a 16-bit model stays one. "int8" is for the projections and the large
            embedding tables, and "int4" takes 4 bits for most of the blocks' matrices.
        batches: typical inputs, which make rounding more exact. Labels are not needed.
        skip_padding: by default a fused stack skips padded positions only where nothing reads them, as in a
            classifier, `encode` or `generate`. True always skips them, and gives zeros there. False never does.
        keep_float: False frees the float weights, so the packed ones are the only ones, and rounding is for good.
    """
    if precision not in PRECISIONS:
        raise ValueError(f'precision must be "float32", "int8" or "int4"; got {precision!r}')
    if skip_padding is not None and not isinstance(skip_padding, bool):
        raise TypeError(f"skip_padding must be True, False or None; got {skip_padding!r}")
    if not isinstance(keep_float, bool):
        raise TypeError(f"keep_float must be True or False; got {keep_float!r}")
    inner = unwrapped(model_in_pipeline(model))
    obstacle = obstacle_of(inner)
    if obstacle is not None and precision in ROUNDED:
        raise ValueError(f"cannot run {type(inner).__name__} in {precision}, as {obstacle}. Nothing was changed")
    with changing() as (edit, freed):
        earlier = {id(weight): weight.rounding for weight in inner.parameters() if is_quantized(weight)}
        reset(edit, inner)
        if obstacle is not None:
            warnings.warn(f"{type(inner).__name__} is patched but not accelerated, as {obstacle}", stacklevel=2)
            return model
        structure, chosen = structure_if_known(inner), []
        for holders, values in _values_to_own(inner, structure, precision, batches, keep_float):
            weight = getattr(*holders[0])
            rounding, before = Rounding.of(values, holders, weight if keep_float else None), earlier.get(id(weight))
            # Where only integers were left, rounding their values again could only add error.
            chosen.append((holders, before if before and before.stored_as == rounding.stored_as else rounding))
        for holders, rounding in chosen:  # only now, as calibration reads the floats
            hand_over(edit, holders, rounding, None if keep_float else freed)
        install(edit, inner, structure, {"precision": precision, "skip_padding": skip_padding})
    return model


def obstacle_of(model: nn.Module) -> str | None:
    """Why no part of the model can be packed."""
    if core.absence is not None:
        return core.absence
    weights = [weight for weight in model.parameters() if weight.is_floating_point()]
    try:
        check_weights(sorted(weights, key=lambda weight: (weight.is_cpu, -weight.numel()))[:1])
    except Unsupported as reason:
        return f"{reason}" + ": call model.float() first" * str(reason).endswith("float16")
    return None


@contextmanager
def changing() -> Iterator[tuple[Edit, list[Tensor]]]:
    """A lasting edit, and a list for floats that must be kept until it has finished."""
    freed: list[Tensor] = []
    with core.safe_to_fork_afterwards():
        with Edit(lasting=True) as edit:
            yield edit, freed
        release(freed)


def reset(edit: Edit, model: nn.Module) -> None:
    """Patch, and take off any earlier acceleration."""
    if not any(map(has_own_attention_function, models_in(model))):  # patching would put ours in its place
        patch_with(edit, model)
    edit.back_up(model)
    for weight in filter(is_quantized, model.parameters()):
        edit.if_undone(drop_floats, weight, weight.rounding)
        weight.restore_floats()
    for module in model.modules():
        methods = (each.method for each in fast_paths_of(module))
        undo_attributes(module, [ROUNDINGS, INPUT_SCALES, SETTINGS, REPLICATE, "train", *methods])


def hand_over(edit: Edit, holders: Holders, rounding: Rounding, freed: list[Tensor] | None) -> None:
    """Give a weight its new owner. With a list to put them in, take its floats away."""
    for module, name in holders:
        if rounding.precision in ROUNDED:
            set_rounding(edit, module, name, rounding)
        if freed is not None and "train" not in vars(module):
            edit.override(module, "train", partial(train_on_floats, module))
    if freed is not None:
        freed.append((weight := getattr(*holders[0])).data)
        edit.if_undone(lambda at: setattr(weight, "data", freed[at]), len(freed) - 1)
        drop_floats(weight, rounding)


def install(edit: Edit, model: nn.Module, structure: Structure | None, settings: Mapping[str, object]) -> None:
    """Give each part the widest fast path that can run it."""
    for module in (model, *models_in(model), *filter(is_torch_stack, model.modules())):
        edit.set(module, SETTINGS, dict(settings))
    if not is_frozen_copy(model):
        prepare_to_guard(floats := [each for each in model.parameters() if type(each) is nn.Parameter and each.is_cpu])
        leave_file(floats if any(map(is_quantized, model.parameters())) else ())

    covered: set[nn.Module] = set()
    standing_by: set[nn.Module] = set()  # in a part that keeps its inner paths. Those are built if a call needs them
    installed = []
    for fast_path in _candidates(model, structure):
        if fast_path.module not in covered:
            with suppress(Unsupported):
                inner = fast_path.kind.inner_modules(fast_path.module) if fast_path.kind.path else ()
                if fast_path.module in standing_by:
                    covered.update(() if fast_path.kind.keeps_inner_paths else inner)
                elif fast_path.kind.path:
                    (standing_by if fast_path.prepare(structure).keeps_inner_paths else covered).update(inner)
                    installed.append(fast_path)
                edit.override(fast_path.module, fast_path.method, fast_path)
    for module in filter(is_language_model, model.modules()):
        if lasting_attribute(module, "generate") is None:
            edit.override(module, "generate", GenerateEntry(module, "generate"))
    for fast_path in installed:
        fast_path.guard.take_snapshot()  # now that its module has the new attributes
    if is_pipeline(model):
        attach_to_pipeline(edit, model)


def attach_to_pipeline(edit: Edit, pipeline: nn.Module) -> None:
    """So that its fused encoders learn when padded positions are not read."""
    for fast_path in (FastPath(pipeline), PipelineEntry(pipeline, entry_of(pipeline))):
        if fast_path.method not in vars(pipeline):
            edit.override(fast_path.module, fast_path.method, fast_path)


def _values_to_own(
    model: nn.Module, structure: Structure | None, precision: str, batches: Iterable[AnyBatch] | None, keep_float: bool
) -> Iterator[tuple[Holders, Tensor | Quantized]]:
    """As [outputs, inputs]. A float weight that keeps its values needs no owner: the engines pack it."""
    if precision in ROUNDED:
        yield from quantize_weights(model, structure, precision, batches)
    elif not keep_float:
        holders = holders_of(model)
        weights = [getattr(module, each.weights.name) for module in own_modules(model) for each in linears_of(module)]
        for weight in dict.fromkeys(weights):
            if is_packable(weight) and weight.numel():
                yield holders[id(weight)], as_matrix(holders[id(weight)])


def _candidates(model: nn.Module, structure: Structure | None) -> Iterator[FastPath]:
    """Outermost first."""
    blocks = structure.blocks if structure else []
    feed_forwards = {
        group.module: block.module if block.described else group.module
        for block in blocks
        for group in block.sublayers
        if getattr(group, "alone", False)
    }
    for module in own_modules(model):
        if isinstance(module, nn.MultiheadAttention):
            if isinstance(module, compat.MultiheadAttention) and linears_of(module):
                yield from (FastPath(module), FastPath(module, "_linear"))
        elif module in feed_forwards:
            yield FastPath(module, block=feed_forwards[module])
        elif any(test(module) for test in (fused_kind, is_language_model, task_head_of, linears_of, is_packed_table)):
            yield FastPath(module)
