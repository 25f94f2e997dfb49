"""Choose the inputs for a model, and survey its heads on them."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from headwise.analysis.roles.detectors import COPYING, DELIMITER, POSITIONAL, RETRIEVAL, SEMANTIC, TOPICAL
from headwise.analysis.roles.probes import Prober, Row
from headwise.analysis.roles.result import Roles
from headwise.analysis.roles.survey import Survey
from headwise.checkpoints.loading import load_processor
from headwise.data.batches import check_tokenizer, special_ends, tokenizer_in, truncation_note
from headwise.data.chats import rendered
from headwise.data.examples import Example, Examples, joined, read_examples, spread
from headwise.data.samples import PASSAGES
from headwise.data.treebank import Treebank, read_treebank
from headwise.models.adapters.sentence import is_pipeline, network_of
from headwise.models.adapters.tokens import longest_input, token_embedding
from headwise.models.made_up import required_arguments
from headwise.models.names import Heads, choose_heads
from headwise.running.inputs import AnyBatch, by_position, checked_batches, is_batch
from headwise.running.runner import Runner, measuring
from headwise.support.files import PathLike
from headwise.support.progress import Progress

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

_PASSAGES_MIXED = 4


@measuring()
def find_roles(
    model: nn.Module,
    texts: PathLike | AnyBatch | Iterable[str | Sequence[str] | Example | AnyBatch] | None = None,
    *,
    tokenizer: "Tokenizer | None" = None,
    treebank: PathLike | Treebank | None = None,
    heads: Heads | None = None,
    limit: int | None = 200,
    max_length: int = 512,
    progress: bool = False,
) -> Roles:
    """Score every head in each role, beside what chance would score, and label the heads that clearly beat chance.

    Args:
        texts: a data file; or strings or pairs of strings; or batches as for `score_heads`, which give the
            positional roles alone. The default is built-in English text, or random tokens if there is no tokenizer.
        tokenizer: the default is the one saved with a pretrained model.
        treebank: a CoNLL-U file, for the syntactic roles. All of it is used.
        heads: the heads to report; the default is all.
        limit: the most texts or batches to use, spread through the data; None is all.
        max_length: texts are truncated to this many tokens, or to the model's own limit.
        progress: report on stderr how far a long run has come.
    """
    if limit is not None and limit < 1:
        raise ValueError(f"limit must be at least 1, or None for all; got {limit}")
    if max_length < 8:
        raise ValueError(f"max_length must be at least 8 tokens; got {max_length}")
    runner = Runner(model)
    chosen = choose_heads(runner.structure.heads, heads)
    if not chosen:
        problem = "every head has been removed" if heads is None else "leave `heads` out, or name some"
        raise ValueError(f"there are no heads to examine: {problem}")
    source = _open(texts)
    parsed = read_treebank(treebank) if isinstance(treebank, str | os.PathLike) else treebank
    items, total = _limited(PASSAGES if source is None else source, limit)
    first = next(items, None)
    if first is None:
        raise ValueError("texts is empty: give at least one, or leave it out for the built-in text")
    items, are_batches = chain([first], items), is_batch(first)
    has_texts = source is not None and not are_batches
    prober = None if are_batches and parsed is None else _prober(runner, tokenizer, max_length, has_texts)
    if prober and parsed is not None and not prober.knows_words:
        raise ValueError("a treebank needs a tokenizer that tells where its tokens lie: pass a fast one as tokenizer=")
    run = _Run(Survey(runner, chosen), Progress(progress))
    if prober is None or are_batches:
        run.batches(cast("Iterator[AnyBatch]", items), total)
    elif prober.tokenizer is None:
        run.survey.run_rows(prober.repeats(), POSITIONAL + COPYING)
        run.notes.append("with no tokenizer, the roles come from repeated random tokens alone")
    else:
        run.texts(prober, items, total)
    if prober is not None and not are_batches and (runner.is_decoder or not runner.is_transformers):
        run.survey.run_rows(prober.needles(), [RETRIEVAL])
    if prober is not None and parsed is not None:
        run.sentences(prober, parsed)
    roles = run.survey.roles()
    roles.texts, roles.truncated = run.count, run.truncated
    roles.notes = _source_notes(source, limit, run.count) + run.notes
    return roles


class _Run:
    """The stages of a survey, and what they have to tell the user."""

    def __init__(self, survey: Survey, progress: Progress) -> None:
        self.survey, self.progress = survey, progress
        self.count = self.truncated = 0
        self.notes: list[str] = []

    def batches(self, batches: Iterable[AnyBatch], total: int | None) -> None:
        for batch in self.progress.track(checked_batches(batches), "batch", total):
            self.survey.run_batch(batch)
            self.count += 1

    def texts(self, prober: Prober, texts: Iterable[object], total: int | None) -> None:
        def rows() -> Iterator[Row]:
            passages: list[str] = []
            for item in self.progress.track(texts, "text", total):
                text, pair = _text_and_pair(item, prober.tokenizer)
                row, truncated = prober.text(text, pair)
                self.count, self.truncated = self.count + 1, self.truncated + truncated
                yield row
                # Mixing here, between batches, reads `texts` only once: it may be a generator.
                passages.append(text)
                if len(passages) == _PASSAGES_MIXED:
                    self.survey.run_rows([prober.mixture(passages)], [TOPICAL])
                    passages = []
            if len(passages) > 1:
                self.survey.run_rows([prober.mixture(passages)], [TOPICAL])

        self.survey.run_rows(rows(), (*POSITIONAL, DELIMITER, SEMANTIC))
        self.survey.run_rows(prober.repeats(), COPYING)
        if self.truncated:
            self.notes.append(truncation_note(self.truncated, self.count, prober.max_length))

    def sentences(self, prober: Prober, treebank: Treebank) -> None:
        left_out = 0

        def rows() -> Iterator[Row]:
            nonlocal left_out
            for sentence in self.progress.track(treebank, "treebank sentence"):
                if (row := prober.sentence(sentence, self.survey.relations)) is None:
                    left_out += 1
                else:
                    yield row

        self.survey.run_rows(rows())
        if left_out:
            reason = f"they have no tokens, or over {prober.max_length}"
            self.notes.append(f"{left_out:,} of {len(treebank):,} treebank sentences were left out: {reason}")


def _open(texts: PathLike | Iterable[object] | None) -> Iterable[object] | None:
    if hasattr(texts, "convert_ids_to_tokens"):
        raise TypeError("the texts come second: find_roles(model, texts, tokenizer=tokenizer), or leave them out")
    # Unlike Path.exists, this does not raise on a string too long to be a name.
    if isinstance(texts, str) and not os.path.exists(os.path.expanduser(texts)):  # noqa: PTH110, PTH111
        raise FileNotFoundError(f"there is no file {texts[:80]!r}: check the path, or put a lone text in a list")
    if isinstance(texts, str | os.PathLike):
        return read_examples(texts, label="none")
    return [texts] if isinstance(texts, Mapping | Tensor) else texts


def _limited(items: Iterable[object], limit: int | None) -> tuple[Iterator[object], int | None]:
    if not isinstance(items, Sized):
        return islice(items, limit), None
    return spread(items, len(items), limit), min(len(items), limit or len(items))


def _source_notes(source: Iterable[object] | None, limit: int | None, used: int) -> list[str]:
    if isinstance(source, Examples):
        return source.notes(limit)
    if source is None or used != limit:
        return []
    if not isinstance(source, Sized):
        return [f"stopped at the limit of {limit:,} texts or batches"]
    return [f"using {used:,} of {len(source):,} texts or batches, spread through them"] * (used < len(source))


def _text_and_pair(item: object, tokenizer: "Tokenizer | None") -> tuple[str, str | None]:
    if isinstance(item, Example):
        if tokenizer is not None and (chat := rendered(item.turns, tokenizer)):
            return chat.removeprefix(str(tokenizer.decode(special_ends(tokenizer)[0]))), None  # encoding adds it again
        return joined(item.text), item.pair
    if isinstance(item, str):
        return item, None
    if isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(part, str) for part in item):
        return item[0], item[1]
    raise TypeError(f"texts holds strings, pairs of strings, or batches; got {type(item).__name__}")


def _prober(runner: Runner, tokenizer: "Tokenizer | None", max_length: int, has_texts: bool) -> Prober:
    model = runner.model
    reads_tokens = getattr(network_of(model), "main_input_name", "input_ids") == "input_ids"
    embedding = token_embedding(model) if reads_tokens else None
    if tokenizer is None and reads_tokens and (is_pipeline(model) or getattr(model, "name_or_path", "")):
        tokenizer = tokenizer_in(load_processor(model))
    if not reads_tokens or (tokenizer is None and embedding is None):
        raise ValueError(
            f"{type(model).__name__} does not read text: in Python, give find_roles a list of batches of its keyword "
            "arguments"
        )
    if not hasattr(network_of(model), "main_input_name") and len(needed := required_arguments(model)) > 1:
        raise ValueError(
            f"{type(model).__name__} needs more than token ids, so find_roles cannot make its inputs: give it batches, "
            f"as in find_roles(model, [{{{', '.join(f'{name!r}: ...' for name in needed)}}}])"
        )
    if has_texts or tokenizer is not None:
        tokenizer = check_tokenizer(model, tokenizer)
    longest = longest_input(model, tokenizer, max_length)
    return Prober(tokenizer, embedding, longest if runner.is_transformers else _longest_taken(runner, longest))


def _longest_taken(runner: Runner, most: int) -> int:
    """Find a user's module's longest input by trial. If every length fails, the real pass raises its error."""

    def check(embedding: nn.Embedding, ids: tuple[Tensor, ...]) -> None:
        if ids and ids[0].max() >= embedding.num_embeddings:  # on a GPU, the lookup itself would end the process
            raise IndexError

    def fails(length: int) -> bool:
        try:
            trial.run(trial.placed(by_position(torch.ones(1, length, dtype=torch.int64))))
        except (IndexError, RuntimeError, ValueError, AssertionError):
            return True
        return False

    trial = Runner(runner.model)
    for module in trial.model.modules():
        if type(module) is nn.Embedding:
            module.register_forward_pre_hook(check)
    return (bisect_left(range(1, most), True, key=fails) or most) if fails(most) else most
