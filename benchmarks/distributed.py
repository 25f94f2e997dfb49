"""Two processes of one thread each, on gloo over the loopback interface, against one process of one thread."""

import copy
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import headwise as hw
from headwise import masks
from headwise.distributed import sequence_parallel_attention, shard_heads
from headwise.support.timing import best_times

RANKS = 2


def layer_case(rank):
    whole, x = hw.MultiHeadAttention(768, 12), torch.randn(1, 1024, 768, requires_grad=True)
    sharded = shard_heads(copy.deepcopy(whole), init_device_mesh("cpu", (RANKS,)))
    alone, split = (partial(layer, x, mask=masks.causal()) for layer in (whole, sharded))
    torch.testing.assert_close(split() + 0, alone())
    return "`shard_heads`: width 768, 12 heads, 1,024 tokens, causal", alone, split


def sequence_case(rank):
    whole = [torch.randn(1, 8, 4096, 64, requires_grad=True) for _ in "qkv"]
    parts = [tensor.detach().chunk(RANKS, 2)[rank].clone().requires_grad_() for tensor in whole]
    alone, split = (
        partial(hw.attention, *whole, masks.causal()),
        partial(sequence_parallel_attention, *parts, masks.causal()),
    )
    torch.testing.assert_close(split(), alone().chunk(RANKS, 2)[rank])
    return "`sequence_parallel_attention`: 1 x 8 x 4,096 x 64, causal", alone, split


def step(call, backward):
    """One pass, which is over when every rank has its result."""
    if call is not None:
        with torch.set_grad_enabled(backward):
            total = call().sum()
        if backward:
            total.backward()
    dist.barrier()


def run(rank, folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(Path(folder, "store")), RANKS), rank=rank, world_size=RANKS
    )
    lines = ["| Case | Pass | One process, ms | Two, ms | Speed-up |", "|---|---|---|---|---|"]
    for case in (layer_case, sequence_case):
        name, alone, split = case(rank)
        for backward in (False, True):
            calls = {"one": partial(step, None if rank else alone, backward), "two": partial(step, split, backward)}
            one, two = best_times(calls, round_seconds=0).values()  # one call a round keeps the ranks in step
            passes = "forward and backward" if backward else "forward"
            lines.append(f"| {name} | {passes} | {one * 1e3:.0f} | {two * 1e3:.0f} | {one / two:.2f} |")
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder,), RANKS)


if __name__ == "__main__":
    main()
