"""Save a rounded model as its integers, and open it again with no float copy of them."""

import copy
import math
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from headwise.acceleration import storage
from headwise.acceleration.accelerate import obstacle_of
from headwise.backends.cpu.packed import Quantized
from headwise.checkpoints.checksums import Checksums, float_weight_files
from headwise.checkpoints.rounded_file import RoundedFile, pieces_of
from headwise.models.linear import Linear
from headwise.models.manifest import Manifest, read_manifest
from headwise.models.patching import patch
from headwise.models.saved_code import update_config
from headwise.support.files import PathLike

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The config gives this as the name of its weights file, which transformers quotes as it refuses to go on.
_CURE = "{precision} weights. Open this folder with headwise.load, or pass trust_remote_code=True"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class LoadingInfo(TypedDict):
    missing_keys: set[str]
    unexpected_keys: set[str]
    mismatched_keys: set[tuple[str, torch.Size, torch.Size]]


class Loaded(NamedTuple):
    """From a rounded checkpoint, the model cannot run before `accelerate_as_saved`."""

    model: "PreTrainedModel"
    info: LoadingInfo
    settings: Mapping[str, object] | None = None  # of `accelerate`
    file: RoundedFile | None = None


class _Hollow:
    """A weight that takes no memory in any dtype. transformers indexes and converts it, as it does a file's slice."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape

    def __getitem__(self, _: object) -> "_Hollow":
        return self

    def to(self, device: torch.device | str | None, dtype: torch.dtype | None) -> Tensor:
        return torch.full((), torch.nan, dtype=dtype, device=device).expand(self.shape)


def write_rounded(model: "PreTrainedModel", weights: Mapping[str, Quantized], manifest: Manifest, folder: Path) -> None:
    """As `save_pretrained`, with the integers in place of their parameters and of those tied to them."""
    replaced = {id(model.get_parameter(name)) for name in weights}
    state = model.state_dict(keep_vars=True)
    tensors = {name: value.detach() for name, value in state.items() if id(value) not in replaced}
    for name, quantized in weights.items():
        tensors |= pieces_of(name, quantized, Linear(model.get_submodule(name.rpartition(".")[0])).is_transposed)
    model.save_pretrained(folder, state_dict=tensors, save_original_format=False, max_shard_size=sys.maxsize)
    (folder / "model.safetensors").rename(folder / manifest.weights_file)
    update_config(folder, transformers_weights=_CURE.format_map(manifest.acceleration or {}))


def from_any_format(from_pretrained: Callable[..., Any], source: PathLike | None, *args: Any, **options: Any) -> Loaded:
    """Call `from_pretrained`, unless a checksum is wrong. From a rounded checkpoint it gets only the other weights."""
    config: Any = options.get("config")
    manifest = read_manifest(config.headwise) if source and hasattr(config, "headwise") else None
    if manifest is None or manifest.acceleration is None:
        if manifest is not None:
            for each in filter(Path.exists, float_weight_files(Path(source or "", options.get("subfolder") or ""))):
                Checksums(each, manifest).check_all()
        return Loaded(*from_pretrained(source, *args, output_loading_info=True, **options))

    from transformers import GenerationConfig
    from transformers.utils import cached_file

    assert source is not None
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    file = RoundedFile(Path(str(cached_file(source, manifest.weights_file, **hub))), manifest)
    if cached_file(source, "generation_config.json", _raise_exceptions_for_missing_entries=False, **hub):
        options.setdefault("generation_config", GenerationConfig.from_pretrained(source, **hub))
    options["config"] = copy.deepcopy(config)
    vars(options["config"]).pop("transformers_weights", None)
    places = options.get("device_map")
    if places == "cpu" or (isinstance(places, str) and not torch.accelerator.is_available()):
        del options["device_map"]  # "auto" would offload what has no room as floats
    # Any other map may send a weight to the disk as it is loaded, so it needs the values at once.
    is_mapped = options.get("device_map") is not None
    weights = {name: file.expanded(name) if is_mapped else _Hollow(shape) for name, shape in file.shapes.items()}
    state = file.unrounded() | weights
    model, info = from_pretrained(None, *args, state_dict=state, output_loading_info=True, **options)
    model.name_or_path = model.config.name_or_path = str(source)
    return Loaded(model, info, manifest.acceleration, file)


def accelerate_as_saved(loaded: Loaded) -> None:
    """Give the model its rounded weights, one at a time. Where the core cannot run them, it gets them as floats."""
    model, info, settings, file = loaded
    if settings is None or file is None:
        return
    # Another task's class holds the same weights with or without a prefix, and may not hold them all.
    prefix = f"{model.base_model_prefix}."
    stored = {name.removeprefix(prefix): name for name in file.shapes} | {name: name for name in file.shapes}
    renewed = {name for name, *_ in info["mismatched_keys"]}
    found = {
        name: stored.get(name) or stored.get(name.removeprefix(prefix))
        for name, _ in model.named_parameters(remove_duplicate=False)
    }
    keys = {name: key for name, key in found.items() if key is not None and name not in renewed}
    give_integers(model, settings, file, keys, str(model.name_or_path))


def give_integers(
    model: nn.Module, settings: Mapping[str, object], file: RoundedFile, keys: Mapping[str, str], source: str
) -> None:
    """`keys` has, for each parameter's name, its name in the file."""
    if (obstacle := obstacle_of(model)) is None:
        # A weight is in memory twice while it is packed, so the largest comes while there is least else.
        names = sorted(keys, key=lambda name: -math.prod(file.shapes[keys[name]]))
        storage.resume(model, settings, storage.LazyWeights({name: keys[name] for name in names}, file.quantized))
        return
    for name, key in keys.items():
        if not (weight := model.get_parameter(name)).is_meta:
            weight.data = file.expanded(key).to(weight.device, weight.dtype)
    patch(model)
    warnings.warn(
        f"{source} runs on its rounded weights but not in {settings['precision']}, as {obstacle}",
        stacklevel=5,
    )
