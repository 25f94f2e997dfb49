"""Served encoders beside ONNX Runtime and OpenVINO: python -m benchmarks.served --data FOLDER

One row alone, say: --models MiniLM --rows sorted --precisions int8 --only headwise
"""

from functools import cache, partial

import torch
from sentence_transformers import SentenceTransformer
from transformers import pipeline

from benchmarks import footprint
from benchmarks.corpus import Corpus
from benchmarks.encoders import MODELS, Encoder, groups
from benchmarks.memory import in_fresh_process
from benchmarks.race import Race, flags, forward_flops
from benchmarks.runtimes import arrays

PEERS = ("ONNX Runtime", "OpenVINO")
WORKS = {
    "file": "batches of 32, in file order",
    "sorted": "batches of 32, sorted by length",
    "single": "one sentence",
    "passages": "passages, batches of 8",
}
ROWS = (*WORKS, "text", "quality", "footprint")
_SENTENCES = {"MiniLM": 256, "DistilBERT": 128}  # the first so many make the batches; an eighth as many passages
_BATCHES = {"MiniLM": 2, "DistilBERT": 1}
_SINGLES = 8


class Served:
    def __init__(self, name, corpus, race):
        self.name, self.corpus, self.race = name, corpus, race
        self.encoder = encoder = Encoder(name, corpus, race.options.cache)
        self.count = race.options.batches or _BATCHES[name]
        # A classifier skips its padding by default. Nothing tells headwise how a module of our own pools.
        options = {} if encoder.classifies else {"skip_padding": True}
        self.ours = cache(partial(race.accelerated, encoder.stock, calibration=encoder.calibration, **options))
        conversions = encoder.conversions
        self.peers = {"ONNX Runtime": cache(conversions.onnx_runtime), "OpenVINO": cache(conversions.openvino)}

    def speed(self, work):
        batches = self._batches(work)
        makers = {runner: partial(self._pass, batches, runner) for runner in self.race.runners}
        lengths = [length for batch in batches for length in batch["attention_mask"].sum(1).tolist()]
        real = sum(lengths) / sum(batch["attention_mask"].numel() for batch in batches)
        label = f"{WORKS[work]}: {sum(lengths) / len(lengths):.0f} tokens a text"
        label += f", {1 - real:.0%} padding" * (real < 1)
        flops = forward_flops(self.encoder.stock.model, lengths)
        self.race.time(self.name, label, makers, flops, batches=len(batches))

    def from_text(self):
        """The peers get the same tokenizer and batches, and none of the library's own overhead."""
        texts, encoder = self.corpus.sentences()[: 32 * self.count], self.encoder
        entry, finish = (_pipeline, _softmax) if encoder.classifies else (_encode, torch.nn.functional.normalize)
        order = torch.arange(len(texts)) if encoder.classifies else torch.tensor(list(map(len, texts))).argsort()

        def peer(runner, precision):
            run, ordered = self.peers[runner](precision), groups([texts[index] for index in order], 32)

            def results():
                outputs = [torch.from_numpy(run(encoder.tokenize(group, "np"))) for group in ordered]
                return finish(torch.cat(outputs))[order.argsort()]

            return results

        makers = {runner: partial(peer, runner) for runner in PEERS}
        makers["stock"] = lambda _: entry(encoder, texts, lambda model: model)
        makers["headwise"] = lambda precision: entry(encoder, texts, partial(self._with_defaults, precision))
        lengths = encoder.tokenize(texts)["attention_mask"].sum(1).tolist()
        label = f"{'pipeline' if encoder.classifies else 'SentenceTransformer.encode'}, from text: {len(texts)} texts"
        self.race.time(self.name, label, makers, forward_flops(encoder.stock.model, lengths))

    def quality(self):
        """int8 against float32, on all of SST-2 dev."""
        only, sentences = self.race.options.only, self.corpus.sentences()
        batches = self.encoder.batches(sorted(sentences, key=len), 32)
        expected = self._pass(batches, "stock", "float32")()
        passes = {runner: self._pass(batches, runner, "int8") for runner in only if runner != "stock"}
        if "headwise" in only and not self.race.options.uncalibrated:
            passes["headwise, uncalibrated"] = partial(_run, self.race.accelerated(self.encoder.stock, "int8"), batches)
        for runner, run in passes.items():
            found, figures = run(), {"Model": self.name, "Runner": runner, "Texts": len(sentences)}
            if self.encoder.classifies:
                same = float((found.argmax(1) == expected.argmax(1)).float().mean())
                figures |= {"Same prediction, %": round(100 * same, 2)}
                figures |= {"Logits' RMS error": round(float((found - expected).square().mean().sqrt()), 4)}
            else:
                cosines = torch.cosine_similarity(found, expected)
                figures |= {"Mean cosine": round(float(cosines.mean()), 5), "Least": round(float(cosines.min()), 5)}
            self.race.add(f"{self.name} in int8 against float32", figures, {k: str(v) for k, v in figures.items()})

    def _with_defaults(self, precision, model):
        return self.race.accelerated(model, precision, self.encoder.calibration)

    def _batches(self, work):
        sentences, most = self.corpus.sentences(), _SENTENCES[self.name]
        if work == "single":
            return self.encoder.batches(sentences[: _SINGLES * self.count], 1)
        if work == "passages":
            return typical(self.encoder.batches(sorted(self.corpus.passages()[: most // 8], key=len), 8), self.count)
        texts = sorted(sentences[:most], key=len) if work == "sorted" else sentences[:most]
        return typical(self.encoder.batches(texts, 32), self.count)

    def _pass(self, batches, runner, precision):
        if runner in PEERS:
            run, feeds = self.peers[runner](precision), list(map(arrays, batches))
            return lambda: torch.cat([torch.from_numpy(run(feed)) for feed in feeds])
        return partial(_run, self.encoder.stock if runner == "stock" else self.ours(precision), batches)


def typical(batches, count):
    """Those whose share of padding is nearest to that of them all, since the ratios depend on it most."""
    masks = [batch["attention_mask"].flatten().float() for batch in batches]
    distances = torch.stack([mask.mean() for mask in masks]).sub(torch.cat(masks).mean()).abs()
    return [batches[index] for index in distances.argsort()[:count].sort().values]


def _run(module, batches):
    return torch.cat([module(**batch) for batch in batches])


def _softmax(logits):
    return logits.softmax(-1)


def _encode(encoder, texts, prepare):
    embedder = prepare(SentenceTransformer(MODELS[encoder.name], device="cpu"))
    return partial(embedder.encode, texts, batch_size=32)


def _pipeline(encoder, texts, prepare):
    model = prepare(encoder.stock.model)
    classify = pipeline("text-classification", model=model, tokenizer=encoder.tokenizer, device="cpu", top_k=None)

    def scores():
        results = classify(texts, batch_size=32)
        return torch.tensor([[one["score"] for one in sorted(each, key=lambda one: one["label"])] for each in results])

    return scores


@torch.no_grad()
def main():
    parser = flags(__doc__, MODELS, ROWS, PEERS)
    parser.add_argument("--batches", type=int, help=f"in each round, or {_SINGLES} times as many single sentences")
    options = parser.parse_args()
    corpus, race = Corpus(options.data), Race(options, PEERS)
    served = [Served(name, corpus, race) for name in options.models]
    for model in served:
        for work in filter(WORKS.__contains__, options.rows):
            model.speed(work)
        if "text" in options.rows:
            model.from_text()
    if "quality" in options.rows and "int8" in options.precisions:
        for model in served:
            model.quality()
    if "footprint" in options.rows and "headwise" in options.only:
        names = [footprint.BASE_SIZE, *(MODELS[name] for name in options.models)]
        for figures in in_fresh_process(footprint.measure, names, options.precisions):
            race.add("Accelerating, without calibration", figures)
        race.add("Memory over time, MB added", in_fresh_process(footprint.over_time, MODELS["MiniLM"]))


if __name__ == "__main__":
    main()
