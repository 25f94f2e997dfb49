"""Run a model once, and keep what a view needs."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from torch import Tensor, nn

from headwise.analysis.recording import record, watching, without_task_head
from headwise.analysis.roles.find import find_roles
from headwise.analysis.roles.result import Roles
from headwise.analysis.roles.tallies import key_positions
from headwise.checkpoints.loading import load_processor
from headwise.data.batches import Processor
from headwise.data.batching import Batch
from headwise.models.adapters.sentence import network_of
from headwise.models.heads import removed_heads
from headwise.models.names import Head, Heads, is_vision_stack, stack_kind
from headwise.models.short_heads import whole_cache_heads
from headwise.models.structure import Site
from headwise.nn.observers import Pass
from headwise.running.inputs import main_input
from headwise.running.runner import DECODER_INPUTS, Runner, measuring
from headwise.viewer.arrays import to_numpy
from headwise.viewer.axes import Sequences, sequences_of
from headwise.viewer.feeding import Inputs, Texts
from headwise.viewer.prediction import question_for
from headwise.viewer.scene import MOST_WEIGHTS, check_size, removed_among, shown_heads

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Recording(NamedTuple):
    maps: dict[Head, Tensor]
    source: Sequences
    target: Sequences | None
    vision: Sequences | None  # where the model has a tower for images beside one for text
    roles: Roles | None
    notes: list[str]
    predictions: list[str]
    removed: list[Head]  # of those asked for
    whole_cache: list[Head]  # if others are short


@measuring()
def run_model(
    model: nn.Module,
    inputs: object,
    *,
    tokenizer: Processor | None,
    pair: Texts,
    target: Texts,
    heads: Heads | None,
    max_length: int | None,
    with_roles: bool,
) -> Recording:
    runner = Runner(model)
    model, every = runner.model, runner.structure.heads
    chosen = shown_heads(every, heads)
    if target is not None and not runner.has_decoder:
        raise ValueError(f"target is the decoder's text, and {type(model).__name__} is not an encoder-decoder model")
    if tokenizer is None and hasattr(network_of(model), "name_or_path"):
        tokenizer = _saved_processor(model, is_needed=not isinstance(inputs, Mapping | Tensor))
    reader = Inputs(runner, tokenizer, max_length)
    batch = runner.placed(reader.read(inputs, pair))

    frames = getattr(runner.config, "max_source_positions", 0) if reader.seconds else 0  # whatever the clip's length
    listeners = [head for head in chosen if head.stack == "encoder"]
    if heads is None and len(reader.seconds) * len(listeners) * frames**2 > MOST_WEIGHTS / 2:
        chosen = [head for head in chosen if head.stack != "encoder"]
        reader.notes.append('the encoder\'s heads are too large to show at once: choose some, such as "encoder.0.*"')
    watch = _LayerWatcher(chosen, runner.prompt_length, "input_ids" in batch)
    if isinstance(batch.get("input_ids"), Tensor):
        watch.expect_text(batch["input_ids"].shape)
    with watching(model, runner.sites_of(chosen), watch.see):
        if runner.has_decoder and not DECODER_INPUTS & batch.keys():
            batch |= reader.decoder_inputs(batch, target)
            batch.pop("labels", None)
        elif target is not None:
            raise ValueError("the inputs already hold decoder_input_ids: leave target out")
        question = question_for(runner, batch, reader.tokenizer)
        with record(model, chosen) as recorded, nullcontext() if question else without_task_head(model, runner.sites):
            given = runner.of_text(batch) if reader.is_text else batch
            output = runner.run(given | question.arguments) if question else runner.run(given, with_labels=True)
    predictions = [question.read(output, n) for n in range(len(main_input(batch)))] if question else reader.written
    maps = {head: recorded[head] for head in chosen if head in recorded}
    if not maps:
        raise ValueError("none of the chosen heads ran on these inputs: choose others")

    # A tokenizer's output knows its own tokens, but a learnt prompt may have had the padding moved.
    as_given = isinstance(inputs, Mapping) and hasattr(inputs, "encodings") and not runner.prompt_length
    source = sequences_of(cast("Batch", inputs) if as_given else batch, reader.tokenizer)
    source = replace(source, segments=reader.segments or source.segments, typed=reader.typed)
    vision = reader.images(batch)
    if "input_ids" not in batch:
        source = replace(source, images=vision.images, grid=vision.grid)
    lengths = {shape[2] for head, shape in watch.shapes.items() if stack_kind(head.stack) != "decoder"}
    if reader.seconds and len(lengths) == 1 and not hasattr(runner.config, "frequency_stride"):  # or they are patches
        source = reader.frames(lengths.pop())
    has_towers = "input_ids" in batch and any(is_vision_stack(head.stack) for head in every)
    if has_towers and not vision.fits(
        {shape[2] for head, shape in watch.shapes.items() if is_vision_stack(head.stack)}
    ):
        vision = Sequences()
    decoder = None
    if any(stack_kind(head.stack) in ("decoder", "cross") for head in every):
        decoder = watch.fitted(sequences_of(batch, reader.tokenizer, "decoder_"), is_decoder=True)
    roles = None
    if with_roles and reader.tokenizer is not None and "input_ids" in batch and "pixel_values" not in batch:
        try:
            roles = find_roles(model, tokenizer=reader.tokenizer, heads=chosen)
        except (ValueError, TypeError) as error:  # a model that gives NaN must still be viewable
            reader.notes.append(f"roles come from this input alone, as find_roles stopped: {error}")
    source = watch.fitted(source, is_decoder=False)
    removed = removed_among(every, removed_heads(runner.structure.sites), heads)
    marked = removed, whole_cache_heads(runner.sites)
    return Recording(maps, source, decoder, vision if has_towers else None, roles, reader.notes, predictions, *marked)


def _saved_processor(model: nn.Module, is_needed: bool) -> Processor | None:
    """The tokenizer or processor saved with the model. Tensors need none: their tokens are shown as numbers."""
    try:
        return cast("Processor | None", load_processor(cast("PreTrainedModel", model)))
    except (OSError, ValueError, ImportError):
        if is_needed:
            raise
        return None


class _LayerWatcher:
    """Sees each layer before its maps are made, and so refuses too large a view in the first one."""

    def __init__(self, chosen: list[Head], prompt_length: int, has_text: bool) -> None:
        self.chosen, self.prompt_length, self.has_text = chosen, prompt_length, has_text
        self.shapes: dict[Head, tuple[int, ...]] = {}
        self.real_keys: dict[Head, np.ndarray] = {}

    def expect_text(self, shape: tuple[int, ...]) -> None:
        maps = (math.prod(shape[:-1]), shape[-1], shape[-1])
        check_size({head: maps for head in self.chosen if head.stack in ("", "encoder")})

    def see(self, site: Site, seen: Pass) -> None:
        stack = [head for head in self.chosen if head.stack == site.stack]
        shape = (math.prod(seen.q.shape[:-3]), seen.q.shape[-2], seen.k.shape[-2])
        self.shapes |= {head: shape for head in stack if head.layer >= site.layer}
        check_size(self.shapes)
        if site.layer == stack[0].layer and not (self.has_text and is_vision_stack(site.stack)):
            self.real_keys[stack[0]] = to_numpy(key_positions(seen) >= 0)

    def fitted(self, sequences: Sequences, *, is_decoder: bool) -> Sequences:
        """`sequences`, matched to the keys that the layers really had: a model may pool its inputs, or add to them."""
        found = [real for head, real in self.real_keys.items() if (stack_kind(head.stack) == "decoder") == is_decoder]
        if not found:
            return sequences
        lengths = {real.shape[1] for real in found}
        guesses = (sequences, sequences.after_prompt(self.prompt_length), Sequences())
        sequences = next(guess for guess in guesses if guess.fits(lengths))
        # With no attention_mask, as for audio and plain torch models, the layers' own masks tell the padding.
        if sequences.keep is None and all(np.array_equal(real, found[0]) for real in found) and not found[0].all():
            return replace(sequences, keep=found[0])
        return sequences
