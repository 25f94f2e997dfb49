"""Refuse a config whose few bytes would cost minutes or gigabytes, before transformers acts on it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import nn

from headwise.models.manifest import ROUNDED_FILES

MOST_LAYERS = 1_000
MOST_HEADS = 1_024
MOST_UNNAMED_LABELS = 100_000
MOST_WEIGHTS_A_BYTE = 2  # eight times what float32 holds: a file may lack a task head
MOST_QUANTISED_WEIGHTS_A_BYTE = 8
MOST_BUFFER_VALUES = 2**28  # masks and position tables, which no file holds

_COUNTS = (
    (re.compile(r"(layers|^n_?layer|_blocks|depths?|hidden_groups|inner_group_num)$"), MOST_LAYERS, "layers"),
    (re.compile(r"(heads|^n_?head)$"), MOST_HEADS, "heads a layer"),
)


def check_counts(config: Mapping[str, object]) -> None:
    """`config` is as it stands in the file: merely building its class makes a list of every layer and label."""
    for settings in _nested(config):
        for key, value in settings.items():
            # Other lists are of widths, or of layers' numbers.
            values = value if isinstance(value, list) and key.endswith(("depths", "heads")) else [value]
            count = max((item for item in values if isinstance(item, int)), default=0)
            for pattern, limit, what in _COUNTS:
                if count > limit and pattern.search(key):
                    raise ValueError(f'config.json has "{key}": {count:,}, and the limit is {limit:,} {what}')
        names = settings.get("id2label")
        most_labels = max(MOST_UNNAMED_LABELS, len(names) if isinstance(names, dict) else 0)
        for key in ("num_labels", "num_classes"):
            if isinstance(labels := settings.get(key), int) and labels > most_labels:
                raise ValueError(
                    f'config.json has "{key}": {labels:,}, and the limit is {MOST_UNNAMED_LABELS:,} labels, unless '
                    '"id2label" names them all'
                )


def check_size(model: nn.Module, folder: Path) -> None:
    """`model` is on the meta device. transformers would allocate every weight before it reported a mismatch."""
    files = (*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"))
    stored = sum(file.stat().st_size for file in files if not file.name.startswith("adapter_"))
    is_rounded = any(file.name in ROUNDED_FILES.values() for file in files)
    is_quantised = is_rounded or getattr(model.config, "quantization_config", None)
    limit = MOST_QUANTISED_WEIGHTS_A_BYTE if is_quantised else MOST_WEIGHTS_A_BYTE
    weights = sum(parameter.numel() for parameter in model.parameters())
    if stored and weights > limit * stored:
        name, largest = max(model.named_parameters(), key=lambda pair: pair[1].numel())
        raise ValueError(
            f"it is damaged: config.json implies {weights:,} weights, with {name} of shape {list(largest.shape)}, in "
            f"files of {stored:,} bytes. The limit is {limit} weights a byte"
        )
    if (values := sum(buffer.numel() for buffer in model.buffers())) > max(MOST_BUFFER_VALUES, weights):
        raise ValueError(
            f"config.json implies masks and position tables of {values:,} values, and the limit is "
            f"{MOST_BUFFER_VALUES:,}"
        )


def _nested(settings: Mapping[str, object]) -> Iterator[Mapping[str, object]]:
    """A config and those inside it, such as each tower's."""
    yield settings
    for key, value in settings.items():
        if isinstance(value, dict) and key != "label2id":  # a label may be called "layers"
            yield from _nested(value)
