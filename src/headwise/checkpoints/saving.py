"""Save a transformers model, a pipeline or a module of the user's own, pruned or not."""

import copy
import json
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from headwise.acceleration.storage import quantized_weights, settings_of
from headwise.backends.cpu import core
from headwise.checkpoints.checksums import add_checksums, float_weight_files
from headwise.checkpoints.listing import finish_draft
from headwise.checkpoints.loading import PIPELINES, Processor, load_processor
from headwise.checkpoints.modules import check_storable, write_module
from headwise.checkpoints.networks import quiet_transformers
from headwise.checkpoints.pipeline_files import copy_pipeline, open_encoder_alone
from headwise.checkpoints.rounded import write_rounded
from headwise.checkpoints.sources import read_json
from headwise.checkpoints.stub import cut_to_config
from headwise.models.adapters.sentence import is_saved_whole, reads_encoder_alone
from headwise.models.adapters.transformers import models_in
from headwise.models.copies import frozen_copy
from headwise.models.edits import set_for_good
from headwise.models.heads import attention_sites, structure_of, unwrapped
from headwise.models.manifest import ROUNDED_FORMAT, in_format, layer_name, manifest_entry, read_manifest
from headwise.models.saved_code import CODE_ENTRIES, update_config, write_code
from headwise.support.files import PathLike, atomic_folder, check_output_folder

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def save(model: nn.Module, folder: PathLike, *, tokenizer: "Processor | None" = None) -> None:
    """Write a transformers model, a pipeline of sentence-transformers, or a module of your own to `folder`.

    The folder must be new, empty or an earlier checkpoint of headwise's, whose own files are replaced. `tokenizer`,
    which may be a processor, defaults to the one in the place that the model came from. A rounded model is stored as
    its integers. No code of yours is stored. If this raises, the folder is as it was.
    """
    model = unwrapped(model)
    is_own = not (_native_class(model) or is_saved_whole(model) or hasattr(model, "peft_config"))
    (check_storable if is_own else check_savable)(model)  # before any folder is made
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must be a transformers tokenizer or processor, got {type(tokenizer).__name__}")
    Path(folder).expanduser().parent.mkdir(parents=True, exist_ok=True)
    with checkpoint_folder(folder) as draft, _explaining_full_disk():
        if is_own:
            write_module(model, draft)
            if tokenizer is not None:
                tokenizer.save_pretrained(draft)
        else:
            write_checkpoint(model, draft, tokenizer)
        if is_saved_whole(model):
            update_config(draft, headwise=read_json(draft / "config.json")["headwise"] | {"library": PIPELINES})


def check_checkpoint_folder(folder: PathLike, inputs: Iterable[PathLike] = ()) -> Path:
    """Raise now, before any long work, unless a checkpoint can be saved as `folder` without harm."""
    target = check_output_folder(folder, inputs)
    if target.exists() and any(target.iterdir()) and not _is_checkpoint(target):
        raise FileExistsError(f"{target} holds other files and is not a headwise checkpoint: choose a new folder")
    return target


@contextmanager
def checkpoint_folder(folder: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Yield a draft for `write_checkpoint` and any other files. It becomes `folder` if the block finishes."""
    target = check_checkpoint_folder(folder, inputs)
    with core.safe_to_fork_afterwards(), atomic_folder(target) as draft:
        yield draft
        finish_draft(draft, check_checkpoint_folder(target))


def check_savable(model: nn.Module) -> dict[str, object]:
    """Raise unless `load` could rebuild this model from its class and its config. Returns the config's new entry."""
    model = _sole_network(model)
    name = type(model).__name__
    if hasattr(model, "peft_config"):
        raise TypeError(f"cannot save {name} with its adapters: call merge_and_unload() first")
    if (native := _native_class(model)) is None:
        raise TypeError(
            f"save takes a pipeline around one of transformers' own classes, got {name}. Save that model by itself"
        )
    structure = structure_of(model)
    with torch.device("meta"), quiet_transformers():
        rebuilt = native(copy.deepcopy(model.config))
        unbiased = {layer_name(site) for site in attention_sites(rebuilt) if site.output.bias is None}
        biased = [layer_name(site) for site in structure.sites if site.output.bias is not None]
        entry = rebuilt.config.headwise = manifest_entry(structure, [layer for layer in biased if layer in unbiased])
        cut_to_config(rebuilt)
    if getattr(model, "pooler", True) is None and model.base_model is model:
        rebuilt.pooler = None
    states = (each.state_dict(keep_vars=True) for each in (model, rebuilt))  # which expands no rounded weight
    ours, theirs = ({(key, value.shape) for key, value in state.items()} for state in states)
    if ours != theirs:
        raise ValueError(
            f"cannot save {name}: {min(ours ^ theirs)[0]} is not as its config describes, so it would not load again. "
            "Bring the config up to date, or save the state_dict"
        )
    return entry


def write_checkpoint(whole: Any, draft: Path, tokenizer: "Processor | None" = None) -> None:
    """Write a model or a pipeline into an empty folder. By default, `load` opens it as a transformers model."""
    model = _sole_network(whole)
    entry = check_savable(whole)
    if rounded := quantized_weights(model):
        settings = {name: (settings_of(model) or {}).get(name) for name in ("precision", "skip_padding")}
        entry = in_format(entry, ROUNDED_FORMAT) | {"acceleration": settings}
    manifest = read_manifest(entry)
    if tokenizer is None:
        tokenizer = _original_processor(whole)
    elif whole is not model and hasattr(tokenizer, "model_max_length"):  # a pipeline keeps its length limit there
        tokenizer = copy.copy(tokenizer)
        tokenizer.model_max_length = whole.max_seq_length
    with quiet_transformers(), _explaining_full_disk():
        if whole is model:
            copy_pipeline(model, draft)
        else:
            _write_around_network(whole, draft)
        if rounded:
            write_rounded(model, rounded, manifest, draft)
        else:
            model.save_pretrained(draft)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
    for file in [draft / manifest.weights_file] if rounded else float_weight_files(draft):
        add_checksums(file, manifest)
    update_config(draft, headwise=entry, **dict.fromkeys(CODE_ENTRIES))
    if entry["format"] != 1 or entry["kept_heads"] or entry["added_biases"]:
        write_code(draft, model.config)
        if reads_encoder_alone(model.config):
            open_encoder_alone(draft)


def _native_class(model: nn.Module) -> Any:
    """The class of transformers that rebuilds it from its config, if there is one."""
    native = getattr(sys.modules["transformers"], type(model).__name__, None) if model in models_in(model) else None
    return native if isinstance(native, type) and isinstance(model, native) else None


@contextmanager
def _explaining_full_disk() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # This is how safetensors and tokenizers, which are in Rust, report it.
        if isinstance(error, OSError) or "os error" not in str(error):
            raise
        raise OSError(f"cannot write the checkpoint: {error}") from error


def _sole_network(pipeline: Any) -> Any:
    if not is_saved_whole(pipeline):
        return pipeline
    first = getattr(pipeline[0], "model", None)
    if first is None or not getattr(pipeline[0], "save_in_root", False) or models_in(pipeline) != models_in(first):
        raise TypeError(
            f"save takes a {type(pipeline).__name__} whose first module holds its only transformers model. Call this "
            f'one\'s own save, and open that with load(folder, library="{PIPELINES}")'
        )
    return first


def _write_around_network(pipeline: Any, draft: Path) -> None:
    """Let the library save all but the transformers model. Its model card would describe the original model."""
    twin = frozen_copy(pipeline)
    set_for_good(_sole_network(twin), "save_pretrained", lambda *_, **__: None)
    twin.save(str(draft), create_model_card=False)


def _original_processor(model: "PreTrainedModel") -> "Processor | None":
    try:
        return load_processor(model)
    except (OSError, ValueError, ImportError) as error:
        warnings.warn(f"saving no tokenizer; pass one as tokenizer=. {error}", stacklevel=4)
        return None


def _is_checkpoint(folder: Path) -> bool:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(config, dict) and isinstance(config.get("headwise"), dict) and "format" in config["headwise"]
