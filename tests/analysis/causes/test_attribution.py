import pytest
import torch

import headwise as hw
from headwise.models.heads import structure_of
from tests.models.helpers import some_heads
from tests.models.test_replace import plainly_hooked
from tests.tiny_models import CAUSAL, other_model, tiny_inputs, tiny_model

pytestmark = pytest.mark.usefixtures("without_gradients")

TOKENS, AGAINST = torch.tensor([5, 9]), torch.tensor([11, 3])


def lively(family):
    """Norms start with weights that would hide a mistake in their use."""
    model = tiny_model(family)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and name.endswith("weight"):
            weight.add_(0.3 * torch.randn_like(weight))
    return model


def by_formula(model, family, inputs, head):
    """Carry what the head writes at the last position forward to the logits, in float64."""
    structure, seen, rows = structure_of(model), [], {}
    site = next(site for site in structure.sites if head in site.heads)
    norms = [norm for norm in (site.norm_output, structure.stacks[-1].last_norm) if norm]
    hooks = [
        module.register_forward_hook(
            lambda module, args, result: rows.update({module: (args[0][:, -1], result[:, -1])})
        )
        for module in (*(norm.module for norm in norms), structure.unembedding.module)
    ]
    with plainly_hooked(model, head, seen.append):
        logits = model(**inputs).logits[:, -1]
    for hook in hooks:
        hook.remove()
    written = seen[0][:, -1].double() @ site.output.weight.double().split(8, 1)[site.heads.index(head)].T
    for norm in norms:
        x, weight = rows[norm.module][0].double(), norm.module.weight + family.startswith("gemma")
        if isinstance(norm.module, torch.nn.LayerNorm):
            x, written = x - x.mean(1, keepdim=True), written - written.mean(1, keepdim=True)
        written = written * weight / (x.square().mean(1, keepdim=True) + norm.eps).sqrt()
    parts = written @ structure.unembedding.weight.double().T * (32**-0.5 if family == "t5" else 1)
    parts *= logits / rows[structure.unembedding.module][1]  # Gemma's cap
    return [float((values[[0, 1], TOKENS] - values[[0, 1], AGAINST]).mean()) for values in (parts, logits)]


@pytest.mark.parametrize("family", [*CAUSAL, "t5", "whisper"])
@pytest.mark.parametrize("is_changed", [False, True], ids=["stock", "pruned and accelerated"])
def test_each_head_gets_what_it_writes(family, is_changed):
    model, inputs = lively(family), tiny_inputs(family, padded=False)
    if is_changed:
        hw.remove_heads(model, some_heads(model))
    heads = [head for head in hw.list_heads(model) if head.stack != "encoder"]
    expected = {head: by_formula(model, family, inputs, head) for head in (heads[0], heads[-1])}
    found = hw.attribute_logits(hw.accelerate(model) if is_changed else model, inputs, TOKENS, against=AGAINST)
    assert list(found.heads) == heads
    for head, (part, total) in expected.items():
        assert (found.heads[head], found.total) == pytest.approx((part, total), abs=3e-5) and abs(part) > 1e-4
    assert sum(found.heads.values()) + found.rest == pytest.approx(found.total)


def test_nothing_is_left_over_where_only_heads_write():
    model, inputs = lively("llama"), tiny_inputs("llama", padded=False)
    inputs["input_ids"][:, -1] = 3
    model.model.embed_tokens.weight[3] = 0
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.zero_()
    found = hw.attribute_logits(model, inputs, 5)
    assert abs(found.rest) < 1e-5 and abs(found.total) > 0.01


@pytest.mark.parametrize("position", [-1, 2, [0, -2]])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing(side, position):
    model, inputs = lively("gpt2"), tiny_inputs("gpt2" if side == "left" else "bert")
    found = hw.attribute_logits(model, inputs, TOKENS, position=position)
    places = torch.tensor(position).expand(2).tolist()
    rows = [ids[kept > 0][None] for ids, kept in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
    alone = [hw.attribute_logits(model, {"input_ids": rows[n]}, TOKENS[n], position=places[n]) for n in range(2)]
    assert found.heads == pytest.approx({h: (alone[0].heads[h] + alone[1].heads[h]) / 2 for h in found.heads}, abs=1e-5)
    assert alone[1].total == pytest.approx(float(model(rows[1]).logits[0, places[1], 9]), abs=1e-5)


def test_an_adapter_counts_as_if_merged():
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules=["o_proj", "up_proj"], init_lora_weights=False)
    model, inputs = peft.get_peft_model(lively("llama"), settings).eval(), tiny_inputs("llama")

    def measure(model):
        effects = hw.trace_heads(model, inputs, tiny_inputs("llama", seed=1), lambda output: output.logits[:, -1, 5])
        return [*hw.attribute_logits(model, inputs, TOKENS).heads.values(), *effects.values()]

    assert measure(model) == pytest.approx(measure(model.merge_and_unload()), abs=3e-5)


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("bert", "not a language model"),
        ("roberta", "after each sublayer"),
        ("bart", "after each sublayer"),
        ("modernbert", "layers of its own"),
        ("gpt_neox", "does not know"),
    ],
)
def test_where_the_split_means_nothing_it_points_to_tracing(family, reason):
    model = other_model(family, "AutoModelForCausalLM") if family == "gpt_neox" else tiny_model(family)
    with pytest.raises(ValueError, match=f"{reason}.*trace_heads"):
        hw.attribute_logits(model, tiny_inputs(family), TOKENS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": " Mary"}, "token ids"),
        ({"tokens": [1, 2, 3]}, r"\[2\]"),
        ({"tokens": 64}, "0 to 63"),
        ({"against": [0.5, 1.0]}, "whole numbers"),
        ({"position": 6}, "no position 6 in sample 1"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hw.attribute_logits(tiny_model("gpt2"), tiny_inputs("gpt2"), **{"tokens": TOKENS} | options)
