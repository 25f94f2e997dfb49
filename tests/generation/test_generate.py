"""`generate` gives what stock gives, and the very bits of transformers' own loop, which has no drafts."""

import copy
import random

import pytest
import torch
import transformers

import headwise as hw
from headwise.acceleration.fused import FusedStack
from tests.acceleration.helpers import DECODERS, decoder
from tests.generation.helpers import (
    ENDLESS,
    EVERYTHING,
    FEW_WORDS,
    Streamer,
    assert_same,
    drawn_options,
    pair,
    prompt,
    seeded,
    stock_loop,
)


def drawn_call(seed):
    choose = random.Random(f"prompt {seed}").choice
    return prompt(choose([1, 1, 2, 3]), choose([1, 6, 9]), seed) | drawn_options(seed)


@pytest.mark.parametrize("family", DECODERS)
def test_a_grid_of_settings_gives_stocks_results(family, passes):
    stock, model = pair(family)
    for seed in range(8):
        call = drawn_call(8 * DECODERS.index(family) + seed)
        assert_same(seeded(model.generate, **call), seeded(stock.generate, **call), 2e-4)
    assert max(map(max, passes)) > 1


@pytest.mark.parametrize(
    ("family", "precision", "dtype"),
    [
        ("gpt2", "int8", torch.float32),
        ("gemma2", "float32", torch.float32),
        ("gemma3", "int8", torch.bfloat16),
        ("mistral", "float32", torch.bfloat16),
    ],
)
def test_drafts_change_no_bit(family, precision, dtype, passes):
    model = hw.accelerate(decoder(family, tie_word_embeddings=False).to(dtype), precision=precision)
    tokens = 0
    for seed, texts in enumerate([1, 1, 2]):
        for options in ({}, {"do_sample": True, "temperature": 1.5, "top_p": 0.9}):
            call = prompt(texts, seed=seed) | FEW_WORDS | EVERYTHING | options | {"max_new_tokens": 30}
            found, expected = seeded(model.generate, **call), seeded(stock_loop(model), **call)
            assert_same(found, expected)
            for ours, theirs in zip(found[0].cache.layers, expected[0].cache.layers, strict=True):
                assert torch.equal(ours.keys, theirs.keys) and torch.equal(ours.values, theirs.values)
            tokens += 29
    assert len(passes) < 0.9 * tokens < tokens < sum(map(max, passes))  # many guesses were right, and some wrong


@pytest.mark.parametrize("texts", [1, 2])
def test_a_users_processor_criterion_and_streamer_see_stocks_calls(texts, passes):
    def run(generate):
        seen = []

        def processor(input_ids, scores):
            seen.append(("processor", input_ids, scores, torch.rand(1)))
            return scores + torch.arange(64) / 64

        def criterion(input_ids, scores):
            seen.append(("criterion", input_ids, scores[-1], torch.tensor(len(scores))))
            return torch.arange(texts) * 6 + 25 < input_ids.shape[1]

        streamer = Streamer()
        streamer.calls = seen
        own = {"logits_processor": [processor], "stopping_criteria": [criterion], "streamer": streamer}
        options = {"do_sample": True, "temperature": 0.3, "repetition_penalty": 0.9, "max_new_tokens": 40}
        return seeded(generate, **prompt(texts), **own, **options, **FEW_WORDS, **EVERYTHING), seen

    _, model = pair()
    (found, calls), (expected, expected_calls) = run(model.generate), run(stock_loop(model))
    assert_same(found, expected)
    assert max(map(max, passes)) > 1 and calls[-1] is None
    for call, expected_call in zip(calls, expected_calls, strict=True):
        if isinstance(call, tuple):
            assert call[0] == expected_call[0] and all(each.is_contiguous() for each in call[1:])
            call, expected_call = call[1:], expected_call[1:]
        torch.testing.assert_close(call, expected_call, atol=0, rtol=0)


def test_stop_strings(passes):
    stock, model = pair()
    letters = [*"abcdef", *(first + second for first in "ghijklmn" for second in "opqrstuv")]
    tokenizer = transformers.GPT2Tokenizer(vocab={word: index for index, word in enumerate(letters)}, merges=[])
    call = prompt(2) | ENDLESS | {"max_new_tokens": 20}
    whole = stock.generate(**call)
    call |= {
        "stop_strings": [tokenizer.decode(whole[0, 13:15])[1:-1], tokenizer.decode(whole[1, 17])],
        "eos_token_id": 2,
    }
    found = seeded(model.generate, **call, tokenizer=tokenizer)
    assert_same(found, seeded(stock.generate, **call, tokenizer=tokenizer))
    assert passes and found[0].shape[1] <= 18
    assert model.model.forward.fallback_reason is None


@pytest.mark.parametrize("options", [{}, {"do_sample": True}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_finished_rows_are_not_computed(family, options, passes):
    stock, model = pair(family)
    call = prompt(3) | options | {"max_new_tokens": 20}
    call["stopping_criteria"] = [lambda ids, _: torch.tensor([11, 100, 15]) <= ids.shape[1]]
    call["suppress_tokens"] = [2]
    assert_same(seeded(model.generate, **call), seeded(stock.generate, **call))
    assert passes[0][0] and passes[-1][1] and passes[-1][::2] == [0, 0]


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize("texts", [1, 3])
def test_a_second_turn_computes_only_its_new_tokens(family, texts, passes):
    def chat(model, first_model):
        first, more = prompt(texts), prompt(texts, 4, seed=1)["input_ids"].clamp(min=3)
        cache = transformers.DynamicCache(config=model.config)
        ids = first_model.generate(**first, cache=cache, max_new_tokens=12, **FEW_WORDS, eos_token_id=[6])
        assert cache.get_seq_length() == ids.shape[1] - 1
        ids = torch.cat([ids, more], 1)
        keep = torch.nn.functional.pad(first["attention_mask"], (0, ids.shape[1] - 9), value=1)
        ids[:, :3] = ids[:, :3].flip(1)  # which would show, if they were read again
        return seeded(model.generate, ids, attention_mask=keep, past_key_values=cache, max_new_tokens=6, **EVERYTHING)

    stock, model = pair(family)
    expected = chat(stock, stock)
    assert_same(chat(model, model), expected, 2e-4)
    assert_same(chat(model, stock), expected, 2e-4)
    assert passes


@pytest.mark.parametrize("kind", ["ids", "embeddings", "chunks"])
def test_the_samples_of_one_prompt_share_its_pass(kind, monkeypatch):
    stock, model = pair("gemma2")
    call = prompt(2) | EVERYTHING | {"do_sample": True, "num_return_sequences": 3, "max_new_tokens": 7}
    call = (
        embedded(stock, call)
        if kind == "embeddings"
        else call | {"prefill_chunk_size": 5 if kind == "chunks" else None}
    )
    texts, run = [], FusedStack.run
    monkeypatch.setattr(
        FusedStack, "run", lambda self, inputs, *rest: texts.append(inputs.texts) or run(self, inputs, *rest)
    )
    assert_same(seeded(model.generate, **call), seeded(stock.generate, **call), 2e-4)
    assert (texts[0], texts[-1]) == (2, 6)


def embedded(model, call):
    return call | {"inputs_embeds": model.get_input_embeddings()(call["input_ids"]).detach()}


OTHER_CALLS = {
    "embeddings and ids": embedded,
    "embeddings alone": lambda model, call: embedded(model, call) | {"input_ids": None},
    "no prompt": lambda model, call: {},
    "no mask": lambda model, call: {"input_ids": call["input_ids"]},
    "padding on the right": lambda model, call: {name: each.flip(1) for name, each in call.items()},
    "a boolean mask": lambda model, call: call | {"attention_mask": call["attention_mask"].bool()},
    "a float mask": lambda model, call: call | {"attention_mask": call["attention_mask"].float()},
    "int32 ids": lambda model, call: call | {"input_ids": call["input_ids"].int()},
    "positions": lambda model, call: call | {"position_ids": torch.arange(9)[None] * 2},
    "a prompt in chunks": lambda model, call: call | {"prefill_chunk_size": 4},
    "one new token": lambda model, call: call | {"max_new_tokens": 1},
    "no cache": lambda model, call: call | {"use_cache": False},
    "a static cache": lambda model, call: call | {"cache_implementation": "static"},
    "guidance": lambda model, call: prompt() | {"guidance_scale": 1.5},
    "allowed tokens": lambda model, call: call | {"prefix_allowed_tokens_fn": lambda row, ids: [7 + row, 20, 21]},
    "sampled beams": lambda model, call: call | {"num_beams": 2, "do_sample": True},
    "prompt lookup": lambda model, call: prompt() | {"prompt_lookup_num_tokens": 3},
    "an assistant": lambda model, call: prompt() | {"assistant_model": copy.deepcopy(model)},
    "hidden states": lambda model, call: prompt() | {"output_hidden_states": True},
    "token types": lambda model, call: call | {"token_type_ids": call["attention_mask"] * 4},
}
_ON_OUR_STEPS = list(OTHER_CALLS)[:10]


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_other_calls_give_stocks_results(name, passes):
    def run(model):
        return seeded(model.generate, **{"max_new_tokens": 8} | EVERYTHING | OTHER_CALLS[name](model, prompt(2)))

    stock, model = pair("gpt2")
    assert_same(run(model), run(stock), 2e-4)
    assert passes or name not in _ON_OUR_STEPS


class Demanding(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores, more=None):
        return scores


def test_a_generation_config_and_positional_arguments(passes):
    stock, model = pair()
    config = transformers.GenerationConfig(max_length=17, min_length=15, do_sample=True, eos_token_id=list(range(40)))
    call = prompt()["input_ids"], config, [transformers.TopKLogitsWarper(4)]
    assert_same(seeded(model.generate, *call), seeded(stock.generate, *call))
    assert passes


@pytest.mark.parametrize(
    "call",
    [
        {"max_length": 5},
        {"no_such_option": 1},
        {"stop_strings": ["w5"]},
        {"logits_processor": [Demanding()]},
        {"input_ids": torch.tensor([[3, 64]])},
    ],
)
def test_a_wrong_call_raises_as_in_stock(call):
    stock, model = pair()
    call = {"input_ids": prompt()["input_ids"]} | call
    with pytest.raises((ValueError, IndexError)) as expected:
        stock.generate(**call)
    with pytest.raises(expected.type) as found:
        model.generate(**call)
    assert str(found.value) == str(expected.value)


def test_running_past_the_positions_fails_where_stock_does(passes):
    stock, model = pair("gpt2", n_positions=30)
    streamers = Streamer(), Streamer()
    for each, streamer in zip((stock, model), streamers, strict=True):
        with pytest.raises(IndexError):
            each.generate(**prompt(), **FEW_WORDS, **ENDLESS, max_new_tokens=99, streamer=streamer)
    torch.testing.assert_close(streamers[1].calls, streamers[0].calls)
    assert len(streamers[1].calls) == 23 and max(map(max, passes)) > 1


_LONG = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 2, "long_factor": [3.0] * 2}


@pytest.mark.parametrize(
    ("family", "config", "drafts"),
    [
        ("llama", {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, False),
        (
            "phi3",
            {"max_position_embeddings": 64, "original_max_position_embeddings": 20, "rope_parameters": _LONG},
            False,
        ),
        ("phi3", {"max_position_embeddings": 64, "original_max_position_embeddings": 20}, True),
    ],
)
def test_rotations_that_change_with_the_length(family, config, drafts, passes):
    stock, model = pair(family, **copy.deepcopy(config))
    call = prompt() | FEW_WORDS | EVERYTHING | {"max_new_tokens": 30}
    assert_same(seeded(model.generate, **call), seeded(stock.generate, **call), 2e-4)
    assert (max(map(max, passes)) > 1) == drafts
