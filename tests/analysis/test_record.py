import copy

import pytest
import torch
from torch import nn
from transformers import DynamicCache, GenerationMixin

import headwise as hw
from headwise import compat, masks
from headwise.analysis import recording
from headwise.models.heads import attention_sites
from tests.models.pairs import close, eager_and_patched, main_output
from tests.tiny_models import FAMILIES, SEQ2SEQ, tiny_inputs, tiny_model

OUTPUTS = {
    "": "attentions",
    "encoder": "encoder_attentions",
    "decoder": "decoder_attentions",
    "cross": "cross_attentions",
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def eager_map(outputs, head):
    return outputs[OUTPUTS[head.stack]][head.layer][:, head.index]


def one_full_pass(family, inputs, sequences):
    """Eager attention over all but the last token of finished sequences, and the rows of those that are not padding."""
    copies = len(sequences) // len(next(iter(inputs.values())))
    inputs = {name: tensor.repeat_interleave(copies, 0) for name, tensor in inputs.items()}
    keep = torch.ones_like(sequences[:, :-1])
    if family in SEQ2SEQ:
        inputs["decoder_input_ids"] = sequences[:, :-1]
    else:
        keep[:, : inputs["input_ids"].shape[1]] = inputs["attention_mask"]
        inputs = {"input_ids": sequences[:, :-1], "attention_mask": keep, "position_ids": (keep.cumsum(1) - 1).clamp(0)}
    return eager_and_patched(family)[0](**inputs, output_attentions=True), keep


def prompts(family):
    return {name: tensor for name, tensor in tiny_inputs(family).items() if name != "decoder_input_ids"}


@pytest.mark.parametrize("family", FAMILIES)
def test_maps_and_output_come_from_one_pass(family):
    model, inputs = eager_and_patched(family)[0], tiny_inputs(family, padded=False)
    expected = model(**inputs, output_attentions=True)
    with hw.record(model) as maps:
        close(main_output(model(**inputs)), main_output(expected))
    assert list(maps) == hw.list_heads(model)
    for head, weights in maps.items():
        close(weights, eager_map(expected, head))


def test_only_the_heads_asked_for_are_computed(monkeypatch):
    computed = []

    def spy(*args, **options):
        computed.append(hw.attention_weights(*args, **options))
        return computed[-1]

    monkeypatch.setattr(recording, "attention_weights", spy)
    model, inputs = eager_and_patched("llama")[0], tiny_inputs("llama", padded=False)
    with hw.record(model, ["1.4", "1.0"]) as maps, torch.enable_grad():
        model(**inputs)
    assert [weights.shape for weights in computed] == [(2, 2, 7, 7)]
    assert list(maps) == ["1.4", "1.0"]
    assert not maps["1.4"].requires_grad
    close(maps["1.4"], model(**inputs, output_attentions=True).attentions[1][:, 4])
    with pytest.raises(KeyError, match="not among the 2"):
        maps["0.0"]
    with pytest.raises(TypeError, match="in quotes"):
        maps[1.4]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"num_beams": 3},
        {"num_beams": 3, "num_return_sequences": 2, "cache_implementation": "static"},
        {"num_beams": 2, "use_cache": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "t5", "bart"])
def test_generation_is_stitched(family, options):
    model, inputs = eager_and_patched(family)[1], prompts(family)
    options = {**options, "max_new_tokens": 5, "min_new_tokens": 5}
    with hw.record(model) as maps:
        model.generate(**inputs, max_new_tokens=2)
        sequences = model.generate(**inputs, **options)
    assert torch.equal(sequences, model.generate(**inputs, **options))
    expected, keep = one_full_pass(family, inputs, sequences)
    for head, weights in maps.items():
        if head.stack == "encoder":
            close(weights, eager_map(expected, head)[:: options.get("num_return_sequences", 1)])
        else:
            close(weights, eager_map(expected, head) * keep[..., None])


@pytest.mark.parametrize("drafts", ["assistant", "lookup", "early exit"])
@pytest.mark.parametrize("family", ["llama", "mistral", "t5"])
def test_assisted_generation_keeps_only_the_finished_sequence(family, drafts):
    if (family, drafts) == ("t5", "early exit"):
        pytest.skip("transformers has no early exit for encoder-decoders")
    model, assistant = eager_and_patched(family)[1], tiny_model(family, seed=1)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
    inputs = {name: tensor[:1].repeat(1, 2) for name, tensor in prompts(family).items()}
    options = {
        "assistant": {"assistant_model": assistant},
        "lookup": {"prompt_lookup_num_tokens": 4},
        "early exit": {"assistant_early_exit": 1},
    }[drafts]
    # Each token in turn ends the text, so that some last passes hold drafts beyond the end.
    for stop in dict.fromkeys(model.generate(**inputs, max_new_tokens=8, min_new_tokens=8)[0, -8:].tolist()):
        with hw.record(model) as maps, hw.record(model, what="outputs") as outputs:
            sequences = model.generate(**inputs, **options, max_new_tokens=12, eos_token_id=stop)
        expected = one_full_pass(family, inputs, sequences)[0]
        for head, weights in maps.items():
            close(weights, eager_map(expected, head))
            assert outputs[head].shape == (*weights.shape[:2], 8)


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_beam_that_ends_early_has_zeros_after_its_end(use_cache):
    model, inputs = eager_and_patched("gpt2")[1], prompts("gpt2")
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 6, "use_cache": use_cache}
    stop = int(model.generate(**inputs, **options)[0, 8])
    with hw.record(model, "1.2") as maps:
        result = model.generate(**inputs, **options, eos_token_id=stop, return_dict_in_generate=True)
    expected, keep = one_full_pass("gpt2", inputs, result.sequences)
    keep[:, 6:] = result.beam_indices >= 0
    assert not keep[:, 6:].all()
    close(maps["1.2"], expected.attentions[1][:, 2] * keep[..., None])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("family", "head"), [("gpt2", "0.0"), ("mistral", "0.0"), ("t5", "cross.1.0")])
def test_without_transformers_private_beam_search_a_map_is_right_or_refused(family, head, cache, monkeypatch):
    model, inputs = eager_and_patched(family)[1], prompts(family)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "cache_implementation": cache}
    expected = model.generate(**inputs, **options, num_beams=3)
    search = GenerationMixin._beam_search
    monkeypatch.delattr(GenerationMixin, "_beam_search")
    with hw.record(model, head) as maps:
        assert torch.equal(model.generate(**inputs, **options, num_beams=3, custom_generate=search), expected)
        with pytest.raises(RuntimeError, match="cache was reordered"):
            maps[head]
        sequences = model.generate(**inputs, **options)
    outputs, keep = one_full_pass(family, inputs, sequences)
    close(maps[head], eager_map(outputs, next(iter(maps))) * keep[..., None])


def test_our_cache_reordered_by_hand_gives_no_mixed_map():
    torch.manual_seed(0)
    layer, x, cache = hw.MultiHeadAttention(8, 2), torch.randn(2, 3, 8), hw.KVCache()
    with hw.record(layer) as maps:
        layer(x[:, :2], mask=masks.causal(), cache=cache)
        cache.reorder([1, 1])
        layer(x[:, 2:], mask=masks.causal(), cache=cache)
    with pytest.raises(RuntimeError, match="cache was reordered"):
        maps["0.0"]


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_a_sliding_window_under_a_device_map(family, tmp_path):
    eager, inputs = eager_and_patched(family)[0], prompts(family)
    eager.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places["model.layers.0"] = "disk"
    model = type(eager).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offloaded")
    with hw.record(model) as maps:
        sequences = model.generate(**inputs, max_new_tokens=6, min_new_tokens=6)
    expected, keep = one_full_pass(family, inputs, sequences)
    assert len(maps) == 12
    for head, found in maps.items():
        close(found, eager_map(expected, head) * keep[:, :, None])


def test_following_a_beam_search_changes_no_class_of_transformers():
    model, search = tiny_model("gpt2"), GenerationMixin._beam_search
    kind = type(model)
    with hw.record(model):
        assert kind._beam_search is GenerationMixin._beam_search is search
    assert type(model) is kind


def test_cross_attention_alone_is_stitched():
    model, inputs = eager_and_patched("whisper")[1], prompts("whisper")
    with hw.record(model, "cross.1.3") as maps:
        sequences = model.generate(**inputs, max_new_tokens=4, return_dict_in_generate=True).sequences
    close(maps["cross.1.3"], one_full_pass("whisper", inputs, sequences)[0].cross_attentions[1][:, 3])


def test_a_cache_that_is_cut_back_or_was_filled_before_the_block():
    eager, model = eager_and_patched("llama")
    ids, cache = tiny_inputs("llama", padded=False)["input_ids"], DynamicCache()
    model(ids[:, :2], cache=cache)
    with hw.record(model, "1.1") as maps:
        model(torch.cat([ids[:, 2:4], ids[:, :2]], 1), cache=cache)
        assert maps["1.1"].shape == (2, 4, 6)
        cache.crop(-2)
        model(ids[:, 4:5], cache=cache)
    close(maps["1.1"], eager(ids[:, :5], output_attentions=True).attentions[1][:, 1, 2:])


def test_another_pass_replaces_the_map():
    model = eager_and_patched("bert")[1]
    with hw.record(model) as maps:
        assert len(maps) == 0
        model(**tiny_inputs("bert", length=7))
        first = maps["0.0"]
        model(**tiny_inputs("bert", length=4))
    model(**tiny_inputs("bert", length=5))
    assert (first.shape, maps["0.0"].shape) == ((2, 7, 7), (2, 4, 4))


def test_the_model_is_left_as_it_was_after_an_exception():
    parts = [tiny_model("gpt2", attn_implementation="eager"), hw.patch(tiny_model("bert"))]
    model = nn.ModuleList([*parts, nn.MultiheadAttention(8, 2), compat.MultiheadAttention(8, 2)])

    def state():
        modules = [(type(part), sorted(vars(part)), len(part._forward_pre_hooks)) for part in model.modules()]
        return modules, [part.config._attn_implementation for part in parts], GenerationMixin._beam_search

    before = state()
    with pytest.raises(KeyboardInterrupt), hw.record(model), hw.record(parts[0], "0.1"):
        raise KeyboardInterrupt
    with pytest.raises(ValueError, match="no head"), hw.record(model, "9.9"):
        pass
    assert state() == before


def test_a_copy_made_within_the_block_is_not_recorded():
    model = tiny_model("gpt2")
    with hw.record(model) as maps:
        copy.deepcopy(model).generate(**prompts("gpt2"), num_beams=2, max_new_tokens=2)
    assert len(maps) == 0


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_on_its_fast_path():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, False], [False, False, True]])
    with hw.record(model) as maps:
        output = model(x, src_key_padding_mask=padding)
    close(output[~padding], model(x, src_key_padding_mask=padding)[~padding])
    expected = model.layers[0].self_attn(x, x, x, key_padding_mask=padding, average_attn_weights=False)[1]
    assert len(maps) == 4
    close(maps["0.1"][~padding], expected[:, 1][~padding])


@pytest.mark.parametrize("scoring", ["dot", "additive"])
def test_our_layer_step_by_step(scoring):
    torch.manual_seed(0)
    layer, x, cache = hw.MultiHeadAttention(8, 2, scoring=scoring), torch.randn(2, 5, 8), hw.KVCache()
    with hw.record(layer) as maps:
        for piece in x.split([3, 1, 1], 1):
            layer(piece, mask=masks.causal(), cache=cache)
        close(maps["0.1"], layer.attention_weights(x, mask=masks.causal())[:, 1])
        layer(x[0])
    close(maps["0.1"], layer.attention_weights(x[:1])[:, 1])


def test_pruned_heads_keep_their_names():
    model, inputs = tiny_model("llama"), tiny_inputs("llama")
    with hw.record(model) as whole:
        model(**inputs)
    with hw.record(hw.remove_heads(model, ["0.1"])) as pruned:
        model(**inputs)
    assert "0.1" not in pruned
    for head in ("0.0", "0.2", "0.3", "0.5"):
        close(pruned[head], whole[head])


def test_watching_shows_the_passes_of_the_chosen_sites():
    model, seen = eager_and_patched("t5")[0], []
    cross = [site for site in attention_sites(model) if "cross.0.0" in site.heads]
    with recording.watching(model, cross, lambda site, one: seen.append((site.stack, one.q.shape[2], one.k.shape[2]))):
        model(**tiny_inputs("t5"))
    assert seen == [("cross", 5, 7)]
