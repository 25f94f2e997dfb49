"""A data file as the batches that one kind of model takes."""

import sys
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from headwise.data.batches import Batcher, Batches, LabelKind, Processor, check_tokenizer, make_batches, make_windows
from headwise.data.batching import IGNORED, Source
from headwise.data.examples import Examples
from headwise.data.file_batches import file_batches
from headwise.data.pairs import embedder_batches, scorer_batches
from headwise.data.questions import question_batches
from headwise.data.translations import translation_for
from headwise.models.adapters.sentence import is_pipeline
from headwise.models.adapters.tokens import longest_input
from headwise.models.tasks import SPEECH_TASKS, class_count, medium_of, predicts_one_class, task_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers import PreTrainedTokenizerBase as Tokenizer

_WINDOW, _QUESTION_WINDOW = 256, 384
_TOKEN_CHARACTERS = 4  # about
_MASKED_ONE_IN = 7  # about the 15% of BERT's training
CLIP_COST = 4  # in images, about
_LABEL_KINDS: dict[str, LabelKind] = {
    "sequence-classification": "class",
    "token-classification": "token",
    "seq2seq": "target",
}


def examples_for(model: "PreTrainedModel", examples: Examples) -> Examples:
    """The file as this model reads it: for its texts, or for the sounds or images that it lists."""
    task, medium, name = task_of(model), medium_of(model), type(model).__name__
    has_towers = medium == "text" and task == "embedding" and hasattr(model, "logit_scale")
    if medium is None or task == "other" or has_towers:
        raise ValueError(
            f"a data file cannot feed {name}: make batches in Python, and call headwise.score_heads or headwise.prune"
        )
    if task == "embedding" and model.config.is_encoder_decoder:
        raise ValueError(f"{name} predicts nothing: give a model with a task head, or an encoder")
    return examples if examples.medium == medium else examples.again(medium=medium, transcripts=task in SPEECH_TASKS)


def task_batches(
    model: "PreTrainedModel",
    processor: Processor | None,
    examples: Examples,
    *,
    limit: int,
    tokens: int,
    images: int | None = None,
    labels: bool = True,
    max_length: int | None = None,
    batch_size: int | None = None,
) -> Batches:
    """At most `limit` examples; or, where a language model reads running text, windows that hold about `tokens`.

    Files are large, so they also stop at so many `images`, or a quarter as many clips.
    """
    task, examples = task_of(model), examples_for(model, examples)
    if examples.medium != "text":
        if max_length is not None:
            raise ValueError(f"a length in tokens is for text, and this model takes {examples.medium}: leave it out")
        is_sound = examples.medium == "sound"
        limit = limit if images is None else min(limit, -(-images // (CLIP_COST if is_sound else 1)))
        return file_batches(model, processor, examples, limit, batch_size or (1 if is_sound else 4), labels=labels)
    tokenizer = check_tokenizer(model, processor)
    usual = sys.maxsize if is_pipeline(model) else _QUESTION_WINDOW if task == "question-answering" else 512
    longest = longest_input(model, tokenizer, max_length or usual)
    is_chat, has_template = bool(examples.first.turns), bool(getattr(tokenizer, "chat_template", None))
    if task == "causal-lm" and is_chat and has_template:
        typical = min(longest, examples.characters // (_TOKEN_CHARACTERS * len(examples)) + 1)
        count = min(limit, -(-tokens // typical))
        return make_batches(Batcher(examples, tokenizer, longest, batch_size or 2), count)
    if task == "causal-lm" or (task == "masked-lm" and examples.plain):
        length = min(longest, max_length or _WINDOW)
        count = min(limit, -(-tokens // length))
        made = make_windows(examples, tokenizer, length=length, limit=count, batch_size=batch_size or 2)
    else:
        made = _example_batches(model, Batcher(examples, tokenizer, longest, batch_size or 16, model), limit, labels)
    if is_chat and not has_template:
        made.notes.append("the tokenizer has no chat template, so each chat's messages are joined as plain text")
    if task == "masked-lm":
        for batch in made:
            _hide_tokens(batch, tokenizer)
    return made


def _example_batches(model: "PreTrainedModel", batcher: Batcher, limit: int, labels: bool) -> Batches:
    examples, tokenizer = batcher.examples, batcher.tokenizer
    task, config, has_pairs = task_of(model), model.config, examples.columns.pair is not None
    # A decoder finds each text's last token by the pad token of its config, which the tokenizer may not share.
    pad = getattr(config, "pad_token_id", None)
    if task == "sequence-classification" and (pad is None or pad != tokenizer.pad_token_id):
        batcher.size = 1
    if task == "seq2seq" and len(examples.languages) > 1 and examples.columns.label in (None, *examples.languages):
        batcher.examples, batcher.tokenizer, batcher.prefix, first, notes = translation_for(model, tokenizer, examples)
        made = make_batches(batcher, limit, "target", source=Source(is_translation=True, first_token=first))
        made.notes += notes
        return made
    if task == "embedding" and has_pairs:
        return embedder_batches(examples, batcher, limit)
    if task == "question-answering" and has_pairs and tokenizer.is_fast:
        return question_batches(examples, batcher, limit, labels=labels)
    if task == "sequence-classification" and class_count(model) == 1 and labels:
        return scorer_batches(examples, batcher, limit)
    kind = _LABEL_KINDS.get(task) if task == "seq2seq" or (labels and predicts_one_class(model)) else None
    return make_batches(batcher, limit, kind, cast("dict[str, int] | None", config.label2id))


def _hide_tokens(batch: dict[str, Tensor], tokenizer: "Tokenizer") -> None:
    """Mask evenly spaced tokens, at least one a text. Which ones depends on the text alone."""
    if tokenizer.mask_token_id is None:
        raise ValueError("the tokenizer has no mask token, which a masked language model needs")
    ids = batch["input_ids"]
    words = batch["attention_mask"].bool() & ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids))
    first = (ids * words).sum(1, keepdim=True) % words.sum(1, keepdim=True).clamp(1, _MASKED_ONE_IN)
    hidden = words & ((words.cumsum(1) - 1) % _MASKED_ONE_IN == first)
    batch["labels"] = ids.masked_fill(~hidden, IGNORED)
    batch["input_ids"] = ids.masked_fill(hidden, tokenizer.mask_token_id)
