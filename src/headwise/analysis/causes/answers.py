"""Trace prompts given as text: which token or class an answer means, and where the model gives it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from headwise.analysis.causes.positions import check_lined_up
from headwise.analysis.causes.trace import Trace, Tracer
from headwise.data.batches import check_tokenizer, encode
from headwise.data.batching import padded
from headwise.data.prompts import Prompts
from headwise.models.adapters.sentence import is_pipeline
from headwise.models.adapters.tokens import decoder_start, longest_input
from headwise.running.runner import Runner

if TYPE_CHECKING:
    from transformers import BatchEncoding
    from transformers import PreTrainedTokenizerBase as Tokenizer

_BATCH_TOKENS = 512
_TASKS = ("causal-lm", "masked-lm", "seq2seq", "sequence-classification")

_WORD_END = re.compile(r"""(?:[^\W_]|[,.:;!?)\]”]|\S")$""")


class Case(NamedTuple):
    clean: "BatchEncoding"
    corrupt: "BatchEncoding"
    position: int | None  # of the logits that answer. A classifier has none.
    answers: list[int]  # the answer, and what it is held against


class CaseReader:
    """Turns prompts into cases. Unless `exact`, an answer that lacks its leading space gets one, with a note."""

    def __init__(self, runner: Runner, tokenizer: "Tokenizer", *, exact: bool) -> None:
        if runner.task not in _TASKS or is_pipeline(runner.model):
            raise ValueError(
                f"trace needs a language model or a text classifier, and this is {type(runner.model).__name__}: in "
                "Python, give headwise.trace_heads a metric of your own"
            )
        self.runner, self.tokenizer, self.exact = runner, check_tokenizer(runner.model, tokenizer), exact
        self.longest = longest_input(runner.model, tokenizer)
        self.notes: list[str] = []

    def case(self, prompts: Prompts) -> Case:
        try:
            clean, corrupt = self._encoded(prompts.clean), self._encoded(prompts.corrupt)
            if clean["input_ids"] == corrupt["input_ids"]:
                raise ValueError("clean and corrupt have the same tokens, so no head can matter: change a word in one")
            check_lined_up(padded([clean]), padded([corrupt]), given=(clean, corrupt))
            answers = [self._number(prompts.clean, each) for each in (prompts.answer, prompts.against) if each]
            if len(set(answers)) < len(answers):
                raise ValueError("answer and against are the same token, so their difference is always 0")
            return Case(clean, corrupt, self._position(clean, corrupt), answers)
        except ValueError as error:
            raise ValueError(f"{prompts.where}{error}") from None

    def _encoded(self, text: str) -> "BatchEncoding":
        if not text.strip():
            raise ValueError("a prompt is empty: give the model something to read")
        encoding, was_cut = encode(self.tokenizer, self.longest, text, None)
        if was_cut:
            raise ValueError(f"a prompt has more than the {self.longest:,} tokens that can be traced: shorten it")
        return encoding

    def _position(self, clean: "BatchEncoding", corrupt: "BatchEncoding") -> int | None:
        if self.runner.task != "masked-lm":
            return None if self.runner.task == "sequence-classification" else -1
        mask = self.tokenizer.mask_token_id
        places = [[at for at, id_ in enumerate(each["input_ids"]) if id_ == mask] for each in (clean, corrupt)]
        if len(places[0]) != 1 or places[0] != places[1]:
            raise ValueError(f"both prompts need one {self.tokenizer.mask_token}, at the same place, for the answer")
        return places[0][0]

    def _number(self, prompt: str, answer: str) -> int:
        if self.runner.task == "sequence-classification":
            names = {number: str(name) for number, name in self.runner.model.config.id2label.items()}
            for spell in (names.__getitem__, lambda number: names[number].casefold(), str):
                if found := [each for each in names if spell(each) in (answer.strip(), answer.strip().casefold())]:
                    return found[0]
            raise ValueError(f"there is no class {answer!r}: the model has {', '.join(list(names.values())[:20])}")
        ids = partial(self.tokenizer.encode, add_special_tokens=False)
        before = prompt.partition(str(self.tokenizer.mask_token))[0] if self.runner.task == "masked-lm" else prompt
        follows_word = before.endswith(" ") if self.runner.task == "masked-lm" else bool(_WORD_END.search(before))
        follows_word &= not (before[-1:] + answer[0]).isdecimal()  # the answer goes on with a number
        is_word = answer[0].isalnum() and follows_word and not (self.exact or self.runner.writes)
        if is_word and len(ids(" " + answer)) == 1 and ids(" " + answer) != ids(answer):
            note = f"{answer!r} lacks the leading space that this model gives a word, so {' ' + answer!r} is traced"
            self.notes = self.notes or [f"{note}; --exact takes answers as they are"]
            answer = " " + answer
        found = ids(answer)
        bare = ids(answer.lstrip())
        if len(found) > 1 and len(bare) == 1 and str(self.tokenizer.decode(bare * 2)).endswith(answer):
            found = bare  # SentencePiece adds the space itself
        if len(found) > 1:
            found = min(found, ids(" " + answer), key=len) if is_word else found
            pieces = [self.tokenizer.decode([id_]) for id_ in found[:8]]
            raise ValueError(
                f"the answer {answer!r} is {len(found)} tokens, {', '.join(map(repr, pieces))}, and one logit is "
                f"traced: give the first, {pieces[0]!r}, or a word that is one token"
            )
        if not found or (found[0] == self.tokenizer.unk_token_id and answer != self.tokenizer.unk_token):
            raise ValueError(f"the model has no token for the answer {answer!r}: choose another")
        return found[0]


def trace_cases(tracer: Tracer, cases: Sequence[Case]) -> Trace:
    """The mean over the cases. Only those of one length share a batch, so there is no padding."""
    alike: dict[tuple[int, int | None], list[Case]] = defaultdict(list)
    for case in cases:
        alike[len(case.clean["input_ids"]), case.position].append(case)
    traces: list[tuple[float, Trace]] = []
    for (length, position), group in alike.items():
        size = max(1, _BATCH_TOKENS // length)
        for part in (group[start : start + size] for start in range(0, len(group), size)):
            clean, corrupt = padded(each.clean for each in part), padded(each.corrupt for each in part)
            if tracer.runner.writes:  # an encoder-decoder's answer is the first token that it writes
                start = torch.full((len(part), 1), decoder_start(tracer.runner.model))
                clean["decoder_input_ids"] = corrupt["decoder_input_ids"] = start
            metric = partial(_logits, position, torch.tensor([each.answers for each in part]))
            traces.append((len(part) / len(cases), tracer.trace(clean, corrupt, metric, None)))
    return Trace(
        {head: sum(share * trace.effects[head] for share, trace in traces) for head in tracer.heads},
        sum(share * trace.clean for share, trace in traces),
        sum(share * trace.corrupt for share, trace in traces),
    )


def _logits(position: int | None, answers: Tensor, output: Any) -> Tensor:
    logits = output.logits if position is None else output.logits[:, position]
    chosen = logits.float().gather(1, answers.to(logits.device))
    return chosen[:, 0] - chosen[:, 1:].sum(1)
