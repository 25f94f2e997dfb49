"""Make a whole model faster, in place."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor, nn

from headwise import compat
from headwise.acceleration.calibration import Weight, input_scales
from headwise.acceleration.encoder import FirstTokenReader, FusedEncoder
from headwise.acceleration.layers import PackedFeedForward, PackedInputs, PackedLinear, RoundedEmbedding
from headwise.acceleration.marks import marks_of
from headwise.acceleration.packing import Unfit, check_weights
from headwise.acceleration.parts import linears_of, own_modules, structure_if_known
from headwise.acceleration.shortcut import Shortcut, stand_ins_of
from headwise.backends.cpu import core
from headwise.models.adapters.encoders import is_encoder, reads_first_token
from headwise.models.adapters.transformers import models_in
from headwise.models.edits import Edit, all_or_nothing
from headwise.models.heads import unwrapped
from headwise.models.linear import INPUT_SCALES
from headwise.models.patching import patch_with
from headwise.running.inputs import AnyBatch

Model = TypeVar("Model", bound=nn.Module)

PRECISIONS = ("float32", "int8")
SETTINGS = "_headwise_acceleration"


def accelerate(
    model: Model, *, precision: str = "float32", batches: Iterable[AnyBatch] | None = None, skip_padding: bool = True
) -> Model:
    """Patch `model` and run its inference on packed weights, in place. Its parameters stay as they are.

    A second call replaces the first, `unpatch` undoes it, and `explain_model` tells what runs where.

    Args:
        precision: "float32", or "int8" for the projections and the large embedding tables.
        batches: typical inputs, which make int8 more exact. Labels are not needed.
        skip_padding: a fused encoder gives zeros at padded positions. Turn it off if they are read, as ColBERT does.
    """
    if precision not in PRECISIONS:
        raise ValueError(f'precision must be "float32" or "int8"; got {precision!r}')
    if not isinstance(skip_padding, bool):
        raise TypeError(f"skip_padding must be True or False; got {skip_padding!r}")
    inner = unwrapped(model)
    obstacle = obstacle_of(inner)
    if obstacle is not None and precision == "int8":
        raise ValueError(f"cannot run {type(inner).__name__} in int8, as {obstacle}. Nothing was changed")
    with all_or_nothing(inner) as edit:
        begin(edit, inner)
        if obstacle is None:
            finish(edit, inner, precision, input_scales(inner, batches) if precision == "int8" else {}, skip_padding)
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
    except Unfit as reason:
        return f"{reason}" + ": call model.float() first" * str(reason).endswith("float32")
    return None


def begin(edit: Edit, model: nn.Module) -> None:
    """Patch, and take off any earlier acceleration. The edit must come from `all_or_nothing`."""
    patch_with(edit, model)
    for module in model.modules():
        for name in (INPUT_SCALES, SETTINGS, *(stand_in.method for stand_in in stand_ins_of(module))):
            vars(module).pop(name, None)


def finish(edit: Edit, model: nn.Module, precision: str, scales: Mapping[Weight, Tensor], skip_padding: bool) -> None:
    """Mark the int8 weights, and give each part the widest shortcut that can run it."""
    _count_writes(model)
    for (module, name), scale in scales.items():
        edit.set(module, INPUT_SCALES, marks_of(module) | {name: scale})
    for module in (model, *models_in(model)):
        edit.set(module, SETTINGS, {"precision": precision, "skip_padding": skip_padding})
    structure = structure_if_known(model)
    blocks = structure.blocks if structure else []
    alone = {group.module: block for block in blocks for group in block.sublayers if getattr(group, "alone", False)}
    taken: set[nn.Module] = set()

    def take(shortcut: Shortcut) -> None:
        if shortcut.prepare() is None:
            edit.set(shortcut.module, shortcut.method, shortcut)
            taken.update(shortcut.passed_over())

    for module in own_modules(model):
        if module in taken:
            continue
        if is_encoder(module):
            take(FusedEncoder(module, skip_padding))
        elif reads_first_token(module):
            edit.set(module, "forward", FirstTokenReader(module))
        elif module in alone:
            take(PackedFeedForward(module, alone[module].module))
        elif isinstance(module, nn.MultiheadAttention):
            if isinstance(module, compat.MultiheadAttention) and linears_of(module):
                take(PackedInputs(module))
        elif linears_of(module):
            take(PackedLinear(module))
        elif marks_of(module):
            take(RoundedEmbedding(module))


def _count_writes(model: nn.Module) -> None:
    """Give each weight that was made in inference mode a version counter, keeping its identity and its memory."""
    with torch.inference_mode(False), torch.no_grad():
        for weight in model.parameters():
            if type(weight) is nn.Parameter and weight.is_inference() and weight.is_cpu:
                usual = torch.empty(0, dtype=weight.dtype, device="cpu")
                usual.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
                vars(twin := nn.Parameter(usual, weight.requires_grad)).update(vars(weight))
                with suppress(RuntimeError):  # it has views: its sampled values must do
                    torch.utils.swap_tensors(weight, twin)
