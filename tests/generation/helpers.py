"""Prompts, and ways to compare generations."""

import copy
import random

import torch

import headwise as hw
from tests.acceleration.helpers import decoder

EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
ENDLESS = {"eos_token_id": None}
# Only these three can follow, in a cycle or not, so drafts are often right and often wrong.
FEW_WORDS = {"suppress_tokens": [token for token in range(64) if token not in (5, 6, 7)]}
_SAMPLING = {"temperature": [0.3, 1.0, 1.4], "top_k": [0, 3, 50], "top_p": [1.0, 0.6, 0.9], "min_p": [None, None, 0.2]}
_SETTINGS = {
    "repetition_penalty": [1.0, 1.0, 1.2, 0.7],
    "no_repeat_ngram_size": [0, 0, 0, 6],
    "eos_token_id": [None, 2, [5, 9, 17, 30, 41]],
    "min_new_tokens": [None, 8],
    "suppress_tokens": [None, FEW_WORDS["suppress_tokens"]],
    "max_new_tokens": [9, 20],
}
_BEAM_SETTINGS = {
    "num_beams": [2, 3, 5],
    "num_return_sequences": [1, 2],
    "length_penalty": [1.0, 1.0, 0.0, 2.0, -0.5],
    "early_stopping": [False, True, "never"],
    "eos_token_id": [None, 2, [5, 9, 17, 30, 41], list(range(3, 25))],
    "repetition_penalty": [1.0, 1.0, 1.3],
    "no_repeat_ngram_size": [0, 2],
    "min_new_tokens": [None, 4],
    "bad_words_ids": [None, [[11], [12]]],
    "forced_eos_token_id": [None, None, 9],
    "renormalize_logits": [False, False, True],
    "max_new_tokens": [6, 14],
}


def drawn_options(seed):
    """Those of a greedy search, or of sampling."""
    choose = random.Random(seed).choice
    options = {name: choose(values) for name, values in _SETTINGS.items()} | choose([{}, EVERYTHING])
    if choose([True, False]):
        options |= {name: choose(values) for name, values in _SAMPLING.items()}
        options |= {"do_sample": True, "num_return_sequences": choose([1, 1, 2])}
    return options


def drawn_beams(seed):
    """The options of a beam search."""
    choose = random.Random(seed).choice
    return {name: choose(values) for name, values in _BEAM_SETTINGS.items()} | choose([{}, EVERYTHING])


def pair(family="llama", precision="float32", **config):
    """A stock model, and its accelerated copy."""
    stock = decoder(family, **config)
    return stock, hw.accelerate(copy.deepcopy(stock), precision=precision)


def prompt(texts=1, length=9, seed=0):
    """Each text after the first has two more pads on its left."""
    keep = (torch.arange(length) >= 2 * torch.arange(texts)[:, None] % length).long()
    ids = torch.randint(3, 64, keep.shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids * keep, "attention_mask": keep}


def seeded(generate, *args, seed=0, **options):
    """The result, and the generator's state after it."""
    torch.manual_seed(seed)
    return generate(*args, **options), torch.get_rng_state()


def stock_loop(model):
    """transformers' own loop, over the model's fused forward."""
    return lambda *args, **options: type(model).generate(model, *args, **options)


def assert_same(found, expected, tolerance=0.0):
    (found, state), (expected, expected_state) = found, expected
    assert type(found) is type(expected) and torch.equal(state, expected_state)
    if torch.is_tensor(found):
        found, expected = {"sequences": found}, {"sequences": expected}
    assert found.keys() == expected.keys()
    assert found["sequences"].tolist() == expected["sequences"].tolist()
    for name in found.keys() - {"cache"}:
        torch.testing.assert_close(found[name], expected[name], atol=tolerance, rtol=tolerance)
    if "cache" in found:
        assert found["cache"].get_seq_length() == expected["cache"].get_seq_length()


class Streamer:
    """Keeps what it is given, and runs `actions[n]` after the nth new token."""

    def __init__(self, actions=()):
        self.calls, self.actions = [], dict(actions)

    def put(self, tokens):
        self.calls.append(tokens)
        self.actions.get(len(self.calls) - 1, lambda: None)()

    def end(self):
        self.calls.append(None)
