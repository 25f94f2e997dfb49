"""Peak memory of a long causal call with dropout, forward and backward: python -m benchmarks.memory [LENGTH]."""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import headwise as hw


def peak_megabytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, ru_maxrss starts at the peak of the parent process.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def in_fresh_process(function, *arguments):
    """It has no freed memory to use again, and no earlier peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def step(q, k, v, upstream):
    output = hw.attention(q, k, v, hw.masks.causal(), dropout=0.1)
    return output, *torch.autograd.grad(output, (q, k, v), upstream)


if __name__ == "__main__":
    length = int(sys.argv[1]) if len(sys.argv) > 1 else 32768
    step(*(torch.randn(1, 4, 8, 64, requires_grad=True) for _ in range(4)))  # loads the code
    tensors = [torch.randn(1, 4, length, 64, requires_grad=True) for _ in range(4)]
    before, start = peak_megabytes(), time.perf_counter()
    results = step(*tensors)
    extra = peak_megabytes() - before - sum(result.nbytes for result in results) / 1e6
    print(
        f"Causal forward and backward with dropout at 1 x 4 x {length:,} x 64: {extra:.0f} MB beyond the inputs, "
        f"output and gradients (the limit is 150), in {time.perf_counter() - start:.1f} s."
    )
