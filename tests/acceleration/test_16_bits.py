"""bfloat16 and float16 models accelerate as they are."""

import copy

import pytest
import torch

import headwise as hw
from tests.acceleration.helpers import PRECISIONS, accelerated, assert_near, in_float64, natively
from tests.tiny_models import tiny_inputs, tiny_model

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("error::UserWarning")]
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@both_dtypes
@pytest.mark.parametrize("family", ["bert", "llama", "t5", "bloom"])
def test_it_is_about_as_near_to_float64_as_stock_is(family, dtype):
    stock, batch = tiny_model(family).to(dtype), tiny_inputs(family, padded=False)
    model, exact = accelerated(stock), in_float64(stock, **batch).logits
    found, expected = natively(model, **batch).logits, stock(**batch).logits
    assert found.dtype == expected.dtype
    assert (found - exact).norm() <= 2 * (expected - exact).norm()
    assert {part.precision for part in hw.explain_model(model)} == {str(dtype).removeprefix("torch.")}


@pytest.mark.parametrize("precision", [*PRECISIONS, "int4"])
@pytest.mark.parametrize(("family", "dtype"), [("bert", torch.float16), ("llama", torch.bfloat16)], ids=str)
def test_with_no_floats(family, precision, dtype):
    stock, batch = tiny_model(family).to(dtype), tiny_inputs(family, padded=False)
    model = accelerated(stock, precision, batches=[batch], keep_float=False)
    found, state = natively(model, **batch).logits, model.state_dict()
    assert {found.dtype, model.dtype, *(value.dtype for value in state.values())} == {dtype}
    assert_near(found, in_float64(model, **batch).logits, "int8")
    assert torch.equal(natively(copy.deepcopy(model).train().eval(), **batch).logits, found)
    if precision == "float32":
        torch.testing.assert_close(state, stock.state_dict(), rtol=0, atol=0)


@both_dtypes
def test_a_projection_sums_in_float32_and_sees_a_write(dtype):
    torch.manual_seed(0)
    layer, x = hw.accelerate(hw.MultiHeadAttention(256, 4).eval().to(dtype)), torch.randn(9, 256).to(dtype)
    for _ in range(2):
        exact = x.double() @ layer.q_proj.weight.double().T + layer.q_proj.bias.double()
        torch.testing.assert_close(natively(layer.q_proj, x).double(), exact, atol=1e-5, rtol=torch.finfo(dtype).eps)
        layer.q_proj.weight.data[3, 5] += 1
    with pytest.raises(RuntimeError, match="dtype"):
        layer.q_proj(x.float())
