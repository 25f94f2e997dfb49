"""One packed attention layer, against a float64 formula."""

from dataclasses import dataclass, replace

import pytest
import torch

from headwise import masks
from headwise.backends.cpu import core, packed, program, specs
from tests.backends.test_packed_stack import linear, norm, normed, through
from tests.formula import attention_of

pytestmark = pytest.mark.usefixtures("kernels")

WIDTH = 22


@dataclass
class Case:
    samples: int = 2
    queries: int = 5
    keys: int | None = None  # for another key and value
    held: int | None = None  # in a cache
    kv_index: tuple = (0, 0, 1, 1)
    size: int = 6
    value_size: int = 6
    turned: int = 0
    interleaved: bool = False
    is_modern: bool = False  # norms, a gate, a soft-cap and slopes
    is_additive: bool = False
    is_masked: bool = False
    batch_first: bool = True
    dtype: torch.dtype = torch.float32

    def __post_init__(self):
        self.heads, self.kv_heads = len(self.kv_index), len(set(self.kv_index))


MODERN = Case(turned=4, is_modern=True, is_masked=True, value_size=9)
CASES = {
    "plain": Case(),
    "one token": Case(samples=1, queries=1),
    "modern": MODERN,
    "uneven": replace(MODERN, kv_index=(0, 1, 1, 1, 2), interleaved=True, turned=6),
    "additive": Case(is_additive=True, keys=3, kv_index=(0, 0, 1)),
    "length first": replace(MODERN, batch_first=False, samples=3, keys=7),
    "a step": replace(MODERN, queries=1, held=70, size=16),
    "a fixed cache": replace(MODERN, held=9, keys=0),
    "16 bits": replace(MODERN, held=3, dtype=torch.bfloat16),
    "many rows": replace(MODERN, samples=3, queries=70, held=0, size=40, turned=36),
}


def turn(heads, angles, interleaved):
    """As complex numbers."""
    half, turned = angles.shape[-1], heads.clone()
    real, imaginary = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    pairs = torch.complex(heads[..., real], heads[..., imaginary]) * torch.exp(1j * angles[:, None].double())
    turned[..., real], turned[..., imaginary] = pairs.real, pairs.imag
    return turned


def build(case):
    """The spec, a call, and the output and the cache that it should leave."""
    is_joined, new = case.keys is None, case.queries if case.keys is None else case.keys
    widths = (WIDTH,) * 3 if is_joined else (WIDTH, 7, 17)
    units, keys = case.heads * case.value_size, new + (case.held or 0)
    outputs = case.heads * case.size, case.kv_heads * case.size, case.kv_heads * case.value_size, 13, units
    weights = list(map(linear, outputs, (*widths, units, WIDTH)))
    parts = [packed.Matrix(weight).part(bias) for weight, bias in weights]
    *projections, gate = map(packed.Projection, parts)
    qkv = packed.Projection(*parts[:3]) if is_joined else None
    spec = specs.LayerSpec(*projections, qkv, None, case.size, case.value_size, case.kv_index, 0.4)
    spec = spec._replace(interleaved=case.interleaved, batch_first=case.batch_first)
    if case.is_modern:
        norms = {"query_norm": norm(case.size, "rms"), "key_norm": norm(case.size)}
        spec = spec._replace(gate=gate, softcap=3.0, alibi=torch.rand(case.heads), **norms)
    if case.is_additive:
        spec = spec._replace(scale=1.0, score_weight=torch.randn(case.heads, case.size))

    lengths = case.queries, new, new
    tokens = [torch.randn(case.samples, *shape).to(case.dtype) for shape in zip(lengths, widths, strict=True)]
    tokens = tokens[:1] * 3 if is_joined else tokens
    q, k, v = (
        through(x.double(), each).unflatten(2, (-1, size)).transpose(1, 2)
        for x, each, size in zip(tokens, weights, (case.size, case.size, case.value_size), strict=False)
    )
    q, k, angles = normed(q, spec.query_norm), normed(k, spec.key_norm), [None, None]
    if case.turned:
        tables = (
            torch.randn(case.samples, case.queries + 2, case.turned // 2),
            torch.randn(1, new + 2, case.turned // 2),
        )
        q, k = (turn(heads, table[:, 2:], case.interleaved) for heads, table in zip((q, k), tables, strict=True))
        angles = [specs.Angles(table.cos().repeat(1, 1, 2), table.sin().repeat(1, 1, 2), 2) for table in tables]
    cache = None
    if case.held is not None:
        arrays = [torch.randn(*x.shape[:2], keys + 3, x.shape[3]).to(case.dtype)[:, :, :keys] for x in (k, v)]
        k, v = (torch.cat([old[:, :, : case.held], x], 2) for old, x in zip(arrays, (k, v), strict=True))
        cache = specs.DenseCache(*arrays, new > 0)

    words, operands, visible, bias, offsets = [], [], None, None, None
    if case.is_masked:
        shape, offsets = (case.samples, case.heads, case.queries, keys), torch.randint(keys, (case.samples,))
        flags, bias = torch.rand(shape) < 0.8, torch.randn(1, *shape[1:])
        program.encode(masks.allow(flags) & masks.causal(), words, operands)
        visible = flags & (torch.arange(keys) <= torch.arange(case.queries)[:, None] + offsets.view(-1, 1, 1, 1))
    w = None if spec.score_weight is None else spec.score_weight.double()
    scoring = {"scale": spec.scale, "softcap": spec.softcap or None, "alibi": spec.alibi, "w": w}
    index = list(case.kv_index)
    heads = attention_of(q, k[:, index], v[:, index], visible, offset=offsets, score_bias=bias, **scoring)
    heads = heads.transpose(1, 2).flatten(2) * (through(tokens[0].double(), weights[4]).sigmoid() if spec.gate else 1)
    expected = through(heads, weights[3])

    given = [tokens[0], None, None] if is_joined or not new else tokens
    if not case.batch_first:
        expected, *given = (x.transpose(0, 1) for x in (expected, *given))
    out = torch.empty(expected.shape, dtype=case.dtype)
    call = specs.LayerCall(out, *given, tuple(words), tuple(operands), bias, 0, offsets, *angles, cache)
    return spec, call, (expected, k, v)


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_formulas_output_and_fills_the_cache(name, threads):
    threads(2)
    spec, call, expected = build(CASES[name])
    core.native.Layer(spec).run(call)
    allowed = 2e-5 if call.out.dtype == torch.float32 else 0.03
    for found, exact in zip((call.out, *(call.cache or ())[:2]), expected, strict=False):
        torch.testing.assert_close(found.double(), exact, atol=allowed, rtol=allowed)


def test_parts_that_do_not_fit_are_refused():
    spec = build(MODERN)[0]
    for wrong in (
        {"kv_index": ()},
        {"kv_index": (0, 0, 2, 2)},
        {"kv_index": (0, 0, 0, 0)},
        {"head_size": 0},
        {"value_size": 2**62},
        {"qkv": spec.query},
        {"gate": spec.key},
        {"output": spec.query},
        {"softcap": -1.0},
        {"alibi": torch.ones(3)},
        {"score_weight": torch.ones(4, 5)},
        {"key_norm": norm(5)},
    ):
        with pytest.raises(ValueError):
            core.native.Layer(spec._replace(**wrong))


def test_arrays_that_do_not_fit_are_refused():
    spec, call, _ = build(replace(CASES["uneven"], held=2))
    layer, angles, cache = core.native.Layer(spec), call.query_angles, call.cache
    for wrong in (
        {"query": call.query[..., 1:]},
        {"query": call.query[0]},
        {"query": call.query[:, :0], "out": call.out[:, :0]},
        {"out": call.out[:1]},
        {"out": call.out.long()},
        {"key": call.query[:1]},
        {"value": call.query[:, 1:]},
        {"score_bias": call.score_bias[:, 1:]},
        {"mask_operands": (call.mask_operands[0][:, :4],)},
        {"offsets": torch.zeros(3, dtype=torch.int64)},
        {"query_angles": angles._replace(first=3)},
        {"query_angles": angles._replace(first=-1)},
        {"key_angles": angles._replace(sin=angles.sin[:, 1:])},
        {"key_angles": specs.Angles(*torch.ones(2, 1, 9, 8), 0)},
        {"cache": cache._replace(keys=cache.keys[:1])},
        {"cache": cache._replace(values=cache.values[:, :, 1:])},
        {"cache": specs.DenseCache(cache.keys[:, :, :4], cache.values[:, :, :4], True)},
        {"cache": specs.DenseCache(cache.keys[:, :, :0], cache.values[:, :, :0], False)},
        {"cache": cache._replace(grows=False), "key": call.query},
    ):
        with pytest.raises(ValueError):
            layer.run(call._replace(**wrong))
