"""Patched models against transformers' eager attention."""

import pytest
import torch

import headwise as hw
from tests.models.pairs import close, eager_and_patched, main_output, real_rows
from tests.tiny_models import CAUSAL, FAMILIES, GENERATING, tiny_inputs

pytestmark = pytest.mark.usefixtures("without_gradients")

TEXT = [family for family in FAMILIES if "input_ids" in tiny_inputs(family)]


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_weights_match(family):
    eager, ours = eager_and_patched(family)
    inputs = tiny_inputs(family, padded=False)
    expected, plain, found = (
        eager(**inputs, output_attentions=True),
        ours(**inputs),
        ours(**inputs, output_attentions=True),
    )
    close(main_output(plain), main_output(expected))
    close(main_output(found), main_output(expected))
    names = [name for name in expected if name.endswith("attentions") and expected[name]]
    assert names
    for name in names:
        assert len(found[name]) == 2
        close(found[name], expected[name])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_runs_on_headwise_with_no_dense_mask(family, calls):
    _, ours = eager_and_patched(family)
    ours(**tiny_inputs(family))
    assert len(calls) == len({(head.stack, head.layer) for head in hw.list_heads(ours)})
    assert family == "deberta_v2" or not any("allow" in repr(call.mask) for call in calls)  # it makes its own
    assert family in ("t5", "mpnet", "deberta_v2", "bloom") or all(call.score_bias is None for call in calls)


@pytest.mark.parametrize("hidden", [[0, 1], [5, 6], [0, 3, 6]], ids=["left", "right", "holes"])
@pytest.mark.parametrize("family", TEXT)
def test_padding(family, hidden):
    eager, ours = eager_and_patched(family)
    inputs = tiny_inputs(family, padded=False)
    inputs["attention_mask"][1, hidden] = 0
    # A padded row that sees a key still counts: some models read it.
    rows = real_rows(family, inputs)
    close(main_output(ours(**inputs))[rows], main_output(eager(**inputs))[rows])


def test_padded_audio():
    eager, ours = eager_and_patched("wav2vec2")
    inputs = tiny_inputs("wav2vec2")
    inputs["attention_mask"] = (torch.arange(60) < torch.tensor([[60], [36]])).long()
    close(ours(**inputs).logits, eager(**inputs).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", GENERATING)
def test_generate(family, beams, cache):
    eager, ours = eager_and_patched(family)
    inputs = tiny_inputs(family)
    inputs.pop("decoder_input_ids", None)
    options = {"max_new_tokens": 4, "num_beams": beams, "cache_implementation": cache}
    expected, found = (
        model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True) for model in (eager, ours)
    )
    assert torch.equal(found.sequences, expected.sequences)
    close(found.logits, expected.logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_chunked_prefill_and_a_window_that_fills(family, cache):
    eager, ours = eager_and_patched(family)
    inputs = tiny_inputs(family, length=5, padded=False)
    options = {"max_new_tokens": 3, "prefill_chunk_size": 2, "cache_implementation": cache}
    expected, found = (
        model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True) for model in (eager, ours)
    )
    close(found.logits, expected.logits)


@pytest.mark.parametrize("family", [family for family in CAUSAL if family != "bloom"])  # which takes no positions
def test_packed_sequences_stay_apart_and_symbolic(family, calls):
    eager, ours = eager_and_patched(family)
    inputs = {
        "input_ids": tiny_inputs(family, length=9, padded=False)["input_ids"],
        "position_ids": torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 2], [0, 1, 0, 1, 2, 3, 4, 5, 6]]),
        "use_cache": False,
    }
    close(ours(**inputs).logits, eager(**inputs).logits)
    assert all("documents" in repr(call.mask) for call in calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients(family):
    gradients = []
    for model in eager_and_patched(family):
        inputs = tiny_inputs(family)
        learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with torch.enable_grad():
            loss = main_output(model(**inputs))[real_rows(family, inputs)].sin().mean()
            gradients.append(torch.autograd.grad(loss, learned, materialize_grads=True))
    close(gradients[1], gradients[0])
