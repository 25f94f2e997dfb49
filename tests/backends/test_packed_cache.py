"""Causal stacks over their paged cache."""

import itertools

import pytest
import torch

from headwise.backends.cpu import packed, specs
from tests.backends.test_packed_stack import STYLES, WORDS, Model, awkward_batch

pytestmark = pytest.mark.usefixtures("kernels")


class Decoder:
    def __init__(self, style="decoder", is_int8=False, cache_type="float32", window=5, short_heads=None):
        self.model = Model(**STYLES[style], window=window, short_heads=short_heads)
        self.stack = packed.Stack(self.model.spec(is_int8, cache_type))
        self.angles = [table[0] for table in self.model.rotation(len(self.model.places))[:2]]

    def new_cache(self, texts=1):
        return tuple(map(packed.Cache, self.stack.cache_specs(texts)))

    def __call__(self, ids, keep=None, cache=(), positions=None, **options):
        past = cache[0].slots if cache else 0
        positions = torch.arange(past, past + ids.shape[1])[None] if positions is None else positions
        terms = specs.Embedding(self.model.words, ids), specs.Embedding(self.model.places, positions)
        options = {"padding_until": 0, "rotations": (specs.Rotation(*self.angles, positions),), **options}
        return self.stack(terms, keep, cache=cache, **options).last

    def in_pieces(self, ids, keep, cuts, cache, **options):
        spans = itertools.pairwise([0, *cuts, ids.shape[1]])
        pieces = [
            self(ids[:, a:b], None if keep is None else keep[:, :b], cache, padding_until=b - a, **options)
            for a, b in spans
        ]
        return torch.cat(pieces, 1)


@pytest.mark.parametrize("style", ["decoder", "wide decoder"])
def test_an_awkward_batch_in_pieces_equals_the_formula(style):
    decoder, (ids, keep) = Decoder(style), awkward_batch(70)
    got = decoder.in_pieces(ids, keep, [1, 9, 10, 66], decoder.new_cache(len(ids)))
    assert (got - decoder.model.formula(ids, keep)[-1]).abs().max() < 3e-5


@pytest.mark.parametrize(
    ("style", "is_int8", "cache_type", "error"),
    [
        ("decoder", False, "float32", 3e-6),
        ("wide decoder", False, "bfloat16", 0.03),
        ("decoder", True, "float16", 0.08),
    ],
)
def test_the_same_bits_at_once_in_pieces_padded_and_on_any_threads(style, is_int8, cache_type, error, threads):
    decoder, ids = Decoder(style, is_int8, cache_type, window=300), torch.randint(WORDS, (1, 600))
    threads(1)
    whole = decoder(ids)
    exact = decoder.model.formula(ids, torch.ones_like(ids).bool())[-1]
    assert (whole - exact).square().mean().sqrt() < error
    threads(3)
    cuts = [1, 63, 64, 65, 255, 256, 257, 262, 520, 521, 590, 598, 599]
    assert torch.equal(decoder.in_pieces(ids, None, cuts, decoder.new_cache()), whole)
    keep = torch.arange(637) >= torch.tensor([[37], [600]])
    padded = decoder(torch.cat([ids[:, :37], ids], 1).expand(2, -1), keep, positions=(keep.cumsum(1) - 1).clamp(min=0))
    assert torch.equal(padded[0, 37:], whole[0])


def test_copies_share_pages_and_go_their_own_ways():
    decoder, ids = Decoder(), torch.randint(WORDS, (2, 80))
    whole, cache = decoder(ids), decoder.new_cache(2)
    decoder(ids[:, :70], cache=cache, slots=range(0))
    beams = tuple(layer.select([1, 1, 0]) for layer in cache)
    assert beams[0].nbytes == cache[0].nbytes
    turns = torch.stack([ids[1, 70:], ids[0, 70:], ids[1, 70:]])
    assert torch.equal(decoder(turns, cache=beams)[0], whole[1, 70:])
    assert torch.equal(decoder(ids[:, 70:], cache=cache), whole[:, 70:])
    with pytest.raises(IndexError, match="no such text"):
        cache[0].select([2])


def test_a_window_frees_its_past_and_the_latest_call_can_be_cropped():
    decoder, ids = Decoder(), torch.randint(WORDS, (1, 400))
    whole, cache = decoder(ids), decoder.new_cache()
    decoder.in_pieces(ids[:, :330], None, [300, 318], cache)
    assert cache[1].nbytes * 3 == cache[0].nbytes  # two pages of six
    decoder(ids[:, :70], cache=cache)
    with pytest.raises(ValueError, match="sliding window had passed"):
        cache[1].crop(322)
    for layer in cache:
        layer.crop(330)
    assert torch.equal(decoder(ids[:, 330:], cache=cache), whole[:, 330:])
    for layer in cache:
        layer.crop(0)
    assert cache[0].nbytes == 0 and torch.equal(decoder(ids, cache=cache), whole)


@pytest.mark.slow
@pytest.mark.parametrize(("window", "first", "last"), [(400, 16, 100), (30, 70, 1), (400, 0, 300)])
def test_short_heads_see_their_first_and_last_tokens(window, first, last, threads):
    decoder = Decoder(window=window, short_heads=specs.ShortHeads((1,), first, last))
    ids, keep = (each[[0, 2, 5]] for each in awkward_batch(600))
    threads(1)
    whole = decoder(ids, keep)
    assert (whole - decoder.model.formula(ids, keep)[-1])[keep].abs().max() < 3e-5
    threads(3)
    cuts = [1, 16, 17, 200, 257, 520, 521, 598, 599]
    assert torch.equal(decoder.in_pieces(ids, keep, cuts, decoder.new_cache(3))[keep], whole[keep])
    assert torch.equal(decoder.in_pieces(ids[:1], None, cuts, decoder.new_cache()), whole[:1])


def test_short_heads_free_the_rest_and_refuse_to_go_back_there():
    decoder, ids = Decoder(window=700, short_heads=specs.ShortHeads((0,), 16, 60)), torch.randint(WORDS, (1, 640))
    whole, cache = decoder(ids), decoder.new_cache()
    decoder.in_pieces(ids, None, [600], cache)
    page = cache[0].nbytes // 13  # ten of the whole head; the other's first, and its last two
    keys = cache[0].read(640, torch.float32)[0][0].abs().sum(-1)
    assert keys[1].all() and keys[0, :64].all() and keys[0, 512:].all() and not keys[0, 64:512].any()
    with pytest.raises(ValueError, match="a short head has dropped"):
        cache[0].crop(570)
    with pytest.raises(RuntimeError, match="a short head has dropped"):
        decoder(ids[:, :1], torch.arange(641)[None] != 630, cache)
    for slots, pages in ((571, 11), (40, 2)):
        for layer in cache:
            layer.crop(slots)
        assert cache[0].nbytes == pages * page
        assert torch.equal(decoder(ids[:, slots:], cache=cache), whole[:, slots:])


def test_dense_keys_and_values_go_out_and_come_in_and_lose_their_padding():
    decoder, (ids, keep) = Decoder("wide decoder"), awkward_batch(140)
    whole, cache, other = decoder(ids, keep), decoder.new_cache(7), decoder.new_cache(7)
    decoder(ids[:, :130], keep[:, :130], cache)
    for layer, copy in zip(cache, other, strict=True):
        keys, values = layer.read(130, torch.float32)
        assert (keys.transpose(1, 2)[~keep[:, :130]] == 0).all()
        assert torch.equal(layer.read(9, torch.bfloat16)[1], values[:, :, -9:].bfloat16())
        for part in (slice(0, 100), slice(100, 130)):
            copy.append(keys[:, :, part], values.mT.contiguous().mT[:, :, part])
    assert other[0].nbytes > cache[0].nbytes
    for each in (cache, other):
        assert torch.equal(decoder(ids[:, 130:], keep, each), whole[:, 130:])
    assert other[0].nbytes == cache[0].nbytes


def test_float16_saturates_and_keeps_what_is_not_finite():
    cache = packed.Cache(specs.CacheSpec(1, 1, 4, "float16", None, None))
    cache.append(*[torch.tensor([1e6, -1e6, torch.nan, torch.inf]).view(1, 1, 1, 4)] * 2)
    for got in cache.read(1, torch.float32):
        assert got.flatten()[:2].tolist() == [65504, -65504] and got.flatten()[2:].isnan().all()


def test_a_refused_call_leaves_the_cache_as_it_was():
    decoder, (ids, keep) = Decoder(), awkward_batch(13)
    cache = decoder.new_cache(7)
    decoder(ids[:, :9], keep[:, :9], cache)
    for arguments, message in [
        ((ids[:, 9:], None, cache), "were padding"),
        ((ids[:, 9:], keep[:, 9:], cache), "keep"),
        ((ids[:3, 9:], keep[:3], cache), "another number of texts"),
        ((ids[:, 9:], keep, cache[:1]), "one layer for each block"),
        ((ids[:, 9:], keep, cache[::-1]), "other layers"),
        ((ids[:, 9:], keep, (cache[0], decoder.new_cache(7)[1])), "differ in their lengths"),
        ((ids[:, 9:] + WORDS, keep, cache), "out of range"),
    ]:
        with pytest.raises((ValueError, IndexError, RuntimeError), match=message):
            decoder(*arguments)
    assert torch.equal(decoder(ids[:, 9:], keep, cache), decoder(ids, keep)[:, 9:])
