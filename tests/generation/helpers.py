"""Prompts, and ways to compare generations."""

import copy

import torch

import headwise as hw
from tests.acceleration.helpers import decoder

EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
ENDLESS = {"eos_token_id": None}
# Only these three can follow, in a cycle or not, so drafts are often right and often wrong.
FEW_WORDS = {"suppress_tokens": [token for token in range(64) if token not in (5, 6, 7)]}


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
