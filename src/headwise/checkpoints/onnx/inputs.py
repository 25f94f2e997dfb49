"""Inputs to trace an encoder with, and to check the file on."""

import inspect
from typing import Any

import torch
from torch import Tensor

from headwise.data.batches import encode
from headwise.data.batching import piece_of, stack
from headwise.data.samples import PASSAGES
from headwise.models.adapters.tokens import longest_input


def takes_segments(encoder: Any, tokenizer: Any) -> bool:
    """The file should ask for what the tokenizer gives."""
    return (
        getattr(encoder.config, "type_vocab_size", 0) > 1
        and "token_type_ids" in inspect.signature(encoder.forward).parameters
        and (tokenizer is None or "token_type_ids" in tokenizer.model_input_names)
    )


def sample_inputs(encoder: Any, segments: bool, batch: int, length: int) -> dict[str, Tensor]:
    config, kind = encoder.config, encoder.main_input_name
    generator = torch.Generator().manual_seed(batch)
    if kind == "input_ids":
        length = min(length, getattr(config, "max_position_embeddings", length + 2) - 2)  # RoBERTa counts from 2
        keep = torch.ones(batch, length, dtype=torch.int64)
        keep[1:, length // 2 :] = 0
        inputs = {kind: torch.randint(config.vocab_size, keep.shape, generator=generator), "attention_mask": keep}
        if segments:
            inputs["token_type_ids"] = torch.randint(2, keep.shape, generator=generator)
        return {name: tensor.to(encoder.device) for name, tensor in inputs.items()}
    if kind == "pixel_values" and hasattr(config, "image_size"):
        sides = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
        shape = [config.num_channels, *sides]
    elif kind == "input_features" and hasattr(config, "max_source_positions"):
        shape = [config.num_mel_bins, 2 * config.max_source_positions]
    elif kind == "input_values" and hasattr(config, "inputs_to_logits_ratio"):
        shape = [length * config.inputs_to_logits_ratio]
    else:
        raise ValueError(
            f"export knows text, image and speech encoders, and not the {kind} of {type(encoder).__name__}"
        )
    return {kind: torch.randn(batch, *shape, generator=generator).to(encoder.device, encoder.dtype)}


def prose_inputs(encoder: Any, tokenizer: Any, names: list[str]) -> dict[str, Tensor]:
    """Random tokens would overstate what int8 changes."""
    longest = longest_input(encoder, tokenizer)
    batch = stack([piece_of(encode(tokenizer, longest, text, None)[0]) for text in PASSAGES], tokenizer.pad_token_id)
    return {name: batch.get(name, torch.zeros_like(batch["input_ids"])).to(encoder.device) for name in names}
