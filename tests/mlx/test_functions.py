import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import headwise as hw
from headwise import masks
from tests import cases, formula
from tests.backends.gpu.devices import qkv
from tests.mlx.arrays import mx, to_mlx, to_torch

fast = pytest.importorskip("headwise.mlx.fast")

LENGTHS = cases.LENGTHS[:-3]


def attend(mask=None, **arguments):
    function = hw.mlx.additive_attention if "w" in arguments else hw.mlx.attention
    return function(mask=mask, **arguments)


def arguments_of(case):
    return {name: to_mlx(value) for name, value in {**case.options, **case.floats(), "mask": case.mask}.items()}


def some_cases(seeds, **options):
    return (cases.random_case(seed, lengths=LENGTHS, additive=seed % 6 == 0, **options) for seed in seeds)


@pytest.fixture(params=["as it is", "as for a GPU"])
def each_form(request, monkeypatch):
    """Calls reach `mx.fast` in another form on a GPU, which a CPU can run too."""
    if request.param == "as for a GPU":
        monkeypatch.setattr(fast, "on_cpu", lambda: False)


def test_outputs_follow_the_formula(each_form):
    for case in some_cases(range(120)):
        cases.check_output(case, to_torch(attend(**arguments_of(case))), rounds_inside=True)


def test_gradients_follow_the_formula(each_form):
    class ThroughMlx(torch.autograd.Function):
        @staticmethod
        def forward(ctx, case, *tensors):
            names, fixed = list(case.floats()), arguments_of(case)
            ctx.function = lambda *arrays: attend(**{**fixed, **dict(zip(names, arrays, strict=True))})
            ctx.arrays = [to_mlx(tensor) for tensor in tensors]
            return to_torch(ctx.function(*ctx.arrays))

        @staticmethod
        def backward(ctx, upstream):
            return None, *map(to_torch, mx.vjp(ctx.function, ctx.arrays, [to_mlx(upstream)])[1])

    for case in some_cases(range(1000, 1060), head_sizes=cases.HEAD_SIZES[:6]):
        cases.check_gradients(
            case, lambda case=case, **leaves: ThroughMlx.apply(case, *leaves.values()), rounds_inside=True
        )


def test_weights_follow_the_formula_and_parts_can_be_asked_for():
    for case in some_cases(range(60), dtypes=(torch.float16,), head_sizes=(3, 8)):
        case.q, case.k = case.q.float(), case.k.float()
        arguments = {name: value for name, value in arguments_of(case).items() if name != "v"}
        sinks = case.as_float64().get("sink_logits")
        exact = formula.weights_of(**case.score_options(), sink_logits=sinks).float()
        torch.testing.assert_close(to_torch(hw.mlx.attention_weights(**arguments)), exact, atol=1e-4, rtol=0)
        part = hw.mlx.attention_weights(**arguments, heads=[-1, 0], rows=slice(1, None, 2))
        torch.testing.assert_close(to_torch(part), exact[:, [-1, 0], 1::2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("queries", [1, 5, 9, 12])
def test_windows_that_mlx_has_itself(queries):
    tensors = qkv("cpu", queries, 9)
    for mask in (masks.causal(), masks.window(0), masks.window(3), masks.window(2, 2)):
        for offset in (None, 0, 7 - queries, 2**63 - 1, -(2**63)):
            ours = hw.mlx.attention(*map(to_mlx, tensors), mask, offset=offset)
            torch.testing.assert_close(to_torch(ours), hw.attention(*tensors, mask, offset=offset))


def test_calls_of_one_shape_keep_their_own_options():
    tensors = qkv("cpu", 6, 6)
    gap = torch.arange(6)[:, None] - torch.arange(6)
    for mask, visible in ((None, None), (masks.causal(), gap >= 0), (masks.window(1), (gap == 0) | (gap == 1))):
        for scale in (None, 0.1):
            ours = hw.mlx.attention(*map(to_mlx, tensors), mask, scale=scale)
            torch.testing.assert_close(to_torch(ours), formula.attention_of(*tensors, visible, scale=scale))


@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_any_number_of_batch_axes(leading):
    q, k = torch.randn(*leading, 2, 4, 8), torch.randn(*[1] * len(leading), 2, 6, 8)
    mask = masks.lengths([5, 0] if leading else [5]) & masks.allow(np.tri(4, 6, 1, dtype=bool)[::-1])
    ours = hw.mlx.attention(to_mlx(q), to_mlx(k), to_mlx(k), mask, alibi=[0.5, 0.25])
    torch.testing.assert_close(to_torch(ours), hw.attention(q, k, k, mask, alibi=[0.5, 0.25]))


@pytest.mark.parametrize("shape", [(0, 2, 3, 4, 8), (2, 0, 3, 4, 8), (2, 2, 0, 4, 8), (2, 2, 3, 0, 8), (2, 2, 3, 4, 0)])
def test_empty_axes(shape):
    batch, heads, queries, keys, width = shape
    tensors = qkv("cpu", queries, keys, batch=batch, heads=heads, kv_heads=heads, width=width)
    mask = masks.causal() & masks.padding(torch.ones(batch, keys, dtype=torch.bool))
    arrays = [*map(to_mlx, tensors), to_mlx(mask)]
    torch.testing.assert_close(to_torch(hw.mlx.attention(*arrays)), hw.attention(*tensors, mask))
    weights = hw.mlx.attention_weights(*arrays[:2], arrays[3])
    torch.testing.assert_close(to_torch(weights), hw.attention_weights(*tensors[:2], mask))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_lowest_float_is_a_bias_and_minus_infinity_a_mask(dtype, each_form):
    q, k, v = qkv("cpu", 2, 20, kv_heads=4, dtype=dtype)
    bias = mx.array([[torch.finfo(torch.float32).min], [-math.inf]], dtype=mx.float32)
    output = to_torch(hw.mlx.attention(*map(to_mlx, (q, k, v)), score_bias=bias))
    torch.testing.assert_close(output[:, :, 0], v.mean(2), atol=0.01, rtol=0)
    assert not output[:, :, 1].any()


def test_float16_scores_do_not_overflow_on_a_cpu():
    q = mx.full((1, 1, 4), 200, mx.float16)
    k, v = mx.array([[[-200] * 4, [200] * 4]], mx.float16), mx.array([[[1], [5]]], mx.float16)
    with mx.stream(mx.cpu):
        assert hw.mlx.attention(q, k, v).item() == 5
        assert hw.mlx.attention(q, k, v, masks.lengths([1])).item() == 1


def test_float64_keeps_its_precision():
    tensors = qkv("cpu", 5, 7, width=8, dtype=torch.float64)
    with mx.stream(mx.cpu):
        output = hw.mlx.attention(*(mx.array(tensor.numpy(), mx.float64) for tensor in tensors))
    torch.testing.assert_close(to_torch(output), formula.attention_of(*tensors), atol=1e-13, rtol=0)


def test_masks_of_one_element_combine():
    q, k, v = qkv("cpu", 3, 1, batch=1, kv_heads=4)
    for seen in (False, True):
        mask = masks.padding([[seen]]) | masks.block([[True]])
        output = to_torch(hw.mlx.attention(*map(to_mlx, (q, k, v)), mask))
        torch.testing.assert_close(output, v.expand_as(q) * seen)


@pytest.mark.parametrize(
    "options",
    [{}, {"mask": masks.lengths([3, 2])}, {"softcap": 5.0}, {"alibi": [1.0] * 4}, {"score_bias": [[-1e38]]}],
)
def test_a_nan_that_a_query_sees_reaches_its_output(options, each_form):
    for poisoned in range(3):
        tensors = qkv("cpu", 3, 3)
        tensors[poisoned][0, :, 0] = math.nan
        output = to_torch(hw.mlx.attention(*map(to_mlx, tensors), **options))
        assert output[0, :, 0].isnan().all()
        assert output[1].isfinite().all()


@pytest.mark.skipif(not fast.on_cpu(), reason="a GPU's kernel reads the padding")
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}, {"w": np.ones((4, 16), np.float32)}])
@pytest.mark.parametrize(
    "mask", [masks.lengths(3), masks.lengths([[1, 2, 3]] * 2), masks.causal() & masks.padding([[1, 0, 1, 0, 0]] * 2)]
)
def test_padded_keys_may_hold_anything(mask, options):
    def with_gradients(*tensors):
        outputs, gradients = mx.vjp(
            lambda q, k, v: attend(mask, q=q, k=k, v=v, **options), list(map(to_mlx, tensors)), [mx.ones((2, 4, 3, 16))]
        )
        return list(map(to_torch, outputs + gradients))

    q, k, v = qkv("cpu", 3, 5)
    expected = with_gradients(q, k.clone(), v.clone())
    k[:, :, 3:], v[:, :, 3:] = math.inf, math.nan
    assert all(map(torch.equal, with_gradients(q, k, v), expected))


def test_dropout_drops_weights_and_follows_the_seed():
    q, k, _ = map(to_mlx, qkv("cpu", 64, 32))
    identity = mx.broadcast_to(mx.eye(32), (2, 2, 32, 32))
    runs = []
    for _ in range(2):
        mx.random.seed(3)
        runs.append(to_torch(hw.mlx.attention(q, k, identity, dropout=0.25)))
    assert torch.equal(*runs)
    assert (runs[0] != 0).float().mean().item() == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(runs[0], to_torch(hw.mlx.attention_weights(q, k)) * (runs[0] != 0) / 0.75)
    assert not hw.mlx.attention(q, k, identity, dropout=1).any()


@pytest.mark.slow
def test_it_compiles_with_masks_built_inside():
    def loss(q, k, v, counts, keep):
        return hw.mlx.attention(q, k, v, masks.causal() & masks.lengths(counts) & masks.padding(keep)).square().sum()

    step = mx.value_and_grad(loss)
    compiled = mx.compile(step)
    arrays = [*map(to_mlx, qkv("cpu", 6, 6))]
    for counts, clamped in (([3, 0], [3, 0]), ([9, -1], [6, 0])):
        keep = mx.array([[0, 1, 1, 1, 1, 1]] * 2)
        found = zip(compiled(*arrays, mx.array(counts), keep), step(*arrays, mx.array(clamped), keep), strict=True)
        assert all(mx.allclose(ours, expected, atol=1e-5) for ours, expected in found)


def test_mistakes_are_named():
    q, k, v = map(to_mlx, qkv("cpu", 3, 4))
    mistakes = [
        (TypeError, "mlx.core.array; got Tensor", {"q": torch.zeros(2, 4, 3, 16)}),
        (TypeError, "one floating-point dtype", {"k": k.astype(mx.float16)}),
        (TypeError, "masks.allow", {"mask": mx.ones((3, 4), mx.bool_)}),
        (TypeError, "got a torch tensor", {"mask": masks.lengths(torch.tensor([1, 2]))}),
        (TypeError, "booleans", {"score_bias": mx.ones((3, 4), mx.bool_)}),
        (ValueError, "same head size", {"q": q[..., :8]}),
        (ValueError, "same number of heads and of keys", {"v": v[:, :, :3]}),
        (ValueError, "finite", {"scale": math.nan}),
        (ValueError, "full shape", {"score_bias": mx.zeros((2, 3, 4))}),
        (ValueError, "one shape", {"mask": masks.lengths([[1, 2, 3], [1]])}),
        (ValueError, "fit in 64 bits", {"offset": [2**63, 2**63]}),
        (ValueError, r"hold numbers .* got \[None", {"alibi": [None] * 4}),
        (ValueError, "probability", {"dropout": 2}),
    ]
    for kind, message, changes in mistakes:
        with pytest.raises(kind, match=message):
            hw.mlx.attention(**{"q": q, "k": k, "v": v, **changes})
    with mx.stream(mx.cpu), pytest.raises(ValueError, match="number of keys, 4; got 5"):
        hw.mlx.attention(q, k, v, masks.lengths(mx.array([5, 1])))


@pytest.mark.slow
def test_it_runs_and_draws_without_importing_torch():
    program = """
import sys, mlx.core as mx, headwise as hw
layer = hw.mlx.MultiHeadAttention(8, 2)
x, mask = mx.ones((1, 3, 8)), hw.masks.lengths([2])
mx.eval(layer(x, mask=mask))
hw.view(layer.attention_weights(x, mask=mask))
print("torch" in sys.modules)
"""
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "False\n"
    )
