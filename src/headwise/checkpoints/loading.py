"""Open a hub name or a folder as the right kind of model."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch

from headwise.checkpoints.checksums import verify_checksums
from headwise.checkpoints.int8 import LoadingInfo, accelerate_as_saved, from_any_format
from headwise.checkpoints.limits import check_counts, check_size
from headwise.checkpoints.stub import cut_to_config
from headwise.models.manifest import read_manifest
from headwise.models.patching import patch
from headwise.support.extras import require
from headwise.support.files import PathLike

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
    from transformers.feature_extraction_utils import FeatureExtractionMixin
    from transformers.image_processing_base import ImageProcessingMixin

Processor: TypeAlias = "PreTrainedTokenizerBase | ProcessorMixin | FeatureExtractionMixin | ImageProcessingMixin"
Device = torch.device | str | int
Dtype = torch.dtype | str

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}
_PROCESSOR_FILES = ("token*", "vocab*", "*.model", "*processor_config.json")
_UNUSED_IN_INFERENCE = ("pooler.", "masked_spec_embed")


class Pretrained(NamedTuple):
    model: "PreTrainedModel"
    processor: "Processor | None"  # a tokenizer for text, a processor for images or audio, if the source has one


def load_pretrained(source: PathLike, device: Device = "cpu", dtype: Dtype = "float32") -> Pretrained:
    """The model in its saved class, patched and in eval mode, and what prepares its inputs."""
    model = load_model(source, device, dtype)
    return Pretrained(model, load_processor(model))


def load_model(source: PathLike, device: Device = "cpu", dtype: Dtype | None = None) -> "PreTrainedModel":
    """Never runs code from `source`. With no `dtype`, the weights keep the one they were saved in."""
    require("transformers", "transformers")
    device, dtype, name = parse_device(device), parse_dtype(dtype), _checked_source(source)
    with quiet_transformers(), _explaining_failure(name):
        config = _read_config(name)
        is_ours = hasattr(config, "headwise")
        if is_ours and Path(name).is_dir():
            verify_checksums(Path(name), read_manifest(config.headwise))
        # Ours replaces the attention that the config names, which may be missing here or be code to fetch from the hub.
        if config._attn_implementation not in ("eager", "sdpa"):
            config._attn_implementation = None
        loaded = from_any_format(
            _cut_when_built(_saved_class(config), name).from_pretrained,
            name,
            config=config,
            dtype=dtype,
            use_safetensors=is_ours or None,
            ignore_mismatched_sizes=True,
        )
        model = loaded.model
        _check_weights(loaded.info, strict=hasattr(model.config, "headwise"), exact=is_ours)
    # The model is of transformers' own class, whose save_pretrained would not copy the code that this names.
    vars(model.config).pop("auto_map", None)
    patch(model.to(device).eval())
    accelerate_as_saved(loaded)
    return model


def load_processor(model: "PreTrainedModel") -> "Processor | None":
    """The tokenizer or processor in the place that `model` came from, or None."""
    transformers = require("transformers", "transformers")
    name, folder = model.name_or_path, Path(model.name_or_path)
    files = [file for pattern in _PROCESSOR_FILES for file in folder.glob(pattern)]
    if not name or (folder.is_dir() and not files):
        return None
    is_text = model.main_input_name == "input_ids" and not hasattr(model.config, "vision_config")
    auto = transformers.AutoTokenizer if is_text else transformers.AutoProcessor
    if model.main_input_name in ("input_values", "input_features") and folder.is_dir():
        has_vocabulary = any(folder.glob("token*")) or any(folder.glob("vocab*"))  # a classifier of sounds has none
        auto = auto if has_vocabulary else transformers.AutoFeatureExtractor
    with quiet_transformers(), _explaining_failure(f"the {'tokenizer' if is_text else 'processor'} of {name}"):
        try:
            processor = auto.from_pretrained(_checked_source(name), trust_remote_code=False)
        except Exception:
            for file in (file for file in files if file.suffix == ".json"):
                _read_json(file)  # transformers does not say which file it could not read
            raise
    # Where the vocabulary is missing, transformers makes up a tokenizer of special tokens alone.
    return None if is_text and len(processor) <= len(processor.all_special_tokens) + 1 else processor


def narrowest_dtype(model: "PreTrainedModel") -> torch.dtype:
    """The dtype of `model`, or the one it was stored in if loading widened it."""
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


def _checked_source(source: PathLike) -> str:
    """A folder's full path, or else a name that the hub might have."""
    path = Path(source).expanduser()
    if str(source) and path.is_dir():
        return str(path.resolve())
    if path.is_file():
        raise NotADirectoryError(f"{path} is a file: give the folder that holds config.json and the weights")
    try:
        require("huggingface_hub.utils", "transformers").validate_repo_id(source)
    except ValueError:
        raise FileNotFoundError(
            f"there is no folder {str(source)!r}, and that is not a model's name on the hub"
        ) from None
    return str(source)


def _read_config(name: str) -> "PreTrainedConfig":
    import transformers

    if Path(name).is_dir():
        file = Path(name, "config.json")
        if not file.is_file():
            raise FileNotFoundError("it has no config.json: give a folder that a model was saved to")
        if "headwise" in (entries := _read_json(file)):
            read_manifest(entries["headwise"])  # a newer format explains whatever else might fail
        if (settings := Path(name, "generation_config.json")).exists():
            _read_json(settings)  # transformers would silently generate with other settings
    else:
        _check_reachable(name)
    try:
        check_counts(transformers.PreTrainedConfig.get_config_dict(name)[0])
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        if Path(name).is_dir():
            raise
        raise _hub_failure(error) from error


def _read_json(file: Path) -> dict[str, object]:
    try:
        entries = json.loads(file.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.name} is damaged: it must be JSON in UTF-8 with no BOM ({error})") from None
    if not isinstance(entries, dict):
        raise ValueError(f"{file.name} is damaged: it must be a JSON object")
    return entries


def _check_reachable(name: str) -> None:
    """With no network, the hub's client retries for over 20 seconds before it gives up."""
    hub = require("huggingface_hub", "transformers")
    if isinstance(hub.try_to_load_from_cache(name, "config.json"), str):
        return
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=5)
    except Exception as error:  # a slow answer or a refusal is left to the download; the HTTP library varies by version
        if type(error).__name__ in ("ConnectError", "ConnectTimeout", "ProxyError"):
            raise _hub_failure(error) from error


def _hub_failure(error: BaseException) -> OSError:
    cause: BaseException | None = error
    while cause is not None:
        if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403, 404):
            return OSError(
                "it is not a folder here, and the Hugging Face hub has no such model for you. Check the spelling, and "
                "for a private or gated model run `hf auth login`"
            )
        cause = cause.__cause__
    return ConnectionError(
        "it is not a folder here, nor in the download cache, and the hub cannot be reached. Check the network"
    )


def _saved_class(config: "PreTrainedConfig") -> "type[PreTrainedModel]":
    import transformers

    names = config.architectures
    saved = getattr(transformers, names[0], None) if names else None
    if isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel):
        return saved
    if getattr(config, "headwise", None) is not None:
        raise ValueError(f'config.json is damaged: "architectures" must name a class of transformers, got {names!r}')
    bare = transformers.MODEL_MAPPING[type(config)]
    return bare[0] if isinstance(bare, tuple) else bare


def _cut_when_built(model_class: "type[PreTrainedModel]", name: str) -> "type[PreTrainedModel]":
    """A class whose `from_pretrained` fills a model of exactly `model_class`, cut to its config beforehand."""
    from transformers.utils import cached_file

    folder = Path(cached_file(name, "config.json")).parent  # for a hub name, where the weights will be downloaded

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
    missing = sorted(name for name in info["missing_keys"] if exact or not any(map(name.count, _UNUSED_IN_INFERENCE)))
    if missing and strict:
        raise ValueError(f"it is damaged: {len(missing)} weights are missing, such as {missing[0]}")
    if missing:
        warnings.warn(f"{len(missing)} weights were not saved and are random, such as {missing[0]}", stacklevel=4)
    if exact and info["unexpected_keys"]:
        raise ValueError(f"it is damaged: config.json leaves no place for the weight {min(info['unexpected_keys'])}")


@contextmanager
def _explaining_failure(what: str) -> Iterator[None]:
    """A bad file can make transformers raise anything at all."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        if not isinstance(error, OSError | ValueError):
            cause = f"its files are damaged or do not fit each other ({type(error).__name__}: {cause})"
        kind = (
            type(error) if type(error) in (OSError, FileNotFoundError, PermissionError, ConnectionError) else ValueError
        )
        raise kind(f"cannot load {what}: {cause}") from error
