"""What the model made of each sample, in a line of words."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from headwise.data.batching import Batch
from headwise.models.adapters.sentence import is_pipeline, network_of
from headwise.running.runner import Runner
from headwise.running.spans import entities
from headwise.viewer.tokens import is_byte_level, labels_of, tokens_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_CHOICES = 3
_MOST_PARTS = 8  # masks or entities
_LONGEST_ANSWER = 30  # tokens


class Question(NamedTuple):
    arguments: Batch  # to add to the batch
    read: Callable[[Any, int], str]  # from the model's output and a sample's number


def question_for(runner: Runner, batch: Batch, tokenizer: "Tokenizer | None") -> Question | None:
    """None where the model's task head need not run."""
    if not runner.is_transformers or is_pipeline(runner.model):
        return None
    config: Any = runner.config
    if runner.task.endswith("classification") and runner.task != "token-classification":
        if len(batch.get("input_ids", ())) > 1 and getattr(config, "pad_token_id", 0) is None:
            return None  # a decoder's head finds each text's end by that token, and refuses a batch without one
        return Question({}, lambda output, sample: _classes(output.logits[sample].float(), config))
    ids = batch.get("input_ids")
    if tokenizer is None or ids is None or ids.ndim != 2 or runner.prompt_length:
        return None
    real = runner.real_tokens(batch, ids.shape)
    real = torch.ones_like(ids, dtype=torch.bool) if real is None else real

    def token(id_: int) -> str:
        return f'"{labels_of(tokens_of(tokenizer, [id_]), is_byte_level(tokenizer))[0]}"'

    def words(sample: int, start: int, stop: int) -> str:
        return f'"{str(tokenizer.decode(ids[sample, start:stop])).strip()}"'

    def next_token(output: Any, sample: int) -> str:
        return "next token: " + _likeliest(output.logits[sample, which[sample]].float().softmax(-1), token)

    def masks(output: Any, sample: int) -> str:
        rows = output.logits[sample][ids[sample] == tokenizer.mask_token_id][:_MOST_PARTS].float().softmax(-1)
        return "; ".join(f"{tokenizer.mask_token}: {_likeliest(row, token)}" for row in rows)

    def tags(output: Any, sample: int) -> str:
        counted = real[sample] & ~torch.isin(ids[sample], ids.new_tensor(tokenizer.all_special_ids))
        chosen = zip(output.logits[sample].argmax(-1).tolist(), counted.tolist(), strict=True)
        found = sorted(
            entities([config.id2label[tag] if counts else "O" for tag, counts in chosen]), key=lambda e: e[1:]
        )
        return ", ".join(f"{words(sample, first, last + 1)} {kind}" for kind, first, last in found[:_MOST_PARTS])

    def answer(output: Any, sample: int) -> str:
        starts, ends = (
            output[name][sample].masked_fill(~real[sample], -torch.inf) for name in ("start_logits", "end_logits")
        )
        allowed = (
            torch.ones(len(starts), len(ends), dtype=torch.bool, device=starts.device).triu().tril(_LONGEST_ANSWER)
        )
        start, end = divmod(int((starts[:, None] + ends).masked_fill(~allowed, -torch.inf).argmax()), len(ends))
        return f"answer: {words(sample, start, end + 1)}"

    if (
        runner.task == "causal-lm"
        and "logits_to_keep" in inspect.signature(network_of(runner.model).forward).parameters
    ):
        # Logits for every position could be far larger than the maps.
        lasts, which = real.long().cumsum(1).argmax(1).unique(return_inverse=True)
        return Question({"logits_to_keep": lasts}, next_token)
    if runner.task == "masked-lm" and tokenizer.mask_token_id is not None and (ids == tokenizer.mask_token_id).any():
        return Question({}, masks)
    read = {"token-classification": tags, "question-answering": answer}.get(runner.task)
    return None if read is None else Question({}, read)


def _classes(logits: Tensor, config: Any) -> str:
    kind = getattr(config, "problem_type", None)
    if kind == "regression" or logits.numel() == 1:
        return "score: " + ", ".join(f"{value:.4g}" for value in logits.flatten()[:_MOST_PARTS].tolist())
    chances = logits.sigmoid() if kind == "multi_label_classification" else logits.softmax(-1)
    return _likeliest(chances, lambda number: config.id2label.get(number, str(number)))


def _likeliest(chances: Tensor, name: Callable[[int], str]) -> str:
    values, numbers = chances.topk(min(_CHOICES, len(chances)))
    return ", ".join(
        f"{name(number)} {value:.1%}" for value, number in zip(values.tolist(), numbers.tolist(), strict=True)
    )
