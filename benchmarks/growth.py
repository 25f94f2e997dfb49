"""Time and memory at ten times the length and ten times the batch: python -m benchmarks.growth."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch

import headwise as hw
from benchmarks.kernel import header, row
from benchmarks.memory import peak_megabytes
from headwise import masks
from headwise.support.timing import best_times

BATCH, HEADS, LENGTH, WIDTH = 2, 4, 1024, 64


def forward(q, k, v, mask):
    return [hw.attention(q, k, v, mask)]


def training(q, k, v, mask):
    inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    output = hw.attention(*inputs, mask, dropout=0.1)
    return [output, *torch.autograd.grad(output, inputs, v)]


def decoding(q, k, v, mask):
    return forward(q[:, :, -1:], k, v, mask)


def statistics(q, k, v, mask):
    return hw.attention_stats(q, k, mask)


def documents(positions):
    return masks.causal() & masks.documents(positions // 256)


# name: (the call, its mask from the positions [B, K], how the visible pairs grow at ten times the length)
CASES = {
    "no mask": (forward, lambda _: None, 100),
    "window of 64": (forward, lambda _: masks.window(63), 10),
    "all but 100 keys are padding": (forward, lambda at: masks.padding(at >= at.shape[1] - 100), 10),
    "causal, forward and backward": (training, lambda _: masks.causal(), 100),
    "documents of 256, forward and backward": (training, documents, 10),
    "one query": (decoding, lambda _: masks.causal(), 10),
    "one query, window of 64": (decoding, lambda _: masks.window(63), 1),
    "statistics": (statistics, lambda _: None, 100),
}


def prepare(name, batch, length):
    run, make_mask, _ = CASES[name]
    mask = make_mask(torch.arange(length).repeat(batch, 1))
    return partial(run, *torch.randn(3, batch, HEADS, length, WIDTH), mask)


def measure(name, batch, length):
    """Seconds a call, and megabytes beyond its inputs and results."""
    prepare(name, 1, 256)()  # loads the code
    call = prepare(name, batch, length)
    before = peak_megabytes()
    results = call()
    extra = peak_megabytes() - before - sum(result.nbytes for result in results) / 1e6
    return best_times({name: call}, rounds=3)[name], max(0, extra)


if __name__ == "__main__":
    columns = ("Pairs at 10 x length", "Time at 10 x length", "Time at 10 x batch", "Most extra memory, MB")
    header(f"Growth from {BATCH} x {HEADS} x {LENGTH} x {WIDTH}", "Case", *columns)
    # A process for each, since a peak cannot be reset.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for case, (_, _, pairs) in CASES.items():
            sizes = (BATCH, BATCH, 10 * BATCH), (LENGTH, 10 * LENGTH, LENGTH)
            (usual, longer, wider), memory = zip(*pool.map(partial(measure, case), *sizes), strict=True)
            row(case, f"{pairs} x", f"{longer / usual:.1f} x", f"{wider / usual:.1f} x", f"{max(memory):.0f}")
