"""Sound and image files as a model's keyword arguments."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor

from headwise.data.batches import LONGEST_TOKEN, Batches, Processor, class_of, tokenizer_in
from headwise.data.batching import SOURCES, Batch, Piece, Source, batched
from headwise.data.examples import Example, Examples, joined, spread
from headwise.data.labels import LabelIds
from headwise.data.media import File, as_seen, check_file, read_image, read_sound
from headwise.models.adapters.writing import longest_output, transcript_encoder
from headwise.models.tasks import SPEECH_TASKS, medium_of, predicts_one_class, task_of

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedModel

MOST_BYTES = 8 << 30  # of the inputs that are held
_MOST_OPENED = 10_000  # files, beside those that are used
_WINDOW = 30  # seconds, for a model that states none
_TRANSCRIPT_TOKENS = 512


class Features(NamedTuple):
    """Of one file."""

    inputs: dict[str, Tensor]
    seconds: float = 0.0
    is_cut: bool = False


class FileReader:
    """Decodes files, and gives them to the model's own processor."""

    def __init__(self, model: "PreTrainedModel", processor: Processor | None) -> None:
        self.medium = medium_of(model)
        part = "image_processor" if self.medium == "images" else "feature_extractor"
        self.extractor: Any = getattr(processor, part, processor)
        if self.extractor is None or tokenizer_in(self.extractor) is not None:
            raise ValueError(
                f"{type(model).__name__} came with no {part.replace('_', ' ')}: save its processor in the same folder, "
                "or in Python pass it as tokenizer="
            )
        self.window: float = getattr(self.extractor, "chunk_length", None) or _WINDOW

    def __call__(self, file: "File | Image") -> Features:
        if self.medium == "images":
            image = read_image(file) if isinstance(file, File) else as_seen(file)
            return Features(dict(self.extractor(images=[image], return_tensors="pt")))
        assert isinstance(file, File)
        rate = self.extractor.sampling_rate
        samples, is_cut = read_sound(file, rate, self.window)
        inputs = self.extractor([samples], sampling_rate=rate, return_tensors="pt")
        return Features(dict(inputs), len(samples) / rate, is_cut)

    def of_example(self, examples: Examples, example: Example) -> Features:
        file = examples.file_of(example)
        with examples.blaming(example.line):
            return self(file)


def file_batches(
    model: "PreTrainedModel", processor: Processor | None, examples: Examples, limit: int, size: int, *, labels: bool
) -> Batches:
    """At most `limit` files, spread through the list. Clips of unlike lengths go alone: padding would change them.

    A transcript is always used, since a decoder needs something to read. Classes are used only with `labels`.
    """
    reader, speaks = FileReader(model, processor), task_of(model) in SPEECH_TASKS
    is_labelled = examples.has_labels and (speaks or (labels and predicts_one_class(model)))
    classes = cast("dict[str, int]", model.config.label2id or {})
    ids = LabelIds(classes, examples.label_names) if is_labelled and not speaks else None
    _check_files(examples, ids)
    count, cut, untranscribed = min(limit, len(examples)), 0, 0
    transcribed = _transcriber(model, processor, examples, reader) if is_labelled and speaks else None

    def pieces() -> Iterator[Piece]:
        nonlocal cut, untranscribed
        for example in spread(examples, len(examples), limit):
            batch, _, is_cut = reader.of_example(examples, example)
            if (held := count * sum(each.nbytes for each in batch.values())) > MOST_BYTES:
                fewer = f"use at most {count * MOST_BYTES // held:,}"
                raise ValueError(f"{count:,} files would be past the limit of {MOST_BYTES >> 30} GB as inputs: {fewer}")
            cut += is_cut
            if transcribed is None:
                yield Piece(batch if ids is None else batch | {"labels": torch.tensor([class_of(example, ids)])}, 1)
            elif not example.label:
                untranscribed += not is_cut
            elif not is_cut:  # or its transcript would hold words that the model never hears
                yield transcribed(batch, joined(example.label))

    batches: list[Batch] = []
    stream, used = pieces(), 0
    while some := list(islice(stream, size)):  # a few at a time, so that the inputs are never held twice
        batches += batched(some, examples=size)
        used += len(some)
    if not used:
        raise ValueError(
            f"every clip of {examples.path} that has a transcript is longer than {reader.window:g} seconds: split "
            "them, or pass --label none to use their beginnings"
        )
    fate = "cut to" if transcribed is None else "left out because they are longer than"
    counts = {f"clips {fate} {reader.window:g} seconds": cut, "clips left out for want of a transcript": untranscribed}
    notes = [f"{what}: {number:,}" for what, number in counts.items() if number]
    return Batches(batches, used, [*examples.notes(limit, with_label=is_labelled), *notes])


def _check_files(examples: Examples, ids: LabelIds | None) -> None:
    """Every row, so that a mistake is found whichever rows are drawn."""
    opened = set(spread(range(len(examples)), len(examples), _MOST_OPENED))
    for place, example in enumerate(examples):
        file = examples.file_of(example)
        with examples.blaming(example.line):
            if place in opened:
                check_file(file, examples.medium or "sound")
            if ids is not None:
                class_of(example, ids)


def _transcriber(
    model: "PreTrainedModel", processor: Processor | None, examples: Examples, reader: FileReader
) -> Callable[[Batch, str], Piece]:
    """Gives a clip its transcript."""
    if (tokenizer := tokenizer_in(processor)) is None:
        raise ValueError(
            "transcripts need the model's tokenizer: save its processor in its folder, or pass --label none"
        )
    if not model.config.is_encoder_decoder:
        return lambda batch, text: Piece(batch | {SOURCES: [Source(reference=text)]}, 1)
    wordiest = max(examples, key=lambda example: len(example.label or ""))  # its language is the surest
    clip = reader.of_example(examples, wordiest).inputs
    encode, most = transcript_encoder(model, tokenizer, clip), longest_output(model, _TRANSCRIPT_TOKENS)

    def transcribed(batch: Batch, text: str) -> Piece:
        labels = torch.tensor([encode(text[: most * LONGEST_TOKEN])[:most]])
        return Piece(batch | {"labels": labels, SOURCES: [Source(reference=text)]}, 1, ragged=("labels",))

    return transcribed
