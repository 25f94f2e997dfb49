"""Fused encoder-decoders against the stock models with eager attention."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import headwise as hw
from headwise.acceleration import chunks
from headwise.acceleration.fast_path import language_model_of
from headwise.acceleration.packing import Unsupported
from headwise.models.adapters.calls import Source
from tests.acceleration.helpers import accelerated, assert_near, decoder, in_float64, natively, prompts
from tests.tiny_models import SEQ2SEQ, in_dtype, tiny_inputs

pytestmark = pytest.mark.usefixtures("without_gradients")
every_family = pytest.mark.parametrize("family", SEQ2SEQ)

FORMATS = [("float32", torch.float32), ("int8", torch.float32), ("int4", torch.float16), ("float32", torch.bfloat16)]
VARIANTS = [
    *((family, {}) for family in SEQ2SEQ),
    ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3}),
    ("t5", {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 7}),
    ("bart", {"scale_embedding": True, "decoder_layers": 1}),
    ("marian", {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 70, "scale_embedding": False}),
    ("whisper", {"decoder_layers": 3}),
]
TARGET = torch.randint(3, 64, (4, 11), generator=torch.Generator().manual_seed(1))


def seq2seq(family, **config):
    model = decoder(family, **{"attn_implementation": "eager", **config})
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.copy_(torch.linspace(-1, 1, model.final_logits_bias.numel()))
    return model


def sources(family, dtype=torch.float32):
    """Texts come whole, padded on either side, and with holes."""
    if family == "whisper":
        return {"input_features": tiny_inputs(family, batch=4)["input_features"].to(dtype)}
    return {name: prompts()[name] for name in ("input_ids", "attention_mask")}


def fused(model, **inputs):
    """The output of a call that both stacks must serve."""
    output = natively(model, **inputs)
    assert [stack.forward.fallback_reason for stack in (model.get_encoder(), model.get_decoder())] == [None, None]
    return output


def called(model, **inputs):
    return model(**inputs)


def by_pieces(run, model, batch, stops, cache=None):
    logits = []
    for start, stop in zip([0, *stops], stops, strict=False):
        output = run(model, **batch, decoder_input_ids=TARGET[:, start:stop], cache=cache)
        cache = output.cache
        logits.append(output.logits)
    return torch.cat(logits, 1)


@pytest.mark.parametrize(("family", "config"), VARIANTS)
def test_every_number_is_the_stock_one(family, config):
    stock, batch = seq2seq(family, **config), sources(family)
    model, options = accelerated(stock), {"labels": TARGET, "output_hidden_states": True}
    assert [part.path for part in hw.explain_model(model) if part.name.endswith("coder")] == ["fused", "fused"]
    found, expected = fused(model, **batch, **options), stock(**batch, **options)
    assert (type(found), list(found)) == (type(expected), list(expected))
    for name in expected.keys() - {"cache"}:
        torch.testing.assert_close(found[name], expected[name], atol=1e-4, rtol=1e-4)
    exact = in_float64(stock, **batch, decoder_input_ids=TARGET).logits
    assert_near(by_pieces(fused, model, batch, [1, 2, 7, 11]), exact)


@every_family
def test_every_way_to_give_the_input(family, monkeypatch):
    monkeypatch.setattr(chunks, "MOST_SLOTS", 4)
    stock, batch = seq2seq(family), sources(family) | {"decoder_input_ids": TARGET}
    model, keep = accelerated(stock), torch.ones_like(TARGET)
    keep[1, 7:] = keep[2, :3] = 0
    embeds = {"decoder_input_ids": None, "decoder_inputs_embeds": stock.get_decoder().embed_tokens(TARGET)}
    calls = [
        {"decoder_attention_mask": keep, "output_hidden_states": True},
        {"decoder_attention_mask": keep.bool(), "use_cache": False},
        {"decoder_input_ids": TARGET.int()},
        {"encoder_outputs": (torch.randn(4, 32, 13, generator=torch.Generator().manual_seed(0)).mT,)},
        embeds,
    ]
    if family == "whisper":
        calls += [{"decoder_position_ids": TARGET % 7}, {"attention_mask": torch.zeros(4, 20)}]
    else:
        calls += [
            {"input_ids": None, "inputs_embeds": stock.get_encoder().embed_tokens(batch["input_ids"])},
            {"attention_mask": batch["attention_mask"].float()},
            {"attention_mask": None},
        ]
    for call in calls:
        found, expected = fused(model, **batch | call), stock(**batch | call)
        assert list(found) == list(expected)
        assert_near(found.logits, expected.logits)
    found, expected = (run(each, **batch, return_dict=False) for run, each in ((fused, model), (called, stock)))
    assert (type(found), len(found)) == (tuple, len(expected))


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_what_the_stacks_cannot_do_is_left_to_the_model(family):
    stock, batch = seq2seq(family), sources(family) | {"decoder_input_ids": TARGET}
    model, empty_text, holes = accelerated(stock), batch["attention_mask"].clone(), torch.ones_like(TARGET)
    empty_text[1] = holes[:, 2] = 0
    calls = [
        lambda: {"attention_mask": empty_text},
        lambda: {"decoder_attention_mask": holes},
        lambda: {"output_attentions": True},
        lambda: {
            "cache": transformers.EncoderDecoderCache(*(transformers.StaticCache(stock.config, n) for n in (16, 13)))
        },
        lambda: {"cache": stock(**batch).cache, "use_cache": False},
    ]
    for call in calls:
        assert_near(model(**batch | call()).logits, stock(**batch | call()).logits)
    found, expected = (by_pieces(called, m, sources(family) | calls[0](), [1, 2, 3]) for m in (model, stock))
    assert_near(found, expected)


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_a_frozen_decoder_passes_gradients_to_the_encoder(family):
    stock, batch = seq2seq(family).requires_grad_(False), sources(family)
    gradients = []
    for model in (accelerated(stock), stock):
        weight = next(each for name, each in model.get_encoder().named_parameters() if "norm" in name)
        with torch.enable_grad():
            weight.requires_grad_()
            gradients += torch.autograd.grad(model(**batch, labels=TARGET).loss, weight)
    assert_near(*gradients)


@every_family
@pytest.mark.parametrize(("precision", "dtype"), FORMATS)
def test_a_text_has_the_same_bits_alone_in_pieces_and_in_steps(family, precision, dtype):
    stock, batch = seq2seq(family), sources(family, dtype)
    model = accelerated(in_dtype(copy.deepcopy(stock), dtype), precision, keep_float=dtype is torch.float32)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias = model.final_logits_bias.to(dtype)
    whole = fused(model, **batch, decoder_input_ids=TARGET, use_cache=False)
    exact = in_float64(stock, **batch, decoder_input_ids=TARGET).logits
    assert whole.logits.dtype == dtype
    assert (whole.logits - exact).norm() < (0.5 if precision == "int4" else 0.12) * exact.norm()
    assert torch.equal(by_pieces(fused, model, batch, [1, 2, 7, 11]), whole.logits)

    alone = {name: x[1:2] if family == "whisper" else x[1:2, :6] for name, x in batch.items()}
    assert torch.equal(fused(model, **alone, decoder_input_ids=TARGET[1:2]).logits[0], whole.logits[1])

    engine, source = language_model_of(model), Source(whole.encoder_last_hidden_state, batch.get("attention_mask"))
    cache = engine.new_cache()
    steps = [engine.step(ids, None, None, cache, ids.shape[1], source) for ids in TARGET.split([3, 1, 7], 1)]
    assert torch.equal(torch.cat(steps, 1), whole.logits.float())


@every_family
@pytest.mark.parametrize("cut_first", [True, False])
def test_uneven_and_emptied_layers(family, cut_first):
    def shrink(model):
        heads = ["encoder.0.*", "encoder.1.2", "decoder.0.*", "decoder.1.0", "cross.0.1", "cross.0.3", "cross.1.*"]
        return hw.remove_heads(model, heads)

    stock, batch = seq2seq(family), sources(family)
    model = accelerated(shrink(copy.deepcopy(stock))) if cut_first else shrink(accelerated(stock))
    expected = shrink(stock)(**batch, decoder_input_ids=TARGET).logits
    assert_near(by_pieces(fused, model, batch, [3, 4, 11]), expected)
    cache = fused(model, **batch, decoder_input_ids=TARGET[:, :4]).cache
    assert_near(stock(**batch, decoder_input_ids=TARGET[:, 4:], cache=cache).logits, expected[:, 4:])


@every_family
def test_the_cache_goes_between_fused_and_unfused_calls(family):
    stock, batch = seq2seq(family), sources(family)
    model, expected = accelerated(stock), stock(**batch, decoder_input_ids=TARGET).logits
    cache = stock(**batch, decoder_input_ids=TARGET[:, :2]).cache
    for at, run in enumerate([fused, called, fused, fused, called], 2):
        output = run(
            model, **batch, decoder_input_ids=TARGET[:, at, None], cache=cache, output_attentions=run is called
        )
        assert output.cache is cache
        assert_near(output.logits[:, 0], expected[:, at])


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_the_cache_is_copied_reordered_and_cropped_with_no_page_copied(family):
    stock, batch = seq2seq(family), sources(family)
    model, expected = accelerated(stock), stock(**batch, decoder_input_ids=TARGET).logits
    cache, order = fused(model, **batch, decoder_input_ids=TARGET[:, :6]).cache, torch.tensor([3, 3, 0, 1, 2])
    assert isinstance(cache, transformers.EncoderDecoderCache)
    twin, pickled, size = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache.nbytes
    cache.reorder_cache(order)
    assert cache.nbytes == size > 0
    cache.crop(-2)
    moved = {name: x[order] for name, x in batch.items()}
    assert_near(fused(model, **moved, decoder_input_ids=TARGET[order, 4:], cache=cache).logits, expected[order, 4:])
    for other in (twin, pickled):
        assert_near(fused(model, **batch, decoder_input_ids=TARGET[:, 6:], cache=other).logits, expected[:, 6:])


def test_the_copies_of_a_text_share_one_projection_of_it():
    model, batch = accelerated(seq2seq("bart")), sources("bart") | {"decoder_input_ids": TARGET}
    once = fused(model, **batch)
    thrice = fused(model, **{name: x.repeat_interleave(3, 0) for name, x in batch.items()})
    assert thrice.cache.cross_attention_cache.nbytes == once.cache.cross_attention_cache.nbytes
    assert torch.equal(thrice.logits[2::3], once.logits)


def test_a_step_that_fails_leaves_the_cache_as_it_was():
    model, batch = accelerated(seq2seq("bart")), sources("bart")
    engine, source = language_model_of(model), Source(model.get_encoder()(**batch)[0], batch["attention_mask"])
    cache = engine.new_cache()
    with pytest.raises(Unsupported):
        engine.step(TARGET + 64, None, None, cache, 1, source._replace(states=-source.states))
    assert (cache.get_seq_length(), cache.nbytes) == (0, 0)
    logits = engine.step(TARGET, None, None, cache, 11, source)
    assert torch.equal(logits, fused(model, **batch, decoder_input_ids=TARGET).logits)


def test_a_relative_bias_reaches_as_far_as_the_text():
    stock, ids = seq2seq("t5"), TARGET[:1].repeat(1, 48)
    model = accelerated(stock)
    for length in (5, 528):
        batch = {"input_ids": ids[:, :length], "decoder_input_ids": ids[:, :length]}
        assert_near(fused(model, **batch).logits, stock(**batch).logits)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("t5", "decoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"),
        ("t5", "decoder.block.1.layer.1.EncDecAttention.k.weight"),
        ("bart", "final_logits_bias"),
        ("bart", "model.decoder.embed_positions.weight"),
        ("whisper", "model.encoder.conv2.weight"),
    ],
)
def test_a_write_is_seen(family, name):
    stock, batch = seq2seq(family), sources(family)
    model = accelerated(stock)
    before = fused(model, **batch, labels=TARGET).logits
    for each in (stock, model):
        each.state_dict()[name].mul_(-2)
    expected = stock(**batch, decoder_input_ids=TARGET)
    engine, source = language_model_of(model), Source(model.get_encoder()(**batch)[0], batch.get("attention_mask"))
    assert_near(engine.step(TARGET, None, None, engine.new_cache(), 11, source), expected.logits)
    assert not torch.allclose(fused(model, **batch, labels=TARGET).logits, before, atol=1e-3)


def _other_convolution(model):
    model.model.encoder.conv1.padding_mode = "reflect"


def _no_cross_attention(model):
    model.decoder.block[1].is_decoder = False


def _other_scale(model):
    model.model.decoder.embed_scale = 3.0


def _plain_table(model):
    model.model.encoder.embed_tokens = nn.Embedding.from_pretrained(model.model.shared.weight)


@pytest.mark.parametrize(
    ("family", "alter"),
    [("whisper", _other_convolution), ("t5", _no_cross_attention), ("marian", _other_scale), ("bart", _plain_table)],
)
def test_a_change_to_a_module_is_seen(family, alter):
    stock, batch = seq2seq(family, scale_embedding=True), sources(family) | {"decoder_input_ids": TARGET}
    model = accelerated(stock)
    before = fused(model, **batch).logits
    for each in (stock, model):
        alter(each)
        each.eval()
    assert_near(model(**batch).logits, expected := stock(**batch).logits)
    assert not torch.allclose(before, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["model", "model.decoder", "model.decoder.layers.1.encoder_attn", "lm_head"])
def test_a_hook_on_the_way_to_the_logits_stops_the_steps(name):
    model = accelerated(seq2seq("bart"))
    with model.get_submodule(name).register_forward_hook(lambda *_: None), pytest.raises(Unsupported, match="hook"):
        language_model_of(model)


@pytest.mark.parametrize(
    ("family", "architecture"),
    [
        ("t5", "T5EncoderModel"),
        ("t5", "T5ForTokenClassification"),
        ("bart", "BartForSequenceClassification"),
        ("bart", "BartForCausalLM"),
        ("whisper", "WhisperForAudioClassification"),
    ],
)
def test_other_heads(family, architecture):
    stock, batch = seq2seq(family, architecture=architecture), sources(family)
    if family == "bart":
        batch["input_ids"][:, 5] = stock.config.eos_token_id
    model = accelerated(stock)
    assert_near(natively(model, **batch)[0], stock(**batch)[0])
    assert ("fused" in {part.path for part in hw.explain_model(model)}) == (architecture != "BartForCausalLM")


def test_t5_in_float16_keeps_its_last_projections_in_float32(tmp_path):
    (stock := seq2seq("t5")).save_pretrained(tmp_path)
    half, batch = type(stock).from_pretrained(tmp_path, dtype=torch.float16), sources("t5") | {"labels": TARGET}
    model = accelerated(half)
    logits = fused(model, **batch).logits
    assert logits.dtype == torch.float16
    torch.testing.assert_close(logits.float(), stock(**batch).logits, atol=0.02, rtol=0.02)
    found, expected = (each(**batch, output_hidden_states=True).decoder_hidden_states for each in (model, half))
    assert [state.dtype for state in found] == [state.dtype for state in expected]


def test_sound_of_another_length_raises_as_in_stock():
    with pytest.raises(ValueError, match="length 20"):
        accelerated(seq2seq("whisper"))(torch.zeros(1, 8, 19), labels=TARGET[:1])
