"""Generating beside llama.cpp and CTranslate2: python -m benchmarks.generating --data FOLDER

One row alone, say: --models GPT-2 --rows greedy --precisions int8 --only headwise llama.cpp
"""

import math
from functools import cache, cached_property, partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks import llama
from benchmarks.corpus import Corpus
from benchmarks.decoders import LARGE, ROUNDED, Decoder, checkpoint_bytes, decoder_flags
from benchmarks.race import Race, forward_flops, milliseconds
from benchmarks.tables import PAUSE, PEAK_ROUNDS
from headwise.backends.cpu import core, packed
from headwise.support.timing import best_times

PEERS = ("llama.cpp", "CTranslate2")
_SAMPLING = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1}
_FREE = {
    "greedy": ("greedy", {}),
    "sampled": ("top-k, top-p and a penalty", _SAMPLING | {"top_k": 50}),
    "nucleus": ("top-p and a penalty", _SAMPLING | {"top_k": 0}),
}
_TASKS = {
    "quote": ("quoting a passage", "Copy this passage, and correct its spelling.\n\n{passage}"),
    "summary": ("a summary", "Write a summary of this passage.\n\n{passage}"),
    "answer": ("an answer from a passage", "{passage}\n\nUse the passage to answer in a whole sentence. {question}"),
}
ROWS = (*_FREE, *_TASKS, "long", "batch", "prompt")

_SHORT_PROMPT, _TOKENS, _BATCH, _CANDIDATES = 16, 48, 8, 16
_PROMPT, _CONTEXT, _LATE_TOKENS, _LONGEST_ANSWER = 512, 4096, 32, 80
_BANDWIDTH_BYTES = 2**29  # far more than a processor's caches hold
# Of a token's logit under the stock model's best, on average. A token drawn blindly falls short by over 10.
_MOST_SHORTFALL = {"int8": 0.4, "int4": 1.0, "sampled": 4.0}
_MOST_FLOAT_SHORTFALL = 0.1
_MOST_PEER_SHORTFALL = 2.0  # CTranslate2's int8 puts GPT-2 off by 1


class Job(NamedTuple):
    prompts: torch.Tensor  # [texts, tokens]
    count: int  # of new tokens for each


class Work(NamedTuple):
    label: str
    jobs: list[Job]
    times_prompt: bool = True  # or else all but the prompt's last token are in a cache already
    settings: dict | None = None


class OnTorch:
    """A job for a transformers model, stock or accelerated."""

    def __init__(self, model, job, work):
        self.model, self.job, self.settings = model, job, {"do_sample": False} | (work.settings or {})
        self.cache = None if work.times_prompt else model(job.prompts[:, :-1], logits_to_keep=1).cache

    def __call__(self):
        torch.default_generator.manual_seed(0)
        # With no end token, every contender makes the same number.
        options = {"max_new_tokens": self.job.count, "eos_token_id": None, "cache": self._rewound()}
        return _generate(self.model, self.job.prompts, **options, **self.settings).tolist()

    def shortfall(self, tokens):
        """How far each token's logit lies under this model's best. One near tie changes all later tokens."""
        tokens = torch.tensor(tokens).view(len(self.job.prompts), self.job.count)
        ids = torch.cat([self.job.prompts if self.cache is None else self.job.prompts[:, -1:], tokens[:, :-1]], 1)
        logits = self.model(ids, cache=self._rewound(), logits_to_keep=self.job.count).logits.float()
        return float((logits.amax(-1) - logits.gather(-1, tokens[..., None])[..., 0]).mean())

    def _rewound(self):
        if self.cache is not None and (extra := self.cache.get_seq_length() - self.job.prompts.shape[1] + 1):
            self.cache.crop(-extra)
        return self.cache


class Generating:
    """The rows of one model in one precision."""

    def __init__(self, decoder, stock, precision, race, peaks):
        self.decoder, self.stock, self.precision, self.race, self.peaks = decoder, stock, precision, race, peaks
        self.ours = decoder.ours(precision)

    def work(self, row):
        """None where the model cannot do it."""
        decoder = self.decoder
        if row in _FREE:
            label, settings = _FREE[row]
            jobs = [Job(self._fresh_prompts[:1], _TOKENS)]
            return Work(f"{_TOKENS} tokens from {_SHORT_PROMPT}, {label}", jobs, settings=settings)
        if row == "batch" and self.precision in ("int8", "float32"):  # CTranslate2 has no others on a CPU
            jobs = [Job(self._fresh_prompts[:_BATCH], _TOKENS)]
            return Work(f"{_TOKENS} tokens from {_SHORT_PROMPT}, a batch of {_BATCH}", jobs)
        if row == "prompt":
            return Work(f"a prompt of {_PROMPT}", [Job(decoder.tokens(_PROMPT), 1)])
        if row == "long" and decoder.config.max_position_embeddings >= _CONTEXT + _LATE_TOKENS:
            jobs = [Job(decoder.tokens(_CONTEXT), _LATE_TOKENS)]
            return Work(f"{_LATE_TOKENS} tokens at a context of {_CONTEXT:,}", jobs, times_prompt=False)
        if row in _TASKS and decoder.tokenizer.chat_template:
            label, form = _TASKS[row]
            jobs = [self._asked(form, article) for article in decoder.corpus.articles()[: self.race.options.texts]]
            return Work(f"{sum(job.count for job in jobs)} tokens of {label}", jobs, times_prompt=False)
        return None

    def time(self, work):
        options, judges = self.race.options, [OnTorch(self.stock, job, work) for job in work.jobs]
        ours = [OnTorch(self.ours, job, work) for job in work.jobs]
        ways = {("stock", None): judges} if "stock" in options.only else {}
        ways |= self._peers(work) | {("headwise", None): ours}
        outputs = {}

        def run(key):
            outputs[key] = [call() for call in ways[key]]

        best = best_times({key: partial(run, key) for key in ways}, options.rounds, pause=PAUSE)
        self._check(work, judges, outputs)
        fastest_last = sorted(best, key=best.get, reverse=True)
        seconds = {runner: best[runner, way] for runner, way in fastest_last}
        self._add(work, seconds, dict(fastest_last).get("llama.cpp"), ours)

    def _peers(self, work):
        options = self.race.options
        if len(work.jobs[0].prompts) > 1:
            if "CTranslate2" not in options.only:
                return {}
            ways = zip(*map(self._on_ctranslate2, work.jobs), strict=True)
            return {("CTranslate2", way): calls for way, calls in enumerate(ways)}
        ways = options.attention if "llama.cpp" in options.only else ()
        ways = [
            way for way in ways if way != "q8-keys" or work.jobs[0].prompts.shape[1] >= _CONTEXT
        ]  # where keys weigh
        return {("llama.cpp", way): [self._on_llama(job, work, way) for job in work.jobs] for way in ways}

    def _on_llama(self, job, work, attention):
        prompt = job.prompts[0].tolist()
        context = llama.Context(self._llama_weights, len(prompt) + job.count, attention)
        if not work.times_prompt:
            context.remember(prompt[:-1])
        return lambda: [context.generate(prompt, job.count)]

    def _on_ctranslate2(self, job):
        prompts = [self.decoder.tokenizer.convert_ids_to_tokens(prompt) for prompt in job.prompts.tolist()]
        options = {"max_length": job.count, "end_token": [], "include_prompt_in_result": False}
        return self.decoder.ctranslate2(self.precision).calls("generate_batch", prompts, **options)

    def _check(self, work, judges, outputs):
        """This catches a contender that computes something else. How well rounding does has a table of its own."""
        shortfall = cache(lambda job, *tokens: judges[job].shortfall(tokens))
        most = _MOST_SHORTFALL.get("sampled" if work.settings else self.precision, _MOST_FLOAT_SHORTFALL)
        for (runner, _), answers in outputs.items():
            found = [shortfall(job, *map(tuple, tokens)) for job, tokens in enumerate(answers)]
            if not sum(found) / len(found) < max(most, _MOST_PEER_SHORTFALL if runner in PEERS else 0):
                raise SystemExit(f"{self.decoder.name}, {work.label}: {runner} in {self.precision} is off by {found}")

    def _add(self, work, seconds, attention, calls):
        passes, steps = [count_passes(call) for call in calls], sum(job.count for job in work.jobs)
        ours, peer = seconds["headwise"], min(seconds.get(name, math.inf) for name in PEERS)
        cells = {"Model": self.decoder.name, "Work": work.label, "Precision": self.precision}
        cells |= {name: milliseconds(1e3 * seconds[name]) if name in seconds else "" for name in self.race.runners}
        cells |= {"Over the peer": f"{peer / ours:.2f}" if peer < math.inf else "", "Its attention": attention or ""}
        if steps == 1:
            flops = forward_flops(self.stock, [_PROMPT], causal=True) / ours
            title, rates = "Reading a prompt, ms", {"Tokens a second": f"{_PROMPT / ours:,.0f}"}
            rates |= {"GFLOP/s": f"{flops / 1e9:.0f}", "Of peak": f"{flops / self.peaks.flops:.0%}"}
        else:
            sizes = [self._weight_bytes + (0 if call.cache is None else call.cache.nbytes) for call in calls]
            read = np.dot(sizes, passes) / ours
            title, rates = "Generating, ms", {"Tokens a second": f"{steps * len(work.jobs[0].prompts) / ours:,.1f}"}
            rates |= {"Tokens a pass": f"{steps / sum(passes):.2f}", "GB/s": f"{read / 1e9:.1f}"}
            rates |= {"Of read bandwidth": f"{read / self.peaks.bandwidth:.0%}"}
        self.race.add(title, cells | rates | {"seconds": seconds}, cells | rates)

    def _asked(self, form, article):
        """As long as our own answer, since what a model writes after its end is often a loop."""
        paragraph = article["paragraphs"][0]
        text = form.format(passage=paragraph["context"], question=paragraph["qas"][0]["question"])
        chat = [{"role": "user", "content": text}]
        prompt = self.decoder.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        answer = _generate(self.ours, prompt["input_ids"], max_new_tokens=_LONGEST_ANSWER, do_sample=False)
        return Job(prompt["input_ids"], answer.shape[1])

    @cached_property
    def _fresh_prompts(self):
        """Those whose greedy continuations repeat least come first: drafts would run through a loop at no cost."""
        texts = [article["paragraphs"][0]["context"] for article in self.decoder.corpus.articles()[:_CANDIDATES]]
        prompts = self.decoder.tokenizer(texts, truncation=True, max_length=_SHORT_PROMPT, return_tensors="pt")
        prompts = prompts["input_ids"]
        continuations = _generate(self.ours, prompts, max_new_tokens=_TOKENS, do_sample=False, eos_token_id=None)
        triples = torch.cat([prompts, continuations], 1).unfold(1, 3, 1)
        return prompts[
            torch.tensor([len(each.unique(dim=0)) for each in triples]).argsort(descending=True, stable=True)
        ]

    @cached_property
    def _llama_weights(self):
        return llama.Weights(self.decoder.gguf(llama.FORMATS[self.precision]))

    @cached_property
    def _weight_bytes(self):
        if self.precision in ROUNDED:
            return checkpoint_bytes(self.decoder.rounded(self.precision))
        return self.stock.num_parameters() * getattr(torch, self.precision).itemsize


class Peaks(NamedTuple):
    bandwidth: float  # bytes a second
    flops: float

    @classmethod
    def measure(cls, rounds):
        """Memory is read as one stream a thread and as several. NumPy asks for huge pages, and torch does not."""
        data = torch.from_numpy(np.ones(_BANDWIDTH_BYTES // 4, np.float32))
        reads = {"sum": data.sum, "streams": partial(data.view(4, -1).sum, 0)}
        reads["product"] = partial(torch.mv, data.view(-1, 4096), torch.ones(4096))
        multiply = partial(core.native.multiply_adds, PEAK_ROUNDS)
        best = best_times(reads | {"multiply": multiply}, rounds)
        return cls(data.nbytes / min(best[name] for name in reads), 2 * multiply() / best["multiply"])


def _generate(model, prompts, **options):
    found = model.generate(prompts, attention_mask=torch.ones_like(prompts), pad_token_id=0, **options)
    return found[:, prompts.shape[1] :]


def count_passes(call):
    """How often the call runs the whole stack. Drafts make that less than once a token."""
    with mock.patch.object(packed.Stack, "__call__", autospec=True, side_effect=packed.Stack.__call__) as stack:
        call()
    return stack.call_count


@torch.no_grad()
def main():
    parser = decoder_flags(__doc__, ROWS, PEERS, llama.FORMATS)
    ways = {"choices": llama.ATTENTIONS, "default": llama.ATTENTIONS}
    parser.add_argument("--attention", nargs="+", **ways, help="llama.cpp's, of which the fastest counts")
    parser.add_argument("--texts", type=int, default=3, help=f"for each of {', '.join(_TASKS)}")
    options = parser.parse_args()
    corpus, race = Corpus(options.data), Race(options, PEERS)
    if "llama.cpp" in options.only:
        print(f"llama.cpp: {llama.features()}")
    peaks = Peaks.measure(max(options.rounds, 5))
    print(f"Read bandwidth: {peaks.bandwidth / 1e9:.1f} GB/s. Peak: {peaks.flops / 1e9:.0f} GFLOP/s in float32.")
    for name in options.models:
        decoder = Decoder(name, corpus, options)
        stock = decoder.stock(decoder.stored_dtype if name == LARGE else "float32")
        for precision in options.precisions:
            rows = Generating(decoder, stock, precision, race, peaks)
            for work in filter(None, map(rows.work, options.rows)):
                rows.time(work)
            del rows  # before the next model is loaded


if __name__ == "__main__":
    main()
