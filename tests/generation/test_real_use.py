"""Trained models, and a long run."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import headwise as hw
from headwise.data.media import read_sound
from tests.generation.helpers import EVERYTHING, FEW_WORDS, assert_same, pair, prompt, seeded, stock_loop

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
SOUNDS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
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


@pytest.mark.pretrained
@pytest.mark.parametrize("task", ["translate English to German", "summarize"])
def test_t5_writes_what_stock_does(task, passes):
    stock, tokenizer = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5),
        transformers.AutoTokenizer.from_pretrained(T5),
    )
    model = hw.load(T5, precision="float32")
    for texts, beams in (([PASSAGE], 1), (PASSAGE.split(". "), 4)):
        call = {**tokenizer([f"{task}: {text}" for text in texts], padding=True, return_tensors="pt")}
        call |= {"num_beams": beams, "max_new_tokens": 40, "no_repeat_ngram_size": 3}
        passes.clear()
        found = seeded(model.generate, **call)
        assert_same(found, seeded(stock.generate, **call))
        assert passes
        assert (task, beams) != ("summarize", 1) or len(passes) < found[0].shape[1] / 1.5  # as it quotes its source


@pytest.mark.pretrained
@pytest.mark.skipif(not (SOUNDS.exists() or os.environ.get("CI")), reason="needs Debian's asterisk-core-sounds-en-wav")
def test_whispers_pipeline_hears_what_stocks_does(passes):
    def transcribed(pipeline, sound, times, settings):
        options = {"return_timestamps": times, "return_language": True, "generate_kwargs": settings}
        return seeded(pipeline, sound.copy(), **options)[0]

    stock, ours = (transformers.pipeline("automatic-speech-recognition", model="openai/whisper-tiny") for _ in range(2))
    hw.accelerate(ours)
    clip = read_sound(SOUNDS / "vm-newpassword.wav", 16_000, 30).samples
    long = np.concatenate([clip, np.zeros(27 * 16_000, np.float32), clip])
    fallback = {"temperature": (0.0, 0.4), "logprob_threshold": -0.1, "no_speech_threshold": 0.6, "num_beams": 1}
    for call in ((clip, False, {}), (long, True, fallback), (clip, "word", {"num_beams": 1}), (clip, True, {})):
        passes.clear()
        found = transcribed(ours, *call)
        assert found == transcribed(stock, *call) and "your new password" in found["text"]
        assert passes or call[1] == "word"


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
