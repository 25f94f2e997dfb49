"""Translation, summaries and speech beside CTranslate2: python -m benchmarks.seq2seq --data FOLDER

One row alone, say: --models whisper-tiny --rows beams --only headwise ctranslate2 --examples 0
"""

import json
import math
from functools import cache, cached_property, partial
from typing import NamedTuple

import jiwer
import numpy as np
import sacrebleu
import torch
import transformers

import headwise as hw
from benchmarks import ctranslate, debian
from benchmarks.corpus import Corpus
from benchmarks.generating import count_passes
from benchmarks.race import Race, flags, milliseconds
from benchmarks.runtimes import cached
from benchmarks.tables import PAUSE
from headwise.running import formulas
from headwise.support.timing import best_times

PEERS = ("CTranslate2",)
ROWS = ("greedy", "batch", "beams")

_CALIBRATION = 0.125  # the share of the examples that only calibrates
_MOST_TOKENS = 160  # where quality is measured
_MOST_SHORTFALL = 0.5  # of a token's logit under the stock model's best, on average. A blind one falls short by over 10


class Work(NamedTuple):
    label: str
    texts: int
    beams: int = 1


class Task:
    """One model, its examples as (input, reference), and how each contender runs it."""

    auto_class, peer_class = transformers.AutoModelForSeq2SeqLM, "Translator"
    settings: dict = {}  # noqa: RUF012

    def __init__(self, name, source, options):
        self.name, self.source, self.options, self.folder = name, source, options, options.cache / name
        self.stock = self.auto_class.from_pretrained(source, dtype="float32")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        examples = self.read()
        cut = math.ceil(_CALIBRATION * len(examples))
        self.calibration, self.examples = examples[:cut], examples[cut:]

    @cache  # noqa: B019
    def ours(self, precision):
        def write(folder):
            batches = [self.inputs([given]) | self.labels(text) for given, text in self.calibration]
            hw.save(hw.load(self.source, precision=precision, batches=None if is_plain else batches), folder)

        if precision == "float32":
            return hw.load(self.source, precision=precision)
        is_plain = self.options.uncalibrated
        return hw.load(cached(self.folder / f"headwise-{precision}{'-uncalibrated' * is_plain}", write))

    @cache  # noqa: B019
    def peer(self, precision):
        return ctranslate.Peer(self.peer_class, self.source, self.folder, precision)

    def calls(self, runner, precision, givens, beams, length=None):
        """Ways to get each input's new tokens, of which the fastest counts. With a `length` none can end sooner."""
        if runner != "CTranslate2":
            model = self.stock if runner == "stock" else self.ours(precision)
            lengths = {"max_new_tokens": length or _MOST_TOKENS, "min_new_tokens": length}
            generate = partial(model.generate, **self.inputs(givens), **self.settings, **lengths, num_beams=beams)
            return [lambda: generate()[:, self.shown_prompt :].tolist()]
        return self.on_peer(self.peer(precision), givens, beams, length)

    def shortfall(self, givens, tokens):
        """How far the tokens' logits lie under the stock model's best. One near tie changes all later tokens."""
        tokens = torch.tensor(tokens)
        ids = torch.cat([torch.tensor([self.prompt] * len(tokens)), tokens[:, :-1]], 1)
        logits = self.stock(**self.inputs(givens), decoder_input_ids=ids).logits[:, len(self.prompt) - 1 :]
        return float((logits.amax(-1) - logits.gather(-1, tokens[..., None])[..., 0]).mean())

    def labels(self, text):
        return {"labels": self.tokenizer(text_target=[text], return_tensors="pt")["input_ids"]}


class Translation(Task):
    works = {  # noqa: RUF012
        "greedy": Work("one sentence", 1),
        "batch": Work("8 sentences", 8),
        "beams": Work("8 sentences, 4 beams", 8, 4),
    }
    length, measure, shown_prompt, instruction = 32, "chrF", 1, "translate English to German: "
    peer_settings: dict = {}  # noqa: RUF012

    def read(self):
        return debian.sentence_pairs()

    @cached_property
    def prompt(self):
        return [self.stock.generation_config.decoder_start_token_id]

    def timed(self, count):
        """Those whose references are the shortest that reach the length. Past its end a text often loops."""
        sizes = {given: len(self.tokenizer(text)["input_ids"]) for given, text in self.examples}
        return sorted((given for given in sizes if sizes[given] > 1.25 * self.length), key=sizes.get)[:count]

    def inputs(self, givens):
        return dict(self.tokenizer([self.instruction + each for each in givens], padding=True, return_tensors="pt"))

    def on_peer(self, peer, givens, beams, length):
        texts = self.tokenizer([self.instruction + each for each in givens])["input_ids"]
        options = {"max_decoding_length": length or _MOST_TOKENS, "min_decoding_length": length or 1}
        tokens = list(map(self.tokenizer.convert_ids_to_tokens, texts))
        return peer.calls("translate_batch", tokens, beam_size=beams, **options, **self.peer_settings)

    def score(self, texts, references):
        tallies = sacrebleu.CHRF()._extract_corpus_statistics(texts, [references])
        return formulas.with_influences(formulas.character_f, torch.tensor(tallies).double())


class Summary(Translation):
    """The model's own settings ban repeated runs of three tokens, and force the first and the last."""

    works = {"greedy": Work("a summary", 1), "beams": Work("a summary, 4 beams", 1, 4)}  # noqa: RUF012
    length, measure, instruction = 56, None, ""
    settings = {"min_length": 0, "forced_eos_token_id": None}  # noqa: RUF012
    peer_settings = {"no_repeat_ngram_size": 3, "target_prefix": [["<s>"]]}  # noqa: RUF012

    def read(self):
        """An article's first three paragraphs, and its fourth in the place of a reference."""
        articles = [[each["context"] for each in one["paragraphs"]] for one in Corpus(self.options.data).articles()]
        return [(" ".join(paragraphs[:3]), paragraphs[3]) for paragraphs in articles]

    def timed(self, count):
        return [given for given, _ in self.examples[:count]]


class Speech(Task):
    auto_class, peer_class = transformers.AutoModelForSpeechSeq2Seq, "models.Whisper"
    works = {"greedy": Work("30 seconds", 1), "beams": Work("30 seconds, 5 beams", 1, 5)}  # noqa: RUF012
    length, measure, shown_prompt = 64, "word error rate", 0
    settings = {"language": "en", "task": "transcribe"}  # noqa: RUF012

    def read(self):
        self.tokenizer.set_prefix_tokens(**self.settings)
        extract = transformers.AutoFeatureExtractor.from_pretrained(self.source)
        sounds, texts = zip(*debian.recordings(), strict=True)
        return list(zip(extract(list(sounds), sampling_rate=debian.RATE)["input_features"], texts, strict=True))

    @property
    def prompt(self):
        return self.tokenizer.prefix_tokens

    def timed(self, count):
        """Those with the most words."""
        return [given for given, _ in sorted(self.examples, key=lambda each: -len(each[1].split()))[:count]]

    def inputs(self, givens):
        return {"input_features": torch.from_numpy(np.stack(givens))}

    def labels(self, text):
        return {"labels": super().labels(text)["labels"][:, 1:]}  # the model puts the first token back

    def on_peer(self, peer, givens, beams, length):
        suppressed = [-1, self.tokenizer.eos_token_id] if length else [-1]  # -1 stands for the model's own list
        options = {"max_length": 2 * (length or _MOST_TOKENS), "suppress_tokens": suppressed}  # it halves the length
        return peer.calls("generate", np.stack(givens), [self.prompt] * len(givens), beam_size=beams, **options)

    def score(self, texts, references):
        pairs = (map(self.tokenizer.normalize, pair) for pair in zip(references, texts, strict=True))
        edits = [jiwer.process_words(*pair) for pair in pairs]
        tallies = [(one.substitutions + one.deletions + one.insertions, len(one.references[0])) for one in edits]
        return formulas.with_influences(formulas.error_rate, torch.tensor(tallies).double())


MODELS = {
    "t5-small": (Translation, "google-t5/t5-small"),
    "whisper-tiny": (Speech, "openai/whisper-tiny"),
    "flan-t5-small": (Translation, "google/flan-t5-small"),
    "whisper-base": (Speech, "openai/whisper-base"),
    "bart-large-cnn": (Summary, "facebook/bart-large-cnn"),
}


def time_work(task, work, precision, race):
    givens, outputs = task.timed(work.texts), {}
    calls = {runner: task.calls(runner, precision, givens, work.beams, task.length) for runner in race.options.only}

    def run(runner, way):
        outputs[runner, way] = calls[runner][way]()

    ways = [(runner, way) for runner in calls for way in range(len(calls[runner]))]
    best = best_times({key: partial(run, *key) for key in ways}, race.options.rounds, pause=PAUSE)
    for (runner, _), tokens in outputs.items():
        tokens = _ids(task, tokens)
        if set(map(len, tokens)) != {task.length} or not task.shortfall(givens, tokens) < _MOST_SHORTFALL:
            raise SystemExit(
                f"{task.name}, {work.label}: {runner} in {precision} wrote {task.tokenizer.decode(tokens)}"
            )
    seconds = {runner: best[runner, way] for runner, way in sorted(best, key=best.get, reverse=True)}
    cells = {"Model": task.name, "Work": f"{work.label}, {task.length} tokens", "Precision": precision}
    cells |= {name: milliseconds(1e3 * seconds[name]) if name in seconds else "" for name in race.runners}
    ours = seconds["headwise"]
    cells["Over CTranslate2"] = f"{seconds['CTranslate2'] / ours:.2f}" if "CTranslate2" in seconds else ""
    cells["Tokens a pass"] = f"{task.length / (count_passes(calls['headwise'][0]) - 1):.2f}"  # one is the encoder's
    if race.options.examples != 0 and task.measure:
        cells |= quality(task, work.beams, precision)
    race.add(f"{type(task).__name__}, ms", cells | {"seconds": seconds}, cells)


@cache
def quality(task, beams, precision):
    """Stock's score, and each other runner's with a 95% interval of its difference from that."""
    examples = sorted(task.examples[: task.options.examples], key=lambda each: len(each[1]))
    givens, references = map(list, zip(*examples, strict=True))
    size = max(work.texts for work in task.works.values())

    def texts_of(runner):
        parts = (givens[start : start + size] for start in range(0, len(givens), size))
        tokens = [each for part in parts for each in task.calls(runner, precision, part, beams)[0]()]
        return task.tokenizer.batch_decode(_ids(task, tokens), skip_special_tokens=True)

    def kept_texts_of(runner):
        path = task.folder / f"{runner}-{'float32' if runner == 'stock' else precision}-{beams}-{len(givens)}.json"
        return json.loads(cached(path, lambda draft: draft.write_text(json.dumps(texts_of(runner)))).read_text())

    expected, stock_influences = task.score(kept_texts_of("stock"), references)
    cells = {"Examples": len(givens), f"Stock's {task.measure}": f"{expected:.2f}"}
    for runner in (each for each in task.options.only if each != "stock"):
        found, influences = task.score(texts_of(runner) if runner == "headwise" else kept_texts_of(runner), references)
        margin = formulas.margin(formulas.standard_error(influences - stock_influences), len(givens), 0)
        cells[f"{runner}'s"] = f"{found:.2f} ({found - expected:+.2f} ± {margin:.2f})"
    return cells


def _ids(task, texts):
    """CTranslate2's translator gives the tokens' names."""
    return [task.tokenizer.convert_tokens_to_ids(each) if each and isinstance(each[0], str) else each for each in texts]


@torch.no_grad()
def main():
    parser = flags(__doc__, MODELS, ROWS, PEERS)
    parser.add_argument("--examples", type=int, help="measure quality on only so many")
    parser.set_defaults(models=list(MODELS)[:2], precisions=["int8"])
    options = parser.parse_args()
    race = Race(options, PEERS)
    for name in options.models:
        kind, source = MODELS[name]
        task = kind(name, source, options)
        for precision in options.precisions:
            for work in filter(None, map(task.works.get, options.rows)):
                time_work(task, work, precision, race)


if __name__ == "__main__":
    main()
