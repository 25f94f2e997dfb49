"""The CPU core beside its peers: python -m benchmarks.kernel [TABLE ...] [--only WORD] [--rounds N]."""

import argparse
import subprocess
import sys
from functools import partial

import numpy as np
import torch

import headwise as hw
from benchmarks import peers, shapes
from benchmarks.tables import PAUSE, PEAK_ROUNDS, header, machine, row
from headwise import masks
from headwise.backends.cpu import core
from headwise.support.timing import best_times

timed = partial(best_times, pause=PAUSE)


def race(contenders, reference=None, tolerance=1e-4, **extras):
    """Check the outputs against the first contender's, then time them all and the unchecked `extras`."""
    expected = next(iter(contenders.values()))() if reference is None else reference
    for name, call in contenders.items():
        found = call()
        found = torch.from_numpy(found.copy()) if isinstance(found, np.ndarray) else found
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, msg=lambda m, n=name: f"{n}: {m}")
    return timed(contenders | extras)


def all_peers(problem):
    return {name: call for name, make in peers.PEERS.items() if (call := make(problem))}


def chosen(candidates, options):
    return [shape for shape in candidates if options.only.lower() in shape.label.lower()]


@torch.no_grad()
def forward(options):
    columns = ("Ratio", "Fused", "Power of two", "GFLOP/s", "Of peak")
    header("Forward, ms", "Case, B x H x length x D", *peers.PEERS, "headwise", *columns)
    peak_flops, peaks = 2 * core.native.multiply_adds(PEAK_ROUNDS), []
    for shape in chosen(shapes.FORWARD, options):
        problem, mask = shape.build()
        layouts = {
            "headwise": problem[:3],
            "fused": shapes.fused_projection(problem[:3]),
            "power of two": shapes.fused_projection(problem[:3], power_of_two=True),
        }
        ours = {name: partial(hw.attention, *tensors, mask) for name, tensors in layouts.items()}
        times = race(all_peers(problem) | ours, peak=partial(core.native.multiply_adds, PEAK_ROUNDS))
        fastest = min(peers.PEERS, key=times.get)
        rate = shapes.useful_flops(problem) / times["headwise"]
        peaks.append(peak_flops / times["peak"])
        row(
            shape.label,
            *(1e3 * times[name] for name in (*peers.PEERS, "headwise")),
            *(times[fastest] / times[name] for name in layouts),
            *(f"{rate / 1e9:.0f}", f"{rate / peaks[-1]:.0%}"),
        )
    if peaks:
        print(f"\nFMA peak, measured beside each row: {min(peaks) / 1e9:.0f} to {max(peaks) / 1e9:.0f} GFLOP/s.")


@torch.no_grad()
def decode(options):
    columns = ("headwise", "Ratio", "GB/s", "Of read bandwidth")
    header("One query, ms", "Case", *peers.PEERS, *columns)
    for heads, kv_heads, keys, width in ((32, 8, 8192, 128), (12, 12, 1024, 64)):
        q, both = torch.randn(1, heads, 1, width), torch.randn(2, 1, kv_heads, keys, width)
        others = all_peers(peers.Problem(q, *both))
        times = race(others | {"headwise": partial(hw.attention, q, *both, masks.causal())}, read=both.sum)
        ours = times["headwise"]
        row(
            f"{heads} query and {kv_heads} KV heads, {keys:,} keys, D {width}",
            *(f"{1e3 * times[name]:.3f}" if name in times else "n/a" for name in (*peers.PEERS, "headwise")),
            min(times[name] for name in others) / ours,
            *(f"{both.nbytes / ours / 1e9:.0f}", f"{times['read'] / ours:.0%}"),
        )
    q = torch.randn(1, 1, 1, 8)
    times = race(
        {"SDPA": peers.sdpa(peers.Problem(q, q, q)), "headwise": partial(hw.attention, q, q, q, masks.causal())}
    )
    print(
        f"\nA call with next to no work takes {1e6 * times['headwise']:.1f} µs; SDPA takes {1e6 * times['SDPA']:.1f}."
    )


def beyond(options):
    header("Beyond float32 inference, ms", "Case", "PyTorch", "headwise", "Ratio")
    for label, measure in comparisons():
        if options.only.lower() in label.lower():
            *theirs, ours = measure().values()
            row(label, 1e3 * min(theirs), 1e3 * ours, min(theirs) / ours)


def comparisons():
    for dtype in ("bfloat16", "float16"):
        for shape in shapes.TRAINING:
            yield f"{dtype} forward, {shape.name}", partial(half_precision, shape, getattr(torch, dtype))
    for shape in shapes.TRAINING:
        yield f"forward and backward, {shape.name}", partial(training, shape, 0.0)
    for shape in shapes.TRAINING:
        yield f"forward and backward with dropout 0.1, {shape.name}", partial(training, shape, 0.1)
    yield "additive scoring, 4 x 8 x 256 x 32", partial(additive, False)
    yield "additive scoring, forward and backward", partial(additive, True)
    yield "statistics, 1 x 12 x 4096 x 64", statistics
    for batch, length, dim, heads in ((32, 10, 512, 16), (8, 128, 768, 12), (2, 512, 768, 12)):
        yield f"the layer, {batch} x {length} x {dim}, {heads} heads", partial(layer, batch, length, dim, heads)


def half_precision(shape, dtype):
    problem, mask = shape.build(dtype)
    contenders = {"SDPA": peers.sdpa(problem), "headwise": partial(hw.attention, *problem[:3], mask)}
    return race(contenders, tolerance=4 * torch.finfo(dtype).eps)


def with_gradients(call, inputs):
    upstream = torch.randn(call().shape, generator=torch.Generator().manual_seed(0))
    return lambda: torch.autograd.grad(call(), inputs, upstream)


def training(shape, dropout):
    problem, mask = shape.build()
    inputs = [tensor.requires_grad_() for tensor in problem[:3]]
    contenders = {
        "SDPA": with_gradients(peers.sdpa(problem, dropout), inputs),
        "headwise": with_gradients(partial(hw.attention, *inputs, mask, dropout=dropout), inputs),
    }
    return timed(contenders) if dropout else race(contenders)  # two dropouts draw different masks


def additive(trains):
    q, k, v = (torch.randn(4, 8, 256, 32, requires_grad=trains) for _ in "qkv")
    w = (torch.randn(8, 32) / 4).requires_grad_(trains)

    def broadcast():
        return ((q[:, :, :, None] + k[:, :, None]).tanh_() @ w[:, None, :, None]).squeeze(-1).softmax(-1) @ v

    contenders = {"formula": broadcast, "headwise": partial(hw.additive_attention, q, k, v, w)}
    if trains:
        contenders = {name: with_gradients(call, (q, k, v, w)) for name, call in contenders.items()}
    return race(contenders, tolerance=1e-3)


def statistics():
    q, k = torch.randn(2, 1, 12, 4096, 64)
    distances = (torch.arange(4096.0)[:, None] - torch.arange(4096.0)).abs()

    def from_weights():
        scores = (q / 8) @ k.mT
        weights = scores.softmax(-1)
        logsumexp = scores.amax(-1) - weights.amax(-1).log()
        entropy = logsumexp - torch.einsum("bhqk,bhqk->bhq", weights, scores)
        return logsumexp, entropy, torch.einsum("bhqk,qk->bhq", weights, distances), weights.sum(-2), scores.argmax(-1)

    def ours():
        stats = hw.attention_stats(q, k)
        return stats.logsumexp, stats.entropy, stats.distance, stats.key_totals, stats.top_key

    torch.testing.assert_close(ours()[:4], from_weights()[:4], atol=1e-3, rtol=1e-3)
    return timed({"weights": from_weights, "headwise": ours})


@torch.no_grad()
def layer(batch, length, dim, heads):
    theirs = torch.nn.MultiheadAttention(dim, heads, batch_first=True).eval()
    ours, x = hw.MultiHeadAttention.from_torch(theirs).eval(), torch.randn(batch, length, dim)
    y = x.clone()  # a key that is not the query itself turns the fast path off
    return race(
        {
            "fast path": lambda: theirs(x, x, x, need_weights=False)[0],
            "plain path": lambda: theirs(x, y, y, need_weights=False)[0],
            "headwise": partial(ours, x),
        }
    )


def memory(options):
    print(flush=True)
    subprocess.run([sys.executable, "-m", "benchmarks.memory"], check=True)


TABLES = {table.__name__: table for table in (forward, decode, beyond, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--only", default="", help="only the rows whose label has this word")
    parser.add_argument("--rounds", type=int, default=9, help="more give steadier figures on a shared machine")
    arguments = parser.parse_args()
    timed = partial(timed, rounds=arguments.rounds)
    print(f"{machine()}; torch {torch.__version__}")
    for table_name in arguments.tables or TABLES:
        TABLES[table_name](arguments)
