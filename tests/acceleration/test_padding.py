"""Padded positions hold what stock gives, and are skipped only where nothing reads them."""

import copy
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch import nn

import headwise as hw
from headwise.backends.cpu import packed
from tests import pipelines
from tests.acceleration.helpers import ENCODERS, accelerated, assert_near, encoder, in_float64, natively, texts
from tests.pipelines import library, modules
from tests.tiny_models import tiny_inputs, tiny_model

pytestmark = pytest.mark.usefixtures("without_gradients")
every_family = pytest.mark.parametrize("family", ENCODERS)


@pytest.fixture
def skipped(monkeypatch):
    """Whether each native call since the last look skipped its padding."""
    seen, run = [], packed.Stack.__call__

    def spy(stack, embeddings, keep, **options):
        seen.append(options["padding_until"] < keep.shape[1])
        return run(stack, embeddings, keep, **options)

    def look():
        found = set(seen)
        seen.clear()
        return found

    monkeypatch.setattr(packed.Stack, "__call__", spy)
    return look


@every_family
@pytest.mark.parametrize("head", ["Model", "ForMaskedLM", "ForTokenClassification"])
def test_outputs_at_every_position_are_stocks(family, head, skipped):
    stock, batch = encoder(family, head), texts()
    model = accelerated(stock)
    found, expected = (each(**batch, output_hidden_states=True) for each in (model, stock))
    for ours, theirs in zip((found[0], *found.hidden_states), (expected[0], *expected.hidden_states), strict=True):
        assert_near(ours, theirs)
    assert_near(natively(model, **batch)[0], expected[0])
    assert skipped() == {False}
    assert "computes padded positions: if nothing reads them, pass skip_padding=True" in repr(hw.explain_model(model))


@pytest.mark.parametrize("family", [*ENCODERS, "bloom", "llama", "t5"])
@pytest.mark.parametrize("implementation", [None, "eager"])
def test_positions_that_see_no_token(family, implementation):
    stock = (tiny_model if family.islower() else encoder)(family, attn_implementation=implementation)
    batch = tiny_inputs(family) if family.islower() else texts()
    batch["attention_mask"][0] = 0
    for model in (accelerated(stock), hw.patch(copy.deepcopy(stock))):
        assert_near(model(**batch)[0], stock(**batch)[0])
    if implementation:
        found, expected = (each(**batch, output_attentions=True) for each in (accelerated(stock), stock))
        name = "encoder_attentions" if family == "t5" else "attentions"
        assert_near(torch.stack(found[name]), torch.stack(expected[name]))


@pytest.mark.parametrize("family", [each for each in ENCODERS if each != "NomicBert"])
def test_a_question_answerers_loss(family):
    stock = encoder(family, "ForQuestionAnswering")
    batch = texts() | {"start_positions": torch.tensor([1, 2, 5, 0]), "end_positions": torch.tensor([3, 4, 7, 1])}
    assert_near(natively(accelerated(stock), **batch).loss, in_float64(stock, **batch).loss)


@every_family
@pytest.mark.parametrize("head", ["SequenceClassification", "MultipleChoice"])
def test_a_stock_classifier_skips_unless_the_states_can_be_seen(family, head, skipped):
    if not hasattr(transformers, f"{family}For{head}"):
        pytest.skip("the family has no such head")
    stock, batch = encoder(family, f"For{head}"), texts()
    if head == "MultipleChoice":
        batch = {name: value.view(2, 2, -1) for name, value in batch.items()}
    model, expected = accelerated(stock), stock(**batch, output_hidden_states=True)
    assert_near(natively(model, **batch).logits, expected.logits)
    assert skipped() == {True}
    assert f"it skips padded positions, which {type(model).__name__} does not read" in repr(hw.explain_model(model))

    assert_near(natively(model, **batch, output_hidden_states=True).hidden_states[-1], expected.hidden_states[-1])
    assert_near(natively(model.base_model, **texts())[0], expected.hidden_states[-1])
    seen = []
    with model.base_model.register_forward_hook(lambda _, __, output: seen.append(output[0])):
        natively(model, **batch)
    inner = model.base_model.forward
    model.base_model.forward = lambda *args, **kwargs: seen.append((output := inner(*args, **kwargs))[0]) or output
    natively(model, **batch)
    assert len(seen) == 2
    for states in seen:
        assert_near(states, expected.hidden_states[-1])
    assert skipped() == {False}


@pytest.mark.parametrize("summary", ["first", "last", "mean", "cls_index"])
def test_electras_summaries(summary, skipped):
    stock = encoder("Electra", "ForMultipleChoice", summary_type=summary)
    early = accelerated(encoder("Electra", "ForMultipleChoice"))
    early.sequence_summary.summary_type = summary
    batch = {name: value.view(2, 2, -1) for name, value in texts().items()}
    for model in (accelerated(stock), early):
        assert_near(natively(model, **batch).logits, stock(**batch).logits)
    assert skipped() == {summary == "first"}


@pytest.mark.parametrize("family", ["Roberta", "Electra", "MPNet"])
def test_a_head_of_torchs_modules_that_averages_over_tokens(family):
    stock, batch = encoder(family, "ForSequenceClassification"), texts()
    early = accelerated(stock)
    natively(early, **batch)
    early.classifier = stock.classifier = nn.Sequential(nn.AdaptiveAvgPool2d((1, 2)), nn.Flatten()).eval()
    for model in (early, accelerated(stock)):
        assert_near(natively(model, **batch).logits, stock(**batch).logits)


def test_a_head_that_peft_has_wrapped_still_skips(skipped):
    settings = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    stock = peft.get_peft_model(encoder("Roberta", "ForSequenceClassification"), settings).eval()
    assert_near(accelerated(stock)(**texts()).logits, stock(**texts()).logits)
    assert skipped() == {True}


def test_a_hook_on_the_head_that_calls_the_encoder_again():
    stock, seen = encoder("Bert", "ForSequenceClassification"), []
    model = accelerated(stock)
    model.classifier.register_forward_hook(lambda *_: seen.append(model.bert(**texts())[0]))
    natively(model, **texts())
    assert_near(seen[0], stock.bert(**texts())[0])


@pytest.mark.parametrize("setting", [True, False])
def test_a_setting_holds_for_any_head(setting, skipped):
    for head in ("Model", "ForSequenceClassification"):
        natively(model := accelerated(encoder("Bert", head), skip_padding=setting), **texts())
        assert f"as skip_padding={setting}" in hw.explain_model(model)[0].reason
    assert skipped() == {setting}


@pytest.mark.parametrize("pooling", ["cls", "mean", "max", "weightedmean", "lasttoken"])
def test_an_embedder_skips_unless_token_embeddings_are_asked_for(tmp_path, pooling, skipped):
    stock = pipelines.embedder(tmp_path, pooling).train()
    model = accelerated(stock)
    assert_near(pipelines.answers(model), pipelines.answers(stock))
    assert skipped() == {True}
    assert "which SentenceTransformer does not read" in hw.explain_model(model)[0].reason
    for use in (
        lambda each: each.encode(pipelines.texts(), output_value=None)[0],
        lambda each: each(each.preprocess(pipelines.texts())),
    ):
        assert_near(use(model)["token_embeddings"], use(stock)["token_embeddings"])
    assert skipped() == {False}


@pytest.mark.parametrize(("family", "architecture"), [("qwen3", "Qwen3Model"), ("t5", "T5EncoderModel")])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_decoder_or_half_a_model_as_an_embedder_skips_and_keeps_no_cache(
    tmp_path, family, architecture, side, skipped
):
    folder = pipelines.stock_folder(tmp_path / "stock", family, architecture)
    stock = pipelines.embedder(tmp_path, "lasttoken", stock=folder)
    stock.tokenizer.padding_side = side
    model = accelerated(stock)
    with mock.patch.object(packed, "Cache", side_effect=AssertionError):
        assert_near(pipelines.answers(model), pipelines.answers(stock))
    assert skipped() == {True}


class Unmasked(nn.Module):
    def forward(self, features):
        return features | {"sentence_embedding": features["token_embeddings"].mean(1)}


def test_a_pipeline_that_gains_a_module_or_a_hook_of_its_own(tmp_path):
    def with_module(each):
        each.append(Unmasked())

    def with_hook(each):
        each[1].register_forward_hook(lambda _, __, features: Unmasked()(features))

    original = pipelines.embedder(tmp_path)
    for alter in (with_module, with_hook):
        stock, model = copy.deepcopy(original), accelerated(original)
        pipelines.answers(model)
        alter(stock), alter(model)
        assert_near(pipelines.answers(model), pipelines.answers(stock))


def test_a_reranker_and_a_pipeline_with_routes_skip(tmp_path, skipped):
    first, pool, *_ = pipelines.embedder(tmp_path)
    router = modules.Router.for_query_document([first], [copy.deepcopy(first)])
    for stock in (pipelines.reranker(tmp_path), library.SentenceTransformer(modules=[router, pool], device="cpu")):
        assert_near(pipelines.answers(accelerated(stock)), pipelines.answers(stock))
        assert skipped() == {True}


def test_query_expansion_reads_the_padding(tmp_path):
    folder = pipelines.stock_folder(tmp_path)
    stock = library.MultiVectorEncoder(folder, device="cpu")
    stock.tokenizer.mask_token = "w3"
    stock[0].query_expansion = {"strategy": "fixed", "length": 12, "attend": False}
    queries = pipelines.texts(3)
    assert not stock.preprocess(queries, task="query")["attention_mask"].all()
    model = accelerated(stock)
    for found, expected in zip(model.encode_query(queries), stock.encode_query(queries), strict=True):
        assert len(expected) == 12
        assert_near(torch.as_tensor(found), torch.as_tensor(expected))


@pytest.mark.parametrize("opener", ["headwise", "sentence-transformers"])
def test_a_saved_int8_embedder_still_skips(tmp_path, opener, skipped):
    hw.save(model := accelerated(pipelines.embedder(tmp_path), "int8"), folder := tmp_path / "saved")
    expected = pipelines.answers(model)
    skipped()
    again = (
        hw.load(folder) if opener == "headwise" else library.SentenceTransformer(str(folder), trust_remote_code=True)
    )
    assert torch.equal(pipelines.answers(again), expected)
    assert skipped() == {True}
    assert hw.load(folder, library="transformers")(**pipelines.batches(model)[0]).last_hidden_state.all()
