"""The corners that every backend must get right."""

import math

import pytest
import torch

import headwise as hw
from headwise import masks
from tests import formula
from tests.cases import Case, check_gradients, check_output, gradients, random_case

NAN, INF = math.nan, math.inf
LOWEST = torch.finfo(torch.float32).min
# One query takes the decode path, in one chunk or several; eight take the short one; the others take tiles.
SIZES = pytest.mark.parametrize(("queries", "keys"), [(1, 9), (1, 700), (8, 8), (37, 37), (70, 300)])


def tensors(queries, keys, batch=2, heads=4, kv_heads=2, width=16, dtype=torch.float32):
    shapes = (batch, heads, queries, width), (batch, kv_heads, keys, width), (batch, kv_heads, keys, width)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def with_gradients(q, k, v, mask=None, **options):
    inputs = {"q": q, "k": k, "v": v}
    found = gradients(hw.attention, inputs, torch.ones(*q.shape[:3], v.shape[3]), mask=mask, **options)
    return [hw.attention(q, k, v, mask, **options), *found.values()]


@SIZES
@pytest.mark.parametrize("sinks", [None, [0.0, 1.0, 2.0, 3.0]])
def test_a_query_that_sees_nothing_gives_zeros(backend, queries, keys, sinks):
    q, k, v = tensors(queries, keys)
    second_hidden = torch.tensor([0.0, -INF]).reshape(2, 1, 1, 1)
    for options in ({"mask": masks.lengths([keys, 0])}, {"score_bias": second_hidden}):
        for result in with_gradients(q, k, v, sink_logits=sinks, **options):
            assert result[0].isfinite().all() and result[0].any()
            assert torch.equal(result[1], torch.zeros_like(result[1]))
        assert not hw.attention_weights(q, k, sink_logits=sinks, **options)[1].any()


@SIZES
def test_the_lowest_float_is_a_bias_and_not_a_mask(backend, queries, keys):
    q, k, v = tensors(queries, keys, kv_heads=4)
    output, _, _, d_v = with_gradients(q, k, v, score_bias=torch.full((queries, keys), LOWEST))
    torch.testing.assert_close(output, v.mean(2, keepdim=True).expand_as(output))
    torch.testing.assert_close(d_v, torch.full_like(d_v, queries / keys))


@SIZES
@pytest.mark.parametrize("size", [1e-30, 1e15])
def test_extreme_logits(backend, queries, keys, size):
    q, k, v = tensors(queries, keys)
    q, k = q * size, k * size
    exact = formula.attention_of(q.double(), k.double(), v.double())
    output, *found = with_gradients(q, k, v)
    torch.testing.assert_close(output, exact.float())
    assert all(gradient.isfinite().all() for gradient in found)


@SIZES
def test_scores_that_only_the_scale_keeps_finite(backend, queries, keys):
    q, k, v = (t.fill_(3e18) for t in tensors(queries, keys, width=64))
    torch.testing.assert_close(hw.attention(q, k, v), q, atol=0, rtol=1e-5)
    torch.testing.assert_close(hw.attention(q.bfloat16(), k.bfloat16(), v.bfloat16()), q.bfloat16())


@SIZES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_nan_that_is_seen_reaches_the_output(backend, queries, keys, dtype):
    for poisoned in ("q", "k", "v", "score_bias", "alibi", "sink_logits"):
        inputs = dict(zip("qkv", tensors(queries, keys, dtype=dtype), strict=True))
        inputs |= {"score_bias": torch.zeros(2, 4, queries, keys), "alibi": torch.ones(4), "sink_logits": torch.ones(4)}
        inputs["score_bias"][..., 0] = -1e4  # however small its weight
        inputs[poisoned].view(-1)[0] = NAN
        for softcap in (None, 1e6):
            output = hw.attention(**inputs, softcap=softcap)
            assert output[0, 0, 0, 0].isnan(), poisoned
            assert output[:, 2:].isfinite().all(), poisoned


@SIZES
@pytest.mark.parametrize("garbage", [NAN, INF])
def test_padded_keys_may_hold_anything(backend, queries, keys, garbage):
    check_padding_is_ignored(queries, keys, garbage)


@SIZES
def test_padded_keys_may_hold_anything_where_pytorch_stands_in_for_the_core(queries, keys):
    with hw.use_backend("sdpa"):
        check_padding_is_ignored(queries, keys, NAN)


def check_padding_is_ignored(queries, keys, garbage):
    q, k, v = tensors(queries, keys)
    key = torch.arange(keys)
    holes = (key % 3 != 1).expand(2, keys)
    for keep, mask in (
        (holes, masks.padding(holes) & masks.causal()),
        (key >= torch.tensor([[3], [keys]]), masks.padding(key >= torch.tensor([[3], [keys]]))),
        (key < torch.tensor([[5], [0]]), masks.window(40, None) & masks.lengths([5, 0])),
    ):
        dirty = [t.masked_fill(~keep[:, None, :, None], garbage) for t in (k, v)]
        for found, clean in zip(with_gradients(q, *dirty, mask), with_gradients(q, k, v, mask), strict=True):
            assert torch.equal(found, clean)


def test_padded_queries_may_hold_anything(backend):
    q, k, v = tensors(37, 37)
    mask = masks.lengths([37, 20], [37, 20])
    dirty = [t.clone() for t in (q, k, v)]
    for tensor in dirty:
        tensor[1, :, 20:] = NAN
    for found, clean in zip(with_gradients(*dirty, mask), with_gradients(q, k, v, mask), strict=True):
        assert torch.equal(found, clean)


@pytest.mark.parametrize("queries", [1, 9])
def test_long_rows_stay_accurate(backend, queries):
    q, k, v = tensors(queries, 131072, batch=1, heads=1, kv_heads=1, width=8)
    check_output(Case(q / 100, k, v / 100 + 1.1, None, None, {}))
    rising = {"score_bias": torch.linspace(0, 9, 131072)[None]}  # the peak moves in every block
    check_output(Case(q, k, v, None, None, rising))
    # Equal terms round the same way at each step. The bound is absolute, as PyTorch's own error depends on its BLAS.
    if backend != "reference":
        assert (hw.attention(q * 0, k, v * 0 + 1.1) - 1.1).abs().max() < 2e-6


@pytest.mark.parametrize("keys", [2048, 2049, 4096, 4097])  # where a run of blocks ends, on each instruction set
@pytest.mark.parametrize("hidden", [0, 1, 200])
def test_a_row_ends_well_wherever_its_last_seen_key_lies(kernels, keys, hidden):
    visible = (torch.arange(keys) < keys - hidden).reshape(1, 1, 1, keys)
    q, k, v = tensors(20, keys, batch=1, heads=1, kv_heads=1)
    case = Case(q, k, v, masks.allow(visible), visible, {})
    check_output(case)
    # A dense mask does not tell ahead which block is the last, and lengths do.
    assert torch.equal(case.ours(), hw.attention(q, k, v, masks.lengths(keys - hidden)))


@SIZES
def test_values_may_be_as_large_as_the_largest_float_over_the_keys(backend, queries, keys):
    q, k, v = tensors(queries, keys)
    size = -LOWEST / keys * 0.999
    output = hw.attention(q * 0, k, v.fill_(size))
    torch.testing.assert_close(output, torch.full_like(output, size), atol=0, rtol=1e-5)


def test_the_reference_takes_values_of_any_size():
    q, k, v = tensors(3, 300)
    with hw.use_backend("reference"):
        torch.testing.assert_close(hw.attention(q, k, v.fill_(1e38)), q.fill_(1e38), atol=0, rtol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_gradients_that_cancel_along_long_rows_keep_the_bare_bound(kernels, seed):
    """Far keys and values that share a mean make each term large, and leave the sum small."""
    torch.manual_seed(seed)
    q, k, v = tensors(5, 3000, batch=1)
    options = {"offset": 6000, "alibi": torch.rand(4) / 3000, "score_bias": torch.randn(1, 4, 5, 1)}
    case = Case(q, k, v + 3, None, None, options | ({"sink_logits": torch.randn(4) + 5} if seed % 2 else {}))
    upstream = torch.randn_like(q)
    exact, plain = (gradients(case.formula, inputs, upstream) for inputs in (case.as_float64(), case.floats()))
    for name, found in gradients(case.ours, case.floats(), upstream).items():
        allowed = formula.allowed_error(exact[name], plain[name], times=4, slack=case.slack(torch.float32))
        formula.assert_within(found, exact[name], allowed, name)


def test_gradients_over_many_queries_stay_accurate(backend):
    q, k, v = tensors(20000, 5, batch=1, heads=2, kv_heads=1, width=8)
    check_gradients(Case(q, k, v, None, None, {}))


@pytest.mark.parametrize("axis", ["batch", "heads", "queries", "keys", "width", "value_width"])
def test_empty_axes(backend, axis):
    n = {"batch": 2, "heads": 2, "queries": 3, "keys": 4, "width": 8, "value_width": 5, axis: 0}
    q = torch.randn(n["batch"], n["heads"], n["queries"], n["width"])
    k = torch.randn(n["batch"], n["heads"], n["keys"], n["width"])
    v = torch.randn(n["batch"], n["heads"], n["keys"], n["value_width"])
    everything = masks.documents(torch.zeros(n["batch"], n["keys"]).long()) | masks.lengths([n["keys"]] * n["batch"])
    for mask in (None, everything):
        output, *found = with_gradients(q, k, v, mask)
        torch.testing.assert_close(output, formula.attention_of(q, k, v))
        assert [gradient.shape for gradient in found] == [q.shape, k.shape, v.shape]
        assert hw.attention_weights(q, k, mask).shape == (*q.shape[:3], n["keys"])
        stats = hw.attention_stats(q, k, mask)
        assert stats.top_key.shape == q.shape[:3] and stats.key_totals.shape == k.shape[:3]


@SIZES
@pytest.mark.parametrize("far", [2**32 + 1, 2**62, 2**63 - 1])
def test_offsets_are_64_bit(backend, queries, keys, far):
    q, k, v = tensors(queries, keys)
    everything = hw.attention(q, k, v)
    for form in (int, lambda offset: torch.tensor([offset, offset])):
        torch.testing.assert_close(hw.attention(q, k, v, masks.causal(), offset=form(far)), everything)
        torch.testing.assert_close(hw.attention(q, k, v, masks.window(3, None), offset=form(-far)), everything)
        assert not hw.attention(q, k, v, masks.causal(), offset=form(-far)).any()
        assert not hw.attention(q, k, v, masks.window(5, 5) | masks.documents([[0] * keys]), offset=form(far)).any()
        assert hw.attention(q, k, v, offset=form(far), alibi=[1.0] * 4).isfinite().all()


@pytest.mark.slow
def test_a_dense_mask_of_more_than_2_to_the_31_elements(needs_core):
    length = 46_400
    q, k, v = tensors(length, length, batch=1, heads=1, kv_heads=1, width=8)
    chosen = torch.randperm(length)
    allowed = torch.zeros(length, length, dtype=torch.bool)
    allowed[torch.arange(length), chosen] = True
    output, _, _, d_v = with_gradients(q, k, v, masks.allow(allowed))
    assert torch.equal(output, v[:, :, chosen])
    assert torch.equal(d_v, torch.ones_like(v))
    assert torch.equal(hw.attention_stats(q, k, masks.allow(allowed)).top_key[0, 0], chosen)


def test_one_new_query_sees_the_whole_cache(backend):
    q, k, v = tensors(1, 4, kv_heads=4)
    torch.testing.assert_close(hw.attention(q, k, v, masks.causal()), formula.attention_of(q, k, v))
    torch.testing.assert_close(hw.attention(q, k, v, masks.causal(), offset=0), v[:, :, :1])


def test_leading_tokens_plus_a_window_work_from_the_first_step(backend):
    q, k, v = tensors(300, 300)
    mask = masks.causal() & (masks.window(20) | masks.lengths(4))
    i, j = torch.arange(300)[:, None], torch.arange(300)
    exact = formula.attention_of(q, k, v, (j <= i) & ((i - j <= 20) | (j < 4)))
    torch.testing.assert_close(hw.attention(q, k, v, mask), exact)
    for n in (1, 3, 300):
        torch.testing.assert_close(
            hw.attention(q[:, :, n - 1 : n], k[:, :, :n], v[:, :, :n], mask), exact[:, :, n - 1 : n]
        )


def test_decoding_in_a_window_ignores_where_the_other_samples_stand(kernels):
    q, k, v = tensors(1, 3000)
    offsets, mask = torch.tensor([2900, 700]), masks.window(300)
    behind = offsets.reshape(2, 1, 1, 1) - torch.arange(3000)
    case = Case(q, k, v, mask, (behind >= 0) & (behind <= 300), {"offset": offsets})
    check_output(case)
    for sample, together in enumerate(case.ours()):
        assert torch.equal(hw.attention(q[sample], k[sample], v[sample], mask, offset=int(offsets[sample])), together)


def test_any_number_of_leading_axes(backend):
    q, k, v = torch.randn(2, 3, 4, 9, 8), torch.randn(2, 1, 2, 7, 8), torch.randn(1, 3, 2, 7, 5)
    bias, allowed = torch.randn(1, 3, 4, 1, 7), torch.rand(2, 1, 1, 9, 7) < 0.7
    counts, offsets = [7, 3], [0, -1]
    output = hw.attention(
        q, k, v, masks.causal() & masks.lengths(counts) & masks.allow(allowed), score_bias=bias, offset=offsets
    )
    for b in range(2):
        for x in range(3):
            mask = masks.causal() & masks.lengths(counts[b]) & masks.allow(allowed[b, 0])
            alone = hw.attention(q[b, x], k[b, 0], v[0, x], mask, score_bias=bias[0, x], offset=offsets[b])
            torch.testing.assert_close(output[b, x], alone)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_read_and_rounded_exactly(kernels, dtype):
    every_value = torch.arange(-(2**15), 2**15).short().view(dtype).reshape(1, 1, 1, -1)
    zeros = torch.zeros(1, 1, 2, 1, dtype=dtype)
    exactly = {"atol": 0, "rtol": 0, "equal_nan": True}
    torch.testing.assert_close(hw.attention(zeros[:, :, :1], zeros[:, :, :1], every_value), every_value, **exactly)
    neighbours = torch.cat([every_value, every_value.roll(1, 3)], 2)  # each mean is a tie
    expected = (neighbours.float().sum(2, keepdim=True) / 2).to(dtype)
    torch.testing.assert_close(hw.attention(zeros[:, :, :1], zeros, neighbours), expected, **exactly)


@pytest.mark.parametrize(("queries", "keys"), [(1, 3000), (7, 7), (200, 200), (700, 300)])
def test_bits_depend_on_neither_threads_nor_other_samples(kernels, threads, queries, keys):
    q, k, v = tensors(queries, keys, batch=3, heads=2, kv_heads=1)
    counts = [keys, keys // 2, 5]
    threads(1)
    together = hw.attention(q, k, v, masks.causal() & masks.lengths(counts))
    for count in (2, 3, 7):
        threads(count)
        assert torch.equal(hw.attention(q, k, v, masks.causal() & masks.lengths(counts)), together)
        assert torch.equal(hw.attention(q[1], k[1], v[1], masks.causal() & masks.lengths(counts[1])), together[1])


@pytest.mark.parametrize("count", [2, 5])
def test_gradients_repeat_when_threads_share_one_head_and_one_bias(kernels, threads, count):
    threads(count)
    q, k, v = tensors(300, 200, batch=1, heads=2, kv_heads=1)
    for bias_shape in ((1, 1, 1, 200), (300, 200), (1, 2, 300, 200)):
        case = Case(q, k, v, None, None, {"score_bias": torch.randn(bias_shape)})
        check_gradients(case)
        first, second = (gradients(case.ours, case.floats(), q) for _ in range(2))
        assert all(torch.equal(first[name], second[name]) for name in first)


def test_a_pending_negation_is_honoured(backend):
    case = random_case(3, dtypes=(torch.float32,))
    torch.testing.assert_close(case.ours(v=torch._neg_view(case.v)), -case.ours())
    q, k, v = tensors(3, 5)
    counts = torch.tensor([2, 4])
    found = hw.attention(q, k, v, masks.lengths(torch._neg_view(-counts)))
    assert torch.equal(found, hw.attention(q, k, v, masks.lengths(counts)))
