"""Short heads are part of a model wherever it goes."""

import copy
import gzip
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import headwise as hw
from headwise.models import manifest
from tests.compression.caches.helpers import assert_logits, shorten, stock, texts

FIXTURES = Path(__file__).parents[2] / "checkpoints" / "fixtures" / "format5"
AUTO = transformers.AutoModelForCausalLM


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def change_entry(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["headwise"])
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("family", "precision", "removed"), [("mistral", None, []), ("gpt2", "int8", []), ("gemma3", "int4", ["0.1"])]
)
def test_folders_pickles_and_copies_keep_the_choice(family, precision, removed, tmp_path, monkeypatch):
    model, batch = hw.remove_heads(stock(family), removed), texts()
    model = model if precision is None else hw.accelerate(model, precision=precision, batches=[batch])
    whole = model(**batch).logits
    shorten(model)
    expected = model(**batch).logits
    hw.save(model, tmp_path)
    opened = hw.load(tmp_path), AUTO.from_pretrained(tmp_path, trust_remote_code=True)
    for each in (*opened, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_logits(each(**batch).logits, expected, batch["attention_mask"], 1e-5)
        hw.prune_cache(each, keep=1)
        assert_logits(each(**batch).logits, whole, batch["attention_mask"])
    assert torch.equal(model(**batch).logits, expected)
    with pytest.raises((ValueError, OSError), match=r"headwise\.load"):
        AUTO.from_pretrained(tmp_path, trust_remote_code=False)
    monkeypatch.setattr(manifest, "NEWEST_FORMAT", 4)
    with pytest.raises(ValueError, match="newer version"):
        hw.load(tmp_path)


def test_save_pretrained_keeps_the_choice_and_undoing_it_leaves_a_stock_folder(tmp_path):
    model, batch = stock(), texts()
    config = model.config.to_dict()
    shorten(model)
    model.save_pretrained(tmp_path / "short")
    assert torch.equal(hw.load(tmp_path / "short")(**batch).logits, model(**batch).logits)
    rounded = hw.load(tmp_path / "short", precision="int8")
    assert_logits(rounded(**batch).logits, model(**batch).logits, batch["attention_mask"], 0.4)
    hw.prune_cache(model, keep=1)
    model.save_pretrained(tmp_path / "whole")
    assert hw.unpatch(model).config.to_dict().keys() == config.keys() and model.config._attn_implementation == "sdpa"
    assert torch.equal(AUTO.from_pretrained(tmp_path / "whole")(**batch).logits, stock()(**batch).logits)


def test_a_module_around_the_model_keeps_the_choice(tmp_path):
    def build():
        return nn.ModuleDict({"writer": stock("mistral")})

    shorten(module := build())
    hw.save(module, tmp_path)
    assert torch.equal(hw.load(tmp_path, into=build()).writer(**texts()).logits, module.writer(**texts()).logits)


def test_compress_keeps_the_choice_and_portable_refuses_it():
    model, batches = stock(), [texts()]
    short = shorten(model)
    with pytest.raises(ValueError, match="keep=1"):
        hw.compress(model, batches, keep=0.8, portable=True, progress=False)
    hw.prune(model, batches, keep=0.7, curves=False, progress=False)
    with hw.record(model) as maps:
        model(torch.full((1, 40), 5))
    assert [head for head in maps if maps[head][0, -1, 20] == 0] == [head for head in short if head in maps]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 0}, '"short_heads" must'),
        ({"first": 257}, '"short_heads" must'),
        ({"window": 2**70}, '"short_heads" must'),
        ({"heads": "all"}, '"short_heads" must'),
        ({"heads": [0, 1]}, "short heads of layer '0'"),
        ({"heads": [6]}, "short heads of layer '0'"),
        ({"window": 10}, "checksum"),
    ],
)
def test_a_damaged_choice_is_refused(change, message, tmp_path):
    shorten(model := stock())
    hw.save(model, tmp_path) if message == "checksum" else model.save_pretrained(tmp_path)
    change_entry(tmp_path, lambda entry: entry["short_heads"]["0"].update(change))
    with pytest.raises(ValueError, match=message):
        hw.load(tmp_path)


def test_stored_models_with_short_heads_open_for_ever():
    """Never write these fixtures anew: they stand for what users already have."""
    case = json.loads((FIXTURES / "expected.json").read_text())
    with gzip.open(FIXTURES / "llama.pt.gz") as file:
        pickled = torch.load(file, weights_only=False)
    for model in (hw.load(FIXTURES / "llama"), hw.load(FIXTURES / "llama", precision="float32"), pickled):
        assert_logits(model(torch.tensor([case["input_ids"]])).logits[0, -1], torch.tensor(case["last_logits"]))
