"""`remove_heads` on a module of the user's own is right, or is refused with nothing changed."""

import pytest
import torch
from torch import nn

import headwise as hw
from tests import own_models as own
from tests.models.helpers import assert_close, zeroed
from tests.own_models import HEADS, WIDTH, logits_of, own_batch, own_model

pytestmark = pytest.mark.filterwarnings("ignore:.*nested_tensor")


class WideNorm(own.Block):
    def forward(self, x):
        joined = self.mix.head_outputs(x).transpose(1, 2).flatten(2)
        return x + self.mix.out_proj(nn.functional.rms_norm(joined, joined.shape[-1:]))


class WideGate(own.Block):
    def forward(self, x):
        return x + self.mix.out_proj(self.mix.head_outputs(x).transpose(1, 2).flatten(2) * self.think(x).sigmoid())


class NormOfEach(own.Block):
    def forward(self, x):
        heads = self.mix.head_outputs(x)
        return x + self.mix.out_proj(nn.functional.rms_norm(heads, heads.shape[-1:]).transpose(1, 2).flatten(2))


class BiasOfEach(own.Block):
    def forward(self, x):
        return x + self.mix(x, score_bias=torch.rand(1, HEADS, 1, x.shape[1]))


class NormedLayer(hw.MultiHeadAttention):
    def head_outputs(self, *args, **kwargs):
        heads = super().head_outputs(*args, **kwargs)
        return heads / heads.square().mean((1, 3), keepdim=True).sqrt()


class MaskOfEach(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, x):
        return self.mix(x, x, x, attn_mask=torch.zeros(len(x) * HEADS, x.shape[1], x.shape[1]))[0]


def subclassed():
    block = own.Block()
    block.mix = NormedLayer(WIDTH, HEADS)
    return block


def hooked():
    block = own.Block()
    block.mix.k_proj.register_forward_hook(lambda _, __, keys: nn.functional.layer_norm(keys, keys.shape[-1:]))
    return block


def untrained():
    block = WideNorm()
    nn.init.zeros_(block.mix.out_proj.weight)
    return block


class Odd(nn.Module):
    """No made-up input fits it."""

    def __init__(self, block):
        super().__init__()
        self.block = block()

    def forward(self, record):
        return self.block(record["states"])


class OddInside(Odd):
    def forward(self, record):
        return type(self.block).forward(self.block, record["states"]) + self.block.mix.out_proj.bias


def assert_refused(model, message, **options):
    before = {module: (type(module), dict(vars(module)), dict(module._parameters)) for module in model.modules()}
    with pytest.raises(ValueError, match=message):
        hw.remove_heads(model, ["0.1"], **options)
    for module, (kind, attributes, parameters) in before.items():
        assert (type(module), vars(module).keys()) == (kind, attributes.keys())
        assert all(module._parameters[name] is weight for name, weight in parameters.items())


@pytest.mark.parametrize("block", [WideNorm, WideGate, BiasOfEach, MaskOfEach, subclassed, hooked, untrained])
def test_whatever_spans_the_heads_is_refused(block):
    assert_refused(own_model(lambda: own.Gpt(block)), "in a trial pass")
    assert_refused(own_model(lambda: Odd(block)), "trial pass")


def test_a_small_difference_shows_in_16_bits_and_in_integers():
    assert_refused(own_model(lambda: own.Gpt(WideNorm)).bfloat16(), "in a trial pass")
    assert_refused(hw.accelerate(own_model(lambda: own.Gpt(WideNorm)), precision="int8", keep_float=False), "trial")
    for model in (own_model("gpt").bfloat16(), hw.accelerate(own_model("gpt"), precision="int8", keep_float=False)):
        assert len(hw.list_heads(hw.remove_heads(model, ["0.1"]))) == 7


@pytest.mark.parametrize("name", [*own.BUILDERS, lambda: own.Gpt(NormOfEach)])
def test_heads_go_where_cutting_equals_gating(name):
    model, batch = own_model(name), own_batch(name)
    heads = [head for head in hw.list_heads(model) if head.index == 1 or head.layer == 1]
    expected = logits_of(zeroed(model, heads), batch)
    assert_close(logits_of(hw.remove_heads(model, heads), batch), expected)


def test_code_that_reaches_into_a_layer_and_cannot_be_run_needs_inputs():
    inputs = {"record": {"states": torch.randn(2, 5, WIDTH)}}
    assert_refused(model := own_model(lambda: OddInside(NormOfEach)), "inputs=")
    with pytest.raises(KeyError, match="states"):
        hw.remove_heads(model, ["0.1"], inputs=({},))
    with pytest.raises(TypeError, match="inputs must be"):
        hw.remove_heads(model, ["0.1"], inputs="text")
    expected = zeroed(model, ["0.1"])(**inputs)
    assert_close(hw.remove_heads(model, ["0.1"], inputs=inputs)(**inputs), expected)
    assert_refused(own_model(lambda: OddInside(WideNorm)), "in a trial pass", inputs=inputs)


def test_a_trial_leaves_no_trace_in_buffers_caches_or_the_random_state():
    class Stateful(own.Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.caches = [hw.KVCache()]

        def forward(self, x):
            self.calls += 1
            return self.mix(x + torch.randn_like(x), cache=self.caches[0])

    model = own_model(Stateful)
    state = torch.get_rng_state()
    hw.remove_heads(model, ["0.1"])
    assert (model.calls, len(model.caches[0]), model.mix.num_heads) == (0, 0, 3)
    assert torch.equal(torch.get_rng_state(), state)
