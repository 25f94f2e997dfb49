import json
import re

import pytest
import torch
from scipy import stats

import headwise as hw
from headwise.bench import generation
from headwise.bench.quality import Quality
from headwise.bench.sample_inputs import sample_inputs
from headwise.data.batching import batched, piece_of
from headwise.data.samples import PASSAGES
from tests.bench.helpers import saved
from tests.data.tokenizer import tokenizer_for
from tests.tiny_models import VOCAB, tiny_inputs, tiny_model


@pytest.mark.parametrize("has_data", [False, True])
def test_nothing_slows_the_timed_model_by_viewing_its_weights(has_data, bench, texts, tmp_path, monkeypatch):
    explained, time_pair = [], generation.time_pair

    def spy(stock, ours, **options):
        timing = time_pair(stock, ours, **options)
        explained.extend(hw.explain_model(ours.__self__.model))
        return timing

    monkeypatch.setattr(generation, "time_pair", spy)
    bench(saved(tmp_path, "llama"), "--precision", "int8", *(["--data", texts] if has_data else ["--length", 12]))
    assert explained and not [part for part in explained if "read again" in part.reason]


def random_texts(*shape):
    return torch.randint(3, VOCAB, shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
@pytest.mark.parametrize("prepare", [hw.accelerate, lambda model: model])
def test_a_model_writes_the_text_whatever_its_own_settings(family, prepare):
    model, texts = prepare(tiny_model(family)), random_texts(2, 12)
    texts[:, 7] = model.generation_config.eos_token_id
    texts[:, 9:] = texts[:, 1:4]  # a draft guesses the last of these
    model.generation_config.update(do_sample=True, num_beams=2, no_repeat_ngram_size=2, max_time=0.0, max_length=3)
    prompt = {"input_ids": texts[:, :6], "attention_mask": torch.ones(2, 6, dtype=torch.long)}
    assert torch.equal(generation.Dictation(model, prompt, texts[:, 6:]).run(), texts)


@pytest.mark.parametrize("family", ["t5", "bart", "whisper"])
@pytest.mark.parametrize("prepare", [hw.accelerate, lambda model: model])
def test_an_encoder_decoder_writes_every_token_that_is_counted(family, prepare):
    model, batch = prepare(tiny_model(family)), tiny_inputs(family)
    batch["decoder_input_ids"][:, 2] = model.generation_config.eos_token_id
    prompt, tokens = generation._translation(model, [batch])
    assert tokens.shape == (2, 4) and torch.equal(generation.Dictation(model, prompt, tokens).run()[:, 1:], tokens)


def test_the_first_token_is_timed_apart_from_the_rest(monkeypatch):
    """Each model takes its own number of seconds for every slot that it reads."""
    now = [0.0]

    def slow(seconds):
        def spend(_, ids):
            now[0] += seconds * ids[0].shape[1]

        model = tiny_model("llama")
        model.get_input_embeddings().register_forward_pre_hook(spend)
        return model

    monkeypatch.setattr(generation, "clock", lambda device: now[0])
    rows = [piece_of({"input_ids": random_texts(length).tolist()}) for length in (4, 5, 11, 14)]
    found = generation.compare_generation(slow(6), slow(2), list(batched(rows, examples=2)), rounds=1)
    assert found == (2, 6, 5, (36, 12), (3, 1))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "least", "most"), [("float32", 0, 1e-7), ("int4", 1e-7, 0.1)])
def test_a_generating_model(precision, least, most, bench, tmp_path):
    report = json.loads(bench(saved(tmp_path, "llama"), "--length", 12, "--precision", precision, "--json"))
    found = report["generation"]
    assert (found["texts"], found["prompt_tokens"], found["new_tokens"]) == (1, 6, 6)
    assert found["tokens_a_second"]["headwise"] == pytest.approx(1e3 / found["later_token"]["headwise_ms"])
    assert report["agreement"]["examples"] == report["divergence"]["examples"] == len(PASSAGES)
    assert least <= report["divergence"]["mean"] < most


@pytest.mark.slow
def test_a_bfloat16_checkpoint_and_its_rounded_folder(bench, texts, tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(original := tmp_path / "original")
    hw.save(hw.accelerate(hw.load(original), precision="int8"), rounded := tmp_path / "rounded")
    for folder in (original, rounded):
        tokenizer_for().save_pretrained(folder)
    for folder, dtype, name in ((original, "bfloat16", "bfloat16"), (rounded, "float32", "int8")):
        shown = bench(folder, "--data", texts, "--length", 12, "--dtype", dtype)
        assert f"headwise ({name}) ms" in shown
        for part in ("first token", "Tokens a second", "Same prediction", "KL divergence for each token"):
            assert part in shown


def test_a_text_too_short_to_continue_and_no_tokenizer(bench, tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    report = json.loads(bench(tmp_path, "--length", 3, "--json"))
    assert report["generation"] is report["divergence"] is report["agreement"] is None
    assert "whole model" in bench(tmp_path, "--length", 3)


@torch.no_grad()
def test_the_divergence_and_its_interval_are_over_distinct_texts():
    stock, other, texts = tiny_model("llama"), tiny_model("llama", seed=1), random_texts(5, 9)
    expected, found = (model(texts).logits.double().softmax(-1) for model in (stock, other))
    each = stats.entropy(expected, found, axis=-1).mean(1)
    interval = tuple(stats.ttest_1samp(each, 0).confidence_interval())
    for copies in (1, 3):
        batches = batched([piece_of({"input_ids": text}) for text in texts.tolist() * copies], examples=4)
        estimate = Quality(stock, batches).divergence(other)
        assert (estimate.mean, *estimate.interval) == pytest.approx((each.mean(), *interval), rel=1e-3)
        assert estimate.examples == 5


@torch.no_grad()
def test_padding_is_no_part_of_the_divergence():
    stock, other = tiny_model("gpt2"), tiny_model("gpt2", seed=1)
    rows = [piece_of({"input_ids": random_texts(length).tolist()}) for length in (3, 11)]
    alone, padded = (Quality(stock, batched(rows, examples=size)).divergence(other) for size in (1, 2))
    assert padded.mean == pytest.approx(alone.mean, rel=1e-4)


def test_a_long_sample_text_does_not_come_round_again():
    words = re.findall(r"\w+", " ".join(PASSAGES).lower())
    model = tiny_model("llama", max_position_embeddings=2048)
    runs = sample_inputs(model, tokenizer_for(words), 1, 2048).inputs["input_ids"][0].unfold(0, 6, 1)
    assert len(runs.unique(dim=0)) == len(runs)
