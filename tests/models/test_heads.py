import copy
import os
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import headwise as hw
from headwise.models.names import choose_heads
from tests.models.helpers import assert_close, forward, some_heads, zeroed
from tests.tiny_models import (
    CAUSAL,
    FAMILIES,
    SEQ2SEQ,
    SMALL,
    other_model,
    tiny_inputs,
    tiny_model,
    with_lively_weights,
)


def layers(model):
    return [head.name.removesuffix(".0") for head in hw.list_heads(model) if head.index == 0]


@pytest.mark.parametrize("family", FAMILIES)
def test_names_and_gates_in_every_family(family):
    model = tiny_model(family, attn_implementation="eager")
    stacks = ["encoder.0", "encoder.1", "decoder.0", "cross.0", "decoder.1", "cross.1"]
    assert layers(model) == (stacks if family in SEQ2SEQ else ["0", "1"])
    assert len(hw.list_heads(model)) == len(layers(model)) * (6 if family in CAUSAL[1:] else 4)
    before = forward(model, family)
    with hw.gate_heads(model, dict.fromkeys(some_heads(model), 0)):
        gated = forward(model, family)
    assert_close(gated, forward(zeroed(model, some_heads(model)), family))
    assert torch.equal(forward(model, family), before)


@pytest.mark.parametrize("model_type", ["camembert", "opt", "gpt_neox", "phi"])
def test_other_families_are_listed_gated_and_recorded(model_type):
    model = other_model(model_type, **({"word_embed_proj_dim": 32, "ffn_dim": 48} if model_type == "opt" else {}))
    assert hw.list_heads(model) == [f"{layer}.{index}" for layer in range(2) for index in range(4)]
    inputs = tiny_inputs("bert", padded=False)
    eager = model(**inputs, output_attentions=True)
    with hw.record(model, ["1.2"]) as maps, hw.gate_heads(model, {"1.2": 0.0}):
        gated = model(**inputs)[0]
    assert_close(maps["1.2"], eager.attentions[1][:, 2])
    assert_close(gated, zeroed(model, ["1.2"])(**inputs)[0])
    assert (gated - eager[0]).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("model_type", "name"), [("deberta", "DisentangledSelfAttention"), ("bitnet", "BitNetAttention")]
)
def test_attention_that_cannot_be_read_reliably_is_refused_by_name(model_type, name):
    with pytest.raises(ValueError, match=name):
        hw.list_heads(other_model(model_type))


def test_stacks_of_other_models():
    def layer():
        return hw.MultiHeadAttention(8, 2)

    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=SMALL, vision_config=SMALL))
    assert layers(clip) == ["text_model.0", "text_model.1", "vision_model.0", "vision_model.1"]
    assert layers(nn.Transformer(8, 2, 1, 1, 8, batch_first=True)) == ["encoder.0", "decoder.0", "cross.0"]
    assert layers(layer()) == ["0"]
    assert layers(nn.Sequential(layer(), nn.ReLU(), layer())) == ["0", "1"]
    assert layers(nn.ModuleDict({"first": layer(), "second": layer()})) == ["0", "1"]
    towers = nn.ModuleDict({"left": nn.Sequential(layer(), layer()), "right": nn.Sequential(layer())})
    assert layers(towers) == ["left.0", "left.1", "right.0"]
    towers["pool"] = layer()
    assert layers(towers) == ["left.0", "left.1", "right.0", "pool.0"]
    with pytest.raises(ValueError, match="no attention layers in Linear"):
        hw.list_heads(nn.Linear(2, 2))


def test_layers_with_no_attention_keep_their_numbers():
    kinds = ["conv", "full_attention", "conv", "full_attention"]
    assert layers(other_model("lfm2", num_hidden_layers=4, layer_types=kinds, num_key_value_heads=2)) == ["1", "3"]


def test_a_head_and_its_name():
    model = nn.Sequential(hw.MultiHeadAttention(12, 12))
    first, tenth = choose_heads(hw.list_heads(model), ["0.1", "0.10", "0.1"])
    assert (tenth.stack, tenth.layer, tenth.index, f"{tenth:>5}") == ("", 0, 10, " 0.10")
    assert {tenth: "found"}["0.10"] == "found"
    assert sorted([tenth, hw.Head("", 0, 2), first]) == ["0.1", "0.2", "0.10"]
    for heads in (0.1, [0.10], [(0, 1)]):
        with pytest.raises(TypeError, match="name in quotes"):
            choose_heads(hw.list_heads(model), heads)
    with pytest.raises(ValueError, match=r"no head '1\.0'.* 0\.0 to 0\.11"):
        choose_heads(hw.list_heads(model), "1.0")


@pytest.mark.parametrize(
    ("gates", "error"), [(["0.0"], TypeError), ({"0.0": "0"}, TypeError), ({"0.0": 1e999}, ValueError)]
)
def test_bad_gates(gates, error):
    with pytest.raises(error), hw.gate_heads(hw.MultiHeadAttention(8, 2), gates):
        pass


def test_gates_scale_head_outputs_and_take_gradients():
    torch.manual_seed(0)
    layer, x = hw.MultiHeadAttention(8, 2, value_head_dim=3), torch.randn(5, 8)
    gate = torch.tensor(0.5, requires_grad=True)
    first, second = layer.head_outputs(x)
    with hw.gate_heads(layer, {"0.1": gate}), hw.gate_heads(layer, {"0.1": 3, "0.0": -1}):
        output = layer(x)
    assert_close(output, layer.out_proj(torch.cat([-first, 1.5 * second], -1)))
    assert_close(torch.autograd.grad(output.sum(), gate)[0], 3 * (second @ layer.out_proj.weight[:, 3:].T).sum())


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("batch_first", [True, False])
def test_gates_for_each_example_on_torchs_own_layers(batch_first, grad):
    def run(model):
        with torch.set_grad_enabled(grad):
            output = model(x if batch_first else x.transpose(0, 1), src_key_padding_mask=padding)
        return output if batch_first else output.transpose(0, 1)

    torch.manual_seed(0)
    model = with_lively_weights(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first), 2))
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, False], [False, False, True]])
    expected = torch.stack([run(zeroed(model, ["1.0"]))[0], run(zeroed(model, ["1.1"]))[1]])
    with hw.gate_heads(model, {"1.0": torch.tensor([0.0, 1.0]), "1.1": torch.tensor([1.0, 0.0])}):
        assert_close(run(model), expected)
        with hw.record(model), hw.gate_heads(model, {"1.0": 1.0}):
            assert_close(run(model), expected)


def test_torchs_layer_is_left_as_it_was_after_an_error():
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(3, 8)
    twin, out_proj = copy.deepcopy(layer), layer.out_proj
    with hw.gate_heads(layer, {"0.0": 0.0}):
        with pytest.raises(ValueError, match="query"):
            layer(x[:, :4], x, x)
        assert layer.out_proj is out_proj
        assert_close(layer(x, x, x)[0], zeroed(twin, ["0.0"])(x, x, x)[0])
    assert torch.equal(layer(x, x, x)[0], twin(x, x, x)[0])


def test_a_star_stands_for_anything_in_every_call():
    model, inputs = tiny_model("t5"), tiny_inputs("t5")
    layer = [f"cross.1.{index}" for index in range(4)]
    with hw.gate_heads(model, dict.fromkeys(layer, 0.0)):
        expected = model(**inputs).logits
    with hw.record(model, "cross.1.*") as maps, hw.gate_heads(model, {"cross.1.*": 0.0}):
        torch.testing.assert_close(model(**inputs).logits, expected)
    assert list(maps) == layer
    torch.testing.assert_close(hw.remove_heads(model, ["cross.1.*"])(**inputs).logits, expected)
    with pytest.raises(ValueError, match=r"no head 'cross\.1\.\*'.*less any that were removed"):
        hw.remove_heads(model, "cross.1.*")


def gate_a_sharded_layer(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    layer, x = hw.MultiHeadAttention(8, 4), torch.randn(2, 3, 8)
    expected = zeroed(layer, ["0.1", "0.2"])(x)
    hw.distributed.shard_heads(layer, init_device_mesh("cpu", (2,)))
    with hw.gate_heads(layer, {f"0.{rank + 1}": 0.0}):
        assert_close(layer(x), expected)
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an ordinary exit


@pytest.mark.slow
def test_each_rank_gates_its_own_heads_of_a_sharded_layer(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(gate_a_sharded_layer, (str(tmp_path / "store"),), nprocs=2)
