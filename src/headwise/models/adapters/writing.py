"""How a translation or speech model writes: what it must be told, and how its text is spelt."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

TRANSLATE = "translate "  # how T5's prefix for any pair of languages starts
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}


class Direction(NamedTuple):
    source: str
    target: str
    prefix: str = ""


def directions_of(model: Any, tokenizer: Any) -> list[Direction]:
    """The languages that T5's config or Marian's tokenizer names."""
    tasks = getattr(model.config, "task_specific_params", None) or {}
    named = ((re.fullmatch(r"translation_(\w+)_to_(\w+)", name), settings) for name, settings in tasks.items())
    found = [Direction(match[1], match[2], settings.get("prefix") or "") for match, settings in named if match]
    source, target = (getattr(tokenizer, name, None) for name in ("source_lang", "target_lang"))
    return [*found, Direction(source, target)] if source and target else found


def language_codes(tokenizer: Any) -> dict[str, int]:
    """The token of each language, where a tokenizer marks texts with one, as those of NLLB, M2M100 and mBART do."""
    if not hasattr(tokenizer, "src_lang"):
        return {}
    tokens = (token for token in tokenizer.all_special_tokens if not token.startswith("<"))
    return getattr(tokenizer, "lang_code_to_id", None) or {
        each: tokenizer.convert_tokens_to_ids(each) for each in tokens
    }


def translates(tokenizer: Any, source: Sequence[int]) -> bool:
    """Whether an encoder-decoder that reads these tokens is translating."""
    if hasattr(tokenizer, "source_lang") or hasattr(tokenizer, "src_lang"):
        return True
    return tokenizer.decode(source, skip_special_tokens=True).lower().startswith(TRANSLATE)


def longest_output(model: Any, most: int) -> int:
    """The most tokens that its decoder takes, up to `most`."""
    config = getattr(model.config, "decoder", None) or model.config
    limits = (getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
    return min([most, *filter(None, limits)])


def encoded(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """What lets several calls share one pass of Whisper's encoder, which is most of its work."""
    if not _is_whisper(model) or "input_features" not in inputs or "encoder_outputs" in inputs:
        return {}
    return {"encoder_outputs": model.get_encoder()(inputs["input_features"], return_dict=True)}


def generated(model: Any, inputs: Mapping[str, Any], **settings: Any) -> Tensor:
    """[B, T], from the decoder's start token on. Of `inputs`, only the encoder's are used."""
    # Some tokenizers give segment ids that an encoder-decoder's forward ignores and its generate refuses.
    unwanted = ["decoder", "labels", "token_type_ids", "use_cache"]
    if _is_whisper(model):
        settings["force_unique_generate_call"] = True  # or it drops the tokens that its decoder starts from
        if "encoder_outputs" in inputs:  # which beam search writes into
            inputs = {**inputs, "encoder_outputs": type(inputs["encoder_outputs"])(**inputs["encoder_outputs"])}
            unwanted.append("input_features")
    source = {name: value for name, value in inputs.items() if not name.startswith(tuple(unwanted))}
    return model.generate(**source, **settings, return_dict_in_generate=False)


def transcript_encoder(model: Any, tokenizer: Any, clip: Mapping[str, Tensor]) -> Callable[[str], list[int]]:
    """Gives a transcript's tokens as the model would write them. Whisper first names the language of the `clip`."""
    before, space = [], ""
    if _is_whisper(model):
        inputs = {"input_features": clip["input_features"].to(model.device, model.dtype)}
        with torch.no_grad():
            rows = generated(model, inputs | encoded(model, inputs), **GREEDY, max_new_tokens=1, max_length=None)
        before, space = rows[0, 1:-1].tolist(), " "
    ends = model.generation_config.eos_token_id
    after = [] if ends is None else ends[:1] if isinstance(ends, list) else [ends]
    return lambda text: [
        *before,
        *tokenizer(space + text, add_special_tokens=False, verbose=False)["input_ids"],
        *after,
    ]


def english_normalizer(model: Any, tokenizer: Any, written: Sequence[int]) -> Callable[[str], str] | None:
    """Whisper's own, which spells numbers and contractions one way, if it wrote these tokens in English."""
    if getattr(tokenizer, "english_spelling_normalizer", None) is None:
        return None
    languages = getattr(model.generation_config, "lang_to_id", None) or {}
    is_other = any(token in written[:2] for name, token in languages.items() if name != "<|en|>")
    return None if is_other else tokenizer.normalize


def _is_whisper(model: Any) -> bool:
    return model.config.model_type == "whisper"
