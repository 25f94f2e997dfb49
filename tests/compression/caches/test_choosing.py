"""The ranking, the report, and what `prune_cache` refuses."""

import copy
import itertools
import json
import math
import weakref

import pytest
import torch

import headwise as hw
from headwise.acceleration.matrices import Rounding
from headwise.compression.caches import judging, ranking
from headwise.compression.caches.contexts import Planter
from headwise.compression.caches.prose import read_prose
from headwise.models import shortening
from headwise.models.quantized import is_quantized
from headwise.support.progress import Progress
from tests.compression.caches.helpers import FIRST, FUSED, WINDOW, assert_logits, formula, shorten, stock, texts
from tests.data.tokenizer import tokenizer_for
from tests.tiny_models import in_dtype, tiny_model

SMALL = {"window": WINDOW, "eval_texts": 2, "eval_length": 96, "progress": False}


def batches(count=6, length=96, seed=0):
    ids = torch.randint(3, 64, (count, 1, length), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": each} for each in ids]


def retriever():
    """Its head 1.2 is an induction head, set up by head 0.0. The others look about at random, and say little."""
    size, model = 64, tiny_model("gpt2", n_embd=512, n_positions=128, n_inner=4)
    token, previous, place, answer = (slice(start, start + size) for start in range(0, 256, size))
    eye, angles = torch.eye(size), torch.arange(-1, 128)[:, None] * torch.linspace(0.3, 3, size // 2)
    waves = torch.cat([angles.cos(), angles.sin()], 1) / 32**0.5
    model.lm_head.weight = torch.nn.Parameter(torch.zeros(size, 512))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(1 / 16) if "ln_" in name and "weight" in name else weight.mul_(0.003 * ("attn.c" in name))
        body, step_back = model.transformer, slice(256, 320)
        body.wte.weight[:, token], body.wpe.weight[:, place], body.wpe.weight[:, step_back] = eye, waves[1:], waves[:-1]
        for layer, head, (query, key, into) in (
            (0, 0, (step_back, place, previous)),
            (1, 2, (token, previous, answer)),
        ):
            attention = body.h[layer].attn
            q, k, v = (slice(512 * part + 128 * head, 512 * part + 128 * head + size) for part in range(3))
            attention.c_attn.weight[query, q], attention.c_attn.weight[key, k] = 25 * eye, 25 * eye
            attention.c_attn.weight[token, v], attention.c_proj.weight[q, into] = eye, eye
        model.lm_head.weight[:, answer] = 20 * eye
    return model


@pytest.mark.slow
def test_the_head_that_retrieves_keeps_its_cache_and_the_report_sees_it_go():
    model, prose = retriever(), [{"input_ids": each["input_ids"] % 2} for each in batches(40)]
    options = {**SMALL, "eval_texts": 12, "eval_length": 64}
    report = hw.prune_cache(model, prose, keep=1 / 8, **options)
    assert set(hw.list_heads(model)) - set(report.short_heads) == {"1.2"}
    assert report.recall.figure.after == report.recall.figure.before > 40
    worst = hw.prune_cache(model, prose, keep=7 / 8, scores={h: -s for h, s in report.scores.items()}, **options)
    assert worst.short_heads == ["1.2"]
    figure = worst.recall.figure
    assert (figure.before, figure.after, figure.examples) == (report.recall.figure.before, 0, 12)
    assert 0 < figure.interval[0] < figure.drop < figure.interval[1]
    assert sum(band.facts for band in worst.recall_by_distance) == worst.recall.facts == 24
    assert len(worst.recall_by_distance) == 4 and worst.recall.nearest > WINDOW
    assert "24 facts in 12 texts" in str(worst) and "held-out" in str(worst)
    assert json.loads(json.dumps(worst.to_dict()))["recall"]["figure"]["interval"] == list(figure.interval)
    roles = hw.find_roles(retriever())
    assert [head for head, labels in roles.labels.items() if "retrieval" in labels] == ["1.2"]
    assert "retrieval" not in hw.find_roles(model).labels["1.2"]


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_scores_equal_the_formula(family):
    model, layers = stock(family), {}
    (context,) = Planter(None, 64, [1], WINDOW).for_ranking(batches()[0]["input_ids"][0].tolist(), 96)
    found = ranking.rank_heads(model, set(hw.list_heads(model)), [context], WINDOW, Progress(False))

    ids = torch.tensor(context.tokens)
    logits = formula(model, [], {"input_ids": ids[None]}, see=lambda layer, *both: layers.update({layer: both}))[0]
    answers = [place for question in context.questions for place in question.answer]
    far = [place for place in context.prose if place > FIRST + WINDOW]
    chances = logits.softmax(-1)[[place - 1 for place in answers + far]]
    labels = ranking.drawn(chances.log(), torch.Generator().manual_seed(0))[len(answers) :, 0]
    right = chances[range(len(answers)), ids[answers]]
    loss = -chances[range(len(answers), len(chances)), labels].log().sum() - right.logit().sum() / 2
    for layer, (whole, short) in layers.items():
        moved = (torch.autograd.grad(loss, whole, retain_graph=True)[0] * (short - whole)).sum(-1)[0]
        group = 1 if family == "gpt2" else 3
        expected = moved.unflatten(0, (-1, group)).sum(1).square().sum(1).repeat_interleave(group)
        assert [found[f"{layer}.{head}"] for head in range(len(moved))] == pytest.approx(expected.tolist(), rel=2e-3)


@pytest.mark.slow
def test_perplexity_is_the_served_models_on_text_that_did_not_rank(monkeypatch):
    seen, outcomes_of, rank_heads = {}, judging.outcomes_of, ranking.rank_heads
    monkeypatch.setattr(judging, "outcomes_of", lambda *a: seen.update(judged=a[1]) or outcomes_of(*a))
    monkeypatch.setattr(ranking, "rank_heads", lambda *a: seen.update(ranked=a[2]) or rank_heads(*a))
    model = hw.accelerate(stock(), precision="int4")
    whole, report = (
        copy.deepcopy(model),
        hw.prune_cache(model, batches(length=300) * 2, keep=0.5, **SMALL | {"eval_length": 300}),
    )
    for each, figure in ((whole, report.perplexity.before), (model, report.perplexity.after)):
        losses = []
        for tokens, prose, _ in seen["judged"]:
            with torch.no_grad():
                chances = each(torch.tensor([tokens])).logits[0].log_softmax(-1)
            losses += [-chances[place - 1, tokens[place]].item() for place in prose]
        assert figure == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-5)
    ranked, judged = ({tuple(each.tokens[1:12]) for each in seen[name]} for name in ("ranked", "judged"))
    assert len(ranked) == 4 and len(judged) == report.perplexity.examples == 2 and not ranked & judged
    assert report.perplexity.interval[0] < report.perplexity.drop < report.perplexity.interval[1]


@pytest.mark.parametrize(("length", "window"), [(41, 9), (700, 64), (2048, 256)])
@pytest.mark.parametrize("has_words", [False, True])
def test_no_short_head_can_see_a_planted_fact(length, window, has_words):
    tokenizer = tokenizer_for([*"0123456789", *(f"##{digit}" for digit in range(10))])
    planter = Planter(tokenizer if has_words else None, 80, [1], window)
    for tokens, prose, questions in planter.for_judging([99] * 3 * length, length):
        assert len(tokens) == length and [place for place in range(length) if tokens[place] == 99] == prose
        for answer, distance in questions:
            assert distance > window and answer.start - distance >= FIRST
            assert [tokens[place] for place in answer] == [tokens[place - distance] for place in answer]
            assert not planter.judges_words or tokenizer.decode([tokens[place] for place in answer]).isdigit()
    assert planter.judges_words == (has_words and length > 41)


@pytest.mark.parametrize("family", FUSED)
def test_every_family_is_ranked_with_no_data(family):
    model, state = stock(family), torch.get_rng_state()
    report = hw.prune_cache(model, keep=0.5, **SMALL | {"eval_length": 48})
    assert report.kv_heads.after * 2 == report.kv_heads.before and "sampled" in report.judged_on
    assert all(score > 0 for score in report.scores.values()) and torch.equal(torch.get_rng_state(), state)
    assert all(weight.grad is None for weight in model.parameters())
    with torch.no_grad():
        batch = texts()
        assert_logits(model(**batch).logits, formula(stock(family), report.short_heads, batch), batch["attention_mask"])


@pytest.mark.parametrize(
    ("dtype", "precision", "keep_float"),
    [
        (torch.bfloat16, "float32", True),
        (torch.float16, "float32", False),
        (torch.float32, "int8", True),
        (torch.bfloat16, "int8", False),
        (torch.float32, "int4", False),
    ],
)
def test_any_precision_is_ranked_in_float32_and_stays_as_it_is(dtype, precision, keep_float):
    model = hw.accelerate(
        in_dtype(stock(), dtype),
        precision=precision,
        keep_float=keep_float,
        batches=batches(1)[: precision != "float32"] or None,
    )
    floats, formats = hw.unpatch(copy.deepcopy(model).float()), list(map(is_quantized, model.parameters()))
    with torch.inference_mode():
        found, expected = (hw.prune_cache(each, batches(), keep=0.5, **SMALL) for each in (model, floats))
        assert model(**texts()).cache.layers[0].pages
    assert found.scores == pytest.approx(expected.scores, rel=0.15) and found.short_heads == expected.short_heads
    assert list(map(is_quantized, model.parameters())) == formats and model.dtype == dtype


def test_the_ranking_expands_one_block_at_a_time(monkeypatch):
    model = hw.accelerate(stock(num_hidden_layers=5), precision="int8", keep_float=False)
    storages, counts, expanded = [], [], Rounding.expanded

    def counted(*args):
        storages.append(weakref.ref((floats := expanded(*args)).untyped_storage()))
        counts.append(sum(each() is not None for each in storages))
        return floats

    monkeypatch.setattr(Rounding, "expanded", counted)
    hw.prune_cache(model, batches(), keep=0.5, **SMALL | {"eval_texts": 0})
    assert max(counts) == 7


def test_sliding_layers_are_ranked_apart_and_narrow_ones_are_left_alone():
    model = stock("gemma3")
    scores = {head: head.layer for head in hw.list_heads(model)}
    report = hw.prune_cache(model, keep=0.5, scores=scores, **SMALL)
    assert [head.layer for head in report.short_heads] == [0, 0, 0, 1, 1, 1]
    assert {head.layer for head in shorten(model, keep=0, window=40)} == {1}
    assert "nothing to drop" in str(hw.prune_cache(stock("mistral"), keep=0.5))


def test_texts_are_read_without_padding_repeats_or_end():
    batch = {"input_ids": torch.tensor([[1, 5, 6, 0], [0, 1, 7, 8]])}
    batch["attention_mask"] = batch["input_ids"] > 0
    assert read_prose(itertools.repeat(batch), 100, [1], 64) == ([5, 6, 7, 8], 2)
    report = hw.prune_cache(stock(), batches(40, 20), keep=0.5, eval_batches=batches(12, 20, seed=1), **SMALL)
    assert "2 evaluation texts" in report.judged_on and "perplexity is flattered" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 1.5}, "from 0 to 1"),
        ({"keep": math.nan}, "from 0 to 1"),
        ({"keep": "half"}, "a number"),
        ({"window": 0}, "window must be"),
        ({"window": None}, "whole numbers"),
        ({"window": 2040, "eval_length": None}, "the model takes 2,048"),
        ({"eval_length": 30}, "eval_length is 30"),
        ({"scores": {"0.0": 1.0}}, "head 0.1"),
        ({"scores": [1.0]}, "must map heads"),
        ({"batches": []}, "empty"),
        ({"batches": ["a text"]}, "keyword arguments"),
        ({"batches": [{"input_ids": torch.tensor([[64]])}]}, "own tokenizer"),
        ({"batches": [{"pixel_values": torch.ones(1, 3)}]}, "input_ids"),
        ({"eval_batches": batches(1)}, "192 tokens or more"),
        ({"tokenizer": "gpt2"}, "transformers tokenizer"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hw.prune_cache(stock(), **{"keep": 0.5, **SMALL, **options})


@pytest.mark.parametrize("family", ["bert", "t5", "bloom"])
def test_other_models_are_refused(family):
    with pytest.raises(TypeError, match="decoder-only language model"):
        hw.prune_cache(tiny_model(family), keep=0.5)


def test_an_open_block_and_a_broken_model_are_refused():
    with hw.record(model := stock()), pytest.raises(ValueError, match="leave the block"):
        shorten(model)
    model.lm_head.weight.data[0] = math.nan
    with pytest.raises(ValueError, match="not finite"):
        hw.prune_cache(model, batches(), keep=0.5, **SMALL)


@pytest.mark.parametrize("was_short", [False, True])
def test_an_interrupt_changes_nothing(was_short, monkeypatch):
    model, batch = stock(), texts()
    shorten(model, keep=0.5 if was_short else 1)
    before, config = model(**batch).logits, (model.config.to_dict(), model.config._attn_implementation)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(shortening, "note_removal", interrupt)
    with pytest.raises(KeyboardInterrupt):
        shorten(model, keep=0)
    assert torch.equal(model(**batch).logits, before)
    assert (model.config.to_dict(), model.config._attn_implementation) == config


def test_a_model_that_shares_its_config_is_left_alone():
    model = stock()
    other = type(model)(model.config)
    shorten(model)
    assert not hasattr(other.config, "headwise") and other.config._attn_implementation == "sdpa"
