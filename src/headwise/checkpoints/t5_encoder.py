"""Saved folders name this module's class, so it must never move."""

from typing import TYPE_CHECKING, Any

from sentence_transformers.base import modules
from transformers import AutoModelForTextEncoding

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class Transformer(modules.Transformer):
    """The library opens T5's encoder by its stock class, which passes over the code in a pruned folder."""

    def _load_encoder_only_model(
        self, model_name_or_path: str, config: "PreTrainedConfig", **options: Any
    ) -> "PreTrainedModel":
        return AutoModelForTextEncoding.from_pretrained(model_name_or_path, config=config, **options)
