import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import headwise as hw
from headwise import masks
from tests import cases
from tests.backends.gpu.devices import CUDA, MPS, both, qkv, runner

pytestmark = pytest.mark.parametrize("device", ["cpu", CUDA, MPS])


@pytest.fixture(autouse=True)
def forced():
    with hw.use_backend("sdpa"):
        yield


def uncapped_cases(seeds, **options):
    for seed in seeds:
        case = cases.random_case(seed, **options)
        case.options.pop("softcap", None)
        yield case


def test_outputs_follow_the_formula(device):
    for case in uncapped_cases(range(150)):
        cases.check_output(case, runner(case, device, "sdpa")(), rounds_inside=True)


def test_gradients_follow_the_formula(device):
    for case in uncapped_cases(range(1000, 1080), lengths=cases.LENGTHS[:-2]):
        cases.check_gradients(case, runner(case, device, "sdpa"), rounds_inside=True)


@pytest.mark.parametrize("scale", [-0.5, 0.0])
def test_causal_with_a_scale_that_is_not_positive(device, scale):
    torch.testing.assert_close(*both("sdpa", *qkv(device, 20, 20), masks.causal(), scale=scale))


@pytest.mark.parametrize("keys", [1, 3, 15, 16, 17, 513])
@pytest.mark.parametrize("mask", [None, masks.causal(), masks.window(2)], ids=repr)
def test_a_nan_that_a_query_sees_reaches_its_output(device, keys, mask):
    for poisoned in range(3):
        tensors = qkv(device, keys, keys)
        tensors[poisoned][0, :, [0, -1]] = math.nan
        output = hw.attention(*tensors, mask)
        assert output[0, :, [0, -1]].isnan().all()
        assert output[1].isfinite().all()


def test_a_nan_in_a_query_is_not_lost_under_the_lowest_float(device):
    q, k, v = qkv(device, 3, 20)
    q[:, :, 1] = math.nan
    output = hw.attention(q, k, v, score_bias=torch.full((3, 20), torch.finfo(torch.float32).min, device=device))
    assert output[:, :, 1].isnan().all()
    assert output[:, :, [0, 2]].isfinite().all()


def test_empty_rows_give_zeros_and_spoil_no_gradient(device):
    q, k, v = qkv(device, 20, 20)
    q[1] = math.nan
    counts = torch.tensor([20, 0], device=device)
    bias = torch.tensor([0, -math.inf], device=device).reshape(2, 1, 1, 1)
    for options in ({"mask": masks.lengths(counts)}, {"mask": masks.lengths(None, counts)}, {"score_bias": bias}):
        leaves = [tensor.clone().requires_grad_() for tensor in (q, k, v)]
        output = hw.attention(*leaves, **options)
        for tensor in (output, *torch.autograd.grad(output.sum(), leaves)):
            assert tensor[0].isfinite().all()
            assert not tensor[1].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_lowest_float_is_a_bias(device, dtype):
    q, k, v = qkv(device, 3, 20, kv_heads=4, dtype=dtype)
    v.requires_grad_()
    output = hw.attention(q, k, v, score_bias=torch.full((3, 20), torch.finfo(torch.float32).min, device=device))
    torch.testing.assert_close(output, v.mean(2, keepdim=True).expand_as(output), atol=0.01, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), v)[0], torch.full_like(v, 3 / 20), atol=0.01, rtol=0)


@pytest.mark.parametrize("shape", [(0, 2, 3, 4, 8), (2, 0, 3, 4, 8), (2, 2, 0, 4, 8), (2, 2, 3, 0, 8), (2, 2, 3, 4, 0)])
def test_empty_axes(device, shape):
    batch, heads, queries, keys, width = shape
    tensors = qkv(device, queries, keys, batch=batch, heads=heads, kv_heads=heads, width=width)
    torch.testing.assert_close(*both("sdpa", *tensors, masks.causal()))


def test_misaligned_views(device):
    q, k, v = (tensor[:, :, 1:, 1:] for tensor in qkv(device, 34, 34, width=17))
    for mask in (None, masks.causal(), masks.lengths(20)):
        torch.testing.assert_close(*both("sdpa", q, k, v, mask))


def test_dropout_drops_weights_and_follows_the_seed(device):
    if device == "mps":
        pytest.skip("the reference takes dropout there")
    q, k, _ = qkv(device, 64, 32, kv_heads=4)
    identity = torch.eye(32, device=device).expand(2, 4, 32, 32)
    runs = []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append(hw.attention(q, k, identity, dropout=0.25))
    assert torch.equal(*runs)
    kept = runs[0] != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(runs[0], hw.attention_weights(q, k) * kept / 0.75)


def test_a_gradient_of_a_gradient(device):
    x = qkv("cpu", 20, 20)[0]
    case = cases.Case(x, x, x, masks.causal(), torch.ones(20, 20).tril().bool(), {})
    cases.check_second_derivative(case, runner(case, device, "sdpa"), names="qkv")


def test_what_it_cannot_honour_raises(device):
    q, k, v = qkv(device, 4, 4)
    with pytest.raises(ValueError, match="soft-capping"):
        hw.attention(q, k, v, softcap=5.0)
    with pytest.raises(ValueError, match="additive"):
        hw.additive_attention(q, k, v, torch.ones(4, 16, device=device))
    with pytest.raises(ValueError, match=r"torch\.func"):
        torch.func.grad(lambda q: hw.attention(q, k, v).sum())(q)


def test_linear_memory_is_told_for_each_call(device):
    q, k, v = qkv(device, 40, 40)
    keep = masks.padding(torch.ones(2, 40, dtype=torch.bool, device=device))
    fused = device != "mps"
    for mask in (None, masks.causal(), keep, masks.lengths([30, 9], [5, 40]), masks.window(39)):
        assert hw.explain(q, k, v[..., :5], mask).linear_memory == fused
    for mask in (masks.window(3), masks.causal() & keep):
        assert not hw.explain(q, k, v, mask).linear_memory
        assert hw.explain(q[:, :, :1], k, v, mask).linear_memory == fused
    if device != "mps":
        assert hw.explain(q, k, v, dropout=0.1).linear_memory == (device == "cuda")
    with sdpa_kernel(SDPBackend.MATH):
        assert not hw.explain(q, k, v).linear_memory


@pytest.mark.slow
def test_it_compiles_to_one_graph_for_every_length(device):
    def attend(q, k, v, keep):
        return hw.attention(q, k, v, masks.causal()) + hw.attention(q, k, v, masks.window(4) & masks.padding(keep))

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in ((20, "default"), (33, "fail_on_recompile")):
        arguments = *qkv(device, length, length), torch.rand(2, length, device=device) < 0.7
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*arguments), attend(*arguments))
