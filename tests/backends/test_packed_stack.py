"""Whole packed encoders, against a padded float64 formula."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from headwise.backends.cpu import packed
from tests.backends.test_packed import quantized

WIDTH, WORDS = 40, 50
STYLES = {
    "plain": {},
    "pruned": {"heads": (1, 0, 2), "units": (0, 33, 7), "size": 16},
    "relative": {"is_relative": True},
    "modern": {"is_modern": True, "size": 12},
    "widened": {"embedding": 24},
}

pytestmark = pytest.mark.usefixtures("packing")


def linear(outputs, inputs):
    return torch.randn(outputs, inputs) / max(inputs, 1) ** 0.5, torch.randn(outputs) / 4


def norm(width=WIDTH):
    return packed.Norm(torch.rand(width) + 0.5, torch.randn(width) / 4, 1e-5)


def through(x, weights):
    return F.linear(x, weights[0].double(), weights[1].double())


def normed(x, n):
    return x if n is None else F.layer_norm(x, x.shape[-1:], n.weight.double(), n.bias.double(), n.eps)


class Encoder:
    def __init__(self, heads=(3, 3), units=(70, 64), size=8, embedding=WIDTH, is_relative=False, is_modern=False):
        self.size, self.is_relative, self.is_modern = size, is_relative, is_modern
        self.words, self.places = torch.randn(WORDS, embedding), torch.randn(200, embedding)
        self.first_norm, self.last_norm = norm(embedding), norm() if is_modern else None
        self.widen = linear(WIDTH, embedding) if embedding != WIDTH else None
        self.distances = torch.randn(4, 399)
        side = "norm_before" if is_modern else "norm_after"
        self.blocks = [
            SimpleNamespace(
                heads=h,
                window=5 if is_modern and i else None,
                qkv=linear(3 * h * size, WIDTH),
                out=linear(WIDTH, h * size),
                up=linear(u, WIDTH),
                gate=linear(u, WIDTH) if is_modern else None,
                down=linear(WIDTH, u),
                norms=[{side: norm()}, {side: norm()}],
            )
            for i, (h, u) in enumerate(zip(heads, units, strict=True))
        ]

    def rotation(self, length):
        angles = (torch.arange(length)[:, None] * 0.7 ** torch.arange(self.size // 2)).repeat(1, 2)[None]
        return angles.double().cos().float(), angles.double().sin().float()

    def attention(self, block, x, keep):
        length = x.shape[1]
        q, k, v = through(x, block.qkv).unflatten(-1, (3, block.heads, self.size)).permute(2, 0, 3, 1, 4)
        if self.is_modern:
            cos, sin = self.rotation(length)
            q, k = (t * cos + torch.cat([-t.chunk(2, -1)[1], t.chunk(2, -1)[0]], -1) * sin for t in (q, k))
        gaps = torch.arange(length) - torch.arange(length)[:, None]
        scores = q @ k.mT * 0.3 + (self.distances[[3, 0, 2]][:, 199 + gaps] if self.is_relative else 0)
        seen = keep[:, None, None] & (gaps.abs() <= (block.window or length))
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
        return through((weights @ v).transpose(1, 2).flatten(2), block.out)

    def feed_forward(self, block, x, _):
        up = through(x, block.up)
        return through(F.gelu(through(x, block.gate)) * up if block.gate else F.gelu(up), block.down)

    def formula(self, ids, keep):
        x = normed(self.words[ids].double() + self.places[: ids.shape[1]], self.first_norm)
        x = through(x, self.widen) if self.widen else x
        states = []
        for block in self.blocks:
            states.append(x)
            for sublayer, norms in zip((self.attention, self.feed_forward), block.norms, strict=True):
                x = normed(x + sublayer(block, normed(x, norms.get("norm_before")), keep), norms.get("norm_after"))
        return [*states, normed(x, self.last_norm)]

    def packed(self, is_int8=False):
        def pack(weights):
            return weights and packed.Projection(
                quantized(weights[0]) if is_int8 and weights[0].numel() else weights[0], weights[1]
            )

        positions = {"rotation": 0 if self.is_modern else None, "bias_heads": [3, 0, 2] if self.is_relative else None}
        blocks = [
            (
                packed.SelfAttention(pack(b.qkv), pack(b.out), b.heads, 0.3, b.window, **positions, **b.norms[0]),
                packed.FeedForward(pack(b.up), pack(b.down), "gelu", pack(b.gate), **b.norms[1]),
            )
            for b in self.blocks
        ]
        stack = packed.Stack(blocks, self.first_norm, pack(self.widen), self.last_norm)

        def run(ids, keep, **options):
            length = ids.shape[1]
            terms = [(self.words, ids, is_int8), (self.places[None, :length], None, False)]
            bias = self.distances[:, 200 - length : 199 + length]
            return stack(terms, keep, relative_bias=bias, rotations=[self.rotation(length)], **options)

        return run


def awkward_batch(length):
    keep = torch.ones(7, length, dtype=torch.bool)
    keep[1, length // 2 :] = keep[2, : length // 3] = keep[3, 1:] = keep[4] = False
    keep[5, :2] = keep[5, 4::3] = keep[6, 11:] = False
    return torch.randint(WORDS, keep.shape), keep


@pytest.mark.parametrize("length", [13, 70])
@pytest.mark.parametrize("style", STYLES)
def test_every_state_with_and_without_padding(style, length):
    encoder, (ids, keep) = Encoder(**STYLES[style]), awkward_batch(length)
    run, exact = encoder.packed(), torch.stack(encoder.formula(ids, keep))
    states, first = run(ids, keep.long(), states="all")
    assert (torch.stack(states) - exact * keep[..., None]).abs().max() < 2e-5
    assert (torch.stack(states)[:, ~keep] == 0).all()
    assert (first - exact[-1, :, 0]).abs().max() < 2e-5

    (last,), _ = run(ids, keep, skip_padding=False)
    assert (last - exact[-1]).abs().max() < 2e-5
    assert torch.equal(last[keep], states[-1][keep])

    nothing, first = run(ids, keep, states="none")
    assert nothing == [] and (first - exact[-1, :, 0]).abs().max() < 2e-5


@pytest.mark.parametrize("is_int8", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize("style", ["relative", "modern"])
def test_a_text_has_the_same_bits_alone_and_in_any_batch(style, is_int8, threads):
    encoder, lengths = Encoder(**STYLES[style]), torch.tensor([1, 5, 16, 17, 65, 130] * 3)
    ids, keep = torch.randint(WORDS, (18, 130)), torch.arange(130) < lengths[:, None]
    run = encoder.packed(is_int8)
    threads(1)  # which makes two groups
    (together,), _ = run(ids, keep)
    error = (together - encoder.formula(ids, keep)[-1])[keep]
    assert error.square().mean().sqrt() < (0.04 if is_int8 else 2e-6)
    threads(3)
    assert torch.equal(run(ids, keep)[0][0], together)
    firsts = run(ids, keep, states="none")[1]
    for i, length in enumerate(lengths[:6]):
        assert torch.equal(run(ids[i : i + 1, :length], None)[0][0][0], together[i, :length])
        assert torch.equal(run(ids[i : i + 1, :length], None, states="none")[1][0], firsts[i])


def test_rounded_embeddings():
    table = torch.randn(6, WIDTH) * torch.tensor([0, 1e-3, 0.1, 1, 7, 1e4])[:, None]
    nothing = packed.FeedForward(*map(packed.Projection, (torch.empty(0, WIDTH), torch.empty(WIDTH, 0))), "relu")
    (got,), _ = packed.Stack([[nothing]])([(table, torch.arange(6)[None], True)], None)
    step = (table.abs().amax(1, keepdim=True) / 127).bfloat16().float()
    assert torch.equal(got[0], (table / step).round().nan_to_num() * step)


def test_a_nan_stays_in_its_own_text():
    encoder, ids = Encoder(), torch.tensor([[1, 2, 3, 0], [1, 0, 3, 4], [1, 0, 3, 4]])
    encoder.words[0] = torch.nan
    (got,), _ = encoder.packed(is_int8=True)(ids, torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1], [1, 0, 1, 1]]))
    assert got[1].isnan().all() and got[[0, 2]].isfinite().all()


def test_wrong_calls_are_refused():
    run, (ids, keep) = Encoder().packed(), awkward_batch(13)
    assert run(ids[:0], keep[:0])[0][0].shape == (0, 13, WIDTH)
    with pytest.raises(ValueError, match="keep"):
        run(ids, keep[:, 1:])
    with pytest.raises(ValueError, match="at least one token"):
        run(ids[:, :0], None)
    for wrong in (-1, WORDS):
        ids[4, 7] = wrong  # under the padding
        with pytest.raises(IndexError, match=f"{wrong} in an embedding table of {WORDS} rows"):
            run(ids, keep)
