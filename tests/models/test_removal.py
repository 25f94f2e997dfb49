import copy
import pickle
import random

import pytest
import torch
import transformers
from torch import nn

import headwise as hw
from headwise.models import removal
from headwise.models.heads import attention_sites
from tests.models.helpers import assert_close, count_parameters, first_layers, forward, generate, some_heads, zeroed
from tests.tiny_models import FAMILIES, GENERATING, other_model, tiny_inputs, tiny_model, with_lively_weights


def stock_model(family, **config):
    return tiny_model(family, attn_implementation="eager" if family == "gemma2" else None, **config)


@pytest.mark.parametrize("choose", [some_heads, first_layers, hw.list_heads])
@pytest.mark.parametrize("family", FAMILIES)
def test_removed_equals_gated_to_zero(family, choose):
    model = stock_model(family)
    heads, everything = choose(model), hw.list_heads(model)
    runs = [forward, generate] if family in GENERATING else [forward]
    whole, size = forward(model, family), count_parameters(model)
    with hw.gate_heads(model, dict.fromkeys(heads, 0.0)):
        expected = [run(model, family) for run in runs]
    assert (expected[0] - whole).abs().max() > 1e-2

    assert hw.remove_heads(model, heads) is model
    assert hw.list_heads(model) == [head for head in everything if head not in heads]
    assert count_parameters(model) < size
    for switch in (lambda model: model, hw.patch, hw.unpatch, lambda model: model.set_attn_implementation("eager")):
        switch(model)
        for run, gated in zip(runs, expected, strict=True):
            assert_close(run(model, family), gated)


@pytest.mark.parametrize("family", ["bert", "gpt2", "modernbert", "t5", "llama", "mpnet", "bloom"])
def test_pruning_again_and_again_keeps_names_and_answers(family):
    original = hw.patch(tiny_model(family))
    model, order = copy.deepcopy(original), hw.list_heads(original)
    random.Random(0).shuffle(order)
    for done in range(2, len(order) + 1, 2):
        hw.remove_heads(model, [head.name for head in order[done - 2 : done]])
        assert set(hw.list_heads(model)) == set(order[done:])
        assert_close(forward(model, family), forward(zeroed(original, order[:done]), family))


@pytest.mark.parametrize("length", [3, 40])
def test_three_query_heads_on_two_kv_heads_give_the_original_maps(length):
    model = tiny_model("llama", num_attention_heads=4, attn_implementation="eager")
    inputs = tiny_inputs("llama", length=length, padded=False)
    gated = zeroed(model, ["0.1"])(**inputs, output_attentions=True)
    maps = gated.attentions[0][:, [0, 2, 3]]
    hw.remove_heads(model, ["0.1"])
    assert_close(model(**inputs, output_attentions=True).attentions[0], maps)
    assert_close(hw.patch(model)(**inputs).logits, gated.logits)
    with hw.record(model) as recorded:
        assert_close(model(**inputs).logits, gated.logits)
    assert_close(torch.stack([recorded[name] for name in ("0.0", "0.2", "0.3")], 1), maps)


def test_the_kv_cache_holds_only_the_kv_heads_in_use():
    model = hw.remove_heads(tiny_model("llama"), ["0.0", "1.0", "1.1", "1.2", "1.5"])
    cache = model(**tiny_inputs("llama")).past_key_values
    assert [layer.keys.shape[1] for layer in cache.layers] == [2, 1]


def test_an_emptied_layer_keeps_no_attention_weights():
    model = tiny_model("bert")
    size = count_parameters(model)
    hw.remove_heads(model, [f"0.{index}" for index in range(4)])
    assert size - count_parameters(model) == 4 * 32 * 32 + 3 * 32


@pytest.mark.parametrize("choose", [some_heads, first_layers])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"cache_implementation": "static", "prefill_chunk_size": 3}),
        ("gpt2", {"cache_implementation": "static", "prefill_chunk_size": 3}),
        ("bloom", {"cache_implementation": "static"}),
        ("mistral", {"cache_implementation": "static"}),
        ("t5", {"cache_implementation": "static"}),
        ("bart", {"num_beams": 2}),
        ("qwen3", {"num_beams": 2}),
    ],
)
def test_other_caches(family, options, choose):
    model = tiny_model(family)
    expected = generate(zeroed(model, choose(model)), family, **options)
    hw.remove_heads(model, choose(model))
    assert_close(generate(model, family, **options), expected)
    assert_close(generate(hw.patch(model), family, **options), expected)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_cross_attention_added_to_a_decoder(family):
    architecture = "BertLMHeadModel" if family == "bert" else None
    model = tiny_model(family, architecture=architecture, is_decoder=True, add_cross_attention=True)
    heads = ["decoder.0.1", "cross.0.2", "cross.1.0", "cross.1.1", "cross.1.2", "cross.1.3"]
    inputs = {**tiny_inputs(family, padded=False), "encoder_hidden_states": torch.randn(2, 3, 32)}
    expected = zeroed(model, heads)(**inputs).logits
    assert_close(hw.remove_heads(model, heads)(**inputs).logits, expected)


def test_xlm_roberta():
    config = transformers.XLMRobertaConfig(
        **{**tiny_model("roberta").config.to_diff_dict(), "model_type": "xlm-roberta"}
    )
    model = with_lively_weights(transformers.XLMRobertaModel(config))
    expected = forward(zeroed(model, first_layers(model)), "roberta")
    assert_close(forward(hw.remove_heads(model, first_layers(model)), "roberta"), expected)


@pytest.mark.parametrize("choose", [some_heads, first_layers])
@pytest.mark.parametrize(
    ("model_type", "like", "config"),
    [
        ("ernie", "bert", {}),
        ("deit", "vit", {"image_size": 16, "patch_size": 8}),
        ("granite", "llama", {"num_key_value_heads": 2}),
        ("gpt_neox", "llama", {}),  # q, k and v lie head by head
    ],
)
def test_a_known_layout_under_another_name(model_type, like, config, choose, tmp_path):
    model = other_model(model_type, **config)
    expected = forward(zeroed(model, choose(model)), like)
    assert_close(forward(hw.remove_heads(model, choose(model)), like), expected)
    hw.save(model, tmp_path)
    assert_close(forward(hw.load(tmp_path), like), expected)


@pytest.mark.parametrize(
    ("auto", "model_type", "like", "config"),
    [
        ("CausalLM", "lfm2", "llama", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}),
        ("Seq2SeqLM", "mt5", "t5", {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 0}),
    ],
)
def test_a_known_layout_generates_with_a_static_cache(auto, model_type, like, config):
    model = other_model(model_type, f"AutoModelFor{auto}", **config)
    options = {"cache_implementation": "static", "prefill_chunk_size": 3 if like == "llama" else None}
    expected = generate(zeroed(model, some_heads(model)), like, **options)
    assert_close(generate(hw.remove_heads(model, some_heads(model)), like, **options), expected)


def test_a_known_layout_that_computes_something_else_fails_its_trial():
    model = other_model("granite")
    for layer in model.layers:  # a norm over all heads at once, which changes when some go
        layer.self_attn.q_proj.register_forward_hook(lambda _, args, q: nn.functional.layer_norm(q, q.shape[-1:]))
    for each in (model, other_model("olmo2")):
        size = count_parameters(each)
        with pytest.raises(ValueError, match="trial pass"):
            hw.remove_heads(each, ["0.1"])
        assert count_parameters(each) == size


def test_a_layer_that_albert_shares_is_one_layer():
    model = tiny_model("albert", num_hidden_layers=3, num_hidden_groups=1)
    assert hw.list_heads(model) == ["0.0", "0.1", "0.2", "0.3"]
    expected = forward(zeroed(model, ["0.1"]), "albert")
    assert_close(forward(hw.remove_heads(model, ["0.1"]), "albert"), expected)


@pytest.mark.parametrize("choose", [some_heads, first_layers])
@pytest.mark.parametrize(
    "config",
    [{"share_att_key": False}, {"pos_att_type": ["c2p"], "conv_kernel_size": 3}, {"relative_attention": False}],
)
def test_other_kinds_of_deberta(config, choose):
    model = tiny_model("deberta_v2", architecture="DebertaV2Model", **config)
    expected = forward(zeroed(model, choose(model)), "deberta_v2")
    assert_close(forward(hw.remove_heads(model, choose(model)), "deberta_v2"), expected)
    assert_close(forward(hw.patch(model), "deberta_v2"), expected)


@pytest.mark.parametrize("family", ["mpnet", "deberta_v2", "bloom"])
def test_unpatching_gives_back_a_familys_own_attention_where_it_is_whole(family):
    model = tiny_model(family)
    expected, stock = forward(zeroed(model, ["0.1"]), family), type(attention_sites(model)[1].module)
    hw.unpatch(hw.remove_heads(hw.patch(model), ["0.1"]))
    assert type(attention_sites(model)[1].module) is stock
    assert_close(forward(model, family), expected)


def test_a_family_with_its_own_attention_is_recorded_under_accelerates_hooks_and_left_whole():
    hooks = pytest.importorskip("accelerate.hooks")
    model, inputs = tiny_model("mpnet"), tiny_inputs("mpnet")
    expected, module = model(**inputs, output_attentions=True).attentions[1][:, 2], attention_sites(model)[1].module
    hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    before = type(module), set(vars(module))
    with hw.record(model, ["1.2"]) as maps:
        model(**inputs)
        with pytest.raises(ValueError, match="leave the block first"):
            hw.remove_heads(model, ["0.0"])
    assert_close(maps["1.2"], expected)
    assert (type(module), set(vars(module))) == before


def test_whisper_times_words_by_the_same_heads():
    model = tiny_model("whisper", attn_implementation="eager")
    removed = ["cross.1.0", "cross.1.2", *(f"cross.0.{index}" for index in range(4))]
    gated = zeroed(model, removed)
    model.generation_config.alignment_heads = [[0, 1], [1, 1], [1, 2], [1, 3]]
    gated.generation_config.alignment_heads = [[1, 1], [1, 3]]
    hw.remove_heads(model, removed)
    assert model.generation_config.alignment_heads == [[1, 0], [1, 1]]
    audio = tiny_inputs("whisper")["input_features"]
    times = [
        m.generate(audio, max_new_tokens=5, return_token_timestamps=True)["token_timestamps"] for m in (model, gated)
    ]
    assert times[0].max() > 0
    assert_close(*times)
    with pytest.warns(UserWarning, match="alignment head"):
        hw.remove_heads(model, ["cross.1.1", "cross.1.3"])
    assert not hasattr(model.generation_config, "alignment_heads")


@pytest.mark.parametrize("family", ["gpt2", "t5", "llama", "bloom"])
def test_a_pruned_model_copies_pickles_and_trains(family):
    model = tiny_model(family)
    model.get_input_embeddings().requires_grad_(False)
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    with torch.inference_mode():
        hw.remove_heads(model, first_layers(model))
    expected = forward(model, family)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(forward(hw.patch(twin), family), expected)
    model.train()(**tiny_inputs(family)).logits.square().mean().backward()
    assert {name for name, parameter in model.named_parameters() if parameter.grad is None} == frozen


def test_lora_trains_on_a_pruned_model_and_must_be_merged_before_pruning():
    peft = pytest.importorskip("peft")
    model = tiny_model("llama")
    expected = forward(hw.remove_heads(model, first_layers(model)), "llama")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj", "o_proj"]))
    assert_close(forward(model, "llama"), expected)
    with pytest.raises(ValueError, match="Merge any adapters"):
        hw.remove_heads(model, ["1.0"])


def test_attention_functions_that_read_the_config_see_their_own_name():
    seen = []

    def attend(module, *args, **options):
        seen.append(module.config._attn_implementation)
        return transformers.integrations.sdpa_attention.sdpa_attention_forward(module, *args, **options)

    transformers.AttentionInterface.register("flash_stand_in", attend)
    model = hw.remove_heads(tiny_model("llama"), ["0.0"])
    model.config._attn_implementation_internal = "flash_stand_in"
    model(**tiny_inputs("llama", padded=False))
    assert seen == ["flash_stand_in"] * 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_kv_heads": 2, "value_head_dim": 3, "rotary": hw.Rotary()},
        {"num_kv_heads": 3, "scoring": "additive", "bias": False},
        {"alibi": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]},
        {"alibi": nn.Parameter(torch.linspace(0.1, 0.6, 6)), "num_kv_heads": 1},
    ],
)
def test_our_layer(options):
    torch.manual_seed(0)
    original = hw.MultiHeadAttention(24, 6, **options)
    layer, x, gone = copy.deepcopy(original), torch.randn(2, 5, 24), []
    for heads in (["0.1"], ["0.4"], ["0.0", "0.2"], ["0.3", "0.5"]):
        gone += heads
        expected = zeroed(original, gone)(x, mask=hw.masks.causal())
        hw.remove_heads(layer, heads)
        assert_close(layer(x, mask=hw.masks.causal()), expected)
        cache = hw.KVCache()
        steps = [layer(part, mask=hw.masks.causal(), cache=cache) for part in x.split([3, 1, 1], 1)]
        assert_close(torch.cat(steps, 1), expected)


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_transformer_and_its_reload(batch_first):
    def fresh():
        return with_lively_weights(nn.Transformer(16, 4, 2, 2, 24, batch_first=batch_first))

    @torch.no_grad()
    def run(model):
        return model(x, x, src_key_padding_mask=padding, memory_key_padding_mask=padding)

    torch.manual_seed(0)
    model, x = fresh(), torch.randn(3, 3, 16)
    padding = torch.tensor([[False, False, False], [False, False, True], [False, True, True]])
    heads = first_layers(model)
    expected = run(zeroed(model, heads))
    assert_close(run(hw.remove_heads(model, heads)), expected)
    reloaded = hw.remove_heads(fresh(), heads)
    reloaded.load_state_dict(model.state_dict())
    assert_close(run(reloaded), expected)
    with pytest.raises(ValueError, match="lost heads"):
        hw.unpatch(model)
    assert_close(run(model), expected)


def test_torchs_layer_with_every_option():
    torch.manual_seed(0)
    model = nn.ModuleList([nn.MultiheadAttention(16, 4, kdim=5, vdim=6, add_bias_kv=True, add_zero_attn=True)])
    inputs = torch.randn(3, 2, 16), torch.randn(4, 2, 5), torch.randn(4, 2, 6)
    expected = zeroed(with_lively_weights(model), ["0.1"])[0](*inputs)[0]
    assert_close(hw.remove_heads(model, "0.1")[0](*inputs)[0], expected)


def test_refusals_change_nothing():
    with pytest.raises(TypeError, match=r"compat\.MultiheadAttention"):
        hw.remove_heads(nn.MultiheadAttention(8, 2), ["0.0"])
    tied, shared, masked = tiny_model("bert"), tiny_model("bert"), tiny_model("bert")
    first, second = (layer.attention.self for layer in tied.bert.encoder.layer)
    second.key.weight = first.key.weight
    first, second = (layer.attention.self for layer in shared.bert.encoder.layer)
    second.key = first.key
    nn.utils.parametrizations.weight_norm(masked.bert.encoder.layer[1].attention.self.value)
    for model, heads, message in [
        (tiny_model("bert"), ["0.0", "1.4"], "no head '1.4'"),
        (tied, ["0.0"], "Untie"),
        (shared, ["0.0"], "Untie"),
        (masked, ["0.0", "1.0"], "plain weights"),
    ]:
        size = count_parameters(model)
        with pytest.raises(ValueError, match=message):
            hw.remove_heads(model, heads)
        assert count_parameters(model) == size


def test_an_interrupt_halfway_changes_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = tiny_model("t5")
    heads, expected, parameters = hw.list_heads(model), forward(model, "t5"), list(model.parameters())
    monkeypatch.setattr(removal, "size_static_cache", interrupt)
    with pytest.raises(KeyboardInterrupt):
        hw.remove_heads(model, first_layers(model))
    assert hw.list_heads(model) == heads
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert "headwise" not in model.config.to_dict()
    assert torch.equal(forward(model, "t5"), expected)


@pytest.mark.parametrize("block", [hw.gate_heads, hw.record])
def test_heads_cannot_go_while_their_layer_is_gated_or_recorded(block):
    model = hw.patch(tiny_model("bert"))
    with block(model, {"0.1": 0.0}):
        with pytest.raises(ValueError, match="leave the block first"):
            hw.remove_heads(model, ["0.0"])
        hw.remove_heads(model, ["1.0"])
    assert len(hw.list_heads(hw.remove_heads(model, ["0.0"]))) == 6


def test_no_heads_can_go_while_a_block_has_patched_the_model():
    with hw.record(model := tiny_model("bert"), "0.1"), pytest.raises(ValueError, match="leave the block first"):
        hw.remove_heads(model, ["1.0"])
