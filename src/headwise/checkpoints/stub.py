"""Rebuild a pruned model from its config, for `load` and for the few lines of code in a saved folder."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from headwise.checkpoints.rounded import accelerate_as_saved, from_any_format
from headwise.models.cutting import cut
from headwise.models.heads import structure_of
from headwise.models.manifest import Manifest, is_index_list, layer_name, read_manifest
from headwise.models.patching import patch
from headwise.models.removal import check_cuttable, note_removal
from headwise.models.saved_code import NOTICE
from headwise.models.short_heads import shortening_of
from headwise.models.shortening import shorten_layers
from headwise.models.structure import Site, Structure
from headwise.support.files import PathLike

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class PrunedModel:
    """Put before a transformers class, this cuts each new model to the heads and units that its config records.

    The code in every saved folder derives from it: `class BertModel(PrunedModel, transformers.BertModel)`.
    """

    def __init__(self, config: "PreTrainedConfig", *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation == NOTICE:
            config._attn_implementation = None
        vars(config).pop("custom_pipelines", None)  # saving names them again if the folder needs them
        super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        cut_to_config(self)  # type: ignore[arg-type]

    @classmethod
    def is_custom_code(cls) -> bool:
        """For custom code transformers does not rename stored weights, which ViT and DINOv2 need."""
        return False

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike | None,
        *args: Any,
        output_loading_info: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As in transformers, but damaged weights, and missing weights of the layers, are errors."""
        source = pretrained_model_name_or_path
        loaded = from_any_format(super().from_pretrained, source, *args, **kwargs)  # type: ignore[misc]
        model, info = loaded.model, loaded.info
        if info["missing_keys"] and (missing := _in_layers(model, info["missing_keys"])):
            raise ValueError(f"{source} is damaged, or is not a {cls.__name__}: it lacks the weight {missing[0]}")
        accelerate_as_saved(loaded)
        if loaded.settings is None and any(map(shortening_of, model.modules())):
            patch(model)
        return (model, info) if output_loading_info else model


def cut_to_config(model: "PreTrainedModel") -> None:
    """Give a newly built model the shapes that its config records."""
    config = model.config
    if not hasattr(config, "headwise") and not getattr(config, "pruned_heads", None):
        return
    manifest = read_manifest(config.headwise) if hasattr(config, "headwise") else None
    if manifest and not (manifest.kept_heads or manifest.added_biases or manifest.widths or manifest.short_heads):
        config.headwise = {"format": 1, "kept_heads": {}, "added_biases": []}  # `save_pretrained` writes floats
        return
    structure = structure_of(model)
    sites = {layer_name(site): site for site in structure.sites if site.heads}
    manifest = manifest or _from_version_4(config.pruned_heads, sites)
    for name in (*manifest.kept_heads, *manifest.added_biases):
        if name not in sites or any(index >= len(sites[name].heads) for index in manifest.kept_heads.get(name, ())):
            raise ValueError(
                f"config.json is damaged, or is not for a {type(model).__name__}: it lists heads of layer {name!r} "
                "that the model does not have"
            )
    pruned = {sites[name]: kept for name, kept in manifest.kept_heads.items()}
    check_cuttable(structure, list(pruned))
    for site, kept in pruned.items():
        cut(site, [position for position, head in enumerate(site.heads) if head.index in kept])
    _cut_to_widths(structure, manifest.widths)
    for site in (sites[name] for name in manifest.added_biases):
        if site.output.bias is None:
            site.output.write(site.output.weight, site.output.weight.new_zeros(len(site.output.weight)))
    vars(config).pop("pruned_heads", None)
    note_removal(model, manifest.added_biases)
    shorten_layers(model, manifest.short_heads)


def _in_layers(model: "PreTrainedModel", names: Iterable[str]) -> list[str]:
    """Those of its attention, and of feed-forward sublayers that were cut."""
    structure = structure_of(model)
    groups = [*structure.sites, *(group for group in structure.feed_forwards if group.is_cut)]
    paths = tuple(f"{group.path}." for group in groups if group.count)
    return sorted(name for name in names if name.startswith(paths))


def _cut_to_widths(structure: Structure, widths: Mapping[str, int]) -> None:
    groups = {layer_name(group): group for group in structure.feed_forwards}
    for name, width in widths.items():
        if name not in groups or width > groups[name].count:
            raise ValueError(
                f"config.json is damaged, or is not for a {type(structure.model).__name__}: it gives layer {name!r} "
                "feed-forward units that the model does not have"
            )
        cut(groups[name], range(width))


def _from_version_4(pruned: object, sites: dict[str, Site]) -> Manifest:
    """transformers 4 listed the removed heads, by the number of a layer in the first stack."""
    if not isinstance(pruned, dict) or not all(map(is_index_list, pruned.values())):
        raise ValueError('config.json is damaged: "pruned_heads" must give each layer a list of heads')
    stack = next(iter(sites.values())).stack
    kept = {}
    for layer, removed in pruned.items():
        name = f"{stack}.{layer}" if stack else str(layer)
        whole = set(range(len(sites[name].heads) if name in sites else 0))
        if not whole.issuperset(removed):
            raise ValueError(f'config.json is damaged: "pruned_heads" lists heads that layer {layer!r} does not have')
        if removed:
            kept[name] = sorted(whole - set(removed))
    return Manifest(kept, [])
