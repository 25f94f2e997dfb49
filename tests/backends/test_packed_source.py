"""Stacks with cross attention, against a padded float64 formula."""

import pytest
import torch

from headwise.backends.cpu import packed, specs
from tests.backends.test_packed_stack import WIDTH, WORDS, Model, awkward_batch, linear, norm, normed, through

SOURCE_WIDTH, SIZE = 24, 8

pytestmark = pytest.mark.usefixtures("kernels")


class Translator:
    def __init__(self, heads=(2, 3), cache_type="float32", **style):
        self.model = Model(**{"is_decoder": True, "bias_rows": (3, 0, 2)} | style)
        self.model.head_norms, self.model.softcap = [None, None], 0
        self.crosses = [
            (linear(h * SIZE, WIDTH), linear(2 * h * SIZE, SOURCE_WIDTH), linear(WIDTH, h * SIZE), norm())
            for h in heads
        ]
        spec, blocks = self.model.spec(cache_type=cache_type), []
        for block, (*linears, after), count in zip(spec.blocks, self.crosses, heads, strict=True):
            q, kv, out = (packed.Projection(packed.Matrix(weight).part(bias)) for weight, bias in linears)
            options = {"source": kv, "norms": specs.SublayerNorms(after=after)}
            cross = specs.AttentionSpec(q, out, SIZE, tuple(range(count)), 0.3, **options)
            blocks.append(block._replace(cross_attention=cross))
        self.stack = packed.Stack(spec._replace(blocks=tuple(blocks)))

    def formula(self, ids, keep, states, source_keep, bias=0):
        model = self.model
        x = normed(model.words[ids].double(), model.first_norm)
        for block, (query, source, out, after) in zip(model.blocks, self.crosses, strict=True):
            first, last = block.norms
            x = normed(x + normed(model.attention(block, normed(x, first.before), keep), first.output), first.after)
            projected = through(x, query), *through(states.double(), source).tensor_split(2, -1)
            q, k, v = (each.unflatten(-1, (each.shape[-1] // SIZE, SIZE)).transpose(1, 2) for each in projected)
            scores = (q @ k.mT * 0.3 + bias).masked_fill(~source_keep[:, None, None], -torch.inf)
            x = normed(x + through((scores.softmax(-1).nan_to_num() @ v).transpose(1, 2).flatten(2), out), after)
            x = normed(x + normed(model.feed_forward(block, normed(x, last.before), keep), last.output), last.after)
        return x

    def __call__(self, ids, keep, source, source_keep, **options):
        options = {"padding_until": ids.shape[1], "relative_bias": self.model.distances} | options
        terms = (specs.Embedding(self.model.words, ids),)
        return self.stack(terms, keep, source=source, source_keep=source_keep, **options).last


def targets(length):
    """Padded on either side, or wholly."""
    slots = torch.arange(length)
    keep = (slots >= torch.tensor([0, 3, 0, 0, 1, length, 0])[:, None]) & (slots < length - slots[:7, None] % 3)
    return torch.randint(WORDS, keep.shape), keep


@pytest.mark.parametrize("heads", [(2, 3), (1, 0)])
@pytest.mark.parametrize("source_length", [13, 300])
def test_at_once_and_in_steps_equals_the_formula(heads, source_length, threads):
    translator, (ids, keep), (_, source_keep) = Translator(heads), targets(20), awkward_batch(source_length)
    states = torch.randn(7, source_length, SOURCE_WIDTH)
    threads(1)
    source = translator.stack.project_source(states, source_keep)
    whole = translator(ids, keep, source, source_keep)
    assert (whole - translator.formula(ids, keep, states, source_keep)).abs().max() < 2e-5
    assert torch.equal(translator(ids, keep, source, source_keep, slots=range(17, 20)), whole[:, 17:])

    threads(3)
    source = translator.stack.project_source(states.masked_fill(~source_keep[..., None], torch.nan), source_keep)
    cache = tuple(map(packed.Cache, translator.stack.cache_specs(7)))
    for start, stop in ((0, 4), (4, 5), (5, 6), (6, 20)):
        step = translator(ids[:, start:stop], keep[:, :stop], source, source_keep, cache=cache)
        assert torch.equal(step, whole[:, start:stop])


@pytest.mark.parametrize("cache_type", ["float32", "float16"])
def test_beams_share_a_source_and_get_the_bits_that_they_get_alone(cache_type):
    translator, states = Translator(cache_type=cache_type), torch.randn(2, 270, SOURCE_WIDTH).bfloat16()
    source, order, ids = translator.stack.project_source(states, None), [0, 0, 0, 1, 1, 0], torch.randint(WORDS, (6, 2))
    beams = tuple(layer.select(order) for layer in source)
    assert beams[0].nbytes == source[0].nbytes
    together = translator(ids, None, beams, None)
    for i, text in enumerate(order):
        alone = translator.stack.project_source(states[text : text + 1], None)
        assert torch.equal(translator(ids[i : i + 1], None, alone, None)[0], together[i])


@pytest.mark.parametrize("is_decoder", [True, False])
def test_biases_on_both_attentions(is_decoder):
    translator, (ids, keep) = Translator((3, 3), bias_rows=(), has_score_bias=True, is_decoder=is_decoder), targets(9)
    states, source_keep = torch.randn(7, 300, SOURCE_WIDTH), torch.arange(300) >= torch.arange(7)[:, None] * 9
    source = translator.stack.project_source(states, source_keep)
    bias = torch.randn(7, 3, 9, 300)
    bias[0, :, 2], bias[1, 1, :, :280] = -torch.inf, -torch.inf
    for each in (bias, bias[1:2, 1:2], bias[:, :, :1]):
        got = translator(ids, keep, source, source_keep, source_bias=each, score_bias=translator.model.score_bias(9))
        assert (got - translator.formula(ids, keep, states, source_keep, each)).abs().max() < 2e-5


def test_wrong_calls_are_refused():
    translator, (ids, keep), (_, holes) = Translator(), targets(13), awkward_batch(13)
    states = torch.randn(7, 13, SOURCE_WIDTH)
    source, padded = (translator.stack.project_source(states, each) for each in (None, holes))
    for arguments, options, message in [
        ((keep, (), None), {}, "needs a source"),
        ((keep, source[:1], None), {}, "one layer for each block"),
        ((keep, source[::-1], None), {}, "other layers"),
        ((keep, source, holes[:, 1:]), {}, "keep"),
        ((keep, padded, None), {}, "were padding"),
        ((holes, source, None), {}, "padding inside"),
        ((keep, padded, holes), {"source_bias": torch.zeros(1, 1, 1, 13)}, "padding inside"),
        ((keep, source, None), {"source_bias": torch.zeros(1, 1, 1, 1)}, "each key"),
        ((keep, source, None), {"score_bias": torch.zeros(1, 1, 1, 13)}, "cannot be added"),
        ((keep, source, None), {"relative_bias": torch.zeros(4, 23)}, "too narrow"),
        ((keep, source, None), {"relative_bias": torch.zeros(4, 26)}, "wrong shape"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            translator(ids, *arguments, **options)
    with pytest.raises(ValueError, match="states"):
        translator.stack.project_source(states[..., 1:], None)
    with pytest.raises(ValueError, match="no cross attention"):
        packed.Stack(Model().spec()).project_source(states, None)
