import threading

import pytest
import torch
from torch import nn

import headwise as hw
from headwise.analysis.causes import reuse
from headwise.analysis.causes.lazy_logits import LazyLogits
from tests.models.helpers import some_heads, tiny_tokenizer
from tests.models.test_replace import plainly_hooked
from tests.tiny_models import CAUSAL, FAMILIES, tiny_inputs, tiny_model


def pair(family, **options):
    """Texts part at their fourth slot, so that a causal model has tokens that no patch can reach."""
    clean, corrupt = tiny_inputs(family, **options), tiny_inputs(family, seed=1, **options)
    if "input_ids" in clean:
        corrupt["input_ids"][:, :3] = clean["input_ids"][:, :3]
    if family in CAUSAL and family != "bloom":
        clean["position_ids"] = corrupt["position_ids"] = (clean["attention_mask"].cumsum(1) - 1).relu()
    return clean, corrupt


def metric(output):
    values = output[0][:, 4] if output[0].ndim == 3 else output[0]
    return values[:, 1] - values.logsumexp(-1)


@torch.no_grad()
def by_plain_hooks(model, clean, corrupt, heads, places=True, share=1.0):
    """One hooked pass a head, which moves it this share of the way."""
    effects, before = {}, metric(model(**corrupt))
    for head in heads:
        seen = []
        with plainly_hooked(model, head, seen.append):
            model(**clean)
        weights = share * torch.as_tensor(places)[..., None].double()
        with plainly_hooked(model, head, lambda own: own + weights * (seen.pop(0) - own)):  # noqa: B023
            effects[head] = float((metric(model(**corrupt)) - before).mean()) / share
    return effects


def assert_same(found, expected, tolerance=3e-5):
    assert list(found) == list(expected) and max(map(abs, expected.values())) > 30 * tolerance
    assert found == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_patching_equals_plain_hooks_on_the_unpatched_model(family):
    model, batches = tiny_model(family), pair(family)
    heads = [head for head in hw.list_heads(model) if head.index == 1]
    assert_same(hw.trace_heads(model, *batches, metric, heads="*.1"), by_plain_hooks(model, *batches, heads))


@pytest.mark.parametrize("family", ["bert", "llama", "bart"])
def test_the_gradient_is_the_slope_of_a_small_patch(family):
    model, batches = tiny_model(family).double(), pair(family, padded=family != "llama")
    heads = [head for head in hw.list_heads(model) if head.index == 1]
    with torch.inference_mode():
        found = hw.trace_heads(model, *batches, metric, method="gradient")
    # Some families take their norms in float32, so the step cannot be tiny.
    ahead, behind = (by_plain_hooks(model, *batches, heads, share=share) for share in (0.01, -0.01))
    assert_same({head: found[head] for head in heads}, {head: (ahead[head] + behind[head]) / 2 for head in heads}, 3e-4)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("state", ["pruned", "float32", "int8", "shared layer", "too large to keep"])
def test_changed_models(state, monkeypatch):
    family = "albert" if state == "shared layer" else "llama"
    settings = {"num_hidden_groups": 1} if family == "albert" else {}
    stock, model, batches = tiny_model(family, **settings), tiny_model(family, **settings), pair(family)
    if state == "pruned":
        stock, model = (hw.remove_heads(each, some_heads(each)) for each in (stock, model))
    elif state in ("float32", "int8"):
        hw.accelerate(model, precision=state)
    elif state == "too large to keep":
        monkeypatch.setattr(reuse, "_MOST_KEPT", 20_000)
        monkeypatch.setattr(reuse, "_MOST_PACKED", 0)
    with torch.no_grad():
        before = model(**batches[0])[0]
        assert_same(hw.trace_heads(model, *batches, metric), by_plain_hooks(stock, *batches, hw.list_heads(stock)))
        assert torch.equal(model(**batches[0])[0], before)


@pytest.mark.parametrize(
    ("family", "positions", "slots"),
    [
        ("gpt2", 2, [[2], [4]]),
        ("gpt2", [1, -3], [[1, 4], [3, 4]]),
        ("gpt2", torch.tensor([[3], [2]]), [[3], [4]]),
        ("gpt2", torch.arange(7) == 3, [[3], [3]]),
        ("bert", -1, [[6], [4]]),
        ("bert", slice(-2, None), [[5, 6], [3, 4]]),
    ],
)
def test_positions_count_real_tokens(family, positions, slots):
    model, batches = tiny_model(family), pair(family)
    places = torch.zeros(2, 7).scatter_(1, torch.tensor(slots), 1.0)
    expected = by_plain_hooks(model, *batches, hw.list_heads(model)[:4], places)
    assert_same(hw.trace_heads(model, *batches, metric, positions=positions, heads="0.*"), expected, 1e-5)


def test_the_estimate_at_each_position_adds_up_to_that_at_all():
    model, batches = tiny_model("bert"), pair("bert", padded=False)
    parts = [hw.trace_heads(model, *batches, metric, method="gradient", positions=p) for p in ([0, 5], [1, 2, 3, 4, 6])]
    whole = hw.trace_heads(model, *batches, metric, method="gradient")
    assert_same({head: parts[0][head] + parts[1][head] for head in whole}, whole)
    assert abs(parts[0]["0.0"] - whole["0.0"]) > 1e-4


@pytest.mark.parametrize("method", ["patch", "gradient"])
def test_a_module_of_torchs_that_is_linear_in_its_heads(method):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, dropout=0.5)

        def forward(self, x):
            return self.attention(x, x, x)[0][-1, :, 0]

    torch.manual_seed(0)
    model, clean, corrupt = Model(), torch.randn(5, 3, 8), torch.randn(5, 3, 8)
    effects = hw.trace_heads(model, clean, corrupt, lambda output: output, method=method)
    assert model.training
    assert sum(effects.values()) == pytest.approx((model.eval()(clean) - model(corrupt)).mean().item(), abs=1e-6)


def test_only_the_tokens_and_logits_that_matter_are_computed(monkeypatch):
    model, (clean, corrupt), rows = tiny_model("gpt2"), pair("gpt2", padded=False), []
    for module in (model.transformer.h[0].mlp, model.transformer.h[1].mlp, model.lm_head):
        own = module.forward
        module.forward = lambda x, own=own: (rows.append(x[..., 0].numel()), own(x))[1]
    hw.trace_heads(model, clean, corrupt, metric, heads="1.0")
    assert rows[-5:] == [8, 8, 2, 8, 2]  # the clean pass, then the patched one; a whole pass has 14 tokens


def test_another_thread_sees_nothing():
    model, (clean, corrupt), answers = tiny_model("gpt2"), pair("gpt2"), []
    expected = model(**clean).logits

    def serve_meanwhile(output):
        (thread := threading.Thread(target=lambda: answers.append(model(**clean).logits))).start()
        thread.join()
        return metric(output)

    hw.trace_heads(model, clean, corrupt, serve_meanwhile, heads="0.0")
    assert len(answers) == 3 and all(torch.equal(answer, expected) for answer in answers)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[:, -1][:, 3] + x[:, 0, 1],
        lambda x: x[torch.arange(2), torch.tensor([1, 3]), torch.tensor([4, 0])],
        lambda x: x[..., 2],
        lambda x: x[torch.eye(2, 4) > 0],
        lambda x: x[1:, None, ::2].sum() + x.log_softmax(-1),
        lambda x: torch.cat([x[0, 0], *(x / 2)[1]]),
        lambda x: torch.tensor(x.numpy()) * x.size(1) * len(x),
        lambda x: (x[:, 0].zero_(), x.mul_(2), x[:, :2])[-1],
        lambda x: x[x > 0],
    ],
)
def test_lazy_logits_read_as_plain_ones(read):
    torch.manual_seed(0)
    project, states = nn.Linear(3, 5).requires_grad_(False), torch.randn(2, 4, 3)
    torch.testing.assert_close(read(LazyLogits(project, states, project(states[0]))), read(project(states)))


def test_prompts_that_do_not_line_up_are_shown_where_they_part():
    tokenizer = tiny_tokenizer()
    texts = ["w5 w6 w7 w8 w9", "w5 w6 w7 w8"], ["w5 w6 w7 w8 w10", "w5 w20 w21 w7 w8"]
    batches = [tokenizer(both, padding=True, return_tensors="pt") for both in texts]
    with pytest.raises(
        ValueError, match=r"sample 1.*6 tokens and corrupt has 7. At position 2, clean has 'w6' and .*'w20' 'w21'\."
    ):
        hw.trace_heads(tiny_model("bert"), *batches, metric)
    with pytest.raises(ValueError, match=r"clean has 6 and corrupt has 20 21\."):
        hw.trace_heads(tiny_model("bert"), *map(dict, batches), metric)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "exact"}, "patch, gradient"),
        ({"metric": lambda output: output.logits[:, -1]}, r"\[2\]; got shape \[2, 64\]"),
        ({"metric": lambda output: 1.0}, "got float"),
        ({"metric": lambda output: metric(output) * torch.nan}, "not finite"),
        ({"metric": lambda output: output.logits[:, -1].argmax(-1) == 3, "method": "gradient"}, "no gradient"),
        ({"metric": "logit"}, "must be a function"),
        ({"positions": 5}, "no position 5 in sample 1, which has 5"),
        ({"positions": []}, "is empty"),
        ({"positions": "last"}, "whole numbers"),
        ({"positions": torch.ones(2, 6) > 0}, r"\[2, 7\]"),
        ({"heads": "7.*"}, "no head"),
        ({"corrupt": "a text"}, "keyword arguments"),
        ({"corrupt": tiny_inputs("gpt2", batch=3)}, "2 samples and corrupt has 3"),
        ({"corrupt": tiny_inputs("bert")}, "padded differently"),
        ({"corrupt": {"input_ids": torch.ones(2, 7).long()}}, "same arguments"),
    ],
)
def test_mistakes_are_named(options, message):
    arguments = {"clean": tiny_inputs("gpt2"), "corrupt": tiny_inputs("gpt2", seed=1), "metric": metric, "heads": "1.0"}
    with pytest.raises((ValueError, TypeError), match=message):
        hw.trace_heads(tiny_model("gpt2"), **arguments | options)
