import csv
import json
import subprocess
import sys
import tracemalloc
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xopen import xopen

from headwise.data.examples import read_examples, spread
from headwise.data.labels import LabelIds
from headwise.data.samples import PASSAGES
from headwise.data.tables import _start
from headwise.data.text import TextFile
from headwise.data.treebank import read_treebank
from tests.data.samples import ROWS, TREEBANK, glue, json_lines, records, table, workbook, write

CLEAN = {"a.csv": table(), "a.tsv": glue(), "a.jsonl": json_lines(), "a.json": json.dumps(records(), indent=1)}
SAVED_AS = {
    "utf-8": lambda text: text.encode(),
    "marked utf-8": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "marked big-endian utf-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "unmarked utf-16": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
}
TABLES = {
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "commas.tsv": table(),
    "pipes.csv": table(delimiter="|"),
    "pandas.tsv": table(delimiter="\t"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "all-quoted.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "title.csv": "Reviews, spring batch\nExported by,someone\n,\n" + table(),
    "title-with-names.csv": "Text, label and source of each review\n" + table(),
    "source-line.csv": "Source,survey\n" + table(header=("Comment", "Sentiment")),
    "narrow-title.csv": "Source,survey\nDate,today\n" + table([(7, *row) for row in ROWS], ("id", "text", "label")),
    "title.tsv": "Sentences\n\n" + glue(),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "case.CSV": table(header=(" TEXT ", "Label")),
    "reordered.csv": table([(label, 7, text) for text, label in ROWS], ("label", "", "Sentence")),
    "trailing.csv": table().replace("\n", ",,\n"),
    "empty-rows.csv": table().replace("\n", "\n,\n"),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:], ("Text", "Label")),
    "unfamiliar.csv": table(header=("what_they_wrote", "class")),
    "spreadsheet.txt": glue(),
    "fenced.csv": f"```csv\n{table()}```\n",
    "fenced.jsonl": f"```json\n{json_lines()}```\n",
    "lines.json": json_lines(),
    "one-line.json": json.dumps(records()),
    "columns.json": json.dumps({"text": [text for text, _ in ROWS], "label": [int(label) for _, label in ROWS]}),
    "last-comma.json": json.dumps(records(), indent=1).replace("}\n]", "},\n]"),
    "by-hand.json": '{"about": {"year": 2024},\n "data": ' + json.dumps(records(), indent=1) + "}",
    "jq.json": "".join(json.dumps(record, indent=2) + "\n" for record in records()),
    "commas.jsonl": json_lines().replace("\n", ",\n"),
    "totals.csv": table([*ROWS, ("Total", 2), ("Average:", "0.4")]),
    "no-suffix": json_lines(),
    "key-case.jsonl": json_lines().replace('"text"', '"Text"', 2),
    "floats.jsonl": json_lines([{**record, "label": float(record["label"])} for record in records()]),
}


def pairs(path, **columns):
    return [(example.text, example.label) for example in read_examples(path, **columns)]


@pytest.mark.parametrize("saved", SAVED_AS)
def test_encodings_and_line_ends_give_the_clean_result(tmp_path, saved):
    for name, content in CLEAN.items():
        assert pairs(write(tmp_path, name, SAVED_AS[saved](content))) == ROWS
    lines = "".join(f"{text}\n" for text, _ in ROWS)
    assert pairs(write(tmp_path, "a.txt", SAVED_AS[saved](lines))) == [(text, None) for text, _ in ROWS]
    sentences = read_treebank(write(tmp_path, "a.conllu", SAVED_AS[saved](TREEBANK)))
    assert [[word[1:] for word in sentence] for sentence in sentences] == [
        [
            *[("The", 1, "det"), ("café", 4, "nsubj"), ("did", 4, "aux")],
            *[("n't", 4, "advmod"), ("open", -1, "root"), (".", 4, "punct")],
        ],
        [
            ("Cats", 1, "nsubj:pass"),
            ("purr", -1, "root"),
            ("#", 3, "punct"),
            ("10 000", 1, "conj"),
            ("too", 3, "orphan"),
        ],
    ]


@pytest.mark.parametrize("name", TABLES)
def test_layouts_give_the_clean_result(tmp_path, name):
    assert pairs(write(tmp_path, name, TABLES[name])) == ROWS


@pytest.mark.parametrize(
    "texts",
    [
        ['"it opens here', "goes on", 'and closes here"', "plain"],
        ['"wholly quoted"', "plain"],
        ['"well, wholly quoted"', "plain"],
        ['" never closed', "plain"],
        ['""', 'a 5" nail'],
    ],
)
def test_quotes_in_a_glue_file_are_text(tmp_path, texts):
    rows = [(text, "1") for text in texts]
    assert pairs(write(tmp_path, "a.tsv", glue(rows))) == rows


@pytest.mark.parametrize("delimiter", ",\t")
def test_quoted_cells_may_hold_separators_and_lines(tmp_path, delimiter):
    rows = [("two\nlines", "1"), ("a\ttab, and a comma", "0"), ("x" * 200_000, "1")]
    path = write(tmp_path, "a.csv", table(rows, delimiter=delimiter))
    assert pairs(path) == rows
    assert [example.line for example in read_examples(path)] == [2, 4, 5]


def test_doubled_quotes_settle_a_file_that_could_be_read_both_ways(tmp_path):
    rows = [('" \tone\ntwo', "1")]
    assert pairs(write(tmp_path, "a.tsv", table(rows, delimiter="\t"))) == rows


def test_excel_quotes_tab_separated_cells_that_hold_commas(tmp_path):
    path = write(tmp_path, "a.txt", glue([('"yes, good"', "1"), ("dull", "0"), ('"no, bad"', "0")]))
    assert pairs(path) == [("yes, good", "1"), ("dull", "0"), ("no, bad", "0")]


@pytest.mark.parametrize(
    ("header", "asked", "chosen"),
    [
        ("idx,premise,hypothesis,label", {}, ("premise", "hypothesis", "label")),
        ("sentence2,Sentence 1,label1,gold_label", {}, ("Sentence 1", "sentence2", "gold_label")),
        ("Quality,#1 ID,#1 String,#2 String", {}, ("#1 String", "#2 String", "Quality")),
        ("id,article,highlights,url", {}, ("article", None, "highlights")),
        ("source,text,label,label_text", {}, ("text", None, "label")),
        ("idx,premise,hypothesis,label", {"pair": "none", "label": "none"}, ("premise", None, None)),
        ("a,B,c,d", {"text": "b", "pair": "d", "label": "a"}, ("B", "d", "a")),
    ],
)
def test_columns_are_found_or_taken(tmp_path, header, asked, chosen):
    assert read_examples(write(tmp_path, "a.csv", f"{header}\n1,2,3,4\n"), **asked).columns == chosen


def test_columns_go_by_number_where_there_is_no_header(tmp_path):
    for content in (table(header=None), table()):
        assert pairs(write(tmp_path, "a.csv", content), text="1", label="2") == ROWS


def test_a_label_that_is_a_columns_usual_name_does_not_start_the_table(tmp_path):
    rows = [("we left at noon", "statement"), ("who won", "question"), ("is it far", "question"), ("why", "question")]
    rows += [("it was very late", "statement")] * 3
    assert pairs(write(tmp_path, "a.csv", table(rows, ("line", "class")))) == rows


@pytest.mark.parametrize(
    ("title", "header", "rows"),
    [
        ("", ("", "text"), [("0", "fine"), ("1", "words"), ("2", "dull")]),
        ("", ("id", "comment"), [("", "fine"), ("", "words"), ("", "dull")]),
        ("Export\n", ("class", "text"), [("review", "fine"), ("tweet", "dull"), ("message", "label")]),
        ("", ("id", "review"), [("0", "First:\ntext\nsecond\nthird\nfourth\nfifth"), ("1", "dull")]),
    ],
)
def test_a_row_that_holds_a_columns_usual_name_is_still_a_row(tmp_path, title, header, rows):
    examples = read_examples(write(tmp_path, "a.csv", title + table(rows, header)))
    assert [example.text for example in examples] == [text for _, text in rows]


@pytest.mark.parametrize("text", ["«\xa0Un café\xa0»", "Er sagte „Gruß“", "“Touché…”"])
def test_windows_1252_that_holds_valid_utf8_by_accident(tmp_path, text):
    assert pairs(write(tmp_path, "a.txt", text.encode("cp1252"))) == [(text, None)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Večer přijela řada dětí z města.", "cp1250"),
        ("Вечером приехали дети из города.", "cp1251"),
        ("Très bon séjour à cet hôtel.", "cp1252"),
        ("Το βράδυ ήρθαν τα παιδιά από την πόλη.", "cp1253"),  # noqa: RUF001
        ("בערב הגיעו הילדים מהעיר", "cp1255"),
        ("وصل الأطفال من المدينة في المساء", "cp1256"),
        ("夕方、子供たちが町から来ました。", "cp932"),
        ("저녁에 아이들이 도시에서 왔습니다.", "cp949"),
    ],
)
@pytest.mark.parametrize("english", [0, 30])
def test_a_code_page_is_found_and_shown_with_a_word(tmp_path, text, encoding, english):
    lines = [*PASSAGES * english, *[text] * (3 if english else 1)]
    examples = read_examples(write(tmp_path, "a.txt", "\n".join(lines).encode(encoding)))
    assert [example.text for example in examples] == lines
    word = next(word for word in text.split() if not word.isascii())
    assert f"was read as {encoding}, which gives {word!r}" in examples.notes(None)[-1]


@pytest.mark.parametrize("word", ["naïve", "Señor", "déjà", "½", "£5"])
def test_one_western_word_in_an_english_file(tmp_path, word):
    lines = [*PASSAGES, f"It was {word} there."]
    assert pairs(write(tmp_path, "a.txt", "\n".join(lines).encode("cp1252")))[-1][0] == lines[-1]


@pytest.mark.parametrize("before", [4095, 16383, 300_000])
@pytest.mark.parametrize("rest", ["é", "語" * 9000])
def test_utf8_is_found_wherever_it_starts_in_a_long_line(tmp_path, before, rest):
    assert pairs(write(tmp_path, "a.txt", "a" * before + rest)) == [("a" * before + rest, None)]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_files(tmp_path, suffix):
    for name, content in (CLEAN | {"a.conllu": TREEBANK}).items():
        with xopen(path := tmp_path / f"{name}.{suffix}", "wt", encoding="cp1252", threads=0) as file:
            file.write(content)
        assert len(read_treebank(path)) == 2 if name == "a.conllu" else pairs(path) == ROWS
    whole = (tmp_path / f"a.csv.{suffix}").read_bytes()
    assert pairs(write(tmp_path, "renamed.csv", whole)) == ROWS
    with pytest.raises(ValueError, match="is damaged"):
        read_examples(write(tmp_path, f"cut.csv.{suffix}", whole[:-12]))


def test_a_workbook_gives_its_table_of_texts(tmp_path):
    rows = [(None, text, int(label), date(2024, 1, 2)) for text, label in [*ROWS, ('two\n"lines",\tone cell', "1")]]
    rows[1] += ("a note beside the table",)
    sheets = {"hidden": [["text"], ["no"]], "empty": [], "notes": [["Read me"], ["Made in spring"]]}
    sheets["reviews"] = [[], ["Reviews"], [], [None, "Text", "Label", "When"], *rows, [None, "Total", 3]]
    examples = read_examples(write(tmp_path, "a.xlsx", workbook(sheets)))
    assert [example[:4] for example in examples] == [(5 + n, row[1], None, str(row[2])) for n, row in enumerate(rows)]
    assert "only the sheet 'reviews' was read" in examples.notes(None)
    one_column = workbook({"empty": [], "texts": [[text] for text, _ in ROWS]})
    assert pairs(write(tmp_path, "no-suffix", one_column)) == [(text, None) for text, _ in ROWS]
    with pytest.raises(ValueError, match="is empty"):
        read_examples(write(tmp_path, "b.xlsx", workbook({"empty": []})))


@pytest.mark.parametrize(
    ("fields", "texts"),
    [
        ({"text": ["one", "two"]}, ["one", "two"]),
        ({"version": 2, "sentence": ["one more", "two"]}, ["one more", "two"]),
        ({"tokens": [["a", "b"], ["c"]], "tags": [[0, 1], [0]]}, [("a", "b"), ("c",)]),
        ({"tokens": ["a", "b"], "tags": [0, 1]}, [("a", "b")]),
        ({"about": "what people wrote to us", "text": ["one", "two"]}, ["one", "two"]),
        ({"data": [{"text": "one"}, {"text": "two"}]}, ["one", "two"]),
        ({"remark": "a fine film indeed", "topics": ["a", "b"]}, ["a fine film indeed"]),
        ({"text": "one", "topics": ["a", "b"]}, ["one"]),
    ],
)
def test_one_object_is_columns_or_one_example(tmp_path, fields, texts):
    for indent in (None, 2):
        assert [text for text, _ in pairs(write(tmp_path, "a.json", json.dumps(fields, indent=indent)))] == texts


@pytest.mark.parametrize("title", ["Source,Monthly export of remarks", "Source,survey", "Exported by,Ana"])
@pytest.mark.parametrize("text", [None, "2"])
def test_a_title_as_wide_as_its_table(tmp_path, title, text):
    content = f"{title}\n" + table([(number, row[0]) for number, row in enumerate(ROWS)], ("id", "remark"))
    assert pairs(write(tmp_path, "a.csv", content), text=text) == [(row[0], None) for row in ROWS]


def test_a_total_is_left_out_only_under_the_table(tmp_path):
    content = "text,count\nfine film,12\ntotal,1\ndull film,7\nTotal,20\n"
    examples = read_examples(write(tmp_path, "a.csv", content))
    assert ([example.text for example in examples], examples.skipped) == (["fine film", "total", "dull film"], 1)
    assert pairs(write(tmp_path, "a.csv", "text,label\nfine,1\nmean,0\n")) == [("fine", "1"), ("mean", "0")]
    assert pairs(write(tmp_path, "a.csv", "text,label\nfine,5\nAverage,3\n")) == [("fine", "5"), ("Average", "3")]


@pytest.mark.slow
def test_a_very_wide_table_is_read_or_names_the_limit(tmp_path):
    def wide(name):
        header = [f"{name}{number}" for number in range(19_998)]
        return write(
            tmp_path, "a.csv", table([[0.25] * len(header) + [*row] for row in ROWS], [*header, "text", "label"])
        )

    assert pairs(wide("feature_")) == ROWS
    with pytest.raises(ValueError, match="line 1: a header's limit is 1,048,576 characters"):
        read_examples(wide("f" * 60))


def test_a_trailing_comma_names_its_line(tmp_path):
    lines = json.dumps({"data": records() * 5}, indent=2).split("\n")
    lines[48] += ","
    with pytest.raises(ValueError, match="line 50: this is not JSON"):
        read_examples(write(tmp_path, "a.json", "\n" + "\n".join(lines)))


@pytest.mark.parametrize(("module", "indent"), [("text", None), ("records", 1)])
def test_what_must_be_held_whole_has_a_limit(tmp_path, monkeypatch, module, indent):
    monkeypatch.setattr(f"headwise.data.{module}.LONGEST_HELD", 100)
    with pytest.raises(ValueError, match=r"limit (is|of) 100 characters"):
        read_examples(write(tmp_path, "a.json", json.dumps(records(), indent=indent)))


def test_prose_that_starts_like_a_header_is_still_prose(tmp_path):
    lines = ["Words, words, words", "What is the matter?", "Between who?"]
    assert pairs(write(tmp_path, "a.txt", "\n".join(lines))) == [(line, None) for line in lines]


def test_rows_without_text_are_counted(tmp_path):
    examples = read_examples(write(tmp_path, "a.csv", table([*ROWS, ("", "1")])))
    assert (len(examples), examples.skipped) == (5, 1)
    assert examples.notes(2, with_label=True) == [
        "read a.csv with --text 'text' --label 'label'",
        "the first example, at line 2: 'The café was warm, and the soup was good.' | '1'",
        "rows skipped because they have no text, or are totals: 1",
        "using 2 of 5 examples, spread through the file",
    ]


def test_a_list_of_blank_words_is_no_text(tmp_path):
    examples = read_examples(write(tmp_path, "a.jsonl", json_lines([{"tokens": ["a"]}, {"tokens": [" ", None]}])))
    assert (len(examples), examples.skipped) == (1, 1)


def test_a_test_set_has_no_labels(tmp_path):
    assert not read_examples(write(tmp_path, "a.csv", "text,label\na,-1\nb,-1\n")).has_labels


def test_parquet(tmp_path):
    features = {"info": {"features": {"label": {"names": ["bad", "good"]}}}}
    path = tmp_path / "part-0"
    pq.write_table(pa.Table.from_pylist(records(), metadata={"huggingface": json.dumps(features)}), path)
    assert pairs(path) == ROWS
    assert read_examples(path).label_names == ("bad", "good")
    with pytest.raises(ValueError, match="damaged or is not Parquet"):
        read_examples(write(tmp_path, "cut.parquet", path.read_bytes()[:-20]))


@pytest.mark.parametrize("time", [pa.array([1], pa.timestamp("ns")), pa.array([2**60], pa.timestamp("us"))])
def test_a_parquet_column_that_python_cannot_hold_matters_only_if_used(tmp_path, time):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": ["fine"], "label": [Decimal(1)], "time": time}), path)
    assert pairs(path) == [("fine", "1")]
    with pytest.raises(ValueError, match=r"row 1: 'time' holds .* which is not text"):
        read_examples(path, label="time")


def test_parquet_columns_of_one_name(tmp_path):
    pq.write_table(pa.table([["a"], ["b"]], names=["text", "text"]), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="the key 'text' has two values"):
        read_examples(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nfine,1\nwell, not fine,0\n", "line 3: 3 cells for 2 columns: quote"),
        ("a.csv", 'text,label\nfine,1\n"never closed,0\nmore,1\n', "line 3: a quote does not close"),
        ("a.tsv", glue() + "cut sho", "line 7: 'cut sho' fills 1 of 2 columns"),
        ("a.csv", "text,sentence\na,b\n", "line 1: the text could be in any of .* --text"),
        ("a.csv", "text,text\na,b\n", "line 1: several columns are named 'text'"),
        ("a.csv", "label\n1\n0\n", "line 1: cannot tell which column holds the text"),
        ("a.csv", "left,right\na,b\n", "line 1: cannot tell which column holds the text"),
        ("a.csv", table(header=None), "line 1: .* does not look like a header: .* --text 1"),
        ("a.csv", "great,good\nbad all the way through,bad\nfun for all ages,good\n", "line 1: .* like a header"),
        ("a.json", '{"text": ["a fine film", "too long"], "label": [1]}', "lists of different lengths"),
        ("a.json", '[\n{"text": "a"},\n{"body": "b"}]', "item 2: there is no 'text'"),
        ("a.txt", glue().partition("\n")[2], "line 1: .* does not look like a header"),
        ("a.csv", "premise,hypothesis\na,b\nc,\n", "line 3: 'hypothesis' is empty"),
        ("a.csv", "text,label\n", "has no text in its column 'text'"),
        ("a.csv", "", "is empty"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "line 2: this is not JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"', "line 3: this is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: there is no 'text'"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "line 1: the key 'text' has two values"),
        ("a.jsonl", '{"text": {"en": "a"}}\n', "line 1: 'text' holds .* which is not text"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: 'text' holds .* which is not text"),
        ("a.json", '[{"text": "a"},\n{"text": "b"},', "line 2: this is not JSON"),
        ("a.jsonl", '{"text": "a"}\n7\n', "line 2: 7 is not an example"),
        pytest.param("a.json", '{"text":' + "[" * 100_000, "line 1: .*recursion", id="deep"),
        pytest.param("a.txt", "café\n".encode() * 5000 + b"caf\xe9\n", "line 5001: .* not all UTF-8", id="joined"),
        ("a.pdf", b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n", "line 1: this is binary data"),
        ("a.txt", "one\ntwo\n".encode("utf-16")[:-1], "line 2: the file is not all UTF-16"),
        ("a.txt", "one line of text\n" * 9 + "a\0b\n", "line 10: this is binary data"),
        ("a.xlsx", b"PK\x03\x04", "cannot be read as a workbook .* unpack it"),
        ("a.conllu", "1", "is a treebank"),
    ],
)
def test_mistakes_name_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_examples(write(tmp_path, name, content))


def test_wrong_paths_and_columns(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        read_examples(tmp_path / "missing.csv")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        read_examples(tmp_path)
    with pytest.raises(ValueError, match="no column 'body': give --text one of 'text', 'label'"):
        read_examples(write(tmp_path, "a.csv", table()), text="body")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\tdet\t_\t_", "\tdet", "line 2: CoNLL-U has 10 columns"),
        ("\t2\tdet", "\t9\tdet", "line 2: the head is 9"),
        ("\t2\tdet", "\t1\tdet", "line 2: the head is 1"),
        ("\t2\tdet", "\ttwo\tdet", "line 2: the head .* got 'two'"),
        ("\t2\tdet", "\t2\t_", "line 2: the relation"),
        ("2\tcafé", "3\tcafé", "line 3: expected word 2"),
        (TREEBANK, "1\ta\t_\t_\t_\t_\t_\t_\t_\t_\n", "has no dependencies"),
    ],
)
def test_treebank_mistakes(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        read_treebank(write(tmp_path, "a.conllu", TREEBANK.replace(old, new)))


def test_labels_are_ids_or_names():
    ids = LabelIds({"NEGATIVE": 0, "very_positive": 1})
    assert {ids(label) for label in ("1", "1.0", "1,00", "1E+00", "\uff11", "Very Positive", "TRUE")} == {1}
    assert {ids(label) for label in ("0", "negative", "false")} == {0}
    for label in ("2", "-1", "0.5", "1.000", "n/a", "inf", "neg"):
        with pytest.raises(ValueError, match="use 0 or NEGATIVE, 1 or very_positive"):
            ids(label)


def test_classes_named_by_numerals_are_not_taken_for_ids():
    ids = LabelIds({"1": 0, "2": 1, "-1": 2})
    assert [ids(label) for label in ("1", "2.0", "-1")] == [0, 1, 2]
    with pytest.raises(ValueError, match="no class '0'"):
        ids("0")


def test_a_files_own_names_decide_what_its_ids_mean():
    model = {"contradiction": 0, "neutral": 1, "entailment": 2}
    assert LabelIds(model, ["entailment", "neutral", "contradiction"])("0") == 2
    assert LabelIds(model, ["a", "b", "c"])("0") == 0


def test_a_limit_takes_every_kind_from_sorted_and_alternating_files():
    chosen = list(spread(range(1000), 1000, 100))
    assert [place // 10 for place in chosen] == list(range(100))
    assert 35 < sum(place % 2 for place in chosen) < 65
    assert list(spread(range(10), 10, 5, jitter=False)) == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.txt"])
def test_a_big_file_is_not_held(tmp_path, name):
    rows = [("word " * 400, "1")] * 2000
    writers = {"a.csv": table, "a.tsv": glue, "a.jsonl": lambda rows: json_lines(records(rows))}
    writers |= {"a.txt": lambda rows: table(rows, None)}
    path = write(tmp_path, name, writers[name](rows))
    read_examples(path)  # the first reading loads the library that finds encodings
    tracemalloc.start()
    try:
        assert len(read_examples(path)) == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()


def test_only_a_few_long_lines_are_searched_for_a_header(tmp_path):
    file = TextFile(write(tmp_path, "a.txt", ("words, " * 200_000 + "\n") * 20))
    assert len(_start(file)) == 4


@pytest.mark.slow
def test_a_bad_file_is_reported_before_torch_loads(tmp_path):
    path = write(tmp_path, "a.csv", "text,label\na,b,c\n")
    command = [sys.executable, "-X", "importtime", "-m", "headwise", "roles", "any", "--data", str(path)]
    done = subprocess.run(command, capture_output=True, text=True)
    said = [line for line in done.stderr.splitlines() if not line.startswith("import time:")]
    assert (done.returncode, done.stdout) == (1, "")
    assert said == [f"headwise: {path}, line 2: 3 cells for 2 columns: quote cells that hold ','"]
    assert "torch" not in done.stderr.split()


def test_a_long_cell_is_read_and_csvs_own_limit_stays(tmp_path):
    limit, text = csv.field_size_limit(), "word " * 40_000 + "end"
    (file := tmp_path / "long.csv").write_text(f"text,label\n{text},1\nA short one.,0\n")
    assert next(iter(read_examples(file))).text == text
    assert csv.field_size_limit() == limit < len(text)
