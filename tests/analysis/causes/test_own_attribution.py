"""`attribute_logits` and `find_roles` on modules that no adapter knows."""

import copy

import pytest
import torch
from torch import nn

import headwise as hw
from headwise.models.heads import attention_sites
from tests import own_models as own
from tests.own_models import logits_of, own_batch, own_model

pytestmark = pytest.mark.filterwarnings("ignore:.*nested_tensor")


def direct_effects(model, batch, norms):
    """Each head is switched off while every sublayer's input, and the scale of each of these norms, stays as it was."""
    model, held = copy.deepcopy(model), {}

    def hold(key, value):
        queue = held.setdefault(key, [])
        queue.append(queue.pop(0) if is_replaying else value)
        return queue[-1]

    def with_held_scale(norm, args, _):
        x = args[0] - args[0].mean(-1, keepdim=True) if isinstance(norm, nn.LayerNorm) else args[0]
        weight = 1 + norm.extra if isinstance(norm, own.RootMeanSquare) else norm.weight
        return weight * x / hold(norm, (x.square().mean(-1, keepdim=True) + getattr(norm, "tiny", 1e-5)).sqrt())

    for path, module in model.named_modules():
        if path.endswith(norms):
            module.register_forward_hook(with_held_scale)
        elif isinstance(module, nn.LayerNorm | own.RootMeanSquare):
            module.register_forward_hook(lambda module, _, output: hold(module, output))
    hw.patch(model)
    is_replaying = False
    whole = logits_of(model, batch)[:, 2]
    is_replaying, effects = True, {}
    for head in (head for site in attention_sites(model) for head in site.heads if site.stack != "encoder"):
        with hw.gate_heads(model, {head: 0.0}):
            change = whole - logits_of(model, batch)[:, 2]
        effects[head] = (change[:, 3] - change[:, 5]).mean().item()
    return effects


@pytest.mark.parametrize("name", ["gpt", "nano", "llama", "parallel", "shared", "experts", "torch"])
def test_a_heads_part_is_what_switching_it_off_changes_on_the_direct_path(name):
    model, batch = own_model(name), own_batch(name)
    result = hw.attribute_logits(model, batch, 3, against=5, position=2)
    logits = logits_of(model, batch)[:, 2]
    assert result.total == pytest.approx((logits[:, 3] - logits[:, 5]).mean().item(), abs=1e-5)
    assert result.heads == pytest.approx(direct_effects(model, batch, ("end", "decoder.norm")), abs=2e-5)


def test_the_parts_of_scaled_sublayers_add_up_with_no_last_norm():
    model, ids = own_model("scaled"), own_batch("scaled")
    with torch.no_grad():
        for block in model.stack:
            for weight in (block.mix.out_proj.bias, *block.narrow.parameters()):
                weight.zero_()
    result = hw.attribute_logits(model, ids, 3)
    del model.stack[:]
    assert result.rest == pytest.approx(logits_of(model, ids)[:, -1, 3].mean().item(), abs=1e-4)
    assert sum(map(abs, result.heads.values())) > 0.1


class Doubling(own.Block):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    ("name", "message"),
    [("translator", "after each sublayer"), ("loose", "one projection of a sum"), (lambda: own.Gpt(Doubling), "a sum")],
)
def test_logits_that_are_no_such_sum_are_refused(name, message):
    with pytest.raises(ValueError, match=f"{message}.*trace_heads"):
        hw.attribute_logits(own_model(name), own_batch(name), 3)


def test_find_roles_says_what_an_encoder_decoder_needs():
    model = own_model("translator")
    with pytest.raises(ValueError, match=r"find_roles\(model, \[\{'src': \.\.\., 'tgt': \.\.\.\}\]\)"):
        hw.find_roles(model)
    assert hw.find_roles(model, [own_batch("translator")]).texts == 1
