"""Fused encoders against the stock models in float64."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from torch import nn

import headwise as hw
from headwise.models.adapters.families import FAMILIES
from headwise.models.heads import structure_of
from headwise.models.removal import cut
from tests.acceleration.helpers import (
    ENCODERS,
    PAD,
    PRECISIONS,
    VOCAB,
    accelerated,
    assert_near,
    encoder,
    fused,
    in_float64,
    is_fused,
    natively,
    texts,
)
from tests.data.tokenizer import tokenizer_for
from tests.tiny_models import SMALL, tiny_inputs, tiny_model, with_lively_weights

pytestmark = pytest.mark.usefixtures("without_gradients")
every_family = pytest.mark.parametrize("family", ENCODERS)
both_precisions = pytest.mark.parametrize("precision", PRECISIONS)


@every_family
@both_precisions
def test_hidden_states_are_the_stock_ones_and_zero_at_skipped_padding(family, precision):
    stock, batch = encoder(family), texts()
    model = accelerated(stock, precision, skip_padding=True)
    assert is_fused(model, precision)
    found = natively(model, **batch, output_hidden_states=True)
    expected = in_float64(stock, **batch, output_hidden_states=True)
    assert type(found) is type(expected)
    assert list(found) == list(expected)
    assert vars(found).keys() == vars(expected).keys()
    pairs = zip((found[0], *found.hidden_states), (expected[0], *expected.hidden_states), strict=True)
    for ours, theirs in pairs:
        assert_near(ours, theirs, precision, batch["attention_mask"])
        assert not ours[batch["attention_mask"] == 0].any()
    if "pooler_output" in expected:
        assert_near(found.pooler_output, expected.pooler_output, precision)


@every_family
def test_every_way_to_give_the_input(family):
    stock, batch = encoder(family, type_vocab_size=2), texts()
    model, (ids, keep) = accelerated(stock), batch.values()
    generator = torch.Generator().manual_seed(1)
    calls = [
        {"input_ids": ids},
        {"input_ids": ids.int(), "attention_mask": keep.bool()},
        {"input_ids": ids.T.contiguous().T, "attention_mask": keep.float()},
        batch | {"token_type_ids": torch.randint(2, ids.shape, generator=generator)},
        batch | {"position_ids": torch.randint(30, ids.shape, generator=generator)},
        {"input_ids": ids, "position_ids": torch.arange(5, 18)[None]},
        {"inputs_embeds": stock.get_input_embeddings()(ids), "attention_mask": keep},
        batch | {"output_attentions": False, "output_hidden_states": None, "inputs_embeds": None},
    ]
    for call in calls:
        assert_near(natively(model, **call)[0], in_float64(stock, **call)[0])
    found, expected = natively(model, ids, keep, return_dict=False), stock(ids, keep, return_dict=False)
    assert (type(found), len(found)) == (tuple, len(expected))
    assert_near(found[0], expected[0])


@every_family
def test_what_the_stack_cannot_do_is_left_to_the_model(family):
    stock, batch = encoder(family, attn_implementation="eager", local_attention=64), texts()
    model, ids = accelerated(stock), batch["input_ids"]
    weights = model(**batch, output_attentions=True).attentions
    assert_near(weights[0][0], stock(**batch, output_attentions=True).attentions[0][0])
    assert "output_attentions" in hw.explain_model(model)[0].reason
    causal = torch.full((4, 1, 13, 13), -1e9).triu(1)
    for call in ({"attention_mask": causal}, {"position_ids": torch.arange(13)[None] % 5}):
        assert_near(model(ids, **call)[0], stock(ids, **call)[0])
    natively(model, **batch)
    assert "last call" not in hw.explain_model(model)[0].reason


@every_family
@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "MaskedLM", "MultipleChoice"])
def test_task_heads(family, head):
    if not hasattr(transformers, f"{family}For{head}"):
        pytest.skip("the family has no such head")
    stock, batch = encoder(family, f"For{head}"), texts()
    if head == "MultipleChoice":
        batch = {name: value.view(2, 2, -1) for name, value in batch.items()}
    expected = in_float64(stock, **batch).logits
    for options in ({}, {"output_hidden_states": True}):
        assert_near(natively(accelerated(stock), **batch, **options).logits, expected)
    rounded = natively(accelerated(stock, "int8"), **batch).logits
    assert torch.cosine_similarity(rounded.flatten(), expected.flatten(), dim=0) > 0.98


@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification"])
def test_one_row_of_the_table_fuses_a_new_family(head, monkeypatch):
    kind, row = getattr(transformers, f"Camembert{head}"), FAMILIES["roberta"]
    stock = with_lively_weights(kind(kind.config_class(**SMALL, vocab_size=VOCAB)))
    assert "fused" not in repr(hw.explain_model(accelerated(stock)))
    monkeypatch.setitem(FAMILIES, "camembert", row._replace(models=(replace(*row.models, prefix="Camembert"),)))
    model = accelerated(stock)
    assert "fused" in repr(hw.explain_model(model))
    assert_near(natively(model, **texts())[0], in_float64(stock, **texts())[0])


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"share_att_key": True, "position_biased_input": False, "type_vocab_size": 2},
        {"pos_att_type": ["c2p"], "position_buckets": -1, "max_relative_positions": 5, "norm_rel_ebd": "none"},
        {"pos_att_type": ["p2c"]},
        {"relative_attention": False},
    ],
)
def test_disentangled_attention(config):
    stock, batch = encoder("DebertaV2", "ForSequenceClassification", **config), texts()
    hw.remove_heads(stock, ["0.1", "1.*"])
    model, kept = accelerated(stock), {name: x[[0, 1, 3]] for name, x in batch.items()}
    assert_near(fused(model, **kept).logits, stock(**kept).logits)
    found, expected = (run(batch["input_ids"], output_hidden_states=True) for run in (partial(fused, model), stock))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    # Its padded queries attend to the padding, so calls that read any are not fused.
    assert_near(natively(model, **batch).logits, stock(**batch).logits)
    assert_near(natively(model.deberta, **kept)[0], stock.deberta(**kept)[0])
    for name, _ in stock.deberta.encoder.named_parameters():
        for each in (stock, model) if name.startswith(("rel_embeddings", "LayerNorm")) else ():
            each.deberta.encoder.get_parameter(name).data *= 3
    assert_near(fused(model, **kept).logits, stock(**kept).logits)


@pytest.mark.parametrize("config", [{"conv_kernel_size": 3}, {"embedding_size": 20}])
def test_debertas_with_other_parts_are_packed(config):
    stock, ids = encoder("DebertaV2", **config), texts()["input_ids"]
    assert_near(natively(model := accelerated(stock), ids)[0], stock(ids)[0])
    assert not is_fused(model)


@pytest.mark.parametrize("family", ["deberta_v2", "t5"])
def test_relative_positions_that_a_layer_reads_in_part_or_not_at_all(family):
    stock, batch = tiny_model(family), tiny_inputs(family, padded=False)
    model = accelerated(stock)
    before = natively(model, **batch).logits
    for part in (*stock.modules(), *model.modules()):
        for name, value in {"pos_ebd_size": 4, "has_relative_attention_bias": False}.items():
            if hasattr(part, name):
                setattr(part, name, value)
    assert_near(model(**batch).logits, expected := stock(**batch).logits)
    assert not torch.allclose(before, expected, atol=1e-3)


def test_a_classifier_that_reads_more_than_the_first_token_gets_it_all():
    class MeanHead(nn.Module):
        def forward(self, states):
            return states.mean(1)

    ids = texts()["input_ids"][:1]
    stock = encoder("ModernBert", "ForSequenceClassification", classifier_pooling="mean")
    assert_near(natively(accelerated(stock), ids).logits, stock(ids).logits)

    stock = encoder("Roberta", "ForSequenceClassification")
    model, shapes = accelerated(stock), []
    with model.classifier.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape)):
        natively(model, ids)
    assert shapes == [(1, 13, 32)]
    model.classifier = stock.classifier = MeanHead().eval()
    assert_near(natively(model, ids).logits, stock(ids).logits)


@every_family
@both_precisions
def test_a_text_has_the_same_bits_in_any_batch_and_on_any_thread_count(family, precision):
    model, batch = accelerated(encoder(family), precision), texts()
    together, threads = natively(model, **batch), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        alone = natively(model, batch["input_ids"][1:2, :6])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(alone[0][0], together[0][1, :6])
    if "pooler_output" in alone:
        assert torch.equal(alone.pooler_output[0], together.pooler_output[1])


@every_family
@both_precisions
@pytest.mark.parametrize("cut_first", [True, False])
def test_uneven_and_emptied_sublayers(family, precision, cut_first):
    def shrink(model):
        hw.remove_heads(model, ["0.0", "0.2", "1.*", "2.1"])
        for group, kept in zip(structure_of(model).feed_forwards, (range(3, 40), range(52), ()), strict=True):
            cut(group, list(kept))
        return model

    stock, batch = encoder(family), texts()
    model = accelerated(shrink(copy.deepcopy(stock)), precision) if cut_first else shrink(accelerated(stock, precision))
    assert_near(natively(model, **batch)[0], shrink(stock).double()(**batch)[0], precision, batch["attention_mask"])
    assert is_fused(model, precision)


@every_family
@both_precisions
def test_bad_ids_raise_as_in_stock(family, precision):
    stock, ids = encoder(family), texts()["input_ids"]
    model = accelerated(stock, precision)
    calls = [{"input_ids": ids + VOCAB}, {"input_ids": ids - 4}, {"input_ids": ids.float()}, {}]
    if family not in ("ModernBert", "NomicBert"):
        calls += [{"input_ids": ids.repeat(1, 4)}, {"input_ids": ids, "position_ids": torch.arange(30, 43)[None]}]
    for call in calls:
        with pytest.raises((IndexError, RuntimeError, ValueError)) as expected:
            stock(**call)
        with pytest.raises(expected.type):
            model(**call)


@both_precisions
def test_a_nan_stays_in_its_text_and_a_row_of_padding_works(precision):
    model, batch = accelerated(encoder(), precision, skip_padding=True), texts()
    batch["attention_mask"][3] = 0
    batch["input_ids"][0, 5] = 0
    model.get_input_embeddings().weight[0, 7] = torch.nan
    output = natively(model, **batch)
    assert output[0][0].isnan().all()
    assert output[0][1:].isfinite().all()
    assert output.pooler_output[1:].isfinite().all()
    assert not output[0][3].any()
    model.encoder.layer[1].output.dense.weight[3, 4] = torch.nan
    assert natively(model, **batch)[0][1, :6].isnan().all()


class Doubled(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def _own_norm(model):
    model.embeddings.LayerNorm = Doubled(32)


def _own_activation(model):
    model.encoder.layer[1].intermediate.intermediate_act_fn = nn.Softplus()


def _repeated_layer(model):
    model.encoder.layer.append(model.encoder.layer[0])


def _no_dropout(model):
    model.encoder.layer[0].output.dropout = nn.ReLU()


def _own_forward(model):
    model.encoder.layer[2].output.forward = lambda states, residual: residual


def _causal(model):
    model.config.is_causal = False
    model.config.is_decoder = True


@pytest.mark.parametrize("alter", [_own_norm, _own_activation, _repeated_layer, _no_dropout, _own_forward, _causal])
def test_an_altered_encoder_is_not_fused(alter):
    stock, batch = encoder(), texts()
    later = accelerated(stock)
    natively(later, **batch)
    for model in (stock, later):
        alter(model)
        model.eval()
    for model in (later, accelerated(stock)):
        assert_near(model(**batch)[0], stock(**batch)[0])
        part = hw.explain_model(model)[0]
        assert part.path == "torch"
        assert part.reason


@both_precisions
def test_through_sentence_transformers_and_pipeline(tmp_path, precision):
    library = pytest.importorskip("sentence_transformers")
    sentences, tokenizer = ["a cat sat", "dogs", "the end of it all."], tokenizer_for()
    encoder("Bert", "ForSequenceClassification", num_labels=1, pad_token_id=PAD - 1).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    embedder, ranker = library.SentenceTransformer(str(tmp_path)), library.CrossEncoder(str(tmp_path))
    classify = transformers.pipeline("text-classification", str(tmp_path))
    uses = {
        embedder: lambda: embedder.encode(sentences, convert_to_tensor=True),
        ranker: lambda: ranker.predict([(text, "a pet") for text in sentences], convert_to_tensor=True),
        classify: lambda: torch.tensor([row["score"] for row in classify(sentences, batch_size=2)]),
    }
    for model, use in uses.items():
        expected = use()
        batch = embedder.preprocess(sentences) if model is embedder else tokenizer(["a b c"], return_tensors="pt")
        assert hw.accelerate(model, precision=precision, batches=[batch]) is model
        assert_near(natively(use), expected, precision)
        assert is_fused(model, precision)
        assert hw.unpatch(model) is model
        assert_near(use(), expected)
