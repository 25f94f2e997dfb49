"""`compress` and `prune` on modules that no adapter knows."""

import gc

import pytest
import torch
from torch import nn

import headwise as hw
from tests import own_models as own
from tests.models.test_trial import WideNorm
from tests.own_models import logits_of, own_batch, own_model

pytestmark = pytest.mark.filterwarnings("ignore:.*nested_tensor")

QUIET = {"progress": False, "curves": False}


def batches(name, count=6):
    return [own_batch(name, seed) for seed in range(count)]


def layer_weights(model):
    around = ("words", "places", "say", "patches", "head")
    return sum(each.numel() for name, each in model.named_parameters() if each.ndim > 1 and not name.startswith(around))


def perplexity(model, batch):
    ids = batch["tgt"] if isinstance(batch, dict) else batch
    return nn.functional.cross_entropy(logits_of(model, batch)[:, :-1].mT.double(), ids[:, 1:]).exp().item()


@pytest.mark.slow
@pytest.mark.parametrize("name", own.BUILDERS)
def test_half_of_the_layers_weights_go_and_the_result_is_saved_at_the_size_reported(name, tmp_path):
    model, test = own_model(name), own_batch(name, 9, size=16)
    weights, before = layer_weights(model), name == "loose" or perplexity(model, test)
    report = hw.compress(model, iter(batches(name)), keep=0.5, eval_batches=[test], **QUIET)
    assert report.weights == (weights, layer_weights(model))
    assert 0.44 * weights < report.weights.after <= 0.5 * weights
    assert any(each.kind == "units" and each.after < each.before for each in report.sublayers)
    assert len(report.unrecognised) == 2 * (name == "experts")
    if name != "loose":
        assert (report.measure, *report.quality) == (
            "perplexity",
            pytest.approx(before, 1e-4),
            pytest.approx(perplexity(model, test), 1e-4),
        )

    hw.save(model, tmp_path / "small")
    data = (tmp_path / "small" / "model-int8.safetensors").read_bytes()
    assert len(data) - 8 - int.from_bytes(data[:8], "little") == pytest.approx(report.disk_bytes.after, rel=0.01)
    again = hw.load(tmp_path / "small", into=own_model(name, seed=1))
    assert torch.equal(logits_of(again, test), logits_of(model, test))


@pytest.mark.parametrize("name", ["gpt", "parallel", "experts"])
def test_the_repair_finds_units_that_others_can_stand_in_for(name):
    model, test = own_model(name), own_batch(name, 9)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.Linear) and module.out_features % own.UNITS == 0:
                for weight in module.parameters():  # each unit comes six times
                    weight.copy_(weight[torch.arange(len(weight)) // 6 * 6])
    expected = logits_of(model, test)
    hw.compress(model, batches(name, 12), keep=0.6, precision="float32", output="values", **QUIET)
    assert ((logits_of(model, test) - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03


def test_what_was_not_recognised_is_named_and_counted():
    model = own_model(lambda: own.Gpt(lambda: own.Block(own.NormedUnits)))
    weights = layer_weights(model)
    with pytest.raises(ValueError, match=r"nearest is 0\.65.*stack\.\*\.think\.c_fc, stack\.\*\.think\.c_proj"):
        hw.compress(model, batches("gpt"), keep=0.5, **QUIET)
    report = hw.compress(model, batches("gpt"), keep=0.8, precision="float32", **QUIET)
    assert report.weights == (weights, layer_weights(model))
    assert report.weights.after <= 0.8 * weights
    assert "60.0% of the layers' weights were not recognised" in str(report)
    assert report.to_dict()["unrecognised"][0] == "stack.0.think.c_fc.weight"


def test_prune_gives_the_same_perplexity_however_the_tokens_are_given():
    ids = own_batch("gpt", 9)
    expected = perplexity(own_model("gpt"), ids)
    for given in (lambda x: x, lambda x: (x[:, :-1], x[:, 1:]), lambda x: {"ids": x, "labels": x}):
        report = hw.prune(
            own_model("gpt"), list(map(given, batches("gpt", 3))), keep=1, eval_batches=[given(ids)], **QUIET
        )
        assert (report.measure, report.quality.before) == ("perplexity", pytest.approx(expected, 1e-4))


def test_padding_is_no_part_of_perplexity():
    model, ids = own_model("gpt"), own_batch("gpt", 9).clamp(min=1)
    model.words.padding_idx = 0
    report = hw.prune(model, batches("gpt", 3), keep=1, eval_batches=[nn.functional.pad(ids, (0, 3))], **QUIET)
    assert report.quality.before == pytest.approx(perplexity(model, ids), 1e-4)


def test_heads_that_cannot_go_stop_the_search():
    with pytest.raises(ValueError, match="in a trial pass"):
        hw.prune(own_model(lambda: own.Gpt(WideNorm)), batches("gpt"), keep=0.5, **QUIET)


@pytest.mark.slow
def test_it_can_be_distilled_and_compressed_again_and_still_loads(tmp_path):
    model, test = own_model("llama"), own_batch("llama", 9)
    hw.compress(model, batches("llama"), keep=0.7, precision="float32", distill=2, **QUIET)
    hw.compress(model, batches("llama"), keep=0.3, precision="int4", **QUIET)
    hw.save(model, tmp_path / "small")
    assert torch.equal(logits_of(hw.load(tmp_path / "small", into=own.Llama()), test), logits_of(model, test))


@pytest.mark.parametrize("job", ["compress", "attribute", "remove", "save"])
def test_no_copy_outlives_a_job(job, tmp_path):
    """While one shares a weight, each fast call must read all of that weight again."""
    model, ids = own_model("gpt"), own_batch("gpt")
    jobs = {
        "compress": lambda: hw.compress(model, batches("gpt", 3), keep=0.7, **QUIET),
        "attribute": lambda: hw.attribute_logits(hw.accelerate(model), ids, 3),
        "remove": lambda: hw.remove_heads(hw.accelerate(model), ["0.1"]),
        "save": lambda: hw.save(hw.accelerate(model), tmp_path / "m"),
    }
    gc.disable()
    try:
        jobs[job]()
        logits_of(model, ids)
        assert "read again" not in repr(hw.explain_model(model))
    finally:
        gc.enable()
