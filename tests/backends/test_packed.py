"""Packed projections and feed-forward blocks, against float64."""

import typing

import pytest
import torch
import torch.nn.functional as F

from headwise.backends.cpu import packed, specs

ACTIVATIONS = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "tanh": torch.tanh,
}
# rows, inputs, outputs: every height of a tile, ragged panels, several runs of inputs, several blocks of rows
SHAPES = [(1, 64, 64), (2, 1, 1), (3, 7, 17), (4, 33, 95), (5, 130, 48), (6, 16, 129), (25, 1100, 70), (301, 40, 200)]

pytestmark = pytest.mark.usefixtures("packing")


def quantized(weight, input_scale=None):
    scale = weight.abs().amax(1) / 127
    return packed.Quantized((weight / scale[:, None]).round().to(torch.int8), scale, input_scale)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_float32(rows, inputs, outputs):
    x, weight, bias = torch.randn(rows, inputs), torch.randn(inputs, outputs).T / inputs**0.5, torch.randn(outputs)
    residual = torch.randn(rows, outputs)
    exact = F.linear(x.double(), weight.double(), bias.double())
    project = packed.Projection(weight, bias)
    assert (project(x) - exact).abs().max() < 5e-6
    assert (project(x, residual=residual) - exact - residual).abs().max() < 5e-6
    assert (project(x, "gelu", residual) - F.gelu(exact) - residual).abs().max() < 5e-6


@pytest.mark.parametrize("name", typing.get_args(specs.Activation))
def test_activations(name):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -1e4, 1e4, 1e30, float("nan")])])[:, None]
    got = packed.Projection(torch.ones(1, 1))(x, name)
    torch.testing.assert_close(got.double(), ACTIVATIONS[name](x.double()), atol=4e-7, rtol=4e-7, equal_nan=True)


@pytest.mark.parametrize("low", [0, -128, -255])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [shape for shape in SHAPES if shape[1] > 1])
def test_integer_sums_are_exact_even_where_pairs_would_saturate(rows, inputs, outputs, low):
    x = torch.randint(low, low + 256, (rows, inputs)).float()
    x[0] = low + 255
    x[:, 0], x[:, -1] = low, low + 255  # so that each row's step is 1
    weight = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8)
    weight[0], weight[-1] = 127, -128
    got = packed.Projection(packed.Quantized(weight, torch.ones(outputs)))(x)
    assert torch.equal(got, (x.long() @ weight.long().T).float())


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_int8_inputs_are_off_by_half_a_step_at_most(rows, inputs, outputs):
    x, bias = torch.randn(rows, inputs) * torch.logspace(-3, 3, rows)[:, None], torch.randn(outputs)
    weights = quantized(torch.randn(outputs, inputs), torch.rand(inputs) + 0.5)
    scaled, matrix = (x * weights.input_scale).double(), weights.weight.double() * weights.scale[:, None]
    step = (scaled.amax(1).clamp(min=0) - scaled.amin(1).clamp(max=0)) / 255
    error = packed.Projection(weights, bias)(x) - (scaled @ matrix.T + bias)
    assert (error.abs() <= 0.501 * step[:, None] * matrix.abs().sum(1) + 1e-6).all()
    if inputs > 30:  # and rounding is unbiased
        assert (error / (step[:, None] * matrix.norm(dim=1))).square().mean() < 1.5 / 12


@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
def test_int8_does_not_hide_what_is_not_finite(poison):
    x = torch.randn(4, 70)
    x[0, 3] = x[1, 69] = poison
    x[2] = 0
    got = packed.Projection(quantized(torch.randn(20, 70)))(x)
    assert got[:2].isnan().all() and (got[2] == 0).all() and got[3].isfinite().all()


@pytest.mark.parametrize("prepare", [lambda weight: weight, quantized], ids=["float32", "int8"])
def test_a_row_has_the_same_bits_in_any_company_and_on_any_threads(prepare, threads):
    x, project = torch.randn(160, 530), packed.Projection(prepare(torch.randn(150, 530)), torch.randn(150))
    threads(1)
    together = project(x, "gelu")
    threads(3)
    assert torch.equal(project(x, "gelu"), together)
    for rows in (slice(0, 1), slice(7, 12), slice(100, 131)):
        assert torch.equal(project(x[rows], "gelu"), together[rows])


def test_any_layout_and_empty_axes():
    weight, x = torch.randn(5, 8), torch.randn(2, 3, 1, 8, 4).transpose(-1, -2)
    torch.testing.assert_close(packed.Projection(weight)(x), x @ weight.T)
    torch.testing.assert_close(
        packed.Projection(weight.bfloat16())(x[0, 0, 0, 0]), weight.bfloat16().float() @ x[0, 0, 0, 0]
    )
    assert packed.Projection(weight)(torch.empty(0, 3, 8)).shape == (0, 3, 5)
    assert packed.Projection(torch.empty(0, 8))(x).shape == (2, 3, 1, 4, 0)
    bias = torch.randn(5)
    for nothing in (torch.empty(5, 0), packed.Quantized(torch.empty(5, 0, dtype=torch.int8), torch.ones(5))):
        assert torch.equal(packed.Projection(nothing, bias)(torch.empty(2, 0)), bias.expand(2, 5))


def test_wrong_arguments_are_refused():
    project = packed.Projection(torch.randn(5, 8))
    for x in (torch.randn(2, 9), torch.randn(2, 8).half()):
        with pytest.raises(ValueError, match="float32 rows of width 8"):
            project(x)
    with pytest.raises(ValueError, match="differ in their rows"):
        project(torch.randn(2, 8), residual=torch.randn(3, 5))
    with pytest.raises(ValueError, match="bias"):
        packed.Projection(torch.randn(5, 8), torch.randn(4))
    with pytest.raises(ValueError, match="at most 65536 inputs"):
        packed.Projection(quantized(torch.randn(1, 65537)))
    with pytest.raises(ValueError, match="differ in their units"):
        packed.FeedForward(specs.FeedForwardSpec(project, packed.Projection(torch.randn(8, 6)), "relu"))


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("is_gated", [False, True])
def test_feed_forward(is_gated, rows):
    up, gate, down = torch.randn(75, 36) / 6, torch.randn(75, 36) / 6, torch.randn(36, 75) / 9
    x, gain = torch.randn(rows, 36), torch.rand(36) + 0.5
    normed = F.rms_norm(x.double(), [36], gain.double(), 1e-6)
    units = F.silu(normed @ gate.double().T) * (normed @ up.double().T) if is_gated else F.silu(normed @ up.double().T)
    feed_forward = specs.FeedForwardSpec(
        packed.Projection(up),
        packed.Projection(down),
        "silu",
        packed.Projection(gate) if is_gated else None,
        specs.SublayerNorms(before=specs.NormSpec("rms", gain, None, 1e-6)),
    )
    assert (packed.FeedForward(feed_forward)(x) - units @ down.double().T).abs().max() < 5e-6
