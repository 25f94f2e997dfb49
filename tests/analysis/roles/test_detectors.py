from collections import Counter

import pytest
import torch

import headwise as hw
from headwise import masks
from headwise.analysis.roles import probes, tallies
from headwise.data.treebank import read_treebank
from tests.analysis.roles.planted import FIRST_WORD, TOKENIZER, Planted, passages, treebank
from tests.data.samples import write

STOP, SEPARATOR, A, X, MORE_X = TOKENIZER.convert_tokens_to_ids([".", "[SEP]", "a", "x", "##x"])


def grouped(q, k, size):
    return (q >= FIRST_WORD) & (k >= FIRST_WORD) & ((q - FIRST_WORD) // size == (k - FIRST_WORD) // size) & (q != k)


RULES = {
    "previous": lambda q, k, i, j: j == i - 1,
    "next": lambda q, k, i, j: j == i + 1,
    "self": lambda q, k, i, j: j == i,
    "first": lambda q, k, i, j: j == 0,
    "delimiter": lambda q, k, i, j: (k == STOP) | (k == SEPARATOR),
    "duplicate": lambda q, k, i, j: (q == k) & (j < i),
    "induction": lambda q, k, i, j: (q == k.roll(1, -1)) & (j <= i) & (j > 0),
    "semantic": lambda q, k, i, j: grouped(q, k, 2),
    "topical": lambda q, k, i, j: grouped(q, k, 12),
    "dep:det": lambda q, k, i, j: (q == A) & (k == X),
    "gov:det": lambda q, k, i, j: ((q == X) | (q == MORE_X)) & (k == A),
    "local": lambda q, k, i, j: ((i - j).abs() <= 3) & ((i - j).abs() >= 2),
    "distant": lambda q, k, i, j: (i - j).abs() * 0.02,
}


def even(q, k, i, j):
    return j * 0


@pytest.fixture(scope="module")
def parsed(tmp_path_factory):
    return write(tmp_path_factory.mktemp("treebank"), "a.conllu", treebank())


@pytest.fixture(scope="module")
def found(parsed):
    return hw.find_roles(Planted(list(RULES.values())), passages(), tokenizer=TOKENIZER, treebank=parsed)


@pytest.mark.parametrize(("index", "role"), list(enumerate(RULES)))
def test_each_detector_finds_its_planted_head(found, index, role):
    head = f"0.{index}"
    assert found.labels[head][0] == role
    if role not in ("local", "distant"):
        # Two of a word's eleven fellows in its topic are in its own sentence, where they do not count.
        assert found.top(role, 1) == [(head, pytest.approx(9 / 11 if role == "topical" else 1, abs=1e-5))]
    # Synonyms share a topic here, but no other head may take the label.
    others = {other for other, labels in found.labels.items() if role in labels and other != head}
    assert others <= ({"0.7"} if role == "topical" else set())


def test_only_a_head_that_copies_from_far_back_is_a_retrieval_head():
    def nearby(q, k, i, j):
        return RULES["induction"](q, k, i, j) & (i - j < 100)

    roles = hw.find_roles(Planted([RULES["induction"], nearby]), passages(2), tokenizer=TOKENIZER)
    assert roles.labels["0.0"][:2] == ["induction", "retrieval"] and roles.heads["0.0"]["retrieval"] > 0.999
    assert roles.labels["0.1"][0] == "induction" and "retrieval" not in roles.labels["0.1"]


@pytest.mark.parametrize("mask", [None, masks.causal(), masks.window(3, 3)], ids=repr)
def test_an_even_model_scores_its_baselines_and_has_no_labels(parsed, mask):
    roles = hw.find_roles(Planted([even], mask), tokenizer=TOKENIZER, treebank=parsed, limit=4)
    assert roles.labels == {"0.0": []}
    assert len(roles.heads["0.0"]) == 16
    for role, score in roles.heads["0.0"].items():
        assert ":" in role or score == pytest.approx(roles.baselines["0.0"][role], rel=1e-5)


def test_a_head_that_goes_by_distance_is_neither_semantic_nor_topical():
    rules = [lambda q, k, i, j: -0.02 * (i - j).abs(), lambda q, k, i, j: j == i - 2, lambda q, k, i, j: j == i - 33]
    roles = hw.find_roles(Planted(rules), passages(32), tokenizer=TOKENIZER)
    for head, labels in roles.labels.items():
        assert not {"semantic", "topical", "induction", "retrieval", "duplicate"} & set(labels)
        for role in ("semantic", "topical"):
            assert roles.heads[head][role] == pytest.approx(roles.baselines[head][role], rel=0.005)


@pytest.mark.parametrize(("texts", "labels"), [(4, []), (60, ["previous"])])
def test_a_few_long_texts_are_not_taken_for_many_independent_queries(texts, labels):
    model = Planted([lambda q, k, i, j: (j == i - 1) & (q == A)])
    batches = [torch.full((1, 100), token) for token in [A, X] * (texts // 2)]
    roles = hw.find_roles(model, batches)
    assert roles.heads["0.0"]["previous"] == pytest.approx(0.505, abs=1e-3) and roles.labels["0.0"] == labels


def test_a_relation_that_fills_a_few_sentences_earns_no_label(tmp_path):
    def sentence(repeats):
        rows = [("x", 0, "root"), *[("a", 1, "det")] * repeats]
        return "".join(f"{n}\t{w}\t_\t_\t_\t_\t{g}\t{r}\t_\t_\n" for n, (w, g, r) in enumerate(rows, 1)) + "\n"

    def labels(sentences, repeats):
        (tmp_path / "a.conllu").write_text(sentence(repeats) * sentences)
        return hw.find_roles(Planted([RULES["dep:det"]]), tokenizer=TOKENIZER, treebank=tmp_path / "a.conllu").labels

    assert "dep:det" not in labels(2, 50)["0.0"] and "dep:det" in labels(20, 5)["0.0"]


def test_the_syntactic_baseline_is_the_best_fixed_offset(found, parsed):
    arcs = [(place, word) for sentence in read_treebank(parsed) for place, word in enumerate(sentence)]
    offsets = Counter(word.governor - place for place, word in arcs if word.relation == "det")
    facts = found.relations["det"]
    assert facts["count"] == 60
    assert offsets[facts["offset"]] == max(offsets.values())
    assert found.baselines["0.0"]["dep:det"] == facts["baseline"] == max(offsets.values()) / 60
    # "a" is one token, so the head that attends to the next token picks the next word. After the last word comes
    # [SEP], and what is left is spread evenly over the tokens, which gives "zzz" the most.
    assert found.heads["0.1"]["dep:det"] == offsets[1] / 60 > 0


def test_figures_do_not_depend_on_how_many_rows_are_computed_at_once(monkeypatch):
    model = Planted(list(RULES.values()))
    whole = hw.find_roles(model, passages(2), tokenizer=TOKENIZER, max_length=40)
    monkeypatch.setattr(tallies, "_WEIGHTS_AT_ONCE", 5000)
    monkeypatch.setattr(probes, "_WORDS_AT_ONCE", 5)
    parts = hw.find_roles(model, passages(2), tokenizer=TOKENIZER, max_length=40)
    for head in whole.heads:
        assert parts.heads[head] == pytest.approx(whole.heads[head], abs=1e-6)
        assert parts.baselines[head] == pytest.approx(whole.baselines[head], abs=1e-6)


def test_weights_that_are_not_numbers_are_refused():
    with pytest.raises(ValueError, match=r"head 0\.0 has weights that are not numbers"):
        hw.find_roles(Planted([lambda q, k, i, j: j * torch.nan]))
