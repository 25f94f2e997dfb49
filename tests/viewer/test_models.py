import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from typer.testing import CliRunner

import headwise as hw
from headwise.cli import app
from tests.tiny_models import CAUSAL, FAMILIES, SEQ2SEQ, tiny_inputs, tiny_model
from tests.viewer.helpers import assert_shows, contents


@pytest.fixture(scope="module")
def tokenizer():
    words = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "the", "cat", "sat", "down", "it", "slept", "."]
    words += [f"w{number}" for number in range(52)]
    return transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_shows_its_recorded_maps_without_padding(family):
    model, batch = tiny_model(family), tiny_inputs(family)
    with hw.record(model) as maps, torch.no_grad():
        model(**batch, **({"position_ids": (batch["attention_mask"].cumsum(1) - 1).relu()} if family in CAUSAL else {}))
    found = contents(hw.view(model, batch))[-1]
    assert list(found) == [head.name for head in hw.list_heads(model)]
    real = batch["attention_mask"][-1].bool() if "attention_mask" in batch else slice(None)
    for head, weights in maps.items():
        rows = slice(None) if head.stack in ("decoder", "cross") else real
        assert_shows(found[head.name], weights[-1][rows][:, slice(None) if head.stack == "decoder" else real], 1e-6)
    assert ("picture" in next(iter(found.values()))["keys"]) == (family in ("vit", "dinov2"))


@pytest.mark.parametrize(
    ("name", "settings", "size", "layout"),
    [
        ("Dinov2", {"patch_size": 14}, (55, 75), {"height": 42, "width": 70, "rows": 3, "columns": 5, "first": 1}),
        ("Dinov2WithRegisters", {}, (32, 32), {"height": 32, "width": 32, "rows": 2, "columns": 2, "first": 5}),
        ("ViTMAE", {}, (224, 224), {}),
        ("ViTMAE", {"mask_ratio": 0.0}, (224, 224), {}),
        ("Yolos", {"image_size": [224, 224]}, (224, 224), {}),
    ],
)
def test_an_overlay_has_the_models_own_patches_or_is_left_out(name, settings, size, layout):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**sizes, **settings))
    picture = contents(hw.view(model, {"pixel_values": torch.randn(1, 3, *size)}))[0]["0.0"]["keys"].get("picture", {})
    assert {name: value for name, value in picture.items() if name != "pixels"} == layout


def test_a_padded_batch_of_pairs_is_the_same_by_every_route(tokenizer):
    model = tiny_model("bert", attn_implementation="eager")
    texts, pairs = ["the cat sat down .", "the cat"], ["it slept .", "it"]
    batch = tokenizer(texts, pairs, padding=True, return_tensors="pt")
    output = model(**batch, output_attentions=True)
    with hw.record(model) as maps:
        model(**batch)
    for view in (
        hw.view(model, texts, pair=pairs, tokenizer=tokenizer, roles=False),
        hw.view(model, batch),
        hw.view(output, batch),
        hw.view(output.attentions, dict(batch), tokenizer=tokenizer),
        hw.view(maps, batch),
    ):
        shown = contents(view)[1]["1.2"]
        assert (
            shown["keys"]["tokens"] == ["[CLS]", "the", "cat", "[SEP]", "it", "[SEP]"] and shown["keys"]["second"] == 4
        )
        assert_shows(shown, output.attentions[1][1, 2, :6, :6].detach(), 1e-5)


@pytest.mark.slow
def test_labels_are_those_of_find_roles(tokenizer):
    model = tiny_model("bert", num_hidden_layers=1)
    with torch.no_grad():  # every query finds the first position
        model.bert.embeddings.position_embeddings.weight[0, 0] = 100
        attention = model.bert.encoder.layer[0].attention.self
        attention.query.bias[0], attention.key.weight[0, 0] = 10, 5
    roles = hw.find_roles(model, tokenizer=tokenizer)
    assert "first" in roles.labels["0.0"]
    for options in ({}, {"roles": roles}):
        view = hw.view(model, "the cat", tokenizer=tokenizer, **options)
        assert {name: shown["labels"] for name, shown in contents(view)[0].items()} == roles.labels
        assert '"induction"' in view.html


@pytest.mark.parametrize("family", SEQ2SEQ)
def test_a_decoder_reads_its_own_output(family, tokenizer, monkeypatch):
    monkeypatch.setattr("headwise.viewer.feeding._MOST_WRITTEN", 4)
    model, batch = tiny_model(family), tiny_inputs(family, batch=1, padded=False)
    del batch["decoder_input_ids"]
    view = hw.view(model, batch, tokenizer=tokenizer, roles=False)
    written = model.generate(**batch, max_new_tokens=4, return_dict_in_generate=True)["sequences"][0]
    assert contents(view)[0]["cross.0.0"]["queries"]["tokens"] == tokenizer.convert_ids_to_tokens(written)
    assert view.notes == ["the decoder reads its own output"]


def test_a_decoder_reads_the_target(tokenizer):
    view = hw.view(tiny_model("t5"), ["the cat sat"] * 2, target=["it slept .", "it"], tokenizer=tokenizer, roles=False)
    shown = contents(view)[1]["cross.1.0"]
    assert shown["queries"]["tokens"] == ["[PAD]", "[CLS]", "it", "[SEP]"]
    assert shown["keys"]["tokens"] == ["[CLS]", "the", "cat", "sat", "[SEP]"]


def test_a_pruned_model_keeps_its_heads_names():
    model = hw.remove_heads(tiny_model("bert"), ["0.0", "0.2", "1.0", "1.1", "1.2", "1.3"])
    assert list(contents(hw.view(model, tiny_inputs("bert")))[0]) == ["0.1", "0.3"]


def test_a_torch_model_in_training_is_shown_without_dropout_or_padding_and_left_as_it_was():
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5)
    x, hidden = torch.randn(4, 2, 8), torch.tensor([[False] * 4, [False, False, False, True]])
    view = hw.view(model, {"src": x, "src_key_padding_mask": hidden}, tokens=[list("abcd"), list("efg")])
    assert model.training and type(model.self_attn) is torch.nn.MultiheadAttention
    expected = model.eval().self_attn(x, x, x, key_padding_mask=hidden, average_attn_weights=False)[1]
    assert_shows(contents(view)[1]["0.1"], expected[1, 1, :3, :3].detach(), 1e-6)


def test_torchs_transformer_has_source_and_target_tokens():
    torch.manual_seed(0)
    model = torch.nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    view = hw.view(model, (torch.randn(3, 8), torch.randn(3, 8)), tokens=list("abc"), query_tokens=list("xyz"))
    shown = contents(view)[0]
    assert [shown[f"{stack}.0.0"]["queries"]["tokens"][0] for stack in ("encoder", "decoder", "cross")] == list("axx")
    assert [shown[f"{stack}.0.0"]["keys"]["tokens"][0] for stack in ("encoder", "decoder", "cross")] == list("axa")


def test_a_model_that_gives_nan_is_still_shown(tokenizer):
    model = tiny_model("bert")
    with torch.no_grad():
        model.bert.encoder.layer[1].attention.self.query.bias[0] = torch.nan
    view = hw.view(model, "the cat", tokenizer=tokenizer)
    assert "find_roles stopped" in view.notes[0]
    assert view.figure("1.0").axes[0].images[0].get_array().mask.all()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "roberta", "t5", "bart"])
def test_one_position_at_most_gets_logits_and_no_hook_is_left(family, tokenizer):
    model = tiny_model(family)
    hook = model.get_output_embeddings().register_forward_hook(
        lambda _, __, logits: None if logits.shape[1] == 1 else pytest.fail("logits were made for every position")
    )
    target = "it" if family in SEQ2SEQ else None
    assert not hw.view(model, "the cat", target=target, tokenizer=tokenizer, max_length=16).notes
    assert len(contents(hw.view(model, tiny_inputs(family)))[0]) == len(hw.list_heads(model))
    hook.remove()
    assert model(**tiny_inputs(family)).logits.shape[-1] == 64


def test_a_classifier_with_no_pad_token_shows_several_texts(tokenizer):
    model = tiny_model("gpt2", architecture="GPT2ForSequenceClassification", pad_token_id=None)
    assert len(contents(hw.view(model, ["the cat sat", "it"], tokenizer=tokenizer, roles=False))) == 2


def test_our_layer_with_other_keys():
    torch.manual_seed(0)
    layer, query, key = hw.MultiHeadAttention(8, 2), torch.randn(2, 8), torch.randn(3, 8)
    shown = contents(hw.view(layer, (query, key), tokens=list("abc"), query_tokens=list("xy")))[0]["0.1"]
    assert (shown["queries"]["tokens"], shown["keys"]["tokens"]) == (list("xy"), list("abc"))
    assert_shows(shown, layer.attention_weights(query, key)[1].detach(), 1e-6)


def test_too_long_a_text_is_refused_before_the_model_runs(tokenizer):
    model = tiny_model("llama", max_position_embeddings=1 << 20)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match="choose at most 5 heads"):
        hw.view(model, "cat " * 3000, tokenizer=tokenizer)


def test_other_large_inputs_are_refused_in_the_first_layer():
    model = torch.nn.Sequential(hw.MultiHeadAttention(2, 2), hw.MultiHeadAttention(2, 2))
    model[0].out_proj.register_forward_pre_hook(lambda *_: pytest.fail("the first layer finished"))
    with pytest.raises(ValueError, match="4 heads of up to 4,000 x 4,000"):
        hw.view(model, torch.zeros(4000, 2))


def test_truncation_is_reported(tokenizer):
    view = hw.view(tiny_model("bert", max_position_embeddings=8), "cat " * 20, tokenizer=tokenizer, roles=False)
    assert view.notes == ["the text was truncated to 8 tokens"] and view.notes[0] in view.html
    assert len(contents(view)[0]["0.0"]["weights"]) == 8


@pytest.mark.parametrize(
    ("family", "inputs", "options", "message"),
    [
        ("bert", None, {}, "something to read"),
        ("bert", " ", {}, "is empty"),
        ("bert", "the \udcff", {}, "not UTF-8"),
        ("bert", "the", {"tokenizer": "bert-base-uncased"}, "AutoTokenizer"),
        ("bert", "the", {"tokenizer": None}, "in the model's folder"),
        ("bert", "cat", {"tokenizer": None}, "pass tokenizer="),
        ("bert", "cat", {"target": "cat"}, "not an encoder-decoder"),
        ("bert", "cat", {"pair": ["a", "b"]}, "one for each"),
        ("bert", "cat", {"max_length": 2}, "no room"),
        ("bert", {"input_ids": [1, 2]}, {}, "return_tensors"),
        ("vit", "cat", {}, "not text"),
    ],
)
def test_mistakes_are_named(family, inputs, options, message, tokenizer):
    with pytest.raises((ValueError, TypeError), match=message):
        hw.view(tiny_model(family), inputs, **{"tokenizer": tokenizer, **options})


def test_another_models_tokenizer_is_refused(tokenizer):
    with pytest.raises(ValueError, match="64 tokens and the model 8"):
        hw.view(tiny_model("bert", vocab_size=8), "w50", tokenizer=tokenizer)


def test_a_decoder_writes_though_the_tokenizer_gives_segment_ids(tokenizer):
    assert "token_type_ids" in tokenizer("the cat")
    found = contents(hw.view(tiny_model("t5"), "the cat", tokenizer=tokenizer, roles=False))[0]
    assert found["cross.0.0"]["keys"]["tokens"] == ["[CLS]", "the", "cat", "[SEP]"]


def test_one_sequence_of_ids_needs_no_batch_axis():
    model, ids = tiny_model("bert"), torch.tensor([3, 4, 5])
    assert hw.view(model, ids).html == hw.view(model, ids[None]).html


def test_a_model_with_no_heads_left_says_so():
    with pytest.raises(ValueError, match="every head has been removed"):
        hw.view(hw.remove_heads(tiny_model("bert"), "*"), tiny_inputs("bert"))


def run(*arguments):
    return CliRunner().invoke(app, ["view", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.slow
def test_the_command_writes_a_page_and_a_figure(tmp_path, tokenizer):
    folder, page, figure = tmp_path / "model", tmp_path / "page.html", tmp_path / "figure.svg"
    tiny_model("bert").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    assert run(folder, "the cat", "--pair", "it", "--heads", "0.1, 1.*", "-o", page).stdout.strip() == str(page)
    assert page.read_text() == hw.view(folder, "the cat", pair="it", heads=["0.1", "1.*"]).html
    run(folder, "the cat", "--heads", "0.1", "--no-roles", "-o", figure)
    assert "Head 0.1" in figure.read_text()


@pytest.mark.slow
def test_the_command_prints_a_name_that_stdout_cannot_spell(tmp_path, tokenizer):
    tiny_model("bert").save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    command = [sys.executable, "-m", "headwise", "view", tmp_path, "cat", "--no-roles", "-o", tmp_path / "猫.html"]
    done = subprocess.run(command, env={**os.environ, "PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert done.stdout.strip().endswith(rb"\u732b.html")


@pytest.mark.slow
def test_the_command_reads_an_image_and_never_writes_over_it(tmp_path):
    folder, photo = tmp_path / "model", tmp_path / "photo.png"
    tiny_model("vit").save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    Image.fromarray(np.full((40, 50, 3), (200, 30, 90), np.uint8)).save(photo)
    with pytest.raises(ValueError, match="also an input"):
        run(folder, photo, "-o", photo)
    run(folder, photo, "-o", tmp_path / "figure.png")
    assert (np.asarray(Image.open(tmp_path / "figure.png").convert("RGB")) == (200, 30, 90)).all(-1).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "x.txt"], "end it in"),
        (["-o", "no/such/x.html"], "create the folder"),
        (["--heads", "five"], "layer.head"),
        (["--heads", ""], "--heads is empty"),
    ],
)
def test_the_command_checks_its_options_before_it_loads_a_model(arguments, message, tmp_path):
    with pytest.raises((ValueError, OSError), match=message):
        run(tmp_path / "absent", "text", *arguments)


@pytest.mark.pretrained
def test_gpt2_by_name():
    found = contents(hw.view("openai-community/gpt2", "Le café 猫 is open all day.", heads=["4.11"], roles=False))[0]
    assert found["4.11"]["labels"] == ["previous"]
    assert found["4.11"]["keys"]["labels"][:5] == ["Le", "café", "猫 1/3", "猫 2/3", "猫 3/3"]
