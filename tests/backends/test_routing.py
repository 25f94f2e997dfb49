"""Which backend takes a call, and the core as a PyTorch operator."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils import flop_counter

import headwise as hw
from headwise import masks
from headwise.backends import plain_call, routing
from headwise.backends.call import check_call
from headwise.backends.cpu import _job, core, ops
from tests import formula
from tests.cases import check_second_derivative, random_case

pytestmark = pytest.mark.usefixtures("needs_core")


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)


def test_calls_that_pytorch_leaves_unfused_are_fused():
    q, v, bias = torch.randn(2, 3, 8), torch.randn(2, 3, 5), torch.randn(3, 3, requires_grad=True)
    explained = hw.explain(q, q, v, score_bias=bias, softcap=30.0, dropout=0.1)
    assert (explained.backend, explained.linear_memory) == ("cpu", True)


def test_a_chosen_backend_raises_where_it_cannot_serve_and_is_then_restored():
    q = torch.randn(2, 3, 8, dtype=torch.float64)
    explained = hw.explain(q, q, q)
    assert (explained.backend, explained.linear_memory) == ("reference", False) and "float64" in explained.reason
    with pytest.raises(ValueError, match=r"cpu backend cannot serve.*float64"), hw.use_backend("cpu"):
        hw.attention(q, q, q)
    assert hw.attention(q, q, q).shape == q.shape


def test_long_plain_calls_go_to_matrix_units_that_the_core_does_not_use(monkeypatch):
    monkeypatch.setattr(core, "matrix_unit_dtypes", (torch.bfloat16,))
    q = torch.randn(1, 2, 128, 8).bfloat16()
    assert {hw.explain(q, q, q, mask).backend for mask in (None, masks.causal())} == {"sdpa"}
    assert hw.explain(q, q, q, masks.window(8)).backend == "cpu"
    assert hw.explain(q, q, q, dropout=0.1).backend == "cpu"
    assert hw.explain(q[:, :, :1], q, q).backend == "cpu"
    assert hw.explain(*[q.float()] * 3).backend == "cpu"


@pytest.mark.parametrize(("has_amx", "dtypes"), [(False, ()), (True, (torch.bfloat16,))])
def test_bfloat16_is_left_to_pytorch_only_with_amx(monkeypatch, has_amx, dtypes):
    monkeypatch.delenv("HEADWISE_ISA", raising=False)
    for feature, present in (("avx512_bf16", True), ("amx_tile", has_amx), ("amx_fp16", False)):
        monkeypatch.setattr(torch.cpu, f"_is_{feature}_supported", lambda present=present: present)
    assert core._matrix_unit_dtypes() == dtypes


@pytest.mark.parametrize("chosen", [None, "cpu", "sdpa", "reference"])
def test_plain_calls_are_those_that_the_router_gives_the_core(monkeypatch, chosen):
    monkeypatch.setattr(core, "matrix_unit_dtypes", (torch.bfloat16,))
    monkeypatch.setattr(routing._choice, "name", chosen)
    for dtype in (torch.float32, torch.bfloat16):
        for length in (3, 128):
            q = torch.randn(2, 2, length, 8).to(dtype)
            for mask in (None, masks.causal() & masks.lengths(torch.tensor([3, 1])) & masks.lengths(2)):
                routed = hw.explain(q, q, q, None).backend
                assert (plain_call.attend(q, q, q, mask, None, None, None) is not None) == (routed == "cpu")


def test_flops_are_counted_as_for_sdpa():
    q, k, v = torch.randn(2, 4, 5, 8, requires_grad=True), torch.randn(2, 4, 7, 8), torch.randn(2, 4, 7, 3)
    with flop_counter.FlopCounterMode(display=False) as counter:
        output = hw.attention(q, k[:, :2], v[:, :2], masks.causal())
    assert counter.get_total_flops() == flop_counter.sdpa_flop_count(q.shape, k.shape, v.shape)
    upstream = torch.ones_like(output)
    with counter:
        output.backward(upstream)
    assert counter.get_total_flops() == flop_counter.sdpa_backward_flop_count(output.shape, q.shape, k.shape, v.shape)
    with counter:
        hw.attention_stats(q, k)
    assert counter.get_total_flops() == 2 * (2 * 4 * 5 * 7) * 8


@pytest.mark.slow
def test_a_flop_counter_may_be_older_than_the_first_call():
    run = python(
        "import torch, headwise as hw\n"
        "from torch.utils.flop_counter import FlopCounterMode\n"
        "with FlopCounterMode(display=False) as counter: hw.attention(*torch.ones(3, 1, 5, 8))\n"
        "print(counter.get_total_flops())"
    )
    assert int(run.stdout) == 2 * 2 * 5 * 5 * 8, run.stderr


def test_the_output_keeps_heads_inside_tokens_if_the_queries_do():
    q = torch.randn(2, 9, 4, 8).transpose(1, 2)
    assert hw.attention(q, q, q).transpose(1, 2).is_contiguous()
    assert hw.attention(q.contiguous(), q, q).is_contiguous()


def test_second_derivatives_keep_every_mask_and_option():
    for seed in range(40):
        case = random_case(seed, dtypes=(torch.float32,), lengths=(1, 5, 9), head_sizes=(4,))
        if case.q.abs().max() <= 5:
            check_second_derivative(case)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_opcheck(seed):
    case = random_case(seed, lengths=(5, 9), head_sizes=(4, 8), extras=0.7, additive=seed == 5)
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in case.floats().items()}
    arguments = {"offset": None, **case.options, **leaves, "mask": case.mask, "dropout": 0.25 * (seed % 2)}
    arguments["score_weight"] = arguments.pop("w", None)
    with torch.no_grad():
        job = _job(check_call(**arguments))
    torch.library.opcheck(ops.attention, (*job, True))
    job = job._make(item.detach() if isinstance(item, torch.Tensor) else item for item in job)
    output, softmax = ops.attention(*job, True)
    torch.library.opcheck(ops.attention_backward, (*job, output, softmax, torch.randn_like(output), True))
    torch.library.opcheck(ops.attention_stats, tuple(job))


@pytest.mark.slow
def test_without_the_core_it_says_so_once_and_runs_on_pytorch():
    run = python(
        "import sys; sys.modules['headwise._core'] = None\n"
        "import torch, headwise as hw\n"
        "q = torch.ones(2, 3, 8)\n"
        "print(hw.attention(q, q, q).mean().item(), hw.attention(q, q, q, softcap=1).mean().item())\n"
        "print(hw.explain(q, q, q).backend)"
    )
    assert run.stdout.split() == ["1.0", "1.0", "sdpa"]
    assert run.stderr.count("the C++ core was not built") == 1


@pytest.mark.slow
def test_the_environment_chooses_the_instruction_set():
    code = "from headwise.backends.cpu import core; print(core.native.instruction_set())"
    assert python(code, HEADWISE_ISA="baseline").stdout.strip() == "baseline"
    assert "HEADWISE_ISA must be one of" in python(code, HEADWISE_ISA="mmx").stderr


@pytest.mark.slow
def test_32768_causal_tokens_take_linear_memory():
    run = python(
        "import torch, headwise as hw\n"
        "from benchmarks.memory import peak_megabytes\n"
        "q = torch.randn(1, 1, 32768, 8, requires_grad=True)\n"
        "before = peak_megabytes()\n"
        "hw.attention(q, q, q, hw.masks.causal(), dropout=0.1).sum().backward()\n"
        "print(peak_megabytes() - before)"
    )
    assert 1 < float(run.stdout) < 150, run.stderr  # one byte for each score would be 1,074


@pytest.mark.slow
def test_a_dense_mask_of_more_than_2_to_the_31_elements():
    length = 46400
    allowed = torch.zeros(length, length, dtype=torch.bool)
    allowed[-1, -7:] = allowed[0, :3] = True
    q, k, v = torch.randn(3, 1, 1, length, 4)
    output = hw.attention(q, k, v, masks.allow(allowed))
    torch.testing.assert_close(output[:, :, [0, -1]], formula.attention_of(q[:, :, [0, -1]], k, v, allowed[[0, -1]]))
    assert not output[:, :, 1:-1].any()


def test_a_tensor_subclass_in_any_place_is_never_read_as_memory():
    from torch.testing._internal.two_tensor import TwoTensor

    q, other = torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    both = TwoTensor(q, other)[1:]
    output = hw.attention(q[1:], both, both)
    torch.testing.assert_close(output.a, formula.attention_of(q[1:], q[1:], q[1:]))
    torch.testing.assert_close(output.b, formula.attention_of(q[1:], other[1:], other[1:]))


def test_a_gradient_of_zeros_with_no_memory():
    q = torch.randn(2, 5, 8, requires_grad=True)
    hw.attention(q, q, q).sgn().sum().backward()
    assert torch.equal(q.grad, torch.zeros_like(q))


@pytest.mark.slow
def test_compiling_after_a_backend_was_chosen():
    def chosen(q):
        with hw.use_backend("reference"):
            return hw.attention(q, q, q)

    q = torch.randn(1, 2, 5, 8)
    for function in (chosen, lambda q: hw.attention(q, q, q)):
        torch.testing.assert_close(torch.compile(function, backend="eager")(q), formula.attention_of(q, q, q))
