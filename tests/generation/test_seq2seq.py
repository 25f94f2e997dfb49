"""Our loops over encoder-decoders, and under Whisper's own `generate`."""

import copy
from contextlib import ExitStack

import pytest
import torch
import transformers

import headwise as hw
from headwise.backends.cpu import packed
from tests.generation.helpers import (
    ENDLESS,
    EVERYTHING,
    FEW_WORDS,
    Streamer,
    assert_same,
    drawn_beams,
    drawn_options,
    prompt,
    seeded,
    stock_loop,
)
from tests.tiny_models import tiny_model

TEXT = ["t5", "bart"]


def pair(family, precision="float32", **config):
    stock = tiny_model(family, **config)
    return stock, hw.accelerate(copy.deepcopy(stock), precision=precision)


def source(texts=2, seed=0):
    """Padded on the right."""
    return {name: each.flip(1) for name, each in prompt(texts, seed=seed).items()}


@pytest.fixture
def encodings(monkeypatch):
    """How many texts each pass of an encoder had, and then how many each projection of its states had."""
    seen, run, project = ([], []), packed.Stack.__call__, packed.Stack.project_source

    def counted(self, *args, **options):
        states = run(self, *args, **options)
        seen[0].extend([] if options.get("source") else [len(states.last)])
        return states

    monkeypatch.setattr(packed.Stack, "__call__", counted)
    monkeypatch.setattr(packed.Stack, "project_source", lambda *args: seen[1].append(len(args[1])) or project(*args))
    return seen


@pytest.mark.parametrize("draw", [drawn_options, drawn_beams])
@pytest.mark.parametrize("family", TEXT)
def test_a_grid_of_settings_gives_stocks_results(family, draw, passes, encodings):
    stock, model = pair(family)
    for seed in range(8 * TEXT.index(family), 8 * TEXT.index(family) + 8):
        call = source(1 + seed % 3, seed) | draw(seed) | {"min_new_tokens": 2}
        for seen in (passes, *encodings):
            seen.clear()
        assert_same(seeded(model.generate, **call), seeded(stock.generate, **call), 3e-4)
        assert passes and encodings == ([1 + seed % 3], [1 + seed % 3])


@pytest.mark.parametrize("family", TEXT)
def test_drafts_come_from_the_source_and_change_no_bit(family, passes):
    _, model = pair(family, "int8")
    text = torch.arange(10, 40)[None]
    quoting = {"sequence_bias": [[[10], 50.0], *([[token, token + 1], 100.0] for token in range(10, 39))]}
    for options, most_passes in ((quoting, 12), (FEW_WORDS | {"do_sample": True}, 29)):
        call = {"input_ids": text, "max_new_tokens": 30} | options | ENDLESS | EVERYTHING
        passes.clear()
        assert_same(seeded(model.generate, **call), seeded(stock_loop(model), **call))
        assert len(passes) <= most_passes and max(map(max, passes)) > 1


def encoded(model, call):
    return {"attention_mask": call["attention_mask"], "encoder_outputs": model.get_encoder()(**call)}


_STARTS = torch.tensor([[0, 0, 9, 8], [1, 7, 6, 5]])
OTHER_CALLS = {
    "no mask": lambda model, call: {"input_ids": call["input_ids"]},
    "padding on the left": lambda model, call: prompt(2),
    "the encoder's outputs": encoded,
    "embeddings": lambda model, call: {"inputs_embeds": model.get_encoder().embed_tokens(call["input_ids"])},
    "a start": lambda model, call: call | {"decoder_input_ids": _STARTS + 3},
    "a padded start": lambda model, call: (
        call | {"decoder_input_ids": _STARTS, "decoder_attention_mask": _STARTS.sign()}
    ),
    "a cache of the caller's": lambda model, call: (
        call | {"cache": transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())}
    ),
    "no cache": lambda model, call: call | {"use_cache": False},
    "a static cache": lambda model, call: call | {"cache_implementation": "static"},
    "a prompt in chunks": lambda model, call: call | {"prefill_chunk_size": 2},
    "hidden states": lambda model, call: call | {"output_hidden_states": True},
    "the source's runs banned": lambda model, call: call | {"encoder_no_repeat_ngram_size": 1},
}


@pytest.mark.parametrize("name", OTHER_CALLS)
@pytest.mark.parametrize("family", TEXT)
@torch.no_grad()
def test_other_calls_give_stocks_results(family, name):
    def run(model, beams):
        call = OTHER_CALLS[name](model, source())
        return seeded(model.generate, **call, **EVERYTHING, max_new_tokens=5, num_beams=beams)

    stock, model = pair(family)
    for beams in (1, 3):
        assert_same(run(model, beams), run(stock, beams), 3e-4)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 2}], ids=["greedy", "samples"])
@pytest.mark.parametrize("family", TEXT)
def test_a_gate_after_a_row_has_finished(family, options, passes):
    def run(model):
        with ExitStack() as stack:
            gates = {head: 0.0 for head in hw.list_heads(model) if str(head).startswith("cross.0")}
            streamer = Streamer({4: lambda: stack.enter_context(hw.gate_heads(model, gates)), 8: stack.close})
            stop = [lambda ids, _: torch.arange(len(ids)) == 0]
            call = {"max_new_tokens": 12, "suppress_tokens": [2], "streamer": streamer, "stopping_criteria": stop}
            return seeded(model.generate, **source(), **call, **options)

    stock, model = pair(family)
    assert_same(run(model), run(stock))
    assert passes and not any(each[0] for each in passes)


@pytest.mark.parametrize("family", [*TEXT, "marian"])
def test_a_pruned_model(family, passes):
    stock = tiny_model(family)
    heads = hw.list_heads(stock)
    hw.remove_heads(stock, [*heads[::5], *(head for head in heads if str(head).startswith("cross.1"))])
    model = hw.accelerate(copy.deepcopy(stock))
    for beams in (1, 3):
        call = source() | EVERYTHING | {"max_new_tokens": 6, "num_beams": beams}
        assert_same(seeded(model.generate, **call), seeded(stock.generate, **call), 3e-4)
    assert passes


def test_a_recording_follows_the_returned_beams():
    def run(model):
        with hw.record(model) as maps:
            model.generate(**source(), num_beams=3, max_new_tokens=5)
        return {str(head): values for head, values in maps.items()}

    stock, model = pair("bart")
    torch.testing.assert_close(run(model), run(stock), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def whispers():
    """Words are below 30, and times from 40 on. A window is 20 frames."""
    tokens = {"eos_token_id": 30, "pad_token_id": 30, "bos_token_id": 30, "decoder_start_token_id": 31}
    stock = tiny_model("whisper", **tokens, max_target_positions=40)
    stock.generation_config = transformers.GenerationConfig(
        **tokens,
        lang_to_id={"<|en|>": 32, "<|de|>": 33, "<|fr|>": 34},
        task_to_id={"translate": 35, "transcribe": 36},
        prev_sot_token_id=37,
        no_timestamps_token_id=39,
        max_initial_timestamp_index=3,
        suppress_tokens=[4, *range(31, 39), *range(51, 64)],
        begin_suppress_tokens=[5, 30],
        is_multilingual=True,
        alignment_heads=[[0, 1], [1, 2]],
        max_new_tokens=10,
    )
    return stock, hw.accelerate(copy.deepcopy(stock))


def sounds(frames):
    features = torch.randn(2, 8, frames, generator=torch.Generator().manual_seed(frames))
    keep = torch.arange(frames) < torch.tensor([[frames], [frames - 8]])
    return {"input_features": 3 * features, "attention_mask": keep.long()}


_FALLBACK = {"temperature": (0.0, 0.4, 1.0), "logprob_threshold": -1.5, "no_speech_threshold": 0.9}
WHISPER_CALLS = {
    "a language to detect": (20, {}),
    "a language and a task": (20, {"language": ["de", "en"], "task": "translate"}),
    "a prompt": (20, {"prompt_ids": torch.tensor([37, 8, 9])}),
    "times": (20, {"return_timestamps": True, "return_segments": True}),
    "everything returned": (20, EVERYTHING | {"force_unique_generate_call": True}),
    "rising temperatures": (20, _FALLBACK),
    "long": (70, {}),
    "long, after the text so far": (70, {"condition_on_prev_tokens": True}),
    "long, with rising temperatures": (70, _FALLBACK | {"condition_on_prev_tokens": True}),
    "word times": (20, {"return_token_timestamps": True}),
}


def comparable(result):
    if isinstance(result, dict):
        return {name: comparable(each) for name, each in result.items() if name != "cache"}
    return list(map(comparable, result)) if isinstance(result, list | tuple) else result


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", WHISPER_CALLS)
def test_whisper_gives_stocks_results(whispers, name, beams, passes):
    frames, options = WHISPER_CALLS[name]
    models = map(copy.deepcopy, whispers) if name == "word times" else whispers  # which changes a model's config
    expected, found = (seeded(each.generate, **sounds(frames), **options, num_beams=beams) for each in models)
    assert type(found[0]) is type(expected[0])
    torch.testing.assert_close(comparable(found), comparable(expected), atol=3e-4, rtol=3e-4)
    assert passes or name == "word times"


def test_whisper_encodes_a_sound_once(whispers, encodings):
    _, model = whispers
    call = sounds(20) | _FALLBACK | {"logprob_threshold": 0.0, "force_unique_generate_call": True, "num_beams": 2}
    model.generate(**call)
    assert encodings[0] == [2]


@pytest.mark.parametrize("change", ["a hook", "a write"])
def test_whispers_encoder_runs_again_where_that_could_show(whispers, change):
    def run(model):
        convolution, calls = model.get_encoder().conv1, []
        if change == "a hook":
            convolution.register_forward_hook(lambda *_: calls.append(None))
        write = (lambda _: convolution.weight.data.neg_()) if change == "a write" else None
        return model.generate(**sounds(20), monitor_progress=write).tolist(), calls

    expected, found = map(run, copy.deepcopy(whispers))
    assert found == expected
