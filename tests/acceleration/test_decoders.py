"""Fused decoders against the stock models with eager attention, in float64."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import headwise as hw
from headwise.acceleration import chunks
from headwise.acceleration.fast_path import language_model_of
from headwise.acceleration.packing import Unsupported
from headwise.models.heads import structure_of
from headwise.models.removal import cut
from tests.acceleration.helpers import DECODERS, accelerated, assert_near, decoder, fused, in_float64, natively, prompts

pytestmark = pytest.mark.usefixtures("without_gradients")

FORMATS = [("float32", torch.float32), ("int8", torch.float32), ("int4", torch.float16), ("float32", torch.bfloat16)]
IDS = prompts()["input_ids"][:1]
LONG = {"rope_type": "longrope", "original_max_position_embeddings": 8, "factor": 4.0, "rope_theta": 100.0}
LONG |= {"short_factor": [1.0, 1.5], "long_factor": [3.0, 5.0], "partial_rotary_factor": 0.5}
WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
VARIANTS = [
    *((family, {}) for family in DECODERS),
    ("gpt2", {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 8}),
    ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 8, "max_position_embeddings": 32}),
    ("phi3", {"sliding_window": 5}),
    ("qwen2", WINDOWS),
    ("qwen3", WINDOWS),
    ("gemma3", {"final_logit_softcapping": 1.5, "attn_logit_softcapping": 1.0}),  # it ignores the second
]


def by_pieces(run, model, batch, stops):
    """The logits of a batch that is fed up to each stop in turn."""
    cache, logits = None, []
    for start, stop in zip([0, *stops], stops, strict=False):
        piece = {name: x[:, 0 if name == "attention_mask" else start : stop] for name, x in batch.items()}
        output = run(model, **piece, cache=cache)
        cache = output.cache
        logits.append(output.logits)
    return torch.cat(logits, 1)


def called(model, **inputs):
    return model(**inputs)


@pytest.mark.parametrize(("family", "config"), VARIANTS)
def test_every_number_is_the_stock_one(family, config):
    stock, batch = decoder(family, attn_implementation="eager", **config), prompts()
    model, options = accelerated(stock), {"labels": batch["input_ids"], "output_hidden_states": True}
    assert hw.explain_model(model)[0].path == "fused"
    found, expected = fused(model, **batch, **options), stock(**batch, **options)
    assert (type(found), list(found)) == (type(expected), list(expected))
    for ours, theirs in zip((*found[:2], *found.hidden_states), (*expected[:2], *expected.hidden_states), strict=True):
        assert_near(ours, theirs)
    if "reorder_and_upcast_attn" not in config:  # which refuses float64
        assert_near(fused(model, IDS).logits, in_float64(stock, input_ids=IDS).logits)
    found, expected = (by_pieces(run, m, batch, [6, 7, 12, 13]) for run, m in ((fused, model), (called, stock)))
    assert_near(found, expected, keep=batch["attention_mask"])


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma3"])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_every_way_to_give_the_input(family, monkeypatch):
    monkeypatch.setattr(chunks, "MOST_SLOTS", 5)
    stock, batch = decoder(family), prompts()
    model, (ids, keep, positions) = accelerated(stock), batch.values()
    calls = [
        {"input_ids": ids.int(), "attention_mask": keep.bool(), "output_hidden_states": True},
        {"input_ids": ids.T.contiguous().T, "attention_mask": keep.float(), "use_cache": False},
        {"input_ids": ids, "position_ids": torch.arange(13)[None] % 5},  # with a cache, these are one text
        {"inputs_embeds": stock.get_input_embeddings()(ids), "attention_mask": keep},
        batch | {"token_type_ids": ids.flip(1)},
        batch | {"position_ids": positions * 70 if family == "gpt2" else positions * 400 - 7},
        *(batch | {"logits_to_keep": kept} for kept in (1, 7, 20, torch.tensor([0, 4]))),
        {"input_ids": ids[2:3], "attention_mask": keep[2:3], "logits_to_keep": 2},
    ]
    for call in calls:
        found, expected = fused(model, **call), stock(**call)
        assert list(found) == list(expected)
        assert_near(found.logits, expected.logits)
    for name in ("cache", "past_key_values"):
        for uses in (True, False):
            found, expected = (
                run(each.base_model, input_ids=IDS, use_cache=uses, return_dict=False, **{name: each(IDS).cache})
                for run, each in ((fused, model), (called, stock))
            )
            assert (type(found), len(found)) == (tuple, len(expected))
            assert_near(found[0], expected[0])


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_what_the_stack_cannot_do_is_left_to_the_model(family):
    stock = decoder(family, attn_implementation="eager")
    model = accelerated(stock)
    calls = [
        lambda: {"position_ids": torch.arange(13)[None] % 5, "use_cache": False},
        lambda: {"attention_mask": torch.zeros(1, 1, 13, 13)},
        lambda: {"cache": transformers.StaticCache(stock.config, 16)},
        lambda: {"is_causal": False},
        lambda: {"output_attentions": True},
    ]
    for call in calls:
        assert_near(natively(model, IDS, **call()).logits, stock(IDS, **call()).logits)
        assert "not fused" in hw.explain_model(model)[0].reason
    assert_near(model(IDS, output_attentions=True).attentions[1], stock(IDS, output_attentions=True).attentions[1])
    fused(model, IDS)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"is_causal": False}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gpt2", {"add_cross_attention": True}),
        ("llama", {"sliding_window": 4}),  # only its cache has this window
    ],
)
def test_a_config_that_does_more(family, config):
    stock, batch = decoder(family, attn_implementation="eager", **config), {"input_ids": IDS}
    assert_near(by_pieces(natively, accelerated(stock), batch, [9, 13]), by_pieces(called, stock, batch, [9, 13]))


def foreign_norm(model):
    model.model.norm = decoder("llama").model.norm


CHANGES = {
    "window": lambda model: setattr(model.config, "sliding_window", 2),
    "layer types": lambda model: model.config.layer_types.reverse(),
    "depth": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "last layer": lambda model: model.model.layers.pop(1),
    "order": lambda model: model.model.layers.append(model.model.layers.pop(0)),
    "angles": lambda model: model.model.rotary_emb.inv_freq.data.mul_(0.5),
    "embedding scale": lambda model: model.model.embed_tokens.embed_scale.fill_(2),
    "logit cap": lambda model: setattr(model.config, "final_logit_softcapping", 0.5),
    "score cap": lambda model: setattr(model.model.layers[0].self_attn, "attn_logit_softcapping", 0.3),
    "torch's norm": lambda model: setattr(model.model.layers[0], "input_layernorm", nn.LayerNorm(48)),
    "another family's norm": foreign_norm,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(change):
    stock = decoder("gemma2", attn_implementation="eager")
    model = accelerated(stock)
    before = fused(model, IDS).logits
    for each in (stock, model):
        CHANGES[change](each)
    expected = stock(IDS).logits
    assert (expected - before).abs().max() > 1e-2
    assert_near(model(IDS).logits, expected)


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_a_classifier_skips_padding_unless_it_reads_some(family):
    name = type(decoder(family)).__name__.replace("LMHeadModel", "For").removesuffix("CausalLM")
    stock, batch = decoder(family, architecture=f"{name}SequenceClassification"), prompts()
    model = accelerated(stock)
    assert "skips padded" in hw.explain_model(model)[0].reason
    embeds = stock.get_input_embeddings()(batch["input_ids"])
    for call in ({}, {"input_ids": batch["input_ids"] + 1}, {"input_ids": None, "inputs_embeds": embeds}):
        assert_near(fused(model, **batch | call).logits, stock(**batch | call).logits)


def test_a_language_model_is_not_advised_to_skip_padding():
    assert "skips padded positions in generate" in hw.explain_model(accelerated(decoder()))[0].reason


def test_skipped_padding_is_zero():
    stock, batch = decoder(architecture="LlamaModel"), prompts()
    found = fused(accelerated(stock, skip_padding=True), **batch)[0]
    assert_near(found, stock(**batch)[0] * batch["attention_mask"][..., None])


@pytest.mark.parametrize("family", DECODERS)
def test_pruned(family):
    stock, batch = decoder(family, num_hidden_layers=3, **{"gemma3": {"layer_types": None}}.get(family, {})), prompts()
    hw.remove_heads(stock, [head for head in hw.list_heads(stock) if head.layer == 0 or head in ("1.0", "2.1", "2.2")])
    for group, kept in zip(structure_of(stock).feed_forwards, ([1, 5, 6], [], range(17)), strict=True):
        cut(group, kept)
    model, stops = accelerated(stock), [5, 9, 13]
    assert_near(by_pieces(fused, model, batch, stops), stock(**batch).logits, keep=batch["attention_mask"])
    for first, second in ((model, stock), (stock, model)):
        assert_near(second(IDS[:, 9:], cache=first(IDS[:, :9]).cache).logits, stock(IDS).logits[:, 9:])


@pytest.mark.parametrize(
    ("family", "precision", "dtype"),
    [
        pytest.param(
            family, *each, marks=() if family in ("gpt2", "gemma2") or each is FORMATS[0] else pytest.mark.slow
        )
        for family in DECODERS
        for each in FORMATS
    ],
)
def test_a_text_has_the_same_bits_however_it_comes(family, precision, dtype, monkeypatch):
    stock = decoder(family)
    model = accelerated(copy.deepcopy(stock).to(dtype), precision, batches=[{"input_ids": IDS}])
    text, keep = IDS[:, :9], torch.ones(3, 13, dtype=torch.long)
    keep[1, 9:] = keep[2, :4] = 0
    ids = IDS.flip(1).expand(3, -1).masked_scatter(keep.bool() & (torch.arange(3) > 0)[:, None], text.repeat(2, 1))
    batch = {"input_ids": ids, "attention_mask": keep, "position_ids": (keep.cumsum(1) - 1).clamp(min=0)}
    alone = fused(model, text).logits
    assert alone.dtype == dtype
    assert torch.cosine_similarity(alone.flatten().float(), stock(text).logits.flatten(), dim=0) > 0.9

    def check(logits):
        assert torch.equal(logits[1:][keep[1:].bool()], alone[0].repeat(2, 1))

    check(fused(model, **batch).logits)
    check(fused(model, **batch, use_cache=False).logits)
    check(by_pieces(fused, model, batch, range(1, 14)))
    check(by_pieces(fused, model, batch, [3, 11, 13]))
    assert torch.equal(fused(model, text, logits_to_keep=2).logits, alone[:, -2:])
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(2 if threads == 1 else 1)
        check(fused(model, **batch).logits)
    finally:
        torch.set_num_threads(threads)
    monkeypatch.setattr(chunks, "MOST_SLOTS", 2)
    check(fused(model, **batch).logits)
    engine = language_model_of(model)
    cache = engine.new_cache()
    stepped = engine.step(*batch.values(), cache, 5)
    assert stepped.dtype == torch.float32
    assert torch.equal(stepped[2], alone[0, -5:].float())
    cache.crop(-4)
    assert torch.equal(engine.step(ids[:, 9:], keep, batch["position_ids"][:, 9:], cache, 4)[2], stepped[2, 1:])


def test_angles_have_the_same_bits_in_their_table_and_beyond_it():
    model, positions = accelerated(decoder()), torch.arange(4088, 4101)[None]
    batch = {"input_ids": IDS, "position_ids": positions}
    assert torch.equal(by_pieces(fused, model, batch, range(1, 14)), fused(model, **batch).logits)


def test_chunks_share_a_scaling_that_reads_the_length(monkeypatch):
    monkeypatch.setattr(chunks, "MOST_SLOTS", 3)
    stock = decoder(rope_parameters={"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=8)
    model = accelerated(stock)
    engine = language_model_of(model)
    assert_near(fused(model, IDS).logits, stock(IDS).logits)
    assert engine.reads_length
    assert language_model_of(model).stack is engine.stack


def test_greedy_tokens_in_int8_depend_on_neither_padding_nor_the_cache():
    model = accelerated(decoder("gpt2"), "int8")
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "output_logits": True, "return_dict_in_generate": True}
    padded = nn.functional.pad(IDS, (8, 0))
    expected = torch.stack(model.generate(IDS, **options).logits)
    for call in ({"input_ids": padded, "attention_mask": padded.ne(0).long()}, {"input_ids": IDS, "use_cache": False}):
        assert torch.equal(torch.stack(model.generate(**call, **options).logits), expected)


@pytest.mark.parametrize("most_slots", [2, 512])
def test_a_wrong_prompt_fails_as_in_stock_and_leaves_the_cache(most_slots, monkeypatch):
    monkeypatch.setattr(chunks, "MOST_SLOTS", most_slots)
    stock = decoder("gpt2", n_positions=12)
    model = accelerated(stock)
    cache = fused(model, IDS[:, :4]).cache
    for wrong in (IDS[:, 4:], torch.tensor([[5, 5, 5, 64]])):
        for each in (stock, model):
            with pytest.raises(IndexError, match="index out of range in self"):
                each(wrong, cache=cache)
        with pytest.raises(Unsupported):
            language_model_of(model).step(wrong, None, 4 + torch.arange(wrong.shape[1])[None], cache, 1)
    assert torch.equal(fused(model, IDS[:, 4:12], cache=cache).logits, fused(model, IDS[:, :12]).logits[:, 4:])


@pytest.mark.parametrize("family", ["gpt2", "gemma3"])
def test_heads_stay_visible_in_the_middle_of_a_generation(family):
    stock, found = decoder(family, attn_implementation="eager"), []
    for model in (accelerated(stock), stock):
        cache = model(IDS[:, :6]).cache
        with hw.gate_heads(model, {"0.1": 0.0}), hw.record(model, ["0.2", "1.0"]) as maps:
            gated = (called if model is stock else natively)(model, input_ids=IDS[:, 6:9], cache=cache).logits
            with pytest.raises(Unsupported):
                language_model_of(model)
        after = (called if model is stock else fused)(model, input_ids=IDS[:, 9:], cache=cache).logits
        found.append((gated, after, maps["0.2"], maps["1.0"]))
    for ours, theirs in zip(*found, strict=True):
        assert_near(ours, theirs)
    assert (found[0][0] - stock(IDS).logits[:, 6:9]).abs().max() > 1e-2


def test_a_gate_that_has_ended_leaves_the_engine_as_it_was():
    model = accelerated(decoder())
    engine = language_model_of(model)
    with hw.gate_heads(model, {"0.1": 0.0}), hw.record(model):
        model(IDS)
    assert language_model_of(model) == engine


@pytest.mark.parametrize("part", ["", "model", "lm_head", "model.norm", "model.rotary_emb"])
def test_no_step_passes_a_hook_or_a_replaced_forward_by(part):
    model = accelerated(decoder())
    module = model.get_submodule(part)
    with module.register_forward_hook(lambda *_: None), pytest.raises(Unsupported, match="hook"):
        language_model_of(model)
    language_model_of(model)
    module.forward = lambda *args, forward=module.forward, **kwargs: forward(*args, **kwargs)
    with pytest.raises(Unsupported):
        language_model_of(model)


def test_no_step_passes_a_replaced_attention_function_by(monkeypatch):
    model = accelerated(decoder())
    language_model_of(model)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", lambda *_: None)
    with pytest.raises(Unsupported, match="attention function"):
        language_model_of(model)


@pytest.mark.parametrize("kind", ["lora", "prefix"])
def test_a_tuned_model(kind):
    peft = pytest.importorskip("peft")
    settings = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False),
        "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }[kind]
    torch.manual_seed(0)
    stock, batch = peft.get_peft_model(decoder(), settings).eval(), prompts()
    model = accelerated(stock)
    assert_near(model(**batch).logits, stock(**batch).logits)
    assert [part.reason[:11] for part in hw.explain_model(model) if part.path == "fused"] == ["it skips pa"]


def test_tracing_sees_the_heads():
    stock, runs = decoder("qwen3"), [{"input_ids": ids} for ids in (IDS, IDS.flip(1))]
    found, expected = (hw.trace_heads(m, *runs, lambda out: out.logits[:, -1, 5]) for m in (accelerated(stock), stock))
    assert max(map(abs, expected.values())) > 1e-2
    assert found == pytest.approx(expected, abs=1e-4)


def test_many_threads_call_one_model():
    model, batches = accelerated(decoder("mistral")), [{"input_ids": IDS.roll(shift, 1)} for shift in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(lambda batch: by_pieces(fused, model, batch, range(1, 14))), batches))
    for logits, batch in zip(found, batches, strict=True):
        assert torch.equal(logits, model(**batch).logits)


@pytest.mark.parametrize("texts", [1, 8, 64, 3000])
def test_chunks_are_bounded_in_size(texts):
    found = list(chunks.chunks_of(texts, 5000, 5))
    assert all(len(chunk) <= 517 and texts * len(chunk) <= 2048 + 6 * texts for chunk in found)
    assert [slot for chunk in found for slot in chunk] == list(range(5000))
    assert len(found[-1]) >= 5
    assert len(found) <= 1 + max(texts * 5000 / 2048, 5000 / 512)
