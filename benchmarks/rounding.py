"""How far rounding moves a language model, beside llama.cpp: python -m benchmarks.rounding --data FOLDER

It times nothing but the rounding itself, and makes the rounded folders that the other benchmarks open.
One row alone, say: --models SmolLM2-135M --precisions int4 --only headwise
"""

import math
from functools import partial

import torch
from scipy import stats

import headwise as hw
from benchmarks import llama
from benchmarks.corpus import Corpus
from benchmarks.decoders import WINDOW, Decoder, checkpoint_bytes, decoder_flags
from benchmarks.race import Race
from benchmarks.runtimes import cached

PEERS = ("llama.cpp",)
ROWS = ("divergence", "cost")
_FORMATS = {"int8": ("Q8_0",), "int4": ("Q4_0", "Q4_K_M")}


class Reference:
    """The stock model's log-probabilities in float32, on the first windows of WikiText-2's test set."""

    def __init__(self, decoder, count):
        self.windows = decoder.tokens(count * WINDOW).view(count, WINDOW)

        def write(path):
            stock = decoder.stock("float32")
            torch.save([_logits(stock, window).log_softmax(-1) for window in self.windows], path)

        self.expected = torch.load(cached(decoder.folder / f"reference-{count}.pt", write), mmap=True)

    def judge(self, logits):
        """Written out here, so that it does not rest on the code that it judges."""
        rows = []
        for window, expected in zip(self.windows, self.expected, strict=True):
            found = torch.as_tensor(logits(window)).float().log_softmax(-1)
            fall = expected - found
            divergence, loss = (expected.exp() * fall).sum(-1), fall[:-1].gather(1, window[1:, None])
            same = found.argmax(-1) == expected.argmax(-1)
            rows.append([float(each.float().mean()) for each in (divergence, loss, same)])
        divergences, losses, agreements = torch.tensor(rows).T
        low, high = stats.ttest_1samp(divergences, 0).confidence_interval()
        return {
            "KL": f"{divergences.mean():.4f}",
            "95% interval": f"{low:.4f} to {high:.4f}",
            "Perplexity, %": f"{100 * math.expm1(losses.mean()):+.1f}",
            "Same token, %": f"{100 * agreements.mean():.1f}",
        }


def divergence(decoder, race):
    options = race.options
    reference = Reference(decoder, options.windows)

    def add(runner, kind, size, logits):
        figures = {"Model": decoder.name, "Runner": runner, "Format": kind, "MB": round(size / 1e6, 1)}
        title = f"Rounding, against float32 on {options.windows} windows of {WINDOW} tokens"
        race.add(title, figures | reference.judge(logits))

    for precision in options.precisions:
        for kind in _FORMATS[precision] if "llama.cpp" in options.only else ():
            path = decoder.gguf(kind)
            context = llama.Context(llama.Weights(path), WINDOW, "flash")
            add("llama.cpp", kind, path.stat().st_size, partial(_llama_logits, context))
        # Logits in bfloat16 have an error of their own, and llama.cpp's are in float32.
        for dtype in dict.fromkeys(["float32", decoder.stored_dtype]) if "headwise" in options.only else ():
            folder, kind = decoder.rounded(precision), f"{precision}, logits in {dtype}"
            add("headwise", kind, checkpoint_bytes(folder), partial(_logits, hw.load(folder, dtype=dtype)))


def cost(decoder, race):
    for precision in race.options.precisions:
        found = decoder.rounding_cost(precision)
        figures = {"Model": decoder.name, "Precision": precision, "Seconds": round(found["seconds"])}
        race.add("What rounding took", figures | {"Peak of the process, GB": found["peak_megabytes"] / 1e3})


def _logits(model, window):
    return model(window[None], use_cache=False).logits[0]


def _llama_logits(context, window):
    return context.all_logits(window.tolist())


@torch.no_grad()
def main():
    parser = decoder_flags(__doc__, ROWS, PEERS)
    parser.add_argument("--windows", type=int, default=6, help=f"of {WINDOW} tokens")
    options = parser.parse_args()
    corpus, race = Corpus(options.data), Race(options, PEERS)
    decoders = [Decoder(name, corpus, options) for name in options.models]
    for decoder in decoders if "divergence" in options.rows else ():
        divergence(decoder, race)
    for decoder in decoders if "cost" in options.rows and "headwise" in options.only else ():
        cost(decoder, race)


if __name__ == "__main__":
    main()
