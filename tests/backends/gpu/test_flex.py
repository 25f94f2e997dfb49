"""Each new form of call compiles a kernel, which takes ten seconds or more, so wide sweeps run it uncompiled too."""

import math

import pytest
import torch

import headwise as hw
from headwise import masks
from headwise.backends import flex
from tests import cases
from tests.backends.gpu.devices import CUDA, both, needs_cuda, qkv, runner

LENGTHS = (1, 17, 129, 257, 300)
needs_cpu_kernel = pytest.mark.skipif(not flex._HAS_CPU_KERNEL, reason="needs inductor's kernel for x86")
on_each_device = pytest.mark.parametrize("device", [pytest.param("cpu", marks=needs_cpu_kernel), CUDA])


@pytest.mark.slow
def test_the_traced_call_follows_the_formula_with_symbolic_sizes(monkeypatch):
    """As on a GPU up to the kernel itself, sinks included: PyTorch's unfused FlexAttention gives a log-sum-exp."""
    monkeypatch.setattr(flex, "_cpu_refusal", lambda call: None)
    monkeypatch.setattr(flex, "_compiled", lambda on_cpu: torch.compile(flex._fused, fullgraph=True, backend="eager"))
    with torch._dynamo.config.patch(flex._COMPILER_SETTINGS):
        for seed in range(12):
            case = cases.random_case(seed, lengths=LENGTHS[:3], dtypes=(torch.float32,), extras=0.4)
            cases.check_output(case, runner(case, "cpu", "flex")())
    torch.compiler.reset()


@pytest.mark.slow
@on_each_device
def test_outputs_follow_the_formula(device):
    for seed in range(2 if device == "cpu" else 24):
        case = cases.random_case(100 + seed, lengths=LENGTHS, extras=0.5)
        if device == "cpu":
            case.options.pop("sink_logits", None)
        cases.check_output(case, runner(case, device, "flex")(), rounds_inside=True)


@pytest.mark.slow
@needs_cuda
def test_gradients_follow_the_formula():
    for seed in range(12):
        case = cases.random_case(seed, lengths=LENGTHS)
        case.options.pop("score_bias", None)
        cases.check_gradients(case, runner(case, "cuda", "flex"), rounds_inside=True)


@pytest.mark.slow
@on_each_device
def test_corners_with_one_compiled_kernel(device):
    q, k, v = qkv(device, 259, 259)
    keep = torch.ones(2, 259, dtype=torch.bool, device=device)
    ids = torch.arange(259, device=device).repeat(2, 1) // 200
    bias = torch.zeros(259, 259, device=device)

    def check(before=140, **options):
        mask = masks.window(before) & masks.padding(keep) & masks.documents(ids)
        ours, reference = both("flex", q, k, v, mask, score_bias=bias, **options)
        torch.testing.assert_close(ours, reference, equal_nan=True)
        return ours

    check()
    with torch.compiler.set_stance("fail_on_recompile"):
        check(before=3, offset=-5)
        check(before=2**62, offset=2**40)

        keep.data[0, :256] = False  # a change that no version counter sees
        assert not check()[0, :, :256].any()
        keep.data[0] = True
        assert check()[0].all()
        for length in (50, 130):  # the new tensor may get the address of the one that it frees
            ids = torch.arange(259, device=device).repeat(2, 1) // length
            check()

        bias[5], bias[6] = torch.finfo(torch.float32).min, -math.inf
        output = check()
        assert output[:, :, 5].all()
        assert not output[:, :, 6].any()

        q[0, 0, 20], q[1, 1, 258], k[1, 0, 257], bias[100, 99] = (math.nan,) * 4
        assert check(before=1)[1, 1, 258].isnan().all()


@pytest.mark.slow
@on_each_device
def test_inside_a_compiled_function(device):
    def attend(q, k, v, keep, slopes):
        mask = masks.window(40) & masks.lengths(190) & masks.padding(keep)
        return hw.attention(q * 2, k, v, mask, softcap=2.0, alibi=slopes / 2) + 1

    arguments = *qkv(device, 200, 200), torch.randint(2, (2, 200), device=device), torch.rand(4, device=device)
    with hw.use_backend("flex"):
        ours = torch.compile(attend, fullgraph=True)(*arguments)
    with hw.use_backend("reference"):
        torch.testing.assert_close(ours, attend(*arguments))


@needs_cpu_kernel
def test_what_it_cannot_honour_raises():
    q, k, v = qkv("cpu", 4, 4)
    with hw.use_backend("flex"):
        assert hw.explain(q, k, v, masks.window(1)).linear_memory
        with pytest.raises(ValueError, match="dropout"):
            hw.attention(q, k, v, dropout=0.1)
        with pytest.raises(ValueError, match="float64"):
            hw.attention(q.double(), k.double(), v.double())
        with pytest.raises(ValueError, match="sink_logits"):
            hw.attention(q, k, v, sink_logits=torch.zeros(4))
        with pytest.raises(ValueError, match="backward"):
            hw.attention(q.requires_grad_(), k, v)
