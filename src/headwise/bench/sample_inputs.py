"""A batch of text, images or sound for any transformers model, to time it on."""

import math
import random
import sys
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwise.data.batches import Processor, tokenizer_in
from headwise.data.samples import PASSAGES
from headwise.models.adapters.tokens import longest_input
from headwise.models.adapters.writing import longest_output
from headwise.models.tasks import medium_of

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel
    from transformers import PreTrainedTokenizerBase as Tokenizer

_TOKENS = 512
_SECONDS = 10.0
_SPOKEN_TOKENS = 32


class Sample(NamedTuple):
    inputs: dict[str, Tensor]  # the model's keyword arguments
    description: str


def sample_inputs(
    model: "PreTrainedModel",
    processor: Processor | None,
    batch: int,
    length: int | None = None,
    seconds: float | None = None,
) -> Sample:
    """Texts of exactly `length` tokens, so that nothing is padded; or images; or `seconds` of sound."""
    name = model.main_input_name
    if (kind := medium_of(model)) is None:
        raise ValueError(f"cannot make up {name} for {type(model).__name__}: it must take text, images or sound")
    for flag, value, fitting in (("--length", length, "text"), ("--seconds", seconds, "sound")):
        if value is not None and kind != fitting:
            raise ValueError(f"{flag} is for {fitting}, and {type(model).__name__} takes {kind}: leave it out")
    if kind == "text":
        inputs, description = _texts(model, tokenizer_in(processor), batch, length)
        if hasattr(processor, "image_processor") and hasattr(model, "logit_scale"):  # two towers, as in CLIP
            inputs.update(_images(model.config, processor, batch).inputs)
    elif kind == "images":
        inputs, description = _images(model.config, processor, batch)
    else:
        inputs, description = _sounds(model, processor, batch, _SECONDS if seconds is None else seconds)
    if model.config.is_encoder_decoder and hasattr(model.config.get_text_config(decoder=True), "vocab_size"):
        spoken = torch.arange(longest_output(model, _SPOKEN_TOKENS)).repeat(batch, 1)
        # Reversed, so that no draft can copy the output from the source.
        inputs["decoder_input_ids"] = inputs["input_ids"].flip(1) if "input_ids" in inputs else spoken
        description += f", {inputs['decoder_input_ids'].shape[1]} tokens decoded at once"
    placed = {key: t.to(model.device, model.dtype if t.is_floating_point() else None) for key, t in inputs.items()}
    return Sample(placed, description)


def _texts(model: "PreTrainedModel", tokenizer: "Tokenizer | None", batch: int, length: int | None) -> Sample:
    positions = longest_input(model, most=sys.maxsize)
    length = min(_TOKENS, positions) if length is None else length
    if length > positions:
        raise ValueError(f"this model reads at most {positions} tokens; got --length {length}")
    if tokenizer is None:
        vocabulary = model.config.get_text_config().vocab_size
        ids = torch.randint(vocabulary, (batch, length), generator=torch.Generator().manual_seed(0))
        return Sample({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, f"{batch} x {length} random tokens")
    if length <= (special := tokenizer.num_special_tokens_to_add()):
        raise ValueError(f"--length must exceed this model's {special} special tokens; got {length}")
    words = " ".join(PASSAGES).split()
    # Words drawn at random fill a longer text, since drafts would guess a passage that came again.
    more = random.Random(0).choices(words, k=length)
    starts = (row * 97 % len(words) for row in range(batch))
    texts = [" ".join((words[start:] + words[:start] + more)[:length]) for start in starts]
    encoded = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt")
    return Sample(dict(encoded), f"{batch} x {length} tokens of sample text")


def _images(config: "PretrainedConfig", processor: Processor | None, batch: int) -> Sample:
    noise = np.random.default_rng(0)
    if processor is None:
        size = config.image_size if isinstance(config.image_size, list | tuple) else (config.image_size,) * 2
        inputs = {"pixel_values": torch.from_numpy(noise.standard_normal((batch, config.num_channels, *size)))}
    else:
        images = list(noise.integers(0, 256, (batch, 256, 256, 3), dtype=np.uint8))
        inputs = dict(getattr(processor, "image_processor", processor)(images, return_tensors="pt"))
    height, width = inputs["pixel_values"].shape[-2:]
    return Sample(inputs, f"{batch} x {height} x {width} pixels of noise")


def _sounds(model: "PreTrainedModel", processor: Processor | None, batch: int, seconds: float) -> Sample:
    extractor = getattr(processor, "feature_extractor", processor)
    if extractor is None or not hasattr(extractor, "sampling_rate"):
        raise ValueError(
            f"{type(model).__name__} came with no feature extractor: save its processor in the same folder"
        )
    if not 0.1 <= seconds < math.inf:
        raise ValueError(f"--seconds must be at least 0.1; got {seconds}")
    rate = extractor.sampling_rate
    sounds = list(np.random.default_rng(0).normal(0, 0.1, (batch, round(seconds * rate))).astype(np.float32))
    inputs = dict(extractor(sounds, sampling_rate=rate, return_tensors="pt"))
    # Whisper pads or cuts every clip to one length.
    return Sample(inputs, f"{batch} x {getattr(extractor, 'chunk_length', seconds):g} s of noise")
