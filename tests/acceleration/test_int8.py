"""Rounding, smoothing, and the state that a checkpoint keeps."""

import copy

import pytest
import torch

import headwise as hw
from headwise.acceleration import storage
from headwise.acceleration.rounding import coarse, dequantize, quantize
from tests.acceleration.helpers import accelerated, assert_near, encoder, natively, texts
from tests.tiny_models import FAMILIES, tiny_inputs, tiny_model

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.mark.parametrize("seed", range(5))
def test_rounding_is_within_half_a_step_and_changes_nothing_the_second_time(seed):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(3000, 97, generator=generator) * torch.logspace(-20, 20, 3000)[:, None]
    weight[5] = 0
    input_scale = coarse(torch.randn(97, generator=generator).mul(2).exp())
    first = quantize(weight, input_scale, turned=False)
    kept = dequantize(first)
    assert ((kept.double() - weight).abs() <= 0.5001 * first.scale[:, None].double() * input_scale).all()
    assert all(map(torch.equal, quantize(kept, input_scale, turned=False)[:3], first[:3]))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stored_state_gives_the_same_bits(family):
    stock, batch = tiny_model(family), tiny_inputs(family)
    model = accelerated(stock, "int8", batches=[batch], skip_padding=False)
    settings, weights = storage.settings_of(model), storage.quantized_weights(model)
    assert settings == {"precision": "int8", "skip_padding": False}
    for name in weights:
        stock.get_parameter(name).zero_()
    storage.resume(stock, settings, weights)
    assert torch.equal(natively(stock, **batch)[0], natively(model, **batch)[0])
    torch.testing.assert_close(dict(storage.quantized_weights(stock)), dict(weights), rtol=0, atol=0)
    matrices = sum(
        weight.numel()
        for name, weight in stock.named_parameters()
        if weight.ndim == 2 and "embed_positions" not in name
    )
    assert sum(each.weight.numel() for each in weights.values()) > 0.95 * matrices


def test_integers_of_another_shape_are_refused():
    model, name = encoder(), "pooler.dense.weight"
    with pytest.raises(ValueError, match=r"\[32, 32\]; got integers for \[31, 32\]"):
        storage.resume(model, {}, {name: quantize(model.get_parameter(name)[1:], None)})
    assert storage.settings_of(model) is None


@pytest.mark.parametrize("batches", [None, [tiny_inputs("gpt2", seed=1, length=30)]], ids=["data-free", "calibrated"])
def test_smoothing_undoes_an_outlier_channel(batches):
    stock, batch = tiny_model("gpt2"), tiny_inputs("gpt2", padded=False)
    for block in stock.transformer.h:  # the same function, with one input 300 times the others
        for norm, projection in ((block.ln_1, block.attn.c_attn), (block.ln_2, block.mlp.c_fc)):
            norm.weight[3] *= 300
            norm.bias[3] *= 300
            projection.weight[3] /= 300
    assert_near(natively(accelerated(stock, "int8", batches=batches), **batch)[0], stock(**batch)[0], "int8")


def test_calibration_ignores_padding_and_leaves_no_trace():
    stock, batch = encoder().train(), texts()
    other = batch | {"input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 77)}
    state = torch.get_rng_state()
    models = [accelerated(stock, "int8", batches=batches) for batches in (iter([batch]), [other], None)]
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in models[0].modules())
    first, second, data_free = (natively(model.eval(), **batch)[0] for model in models)
    assert torch.equal(first, second)
    assert not torch.equal(first, data_free)


def test_chosen_projections_stay_in_float32():
    stock, batch = encoder(), texts()
    model = accelerated(stock, "int8")
    stored, expected = len(storage.quantized_weights(model)), stock(**batch)[0]
    error = (natively(model, **batch)[0] - expected).norm()
    spared = ("encoder.layer.0", "encoder.layer.1", "encoder.layer.2.attention")
    left = {name: each for name, each in storage.quantized_weights(model).items() if not name.startswith(spared)}
    storage.resume(model, storage.settings_of(model), left, keep_float=True)
    assert (natively(copy.deepcopy(model), **batch)[0] - expected).norm() < 0.8 * error
    assert torch.equal(natively(model, **batch)[0], natively(copy.deepcopy(model), **batch)[0])
    assert hw.explain_model(model)[0].precision == "float32 and int8"
    assert len(storage.quantized_weights(model)) == stored - 16
