"""A fast path takes the place only of a library's own code, and follows every change to modules and configs."""

import copy
import functools
import inspect

import pytest
import torch
import transformers
from torch import nn
from transformers.models.bert import modeling_bert as bert
from transformers.models.llama import modeling_llama as llama
from transformers.models.modernbert import modeling_modernbert as modernbert
from transformers.models.mpnet import modeling_mpnet as mpnet

import headwise as hw
from tests.acceleration.helpers import (
    DECODERS,
    ENCODERS,
    accelerated,
    assert_near,
    decoder,
    encoder,
    is_fused,
    natively,
    prompts,
    texts,
)
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.usefixtures("without_gradients")
BATCH = {name: value % 60 for name, value in texts().items()}


def halved(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2

    return wrapper


def build(family, **config):
    return (tiny_model if family.islower() else encoder)(family, **config)


REPLACEMENTS = [
    ("Bert", bert.BertOutput, "forward", halved),
    ("Bert", bert.BertOutput, "forward", torch.autocast("cpu")),
    ("Bert", bert.BertOutput, "__call__", halved),
    ("Bert", bert.BertLayer, "feed_forward_chunk", halved),
    ("Bert", bert.BertModel, "_create_attention_masks", lambda _: lambda *_, **__: (None, None)),
    ("Bert", bert, "apply_chunking_to_forward", halved),
    ("Bert", bert, "eager_attention_forward", halved),
    ("llama", llama, "eager_attention_forward", halved),
    ("Bert", nn.LayerNorm, "forward", halved),
    ("Bert", nn.Dropout, "forward", halved),
    ("Bert", nn.Embedding, "forward", lambda forward: lambda *args: forward(*args).square()),
    ("Bert", nn.functional, "layer_norm", halved),
    (
        "Bert",
        transformers.activations.GELUActivation,
        "forward",
        lambda _: transformers.activations.SiLUActivation.forward,
    ),
    ("ModernBert", modernbert, "rotate_half", halved),
    ("ModernBert", modernbert.ModernBertAttention, "forward", halved),
    ("MPNet", mpnet.MPNetSelfAttention, "forward", halved),
    ("MPNet", mpnet.MPNetEncoder, "compute_position_bias", halved),
    ("llama", llama.LlamaMLP, "forward", halved),
    ("llama", nn.Linear, "forward", halved),
    ("gpt2", transformers.Conv1D, "forward", halved),
]


@pytest.mark.parametrize(("family", "owner", "name", "replace"), REPLACEMENTS)
def test_code_that_is_replaced_before_or_after(family, owner, name, replace, monkeypatch):
    stock = build(family, attn_implementation="eager" if "eager" in name else None)
    early, before = accelerated(stock), stock(**BATCH)[0]
    natively(early, **BATCH)
    with monkeypatch.context() as patched:
        patched.setattr(owner, name, replace(getattr(owner, name)))
        expected = stock(**BATCH)[0]
        assert not torch.allclose(expected, before, atol=1e-3)
        for model in (early, accelerated(stock)):
            assert (model(**BATCH)[0] - expected).norm() < 0.5 * (before - expected).norm()
            if "autocast" not in repr(replace):  # which magnifies differences in rounding
                assert_near(model(**BATCH)[0], expected)
    assert_near(natively(early, **BATCH)[0], before)


@pytest.mark.parametrize("family", ["Bert", "llama"])
def test_a_function_that_is_registered_over_sdpa(family, monkeypatch):
    stock, functions = build(family), transformers.AttentionInterface._global_mapping
    natively(model := accelerated(stock), **BATCH)
    monkeypatch.setitem(functions, "sdpa", halved(functions["sdpa"]))
    real = BATCH["attention_mask"]  # the function gets a finite mask, which differs where a query sees no key
    assert_near(model(**BATCH)[0], stock(**BATCH)[0], keep=real)


def test_the_reason_names_the_replaced_code(monkeypatch):
    model = accelerated(encoder())
    source = inspect.getsource(bert.BertPooler).replace("hidden_states[:, 0]", "hidden_states[:, 1]")
    exec(source, vars(bert), made := {})  # it has the very names and globals of the family's own
    monkeypatch.setattr(bert.BertPooler, "forward", made["BertPooler"].forward)
    assert hw.explain_model(model) == [("", "torch", "float32", "BertPooler.forward is not its library's own")]


class Louder(bert.BertOutput):
    def forward(self, states, residual):
        return 2 * super().forward(states, residual)


def _another_class(model):
    model.encoder.layer[1].output.__class__ = Louder


def _a_method_of_one_module(model):
    layer = model.encoder.layer[1]
    layer.feed_forward_chunk = halved(layer.feed_forward_chunk)


def _no_pooler_activation(model):
    model.pooler.activation = nn.Identity()


def _another_pooler_activation(model):
    model.pooler.activation = nn.ReLU6()


def _an_activation_with_another_function(model):
    model.encoder.layer[0].intermediate.intermediate_act_fn.act = torch.relu


def _a_family_class_in_the_wrong_place(model):
    torch.manual_seed(0)
    model.pooler = bert.BertPredictionHeadTransform(model.config)
    model.pooler.activation = nn.Tanh()


def _other_default_positions(model):
    model.embeddings.position_ids.data = model.embeddings.position_ids.flip(1)


def _a_norm_that_runs_twice(model):
    model.encoder.layer[0].output.dropout = model.encoder.layer[0].output.LayerNorm


def _other_default_token_types(model):
    model.embeddings.token_type_ids = (torch.arange(40)[None] > 30).long()
    _other_default_positions(model)


def _an_attention_function_of_ones_own(model):
    stock = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]
    transformers.AttentionInterface.register("halved", halved(stock))
    model.set_attn_implementation("halved")


@pytest.mark.parametrize(
    "alter",
    [
        *(_another_class, _a_method_of_one_module, _no_pooler_activation, _another_pooler_activation),
        *(_an_activation_with_another_function, _a_family_class_in_the_wrong_place, _other_default_positions),
        *(_a_norm_that_runs_twice, _other_default_token_types, _an_attention_function_of_ones_own),
    ],
)
def test_a_module_that_is_altered_before_or_after(alter):
    stock, ids = encoder(), BATCH["input_ids"]
    early, late = accelerated(stock), copy.deepcopy(stock)
    before = natively(early, ids).pooler_output
    for model in (stock, early, late):
        alter(model)
        model.eval()
    expected = stock(ids).pooler_output
    assert expected.shape != before.shape or not torch.allclose(expected, before, atol=1e-3)
    for model in (early, hw.accelerate(late)):
        assert_near(model(ids).pooler_output, expected)


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    return [value * 3 + 1, value * 0] if isinstance(value, int | float) else []


@pytest.mark.slow
@pytest.mark.parametrize("family", [*ENCODERS, *(pytest.param(each, marks=pytest.mark.slow) for each in DECODERS)])
def test_every_number_and_flag_in_the_config_and_the_modules(family):
    is_encoder = family in ENCODERS
    stock = encoder(family) if is_encoder else decoder(family, attn_implementation="eager")
    batch = BATCH if is_encoder else prompts()
    model = accelerated(stock)
    last = {type(module): name for name, module in stock.named_modules()}.values()
    pairs = [(stock.config, model.config), *((stock.get_submodule(name), model.get_submodule(name)) for name in last)]
    for owners in pairs:
        for name, value in list(vars(owners[0]).items()):
            for other in other_values(value) if name != "training" else ():
                for owner in owners:
                    vars(owner)[name] = other
                try:
                    expected = stock(**batch)[0]
                except Exception:  # no valid setting
                    expected = None
                if expected is not None and (name, other) != ("attn_logit_softcapping", 0):  # which ours refuses
                    assert torch.allclose(model(**batch)[0], expected, atol=1e-4, equal_nan=True), (name, other)
                for owner in owners:
                    vars(owner)[name] = value
    assert is_fused(model)


@pytest.mark.parametrize("local_attention", [2, 16])
def test_another_window(local_attention):
    stock = encoder("ModernBert")
    model = accelerated(stock)
    before = natively(model, **BATCH)[0]
    stock.config.local_attention = model.config.local_attention = local_attention
    assert not torch.allclose(stock(**BATCH)[0], before, atol=1e-2)
    assert_near(natively(model, **BATCH)[0], stock(**BATCH)[0])
    assert is_fused(model)


def test_a_config_that_was_taken_before():
    stock, model = encoder("ModernBert"), encoder("ModernBert")
    config = model.config
    natively(hw.accelerate(model), **BATCH)
    config.local_attention = stock.config.local_attention = 16
    assert_near(natively(model, **BATCH)[0], stock(**BATCH)[0])


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_replica_for_data_parallel_runs_its_own_weights(family):
    """As `torch.nn.parallel.replicate`, which itself needs GPUs."""
    stock, other = tiny_model(family), tiny_model(family, seed=1)
    model = accelerated(stock, "int8")
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for (module, replica), source in zip(replicas.items(), other.modules(), strict=True):
        replica._modules.update({name: replicas.get(child) for name, child in module._modules.items()})
        for name, weight in source._parameters.items():
            setattr(replica, name, None if weight is None else weight.detach())
    assert_near(replicas[model](BATCH["input_ids"][:1]).logits, other(BATCH["input_ids"][:1]).logits)
    natively(model, BATCH["input_ids"][:1])
