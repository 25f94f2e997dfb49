"""The circuit for indirect objects in GPT-2 (Wang et al. 2022, "Interpretability in the Wild")."""

import pytest
import torch
import transformers

import headwise as hw
from headwise.analysis.causes.answers import CaseReader
from headwise.running.runner import Runner

pytestmark = pytest.mark.pretrained

PAIRS = [("Mary", "John"), ("Tom", "James"), ("Dan", "Sarah"), ("Martin", "Amy"), ("Paul", "Kate"), ("Alice", "Ben")]
PAIRS += [("Laura", "David"), ("Michael", "Rachel")]
# Each name receives the bag twice: once when it comes first, and once when it comes second.
NAMES = [order for pair in PAIRS for order in (pair, pair, pair[::-1], pair[::-1])]
PROMPT = "When {} and {} went to the shop, {} gave a bag to"


@pytest.fixture(scope="module")
def task():
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    orders = [pair if number % 2 else pair[::-1] for number, pair in enumerate(NAMES)]
    clean, corrupt = (
        tokenizer(
            [PROMPT.format(*order, pair[giver]) for order, pair in zip(orders, NAMES, strict=True)], return_tensors="pt"
        )
        for giver in (1, 0)
    )
    right, wrong = torch.tensor([tokenizer.encode(f" {first} {second}") for first, second in NAMES]).T
    return model, clean, corrupt, right, wrong


def test_name_movers_write_the_answer_and_negative_ones_oppose_it(task):
    model, clean, _, right, wrong = task
    parts = hw.attribute_logits(model, clean, right, against=wrong).heads
    ranked = sorted(parts, key=parts.get)
    assert set(ranked[-2:]) == {"9.9", "9.6"} and set(ranked[:2]) == {"10.7", "11.10"}


def test_patching_finds_the_heads_that_inhibit_the_subject(task):
    model, clean, corrupt, right, wrong = task
    rows = torch.arange(len(right))
    effects = hw.trace_heads(
        model, clean, corrupt, lambda out: out.logits[:, -1][rows, right] - out.logits[:, -1][rows, wrong]
    )
    assert {"7.3", "7.9", "8.6", "8.10"} <= set(sorted(effects, key=effects.get)[-10:])


def test_answers_are_spelt_as_gpt2_would_write_them(task):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    reader = CaseReader(Runner(task[0]), tokenizer, exact=False)
    cases = [
        ('He said "yes"', "and", " and"),
        ("It was (Tom)", "who", " who"),
        ("In 17", "32", "32"),
        ('He said "', "no", "no"),
    ]
    for prompt, given, traced in cases:
        assert tokenizer.decode([reader._number(prompt, given)]) == traced
    with pytest.raises(ValueError, match="is 2 tokens"):
        reader._number("The word is", " ization")
