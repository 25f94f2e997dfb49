from functools import cache

import torch

import headwise as hw
from tests.tiny_models import CAUSAL, tiny_model


@cache
def eager_and_patched(family):
    """Two models with the same weights, shared between tests: do not change them."""
    return tiny_model(family, attn_implementation="eager"), hw.patch(tiny_model(family))


def main_output(outputs):
    return outputs["logits" if "logits" in outputs else "last_hidden_state"]


def real_rows(family, inputs):
    """The output rows that see a key in every layer. Eager attention spreads the weight of the others evenly."""
    return inputs["attention_mask"].cumsum(-1) > 0 if family in CAUSAL else ...


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=1e-4)
