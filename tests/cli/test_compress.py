import errno
import json

import pytest
import torch
import transformers

import headwise as hw
from headwise.checkpoints import saving
from tests.models.helpers import contents


@pytest.mark.slow
def test_the_folder_holds_the_model_that_the_report_measured(saved, data, run, tmp_path):
    out = tmp_path / "out"
    code, printed, log = run("compress", saved(), "--data", data, "--eval", data, "--keep", 0.5, "-o", out, "--json")
    assert code == 0, log
    report = json.loads(printed)
    assert report == json.loads((out / "compression.json").read_text())
    assert (out / "compression.png").read_bytes().startswith(b"\x89PNG")
    assert (
        report["disk_bytes"]["after"] < (out / "model-int8.safetensors").stat().st_size < report["disk_bytes"]["before"]
    )

    texts, labels = zip(*(line.split("\t") for line in data.read_text().splitlines()[1:]), strict=True)
    batch = transformers.AutoTokenizer.from_pretrained(out)(list(texts), padding=True, return_tensors="pt")
    with torch.no_grad():
        chosen = hw.load(out)(**batch).logits.argmax(-1)
    assert report["quality"]["after"] == pytest.approx(
        100 * (chosen == torch.tensor(list(map(int, labels)))).sum().item() / 77
    )
    served = transformers.pipeline("text-classification", str(out), trust_remote_code=True, device="cpu")
    assert [each["label"] for each in served(list(texts))] == [f"LABEL_{each}" for each in chosen]


@pytest.mark.slow
def test_a_portable_folder_needs_no_remote_code(saved, data, run, tmp_path):
    code, printed, log = run("compress", saved(), "--data", data, "--keep", 0.6, "--portable", "-o", tmp_path / "out")
    assert code == 0 and "in float32" in printed, log
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert model.num_parameters() < hw.load(tmp_path / "model").num_parameters()


@pytest.mark.slow
def test_a_full_disk_loses_nothing(saved, data, run, tmp_path, monkeypatch):
    def fill(model, folder, tokenizer):
        (folder / "model.safetensors").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    arguments = ["compress", saved(), "--data", data, "--keep", 1, "-o", tmp_path / "out"]
    assert run(*arguments)[0] == 0
    before = contents(tmp_path)
    monkeypatch.setattr(saving, "write_checkpoint", fill)
    code, _, log = run(*arguments)
    assert code == 1 and "No space left" in log and contents(tmp_path) == before


def test_the_input_is_never_written_over(saved, data, run):
    before = contents(folder := saved())
    assert run("compress", folder, "--data", data, "--keep", 1, "-o", folder)[0] == 1 and contents(folder) == before


@pytest.mark.slow
def test_the_cache_is_pruned_last_and_saved(saved, data, run, tmp_path):
    folder, out = saved("llama", max_position_embeddings=96), tmp_path / "out"
    arguments = ["compress", folder, "--data", data, "--eval", data, "--keep", 1, "-o", out, "--cache-window", 8]
    code, printed, log = run(*arguments, "--cache-keep", 0.5)
    assert code == 0 and "facts in 8 texts" in printed and "MB of cache at 64 tokens" in printed, log
    cache = json.loads((out / "compression.json").read_text())["cache"]
    assert cache["kv_heads"] == {"before": 4, "after": 2} and "evaluation" in cache["judged_on"]
    with hw.record(model := hw.load(out)) as maps:
        model(torch.full((1, 40), 5))
    assert [head for head in maps if maps[head][0, -1, 20] == 0] == cache["short_heads"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cache-keep", 2], "--cache-keep must be"),
        (["--cache-keep", 0.5, "--portable"], "stock checkpoint"),
        (["--cache-window", 8], "give both"),
        (["--cache-keep", 0.5], "decoder-only"),
    ],
)
def test_a_cache_that_cannot_be_pruned_is_refused_before_any_work(saved, data, run, tmp_path, flags, message):
    code, _, log = run("compress", saved(), "--data", data, "--keep", 1, "-o", tmp_path / "out", *flags)
    assert code == 1 and message in log and "calibrating" not in log
