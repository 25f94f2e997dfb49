"""Meta and fake CUDA tensors hold no values, so any attempt to read one on the host raises."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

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


def cuda_call(queries=256, keys=256, *, width=64, dtype=torch.bfloat16, mask=None, **options):
    with FakeTensorMode():
        q, k = (torch.empty(2, 4, length, width, dtype=dtype, device="cuda") for length in (queries, keys))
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
