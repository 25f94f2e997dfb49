"""Quality after pruning, and how well each scoring method agrees with exact ablation.

    python benchmarks/pruning.py --sst2 TRAIN.tsv DEV.tsv --wikitext VALID.txt TEST.txt [PART ...]

Pruning sees no labels and no evaluation file. The parts are distilbert, distilgpt2, minilm and smollm2, each with
:prune, :baselines and :ranks; and distilbert:speed. Naming a model runs all of its parts.
"""

import argparse
import math
import random
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import headwise as hw
from headwise.checkpoints.loading import load_processor
from headwise.data.batches import Batcher, make_batches, make_windows
from headwise.data.examples import read_examples
from headwise.support.timing import best_times


@dataclass(frozen=True)
class Case:
    name: str
    data: str
    measure: str
    kept: tuple[int, ...]
    ranked: int  # examples for the rank agreement, where ablation takes a pass a head


CASES = {
    "distilbert": Case(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2", "accuracy", (36, 22, 14), 128
    ),
    "distilgpt2": Case("distilbert/distilgpt2", "wikitext", "perplexity", (54, 36), 8),
    "minilm": Case("sentence-transformers/all-MiniLM-L6-v2", "sst2", "cosine x 100", (54, 36), 128),
    "smollm2": Case("HuggingFaceTB/SmolLM2-135M-Instruct", "wikitext", "perplexity", (203,), 4),
}
PARTS = ("prune", "baselines", "ranks", "speed")


class Bench:
    def __init__(self, case, paths, draws):
        self.case, self.draws = case, draws
        self.model = self.fresh()
        self.tokenizer = load_processor(self.model)
        self.calibration, evaluation = paths
        if case.data == "wikitext":
            with evaluation.open(encoding="utf-8") as file:
                ids = torch.tensor(self.tokenizer(file.read(), verbose=False)["input_ids"])
            starts = torch.linspace(0, len(ids) - 256, 16, dtype=torch.float64).long()
            self.evaluation = [{"input_ids": ids[None, start : start + 256]} for start in starts]
        else:
            self.evaluation = self.batches(evaluation, labels=case.measure == "accuracy")
        if case.measure.startswith("cosine"):
            self.embeddings = self.embed(self.model)

    def batches(self, path, *, labels=False, limit=None, length=256):
        if self.case.data == "wikitext":
            return make_windows(read_examples(path), self.tokenizer, length=length, limit=limit, batch_size=2).batches
        label2id = self.model.config.label2id
        kind = "class" if labels else None
        return make_batches(Batcher(read_examples(path), self.tokenizer, 512, 16), limit, kind, label2id).batches

    @torch.no_grad()
    def embed(self, model):
        sums = [(model(**b).last_hidden_state * b["attention_mask"][..., None]).sum(1) for b in self.evaluation]
        return torch.nn.functional.normalize(torch.cat(sums), dim=-1)

    @torch.no_grad()
    def quality(self, model):
        """Written out here, so that it does not rest on the code that it judges."""
        if self.case.measure == "perplexity":
            return math.exp(np.mean([model(**b, labels=b["input_ids"]).loss.item() for b in self.evaluation]))
        if self.case.measure == "accuracy":
            right = torch.cat([model(**b).logits.argmax(-1) == b["labels"] for b in self.evaluation])
            return 100 * right.double().mean().item()
        return 100 * (self.embed(model) * self.embeddings).sum(-1).mean().item()

    def fresh(self):
        return hw.load(self.case.name, dtype=torch.float32)

    def row(self, method, kept, value):
        print(f"| {self.case.name.split('/')[1]} | {method} | {kept} | {value} |", flush=True)

    def prune(self):
        total = len(hw.list_heads(self.model))
        self.row(f"{self.case.measure}, unpruned", total, f"{self.quality(self.model):.2f}")
        for kept in self.case.kept:
            model = self.fresh()
            hw.prune(model, self.batches(self.calibration), keep=kept / total, curves=False)
            self.row(f"{self.case.measure}, hw.prune", kept, f"{self.quality(model):.2f}")

    def baselines(self):
        heads = hw.list_heads(self.model)
        orders = {"random": [random.Random(seed).sample(heads, len(heads)) for seed in range(self.draws)]}
        if not self.case.measure.startswith("cosine"):  # an embedder has no loss
            limit = 16 if self.case.data == "wikitext" else 512
            scores = hw.score_heads(
                self.model, self.batches(self.calibration, labels=True, limit=limit), method="gradient"
            )
            norms = {head: math.hypot(*(scores[h] for h in heads if h.layer == head.layer)) for head in heads}
            orders["Michel, one shot"] = [sorted(heads, key=lambda head: -scores[head] / norms[head])]
        for method, draws in orders.items():
            for kept in self.case.kept:
                values = [self.quality(hw.remove_heads(self.fresh(), order[kept:])) for order in draws]
                self.row(f"{self.case.measure}, {method}", kept, f"{np.median(values):.2f}")

    def ranks(self):
        sample = partial(self.batches, self.calibration, limit=self.case.ranked, length=64)
        exact = hw.score_heads(self.model, sample(), method="ablation", progress=True)
        for method in ("sensitivity", "gradient")[: 1 if self.case.measure.startswith("cosine") else 2]:
            scores = hw.score_heads(self.model, sample(labels=method == "gradient"), method=method)
            places = np.argsort(np.argsort([list(scores.values()), list(exact.values())]))
            self.row(f"Spearman with ablation, {method}", len(exact), f"{np.corrcoef(places)[0, 1]:.2f}")

    def speed(self):
        model, batches = self.fresh(), self.batches(self.calibration)
        start = time.perf_counter()
        hw.prune(model, batches, keep=22 / 72)
        self.row("seconds to prune", 22, f"{time.perf_counter() - start:.0f}")
        stock = transformers.AutoModelForSequenceClassification.from_pretrained(self.case.name).eval()
        ids = torch.randint(1000, 20000, (16, 128), generator=torch.Generator().manual_seed(0))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        with torch.no_grad():
            times = best_times({"stock": partial(stock, **inputs), "pruned": partial(model, **inputs)})
        self.row("speed over stock at 16 x 128", 22, f"{times['stock'] / times['pruned']:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(CASES))
    for data in ("sst2", "wikitext"):
        parser.add_argument(f"--{data}", nargs=2, type=Path, metavar=("CALIBRATION", "EVALUATION"))
    parser.add_argument("--draws", type=int, default=1, help="random orders to take the median of")
    args = parser.parse_args()

    known = [f"{model}:{part}" for model in CASES for part in PARTS if part != "speed" or model == "distilbert"]
    chosen = {}
    for asked in args.parts:
        matches = [name.split(":") for name in known if asked in (name, name.split(":")[0])]
        if not matches:
            parser.error(f"no part is called {asked}: choose from {', '.join(known)}")
        for model, part in matches:
            if getattr(args, CASES[model].data) is None:
                parser.error(f"{model} needs --{CASES[model].data}")
            chosen.setdefault(model, []).append(part)

    print("| Model | Measure | Heads | Result |\n|---|---|---|---|")
    for model, parts in chosen.items():
        bench = Bench(CASES[model], getattr(args, CASES[model].data), args.draws)
        for part in parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
