"""Our processors and our draw against transformers' and torch's, on the same logits."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import GenerationConfig
from transformers.generation import logits_process as stock

from headwise.backends.cpu import core
from headwise.generation import noise
from headwise.generation.sampling import Sampler, tensor_of

CHAINS = {
    "nothing": lambda: [],
    "temperature": lambda: [stock.TemperatureLogitsWarper(0.7)],
    "top-k": lambda: [stock.TopKLogitsWarper(20)],
    "top-k of one": lambda: [stock.TopKLogitsWarper(1)],
    "top-k of all": lambda: [stock.TopKLogitsWarper(10**6)],
    "top-p": lambda: [stock.TopPLogitsWarper(0.9)],
    "top-p of nothing": lambda: [stock.TopPLogitsWarper(0.0)],
    "top-p with a least count": lambda: [stock.TopPLogitsWarper(0.05, min_tokens_to_keep=30)],
    "min-p": lambda: [stock.MinPLogitsWarper(0.05)],
    "min-p with a least count": lambda: [stock.MinPLogitsWarper(0.9, min_tokens_to_keep=5)],
    "a finite filler": lambda: [stock.TopKLogitsWarper(5, filter_value=-3.0), stock.TopPLogitsWarper(0.53)],
    "a penalty": lambda: [stock.RepetitionPenaltyLogitsProcessor(1.3)],
    "a penalty past padding": lambda: [stock.RepetitionPenaltyLogitsProcessor(0.8, torch.tensor([0, 4, 30]))],
    "lengths": lambda: [
        stock.MinLengthLogitsProcessor(40, [3, 10**6]),
        stock.MinNewTokensLengthLogitsProcessor(5, 9, 4),
    ],
    "suppressed": lambda: [stock.SuppressTokensLogitsProcessor([1, 5, -1])],
    "suppressed at the beginning": lambda: [
        stock.SuppressTokensAtBeginLogitsProcessor([1, 5], 30),
        stock.SuppressTokensAtBeginLogitsProcessor([2], 29),
    ],
    "no forced token": lambda: [stock.ForcedBOSTokenLogitsProcessor(3), stock.ForcedEOSTokenLogitsProcessor(30, 4)],
    "a forced end": lambda: [stock.ForcedEOSTokenLogitsProcessor(31, [4, 9])],
    "no repeated runs": lambda: [stock.NoRepeatNGramLogitsProcessor(size) for size in (2, 3, 30, 31)],
    "no repeated token": lambda: [stock.NoRepeatNGramLogitsProcessor(1)],
    # The first call of each is stock's.
    "biases": lambda: 2 * [stock.SequenceBiasLogitsProcessor([[[3], 1.5], [[8], -0.1]])],
    "bad words": lambda: 2 * [stock.NoBadWordsLogitsProcessor([[3], *([first, 9] for first in range(40))])],
    "the usual": lambda: [
        stock.RepetitionPenaltyLogitsProcessor(1.1),
        stock.TemperatureLogitsWarper(1.5),
        stock.TopKLogitsWarper(50),
        stock.TopPLogitsWarper(0.95),
        stock.MinPLogitsWarper(0.01),
    ],
    "others between": lambda: [
        stock.TopKLogitsWarper(40),
        stock.TypicalLogitsWarper(0.9),
        stock.TopPLogitsWarper(0.8),
        stock.TemperatureLogitsWarper(2.0),
        stock.LogitNormalization(),
    ],
    "float64": lambda: [lambda ids, scores: scores.double(), stock.TopKLogitsWarper(7)],
}


def logits_and_ids(vocabulary, seed, ties=False):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(3, vocabulary, generator=generator) * torch.tensor([[0.5], [2], [5]])
    return (logits * 2).round() / 2 if ties else logits, torch.randint(50, (3, 30), generator=generator)


def ours(chain, logits, ids, do_sample=True, rows=(0, 1, 2)):
    sampler = Sampler(chain, do_sample)
    scores = sampler.process(ids.numpy(), logits.numpy(), rows, is_private=False)
    return sampler.choose(scores, rows, logits.shape), tensor_of(scores)


@pytest.mark.parametrize("name", CHAINS)
def test_scores_tokens_and_generator_are_stocks(name):
    for seed, (vocabulary, ties) in enumerate(itertools.product([61, 1003, 9001], [False, True])):
        logits, ids = logits_and_ids(vocabulary, seed, ties)
        given = logits.clone()
        expected = stock.LogitsProcessorList(CHAINS[name]())(ids, logits.clone())
        torch.manual_seed(seed)
        drawn, state = torch.multinomial(expected.softmax(-1), 1)[:, 0].tolist(), torch.get_rng_state()

        torch.manual_seed(seed)
        tokens, scores = ours(CHAINS[name](), logits, ids)
        assert torch.equal(scores, expected)
        assert tokens == drawn and torch.equal(torch.get_rng_state(), state)
        assert ours(CHAINS[name](), logits, ids, do_sample=False)[0] == expected.argmax(-1).tolist()
        assert torch.equal(logits, given)

        torch.manual_seed(seed)
        assert ours(CHAINS[name](), logits, ids, rows=[2])[0] == drawn[2:]
        assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("length", [0, 1, 2, 3, 6])
def test_whispers_timestamps_are_stocks(length):
    config = GenerationConfig(no_timestamps_token_id=29, eos_token_id=20, max_initial_timestamp_index=5)
    processor = stock.WhisperTimeStampLogitsProcessor(config, begin_index=3)
    for seed in range(20):
        logits, ids = logits_and_ids(61, seed)
        logits[:, 30:] -= seed % 4
        ids = ids[:, : 3 + length] + 10
        assert torch.equal(ours([processor], logits, ids)[1], processor(ids, logits))


def test_equal_scores_that_top_p_cuts_through_give_stocks_sample():
    chain = [stock.TopKLogitsWarper(30), stock.TopPLogitsWarper(0.51), stock.MinPLogitsWarper(0.01)]
    for seed in range(40):
        logits, ids = logits_and_ids(61, seed)
        torch.manual_seed(seed)
        expected = torch.multinomial(stock.LogitsProcessorList(chain)(ids, logits.sign()).softmax(-1), 1)
        torch.manual_seed(seed)
        assert ours(chain, logits.sign(), ids)[0] == expected[:, 0].tolist()


@pytest.mark.parametrize("earlier", [0, 1, 623, 624, 625])
@pytest.mark.parametrize("vocabulary", [1, 156, 1000])
@pytest.mark.parametrize("is_native", [True, False])
def test_the_noise_is_torchs_wherever_the_generator_stands(earlier, vocabulary, is_native, monkeypatch):
    assert noise._is_torchs_way()
    monkeypatch.setattr(noise, "_is_torchs_way", lambda: is_native)

    def start():
        torch.manual_seed(earlier)
        torch.randn(1)  # which leaves a second normal value waiting
        torch.rand(earlier)

    start()
    expected, after = torch.empty(2, vocabulary).exponential_().numpy(), torch.randn(3)
    start()
    places = np.arange(0, vocabulary, 7)
    whole, some = noise.exponential_noise((2, vocabulary), [0, 1], [None, places])
    np.testing.assert_allclose(whole, expected[0], rtol=2e-7)
    np.testing.assert_allclose(some, expected[1, places], rtol=2e-7)
    assert torch.equal(torch.randn(3), after)


def test_threads_never_get_the_same_noise():
    def draw(_):
        return noise.exponential_noise((1, 2000), [0], [None])[0].tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(draw, range(400)))) == 400


def test_a_seed_that_is_set_during_a_draw_is_not_lost(monkeypatch):
    expected = torch.empty(9).exponential_(generator=torch.Generator().manual_seed(77))
    draw_words, seeds = core.native.draw_words, [77]

    def interrupted(*arrays):
        draw_words(*arrays)
        if seeds:
            torch.manual_seed(seeds.pop())

    assert noise._is_torchs_way()
    monkeypatch.setattr(core.native, "draw_words", interrupted)
    np.testing.assert_allclose(noise.exponential_noise((1, 9), [0], [None])[0], expected, rtol=2e-7)


@pytest.mark.parametrize("state", [torch.zeros(5056), torch.full([5056], 255), torch.get_rng_state()[:100]])
def test_the_core_refuses_what_is_no_generators_state(state):
    with pytest.raises(ValueError, match="generator"):
        core.native.draw_words(state.to(torch.uint8), torch.empty(8000, dtype=torch.uint8))


@pytest.mark.parametrize("name", ["nothing", "top-k", "top-p", "the usual"])
@pytest.mark.parametrize(("places", "value"), [(77, math.nan), (77, math.inf), (slice(None), -math.inf)])
def test_scores_that_give_no_chances_raise_as_in_stock(name, places, value):
    logits, ids = logits_and_ids(9001, 0)
    logits[1, places] = value
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        ours(CHAINS[name](), logits, ids)
    expected = stock.LogitsProcessorList(CHAINS[name]())(ids, logits).argmax(-1)
    assert ours(CHAINS[name](), logits, ids, do_sample=False)[0] == expected.tolist()


def test_what_a_processor_keeps_is_not_written_to():
    logits, ids = logits_and_ids(61, 0)
    fixed = logits.flip(1)
    ours([lambda ids, scores: fixed, *CHAINS["the usual"]()], logits, ids)
    assert torch.equal(fixed, logits.flip(1))


def test_a_processor_that_writes_in_place_after_a_stock_one_leaves_the_logits():
    logits, ids = logits_and_ids(61, 0)
    _, scores = ours([stock.MinLengthLogitsProcessor(1, 3), lambda ids, scores: scores.neg_()], logits, ids)
    assert torch.equal(scores, -logits)


def test_a_subclass_or_a_replaced_method_is_called(monkeypatch):
    class Colder(stock.TemperatureLogitsWarper):
        def __call__(self, input_ids, scores):
            return scores * 8

    logits, ids = logits_and_ids(61, 0)
    assert torch.equal(ours([Colder(2.0)], logits, ids)[1], logits * 8)
    monkeypatch.setattr(stock.TemperatureLogitsWarper, "__call__", Colder.__call__)
    assert torch.equal(ours([stock.TemperatureLogitsWarper(2.0)], logits, ids)[1], logits * 8)


def test_numpys_error_settings_do_not_matter():
    logits, ids = logits_and_ids(1003, 0)
    with np.errstate(all="raise"):
        assert ours(CHAINS["top-p"](), logits * 1e4, ids)[0] == logits.argmax(-1).tolist()
