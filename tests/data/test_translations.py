import json

import pyarrow
import pyarrow.parquet
import pytest
import transformers

from headwise.data.batching import SOURCES
from headwise.data.examples import read_examples
from headwise.data.for_task import task_batches
from headwise.running.runner import Runner
from tests.data.samples import write
from tests.data.tokenizer import tokenizer_for
from tests.media import PREFIXES
from tests.tiny_models import tiny_model

PAIR = {"de": "der hund", "en": "the dog"}  # in the order that data sets of either direction have


def fed(path, model, tokenizer=None, **columns):
    """The text that the encoder reads, the reference, and the decoder's labels."""
    tokenizer = tokenizer or tokenizer_for([":"])
    [batch] = task_batches(model, tokenizer, read_examples(path, medium=None, **columns), limit=9, tokens=1)
    source = tokenizer.decode(batch["input_ids"][0], skip_special_tokens=True)
    assert batch[SOURCES][0].is_translation
    if "labels" in batch:
        assert tokenizer.decode(batch["labels"][0], skip_special_tokens=True) == batch[SOURCES][0].reference
    return source, batch[SOURCES][0].reference


@pytest.fixture(scope="module")
def t5():
    return tiny_model("t5", task_specific_params=PREFIXES)


@pytest.fixture
def lines(tmp_path):
    return write(tmp_path, "a.jsonl", json.dumps({"id": "7", "translation": PAIR}) + "\n")


def test_every_form_of_pairs_takes_the_models_direction_and_prefix(t5, lines, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"translation": PAIR}]), tmp_path / "a.parquet")
    for path in (
        lines,
        tmp_path / "a.parquet",
        write(tmp_path, "a.json", json.dumps([{"translation": {"fr": "le chien", **PAIR}}], indent=1)),
        write(tmp_path, "a.csv", "id,de,en\n1,der hund,the dog\n"),
        write(tmp_path, "a.tsv", "German\tEnglish\nder hund\tthe dog\n"),
        write(tmp_path, "b.csv", "en-US,de_DE\ntranslate English to German: the dog,der hund\n"),
    ):
        assert fed(path, t5) == ("translate english to german : the dog", "der hund")


def test_flags_choose_the_direction(t5, lines):
    for columns in ({"text": "de"}, {"label": "en"}, {"text": "de", "label": "en"}):
        assert fed(lines, t5, **columns) == ("translate german to english : der hund", "the dog")
    assert fed(lines, t5, label="none") == ("translate english to german : the dog", None)


def test_a_tokenizers_languages_decide_and_else_the_files_order(lines):
    model, tokenizer = tiny_model("bart"), tokenizer_for()
    assert fed(lines, model, tokenizer) == ("der hund", "the dog")
    tokenizer.source_lang, tokenizer.target_lang = "eng", "gmw"  # Marian's, into a group of languages
    assert fed(lines, model, tokenizer) == ("the dog", "der hund")


def test_a_multilingual_model_is_told_both_languages(lines):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"derhuntog"]
    codes = ["fra_Latn", "eng_Latn", "deu_Latn"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = transformers.NllbTokenizer(vocabulary, [], src_lang="fra_Latn", additional_special_tokens=codes)
    model, (_, english, german) = tiny_model("bart"), tokenizer.convert_tokens_to_ids(codes)
    [batch] = task_batches(model, tokenizer, read_examples(lines), limit=9, tokens=1)
    assert (batch["input_ids"][0, 0], batch["labels"][0, 0]) == (german, english)
    assert Runner(model).written(batch, 3)[0][1] == english and tokenizer.src_lang == "fra_Latn"


@pytest.mark.parametrize("content", ["hr,it,feedback\nyes,no,it was all very slow\n", "en,de,text\na b,c d,it was\n"])
def test_columns_that_only_look_like_languages(content, tmp_path):
    examples = read_examples(write(tmp_path, "a.csv", content))
    assert examples.first.text.startswith("it was") and not examples.languages
