"""`headwise compress` beside magnitude pruning and dropping layers: python -m benchmarks.compress --data FOLDER

Each result is made by the command from a calibration file, opened with `headwise.load`, and judged on other data.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import torch
import transformers

import headwise as hw
from benchmarks import quality
from benchmarks.corpus import Corpus
from benchmarks.encoders import MODELS, Classifier, Encoder
from benchmarks.runtimes import arrays
from benchmarks.served import typical
from benchmarks.tables import PAUSE, header, machine, row
from headwise.compression.subnetworks import unit_weights
from headwise.models.heads import structure_of
from headwise.models.removal import keep_units
from headwise.support.timing import best_times

NAMES = {
    "sentiment": MODELS["DistilBERT"],
    "entities": "dslim/bert-base-NER",
    "answers": "distilbert/distilbert-base-cased-distilled-squad",
    "search": MODELS["MiniLM"],
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


class Bench:
    def __init__(self, options, folder):
        self.options, self.corpus, self.folder = options, Corpus(options.data), Path(folder)

    def run(self, task, data, *flags, command="compress"):
        """The folder that the command wrote, its report, and what it cost."""
        out, start = Path(tempfile.mkdtemp(dir=self.folder)), time.monotonic()
        arguments = [command, NAMES[task], "--data", data, "-o", out, "--json", *flags]
        child = subprocess.Popen([sys.executable, "-m", "headwise", *map(str, arguments)], stdout=subprocess.PIPE)
        report = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"headwise {command} failed")
        return out, json.loads(report), (f"{(time.monotonic() - start) / 60:.1f}", f"{usage.ru_maxrss / 1e6:.1f}")

    def file(self, name, text):
        (path := self.folder / name).write_text(text, encoding="utf-8")
        return path

    def sentiment(self):
        encoder = Encoder("DistilBERT", self.corpus, self.options.cache)
        judge = partial(quality.accuracy, tokenizer=encoder.tokenizer, corpus=self.corpus)
        (batch,) = typical(encoder.batches(self.corpus.sentences()[:128], 32), 1)
        converted = encoder.conversions.onnx_runtime("int8"), encoder.conversions.openvino("int8")
        calls = {number: partial(run, arrays(batch)) for number, run in enumerate(converted)}
        calls["stock"] = partial(encoder.stock, **batch)
        data = self.file("texts.txt", "\n".join(self.corpus.sentences(calibration=True)))
        title = f"DistilBERT on SST-2: accuracy, {judge(encoder.stock.model):.2f} at first"
        columns = "Magnitude", "Fewer layers", "Over stock", "Over the fastest int8 peer", "Minutes", "GB"
        header(title, "Kept", "Distilled steps", "headwise", *columns)
        for keep, steps in self.options.sizes:
            out, _, cost = self.run("sentiment", data, "--keep", keep, "--distill", steps)
            model = hw.load(out)
            times = best_times(calls | {"ours": partial(Classifier(model), **batch)}, 9, pause=PAUSE)
            others = [judge(cut(hw.load(NAMES["sentiment"]), keep)) for cut in (by_magnitude, fewer_layers)]
            ratios = times["stock"] / times["ours"], min(times[0], times[1]) / times["ours"]
            row(keep, steps, judge(model), *others, *ratios, *cost)

    def budget(self, task, data, measure, judge, library="transformers"):
        out, report, cost = self.run(task, data, "--max-drop", 1)
        stock = hw.unpatch(hw.load(NAMES[task], library=library))
        kept = report["weights"]["after"] / report["weights"]["before"]
        columns = "Measure", "Before", "After", "Kept", "Over stock", "Over int8 alone", "Minutes", "GB"
        header(f"{task}, with --max-drop 1", "Model", *columns)
        figures = judge(stock), judge(hw.load(out, library=library)), kept, report["speedup"]
        row(NAMES[task].split("/")[1], measure, *figures, report["gains"]["removal"], *cost)

    def entities(self):
        tag = partial(quality.entities, tokenizer=_tokenizer("entities"), corpus=self.corpus)
        expected = tag(hw.load(NAMES["entities"]))
        sentences = self.corpus.encyclopedia_sentences(calibration=True) + self.corpus.more_sentences()
        data = self.file("sentences.txt", "\n".join(sentences))
        self.budget("entities", data, "entity F1", lambda model: quality.entity_f1(tag(model), expected))

    def answers(self):
        judge = partial(quality.answer_f1, tokenizer=_tokenizer("answers"), corpus=self.corpus)
        self.budget("answers", self._articles(), "answer F1", judge)

    def search(self):
        judge = partial(quality.recall_at_1, corpus=self.corpus)
        self.budget("search", self._articles(), "recall at 1", judge, "sentence-transformers")

    def distilgpt2(self):
        self._language_model("distilgpt2", 0.75, heads=0.25)  # heads are a third of the weights

    def smollm2(self):
        self._language_model("smollm2", 0.9, heads=0.47)  # a query head's weights, which are most of attention's

    def _language_model(self, task, keep, heads):
        judge = partial(quality.perplexity, tokenizer=_tokenizer(task), corpus=self.corpus)
        data, fresh = self.corpus.folder / "wikitext2_raw_valid.txt", partial(hw.load, NAMES[task], dtype=torch.float32)
        out, report, cost = self.run(task, data, "--keep", keep)
        pruned = self.run(task, data, "--keep", heads, command="prune")[0]
        columns = "Before", "headwise", "Heads alone", "Magnitude", "Fewer layers", "Over stock", "Minutes", "GB"
        header("Perplexity", "Model", "Kept", *columns)
        figures = [judge(fresh()), judge(hw.load(out)), judge(hw.load(pruned, dtype=torch.float32))]
        figures += [judge(cut(fresh(), keep)) for cut in (by_magnitude, fewer_layers)]
        row(NAMES[task].split("/")[1], keep, *figures, report["speedup"], *cost)

    def _articles(self):
        return self.file("articles.json", json.dumps({"data": self.corpus.articles(calibration=True)}))


def by_magnitude(model, keep):
    """Each sublayer keeps that share of its heads or units: those whose output weights are largest."""
    kept = []
    for group in structure_of(model).groups:
        sizes = group.output.weight.square().sum(0).view(group.count, -1).sum(1)
        kept.append((group, sorted(sizes.topk(round(keep * group.count)).indices.tolist())))
    keep_units(model, kept)
    return model


def fewer_layers(model, keep):
    """Sublayers go from the top down, while at least that share of the weights is left."""
    groups = [group for block in structure_of(model).blocks for group in block.sublayers]
    sizes = torch.tensor([unit_weights(group) * group.count for group in groups])
    keep_units(model, [(group, []) for group in groups[int((sizes.cumsum(0) < keep * sizes.sum()).sum()) + 1 :]])
    return model


@cache
def _tokenizer(task):
    return transformers.AutoTokenizer.from_pretrained(NAMES[task])


def _size(text):
    keep, _, steps = text.partition(":")
    return float(keep), int(steps or 0)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help="holds SST-2, WikiText-2 and XQuAD")
    parser.add_argument("--cache", type=Path, default=Path("build/peers"), help="keeps the peers' converted models")
    parser.add_argument("--rows", nargs="+", choices=NAMES, default=list(NAMES))
    sizes = [(0.4, 0), (0.25, 0), (0.25, 300), (0.15, 300)]
    parser.add_argument("--sizes", nargs="+", type=_size, default=sizes, metavar="KEEP[:STEPS]", help="for sentiment")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        for name in options.rows:
            getattr(Bench(options, folder), name)()


if __name__ == "__main__":
    main()
