"""The "headwise" entry in a checkpoint's config: the format version, and what each pruned layer kept."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from headwise.models.short_heads import MOST_FIRST, Shortening, short_heads_of, shortening_of
from headwise.models.structure import Structure, UnitGroup

ROUNDED_FORMAT = 3  # float models take format 1, or 2 if they have lost feed-forward units
MODULE_FORMAT = 4  # for a module of the user's own
SHORT_HEADS_FORMAT = 5  # for any of those with short heads
NEWEST_FORMAT = SHORT_HEADS_FORMAT
# Not the usual name, so that no other tool takes the integers for weights.
ROUNDED_FILES = {"int8": "model-int8.safetensors", "int4": "model-int4.safetensors"}
_MODULE_PARTS = ("attention", "stock_shapes", "tied", "dtypes", "outputs")


class Manifest(NamedTuple):
    kept_heads: dict[str, list[int]]  # by layer name, such as "5" or "cross.5"; other layers are whole
    added_biases: list[str]  # layers whose output projection has a bias, where the family has none
    acceleration: dict[str, object] | None = None  # of a rounded model: the arguments that `accelerate` had
    widths: Mapping[str, int] = {}  # by layer name, the feed-forward units left; other layers are whole
    module: Mapping[str, Any] | None = None  # of a module of the user's own
    short_heads: Mapping[str, Shortening] = {}  # by layer name

    @property
    def weights_file(self) -> str:
        """Unless transformers wrote it, perhaps in shards."""
        return "model.safetensors" if self.acceleration is None else ROUNDED_FILES[str(self.acceleration["precision"])]


def layer_name(group: UnitGroup) -> str:
    return f"{group.stack}.{group.layer}" if group.stack else str(group.layer)


def manifest_entry(structure: Structure, added_biases: Iterable[str]) -> dict[str, object]:
    kept = {layer_name(site): [head.index for head in site.heads] for site in structure.sites if site.is_cut}
    widths = {layer_name(group): group.count for group in structure.feed_forwards if group.is_cut}
    entry = {"format": 1, "kept_heads": kept, "added_biases": list(added_biases)}
    entry |= {"format": 2, "widths": widths} if widths else {}
    short = {
        layer_name(site): shortening._asdict() | {"heads": [head.index for head in short_heads_of(site)]}
        for site in structure.sites
        if (shortening := shortening_of(site.module)) and short_heads_of(site)
    }
    return entry | {"format": SHORT_HEADS_FORMAT, "short_heads": short} if short else entry


def in_format(entry: Mapping[str, Any], least: int) -> dict[str, Any]:
    """The entry, in this format or in its own if that is newer."""
    return {**entry, "format": max(entry["format"], least)}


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
    module = entry.get("module") if version >= MODULE_FORMAT else None
    short = _read_short_heads(entry.get("short_heads")) if version >= SHORT_HEADS_FORMAT else {}
    if (version == MODULE_FORMAT or module is not None) and not (
        isinstance(module, dict) and all(isinstance(module.get(part), dict) for part in _MODULE_PARTS)
    ):
        raise ValueError(f'config.json is damaged: "module" must give {", ".join(_MODULE_PARTS)}')
    if (settings is not None or version == ROUNDED_FORMAT or not (widths or module or short)) and (
        not isinstance(settings, dict)
        or settings.get("precision") not in precisions
        or not isinstance(settings.get("skip_padding", ""), bool | None)
    ):
        raise ValueError(
            f'config.json is damaged: "acceleration" must give "precision" ({" or ".join(precisions)}), '
            'and "skip_padding"'
        )
    return Manifest(kept, biases, settings, widths, module, short)


def _read_short_heads(layers: object) -> dict[str, Shortening]:
    def is_right(layer: Any) -> bool:
        if not isinstance(layer, dict) or layer.keys() != {*Shortening._fields} or not is_index_list(layer["heads"]):
            return False
        first, window = layer["first"], layer["window"]
        return is_index_list([first, window]) and first <= MOST_FIRST and 0 < window < 2**31

    if not isinstance(layers, dict) or not layers or not all(map(is_right, layers.values())):
        raise ValueError(
            f'config.json is damaged: "short_heads" must give each such layer its "heads", its "first" tokens (at most '
            f'{MOST_FIRST}) and its "window"'
        )
    return {name: Shortening(tuple(each["heads"]), each["first"], each["window"]) for name, each in layers.items()}


def is_index_list(value: object) -> bool:
    return isinstance(value, list) and all(type(index) is int and index >= 0 for index in value)
