"""The "headwise" entry in a checkpoint's config: the format version, and what each pruned layer kept."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from headwise.models.structure import Structure, UnitGroup

NEWEST_FORMAT = 3  # for rounded models. Float ones take format 1, or 2 if they have lost feed-forward units
# Not the usual name, so that no other tool takes the integers for weights.
ROUNDED_FILES = {"int8": "model-int8.safetensors", "int4": "model-int4.safetensors"}


class Manifest(NamedTuple):
    kept_heads: dict[str, list[int]]  # by layer name, such as "5" or "cross.5"; other layers are whole
    added_biases: list[str]  # layers whose output projection has a bias, where the family has none
    acceleration: dict[str, object] | None = None  # of a rounded model: the arguments that `accelerate` had
    widths: Mapping[str, int] = {}  # by layer name, the feed-forward units left; other layers are whole

    @property
    def weights_file(self) -> str:
        """Of a rounded model."""
        assert self.acceleration is not None
        return ROUNDED_FILES[str(self.acceleration["precision"])]


def layer_name(group: UnitGroup) -> str:
    return f"{group.stack}.{group.layer}" if group.stack else str(group.layer)


def manifest_entry(structure: Structure, added_biases: Iterable[str]) -> dict[str, object]:
    kept = {layer_name(site): [head.index for head in site.heads] for site in structure.sites if site.is_cut}
    widths = {layer_name(group): group.count for group in structure.feed_forwards if group.is_cut}
    entry = {"format": 1, "kept_heads": kept, "added_biases": list(added_biases)}
    return entry | {"format": 2, "widths": widths} if widths else entry


def read_manifest(entry: object) -> Manifest:
    """Check the form of an entry. Whether it fits the model shows once that is built."""
    if not isinstance(entry, dict) or type(version := entry.get("format")) is not int or version < 1:
        raise ValueError('config.json is damaged: its "headwise" entry has no format number')
    if version > NEWEST_FORMAT:
        raise ValueError(
            f"the checkpoint has format {version}, from a newer version of headwise, and this one reads up to format "
            f"{NEWEST_FORMAT}: pip install --upgrade headwise"
        )
    kept, biases = entry.get("kept_heads"), entry.get("added_biases")
    if not isinstance(kept, dict) or not all(
        is_index_list(heads) and heads == sorted(set(heads)) for heads in kept.values()
    ):
        raise ValueError('config.json is damaged: "kept_heads" must give each pruned layer its heads, in rising order')
    if not isinstance(biases, list) or not all(isinstance(name, str) for name in biases):
        raise ValueError('config.json is damaged: "added_biases" must be a list of layer names')
    if version == 1:
        return Manifest(kept, biases)
    settings, widths = entry.get("acceleration"), entry.get("widths", {})
    if not isinstance(widths, dict) or not is_index_list(list(widths.values())):
        raise ValueError('config.json is damaged: "widths" must give each pruned layer its number of units')
    precisions = ("int8",) if version == 2 else tuple(ROUNDED_FILES)
    if (settings is not None or not widths or version > 2) and (
        not isinstance(settings, dict)
        or settings.get("precision") not in precisions
        or not isinstance(settings.get("skip_padding", ""), bool | None)
    ):
        raise ValueError(
            f'config.json is damaged: "acceleration" must give "precision" ({" or ".join(precisions)}), '
            'and "skip_padding"'
        )
    return Manifest(kept, biases, settings, widths)


def is_index_list(value: object) -> bool:
    return isinstance(value, list) and all(type(index) is int and index >= 0 for index in value)
