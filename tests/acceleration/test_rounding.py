"""The integers of a matrix: the turn, rounding to the nearest, and error correction."""

import pytest
import torch

from headwise.acceleration.gptq import Corrector
from headwise.acceleration.rounding import coarse, dequantize, quantize, turn
from headwise.backends.cpu import packed


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def hadamard(size):
    if size == 1:
        return torch.ones(1, 1, dtype=torch.float64)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64) / 2**0.5, hadamard(size // 2))


def correlated(tokens, width, seed):
    """Inputs with most of their length in a few directions."""
    return normal(tokens, width, seed=seed) @ (normal(width, width) / torch.arange(1, width + 1)[:, None])


@pytest.mark.parametrize("runs", [[1], [64], [64, 64, 32, 8, 1], [16, 4, 2]])
def test_the_turn_is_sylvesters_matrix_on_each_run(runs):
    rows = normal(3, 5, sum(runs))
    expected = rows.double() @ torch.block_diag(*map(hadamard, runs))
    torch.testing.assert_close(turn(rows), expected.float())
    torch.testing.assert_close(turn(turn(rows)), rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("turned", [False, True])
def test_int8_is_within_half_a_step_and_the_same_the_second_time(turned, dtype):
    weight = (normal(3000, 97) * torch.logspace(-20, 20, 3000)[:, None]).to(dtype)
    weight[5] = 0
    input_scale = coarse(normal(97, seed=1).exp())
    first = quantize(weight, input_scale, turned=turned)
    wanted = weight.double() / input_scale
    wanted = wanted @ torch.block_diag(*map(hadamard, (64, 32, 1))) if turned else wanted
    assert ((first.weight * first.scale[:, None].double() - wanted).abs() <= 0.501 * first.scale[:, None]).all()
    again = quantize(dequantize(first), input_scale, turned=turned)
    assert torch.equal(again.weight, first.weight) and torch.equal(again.scale, first.scale)


@pytest.mark.parametrize("width", [32, 97, 256])
def test_int4_beats_a_scale_from_the_largest_weight_alone(width):
    weight = normal(500, width)
    kept = dequantize(quantize(weight, None, "int4", turned=False))
    groups = weight[:, : width // 32 * 32].unflatten(1, (-1, 32))
    scales = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
    plain = (groups / scales).round().clamp(-8, 7) * scales
    assert (kept - weight).norm() < 0.96 * (plain - groups).norm()
    assert torch.equal(dequantize(quantize(kept, None, "int4", turned=False)), kept)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_core_reads_what_dequantize_gives(precision):
    quantized = quantize(normal(40, 97), normal(97, seed=1).exp(), precision)
    torch.testing.assert_close(packed.Matrix(quantized).rows(torch.arange(40)), dequantize(quantized))


@pytest.mark.parametrize("width", [96, 105])
def test_correction_lowers_the_error_on_other_inputs_and_knows_its_size(width):
    weight, input_scale, other = normal(1100, width), normal(width, seed=1).mul(0.2).exp(), correlated(4000, width, 3)
    corrected, errors = Corrector(correlated(20_000, width, 2).split(7000), input_scale)(weight)

    def error(quantized):
        return (other.double() @ (dequantize(quantized) - weight).double().T).square().mean(0)

    assert error(corrected).mean() < 0.2 * error(quantize(weight, input_scale, "int4")).mean()
    assert error(corrected).mean() < errors.mean() < 2 * error(corrected).mean()  # it counts the damping too


def test_a_huge_token_does_not_spoil_the_correction_for_the_others():
    weight, ones, seen, other = normal(64, 256), torch.ones(256), correlated(4000, 256, 2), correlated(500, 256, 3)
    huge = torch.zeros(8, 256).index_fill(1, torch.tensor([70]), 1e5)
    without, with_it = (dequantize(Corrector(rows, ones)(weight).quantized) - weight for rows in ([seen], [seen, huge]))
    assert (other @ with_it.T).norm() < 1.25 * (other @ without.T).norm()
    assert (huge @ with_it.T).norm() < 0.5 * (huge @ without.T).norm()


@pytest.mark.parametrize("seen", [torch.zeros(50, 64), normal(1, 64), torch.ones(50, 64)], ids=["zero", "one", "alike"])
def test_inputs_that_say_little_do_little_harm(seen):
    weight = normal(100, 64)
    corrected = Corrector([seen], torch.ones(64))(weight).quantized
    assert (dequantize(corrected) - weight).norm() < 1.2 * (dequantize(quantize(weight, None, "int4")) - weight).norm()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("how", ["int8", "int4", "corrected"])
def test_a_weight_that_is_not_finite_spoils_its_own_row_alone(how, bad):
    weight, ones = normal(4, 128), torch.ones(128)
    weight[1, 70], weight[2] = bad, 0
    quantized = Corrector([normal(500, 128)], ones)(weight)[0] if how == "corrected" else quantize(weight, ones, how)
    kept = dequantize(quantized)
    assert kept.isfinite().all(1).tolist() == [True, False, True, True]
    assert not kept[2].any()
