"""What calibration chooses for whole models. It is judged here by the values of the integers, in float64."""

import copy
import threading
from collections import Counter

import pytest
import torch
from torch import nn
from transformers import AutoTokenizer

import headwise as hw
from headwise.acceleration import calibration
from headwise.acceleration.calibration import quantize_weights
from headwise.acceleration.parts import structure_if_known
from headwise.acceleration.passes import CalibrationRunner
from headwise.acceleration.rounding import dequantize, quantize
from headwise.acceleration.selection import blocks_of
from headwise.acceleration.workers import Workers
from headwise.models.linear import Linear
from tests.acceleration.helpers import encoder, texts
from tests.tiny_models import other_model, tiny_inputs, tiny_model

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(calibration, "_SAMPLED_TOKENS", 1)
    monkeypatch.setattr("headwise.acceleration.samples._SAMPLED_TOKENS", 24)


def integers(model, precision, batches=None):
    names = {id(weight): name for name, weight in model.named_parameters()}
    found = quantize_weights(model, structure_if_known(model), precision, batches)
    return {names[id(getattr(*holders[0]))]: quantized for holders, quantized in found}


def assert_same(one, other):
    assert list(one) == list(other)
    for name in one:
        assert all(map(torch.equal, one[name][:3], other[name][:3])), name


def error(model, rounded, batch):
    twin = copy.deepcopy(model).double()
    batch = {name: x.double() if x.is_floating_point() else x for name, x in batch.items()}
    expected = twin(**batch)[0]
    for name, quantized in rounded.items():
        is_transposed = Linear(twin.get_submodule(name.rpartition(".")[0])).is_transposed
        twin.get_parameter(name).copy_(dequantize(quantized).T if is_transposed else dequantize(quantized))
    return (twin(**batch)[0] - expected).norm() / expected.norm()


def nearest(model, rounded):
    """The same formats and input scales, with no correction."""
    found = {}
    for name, quantized in rounded.items():
        weight = model.get_parameter(name)
        weight = weight.T if Linear(model.get_submodule(name.rpartition(".")[0])).is_transposed else weight
        found[name] = quantize(weight, quantized.input_scale, "int4" if is_int4(quantized) else "int8")
    return found


def is_int4(quantized):
    return quantized.weight.dtype == torch.uint8


def some(family, count=4):
    return [tiny_inputs(family, seed=seed, batch=8, length=20) for seed in range(1, count + 1)]


@pytest.mark.parametrize(
    ("family", "has_batches"),
    [*((family, True) for family in ("llama", "bert", "t5", "whisper")), ("llama", False), ("gpt2", False)],
)
def test_int4_is_nearer_than_rounding_to_the_nearest(family, has_batches):
    model, batch = tiny_model(family), tiny_inputs(family, batch=64, length=20, padded=False)
    state, weights = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    rounded = integers(model, "int4", some(family) if has_batches else None)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert error(model, rounded, batch) < 0.92 * error(model, nearest(model, rounded), batch)
    assert not any(is_int4(each) for name, each in rounded.items() if not any(map(str.isdigit, name)))


@pytest.mark.parametrize(("precision", "has_batches"), [("int8", True), ("int8", False), ("int4", False)])
def test_the_number_of_threads_changes_nothing(precision, has_batches):
    model, before, found = tiny_model("llama", intermediate_size=1100), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            seen = set()
            with model.model.norm.register_forward_hook(lambda *_, seen=seen: seen.add(torch.get_num_threads())):
                found.append(integers(model, precision, some("llama") if has_batches else None))
            assert seen == {1}
            (later := threading.Thread(target=lambda seen=seen: seen.add(torch.get_num_threads()))).start()
            later.join()
            assert torch.get_num_threads() == max(seen) == threads
    finally:
        torch.set_num_threads(before)
    assert_same(*found)


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("family", ["gpt2", "deberta_v2", "vit"])
def test_a_16_bit_model_is_calibrated_in_float32(family, precision):
    narrow, batches = tiny_model(family).bfloat16(), some(family, 1)
    assert_same(integers(narrow, precision, batches), integers(copy.deepcopy(narrow).float(), precision, batches))


def test_a_16_bit_module_of_ones_own_takes_16_bit_batches():
    narrow, x = Skipping().bfloat16(), torch.randn(4, 9, 32).bfloat16()
    assert_same(integers(narrow, "int4", [x]), integers(copy.deepcopy(narrow).float(), "int4", [x.float()]))


def test_padding_and_tokens_that_are_not_finite_count_for_nothing():
    model, batch = encoder(), texts()
    other = batch | {"input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 77)}
    spoilt = {"inputs_embeds": torch.full((1, 5, 32), torch.nan)}
    model.pooler = None  # which reads the first position, padding or not
    assert_same(*(integers(model, "int8", batches) for batches in ([batch], [other, spoilt])))
    model = tiny_model("gpt2", n_layer=1)  # whose int4 keeps nothing in int8
    batches = some("gpt2", 1)
    assert_same(*(integers(model, "int4", each) for each in (batches, iter([*batches, spoilt]))))


def test_weights_that_read_one_input_share_its_scales():
    rounded = integers(tiny_model("llama"), "int4", some("llama", 1))
    for names in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")):
        first, *others = (rounded[f"model.layers.1.{name}_proj.weight"].input_scale for name in names)
        assert all(other is first for other in others) and first.std() > 0


def test_a_channel_that_only_the_first_token_uses_is_made_smaller():
    model = tiny_model("llama", num_hidden_layers=1)
    mlp, table = model.model.layers[0].mlp, model.model.embed_tokens.weight
    model.model.layers[0].self_attn.o_proj.weight[0] = table[:, 0] = 0
    table[model.config.bos_token_id, 0] = 100
    for projection in (mlp.gate_proj, mlp.up_proj):
        projection.weight[5] = 0
        projection.weight[5, 0] = 10
    scales = integers(model, "int8")["model.layers.0.mlp.down_proj.weight"].input_scale
    assert scales[5] < 0.3 * scales.median()


def test_the_weight_that_int4_would_harm_most_stays_in_int8():
    model = tiny_model("llama", num_hidden_layers=5)
    for layer in model.model.layers:
        layer.mlp.down_proj.weight /= 100
        layer.self_attn.o_proj.weight /= 1 if layer is model.model.layers[3] else 100
    kept = [name for name, each in integers(model, "int4", some("llama", 2)).items() if not is_int4(each)]
    assert "model.layers.3.self_attn.v_proj.weight" in kept
    sizes = {name: weight.numel() for name, weight in model.named_parameters() if "proj" in name}
    assert sum(sizes.get(name, 0) for name in kept) <= 0.04 * sum(sizes.values())


class Skipping(nn.Module):
    """Its last layer also reads the first one's output."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(4))

    def forward(self, x):
        first = self.layers[0](x)
        return self.layers[3](self.layers[2](self.layers[1](first)) + first)


@pytest.mark.parametrize("family", ["llama", "t5", "albert", "skipping"])
def test_each_block_is_shown_the_inputs_of_a_plain_pass(family):
    model = Skipping().eval() if family == "skipping" else tiny_model(family, num_hidden_layers=4)
    batch = {"x": torch.randn(2, 7, 32)} if family == "skipping" else tiny_inputs(family, padded=False)
    hw.patch(model)
    structure, expected, runs = structure_if_known(model), {}, Counter()
    blocks = blocks_of(model, structure)
    last = {block: [part for part in block.modules() if type(part) is nn.Linear][-1] for block in blocks}
    hooks = [
        each.register_forward_pre_hook(lambda module, x: expected.setdefault(module, []).append(x[0].flatten(0, 1)))
        for each in last.values()
    ]
    model(**batch)
    for hook, (block, linear) in zip(hooks, last.items(), strict=True):
        hook.remove()
        linear.register_forward_hook(lambda *_, block=block: runs.update([block]))
    with Workers() as workers:
        passes = CalibrationRunner(model, structure, blocks, workers)
        passes.keep([batch], 1000)
        for block in filter(blocks.__contains__, passes.survey.called):
            torch.testing.assert_close(passes.inputs(block, [[(last[block], "weight")]])[0], expected[last[block]])
    if family != "skipping":  # once in the survey, and once more
        assert runs == {block: 2 * len(expected[last[block]]) for block in blocks}


def test_int4_reads_no_more_of_a_stream_than_it_needs(monkeypatch):
    monkeypatch.setattr(calibration, "_INT4_TOKENS", 300)
    model, batches = tiny_model("gpt2"), some("gpt2", 2)
    endless = iter(batches * 100)
    assert_same(integers(model, "int4", endless), integers(model, "int4", iter(batches)))
    assert len(list(endless)) > 180


def test_a_module_with_no_input_is_rounded_to_the_nearest():
    model = Skipping()
    rounded = integers(model, "int4")
    assert len(rounded) == 16 and all(map(is_int4, rounded.values()))
    assert_same(rounded, nearest(model, rounded))


def test_the_blocks_of_an_unknown_family_take_int4():
    model = other_model("openai-gpt", "AutoModelForCausalLM")
    assert structure_if_known(model) is None
    rounded, batch = integers(model, "int4"), tiny_inputs("llama", batch=64, length=20, padded=False)
    assert all(is_int4(each) == (".h." in name) for name, each in rounded.items())
    assert error(model, rounded, batch) < 0.92 * error(model, nearest(model, rounded), batch)


def test_a_table_that_is_read_without_a_call_is_not_rounded():
    rounded = integers(tiny_model("deberta_v2", position_buckets=64), "int8")
    assert "deberta.embeddings.position_embeddings.weight" in rounded
    assert "deberta.encoder.rel_embeddings.weight" not in rounded


def test_made_up_speech_reaches_every_projection():
    rounded = integers(tiny_model("whisper"), "int8")
    assert sum("encoder" in name for name in rounded) >= 20
    assert all(each.input_scale.std() > 0 for name, each in rounded.items() if "embed_positions" not in name)


@pytest.mark.pretrained
def test_int8_keeps_the_predictions_of_an_encoder_decoder_with_huge_activations():
    name = "google/flan-t5-small"
    model, tokenizer = hw.load(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    source, target = "Translate to German: The ships turned for home at dusk.", "Die Schiffe kehrten am Abend heim."
    batch = tokenizer(source, text_target=target, return_tensors="pt")
    expected = model(**batch).logits.double().log_softmax(-1)
    found = hw.accelerate(model, precision="int8")(**batch).logits.double().log_softmax(-1)
    assert (expected.exp() * (expected - found)).sum(-1).mean() < 0.005


@pytest.mark.pretrained
def test_int8_keeps_a_real_decoders_predictions_at_its_first_position_too():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = hw.load(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    starts = ["The keeper lit the lamp at dusk, and the ships turned for home.", "When water boils, its bubbles rise."]
    starts += ["Rain is expected in the north on Monday.", "She asked how to reset a forgotten password."]
    ids = torch.tensor([row[:8] for row in tokenizer(starts)["input_ids"]])
    expected = model(ids).logits.double().log_softmax(-1)
    found = hw.accelerate(model, precision="int8")(ids).logits.double().log_softmax(-1)
    divergence = (expected.exp() * (expected - found)).sum(-1)
    assert divergence[:, 0].mean() < 0.02 and divergence[:, 1:].mean() < 0.01


def test_an_error_in_a_pass_reaches_the_caller_and_leaves_no_thread():
    threads = threading.active_count()
    with pytest.raises(IndexError):
        integers(encoder(), "int4", [texts(), {"input_ids": torch.tensor([[10**6]])}])
    with pytest.raises(ValueError, match="batches is empty"):
        integers(encoder(), "int4", [])
    assert threading.active_count() == threads
