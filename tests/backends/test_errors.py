"""Bad calls say what was expected and what came."""

import random

import numpy as np
import pytest
import torch

import headwise as hw
from headwise import masks
from headwise.backends.cpu import core

Q, K = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8)


def call(**changes):
    return hw.attention(**{"q": Q, "k": K, "v": K, **changes})


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (lambda: call(q=Q[0, 0]), ValueError, r"at least 3; got q \[3, 8\]"),
        (lambda: call(q=Q[..., :7]), ValueError, "same head size"),
        (lambda: call(q=Q[:, :3]), ValueError, "3 query heads to be a multiple of the 2"),
        (lambda: call(v=K[:, :, :4]), ValueError, r"number of heads and of keys.*\[2, 2, 4, 8\]"),
        (lambda: call(q=torch.randn(3, 4, 3, 8)), ValueError, "equal or 1"),
        (lambda: call(k=K.half()), TypeError, "one dtype.*torch.float16"),
        (lambda: call(q=Q.long(), k=K.long(), v=K.long()), TypeError, "torch.int64"),
        (lambda: call(k=K.to("meta")), ValueError, "device, cpu; got meta"),
        (lambda: call(k=K.to_sparse()), TypeError, "dense"),
        (lambda: call(q=Q.numpy()), TypeError, "ndarray"),
        (lambda: call(v=None), TypeError, "v must be"),
        (lambda: call(mask=torch.ones(3, 5).bool()), TypeError, "allow.*block.*score_bias"),
        (lambda: masks.causal() & torch.ones(3, 5).bool(), TypeError, "allow.*block.*score_bias"),
        (lambda: masks.causal() and masks.lengths(1), TypeError, "& and |"),
        (lambda: masks.allow(torch.tensor([[0.0, 0.0, 1.0]])), TypeError, "booleans"),
        (lambda: masks.block([[0, 1]]), TypeError, "booleans"),
        (lambda: masks.padding(torch.ones(2, 5)), TypeError, "torch.float32"),
        (lambda: masks.lengths([1.5, 2]), TypeError, "integers"),
        (lambda: masks.lengths(None), TypeError, "integers"),
        (lambda: masks.lengths(-1), ValueError, "negative"),
        (lambda: masks.window(-1), ValueError, "negative"),
        (lambda: masks.window(2.5), TypeError, "int or None"),
        (lambda: call(mask=masks.allow(torch.ones(2, 3, 5).bool())), ValueError, r"\[2, 4, 3, 5\].*got \[2, 3, 5\]"),
        (lambda: call(mask=masks.lengths([5, 6])), ValueError, "keys, 5; got 6"),
        (lambda: call(mask=masks.lengths(6)), ValueError, "keys, 5; got 6"),
        (lambda: call(mask=masks.lengths(torch.tensor([-1, 2]))), ValueError, "got -1"),
        (lambda: call(mask=masks.lengths([1, 2, 3])), ValueError, r"shape \[2\]; got \[3\]"),
        (lambda: call(mask=masks.lengths([[1, 2, 3], [1]])), ValueError, "one shape"),
        (lambda: call(mask=masks.lengths(5, [4, 1])), ValueError, "queries, 3; got 4"),
        (lambda: call(mask=masks.lengths(torch.ones(2, device="meta").long())), ValueError, "device"),
        (lambda: call(mask=masks.padding([[1, 1, 2, 0, 0]])), ValueError, "0 to 2"),
        (lambda: call(mask=masks.documents([[0] * 4] * 2)), ValueError, r"\[2, 5\]; got \[2, 4\]"),
        (lambda: call(score_bias=torch.ones(4, 3, 5)), ValueError, "score_bias of shape"),
        (lambda: call(score_bias=torch.ones(3, 5).bool()), TypeError, "masks.allow"),
        (lambda: call(score_bias=torch.ones(3, 5).double()), TypeError, "float64"),
        (lambda: call(alibi=torch.ones(2)), ValueError, r"alibi of shape \[4\]"),
        (lambda: call(sink_logits=torch.ones(4, 1)), ValueError, r"sink_logits of shape \[4\]"),
        (lambda: call(offset=1.0), TypeError, "offset"),
        (lambda: call(offset=2**63), ValueError, "64 bits"),
        (lambda: call(offset=[0, 1, 2]), ValueError, "offset of shape"),
        (lambda: call(scale=float("nan")), ValueError, "finite"),
        (lambda: call(scale=torch.tensor(1.0)), TypeError, "number"),
        (lambda: call(softcap=0), ValueError, "positive"),
        (lambda: call(softcap=1e39), ValueError, "None for no cap"),
        (lambda: call(softcap=1e-50), ValueError, "from 1e-37"),
        (lambda: torch.ones(3, 3).bool() & masks.causal(), TypeError, "masks.allow"),
        (lambda: torch.ones(3, 3).bool() | masks.causal(), TypeError, "masks.allow"),
        (lambda: call(dropout=1.5), ValueError, "from 0 to 1"),
        (lambda: hw.additive_attention(Q, K, K, torch.ones(8)), ValueError, r"\[4, 8\]"),
        (lambda: hw.attention_weights(Q, K, heads=[4]), ValueError, "only 4"),
        (lambda: hw.attention_weights(Q, K, rows=[0.5]), TypeError, "rows"),
        (lambda: hw.use_backend("flash").__enter__(), ValueError, "cpu, sdpa, flex, reference"),
    ],
)
def test_bad_calls(attempt, error, words):
    with pytest.raises(error, match=words):
        attempt()


def test_lists_and_numpy_arrays_serve_as_tensors():
    keep, slopes = torch.rand(2, 5) < 0.7, torch.rand(4)
    expected = call(mask=masks.padding(keep) & masks.lengths(torch.tensor([5, 3])), alibi=slopes, offset=1)
    for form in (torch.Tensor.tolist, torch.Tensor.numpy):
        mask = masks.padding(form(keep)) & masks.lengths(np.array([3, 5], dtype=np.uint8)[::-1])
        assert torch.equal(call(mask=mask, alibi=form(slopes), offset=np.int32(1)), expected)


def random_array(rng, shape, dtype):
    """Usually as asked, and now and then wrong in one way."""
    fault = rng.randrange(120)
    if fault == 0:
        return None
    if fault == 1:
        shape = shape[1:]
    if fault in (2, 3):
        axis = rng.randrange(len(shape))
        shape = (*shape[:axis], rng.choice((0, 1, shape[axis] + 1)), *shape[axis + 1 :])
    dtype = rng.choice((torch.float16, torch.int64, torch.bool)) if fault == 4 else dtype
    if dtype == torch.int64:
        return torch.tensor([-(2**63), -1, 0, 1, 5, 2**63 - 1])[torch.randint(6, shape)]
    return (torch.randn(shape) > 0).to(dtype)


def test_the_bindings_refuse_or_survive_anything(kernels):
    served = refused = 0
    for seed in range(400):
        rng = random.Random(seed)
        b, g, n, k, d = (rng.choice(sizes) for sizes in ((1, 2), (1, 2), (1, 30), (1, 300), (3, 16)))
        h, f, i = 2 * g, torch.float32, torch.int64

        def arrays(*layouts, rng=rng):
            return tuple(layout and random_array(rng, *layout) for layout in layouts)

        rows, keys, pairs, two = ((b, h, n, d), f), ((b, g, k, d), f), (b, h, n, k), ((b, h, n, 2), f)
        extras = [rng.choice((None, layout)) for layout in ((pairs, f), ((h,), f), ((h,), f), ((h, d), f), ((b,), i))]
        operands = arrays(((b, n), i), ((b,), i), ((b, k), torch.bool), ((b, k), i), (pairs, torch.bool))
        numbers = (-(2**63), -1, 0, 3, 2**63 - 1)
        program = [rng.randrange(2), 0, 0]
        for kind in rng.choices(range(2, 9), k=2):
            program += [kind, kind - 4 if kind > 3 else rng.choice(numbers), rng.choice(numbers)]
        if seed % 7 == 0:
            program[rng.randrange(9)] = rng.choice((*numbers, 9))
        task = seed % 4
        outputs = (
            (rows, rng.choice((None, two))),
            (rows, two, rows, rows, keys, keys, extras[0], rows, two),
            (((b, h, n, 3), f), ((b, h, n), i), ((b, h, k), f)),
            ((pairs, torch.bool),),
        )[task]
        settings = rng.choice(numbers), 1.0, rng.choice((0.0, 2.0)), rng.choice((0.0, 0.0, 0.5, 1.0)), seed
        try:
            core.native.run(task, arrays(rows, keys, keys, *extras), program, operands, *settings, arrays(*outputs))
            served += 1
        except ValueError:
            refused += 1
    assert served > 200 and refused > 50


def test_calls_that_skip_the_python_checks_are_refused_alike():
    """With four axes and no option, the core alone stands between a bad call and a wrong answer."""
    k = K.repeat(1, 2, 1, 1)
    for changes in (
        {"mask": masks.padding(torch.ones(2, 1).bool())},
        {"mask": masks.padding(torch.ones(3, 5).bool())},
        {"mask": masks.padding(torch.ones(2, 5, device="meta").bool())},
        {"mask": masks.padding(torch.full((2, 5), 256))},
        {"mask": masks.padding(torch.full((2, 5), -1))},
        {"mask": masks.padding(torch.ones(5).long())},
        {"mask": masks.padding(torch.ones(2, 5, 5).long())},
        {"mask": masks.documents(torch.ones(2, 1).long())},
        {"mask": masks.lengths(torch.tensor([5, 6]))},
        {"mask": masks.lengths(torch.tensor([5, 5, 5]))},
        {"mask": masks.lengths(torch.tensor([5, 5]), torch.tensor([3, 4]))},
        {"mask": masks.causal() | masks.lengths(torch.tensor([-1, 5]))},
        {"mask": masks.allow(torch.ones(2, 2, 3, 5).bool())},
        {"score_bias": torch.ones(2, 4, 3, 4)},
        {"score_bias": torch.ones(2, 4, 3, 5).double()},
        {"score_bias": torch.ones(2, 4, 3, 5).long()},
        {"offset": True},
    ):
        with pytest.raises((ValueError, TypeError), match=r"padding|documents|lengths|allow|score_bias|offset"):
            hw.attention(Q, k, k, **changes)


@pytest.mark.parametrize(
    "make",
    [
        lambda: "text",
        lambda: np.ones((2, 2, 5, 8), np.float32),
        lambda: K.to("meta"),
        lambda: K.to_sparse(),
        lambda: K.to_mkldnn(),
        lambda: K.cfloat(),
        lambda: K[None],
        lambda: torch._efficientzerotensor(K.shape),
        lambda: torch.nested.as_nested_tensor(list(K)),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_bindings_refuse_what_they_cannot_read(needs_core, make):
    with pytest.raises((ValueError, RuntimeError, BufferError)):
        core.native.run(0, (Q, make(), K, *[None] * 5), [], (), 0, 1.0, 0.0, 0.0, 0, (torch.empty_like(Q), None))


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("softcap", [None, 1.0])
def test_a_view_of_freed_storage_is_refused(needs_core, place, softcap):
    whole = torch.zeros(2, *K.shape)
    k = whole[place]
    whole.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"memory|allocated|storage"):
        call(k=k, softcap=softcap)
