"""Our functions, given a SentenceTransformer or a CrossEncoder. That library's own results are the reference."""

import copy

import pytest
import torch
from torch.nn.functional import normalize

import headwise as hw
from headwise.data.batching import batched, piece_of
from headwise.models.adapters.sentence import pipeline_row
from headwise.running.predictions import Predictor
from tests.models.helpers import assert_close, zeroed
from tests.pipelines import LONGEST, answers, batches, embedder, library, pairs, reranker, stock_folder, texts

POOLINGS = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", ("cls", "max", "mean")]


@torch.no_grad()
def our_rows(model, rows):
    """Through our batching, which pads on the right and sorts."""
    predictor, found = Predictor(model), {}
    pieces = [piece_of(row | {"labels": place}) for place, row in enumerate(rows)]
    for batch in batched(pieces, examples=5):
        places = batch.pop("labels").tolist()
        found |= zip(places, predictor(predictor.prepare(batch)).rows, strict=True)
    return torch.stack([found[place] for place in range(len(rows))])


@pytest.mark.parametrize("pooling", POOLINGS)
def test_embeddings_are_the_librarys_own(pooling, tmp_path):
    model = embedder(tmp_path, pooling, include_prompt=pooling == "max", truncate_dim=9)
    rows = [pipeline_row(model, text, role=role) for role in ("query", "passage") for text in texts()]
    assert max(len(row["input_ids"]) for row in rows) == LONGEST
    assert_close(our_rows(model, rows), normalize(answers(model)))


def test_the_default_prompt_serves_where_there_is_no_role(tmp_path):
    model = embedder(tmp_path, default_prompt_name="query")
    rows = [pipeline_row(model, text) for text in texts()]
    assert_close(our_rows(model, rows), model.encode_query(texts(), convert_to_tensor=True))
    assert "w6" in hw.view(model, "w9", roles=False).html


def test_scores_are_the_librarys_own_before_its_activation(tmp_path):
    model = reranker(tmp_path)
    assert_close(our_rows(model, [pipeline_row(model, *pair) for pair in pairs()])[:, 0].tanh(), answers(model))


def test_a_decoder_that_reranks_is_read_at_its_last_token(tmp_path):
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    first = Transformer(stock_folder(tmp_path, "llama", None), transformer_task="text-generation")
    model = library.CrossEncoder(modules=[first, LogitScore(8, 9)], device="cpu").eval()
    assert_close(our_rows(model, [pipeline_row(model, *pair) for pair in pairs()])[:, 0].sigmoid(), answers(model))


def test_heads_are_scored_by_what_the_pipeline_gives(tmp_path):
    model = embedder(tmp_path, "max")
    scores = hw.score_heads(model, batches(model), method="ablation")
    for head in hw.list_heads(model)[::3]:
        before, after = (each.encode(texts(32), convert_to_tensor=True) for each in (model, zeroed(model, [head])))
        assert scores[head] == pytest.approx(1 - (before * after).sum(1).mean().item(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("make", [embedder, reranker])
def test_every_function_takes_a_pipeline(make, tmp_path):
    model = make(tmp_path)
    stock, heads = copy.deepcopy(model), hw.list_heads(model)
    assert list(hw.score_heads(model, batches(model))) == heads
    roles = hw.find_roles(model, texts())
    assert roles.truncated == sum(len(text.split()) + 2 > LONGEST for text in texts()) > 0
    assert f"truncated to {LONGEST} tokens" in hw.view(model, "w9 " * 30, roles=False).notes[0]
    assert not hw.view(model, model.preprocess(texts(1))).notes
    assert_close(answers(hw.accelerate(model)), answers(stock))
    assert torch.equal(answers(hw.unpatch(model)), answers(stock))
    report = hw.prune(model, batches(model), keep=0.5, repair=False, curves=False, progress=False)
    assert len(report.removed) == 4
    assert_close(answers(model), answers(zeroed(stock, report.removed)))


@pytest.mark.parametrize("make", [embedder, reranker])
def test_recorded_maps_come_in_the_callers_order_over_all_batches(make, tmp_path):
    model = make(tmp_path)
    run, inputs = (model.encode, texts(7)) if make is embedder else (model.predict, pairs(7))
    with hw.record(model, "1.2") as together:
        run(inputs, batch_size=3)
    assert len(together["1.2"]) == 7
    for found, one in zip(together["1.2"], inputs, strict=True):
        with hw.record(model, "1.2") as alone:
            run([one])
        length = alone["1.2"].shape[-1]
        assert_close(found[:length, :length], alone["1.2"][0])
