import pytest
import torch

import headwise as hw
from headwise import masks
from tests.mlx.arrays import mx, to_mlx, to_torch

safetensors = pytest.importorskip("safetensors.torch")
nn = pytest.importorskip("mlx.nn")
tree_flatten = pytest.importorskip("mlx.utils").tree_flatten

FLAGS = torch.rand(2, 4, 4, 6, generator=torch.Generator().manual_seed(0)) < 0.5
MASKS = [
    None,
    masks.causal(),
    masks.window(1, 1),
    masks.lengths(torch.tensor([3, 0])),
    masks.lengths([[1, 2, 3, 0], [6, 5, 4, 3]]),
    masks.lengths([3, 2], queries=[4, 1]),
    masks.padding(torch.tensor([[0, 0, 1, 1, 1, 1], [1, 0, 1, 1, 0, 0]])),
    masks.documents(torch.tensor([[0, 0, 0, 1, 1, 2], [0, 1, 0, 1, 0, 1]])),
    masks.allow(FLAGS),
    masks.block(FLAGS[0, 0]),
    masks.causal() & (masks.window(1) | masks.lengths(1)),
]
SETTINGS = {
    "dot": {},
    "additive": {"scoring": "additive", "num_kv_heads": 2},
    "everything": {"head_dim": 5, "value_head_dim": 7, "num_kv_heads": 1, "bias": False, "scale": 0.3, "softcap": 2.0},
    "alibi": {"alibi": [0.5, 0.25, 0.125, 0.0625]},
    "rms and gates": {"qk_norm": "rms", "gated": True, "head_dim": 8, "value_head_dim": 7, "num_kv_heads": 2},
    "layer norms": {"qk_norm": "layer", "head_dim": 16},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_it_agrees_with_the_torch_layer_from_the_same_file(settings, tmp_path):
    torch.manual_seed(0)
    widths = {"query_dim": 9, "key_dim": 10, "value_dim": 11}
    theirs, ours = (kind(12, 4, **widths, **settings) for kind in (hw.MultiHeadAttention, hw.mlx.MultiHeadAttention))
    safetensors.save_file(theirs.state_dict(), tmp_path / "layer.safetensors")
    ours.load_weights(str(tmp_path / "layer.safetensors"))
    inputs = torch.randn(2, 4, 9), torch.randn(2, 6, 10), torch.randn(2, 6, 11)
    arrays = [*map(to_mlx, inputs)]
    for mask in MASKS:
        held = to_mlx(mask)
        torch.testing.assert_close(to_torch(ours(*arrays, mask=held)), theirs(*inputs, mask=mask))
        weights = ours.attention_weights(*arrays[:2], mask=held)
        torch.testing.assert_close(to_torch(weights), theirs.attention_weights(*inputs[:2], mask=mask))
        theirs.zero_grad()
        theirs(*inputs, mask=mask).square().sum().backward()
        _, found = nn.value_and_grad(ours, lambda held=held: ours(*arrays, mask=held).square().sum())()
        expected = {name: parameter.grad for name, parameter in theirs.named_parameters()}
        torch.testing.assert_close({name: to_torch(array) for name, array in tree_flatten(found)}, expected)


def test_weights_move_to_torch_too(tmp_path):
    ours, theirs = (kind(100, 5, scoring="additive") for kind in (hw.mlx.MultiHeadAttention, hw.MultiHeadAttention))
    ours.save_weights(str(tmp_path / "layer.safetensors"))
    theirs.load_state_dict(safetensors.load_file(tmp_path / "layer.safetensors"))
    x = torch.randn(4, 100)
    torch.testing.assert_close(to_torch(ours(to_mlx(x))), theirs(x))


@pytest.mark.parametrize("kind", ["dropout", "output_dropout"])
def test_dropout_is_for_training_only(kind):
    layer, x = hw.mlx.MultiHeadAttention(16, 2, **{kind: 0.5}), mx.random.normal((2, 9, 16))
    assert not mx.allclose(layer(x), layer(x))
    layer.eval()
    assert mx.array_equal(layer(x), layer(x))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="pass head_dim"):
        hw.mlx.MultiHeadAttention(8, 3)
    with pytest.raises(ValueError, match=r"last axis of 8; got \[3, 7\]"):
        hw.mlx.MultiHeadAttention(8, 2)(mx.zeros((3, 7)))
    with pytest.raises(TypeError, match="as mask="):
        hw.mlx.MultiHeadAttention(8, 2)(mx.zeros((3, 8)), masks.causal())
    with pytest.raises(ValueError, match="score_bias needs"):
        hw.mlx.MultiHeadAttention(8, 2, scoring="additive")(mx.zeros((3, 8)), score_bias=mx.zeros((3, 3)))
