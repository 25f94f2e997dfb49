import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import headwise as hw
from headwise.checkpoints.saving import check_checkpoint_folder
from headwise.models.heads import attention_sites
from headwise.support.files import atomic_file
from tests.models.helpers import (
    assert_close,
    contents,
    edit_config,
    first_layers,
    forward,
    generate,
    some_heads,
    tiny_tokenizer,
)
from tests.tiny_models import FAMILIES, GENERATING, tiny_inputs, tiny_model

FIXTURES = Path(__file__).parent / "fixtures"


def pruned(family, **config):
    model = tiny_model(family, **config)
    return hw.remove_heads(model, first_layers(model))


@pytest.mark.parametrize("family", FAMILIES)
def test_save_and_load(family, tmp_path):
    model = hw.patch(pruned(family))
    hw.save(model, tmp_path / "model")
    loaded = hw.load(tmp_path / "model")
    assert type(loaded) is type(model)
    assert not loaded.training
    assert loaded.config._attn_implementation == "headwise"
    assert hw.list_heads(loaded) == hw.list_heads(model)
    assert_close(forward(loaded, family), forward(model, family))
    assert {file.suffix for file in (tmp_path / "model").iterdir()} == {".json", ".safetensors", ".py"}


@pytest.mark.slow
def test_every_family_in_a_new_process_equals_the_gated_model(tmp_path):
    expected = {}
    for family in FAMILIES:
        for choose in (some_heads, first_layers):
            model = tiny_model(family, attn_implementation="eager")
            with hw.gate_heads(model, dict.fromkeys(choose(model), 0.0)):
                results = forward(model, family), generate(model, family) if family in GENERATING else None
            hw.save(hw.remove_heads(model, choose(model)), tmp_path / f"{family}-{choose.__name__}")
            expected[f"{family}-{choose.__name__}"] = results
    torch.save(expected, tmp_path / "expected.pt")
    script = """
import json, pathlib, sys, torch, transformers, headwise as hw
from tests.models.helpers import assert_close, forward, generate
root = pathlib.Path(sys.argv[1])
for name, (output, steps) in torch.load(root / "expected.pt").items():
    folder, family = root / name, name.split("-")[0]
    config = json.loads((folder / "config.json").read_text())
    auto = next(auto for auto, path in config["auto_map"].items() if path.endswith("." + config["architectures"][0]))
    remote = getattr(transformers, auto).from_pretrained(folder, trust_remote_code=True, attn_implementation="eager")
    for model in (remote, hw.load(folder)):
        assert_close(forward(model, family), output)
        if steps is not None:
            assert_close(generate(model, family), steps)
    print(name)
"""
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.stdout.split() == list(expected), result.stderr[-3000:]


@pytest.mark.parametrize("family", ["vit", "t5"])
def test_fine_tune_through_automodel_and_save_again(family, tmp_path):
    auto = transformers.AutoModelForImageClassification if family == "vit" else transformers.AutoModelForSeq2SeqLM
    original = pruned(family)
    hw.save(original, tmp_path / "first")
    model = auto.from_pretrained(tmp_path / "first", trust_remote_code=True)
    assert_close(forward(model, family), forward(original, family))
    model.train()(**tiny_inputs(family)).logits.square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    hw.remove_heads(model.eval(), hw.list_heads(model)[:1])
    model.save_pretrained(tmp_path / "theirs")
    hw.save(model, tmp_path / "first")
    for folder in (tmp_path / "first", tmp_path / "theirs"):
        for again in (hw.load(folder), auto.from_pretrained(folder, trust_remote_code=True)):
            assert_close(forward(again, family), forward(model, family))


def test_a_pipeline_and_a_new_task_head(tmp_path):
    model, tokenizer = pruned("bert"), tiny_tokenizer()
    hw.save(model, tmp_path / "model", tokenizer=tokenizer)
    classify = transformers.pipeline("text-classification", tmp_path.as_posix() + "/model", trust_remote_code=True)
    score = model(**tokenizer("w5 w9", return_tensors="pt")).logits.softmax(-1).max()
    assert classify("w5 w9")[0]["score"] == pytest.approx(score.item(), abs=1e-5)
    tagger = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "model", trust_remote_code=True)
    assert_close(forward(tagger.bert, "bert"), forward(model.bert, "bert"))


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_pipeline_that_does_not_trust_the_folder_says_only_the_cure(precision, tmp_path):
    hw.save(hw.accelerate(pruned("bert"), precision=precision), tmp_path / "ours", tokenizer=tiny_tokenizer())
    trusting = transformers.pipeline("sentiment-analysis", str(tmp_path / "ours"), trust_remote_code=True)
    assert type(trusting) is transformers.TextClassificationPipeline
    trusting.save_pretrained(tmp_path / "theirs")
    for task, folder in [("text-classification", "ours"), ("sentiment-analysis", "theirs")]:
        with pytest.raises(ValueError, match=r"^Loading this pipeline requires .* `trust_remote_code=True`"):
            transformers.pipeline(task, str(tmp_path / folder))


@pytest.mark.parametrize(("family", "precision"), [("bert", "float32"), ("albert", "float32"), ("bert", "int8")])
def test_an_encoder_with_no_pooler_comes_back_with_none(family, precision, tmp_path):
    model = tiny_model(family).base_model
    model = hw.accelerate(type(model)(model.config, add_pooling_layer=False).eval(), precision=precision)
    hw.save(model, tmp_path)
    loaded = hw.load(tmp_path)
    assert loaded.pooler is None
    assert torch.equal(
        forward(hw.accelerate(loaded) if precision == "float32" else loaded, family), forward(model, family)
    )


def test_the_tokenizer_follows_the_model(tmp_path):
    tiny_model("bert").save_pretrained(tmp_path / "stock")
    tiny_tokenizer().save_pretrained(tmp_path / "stock")
    hw.save(hw.remove_heads(hw.load(tmp_path / "stock"), ["0.1"]), tmp_path / "a" / "b")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "a" / "b")
    assert tokenizer("w7").input_ids == tiny_tokenizer()("w7").input_ids


def test_save_pretrained_of_a_pruned_model_opens_with_load_and_fails_loudly_without(tmp_path):
    model = hw.remove_heads(tiny_model("bert"), ["0.1"])
    model.save_pretrained(tmp_path)
    loaded = hw.load(tmp_path)
    assert_close(forward(pickle.loads(pickle.dumps(loaded)), "bert"), forward(model, "bert"))
    assert loaded(**tiny_inputs("bert"), output_attentions=True).attentions[0].shape[1] == 3
    with pytest.raises(ValueError, match=r"this model is pruned\. Open it with headwise\.load"):
        transformers.AutoModel.from_pretrained(tmp_path)


def test_an_unpruned_model_saves_with_no_code(tmp_path):
    model = hw.patch(tiny_model("gpt2"))
    hw.save(model, tmp_path)
    assert not list(tmp_path.glob("*.py"))
    assert_close(forward(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "gpt2"), forward(model, "gpt2"))


def test_repairs_dtypes_and_the_static_cache_survive(tmp_path):
    model = pruned("llama").double()
    for site in attention_sites(model, emptied=True):
        site.output.module.bias = nn.Parameter(torch.linspace(-1, 1, 48, dtype=torch.float64))
    hw.save(model, tmp_path)
    loaded = hw.load(tmp_path)
    assert loaded.dtype == torch.float64
    assert_close(
        generate(loaded, "llama", cache_implementation="static", prefill_chunk_size=3), generate(model, "llama")
    )
    assert hw.load(tmp_path, dtype=torch.bfloat16).dtype == torch.bfloat16


def test_whispers_alignment_heads_are_renumbered_once(tmp_path):
    model = tiny_model("whisper")
    model.generation_config = transformers.GenerationConfig(alignment_heads=[[1, 3]])
    hw.save(hw.remove_heads(model, ["cross.1.0"]), tmp_path)
    assert hw.load(tmp_path).generation_config.alignment_heads == [[1, 2]]


def test_a_format_1_checkpoint_loads_for_ever():
    """Never write this fixture anew: it stands for the folders that users already have."""
    folder = FIXTURES / "format1"
    case = json.loads((folder / "expected.json").read_text())
    remote = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    for model in (hw.load(folder), remote):
        assert hw.list_heads(model) == ["1.0", "1.2", "1.3", "2.2", "2.3"]
        assert_close(model(torch.tensor([case["input_ids"]])).logits[0], torch.tensor(case["logits"]))


def test_a_checkpoint_pruned_by_transformers_4(tmp_path):
    """transformers 4.57 wrote this fixture, after prune_heads({0: [1]}) and prune_heads({0: [2], 1: [0]})."""
    case = json.loads((FIXTURES / "transformers4" / "expected.json").read_text())
    hw.save(hw.load(FIXTURES / "transformers4"), tmp_path)
    assert "pruned_heads" not in (tmp_path / "config.json").read_text()
    for model in (hw.load(FIXTURES / "transformers4"), hw.load(tmp_path)):
        assert hw.list_heads(model) == ["0.0", "0.3", "1.1", "1.2", "1.3"]
        assert_close(model(torch.tensor([case["input_ids"]])).logits[0], torch.tensor(case["logits"]))


@pytest.fixture
def saved(tmp_path):
    hw.save(hw.remove_heads(tiny_model("llama"), ["0.1"]), tmp_path / "model")
    return tmp_path / "model"


def change_bytes(file, change):
    file.write_bytes(change(file.read_bytes()))


def drop_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.self_attn.v_proj.weight"]
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "other", {"format": "pt"})
    (folder / "other").replace(folder / "model.safetensors")


def set_manifest(**entries):
    return lambda folder: edit_config(folder, lambda config: config["headwise"].update(entries))


DAMAGE = {
    "newer version of headwise": set_manifest(format=99, kept_heads="anything"),
    "no format number": set_manifest(format=True),
    "rising order": set_manifest(kept_heads={"0": [2, 2]}),
    "kept heads in config.json have been changed": set_manifest(kept_heads={"0": [0, 1, 2, 3, 4]}),
    "layer '9'": set_manifest(added_biases=["9"]),
    "checksum does not match": lambda folder: change_bytes(folder / "model.safetensors", lambda b: b[:-1] + b"\x7f"),
    "not fully downloaded": lambda folder: change_bytes(folder / "model.safetensors", lambda b: b[:50]),
    "lacks the weight|weights are missing": drop_weight,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_refused_by_both_loaders(message, saved):
    DAMAGE[message](saved)
    with pytest.raises(ValueError, match=message):
        hw.load(saved)
    with pytest.raises(ValueError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(saved, trust_remote_code=True)


@pytest.mark.parametrize(
    ("message", "damage"),
    [
        ("has shape", lambda folder: edit_config(folder, lambda config: config.pop("headwise"))),
        ("no place for", lambda folder: edit_config(folder, lambda config: config.update(num_hidden_layers=1))),
        ("architectures", lambda folder: edit_config(folder, lambda config: config.update(architectures=["pipeline"]))),
        ("no BOM", lambda folder: change_bytes(folder / "config.json", lambda text: b"\xef\xbb\xbf" + text)),
        (
            "implies [0-9,]+ weights",
            lambda folder: edit_config(folder, lambda config: config.update(vocab_size=10**10)),
        ),
        ("generation_config.json is damaged", lambda folder: (folder / "generation_config.json").write_text("{")),
        ("no config.json", lambda folder: (folder / "config.json").unlink()),
        ("model.safetensors", lambda folder: (folder / "model.safetensors").unlink()),
    ],
)
def test_other_damage_is_named(message, damage, saved):
    damage(saved)
    with pytest.raises((ValueError, OSError), match=message):
        hw.load(saved)


def test_the_attention_that_a_config_names_need_not_be_installed(saved):
    edit_config(saved, lambda config: config.update(attn_implementation="absent"))
    assert hw.unpatch(hw.load(saved)).config._attn_implementation == "sdpa"


def test_a_compiled_model_saves_as_itself(tmp_path):
    hw.save(torch.compile(model := pruned("bert"), backend="eager"), tmp_path)
    assert_close(forward(hw.load(tmp_path), "bert"), forward(model, "bert"))


def test_load_runs_no_code_from_the_folder(saved):
    (saved / "modeling_headwise.py").write_text("raise SystemExit")
    assert len(hw.list_heads(hw.load(saved))) == 11


def test_save_refuses_what_would_not_load(tmp_path):
    changed = tiny_model("bert")
    changed.classifier = nn.Linear(32, 5)
    for model, message in [(hw.MultiHeadAttention(8, 2, device="meta"), "no values"), (changed, "classifier.bias")]:
        with pytest.raises(ValueError, match=message):
            hw.save(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_save_never_replaces_what_is_not_its_own(saved, tmp_path, monkeypatch):
    model = tiny_model("bert")
    model.save_pretrained(tmp_path / "stock")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    before = contents(tmp_path)
    for folder, message in [
        ("../stock", "not a headwise checkpoint"),
        ("../stock/config.json", "is a file"),
        ("", "in use"),
    ]:
        with pytest.raises((OSError, ValueError), match=message):
            hw.save(model, folder)
    with pytest.raises(ValueError, match="also an input"):
        check_checkpoint_folder(saved, inputs=["../model/"])
    assert contents(tmp_path) == before


@pytest.mark.parametrize("step", [0, 1])
def test_an_interrupt_while_the_folders_swap_leaves_the_earlier_one(step, saved, monkeypatch):
    before, rename, calls = contents(saved.parent), Path.rename, iter(range(9))

    def interrupted(self, target):
        if next(calls) == step:
            raise KeyboardInterrupt
        return rename(self, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        hw.save(tiny_model("bert"), saved)
    assert contents(saved.parent) == before


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
@pytest.mark.parametrize("room", [100, 20_000])
def test_a_full_disk_leaves_the_earlier_checkpoint(room, saved):
    import resource

    model, before, limits = tiny_model("bert"), contents(saved.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            hw.save(model, saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(saved.parent) == before


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_a_private_file_stays_private_when_it_is_replaced(tmp_path):
    (file := tmp_path / "page.html").touch(0o600)
    with atomic_file(file) as draft:
        draft.write_text("new")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", 0o600)


def test_a_refused_model_leaves_no_folders(tmp_path):
    with pytest.raises(ValueError, match="no attention layers"):
        hw.save(nn.Linear(8, 2), tmp_path / "runs" / "first")
    assert not list(tmp_path.iterdir())
