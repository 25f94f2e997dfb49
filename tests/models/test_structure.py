"""A Structure says enough to compute each block again, in float64, without its modules."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import headwise as hw
from headwise.acceleration.stacks import activation_name
from headwise.models.heads import structure_of
from headwise.models.removal import check_cuttable, cut
from headwise.models.structure import Site
from tests.models.helpers import forward
from tests.tiny_models import FAMILIES, other_model, tiny_inputs, tiny_model, with_lively_weights

pytestmark = pytest.mark.usefixtures("without_gradients")

ACTIVATIONS = {
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: x.clamp(min=0),
    "silu": lambda x: x * x.sigmoid(),
}
VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("t5", {"feed_forward_proj": "gated-gelu"}),
    ("dinov2", {"use_swiglu_ffn": True}),
    ("wav2vec2", {"do_stable_layer_norm": True}),
]


def project(linear, x):
    return x.double() @ linear.weight.double().T + (0 if linear.bias is None else linear.bias)


def normalise(norm, x):
    if norm is None:
        return x
    x = x - x.mean(-1, keepdim=True) * norm.centred
    return x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight + (
        0 if norm.bias is None else norm.bias
    )


def by_head(linear, x, site):
    return project(linear, x).unflatten(-1, (-1, site.head_size)).transpose(1, 2)


def run_block(block, x, maps, memory):
    for group in block.sublayers:
        read = normalise(group.norm_before, x)
        if isinstance(group, Site):
            values = by_head(group.inputs["v"], memory if group.cross else read, group)
            units = torch.cat(
                [maps[h].double() @ values[:, kv] for h, kv in zip(group.heads, group.kv_index, strict=True)], -1
            )
        elif "gate" in group.inputs:
            units = ACTIVATIONS[activation_name(group.activation)](project(group.inputs["gate"], read)) * project(
                group.inputs["up"], read
            )
        else:
            units = ACTIVATIONS[activation_name(group.activation)](project(group.inputs["up"], read))
        assert units.shape[-1] == group.count * group.size
        written = normalise(group.norm_output, project(group.output, units))
        x = normalise(group.norm_after, x + written * (1 if group.output_scale is None else group.output_scale))
    return x


def check_blocks(model, run):
    """Each stack's output, which is the next one's memory, is computed from its first block's input."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.linspace(-0.3, 0.3, len(parameter)).roll(parameter.numel() // 3) * torch.rand(()))
    structure, seen, memory = structure_of(model), {}, None
    for block in structure.blocks:
        block.module.register_forward_hook(lambda module, args, output: seen.update({module: (args[0], output)}))
    with hw.record(model) as maps:
        run(model)
    for stack in structure.stacks:
        x = seen[stack.blocks[0].module][0].double()
        for block in stack.blocks:
            assert block.described
            x, output = run_block(block, x, maps, memory), seen[block.module][1]
            assert_close(x.float(), output if torch.is_tensor(output) else output[0], atol=2e-4, rtol=1e-4)
        memory = normalise(stack.last_norm, x)
    return structure, memory.float()


@pytest.mark.parametrize(("family", "config"), VARIANTS)
def test_blocks_and_the_last_norm_give_the_models_states(family, config):
    model, inputs = tiny_model(family, **config), tiny_inputs(family, padded=False)
    structure, last = check_blocks(model, lambda model: model(**inputs))
    assert len(structure.feed_forwards) == 2 * len(structure.stacks)
    if family == "t5":
        assert_close(last, model(**inputs, output_hidden_states=True).decoder_hidden_states[-1], atol=2e-4, rtol=1e-4)
    else:
        assert_close(last, model.base_model(**inputs)[0], atol=2e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("norm_first", [True, False])
def test_torchs_transformer(norm_first):
    torch.manual_seed(0)
    model = with_lively_weights(nn.Transformer(16, 4, 2, 2, 24, batch_first=True, norm_first=norm_first))
    source, target = torch.randn(2, 5, 16), torch.randn(2, 3, 16)
    assert_close(
        check_blocks(model, lambda model: model(source, target))[1], model(source, target), atol=2e-4, rtol=1e-4
    )


@pytest.mark.parametrize("family", ["bert", "distilbert", "gpt2", "vit", "albert"])
def test_queries_keys_and_scale_give_the_maps(family):
    model, seen = tiny_model(family, attn_implementation="eager"), []
    site = structure_of(model).sites[0]
    site.inputs["q"].module.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    expected = model(**tiny_inputs(family, padded=False), output_attentions=True).attentions[0]
    scores = by_head(site.inputs["q"], seen[0], site) @ by_head(site.inputs["k"], seen[0], site).mT * site.scale
    hidden = torch.ones_like(scores, dtype=torch.bool).triu(1) & site.causal
    assert_close(scores.masked_fill(hidden, -math.inf).softmax(-1).float(), expected)


@pytest.mark.parametrize("family", ["modernbert", "mistral", "gemma2", "gemma3", "llama"])
def test_the_window_is_as_far_as_a_query_sees(family):
    model = tiny_model(family, attn_implementation="eager")
    maps = model(**tiny_inputs(family, padded=False), output_attentions=True).attentions
    for site, weights in zip(structure_of(model).sites, maps, strict=True):
        assert weights[0, 0, -1].count_nonzero() == (7 if site.window is None else site.window + 1)


@pytest.mark.parametrize("kept", [[0, 3, 4, 17, 40], []])
@pytest.mark.parametrize(("family", "config"), VARIANTS)
def test_cutting_feed_forward_units_equals_zeroing_them(family, config, kept):
    model = tiny_model(family, **config)
    zeroed, whole = copy.deepcopy(model), forward(model, family)
    for group in structure_of(zeroed).feed_forwards:
        group.output.weight[:, [unit for unit in range(group.count) if unit not in kept]] = 0
    structure = structure_of(model)
    check_cuttable(structure, groups := structure.feed_forwards)
    for group in groups:
        cut(group, kept)
    assert {group.count for group in structure_of(model).feed_forwards} == {len(kept)}
    assert_close(forward(model, family), forward(zeroed, family), atol=3e-5, rtol=1e-4)
    assert (forward(model, family) - whole).abs().max() > 1e-2


@pytest.mark.parametrize(("family", "target"), [("llama", "v_proj"), ("gpt2", "c_attn"), ("bloom", "query_key_value")])
def test_lora_is_read_as_if_merged(family, target):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=[target], init_lora_weights=False, fan_in_fan_out=family == "gpt2")
    model = peft.get_peft_model(tiny_model(family), settings)
    ours, merged, stock = (
        structure_of(each).sites[0].inputs["v"]
        for each in (model, copy.deepcopy(model).merge_and_unload(), tiny_model(family))
    )
    assert ours.is_readable and not ours.is_plain
    assert_close(ours.weight, merged.weight)
    assert not torch.allclose(ours.weight, stock.weight)


@pytest.mark.parametrize("family", ["bert", "gpt2", "bloom"])
def test_writing_one_part_of_a_matrix_leaves_the_others(family):
    parts = structure_of(tiny_model(family)).sites[0].inputs
    expected = {role: (linear.weight.clone(), linear.bias.clone()) for role, linear in parts.items()}
    expected["k"] = tuple(torch.randn_like(tensor) for tensor in expected["k"])
    parts["k"].write(*expected["k"])
    assert_close({role: (linear.weight, linear.bias) for role, linear in parts.items()}, expected, atol=0, rtol=0)


def test_a_block_that_is_not_as_its_family_says_is_not_described():
    model = tiny_model("bert")
    model.bert.encoder.layer[1].output.LayerNorm = nn.Tanh()
    assert [block.described for block in structure_of(model).blocks] == [True, False]
    assert not any(block.described for block in structure_of(other_model("camembert")).blocks)
