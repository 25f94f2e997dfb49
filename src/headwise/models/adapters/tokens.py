"""How a model takes tokens, by the conventions of transformers and PEFT."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import nn

from headwise.models.adapters.sentence import is_pipeline, network_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer


_SIDES = ("encoder", "decoder")  # of a model that is put together from two


def reads_text(config: Mapping[str, object]) -> bool:
    """By the entries of its config.json: those of images and sound are absent."""
    return not config.keys() & {"vision_config", "image_size", "num_mel_bins", "conv_dim"}


def longest_input(model: nn.Module, tokenizer: "Tokenizer | None" = None, most: int = 512) -> int:
    """The most tokens that the model and its tokenizer say that they take, up to `most`."""
    config = getattr(model, "config", None)
    configs = [getattr(config, "text_config", None) or config, *(getattr(config, side, None) for side in _SIDES)]
    reserved = prompt_length(model)
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and (padding := getattr(module, "padding_idx", None)) is not None:
            reserved += padding + 1  # RoBERTa and its kin count positions from after the padding id
            break
    limits = [(getattr(part, "max_position_embeddings", None) or 0) - reserved for part in configs]
    limits.append(getattr(tokenizer, "model_max_length", None) or 0)
    limits.append((is_pipeline(model) and getattr(model, "max_seq_length", None)) or 0)
    return int(min([most, *(limit for limit in limits if limit > 0)]))


def prompt_length(model: nn.Module) -> int:
    """How many learnt tokens PEFT puts before the input."""
    return getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0


def decoder_start(model: nn.Module) -> int:
    """The first token that an encoder-decoder's decoder reads."""
    places = (getattr(model, "generation_config", None), model.config)
    ids = [getattr(place, name, None) for name in ("decoder_start_token_id", "pad_token_id") for place in places]
    return next((id_ for id_ in ids if id_ is not None), 0)


def token_embedding(model: nn.Module) -> nn.Embedding | None:
    """Outside transformers, the first embedding is taken for the tokens'."""
    try:
        owner = network_of(model).get_input_embeddings()
    except (AttributeError, NotImplementedError):
        owner = model
    return next((module for module in (owner or model).modules() if isinstance(module, nn.Embedding)), None)
