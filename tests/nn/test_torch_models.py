import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import headwise as hw
from headwise import compat
from tests.nn.by_hand import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:enable_nested_tensor is True")

PADDINGS = {
    "none": None,
    "right": torch.tensor([[0, 0, 0, 0, 0], [0, 0, 1, 1, 1]]).bool(),
    "right in every sample": torch.tensor([[0, 0, 0, 1, 1], [0, 1, 1, 1, 1]]).bool(),
    "holes": torch.tensor([[0, 1, 0, 0, 0], [0, 0, 1, 0, 1]]).bool(),
}


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)


def passes_through(attention, run):
    """What `run` returns, and how often `attention` ran. A hook would itself turn torch's fast path off."""
    with mock.patch.object(attention, "_attend", wraps=attention._attend) as spy:
        return run(), spy.call_count


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("options", [{"batch_first": True}, {"batch_first": True, "norm_first": True}, {}])
@pytest.mark.parametrize("inference", [False, True])
def test_a_patched_transformer_gives_the_stock_result(inference, options, padding):
    stock = nn.Transformer(8, 2, 2, 2, 16, dropout=0.0, **options).train(not inference)
    patched = hw.patch(copy.deepcopy(stock))
    source, target = (torch.randn((2, length, 8) if options else (length, 2, 8)) for length in (5, 4))
    # Without a memory mask the decoder reads padded positions, which torch's nested path fills in its own way.
    call = {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(4), "src_key_padding_mask": PADDINGS[padding]}
    with torch.set_grad_enabled(not inference):
        found, passes = passes_through(patched.encoder.layers[1].self_attn, lambda: patched(source, target, **call))
        expected = stock(source, target, **call)
    assert passes == 1
    assert_close(found, expected)
    if not inference:
        upstream = torch.randn_like(found)
        gradients = torch.autograd.grad(found, list(patched.parameters()), upstream)
        for ours, theirs in zip(
            gradients, torch.autograd.grad(expected, list(stock.parameters()), upstream), strict=True
        ):
            assert_close(ours, theirs, 1e-4)


@torch.no_grad()
@pytest.mark.parametrize("padding", PADDINGS)
def test_a_layer_assigned_by_hand_is_called_in_inference(padding):
    stock, layer = nn.TransformerEncoder(encoder_layer(), 2).eval(), encoder_layer()
    layer.self_attn = compat.MultiheadAttention(8, 2, batch_first=True)
    encoder = pickle.loads(pickle.dumps(nn.TransformerEncoder(layer, 2).eval()))
    encoder.load_state_dict(stock.state_dict())
    call = {"src": torch.randn(2, 5, 8), "src_key_padding_mask": PADDINGS[padding]}
    found, passes = passes_through(encoder.layers[0].self_attn, lambda: encoder(**call))
    assert passes == 1
    assert_close(found, stock(**call))


@torch.no_grad()
@pytest.mark.parametrize("padding", PADDINGS)
def test_maps_from_inside_an_encoder(padding):
    encoder, x = nn.TransformerEncoder(encoder_layer(), 2).eval(), torch.randn(2, 5, 8)
    hidden = PADDINGS[padding]
    expected = encoder.layers[0].self_attn(x, x, x, hidden, average_attn_weights=False)[1][:, 1]
    with hw.record(hw.patch(encoder)) as maps:
        encoder(x, src_key_padding_mask=hidden)
    real = torch.ones(2, 5).bool() if hidden is None else ~hidden
    assert maps["0.1"].shape == (2, 5, 5)
    assert_close(maps["0.1"][real], expected[real])


def test_an_existing_optimiser_and_hooks_keep_working():
    model, calls = encoder_layer(), []
    optimiser, before = torch.optim.SGD(model.parameters(), 0.1), model.self_attn.in_proj_weight.clone()
    model.self_attn.register_forward_hook(lambda *_: calls.append(1))
    hw.patch(model)(torch.randn(2, 5, 8))[..., 0].sum().backward()
    optimiser.step()
    assert type(model.self_attn) is compat.MultiheadAttention
    assert calls == [1]
    assert not torch.equal(model.self_attn.in_proj_weight, before)


def test_unpatch_leaves_no_trace():
    model = hw.unpatch(hw.patch(hw.patch(encoder_layer())))
    assert type(model.self_attn) is nn.MultiheadAttention
    assert b"headwise" not in pickle.dumps(model)


def test_a_subclass_is_refused_by_name_and_nothing_changes():
    class Gated(nn.MultiheadAttention):
        pass

    model = nn.ModuleDict({"plain": nn.MultiheadAttention(8, 2), "odd": Gated(8, 2)})
    with pytest.raises(TypeError, match="odd: Gated"):
        hw.patch(model)
    assert type(model["plain"]) is nn.MultiheadAttention
    with pytest.raises(TypeError, match="compat"):
        hw.patch(model["plain"])


def test_a_pruned_layer_cannot_go_back_to_torch():
    model = hw.remove_heads(hw.patch(encoder_layer()), ["0.1"])
    with pytest.raises(ValueError, match="lost heads"):
        hw.unpatch(model)


def test_unpatch_leaves_a_layer_that_was_built_as_the_drop_in():
    model = nn.ModuleList([compat.MultiheadAttention(8, 2), nn.MultiheadAttention(8, 2)])
    model = copy.deepcopy(hw.patch(model))
    assert [type(layer) for layer in hw.unpatch(model)] == [compat.MultiheadAttention, nn.MultiheadAttention]


def test_a_parametrized_layer_keeps_its_parametrization():
    stock, x = encoder_layer(), torch.randn(2, 5, 8)
    nn.utils.parametrizations.weight_norm(stock.self_attn, "in_proj_weight")
    model = hw.patch(copy.deepcopy(stock))
    found, passes = passes_through(model.self_attn, lambda: model(x))
    assert passes == 1
    assert not isinstance(stock.self_attn, compat.MultiheadAttention)
    assert_close(found, stock(x))
    assert not isinstance(hw.unpatch(model).self_attn, compat.MultiheadAttention)
    nn.utils.parametrize.remove_parametrizations(model.self_attn, "in_proj_weight")
    assert type(model.self_attn) is nn.MultiheadAttention
    assert_close(model(x), found)
