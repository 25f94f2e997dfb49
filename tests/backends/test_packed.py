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
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "tanh": torch.tanh,
}
# rows, inputs, outputs: every height of a tile, ragged panels, several runs of inputs, several blocks of rows
SHAPES = [(1, 64, 64), (2, 1, 1), (3, 7, 17), (4, 33, 95), (5, 130, 48), (6, 16, 129), (25, 1100, 70), (301, 40, 200)]

PRECISIONS = ("float32", "bfloat16", "float16", "int8", "int4")

pytestmark = pytest.mark.usefixtures("packing")


def projection(weight, bias=None):
    return packed.Projection(packed.Matrix(weight).part(bias))


def hadamard(width):
    """The turn, as a matrix."""
    sizes = [64] * (width // 64) + [size for size in (32, 16, 8, 4, 2, 1) if width & size]
    signs = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)], dtype=torch.float64)
    return torch.block_diag(*(signs[:size, :size] / size**0.5 for size in sizes))


def in_int4(integers, scale, input_scale=None, turned=False):
    """The padding is not zero, as nothing may depend on it."""
    halves = F.pad(integers + 8, (0, -integers.shape[1] % 32), value=3).to(torch.uint8).unflatten(1, (-1, 2, 4))
    input_scale = torch.ones(integers.shape[1]) if input_scale is None else input_scale
    return packed.Quantized((halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1), scale.half(), input_scale, turned)


def drawn(precision, outputs, inputs):
    """A weight, and in float64 the matrix that multiplies the inputs once they are scaled and turned."""
    if precision not in ("int8", "int4"):
        weight = (torch.randn(inputs, outputs).T / inputs**0.5).to(getattr(torch, precision))
        return weight, weight.double()
    if precision == "int8":
        weight = quantized(torch.randn(outputs, inputs) / inputs**0.5, torch.rand(inputs) + 0.5)._replace(turned=True)
        return weight, weight.weight.double() * weight.scale[:, None]
    integers, scale = torch.randint(-8, 8, (outputs, inputs)), torch.randn(outputs, -(-inputs // 32)) / 4 / inputs**0.5
    weight = in_int4(integers, scale, torch.rand(inputs) + 0.5, turned=True)
    return weight, integers * weight.scale.double().repeat_interleave(32, 1)[:, :inputs]


def quantized(weight, input_scale=None):
    scale = weight.abs().amax(1) / 127
    return packed.Quantized((weight / scale[:, None]).round().to(torch.int8), scale, input_scale)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
@pytest.mark.parametrize("precision", PRECISIONS[:3])
def test_floats(precision, rows, inputs, outputs):
    x, weight, bias = torch.randn(rows, inputs), drawn(precision, outputs, inputs)[0], torch.randn(outputs)
    x = x.to(weight.dtype).float()
    exact = F.linear(x.double(), weight.double(), bias.double())
    project = projection(weight, bias)
    assert (project(x) - exact).abs().max() < 5e-6
    assert (project(x, "gelu") - F.gelu(exact)).abs().max() < 5e-6


@pytest.mark.parametrize("name", typing.get_args(specs.Activation))
def test_activations(name):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -1e4, 1e4, 1e30, float("nan")])])[:, None]
    got = projection(torch.ones(1, 1))(x, name)
    torch.testing.assert_close(got.double(), ACTIVATIONS[name](x.double()), atol=4e-7, rtol=4e-7, equal_nan=True)


@pytest.mark.parametrize("low", [0, -128, -255])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [shape for shape in SHAPES if shape[1] > 1])
def test_integer_sums_are_exact_even_where_pairs_would_saturate(rows, inputs, outputs, low):
    x = torch.randint(low, low + 256, (rows, inputs)).float()
    x[0] = low + 255
    x[:, 0], x[:, -1] = low, low + 255  # so that each row's step is 1
    weight = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8)
    weight[0], weight[-1] = 127, -128
    got = projection(packed.Quantized(weight, torch.ones(outputs)))(x)
    assert torch.equal(got, (x.long() @ weight.long().T).float())
    weight >>= 4
    got = projection(in_int4(weight, torch.ones(outputs, -(-inputs // 32))))(x)
    assert torch.equal(got, (x.long() @ weight.long().T).float())


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS[3:])
def test_inputs_are_off_by_half_a_step_at_most(precision, turned, rows, inputs, outputs):
    x, bias = torch.randn(rows, inputs) * torch.logspace(-3, 3, rows)[:, None], torch.randn(outputs)
    weights, matrix = drawn(precision, outputs, inputs)
    weights, scaled = weights._replace(turned=turned), (x * weights.input_scale).double()
    scaled = scaled @ hadamard(inputs) if turned else scaled
    step = (scaled.amax(1).clamp(min=0) - scaled.amin(1).clamp(max=0)) / 255
    error = projection(weights, bias)(x) - (scaled @ matrix.T + bias)
    assert (error.abs() <= 0.501 * step[:, None] * matrix.abs().sum(1) + 1e-6).all()
    if inputs > 30:  # and rounding is unbiased
        assert (error / (step[:, None] * matrix.norm(dim=1))).square().mean() < 1.5 / 12


@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("precision", PRECISIONS[3:])
def test_rounding_does_not_hide_what_is_not_finite(precision, poison):
    x = torch.randn(4, 70)
    x[0, 3] = x[1, 69] = poison
    x[2] = 0
    got = projection(drawn(precision, 20, 70)[0])(x)
    assert got[:2].isnan().all() and (got[2] == 0).all() and got[3].isfinite().all()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_row_has_the_same_bits_in_any_company_and_on_any_threads(precision, threads):
    x, project = torch.randn(160, 530), projection(drawn(precision, 150, 530)[0], torch.randn(150))
    threads(1)
    together = project(x, "gelu")
    threads(3)
    assert torch.equal(project(x, "gelu"), together)
    for rows in (slice(0, 1), slice(7, 12), slice(100, 131)):
        assert torch.equal(project(x[rows], "gelu"), together[rows])


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_matrix_gives_back_its_weight_and_its_rows(precision, is_table):
    for outputs, inputs in ((1, 1), (150, 191), (64, 64)):
        weight, exact = drawn(precision, outputs, inputs)
        matrix, ids = packed.Matrix(weight, is_table), torch.randint(outputs, (3, 7))
        torch.testing.assert_close(matrix.unpacked(), weight, atol=0, rtol=0)
        if isinstance(weight, packed.Quantized):
            exact = exact @ hadamard(inputs) * weight.input_scale
        assert (matrix.rows(ids) - exact[ids]).abs().max() < 1e-6
    assert matrix.precision == precision
    assert 1 <= matrix.nbytes / (weight.weight if isinstance(weight, tuple) else weight).nbytes < 1.4
    with pytest.raises(IndexError, match="64 in an embedding table of 64 rows"):
        matrix.rows(torch.tensor([64]))


@pytest.mark.parametrize("rows", [1, 20])
def test_parts_side_by_side_give_what_each_matrix_gives(rows):
    weights = [drawn(precision, 150, 70)[0] for precision in (*PRECISIONS, "int4")]
    weights[-1] = weights[-1]._replace(input_scale=weights[4].input_scale)  # so these two share their rounded inputs
    matrices, x, bias = list(map(packed.Matrix, weights)), torch.randn(rows, 70), torch.randn(150)
    whole = [packed.Projection(matrix.part(bias))(x) for matrix in matrices]
    chosen = [(3, 0, 150), (5, 64, 128), (4, 7, 9), (4, 9, 100), (0, 5, 5), (1, 130, 150), (1, 0, 130), (2, 1, 66)]
    project = packed.Projection(*(matrices[i].part(bias[start:stop], start, stop) for i, start, stop in chosen))
    assert torch.equal(project(x), torch.cat([whole[i][:, start:stop] for i, start, stop in chosen], 1))


def test_any_layout_and_empty_axes():
    weight, x = torch.randn(5, 8), torch.randn(2, 3, 1, 8, 4).transpose(-1, -2)
    torch.testing.assert_close(projection(weight)(x), x @ weight.T)
    torch.testing.assert_close(projection(weight.half())(x[0, 0, 0, 0]), weight.half().float() @ x[0, 0, 0, 0])
    assert projection(weight)(torch.empty(0, 3, 8)).shape == (0, 3, 5)
    assert projection(torch.empty(0, 8))(x).shape == (2, 3, 1, 4, 0)
    bias = torch.randn(5)
    for nothing in (torch.empty(5, 0), packed.Quantized(torch.empty(5, 0, dtype=torch.int8), torch.ones(5))):
        assert torch.equal(projection(nothing, bias)(torch.empty(2, 0)), bias.expand(2, 5))


def test_wrong_arguments_are_refused():
    project = projection(torch.randn(5, 8))
    for x in (torch.randn(2, 9), torch.randn(2, 8).half()):
        with pytest.raises(ValueError, match="float32 rows of width 8"):
            project(x)
    with pytest.raises(ValueError, match="bias"):
        projection(torch.randn(5, 8), torch.randn(4))
    with pytest.raises(ValueError, match="at most 65536 inputs"):
        projection(quantized(torch.randn(1, 65537)))
    with pytest.raises(ValueError, match="outside its matrix"):
        packed.Projection(packed.Matrix(torch.randn(5, 8)).part(stop=6))
    with pytest.raises(ValueError, match="differ in their inputs"):
        packed.Projection(*project.parts, packed.Matrix(torch.randn(5, 9)).part())
    with pytest.raises(ValueError, match="cannot multiply"):
        packed.Projection(packed.Matrix(torch.randn(5, 8), is_table=True).part())
    int4 = drawn("int4", 5, 40)[0]
    for wrong in ({"input_scale": None}, {"input_scale": torch.ones(65)}, {"scale": int4.scale.float()}):
        with pytest.raises(ValueError, match=r"scale|weight"):
            packed.Matrix(int4._replace(**wrong))
    with pytest.raises(ValueError, match="differ in their units"):
        packed.FeedForward(specs.FeedForwardSpec(project, projection(torch.randn(8, 6)), "relu"))


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("is_gated", [False, True])
def test_feed_forward(is_gated, rows):
    up, gate, down = torch.randn(75, 36) / 6, torch.randn(75, 36) / 6, torch.randn(36, 75) / 9
    x, gain = torch.randn(rows, 36), torch.rand(36) + 0.5
    normed = F.rms_norm(x.double(), [36], gain.double(), 1e-6)
    units = F.silu(normed @ gate.double().T) * (normed @ up.double().T) if is_gated else F.silu(normed @ up.double().T)
    feed_forward = specs.FeedForwardSpec(
        projection(torch.cat([gate, up]) if is_gated else up),
        projection(down),
        "silu",
        is_gated,
        specs.SublayerNorms(before=specs.NormSpec("rms", gain, None, 1e-6)),
    )
    assert (packed.FeedForward(feed_forward)(x) - units @ down.double().T).abs().max() < 5e-6
