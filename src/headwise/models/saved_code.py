"""The few lines of code in a saved folder that let transformers' Auto classes open a pruned or rounded model."""

import json
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from headwise.models.adapters.sentence import folder_being_saved, list_as_encoder_alone, reads_encoder_alone
from headwise.models.adapters.transformers import models_in
from headwise.models.edits import delete_for_good, lasting_attribute, set_for_good
from headwise.models.tasks import auto_classes
from headwise.support.files import PathLike

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_MODULE = "modeling_headwise"
CODE_FILE = f"{_MODULE}.py"
CODE_ENTRIES = ("auto_map", "custom_pipelines")  # those by which a config names the code

# Stock transformers would stop at a size mismatch, and advise an option that fills the pruned layers with random
# numbers. So the config gives this as the name of its attention function, which transformers quotes as it refuses.
NOTICE = "none, as this model is pruned. Open it with headwise.load, or pass trust_remote_code=True"

_START = '''"""With headwise installed, this lets transformers load a pruned or rounded model."""

import transformers

from headwise import PrunedModel


def __getattr__(name):
    """The pipelines that the config names are transformers' own."""
    if not name.endswith("Pipeline"):
        raise AttributeError(name)
    return getattr(transformers, name)
'''


def write_code(folder: Path, config: "PreTrainedConfig") -> None:
    """Write a class for each task of the family, so that the model can take a new head, and name them in the config."""
    saved = config.architectures or ()  # an Auto class may give one of several
    kinds = {auto: max(each, key=lambda kind: kind.__name__ in saved) for auto, each in auto_classes(config).items()}
    names = {auto: kind.__name__ for auto, kind in kinds.items() if kind.__module__.startswith("transformers.")}
    if names:
        _write_classes(folder, names.values())
        update_config(
            folder,
            auto_map={auto: f"{_MODULE}.{name}" for auto, name in names.items()},
            custom_pipelines=_pipelines_of([auto for auto, name in names.items() if name in saved]) or None,
        )
    add_notice(folder, config)


def _write_classes(folder: Path, names: Iterable[str]) -> None:
    classes = [f"\n\nclass {name}(PrunedModel, transformers.{name}):\n    pass\n" for name in sorted({*names})]
    (folder / CODE_FILE).write_text(_START + "".join(classes), encoding="utf-8")


def _classes_in(folder: Path) -> list[str]:
    file = folder / CODE_FILE
    return re.findall(r"class (\w+)\(PrunedModel", file.read_text(encoding="utf-8")) if file.is_file() else []


def _pipelines_of(autos: list[str]) -> dict[str, dict[str, object]]:
    """transformers' own pipelines, stated as the folder's. `pipeline` then asks for trust_remote_code=True at once.

    Otherwise it tries each class in turn, and buries the notice under their tracebacks.
    """
    from transformers.pipelines import SUPPORTED_TASKS, TASK_ALIASES

    found: dict[str, dict[str, object]] = {}
    for name in (*SUPPORTED_TASKS, *TASK_ALIASES):
        task: Any = SUPPORTED_TASKS[TASK_ALIASES.get(name, name)]
        if classes := [auto.__name__ for auto in task["pt"] if auto.__name__ in autos]:
            found[name] = {"impl": f"{_MODULE}.{task['impl'].rpartition('.')[2]}", "pt": classes}
    return found


def add_notice(folder: Path, config: "PreTrainedConfig") -> None:
    entry = json.loads((folder / "config.json").read_bytes()).get("headwise", {})
    # An int8 folder has a notice of its own, and a config with output_attentions may name only "eager".
    if entry and "acceleration" not in entry and not config.output_attentions:
        update_config(folder, attn_implementation=NOTICE)


def update_config(folder: Path, **entries: object) -> None:
    """None removes an entry."""
    file = folder / "config.json"
    config = json.loads(file.read_text(encoding="utf-8")) | entries
    config = {key: value for key, value in config.items() if value is not None or key not in entries}
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def always_save_code(model: nn.Module) -> None:
    """Make this one model's `save_pretrained`, which Trainer and sentence-transformers call, write the code too."""
    for owner in models_in(model):
        if owner.config is model.config:
            set_for_good(owner, "save_pretrained", partial(save_with_code, owner))  # a closure would not pickle


def stop_saving_code(model: nn.Module) -> None:
    if getattr(lasting_attribute(model, "save_pretrained"), "func", None) is save_with_code:
        delete_for_good(model, "save_pretrained")


def save_with_code(
    model: "PreTrainedModel", save_directory: PathLike, is_main_process: bool = True, *args: Any, **kwargs: Any
) -> None:
    type(model).save_pretrained(model, save_directory, is_main_process, *args, **kwargs)
    folder = Path(save_directory)
    if not model.should_save_on_this_rank(is_main_process) or not (folder / "config.json").is_file():
        return  # transformers writes no config beside an adapter
    if model.is_remote_code() and not type(model).__module__.endswith(_MODULE):
        add_notice(folder, model.config)  # transformers has copied the user's own code
        return
    write_code(folder, model.config)
    if (root := folder_being_saved()) is not None:
        _write_classes(root, [*_classes_in(root), *_classes_in(folder)])  # transformers seeks no code in a subfolder
        if reads_encoder_alone(model.config):
            list_as_encoder_alone()
