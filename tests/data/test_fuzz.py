"""Seeded fuzzing. Set HEADWISE_FUZZ_ROUNDS for a longer run."""

import gzip
import io
import json
import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headwise.data.examples import read_examples
from headwise.data.treebank import read_treebank
from tests.data.samples import ROWS, TREEBANK, glue, json_lines, records, table, workbook, write

ROUNDS = int(os.environ.get("HEADWISE_FUZZ_ROUNDS", 200))
SPLINTERS = [
    *(bytes([byte]) for byte in b'"\t,;|\n\r\0 #{}[]:\\_-.019\x1a\x81\xe9\xff'),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"text", b"label", b"null", b"\\ud800", b"9" * 5000, b"```\n", "²".encode()),
]


def parquet():
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records()), out)
    return out.getvalue()


SEEDS = {
    "a.csv": table().encode(),
    "b.csv": table(header=None, delimiter=";").encode("utf-16"),
    "a.tsv": glue().encode(),
    "b.tsv": table(delimiter="\t").encode(),
    "a.txt": "\n".join(text for text, _ in ROWS).encode(),
    "a.jsonl": json_lines().encode(),
    "a.json": json.dumps([{"tokens": ["a", "b"], "tags": [0, 1]}] * 3, indent=1).encode(),
    "a.parquet": parquet(),
    "a.csv.gz": gzip.compress(table().encode(), mtime=0),
    "a.xlsx": workbook({"a": [("text", "label"), *ROWS]}),
    "a.conllu": TREEBANK.encode(),
}


def damaged(content, draw):
    for _ in range(draw.randint(1, 4)):
        start = draw.randrange(len(content) + 1)
        end = start + draw.choice([0, 0, 1, 1, 1, 5, 40, len(content)])
        splinter = draw.choice([draw.choice(SPLINTERS), draw.randbytes(end - start)[:8], b"", content[:start][-30:]])
        content = content[:start] + splinter + content[end:]
    return content


@pytest.mark.parametrize("name", SEEDS)
def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path, name):
    draw = random.Random(name)
    outcomes = set()
    for _ in range(ROUNDS):
        path = write(tmp_path, name, damaged(SEEDS[name], draw))
        asked = draw.choice([{}, {}, {"text": "1"}, {"text": "text", "label": "none"}])
        try:
            read = read_treebank(path) if name.endswith("conllu") else read_examples(path, **asked)
        except ValueError as error:
            assert type(error) is ValueError and str(error).startswith(str(path)), path.read_bytes()
            assert "\n" not in str(error) and len(str(error)) < 1500
            outcomes.add("refused")
        else:
            assert len(list(read)) == len(read) > 0
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("name", ["a.csv", "semicolons.csv", "a.tsv", "a.jsonl"])
def test_what_a_standard_writer_wrote_is_read_back(tmp_path, name):
    draw = random.Random(name)
    pieces = [*'"""\t\n,,;| é語🙂\\#', "word", "word", "two words"]
    if name == "a.tsv":  # a quoted cell with both a tab and a line break can be two rows of a GLUE file
        pieces.remove("\t")
    for _ in range(ROUNDS):
        texts = ["".join(draw.choices(pieces, k=draw.randint(1, 6))).strip() or "a" for _ in range(draw.randint(1, 5))]
        rows = [(text, str(draw.randrange(2))) for text in texts]
        delimiter = {"a.csv": ",", "semicolons.csv": ";", "a.tsv": "\t"}.get(name)
        content = table(rows, delimiter=delimiter) if delimiter else json_lines(records(rows))
        read = read_examples(write(tmp_path, name, content))
        assert [(example.text, example.label) for example in read] == rows, content


@pytest.mark.slow
def test_any_mix_of_layouts_gives_the_clean_result(tmp_path):
    draw = random.Random(0)
    titles = ["", "Reviews\n\n", "Source{0}survey\n", "Source: survey, wave 2\n", "Export{0}{0}\n"]
    for _ in range(ROUNDS):
        classes = draw.choice([["0", "1"], ["question", "statement"], ["review", "tweet", "message"]])
        rows = [(text, draw.choice(classes)) for text, _ in draw.choices(ROWS, k=draw.choice([1, 3, 60]))]
        names = [draw.choice(["text", "Sentence", "review"]), draw.choice(["Label", "class"]), "id", "notes"]
        order = draw.sample(range(width := draw.randint(2, 4)), width)
        cells = [names, *((*row, number, "") for number, row in enumerate(rows))]
        separator = draw.choice(",;\t|")
        content = table([[row[column] for column in order] for row in cells], None, delimiter=separator)
        content = (draw.choice(titles).format(separator) + content).replace("\n", draw.choice(["\n", "\r\n", "\n\n"]))
        read = read_examples(write(tmp_path, "a.csv", content.encode(draw.choice(["utf-8-sig", "utf-16", "cp1252"]))))
        assert [(example.text, example.label) for example in read] == rows, content
