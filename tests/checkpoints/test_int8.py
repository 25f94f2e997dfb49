"""Format 2: int8 models."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import headwise as hw
from headwise.acceleration.storage import settings_of
from headwise.backends.cpu import core
from tests.models.helpers import assert_close, edit_config, first_layers, forward, generate, tiny_tokenizer
from tests.tiny_models import FAMILIES, GENERATING, tiny_inputs, tiny_model

pytestmark = pytest.mark.skipif(core.native is None, reason="int8 needs the core")

FIXTURES = Path(__file__).parent / "fixtures"
WEIGHTS = "model-int8.safetensors"


def int8(family, *, prune=True, skip_padding=True, **config):
    model = tiny_model(family, **config)
    hw.remove_heads(model, first_layers(model) if prune else [])
    return hw.accelerate(model, precision="int8", batches=[tiny_inputs(family, seed=1)], skip_padding=skip_padding)


def size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def manifest(folder):
    return json.loads((folder / "config.json").read_text())["headwise"]


@pytest.mark.parametrize("family", FAMILIES)
def test_it_loads_with_the_same_bits(family, tmp_path):
    model = int8(family)
    hw.save(model, tmp_path)
    loaded = hw.load(tmp_path)
    assert (type(loaded), hw.list_heads(loaded)) == (type(model), hw.list_heads(model))
    assert torch.equal(forward(loaded, family), forward(model, family))
    if family in GENERATING:
        assert torch.equal(generate(loaded, family), generate(model, family))
    assert not torch.equal(forward(hw.unpatch(loaded), family), forward(model, family))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("bert", {"hidden_size": 128, "intermediate_size": 512}),
        ("roberta", {"hidden_size": 128, "intermediate_size": 512}),
        ("gpt2", {"n_embd": 128, "n_positions": 128}),
        ("llama", {"hidden_size": 192, "intermediate_size": 512, "tie_word_embeddings": False}),
        ("t5", {"d_model": 128, "d_ff": 512}),
    ],
)
def test_the_folder_is_at_most_three_tenths_of_the_size(family, sizes, tmp_path):
    model = tiny_model(family, vocab_size=16_000, **sizes)
    hw.save(model, tmp_path / "float")
    hw.save(hw.accelerate(model, precision="int8", batches=[tiny_inputs(family)]), tmp_path / "int8")
    assert size(tmp_path / "int8") <= 0.3 * size(tmp_path / "float")
    assert torch.equal(forward(hw.load(tmp_path / "int8"), family), forward(model, family))


def test_saving_again_gives_the_same_file_and_keeps_the_settings(tmp_path):
    model = int8("llama", skip_padding=False)
    model.generation_config.max_new_tokens = 7
    hw.save(model, tmp_path / "first", tokenizer=tiny_tokenizer())
    hw.save(loaded := hw.load(tmp_path / "first"), tmp_path / "second")
    assert (tmp_path / "second" / WEIGHTS).read_bytes() == (tmp_path / "first" / WEIGHTS).read_bytes()
    assert settings_of(loaded) == {"precision": "int8", "skip_padding": False}
    assert loaded.generation_config.max_new_tokens == 7
    assert (tmp_path / "second" / "tokenizer.json").exists()


def test_only_int8_takes_format_2_and_saving_over_leaves_no_stale_weights(tmp_path):
    model = int8("bert")
    for precision, number, file in [("int8", 2, WEIGHTS), ("float32", 1, "model.safetensors"), ("int8", 2, WEIGHTS)]:
        hw.save(hw.accelerate(model, precision=precision), tmp_path)
        assert manifest(tmp_path)["format"] == number
        assert [found.name for found in tmp_path.glob("*.safetensors")] == [file]
        assert ("transformers_weights" in (tmp_path / "config.json").read_text()) == (number == 2)


@pytest.mark.parametrize("prune", [True, False])
@pytest.mark.parametrize("options", [{}, {"trust_remote_code": False, "ignore_mismatched_sizes": True}])
def test_stock_transformers_stops_and_names_the_cure(prune, options, tmp_path):
    hw.save(int8("bert", prune=prune), tmp_path)
    for loader in (transformers.AutoModel, transformers.BertForSequenceClassification):
        with pytest.raises(ValueError, match=r"headwise\.load, or pass trust_remote_code=True"):
            loader.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize("prune", [True, False])
def test_automodel_gives_the_same_model_for_any_task(prune, tmp_path):
    model = int8("bert", prune=prune)
    hw.save(model, tmp_path, tokenizer=(tokenizer := tiny_tokenizer()))
    same = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, trust_remote_code=True)
    bare = transformers.AutoModel.from_pretrained(tmp_path, trust_remote_code=True)
    assert torch.equal(forward(same, "bert"), forward(model, "bert"))
    assert torch.equal(forward(bare, "bert"), forward(model.bert, "bert"))
    classify = transformers.pipeline("text-classification", str(tmp_path), trust_remote_code=True)
    with torch.no_grad():
        score = model(**tokenizer("w5 w9", return_tensors="pt")).logits.softmax(-1).max()
    assert classify("w5 w9")[0]["score"] == pytest.approx(score.item(), abs=1e-6)


def test_sentence_transformers_opens_it(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model, tokenizer = int8("bert", architecture="BertModel"), tiny_tokenizer()
    hw.save(model, tmp_path, tokenizer=tokenizer)
    embedder = library.SentenceTransformer(str(tmp_path), device="cpu", trust_remote_code=True)
    with torch.no_grad():
        expected = model(**tokenizer("w5 w9", return_tensors="pt")).last_hidden_state.mean(1)
    assert_close(embedder.encode(["w5 w9"], convert_to_tensor=True), expected)


@pytest.mark.parametrize("prune", [True, False])
def test_save_pretrained_of_a_loaded_one_writes_floats_that_open(prune, tmp_path):
    hw.save(int8("gpt2", prune=prune), tmp_path)
    model = hw.load(tmp_path)
    model.save_pretrained(tmp_path)
    assert manifest(tmp_path)["format"] == 1
    expected = forward(hw.unpatch(model), "gpt2")
    for again in (
        hw.load(tmp_path),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=prune),
    ):
        assert_close(forward(again, "gpt2"), expected)


def test_in_another_dtype_it_warns_and_runs_on_the_rounded_weights(tmp_path):
    hw.save(int8("bert"), tmp_path)
    with pytest.warns(UserWarning, match="rounded weights but not in int8"):
        wide = hw.load(tmp_path, dtype="float64")
    assert_close(forward(wide, "bert").float(), forward(hw.unpatch(hw.load(tmp_path)), "bert"))


def change_tensors(change):
    def damage(folder):
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
        change(tensors, "bert.encoder.layer.1.attention.self.value.weight")
        save_file(tensors, folder / WEIGHTS, {"format": "pt"})

    return damage


def set_manifest(**entries):
    return lambda folder: edit_config(folder, lambda config: config["headwise"].update(entries))


DAMAGE = {
    "checksum does not match": lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1]),
    WEIGHTS: lambda folder: (folder / WEIGHTS).unlink(),
    '"acceleration" must give': set_manifest(acceleration={"precision": "int4", "skip_padding": True}),
    "int8 weights": set_manifest(format=1),
    "needs the pieces": change_tensors(lambda tensors, name: tensors.pop(f"{name}:scale")),
    "do not fit": change_tensors(lambda tensors, name: tensors.update({f"{name}:scale": torch.ones(1)})),
    "positive and finite": change_tensors(lambda tensors, name: tensors[f"{name}:input_scale"].zero_()),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_refused_by_both_loaders(message, tmp_path):
    hw.save(int8("bert"), tmp_path)
    DAMAGE[message](tmp_path)
    with pytest.raises((ValueError, OSError), match=message):
        hw.load(tmp_path)
    with pytest.raises((ValueError, OSError), match=message):
        transformers.AutoModel.from_pretrained(tmp_path, trust_remote_code=True)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_format_2_checkpoint_loads_for_ever(family):
    """Never write these fixtures anew: they stand for the folders that users already have."""
    folder = FIXTURES / "format2" / family
    case = json.loads((folder / "expected.json").read_text())
    auto = getattr(transformers, case["auto"])
    for model in (hw.load(folder), auto.from_pretrained(folder, trust_remote_code=True)):
        assert hw.list_heads(model) == case["heads"]
        assert settings_of(model)["precision"] == "int8"
        with torch.no_grad():
            ids = torch.tensor([case["input_ids"]])
            # On another instruction set, an activation may round to the next integer.
            torch.testing.assert_close(model(ids).logits[0], torch.tensor(case["int8_logits"]), atol=0.02, rtol=0)
            assert_close(hw.unpatch(model)(ids).logits[0], torch.tensor(case["float_logits"]))
