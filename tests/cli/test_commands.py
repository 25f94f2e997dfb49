import errno
import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import headwise as hw
from headwise.checkpoints.loading import load_pretrained
from headwise.checkpoints.pipeline_files import pooling_of
from headwise.data.examples import read_examples
from headwise.data.for_task import task_batches
from tests.compression.helpers import as_tensor
from tests.tiny_models import tiny_model

COMMAND = [sys.executable, "-m", "headwise"]
LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def scores_in(printed):
    return {name: figures["score"] for name, figures in json.loads(printed)["heads"].items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "architecture", "measure"),
    [
        ("bert", None, "accuracy"),
        *(
            pytest.param(*kind, marks=pytest.mark.slow)
            for kind in [
                ("bert", "BertForTokenClassification", "agreement"),
                ("bert", "BertForQuestionAnswering", "F1"),
                ("bert", "BertForMaskedLM", "perplexity"),
                ("bert", "BertModel", "cosine similarity"),
                ("gpt2", None, "perplexity"),
                ("t5", None, "perplexity"),
            ]
        ),
    ],
)
def test_each_kind_of_model_is_scored_and_pruned(family, architecture, measure, saved, data, run, tmp_path):
    model, out = saved(family, architecture), tmp_path / "out"
    options = ["--data", data, "--max-length", 24, *(["--label", "none"] if measure != "accuracy" else [])]
    found = [run("score", model, *options, "--limit", 6, "--json", "--batch-size", size) for size in (1, 4)]
    assert found[0][0] == 0, found[0][2]
    assert list(scores_in(found[0][1])) == hw.list_heads(hw.load(model))
    assert scores_in(found[0][1]) == pytest.approx(scores_in(found[1][1]), rel=1e-4, abs=0)

    code, printed, log = run("prune", model, *options, "--keep", 0.5, "-o", out, "--json")
    assert code == 0, log
    report = json.loads(printed)
    assert report == json.loads((out / "pruning.json").read_text()) and report["measure"] == measure
    assert set(hw.list_heads(hw.load(out))) == set(scores_in(found[0][1])) - set(report["removed"])
    assert (out / "pruning.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_scores_are_each_rows_gate_gradients_averaged(saved, data, run):
    model, tokenizer = load_pretrained(folder := saved())
    heads, rows = hw.list_heads(model.double()), [line.split("\t") for line in data.read_text().splitlines()[1:]]
    expected = torch.zeros(len(heads), dtype=torch.float64)
    for text, label in rows:
        gates = torch.ones_like(expected, requires_grad=True)
        with hw.gate_heads(model, dict(zip(heads, gates, strict=True))):
            loss = model(**tokenizer(text, return_tensors="pt"), labels=torch.tensor([int(label)])).loss
        expected += torch.autograd.grad(loss, gates)[0].abs() / len(rows)
    found = scores_in(run("score", folder, "--data", data, "--method", "gradient", "--json")[1])
    torch.testing.assert_close(as_tensor(found), expected, rtol=1e-4, atol=0)


def test_the_table_marks_removed_heads_and_the_heat_map_is_drawn(saved, data, run, tmp_path):
    hw.save(hw.remove_heads(hw.load(saved()), ["1.2"]), tmp_path / "cut")
    code, printed, _ = run(
        "score", tmp_path / "cut", "--data", data, "--method", "gradient", "--plot", tmp_path / "a.svg"
    )
    rows = [line.split() for line in printed.splitlines()[3:5]]
    assert code == 0 and rows[1][3] == "-" and "100.0" in rows[0] + rows[1]
    assert "<svg" in (tmp_path / "a.svg").read_text()


def test_masking_hides_words_only_and_at_least_one(saved, data):
    model, tokenizer = load_pretrained(saved("bert", "BertForMaskedLM"))
    for batch in task_batches(model, tokenizer, read_examples(data), limit=77, tokens=1):
        hidden = batch["input_ids"] == tokenizer.mask_token_id
        assert hidden.any(1).all() and torch.equal(hidden, batch["labels"] != -100)
        assert not set(batch["labels"][hidden].tolist()) & set(tokenizer.all_special_ids)


@pytest.mark.slow
@pytest.mark.parametrize("pad", [None, 63])
def test_a_decoder_classifies_by_each_texts_last_token_whatever_pads_it(pad, saved, data, run, tmp_path):
    model = saved("gpt2", "GPT2ForSequenceClassification", pad_token_id=pad)
    options = ["--data", data, "--limit", 6, "--json", "--batch-size"]
    alone, together = (scores_in(run("score", model, *options, size)[1]) for size in (1, 6))
    assert together == pytest.approx(alone, rel=1e-4, abs=0)
    code, _, log = run("prune", model, "--data", data, "--tokens", 100, "--keep", 0.75, "-o", tmp_path / "out")
    assert code == 0 and len(hw.list_heads(hw.load(tmp_path / "out"))) == 6, log


@pytest.mark.slow
def test_a_pruned_model_keeps_its_narrow_dtype_and_its_pooling(saved, data, run, tmp_path):
    folder, out = saved("bert", "BertModel"), tmp_path / "out"
    (original := tiny_model("bert", architecture="BertModel").bfloat16()).save_pretrained(folder)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    code, _, log = run("prune", folder, "--data", data, "--tokens", 100, "--keep", 0.5, "-o", out)
    assert code == 0, log
    assert (out / "model.safetensors").stat().st_size < (folder / "model.safetensors").stat().st_size
    pruned = hw.load(out)
    assert pruned.dtype == torch.bfloat16 and pooling_of(pruned) == "first"
    assert torch.equal(pruned.get_input_embeddings().weight, original.get_input_embeddings().weight)


@pytest.mark.parametrize(
    ("settings", "pooling"),
    [
        ({"pooling_mode_cls_token": True}, "first"),
        ({"pooling_mode_cls_token": False, "pooling_mode_lasttoken": True}, "last"),
        ({"pooling_mode": "cls"}, "first"),
        ({"pooling_mode": "lasttoken"}, "last"),
        ({"pooling_mode": "mean"}, "mean"),
    ],
)
def test_an_embedders_pooling_is_read_from_its_folder(settings, pooling, saved):
    model = hw.load(folder := saved("bert", "BertModel"))
    assert pooling_of(model) == "mean"
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(settings))
    assert pooling_of(model) == pooling
    for damaged in ("", '{"pooling_mode": "cls",}', "[]"):
        (folder / "1_Pooling/config.json").write_text(damaged)
        with pytest.raises(ValueError, match=r"1_Pooling.config\.json"):
            pooling_of(model)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data data.tsv -o out", "exactly one of --keep, --max-drop, --speedup"),
        ("--data data.tsv -o out --keep 50", "--keep must be a share"),
        ("--data absent.tsv -o out --keep .5", "absent.tsv does not exist"),
        ("--data data.tsv --eval absent.tsv -o out --keep .5", "absent.tsv does not exist"),
        ("--data data.tsv -o data.tsv --keep .5", "is a file"),
        ("--data data.tsv -o model --keep .5", "also an input"),
    ],
)
def test_mistakes_are_reported_before_the_model_is_opened(flags, words, data, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    code, printed, log = run("prune", "model", *flags.split())
    assert (code, printed, log.count("\n")) == (1, "", 1) and words in log


def test_a_bad_name_for_the_heat_map_is_reported_before_the_model_is_opened(data, run, tmp_path):
    code, _, log = run("score", tmp_path, "--data", data, "--plot", tmp_path / "a.doc")
    assert code == 1 and ".png" in log


def test_a_full_disk_leaves_the_earlier_output_whole(saved, data, run, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    hw.save(hw.load(saved()), out := tmp_path / "out")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    monkeypatch.setattr("headwise.viewer.paper.save_figure", full)
    code, _, log = run("prune", tmp_path / "model", "--data", data, "--keep", 0.9, "-o", out)
    assert code == 1 and "No space" in log
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["score", "prune"])
def test_two_processes_match_one(command, saved, data, run, tmp_path):
    def flags(name):
        return ["--max-drop", "40", "-o", tmp_path / name] if command == "prune" else []

    arguments = [command, saved(num_labels=5), "--data", data, "--json"]
    if command == "prune":
        arguments += ["--label", "none"]
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    both = subprocess.run(
        [sys.executable, "-m", *torchrun, *COMMAND[1:], *arguments, *flags("two")],
        env=LOOPBACK,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert both.returncode == 0, both.stderr
    alone = run(*arguments, *flags("one"))[1]
    one, two = json.loads(alone), json.loads(both.stdout)  # which fails if it was printed twice
    if command == "score":
        assert two["examples"] == 77
        torch.testing.assert_close(as_tensor(scores_in(both.stdout)), as_tensor(scores_in(alone)), rtol=1e-4, atol=0)
    else:
        assert one["removed"] and (two["removed"], two["quality"]) == (one["removed"], one["quality"])
        models = [hw.load(tmp_path / name) for name in ("one", "two", "model")]
        hw.remove_heads(models[-1], one["removed"])
        by_one, by_two, unrepaired = (parameters_to_vector(model.parameters()) for model in models)
        assert (by_two - by_one).norm() < 1e-3 * (unrepaired - by_one).norm()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["score", "prune"])
def test_the_group_that_did_the_work_is_freed_before_python_exits(command, saved, data, tmp_path):
    """Freeing it joins gloo's threads. One that is still running at exit aborts the process, now and then."""
    script = """
import atexit, gc, sys, weakref, torch.distributed as dist
from headwise.cli import main
used, all_reduce = [], dist.all_reduce
dist.all_reduce = lambda sums, group: (used.append(weakref.ref(group)), all_reduce(sums, group=group))
atexit.register(lambda: print({group() for group in used}, file=sys.stderr))
gc.disable()
main()
"""
    arguments = [sys.executable, "-c", script, command, saved(), "--data", data]
    arguments += ["--keep", "0.75", "-o", tmp_path / "out"] if command == "prune" else []
    world = {**LOOPBACK, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [subprocess.Popen(arguments, env={**world, "RANK": n}, stderr=subprocess.PIPE, text=True) for n in "01"]
    try:
        for rank in ranks:
            log = rank.communicate(timeout=900)[1]
            assert (rank.returncode, log.splitlines()[-1]) == (0, "{None}"), log
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.slow
def test_a_dead_process_fails_the_run_and_nothing_is_written(saved, data, tmp_path):
    command = [*COMMAND, "prune", saved(), "--data", data, "--keep", "0.25", "-o", tmp_path / "out"]
    world = {**LOOPBACK, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    first, second = (
        subprocess.Popen(command, env={**world, "RANK": rank}, stderr=subprocess.PIPE, text=True) for rank in "01"
    )
    with first, second:
        try:
            assert any("calibrating" in line for line in first.stderr)
            second.kill()
            assert first.wait(120) == 1  # left to its timeout, it would wait for 30 minutes
            assert first.stderr.read().splitlines()[-1].startswith("headwise: lost touch with another process")
        finally:
            first.kill()
            second.kill()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.tsv", "model"]
