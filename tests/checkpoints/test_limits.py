"""A few bytes of config must not cost minutes or gigabytes."""

import json
import sys

import pytest
import transformers
from huggingface_hub import constants

import headwise as hw
from headwise.checkpoints.limits import check_counts
from headwise.cli import main
from tests.models.helpers import edit_config, tiny_tokenizer
from tests.tiny_models import tiny_model

HUGE = [
    ("bert", {"num_hidden_layers": 10**6}, "limit is 1,000 layers"),
    ("qwen2", {"num_hidden_layers": 10**9, "layer_types": None}, "limit is 1,000 layers"),
    ("gpt2", {"n_layer": 10**6}, "limit is 1,000 layers"),
    ("bart", {"decoder_layers": 10**6}, "limit is 1,000 layers"),
    ("t5", {"num_heads": 10**8}, "limit is 1,024 heads"),
    ("bert", {"num_labels": 10**8}, "limit is 100,000 labels"),
    ("bert", {"num_labels": 10**8, "id2label": {"0": "a", "1": "b"}}, "limit is 100,000 labels"),
    ("bert", {"vocab_size": 10**7}, r"word_embeddings.weight of shape \[10000000, 32\].* limit is 2 weights a byte"),
    ("llama", {"intermediate_size": 10**9}, "limit is 2 weights a byte"),
]


def with_settings(folder, model, settings):
    model.save_pretrained(folder)
    edit_config(folder, lambda config: config.update(settings))
    return folder


@pytest.mark.parametrize(("family", "settings", "message"), HUGE)
def test_load_names_the_limit(family, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        hw.load(with_settings(tmp_path, tiny_model(family), settings))


@pytest.mark.parametrize(("family", "settings", "message"), [HUGE[0], HUGE[5], HUGE[7]])
def test_a_downloaded_model_has_the_same_limits(family, settings, message, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--nobody--huge", "0" * 40
    with_settings(repository / "snapshots" / commit, tiny_model(family), settings)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=message):
        hw.load("nobody/huge")


@pytest.mark.parametrize("command", ["bench", "view", "roles", "score", "prune", "export"])
@pytest.mark.parametrize("case", [0, 5, 7])
def test_every_command_names_the_limit(command, case, tmp_path, monkeypatch, capsys):
    tiny_tokenizer().save_pretrained(with_settings(tmp_path / "model", tiny_model("bert"), HUGE[case][1]))
    (tmp_path / "texts.txt").write_text("w5 w6 w7\nw8 w9\n")
    arguments = {
        "view": ["w5"],
        "score": ["--data", "texts.txt"],
        "prune": ["--data", "texts.txt", "--keep", "0.5", "-o", "out"],
        "export": ["-o", "out.onnx"],
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["headwise", command, "model", *arguments.get(command, [])])
    with pytest.raises(SystemExit, match="1"):
        main()
    assert "limit is" in " ".join(capsys.readouterr().err.split())


def test_tables_that_no_file_holds_are_limited(tmp_path):
    sizes = {"d_model": 16, "ffn_dim": 16, "num_layers": 1, "attention_heads": 2, "vocab_size": 64}
    model = transformers.XGLMModel(transformers.XGLMConfig(**sizes))
    with pytest.raises(ValueError, match="limit is 268,435,456"):
        hw.load(with_settings(tmp_path, model, {"max_position_embeddings": 10**9}))


def test_a_tower_is_checked_too():
    with pytest.raises(ValueError, match='"depths": 5,000'):
        check_counts({"vision_config": {"depths": [2, 5000]}})


def test_large_real_settings_pass():
    names = {str(label): "layers" for label in range(120_000)}
    check_counts({"num_labels": len(names), "id2label": names, "label2id": {"layers": 119_999}})
    check_counts({"num_hidden_layers": 126, "num_attention_heads": 128, "num_labels": 21_843})
    for family in ("clip", "swin", "gemma3", "lxmert", "wav2vec2", "switch_transformers"):
        check_counts(json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False)))
