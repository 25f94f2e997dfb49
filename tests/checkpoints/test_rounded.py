"""Formats 2 and 3: rounded models."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import headwise as hw
from headwise.acceleration.storage import quantized_weights, settings_of
from headwise.backends.cpu import core
from headwise.models.quantized import is_quantized
from tests.models.helpers import assert_close, edit_config, first_layers, forward, generate, tiny_tokenizer
from tests.tiny_models import FAMILIES, GENERATING, in_dtype, tiny_inputs, tiny_model

pytestmark = pytest.mark.skipif(core.native is None, reason="int8 needs the core")

FIXTURES = Path(__file__).parent / "fixtures"
WEIGHTS = "model-int8.safetensors"


def rounded(family, precision="int8", *, prune=True, skip_padding=True, dtype=torch.float32, **config):
    model = in_dtype(tiny_model(family, **config), dtype)
    hw.remove_heads(model, first_layers(model) if prune else [])
    return hw.accelerate(model, precision=precision, batches=[tiny_inputs(family, seed=1)], skip_padding=skip_padding)


def size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def manifest(folder):
    return json.loads((folder / "config.json").read_text())["headwise"]


@pytest.mark.parametrize(
    ("family", "precision", "dtype"),
    [
        *((family, "int8", torch.float32) for family in FAMILIES),
        *((family, "int4", torch.float32) for family in ("bert", "gpt2", "t5")),
        ("llama", "int4", torch.bfloat16),
        ("bert", "int8", torch.float16),
    ],
    ids=str,
)
def test_it_loads_with_the_same_bits(family, precision, dtype, tmp_path):
    model = rounded(family, precision, dtype=dtype)
    hw.save(model, tmp_path)
    loaded = hw.load(tmp_path)
    assert (type(loaded), loaded.dtype, hw.list_heads(loaded)) == (type(model), dtype, hw.list_heads(model))
    assert [name for name, weight in loaded.named_parameters() if is_quantized(weight)] == [*quantized_weights(model)]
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


def test_an_int4_folder_and_its_pickle_are_small(tmp_path):
    model = rounded("llama", "int4", prune=False, hidden_size=192, intermediate_size=1024)
    hw.save(model, tmp_path)
    assert size(tmp_path) < 0.66 * model.num_parameters()  # 4.5 bits a weight, and a few matrices in int8
    assert len(pickle.dumps(hw.load(tmp_path))) < 1.2 * size(tmp_path)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_saving_again_gives_the_same_file_and_keeps_the_settings(precision, tmp_path):
    model, file = rounded("llama", precision, skip_padding=False), f"model-{precision}.safetensors"
    model.generation_config.max_new_tokens = 7
    hw.save(model, tmp_path / "first", tokenizer=tiny_tokenizer())
    hw.save(loaded := hw.load(tmp_path / "first"), tmp_path / "second")
    assert (tmp_path / "second" / file).read_bytes() == (tmp_path / "first" / file).read_bytes()
    assert settings_of(loaded) == {"precision": precision, "skip_padding": False}
    assert loaded.generation_config.max_new_tokens == 7
    assert (tmp_path / "second" / "tokenizer.json").exists()


def test_only_a_rounded_model_takes_format_3_and_saving_over_leaves_no_stale_weights(tmp_path):
    model = rounded("bert")
    for precision, number, file in [("int8", 3, "model-int8"), ("float32", 1, "model"), ("int4", 3, "model-int4")]:
        hw.save(hw.accelerate(model, precision=precision), tmp_path)
        assert manifest(tmp_path)["format"] == number
        assert [found.stem for found in tmp_path.glob("*.safetensors")] == [file]
        assert ("transformers_weights" in (tmp_path / "config.json").read_text()) == (number == 3)


@pytest.mark.parametrize("prune", [True, False])
@pytest.mark.parametrize("options", [{}, {"trust_remote_code": False, "ignore_mismatched_sizes": True}])
def test_stock_transformers_stops_and_names_the_cure(prune, options, tmp_path):
    hw.save(rounded("bert", prune=prune), tmp_path)
    for loader in (transformers.AutoModel, transformers.BertForSequenceClassification):
        with pytest.raises(ValueError, match=r"headwise\.load, or pass trust_remote_code=True"):
            loader.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize("prune", [True, False])
def test_automodel_gives_the_same_model_for_any_task(prune, tmp_path):
    model = rounded("bert", prune=prune)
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
    model, tokenizer = rounded("bert", architecture="BertModel"), tiny_tokenizer()
    hw.save(model, tmp_path, tokenizer=tokenizer)
    embedder = library.SentenceTransformer(str(tmp_path), device="cpu", trust_remote_code=True)
    with torch.no_grad():
        expected = model(**tokenizer("w5 w9", return_tensors="pt")).last_hidden_state.mean(1)
    assert_close(embedder.encode(["w5 w9"], convert_to_tensor=True), expected)


@pytest.mark.parametrize("prune", [True, False])
def test_save_pretrained_of_a_loaded_one_writes_floats_that_open(prune, tmp_path):
    hw.save(rounded("gpt2", prune=prune), tmp_path)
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
    hw.save(rounded("bert"), tmp_path)
    with pytest.warns(UserWarning, match="rounded weights but not in int8"):
        wide = hw.load(tmp_path, dtype="float64")
    assert_close(forward(wide, "bert").float(), forward(hw.unpatch(hw.load(tmp_path)), "bert"))


@pytest.mark.parametrize("device_map", ["auto", {"": "cpu"}], ids=str)
def test_an_auto_class_takes_a_dtype_and_a_device_map(device_map, tmp_path):
    hw.save(model := rounded("llama", "int4", dtype=torch.bfloat16), tmp_path)
    options = {"trust_remote_code": True, "dtype": torch.float32, "device_map": device_map}
    wide = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert is_quantized(wide.lm_head.weight) or not wide.lm_head.weight.is_cpu
    torch.testing.assert_close(forward(wide.cpu(), "llama"), forward(model, "llama").float(), atol=0.2, rtol=0)


def test_weights_that_are_offloaded_as_they_load_keep_their_values(tmp_path):
    hw.save(rounded("llama", prune=False, tie_word_embeddings=False), tmp_path / "model")
    options = {"trust_remote_code": True, "device_map": {"": "disk"}, "offload_folder": tmp_path / "offloaded"}
    with pytest.warns(UserWarning, match="rounded weights but not in int8"):
        offloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options)
    assert_close(forward(offloaded, "llama"), forward(hw.unpatch(hw.load(tmp_path / "model")), "llama"))


def test_without_the_core_it_runs_on_the_rounded_weights(tmp_path, monkeypatch):
    hw.save(rounded("gpt2", "int4"), tmp_path)
    expected = forward(hw.unpatch(hw.load(tmp_path)), "gpt2")
    monkeypatch.setattr(core, "absence", "the core was not built")
    with pytest.warns(UserWarning, match="not in int4, as the core was not built"):
        model = hw.load(tmp_path)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_close(forward(model, "gpt2"), expected)


def test_a_rounded_head_can_give_way_to_one_of_another_size(tmp_path):
    hw.save(model := rounded("bert", num_labels=20), tmp_path)
    options = {"trust_remote_code": True, "num_labels": 17, "ignore_mismatched_sizes": True}
    other = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, **options)
    assert "classifier.weight" in quantized_weights(model) and forward(other, "bert").isfinite().all()
    assert torch.equal(forward(other.bert, "bert"), forward(model.bert, "bert"))


def test_a_loaded_model_needs_its_file_no_longer(tmp_path):
    hw.save(model := rounded("llama"), tmp_path)
    loaded = hw.load(tmp_path)
    with (tmp_path / WEIGHTS).open("r+b") as file:
        file.write(bytes(size(tmp_path)))
    assert torch.equal(forward(loaded, "llama"), forward(model, "llama"))


def change_byte(at):
    def damage(folder):
        data = bytearray((folder / WEIGHTS).read_bytes())
        start = 8 + int.from_bytes(data[:8], "little")
        data[start + json.loads(data[8:start])[at]["data_offsets"][0]] ^= 1
        (folder / WEIGHTS).write_bytes(data)

    return damage


def change_tensors(change):
    def damage(folder):
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
        change(tensors, "bert.encoder.layer.1.attention.self.value.weight")
        save_file(tensors, folder / WEIGHTS, {"format": "pt"})

    return damage


def set_manifest(**entries):
    return lambda folder: edit_config(folder, lambda config: config["headwise"].update(entries))


DAMAGE = {
    "is damaged, or the kept heads": change_byte("bert.encoder.layer.1.output.dense.weight:weight"),
    "checksum does not match. Copy or save": change_byte("bert.embeddings.LayerNorm.bias"),
    "have been changed": set_manifest(kept_heads={"0": [], "1": [0]}),
    "ends after [0-9,]+ of its": lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1]),
    WEIGHTS: lambda folder: (folder / WEIGHTS).unlink(),
    '"acceleration" must give': set_manifest(acceleration={"precision": "int3", "skip_padding": True}),
    "int8 weights": set_manifest(format=1),
    "needs the pieces": change_tensors(lambda tensors, name: tensors.pop(f"{name}:scale")),
    "do not fit": change_tensors(lambda tensors, name: tensors.update({f"{name}:scale": torch.ones(1)})),
    "positive and finite": change_tensors(lambda tensors, name: tensors[f"{name}:input_scale"].zero_()),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_refused_by_both_loaders(message, tmp_path):
    hw.save(rounded("bert"), tmp_path)
    DAMAGE[message](tmp_path)
    with pytest.raises((ValueError, OSError), match=message):
        hw.load(tmp_path)
    with pytest.raises((ValueError, OSError), match=message):
        transformers.AutoModel.from_pretrained(tmp_path, trust_remote_code=True)


def test_damage_to_format_2_is_refused_too(tmp_path):
    change_byte("model.norm.weight")(folder := shutil.copytree(FIXTURES / "format2" / "llama", tmp_path / "llama"))
    with pytest.raises(ValueError, match="checksum does not match"):
        hw.load(folder)


@pytest.mark.parametrize(
    "name",
    [
        *(f"format2/{name}" for name in ("bert", "gpt2", "llama")),
        *(f"format3/{family}-{precision}" for family in ("bert", "llama") for precision in ("int8", "int4")),
    ],
)
def test_a_stored_checkpoint_loads_for_ever(name, tmp_path):
    """Never write these fixtures anew: they stand for the folders that users already have."""
    folder, precision = FIXTURES / name, "int4" if name.endswith("int4") else "int8"
    case = json.loads((folder / "expected.json").read_text())
    ids, auto = torch.tensor([case["input_ids"]]), getattr(transformers, case["auto"])
    hw.save(hw.load(folder), tmp_path)  # in today's format
    for model in (hw.load(folder), auto.from_pretrained(folder, trust_remote_code=True), hw.load(tmp_path)):
        assert hw.list_heads(model) == case["heads"]
        assert settings_of(model)["precision"] == precision
        with torch.no_grad():
            # On another instruction set, an activation may round to the next integer.
            expected = torch.tensor(case[f"{precision}_logits"])
            torch.testing.assert_close(
                model(ids).logits[0].float(), expected, atol=0.02, rtol=torch.finfo(model.dtype).eps
            )
    with torch.no_grad():
        floats = hw.unpatch(hw.load(folder, dtype="float32"))
        assert_close(floats(ids).logits[0], torch.tensor(case["float_logits"]))
