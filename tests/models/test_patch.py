"""What patch accepts, refuses and leaves behind."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

import headwise as hw
from headwise import compat
from tests.models.pairs import close, eager_and_patched
from tests.tiny_models import tiny_inputs, tiny_model

pytestmark = pytest.mark.usefixtures("without_gradients")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def implementations(model):
    return {path: part.config._attn_implementation for path, part in model.named_modules() if "config" in vars(part)}


def clip():
    text = {**SMALL, "vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2}
    vision = {**SMALL, "image_size": 16, "patch_size": 8}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    config._attn_implementation = {"": "sdpa", "text_config": "eager", "vision_config": "sdpa"}
    return transformers.CLIPModel(config).eval()


def convbert():
    return transformers.ConvBertModel(transformers.ConvBertConfig(**SMALL, vocab_size=64))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["bert", "t5"])
def test_patch_and_unpatch_are_idempotent_and_inverse(family, implementation):
    model = tiny_model(family, attn_implementation=implementation)
    before = implementations(model)
    assert hw.patch(hw.patch(model)) is model
    assert set(implementations(model).values()) == {"headwise"}
    assert hw.unpatch(hw.unpatch(model)) is model
    assert implementations(model) == before


def test_each_tower_of_a_composite_model_is_patched_and_gets_its_own_attention_back(calls):
    model = clip()
    inputs = {**tiny_inputs("bert"), **tiny_inputs("vit")}
    before, expected = implementations(model), model(**inputs).logits_per_image
    close(hw.patch(model)(**inputs).logits_per_image, expected)
    assert len(calls) == 2
    assert implementations(hw.unpatch(model)) == before


def test_a_module_that_holds_models_and_layers(calls):
    holder = nn.ModuleDict(
        {"text": tiny_model("bert"), "mixer": nn.TransformerEncoderLayer(8, 2, 8), "own": hw.MultiHeadAttention(8, 2)}
    )
    parameters = list(holder.parameters())
    hw.patch(holder)["text"](**tiny_inputs("bert"))
    assert len(calls) == 2
    assert type(holder["mixer"].self_attn) is compat.MultiheadAttention
    assert all(new is old for new, old in zip(holder.parameters(), parameters, strict=True))
    assert type(hw.unpatch(holder)["mixer"].self_attn) is nn.MultiheadAttention


def test_a_model_built_from_a_patched_config_can_be_unpatched():
    model = hw.patch(tiny_model("bert"))
    twin = type(model)(copy.deepcopy(model.config))
    assert set(implementations(hw.unpatch(twin)).values()) == {"sdpa"}


def test_a_refusal_names_the_model_and_changes_nothing():
    with pytest.raises(TypeError, match="cannot patch ConvBertModel: its ConvBert"):
        hw.patch(convbert())
    holder = nn.ModuleList([tiny_model("bert"), nn.TransformerEncoderLayer(8, 2, 8), convbert()])
    before = implementations(holder)
    with pytest.raises(TypeError, match="holds ConvBertModel"):
        hw.patch(holder)
    assert implementations(holder) == before
    assert type(holder[1].self_attn) is nn.MultiheadAttention


def test_attention_with_an_option_that_we_lack_is_refused():
    from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as minimax

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    layer = minimax.MiniMaxM3VLAttention(minimax.MiniMaxM3VLTextConfig(**sizes), 0)
    with pytest.raises(TypeError, match="needs the option `block_indices`"):
        hw.patch(layer)


@pytest.mark.parametrize("keyword", ["sinks", "block_indices"])
def test_such_an_option_from_any_other_module_is_refused_as_it_runs(keyword):
    with pytest.raises(TypeError, match=f"needs the option `{keyword}`"):
        hw.patch(tiny_model("llama"))(**tiny_inputs("llama"), **{keyword: torch.zeros(6)})


def test_a_model_that_is_only_partly_on_the_interface_is_refused():
    config = transformers.LongT5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    with pytest.raises(TypeError, match="LongT5Model: its LongT5L"):
        hw.patch(transformers.LongT5Model(config))


@pytest.mark.parametrize(
    ("model", "message"),
    [(nn.Linear(2, 2), "Linear: it has no attention"), (nn.MultiheadAttention(8, 2), "compat"), ("gpt2", "got str")],
)
def test_other_things_are_refused(model, message):
    with pytest.raises(TypeError, match=message):
        hw.patch(model)


@pytest.mark.parametrize("settings", [{}, {"output_attentions": True, "attn_implementation": "eager"}])
def test_a_patched_model_saves_what_the_stock_one_does(settings, tmp_path):
    model = tiny_model("gpt2", **settings)
    model.save_pretrained(tmp_path / "stock")
    hw.patch(model).save_pretrained(tmp_path / "patched")
    stock, patched = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("stock", "patched"))
    assert patched == stock


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(duplicate, calls):
    model, inputs = hw.patch(tiny_model("t5", attn_implementation="eager")), tiny_inputs("t5")
    twin = duplicate(model)
    close(twin(**inputs).logits, hw.unpatch(model)(**inputs).logits)
    assert len(calls) == 6
    assert set(implementations(hw.unpatch(twin)).values()) == {"eager"}


@pytest.mark.slow
def test_a_pickle_runs_in_a_fresh_process(tmp_path):
    model, inputs = hw.patch(tiny_model("llama")), tiny_inputs("llama")
    torch.save((model, inputs, model(**inputs).logits), tmp_path / "model.pt")
    script = "import torch; m, x, y = torch.load('model.pt', weights_only=False); "
    script += "torch.testing.assert_close(m(**x).logits, y)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_dropout_applies_in_training_and_follows_the_seed():
    model = hw.patch(tiny_model("llama", attention_dropout=0.5))
    inputs = tiny_inputs("llama")
    evaluated = model(**inputs).logits
    runs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        runs.append(model.train()(**inputs).logits)
    assert torch.equal(runs[0], runs[1])
    assert not torch.allclose(runs[0], runs[2])
    assert not torch.allclose(runs[0], evaluated)


@pytest.mark.parametrize("weights", [False, True])
def test_activation_checkpointing_with_dropout(weights):
    gradients = []
    for checkpointed in (False, True):
        model = hw.patch(tiny_model("gpt2", use_cache=False)).train()
        if checkpointed:
            model.activation_checkpointing_enable()
        torch.manual_seed(0)
        with torch.enable_grad():
            model(**tiny_inputs("gpt2"), output_attentions=weights).logits.sin().mean().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    close(gradients[1], gradients[0])


def test_whisper_stays_patched_through_token_timestamps():
    model, results = tiny_model("whisper", median_filter_width=1), []
    model.generation_config.alignment_heads = [[0, 1], [1, 2]]
    model.generation_config._from_model_config = False
    options = {"max_new_tokens": 4, "return_token_timestamps": True}
    for change in (hw.patch, hw.unpatch):
        results.append(change(model).generate(tiny_inputs("whisper")["input_features"], **options)["token_timestamps"])
        assert model.config._attn_implementation == ("headwise" if change is hw.patch else "eager")
    close(*results)


def test_autocast():
    eager, ours = eager_and_patched("llama")
    inputs = tiny_inputs("llama", padded=False)
    exact = eager(**inputs).logits
    with torch.autocast("cpu", torch.bfloat16):
        stock_error = (eager(**inputs).logits - exact).abs().max()
        for weights in (False, True):
            assert (ours(**inputs, output_attentions=weights).logits - exact).abs().max() < 2 * stock_error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "backend", "options"),
    [
        ("bert", "inductor", {}),
        ("gpt2", "aot_eager", {"output_attentions": True}),
        ("gemma2", "aot_eager", {}),
        ("t5", "aot_eager", {}),
        ("mistral", "aot_eager", {"attention_mask": None, "use_cache": False}),
    ],
)
def test_compiles_to_one_graph(family, backend, options):
    torch.compiler.reset()
    model, inputs = hw.patch(tiny_model(family)), {**tiny_inputs(family), **options}
    expected = model(**inputs)
    found = torch.compile(model, fullgraph=True, backend=backend)(**inputs)
    close(found.logits, expected.logits)
    close(found.get("attentions"), expected.get("attentions"))


@pytest.mark.slow
def test_compiled_generation_with_a_static_cache():
    torch.compiler.reset()
    model, inputs = hw.patch(tiny_model("llama")), tiny_inputs("llama")
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options).logits
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    close(model.generate(**inputs, **options, cache_implementation="static").logits, expected)


@pytest.mark.parametrize("change", [hw.patch, hw.accelerate])
@pytest.mark.parametrize("padding", [slice(0), slice(2), slice(-2, None)], ids=["none", "left", "right"])
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_chunked_prefill_gives_stocks_tokens(family, padding, change):
    ids = tiny_inputs(family, padded=False)["input_ids"]
    keep = torch.ones_like(ids)
    keep[1, padding] = 0
    options = {"max_new_tokens": 3, "prefill_chunk_size": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = tiny_model(family).generate(ids, attention_mask=keep, **options)
    found = change(tiny_model(family)).generate(ids, attention_mask=keep, **options)
    assert torch.equal(found.sequences, expected.sequences)
    close(torch.stack(found.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_base_model_keeps_one_config_with_the_model_around_it(family, tmp_path):
    model, batch = tiny_model(family), tiny_inputs(family)
    other = type(model)(model.config)
    with pytest.raises(ValueError, match="empty"):
        hw.accelerate(model.base_model, precision="int8", batches=[])
    assert model.config is model.base_model.config is other.config
    hw.remove_heads(hw.patch(model.base_model), ["0.1"])
    assert model.config is model.base_model.config
    assert other.config._attn_implementation == "sdpa" and not hasattr(other.config, "headwise")
    model.save_pretrained(tmp_path)
    close(hw.load(tmp_path)(**batch).logits, model(**batch).logits)
