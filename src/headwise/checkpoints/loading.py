"""Open a hub name or a folder as a transformers model."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import nn

from headwise.checkpoints.checksums import verify_checksums
from headwise.checkpoints.int8 import LoadingInfo, accelerate_as_saved, from_any_format
from headwise.checkpoints.limits import check_size
from headwise.checkpoints.sources import checked_source, explaining_failure, read_config, read_json
from headwise.checkpoints.stub import cut_to_config
from headwise.models.adapters.sentence import is_pipeline, network_of
from headwise.models.manifest import read_manifest
from headwise.models.patching import patch
from headwise.support.extras import require
from headwise.support.files import PathLike

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
    from transformers.feature_extraction_sequence_utils import SequenceFeatureExtractor
    from transformers.image_processing_utils import BaseImageProcessor

Processor: TypeAlias = "PreTrainedTokenizerBase | ProcessorMixin | SequenceFeatureExtractor | BaseImageProcessor"
Device = torch.device | str | int
Dtype = torch.dtype | str

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}
_PROCESSOR_FILES = ("token*", "vocab*", "*.model", "*processor_config.json")
_UNUSED_IN_INFERENCE = ("pooler.", "masked_spec_embed")
_LACKING = "_headwise_lacking"


def load_model(
    source: PathLike,
    device: Device = "cpu",
    dtype: Dtype | None = None,
    *,
    config: "PreTrainedConfig | None" = None,
    kind: "type[PreTrainedModel] | None" = None,
) -> "PreTrainedModel":
    """Never runs code from `source`. The dtype, the config and the class default to those that were saved."""
    require("transformers", "transformers")
    device, dtype, name = parse_device(device), parse_dtype(dtype), checked_source(source)
    with quiet_transformers(), explaining_failure(name):
        config = read_config(name) if config is None else config
        saved = saved_class(config)
        is_ours = hasattr(config, "headwise")
        if is_ours and Path(name).is_dir():
            verify_checksums(Path(name), read_manifest(config.headwise))
        # Ours replaces the attention that the config names, which may be missing here or be code to fetch from the hub.
        if config._attn_implementation not in ("eager", "sdpa"):
            config._attn_implementation = None
        loaded = from_any_format(
            _cut_when_built(kind or saved, name).from_pretrained,
            name,
            config=config,
            dtype=dtype,
            use_safetensors=is_ours or None,
            ignore_mismatched_sizes=True,
        )
        model = loaded.model
        _check_weights(loaded.info, strict=hasattr(model.config, "headwise"), exact=is_ours and type(model) is saved)
    # The model is of transformers' own class, whose save_pretrained would not copy the code that this names.
    vars(model.config).pop("auto_map", None)
    vars(model)[_LACKING] = frozenset(loaded.info["missing_keys"])
    patch(model.to(device).eval())
    accelerate_as_saved(loaded)
    return model


def random_weights(model: nn.Module, *, with_unused: bool = False) -> list[str]:
    """The weights that its checkpoint lacked, if `load_model` opened it."""
    return _used(vars(model).get(_LACKING, ()), with_unused)


def load_processor(model: "PreTrainedModel") -> "Processor | None":
    """A pipeline's own tokenizer or processor; or the one in the place that `model` came from; or None."""
    if is_pipeline(model):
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


def narrowest_dtype(model: "PreTrainedModel") -> torch.dtype:
    """The dtype of `model`, or the one it was stored in if loading widened it."""
    model = network_of(model)
    with quiet_transformers():
        config = require("transformers", "transformers").AutoConfig.from_pretrained(
            model.name_or_path, trust_remote_code=False, local_files_only=True
        )
    stored = config.dtype if config.dtype in _DTYPES.values() else model.dtype
    return min(model.dtype, stored, key=lambda dtype: dtype.itemsize)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back its log, which our errors replace, and its progress bars unless someone is watching."""
    logging = require("transformers.utils.logging", "transformers")
    verbosity, hide_bars = logging.get_verbosity(), logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity(logging.CRITICAL)
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hide_bars:
            logging.enable_progress_bar()


def parse_device(device: Device) -> torch.device:
    try:
        torch.zeros(1, device=device).cpu()
    except Exception:  # torch raises a different kind for each absent backend
        found = torch.accelerator.current_accelerator(check_available=True)
        usable = f"cpu or {found.type}" if found else "cpu, as torch finds no accelerator here"
        raise ValueError(f"cannot use the device {str(device)!r}: choose {usable}") from None
    return torch.device(device)


def parse_dtype(dtype: Dtype | None) -> torch.dtype | str:
    if dtype is None:
        return "auto"
    if (name := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, got {name!r}")
    return _DTYPES[name]


def saved_class(config: "PreTrainedConfig") -> "type[PreTrainedModel]":
    import transformers

    names = config.architectures
    saved = getattr(transformers, names[0], None) if names else None
    if isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel):
        return saved
    if getattr(config, "headwise", None) is not None:
        raise ValueError(f'config.json is damaged: "architectures" must name a class of transformers, got {names!r}')
    bare: Any = transformers.MODEL_MAPPING[type(config)]
    return bare[0] if isinstance(bare, tuple) else bare


def _cut_when_built(model_class: "type[PreTrainedModel]", name: str) -> "type[PreTrainedModel]":
    """A class whose `from_pretrained` fills a model of exactly `model_class`, cut to its config beforehand."""
    from transformers.utils import cached_file

    folder = Path(str(cached_file(name, "config.json"))).parent  # for a hub name, where the weights will be downloaded

    def build(_: type, config: "PreTrainedConfig", *args: Any, **kwargs: Any) -> "PreTrainedModel":
        model = model_class(config, *args, **kwargs)
        cut_to_config(model)
        check_size(model, folder)
        return model

    return type(model_class.__name__, (model_class,), {"__new__": build, "__module__": model_class.__module__})


def _check_weights(info: LoadingInfo, *, strict: bool, exact: bool) -> None:
    """transformers fills what is missing with random numbers, and carries on."""
    if info["mismatched_keys"]:
        name, stored, wanted = min(info["mismatched_keys"])
        raise ValueError(f"it is damaged: {name} has shape {list(stored)}, and config.json implies {list(wanted)}")
    missing = _used(info["missing_keys"], with_unused=exact)
    if missing and strict:
        raise ValueError(f"it is damaged: {len(missing)} weights are missing, such as {missing[0]}")
    if exact and info["unexpected_keys"]:
        raise ValueError(f"it is damaged: config.json leaves no place for the weight {min(info['unexpected_keys'])}")


def _used(names: Iterable[str], with_unused: bool) -> list[str]:
    return sorted(name for name in names if with_unused or not any(map(name.count, _UNUSED_IN_INFERENCE)))
