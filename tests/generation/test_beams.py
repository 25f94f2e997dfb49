"""Our beam search gives stock's results, and the very bits of transformers' own search over the fused model."""

import math
import random
from contextlib import ExitStack

import pytest
import torch
import transformers

import headwise as hw
from headwise.acceleration.fused import FusedStack
from headwise.generation.beams import best_continuations
from tests.acceleration.helpers import DECODERS, decoder
from tests.generation.helpers import EVERYTHING, assert_same, drawn_beams, pair, prompt, seeded, stock_loop


@pytest.mark.parametrize("family", DECODERS)
def test_a_grid_of_settings_gives_stocks_results(family, passes):
    stock, model = pair(family)
    for seed in range(4 * DECODERS.index(family), 4 * DECODERS.index(family) + 4):
        call = prompt(1 + seed % 3, seed=seed) | drawn_beams(seed)
        passes.clear()
        assert_same(seeded(model.generate, **call), seeded(stock.generate, **call), 2e-4)
        assert passes


@pytest.mark.parametrize(("precision", "dtype"), [("int8", torch.float32), ("float32", torch.bfloat16)])
def test_no_bit_differs_from_the_stock_search(precision, dtype):
    """In 16 bits many scores are equal."""
    model = hw.accelerate(decoder("mistral", vocab_size=1003).to(dtype), precision=precision)
    for seed in range(6):
        call = prompt(1 + seed % 3, seed=seed) | drawn_beams(seed)
        found, expected = seeded(model.generate, **call), seeded(stock_loop(model), **call)
        assert_same(found, expected)
        if call.get("return_dict_in_generate"):
            for ours, theirs in zip(found[0].cache.layers, expected[0].cache.layers, strict=True):
                assert torch.equal(ours.keys, theirs.keys)


@pytest.mark.parametrize("allowed", [[[7], [8], [2]], [[7, 9], [2]], [[7], [2, 8], [9], [9], [9], [9]], [[2]]], ids=str)
@pytest.mark.parametrize("length_penalty", [0.0, 1.0])
def test_fewer_texts_are_possible_than_there_are_beams(allowed, length_penalty):
    _, model = pair()
    call = prompt(2) | EVERYTHING | {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 6}
    call["prefix_allowed_tokens_fn"] = lambda _, ids: allowed[min(len(ids) - 9, len(allowed) - 1)]
    call["length_penalty"] = length_penalty
    assert_same(seeded(model.generate, **call), seeded(stock_loop(model), **call))


def test_a_prompt_is_computed_once_and_a_settled_text_no_more(passes, monkeypatch):
    stock, model = pair("gemma2")
    call = prompt(3) | {"num_beams": 2, "max_new_tokens": 9, "eos_token_id": [5, 9], "early_stopping": True}
    call["sequence_bias"] = [[[int(call["input_ids"][1, -1]), end], 20.0] for end in (5, 9)]  # so it ends at once
    texts, run = [], FusedStack.run
    monkeypatch.setattr(FusedStack, "run", lambda *args: texts.append(args[1].texts) or run(*args))
    assert_same(seeded(model.generate, **call), seeded(stock.generate, **call))
    assert texts[0] == 3 and passes[0] == [1, 1, 0, 0, 1, 1]


def test_a_users_processor_and_criterion_see_stocks_calls(passes):
    def run(generate):
        seen = []

        def processor(input_ids, scores):
            seen.append((input_ids.clone(), scores.clone()))
            return scores - torch.arange(64) / 64

        def criterion(input_ids, scores):
            seen.append((input_ids.clone(), scores[-1]))
            return input_ids[:, -1] % 5 == 0

        own = {"logits_processor": [processor], "stopping_criteria": [criterion]}
        return seeded(generate, **prompt(2), **own, **EVERYTHING, num_beams=3, max_new_tokens=12), seen

    _, model = pair()
    (found, calls), (expected, expected_calls) = run(model.generate), run(stock_loop(model))
    assert_same(found, expected)
    torch.testing.assert_close(calls, expected_calls, atol=0, rtol=0)
    assert passes


def test_a_gate_that_begins_and_ends_during_a_search(passes):
    def run(model):
        def processor(input_ids, scores):
            if input_ids.shape[1] == 12:
                stack.enter_context(hw.gate_heads(model, {"0.1": 0.0, "1.2": 3.0}))
            if input_ids.shape[1] == 15:
                stack.close()
            return scores

        with ExitStack() as stack:
            options = {"num_beams": 3, "max_new_tokens": 10, "suppress_tokens": [2], "logits_processor": [processor]}
            return seeded(model.generate, **prompt(2), **options, **EVERYTHING)

    stock, model = pair()
    assert_same(run(model), run(stock), 2e-4)
    assert len(passes) == 6


def test_a_recording_follows_the_returned_beams():
    def run(model):
        with hw.record(model) as maps:
            model.generate(**prompt(2), num_beams=3, num_return_sequences=2, max_new_tokens=6)
        return {str(head): values for head, values in maps.items()}

    stock, model = pair()
    maps = run(model)
    torch.testing.assert_close(maps, run(stock), atol=1e-4, rtol=0)
    assert maps["1.3"].shape == (4, 14, 14)


OTHER_CALLS = {
    "embeddings": lambda model: {"input_ids": None, "inputs_embeds": model.model.embed_tokens(prompt(2)["input_ids"])},
    "int32 ids": lambda _: {"input_ids": prompt(2)["input_ids"].int()},
    "one new token": lambda _: {"max_new_tokens": 1},
    "no cache": lambda _: {"use_cache": False},
    "a static cache": lambda _: {"cache_implementation": "static"},
    "a cache of the caller's": lambda model: {"cache": transformers.DynamicCache(config=model.config)},
    "a pad token": lambda _: {"pad_token_id": 33, "num_return_sequences": 3, "eos_token_id": list(range(12))},
    "hidden states": lambda _: prompt() | {"output_hidden_states": True},
}


@pytest.mark.parametrize("name", OTHER_CALLS)
@torch.no_grad()
def test_other_calls_give_stocks_results(name):
    def run(model):
        call = prompt(2) | EVERYTHING | {"num_beams": 3, "max_new_tokens": 6}
        return seeded(model.generate, **call | OTHER_CALLS[name](model))

    stock, model = pair()
    assert_same(run(model), run(stock), 2e-4)


@pytest.mark.parametrize("name", ["_beam_search", "_get_top_k_continuations", "_reorder_cache"])
def test_an_overridden_part_of_the_search_runs(name, monkeypatch):
    _, model = pair()
    own = getattr(type(model), name, lambda _, cache, rows: cache.reorder_cache(rows) or cache)
    call, calls = prompt() | {"num_beams": 2, "max_new_tokens": 4}, []
    expected = model.generate(**call)
    monkeypatch.setattr(type(model), name, lambda *args, **kwargs: calls.append(name) or own(*args, **kwargs), False)
    assert torch.equal(model.generate(**call), expected) and calls


@pytest.mark.parametrize("vocabulary", [3, 9, 64, 320, 1003, 9001])
def test_the_best_continuations_are_torchs(vocabulary):
    for seed in range(12):
        choose, generator = random.Random(seed).choice, torch.Generator().manual_seed(seed)
        scores, totals = torch.randn(3, 4, vocabulary, generator=generator), torch.randn(3, 4, generator=generator)
        scores = scores.round(decimals=choose([1, 3, 6]))
        scores[1, choose([0, 3]), choose([0, -1, slice(1, None)])] = choose([9.0, -math.inf, math.inf, math.nan])
        expected = (scores + totals[..., None]).flatten(1).topk(8)
        found = best_continuations(scores.numpy(), totals.numpy(), [1, 2], 8)
        assert (found.beams * vocabulary + found.tokens)[1:].tolist() == expected.indices[1:].tolist()
        torch.testing.assert_close(torch.tensor(found.scores[1:]), expected.values[1:], atol=0, rtol=0, equal_nan=True)
