import copy
import json
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

import headwise as hw
from headwise.acceleration.storage import quantized_weights
from headwise.compression import compress as compressing
from headwise.compression.subnetworks import weights_of
from headwise.models.heads import structure_of
from headwise.models.quantized import is_quantized
from tests import pipelines
from tests.compression.helpers import Classifier, family_batches, has_state, seeded, state_of, torch_encoder, vectors
from tests.tiny_models import FAMILIES, GENERATING, in_dtype, tiny_inputs, tiny_model
from tests.viewer.helpers import contents

QUICK = ("bert", "llama", "t5", "vit")
EVERY_FAMILY = [pytest.param(family, marks=() if family in QUICK else pytest.mark.slow) for family in FAMILIES]


def compress(model, batches, **options):
    return hw.compress(model, batches, **{"curves": False, "progress": False, **options})


@torch.no_grad()
def output(model, inputs):
    """At real tokens, since an accelerated encoder gives zeros at the others."""
    result, mask = model(**inputs)[0], inputs.get("attention_mask")
    return result[mask.bool()] if mask is not None and result.shape[:2] == mask.shape and result.ndim == 3 else result


def layer_weights(model):
    return sum(map(weights_of, structure_of(model).groups))


@pytest.mark.slow
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_every_family_shrinks_and_comes_back_from_disk_exactly(family, tmp_path):
    model, inputs = tiny_model(family), tiny_inputs(family, seed=9)
    weights, parameters = layer_weights(model), model.num_parameters()
    report = compress(model, family_batches(family), keep=0.5)

    assert report.weights == (weights, layer_weights(model))
    assert 0.3 < layer_weights(model) / weights <= 0.5
    assert parameters - model.num_parameters() >= weights - layer_weights(model) - 2 * 48 * 8  # less placeholders
    assert report.heads.after == len(hw.list_heads(model))
    assert report.heads.after == sum(each.after for each in report.sublayers if each.kind == "heads")
    hw.save(model, tmp_path / "model")
    assert torch.equal(output(hw.load(tmp_path / "model"), inputs), output(model, inputs))
    if family in GENERATING:
        inputs.pop("decoder_input_ids", None)
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
        hw.unpatch(model)
        assert torch.equal(model.generate(**inputs, **options), model.generate(**inputs, **options, use_cache=False))


def test_units_that_do_nothing_go_first_and_the_output_stays():
    model, inputs = tiny_model("bert", intermediate_size=128), tiny_inputs("bert", seed=9)
    with torch.no_grad():
        for layer in model.bert.encoder.layer:
            layer.output.dense.weight[:, ::2] = 0
    before = output(model, inputs)
    report = compress(model, family_batches("bert"), keep=0.67, precision="float32")
    assert [each.after for each in report.sublayers] == [4, 64, 4, 64]
    torch.testing.assert_close(output(model, inputs), before, atol=2e-3, rtol=0)


def test_the_repair_makes_up_for_a_unit_that_another_repeats():
    model, inputs = tiny_model("llama", intermediate_size=128), tiny_inputs("llama", seed=9)
    with torch.no_grad():
        for layer in model.model.layers:
            for feeding in (layer.mlp.gate_proj, layer.mlp.up_proj):
                feeding.weight[64:] = feeding.weight[:64]
    before = output(model, inputs)
    compress(model, family_batches("llama", count=8), keep=0.63, precision="float32")
    assert [layer.mlp.down_proj.in_features for layer in model.model.layers] == [64, 64]
    assert (output(model, inputs) - before).norm() < 0.05 * before.norm()


@pytest.mark.parametrize("make", [Classifier, lambda: torch_encoder(True)])
def test_a_module_of_the_users_own_with_tuples_for_batches(make):
    model = seeded(make)
    report = compress(model, [(batch["x"], model(batch["x"]).argmax(-1)) for batch in vectors()], keep=0.6)
    assert report.weights.after == layer_weights(model) <= 0.6 * report.weights.before


def test_keeping_everything_is_int8_alone():
    model, inputs = tiny_model("bert"), tiny_inputs("bert")
    state, before = state_of(model), output(model, inputs)
    report = compress(model, family_batches("bert"), keep=1)
    assert has_state(model, state) and report.gains["removal"] == 1
    assert 0 < (output(model, inputs) - before).norm() < 0.1 * before.norm()


@pytest.mark.slow
def test_the_reported_quality_is_that_of_the_model_that_comes_back():
    model, evaluation = tiny_model("bert"), tiny_inputs("bert", batch=200, seed=9)
    right = output(model, evaluation).argmax(-1)
    right[:20] = (right[:20] + 1) % model.config.num_labels
    report = compress(model, family_batches("bert"), keep=0.4, eval_batches=[evaluation | {"labels": right}])

    accuracy = 100 * (output(model, evaluation).argmax(-1) == right).double().mean().item()
    assert (report.measure, report.quality, report.figures[0].examples) == (
        "accuracy",
        (90, pytest.approx(accuracy)),
        200,
    )
    assert report.figures[0].interval[0] < report.drop < report.figures[0].interval[1]
    assert report.speedup == pytest.approx(torch.tensor(list(report.gains.values())).prod().item())
    assert json.loads(json.dumps(report.to_dict()))["quality"]["before"] == 90
    assert pickle.loads(pickle.dumps(report)) == report
    assert "200 evaluation examples" in str(report) and "units left in each layer" in str(report)


@pytest.mark.slow
def test_evaluation_batches_do_not_change_the_result():
    models = tiny_model("bert"), tiny_model("bert")
    for model, seed in zip(models, (8, 9), strict=True):
        compress(model, family_batches("bert"), max_drop=20, eval_batches=[tiny_inputs("bert", batch=30, seed=seed)])
    assert has_state(models[0], state_of(models[1]))


def closeness(original, inputs):
    before = output(original, inputs)
    return lambda model: -((output(model, inputs) - before).norm() / before.norm()).item()


@pytest.mark.slow
def test_a_larger_budget_removes_more_and_each_holds():
    sizes = []
    for budget in (0.1, 0.6):
        model = tiny_model("bert")
        metric = closeness(model, tiny_inputs("bert", batch=32, seed=9))
        report = compress(model, family_batches("bert"), max_drop=budget, metric=metric)
        assert -budget <= metric(model) == pytest.approx(report.quality.after)
        sizes.append(layer_weights(model))
    assert sizes[0] > sizes[1]


@pytest.mark.slow
def test_where_int8_breaks_the_budget_some_matrices_stay_in_float32(tmp_path):
    model, inputs = tiny_model("bert"), tiny_inputs("bert", batch=32, seed=9)
    metric = closeness(model, inputs)
    budget = -0.6 * metric(hw.accelerate(copy.deepcopy(model), precision="int8", batches=family_batches("bert")))
    report = compress(model, family_batches("bert"), max_drop=budget, metric=metric)
    assert "Rounding alone takes" in str(report)
    assert report.in_float32 and -budget <= metric(model) < -1e-4
    hw.save(model, tmp_path / "model")
    assert torch.equal(output(hw.load(tmp_path / "model"), inputs), output(model, inputs))


@pytest.mark.slow
def test_a_budget_keeps_in_int8_what_int4_harms_most(tmp_path):
    model, inputs = tiny_model("bert"), tiny_inputs("bert", batch=32, seed=9)
    first, last = model.bert.encoder.layer
    for quiet in (first.attention.output, last.attention.output, last.output):
        quiet.dense.weight.data *= 0.01
    metric = closeness(model, inputs)
    alone = compress(copy.deepcopy(model), family_batches("bert"), keep=1, precision="int4", metric=metric)
    report = compress(model, family_batches("bert"), max_drop=0.5 * alone.drop, precision="int4", metric=metric)
    assert report.in_int8 and not (alone.in_int8 or report.in_float32)
    assert all("layer.0" in name and "attention" not in name for name in report.in_int8)
    assert -0.5 * alone.drop <= metric(model) == pytest.approx(report.quality.after)
    assert f"{len(report.in_int8)} matrices stay in int8" in str(report)
    precisions = {name: each.precision for name, each in quantized_weights(model).items()}
    assert {precisions[name] for name in report.in_int8} == {"int8"} and "int4" in precisions.values()
    hw.save(model, tmp_path)
    assert torch.equal(output(hw.load(tmp_path), inputs), output(model, inputs))


def tensor_bytes(model, folder):
    hw.save(model, folder)
    tensors = load_file(next(folder.glob("*.safetensors")))
    return sum(tensor.nbytes for tensor in tensors.values() if tensor.dtype != torch.bool)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "shrink"),
    [
        ("bfloat16", partial(compress, keep=0.7, precision="int4")),
        ("int8", partial(compress, keep=0.7, precision="int4")),
        ("int4", partial(compress, keep=1, precision="int4")),
        ("int4", partial(hw.prune, keep=0.7, curves=False, progress=False)),
    ],
    ids=["bfloat16", "int8 to int4", "int4 again", "prune int4"],
)
def test_16_bit_and_rounded_models_shrink_as_reported(start, shrink, tmp_path):
    model, inputs = (
        in_dtype(tiny_model("llama", tie_word_embeddings=True), torch.bfloat16),
        tiny_inputs("llama", seed=9),
    )
    before = tensor_bytes(model if start == "bfloat16" else hw.accelerate(model, precision=start), tmp_path / "before")
    model = hw.load(tmp_path / "before")
    metric, table = closeness(hw.unpatch(hw.load(tmp_path / "before")), inputs), model.lm_head.weight.clone()
    report = shrink(model, family_batches("llama"), metric=metric)
    after = tensor_bytes(model, tmp_path / "after")
    assert getattr(report, "disk_bytes", (before, after)) == (before, after) and after <= before
    assert report.quality.after == metric(model) == metric(hw.load(tmp_path / "after"))
    if start != "bfloat16":  # what was not changed is not rounded again
        assert is_quantized(model.lm_head.weight) and torch.equal(model.lm_head.weight, table)


@pytest.mark.slow
def test_a_speed_is_met_with_little_to_spare():
    model = tiny_model("bert")
    before = model.num_parameters()
    report = compress(model, family_batches("bert"), speedup=1.4)
    assert 1.4 <= report.speedup == pytest.approx(before / model.num_parameters()) and report.speedup < 1.6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speedup": 1000}, "out of reach: the nearest is"),
        ({"keep": 0.001}, "out of reach: the nearest is"),
        ({"keep": 0.5, "max_drop": 1}, "exactly one"),
        ({"keep": 0.5, "precision": "int2"}, "precision must be"),
        ({"keep": 0.5, "distill": -1}, "distill must be"),
        ({"keep": 0.5, "metric": "mrr"}, "cannot be measured"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, message):
    model = tiny_model("bert")
    state = state_of(model)
    with pytest.raises(ValueError, match=message):
        compress(model, family_batches("bert"), **options)
    assert has_state(model, state) and model.config._attn_implementation == "sdpa"


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
def test_an_interruption_at_the_very_end_leaves_the_model_as_it_was(portable, monkeypatch):
    def interrupt(**_):
        raise KeyboardInterrupt

    model, inputs = tiny_model("bert", num_hidden_layers=3), tiny_inputs("bert")
    state, config, before = state_of(model), model.config.to_dict(), output(model, inputs)
    monkeypatch.setattr(compressing, "CompressionReport", interrupt)
    with pytest.raises(KeyboardInterrupt):
        compress(model, family_batches("bert"), keep=0.3, portable=portable)
    assert has_state(model, state) and model.config.to_dict() == config
    assert torch.equal(output(model, inputs), before)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", pytest.param("llama", marks=pytest.mark.slow)])
def test_distillation_is_seeded_and_comes_closer_to_the_original(family):
    metric = closeness(tiny_model(family), tiny_inputs(family, batch=64, seed=99))
    plain, *trained = (tiny_model(family) for _ in range(3))
    compress(plain, family_batches(family, count=8), keep=0.4, precision="float32")
    for seed, model in enumerate(trained):
        torch.manual_seed(seed)
        report = compress(
            model, family_batches(family, count=8), keep=0.4, precision="float32", distill=40, metric=metric
        )
    assert report.distilled and metric(trained[0]) > metric(plain)
    assert has_state(trained[0], state_of(trained[1]))


@pytest.mark.slow
@pytest.mark.parametrize("gain", [0.15, 0.001])
def test_distillation_widens_a_budget_if_it_gains_enough(gain):
    """Quality here is the share of the weights left, and `gain` more once a norm has changed, as only training does."""
    original, model = tiny_model("bert"), tiny_model("bert")

    def metric(model):
        before, after = (each.bert.encoder.layer[0].output.LayerNorm.weight for each in (original, model))
        return layer_weights(model) / layer_weights(original) + gain * (not torch.equal(before, after))

    report = compress(model, family_batches("bert"), max_drop=0.3, metric=metric, precision="float32", distill=2)
    assert report.distilled and metric(model) >= 0.7
    assert (report.weights.after < 0.7 * report.weights.before) == (gain == 0.15)


@pytest.mark.slow
def test_distillation_that_does_harm_is_left_out(monkeypatch):
    monkeypatch.setattr("headwise.compression.distillation._RATE", 3.0)
    plain, model = tiny_model("bert"), tiny_model("bert")
    options = {"eval_batches": family_batches("bert"), "metric": closeness(model, tiny_inputs("bert"))}
    report = compress(model, family_batches("bert"), keep=0.7, distill=3, **options)
    assert not report.distilled and "did not help" in str(report)
    # `distill` holds out more examples, so the model to compare with asks for it too, and is not trained.
    monkeypatch.setattr("headwise.compression.search.distilled", lambda start, *_: start)
    compress(plain, family_batches("bert"), keep=0.7, distill=3, **options)
    assert has_state(model, state_of(plain))


@pytest.mark.slow
def test_a_result_trains_compresses_again_and_can_be_viewed(tmp_path):
    model, inputs = tiny_model("bert"), tiny_inputs("bert")
    compress(model, family_batches("bert"), keep=0.7)
    hw.save(model, tmp_path / "model")
    model = hw.load(tmp_path / "model")
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.02), []
    for _ in range(4):
        with torch.enable_grad():
            losses.append(model(**inputs, labels=torch.tensor([0, 1])).loss)
            losses[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    assert losses[-1] < losses[0]
    report = compress(model, family_batches("bert"), keep=0.7, curves=True)
    assert report.weights.after <= 0.7 * report.weights.before
    assert len(report.plot().axes[0].texts) == len(report.curve) >= 3
    assert list(contents(hw.view(model, inputs))[0]) == hw.list_heads(model)


@pytest.mark.slow
def test_a_pipeline_keeps_its_modules(tmp_path):
    model = pipelines.embedder(tmp_path)
    before = pipelines.answers(model)
    compress(model, pipelines.batches(model), keep=0.8)
    hw.save(model, tmp_path / "saved")
    after = pipelines.answers(model)
    assert torch.cosine_similarity(after, before).mean() > 0.9
    assert torch.equal(pipelines.answers(hw.load(tmp_path / "saved", library="sentence-transformers")), after)
    opened = pipelines.library.SentenceTransformer(str(tmp_path / "saved"), trust_remote_code=True, device="cpu")
    torch.testing.assert_close(pipelines.answers(opened), after)


WITHOUT_HEADWISE = """
import sys, torch, transformers
sys.modules["headwise"] = None
for folder, name, inputs, expected in torch.load(sys.argv[1]):
    model, found = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), (name, found)
    result = model(**inputs)[0]
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4, msg=lambda text: name + text)
"""


@pytest.mark.slow
def test_portable_models_open_where_headwise_cannot_be_imported(tmp_path):
    saved = []
    for family in FAMILIES:
        for keep in (0.85, 0.6):
            model, inputs, folder = tiny_model(family), tiny_inputs(family, padded=False), tmp_path / f"{family}{keep}"
            before = model.num_parameters()
            compress(model, family_batches(family), keep=keep, portable=True)
            hw.save(model, folder)
            assert model.num_parameters() < before and not list(folder.glob("*.py"))
            assert "auto_map" not in (folder / "config.json").read_text()
            saved.append((str(folder), type(model).__name__, inputs, model(**inputs)[0].detach()))
    torch.save(saved, tmp_path / "cases.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_HEADWISE, tmp_path / "cases.pt"], check=True, cwd=tmp_path)


@pytest.mark.slow
def test_a_portable_model_is_a_stock_one(tmp_path):
    model, inputs = tiny_model("llama", num_hidden_layers=4), tiny_inputs("llama")
    report = compress(model, family_batches("llama"), keep=0.4, portable=True)
    model.save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert report.precision == "float32" and stock.num_parameters() == report.parameters.after
    torch.testing.assert_close(output(stock, inputs), output(model, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bloom", {"n_inner": None}),
        ("wav2vec2", {"architecture": "Wav2Vec2ForSequenceClassification", "use_weighted_layer_sum": True}),
    ],
)
def test_a_portable_model_changes_only_what_its_config_controls(family, config, tmp_path):
    model, inputs = tiny_model(family, **config), tiny_inputs(family)
    compress(model, family_batches(family), keep=0.7, portable=True)
    hw.save(model, tmp_path)
    torch.testing.assert_close(
        output(type(model).from_pretrained(tmp_path), inputs), output(model, inputs), atol=1e-4, rtol=1e-4
    )


@pytest.mark.slow
def test_autocast_around_the_call_changes_nothing():
    plain, cast, inputs = tiny_model("bert"), tiny_model("bert"), tiny_inputs("bert")
    compress(plain, family_batches("bert"), keep=0.5)
    with torch.autocast("cpu"):
        compress(cast, family_batches("bert"), keep=0.5)
    torch.testing.assert_close(output(cast, inputs), output(plain, inputs))
