"""Format 2: an int8 model's weights as int8. They are stored as plain matrices, and packed anew for each processor."""

import copy
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from headwise.acceleration import storage
from headwise.acceleration.accelerate import obstacle_of
from headwise.acceleration.rounding import dequantize
from headwise.backends.cpu.packed import Quantized
from headwise.models.linear import Linear
from headwise.models.manifest import INT8_FILE, read_manifest
from headwise.models.saved_code import update_config
from headwise.support.files import PathLike

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Pieces = Mapping[str, dict[str, Tensor]]  # by a parameter's name, the tensors that stand for it

# The config gives this as the name of its weights file, which transformers quotes as it refuses to go on.
_CURE = "int8 weights. Open this folder with headwise.load, or pass trust_remote_code=True"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class LoadingInfo(TypedDict):
    missing_keys: set[str]
    unexpected_keys: set[str]
    mismatched_keys: set[tuple[str, torch.Size, torch.Size]]


class Loaded(NamedTuple):
    model: "PreTrainedModel"
    info: LoadingInfo
    settings: Mapping[str, object] | None  # of `accelerate`, for an int8 checkpoint
    pieces: Pieces


def int8_weights(model: "PreTrainedModel") -> Pieces:
    found = {}
    for name, (weight, scale, input_scale, turned) in storage.quantized_weights(model).items():
        assert input_scale is not None
        flags = {"turned": turned, "transposed": Linear(model.get_submodule(name.rpartition(".")[0])).is_transposed}
        found[name] = {"weight": weight, "scale": scale, "input_scale": input_scale}
        found[name] |= {flag: torch.ones(1, dtype=torch.bool) for flag in filter(flags.get, flags)}
    return found


def float_weight(pieces: Mapping[str, Tensor]) -> Tensor:
    """In the shape of the parameter."""
    weight, scale, input_scale = (pieces.get(name) for name in Quantized._fields[:3])
    if weight is None or scale is None or input_scale is None:
        raise ValueError(f"an int8 weight needs the pieces {', '.join(Quantized._fields[:3])}; got {', '.join(pieces)}")
    dtypes, shape = (weight.dtype, scale.dtype, input_scale.dtype), (*scale.shape, *input_scale.shape)
    if (
        dtypes != (torch.int8, torch.float32, torch.float32)
        or (scale.ndim, weight.ndim) != (1, 2)
        or weight.shape != shape
    ):
        raise ValueError(f"the scales {list(shape)} do not fit an int8 weight of {weight.dtype} {list(weight.shape)}")
    if not bool((input_scale.isfinite() & (input_scale > 0)).all()):
        raise ValueError("the input scales of an int8 weight must be positive and finite")
    whole = dequantize(Quantized(weight, scale, input_scale, "turned" in pieces))
    return whole.T.contiguous() if "transposed" in pieces else whole


def write_int8(model: "PreTrainedModel", pieces: Pieces, folder: Path) -> None:
    """As `save_pretrained`, with the pieces in place of their parameters and of those tied to them."""
    replaced = {id(model.get_parameter(name)) for name in pieces}
    state = model.state_dict(keep_vars=True)
    tensors = {name: value.detach() for name, value in state.items() if id(value) not in replaced}
    tensors |= {f"{name}:{part}": value.clone() for name, parts in pieces.items() for part, value in parts.items()}
    model.save_pretrained(folder, state_dict=tensors, save_original_format=False, max_shard_size=sys.maxsize)
    (folder / "model.safetensors").rename(folder / INT8_FILE)
    update_config(folder, transformers_weights=_CURE)


def from_any_format(
    from_pretrained: Callable[..., Any],
    source: PathLike | None,
    *args: Any,
    **options: Any,
) -> Loaded:
    """Call `from_pretrained`. From an int8 checkpoint it gets the rounded weights, as floats."""
    config: Any = options.get("config")
    settings = read_manifest(config.headwise).acceleration if hasattr(config, "headwise") else None
    if settings is None or source is None:
        model, info = from_pretrained(source, *args, output_loading_info=True, **options)
        return Loaded(model, info, None, {})

    from transformers import GenerationConfig
    from transformers.utils import cached_file

    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    weights, pieces = _read_weights(str(cached_file(source, INT8_FILE, **hub)))
    if cached_file(source, "generation_config.json", _raise_exceptions_for_missing_entries=False, **hub):
        options.setdefault("generation_config", GenerationConfig.from_pretrained(source, **hub))
    options["config"] = copy.deepcopy(config)
    vars(options["config"]).pop("transformers_weights", None)
    model, info = from_pretrained(None, *args, state_dict=weights, output_loading_info=True, **options)
    model.name_or_path = model.config.name_or_path = str(source)
    return Loaded(model, info, settings, pieces)


def accelerate_as_saved(loaded: Loaded) -> None:
    """Where int8 cannot run, the model runs in floating point on the rounded weights."""
    if loaded.settings is None:
        return
    model = loaded.model
    if (obstacle := obstacle_of(model)) is not None:
        warnings.warn(f"{model.name_or_path} runs on its rounded weights but not in int8, as {obstacle}", stacklevel=4)
    # Another task's class holds the same weights with or without a prefix, and may not hold them all.
    prefix = f"{model.base_model_prefix}."
    stored = {name.removeprefix(prefix): parts for name, parts in loaded.pieces.items()} | dict(loaded.pieces)
    found = {name: stored.get(name) or stored.get(name.removeprefix(prefix)) for name, _ in model.named_parameters()}
    weights = {
        name: Quantized(parts["weight"], parts["scale"], parts["input_scale"].clone(), "turned" in parts)
        for name, parts in found.items()
        if parts
    }
    storage.resume(model, loaded.settings, weights)


def _read_weights(file: str) -> tuple[dict[str, Tensor], Pieces]:
    from safetensors.torch import load_file

    weights: dict[str, Tensor] = {}
    pieces: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in load_file(file).items():
        name, _, part = key.partition(":")
        if part:
            pieces[name][part] = tensor
        else:
            weights[name] = tensor
    return weights | {name: float_weight(parts) for name, parts in pieces.items()}, pieces
