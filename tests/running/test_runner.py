"""Scoring, roles and the viewer feed a model alike, whatever kind it is, and unseen by other threads."""

from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import headwise as hw
from tests.compression.helpers import Classifier, as_tensor, has_state, seeded, state_of, torch_encoder, vectors
from tests.data.tokenizer import tokenizer_for
from tests.tiny_models import tiny_inputs, tiny_model
from tests.viewer.helpers import assert_shows, contents

QUICK = {"curves": False, "progress": False}
TEXTS = ["cats chase mice. owls hunt them, too."]


def last_sample(batch):
    return {name: value[-1:, batch["attention_mask"][-1].bool()] for name, value in batch.items()}


def assert_fed_alike(model, batch, other, other_batch):
    """`other_batch` may lack the padding of `batch`."""
    scores = [as_tensor(hw.score_heads(each, [inputs])) for each, inputs in ((model, batch), (other, other_batch))]
    assert_close(*scores, rtol=1e-3, atol=0)
    expected = hw.find_roles(other, [other_batch]).heads
    assert hw.find_roles(model, [batch]).heads == {head: pytest.approx(expected[head], abs=1e-5) for head in expected}
    shown = contents(hw.view(model, batch))[0]
    for head, wanted in contents(hw.view(other, other_batch))[0].items():
        assert_shows(shown[head], wanted["weights"], slack=0.6e-4)  # both are rounded


def gate_gradients(model, loss):
    gates = torch.ones(len(hw.list_heads(model)), dtype=torch.float64, requires_grad=True)
    with hw.gate_heads(model, dict(zip(hw.list_heads(model), gates, strict=True))):
        return torch.autograd.grad(loss(), gates)[0].abs()


def prompted(family, task, kind=peft.PromptTuningConfig, **config):
    settings = kind(task_type=task, num_virtual_tokens=3)
    return seeded(peft.get_peft_model, tiny_model(family, **config), settings)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny_model("gpt2"),
        lambda: tiny_model("gpt2", architecture="GPT2Model"),
        lambda: tiny_model("gpt2", architecture="GPT2ForSequenceClassification"),
        lambda: prompted("gpt2", "CAUSAL_LM"),
    ],
)
def test_padding_on_the_left_changes_nothing(make):
    model, batch = make(), tiny_inputs("gpt2", batch=1)
    assert_fed_alike(model, batch, model, last_sample(batch))


@pytest.mark.parametrize("kind", ["transformers", "torch"])
@pytest.mark.parametrize("measure", [hw.score_heads, hw.find_roles, lambda model, batches: hw.view(model, batches[0])])
def test_another_thread_sees_nothing_of_a_measurement(measure, kind):
    """It is served from inside each of the measurement's own passes, so the test needs no luck."""
    if kind == "torch":
        model, batch = seeded(torch_encoder, True), vectors(1, 2, name="src")[0]
        batch["src_key_padding_mask"] = torch.arange(5) >= torch.tensor([[5], [3]])
        last = model.layers[-1].norm1
    else:
        model, batch = tiny_model("bert"), tiny_inputs("bert")
        last = model.bert.encoder.layer[-1].attention.output.LayerNorm
    model.train()

    def serve():
        (model,) = served
        torch.manual_seed(0)
        output = model(**batch)[0]
        gradients = torch.autograd.grad(output.square().sum(), list(model.parameters()), materialize_grads=True)
        modules = [(type(module), module.training, len(module._forward_pre_hooks)) for module in model.modules()]
        attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
        return [output, *gradients], (modules, attention, torch.backends.mha.get_fastpath_enabled())

    def interrupt(*_):
        if not serving:
            serving.append(True)
            answers.append(pool.submit(serve).result())
            serving.clear()

    served, serving, answers = [model], [], []  # in a list, or the copy's hook would serve the copy
    last.register_forward_hook(interrupt)
    with ThreadPoolExecutor(1) as pool, torch.random.fork_rng():
        interrupt()
        measure(model, [batch])
    (alone, state), *meanwhile = answers
    assert meanwhile
    for tensors, seen in meanwhile:
        assert_close(tensors, alone, rtol=0, atol=0)
        assert seen == state


@pytest.mark.parametrize("offloaded", ["bert.embeddings", "bert.encoder.layer.0"])
def test_a_model_with_offloaded_weights(offloaded, tmp_path):
    whole, batch = tiny_model("bert"), tiny_inputs("bert", batch=1)
    whole.save_pretrained(tmp_path)
    parts = ["bert.embeddings", "bert.encoder.layer.0", "bert.encoder.layer.1", "bert.pooler", "dropout", "classifier"]
    places = dict.fromkeys(parts, "cpu") | {offloaded: "disk"}
    model = type(whole).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offloaded")
    assert all(weight.is_meta for weight in model.get_submodule(offloaded).parameters())
    assert_fed_alike(model, batch, whole, batch)
    options = {"tokenizer": tokenizer_for(), "max_length": 48}
    assert hw.find_roles(model, TEXTS, **options) == hw.find_roles(whole, TEXTS, **options)


@pytest.mark.parametrize(
    ("family", "task", "kind", "config"),
    [
        ("gpt2", "CAUSAL_LM", peft.PromptTuningConfig, {}),
        ("gpt2", "CAUSAL_LM", peft.PrefixTuningConfig, {}),
        ("bert", "SEQ_CLS", peft.PromptTuningConfig, {}),
        ("bert", "TOKEN_CLS", peft.PromptTuningConfig, {"architecture": "BertForTokenClassification"}),
        ("t5", "SEQ_2_SEQ_LM", peft.PromptTuningConfig, {}),
    ],
)
def test_a_prompt_tuned_model_is_scored_by_its_own_loss(family, task, kind, config):
    model = prompted(family, task, kind, **config)
    ids = tiny_inputs(family, batch=1, padded=False)["input_ids"]
    labels = {"SEQ_CLS": ids[:, 0] % 2, "TOKEN_CLS": ids % 2}.get(task, ids.index_fill(1, torch.tensor([0]), -100))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    # For tags alone, PEFT wants labels for its prompt too.
    whole = nn.functional.pad(labels, (3, 0), value=-100) if task == "TOKEN_CLS" else labels
    expected = gate_gradients(model, lambda: model(**batch, labels=whole).loss)
    for given in (labels, whole):
        found = hw.score_heads(model, [{**batch, "labels": given}], method="gradient")
        assert_close(as_tensor(found), expected, rtol=1e-3, atol=1e-6)
    assert min(hw.score_heads(model, [batch]).values()) > 0


@pytest.mark.slow
def test_a_prompt_tuned_model_has_roles_and_a_view_and_is_pruned():
    model, tokenizer = prompted("gpt2", "CAUSAL_LM", n_positions=24), tokenizer_for()
    roles = hw.find_roles(model, TEXTS, tokenizer=tokenizer)
    assert {"induction", "delimiter"} <= roles.heads["0.0"].keys() and "truncated to 21 tokens" in roles.notes[0]
    shown = contents(hw.view(model, "a b", tokenizer=tokenizer, roles=roles))[0]["1.0"]
    assert shown["keys"]["tokens"] == ["[prompt 1]", "[prompt 2]", "[prompt 3]", "[CLS]", "a", "b", "[SEP]"]
    report = hw.prune(model, [tiny_inputs("gpt2", batch=16)], keep=0.75, **QUICK)
    assert (report.measure, len(hw.list_heads(model))) == ("perplexity", 6)


@pytest.mark.slow
@pytest.mark.parametrize("labelled", [True, False])
def test_a_start_token_that_only_the_generation_config_has(labelled):
    model, stated = tiny_model("t5", decoder_start_token_id=None), tiny_model("t5", decoder_start_token_id=5)
    model.generation_config.decoder_start_token_id = 5
    batch = tiny_inputs("t5", batch=1)
    targets = batch.pop("decoder_input_ids")
    batch |= {"labels": targets} if labelled else {}
    assert_fed_alike(model, batch, stated, batch)
    assert model.config.decoder_start_token_id is None


@pytest.mark.slow
def test_a_module_takes_tensors_and_pairs_as_it_does_keywords():
    x, y = vectors(1)[0]["x"], torch.arange(16) % 2
    model = seeded(Classifier)
    assert hw.score_heads(model, [x]) == hw.score_heads(model, [{"x": x}])
    assert hw.find_roles(model, [(x, y)]) == hw.find_roles(model, x) == hw.find_roles(model, [{"x": x}])
    pairs = DataLoader(TensorDataset(x, y), batch_size=16)
    expected = hw.score_heads(model, [{"x": x, "labels": y}], method="gradient")
    assert hw.score_heads(model, pairs, method="gradient") == expected
    found = hw.score_heads(model, pairs, loss=lambda logits, pair: cross_entropy(logits, pair[1], reduction="none"))
    assert found == pytest.approx(expected, rel=1e-6)
    hw.prune(model, [{"x": x, "labels": y}], keep=0.5, **QUICK)
    assert hw.prune(other := seeded(Classifier), pairs, keep=0.5, **QUICK).measure == "accuracy"
    assert has_state(other, state_of(model))


def test_a_pair_is_refused_for_transformers_where_the_second_may_be_a_mask():
    with pytest.raises(TypeError, match="must be its keyword arguments"):
        hw.score_heads(tiny_model("bert"), [tuple(tiny_inputs("bert").values())])


class Short(nn.Module):
    """It takes 20 positions, and does not say so."""

    def __init__(self, learnt):
        super().__init__()
        self.words, self.attention = nn.Embedding(64, 8), hw.MultiHeadAttention(8, 2)
        self.places, self.table = nn.Embedding(20, 8) if learnt else None, torch.randn(20, 8)

    def forward(self, ids):
        length = ids.shape[1]
        places = self.table[:length] if self.places is None else self.places(torch.arange(length))
        return self.attention(self.words(ids) + places)


def joined_berts():
    encoder = tiny_model("bert", architecture="BertModel", max_position_embeddings=20)
    decoder = tiny_model("bert", architecture="BertLMHeadModel", is_decoder=True, add_cross_attention=True)
    return transformers.EncoderDecoderModel(encoder=encoder, decoder=decoder).eval()


@pytest.mark.parametrize("tokenizer", [None, tokenizer_for()], ids=["ids", "text"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: seeded(Short, True),
        lambda: seeded(Short, False),
        lambda: tiny_model("gpt2", n_positions=20),
        joined_berts,
    ],
)
def test_probes_are_cut_to_the_models_limit(make, tokenizer):
    model, texts = make(), tokenizer and TEXTS
    roles = hw.find_roles(model, texts, tokenizer=tokenizer)
    assert "induction" in next(iter(roles.heads.values()))
    assert roles == hw.find_roles(model, texts, tokenizer=tokenizer, max_length=20)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_the_viewers_roles_are_find_roles_on_the_same_input(family):
    model, batch = tiny_model(family), tiny_inputs(family, batch=1)
    roles = hw.find_roles(model, [batch])
    for head, shown in contents(hw.view(model, batch))[0].items():
        assert shown["patterns"].keys() == {"previous", "next", "self", "first"}
        for name, role in shown["patterns"].items():
            expected = (roles.heads[head][name], roles.baselines[head][name])
            assert (role["score"], role["chance"]) == pytest.approx(expected, abs=0.51e-4)
