"""The cache of a fused decoder, against transformers' own."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache

from headwise.acceleration import chunks
from headwise.backends.cpu import packed
from tests.acceleration.helpers import accelerated, assert_near, decoder, fused, prompts

pytestmark = pytest.mark.usefixtures("without_gradients")

IDS = prompts()["input_ids"].clamp(min=3)
FIRST, REST = IDS[:, :9], IDS[:, 9:]


@pytest.fixture(scope="module")
def pair():
    """One layer has a window of four, and the other has none."""
    stock = decoder("gemma2")
    return stock, accelerated(stock)


def rest_of(model, ids=IDS):
    return model(ids).logits[:, 9:]


def is_paged(cache):
    return all("keys" not in vars(layer) for layer in cache.layers)


@pytest.mark.parametrize(
    ("method", "argument", "rows"),
    [
        ("reorder_cache", torch.tensor([2, 0, 0, 3]), [2, 0, 0, 3]),
        ("batch_select_indices", torch.tensor([True, False, False, True]), [0, 3]),
        ("batch_select_indices", [-1], [3]),
        ("batch_repeat_interleave", 2, [0, 0, 1, 1, 2, 2, 3, 3]),
    ],
)
def test_choosing_texts(pair, method, argument, rows):
    model, rest = pair[1], torch.arange(4 * len(rows)).view(-1, 4)
    cache = fused(model, FIRST).cache
    getattr(cache, method)(argument)
    assert is_paged(cache)
    assert torch.equal(fused(model, rest, cache=cache).logits, rest_of(model, torch.cat([FIRST[rows], rest], 1)))


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_goes_its_own_way(pair, clone, precision):
    model = accelerated(pair[0], precision)
    cache = fused(model, FIRST).cache
    twin = clone(cache)
    assert is_paged(cache)
    fused(model, REST.flip(1), cache=clone(cache))
    for each in (twin, cache):
        assert torch.equal(fused(model, REST, cache=each).logits, rest_of(model))


def test_it_reads_as_the_stock_cache_and_takes_writes(pair):
    ours, theirs = (each(FIRST).cache for each in pair[::-1])
    assert ours.is_sliding == theirs.is_sliding == [True, False]
    assert [ours.get_mask_sizes(2, layer) for layer in (0, 1)] == [theirs.get_mask_sizes(2, layer) for layer in (0, 1)]
    torch.testing.assert_close(list(ours), list(theirs), atol=1e-4, rtol=1e-4)
    pair[1](REST[:, :1], cache=ours), pair[0](REST[:, :1], cache=theirs)
    for cache in (ours, theirs):
        cache.layers[0].values[:, 0] = 0
        cache.layers[1].keys = torch.ones(4, 2, 10, 8)
    assert_near(fused(pair[1], REST, cache=ours).logits, pair[0](REST, cache=theirs).logits)
    ours.reset()
    assert ours.get_seq_length() == ours.nbytes == 0
    assert torch.equal(fused(pair[1], IDS[:2], cache=ours).logits, pair[1](IDS[:2]).logits)


@pytest.mark.parametrize("has_config", [True, False])
def test_a_stock_cache_goes_back_and_forth_between_models(pair, has_config):
    (stock, model), batch = pair, prompts()
    cache, logits = DynamicCache(config=stock.config if has_config else None), []
    for each, start, stop in ((model, 0, 3), (stock, 3, 7), (model, 7, 8), (model, 8, 11), (stock, 11, 13)):
        output = each(batch["input_ids"][:, start:stop], batch["attention_mask"][:, :stop], cache=cache)
        assert output.cache is cache
        assert is_paged(cache) == (each is model)
        logits.append(output.logits)
    expected = stock(batch["input_ids"], batch["attention_mask"]).logits
    assert_near(torch.cat(logits, 1), expected, keep=batch["attention_mask"])


def test_cropping_gives_the_shorter_text_or_raises(pair):
    (stock, model), ids = pair, IDS[:1].repeat(1, 20)
    whole = model(ids).logits
    for first in (model, stock):
        cache = first(ids[:, :250]).cache
        for slot in range(250, 253):
            fused(model, ids[:, slot : slot + 1], cache=cache)
        fused(model, ids[:, :5], cache=cache)
        with pytest.raises(ValueError, match="minus"):
            cache.crop(3)
        with pytest.raises(ValueError, match="crop"):
            cache.crop(-200)
        assert [layer.get_seq_length() for layer in cache.layers] == [258, 258]
        cache.crop(-5)
        assert_near(fused(model, ids[:, 253:], cache=cache).logits, whole[:, 253:])
    cache = fused(model, ids[:, 9:10], cache=stock(ids[:, :9]).cache).cache
    with pytest.raises(ValueError, match="crop"):
        cache.crop(-2)


@pytest.mark.parametrize("records", [True, False])
def test_a_cache_that_keeps_everything_crops_past_the_window(pair, records):
    model, cache = pair[1], DynamicCache(config=pair[1].config if records else None)
    fused(model, FIRST, cache=cache)
    cache.activate_past_recording()
    for _ in range(3):
        fused(model, IDS.repeat(1, 8), cache=cache)
    cache.crop(-3 * 8 * 13)
    assert torch.equal(fused(model, REST, cache=cache).logits, rest_of(model))


def test_it_holds_no_padding_and_nothing_that_a_window_hides():
    def size(model, length=1024, padding=0):
        keep = torch.arange(length + padding)[None] >= padding
        cache = fused(model, keep.long(), attention_mask=keep, logits_to_keep=1).cache
        return fused(model, IDS[:1, :1], attention_mask=torch.cat([keep, keep[:, -1:]], 1), cache=cache).cache.nbytes

    stock = decoder(head_dim=16)
    model, dense = accelerated(stock), 2 * 2 * 2 * 1024 * 16 * 4
    assert dense <= size(model) <= 1.15 * dense
    assert size(model, padding=500) <= 1.15 * dense
    assert size(accelerated(stock, "int8")) <= 0.6 * dense
    assert size(accelerated(decoder("mistral", head_dim=16))) <= 0.25 * dense
    beams = fused(model, torch.ones(1, 1024, dtype=torch.long)).cache
    beams.batch_repeat_interleave(8)
    assert beams.nbytes <= 1.15 * dense


def test_a_mask_cannot_show_the_padding_that_was_never_stored(pair):
    cache = fused(pair[1], FIRST, attention_mask=prompts()["attention_mask"][:, :9], logits_to_keep=1).cache
    with pytest.raises(RuntimeError, match="were padding"):
        pair[1](REST, cache=cache)
    assert cache.get_seq_length() == 9


def test_gradients_flow_where_stock_has_them(pair):
    found = []
    for model in map(copy.deepcopy, pair):
        cache = model(FIRST).cache
        with torch.enable_grad():
            model(REST[:, :2], cache=cache)
            weight = model.model.layers[1].self_attn.k_proj.weight
            found.append(torch.autograd.grad(model(REST[:, 2:], cache=cache).logits.sin().sum(), weight))
            model.requires_grad_(False)
            cache = model(FIRST).cache
            prefix = cache.layers[1].values.requires_grad_()
            cache.layers[1].values = prefix * 2
            keep = torch.arange(13).expand(4, -1) < 6  # its last slots see no token through their window
            found[-1] += torch.autograd.grad(model(REST, keep, cache=cache).logits.sin().sum(), prefix)
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("most_slots", "calls"), [(512, 1), (16, 15)])
@pytest.mark.parametrize("is_stock", [True, False])
def test_ctrl_c_leaves_it_as_it_was(pair, most_slots, calls, is_stock, monkeypatch):
    model, run, seen = accelerated(pair[0]), packed.Stack.__call__, []
    cache = (pair[0] if is_stock else model)(FIRST[:1]).cache

    def interrupted(*args, **kwargs):
        seen.append(run(*args, **kwargs))
        if len(seen) == calls:
            raise KeyboardInterrupt
        return seen[-1]

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(chunks, "MOST_SLOTS", most_slots)
        patches.setattr(packed.Stack, "__call__", interrupted)
        model(IDS[:1].repeat(1, 2 * calls - 1), cache=cache)
    assert is_paged(cache) != is_stock
    assert_near(fused(model, REST[:1], cache=cache).logits, rest_of(model, IDS[:1]))


def test_a_cache_with_code_of_its_own_runs_that(pair):
    class Halving(DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, values / 2, *args, **kwargs)

    assert_near(*(each(IDS, cache=Halving()).logits for each in pair))


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 4}])
def test_transformers_own_loops_run_on_it(pair, options):
    settings = {"max_new_tokens": 8, "return_dict_in_generate": True, **options}
    expected, found = (each.generate(IDS[:1].repeat(1, 2), **settings) for each in pair)
    assert torch.equal(found.sequences, expected.sequences)
    assert is_paged(found.cache)
    assert found.cache.nbytes
