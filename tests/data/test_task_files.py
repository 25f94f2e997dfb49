"""The files that tasks come in, and columns that only their contents tell apart."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headwise.data.batching import SOURCES
from headwise.data.examples import read_examples
from headwise.data.for_task import task_batches
from tests.data.samples import json_lines, table, write
from tests.data.tokenizer import tokenizer_for
from tests.tiny_models import tiny_model

HEADLINES = [
    "Storm closes the port",
    "Ferry returns to service today",
    "Harbour board elects a chair",
    "Fog lifts by noon",
]
CONLL = "-DOCSTART- -X- -X- O\n\nLisbon NNP B-NP B-LOC\nsleeps VBZ B-VP O\n\n"
CONLL += "# NN O O\nAna NNP B-NP B-PER\nSá NNP I-NP I-PER\n"
SQUAD = {
    "version": "1.1",
    "data": [
        {
            "title": "Tides",
            "paragraphs": [
                {
                    "context": "The tide turns at noon.",
                    "qas": [
                        {"id": "1", "question": "When?", "answers": [{"text": "at noon", "answer_start": 15}]},
                        {"id": "2", "question": "What turns?", "answers": [{"text": "The tide", "answer_start": 0}]},
                    ],
                }
            ],
        }
    ],
}


def read(folder, name, content, **options):
    return read_examples(write(folder, name, content), **options)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("headline,source\n", "{},Wire"),
        ("source,headline\n", "Wire,{}"),
        ("body,words\n", "{},12"),
        ("tokens,body\n", "7,{}"),
    ],
)
def test_the_prose_is_read_and_no_row_is_lost(header, row, tmp_path):
    examples = read(tmp_path, "news.csv", header + "\n".join(map(row.format, HEADLINES)))
    assert [example.text for example in examples] == HEADLINES
    assert any("Storm closes the port" in note for note in examples.notes(None))


@pytest.mark.parametrize(("row", "column"), [("{},1", "1"), ("0,{}", "2")])
def test_a_table_with_no_header_is_asked_about_and_keeps_its_first_row(row, column, tmp_path):
    content = "\n".join(map(row.format, HEADLINES))
    with pytest.raises(ValueError, match=r"does not look like a header.*--text 1"):
        read(tmp_path, "news.csv", content)
    assert [example.text for example in read(tmp_path, "news.csv", content, text=column)] == HEADLINES


def test_two_columns_that_fit_are_asked_about(tmp_path):
    content = "id,north,south\n" + "\n".join(f"1,{text},{text} again" for text in HEADLINES)
    with pytest.raises(ValueError, match=r"north.*south.*--text|--text.*north.*south"):
        read(tmp_path, "news.csv", content)
    assert read(tmp_path, "news.csv", content, text="south").first.text.endswith("again")


def test_a_short_row_of_a_table_named_txt_is_named(tmp_path):
    rows = [f"{text}\t1" for text in HEADLINES * 3]
    rows[5] = "No label here"
    with pytest.raises(ValueError, match=r"line 7.*fills 1 of 2"):
        read(tmp_path, "news.txt", "\n".join(["text\tlabel", *rows]))


@pytest.mark.parametrize(("name", "separator"), [("train.txt", " "), ("train.conll", "\t"), ("train.tsv", "\t")])
def test_conll_gives_sentences_with_their_tags(name, separator, tmp_path):
    found = [(example.text, example.label) for example in read(tmp_path, name, CONLL.replace(" ", separator))]
    assert found == [(("Lisbon", "sleeps"), ("B-LOC", "O")), (("#", "Ana", "Sá"), ("O", "B-PER", "I-PER"))]


@pytest.mark.parametrize("indent", [None, 2])
def test_squad_gives_questions_contexts_and_answers(indent, tmp_path):
    found = [
        (each.text, each.pair, each.gold[0]["text"])
        for each in read(tmp_path, "dev.json", json.dumps(SQUAD, indent=indent))
    ]
    assert found == [
        ("When?", "The tide turns at noon.", "at noon"),
        ("What turns?", "The tide turns at noon.", "The tide"),
    ]


def asked(tmp_path, name, content):
    model = tiny_model("bert", architecture="BertForQuestionAnswering")
    return task_batches(model, tokenizer_for(), read(tmp_path, name, content), limit=5, tokens=99)


@pytest.mark.parametrize("start", [27, "27", 27.0, " 27.0"])
@pytest.mark.parametrize("form", ["squad", "datasets", "csv", "parquet"])
def test_an_answer_starts_where_the_file_says(start, form, tmp_path):
    row = {"question": "Where?", "context": "Lisbon is far. She went to Lisbon."}
    flat = row | {"answer": "Lisbon", "answer_start": start}
    pq.write_table(pa.Table.from_pylist([flat]), stored := io.BytesIO())
    name, content = {
        "squad": ("a.json", json.dumps({"data": [row | {"answers": [{"text": "Lisbon", "answer_start": start}]}]})),
        "datasets": ("a.jsonl", json_lines([row | {"answers": {"text": ["Lisbon"], "answer_start": [start]}}])),
        "csv": ("a.csv", table([flat.values()], list(flat))),
        "parquet": ("a.parquet", stored.getvalue()),
    }[form]
    (batch,) = asked(tmp_path, name, content)
    assert batch[SOURCES][0].offsets[batch["start_positions"][0]][0] == 27


@pytest.mark.slow
def test_a_start_that_is_no_number_and_a_huge_context_are_refused(tmp_path):
    row = {"question": "Where?", "context": "In Lisbon.", "answers": [{"text": "Lisbon", "answer_start": "far"}]}
    with pytest.raises(ValueError, match=r"line 1: .* is not an answer"):
        asked(tmp_path, "a.jsonl", json_lines([row]))
    with pytest.raises(ValueError, match=r"line 1: the limit .* is 1,000,000 characters"):
        asked(tmp_path, "a.jsonl", json_lines([row | {"context": "In Lisbon. " * 5_000_000}]))


def test_a_chat_goes_through_the_template(tmp_path):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]
    examples, tokenizer = (
        read(tmp_path, "chats.jsonl", json_lines([{"messages": chat, "source": "web"}])),
        tokenizer_for(),
    )
    tokenizer.chat_template = "{% for turn in messages %}[CLS] {{ turn.role[0] }} {{ turn.content }} [SEP] {% endfor %}"
    (batch,) = task_batches(tiny_model("gpt2"), tokenizer, examples, limit=5, tokens=99)
    assert tokenizer.decode(batch["input_ids"][0]) == "[CLS] u hi [SEP] [CLS] a yes [SEP]"


def test_an_old_code_page_is_right_when_named_and_a_guess_is_shown(tmp_path):
    texts = ["Über die Brücke führt der Weg", "Das Café öffnet später"]
    content = "\n".join(["text", *texts]).encode("cp850")
    assert [example.text for example in read(tmp_path, "dos.csv", content, encoding="cp850")] == texts
    assert any("--encoding" in note for note in read(tmp_path, "dos.csv", content).notes(None))
    guessed = read(tmp_path, "western.csv", "text\nUn café noir".encode("cp1252"))
    assert guessed.first.text == "Un café noir" and any("--encoding" in note for note in guessed.notes(None))
