"""Markdown tables, printed a row at a time, and the conditions that all their figures share."""

import torch

from headwise.backends.cpu import core
from headwise.support.machine import processor_name

PAUSE = 0.1  # seconds between contenders: ONNX Runtime's threads spin for longer than PyTorch's
PEAK_ROUNDS = 2_000_000  # of the loop of multiply-adds that measures the peak


def row(*cells):
    print("| " + " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)


def header(title, *cells):
    print(f"\n### {title}\n")
    row(*cells)
    row(*["---"] * len(cells))


def machine():
    return f"{processor_name()}, {torch.get_num_threads()} threads, {core.native.instruction_set()}"
