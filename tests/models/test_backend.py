"""The attention and mask functions, on what the 16 families do not ask of them."""

import pytest
import torch
import transformers
from torch import nn
from transformers import masking_utils

import headwise as hw
from headwise.models.backend import attend
from headwise.models.backend_masks import make_mask
from tests.models.pairs import close, eager_and_patched
from tests.tiny_models import tiny_inputs, tiny_model, with_lively_weights

pytestmark = pytest.mark.usefixtures("without_gradients")

MASK_FUNCTIONS = {
    "causal": masking_utils.causal_mask_function,
    "bidirectional": masking_utils.bidirectional_mask_function,
    "sliding": masking_utils.sliding_window_causal_mask_function(3),
    "two-sided": masking_utils.sliding_window_bidirectional_mask_function(2),
    "chunked": masking_utils.chunked_causal_mask_function(3, torch.tensor([0, 2])),
    "unknown": lambda b, h, q, k: (q + k + b) % 3 > 0,
    "partly known": masking_utils.and_masks(masking_utils.causal_mask_function, lambda b, h, q, k: k != 2),
    "either": masking_utils.or_masks(masking_utils.causal_mask_function, masking_utils.sliding_window_overlay(1)),
}


@pytest.mark.parametrize("name", MASK_FUNCTIONS)
def test_masks_equal_transformers_own(name):
    torch.manual_seed(0)
    for queries, keys, q_offset, kv_offset in [(5, 5, 0, 0), (1, 6, 5, 0), (1, 9, 4, 0), (2, 4, 6, 4), (3, 9, 2, 0)]:
        seen = q_offset + queries
        for keep in (None, torch.ones(2, seen, dtype=torch.bool), torch.rand(2, seen) > 0.3):
            request = {"batch_size": 2, "q_length": queries, "kv_length": keys, "kv_offset": kv_offset}
            request |= {"mask_function": MASK_FUNCTIONS[name], "attention_mask": keep}
            expected = masking_utils.sdpa_mask(**request, q_offset=q_offset, allow_is_causal_skip=False)
            counter = torch.tensor(q_offset)
            mask = make_mask(**request, q_offset=counter)
            counter += queries  # as a static cache does
            q, k = torch.zeros(2, 1, queries, 4), torch.zeros(2, 1, keys, 4)
            assert torch.equal(attend(nn.Module(), q, k, k, mask, output_attentions=True)[1] > 0, expected)


def test_a_model_that_computes_with_its_mask_sees_the_eager_one():
    request = {"batch_size": 2, "q_length": 3, "kv_length": 3, "attention_mask": torch.eye(2, 3) == 0}
    mask, expected = make_mask(**request), masking_utils.eager_mask(**request)
    for use in (
        lambda m: m[:, :, 1:],
        lambda m: torch.ones(3) + m,
        lambda m: m == 0,
        lambda m: torch.cat([m, m], -1),
        lambda m: m.to(torch.float64),
        lambda m: torch.zeros(m.shape),
    ):
        assert torch.equal(use(mask), use(expected))


@pytest.mark.parametrize("causal", [False, True])
def test_with_no_mask_the_module_and_its_window_decide(causal):
    module, x = nn.Module(), torch.zeros(1, 1, 5, 4)
    module.is_causal = causal
    gap = torch.arange(5)[:, None] - torch.arange(5)
    weights = attend(module, x, x, x, None, sliding_window=2, output_attentions=True)[1]
    assert torch.equal(weights[0, 0] > 0, (gap.abs() < 2) & ((gap >= 0) | (not causal)))
    assert attend(module, x, x, x, None, is_causal=False, output_attentions=True)[1].all()


@pytest.mark.parametrize("key_shape", [(1, 3, 5, 8), (1, 2, 5, 4), (2, 2, 5, 8)])
def test_tensors_that_do_not_fit_raise(key_shape):
    q, k, v = torch.zeros(1, 4, 5, 8), torch.zeros(key_shape), torch.zeros(*key_shape[:2], 5 + key_shape[0] // 2, 8)
    with pytest.raises(ValueError):
        attend(nn.Module(), q, k, v, None, scaling=0.5)


def test_left_padding_is_not_ignored():
    eager, ours = eager_and_patched("gpt2")
    inputs = {"input_ids": torch.tensor([[9, 9, 5, 6]]), "attention_mask": torch.tensor([[0, 0, 1, 1]])}
    close(ours(**inputs).logits[:, 2:], eager(**inputs).logits[:, 2:])
    assert not torch.allclose(ours(**inputs).logits[:, 2:], ours(inputs["input_ids"]).logits[:, 2:], atol=1e-2)


def test_soft_capping_is_fused():
    eager, ours = eager_and_patched("gemma2")
    inputs = tiny_inputs("gemma2", padded=False)
    with hw.use_backend("cpu"):
        close(ours(**inputs).logits, eager(**inputs).logits)
    uncapped = hw.patch(tiny_model("gemma2", attn_logit_softcapping=None))
    assert not torch.allclose(uncapped(**inputs).logits, eager(**inputs).logits, atol=1e-2)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_users_4d_mask_says_everything(family):
    eager, ours = eager_and_patched(family)
    inputs = tiny_inputs(family, padded=False)
    seen = (torch.rand(2, 1, 7, 7, generator=torch.Generator().manual_seed(0)) > 0.5) | torch.eye(7, dtype=torch.bool)
    additive = torch.zeros(2, 1, 7, 7).masked_fill(~seen, torch.finfo(torch.float32).min)
    eager, ours = (model.get_encoder() if family == "t5" else model for model in (eager, ours))
    expected = eager(inputs["input_ids"], attention_mask=additive)[0]
    for mask in (seen, additive):
        close(ours(inputs["input_ids"], attention_mask=mask)[0], expected)


def test_sink_logits():
    config = transformers.GptOssConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=16,
        num_hidden_layers=2,
        head_dim=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=2,
        num_experts_per_tok=1,
        sliding_window=3,
    )
    model, inputs = with_lively_weights(transformers.GptOssForCausalLM(config)), tiny_inputs("llama", padded=False)
    for layer in model.model.layers:
        layer.self_attn.sinks.copy_(torch.tensor([-1.0, 0.0, 1.0, 2.0]))
    expected = model(**inputs).logits
    close(hw.patch(model)(**inputs).logits, expected)


def test_weights_asked_for_by_the_config():
    eager, _ = eager_and_patched("bert")
    ours = hw.patch(tiny_model("bert", output_attentions=True, attn_implementation="eager"))
    inputs = tiny_inputs("bert")
    close(ours(**inputs).attentions, eager(**inputs, output_attentions=True).attentions)


def test_gradients_reach_the_returned_weights():
    gradients = []
    for model in eager_and_patched("bert"):
        with torch.enable_grad():
            outputs = model(**tiny_inputs("bert", padded=False), output_attentions=True)
            gradients.append(torch.autograd.grad(outputs.logits.sum(), outputs.attentions))
    close(gradients[1], gradients[0])
