"""Load a folder or a hub name: as a transformers model, or as the pipeline around one."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, get_args

import torch
from torch import nn

from headwise.acceleration.accelerate import PRECISIONS, accelerate
from headwise.acceleration.matrices import ROUNDED, holders_of
from headwise.acceleration.storage import settings_of
from headwise.backends.cpu import core
from headwise.checkpoints.modules import fill_module
from headwise.checkpoints.networks import (
    DTYPES,
    Device,
    Dtype,
    load_network,
    parse_device,
    parse_dtype,
    quiet_transformers,
)
from headwise.checkpoints.pipeline_files import described_kind
from headwise.checkpoints.pipelines import load_pipeline
from headwise.checkpoints.sources import (
    check_reachable,
    checked_source,
    explaining_failure,
    file_of,
    module_manifest,
    read_json,
)
from headwise.data.batches import tokenizer_in
from headwise.models.adapters.sentence import KINDS, is_saved_whole, network_of
from headwise.models.adapters.tokens import reads_text
from headwise.models.adapters.transformers import models_in
from headwise.models.edits import Edit
from headwise.models.heads import unwrapped
from headwise.models.mapped import unwritten
from headwise.models.quantized import is_quantized
from headwise.models.tasks import SPEECH_TASKS, task_of
from headwise.running.inputs import AnyBatch
from headwise.support.extras import require
from headwise.support.files import PathLike

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
    from transformers.feature_extraction_sequence_utils import SequenceFeatureExtractor
    from transformers.image_processing_utils import BaseImageProcessor

Processor: TypeAlias = "PreTrainedTokenizerBase | ProcessorMixin | SequenceFeatureExtractor | BaseImageProcessor"
Library = Literal["transformers", "sentence-transformers"]
PIPELINES: Library = "sentence-transformers"

_PROCESSOR_FILES = ("token*", "vocab*", "*.model", "*processor_config.json")


class Pretrained(NamedTuple):
    model: Any  # a transformers model, a SentenceTransformer or a CrossEncoder
    processor: Any  # a tokenizer for text, a processor for images or audio, if the source has one


class _Source(NamedTuple):
    name: str
    kind: str | None  # of the pipeline that it describes
    config: dict[str, Any]


def load(
    folder: PathLike,
    *,
    into: nn.Module | None = None,
    precision: str | None = None,
    batches: Iterable[AnyBatch] | None = None,
    device: Device | None = None,
    dtype: Dtype | None = None,
    library: Library | None = None,
    strict: bool = True,
) -> Any:
    """The model in `folder` (or under that name on the hub), in its saved class, patched and in eval mode.

    A rounded model comes back accelerated. It also opens ordinary checkpoints, and those that transformers 4 pruned. It
    runs no code from the folder.

    Args:
        into: for a folder that holds a module of your own, one that is built as that first was. It is given the saved
            shapes and weights, and returned in eval mode. If this raises, it is as it was.
        device: by default the CPU, or where `into` lies.
        precision: accelerates the model as `accelerate` does with `keep_float=False`. "int8" and "int4" round each
            weight as it is read. A folder that is already rounded takes only its own precision, and no `batches`.
        batches: typical inputs, which make rounding more exact.
        library: "sentence-transformers" gives the whole pipeline that the folder describes, and "transformers" the
            model inside it. The default is the pipeline only if `save` was given one.
        strict: False takes an `into` that computes something else with the weights than the saved module did.
    """
    if library is not None and library not in get_args(Library):
        raise ValueError(f'library must be "transformers", "sentence-transformers" or None; got {library!r}')
    _check_precision(precision, batches, "cpu" if device is None else device, dtype)
    if into is not None:
        with core.safe_to_fork_afterwards(), Edit(lasting=True) as edit:
            _load_into(edit, unwrapped(into), folder, precision, batches, device, dtype, strict)
        return into
    device = "cpu" if device is None else device
    name, kind, config = _look_at(folder)
    entry = config.get("headwise")
    is_whole = (library or (isinstance(entry, dict) and entry.get("library"))) == PIPELINES
    opened = partial(load_pipeline, name, kind, device) if is_whole else partial(load_network, name, device)
    with core.safe_to_fork_afterwards():
        if precision is None:
            return opened(dtype)
        model = opened(None if precision in ROUNDED else dtype)  # in its stored dtype, no weight is read yet
        if (stored := (settings_of(model) or {}).get("precision")) in ROUNDED:
            _check_rounded_once(name, stored, precision, batches)
            return model if dtype is None else opened(dtype)
        with unwritten(model):
            accelerate(model, precision=precision, batches=batches, keep_float=False)
        if dtype is not None:
            _convert(model, DTYPES[str(dtype).removeprefix("torch.")])
        return model


def load_pretrained(source: PathLike, device: Device = "cpu", dtype: Dtype = "float32") -> Pretrained:
    """What `load_served` gives, and what prepares its inputs."""
    model = load_served(source, device, dtype)
    return Pretrained(model, load_processor(model))


def load_served(source: PathLike, device: Device = "cpu", dtype: Dtype = "float32") -> Any:
    """For measuring: the whole pipeline, if there is one."""
    name, kind, config = _look_at(source)
    if kind in KINDS and reads_text(config):
        return load_pipeline(name, kind, device, dtype)
    return load_network(name, device, dtype)


def load_processor(model: "PreTrainedModel") -> "Processor | None":
    """A pipeline's own tokenizer or processor; or the one in the place that `model` came from; or None."""
    if is_saved_whole(model):
        return getattr(model, "processor", None)
    transformers = require("transformers", "transformers")
    name = model.name_or_path or ""
    folder = Path(name)
    files = [file for pattern in _PROCESSOR_FILES for file in folder.glob(pattern)]
    if not name or (folder.is_dir() and not files):
        return None
    is_text = model.main_input_name == "input_ids" and not hasattr(model.config, "vision_config")
    auto = transformers.AutoTokenizer if is_text else transformers.AutoProcessor
    if model.main_input_name in ("input_values", "input_features") and folder.is_dir():
        has_vocabulary = any(folder.glob("token*")) or any(folder.glob("vocab*"))  # a classifier of sounds has none
        auto = auto if has_vocabulary else transformers.AutoFeatureExtractor
    with quiet_transformers(), explaining_failure(f"the {'tokenizer' if is_text else 'processor'} of {name}"):
        try:
            processor = auto.from_pretrained(checked_source(name), trust_remote_code=False)
        except Exception:
            for file in (file for file in files if file.suffix == ".json"):
                read_json(file)  # transformers does not say which file it could not read
            raise
    # Where the vocabulary is missing, transformers makes up a tokenizer of special tokens alone.
    return None if is_text and len(processor) <= len(processor.all_special_tokens) + 1 else processor


def tokenizer_of_output(model: Any) -> "PreTrainedTokenizerBase | None":
    """The one saved with a translation or speech model, to read what it writes. None for others, or if it is lost."""
    with suppress(OSError, ValueError, ImportError):
        return tokenizer_in(load_processor(model)) if task_of(model) in ("seq2seq", *SPEECH_TASKS) else None
    return None


def narrowest_dtype(model: "PreTrainedModel") -> torch.dtype:
    """The dtype of `model`, or the one it was stored in if loading widened it."""
    model = network_of(model)
    with quiet_transformers():
        config = require("transformers", "transformers").AutoConfig.from_pretrained(
            model.name_or_path, trust_remote_code=False, local_files_only=True
        )
    stored = config.dtype if config.dtype in DTYPES.values() else model.dtype
    return min(model.dtype, stored, key=lambda dtype: dtype.itemsize)


def _load_into(
    edit: Edit,
    model: nn.Module,
    folder: PathLike,
    precision: str | None,
    batches: Iterable[AnyBatch] | None,
    device: Device | None,
    dtype: Dtype | None,
    strict: bool,
) -> None:
    path, wanted = Path(folder).expanduser(), parse_dtype(dtype)
    if not (path / "config.json").is_file():
        raise FileNotFoundError(f"cannot load {folder}: there is no folder with a config.json there")
    if (manifest := module_manifest(path)) is None:
        raise ValueError(f"cannot load {folder} into a module: save did not write it from one of yours. Leave out into")
    if manifest.acceleration is not None and precision is not None:
        _check_rounded_once(str(folder), manifest.acceleration["precision"], precision, batches)
    fill_module(edit, model, path, manifest, None if device is None else parse_device(device), strict=strict)
    if manifest.acceleration is None and precision is not None:
        accelerate(model, precision=precision, batches=batches, keep_float=False)
    if isinstance(wanted, torch.dtype):
        _convert(model, wanted)
        for buffer in (each for each in model.buffers() if each.is_floating_point()):  # as `model.to` does
            edit.if_undone(setattr, buffer, "data", buffer.data)
            buffer.data = buffer.data.to(wanted)


def _check_rounded_once(name: str, stored: object, precision: str, batches: object) -> None:
    if stored != precision or batches is not None:
        raise ValueError(
            f"{name} is already rounded to {stored}, and its float weights are gone. Leave out precision and "
            "batches, or load the model that it was made from"
        )


def _check_precision(precision: str | None, batches: object, device: Device, dtype: Dtype | None) -> None:
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f'precision must be "float32", "int8", "int4" or None; got {precision!r}')
    if batches is not None and precision not in ROUNDED:
        raise ValueError('batches calibrate rounding: give precision="int8" or "int4" too')
    if precision is not None and (parse_device(device).type != "cpu" or parse_dtype(dtype) == torch.float64):
        raise ValueError("precision is for a model on the CPU in 32 or 16 bits: leave out device and dtype")


def _convert(model: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `model.to`, this expands no rounded weight, and narrows no constant such as the rotary frequencies."""
    for holders in holders_of(model).values():
        if is_quantized(weight := getattr(*holders[0])) and weight.dtype != dtype:
            twin = weight.twin(weight.requires_grad, dtype)
            for module, name in holders:
                setattr(module, name, twin)
    constants = (buffer for buffer in model.buffers() if buffer.itemsize < dtype.itemsize)
    for tensor in (*model.state_dict(keep_vars=True).values(), *constants):
        if tensor.is_floating_point() and tensor.dtype != dtype:
            tensor.data = tensor.data.to(dtype)
    for inner in models_in(model):
        inner.config.dtype = dtype


def _look_at(source: PathLike) -> _Source:
    if (manifest := module_manifest(source)) is not None and manifest.module is not None:
        raise ValueError(
            f"{source} holds the weights of a {manifest.module.get('class')!s:.80}, and no code. In Python, build one "
            "and pass it, as in headwise.load(folder, into=model)"
        )
    require("transformers", "transformers")
    name = checked_source(source)
    with explaining_failure(name):
        if not Path(name).is_dir():
            check_reachable(name)
        file = file_of(name, "config.json")
        return _Source(name, described_kind(name), read_json(file) if file else {})
