"""Reading and writing heads: record's other kinds, gates for samples and positions, and replace_heads."""

import math
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import headwise as hw
from headwise.models.heads import attention_sites
from tests.models.helpers import assert_close, some_heads
from tests.tiny_models import FAMILIES, SEQ2SEQ, tiny_inputs, tiny_model

pytestmark = pytest.mark.usefixtures("without_gradients")


@contextmanager
def plainly_hooked(model, head, change):
    """torch's own hook on the output projection. `change` maps the head's [B, Q, Dv] to its new value, or to None."""
    site = next(site for site in attention_sites(model) if head in site.heads)
    columns = slice(site.heads.index(head) * site.head_size, (site.heads.index(head) + 1) * site.head_size)

    def hook(_, args):
        merged = args[0].clone()
        if (changed := change(merged[..., columns].clone())) is not None:
            merged[..., columns] = changed
        return (merged,)

    with site.output.module.register_forward_pre_hook(hook):
        yield


def prompts(family):
    return {name: tensor for name, tensor in tiny_inputs(family).items() if name != "decoder_input_ids"}


def whole_pass(family, sequences):
    """The inputs of one pass over all but the last token of finished sequences, and its real queries."""
    inputs = {name: tensor.repeat_interleave(len(sequences) // 2, 0) for name, tensor in prompts(family).items()}
    keep = torch.ones_like(sequences[:, :-1])
    if family in SEQ2SEQ:
        return inputs | {"decoder_input_ids": sequences[:, :-1]}, keep.bool()
    keep[:, :7] = inputs["attention_mask"]
    return {
        "input_ids": sequences[:, :-1],
        "attention_mask": keep,
        "position_ids": (keep.cumsum(1) - 1).relu(),
    }, keep > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_scores_of_every_family(family):
    model, inputs, seen = tiny_model(family), tiny_inputs(family, padded=False), []
    head = hw.list_heads(model)[-2]
    with plainly_hooked(model, head, seen.append):
        model(**inputs)
    with (
        hw.record(model, what="outputs") as outputs,
        hw.record(model, what="scores") as scores,
        hw.record(model) as weights,
    ):
        model(**inputs)
    assert_close(outputs[head], seen[0])
    assert list(outputs) == list(scores) == hw.list_heads(model)
    for name in weights:
        assert_close(scores[name].softmax(-1), weights[name])


def test_scores_are_the_formulas():
    torch.manual_seed(0)
    layer, x = hw.MultiHeadAttention(16, 4, num_kv_heads=2).double(), torch.randn(2, 5, 16).double()
    with hw.record(layer, "0.3", what="scores") as scores:
        layer(x, mask=hw.masks.causal())
    expected = layer.q_proj(x)[..., 12:] @ layer.k_proj(x)[..., 4:].mT / 2
    torch.testing.assert_close(scores["0.3"], expected.masked_fill(torch.ones(5, 5).triu(1) > 0, -math.inf))


@pytest.mark.parametrize("what", ["scores", "outputs"])
@pytest.mark.parametrize(
    ("family", "removed", "options"),
    [
        ("gpt2", [], {"cache_implementation": "static"}),
        ("llama", ["0.0", "1.1"], {"num_beams": 2, "num_return_sequences": 2}),
        ("mistral", [], {}),
        ("t5", ["decoder.0.*"], {}),
        ("bart", [], {"num_beams": 2}),
    ],
)
def test_the_steps_of_generate_join_up(family, removed, options, what):
    model = hw.remove_heads(tiny_model(family), removed)
    with hw.record(model, what=what) as steps:
        sequences = model.generate(**prompts(family), max_new_tokens=4, min_new_tokens=4, **options)
    inputs, real = whole_pass(family, sequences)
    with hw.record(model, what=what) as whole:
        model(**inputs)
    for head in (head for head in whole if head.stack != "encoder"):
        assert_close(steps[head][real], whole[head][real])


@pytest.mark.parametrize("state", ["stock", "pruned", "accelerated"])
@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
def test_gates_and_values_do_what_plain_hooks_do(family, state):
    stock, model, inputs = tiny_model(family), tiny_model(family), tiny_inputs(family, padded=family != "llama")
    if state == "pruned":
        stock, model = (hw.remove_heads(each, some_heads(each)) for each in (stock, model))
    if state == "accelerated":
        hw.accelerate(model)
    head, queries = hw.list_heads(model)[-1 if family == "t5" else 0], 5 if family == "t5" else 7
    torch.manual_seed(0)
    gates, value = torch.randn(2, queries), torch.randn(2, queries, 8)
    for block, given, change in [
        (hw.gate_heads, gates[:, 0], lambda own: own * gates[:, :1, None]),
        (hw.gate_heads, gates, lambda own: own * gates[..., None]),
        (hw.replace_heads, value, lambda _: value),
        (hw.replace_heads, value[0], lambda _: value[0]),
        (hw.replace_heads, value[0, 0].double(), lambda _: value[0, 0]),
        (hw.replace_heads, 0, torch.zeros_like),
        (hw.replace_heads, lambda own: own.mul_(2).flip(0), lambda own: 2 * own.flip(0)),
    ]:
        with plainly_hooked(stock, head, change), block(model, {head: given}):
            assert_close(model(**inputs).logits, expected := stock(**inputs).logits)
        assert (model(**inputs).logits - expected).abs().max() > 1e-3


@pytest.mark.parametrize("length", [3, 9, 20])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("gpt2", {"use_cache": False}),
        ("mistral", {"do_sample": True, "num_return_sequences": 2}),
        ("t5", {}),
    ],
)
def test_positions_count_through_generation(family, options, length):
    model = tiny_model(family)
    gated, replaced = ("decoder.0.1", "cross.0.2") if family == "t5" else ("0.1", "1.2")
    torch.manual_seed(0)
    gates, values = 3 * torch.randn(2, length), 3 * torch.randn(2, length, 8)
    options = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "output_logits": True,
        "return_dict_in_generate": True,
        **options,
    }
    with hw.gate_heads(model, {gated: gates}), hw.replace_heads(model, {replaced: values}):
        made = model.generate(**prompts(family), **options)
    assert "generate" not in vars(model)

    def overwrite(own, new):
        new = new.repeat_interleave(len(own) // 2, 0)[:, : own.shape[1]]
        own[:, :length] = new if new.ndim == 3 else own[:, :length] * new[..., None]
        return own

    with (
        plainly_hooked(model, gated, lambda own: overwrite(own, gates)),
        plainly_hooked(model, replaced, lambda own: overwrite(own, values)),
    ):
        expected = model(**whole_pass(family, made.sequences)[0]).logits[:, -5:]
    assert_close(torch.stack(made.logits, 1), expected)


def test_positions_count_from_the_start_of_a_cache_filled_earlier():
    torch.manual_seed(0)
    layer, x, gates = hw.MultiHeadAttention(8, 2), torch.randn(2, 6, 8), torch.randn(2, 6)
    layer(x[:, :3], mask=hw.masks.causal(), cache=(cache := hw.KVCache()))
    with hw.gate_heads(layer, {"0.1": gates}):
        steps = [layer(x[:, place : place + 1], cache=cache) for place in range(3, 6)]
        assert_close(torch.cat(steps, 1), layer(x, mask=hw.masks.causal())[:, 3:])


def test_blocks_act_in_the_order_that_they_were_opened():
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(3, 2, 8)  # sequence first
    with (
        hw.record(layer, what="outputs") as before,
        hw.replace_heads(layer, {"0.0": 2.0}),
        hw.gate_heads(layer, {"0.0": torch.tensor([1.0, 5.0])}),
        hw.record(layer, what="outputs") as after,
    ):
        layer(x, x, x)
    assert after["0.0"].tolist() == [[[2.0] * 4] * 3, [[10.0] * 4] * 3]
    assert torch.equal(before["0.1"], after["0.1"]) and not (before["0.0"] == 2).any()


def test_gradients_reach_gates_and_values():
    layer, x = hw.MultiHeadAttention(8, 2).double(), torch.randn(2, 3, 8).double()

    def run(gates, value):
        with hw.gate_heads(layer, {"0.0": gates}), hw.replace_heads(layer, {"0.1": value}):
            return layer(x)

    with torch.enable_grad():
        assert torch.autograd.gradcheck(run, [torch.randn(size).double().requires_grad_() for size in ((2, 3), (4,))])


@pytest.mark.parametrize(
    ("block", "given", "message"),
    [
        (hw.gate_heads, torch.ones(3), r"\[2\] or \[2, 7\].*got shape \[3\]"),
        (hw.gate_heads, torch.ones(2, 6), r"got shape \[2, 6\]"),
        (hw.gate_heads, torch.ones(2, 8), r"got shape \[2, 8\]"),
        (hw.gate_heads, torch.ones(2, 7, 8), r"\[B\] or \[B, Q\]"),
        (hw.replace_heads, torch.ones(2, 6, 8), r"\[2, 7, 8\]; got shape \[2, 6, 8\]"),
        (hw.replace_heads, torch.ones(32), r"got shape \[32\]"),
        (hw.replace_heads, "mean", "a tensor, a number or a function"),
        (hw.replace_heads, lambda own: None, "must return a tensor"),
        (hw.replace_heads, lambda own: own[:, 1:], "must broadcast"),
    ],
)
def test_what_does_not_fit_is_named(block, given, message):
    model = tiny_model("gpt2")
    with pytest.raises((ValueError, TypeError), match=message), block(model, {"0.1": given}):
        model(**tiny_inputs("gpt2"))
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_an_unknown_kind_of_recording_is_refused():
    with pytest.raises(ValueError, match="weights, scores, outputs"), hw.record(tiny_model("gpt2"), what="values"):
        pass
