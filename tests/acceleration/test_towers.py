"""Fused models of images, and the two towers of CLIP and SigLIP, against the stock ones with eager attention."""

import copy

import pytest
import torch
import transformers
from torch import nn

import headwise as hw
from headwise.acceleration.fused import FusedStack
from tests.acceleration.helpers import PRECISIONS, accelerated, assert_near, natively, prompts
from tests.models.helpers import zeroed
from tests.tiny_models import SMALL, VOCAB, in_dtype, tiny_inputs, tiny_model, with_lively_weights

pytestmark = pytest.mark.usefixtures("without_gradients")

PAIRS = ("CLIP", "Siglip")
VARIANTS = [
    ("vit", {"architecture": "ViTModel"}),
    ("vit", {"architecture": "ViTModel", "qkv_bias": False, "image_size": (16, 24)}),
    ("dinov2", {}),
    ("dinov2", {"use_swiglu_ffn": True, "drop_path_rate": 0.1}),
    *((pair, {"tower": tower}) for pair in PAIRS for tower in ("text_model", "vision_model")),
    ("CLIP", {"tower": "text_model", "eos_token_id": 5}),
]
every_variant = pytest.mark.parametrize(("family", "config"), VARIANTS)


def two_towers(pair, **text):
    kind = getattr(transformers, f"{pair}Model")
    text = {**SMALL, "vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, **text}
    config = kind.config_class(text_config=text, vision_config={**SMALL, "image_size": 16, "patch_size": 4})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return lively(with_lively_weights(kind._from_config(config, attn_implementation="eager")))


def lively(model):
    """Norms and layer scales start out as all ones."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.ndim != 2:
            weight += 0.1 * torch.randn(weight.shape, generator=generator)
    return model


def pixels(height=16, width=16):
    return torch.randn(4, 3, height, width, generator=torch.Generator().manual_seed(0))


def model_and_batch(family, config):
    config = dict(config)
    if (tower := config.pop("tower", None)) is None:
        model = lively(tiny_model(family, attn_implementation="eager", **config))
        return model, {"pixel_values": pixels(*config.get("image_size", ()))}
    model, ids = getattr(two_towers(family, **config), tower), prompts()["input_ids"]
    ids[:, 4] = 5
    text = {"input_ids": ids, "attention_mask": prompts()["attention_mask"]}
    return model, text if tower == "text_model" else {"pixel_values": pixels()}


def fused(model, **inputs):
    output = natively(model, **inputs)
    assert model.forward.fallback_reason is None
    return output


@every_variant
def test_every_number_is_the_stock_one(family, config):
    stock, batch = model_and_batch(family, config)
    model = accelerated(stock)
    assert hw.explain_model(model)[0][1:] == ("fused", "float32", "")
    for options in ({}, {"output_hidden_states": True}, {"output_hidden_states": True, "return_dict": False}):
        found, expected = fused(model, **batch, **options), stock(**batch, **options)
        assert type(found) is type(expected)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@every_variant
@pytest.mark.parametrize(("precision", "dtype"), [("int8", torch.float32), ("float32", torch.bfloat16)])
def test_a_sample_has_the_same_bits_in_any_batch(family, config, precision, dtype):
    stock, batch = model_and_batch(family, config)
    model = accelerated(in_dtype(copy.deepcopy(stock), dtype), precision, keep_float=False)
    together, alone = fused(model, **batch), fused(model, **{name: x[1:2] for name, x in batch.items()})
    assert together[0].dtype == dtype
    assert_near(together[0], stock(**batch)[0], "int8", batch.get("attention_mask"))
    real = batch["attention_mask"][1].bool() if "attention_mask" in batch else ...
    assert torch.equal(alone[0][0, real], together[0][1, real])
    assert torch.equal(alone.pooler_output[0], together.pooler_output[1])


@pytest.mark.parametrize(("family", "config"), [VARIANTS[0], VARIANTS[2], VARIANTS[5], VARIANTS[7]])
def test_images_of_other_sizes_and_writes_to_what_is_added_to_them(family, config):
    stock, _ = model_and_batch(family, config)
    model, options = accelerated(stock), {} if family == "dinov2" else {"interpolate_pos_encoding": True}
    for name in [name for name, _ in stock.embeddings.named_parameters()]:
        for image in (pixels(), pixels(26, 17).double()):
            assert_near(fused(model, pixel_values=image, **options)[0], stock(image, **options)[0])
        for each in (stock, model):
            each.embeddings.get_parameter(name).data += 0.5
    assert_near(fused(model, pixel_values=pixels())[0], stock(pixels())[0])
    for wrong in (pixels()[:, :2], pixels()[0], *([pixels(24, 24)] if options else [])):
        with pytest.raises((ValueError, RuntimeError)) as expected:
            stock(wrong)
        with pytest.raises(expected.type):
            model(wrong)


def test_masks_of_patches_and_gradients_of_pixels():
    stock, keep = lively(tiny_model("dinov2")).requires_grad_(False), torch.arange(5) != torch.arange(4)[:, None]
    model = accelerated(stock)
    assert_near(fused(model, pixel_values=pixels(), attention_mask=keep)[0], stock(pixels(), attention_mask=keep)[0])
    assert_near(model(pixels(), keep[:, 1:])[0], stock(pixels(), keep[:, 1:])[0])
    with torch.enable_grad():
        image = pixels().requires_grad_()
        assert_near(*(torch.autograd.grad(each(image).pooler_output.sin().sum(), image)[0] for each in (model, stock)))


@pytest.mark.parametrize(("family", "slots"), [("ViT", 1), ("Dinov2", 5)])
def test_a_classifier_gets_only_the_positions_that_it_reads(family, slots, monkeypatch):
    stock = lively(tiny_model(family.lower(), architecture=f"{family}ForImageClassification"))
    asked, run = [], FusedStack.run
    monkeypatch.setattr(FusedStack, "run", lambda self, *args: asked.append(len(args[1])) or run(self, *args))
    assert_near(natively(accelerated(stock), pixels()).logits, stock(pixels()).logits)
    assert asked == [slots]


def test_patches_that_are_not_the_familys_own_are_left_to_the_model():
    stock = lively(tiny_model("vit"))
    model = accelerated(stock)
    for each in (stock, model):
        patches = each.vit.embeddings.patch_embeddings
        patches.projection = nn.Sequential(patches.projection, nn.Tanh()).eval()
        patches.projection.weight = patches.projection[0].weight
    assert_near(model(pixels()).logits, stock(pixels()).logits)
    assert hw.explain_model(model)[0].path == "torch"


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_two_towers_patched_pruned_fused_and_saved(pair, precision, tmp_path):
    stock, batch = two_towers(pair), tiny_inputs("bert") | tiny_inputs("vit")
    assert_near(hw.patch(copy.deepcopy(stock))(**batch).logits_per_image, stock(**batch).logits_per_image)
    towers = [head for head in hw.list_heads(stock) if "head" not in head.stack]
    heads = [head for head in towers if head.layer == 0 or head.index == 2]
    expected = zeroed(stock, heads)(**batch)
    model = accelerated(hw.remove_heads(stock, heads), precision)
    found = natively(model, **batch)
    assert {part.name for part in hw.explain_model(model) if part.path == "fused"} >= {"text_model", "vision_model"}
    hw.save(model, tmp_path / "model")
    loaded = hw.load(tmp_path / "model")(**batch)
    for name in ("text_embeds", "image_embeds"):
        assert_near(found[name], expected[name], precision)
        assert_near(loaded[name], found[name])
