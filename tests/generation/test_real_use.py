"""A trained model, and a long run."""

import sys
from pathlib import Path

import pytest
import torch
import transformers

import headwise as hw
from tests.generation.helpers import EVERYTHING, FEW_WORDS, assert_same, pair, prompt, seeded, stock_loop

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "The lighthouse on the northern cape was built in 1854, after two grain ships were lost on the reef in a single "
    "winter. Its first keeper, a retired pilot, lived there with his family for thirty years, and rowed to the village "
    "once a week for oil and bread. The lamp has been electric since 1932."
)


@pytest.mark.pretrained
def test_a_chat_model_quotes_in_few_passes_and_samples_as_the_stock_loop_does(passes):
    model = hw.accelerate(transformers.AutoModelForCausalLM.from_pretrained(NAME), precision="int8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    chat = [{"role": "user", "content": f"Repeat this passage with its spelling corrected.\n\n{PASSAGE}"}]
    call = {
        **tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt"),
        "max_new_tokens": 64,
    }

    found = seeded(model.generate, **call, **EVERYTHING)
    assert len(found[0].logits) > 4 * len(passes) > 0
    assert_same(found, seeded(stock_loop(model), **call, **EVERYTHING))

    call |= {"do_sample": True, "temperature": 1.2, "top_p": 0.9, "repetition_penalty": 1.1}
    assert_same(seeded(model.generate, **call), seeded(stock_loop(model), **call))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_a_thousand_generations():
    def resident_pages_after(seeds):
        for seed in seeds:
            model.generate(**prompt(1 + seed % 3, 40, seed), **FEW_WORDS, max_new_tokens=12, do_sample=seed % 2 == 0)
        return int(Path("/proc/self/statm").read_text().split()[1])

    _, model = pair(head_dim=64)  # so a cache that leaked would be over 100 KB
    torch.manual_seed(0)
    before = resident_pages_after(range(100))
    assert resident_pages_after(range(1000)) - before < 1000
