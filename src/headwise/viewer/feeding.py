"""Texts, images, sounds and tensors as a model's arguments."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwise.data.batches import Processor, check_tokenizer, encode, tokenizer_in
from headwise.data.batching import Batch, Piece, padded, stack
from headwise.data.file_batches import FileReader
from headwise.models.adapters.sentence import network_of, prompt_of
from headwise.models.adapters.tokens import decoder_start, longest_input
from headwise.models.tasks import medium_of
from headwise.running.inputs import by_position, main_input
from headwise.running.runner import Runner
from headwise.support.files import PathLike
from headwise.viewer.arrays import to_numpy
from headwise.viewer.axes import Sequences, read_images

_MOST_WRITTEN = 48
_NO_LIMIT = 1 << 30

Texts = str | list[str] | None


class Inputs:
    """Makes a batch of what `view` was given, and notes what the user should know about it."""

    def __init__(self, runner: Runner, processor: Processor | None, max_length: int | None) -> None:
        self.runner, self.model, self.processor = runner, runner.model, processor
        self.tokenizer = tokenizer_in(processor)
        self.pad = getattr(self.tokenizer, "pad_token_id", None)
        self.longest = longest_input(self.model, self.tokenizer, _NO_LIMIT if max_length is None else max_length)
        self.segments: list[list[int | None]] | None = None
        self.typed: list[dict[int, str]] | None = None
        self.written: list[str] = []
        self.is_text = False
        self.seconds: list[float] = []  # of each clip
        self.span = 0.0  # the seconds that the model's positions cover, with any padding
        self.notes: list[str] = []

    def read(self, inputs: object, pair: Texts) -> Batch:
        items: list[Any] = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        reads = getattr(network_of(self.model), "main_input_name", None)
        if inputs is None or not items:
            raise ValueError("give the model something to read: view(model, text), or view(model, batch)")
        if hasattr(inputs, "convert_ids_to_tokens"):
            raise TypeError("the text comes second: view(model, text, tokenizer=tokenizer)")
        medium = medium_of(self.model)
        if medium in (None, "text") and all(isinstance(item, str) for item in items):
            if reads not in (None, "input_ids"):
                raise ValueError(f"{type(self.model).__name__} reads {reads}, not text: give a batch")
            return self._tokenised(items, pair)
        if pair is not None:
            raise ValueError("pair goes with a text. For a batch, give both sentences to the tokenizer")
        if medium not in (None, "text") and all(isinstance(item, str | bytes | os.PathLike) for item in items):
            return self._decoded([item if isinstance(item, bytes) else self._file(item) for item in items])
        if all(hasattr(item, "convert") for item in items):  # PIL images
            if self.processor is None or medium != "images":
                raise ValueError(
                    "an image needs a vision model and its image processor: save that in the model's folder, or in "
                    "Python pass it as tokenizer="
                )
            return self._decoded(items)
        if reads and isinstance(inputs, Tensor):
            inputs = {reads: inputs[None] if inputs.ndim == 1 else inputs}
        if not isinstance(inputs, Mapping):
            if not any(isinstance(item, Tensor) for item in items):
                raise TypeError(
                    "a model's inputs are a text, a list of texts, an image, a dict of keyword arguments, a tensor "
                    f"or a tuple of arguments, not {inputs!r:.60}"
                )
            return by_position(*items)
        if reads and reads in inputs and not isinstance(inputs[reads], Tensor):
            raise TypeError(f'{reads} must be a tensor: call the tokenizer with return_tensors="pt"')
        return dict(inputs)

    def _file(self, name: PathLike) -> Path:
        if not os.path.isfile(path := os.path.expanduser(name)):  # noqa: PTH111, PTH113 (a text may be too long for Path)
            takes = f"{type(self.model).__name__} takes {medium_of(self.model)}, not text"
            raise ValueError(f"{takes}, and there is no file {path[:200]!r}: give a file's path")
        return Path(path)

    def _decoded(self, files: list[Any]) -> Batch:
        reader = FileReader(self.model, self.processor)
        found = list(map(reader, files))
        pieces = [Piece(each.inputs, 1) for each in found]
        if len({piece.form for piece in pieces}) > 1:
            raise ValueError("these files differ in length or shape, and padding would change them: view each alone")
        if any(each.is_cut for each in found):
            self.notes.append(f"the sound was cut to {reader.window:g} seconds")
        if reader.medium == "sound":
            self.seconds = [each.seconds for each in found]
            self.span = getattr(reader.extractor, "chunk_length", None) or self.seconds[0]
        return stack(pieces)

    def frames(self, length: int) -> Sequences:
        """The clips' positions, by their times. Those of the silence that fills the model's window are left out."""
        step = self.span / length
        keep = np.arange(length) < np.array([math.ceil(each / step) for each in self.seconds])[:, None]
        if not keep.all():
            self.notes.append(
                f"the silence that pads a clip to {self.span:g} seconds is not shown, though heads see it"
            )
        return Sequences([[f"{place * step:.2f}s" for place in range(length)]] * len(keep), keep, byte_level=False)

    def _tokenised(self, texts: list[str], pair: Texts) -> Batch:
        self.is_text = True
        tokenizer = check_tokenizer(self.model, self.processor)
        pairs = [None] * len(texts) if pair is None else [pair] if isinstance(pair, str) else list(pair)
        if len(pairs) != len(texts):
            raise ValueError(f"there are {len(texts)} texts and {len(pairs)} second sentences: give one for each")
        if self.longest <= tokenizer.num_special_tokens_to_add(pair is not None):
            raise ValueError(f"a max_length of {self.longest} leaves no room for text: raise it")
        if any(not text.strip() for text in texts):
            raise ValueError("a text is empty: give the model something to read")
        texts = [prompt_of(self.model) + text for text in texts]
        encodings, cuts = zip(
            *(encode(tokenizer, self.longest, *both) for both in zip(texts, pairs, strict=True)), strict=True
        )
        if any(cuts):
            which = f"{sum(cuts)} of {len(texts)} texts were" if len(texts) > 1 else "the text was"
            self.notes.append(f"{which} truncated to {self.longest:,} tokens")
        batch = padded(encodings, self.pad)
        if all(encoding.encodings for encoding in encodings):
            width = batch["input_ids"].shape[1]
            self.segments = [(encoding.sequence_ids() + [None] * width)[:width] for encoding in encodings]
            self.typed = [_unknown(*each, tokenizer.unk_token_id) for each in zip(encodings, texts, pairs, strict=True)]
        return batch

    def decoder_inputs(self, batch: Batch, target: Texts) -> Batch:
        """The decoder reads `target`; else the batch's labels; else what it writes itself; else the source."""
        model, start = self.model, decoder_start(self.model)
        if target is not None:
            if self.tokenizer is None:
                raise ValueError("target needs a tokenizer: pass tokenizer=")
            texts = [target] if isinstance(target, str) else list(target)
            rows = self.tokenizer(text_target=texts, truncation=True, max_length=self.longest)["input_ids"]
        elif model.can_generate() and "labels" in batch:
            rows = [[id_ for id_ in row if id_ >= 0] for row in batch["labels"].tolist()]
        elif model.can_generate():
            rows = self.runner.written(batch, _MOST_WRITTEN)
            self.notes.append("the decoder reads its own output")
            if self.tokenizer is not None:
                self.written = [f'"{text}"' for text in self.tokenizer.batch_decode(rows, skip_special_tokens=True)]
        elif "input_ids" in batch:
            keep = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
            rows = [row[kept != 0].tolist()[:-1] for row, kept in zip(batch["input_ids"], keep, strict=True)]
        else:
            raise ValueError(f"{type(model).__name__} needs something for its decoder to read: pass target=")
        samples = len(main_input(batch))
        if len(rows) != samples:
            raise ValueError(f"there are {samples} inputs and {len(rows)} targets: give one for each")
        rows = [{"input_ids": row if row[:1] == [start] else [start, *row]} for row in rows]
        return {f"decoder_{name}": value for name, value in self.runner.placed(padded(rows, self.pad)).items()}

    def images(self, batch: Batch) -> Sequences:
        """The images as the model saw them, cropped and resized."""
        pixels = batch.get("pixel_values")
        config = getattr(
            self.runner.config, "vision_config", getattr(self.runner.config, "encoder", self.runner.config)
        )
        is_shuffled = hasattr(config, "mask_ratio")  # a masked autoencoder takes its patches in a random order
        if pixels is None or pixels.ndim != 4 or pixels.shape[1] not in (1, 3) or is_shuffled:
            return Sequences()
        pixels, grid = to_numpy(pixels).transpose(0, 2, 3, 1), None
        if isinstance(side := getattr(config, "patch_size", None), int):
            grid = pixels.shape[1] // side, pixels.shape[2] // side
            pixels = pixels[:, : grid[0] * side, : grid[1] * side]  # the model never reads what is left over
        settings: Any = getattr(self.processor, "image_processor", self.processor)
        if getattr(settings, "do_normalize", False):
            pixels = (np.clip(pixels * settings.image_std + settings.image_mean, 0, 1) * 255).round().astype(np.uint8)
        return Sequences(images=read_images(pixels), grid=grid)


def _unknown(encoding: Any, text: str, pair: str | None, unknown_id: int | None) -> dict[int, str]:
    """What was typed at each position that became the unknown token."""
    found = encoding.encodings[0]
    return {
        position: (text, pair or "")[side][start:stop]
        for position, (id_, side, (start, stop)) in enumerate(
            zip(found.ids, found.sequence_ids, found.offsets, strict=True)
        )
        if id_ == unknown_id and side is not None
    }
