"""Attention on a GPU against PyTorch's own SDPA and compiled FlexAttention, whose masks are made outside the timing.

`--device cpu --length 512` runs the same routes on CPU tensors, forward only.
"""

import argparse
from contextlib import nullcontext
from functools import partial

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import headwise as hw
from headwise import masks
from headwise.support.timing import best_times

BATCH, HEADS, HEAD_SIZE = 4, 16, 64


def rows(length, device):
    """Each case's name, our mask, the same as a predicate, and the route that it takes on a GPU."""
    counts = torch.linspace(length // 4, length, BATCH, device=device).long()
    ids = (torch.arange(length, device=device) // 300).expand(BATCH, -1)
    return [
        ("no mask", None, None, "sdpa"),
        ("causal", masks.causal(), None, "sdpa"),
        ("key lengths", masks.lengths(counts), lambda b, h, i, j: j < counts[b], "sdpa"),
        ("causal window of 256", masks.window(255), lambda b, h, i, j: (j <= i) & (i - j < 256), "flex"),
        (
            "causal documents of 300",
            masks.causal() & masks.documents(ids),
            lambda b, h, i, j: (j <= i) & (i // 300 == j // 300),
            "flex",
        ),
    ]


def contenders(tensors, mask, sees):
    q = tensors[0]
    calls = {"headwise": partial(hw.attention, *tensors, mask)}
    if sees is None:
        return calls | {"SDPA": partial(scaled_dot_product_attention, *tensors, is_causal=mask is not None)}
    length = q.shape[2]
    samples, places = torch.arange(BATCH, device=q.device)[:, None, None, None], torch.arange(length, device=q.device)
    dense = torch.where(sees(samples, 0, places[:, None], places), 0, -torch.inf).to(q.dtype)
    blocks = create_block_mask(sees, BATCH, 1, length, length, q.device)
    return calls | {
        "SDPA": partial(scaled_dot_product_attention, *tensors, dense),
        "FlexAttention": partial(torch.compile(flex_attention, dynamic=False), *tensors, block_mask=blocks),
    }


def with_backward(call, tensors):
    return torch.autograd.grad(call(), tensors, tensors[0].detach())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--length", type=int, default=4096)
    arguments = parser.parse_args()
    device, on_gpu = arguments.device, arguments.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise SystemExit("there is no CUDA device; `--device cpu --length 512` runs the same routes on the CPU")
    dtype = torch.float16 if on_gpu else torch.float32
    shape = BATCH, HEADS, arguments.length, HEAD_SIZE
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}, {dtype}, {shape}\n")
    print("| Case | Pass | Backend | Ours, ms | Fastest peer | Peer, ms | Ratio |\n|---|---|---|---|---|---|---|")
    for backward in (False, True) if on_gpu else (False,):
        tensors = [torch.randn(shape, device=device, dtype=dtype, requires_grad=backward) for _ in "qkv"]
        for name, mask, sees, route in rows(arguments.length, device):
            calls = contenders(tensors, mask, sees)
            if backward:
                calls = {who: partial(with_backward, call, tensors) for who, call in calls.items()}
            with nullcontext() if on_gpu else hw.use_backend(route):
                for call in calls.values():
                    torch.testing.assert_close(call(), calls["SDPA"](), atol=0.03, rtol=0.02)
                times = best_times(calls, device=device)
                backend = hw.explain(*tensors, mask).backend
            ours = times.pop("headwise")
            peer = min(times, key=times.get)
            cells = name, "forward and backward" if backward else "forward", backend, f"{ours * 1e3:.3f}", peer
            print(f"| {' | '.join(cells)} | {times[peer] * 1e3:.3f} | {times[peer] / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
