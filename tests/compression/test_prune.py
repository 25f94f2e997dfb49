import json
from itertools import count

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import headwise as hw
from headwise.compression import pruner, speed
from tests.compression.helpers import Classifier, family_batches, has_state, seeded, state_of, torch_encoder, vectors
from tests.tiny_models import CAUSAL, FAMILIES, SEQ2SEQ, tiny_inputs, tiny_model

QUICK = {"curves": False, "progress": False}


def distance(model, original, batches):
    with torch.no_grad():
        return sum((model(**batch) - original(**batch)).square().mean().item() for batch in batches)


def test_a_duplicate_head_goes_first_and_its_twin_takes_over():
    def make():
        model = seeded(Classifier)
        layer = model.layers[0]
        for parameter in (p for part in (layer.q_proj, layer.k_proj, layer.v_proj) for p in part.parameters()):
            parameter.data[12:] = parameter.data[4:8]
        return model

    model, batches = make(), vectors(8)
    report = hw.prune(model, batches, keep=7 / 8, **QUICK)
    assert report.removed in (["0.1"], ["0.3"]) and report.repaired
    assert distance(model, make(), batches) < 0.01 * distance(hw.remove_heads(make(), report.removed), make(), batches)


def test_a_later_layer_corrects_an_earlier_ones_error(monkeypatch):
    def pruned():
        model = seeded(Classifier, layers=3, classes=8)
        hw.prune(model, vectors(8, 64, 2), keep=0.5, **QUICK)
        return distance(model, seeded(Classifier, layers=3, classes=8), vectors(9, 64, 2)[-1:])

    with_sweep = pruned()
    monkeypatch.setattr(pruner, "repair", lambda *_: None)
    assert with_sweep < 0.9 * pruned()


def test_a_sweep_that_hurts_gives_way_to_each_layers_own_refit(monkeypatch):
    def pruned(sweep):
        monkeypatch.setattr(pruner, "repair", sweep)
        model = seeded(Classifier, classes=8)
        assert hw.prune(model, vectors(8), keep=0.5, **QUICK).repaired
        return model

    spoilt = pruned(lambda _, projections, *__: projections[0].use(50 * projections[0].matrix))
    assert has_state(spoilt, state_of(pruned(lambda *_: None)))


def test_a_repair_that_hurts_is_left_out(monkeypatch):
    monkeypatch.setattr("headwise.compression.projection.Projection._regressed", lambda _, matrix, *__: matrix * 50)
    model = seeded(Classifier)
    report = hw.prune(model, vectors(), keep=0.75, **QUICK)
    assert not report.repaired and "did not help" in str(report)
    assert has_state(model, state_of(hw.remove_heads(seeded(Classifier), report.removed)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [f if f in ("bert", "llama", "t5") else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
def test_every_family_shrinks_and_its_state_dict_reloads(family):
    model, batch = hw.patch(tiny_model(family)), tiny_inputs(family, seed=9)
    report = hw.prune(model, family_batches(family), keep=0.5, **QUICK)
    assert len(hw.list_heads(model)) == report.heads.after == report.heads.before // 2
    assert report.parameters.after == sum(p.numel() for p in model.parameters()) < report.parameters.before
    fresh = hw.remove_heads(hw.patch(tiny_model(family)), report.removed)
    fresh.load_state_dict(model.state_dict())
    output = model(**batch)
    assert_close(fresh(**batch)[0], output[0])
    if family in CAUSAL + SEQ2SEQ:
        cache = getattr(output.past_key_values, "self_attention_cache", output.past_key_values)
        stored = sum(layer.keys[0, :, 0].nbytes + layer.values[0, :, 0].nbytes for layer in cache.layers)
        assert report.kv_cache_bytes.after == stored
    else:
        assert report.kv_cache_bytes is None


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_encoder_with_masks(batch_first):
    batches = vectors(6, 6, 6, "src")
    for batch in batches:
        batch["src_key_padding_mask"] = torch.arange(6) >= torch.tensor([[6], [4], [5], [6], [3], [6]])
        batch["mask"] = torch.ones(6, 6, dtype=torch.bool).triu(1)
    model = seeded(torch_encoder, batch_first)
    report = hw.prune(model, batches, keep=0.5, **QUICK)
    assert (len(hw.list_heads(model)), report.measure, report.calibration_examples) == (4, "variance explained", 36)
    assert 50 < report.quality.after < report.quality.before == 100


def test_reported_quality_is_the_returned_models():
    model, batch = tiny_model("gpt2"), tiny_inputs("gpt2", batch=4, padded=False, seed=9)

    def perplexity():
        return model(**batch, labels=batch["input_ids"]).loss.exp().item()

    before = perplexity()
    report = hw.prune(model, family_batches("gpt2"), keep=0.5, eval_batches=[batch], progress=False)
    assert report.quality == pytest.approx((before, perplexity()), rel=1e-5)
    assert report.drop == pytest.approx(100 * (perplexity() / before - 1), abs=1e-3)
    assert json.loads(json.dumps(report.to_dict()))["heads"] == {"before": 8, "after": 4}
    assert [line.get_label() for line in report.plot().axes[0].lines] == ["headwise", "random"]
    assert all({4, 8} < dict(points).keys() for points in report.curves.values())


def test_labels_evaluation_data_and_curves_do_not_change_the_model():
    plain, model = seeded(Classifier), seeded(Classifier)
    assert hw.prune(plain, vectors(), keep=0.5, **QUICK).measure == "agreement"
    batches = [{**batch, "labels": torch.arange(16) % 2} for batch in vectors(5)]
    report = hw.prune(model, batches[:4], keep=0.5, eval_batches=batches[4:], progress=False)
    assert has_state(model, state_of(plain))
    right = model(batches[4]["x"]).argmax(-1) == batches[4]["labels"]
    assert (report.measure, report.quality.after) == ("accuracy", 100 * right.double().mean().item())


@pytest.mark.parametrize(("keep", "left"), [(1, 8), (0.95, 8), (0.5625, 5), (0.3, 2), (0.01, 0)])
def test_keep_rounds_to_the_nearest(keep, left):
    model = seeded(Classifier)
    state = state_of(model)
    hw.prune(model, vectors(1), keep=keep, **QUICK)
    assert len(hw.list_heads(model)) == left
    assert has_state(model, state) == (left == 8)


def test_pruning_again_takes_a_share_of_what_is_left():
    model = hw.remove_heads(tiny_model("gpt2", n_layer=3), ["0.0", "0.1", "0.2", "0.3"])
    report = hw.prune(model, family_batches("gpt2"), keep=0.5, **QUICK)
    assert report.heads == (8, 4) and not set(report.removed) & set(hw.list_heads(model))


@pytest.mark.slow
@pytest.mark.parametrize("repair", [True, False])
def test_a_larger_budget_removes_more_and_is_kept(repair):
    left = []
    for budget in (0, 2, 6, 1000):
        model = seeded(torch_encoder, True)
        report = hw.prune(model, vectors(name="src"), max_drop=budget, repair=repair, **QUICK)
        assert report.drop <= budget
        assert ("with 7 of 8 heads, takes held-out" in str(report)) == (budget == 0)
        left.append(len(hw.list_heads(model)))
    assert 8 == left[0] > left[1] > left[2] > left[3] == 1


def test_a_speed_up_removes_just_enough():
    report = hw.prune(seeded(Classifier), vectors(), speedup=1.5, **QUICK)
    assert report.speedup >= 1.5 and report.heads.after == 5


@pytest.mark.parametrize("slowed", ["before", "after"])
@pytest.mark.parametrize("spell", [0, 1, 2])
def test_busy_spells_neither_hide_nor_feign_a_speed_up(slowed, spell, monkeypatch):
    def busy(calls, **_):
        times = steady(calls)
        return {**times, slowed: 5 * times[slowed]} if next(timings) % 3 == spell and slowed in times else times

    steady, timings = speed.best_times, count()
    quiet = hw.prune(seeded(Classifier), vectors(), speedup=2, **QUICK)
    monkeypatch.setattr(speed, "best_times", busy)
    report = hw.prune(seeded(Classifier), vectors(), speedup=2, **QUICK)
    assert (report.removed, report.speedup) == (quiet.removed, quiet.speedup)
    assert "uncertain" in str(report) and "uncertain" not in str(quiet)


def test_an_unreachable_speed_up_names_the_nearest():
    model = seeded(Classifier)
    state = state_of(model)
    with pytest.raises(ValueError, match=r"out of reach: the nearest is 6\.61"):  # 2,210 parameters over 334: 6.617
        hw.prune(model, vectors(), speedup=6.62, **QUICK)
    assert has_state(model, state)
    assert hw.prune(model, vectors(), speedup=6.61, **QUICK).heads.after == 1


@pytest.mark.parametrize("step", ["pruner.repair", "prune.PruningReport"])
def test_an_interrupt_leaves_the_model_whole(step, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(f"headwise.compression.{step}", interrupt)
    model = seeded(Classifier).train()
    state = state_of(model)
    with pytest.raises(KeyboardInterrupt):
        hw.prune(model, vectors(), keep=0.5, **QUICK)
    assert has_state(model, state) and model.training and all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_model_keeps_its_dtype_and_can_be_trained(dtype):
    model = tiny_model("qwen2").to(dtype).train()
    with torch.inference_mode():
        hw.prune(model, family_batches("qwen2", 1), keep=0.75, **QUICK)
    model(**tiny_inputs("qwen2")).logits.sum().backward()
    assert model.training and all(p.dtype == dtype and p.grad is not None for p in model.parameters())


def test_a_model_and_batches_made_in_inference_mode():
    expected = hw.prune(seeded(Classifier), vectors(), keep=0.5, **QUICK).removed
    with torch.inference_mode():
        model, batches = seeded(Classifier), vectors()
    assert hw.prune(model, batches, keep=0.5, **QUICK).removed == expected


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_a_wrapper_does_not_hide_what_the_model_is_for(wrap):
    plain, model = tiny_model("gpt2"), tiny_model("gpt2")
    hw.prune(plain, family_batches("gpt2", 1), keep=0.75, **QUICK)
    assert hw.prune(wrap(model), family_batches("gpt2", 1), keep=0.75, **QUICK).measure == "perplexity"
    assert has_state(model.cpu(), state_of(plain))


def test_nothing_but_padding_is_refused():
    batch = {**tiny_inputs("bert"), "attention_mask": torch.zeros(2, 7)}
    with pytest.raises(ValueError, match="attention_mask is 0 everywhere"):
        hw.prune(tiny_model("bert"), [batch], keep=0.5, **QUICK)


def test_a_budget_finer_than_the_held_out_examples_is_said_to_be():
    assert "11 examples are too few" in str(hw.prune(seeded(Classifier), vectors(), max_drop=1, **QUICK))


def test_without_repair_the_remaining_weights_are_untouched():
    model = seeded(Classifier)
    report = hw.prune(model, vectors(), keep=0.5, repair=False, **QUICK)
    assert has_state(model, state_of(hw.remove_heads(seeded(Classifier), report.removed))) and not report.repaired


def test_a_single_example_is_said_to_flatter():
    assert "Nothing was held out" in str(hw.prune(seeded(Classifier), vectors(1, 1), keep=0.5, **QUICK))


def test_progress_goes_to_stderr(capsys):
    hw.prune(seeded(Classifier), vectors(1), keep=0.5, curves=False)
    printed = capsys.readouterr()
    assert "4 of 8 heads" in printed.err and not printed.out


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({}, ValueError, "exactly one of keep, max_drop, speedup; got none"),
        ({"keep": 0.5, "speedup": 2}, ValueError, "got keep and speedup"),
        ({"keep": 36}, ValueError, "a share of the heads"),
        ({"keep": "half"}, TypeError, "must be a number"),
        ({"max_drop": float("nan")}, ValueError, "0 or more"),
        ({"speedup": 0.8}, ValueError, "above 1"),
        ({"keep": 0.5, "tokens": 0}, ValueError, "tokens must be"),
        ({"keep": 0.5, "eval_batches": []}, ValueError, "eval_batches is empty"),
        ({"keep": 0.5, "batches": []}, ValueError, "no examples"),
        ({"keep": 0.5, "batches": [{"x": torch.full((9, 5, 16), torch.nan)}]}, ValueError, "not finite"),
        ({"keep": 0.5, "model": nn.MultiheadAttention(16, 4)}, TypeError, "compat"),
        ({"keep": 0.5, "model": "gpt2"}, TypeError, "expected a torch.nn.Module"),
    ],
)
def test_mistakes_are_named(options, error, words):
    with pytest.raises(error, match=words):
        hw.prune(**{"model": seeded(Classifier), "batches": vectors(1), **QUICK, **options})


def test_a_full_batch_is_timed_and_not_the_remnant():
    report = hw.prune(seeded(Classifier), vectors(1, 7, 128), keep=0.9, **QUICK)  # it fits four, and then one
    assert report.timed_shape == (4, 128, 16)


@torch.no_grad()
def test_an_accelerated_model_is_left_with_no_view_that_would_slow_it():
    model = hw.accelerate(tiny_model("gpt2"))
    hw.prune(model, family_batches("gpt2"), keep=0.8, **QUICK)
    model(**tiny_inputs("gpt2"))
    assert not [part for part in hw.explain_model(model) if "read again" in part.reason]
