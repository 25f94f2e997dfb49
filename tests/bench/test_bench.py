import json
import math
import os
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers
from scipy import stats
from typer.testing import CliRunner

import headwise as hw
from headwise.bench import figures, models
from headwise.bench.sample_inputs import sample_inputs
from headwise.bench.workloads import OwnData
from headwise.cli import app
from headwise.data.examples import read_examples
from headwise.support import timing
from tests.bench.helpers import TEXTS, saved
from tests.data.tokenizer import tokenizer_for
from tests.tiny_models import tiny_inputs, tiny_model


def refusal(*arguments):
    result = CliRunner().invoke(app, ["bench", *map(str, arguments)], standalone_mode=False)
    assert result.exception is not None
    return str(result.exception)


def test_the_timer_interleaves_and_keeps_the_best_round(monkeypatch):
    now, order = [0.0], []
    costs = {"a": iter([9, 5, 2, 4]), "b": iter([0, 3, 7, 8])}

    def call(name):
        order.append(name)
        now[0] += next(costs[name])

    monkeypatch.setattr(timing, "clock", lambda device: now[0])
    assert timing.best_times({name: partial(call, name) for name in costs}, 3, pause=0) == {"a": 2, "b": 3}
    assert "".join(order) == "abababab"


def test_the_layer_comparison(bench):
    cases = json.loads(bench("--batch", 1, "--length", 5, "--json"))["cases"]
    assert [case["name"] for case in cases] == ["short", "BERT-sized", "causal", "training"]
    for case in cases:
        assert case["largest_difference"] < 1e-5 < case["largest_output"]
        assert case["layer"]["speedup"] == pytest.approx(case["layer"]["stock_ms"] / case["layer"]["headwise_ms"])
    assert "1 x 5 x 768" in bench("--batch", 1, "--length", 5)


@pytest.mark.parametrize(
    ("family", "flags", "described"),
    [
        ("bert", ["--length", 9], "8 x 9 random tokens"),
        ("t5", ["--length", 6, "--batch", 2], "2 x 6 random tokens, 6 tokens decoded at once"),
        ("vit", [], "8 x 16 x 16 pixels of noise"),
        ("wav2vec2", ["--seconds", 0.1], "1 x 0.1 s of noise"),
    ],
)
def test_a_model_in_a_folder(family, flags, described, bench, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    if family == "wav2vec2":
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    report = json.loads(bench(tmp_path, "--json", *flags))
    assert (report["input"], report["stock_attention"]) == (described, "sdpa")
    assert report["largest_difference"] < 1e-4 < report["largest_output"]
    assert "whole model" in bench(tmp_path, *flags)


def test_the_accelerated_layer(bench):
    report = json.loads(bench("--batch", 1, "--length", 5, "--precision", "int8", "--json"))
    assert [case["name"] for case in report["cases"]] == ["short", "BERT-sized", "causal"]
    assert all(1e-4 < case["relative_error"] < 0.05 for case in report["cases"])


@pytest.mark.parametrize(
    ("family", "architecture", "measure", "count"),
    [
        ("bert", "BertModel", "cosine similarity", 5),
        ("bert", None, "same prediction", 5),
        ("bert", "BertForQuestionAnswering", "same prediction", 5),
        ("distilbert", "DistilBertForTokenClassification", "same prediction", 5),
        ("gpt2", None, "same prediction", 1),
    ],
)
def test_the_users_texts_in_float32(family, architecture, measure, count, bench, texts, tmp_path):
    folder = saved(tmp_path / "model", family, architecture=architecture)
    report = json.loads(bench(folder, "--data", texts, "--json"))
    assert report["precision"] == "float32"
    assert report["largest_difference"] < 1e-4 < report["largest_output"]
    assert (report["agreement"]["measure"], report["agreement"]["examples"]) == (measure, count)
    assert report["agreement"]["mean"] == pytest.approx(1)
    assert report["whole_model"].keys() == report["attention"].keys() == {"stock_ms", "headwise_ms", "speedup"}


def test_an_encoder_decoder_reads_its_own_output(bench, texts, tmp_path):
    report = json.loads(bench(saved(tmp_path / "model", "t5"), "--data", texts, "--limit", 2, "--batch", 2, "--json"))
    assert report["input"].startswith("2 texts of texts.txt in batches of 2")
    assert report["relative_error"] < 1e-4


@torch.no_grad()
def test_the_int8_figures_are_those_that_the_user_would_get(bench, texts, tmp_path):
    folder = saved(tmp_path / "model", "bert", architecture="BertModel")
    stock, ours = (transformers.AutoModel.from_pretrained(folder) for _ in range(2))
    hw.accelerate(ours, precision="int8")
    batches = [tokenizer_for()(text, return_tensors="pt") for text in TEXTS]
    expected, found = ([model(**batch).last_hidden_state[0] for batch in batches] for model in (stock, ours))
    cosines = torch.stack(
        [torch.cosine_similarity(a.mean(0), b.mean(0), 0) for a, b in zip(expected, found, strict=True)]
    )
    difference = torch.cat(found) - torch.cat(expected)

    report = json.loads(bench(folder, "--data", texts, "--precision", "int8", "--batch", 3, "--json"))
    assert report["largest_difference"] == pytest.approx(float(difference.abs().max()), rel=1e-2)
    assert report["relative_error"] == pytest.approx(float(difference.norm() / torch.cat(expected).norm()), rel=1e-2)
    assert 1 - report["agreement"]["least"] == pytest.approx(1 - float(cosines.min()), rel=0.05)
    assert report["relative_error"] > 1e-4
    shown = bench(folder, "--data", texts, "--precision", "int8")
    assert "headwise (int8) ms" in shown
    assert f"Cosine similarity: {report['agreement']['mean']:.5f} over 5 texts" in shown


def test_a_model_saved_in_int8_is_timed_in_int8(bench, tmp_path):
    hw.save(hw.accelerate(tiny_model("bert"), precision="int8"), tmp_path / "model")
    for flags, precision in (([], "int8"), (["--precision", "float32"], "float32")):
        report = json.loads(bench(tmp_path / "model", "--length", 9, "--json", *flags))
        assert (report["precision"], report["relative_error"] > 1e-4) == (precision, precision == "int8")


def test_an_encoder_in_int4(bench, texts, tmp_path):
    folder = saved(tmp_path / "model", "bert", architecture="BertModel")
    int8, int4 = (
        json.loads(bench(folder, "--data", texts, "--precision", each, "--json")) for each in ("int8", "int4")
    )
    assert (int4["precision"], int4["generation"], int4["divergence"]) == ("int4", None, None)
    assert int8["relative_error"] < int4["relative_error"] < 0.3


@pytest.mark.slow
def test_long_texts_are_fewer_unless_a_limit_is_given(bench, texts, tmp_path):
    texts.write_text(("a " * 126 + "\n") * 70)
    folder = saved(tmp_path / "model", "bert")
    assert bench(folder, "--data", texts).count("16 texts of texts.txt in batches of 16, 2,048 tokens, 0% padding") == 1
    assert "70 texts of texts.txt in batches of 32" in bench(folder, "--data", texts, "--limit", 100)


def test_a_real_difference_shows():
    stock, other = tiny_model("bert"), hw.patch(tiny_model("bert", seed=1))
    assert models.compare_models(stock, other, [tiny_inputs("bert")], rounds=1).drift.largest_difference > 0.01


def test_a_nan_in_any_batch_shows():
    ones = torch.ones(3)
    drift = figures.drift_of([(ones, ones), (ones, ones * torch.nan), (ones, 2 * ones)])
    assert math.isnan(drift.largest_difference)
    assert math.isnan(drift.relative_error)


def test_a_few_equal_predictions_prove_little(bench, texts, tmp_path):
    low, high = json.loads(bench(saved(tmp_path / "model", "bert"), "--data", texts, "--json"))["agreement"]["interval"]
    assert low < 0.6 and high == 1


def test_a_taggers_interval_is_over_texts_and_not_their_tokens(texts):
    """Every tag of five texts in twenty changes. As 600 independent tokens, the interval would be 0.71 to 0.78."""

    def flip(_, args, inputs, output):
        output.logits[inputs["input_ids"][:, 1] == tokenizer_for().convert_tokens_to_ids("b")] *= -1

    lines = [f"{'b' if number < 5 else 'a'}{' c' * number}{' d' * (29 - number)}\n" for number in range(20)]
    texts.write_text("".join(lines))
    stock, other = (tiny_model("bert", architecture="BertForTokenClassification") for _ in range(2))
    other.register_forward_hook(flip, with_kwargs=True)
    found = OwnData(stock, tokenizer_for(), read_examples(texts), None, None, None).quality.agreement(other)
    expected = stats.ttest_1samp([0] * 5 + [1] * 15, 0).confidence_interval()
    assert (found.mean, found.examples, found.interval) == (0.75, 20, pytest.approx(tuple(expected), abs=0.005))


def test_attention_is_timed_once_a_layer_and_without_its_projections(monkeypatch):
    now, real = [0.0], torch.nn.functional.scaled_dot_product_attention

    def spend(seconds, *_):
        now[0] += seconds

    def attend(*args, **kwargs):
        spend(1)
        return real(*args, **kwargs)

    model = models.stock_twin(hw.remove_heads(hw.patch(tiny_model("llama")), ["0.1"]))
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = lambda x, forward=module.forward: spend(100) or forward(x)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(models, "clock", lambda device: now[0])
    assert models.attention_time(model, [tiny_inputs("llama")], torch.device("cpu")) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--length", 10_000_000], "32768"),
        (["absent", "--batch", 10_000_000], "1024"),
        (["absent", "--seconds", 1e9], "600"),
        (["--rounds", 10**9], "1000"),
        (["absent", "--batch", 1000, "--length", 30_000], "30,000,000 tokens, and the limit is 524,288"),
        (["--length", 30_000], "960,000 tokens, and the limit is 524,288"),
        (["--batch", 1, "--length", 30_000], "attention scores, and the limit is 4,294,967,296"),
        (["--data", "texts.txt"], "--data is for a MODEL"),
        (["absent", "--limit", 3], "--limit is for the file that --data names"),
        (["absent", "--data", "texts.txt", "--seconds", 1], "leave one out"),
        (["absent", "--data", "missing.txt"], "missing.txt"),
    ],
)
def test_flags_are_refused_before_any_model_loads(flags, message):
    assert message in refusal(*flags)


@pytest.mark.parametrize(
    ("family", "options", "flags", "message"),
    [
        ("t5", {}, ["--batch", 2, "--length", 30_000], "attention scores, and the limit"),
        ("gpt2", {"vocab_size": 10_000}, ["--batch", 1000], "logits, and the limit"),
        ("wav2vec2", {}, ["--batch", 100, "--seconds", 100], "seconds of sound, and the limit is 4,800"),
        ("vit", {}, ["--data"], "this model takes images, and no column holds"),
    ],
)
def test_what_a_model_cannot_take_is_refused(family, options, flags, message, texts, tmp_path):
    tiny_model(family, **options).save_pretrained(tmp_path / "model")
    assert message in refusal(tmp_path / "model", *flags, *[texts] * (flags == ["--data"]))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("bert", {"length": 513}, "at most 512 tokens"),
        ("roberta", {"length": 512}, "at most 511 tokens"),
        ("vit", {"length": 8}, "--length is for text"),
        ("gpt2", {"seconds": 1.0}, "--seconds is for sound"),
        ("whisper", {}, "no feature extractor"),
    ],
)
def test_inputs_that_cannot_be_made(family, options, message):
    with pytest.raises(ValueError, match=message):
        sample_inputs(tiny_model(family), None, 1, **options)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "flags", "described"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", ["--length", 40], "1 x 40 tokens of sample text"),
        ("facebook/dinov2-small", [], "1 x 224 x 224 pixels of noise"),
        ("openai/whisper-tiny", [], "1 x 30 s of noise, 32 tokens decoded at once"),
    ],
)
def test_a_model_by_name(name, flags, described, bench):
    report = json.loads(bench(name, "--json", "--batch", 1, *flags))
    assert report["input"] == described
    assert report["largest_difference"] < 1e-4 * report["largest_output"]


@pytest.mark.slow
def test_no_network_has_its_own_exit_status(tmp_path):
    with socket.socket() as closed:  # bound, and never listening
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        environment = {**os.environ, **hub, "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
        command = [sys.executable, "-m", "headwise", "bench", "sentence-transformers/all-MiniLM-L6-v2"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (3, "")
    assert result.stderr.splitlines()[-1].startswith("headwise: ")
    assert "Traceback" not in result.stderr
