"""Packed projections in the models that have no fused stack."""

import pytest
import torch
import transformers
from torch import nn

import headwise as hw
from tests.acceleration.helpers import PRECISIONS, accelerated, assert_near, in_float64, natively
from tests.tiny_models import FAMILIES, GENERATING, tiny_inputs, tiny_model, with_lively_weights

pytestmark = pytest.mark.usefixtures("without_gradients")
both_precisions = pytest.mark.parametrize("precision", PRECISIONS)


@pytest.mark.parametrize("family", FAMILIES)
@both_precisions
def test_every_family_leaves_no_projection_to_torch(family, precision):
    stock, batch = tiny_model(family), tiny_inputs(family, padded=False)
    model = accelerated(stock, precision)
    found, expected = natively(model, **batch), in_float64(stock, **batch)
    assert type(found) is type(expected)
    assert_near(found[0], expected[0], precision)
    assert precision in {part.precision for part in hw.explain_model(model)}
    assert (precision == "int8") == (not torch.allclose(found[0].double(), expected[0], atol=1e-4))


@pytest.mark.parametrize("family", GENERATING)
def test_generate(family):
    stock, batch = tiny_model(family), tiny_inputs(family)
    batch.pop("decoder_input_ids", None)
    options = {"max_new_tokens": 5, "num_beams": 2, "do_sample": False}
    assert torch.equal(natively(accelerated(stock).generate, **batch, **options), stock.generate(**batch, **options))


@both_precisions
def test_a_family_whose_heads_cannot_be_found(precision):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.BitNetConfig(**sizes, intermediate_size=48, vocab_size=64, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    stock, batch = with_lively_weights(transformers.BitNetForCausalLM(config)), tiny_inputs("llama", padded=False)
    with pytest.raises(ValueError, match="cannot tell where"):
        hw.list_heads(stock)
    assert_near(natively(accelerated(stock, precision, batches=[batch]), **batch)[0], stock(**batch)[0], precision)


@both_precisions
def test_our_layer(precision):
    torch.manual_seed(0)
    stock, x = hw.MultiHeadAttention(24, 4, num_kv_heads=2, rotary=hw.Rotary()).eval(), torch.randn(2, 3, 5, 24)
    model = accelerated(stock, precision, batches=[x])
    assert_near(natively(model, x, mask=hw.masks.causal()), in_float64(stock, x, mask=hw.masks.causal()), precision)
    with pytest.raises(TypeError, match="dtype"):
        model(x.double())
    assert natively(model, x[:0]).shape == (0, 3, 5, 24)


@both_precisions
@pytest.mark.parametrize("widths", [{}, {"kdim": 20, "vdim": 28}, {"bias": False, "add_zero_attn": True}])
def test_the_drop_in_layer(precision, widths):
    torch.manual_seed(0)
    stock = with_lively_weights(hw.compat.MultiheadAttention(24, 4, **widths))
    q, k, v = torch.randn(5, 2, 24), torch.randn(7, 2, stock.kdim), torch.randn(7, 2, stock.vdim)
    model = accelerated(stock, precision, batches=[{"query": q, "key": k, "value": v}])
    for inputs in [(q, k, v)] + [(q, q, q)] * ("kdim" not in widths):
        assert_near(natively(model, *inputs)[0], stock(*inputs)[0], precision)


@both_precisions
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_transformer_with_a_padded_batch(precision):
    torch.manual_seed(0)
    stock = nn.Transformer(24, 4, 2, 2, 40, batch_first=True).eval()
    source, target, hidden = torch.randn(2, 6, 24), torch.randn(2, 4, 24), torch.arange(6) >= torch.tensor([[6], [3]])
    masks = {"src_key_padding_mask": hidden, "memory_key_padding_mask": hidden}
    found = natively(accelerated(stock, precision), source, target, **masks)
    assert_near(found, stock(source, target, **masks), precision)
    assert_near(accelerated(stock, precision)(source, target, **masks), found)


def test_a_hook_takes_only_its_own_part_off_the_packed_path():
    stock, batch = tiny_model("llama"), tiny_inputs("llama", padded=False)
    model = accelerated(stock)
    for each in (stock, model):
        each.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, args, output: output * 2)
        each.model.layers[1].self_attn.v_proj.register_forward_hook(lambda _, args, output: -output)
    assert_near(model(**batch).logits, stock(**batch).logits)
    assert [part.name for part in hw.explain_model(model) if part.path == "torch"] == ["model", "model.layers.0.mlp"]
    assert "model.layers.*.self_attn.q_proj" in repr(hw.explain_model(model))


def test_the_experts_of_a_mixture_are_listed_with_the_reason():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(**sizes, moe_intermediate_size=16, num_experts=8, vocab_size=64)
    torch.manual_seed(0)
    model = hw.accelerate(transformers.Qwen3MoeForCausalLM(config).eval(), precision="int8", keep_float=False)
    parts = hw.explain_model(model)
    left = {part.name: part for part in parts if part.path == "torch"}
    assert list(left) == [f"model.layers.{layer}.mlp.experts" for layer in range(2)]
    assert all(part.precision == "float32" and "gate_up_proj" in part.reason for part in left.values())
    for name, weight in model.named_parameters():
        assert weight.numel() < 500 or any(name.startswith(f"{part.name}.") for part in parts)
