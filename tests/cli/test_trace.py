import json

import pytest
import torch

import headwise as hw
from headwise.checkpoints.loading import load_pretrained
from tests.viewer.helpers import described

ROWS = [("a b c", "a d c", "e", "f"), ("g h", "i h", "j", "k"), ("l m n", "l m o", "p", "q")]


def flags(row):
    return [part for pair in zip(("--clean", "--corrupt", "--answer", "--against"), row, strict=False) for part in pair]


def effects(result):
    assert result[0] == 0, result[2]
    return {name: figures["effect"] for name, figures in json.loads(result[1])["heads"].items()}


@pytest.mark.parametrize(
    ("family", "architecture", "row", "place"),
    [
        ("gpt2", None, ROWS[0], (-1,)),
        ("bert", "BertForMaskedLM", ("a [MASK] c", "b [MASK] c", "e", "f"), (2,)),
        ("bert", None, ("a b", "a c", "label_1", "0"), ()),
        ("t5", None, ROWS[0], (0,)),
    ],
)
def test_the_effects_are_those_on_the_difference_of_logits(family, architecture, row, place, saved, run):
    model, tokenizer = load_pretrained(folder := saved(family, architecture))
    start = {"decoder_input_ids": torch.tensor([[model.config.decoder_start_token_id]])} if family == "t5" else {}
    clean, corrupt = ({**tokenizer(text, return_tensors="pt"), **start} for text in row[:2])
    right, wrong = tokenizer.convert_tokens_to_ids(row[2:]) if place else (1, 0)
    expected = hw.trace_heads(
        model, clean, corrupt, lambda out: out.logits[:, *place, right] - out.logits[:, *place, wrong]
    )
    assert effects(run("trace", folder, *flags(row), "--json")) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pairs.csv", "pairs.jsonl"])
def test_a_file_gives_the_mean_over_its_pairs_and_a_page(name, saved, run, tmp_path):
    folder, columns = saved("gpt2"), ("clean", "corrupt", "answer", "against")
    lines = (
        [",".join(row) for row in [columns, *ROWS]]
        if name.endswith("csv")
        else [json.dumps(dict(zip(columns, row, strict=True))) for row in ROWS]
    )
    (tmp_path / name).write_text("\r\n".join(lines), encoding="utf-8-sig")
    found = effects(run("trace", folder, "--data", tmp_path / name, "--json", "-o", tmp_path / "page.html"))
    singles = [effects(run("trace", folder, *flags(row), "--json")) for row in ROWS]
    assert found == pytest.approx({head: sum(each[head] for each in singles) / 3 for head in found}, abs=1e-5)
    assert described((tmp_path / "page.html").read_text())["scores"]["values"] == found


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("a b", "a c", "dog"), "is 3 tokens, 'd', '##o', '##g'"),
        (("a b", "a cd", "e"), "At position 2, clean has 'b' and corrupt has 'c' '##d'"),
        (("a b", "a b", "e"), "the same tokens"),
        (("a b", "a c", "☃"), "no token for"),
        (("a b", "a c", "e", "e"), "the same token"),
        (("a b", "a c"), "give --clean, --corrupt and --answer"),
    ],
)
def test_mistakes_are_named(row, message, saved, run):
    code, _, log = run("trace", saved("gpt2"), *flags(row))
    assert code == 1 and message in log


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("clean,answer\na b,c\n", "needs clean, corrupt and answer"),
        ("clean,corrupt,answer\na b,a c,d\na b,a c,\n", "line 3: clean, corrupt or answer is empty"),
        ("clean,corrupt,answer\na b,a c,d\na b,a c d,e\n", "line 3: the prompts do not line up"),
    ],
)
def test_a_files_mistakes_are_named(content, message, saved, run, tmp_path):
    (tmp_path / "pairs.csv").write_text(content)
    code, _, log = run("trace", saved("gpt2"), "--data", tmp_path / "pairs.csv")
    assert code == 1 and message in log


@pytest.mark.slow
def test_score_writes_a_page_too(saved, data, run, tmp_path):
    _, printed, _ = run("score", saved(), "--data", data, "--json", "-o", tmp_path / "page.html")
    scores = {name: figures["score"] for name, figures in json.loads(printed)["heads"].items()}
    assert described((tmp_path / "page.html").read_text())["scores"]["values"] == scores


@pytest.mark.pretrained
def test_an_answer_without_its_space_gets_one_and_a_note(run):
    row = [
        "When Anna and Tom went to the shop, Tom gave a bag to",
        "When Anna and Tom went to the shop, Anna gave a bag to",
    ]
    arguments = ["trace", "openai-community/gpt2", "--heads", "8.6", "--json"]
    bare = run(*arguments, *flags([*row, "Anna", "Tom"]))
    assert "leading space" in bare[2] and effects(bare) == effects(run(*arguments, *flags([*row, " Anna", " Tom"])))
    assert effects(bare) != effects(run(*arguments, *flags([*row, "Anna", "Tom"]), "--exact"))
