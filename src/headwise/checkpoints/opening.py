"""Choose what to open a hub name or a folder as: a transformers model, or the pipeline around one."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast, get_args

from headwise.checkpoints.loading import (
    Device,
    Dtype,
    load_model,
    load_processor,
    random_weights,
    saved_class,
)
from headwise.checkpoints.pipeline_files import MODULES_FILE, T5_ENCODER, described_kind, listed_modules
from headwise.checkpoints.pipelines import load_pipeline
from headwise.checkpoints.sources import (
    check_reachable,
    checked_source,
    explaining_failure,
    file_of,
    read_config,
    read_json,
)
from headwise.models.adapters.sentence import KINDS, network_of
from headwise.support.extras import require
from headwise.support.files import PathLike

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Library = Literal["transformers", "sentence-transformers"]
PIPELINES: Library = "sentence-transformers"


class Pretrained(NamedTuple):
    model: Any  # a transformers model, a SentenceTransformer or a CrossEncoder
    processor: Any  # a tokenizer for text, a processor for images or audio, if the source has one


class _Source(NamedTuple):
    name: str
    kind: str | None  # of the pipeline that it describes
    config: dict[str, Any]


def load_as(library: Library | None, source: PathLike, device: Device, dtype: Dtype | None) -> Any:
    if library is not None and library not in get_args(Library):
        raise ValueError(f'library must be "transformers", "sentence-transformers" or None; got {library!r}')
    name, kind, config = _look_at(source)
    entry = config.get("headwise")
    if (library or (isinstance(entry, dict) and entry.get("library"))) == PIPELINES:
        model = load_pipeline(name, _kind_to_build(name, kind), device, dtype)
    else:
        model = _load_network(name, device, dtype, drops_random_head=kind == "SentenceTransformer")
    if lacking := random_weights(network_of(model)):
        warnings.warn(f"{len(lacking)} weights were not saved and are random, such as {lacking[0]}", stacklevel=3)
    return model


def load_pretrained(source: PathLike, device: Device = "cpu", dtype: Dtype = "float32") -> Pretrained:
    """What `load_served` gives, and what prepares its inputs."""
    model = load_served(source, device, dtype)
    return Pretrained(model, load_processor(model))


def load_served(source: PathLike, device: Device = "cpu", dtype: Dtype = "float32") -> Any:
    """For measuring: the whole pipeline, if there is one, and never a weight that the checkpoint lacks."""
    name, kind, config = _look_at(source)
    reads_text = not config.keys() & {"vision_config", "image_size", "num_mel_bins", "conv_dim"}
    if kind in KINDS and reads_text and _can_build(name, kind):
        model = load_pipeline(name, kind, device, dtype)
    else:
        model = _load_network(name, device, dtype, drops_random_head=True)
    if lacking := random_weights(network_of(model)):
        raise ValueError(
            f"{name} lacks {len(lacking)} of its weights, such as {lacking[0]}, so any result would be random: give a "
            "whole checkpoint"
        )
    return model


def _look_at(source: PathLike) -> _Source:
    require("transformers", "transformers")
    name = checked_source(source)
    with explaining_failure(name):
        if not Path(name).is_dir():
            check_reachable(name)
        file = file_of(name, "config.json")
        return _Source(name, described_kind(name), read_json(file) if file else {})


def _kind_to_build(name: str, described: str | None) -> str:
    if described in KINDS:
        return described
    with explaining_failure(name):
        if saved_class(read_config(name)).__name__.endswith("ForSequenceClassification"):
            return "CrossEncoder"  # which needs no other module
        cause = f"it is a {described}" if described else f"it has no {MODULES_FILE} to say how it pools"
        raise ValueError(f'{cause}, so it is no SentenceTransformer or CrossEncoder. Pass library="transformers"')


def _can_build(name: str, kind: str) -> bool:
    """If not, this says what is measured instead."""
    with explaining_failure(name):
        foreign = [
            path
            for path, _ in listed_modules(name)
            if not path.startswith("sentence_transformers.") and path != T5_ENCODER
        ]
    if not foreign and find_spec("sentence_transformers") is not None:
        return True
    cure = (
        f"{foreign[0]} is not part of that library: open it in Python with trust_remote_code=True"
        if foreign
        else 'that library is missing: pip install "headwise[sentence-transformers]"'
    )
    warnings.warn(
        f"{name} is a {kind} of sentence-transformers, but runs here without its prompts, length limit and later "
        f"modules, and pools by the mean or by one token, as {cure}",
        stacklevel=4,
    )
    return False


def _load_network(name: str, device: Device, dtype: Dtype | None, *, drops_random_head: bool) -> Any:
    """A config may name a class with a task head that was never saved."""
    model = load_model(name, device, dtype)
    body, lacking = model.base_model, random_weights(model)
    is_body_whole = body is not model and not any(key.startswith(f"{model.base_model_prefix}.") for key in lacking)
    if drops_random_head and lacking and is_body_whole:
        warnings.warn(
            f"{name} has no weights for the head of {type(model).__name__}, so it is opened as {type(body).__name__}",
            stacklevel=4,
        )
        return load_model(name, device, dtype, kind=cast("type[PreTrainedModel]", type(body)))
    return model
