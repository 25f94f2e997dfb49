"""With keep_float=False a model holds each weight once, and is still a PyTorch model."""

import copy
import gc
import io
import os
import pickle
import subprocess
import sys
import weakref

import numpy as np
import peft
import pytest
import torch
from torch import nn

import headwise as hw
from headwise.acceleration import storage
from headwise.acceleration.matrices import Rounding
from headwise.acceleration.rounding import dequantize
from headwise.backends.cpu import core, packed
from headwise.models.copies import frozen_copy, weight_sharing_copy
from headwise.models.quantized import is_quantized
from tests.acceleration.helpers import accelerated, assert_near, natively
from tests.acceleration.test_writes import VIEWS
from tests.tiny_models import tiny_inputs, tiny_model

BATCH = tiny_inputs("bert", padded=False)
PLACES = {"bert": "bert.encoder.layer.1.output.dense.weight", "gpt2": "transformer.h.1.mlp.c_proj.weight"}


@pytest.fixture(params=PLACES)
def stock(request):
    return tiny_model(request.param)


@pytest.fixture
def model(stock):
    return accelerated(stock, "int8", keep_float=False)


@pytest.fixture
def expansions(monkeypatch):
    """A weak reference to the memory of each weight that has been expanded."""
    made, expanded = [], Rounding.expanded

    def noting(*args):
        made.append(weakref.ref((floats := expanded(*args)).untyped_storage()))
        return floats

    monkeypatch.setattr(Rounding, "expanded", noting)
    return made


def logits(model):
    return natively(model, **BATCH).logits


def a_weight(model):
    return model.get_parameter(PLACES[model.config.model_type])


def rounded_names(model):
    return [name for name, weight in model.named_parameters() if is_quantized(weight)]


def on_rounded_floats(stock, model):
    """Makes `stock` the float model that the integers stand for."""
    with torch.no_grad():
        for name, integers in storage.quantized_weights(model).items():
            is_conv1d = ".h." in name and stock.config.model_type == "gpt2"
            stock.get_parameter(name).copy_(dequantize(integers).T if is_conv1d else dequantize(integers))
    return stock


def live_matrices():
    gc.collect()
    return sum(type(each) is packed.Matrix for each in gc.get_objects())


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_it_gives_the_bits_of_a_model_that_keeps_its_floats(stock, precision, expansions):
    options = {"precision": precision, "batches": [BATCH]}
    expected, weights = logits(accelerated(stock, **options)), list(stock.parameters())
    facts = stock.num_parameters(), stock.dtype, stock.device, [weight.shape for weight in weights]
    model = hw.accelerate(stock, keep_float=False, **options).to("cpu").float().eval()
    assert torch.equal(logits(model), expected)
    assert (model.num_parameters(), model.dtype, model.device, [each.shape for each in model.parameters()]) == facts
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert is_quantized(a_weight(model)) and not expansions


@pytest.mark.parametrize(("precision", "keep_float"), [("float32", True), ("int8", True), ("int8", False)])
def test_each_weight_has_one_matrix_whatever_runs_on_it(precision, keep_float, without_gradients):
    stock, before = tiny_model("gpt2", n_positions=8), live_matrices()
    model = accelerated(stock, precision, keep_float=keep_float)
    twin = copy.deepcopy(model)
    with hw.gate_heads(model, {"0.1": 0.5}):
        model(**BATCH)
    assert torch.equal(logits(twin), logits(model))
    assert live_matrices() - before == 2 * 4 + 1  # the embedding is the output layer


def test_a_state_dict_is_expanded_and_its_floats_go_with_it(stock, model, expansions):
    expected, names, state = logits(model), rounded_names(model), model.state_dict()
    torch.testing.assert_close(state, on_rounded_floats(stock, model).state_dict(), atol=1e-6, rtol=1e-5)
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert len(expansions) == len(names)  # a tied weight once
    model.load_state_dict(state)
    assert torch.equal(logits(model), expected)
    del state
    assert not any(each() is not None for each in expansions)
    assert rounded_names(model) == names


WRITES = {
    "in place": lambda weight: weight.mul_(-1),
    "operator": lambda weight: weight.__imul__(-1),
    "copy": lambda weight: weight.copy_(-weight),
    "item": lambda weight: weight.__setitem__(slice(None), -weight),
    "transpose": lambda weight: weight.T.neg_(),
    "out": lambda weight: torch.neg(weight, out=weight),
    "list": lambda weight: torch._foreach_neg_([weight]),
    "new data": lambda weight: setattr(weight, "data", -weight.data),
    "numpy": lambda weight: np.negative(array := weight.detach().numpy(), out=array),
}


@pytest.mark.parametrize("stock", ["gpt2"], indirect=True)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_never_lost(stock, write, without_gradients):
    model = accelerated(stock, "int8", keep_float=False)
    on_rounded_floats(stock, model)
    before, names = logits(model), rounded_names(model)
    for each in (model, stock):
        WRITES[write](a_weight(each))
    assert not torch.allclose(logits(model), before, atol=1e-2)
    assert_near(logits(model), stock(**BATCH).logits, "int8")
    torch.testing.assert_close(a_weight(model), a_weight(stock))
    assert type(a_weight(model)) is nn.Parameter and len(rounded_names(model)) == len(names) - 1


@pytest.mark.parametrize("view", [*VIEWS, "state dict"])
def test_a_view_stays_linked_while_other_views_come_and_go(view, without_gradients):
    model = accelerated(tiny_model("bert"), "int8", keep_float=False)
    before = logits(model)
    held = model.state_dict()[PLACES["bert"]] if view == "state dict" else VIEWS[view](a_weight(model))
    assert a_weight(model).T.chunk(2)[0].detach().any() and a_weight(model).data.any()
    assert torch.equal(logits(model), before)
    held *= 0
    del held
    assert not torch.allclose(logits(model), before, atol=1e-2)
    assert not a_weight(model).any()


@pytest.mark.parametrize("wrap", [nn.Parameter, lambda weight: nn.Embedding.from_pretrained(weight).weight])
def test_a_parameter_made_from_a_weight_shares_its_values(stock, model, wrap, without_gradients):
    expected, before = a_weight(on_rounded_floats(stock, model)), logits(model)
    wrapped = wrap(a_weight(model))
    torch.testing.assert_close(wrapped, expected)
    assert type(wrapped) is nn.Parameter and torch.equal(logits(model), before)
    wrapped.zero_()
    assert not a_weight(model).any() and not torch.equal(logits(model), before)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_another_state(stock, model, assign, without_gradients):
    state = {name: value.flip(0) for name, value in stock.state_dict().items()}
    for each in (model, stock):
        each.load_state_dict(copy.deepcopy(state), assign=assign)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert_near(logits(model), stock(**BATCH).logits, "int8")


def test_under_a_hook_it_runs_on_the_integers(model, expansions):
    with hw.gate_heads(model, {"0.1": 0.0}), hw.record(model):
        logits(model)
    assert not expansions


def test_hooks_gates_recordings_and_scores(stock, model, without_gradients):
    stock, names = hw.patch(on_rounded_floats(stock, model)), rounded_names(model)
    found = []
    for each in (model, stock):
        with hw.record(each) as maps, hw.gate_heads(each, {"0.1": 0.0}):
            gated = each(**BATCH).logits
        scores = hw.score_heads(each, [BATCH])
        found.append([gated, maps["1.2"], torch.tensor([scores[head] for head in scores])])
    for ours, theirs in zip(*found, strict=True):
        assert_near(ours, theirs, "int8")
    assert rounded_names(model) == names


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
@pytest.mark.parametrize(("family", "head_size"), [("gpt2", 64), ("llama", 64), ("llama", 8), ("bloom", 8)])
def test_removing_heads_cuts_the_integers(family, head_size, precision, without_gradients):
    sizes = {"gpt2": {"n_embd": 128, "n_head": 2, "n_inner": 32}, "llama": {"head_dim": head_size}, "bloom": {}}[family]
    model = accelerated(tiny_model(family, **sizes), precision, batches=[BATCH], keep_float=False)
    names, floats = rounded_names(model), hw.remove_heads(hw.unpatch(copy.deepcopy(model)), ["0.0"])
    hw.remove_heads(model, ["0.0"])
    assert rounded_names(model) == names
    # Only the columns of narrow heads are rounded again, and then in int8.
    tolerance = 1e-5 if head_size == 64 or precision == "float32" else 0.02
    for name, weight in floats.named_parameters():
        assert (model.get_parameter(name) - weight).norm() <= tolerance * weight.norm()
    assert_near(logits(model), floats(**BATCH).logits, "int8")


def test_copies_share_the_integers_and_nothing_else(model):
    expected, names = logits(model), rounded_names(model)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    copies = [torch.load(file, weights_only=False), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    for twin in (*copies, weight_sharing_copy(model), frozen_copy(model, fast_paths=True)):
        assert torch.equal(logits(twin), expected)
        assert rounded_names(twin) == names
        a_weight(twin).data.zero_()
        assert not rounded_names(twin.train())
    assert torch.equal(logits(model), expected)
    assert rounded_names(model) == names


@pytest.mark.parametrize("name", core.native.instruction_sets())
def test_another_instruction_set_has_the_same_integers_and_nearly_the_outputs(model, name):
    stored, expected = pickle.dumps(model), logits(model)
    core.native.select_instruction_set(name)
    try:
        found = logits(there := pickle.loads(stored))
    finally:
        core.native.select_instruction_set(os.environ.get("HEADWISE_ISA") or core.native.instruction_sets()[0])
    torch.testing.assert_close(*(dict(storage.quantized_weights(each)) for each in (there, model)), rtol=0, atol=0)
    assert_near(found, expected, "int8")


def test_a_pickle_opens_as_floats_where_there_is_no_core(stock, model, monkeypatch, without_gradients):
    stored, expected = pickle.dumps(model), on_rounded_floats(stock, model)(**BATCH).logits
    monkeypatch.setattr(core, "absence", "the C++ core was not built")
    monkeypatch.setattr(core, "native", None)
    with hw.use_backend("reference"):
        assert_near(pickle.loads(stored)(**BATCH).logits, expected)


def test_a_pickle_is_about_as_large_as_the_integers():
    model = tiny_model("gpt2", n_embd=256, n_head=4, n_positions=16, vocab_size=2000)
    hw.remove_heads(hw.accelerate(model, precision="int8", keep_float=False), ["0.1", "1.1"])
    assert len(pickle.dumps(model)) < 1.15 * model.num_parameters()


@pytest.mark.parametrize("calls_train", [True, False])
def test_fine_tuning_with_an_optimiser_that_came_first(stock, model, calls_train):
    for each in (on_rounded_floats(stock, model), model):
        optimiser = torch.optim.SGD(each.parameters(), 0.05, momentum=0.9)
        if calls_train:
            assert not rounded_names(each.train())
        each.eval()
        for _ in range(2):
            optimiser.zero_grad()
            each(**BATCH).logits.logsumexp(-1).mean().backward()
            optimiser.step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), atol=1e-4, rtol=1e-4)
    assert_near(logits(model), stock(**BATCH).logits, "int8")


def test_a_pass_with_gradients_keeps_no_floats(stock, model, expansions):
    assert_near(model(**BATCH).logits, on_rounded_floats(stock, model)(**BATCH).logits)
    logits(model)
    assert expansions and not any(each() is not None for each in expansions)


def test_a_function_transform(stock, model):
    embeds = torch.randn(1, 3, 32, generator=torch.manual_seed(0))
    slopes = [
        torch.func.grad(lambda x, each=each: each(inputs_embeds=x).logits.sum())(embeds)
        for each in (model, on_rounded_floats(stock, model))
    ]
    assert_near(*slopes)


def test_four_bits_do_not_round_a_small_update_away(stock, without_gradients):
    model = accelerated(stock, "int4", batches=[BATCH], keep_float=False)
    before, weight = logits(model), a_weight(model)
    assert torch.equal(logits(model.train().eval()), before)
    weight += (update := 0.03 * weight.std() * torch.randn(weight.shape, generator=torch.manual_seed(0)))
    held = a_weight(on_rounded_floats(stock, model))
    assert (held - weight).norm() < 0.5 * update.norm()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_trains_over_the_integers(stock, model):
    found = []
    for each in (on_rounded_floats(stock, model), model):
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=2, target_modules=["c_attn", "query"], init_lora_weights=False)
        (adapted := peft.get_peft_model(each, settings).eval())(**BATCH).logits.square().mean().backward()
        found.append(torch.cat([weight.grad.flatten() for weight in adapted.parameters() if weight.requires_grad]))
        with torch.no_grad():
            found += [adapted(**BATCH).logits, adapted.merge_and_unload()(**BATCH).logits]
    for theirs, ours in zip(found[:3], found[3:], strict=True):
        assert_near(ours, theirs, "int8")
    assert is_quantized(a_weight(model))


@pytest.mark.parametrize("leave", [hw.unpatch, nn.Module.double])
def test_unpatch_and_another_dtype_give_float_parameters(stock, model, leave, without_gradients):
    expected = on_rounded_floats(stock, model)(**BATCH).logits
    assert {type(weight) for weight in leave(model).parameters()} == {nn.Parameter}
    assert_near(model(**BATCH).logits, expected)
    assert all(weight.is_meta for weight in accelerated(stock, "int8", keep_float=False).to("meta").parameters())


def test_save_pretrained_writes_the_floats_once(stock, model, tmp_path):
    on_rounded_floats(stock, model).save_pretrained(tmp_path / "stock")
    model.save_pretrained(tmp_path / "ours")
    torch.testing.assert_close(type(stock).from_pretrained(tmp_path / "ours").state_dict(), stock.state_dict())
    assert len({file.stat().st_size for file in tmp_path.glob("*/model.safetensors")}) == 1
    assert is_quantized(a_weight(model))


def test_a_larger_vocabulary(stock, model, without_gradients):
    for each in (on_rounded_floats(stock, model), model):
        torch.manual_seed(0)
        each.resize_token_embeddings(70, mean_resizing=False)
    batch = BATCH | {"input_ids": BATCH["input_ids"] + 6}
    assert_near(natively(model, **batch).logits, stock(**batch).logits, "int8")


@pytest.mark.slow
def test_pruning_chooses_as_on_the_floats_and_leaves_it_rounded(stock, model):
    on_rounded_floats(stock, model)
    for each in (stock, model):
        hw.prune(each, [tiny_inputs("bert", seed=seed) for seed in range(12)], keep=0.7, curves=False)
    assert hw.list_heads(model) == hw.list_heads(stock)
    for name, weight in stock.named_parameters():
        assert (model.get_parameter(name) - weight).norm() <= 0.02 * weight.norm()
    assert is_quantized(a_weight(model))


@pytest.mark.parametrize("keep_float", [True, False])
def test_a_second_call_does_not_round_again(model, keep_float):
    expected = logits(model)
    hw.accelerate(model, precision="int8", batches=[BATCH], keep_float=keep_float)
    assert torch.equal(logits(model), expected)
    assert is_quantized(a_weight(model)) != keep_float


def test_an_interruption_at_the_last_step_loses_nothing(stock, model, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(sys.modules["headwise.acceleration.accelerate"], "is_pipeline", interrupt)
    for each in (stock, model):
        state, names = copy.deepcopy(each.state_dict()), rounded_names(each)
        with pytest.raises(KeyboardInterrupt):
            hw.accelerate(each, precision="int4", batches=[BATCH], keep_float=False)
        torch.testing.assert_close(each.state_dict(), state, rtol=0, atol=0)
        assert rounded_names(each) == names


def test_a_model_that_was_made_in_inference_mode(stock):
    with torch.inference_mode():
        model = accelerated(stock, "int8", keep_float=False)
    expected = logits(model)
    assert torch.equal(logits(model.train().eval()), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("stock", ["gpt2"], indirect=True)
@pytest.mark.parametrize("way", ["eager", "aot_eager", "export", "strict export", "trace"])
def test_compile_export_and_trace(stock, model, way, without_gradients):
    torch.compiler.reset()
    ids, options = BATCH["input_ids"], {"use_cache": False, "return_dict": False}
    expected = on_rounded_floats(stock, model)(ids).logits
    if "export" in way:
        torch.export.save(torch.export.export(model, (ids,), options, strict="strict" in way), file := io.BytesIO())
        file.seek(0)
        run = torch.export.load(file).module()
    elif way == "trace":
        model.config.use_cache = False
        run, options = torch.jit.trace(model, ids, strict=False, check_trace=False), {}
    else:
        run = torch.compile(model, backend=way, fullgraph=True)
    for _ in range(2):
        assert_near(run(ids, **options)["logits" if way == "trace" else 0], expected)


MEMORY = """
import re, sys, torch, transformers, headwise as hw

def resident():
    return 1024 * int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1])

def opened(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if sys.argv[1] == "heap":
        for weight in model.parameters():
            weight.data = weight.data.clone()
    hw.accelerate(model, precision="int8", keep_float=False)
    with torch.no_grad():
        model(torch.arange(8)[None])
    return model

opened("small")
before = resident()
model = opened("large")
after = resident()
model.state_dict()
print(after - before, resident() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("where", ["file", "heap"])
def test_the_floats_memory_goes_back_to_the_system(where, tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "small")
    (large := tiny_model("gpt2", n_embd=512, n_head=8, n_layer=8, vocab_size=8000)).save_pretrained(tmp_path / "large")
    run = subprocess.run([sys.executable, "-c", MEMORY, where], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    assert max(map(int, run.stdout.split())) < 1.25 * large.num_parameters() + 35e6
