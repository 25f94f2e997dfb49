"""The guesses, counted in passes over texts that are known beforehand."""

import random

from headwise.generation.drafts import MOST_ROWS, Drafter, draft


def words(count, seed=0, vocabulary=5000):
    return random.Random(seed).choices(range(vocabulary), k=count)


def passes_and_rows(prompt, answer):
    drafter, done, passes, rows = Drafter(prompt + answer[:1]), 1, 0, 0
    while done < len(answer):
        guessed = [token for (token,) in draft([drafter], len(answer) - done - 1)]
        passes, rows = passes + 1, rows + 1 + len(guessed)
        for guess in [*guessed, None]:
            drafter.add(answer[done])
            done += 1
            if guess != answer[done - 1]:
                break
    return passes, rows


def test_a_quotation_takes_few_passes():
    prompt = words(400)
    assert passes_and_rows(prompt, prompt[100:300])[0] <= 16


def test_a_quotation_is_taken_up_again_after_a_changed_word():
    prompt = words(400, vocabulary=60)  # so each token also stands in many wrong places
    answer = [token if place % 20 else 99 for place, token in enumerate(prompt[100:300], 1)]
    assert passes_and_rows(prompt, answer)[0] <= 42


def test_a_loop_is_guessed_past_the_end_of_the_text():
    assert draft([Drafter([9] + [1, 2, 3] * 9)], 8) == [(1,), (2,), (3,), (1,), (2,), (3,), (1,), (2,)]


def test_guesses_stop_where_they_fail():
    passes, rows = passes_and_rows(words(400, vocabulary=200), words(1000, seed=1, vocabulary=200))
    assert rows < 1.05 * passes


def test_guesses_start_again_when_a_quotation_does():
    prompt, noise = words(400, vocabulary=200), words(300, seed=1, vocabulary=200)
    assert passes_and_rows(prompt, noise + prompt[:200])[0] - passes_and_rows(prompt, noise)[0] <= 22


def test_a_batch_shares_the_rows_and_needs_a_guess_for_every_text():
    looping = [Drafter([token] * 40) for token in (4, 5)]
    assert draft(looping, 100) == [(4, 5)] * (MOST_ROWS // 2 - 1)
    assert draft([looping[0], Drafter([1, 2, 3])], 100) == []


def test_the_shortest_texts():
    drafter = Drafter([7])
    assert draft([drafter], 5) == []
    drafter.add(7)
    assert draft([drafter], 5) == [(7,)]
    assert draft([drafter], 0) == []
