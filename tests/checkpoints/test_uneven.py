"""Format 2: feed-forward sublayers of any width, none included."""

import pytest
import torch
import transformers

import headwise as hw
from headwise.models.heads import structure_of
from headwise.models.removal import keep_units
from tests.models.helpers import assert_close, edit_config, forward, generate
from tests.tiny_models import FAMILIES, GENERATING, tiny_inputs, tiny_model


def uneven(family):
    """The first feed-forward sublayer keeps 13 units, and the last none."""
    model = hw.patch(tiny_model(family))
    first, *_, last = structure_of(model).feed_forwards
    keep_units(model, [(first, range(3, 29, 2)), (last, [])])
    return model


def widths(model):
    return [group.count for group in structure_of(model).feed_forwards]


@pytest.mark.parametrize(
    "family", [f if f in ("bert", "gpt2", "t5") else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_it_loads_with_the_same_bits(family, precision, tmp_path):
    model = uneven(family)
    if precision == "int8":
        hw.remove_heads(model, hw.list_heads(model)[:1])
        hw.accelerate(model, precision="int8", batches=[tiny_inputs(family)])
    hw.save(model, tmp_path)
    loaded = hw.load(tmp_path)
    assert widths(loaded) == widths(model) and (widths(loaded)[0], widths(loaded)[-1]) == (13, 0)
    assert torch.equal(forward(loaded, family), forward(model, family))
    if family in GENERATING:
        assert torch.equal(generate(loaded, family), generate(model, family))


@pytest.mark.parametrize("save", [hw.save, lambda model, folder: model.save_pretrained(folder)])
def test_automodel_opens_it_and_it_can_be_trained(save, tmp_path):
    save(model := uneven("bert"), tmp_path)
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, trust_remote_code=True)
    assert_close(forward(loaded, "bert"), forward(model, "bert"))
    loaded.train()(**tiny_inputs("bert"), labels=torch.tensor([0, 1])).loss.backward()
    assert all(weight.grad is not None for weight in loaded.parameters())


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"0": 49, "1": 0}, "gives layer '0' feed-forward units"),
        ({"7": 1}, "gives layer '7' feed-forward units"),
        ({"0": 12, "1": 0}, "has shape"),
        ({"0": -1}, '"widths" must give'),
        ([13, 0], '"widths" must give'),
    ],
)
def test_wrong_widths_are_named(stated, words, tmp_path):
    hw.save(uneven("bert"), tmp_path)
    edit_config(tmp_path, lambda config: config["headwise"].update(widths=stated))
    with pytest.raises(ValueError, match=words):
        hw.load(tmp_path)
