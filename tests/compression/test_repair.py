"""The parts of pruning, against formulas written out in float64."""

from itertools import cycle

import pytest
import torch
from torch.testing import assert_close

import headwise as hw
from headwise.compression import projection
from headwise.compression.calibration import split
from headwise.compression.tracing import Replay, streams
from headwise.models.heads import attention_sites, structure_of
from headwise.running.predictions import Predictor
from headwise.running.runner import measuring
from tests.compression.helpers import Classifier, family_batches, seeded, torch_encoder, vectors
from tests.tiny_models import FAMILIES, tiny_inputs, tiny_model


@pytest.mark.parametrize("bias", [True, False])
def test_refits_and_costs_are_those_of_plain_least_squares(bias, monkeypatch):
    monkeypatch.setattr(projection, "_RIDGE", 0.0)
    generator = torch.Generator().manual_seed(0)
    z, mixing, g = (torch.randn(shape, generator=generator).double() for shape in ((2, 200, 16), (16, 16), (50, 16)))
    layer = seeded(hw.MultiHeadAttention, 16, 4, bias=bias).double()
    with measuring():
        ours = projection.Projection(attention_sites(layer)[0])
        z = ours.features(z + 0.2 * z @ mixing + 1)
        free = (torch.arange(17) < 16) | bias
        left = torch.arange(17) // 4 != 1
        fitted = torch.linalg.lstsq(z[0][:, free & left], z[0] @ ours.original.T).solution
        refitted = ours.refit(z[0].T @ z[0], [0, 2, 3])
        assert_close(z[1][:, left] @ refitted.T, z[1][:, free & left] @ fitted, rtol=0, atol=2e-3)

        order, found = list(ours.removals(z.mT @ z, g.T @ g, repairs=True, evenly=False)), {}
    assert sorted(removal.units for removal in order) == [[0], [1], [2], [3]]
    for head in range(4):
        own = torch.arange(17) // 4 == head
        others, expected = free & ~own, 0
        for fit, judged in (z, z.flip(0)):
            missed = judged[:, own] - judged[:, others] @ torch.linalg.lstsq(fit[:, others], fit[:, own]).solution
            expected += (missed @ ours.matrix[:, own].T @ g.T).square().sum().item() / 400
        found[head] = expected
    assert order[0] == ([min(found, key=found.get)], pytest.approx(min(found.values()), rel=1e-3))


@pytest.mark.parametrize(
    ("family", "config"), [*((family, {}) for family in FAMILIES), ("albert", {"num_hidden_layers": 6})]
)
def test_the_residual_stream_is_found_and_replay_changes_nothing(family, config):
    with measuring():
        predictor, batch = Predictor(tiny_model(family, **config)), tiny_inputs(family)
        groups = structure_of(predictor.model).groups
        whole, replay = streams(predictor, batch, groups, 10**6), Replay(predictor, groups)
        assert len(whole) == len(groups)
        for site, (inputs, stream) in whole.items():
            # Gemma 2 normalises the output before it joins the stream, and DINOv2 scales it.
            assert torch.allclose(stream, site.output.module(inputs), atol=1e-6) == family.startswith(
                ("gemma", "dinov2")
            )
            with replay.before(site, 0):
                assert_close(streams(predictor, batch, [site], len(stream))[site].outputs, stream)
        assert replay.saved
        assert not config or len(stream) == 3 * batch["input_ids"].numel()  # each of ALBERT's two layers runs thrice


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_stream_is_input_plus_attention_in_torchs_layers(batch_first):
    model, x = hw.patch(seeded(torch_encoder, batch_first)), vectors(1, 3)[0]["x"]
    with measuring():
        predictor = Predictor(model)
        site = predictor.sites[0]
        found = streams(predictor, {"src": x}, [site], 1)[site].outputs
        expected = x + site.module(x, x, x)[0]
    assert_close(found, (expected if batch_first else expected.transpose(0, 1)).flatten(0, 1))


@pytest.mark.parametrize("family", ["bert", "gpt2", "vit"])
def test_each_example_is_used_once_and_held_out_ones_are_never_fitted(family):
    def contents(batches):
        name = "pixel_values" if family == "vit" else "input_ids"
        return [tuple(row[row != 0].tolist()) for batch in batches for row in batch[name]]

    batches = family_batches(family)
    data = split(Predictor(tiny_model(family)), batches, None, [1 / 3, 1 / 6], heads_only=False)
    parts = [contents(part) for part in (data.fitted, data.validation, *data.held_out)]
    assert sorted(row for part in parts for row in part) == sorted(contents(batches))
    assert (list(map(len, parts)), data.examples, data.held_out_examples) == ([21, 3, 16, 8], 48, 24)


def test_an_endless_stream_is_sampled():
    data = split(Predictor(seeded(Classifier)), cycle(vectors(20)), 300, [1 / 6], heads_only=True)
    assert (data.examples, data.held_out_examples) == (98, 30)


@pytest.mark.parametrize(("share", "sizes"), [(1 / 6, (272, 128)), (1 / 3, (400, 256))])
def test_a_classifier_of_long_inputs_gets_enough_examples(share, sizes):
    data = split(Predictor(seeded(Classifier)), vectors(200, 4, 200), None, [share], heads_only=True)
    assert (data.examples, data.held_out_examples) == sizes


def test_a_transcript_counts_as_one_prediction_however_many_words_it_has():
    model = tiny_model("whisper", max_source_positions=500)
    batches = [{"input_features": torch.randn(8, 8, 1000), "labels": torch.randint(3, 40, (8, 12))} for _ in range(48)]
    data = split(Predictor(model), batches, None, [1 / 3, 1 / 6], heads_only=False)
    assert (len(data.used), *map(len, data.held)) == (32, 128, 64)
