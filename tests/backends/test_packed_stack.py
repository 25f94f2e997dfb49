"""Whole packed stacks, against a padded float64 formula."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from headwise.backends.cpu import packed, specs
from tests.backends.test_packed import drawn, projection, quantized

WIDTH, WORDS = 40, 50
STYLES = {
    "plain": {},
    "pruned": {"heads": (1, 0, 2), "units": (0, 33, 7), "size": 16},
    "relative": {"bias_rows": (3, 0, 2)},
    "relative, whole": {"bias_rows": (1, 2, 3)},
    "disentangled": {"tables": ("position_keys", "position_queries"), "heads": (3, 0), "has_layer_scale": True},
    "half disentangled": {"tables": ("position_queries",)},
    "biased": {"has_score_bias": True, "has_places": False},
    "modern": {"is_modern": True, "size": 12},
    "widened": {"embedding": 24},
    "decoder": {"is_modern": True, "is_decoder": True, "heads": (6, 4), "kv_index": (0, 0, 0, 1, 1, 1)},
    "wide decoder": {"is_modern": True, "is_decoder": True, "heads": (2, 0, 1), "units": (8, 8, 8), "size": 80},
    "unplaced": {"has_places": False},
}

pytestmark = pytest.mark.usefixtures("packing")


def linear(outputs, inputs):
    return torch.randn(outputs, inputs) / max(inputs, 1) ** 0.5, torch.randn(outputs) / 4


def norm(width=WIDTH, kind="layer"):
    return specs.NormSpec(kind, torch.rand(width) + 0.5, torch.randn(width) / 4, 1e-5)


def bucket(gaps):
    return (70 - gaps // 2).clamp(0, 99)


def through(x, weights):
    return F.linear(x, weights[0].double(), weights[1].double())


def normed(x, n):
    if n is None:
        return x
    if n.kind == "scale":
        return x * n.weight + n.bias
    x = x - x.mean(-1, keepdim=True) if n.kind == "layer" else x
    return x / (x.square().mean(-1, keepdim=True) + n.eps).sqrt() * n.weight + n.bias


@dataclass
class Model:
    heads: tuple = (3, 3)
    kv_index: tuple = (0, 1, 2)  # a block takes as much of it as it has heads
    units: tuple = (70, 64)
    size: int = 8
    embedding: int = WIDTH
    has_places: bool = True
    bias_rows: tuple = ()
    tables: tuple = ()
    has_score_bias: bool = False
    has_layer_scale: bool = False
    is_modern: bool = False
    is_decoder: bool = False
    window: int = 5
    short_heads: specs.ShortHeads | None = None

    def __post_init__(self):
        self.words, self.places = torch.randn(WORDS, self.embedding), torch.randn(700, self.embedding)
        self.first_norm, self.last_norm = norm(self.embedding), norm() if self.is_modern else None
        self.widen = linear(WIDTH, self.embedding) if self.embedding != WIDTH else None
        self.distances, self.softcap = torch.randn(4, 399), 1.5 * self.is_decoder
        self.head_norms = [norm(self.size, "rms") if self.is_decoder else None for _ in "qk"]
        self.turned = self.size - 2 * self.is_decoder
        self.blocks = [
            SimpleNamespace(
                kv_index=self.kv_index[:h],
                window=self.window if self.is_modern and i else None,
                qkv=linear((h + 2 * len(set(self.kv_index[:h]))) * self.size, WIDTH),
                out=linear(WIDTH, h * self.size),
                up=linear(u, WIDTH),
                gate=linear(u, WIDTH) if self.is_modern else None,
                down=linear(WIDTH, u),
                norms=[self.norms(), self.norms()],
                tables={name: torch.randn(h, 100, self.size) for name in self.tables},
            )
            for i, (h, u) in enumerate(zip(self.heads, self.units, strict=True))
        ]

    def norms(self):
        if self.has_layer_scale:
            return specs.SublayerNorms(output=norm(kind="scale"), after=norm())
        if self.is_decoder:
            return specs.SublayerNorms(before=norm(kind="rms"), output=norm(kind="rms"))
        return specs.SublayerNorms(before=norm()) if self.is_modern else specs.SublayerNorms(after=norm())

    def rotation(self, length):
        angles = (torch.arange(length)[:, None] * 0.7 ** torch.arange(self.turned // 2)).repeat(1, 2)[None]
        return specs.Rotation(angles.double().cos().float(), angles.double().sin().float())

    def score_bias(self, length):
        """It hides some keys."""
        gaps = torch.arange(length) - torch.arange(length)[:, None]
        return self.distances[None, :3, 199 + gaps].masked_fill(gaps % 4 == 1, -torch.inf)

    def rotated(self, heads):
        cos, sin, _ = self.rotation(heads.shape[2])
        a, b, rest = heads.tensor_split([self.turned // 2, self.turned], -1)
        return torch.cat([torch.cat([a, b], -1) * cos + torch.cat([-b, a], -1) * sin, rest], -1)

    def attention(self, block, x, keep):
        length, counts = x.shape[1], [len(block.kv_index), *[len(set(block.kv_index))] * 2]
        q, k, v = through(x, block.qkv).unflatten(-1, (sum(counts), self.size)).transpose(1, 2).split(counts, 1)
        k, v = k[:, list(block.kv_index)], v[:, list(block.kv_index)]
        if self.is_modern:
            q, k = map(self.rotated, map(normed, (q, k), self.head_norms))
        gaps = torch.arange(length) - torch.arange(length)[:, None]
        scores = q @ k.mT * 0.3 + (self.distances[list(self.bias_rows)][:, 199 + gaps] if self.bias_rows else 0)
        scores = scores + (self.score_bias(length) if self.has_score_bias else 0)
        for name, table in block.tables.items():
            heads = q[:, :, :, None] if name == "position_keys" else k[:, :, None]
            scores = scores + 0.3 * (heads * table[:, bucket(gaps)]).sum(-1)
        scores = self.softcap * (scores / self.softcap).tanh() if self.softcap else scores
        seen = keep[:, None, None] & (gaps.abs() <= (block.window or length)) & ((gaps <= 0) | (not self.is_decoder))
        if (short := self.short_heads) is not None:
            numbers = keep.cumsum(1)[:, None, None]
            is_held = (numbers <= short.first) | (numbers.mT - numbers < short.last)
            is_whole = torch.tensor([head not in short.kv_heads for head in block.kv_index], dtype=torch.bool)
            seen = seen & (is_held | is_whole[:, None, None])
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
        return through((weights @ v).transpose(1, 2).flatten(2), block.out)

    def feed_forward(self, block, x, _):
        up = through(x, block.up)
        return through(F.gelu(through(x, block.gate)) * up if block.gate else F.gelu(up), block.down)

    def formula(self, ids, keep):
        x = normed(self.words[ids].double() + self.places[: ids.shape[1]] * self.has_places, self.first_norm)
        x = through(x, self.widen) if self.widen else x
        states = []
        for block in self.blocks:
            states.append(x)
            for sublayer, norms in zip((self.attention, self.feed_forward), block.norms, strict=True):
                x = normed(x + normed(sublayer(block, normed(x, norms.before), keep), norms.output), norms.after)
        return [*states, x, normed(x, self.last_norm)]

    def spec(self, is_int8=False, cache_type="float32"):
        def pack(*linears):
            matrices = [packed.Matrix(quantized(w) if is_int8 and w.numel() else w) for w, _ in linears]
            return packed.Projection(*(matrix.part(bias) for matrix, (_, bias) in zip(matrices, linears, strict=True)))

        options = {"softcap": self.softcap, "causal": self.is_decoder, "short_heads": self.short_heads}
        options |= {"query_norm": self.head_norms[0], "key_norm": self.head_norms[1]}
        options |= {"positions": "rotary"} if self.is_modern else {}
        options |= {"positions": "relative", "bias_rows": self.bias_rows} if self.bias_rows else {}
        options |= {"positions": "disentangled"} if self.tables else {}
        blocks = [
            specs.BlockSpec(
                specs.AttentionSpec(
                    pack(b.qkv), pack(b.out), self.size, b.kv_index, 0.3, window=b.window, norms=b.norms[0], **options
                )._replace(**b.tables),
                specs.FeedForwardSpec(
                    pack(*filter(None, (b.gate, b.up))), pack(b.down), "gelu", bool(b.gate), b.norms[1]
                ),
            )
            for b in self.blocks
        ]
        return specs.StackSpec(
            tuple(blocks), self.first_norm, self.widen and pack(self.widen), self.last_norm, cache_type
        )

    def packed(self, is_int8=False):
        stack = packed.Stack(self.spec(is_int8))

        def run(ids, keep, padding_until=0, **options):
            length = ids.shape[1]
            terms = specs.Embedding(self.words, ids), specs.Embedding(self.places[None, :length])
            options |= {"relative_bias": self.distances, "buckets": bucket(torch.arange(-length, length)[1:])}
            options |= {"score_bias": self.score_bias(length) if self.has_score_bias else None}
            options |= {"rotations": (self.rotation(length),), "padding_until": padding_until}
            options |= {"with_last_output": "with_block_inputs" in options}
            block_inputs, last, _ = stack(terms[: 1 + self.has_places], keep, **options)
            return [*block_inputs, last]

        return run


def awkward_batch(length):
    keep = torch.ones(7, length, dtype=torch.bool)
    keep[1, length // 2 :] = keep[2, : length // 3] = keep[3, 1:] = keep[4] = False
    keep[5, :2] = keep[5, 4::3] = keep[6, 11:] = False
    ids = torch.randint(WORDS, keep.shape)
    ids[1:3] *= keep[1:3]  # one padding id, as is usual
    return ids, keep


@pytest.mark.parametrize("length", [13, 70])
@pytest.mark.parametrize("style", STYLES)
def test_every_state_with_and_without_padding(style, length):
    encoder, (ids, keep) = Model(**STYLES[style]), awkward_batch(length)
    run, exact = encoder.packed(), torch.stack(encoder.formula(ids, keep))
    states = torch.stack(run(ids, keep.long(), with_block_inputs=True))
    assert (states - exact * keep[..., None]).abs().max() < 2e-5
    assert (states[:, ~keep] == 0).all()

    everything = torch.stack(run(ids, keep, padding_until=length, with_block_inputs=True))
    assert (everything - exact).abs().max() < 2e-5
    assert torch.equal(everything[:, keep], states[:, keep])

    for slots, until in ((range(1), 1), (range(length - 3, length), length), (range(1, 9), 3), (range(length), 1)):
        (last,) = run(ids, keep, padding_until=until, slots=slots)
        shown = keep | (torch.arange(length) < until)
        assert (last - (exact[-1] * shown[..., None])[:, slots]).abs().max() < 2e-5


@pytest.mark.parametrize("is_int8", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize("style", ["relative", "disentangled", "modern", "decoder"])
def test_a_text_has_the_same_bits_alone_and_in_any_batch(style, is_int8, threads):
    encoder, lengths = Model(**STYLES[style]), torch.tensor([1, 5, 16, 17, 65, 130] * 3)
    ids, keep = torch.randint(WORDS, (18, 130)), torch.arange(130) < lengths[:, None]
    run = encoder.packed(is_int8)
    threads(1)  # which makes two groups
    (together,) = run(ids, keep)
    error = (together - encoder.formula(ids, keep)[-1])[keep]
    assert error.square().mean().sqrt() < ((0.06 if style == "decoder" else 0.04) if is_int8 else 2e-6)
    threads(3)
    assert torch.equal(run(ids, keep)[0], together)
    firsts = run(ids, keep, slots=range(1))[0]
    for i, length in enumerate(lengths[:6]):
        assert torch.equal(run(ids[i : i + 1, :length], None)[0][0], together[i, :length])
        assert torch.equal(run(ids[i : i + 1, :length], None, slots=range(1))[0][0], firsts[i])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_embeddings_of_each_kind_and_the_output_layer(dtype):
    matrix, table, ids = (
        packed.Matrix(drawn("int8", 6, WIDTH)[0]),
        torch.randn(WIDTH, 6).to(dtype).T,
        torch.arange(6)[None],
    )
    none_out, none_in = map(projection, (torch.empty(0, WIDTH), torch.empty(WIDTH, 0)))
    nothing = specs.AttentionSpec(none_out, none_in, 8, (), 1.0), specs.FeedForwardSpec(none_out, none_in, "relu")
    stack, output_layer = packed.Stack(specs.StackSpec((specs.BlockSpec(*nothing),))), packed.Projection(matrix.part())
    terms = specs.Embedding(None, ids, matrix, 3.0), specs.Embedding(table, ids), specs.Embedding(table[None, 2:3])
    options = {"slots": range(2, 6), "dtype": dtype, "output_layer": output_layer, "output_scale": 0.3}
    _, got, logits = stack(terms, None, padding_until=0, **options)
    assert torch.equal(got, (matrix.rows(ids) * 3 + table + table[2])[:, 2:].to(dtype))
    assert torch.equal(logits, output_layer((got * 0.3).float()).to(dtype).float())
    keep = ids % 2 == 0
    _, _, some = stack(terms, keep, padding_until=0, **options)
    assert torch.equal(some, logits * keep[:, 2:, None])


def test_a_nan_stays_in_its_own_text():
    encoder, ids = Model(), torch.tensor([[1, 2, 3, 0], [1, 0, 3, 4], [1, 0, 3, 4]])
    encoder.words[0] = torch.nan
    (got,) = encoder.packed(is_int8=True)(ids, torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1], [1, 0, 1, 1]]))
    assert got[1].isnan().all() and got[[0, 2]].isfinite().all()


def test_wrong_calls_are_refused():
    run, (ids, keep) = Model().packed(), awkward_batch(13)
    assert run(ids[:0], keep[:0])[0].shape == (0, 13, WIDTH)
    with pytest.raises(ValueError, match="keep"):
        run(ids, keep[:, 1:])
    with pytest.raises(ValueError, match="at least one token"):
        run(ids[:, :0], None)
    for wrong in (-1, WORDS):
        ids[4, 7] = wrong  # under the padding
        with pytest.raises(IndexError, match=f"{wrong} in an embedding table of {WORDS} rows"):
            run(ids, keep)
    for options in ({"slots": range(9, 14)}, {"slots": range(-1, 2)}, {"padding_until": 14}):
        with pytest.raises(ValueError, match="outside the texts"):
            run(ids * 0, keep, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_index": (0, 2, 1)}, "count up"),
        ({"kv_index": (0, 0, 1)}, "do not fit"),
        ({"head_size": 2**62}, "do not fit"),
        ({"window": -2}, "negative"),
        ({"positions": "relative"}, "bias row"),
        ({"positions": "disentangled"}, "table of positions"),
        ({"positions": "disentangled", "position_keys": torch.ones(2, 5, 8)}, "table of positions"),
        ({"norms": specs.SublayerNorms(output=norm(WIDTH + 1))}, "norm's weight"),
    ],
)
def test_wrong_attention_is_refused(change, message):
    attention, feed_forward, _ = Model().spec().blocks[0]
    with pytest.raises(ValueError, match=message):
        packed.Stack(specs.StackSpec((specs.BlockSpec(attention._replace(**change), feed_forward),)))
