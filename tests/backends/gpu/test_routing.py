"""Meta and fake CUDA tensors hold no values, so any attempt to read one on the host raises."""

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

import headwise as hw
from headwise import masks
from headwise.backends import flex, routing
from headwise.backends.call import check_call
from tests import cases
from tests.backends.gpu.devices import arguments_on, needs_cuda, qkv


@pytest.mark.slow
def test_sdpa_reads_no_value():
    for seed in range(40):
        case = cases.random_case(seed)
        arguments = arguments_on("meta", case)
        assert hw.explain(**arguments).backend == ("reference" if "softcap" in arguments else "sdpa")
        assert hw.attention(**arguments).shape == (*case.q.shape[:3], case.v.shape[3])


@pytest.mark.slow
def test_laying_out_blocks_reads_no_value():
    for seed in range(40):
        arguments = arguments_on("meta", cases.random_case(seed, extras=0))
        arguments["q"].requires_grad_()
        layout = flex._layout(check_call(**{"offset": None, **arguments}))
        assert all(part.is_meta for part in layout.blocks)


def fake_tensor(device, *shape, dtype=torch.bfloat16, requires_grad=False):
    return FakeTensor(
        FakeTensorMode(),
        torch.empty(shape, dtype=dtype, device="meta"),
        torch.device(device, 0),
        requires_grad=requires_grad,
    )


def cuda_call(queries=256, keys=256, *, width=64, dtype=torch.bfloat16, mask=None, **options):
    q, k = (fake_tensor("cuda", 2, 4, length, width, dtype=dtype) for length in (queries, keys))
    return check_call(q, k, k, mask, None, **options)


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "sdpa"),
        ({"mask": masks.causal(), "dropout": 0.1}, "sdpa"),
        ({"mask": masks.lengths(100)}, "sdpa"),
        ({"mask": masks.window(31), "queries": 1}, "sdpa"),
        ({"mask": masks.window(255)}, "sdpa"),
        ({"mask": masks.window(31)}, "flex"),
        ({"mask": masks.causal(), "queries": 100}, "flex"),
        ({"softcap": 30.0}, "flex"),
        ({"mask": masks.window(31), "dropout": 0.1}, "sdpa"),
        ({"mask": masks.window(31), "width": 512}, "sdpa"),
        ({"mask": masks.window(31), "dtype": torch.float64}, "sdpa"),
        ({"softcap": 30.0, "dropout": 0.1}, "reference"),
        ({"dropout": 1.0}, "reference"),
    ],
    ids=str,
)
def test_the_choice_on_cuda(monkeypatch, options, backend):
    monkeypatch.setattr(flex, "is_eager", lambda tensor: True)
    monkeypatch.setattr(flex, "_has_triton", lambda: True)
    assert backend == routing.route(cuda_call(**options))[0].NAME


@pytest.mark.parametrize(
    ("width", "shared_memory", "backends"),
    [(128, 101376, ["flex", "flex"]), (160, 101376, ["sdpa", "reference"]), (256, 166912, ["flex", "flex"])],
)
def test_large_heads_leave_flex_on_a_gpu_with_little_shared_memory(monkeypatch, width, shared_memory, backends):
    monkeypatch.setattr(flex, "is_eager", lambda tensor: True)
    monkeypatch.setattr(flex, "_has_triton", lambda: True)
    monkeypatch.setattr(flex, "_shared_memory", lambda device: shared_memory)
    calls = cuda_call(width=width, mask=masks.window(31)), cuda_call(width=width, softcap=30.0)
    assert [routing.route(call)[0].NAME for call in calls] == backends


@pytest.mark.parametrize(
    ("queries", "kv_heads", "decodes"), [(32, 2, True), (33, 2, False), (127, 4, False), (127, 8, True)]
)
def test_flex_decodes_only_where_a_group_of_queries_fits_a_block(queries, kv_heads, decodes):
    q, k = fake_tensor("cuda", 2, 8, queries, 64), fake_tensor("cuda", 2, kv_heads, 256, 64)
    assert flex._kernel_options(q, k) == (None if decodes else {"BACKEND": "TRITON"})


def test_the_choice_on_apple_gpus():
    q, slopes = fake_tensor("mps", 2, 4, 16, 8), fake_tensor("mps", 4, dtype=torch.float32, requires_grad=True)
    trained = fake_tensor("mps", 2, 4, 16, 8, requires_grad=True)
    bias = fake_tensor("mps", 2, 4, 16, 16, requires_grad=True)
    assert hw.explain(q, q, q, masks.window(3)).backend == "sdpa"
    assert hw.explain(trained, q, q, score_bias=bias).backend == "sdpa"
    for options in ({"dropout": 0.1}, {"score_bias": bias}, {"alibi": slopes}, {"sink_logits": slopes}):
        assert hw.explain(q, q, q, **options).backend == "reference"


def test_without_flex_a_dense_mask_serves_and_the_reason_says_so():
    backend, reason = routing.route(cuda_call(mask=masks.window(31)))
    assert backend.NAME == "sdpa"
    assert "Q x K mask" in reason
    assert "not flex" in reason


@needs_cuda
@pytest.mark.slow
def test_no_call_waits_for_the_gpu():
    tensors = [tensor.requires_grad_() for tensor in qkv("cuda", 300, 300, dtype=torch.float16)]
    keep = masks.padding(torch.ones(2, 300, dtype=torch.int64, device="cuda"))

    def train():
        for mask in (None, masks.causal(), keep, masks.window(31), masks.causal() & keep):
            hw.attention(*tensors, mask).sum().backward()

    train()  # compiling may wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.grad.isfinite().all() for tensor in tensors)
