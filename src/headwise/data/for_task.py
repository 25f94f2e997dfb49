"""A data file as the batches that one kind of text model takes."""

import sys
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from headwise.data.batches import Batcher, Batches, LabelKind, check_tokenizer, make_batches, make_windows
from headwise.data.batching import IGNORED
from headwise.data.examples import Examples
from headwise.data.pairs import embedder_batches, scorer_batches
from headwise.data.questions import question_batches
from headwise.models.adapters.sentence import is_pipeline, network_of
from headwise.models.adapters.tokens import longest_input
from headwise.models.tasks import task_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers import PreTrainedTokenizerBase as Tokenizer

_WINDOW, _QUESTION_WINDOW = 256, 384
_TOKEN_CHARACTERS = 4  # about
_MASKED_ONE_IN = 7  # about the 15% of BERT's training
_LABEL_KINDS: dict[str, LabelKind] = {
    "sequence-classification": "class",
    "token-classification": "token",
    "seq2seq": "target",
}


def task_batches(
    model: "PreTrainedModel",
    tokenizer: "Tokenizer",
    examples: Examples,
    *,
    limit: int,
    tokens: int,
    labels: bool = True,
    max_length: int | None = None,
    batch_size: int | None = None,
) -> Batches:
    """At most `limit` examples; or, where a language model reads running text, windows that hold about `tokens`."""
    task, config = task_of(model), model.config
    if network_of(model).main_input_name != "input_ids" or task == "other":
        raise ValueError(
            f"this command reads text, and cannot feed {type(model).__name__}: make batches in Python, and call "
            "headwise.score_heads or headwise.prune"
        )
    if task == "embedding" and config.is_encoder_decoder:
        raise ValueError(f"{type(model).__name__} predicts nothing: give a model with a task head, or an encoder")
    check_tokenizer(model, tokenizer)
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
    classes = getattr(model if is_pipeline(model) else config, "num_labels", None) or 0
    if task == "embedding" and has_pairs:
        return embedder_batches(examples, batcher, limit)
    if task == "question-answering" and has_pairs and tokenizer.is_fast:
        return question_batches(examples, batcher, limit, labels=labels)
    if task == "sequence-classification" and classes == 1 and labels:
        return scorer_batches(examples, batcher, limit)
    has_classes = classes > 1 and getattr(config, "problem_type", None) in (None, "single_label_classification")
    kind = _LABEL_KINDS.get(task) if task == "seq2seq" or (labels and has_classes) else None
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
