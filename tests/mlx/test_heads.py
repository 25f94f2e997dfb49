"""The tools for heads, held to what torch's give for the same weights."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import headwise as hw
from headwise import masks
from tests.mlx.arrays import mx, to_mlx, to_torch

nn = pytest.importorskip("mlx.nn")
tree_flatten = pytest.importorskip("mlx.utils").tree_flatten

SETTINGS = (
    {"num_kv_heads": 2, "qk_norm": "rms", "gated": True, "alibi": [0.5, 0.25, 0.1, 0.0], "dropout": 0.5},
    {"scoring": "additive", "value_head_dim": 3, "bias": False},
)


def net(base, attention, linear, listed, pooled):
    class Net(base):
        def __init__(self):
            super().__init__()
            self.layers = listed([attention(16, 4, **settings) for settings in SETTINGS])
            self.output = linear(16, 5)

        def __call__(self, x, mask=None):
            for layer in self.layers:
                x = x + layer(x, mask=mask)
            return self.output(x[:, 0] if pooled else x)

        forward = __call__

    return Net()


def pair(pooled=False):
    theirs = net(torch.nn.Module, hw.MultiHeadAttention, torch.nn.Linear, torch.nn.ModuleList, pooled).eval()
    ours = net(nn.Module, hw.mlx.MultiHeadAttention, nn.Linear, list, pooled)
    ours.load_weights([(name, to_mlx(tensor)) for name, tensor in theirs.state_dict().items()])
    ours.eval()
    return theirs, ours


def carried(batch):
    if isinstance(batch, dict):
        return {name: to_mlx(value) for name, value in batch.items()}
    return tuple(map(to_mlx, batch)) if isinstance(batch, tuple) else to_mlx(batch)


def assert_same(array, tensor):
    torch.testing.assert_close(to_torch(array), tensor.detach(), atol=1e-5, rtol=1e-4)


def test_heads_get_the_names_that_they_get_in_torch():
    def model(base, attention, sequence):
        def holder(**parts):
            module = base()
            for name, part in parts.items():
                setattr(module, name, part)
            return module

        blocks = (holder(self_attn=attention(4, 2), cross_attn=attention(4, 1)) for _ in range(2))
        shared = attention(4, 1)
        return holder(source=sequence(shared, shared, attention(4, 2)), target=sequence(*blocks))

    found = hw.mlx.list_heads(model(nn.Module, hw.mlx.MultiHeadAttention, nn.Sequential))
    assert found == hw.list_heads(model(torch.nn.Module, hw.MultiHeadAttention, torch.nn.Sequential))
    assert "target.cross.1.0" in found


@pytest.mark.parametrize("what", ["weights", "scores", "outputs"])
def test_records_and_gates_agree(what):
    (theirs, ours), x, mask = pair(), torch.randn(3, 6, 16), masks.causal()
    gates, chosen = {"0.1": 0.0, "0.2": torch.rand(3), "1.*": torch.rand(3, 6)}, ["1.2", "0.*"]
    with hw.record(theirs, chosen, what=what) as expected, hw.gate_heads(theirs, gates):
        output = theirs(x, mask)
    with hw.mlx.record(ours, chosen, what=what) as found, hw.mlx.gate_heads(ours, carried(gates)):
        assert_same(ours(to_mlx(x), mask), output)
    assert list(found) == list(expected)
    for head in expected:
        assert_same(found[head.name], expected[head])
    assert_same(ours(to_mlx(x), mask), theirs(x, mask))


def test_gates_reach_compiled_functions_and_do_not_stay_in_them():
    (_, ours), x, traces = pair(), mx.random.normal((2, 5, 16)), []
    compiled = mx.compile(lambda x: traces.append(1) or ours(x))
    whole = compiled(x)
    with hw.mlx.gate_heads(ours, {"0.0": 0}):
        gated = ours(x)
        assert mx.allclose(compiled(x), gated).item() and not mx.allclose(whole, gated).item()
    assert mx.allclose(compiled(x), whole).item()
    assert len(traces) == 2


def test_local_gates_leave_other_threads_alone():
    layer = hw.mlx.MultiHeadAttention(4, 1, bias=False)
    mx.eval(layer.parameters())
    for local in (False, True):
        with hw.mlx.gate_heads(layer, {"0.0": 0}, local=local), ThreadPoolExecutor() as pool:
            assert pool.submit(lambda: layer(mx.ones((3, 4))).any().item()).result() == local
            assert not layer(mx.ones((3, 4))).any().item()


def squared(output, batch):
    return ((output - batch[1]) ** 2).mean(-1).mean(-1)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        *((case, {}) for case in ("bare", "classes", "padded")),
        *((case, {"method": "ablation"}) for case in ("bare", "classes", "padded", "values")),
        *((case, {"method": "gradient"}) for case in ("classes", "padded", "values")),
        ("bare", {"method": "ablation", "output": "logits"}),
        ("values", {"loss": squared}),
        ("values", {"loss": lambda *both: squared(*both).mean(), "method": "ablation"}),
    ],
)
def test_the_same_weights_give_the_same_scores(case, options):
    def batch(size):
        x, labels = torch.randn(size, 6, 16), torch.randint(5, (size, 6))
        labels[:, 1] = labels[1:2] = -100
        padded = {"x": x, "mask": masks.lengths(torch.tensor([6, 2, 4][:size])), "labels": labels}
        return {"bare": x, "classes": (x, labels[:, 0]), "padded": padded, "values": (x, x[..., :5])}[case]

    (theirs, ours), batches = pair(pooled=case == "classes"), [batch(3), batch(1)]
    ours.train()
    with hw.gate_heads(theirs, {"0.0": 0.5}), hw.mlx.gate_heads(ours, {"0.0": 0.5}):
        expected = hw.score_heads(theirs, batches, **options)
        found = hw.mlx.score_heads(ours, map(carried, batches), **options)
    assert list(found) == list(expected)
    assert found == pytest.approx(expected, rel=1e-3, abs=2e-6)
    assert ours.training


@pytest.mark.parametrize("rounds", [[["0.0", "1.2"], ["0.3"]], [["0.0", "0.1"]], [["0.*", "1.*"]]])
def test_removal_equals_gating_and_leaves_torchs_weights(rounds):
    (theirs, ours), x = pair(), mx.random.normal((2, 5, 16))
    for doomed in rounds:
        with hw.mlx.gate_heads(ours, dict.fromkeys(doomed, 0)):
            gated = ours(x, masks.causal())
        assert hw.mlx.remove_heads(ours, doomed) is ours
        assert_same(ours(x, masks.causal()), to_torch(gated))
        assert hw.mlx.list_heads(ours) == hw.list_heads(hw.remove_heads(theirs, doomed))
    found = {name: to_torch(array) for name, array in tree_flatten(ours.parameters())}
    torch.testing.assert_close(found, dict(theirs.state_dict()))
    _, gradients = nn.value_and_grad(ours, lambda: ours(x).square().sum())()
    theirs(to_torch(x)).square().sum().backward()
    assert_same(gradients["layers"][0]["v_proj"]["weight"], theirs.layers[0].v_proj.weight.grad)


def test_removal_that_could_go_wrong_changes_nothing():
    class Mixing(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = hw.mlx.MultiHeadAttention(32, 4)

        def __call__(self, x):
            return self.attention.head_outputs(x).mean(-3)

    rounded, tied, extended = (hw.mlx.MultiHeadAttention(32, 4) for _ in range(3))
    nn.quantize(rounded, group_size=32)
    tied.k_proj, extended.norm = tied.q_proj, nn.RMSNorm(32)
    for last, message in ((rounded, "before quantising"), (tied, "Untie"), (extended, "norm"), (Mixing(), "trial")):
        model = nn.Sequential(hw.mlx.MultiHeadAttention(32, 4), last)
        with pytest.raises(ValueError, match=message):
            hw.mlx.remove_heads(model, "*.0")
        assert len(hw.mlx.list_heads(model)) == 8 and model.layers[0].q_proj.weight.shape == (32, 32)
    with hw.mlx.record(model), pytest.raises(ValueError, match="Leave the block"):
        hw.mlx.remove_heads(model, "0.0")


def mean_head(layer, x):
    return layer.head_outputs(x).mean(-3)


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = hw.mlx.MultiHeadAttention(16, 4)


def doubled(method):
    return lambda self, x: 2 * method(self, x)


@pytest.mark.parametrize(
    "call",
    [
        lambda self, x: mean_head(self.attention, x),
        lambda self, x: (lambda: self.attention.head_outputs(x).mean(-3))(),
        doubled(lambda self, x: self.attention.attention_weights(x).mean(-3)),
        lambda self, x: self.attention(x) + self.attention.v_proj(x).mean(-1, keepdims=True),
        lambda self, x: self.attention(x) / self.attention.num_heads,
        lambda self, x: self.attention(x, score_bias=mx.arange(100.0).reshape(1, 4, 5, 5) % 3),
    ],
)
def test_code_that_counts_on_every_head_is_refused(call):
    model, x = type("Own", (Holder,), {"__call__": call})(), mx.random.normal((2, 5, 16))
    before = model(x)
    for inputs, message in ((None, "without a trial pass"), (x, "in a trial pass")):
        with pytest.raises(ValueError, match=message):
            hw.mlx.remove_heads(model, "0.1", inputs=inputs)
    assert mx.array_equal(model(x), before)


def test_a_trial_pass_vouches_for_the_layers_that_it_runs():
    class Biased(Holder):
        def __call__(self, x, skip=False):
            return x if skip else self.attention(x, score_bias=mx.eye(5))

    model, x = Biased(), mx.random.normal((2, 5, 16))
    with pytest.raises(ValueError, match="without a trial pass"):
        hw.mlx.remove_heads(model, "0.1", inputs={"x": x, "skip": True})
    with hw.mlx.gate_heads(model, {"0.1": 0}):
        gated = model(x)
    assert_same(hw.mlx.remove_heads(model, "0.1", inputs=x)(x), to_torch(gated))
    assert len(hw.mlx.list_heads(model)) == 3


def test_a_module_is_viewed_as_in_torch():
    (theirs, ours), x = pair(), torch.randn(2, 4, 16)
    hw.remove_heads(theirs, "0.1"), hw.mlx.remove_heads(ours, "0.1").train()
    for inputs in (x, (x, masks.causal()), {"x": x, "mask": masks.window(1)}):
        found, expected = hw.view(ours, carried(inputs), tokens=[list("abcd")] * 2), hw.view(theirs, inputs)
        np.testing.assert_allclose(found.weights("0.3", sample=1), expected.weights("0.3", sample=1), atol=2e-4)
    assert re.search(r'"removed":\[\{"name":"0.1"', found.html)
    with pytest.raises(TypeError, match="must be an array"):
        hw.view(ours)


@pytest.mark.parametrize("name", ["list_heads", "score_heads", "remove_heads", "prune", "compress", "accelerate"])
def test_torchs_functions_name_those_for_mlx(name):
    layer, options = hw.mlx.MultiHeadAttention(8, 2), {"keep": 0.5} if name in ("prune", "compress") else {}
    with pytest.raises(TypeError, match=r"headwise\.mlx\.score_heads"):
        getattr(hw, name)(layer, *[[mx.ones((1, 3, 8))]] * (name not in ("list_heads", "accelerate")), **options)


def test_mistakes_are_named():
    (theirs, ours), x = pair(pooled=True), mx.ones((2, 3, 16))
    for call, message in (
        (lambda: hw.mlx.list_heads(theirs), "in headwise itself"),
        (lambda: hw.mlx.list_heads(nn.Linear(2, 2)), "no attention layers"),
        (lambda: hw.mlx.remove_heads(ours, "2.0"), "no head '2.0'"),
        (lambda: hw.mlx.score_heads(ours, x), r"use \[batch\]"),
        (lambda: hw.mlx.score_heads(ours, [torch.ones(2, 3, 16)]), "an MLX array"),
        (lambda: hw.mlx.score_heads(ours, []), "no examples"),
        (lambda: hw.mlx.score_heads(ours, [x], method="gradient"), "needs labels"),
        (lambda: hw.mlx.score_heads(ours, [(x, mx.array([0, 5]))], method="gradient"), "from 0 to 4"),
        (lambda: hw.mlx.score_heads(ours, [x], loss=lambda output, _: output), "2 losses"),
        (lambda: hw.mlx.score_heads(ours, [x * mx.nan]), "not finite"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    with pytest.raises(ValueError, match=r"\[2\] or \[2, 3\]"), hw.mlx.gate_heads(ours, {"0.0": mx.ones(3)}):
        ours(x)


def test_none_of_it_imports_torch():
    script = (
        "import sys, mlx.core as mx, headwise as hw, headwise.mlx as ours\n"
        "layer, x = ours.MultiHeadAttention(8, 2), mx.ones((1, 3, 8))\n"
        "hw.view(ours.remove_heads(layer, '0.0'), x, scores=ours.score_heads(layer, [x])).html\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
