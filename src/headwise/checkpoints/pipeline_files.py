"""The files by which a folder describes a sentence-transformers pipeline. Reading them does not need that library."""

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from headwise.checkpoints.sources import explaining_failure, file_of, folder_of, read_json
from headwise.models.adapters.sentence import ENCODER_ALONE, NETWORK_SETTINGS_FILES, is_pipeline
from headwise.models.tasks import medium_of, task_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MODULES_FILE = "modules.json"
POOLING_FOLDER = "1_Pooling"  # all that `headwise prune` kept of a pipeline in its first release
_SETTINGS_FILE = "config_sentence_transformers.json"
PIPELINE_FILES = (MODULES_FILE, _SETTINGS_FILE, *NETWORK_SETTINGS_FILES)
_POOLINGS: dict[str, Literal["first", "last"]] = {"cls": "first", "cls_token": "first", "lasttoken": "last"}
_TASKS = {"CrossEncoder": ("sequence-classification", "causal-lm"), "SparseEncoder": ("masked-lm", "embedding")}


def described_kind(name: str) -> str | None:
    """The name of the library's class that this folder or hub model is for, if any."""
    if file_of(name, MODULES_FILE) is not None:
        settings = file_of(name, _SETTINGS_FILE)
        return str((read_json(settings) if settings else {}).get("model_type", "SentenceTransformer"))
    config = read_json(file) if (file := file_of(name, "config.json")) else {}
    if config.keys() & {"sentence_transformers", "sbert_ce_default_activation_function"}:  # as rerankers were saved
        return "CrossEncoder"
    return "SentenceTransformer" if Path(name, POOLING_FOLDER, "config.json").is_file() else None


def listed_modules(name: str) -> list[tuple[str, str]]:
    """The class and the folder of each module."""
    file = file_of(name, MODULES_FILE)
    entries = read_json(file, list) if file else []
    if not all(
        isinstance(entry, dict) and {type(entry.get("type")), type(entry.get("path"))} == {str} for entry in entries
    ):
        raise ValueError(f'{MODULES_FILE} is damaged: each module must have a "type" and a "path"')
    for entry in entries:
        if Path(entry["path"]).anchor or ".." in Path(entry["path"]).parts:
            raise ValueError(f"{MODULES_FILE} is damaged: the module {entry['path']!r} is outside the model's folder")
    return [(entry["type"], entry["path"]) for entry in entries]


def open_encoder_alone(folder: Path) -> None:
    """Make the pipeline in `folder`, if there is one, open its model with our module."""
    if (file := folder / MODULES_FILE).is_file():
        first, *others = read_json(file, list)
        file.write_text(json.dumps([first | {"type": ENCODER_ALONE}, *others], indent=2) + "\n", encoding="utf-8")


def module_folders(name: str) -> list[str]:
    """The folders that a pipeline may have beside its transformers model."""
    return list(dict.fromkeys([POOLING_FOLDER, *(path for _, path in listed_modules(name) if Path(path).parts)]))


def pooling_of(model: "PreTrainedModel") -> Literal["mean", "first", "last"] | None:
    """The nearest that we have to an embedder's pooling, for one that could not be opened as a pipeline."""
    if is_pipeline(model) or task_of(model) != "embedding" or medium_of(model) != "text":
        return None
    file = file_of(model.name_or_path, f"{POOLING_FOLDER}/config.json") if model.name_or_path else None
    with explaining_failure(str(file)):
        settings = read_json(file) if file else {}
    # sentence-transformers names the mode from version 5.4, and before that had a flag for each.
    modes = (mode for mode in _POOLINGS if settings.get("pooling_mode") == mode or settings.get(f"pooling_mode_{mode}"))
    return _POOLINGS.get(next(modes, ""), "mean")


def copy_pipeline(model: "PreTrainedModel", draft: Path) -> None:
    """Keep the pipeline that a model was opened from, unless it has been given another task since."""
    name = model.name_or_path or ""
    kind = described_kind(name) if name else None
    if kind is None or task_of(model) not in _TASKS.get(kind, ("embedding",)):
        return
    modules = listed_modules(name)
    if modules and Path(modules[0][1]).parts:  # the model is saved in the root, where this pipeline would not seek it
        return
    for entry in PIPELINE_FILES:
        if (file := file_of(name, entry)) is not None:
            shutil.copyfile(file, draft / entry)
    for entry in module_folders(name):
        if (folder := folder_of(name, entry)).is_dir():
            shutil.copytree(folder, draft / entry, copy_function=shutil.copyfile, dirs_exist_ok=True)
