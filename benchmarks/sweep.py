"""Random shapes, masks and dtypes against SDPA, slowest first: python -m benchmarks.sweep [COUNT]."""

import random
import statistics
import sys
from functools import partial

import torch

import headwise as hw
from benchmarks import peers
from headwise import masks
from headwise.support.timing import best_times

MOST_MULTIPLY_ADDS = 1e9


def draw(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        batch, kv_heads, group = rng.choice((1, 1, 2, 8, 32)), rng.choice((1, 2, 4, 8, 12)), rng.choice((1, 1, 1, 4))
        keys, width = round(2 ** rng.uniform(2, 12)), rng.choice((8, 16, 26, 32, 40, 64, 64, 80, 128, 256))
        queries = rng.choice((keys, keys, 1, round(2 ** rng.uniform(0, 10))))
        if 2 * batch * kv_heads * group * max(queries, 16) * keys * width < MOST_MULTIPLY_ADDS:
            break
    dtype = rng.choice((torch.float32, torch.float32, torch.bfloat16, torch.float16))
    strided = rng.random() < 0.5
    tensors = [
        torch.randn(batch, length, heads, width).to(dtype).transpose(1, 2)
        for heads, length in ((kv_heads * group, queries), (kv_heads, keys), (kv_heads, keys))
    ]
    tensors = tensors if strided else [tensor.contiguous() for tensor in tensors]
    kind = rng.choice(("none", "none", "causal", "window", "lengths", "padding", "dense", "bias"))
    label = (
        f"{batch} x {kv_heads * group}/{kv_heads} x {queries}/{keys} x {width}, {kind}, {dtype}{', strided' * strided}"
    )
    ours = partial(hw.attention, *tensors)
    theirs = partial(peers.scaled_dot_product_attention, *tensors, enable_gqa=group > 1)
    if kind == "causal":
        return label, partial(theirs, is_causal=True), partial(ours, masks.causal(), offset=0)
    if kind == "window":
        behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        reach = max(1, keys // 4, queries - keys)
        return label, partial(theirs, behind.abs() <= reach), partial(ours, masks.window(reach, reach))
    if kind in ("lengths", "padding"):
        counts = torch.randint(keys // 2 + 1, keys + 1, (batch,))
        keep = torch.arange(keys) < counts[:, None]
        mask = (
            masks.lengths(counts)
            if kind == "lengths"
            else masks.padding(keep.to(rng.choice((torch.bool, torch.int64))))
        )
        return label, partial(theirs, keep[:, None, None]), partial(ours, mask)
    if kind == "dense":
        allowed = (torch.rand(queries, keys) < 0.8) | (torch.arange(keys) == 0)
        return label, partial(theirs, allowed), partial(ours, masks.allow(allowed))
    if kind == "bias":
        bias = torch.randn(1, kv_heads * group, queries, keys).to(dtype)
        return label, partial(theirs, bias), partial(ours, score_bias=bias)
    return label, theirs, ours


def measure(seed):
    label, theirs, ours = draw(seed)
    expected = theirs()
    torch.testing.assert_close(ours(), expected, rtol=0, atol=max(1e-4, 8 * torch.finfo(expected.dtype).eps))
    times = best_times({"theirs": theirs, "ours": ours}, round_seconds=0.003, pause=0)  # they share their threads
    return times["theirs"] / times["ours"], times["theirs"], times["ours"], label


if __name__ == "__main__":
    results = sorted(measure(seed) for seed in range(int(sys.argv[1]) if len(sys.argv) > 1 else 300))
    slow = [result for result in results if result[0] < 0.95]
    print(f"{len(results)} calls: median {statistics.median(r[0] for r in results):.2f}, {len(slow)} under 0.95")
    print("\n| B x H/G x Q/K x D | SDPA, µs | headwise, µs | Ratio |\n| --- | --- | --- | --- |")
    for ratio, their_time, our_time, name in slow:
        print(f"| {name} | {1e6 * their_time:.0f} | {1e6 * our_time:.0f} | {ratio:.2f} |")
