"""`prune` and `compress` hold a budget by one rule, and report figures that nothing flatters."""

from functools import partial

import pytest
import torch
import transformers

import headwise as hw
from headwise.compression.calibration import split
from headwise.data.samples import PASSAGES
from headwise.running.inputs import identities
from headwise.running.predictions import Predictor
from tests.compression.helpers import Classifier, has_state, seeded, state_of, vectors
from tests.tiny_models import tiny_inputs, tiny_model

QUICK = {"curves": False, "progress": False}
both = pytest.mark.parametrize(
    "shrink", [hw.prune, partial(hw.compress, precision="float32")], ids=["prune", "compress"]
)
pytestmark = pytest.mark.usefixtures("without_gradients")


def balanced(classes=2):
    """A classifier that chooses each class about as often, and 192 examples with its own answers as their labels."""
    model, batches = seeded(Classifier, classes=classes), vectors(12)
    model.head.bias -= torch.cat([model(**batch) for batch in batches]).mean(0)
    return model, [{**batch, "labels": model(**batch).argmax(1)} for batch in batches]


@both
def test_a_gain_by_chance_does_not_pay_for_changed_answers(shrink, capsys):
    """The original is wrong just where it is least sure, so the first answers that a removal changes are gains."""
    model, batches = balanced()
    margins = [model(batch["x"]).diff().abs()[:, 0] for batch in batches]
    for batch, margin in zip(batches, margins, strict=True):
        batch["labels"] ^= margin < torch.cat(margins).quantile(0.4)
    held_out = split(Predictor(model), batches, None, [1 / 3], heads_only=True).held_out[0]
    before = [model(batch["x"]).argmax(1) for batch in held_out]
    shrink(model, batches, max_drop=1, curves=False)
    original, *tried = (float(line.split()[-1]) for line in capsys.readouterr().err.splitlines() if "accuracy" in line)
    assert max(tried) > original + 4
    # Among the 64 examples that choose, one changed answer has a standard error of 1.6 points.
    assert all(torch.equal(model(batch["x"]).argmax(1), old) for batch, old in zip(held_out, before, strict=True))


@both
def test_the_figure_comes_from_examples_that_did_not_choose_the_result(shrink):
    model, batches = balanced()
    choosing, reporting = split(Predictor(model), batches, None, [1 / 3, 1 / 6], heads_only=True).held_out
    report = shrink(model, batches, max_drop=20, **QUICK)

    def accuracy(part):
        return 100 * torch.cat([model(each["x"]).argmax(1) == each["labels"] for each in part]).double().mean().item()

    assert report.judged_on == "32 held-out examples"
    assert report.quality.after == pytest.approx(accuracy(reporting)) != accuracy(choosing)


@both
@pytest.mark.parametrize("numbers", [[1, 0], [2, 1, 0], [1, 2, 3, 0]])
def test_a_budget_is_refused_on_classes_that_are_numbered_differently(shrink, numbers):
    model, batches = balanced(len(numbers))
    wrong, state = [{**batch, "labels": torch.tensor(numbers)[batch["labels"]]} for batch in batches], state_of(model)
    for data in ({"batches": wrong}, {"batches": batches, "eval_batches": wrong}):
        with pytest.raises(ValueError, match="labels seem to be numbered differently"):
            shrink(model, **data, max_drop=1, **QUICK)
    assert has_state(model, state)
    assert "numbered differently" in str(shrink(model, batches, keep=0.75, eval_batches=wrong, **QUICK))


@both
@pytest.mark.parametrize("examples", [20, 30])
def test_swapped_classes_are_noticed_in_a_few_examples(shrink, examples):
    model, _ = balanced()
    x = vectors(1, examples)[0]["x"]
    with pytest.raises(ValueError, match="labels seem to be numbered differently"):
        shrink(model, [{"x": x, "labels": 1 - model(x).argmax(1)}], max_drop=1, **QUICK)


@pytest.mark.parametrize("metric", ["agreement", lambda model: 1.0])
def test_a_measure_that_reads_no_labels_is_not_refused_for_them(metric):
    model, batches = balanced()
    wrong = [{**batch, "labels": 1 - batch["labels"]} for batch in batches]
    report = hw.prune(model, wrong, max_drop=30, metric=metric, **QUICK)
    assert report.removed and "numbered differently" in str(report)


@pytest.mark.slow
@both
def test_evaluation_batches_do_not_change_the_result(shrink):
    (model, batches), (other, _) = balanced(), balanced()
    report = shrink(model, batches[:10], max_drop=30, **QUICK)
    evaluated = shrink(other, batches[:10], max_drop=30, eval_batches=batches[10:], **QUICK)
    assert report.heads.after < report.heads.before and has_state(other, state_of(model))
    assert report.calibration_examples == evaluated.calibration_examples == 160
    assert "flattered" not in str(report) + str(evaluated)


@pytest.mark.parametrize("target", [{"max_drop": 3}, {"keep": 0.5}])
def test_a_function_is_not_said_to_be_judged_on_held_out_examples(target):
    model, batches = balanced()
    report = hw.prune(model, batches, metric=lambda model: len(hw.list_heads(model)), **target, **QUICK)
    examples = f"{16 if 'keep' in target else 32} held-out examples"  # under `keep`, the other half chose the repair
    assert report.judged_on == f"the metric function's own data; other figures on {examples}"
    assert ("metric also chose the result" in str(report)) == ("max_drop" in target)
    assert f", on {examples}" in str(report)


def test_repeated_examples_are_calibrated_on_once():
    model, batches = balanced()
    data = split(Predictor(model), batches[:2] * 15, None, [1 / 6], heads_only=True)
    rows = torch.cat([batch["x"] for batch in (*data.fitted, *data.validation, *data.held_out[0])])
    assert len(rows) == len(rows.unique(dim=0)) == 32
    assert hw.prune(model, batches[:2] * 15, keep=0.5, **QUICK).judged_on == "3 held-out examples"


def test_padding_and_labels_do_not_tell_examples_apart_but_zeros_and_other_inputs_do():
    ids = torch.tensor([[5, 0, 7], [5, 0, 9], [0, 5, 7], [5, 0, 7]])
    batch = {"input_ids": ids, "attention_mask": torch.tensor([[1, 1, 0]] * 4), "labels": torch.arange(4)}
    found = identities(batch | {"token_type_ids": torch.tensor([[0, 0, 0]] * 3 + [[0, 1, 0]])}, 4, batch_first=True)
    assert [found.index(each) for each in found] == [0, 0, 2, 3]


def test_repeated_evaluation_examples_do_not_narrow_the_interval():
    (model, batches), (other, _) = balanced(), balanced()
    once = hw.prune(model, batches[:8], keep=0.25, eval_batches=batches[8:], **QUICK).figures[0]
    repeated = hw.prune(other, batches[:8], keep=0.25, eval_batches=batches[8:] * 5, **QUICK).figures[0]
    assert (repeated.examples, repeated.drop) == (64, pytest.approx(once.drop))
    assert repeated.interval == pytest.approx(once.interval, abs=0.2)


@both
def test_evaluation_examples_that_repeat_calibration_are_named(shrink):
    model, batches = balanced()
    report = shrink(model, batches, max_drop=20, eval_batches=batches, **QUICK)
    assert "83.3% of the evaluation examples repeat" in str(report)  # all but the sixth that chose nothing


@pytest.mark.parametrize("classes", [2, 200])
def test_a_model_that_only_guesses_is_not_blamed_on_its_labels(classes):
    model, batches = balanced(classes)
    guesses = torch.randint(classes, (12, 16), generator=torch.Generator().manual_seed(0))
    labelled = [{**batch, "labels": labels} for batch, labels in zip(batches, guesses, strict=True)]
    assert "labels" not in str(hw.prune(model, labelled, keep=1, eval_batches=labelled, **QUICK))


def test_a_budget_is_refused_on_scores_that_run_the_other_way():
    model, batch = tiny_model("bert", num_labels=1), tiny_inputs("bert", batch=96)
    with pytest.raises(ValueError, match="labels run against the model's scores"):
        hw.prune(model, [batch | {"labels": -model(**batch).logits[:, 0]}], max_drop=1, **QUICK)


@pytest.mark.pretrained
def test_a_real_tagger_is_pruned_by_entity_f1():
    name = "dslim/bert-base-NER"
    model, tokenizer = hw.load(name), transformers.AutoTokenizer.from_pretrained(name)
    batches = [tokenizer(text, return_tensors="pt", truncation=True, max_length=24) for text in PASSAGES]
    assert hw.prune(model, batches, keep=0.9, **QUICK).measure == "entity F1"
