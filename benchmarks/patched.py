"""What `patch` alone gains, as a Markdown table: python -m benchmarks.patched [WORD ...]

Words keep only the rows that contain them all, as in `python -m benchmarks.patched gpt-2 prefill`.
"""

import argparse
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

import headwise as hw
from headwise.bench.figures import Timing, time_pair
from headwise.bench.models import compare_models, stock_twin
from headwise.bench.sample_inputs import sample_inputs
from headwise.checkpoints.loading import load_processor

MODELS = {
    "DistilBERT": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "MiniLM-L6": "sentence-transformers/all-MiniLM-L6-v2",
    "GPT-2": "openai-community/gpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Whisper-tiny": "openai/whisper-tiny",
}


class Pair(NamedTuple):
    stock: Any
    patched: Any
    processor: Any


class Result(NamedTuple):
    whole: Timing
    attention: Timing | None
    agreement: str


@lru_cache(maxsize=1)
def load(name: str) -> Pair:
    patched = hw.load(MODELS[name], dtype=torch.float32)
    return Pair(stock_twin(patched), patched, load_processor(patched))


def forward(pair: Pair, rounds: int, batch: int, length: int | None = None, **options: Any) -> Result:
    inputs = {**sample_inputs(pair.patched, pair.processor, batch, length).inputs, **options}
    found = compare_models(pair.stock, pair.patched, [inputs], rounds)
    if not found.drift.largest_difference < 1e-3 * found.drift.largest_output:
        raise SystemExit(f"the outputs differ by {found.drift.largest_difference}")
    return Result(found.whole, found.attention, f"{found.drift.largest_difference:.0e}")


def train(pair: Pair, rounds: int, batch: int, length: int) -> Result:
    """Forward, backward and AdamW, with the checkpoint's dropout. A rate of 0 leaves the shared weights alone."""
    inputs = {**sample_inputs(pair.patched, pair.processor, batch, length).inputs, "labels": torch.arange(batch) % 2}
    optimiser = torch.optim.AdamW(pair.patched.parameters(), lr=0.0, fused=True)

    def step(model: Any) -> None:
        model.train()(**inputs).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        model.eval()

    return Result(time_pair(partial(step, pair.stock), partial(step, pair.patched), rounds=rounds), None, "")


# Model, task, rounds and how to measure. Passes of a second or more get fewer rounds.
ROWS: list[tuple[str, str, int, Callable[[Pair, int], Result]]] = [
    ("DistilBERT", "16 x 128", 7, partial(forward, batch=16, length=128)),
    ("DistilBERT", "training step, 2 x 512, dropout 0.1", 4, partial(train, batch=2, length=512)),
    ("MiniLM-L6", "8 x 512", 7, partial(forward, batch=8, length=512)),
    ("GPT-2", "prefill 1 x 1024", 5, partial(forward, batch=1, length=1024, logits_to_keep=1)),
    ("SmolLM2-135M", "prefill 1 x 2048", 9, partial(forward, batch=1, length=2048, logits_to_keep=1)),
    ("Whisper-tiny", "30 s of sound", 9, partial(forward, batch=1)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, help="for every row")
    arguments = parser.parse_args()
    print(f"float32, threads: {torch.get_num_threads()}, torch {torch.__version__}\n")
    print("| Model | Task | Stock, ms | Patched, ms | Speed | Attention: share | Attention: speed | Difference |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name, task, rounds, measure in ROWS:
        if all(word.lower() in f"{name} {task}".lower() for word in arguments.words):
            whole, attention, agreement = measure(load(name), arguments.rounds or rounds)
            cells = [name, task, f"{whole.stock * 1e3:,.1f}", f"{whole.headwise * 1e3:,.1f}", f"{whole.speedup:.2f}"]
            cells += [f"{attention.stock / whole.stock:.0%}", f"{attention.speedup:.2f}"] if attention else ["", ""]
            print("| " + " | ".join([*cells, agreement]) + " |", flush=True)


if __name__ == "__main__":
    main()
