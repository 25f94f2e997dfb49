import pytest
import torch
from torch.utils.checkpoint import checkpoint

import headwise as hw
from tests.cases import LENGTHS, check_gradients, random_case


def kept_by_dropout(shape, dropout):
    """The factor on each weight [B, H, Q, K], seen through equal scores and one-hot values."""
    batch, heads, queries, keys = shape
    q, k = torch.zeros(batch, heads, queries, 1), torch.zeros(batch, heads, keys, 1)
    return hw.attention(q, k, torch.eye(keys).expand(batch, heads, keys, keys), dropout=dropout) * keys


@pytest.mark.parametrize("dropout", [0.1, 0.5, 0.9])
def test_the_keep_rate_is_right_and_masks_are_independent(kernels, dropout):
    factors = kept_by_dropout((2, 4, 256, 256), dropout)
    kept = factors != 0
    torch.testing.assert_close(factors, kept / (1 - dropout))
    noise = (kept.double() - (1 - dropout)) / (dropout * (1 - dropout)) ** 0.5
    five_sigma = 5 / noise.numel() ** 0.5
    assert noise.mean().abs() < five_sigma
    next_call = (kept_by_dropout(kept.shape, dropout) != 0).double() - (1 - dropout)
    shifted = [noise.roll(step, axis) for axis in (1, 2, 3) for step in (1, 3)] + [
        noise.roll(16, 2),
        noise.roll(128, 3),
    ]
    for other in (*shifted, noise.roll(1, 0) / 2**0.5, noise.roll((1, 1), (2, 3)), next_call / next_call.std()):
        assert (noise * other).mean().abs() < five_sigma
    for axis in (2, 3):  # sums along a row or a column vary as those of independent draws do
        assert noise.sum(axis).var() / 256 == pytest.approx(1, abs=0.15)


def test_dropout_follows_the_seed_and_not_the_threads(kernels, threads):
    masks = []
    for seed, count in ((1, 1), (1, 3), (2, 3)):
        threads(count)
        torch.manual_seed(seed)
        masks.append(kept_by_dropout((1, 2, 200, 200), 0.5))
    assert torch.equal(masks[0], masks[1])
    assert not torch.equal(masks[1], masks[2])


def test_the_backward_pass_uses_the_mask_of_the_forward_pass(kernels):
    for seed in range(24):
        case = random_case(seed, lengths=LENGTHS[:-1], additive=seed % 4 == 0, head_sizes=(3, 16))
        torch.manual_seed(seed)
        kept = kept_by_dropout((*case.q.shape[:3], case.k.shape[2]), 0.3) != 0

        def dropping(case=case, seed=seed, **inputs):
            torch.manual_seed(seed)
            return case.ours(**inputs, dropout=0.3)

        check_gradients(case, dropping, kept.double() / 0.7)


def test_dropping_everything_gives_zeros(backend):
    q = torch.randn(1, 2, 9, 8, requires_grad=True)
    output = hw.attention(q, q, q, dropout=1.0)
    assert not output.any() and not torch.autograd.grad(output.sum(), q)[0].any()


@pytest.mark.parametrize("how", ["reentrant checkpoint", "checkpoint", "create_graph"])
def test_recomputing_replays_the_mask(needs_core, how):
    def attend(x):
        return hw.attention(x, x, x, hw.masks.causal(), dropout=0.5)

    x = torch.randn(2, 2, 40, 8, requires_grad=True)
    torch.manual_seed(1)
    (expected,) = torch.autograd.grad(attend(x).square().sum(), x)
    torch.manual_seed(1)
    if how == "create_graph":
        (found,) = torch.autograd.grad(attend(x).square().sum(), x, create_graph=True)
    else:
        checkpoint(attend, x, use_reentrant=how.startswith("reentrant")).square().sum().backward()
        found = x.grad
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "compiler", "budget"),
    [
        ("cpu", "inductor", 0),
        ("cpu", "aot_eager", 0),
        ("cpu", "aot_eager", 0.1),
        ("sdpa", "aot_eager", 0),
        ("reference", "aot_eager", 0),
    ],
)
def test_a_compiler_that_saves_no_activations_replays_the_mask(needs_core, name, compiler, budget):
    q, v = torch.randn(1, 1, 8, 8), torch.eye(8)[None, None].requires_grad_()
    torch.compiler.reset()
    with hw.use_backend(name), torch._functorch.config.patch(activation_memory_budget=budget):
        compiled = torch.compile(lambda v: hw.attention(q, q, v, dropout=0.5), fullgraph=True, backend=compiler)
        first, weights = compiled(v), compiled(v)
        weights.sum().backward()
    assert not torch.equal(first, weights)
    torch.testing.assert_close(v.grad, weights.sum(2)[..., None].expand_as(v))
