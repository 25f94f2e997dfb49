"""Every path gives short heads their first and last tokens, and a fused one holds no others."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from transformers import DynamicCache, StaticCache

import headwise as hw
from headwise.generation.cache import PagedCache
from headwise.models.heads import structure_of
from tests.compression.caches.helpers import (
    FUSED,
    WINDOW,
    assert_logits,
    formula,
    in_pieces,
    rows,
    seen_by,
    shorten,
    stock,
    texts,
)
from tests.generation.helpers import ENDLESS, FEW_WORDS, prompt

CUTS = [1, 30, 31, 45, 58, 59, 69]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pruned(family="llama", **config):
    """The stock model, a copy with short heads, and those."""
    original = stock(family, **config)
    return original, (model := copy.deepcopy(original)), shorten(model)


@pytest.mark.parametrize("family", FUSED)
def test_every_family_equals_the_formula_fused_or_not(family):
    (original, model, short), batch = pruned(family), texts()
    keep, expected = batch["attention_mask"], formula(original, short, batch)
    assert (original(**batch).logits - expected)[keep.bool()].abs().max() > 0.05
    masked = model(**batch).logits
    assert_logits(masked, expected, keep)
    assert_logits(model(**rows(batch, [0, 1, 2])).logits, masked[:3])  # with no padding between tokens
    assert_logits(model(batch["input_ids"][:1]).logits, expected[:1])
    for cache in (None, DynamicCache(), StaticCache(model.config, 80)):
        assert_logits(in_pieces(model, batch, CUTS, cache)[0], expected, keep)
    assert_logits(in_pieces(model, {"input_ids": batch["input_ids"][:1]}, CUTS)[0], expected[:1])

    hw.accelerate(model)
    fused = model(**batch)
    assert type(fused.cache) is PagedCache
    assert_logits(fused.logits, masked)
    assert torch.equal(in_pieces(model, batch, CUTS)[0][keep.bool()], fused.logits[keep.bool()])
    assert_logits(hw.unpatch(model)(**batch).logits, masked)


@pytest.mark.parametrize("backend", ["reference", "sdpa"])
def test_the_backends_of_other_devices_obey(backend):
    (original, model, short), batch = pruned("gemma3"), texts()
    expected = formula(original, short, batch)
    with hw.use_backend(backend):
        for chosen in ([0], [1, 2], [3]):
            some = rows(batch, chosen)
            assert_logits(in_pieces(hw.accelerate(model), some, [60, 61])[0], expected[chosen], some["attention_mask"])


@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_stock_attention_obeys_or_refuses(name):
    (original, model, short), batch = pruned(), texts()
    expected = formula(original, short, batch)
    model.set_attn_implementation(name)
    assert_logits(in_pieces(model, batch, CUTS)[0], expected, batch["attention_mask"])
    for cache in (None, StaticCache(model.config, 80)):
        assert_logits(in_pieces(model, {"input_ids": batch["input_ids"][:1]}, [50, 51], cache)[0], expected[:1])
    sliding = pruned("mistral")[1]
    sliding.set_attn_implementation(name)
    with pytest.raises(ValueError, match=r"short heads.*headwise\.patch"):
        sliding(**batch)


def test_a_ready_made_mask_and_packed_texts_keep_the_start_of_each_text():
    original, model, short = pruned()
    ids, places = texts(90)["input_ids"][:1], torch.cat([torch.arange(40), torch.arange(50)])[None]
    expected = torch.cat([formula(original, short, {"input_ids": part}) for part in ids.split([40, 50], 1)], 1)
    mask = torch.block_diag(torch.ones(40, 40), torch.ones(50, 50)).tril().bool()[None, None]
    hw.accelerate(model)
    for given in (None, mask, torch.where(mask, 0, torch.finfo().min)):
        assert_logits(model(ids, attention_mask=given, position_ids=places, use_cache=False).logits, expected)


@pytest.mark.slow
def test_compiled_code_obeys():
    (original, model, short), batch = pruned("gemma2"), texts()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_logits(compiled(**batch, use_cache=False).logits, formula(original, short, batch), batch["attention_mask"])


def test_gradients_equal_the_formulas():
    (original, model, short), batch = pruned(), rows(texts(), [0])
    embeds = original.get_input_embeddings()(batch["input_ids"]).requires_grad_()
    original.get_input_embeddings().register_forward_hook(lambda *_: embeds.double())
    with torch.enable_grad():
        logits = formula(original, short, batch), hw.accelerate(model).train()(inputs_embeds=embeds).logits
        expected, found = (torch.autograd.grad(each[0, -1].square().sum(), embeds)[0] for each in logits)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_recordings_and_attentions_show_what_each_head_sees():
    (_, model, short), batch = pruned("gemma3"), texts()
    with hw.record(hw.accelerate(model)) as maps:
        in_pieces(model, batch, [50, 51])
    weights = model(**batch, output_attentions=True).attentions
    for head in hw.list_heads(model):
        sliding = model.config.sliding_window if head.layer == 0 else None
        seen = torch.stack([seen_by(head in short, row, sliding) for row in batch["attention_mask"].tolist()])
        assert torch.equal(maps[head] > 0, seen) and torch.equal(weights[head.layer][:, head.index] > 0, seen)


@pytest.mark.parametrize("removed", [["0.0", "0.1", "0.2", "1.4"], ["0.1", "1.3", "1.4", "1.5"], ["0.*"]])
@pytest.mark.parametrize("order", ["before", "after"])
def test_heads_can_be_removed_before_or_after(removed, order):
    original, batch = stock(), texts()
    model = hw.remove_heads(copy.deepcopy(original), removed if order == "before" else [])
    short = shorten(model)
    hw.remove_heads(model, removed if order == "after" else [])
    gone = set(hw.list_heads(original)) - set(hw.list_heads(model))
    for each in (model, hw.accelerate(copy.deepcopy(model))):
        assert_logits(
            in_pieces(each, batch, [50, 51])[0], formula(original, short, batch, gone), batch["attention_mask"]
        )
        hw.prune_cache(each, keep=1)
        assert_logits(each(**batch).logits, formula(original, [], batch, gone), batch["attention_mask"])


@pytest.mark.parametrize(
    "options",
    [FEW_WORDS, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}, {"prompt_lookup_num_tokens": 40}],
    ids=["drafts", "beams", "samples", "lookup"],
)
def test_generation_gives_the_tokens_of_the_masks(options):
    model = pruned()[1]
    batch = prompt(texts=1 if "prompt_lookup_num_tokens" in options else 2, length=170)
    found = []
    for each in (model, hw.accelerate(copy.deepcopy(model))):
        torch.manual_seed(0)
        found.append(each.generate(**batch, **options, **ENDLESS, max_new_tokens=40).tolist())
    assert found[0] == found[1]


def test_a_model_with_short_heads_can_assist():
    target, assistant = stock(seed=1), hw.accelerate(pruned()[1])
    assistant.generation_config.assistant_confidence_threshold = 0
    options = {**prompt(length=130), **ENDLESS, "max_new_tokens": 8}
    assert torch.equal(target.generate(**options, assistant_model=assistant), target.generate(**options))


@pytest.mark.parametrize(("family", "precision"), [("llama", "float32"), ("gemma3", "int8")])
def test_the_memory_is_freed_as_the_report_says(family, precision):
    model = stock(
        family, head_dim=16, max_position_embeddings=1024, **{"sliding_window": 200} if family == "gemma3" else {}
    )
    ids = texts(1024)["input_ids"][:1]

    def sizes():
        return [in_pieces(model, {"input_ids": ids[:, :n]}, [n - 1])[1].nbytes for n in (128, 256, 512, 1024)]

    hw.accelerate(model, precision=precision)
    before = sizes()
    scores = {head: head.index for head in hw.list_heads(model)}
    report = hw.prune_cache(model, keep=0.5, window=WINDOW, scores=scores, eval_texts=0)
    assert list(report.cache_bytes.items()) == list(zip((128, 256, 512, 1024), zip(before, sizes())))  # noqa: B905
    assert model(ids).cache.nbytes == sizes()[-1] < 0.62 * before[-1]  # a prompt's is freed before any step


def test_the_report_counts_the_float32_cache_of_format_2():
    model = hw.load(Path(__file__).parents[2] / "checkpoints/fixtures/format2/llama")
    model.config.max_position_embeddings = 1024
    scores = {head: head.index for head in hw.list_heads(model)}
    report = hw.prune_cache(model, keep=0.5, window=WINDOW, scores=scores, eval_texts=0)
    sites = structure_of(model).sites
    assert report.cache_bytes[1024].before == sum(1024 * 2 * site.kv_heads * site.head_size * 4 for site in sites)


@pytest.mark.parametrize("state", ["paged", "tensors", "paged again", "pickled"])
def test_a_crop_into_what_was_dropped_raises_and_loses_nothing(state):
    model, ids = hw.accelerate(stock()), texts(300)["input_ids"][:1]
    hw.prune_cache(model, keep=0.75, window=WINDOW, scores={h: -h.layer for h in hw.list_heads(model)}, eval_texts=0)
    expected, cache = model(ids).logits, model(ids[:, :289]).cache
    if state == "paged":
        model(ids[:, 289:290], cache=cache)
    else:
        with hw.record(model):
            model(ids[:, 289:290], cache=cache)
    cache = pickle.loads(pickle.dumps(cache)) if state == "pickled" else cache
    if state == "paged again":
        model(ids[:, 290:291], cache=cache)
        cache.crop(-1)
    with pytest.raises(ValueError, match="short head"):
        cache.crop(-150)
    assert [layer.get_seq_length() for layer in cache.layers] == [290, 290]
    cache.crop(-10)
    assert_logits(model(ids[:, 280:], cache=cache).logits, expected[:, 280:])
    cache.crop(-300)
    cache = in_pieces(model, {"input_ids": ids[:, :60]}, [], cache)[1]
    cache.crop(-30)
    assert_logits(model(ids[:, 30:], cache=cache).logits, expected[:, 30:])


def test_a_cache_that_has_dropped_tokens_is_refused_once_the_choice_changes():
    model, ids = hw.accelerate(pruned()[1]), texts(300)["input_ids"][:1]
    cache = model(ids).cache
    hw.prune_cache(model, keep=1)
    with pytest.raises(RuntimeError, match="start a new"):
        model(ids[:, :1], cache=cache)
