"""Build the transformers model that a folder or a hub name holds, and check its weights."""

import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from headwise.checkpoints.limits import check_size
from headwise.checkpoints.rounded import LoadingInfo, accelerate_as_saved, from_any_format
from headwise.checkpoints.sources import explaining_failure, read_config
from headwise.checkpoints.stub import cut_to_config
from headwise.models.edits import set_for_good
from headwise.models.patching import patch
from headwise.models.saved_code import CODE_ENTRIES
from headwise.support.extras import require

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

Device = torch.device | str | int
Dtype = torch.dtype | str

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}
_LACKING = "_headwise_lacking"  # on a model: the unused weights that its checkpoint lacked

_one_at_a_time = threading.RLock()


def load_network(
    name: str,
    device: Device,
    dtype: Dtype | None,
    *,
    config: "PreTrainedConfig | None" = None,
    kind: "type[PreTrainedModel] | None" = None,
) -> "PreTrainedModel":
    """Never runs code from the folder. The dtype, the config and the class default to those that were saved."""
    device, wanted = parse_device(device), parse_dtype(dtype)
    with quiet_transformers(), explaining_failure(name):
        config = read_config(name) if config is None else config
        saved = saved_class(config)
        is_ours = hasattr(config, "headwise")
        # Ours replaces the attention that the config names, which may be missing here or be code to fetch from the hub.
        if config._attn_implementation not in ("eager", "sdpa"):
            config._attn_implementation = None
        loaded = from_any_format(
            _cut_when_built(kind or saved, name).from_pretrained,
            name,
            config=config,
            dtype=wanted,
            use_safetensors=is_ours or None,
            ignore_mismatched_sizes=True,
        )
        model, info = loaded.model, loaded.info
        if is_ours and _lacks_whole_pooler(model, info):
            model.pooler, info["missing_keys"] = None, set()  # type: ignore[assignment]
        lacks_only_head = kind is None and not is_ours and _lacks_only_head(model, info)
        if not lacks_only_head:
            _check_weights(info, exact=is_ours and type(model) is saved)
    if lacks_only_head:
        body = cast("type[PreTrainedModel]", type(model.base_model))
        warnings.warn(
            f"{name} has no weights for the head of {saved.__name__}, so it is opened as {body.__name__}", stacklevel=3
        )
        return load_network(name, device, dtype, kind=body)
    # The model is of transformers' own class, whose save_pretrained would not copy the code that this names.
    for entry in CODE_ENTRIES:
        vars(model.config).pop(entry, None)
    set_for_good(model, _LACKING, frozenset(info["missing_keys"]))
    model.to(device)
    if loaded.settings is None:
        return patch(model)
    with explaining_failure(name):
        accelerate_as_saved(loaded)
    return model


def has_random_pooler(model: nn.Module) -> bool:
    """Many checkpoints leave it out, as embedders and most task heads do not read it."""
    return any("pooler." in name for name in getattr(model, _LACKING, ()))


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back its log, which our errors replace, and its progress bars unless someone is watching.

    Threads take turns. These settings are the whole process's, and so are the methods that transformers swaps while it
    builds a model: two builds at once can leave it unable to tie weights, for good.
    """
    logging = require("transformers.utils.logging", "transformers")
    with _one_at_a_time:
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
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {name!r}")
    return DTYPES[name]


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


def _lacks_whole_pooler(model: "PreTrainedModel", info: LoadingInfo) -> bool:
    """A bare encoder can be built without one, which its config does not record."""
    pooler = {name for name, _ in model.named_parameters() if name.startswith("pooler.")}
    return bool(pooler) and pooler == set(info["missing_keys"])


def _lacks_only_head(model: "PreTrainedModel", info: LoadingInfo) -> bool:
    """A config may name a class with a task head that was never saved."""
    prefix, missing = f"{model.base_model_prefix}.", info["missing_keys"]
    in_body = [name.removeprefix(prefix) for name in missing if name.startswith(prefix)]
    return model.base_model is not model and bool(_used(missing)) and not _used(in_body)


def _check_weights(info: LoadingInfo, *, exact: bool) -> None:
    """transformers fills what is missing with random numbers, and carries on."""
    if info["mismatched_keys"]:
        name, stored, wanted = min(info["mismatched_keys"])
        raise ValueError(f"it is damaged: {name} has shape {list(stored)}, and config.json implies {list(wanted)}")
    if missing := info["missing_keys"] if exact else _used(info["missing_keys"]):
        raise ValueError(f"{len(missing)} weights are missing, such as {min(missing)}, so any result would be random")
    if exact and info["unexpected_keys"]:
        raise ValueError(f"it is damaged: config.json leaves no place for the weight {min(info['unexpected_keys'])}")


def _used(names: Iterable[str]) -> list[str]:
    """All but a bare model's pooler, and the vector that speech models mask with in training."""
    return [name for name in names if not name.startswith("pooler.") and not name.endswith("masked_spec_embed")]
