import pytest
import torch
from torch.nn.functional import cross_entropy, pad
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

import headwise as hw
from headwise.running.predictions import Predictor
from tests.compression.helpers import Classifier, as_tensor, family_batches, seeded, torch_encoder, vectors
from tests.tiny_models import CAUSAL, FAMILIES, tiny_inputs, tiny_model

METHODS = ("sensitivity", "gradient", "ablation")


def slopes(model, batch, measure, step=1e-5):
    """[heads, ...]: the derivative of measure(output) by each gate, from central differences."""

    def at(head, gate):
        with torch.no_grad(), hw.gate_heads(model, {head: gate}):
            return measure(model(**batch))

    return torch.stack([(at(head, 1 + step) - at(head, 1 - step)) / (2 * step) for head in hw.list_heads(model)])


def labelled(classes):
    x = vectors(1, 6)[0]["x"].double()
    return seeded(Classifier, classes=classes).double(), x, torch.arange(6) % classes


@pytest.mark.parametrize("confidence", [0, 25])
def test_sensitivity_is_half_the_fisher_information_with_two_classes(confidence):
    model, x, _ = labelled(2)
    model.head.bias.data[0] += confidence
    margin = model(x).detach().diff()[:, 0]
    change = slopes(model, {"x": x}, lambda logits: logits.diff()[:, 0])
    expected = (margin.sigmoid() * (-margin).sigmoid() * change**2 / 2).mean(1)
    assert_close(as_tensor(hw.score_heads(model.float(), [{"x": x.float()}])), expected, rtol=1e-3, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["logits", "values", "mean"])
def test_sensitivity_estimates_the_divergence_of_a_small_change(output):
    model = seeded(torch_encoder, True).double()
    batch = {"src": vectors(1, 1500, 3)[0]["x"].double()}
    predict, expected = Predictor(model, output), []
    original = predict(batch)
    for head in hw.list_heads(model):
        with torch.no_grad(), hw.gate_heads(predict.model, {head: 0.999}):
            expected.append(original.per_example(predict(batch).divergence(original)).mean().item() / 1e-6)
    assert_close(
        as_tensor(hw.score_heads(model, [batch], output=output)), torch.tensor(expected).double(), rtol=0.2, atol=0
    )


def test_gradient_takes_the_absolute_value_for_each_example():
    model, x, labels = labelled(3)
    expected = slopes(model, {"x": x}, lambda logits: cross_entropy(logits, labels, reduction="none")).abs().mean(1)
    batches = [{"x": x, "labels": labels}]
    for options in (
        {"method": "gradient"},
        {"loss": lambda logits, batch: cross_entropy(logits, batch["labels"], reduction="none")},
        {"loss": lambda logits, batch: cross_entropy(logits, batch["labels"])},
    ):
        assert_close(as_tensor(hw.score_heads(model, batches, **options)), expected, rtol=1e-5, atol=0)


def test_ablation_equals_really_removing_each_head():
    model, x, labels = labelled(3)
    by_loss = hw.score_heads(model, [{"x": x, "labels": labels}], method="ablation")
    label_free = hw.score_heads(model, [{"x": x}], method="ablation")
    before = model(x).log_softmax(-1)
    for head in hw.list_heads(model):
        after = hw.remove_heads(labelled(3)[0], [head])(x).log_softmax(-1)
        assert by_loss[head] == pytest.approx((cross_entropy(after, labels) - cross_entropy(before, labels)).item())
        assert label_free[head.name] == pytest.approx((before.exp() * (before - after)).sum(-1).mean().item())


@pytest.mark.parametrize("family", ["gpt2", "t5", "bart", "roberta"])
def test_a_language_models_loss_is_the_one_transformers_uses(family):
    model = tiny_model(family).double()
    ids = tiny_inputs(family, batch=1, padded=False)["input_ids"]
    batch = {"input_ids": ids, "labels": ids.flip(1).masked_fill(torch.arange(7) == 6, -100)}
    gates = torch.ones(len(hw.list_heads(model)), dtype=torch.float64, requires_grad=True)
    with hw.gate_heads(model, dict(zip(hw.list_heads(model), gates, strict=True))):
        expected = torch.autograd.grad(model(**batch).loss, gates)[0].abs()
    assert_close(as_tensor(hw.score_heads(model, [batch], method="gradient")), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("family", "architecture"),
    [
        ("bert", None),
        ("bert", "BertForTokenClassification"),
        ("bert", "BertForQuestionAnswering"),
        ("gpt2", None),
        ("t5", None),
    ],
)
def test_scores_ignore_batch_size_padding_and_order(family, architecture, method):
    model = hw.patch(tiny_model(family, architecture=architecture))
    singles = [tiny_inputs(family, batch=1, length=length, padded=False, seed=length) for length in (3, 7, 5)]
    for one in singles:
        ids = one["input_ids"]
        if architecture == "BertForQuestionAnswering":
            one.update(start_positions=ids[:, 0] % 3, end_positions=ids[:, 1] % 3)
        elif family == "t5":
            del one["decoder_input_ids"]
            one["labels"] = ids.flip(1)
        elif family == "bert":
            one["labels"] = ids % 2 if architecture else ids[:, 0] % 2

    def padded(name, value):
        sides = (9 - value.shape[-1], 0) if family in CAUSAL else (0, 9 - value.shape[-1])
        return pad(value, sides, value={"labels": -100, "input_ids": 5}.get(name, 0)) if value.ndim == 2 else value

    together = {name: torch.cat([padded(name, one[name]) for one in singles[::-1]]) for name in singles[0]}
    expected = as_tensor(hw.score_heads(model, singles, method=method))
    found = as_tensor(hw.score_heads(model, iter([together]), method=method))
    assert_close(found, expected, rtol=1e-3, atol=1e-3 * expected.abs().max())


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_layers_score_alike_with_padding_and_in_either_layout(batch_first):
    x = vectors(1, 3, 4)[0]["x"]
    expected = as_tensor(hw.score_heads(seeded(torch_encoder, True), [{"src": row[None]} for row in x]))
    source = pad(x, (0, 0, 0, 2), value=3.0)
    batch = {"src": source if batch_first else source.transpose(0, 1)}
    batch["src_key_padding_mask"] = (torch.arange(6) >= 4).expand(3, 6)
    assert_close(as_tensor(hw.score_heads(seeded(torch_encoder, batch_first), [batch])), expected, rtol=1e-3, atol=0)


def test_our_masks_tell_which_positions_are_padding():
    layer, x = seeded(hw.MultiHeadAttention, 16, 4), vectors(1, 2, 5)[0]["x"]
    expected = as_tensor(hw.score_heads(layer, [{"query": x[0, :3]}, {"query": x[1:]}]))
    found = hw.score_heads(layer, [{"query": x, "mask": hw.masks.lengths([3, 5])}])
    assert_close(as_tensor(found), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_only_a_silenced_head_scores_zero(family):
    model = tiny_model(family)
    heads = hw.list_heads(model)
    with hw.gate_heads(model, {heads[1]: 0.0}):
        scores = hw.score_heads(model, family_batches(family, 1, 2))
    assert [head for head in heads if scores[head] <= 0] == [heads[1]]


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_a_decoder_with_no_targets_reads_its_own_output(family):
    batch = {name: value for name, value in tiny_inputs(family).items() if name != "decoder_input_ids"}
    assert min(hw.score_heads(tiny_model(family), [batch]).values()) > 0


def test_a_decoder_with_no_targets_is_ablated_by_how_far_its_predictions_move():
    model = tiny_model("t5").double()
    batch = {"input_ids": tiny_inputs("t5", batch=1, padded=False)["input_ids"]}
    scores = hw.score_heads(model, [batch], method="ablation")
    batch["decoder_input_ids"] = model.generate(**batch, max_new_tokens=32)[:, :-1]
    before = model(**batch).logits.log_softmax(-1)
    with hw.gate_heads(model, {"cross.1.2": 0.0}):
        after = model(**batch).logits.log_softmax(-1)
    assert scores["cross.1.2"] == pytest.approx((before.exp() * (before - after)).sum(-1).mean().item())


def test_an_answers_positions_are_labels_to_ablation():
    model = tiny_model("bert", architecture="BertForQuestionAnswering").double()
    answers = {"start_positions": torch.tensor([1, 2]), "end_positions": torch.tensor([3, 2])}
    batch = {**tiny_inputs("bert", padded=False), **answers}
    with hw.gate_heads(model, {"0.1": 0.0}):
        after = model(**batch).loss
    rise = (after - model(**batch).loss).item()
    assert hw.score_heads(model, [batch], method="ablation")["0.1"] == pytest.approx(rise)


@pytest.mark.parametrize("method", ["gradient", "ablation"])
def test_a_loss_can_be_the_models_own(method):
    model, batches = tiny_model("bert").double(), [{**tiny_inputs("bert"), "labels": torch.tensor([0, 1])}]
    found = hw.score_heads(model, batches, method=method, loss=lambda output, _: output.loss)
    assert_close(as_tensor(found), as_tensor(hw.score_heads(model, batches, method=method)))


@pytest.mark.parametrize("method", ["gradient", "ablation"])
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_the_models_own_loss_does_not_weigh_examples_by_their_length(family, method):
    model, ids = tiny_model(family).double(), torch.randint(5, 60, (3, 9), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(9) >= torch.tensor([[9], [3], [0]]), -100)}
    found = hw.score_heads(model, [batch], method=method, loss=lambda output, _: output.loss)
    assert_close(as_tensor(found), as_tensor(hw.score_heads(model, [batch], method=method)), rtol=1e-4, atol=1e-6)


def test_a_loader_of_unknown_length_is_read():
    class Stream(IterableDataset):
        def __iter__(self):
            return ({"x": row} for row in vectors(1)[0]["x"])

    found = hw.score_heads(seeded(Classifier), DataLoader(Stream(), batch_size=16))
    assert found == hw.score_heads(seeded(Classifier), vectors(1))


def test_a_sources_padding_hides_none_of_a_target_as_long():
    model = seeded(torch.nn.Transformer, 16, 4, 1, 1, 24, batch_first=True)
    source, target = (batch["x"] for batch in vectors(2, 2, 5))
    hidden = (torch.arange(5) >= 3).expand(2, 5)
    padded = {"src": source, "tgt": target, "src_key_padding_mask": hidden, "memory_key_padding_mask": hidden}
    expected = hw.score_heads(model, [{"src": source[:, :3], "tgt": target}], method="ablation")
    assert_close(as_tensor(hw.score_heads(model, [padded], method="ablation")), as_tensor(expected), rtol=1e-3, atol=0)


def test_the_model_is_left_as_it_was_in_any_mode():
    model = seeded(Classifier, dropout=0.5)
    expected = hw.score_heads(model, vectors(1))
    model.train().head.requires_grad_(False).eval()
    with torch.inference_mode():
        assert hw.score_heads(model, vectors(1)) == expected
    assert model.layers[0].training and not model.head.training
    assert [p.requires_grad for p in model.parameters()].count(False) == 2
    assert all(p.grad is None for p in model.parameters())


def test_a_model_and_batches_made_in_inference_mode():
    def make():
        mask = hw.masks.padding(torch.arange(5) < torch.tensor([[3], [5]])) & hw.masks.allow(torch.eye(5) == 0)
        return seeded(Classifier), [{**vectors(1, 2)[0], "mask": mask, "labels": torch.tensor([0, 1])}]

    with torch.inference_mode():
        model, batches = make()
    for method in METHODS:
        assert hw.score_heads(model, batches, method=method) == hw.score_heads(*make(), method=method)


@pytest.mark.parametrize("architecture", ["BertModel", "BertForQuestionAnswering", "BertForTokenClassification"])
def test_a_model_that_returns_tuples_is_read_alike(architecture):
    named, plain = (tiny_model("bert", architecture=architecture, return_dict=flag) for flag in (True, False))
    assert hw.score_heads(plain, [tiny_inputs("bert")]) == hw.score_heads(named, [tiny_inputs("bert")])


def test_an_argument_of_none_is_one_left_out():
    model, batch = tiny_model("t5"), tiny_inputs("bert")
    assert hw.score_heads(model, [{**batch, "labels": None}]) == hw.score_heads(model, [batch])


def test_examples_that_were_never_batched_are_refused():
    with pytest.raises(ValueError, match="batch the examples"):
        hw.score_heads(tiny_model("gpt2"), [{"input_ids": torch.arange(5)}])


@pytest.mark.parametrize(
    ("batches", "options", "error", "words"),
    [
        ([], {}, ValueError, "no examples"),
        (vectors(1)[0], {}, TypeError, r"use \[batch\]"),
        (["a text"], {}, TypeError, "keyword arguments"),
        ([[torch.zeros(2, 5, 16)] * 3], {}, TypeError, r"an \(x, y\) pair"),
        ([{"x": [[1.0]]}], {}, TypeError, "return_tensors"),
        (vectors(1), {"method": "best"}, ValueError, "one of sensitivity"),
        (vectors(1), {"output": "probabilities"}, ValueError, "one of logits"),
        (vectors(1), {"method": "gradient"}, ValueError, "needs labels"),
        (vectors(1), {"method": "sensitivity", "loss": max}, ValueError, "uses no loss"),
        (vectors(1), {"loss": lambda logits, _: logits}, ValueError, "16 losses"),
        (vectors(1), {"loss": lambda logits, _: logits.detach().mean()}, ValueError, "no gradient"),
        ([{"x": torch.ones(1, 5, 16), "labels": torch.tensor([2])}], {}, ValueError, "from 0 to 1"),
        ([{"x": torch.ones(1, 5, 16), "labels": torch.ones(1, 2)}], {}, ValueError, 'pass output="values"'),
        ([{"x": torch.full((1, 5, 16), torch.nan)}], {}, ValueError, "not finite"),
    ],
)
def test_mistakes_are_named(batches, options, error, words):
    with pytest.raises(error, match=words):
        hw.score_heads(seeded(Classifier), batches, **options)
