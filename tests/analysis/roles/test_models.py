import json

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import headwise as hw
from headwise.cli import app
from headwise.data.treebank import read_treebank
from tests.data.samples import TREEBANK, table, write
from tests.data.tokenizer import tokenizer_for
from tests.tiny_models import FAMILIES, SEQ2SEQ, tiny_inputs, tiny_model

TOKENIZER = tokenizer_for()
TEXTS = ["cats chase mice. owls hunt them, too.", "rain fell. wind blew hard. snow came."]
POSITIONAL = {"previous", "next", "self", "first", "entropy", "distance"}
ALL = POSITIONAL | {"delimiter", "duplicate", "induction", "semantic", "topical"}


def eager_maps(family, **inputs):
    output = tiny_model(family, attn_implementation="eager")(**inputs, output_attentions=True)
    return [weights.detach().double() for weights in output.attentions]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family):
    model = tiny_model(family)
    reads_text = model.main_input_name == "input_ids"
    roles = hw.find_roles(model, TEXTS if reads_text else [tiny_inputs(family)], tokenizer=TOKENIZER, max_length=64)
    assert list(roles.heads) == [head.name for head in hw.list_heads(model)]
    for head, figures in roles.heads.items():
        expected = ALL if reads_text else POSITIONAL
        assert set(figures) == (expected & {"first", "delimiter", "entropy"} if "cross" in head else expected)
        assert set(roles.baselines[head]) == set(figures)
    assert ("cross.0.0" in roles.heads) == (family in SEQ2SEQ)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_positional_figures_match_the_formula_on_padded_batches(family):
    inputs = tiny_inputs(family)
    roles = hw.find_roles(tiny_model(family), [inputs])
    for layer, weights in enumerate(eager_maps(family, **inputs)):
        maps = [part[:, keep][:, :, keep] for part, keep in zip(weights, inputs["attention_mask"].bool(), strict=True)]
        gaps = [(torch.arange(part.shape[1])[:, None] - torch.arange(part.shape[1])).abs() for part in maps]
        expected = {
            "previous": [part.diagonal(-1, 1, 2) for part in maps],
            "next": [part.diagonal(1, 1, 2) for part in maps],
            "self": [part.diagonal(0, 1, 2) for part in maps],
            "first": [part[:, 1:, 0] for part in maps],
            "entropy": [torch.special.entr(part).sum(-1) for part in maps],
            "distance": [(part * gap).sum(-1) for part, gap in zip(maps, gaps, strict=True)],
        }
        for role, parts in expected.items():
            scores = [roles.heads[f"{layer}.{head}"][role] for head in range(weights.shape[1])]
            assert scores == pytest.approx(torch.cat(parts, 1).mean(1).tolist(), abs=1e-5)


def test_syntax_sums_over_the_targets_pieces_and_averages_over_the_sources(tmp_path):
    path = write(tmp_path, "a.conllu", TREEBANK)
    roles = hw.find_roles(tiny_model("bert"), TEXTS, tokenizer=TOKENIZER, treebank=path, max_length=32)
    hits = {}
    for sentence in read_treebank(path):
        encoding = TOKENIZER([word.form for word in sentence], is_split_into_words=True, return_tensors="pt")
        pieces = [[t for t, owner in enumerate(encoding.word_ids()) if owner == w] for w in range(len(sentence))]
        for head, weights in enumerate(eager_maps("bert", **encoding)[1][0]):
            words = torch.tensor([[weights[source][:, target].sum(1).mean() for target in pieces] for source in pieces])
            choice = words.fill_diagonal_(0).argmax(1).tolist()
            for place, word in enumerate(sentence):
                if word.governor >= 0:
                    hits.setdefault((f"1.{head}", f"dep:{word.relation}"), []).append(choice[place] == word.governor)
                    hits.setdefault((f"1.{head}", f"gov:{word.relation}"), []).append(choice[word.governor] == place)
    assert 0 < sum(map(sum, hits.values())) < len(hits)
    assert {key: roles.heads[key[0]][key[1]] for key in hits} == {key: sum(hit) / len(hit) for key, hit in hits.items()}


def test_cross_attention_leaves_out_padded_queries():
    model, inputs = tiny_model("bart"), tiny_inputs("bart")
    padded = {**inputs, "decoder_attention_mask": torch.tensor([[1, 1, 1, 0, 0]] * 2)}
    cut = {**inputs, "decoder_input_ids": inputs["decoder_input_ids"][:, :3]}
    ours, expected = (hw.find_roles(model, [batch], heads="cross.1.2").heads for batch in (padded, cut))
    assert ours == {"cross.1.2": pytest.approx(expected["cross.1.2"], abs=1e-5)}


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_a_pruned_model_keeps_its_heads_names_and_figures(family):
    model = tiny_model(family)
    first, second = (head for head in hw.list_heads(model)[:2])
    emptied = [head for head in hw.list_heads(model) if (head.stack, head.layer) == (first.stack, 1)]
    before = hw.find_roles(model, TEXTS[:1], tokenizer=TOKENIZER, max_length=24)
    after = hw.find_roles(hw.remove_heads(model, [first, *emptied]), TEXTS[:1], tokenizer=TOKENIZER, max_length=24)
    assert set(before.heads) - set(after.heads) == {head.name for head in (first, *emptied)}
    assert after.heads[second.name] == pytest.approx(before.heads[second.name], abs=1e-5)


def test_torchs_own_layers_and_the_model_is_left_as_it_was():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.5, batch_first=True)
    model = nn.Sequential(nn.Embedding(40, 16), layer)
    model[0].eval()
    state = torch.get_rng_state()
    roles = hw.find_roles(model)
    assert set(roles.heads["0.1"]) == POSITIONAL | {"duplicate", "induction", "retrieval"}
    assert roles == hw.find_roles(model)
    assert (model[0].training, layer.training, type(layer.self_attn)) == (False, True, nn.MultiheadAttention)
    assert torch.equal(state, torch.get_rng_state())


def test_a_model_that_takes_the_length_first_is_refused():
    model = nn.Sequential(nn.Embedding(40, 16), nn.TransformerEncoderLayer(16, 2, 16))
    with pytest.raises(ValueError, match=r"takes its input as \[length, batch\]"):
        hw.find_roles(model)


def test_a_limit_is_reported():
    model, batches = tiny_model("bert"), [tiny_inputs("bert")] * 3
    assert hw.find_roles(model, batches, limit=3).notes == []
    assert hw.find_roles(model, batches, limit=2).notes == ["using 2 of 3 texts or batches, spread through them"]
    assert hw.find_roles(model, iter(batches), limit=2).notes == ["stopped at the limit of 2 texts or batches"]


@pytest.mark.parametrize("shape", [(9, 8), (2, 9, 8), (2, 3, 9, 8)])
@pytest.mark.parametrize("scoring", ["dot", "additive"])
def test_a_bare_layer_with_any_leading_axes(shape, scoring):
    torch.manual_seed(0)
    layer, query = hw.MultiHeadAttention(8, 2, scoring=scoring), torch.randn(shape)
    expected = layer.attention_weights(query)[..., 1, :, :].diagonal(-1, -2, -1).mean().item()
    assert hw.find_roles(layer, {"query": query}).heads["0.1"]["previous"] == pytest.approx(expected, abs=1e-6)


def test_half_precision_pairs_generators_and_what_is_cut(tmp_path):
    texts = (text for text in [("a b", "c d"), "x" * 50, "", "🙂"])
    options = {"tokenizer": TOKENIZER, "treebank": write(tmp_path, "a.conllu", TREEBANK), "max_length": 16}
    roles = hw.find_roles(tiny_model("bert").bfloat16(), texts, **options)
    assert (roles.texts, roles.truncated, set(roles.relations)) == (4, 1, {"nsubj:pass", "punct", "conj", "orphan"})
    assert roles.notes == [
        "1 of 4 texts were truncated to 16 tokens",
        "1 of 2 treebank sentences were left out: they have no tokens, or over 16",
    ]


def test_blank_texts_give_no_word_roles():
    roles = hw.find_roles(tiny_model("gpt2"), ["", " "], tokenizer=TOKENIZER, max_length=16)
    assert ALL - set(roles.heads["0.0"]) == {"semantic", "topical"}


@pytest.mark.parametrize(
    ("family", "arguments", "error", "message"),
    [
        ("vit", {}, ValueError, "does not read text"),
        ("bert", {"texts": ["a"]}, ValueError, "texts need a tokenizer"),
        ("bert", {"texts": "a lone text"}, FileNotFoundError, "put a lone text in a list"),
        ("bert", {"texts": []}, ValueError, "texts is empty"),
        ("bert", {"texts": [3], "tokenizer": TOKENIZER}, TypeError, "holds strings"),
        ("bert", {"tokenizer": tokenizer_for(map(str, range(99)))}, ValueError, "the model's own tokenizer"),
        ("bert", {"heads": ["9.9"]}, ValueError, "no head '9.9'"),
        ("bert", {"texts": tokenizer_for(["a"])}, TypeError, "texts come second"),
        ("bert", {"texts": torch.ones(2, 9, dtype=torch.long)}, TypeError, "must be its keyword arguments"),
        ("bert", {"texts": {"input_ids": [[3, 4]]}}, TypeError, "return_tensors"),
        ("bert", {"tokenizer": "bert-base-uncased"}, TypeError, "AutoTokenizer"),
    ],
)
def test_mistakes(family, arguments, error, message):
    with pytest.raises(error, match=message):
        hw.find_roles(tiny_model(family), **arguments)


@pytest.mark.slow
def test_the_command(tmp_path):
    model, folder = tiny_model("bert"), tmp_path / "model"
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    data, parsed = write(tmp_path, "a.csv", table()), write(tmp_path, "a.conllu", TREEBANK * 30)
    arguments = ["roles", str(folder), "--data", str(data), "--treebank", str(parsed), "--max-length", "24"]
    printed = CliRunner().invoke(app, [*arguments, "--json", "--heads", "*.2,0.0"], catch_exceptions=False)
    expected = hw.find_roles(
        model, data, tokenizer=TOKENIZER, treebank=parsed, max_length=24, heads=["0.2", "1.2", "0.0"]
    )
    assert json.loads(printed.stdout) == {"model": str(folder), **expected.to_dict()}
    assert "texts were truncated to 24 tokens" in printed.stderr
    shown = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert all(part in shown for part in ("1.3", "induction", "nsubj:pass", "1.00 at +1"))


@pytest.mark.pretrained
def test_gpt2s_known_heads():
    printed = CliRunner().invoke(app, ["roles", "openai-community/gpt2", "--json"], catch_exceptions=False)
    roles = json.loads(printed.stdout)

    def top(role, count):
        heads = sorted(roles["heads"], key=lambda head: -roles["heads"][head][role])[:count]
        assert all(roles["labels"][head][0] == role for head in heads)
        return set(heads)

    assert top("previous", 1) == {"4.11"}
    assert top("duplicate", 1) == {"3.0"}
    assert top("induction", 5) == {"5.1", "5.5", "6.9", "7.2", "7.10"}
