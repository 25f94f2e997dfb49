"""The few lines of code in a saved folder that let transformers' Auto classes open a pruned or int8 model."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from headwise.models.adapters.transformers import models_in
from headwise.models.edits import set_for_good
from headwise.models.tasks import auto_classes
from headwise.support.files import PathLike

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

CODE_FILE = "modeling_headwise.py"

# Stock transformers would stop at a size mismatch, and advise an option that fills the pruned layers with random
# numbers. So the config gives this as the name of its attention function, which transformers quotes as it refuses.
NOTICE = "none, as this model is pruned. Open it with headwise.load, or pass trust_remote_code=True"

_START = '''"""With headwise installed, this lets transformers load a pruned or int8 model."""

import transformers

from headwise import PrunedModel
'''


def write_code(folder: Path, config: "PreTrainedConfig") -> None:
    """Write a class for each task of the family, so that the model can take a new head, and name them in the config."""
    saved = config.architectures or ()  # an Auto class may give one of several
    kinds = {auto: max(each, key=lambda kind: kind.__name__ in saved) for auto, each in auto_classes(config).items()}
    names = {auto: kind.__name__ for auto, kind in kinds.items() if kind.__module__.startswith("transformers.")}
    classes = [f"\n\nclass {name}(PrunedModel, transformers.{name}):\n    pass\n" for name in sorted({*names.values()})]
    if classes:
        (folder / CODE_FILE).write_text(_START + "".join(classes), encoding="utf-8")
        update_config(folder, auto_map={auto: f"{Path(CODE_FILE).stem}.{name}" for auto, name in names.items()})
    add_notice(folder, config)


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


def save_with_code(
    model: "PreTrainedModel", save_directory: PathLike, is_main_process: bool = True, *args: Any, **kwargs: Any
) -> None:
    type(model).save_pretrained(model, save_directory, is_main_process, *args, **kwargs)
    # transformers copies a remote class's code itself, and writes no config beside an adapter.
    if model.should_save_on_this_rank(is_main_process) and Path(save_directory, "config.json").is_file():
        (add_notice if model.is_remote_code() else write_code)(Path(save_directory), model.config)
