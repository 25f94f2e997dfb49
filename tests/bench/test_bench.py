import json
import os
import socket
import subprocess
import sys
from functools import partial

import pytest
import transformers
from typer.testing import CliRunner

import headwise as hw
from headwise.bench import comparison
from headwise.cli import app
from headwise.data.sample_inputs import sample_inputs
from headwise.support import timing
from tests.tiny_models import tiny_inputs, tiny_model


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(comparison, "best_times", partial(timing.best_times, pause=0))

    def run(*arguments):
        result = CliRunner().invoke(app, ["bench", "--rounds", "1", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return run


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


def test_a_real_difference_shows():
    stock, other = tiny_model("bert"), hw.patch(tiny_model("bert", seed=1))
    assert comparison.compare_models(stock, other, tiny_inputs("bert"), rounds=1).largest_difference > 0.01


def test_each_attention_call_of_a_pruned_model_is_timed_once():
    model = hw.remove_heads(hw.patch(tiny_model("llama")), ["0.1"])
    for side in (model, comparison.stock_twin(model)):
        assert len(comparison._run_and_note_calls(side, tiny_inputs("llama"))[1]) == 2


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
