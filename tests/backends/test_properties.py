"""Random calls against the float64 formula."""

import os

import pytest
import torch

import headwise as hw
from tests import formula
from tests.cases import LENGTHS, check_gradients, check_output, random_case

ROUNDS = int(os.environ.get("HEADWISE_TEST_ROUNDS", "100"))
SHORT = LENGTHS[:-3]


def test_outputs(backend):
    for seed in range(2 * ROUNDS):
        check_output(random_case(seed))


@pytest.mark.parametrize("rounds_inside", [False, True])
def test_these_checks_refuse_zeros_and_halves(rounds_inside):
    for seed in range(40):
        case = random_case(seed, dtypes=(torch.bfloat16,), lengths=SHORT)
        if not case.formula().any():
            continue
        for factor in (0, 0.5):

            def wrong(case=case, factor=factor, **inputs):
                return case.ours(**inputs) * factor

            with pytest.raises(AssertionError, match="is over"):
                check_output(case, wrong(), rounds_inside)
            with pytest.raises(AssertionError, match="is over"):
                check_gradients(case, wrong, rounds_inside=rounds_inside)


def test_few_queries_against_many_keys(backend):
    for seed in range(ROUNDS):
        check_output(random_case(seed, lengths=(1, 1, 2, 4, 7), key_lengths=(255, 256, 257, 600, 1025)))


def test_few_queries_against_few_keys(backend):
    for seed in range(2 * ROUNDS):
        check_output(random_case(seed, lengths=(2, 3, 5, 8, 9, 10, 13, 16, 19, 24), head_sizes=(16, 32, 48, 112, 144)))


@pytest.mark.slow
def test_long_calls_on_three_threads(backend, threads):
    threads(3)
    for seed in range(ROUNDS // 12):
        case = random_case(seed, lengths=(300, 577), head_sizes=(8, 20, 64))
        check_output(case)
        check_gradients(case)


def test_gradients(backend):
    for seed in range(ROUNDS):
        check_gradients(random_case(seed))


@pytest.mark.slow
def test_additive_scores(backend):
    for seed in range(ROUNDS // 2):
        case = random_case(seed, lengths=SHORT, additive=True)
        check_output(case)
        check_gradients(case)


def test_float64_goes_to_the_reference():
    for seed in range(ROUNDS // 4):
        case = random_case(seed, dtypes=(torch.float64,), lengths=SHORT)
        assert hw.explain(case.q, case.k, case.v).backend == "reference"
        torch.testing.assert_close(case.ours(), case.formula(), atol=1e-9, rtol=1e-9)


@pytest.mark.parametrize("additive", [False, True])
def test_weights_and_their_parts(additive):
    for seed in range(ROUNDS // 2):
        case = random_case(seed, dtypes=(torch.float64,), lengths=SHORT, additive=additive)
        exact = formula.weights_of(case.q, case.k, case.visible, **case.options)
        torch.testing.assert_close(hw.attention_weights(case.q, case.k, case.mask, **case.options), exact)
        part = hw.attention_weights(case.q, case.k, case.mask, heads=[-1, 0], rows=slice(1, None, 2), **case.options)
        torch.testing.assert_close(part, exact[:, [-1, 0], 1::2])


@pytest.mark.slow
def test_statistics(backend, threads):
    for seed in range(ROUNDS):
        threads(1 + seed % 3)
        case = random_case(seed, lengths=SHORT if seed % 5 == 0 else LENGTHS, additive=seed % 5 == 0)
        stats = hw.attention_stats(case.q, case.k, case.mask, **case.options)
        sinks = case.as_float64().get("sink_logits")
        scores = formula.scores_of(**case.score_options())
        weights = formula.weights_of(**case.score_options(), sink_logits=sinks)
        distances = (
            formula.positions(case.q, case.k, case.options.get("offset")) - torch.arange(case.k.shape[2])
        ).abs()
        logsumexp = scores.logsumexp(3) if sinks is None else scores.logsumexp(3).logaddexp(sinks[:, None])
        rounding = 4e-6 * (1 + formula.largest(scores))
        for found, exact, size in (
            (stats.logsumexp, logsumexp, 1),
            (stats.entropy, -torch.xlogy(weights, weights).sum(3), 1),
            (stats.distance, (weights * distances).sum(3), 1 + distances.max().item()),
            (stats.key_totals, weights.sum(2), case.q.shape[2]),
        ):
            torch.testing.assert_close(found.double(), exact, atol=rounding * size, rtol=0, msg=str(case))
        empty = (scores == -torch.inf).all(3)
        assert torch.equal(stats.top_key == -1, empty), case
        assert not stats.entropy[empty].any() and not stats.distance[empty].any()
        picked = scores.gather(3, stats.top_key.clamp(min=0)[..., None])[..., 0]
        assert (picked >= scores.amax(3) - rounding).all(), case
