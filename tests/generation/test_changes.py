"""Generating from a model that is watched, changed, wrapped, copied, shared or interrupted."""

import copy
import gc
import inspect
import io
import pickle
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
import transformers

import headwise as hw
from tests.acceleration.helpers import decoder
from tests.generation.helpers import ENDLESS, EVERYTHING, FEW_WORDS, Streamer, assert_same, pair, prompt, seeded
from tests.models.helpers import tiny_tokenizer

# One word alone can follow, so every draft is right, and a change falls in the middle of one.
ONE_WORD = {"suppress_tokens": [token for token in range(64) if token != 5], "max_new_tokens": 40}


def gate(model, stack):
    stack.enter_context(hw.gate_heads(model, {"0.1": 0.0, "1.2": 3.0}))


def hook(model, stack):
    stack.enter_context(model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: -output))


def hook_on_the_model(model, stack):
    stack.enter_context(
        model.register_forward_hook(lambda module, args, output: replace(output, logits=-output.logits))
    )


def write(model, stack):
    model.model.layers[0].self_attn.o_proj.weight.data.mul_(-2)


def other_backend(model, stack):
    stack.enter_context(hw.use_backend("reference"))


@pytest.mark.parametrize("change", [gate, hook, hook_on_the_model, write, other_backend])
@pytest.mark.parametrize("texts", [1, 2])
def test_a_change_in_the_middle_of_a_draft_acts_from_the_next_token(change, texts, passes):
    def run(model):
        with ExitStack() as stack:
            streamer = Streamer({21: lambda: change(model, stack), 26: stack.close})
            return seeded(model.generate, **prompt(texts), **ONE_WORD, **EVERYTHING, streamer=streamer)

    stock, model = pair("mistral")
    assert_same(run(model), run(stock), 2e-4)
    assert len(passes) < 25 and passes[-1][0] > 1


@pytest.mark.parametrize("is_changed", [False, True])
def test_transformers_own_streamer(is_changed):
    def run(model):
        streamer = transformers.TextIteratorStreamer(tiny_tokenizer())
        if is_changed:
            streamer.on_finalized_text = lambda *_, **__: len(streamer.token_cache) == 30 and write(model, None)
        result = seeded(model.generate, **prompt(), **ONE_WORD, **EVERYTHING, streamer=streamer)
        return result, list(streamer.text_queue.queue)

    (expected, expected_text), (found, text) = map(run, pair())
    assert_same(found, expected, 2e-4)
    assert text == expected_text and (is_changed or len(text) == 43)


def test_a_gate_after_a_row_has_finished(passes):
    def run(model):
        with ExitStack() as stack:
            streamer = Streamer({8: lambda: gate(model, stack), 12: stack.close})
            stop = [lambda ids, _: torch.tensor([True, False])]
            options = {"max_new_tokens": 20, "suppress_tokens": [2], "streamer": streamer, "stopping_criteria": stop}
            return seeded(model.generate, **prompt(2), **options)

    stock, model = pair()
    assert_same(run(model), run(stock))
    assert not any(each[0] for each in passes) and passes


@pytest.mark.parametrize("start", [None, 0, 21], ids=["around", "at the prompt", "in a draft"])
def test_recording_gives_stocks_maps(start):
    def run(model):
        found = []
        with ExitStack() as stack:
            actions = {start: lambda: found.append(stack.enter_context(hw.record(model)))}
            actions.get(None, lambda: None)()
            model.generate(**prompt(), **ONE_WORD, streamer=Streamer(actions))
        return {str(head): values for head, values in found[0].items()}

    stock, model = pair()
    maps = run(model)
    torch.testing.assert_close(maps, run(stock), atol=1e-4, rtol=0)
    assert maps["1.3"].shape[1:] == (19 if start else 48, 48)


def test_another_threads_gate_is_noticed(passes):
    _, model = pair()
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        called = threading.Event()
        running = pool.submit(model.generate, **prompt(), **ENDLESS, max_new_tokens=10**6, do_sample=True)

        def stop(*_):
            called.set()
            raise InterruptedError

        while len(passes) < 3:
            time.sleep(0.001)
        stack.enter_context(model.model.norm.register_forward_hook(stop))
        assert isinstance(running.exception(timeout=60), InterruptedError) and called.is_set()


OVERRIDES = ["generate", "_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "__call__"]


@pytest.mark.parametrize("name", OVERRIDES)
@pytest.mark.parametrize("where", ["subclass", "class", "instance"])
def test_an_override_runs_as_often_as_in_stock(name, where, monkeypatch):
    def count(model):
        calls, own = [], getattr(kind, name)

        def counted(*args, **kwargs):
            calls.append(name)
            return own(*args, **kwargs)

        counted.__signature__ = inspect.signature(own)
        with monkeypatch.context() as patch:
            if where == "instance":
                vars(model)[name] = counted.__get__(model)
            elif where == "class":
                patch.setattr(kind, name, counted)
            else:
                model.__class__ = type(kind.__name__, (kind,), {name: counted, "__module__": kind.__module__})
            return model.generate(**prompt(), **ONE_WORD).tolist(), len(calls)

    stock, model = pair()
    kind = type(stock)
    assert count(model) == count(stock)


def test_a_generate_of_the_users_own_stays():
    model = decoder()
    model.generate = print
    assert hw.accelerate(model).generate is print and hw.unpatch(model).generate is print


def test_copies_and_pickles_generate_from_their_own_weights(passes):
    stock, model = pair()
    call = prompt() | EVERYTHING | {"max_new_tokens": 5}
    expected, file = seeded(model.generate, **call), io.BytesIO()
    torch.save(model, file)
    copies = (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    )
    write(model, None)
    for each in copies:
        passes.clear()
        assert_same(seeded(each.generate, **call), expected)
        assert passes
    assert inspect.signature(model.generate) == inspect.signature(stock.generate)
    assert vars(hw.unpatch(hw.accelerate(model))).keys() == vars(stock).keys()


def test_a_pruned_model(passes):
    stock = decoder()
    hw.remove_heads(stock, ["0.1", "1.0", "1.1", "1.2"])
    model, call = hw.accelerate(copy.deepcopy(stock)), prompt(2) | EVERYTHING | {"max_new_tokens": 9}
    assert_same(seeded(model.generate, **call), seeded(stock.generate, **call), 2e-4)
    assert passes


@pytest.mark.parametrize("kind", ["lora", "prompt", "prefix"])
def test_peft(kind, passes):
    peft = pytest.importorskip("peft")
    config = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }[kind]
    stock = peft.get_peft_model(decoder(), config).eval()
    model, call = hw.accelerate(copy.deepcopy(stock)), prompt(2) | EVERYTHING | {"max_new_tokens": 9}
    assert_same(seeded(model.generate, **call), seeded(stock.generate, **call), 2e-4)
    assert passes or kind != "lora"
    with model.disable_adapter(), stock.disable_adapter():
        assert_same(seeded(model.generate, **call), seeded(stock.generate, **call), 2e-4)


def test_a_pipeline_with_a_chat_template(passes):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}w4 {{ message.content }} {% endfor %}w5"
    chat = [{"role": "user", "content": "w8 w9 w10"}]
    pipelines = [transformers.pipeline("text-generation", model=each, tokenizer=tokenizer) for each in pair()]
    expected, found = (seeded(each, chat, max_new_tokens=12)[0] for each in pipelines)
    assert found == expected and found[0]["generated_text"][1]["content"] and passes


def test_many_threads_generate_at_once():
    _, model = pair("gemma2", "int8")
    calls = [prompt(1 + seed % 2, seed=seed) | FEW_WORDS | EVERYTHING | {"max_new_tokens": 25} for seed in range(12)]
    expected = [model.generate(**call).logits for call in calls]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda call: model.generate(**call).logits, calls))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_an_error_in_a_draft_leaves_the_callers_cache_at_the_last_token():
    _, model = pair("mistral")
    cache = transformers.DynamicCache(config=model.config)
    with pytest.raises(ZeroDivisionError):
        model.generate(**prompt(), **ONE_WORD, cache=cache, streamer=Streamer({21: lambda: 1 / 0}))
    assert cache.get_seq_length() == 9 + 20


def test_ctrl_c_stops_a_generation(passes):
    _, model = pair("mistral")

    def interrupt():
        while len(passes) < 5:
            time.sleep(0.001)
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            model.generate(**prompt(), **ENDLESS, max_new_tokens=10**6)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert model.generate(**prompt(), **ONE_WORD).shape == (1, 49)


def test_a_generation_leaves_nothing_behind():
    """Not even for the collector, which cannot tell how much memory a cache holds."""
    _, model = pair()
    caches = []

    def generate():
        result = model.generate(
            **prompt(), **FEW_WORDS, max_new_tokens=12, do_sample=True, return_dict_in_generate=True
        )
        caches.append(weakref.ref(result.cache))

    generate()
    gc.collect()
    gc.disable()
    try:
        generate()
        assert caches[-1]() is None
    finally:
        gc.enable()
