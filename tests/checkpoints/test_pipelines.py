"""Saving and opening the pipelines of sentence-transformers."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from typer.testing import CliRunner

import headwise as hw
from headwise.checkpoints import loading
from headwise.cli import app
from headwise.models.adapters.sentence import networks_of
from tests.models.helpers import assert_close, edit_config, tiny_tokenizer, zeroed
from tests.pipelines import LONGEST, answers, batches, embedder, library, modules, reranker, stock_folder, texts

HEADS = ["0.1", "1.0", "1.3"]
WHOLE = {"library": "sentence-transformers"}


def by_library(kind, folder):
    return kind(str(folder), device="cpu", trust_remote_code=True, local_files_only=True)


def published(model, folder):
    model.save(str(folder), create_model_card=False)
    return folder


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def data(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(texts(40)))
    return tmp_path / "texts.txt"


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("make", [embedder, reranker])
def test_a_pipeline_is_saved_whole(make, precision, tmp_path):
    model = hw.remove_heads(make(tmp_path), HEADS)
    if precision == "int8":
        hw.accelerate(model, precision="int8", batches=batches(model))
    hw.save(model, folder := tmp_path / "saved")
    assert (folder / "model-int8.safetensors").exists() == (precision == "int8")
    through_library = by_library(type(model), folder)
    (folder / "modeling_headwise.py").write_text("raise SystemExit")
    opened = hw.load(folder)
    hw.save(opened, tmp_path / "again", tokenizer=tiny_tokenizer())
    for again in (opened, through_library, hw.load(tmp_path / "again", **WHOLE)):
        assert list(map(type, again.modules()))[:2] == list(map(type, model.modules()))[:2]
        assert again.max_seq_length == LONGEST
        (assert_close if precision == "float32" else torch.testing.assert_close)(answers(again), answers(model))
    assert type(hw.load(folder, library="transformers")) is type(model.transformers_model)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_loaded_pipeline_can_be_saved_by_its_library(precision, tmp_path):
    hw.save(hw.accelerate(hw.remove_heads(embedder(tmp_path), HEADS), precision=precision), tmp_path / "ours")
    for model in (hw.load(tmp_path / "ours"), by_library(library.SentenceTransformer, tmp_path / "ours")):
        folder = published(hw.unpatch(model), tmp_path / "theirs")
        for again in (by_library(type(model), folder), hw.load(folder, **WHOLE)):
            assert_close(answers(again), answers(model))
        shutil.rmtree(folder)


def test_the_model_inside_keeps_its_pipeline_unless_it_gets_another_task(tmp_path):
    original = embedder(tmp_path)
    inner = hw.load(source := published(original, tmp_path / "source"))
    assert type(inner) is transformers.BertModel
    hw.save(hw.remove_heads(inner, HEADS), folder := tmp_path / "saved")
    assert type(hw.load(folder)) is transformers.BertModel
    assert_close(answers(by_library(type(original), folder)), answers(hw.remove_heads(original, HEADS)))
    (folder / "notes.txt").write_text("mine")
    hw.save(transformers.AutoModelForSequenceClassification.from_pretrained(source), folder)
    assert (folder / "notes.txt").exists()
    assert not [*folder.glob("modules.json"), *folder.glob("*sentence*"), *folder.glob("?_*")]


@pytest.mark.slow
def test_commands_run_the_pipeline_and_keep_it(data, tmp_path):
    original, out = embedder(tmp_path, ("cls", "max")), tmp_path / "out"
    source = published(original, tmp_path / "source")
    found = json.loads(command("score", source, "--data", data, "--method", "ablation", "--json"))
    expected = hw.score_heads(original, [original.preprocess(texts(40))], method="ablation")
    assert {name: row["score"] for name, row in found["heads"].items()} == pytest.approx(
        {head.name: score for head, score in expected.items()}, abs=1e-5
    )
    report = json.loads(command("prune", source, "--data", data, "--keep", 0.5, "--no-repair", "-o", out, "--json"))
    assert type(hw.load(out)) is transformers.BertModel  # as the source is
    for again in (by_library(type(original), out), hw.load(out, **WHOLE)):
        assert_close(answers(again), answers(zeroed(original, report["removed"])))
    assert json.loads(command("bench", out, "--data", data, "--rounds", 1, "--json"))["agreement"]
    command("view", out, "w9 w10", "-o", tmp_path / "page.html", "--no-roles")
    assert "w10" in (tmp_path / "page.html").read_text()


def test_a_head_that_the_checkpoint_lacks_is_never_run(tmp_path):
    original = embedder(tmp_path, stock=stock_folder(tmp_path / "stock", "roberta", "RobertaModel"))
    for folder in (published(original, tmp_path / "source"), tmp_path / "stock"):
        edit_config(folder, lambda config: config.update(architectures=["RobertaForMaskedLM"]))
    assert_close(answers(loading.load_served(tmp_path / "source")), answers(original))
    for open_ in (lambda: hw.load(tmp_path / "source"), lambda: loading.load_served(tmp_path / "stock")):
        with pytest.warns(UserWarning, match="no weights for the head of RobertaForMaskedLM"):
            assert type(open_()) is transformers.RobertaModel
    edit_config(tmp_path / "stock", lambda config: config.update(num_hidden_layers=3))
    with pytest.raises(ValueError, match="any result would be random"):
        loading.load_served(tmp_path / "stock")


def test_folders_with_no_list_of_modules(tmp_path):
    ranker = hw.remove_heads(reranker(tmp_path), HEADS)
    ranker.config.sbert_ce_default_activation_function = "torch.nn.modules.activation.Tanh"
    hw.save(ranker.transformers_model, tmp_path / "ranker", tokenizer=ranker.tokenizer)
    for again in (hw.load(tmp_path / "ranker", **WHOLE), loading.load_served(tmp_path / "ranker")):
        assert_close(answers(again), answers(ranker))

    bare = stock_folder(tmp_path / "bare")
    with pytest.raises(ValueError, match=r'no modules\.json .* library="transformers"'):
        hw.load(bare, **WHOLE)
    (tmp_path / "bare/1_Pooling").mkdir()
    (tmp_path / "bare/1_Pooling/config.json").write_text('{"word_embedding_dimension": 32, "pooling_mode": "cls"}')
    first = hw.load(bare)(**tiny_tokenizer()("w9 w10", return_tensors="pt")).last_hidden_state[0, 0]
    assert_close(hw.load(bare, **WHOLE).encode("w9 w10", convert_to_tensor=True), first.detach())


def test_an_encoder_of_t5_and_a_model_in_a_subfolder(tmp_path):
    original = embedder(tmp_path, "mean", stock=stock_folder(tmp_path / "stock", "t5", None))
    original[0].save_in_root = False
    model = hw.load(published(original, tmp_path / "source"), **WHOLE)
    assert_close(answers(model), answers(original))
    hw.save(hw.remove_heads(model, HEADS), tmp_path / "saved")
    assert_close(answers(hw.load(tmp_path / "saved")), answers(model))


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_pruned_encoder_of_t5_opens_in_its_library(precision, tmp_path):
    model = embedder(tmp_path, "mean", stock=stock_folder(tmp_path / "stock", "t5", "T5EncoderModel"))
    hw.save(hw.accelerate(hw.remove_heads(model, HEADS), precision=precision), tmp_path / "saved")
    opened = library.SentenceTransformer(str(tmp_path / "saved"), trust_remote_code=True, device="cpu")
    for each in (opened, hw.load(tmp_path / "saved"), loading.load_served(tmp_path / "saved")):
        assert_close(answers(each), answers(model))


def test_two_towers_save_as_the_refusal_says(tmp_path):
    towers = [list(embedder(tmp_path, pooling)) for pooling in ("cls", "mean")]
    model = library.SentenceTransformer(modules=[modules.Router.for_query_document(*towers)], device="cpu")
    hw.remove_heads(model, hw.list_heads(model)[::5])
    with pytest.raises(TypeError, match="own save"):
        hw.save(model, tmp_path / "ours")
    assert_close(answers(hw.load(published(model, tmp_path / "theirs"), **WHOLE)), answers(model))


def test_a_pipeline_is_never_measured_without_its_modules(tmp_path, monkeypatch):
    source = published(embedder(tmp_path), tmp_path / "source")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(ImportError, match=r"headwise\[sentence-transformers\]"):
        loading.load_served(source)


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ("{", "modules.json is damaged"),
        ('[{"type": 3}]', "modules.json is damaged"),
        ('[{"type": "sentence_transformers.models.Pooling", "path": "../stock"}]', "outside the model's folder"),
        ('[{"type": "mine.Module", "path": ""}]', "open the model in Python through its own library"),
    ],
)
def test_a_bad_list_of_modules_is_named(listed, message, tmp_path):
    folder = published(embedder(tmp_path), tmp_path / "source")
    (folder / "modules.json").write_text(listed)
    (folder / "mine.py").write_text("raise SystemExit")
    with pytest.raises(ValueError, match=message):
        hw.load(folder, **WHOLE)
    with pytest.raises(ValueError, match=message):
        loading.load_served(folder)
    assert type(hw.load(folder)) is transformers.BertModel


def test_an_unknown_library_is_refused(tmp_path):
    with pytest.raises(ValueError, match="library must be"):
        hw.load(tmp_path, library="sbert")


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_stock_loaders_name_a_cure_that_works(precision, tmp_path):
    model = hw.accelerate(hw.remove_heads(embedder(tmp_path), HEADS), precision=precision)
    hw.save(model, tmp_path / "ours")
    published(by_library(type(model), tmp_path / "ours"), tmp_path / "theirs")
    for folder in (str(tmp_path / "ours"), str(tmp_path / "theirs")):
        for open_ in (transformers.AutoModel.from_pretrained, library.SentenceTransformer):
            with pytest.raises(ValueError, match=r"headwise\.load, or pass trust_remote_code=True"):
                open_(folder, local_files_only=True)
            assert len(hw.list_heads(open_(folder, local_files_only=True, trust_remote_code=True))) == 5


def two_towers(folder, second):
    stock = stock_folder(folder / second, second, {"roberta": "RobertaModel", "t5": "T5EncoderModel"}[second])
    towers = [list(embedder(folder, "cls")), list(embedder(folder, "mean", stock=stock))]
    return library.SentenceTransformer(modules=[modules.Router.for_query_document(*towers)], device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda folder: two_towers(folder, "roberta"),
        lambda folder: two_towers(folder, "t5"),
        lambda folder: embedder(folder, "mean", stock=stock_folder(folder / "t5", "t5", "T5EncoderModel")),
    ],
    ids=["two families", "a tower of T5", "T5"],
)
def test_a_pruned_pipeline_reopens_from_its_own_save(make, tmp_path):
    model = make(tmp_path)
    for network in networks_of(model):  # the pipeline learns nothing of this
        hw.remove_heads(network, hw.list_heads(network)[1::3])
    first = published(model, tmp_path / "first")
    for number, opened in enumerate((by_library(type(model), first), hw.load(first, **WHOLE))):
        assert_close(answers(opened), answers(model))
        assert_close(answers(by_library(type(model), published(opened, tmp_path / str(number)))), answers(model))


def sparse_encoder(folder, legacy):
    parts = library.sparse_encoder.modules
    stock = stock_folder(folder / "stock", architecture="BertForMaskedLM")
    first = parts.MLMTransformer(stock) if legacy else modules.Transformer(stock, transformer_task="fill-mask")
    return library.SparseEncoder(modules=[first, parts.SpladePooling("sum")], device="cpu")


def multi_vector_encoder(folder, _):
    return library.MultiVectorEncoder(stock_folder(folder / "stock"), device="cpu", local_files_only=True)


@pytest.mark.parametrize(
    ("make", "precision"), [(sparse_encoder, "float32"), (sparse_encoder, "int8"), (multi_vector_encoder, "int8")]
)
def test_the_librarys_other_encoders_are_saved_whole(make, precision, tmp_path):
    def vectors(model):
        return torch.cat([row.to_dense().flatten() for row in model.encode_document(texts(3))])

    model = hw.accelerate(hw.remove_heads(make(tmp_path, precision == "int8").eval(), HEADS), precision=precision)
    hw.save(model, folder := tmp_path / "saved")
    for again in (hw.load(folder), by_library(type(model), folder)):
        assert list(map(type, [again, *again])) == list(map(type, [model, *model]))
        assert_close(vectors(again), vectors(model))
