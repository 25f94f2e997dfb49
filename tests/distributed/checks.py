"""What each of two ranks checks. `python -m tests.distributed.checks RANK FOLDER` runs them and writes the outcome."""

import copy
import json
import os
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler

import headwise as hw
from headwise import masks
from headwise.distributed import sequence_parallel_attention, shard_heads
from tests import cases
from tests.compression.helpers import Classifier, seeded, torch_encoder, vectors

TIMEOUT = 120


def gathered(tensor):
    parts = [None, None]
    dist.all_gather_object(parts, tensor.detach())
    return parts


def check_sharded_layers_match_one_process(rank, mesh):
    for settings in (
        {},
        {"num_kv_heads": 2, "value_head_dim": 3, "bias": False, "rotary": hw.Rotary(), "softcap": 3.0},
        {"scoring": "additive"},
        {"qk_norm": "rms", "gated": True, "num_kv_heads": 2, "rotary": hw.Rotary()},
        {"qk_norm": "layer"},
        {"alibi": [0.5, 0.25, 0.125, 0.0625]},
        {"alibi": torch.nn.Parameter(torch.tensor([0.5, 0.25, 0.125, 0.0625]))},
    ):
        whole = hw.MultiHeadAttention(16, 4, **settings)
        sharded = shard_heads(copy.deepcopy(whole), mesh)
        assert sharded.q_proj.weight.to_local().shape == (8, 16)
        for bias_shape in ((5, 7), (3, 4, 5, 7)):
            inputs = {"query": torch.randn(3, 5, 16), "key": torch.randn(3, 7, 16)}
            if "scoring" not in settings:
                inputs["score_bias"] = torch.randn(bias_shape)
            mask = masks.lengths([7, 0, 4]) & masks.allow(torch.rand(1, 4, 5, 7) < 0.8)
            upstream = torch.randn(3, 5, 16)
            found = []
            for layer in (sharded, whole):
                leaves = {name: tensor.clone().requires_grad_() for name, tensor in inputs.items()}
                output = layer(**leaves, mask=mask)
                output.backward(upstream)
                found.append({"output": output, **{name: leaf.grad for name, leaf in leaves.items()}})
            torch.testing.assert_close(*found)
            expected = whole.attention_weights(**inputs, mask=mask)[:, 2 * rank : 2 * rank + 2]
            torch.testing.assert_close(sharded.attention_weights(**inputs, mask=mask), expected)
        torch.testing.assert_close(
            {name: (weight.full_tensor(), weight.grad.full_tensor()) for name, weight in sharded.named_parameters()},
            {name: (weight, weight.grad) for name, weight in whole.named_parameters()},
        )


def check_a_sharded_layer_decodes_with_a_cache(rank, mesh):
    whole = hw.MultiHeadAttention(16, 4, num_kv_heads=2, rotary=hw.Rotary())
    whole.k_proj.requires_grad_(False)
    sharded, cache, x = shard_heads(copy.deepcopy(whole), mesh), hw.KVCache(), torch.randn(2, 6, 16)
    assert not sharded.k_proj.weight.requires_grad
    with torch.no_grad():
        steps = [sharded(part, mask=masks.causal(), cache=cache) for part in x.split([4, 1, 1], 1)]
        torch.testing.assert_close(torch.cat(steps, 1), whole(x, mask=masks.causal()))


def check_a_sharded_layer_gives_plain_tensors_and_takes_empty_axes(rank, mesh):
    whole = hw.MultiHeadAttention(16, 4)
    sharded, x = shard_heads(copy.deepcopy(whole), mesh), torch.randn(2, 5, 16)
    for inputs in ((x[0],), (x[None],), (x, x[:, :0]), (x[:0],), (x[:, :0], x)):
        output = sharded(*inputs)
        assert type(output) is torch.Tensor
        torch.testing.assert_close(output, whole(*inputs))


def check_sharded_heads_keep_their_names(rank, mesh):
    whole, x = hw.remove_heads(hw.MultiHeadAttention(12, 6), ["0.0", "0.3"]), torch.randn(2, 5, 12)
    sharded = shard_heads(copy.deepcopy(whole), mesh)
    assert [head.index for head in hw.list_heads(sharded)] == [[1, 2], [4, 5]][rank]
    with hw.record(sharded) as found, hw.record(whole) as expected:
        sharded(x), whole(x)
    for head in hw.list_heads(sharded):
        torch.testing.assert_close(found[head], expected[head])


def check_ranks_drop_one_output_alike_and_their_heads_differently(rank, mesh):
    layer = shard_heads(hw.MultiHeadAttention(16, 2, dropout=0.5, output_dropout=0.5), mesh)
    x = torch.randn(40, 16)
    dropped_rows = (layer.head_outputs(x, mask=masks.window(0)) == 0).all(-1)
    assert not torch.equal(*gathered(dropped_rows))
    torch.manual_seed(rank)
    output = layer(x)
    assert (output == 0).any()
    assert torch.equal(*gathered(output))

    torch.manual_seed(0)
    ones = torch.ones(2, 20, 4)
    kept = sequence_parallel_attention(ones, ones, ones, masks.window(0), dropout=0.5)
    assert set(kept.unique().tolist()) == {0, 2}
    assert not torch.equal(kept[0], kept[1])


def check_split_sequences_follow_the_formula(rank, mesh):
    """The cuts fall anywhere, and leave some ranks with no tokens."""

    class Joined(torch.autograd.Function):
        @staticmethod
        def forward(ctx, part, cut):
            ctx.cut = cut
            return torch.cat(gathered(part), 2)

        @staticmethod
        def backward(ctx, upstream):
            return upstream.tensor_split([ctx.cut], 2)[rank], None

    def summed(gradient):
        return sum(gathered(gradient))

    tried = 0
    for seed in range(70):
        case = cases.random_case(
            seed, lengths=cases.LENGTHS[:14], dtypes=(torch.float32, torch.float32, torch.bfloat16)
        )
        if case.q.shape[1] % 2:
            continue
        cuts = {"q": seed % (case.q.shape[2] + 1), **dict.fromkeys("kv", case.k.shape[2] // 3)}

        def ours(case=case, cuts=cuts, **leaves):
            named = {**case.options, **case.floats(), **leaves}
            for leaf in leaves.values():
                leaf.register_hook(summed)
            named |= {name: named[name].tensor_split([cut], 2)[rank] for name, cut in cuts.items()}
            return Joined.apply(sequence_parallel_attention(mask=case.mask, **named), cuts["q"])

        cases.check_output(case, ours())
        cases.check_gradients(case, ours)
        tried += 1
    assert tried > 30


def check_heads_that_cannot_be_split_are_refused(rank, mesh):
    for settings in ({"num_heads": 3}, {"num_heads": 6, "num_kv_heads": 3}):
        layer = hw.MultiHeadAttention(12, **settings)
        with pytest.raises(ValueError, match="across 2 ranks: use a number of ranks that divides 3"):
            shard_heads(layer, mesh)
        assert type(layer.q_proj.weight) is torch.nn.Parameter
    with pytest.raises(ValueError, match="already sharded"):
        shard_heads(shard_heads(hw.MultiHeadAttention(8, 2), mesh), mesh)
    with pytest.raises(TypeError, match="from_torch"):
        shard_heads(torch.nn.MultiheadAttention(8, 2), mesh)
    x = torch.ones(1, 3, 4, 8)
    with pytest.raises(ValueError, match="cannot split 3 heads across 2 ranks"):
        sequence_parallel_attention(x, x, x)


def check_a_rank_outside_the_group_is_told_so(rank, mesh):
    x, first = torch.ones(1, 2, 3, 8), DeviceMesh("cpu", [0])
    group = dist.new_group([0])
    with pytest.raises(TypeError, match="get_group"):
        sequence_parallel_attention(x, x, x, group=mesh)
    if rank == 0:
        torch.testing.assert_close(sequence_parallel_attention(x, x, x, group=group), x)
        return
    with pytest.raises(ValueError, match="rank 1 is not in the group"):
        sequence_parallel_attention(x, x, x, group=group)
    with pytest.raises(ValueError, match="rank 1 is not in the mesh"):
        shard_heads(hw.MultiHeadAttention(8, 2), first)


def check_a_mistake_on_one_rank_raises_on_both(rank, mesh):
    x = torch.ones(1, 4, 3, 8)
    with pytest.raises(ValueError, match=r"on rank 1: expected q and k with the same head size"):
        sequence_parallel_attention(x[..., rank:], x, x)
    with pytest.raises(ValueError, match=r"rank 1 q \[1, 4, tokens, 7\]"):
        sequence_parallel_attention(*[x[..., rank:]] * 3)
    with pytest.raises(ValueError, match="with gradient"):
        sequence_parallel_attention(x.clone().requires_grad_(rank == 0), x, x)
    with pytest.raises(ValueError, match="all 4 heads"):
        sequence_parallel_attention(x, x, x, score_bias=torch.zeros(1, 2, 6, 6))


def check_scores_are_those_of_all_batches_however_the_ranks_were_given_them(rank, mesh):
    model, batches = seeded(Classifier), vectors(5)
    expected = pytest.approx(hw.score_heads(model, batches), rel=1e-9)
    for mine in (batches, batches[rank::2], batches if rank else []):
        assert hw.score_heads(model, mine, group=mesh.get_group()) == expected
    with pytest.raises(ValueError, match="given different batches"):
        hw.score_heads(model, [batches[0], *batches[1 + rank :: 2]], group=mesh.get_group())


def check_examples_that_a_sampler_repeats_count_once(rank, mesh):
    model = seeded(Classifier)
    for count in (1, 4, 5):
        examples = vectors(1, count)[0]["x"]
        loader = DataLoader(examples, batch_size=2, sampler=DistributedSampler(examples))
        expected = pytest.approx(hw.score_heads(model, [examples]), rel=1e-4)
        assert hw.score_heads(model, loader, group=mesh.get_group()) == expected


def check_a_sharded_layer_is_not_scored_or_traced(rank, mesh):
    sharded, x = shard_heads(hw.MultiHeadAttention(16, 4), mesh), torch.ones(2, 3, 16)
    with pytest.raises(ValueError, match="before shard_heads"):
        hw.score_heads(sharded, [x], method="ablation")
    with pytest.raises(ValueError, match="before shard_heads"):
        hw.trace_heads(sharded, x, 2 * x, lambda output: output.sum((1, 2)))


def check_ranks_compress_to_one_model_and_calibrate_as_one_process_does(rank, mesh):
    options = {"keep": 0.6, "precision": "float32", "curves": False, "progress": False}
    alone, together, distilled = (seeded(torch_encoder, True) for _ in range(3))
    batches = vectors(12, name="src")
    hw.compress(alone, batches, **options)
    hw.compress(together, batches, **options, group=mesh.get_group())
    torch.testing.assert_close(together.state_dict(), alone.state_dict(), atol=2e-3, rtol=2e-3)
    assert hw.compress(distilled, batches, **options, distill=30, group=mesh.get_group()).distilled
    weights = [None, None]
    dist.all_gather_object(weights, distilled.state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def check_pruning_refuses_batches_that_differ(rank, mesh):
    model, batches = seeded(Classifier), vectors(5)
    for data in ({"batches": batches[rank::2]}, {"batches": batches, "eval_batches": batches[rank::2]}):
        with pytest.raises(ValueError, match="given different batches"):
            hw.prune(model, **data, keep=0.5, progress=False, group=mesh.get_group())
    assert len(hw.list_heads(model)) == 8


def check_a_dead_rank_fails_the_other_before_the_timeout(rank, mesh):
    dist.barrier()
    if rank == 1:
        os._exit(3)
    x, start = torch.ones(1, 2, 3, 8), time.monotonic()
    with pytest.raises(RuntimeError):
        sequence_parallel_attention(x, x, x)
    assert time.monotonic() - start < TIMEOUT / 2


CHECKS = {name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")}


def main(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=TIMEOUT))
    mesh = init_device_mesh("cpu", (2,))
    outcomes = {}
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        try:
            check(rank, mesh)
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
        if outcomes[name] != "passed":
            break  # the ranks are out of step


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
