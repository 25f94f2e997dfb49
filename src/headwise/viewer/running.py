"""Run a model once, and keep what a view needs."""

import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from headwise.analysis.predictions import evaluating
from headwise.analysis.recording import record, watching
from headwise.analysis.roles import find_roles
from headwise.analysis.roles.tallies import key_positions
from headwise.data.batches import collate, encode, longest_input
from headwise.models.heads import Site, list_heads
from headwise.models.loading import load_processor, quiet_transformers
from headwise.observers import Pass
from headwise.viewer.arrays import to_numpy
from headwise.viewer.axes import Side, read_images, side_of
from headwise.viewer.names import Place, choose_heads, place_of
from headwise.viewer.scene import check_size

_MOST_GENERATED = 48


class Recording(NamedTuple):
    maps: dict[Place, Tensor]
    source: Side
    target: Side | None
    roles: Any
    notes: list[str]


def run_model(
    model: nn.Module,
    inputs: Any,
    *,
    tokenizer: Any,
    pair: Any,
    target: Any,
    heads: Any,
    max_length: int | None,
    with_roles: bool,
) -> Recording:
    places = choose_heads([place_of(head) for head in list_heads(model)], heads)
    names = [str(place) for place in places]
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if target is not None and not has_decoder:
        raise ValueError(f"target is the decoder's text, and {type(model).__name__} is not an encoder-decoder model")
    if tokenizer is None and getattr(model, "name_or_path", "") and _needs_processor(inputs):
        tokenizer = load_processor(model)
    feed = _Feed(model, tokenizer, max_length)
    args, batch = feed.prepare(inputs, pair)

    watch = _Watch(places)
    if "input_ids" in batch:
        watch.expect_text(batch["input_ids"].shape)
    with evaluating(model), torch.no_grad(), watching(model, watch.see, names):
        if has_decoder and not {"decoder_input_ids", "decoder_inputs_embeds"} & batch.keys():
            batch |= feed.decoder_inputs(batch, target)
        elif target is not None:
            raise ValueError("the inputs already hold decoder_input_ids: leave target out")
        with record(model, names) as recorded:
            # Outside transformers, a text's ids are the one argument that a model can be expected to take.
            model(batch["input_ids"]) if feed.is_text and not hasattr(model, "config") else model(*args, **batch)
    maps = {place: recorded[str(place)] for place in places if str(place) in recorded}
    if not maps:
        raise ValueError("none of the chosen heads ran on these inputs: choose others")

    source = side_of(inputs if hasattr(inputs, "encodings") else batch, feed.tokenizer)
    source = replace(source, segments=feed.segments or source.segments, images=feed.images(batch, watch.lengths()))
    decoder = side_of(batch, feed.tokenizer, "decoder_") if has_decoder else None
    if any(place.stack in ("encoder", "cross") for place in places) or has_decoder:
        decoder = watch.with_padding(decoder or Side(), decoder=True)
    roles = None
    if with_roles and feed.tokenizer is not None and getattr(model, "main_input_name", "input_ids") == "input_ids":
        roles = find_roles(model, tokenizer=feed.tokenizer, heads=names) if "input_ids" in batch else None
    return Recording(maps, watch.with_padding(source, decoder=False if decoder else None), decoder, roles, feed.notes)


def _needs_processor(inputs: Any) -> bool:
    return not isinstance(inputs, Mapping) or bool({"input_ids", "decoder_input_ids", "input_features"} & inputs.keys())


class _Watch:
    """Sees each layer before its maps are made, and so refuses too large a view in the first one."""

    def __init__(self, places: list[Place]) -> None:
        self.places = places
        self.shapes: dict[Place, tuple[int, ...]] = {}
        self.keeps: dict[str, np.ndarray] = {}

    def expect_text(self, shape: tuple[int, ...]) -> None:
        maps = (math.prod(shape[:-1]), shape[-1], shape[-1])
        check_size({place: maps for place in self.places if place.stack in ("", "encoder")})

    def see(self, site: Site, seen: Pass) -> None:
        shape = (math.prod(seen.q.shape[:-3]), seen.q.shape[-2], seen.k.shape[-2])
        self.shapes |= {
            place: shape for place in self.places if place.stack == site.stack and place.layer >= site.layer
        }
        check_size(self.shapes)
        if site.layer == min(place.layer for place in self.places if place.stack == site.stack):
            self.keeps[site.stack] = to_numpy(key_positions(seen) >= 0)

    def lengths(self) -> set[int]:
        return {shape[-1] for shape in self.shapes.values()}

    def with_padding(self, side: Side, *, decoder: bool | None) -> Side:
        """Where no attention_mask tells the padding, as for audio and plain torch models, the layers' masks do."""
        keeps = [keep for stack, keep in self.keeps.items() if decoder in (None, stack == "decoder")]
        if len({keep.shape for keep in keeps}) != 1 or (side.keep is not None and side.keep.shape == keeps[0].shape):
            return side
        return replace(side, keep=None if keeps[0].all() else keeps[0])


class _Feed:
    """Turns texts, images and tensors into a model's arguments."""

    def __init__(self, model: Any, processor: Any, max_length: int | None) -> None:
        if max_length is not None and max_length < 1:
            raise ValueError(f"max_length must be at least 1, not {max_length}")
        self.model, self.processor = model, processor
        tokenizer = getattr(processor, "tokenizer", processor)
        self.tokenizer = tokenizer if hasattr(tokenizer, "convert_ids_to_tokens") else None
        self.longest = longest_input(self.tokenizer, getattr(model, "config", None), max_length or sys.maxsize)
        self.weight = next(model.parameters())
        self.segments: list[list[int | None]] | None = None
        self.notes: list[str] = []
        self.is_text = False

    def prepare(self, inputs: Any, pair: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        items = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        reads = getattr(self.model, "main_input_name", None)
        if inputs is None or not items:
            raise ValueError("give the model something to read: view(model, text), or view(model, batch)")
        if hasattr(inputs, "convert_ids_to_tokens"):
            raise TypeError("the text comes second: view(model, text, tokenizer=tokenizer)")
        if all(isinstance(item, str) for item in items):
            if reads not in (None, "input_ids"):
                raise ValueError(f"{type(self.model).__name__} reads {reads}, not text: give an image, or a batch")
            self.is_text = True
            return (), self._tokenised(items, pair)
        if pair is not None:
            raise ValueError("pair goes with a text. For a batch, give both sentences to the tokenizer")
        if all(hasattr(item, "convert") for item in items):  # PIL images
            if self.processor is None or reads != "pixel_values":
                raise ValueError("an image needs a vision model and its image processor: pass that as tokenizer=")
            inputs = self.processor(images=[item.convert("RGB") for item in items], return_tensors="pt")
        elif reads and isinstance(inputs, Tensor):
            inputs = {reads: inputs}
        if not isinstance(inputs, Mapping):
            if not any(isinstance(item, Tensor) for item in items):
                raise TypeError(
                    "a model's inputs are a text, a list of texts, an image, a dict of keyword arguments, a tensor "
                    f"or a tuple of arguments, not {inputs!r:.60}"
                )
            return tuple(items), {}
        if reads and not isinstance(inputs.get(reads, self.weight), Tensor):
            raise TypeError(f'{reads} must be a tensor: call the tokenizer with return_tensors="pt"')
        return (), {name: self._moved(value) if reads else value for name, value in inputs.items()}

    def _moved(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(self.weight.device, self.weight.dtype if value.is_floating_point() else None)

    def _tokenised(self, texts: list[str], pair: Any) -> dict[str, Tensor]:
        if self.tokenizer is None:
            raise ValueError("text needs a tokenizer, and none was saved with this model: pass tokenizer=")
        pairs = [None] * len(texts) if pair is None else [pair] if isinstance(pair, str) else list(pair)
        if len(pairs) != len(texts):
            raise ValueError(f"there are {len(texts)} texts and {len(pairs)} second sentences: give one for each")
        if any(not text.strip() for text in texts):
            raise ValueError("a text is empty: give the model something to read")
        encodings, cuts = zip(
            *(encode(self.tokenizer, self.longest, *both) for both in zip(texts, pairs, strict=True)), strict=True
        )
        if any(cuts):
            self.notes.append(f"{sum(cuts)} of {len(texts)} texts truncated to {self.longest:,} tokens")
        batch = collate([dict(encoding) for encoding in encodings], self.tokenizer, len(texts), self.weight.device)[0]
        if all(encoding.encodings for encoding in encodings):
            width = batch["input_ids"].shape[1]
            self.segments = [(encoding.sequence_ids() + [None] * width)[:width] for encoding in encodings]
        return batch

    def decoder_inputs(self, batch: dict[str, Any], target: Any) -> dict[str, Tensor]:
        """The decoder reads `target`; else the batch's labels; else what it writes itself; else the source."""
        model, settings = self.model, getattr(self.model, "generation_config", None)
        starts = [getattr(place, "decoder_start_token_id", None) for place in (settings, model.config)]
        start = next((id_ for id_ in starts if id_ is not None), getattr(model.config, "pad_token_id", None) or 0)
        if target is not None:
            if self.tokenizer is None:
                raise ValueError("target needs a tokenizer: pass tokenizer=")
            texts = [target] if isinstance(target, str) else list(target)
            rows = self.tokenizer(text_target=texts, truncation=True, max_length=min(self.longest, 1 << 30))[
                "input_ids"
            ]
        elif model.can_generate() and "labels" in batch:
            rows = [[id_ for id_ in row if id_ >= 0] for row in batch["labels"].tolist()]
        elif model.can_generate():
            with quiet_transformers():
                written = model.generate(
                    **batch, max_new_tokens=_MOST_GENERATED, do_sample=False, num_beams=1, num_return_sequences=1,
                    return_dict_in_generate=True,
                )  # fmt: skip
            ends = np.atleast_1d(getattr(settings, "eos_token_id", None) or [])
            rows = written["sequences"].tolist()
            rows = [row[: next((at + 1 for at, id_ in enumerate(row) if at and id_ in ends), None)] for row in rows]
            self.notes.append("the decoder reads its own output")
        elif "input_ids" in batch:
            keep = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
            rows = [row[kept != 0].tolist()[:-1] for row, kept in zip(batch["input_ids"], keep, strict=True)]
        else:
            raise ValueError(f"{type(model).__name__} needs something for its decoder to read: pass target=")
        samples = len(next(value for value in batch.values() if isinstance(value, Tensor)))
        if len(rows) != samples:
            raise ValueError(f"there are {samples} inputs and {len(rows)} targets: give one for each")
        rows = [{"input_ids": row if row[:1] == [start] else [start, *row]} for row in rows]
        made = collate(rows, self.tokenizer, len(rows), self.weight.device)[0]
        return {f"decoder_{name}": value for name, value in made.items()}

    def images(self, batch: dict[str, Any], lengths: set[int]) -> list[np.ndarray] | None:
        """The images as the model saw them, cropped and resized, if its keys are their patches."""
        pixels = batch.get("pixel_values")
        if pixels is None or "input_ids" in batch or pixels.ndim != 4 or pixels.shape[1] not in (1, 3):
            return None
        pixels = to_numpy(pixels).transpose(0, 2, 3, 1)
        settings = getattr(self.processor, "image_processor", self.processor)
        if getattr(settings, "do_normalize", False):
            pixels = (np.clip(pixels * settings.image_std + settings.image_mean, 0, 1) * 255).round().astype(np.uint8)
        images = read_images(pixels)
        return images if any(Side(images=images).axis(0, length).picture for length in lengths) else None
