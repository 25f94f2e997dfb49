"""An accelerated model is still a PyTorch model: nothing is served stale, and every other use still works."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import headwise as hw
from headwise.backends.cpu import core, packed
from tests.acceleration.helpers import PRECISIONS, Products, accelerated, assert_near, encoder, natively
from tests.tiny_models import tiny_inputs, tiny_model

BATCH = tiny_inputs("bert", padded=False)
both_precisions = pytest.mark.parametrize("precision", PRECISIONS)


@pytest.fixture(params=["bert", "gpt2"])
def stock(request):
    """One model that is fused, and one that is packed part by part."""
    return tiny_model(request.param, architecture={"bert": "BertModel", "gpt2": "GPT2Model"}[request.param])


def last_projection(model):
    return model.h[-1].mlp.c_proj if hasattr(model, "h") else model.encoder.layer[-1].output.dense


def _load(model):
    model.load_state_dict({name: value.flip(0) for name, value in model.state_dict().items()})


def _assign(model):
    model.load_state_dict({name: value.flip(0) for name, value in model.state_dict().items()}, assign=True)


def _one_element(model):
    with torch.no_grad():
        last_projection(model).weight[1, 2] += 30


def _in_inference_mode(model):
    with torch.inference_mode():
        last_projection(model).weight[1, 2] += 30


def _through_data(model):
    last_projection(model).weight.data.mul_(-1)


def _a_row_of_the_table_through_data(model):
    model.get_input_embeddings().weight.data[BATCH["input_ids"][0, 1]] *= -1


def _new_data(model):
    last_projection(model).weight.data = -last_projection(model).weight.data


def _new_parameter(model):
    last_projection(model).bias = nn.Parameter(torch.arange(32.0))


def _new_norm(model):
    owner, name = (model, "ln_f") if hasattr(model, "h") else (model.encoder.layer[-1].output, "LayerNorm")
    setattr(owner, name, nn.LayerNorm(32, eps=9.0).eval())


def _new_activation(model):
    owner, name = (
        (model.h[0].mlp, "act") if hasattr(model, "h") else (model.encoder.layer[0].intermediate, "intermediate_act_fn")
    )
    setattr(owner, name, nn.Tanh().eval())


def _step(**options):
    def step(model):
        weight = last_projection(model).weight
        weight.grad = torch.zeros_like(weight)
        weight.grad[1, 2] = 1
        torch.optim.Adam([weight], lr=30, **options).step()

    return step


CHANGES = [
    *(_load, _assign, _one_element, _in_inference_mode, _through_data, _a_row_of_the_table_through_data, _new_data),
    *(_new_parameter, _new_norm, _new_activation, _step(), _step(foreach=True), _step(fused=True)),
]


@both_precisions
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_at_the_next_call(stock, precision, change):
    model = accelerated(stock, precision)
    before = natively(model, **BATCH)[0]
    change(model)
    change(stock)
    after = natively(model, **BATCH)[0]
    assert not torch.allclose(after, before, atol=1e-2)
    assert torch.equal(after, natively(copy.deepcopy(model), **BATCH)[0])  # which packs afresh
    assert_near(after, stock(**BATCH)[0], precision)


def test_weights_made_in_inference_mode(stock):
    with torch.inference_mode():
        model = hw.accelerate(copy.deepcopy(stock))
        natively(model, **BATCH)
    for each in (model, stock):
        _in_inference_mode(each)
    assert_near(natively(model, **BATCH)[0], stock(**BATCH)[0])


@both_precisions
def test_only_what_changed_is_packed_again(stock, precision, monkeypatch):
    model, built, build = accelerated(stock, precision), [], packed.Matrix.__init__
    monkeypatch.setattr(packed.Matrix, "__init__", lambda *args: built.append(build(*args)))
    model.train().eval().to("cpu")
    with torch.no_grad(), hw.record(model):
        model(**BATCH, output_hidden_states=True)
    hw.score_heads(model, [BATCH])
    natively(model, **BATCH)
    assert not built
    last_projection(model).weight.data[1, 2] = 77  # a value that no other test's model has packed
    natively(model, **BATCH)
    assert len(built) == 1


@both_precisions
def test_other_dtypes_and_devices_take_the_patched_path_and_come_back(stock, precision):
    model = accelerated(stock, precision)
    before = natively(model, **BATCH)[0]
    with torch.no_grad():
        torch.testing.assert_close(model.double()(**BATCH)[0], stock.double()(**BATCH)[0])
        assert "float64" in hw.explain_model(model)[0].reason
        assert torch.equal(natively(model.float(), **BATCH)[0], before)
        assert model.to("meta")(BATCH["input_ids"].to("meta"), attention_mask=torch.ones(2, 1, 7, 7, device="meta"))[
            0
        ].is_meta


@both_precisions
def test_gradients_and_training(stock, precision):
    model = accelerated(stock, precision)
    for each in (model, stock):
        each(**BATCH)[0][..., 0].sum().backward()
    assert "gradients" in hw.explain_model(model)[0].reason
    assert_near(last_projection(model).weight.grad, last_projection(stock).weight.grad)

    embeds = torch.randn(1, 3, 32, requires_grad=True, generator=torch.Generator().manual_seed(0))
    slopes = [
        torch.autograd.grad(each.requires_grad_(False)(inputs_embeds=embeds)[0][0, 0, 0], embeds)
        for each in (model, stock)
    ]
    assert_near(slopes[0][0], slopes[1][0], precision)  # a table of positions needs no gradient, so stays in int8
    with Products() as products:  # nothing needs a gradient now
        model(**BATCH)
    assert products.count == 0

    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.train()
    assert not torch.equal(model(**BATCH)[0], model(**BATCH)[0])


@pytest.mark.parametrize(
    "context",
    [lambda: torch.autocast("cpu"), lambda: hw.use_backend("reference"), lambda: FlopCounterMode(display=False)],
)
def test_contexts_that_need_torch(stock, context):
    with torch.no_grad(), context():
        assert torch.equal(accelerated(stock, "int8")(**BATCH)[0], hw.patch(stock)(**BATCH)[0])


@pytest.mark.slow
def test_compile_export_and_trace(stock):
    model, ids = accelerated(stock), BATCH["input_ids"]
    options = {"use_cache": False, "return_dict": False}
    with torch.no_grad():
        expected = stock(ids.flip(0))[0]
        assert_near(torch.compile(model, backend="aot_eager", fullgraph=True)(ids.flip(0), **options)[0], expected)
        assert_near(torch.export.export(model, (ids,), options).module()(ids.flip(0), **options)[0], expected)


def test_hooks_gates_and_recordings(stock, without_gradients):
    model = accelerated(stock)
    with hw.record(model) as found, hw.record(hw.patch(stock)) as expected:
        model(**BATCH), stock(**BATCH)
    for head in hw.list_heads(model):
        assert_near(found[head], expected[head])
    with hw.gate_heads(model, {"0.1": 0.0}), hw.gate_heads(stock, {"0.1": 0.0}):
        assert_near(model(**BATCH)[0], stock(**BATCH)[0])
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(**BATCH)
    assert last_projection(model) in seen
    assert_near(natively(model, **BATCH)[0], stock(**BATCH)[0])


@pytest.mark.slow
@both_precisions
def test_removing_and_pruning_heads(stock, precision):
    model = accelerated(stock, precision)
    hw.remove_heads(model, ["0.1"])
    hw.prune(model, [BATCH], keep=0.7)
    assert len(hw.list_heads(model)) < 7
    assert_near(natively(model, **BATCH)[0], model(**BATCH)[0], precision)  # with gradients, so on the patched path
    assert {part.precision for part in hw.explain_model(model)} == {precision}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("accelerate_first", [True, False])
def test_lora(stock, accelerate_first, without_gradients):
    def adapted(model):
        torch.manual_seed(0)
        targets = ["c_attn", "c_fc"] if hasattr(model, "h") else ["query", "dense"]
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)).eval()

    model = adapted(accelerated(stock)) if accelerate_first else hw.accelerate(adapted(copy.deepcopy(stock)))
    plain, stock = stock(**BATCH)[0], adapted(stock)
    assert_near(model(**BATCH)[0], stock(**BATCH)[0])
    with model.disable_adapter():
        assert_near(model(**BATCH)[0], plain)
    with peft.helpers.rescale_adapter_scale(model, 0.3), peft.helpers.rescale_adapter_scale(stock, 0.3):
        assert_near(model(**BATCH)[0], stock(**BATCH)[0])
    assert_near(natively(model.merge_and_unload(), **BATCH)[0], stock(**BATCH)[0])


def test_an_adapter_that_cannot_be_merged_still_applies(without_gradients):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules=["query", "dense"], init_lora_weights=False, use_dora=True)
    model = peft.get_peft_model(tiny_model("bert"), settings).eval()
    expected = model(**BATCH)[0]
    assert_near(hw.accelerate(model)(**BATCH)[0], expected)


@both_precisions
def test_copies_and_saved_weights(stock, precision, tmp_path):
    model = accelerated(stock, precision)
    expected = natively(model, **BATCH)[0]
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.save_pretrained(tmp_path)
    for state in (model.state_dict(), type(stock).from_pretrained(tmp_path).state_dict()):
        torch.testing.assert_close(state, stock.state_dict(), rtol=0, atol=0)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    _load(model)
    for twin in twins:
        assert torch.equal(natively(twin, **BATCH)[0], expected)
    gone = weakref.ref(last_projection(model))
    del model
    gc.collect()
    assert gone() is None


def test_a_second_call_replaces_the_first_and_unpatch_undoes_both(stock, without_gradients):
    model = hw.accelerate(accelerated(stock, "int8"))
    assert torch.equal(natively(model, **BATCH)[0], natively(accelerated(stock), **BATCH)[0])
    hw.unpatch(hw.accelerate(model, precision="int8"))
    assert [vars(module).keys() for module in model.modules()] == [vars(module).keys() for module in stock.modules()]
    assert torch.equal(model(**BATCH)[0], stock(**BATCH)[0])
    assert hw.explain_model(model) == [("", "torch", "float32", "it has not been accelerated")]


@both_precisions
def test_many_threads_from_the_first_call(stock, precision):
    model = accelerated(stock, precision)
    batches = [tiny_inputs("bert", batch=1 + seed % 3, length=3 + seed, seed=seed) for seed in range(12)]
    expected, fresh = [natively(model, **batch)[0] for batch in batches], copy.deepcopy(model)
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda batch: natively(fresh, **batch)[0], batches * 4))
    assert all(map(torch.equal, found, expected * 4))


def test_a_local_gate_leaves_other_threads_on_the_fused_path():
    model = accelerated(encoder(), "int8")
    expected = natively(model, **BATCH)[0]
    with hw.gate_heads(model, {"0.1": 0.0}, local=True), ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(natively, model, **BATCH).result()[0], expected)
        with torch.no_grad():
            assert not torch.allclose(model(**BATCH)[0], expected, atol=0.2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "int2"}, ValueError, "precision must be"),
        ({"keep_float": 0}, TypeError, "keep_float must be"),
        ({"skip_padding": "no"}, TypeError, "skip_padding must be"),
        ({"precision": "int8", "batches": []}, ValueError, "batches is empty"),
        ({"precision": "int8", "batches": BATCH}, TypeError, r"use \[batch\]"),
        ({"precision": "int8", "batches": [{"input_ids": BATCH["input_ids"] + 99}]}, IndexError, "out of range"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(stock, options, error, message):
    for model in (stock, accelerated(stock, "int8")):
        before = [dict(vars(module)) for module in model.modules()], model.config._attn_implementation
        with pytest.raises(error, match=message):
            hw.accelerate(model, **options)
        assert ([vars(module) for module in model.modules()], model.config._attn_implementation) == before


@pytest.mark.parametrize("cause", ["meta", "float64", "not built"])
def test_where_nothing_can_be_packed_it_says_so_and_patches(stock, cause, monkeypatch):
    if cause == "not built":
        monkeypatch.setattr(core, "absence", "the C++ core was not built")
    else:
        stock.to("meta" if cause == "meta" else torch.float64)
    with pytest.raises(ValueError, match=f"int8.*{cause}"):
        hw.accelerate(stock, precision="int8")
    assert stock.config._attn_implementation != "headwise"
    with pytest.warns(UserWarning, match=cause) as said:
        hw.accelerate(stock)
    assert len(said) == 1
    assert stock.config._attn_implementation == "headwise"
    assert cause in hw.explain_model(stock)[0].reason
