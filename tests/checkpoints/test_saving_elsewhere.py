"""Pruned models that `save` does not write: through other libraries, and users' own modules."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from torch import nn

import headwise as hw
from tests.models.helpers import assert_close, first_layers, forward, tiny_tokenizer
from tests.tiny_models import tiny_inputs, tiny_model

AUTO = {
    "bert": transformers.AutoModelForSequenceClassification,
    "llama": transformers.AutoModelForCausalLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
}


def pruned(family, **config):
    model = tiny_model(family, **config)
    return hw.remove_heads(model, first_layers(model))


def assert_opens(folder, model, family):
    for again in (AUTO[family].from_pretrained(folder, trust_remote_code=True), hw.load(folder)):
        assert hw.list_heads(again) == hw.list_heads(model)
        assert_close(forward(again, family), forward(model.eval(), family))


@pytest.mark.parametrize("family", AUTO)
def test_save_pretrained_opens_through_automodel(family, tmp_path):
    model = pruned(family)
    model.save_pretrained(tmp_path / "first")
    assert_opens(tmp_path / "first", model, family)
    hw.load(tmp_path / "first").save_pretrained(save_directory=str(tmp_path / "second"), max_shard_size="20KB")
    assert_opens(tmp_path / "second", model, family)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_its_own_weights(duplicate, tmp_path):
    twin = duplicate(pruned("bert"))
    twin.classifier.bias.data += 1
    twin.save_pretrained(tmp_path)
    assert_opens(tmp_path, twin, "bert")


def test_the_base_of_a_loaded_model_saves_alone(tmp_path):
    hw.save(pruned("bert"), tmp_path / "whole")
    base = hw.load(tmp_path / "whole").bert
    base.save_pretrained(tmp_path / "base")
    again = transformers.AutoModel.from_pretrained(tmp_path / "base", trust_remote_code=True)
    assert_close(forward(again, "bert"), forward(base, "bert"))


def test_other_models_and_other_processes_write_no_code(tmp_path):
    pruned("bert").save_pretrained(tmp_path / "rank 1", is_main_process=False)
    tiny_model("bert").save_pretrained(tmp_path / "stock")
    assert not list(tmp_path.rglob("*.py"))


def test_trainers_folders_open_through_automodel(tmp_path):
    model, inputs = pruned("bert"), tiny_inputs("bert", padded=False)
    rows = [{"input_ids": ids, "labels": label} for label, ids in enumerate(inputs["input_ids"])]
    settings = transformers.TrainingArguments(tmp_path, max_steps=1, learning_rate=0.01, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(model, settings, train_dataset=rows)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    assert_opens(tmp_path / "checkpoint-1", model, "bert")
    assert_opens(tmp_path / "final", model, "bert")


def test_a_sentence_transformer_opens_its_own_save(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tiny_model("bert", architecture="BertModel").save_pretrained(tmp_path / "stock")
    tiny_tokenizer().save_pretrained(tmp_path / "stock")
    embedder = library.SentenceTransformer(str(tmp_path / "stock"), device="cpu")
    hw.remove_heads(embedder, ["0.1", "1.0", "1.3"])
    embedder.save(str(tmp_path / "smaller"), create_model_card=False)
    again = library.SentenceTransformer(str(tmp_path / "smaller"), device="cpu", trust_remote_code=True)
    assert len(hw.list_heads(again)) == 5
    assert_close(again.encode(["w5 w9 w7"]), embedder.encode(["w5 w9 w7"]))


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.ours = hw.MultiHeadAttention(16, 4, num_kv_heads=2, bias=False)
        self.torchs = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.torchs(x + self.ours(x)).mean(1))


def pruned_own_module(*shares):
    torch.manual_seed(0)
    model, batches = Mine().eval(), [{"x": torch.randn(8, 6, 16)} for _ in range(4)]
    return model, [hw.prune(model, batches, keep=share, curves=False, progress=False) for share in shares]


def assert_reloads(fresh, weights, model):
    fresh.load_state_dict(weights)
    assert hw.list_heads(fresh) == hw.list_heads(model)
    x = torch.randn(2, 5, 16)
    assert torch.equal(fresh.eval()(x), model(x))


@pytest.mark.slow
def test_an_own_module_reloads_as_the_docs_say(tmp_path):
    model, _ = pruned_own_module(0.75, 0.5)
    torch.save({"heads": [head.name for head in hw.list_heads(model)], "weights": model.state_dict()}, tmp_path / "pt")
    saved, fresh = torch.load(tmp_path / "pt"), Mine()
    hw.remove_heads(fresh, set(hw.list_heads(fresh)) - set(saved["heads"]))
    assert len(saved["heads"]) == 3
    assert_reloads(fresh, saved["weights"], model)


@pytest.mark.slow
def test_a_reports_removed_heads_round_trip(tmp_path):
    model, (report,) = pruned_own_module(0.5)
    names = report.to_dict()["removed"]
    torch.save(names, tmp_path / "pt")
    for again in (json.loads(json.dumps(names)), torch.load(tmp_path / "pt")):
        assert again == report.removed
        assert_reloads(hw.remove_heads(Mine(), again), model.state_dict(), model)
