"""What a model is timed on: the user's examples, or made-up inputs."""

import sys
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from headwise.bench import limits
from headwise.bench.quality import Quality
from headwise.bench.sample_inputs import sample_inputs
from headwise.data.batches import Processor, tokenizer_in
from headwise.data.batching import Batch, batched, piece_of
from headwise.data.examples import Examples
from headwise.data.for_task import CLIP_COST, examples_for, task_batches
from headwise.data.samples import PASSAGES
from headwise.models.adapters.sentence import SETTINGS, network_of
from headwise.models.adapters.tokens import longest_input
from headwise.models.tasks import task_of
from headwise.running.inputs import main_input

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin
    from transformers import PreTrainedTokenizerBase as Tokenizer

_LIGHT_TASKS = ("embedding", "sequence-classification", "token-classification", "image-classification")
_VOCABULARY_TASKS = ("causal-lm", "masked-lm", "seq2seq")
_UNITS = {"text": "text", "images": "image", "sound": "clip"}
_LENGTH = 512
# Enough for a pass of a second or so.
_TEXTS = 64
_TOKENS = 2048
_IMAGES = 16
_RUNNING_TOKENS = 1024
_PASSAGES_AT_ONCE = 4


class MadeUp(NamedTuple):
    """Sample text with no padding, or noise."""

    batches: list[Batch]
    description: str
    quality: Quality | None
    unit: str = "text"


def made_up(
    served: "PreTrainedModel",
    processor: "Tokenizer | ProcessorMixin | None",
    batch: int | None,
    length: int | None,
    seconds: float | None,
) -> MadeUp:
    model = network_of(served)
    batch = batch or (8 if task_of(model) in _LIGHT_TASKS else 1)
    limits.check_size(batch * (seconds or 0), limits.BATCH_SECONDS, "seconds of sound")
    if model.main_input_name == "input_ids":
        _check_texts(model, batch, longest_input(model, most=length or _LENGTH))
    inputs, description = sample_inputs(model, processor, batch, length, seconds)
    tokenizer = tokenizer_in(processor)
    if tokenizer is None or task_of(served) != "causal-lm":
        return MadeUp([inputs], description, None)
    passages = tokenizer(list(PASSAGES), truncation=True, max_length=longest_input(model, most=_LENGTH))["input_ids"]
    batches = batched((piece_of({"input_ids": ids}) for ids in passages), examples=_PASSAGES_AT_ONCE)
    return MadeUp([inputs], description, Quality(served, batches))


def generates(model: "PreTrainedModel") -> bool:
    """A pipeline around a decoder embeds or ranks."""
    return task_of(model) in ("causal-lm", "seq2seq", "speech-seq2seq")


class OwnData:
    """Examples from all through a file or a folder, batched by length as a careful server would."""

    def __init__(
        self,
        model: "PreTrainedModel",
        processor: Processor | None,
        examples: Examples,
        batch: int | None,
        length: int | None,
        limit: int | None,
    ) -> None:
        examples = examples_for(model, examples)
        size = batch or (1 if task_of(model) not in _LIGHT_TASKS else 32 if examples.medium == "text" else 8)
        read = partial(task_batches, model, processor, examples, labels=False, max_length=length, batch_size=size)
        if limit is None:
            made = read(limit=_TEXTS, tokens=_RUNNING_TOKENS, images=max(_IMAGES, (batch or 0) * CLIP_COST))
        else:
            made = read(limit=limit, tokens=sys.maxsize)
        padding = ""
        if examples.medium == "text":
            if limit is None and (tokens := _real_tokens(made.batches)) > _TOKENS:
                made = read(limit=max(batch or 1, made.examples * _TOKENS // tokens), tokens=_RUNNING_TOKENS)
            for each in made:
                _check_texts(model, *each["input_ids"].shape)
            tokens, slots = _real_tokens(made.batches), sum(each["input_ids"].numel() for each in made)
            padding = f", {tokens:,} tokens, {1 - tokens / slots:.0%} padding"

        self.notes, self.unit = made.notes, _UNITS[examples.medium or "text"]
        self.quality = Quality(model, made, tokenizer_in(processor))
        calls = self.quality.calls
        self.batches = [{name: value for name, value in call.items() if name not in SETTINGS} for call in calls]
        count, largest = made.examples, max(len(main_input(each)) for each in made)
        where = (
            f"{examples.path.resolve().name if examples.path.is_dir() else examples.path.name} in batches of {largest}"
        )
        self.description = f"{count:,} {self.unit}{'s' * (count > 1)} of {where}{padding}"


def _real_tokens(batches: list[Batch]) -> int:
    return sum(int(batch["attention_mask"].sum()) for batch in batches)


def _check_texts(model: "PreTrainedModel", batch: int, length: int) -> None:
    config = model.config.get_text_config()
    limits.check_size(batch * length, limits.BATCH_TOKENS, "tokens")
    if task_of(model) in _VOCABULARY_TASKS:
        limits.check_size(batch * length * config.vocab_size, limits.TENSOR_VALUES, "logits")
    if not hasattr(config, "max_position_embeddings"):  # positions are then a bias on every score, as in T5
        heads = getattr(config, "num_attention_heads", 1)
        limits.check_size(batch * heads * length**2, limits.TENSOR_VALUES, "attention scores")
