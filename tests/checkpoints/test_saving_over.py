"""Saving over a checkpoint replaces what headwise wrote there, and nothing else."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import headwise as hw
from headwise.checkpoints.listing import LIST_FILE
from headwise.cli import app
from tests.models.helpers import assert_close, forward, tiny_tokenizer
from tests.pipelines import answers, embedder, stock_folder, texts
from tests.tiny_models import tiny_model

BARE = {"config.json", "model.safetensors", LIST_FILE}
TOKENIZER = {"tokenizer.json", "tokenizer_config.json"}
MINE = {
    "1_Pooling/notes.txt",
    "2_Dense/older/model.safetensors",
    "model-v1-of-mine.safetensors",
    "model-00001-of-00002.safetensors",
    "model.safetensors.bak",
    "my_processor_config.json",
    "vocab.txt.old",
    "compression.json",
    "pruning.png",
    "README.md",
    "runs/log.txt",
}
with_and_without_a_list = pytest.mark.parametrize("listed", [True, False], ids=["listed", "of an earlier release"])


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@with_and_without_a_list
def test_a_users_files_stay_and_ours_go(listed, tmp_path):
    model, folder = hw.remove_heads(embedder(tmp_path), ["0.1"]), tmp_path / "saved"
    hw.save(model, folder)
    if not listed:
        (folder / LIST_FILE).unlink()
    for name in MINE:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    (folder / "empty").mkdir()
    (folder / "latest").symlink_to("runs")

    hw.save(hw.load(folder), folder)
    hw.save(hw.load(folder, library="transformers"), folder)  # this copies the pipeline's folders, notes and all
    assert_close(answers(hw.load(folder, library="sentence-transformers")), answers(model))
    hw.save(tiny_model("bert"), folder, tokenizer=tiny_tokenizer())
    assert files_in(folder) == BARE | TOKENIZER | MINE
    assert {(folder / name).read_text() for name in (*MINE, "latest/log.txt")} == {"mine"}
    folders = {path.name for path in folder.iterdir() if path.is_dir()}
    assert folders == {"1_Pooling", "2_Dense", "runs", "latest", "empty"}
    assert {path.name for path in tmp_path.iterdir()} == {"stock", "saved"}


@pytest.mark.slow
@with_and_without_a_list
@pytest.mark.parametrize(("command", "report"), [("prune", "pruning.json"), ("compress", "compression.json")])
def test_a_commands_report_goes_with_its_model(command, report, listed, tmp_path):
    (data := tmp_path / "texts.txt").write_text("\n".join(texts(80)))
    source, folder = stock_folder(tmp_path / "stock"), tmp_path / "saved"
    result = CliRunner().invoke(app, [command, source, "--data", str(data), "--keep", "0.5", "-o", str(folder)])
    assert report in files_in(folder), result.output
    if not listed:
        (folder / LIST_FILE).unlink()
    hw.save(tiny_model("bert"), folder, tokenizer=tiny_tokenizer())
    assert files_in(folder) == BARE | TOKENIZER


def test_a_users_file_with_a_name_that_the_model_needs_is_set_aside(tmp_path):
    for _ in range(2):
        hw.save(tiny_model("bert"), tmp_path)
        (tmp_path / "generation_config.json").write_text("mine")
        hw.save(tiny_model("gpt2"), tmp_path)
    assert [file.read_text() for file in tmp_path.glob("generation_config.json.earlier*")] == ["mine", "mine"]
    assert hw.load(tmp_path).generation_config.eos_token_id == 2


def test_a_tokenizer_stays_until_another_is_saved_or_it_no_longer_fits(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ messages }}"
    hw.save(tiny_model("bert"), tmp_path, tokenizer=tokenizer)
    hw.save(tiny_model("bert"), tmp_path)
    assert files_in(tmp_path) == BARE | TOKENIZER | {"chat_template.jinja"}
    hw.save(tiny_model("bert"), tmp_path, tokenizer=tiny_tokenizer())
    assert files_in(tmp_path) == BARE | TOKENIZER
    hw.save(tiny_model("roberta"), tmp_path)
    assert files_in(tmp_path) == BARE


def test_the_shards_of_save_pretrained_go(tmp_path):
    hw.remove_heads(tiny_model("bert"), ["0.1"]).save_pretrained(tmp_path, max_shard_size="20KB")
    hw.save(model := tiny_model("bert", seed=1), tmp_path)
    assert files_in(tmp_path) == BARE
    assert_close(forward(hw.load(tmp_path), "bert"), forward(model, "bert"))


@pytest.mark.parametrize("text", ["{", "[3, null]", json.dumps(["../outside.txt", "."])])
def test_a_damaged_list_deletes_nothing_of_the_users(text, tmp_path):
    hw.save(tiny_model("bert"), folder := tmp_path / "saved")
    (folder / "notes.txt").write_text("mine")
    shutil.copy(folder / "notes.txt", tmp_path / "outside.txt")
    (folder / LIST_FILE).write_text(text)
    hw.save(model := tiny_model("bert", seed=1), folder)
    assert (folder / "notes.txt").read_text() == (tmp_path / "outside.txt").read_text() == "mine"
    assert_close(forward(hw.load(folder), "bert"), forward(model, "bert"))


def test_the_tokenizer_stays_when_the_table_is_padded(tmp_path):
    hw.save(model := tiny_model("bert"), tmp_path, tokenizer=tiny_tokenizer())
    model.resize_token_embeddings(pad_to_multiple_of=128, mean_resizing=False)
    hw.save(model, tmp_path)
    assert (tmp_path / "tokenizer.json").is_file()
