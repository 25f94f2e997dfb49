"""Seeded random attention calls. Each mask comes with booleans that were built without headwise."""

import math
import random
from dataclasses import dataclass

import torch

import headwise as hw
from headwise import masks
from tests import formula

LENGTHS = (1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 24, 25, 33, 49, 64, 65, 97, 129, 257)
HEAD_SIZES = (1, 3, 8, 12, 16, 20, 32, 40, 64, 80, 128)
DTYPES = (torch.float32, torch.float32, torch.bfloat16, torch.float16)


@dataclass
class Case:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: masks.Mask | None
    visible: torch.Tensor | None
    options: dict  # keywords of `attention`, or with "w" those of `additive_attention`

    def __str__(self):
        options = {name: getattr(value, "shape", value) for name, value in self.options.items()}
        return f"{self.q.dtype} q {list(self.q.shape)} v {list(self.v.shape)} {self.mask} {options}"

    def floats(self):
        named = {"q": self.q, "k": self.k, "v": self.v, **self.options}
        return {name: t for name, t in named.items() if isinstance(t, torch.Tensor) and t.is_floating_point()}

    def ours(self, **changes):
        arguments = {**self.options, **self.floats(), **changes}
        return (hw.additive_attention if "w" in arguments else hw.attention)(mask=self.mask, **arguments)

    def formula(self, **changes):
        return formula.attention_of(visible=self.visible, **{**self.options, **self.floats(), **changes})

    def as_float64(self):
        return self.as_dtype(torch.float64)

    def score_options(self):
        """What `formula.scores_of` takes, in float64."""
        named = {**self.options, **self.as_float64(), "visible": self.visible}
        return {name: value for name, value in named.items() if name not in ("v", "sink_logits")}

    def top_score(self):
        return formula.largest(formula.scores_of(**self.score_options()))

    def slack(self, dtype):
        return 2 * torch.finfo(dtype).eps * formula.largest(self.v) * (1 + self.top_score())

    def as_dtype(self, dtype):
        return {name: t.to(dtype) for name, t in self.floats().items()}

    def precisions(self):
        return {self.q.dtype, torch.float32}


def allowed_error(case, exact, bounds, rounds_inside):
    """`bounds` holds the rules' bound for each of `case.precisions()`.

    In half precision that bound can be wider than the values. So the answer must also be within twice float32's bound
    and one rounding; or from a kernel that `rounds_inside`, as PyTorch's and MLX's do, within a quarter of the values.
    """
    dtype, size, noise = case.q.dtype, formula.largest(exact), 2 * bounds[torch.float32]
    if rounds_inside and size <= noise:  # the answer is zero
        return bounds[dtype]
    eps, smallest = torch.finfo(dtype).eps, torch.finfo(dtype).smallest_normal
    return min(bounds[dtype], noise + (1 / 4 if rounds_inside else eps) * size + eps * smallest)


def check_output(case, output=None, rounds_inside=False):
    output = case.ours() if output is None else output
    assert output.dtype == case.q.dtype
    exact = case.formula(**case.as_float64())
    bounds = {
        dtype: formula.allowed_error(exact, case.formula(**case.as_dtype(dtype)), times=2, slack=case.slack(dtype))
        for dtype in case.precisions()
    }
    formula.assert_within(output, exact, allowed_error(case, exact, bounds, rounds_inside), str(case))


def gradients(function, inputs, upstream, **options):
    leaves = {name: t.detach().requires_grad_() for name, t in inputs.items()}
    output = function(**leaves, **options)
    found = torch.autograd.grad(output, list(leaves.values()), upstream.to(output.dtype), materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def check_gradients(case, ours=None, kept=None, rounds_inside=False):
    """`kept` is the float64 dropout factor that `ours` is expected to apply to each weight."""
    shape = (*case.q.shape[:3], case.v.shape[3])
    upstream = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(case.q.dtype)

    def of_formula(dtype):
        return gradients(case.formula, case.as_dtype(dtype), upstream, kept=1 if kept is None else kept.to(dtype))

    exact, plain = (
        of_formula(torch.float64),
        {dtype: (of_formula(dtype), case.slack(dtype)) for dtype in case.precisions()},
    )
    for name, found in gradients(ours or case.ours, case.floats(), upstream).items():
        bounds = {}
        for dtype, (theirs, slack) in plain.items():
            # One number that sums thousands of terms can come out of plain PyTorch exact by luck.
            slack += 4 * torch.finfo(dtype).eps * formula.largest(exact[name])
            if name in ("alibi", "sink_logits", "w", "score_bias"):
                slack *= math.sqrt(max(1, math.prod(shape[:3]) / max(1, found.numel()))) * (8 if name == "alibi" else 1)
            bounds[dtype] = formula.allowed_error(exact[name], theirs[name], times=4, slack=slack)
        allowed = allowed_error(case, exact[name], bounds, rounds_inside)
        formula.assert_within(found, exact[name], allowed, f"d{name} of {case}")


def check_second_derivative(case, ours=None, names=("q",)):
    """A gradient of a gradient, where q is passed as each of `names`. The slack grows with the values."""

    def derivatives(function, inputs):
        x = inputs["q"].detach().requires_grad_()
        (first,) = torch.autograd.grad(
            function(**inputs | dict.fromkeys(names, x)).square().sum(), x, create_graph=True
        )
        return first, *torch.autograd.grad(first.square().sum(), x)

    runs = (ours or case.ours, case.floats()), (case.formula, case.floats()), (case.formula, case.as_float64())
    rounding = 2 * torch.finfo(case.q.dtype).eps * (1 + case.top_score())
    for found, plain, exact in zip(*(derivatives(*run) for run in runs), strict=True):
        slack = case.slack(case.q.dtype) + rounding * formula.largest(exact)
        formula.assert_within(found, exact, formula.allowed_error(exact, plain, times=4, slack=slack), str(case))


def random_case(
    seed, *, dtypes=DTYPES, lengths=LENGTHS, key_lengths=None, head_sizes=HEAD_SIZES, additive=False, extras=0.25
):
    """`extras` is the chance of each option that changes the scores."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice(dtypes)
    batch, kv_heads, group = rng.choice((1, 2, 3)), rng.choice((1, 2)), rng.choice((1, 1, 2, 3))
    heads, queries, head_dim = kv_heads * group, rng.choice(lengths), rng.choice(head_sizes)
    keys = queries if rng.random() < 0.4 and not key_lengths else rng.choice(key_lengths or lengths)
    value_dim = head_dim if rng.random() < 0.6 else rng.choice(head_sizes)
    spread = rng.choice((1, 1, 1, 1, 1e-3, 5) if dtype != torch.float32 else (1, 1, 1, 1, 1e-3, 5, 100))
    q = random_tensor(rng, (batch, heads, queries, head_dim), dtype, spread)
    k = random_tensor(rng, (batch, kv_heads, keys, head_dim), dtype, spread)
    v = random_tensor(rng, (batch, kv_heads, keys, value_dim), dtype)

    options = {}
    if rng.random() < 0.3:
        offsets = [rng.randint(-queries, keys) for _ in range(batch)]
        options["offset"] = rng.choice((0, offsets[0], torch.tensor(offsets)))
    if additive:
        options["w"] = torch.randn(heads, head_dim).to(dtype)
    else:
        draws = {
            "scale": lambda: rng.choice((0.3, 1.0, -0.2)),
            "softcap": lambda: rng.choice((0.5, 30.0)),
            "score_bias": lambda: random_bias(rng, (batch, heads, queries, keys), dtype),
            "alibi": lambda: (torch.rand(heads) / 4).to(dtype),
            "sink_logits": lambda: torch.randn(heads).to(dtype),
        }
        options |= {name: draw() for name, draw in draws.items() if rng.random() < extras}
    if rng.random() < 0.15:
        return Case(q, k, v, None, None, options)
    position = formula.positions(q, k, options.get("offset")).expand(batch, 1, queries, 1)
    return Case(q, k, v, *random_mask(rng, heads, keys, position, depth=rng.choice((0, 0, 1, 2))), options)


def random_tensor(rng, shape, dtype, spread=1):
    def fresh(*sizes):
        return (torch.randn(sizes) * spread).to(dtype)

    batch, heads, length, width = shape
    layouts = (
        lambda: fresh(*shape),
        lambda: fresh(*shape),
        lambda: fresh(batch, length, 3, heads, width)[:, :, 1].transpose(1, 2),
        lambda: fresh(batch, heads, width, length).transpose(2, 3),
        lambda: fresh(batch, heads, length + 1, 2 * width + 1)[:, :, 1:, 1::2],
        lambda: fresh(1, heads, length, width).expand(shape),
    )
    return rng.choice(layouts)()


def random_score_shape(rng, full):
    return full[2:] if rng.random() < 0.3 else tuple(size if rng.random() < 0.6 else 1 for size in full)


def random_bias(rng, full, dtype):
    bias = torch.randn(random_score_shape(rng, full)).to(dtype)
    if rng.random() < 0.3:
        bias[torch.rand(bias.shape) < 0.4] = -math.inf
    return bias.mT.contiguous().mT if rng.random() < 0.3 else bias


def random_mask(rng, heads, keys, position, depth):
    """A mask and its booleans, for queries at `position` [B, 1, Q, 1]."""
    if depth:
        left, left_visible = random_mask(rng, heads, keys, position, depth - 1)
        right, right_visible = random_mask(rng, heads, keys, position, rng.randrange(depth))
        if rng.random() < 0.6:
            return left & right, left_visible & right_visible
        return left | right, left_visible | right_visible
    batch, _, queries, _ = position.shape
    key = torch.arange(keys)
    kind = rng.choice(("causal", "window", "length", "lengths", "per query", "rows", "padding", "documents", "dense"))
    if kind == "causal":
        return masks.causal(), key <= position
    if kind == "window":
        before, after = rng.choice((None, 0, 1, 7, 40)), rng.choice((None, 0, 0, 3, 70))
        first = position - (math.inf if before is None else before)
        last = position + (math.inf if after is None else after)
        return masks.window(before, after), (first <= key) & (key <= last)
    if kind == "length":
        count = rng.randint(0, keys)
        return masks.lengths(count), (key < count).reshape(1, 1, 1, keys)
    if kind == "per query":
        counts = torch.randint(keys + 1, (batch, queries))
        return masks.lengths(counts), key < counts.reshape(batch, 1, queries, 1)
    if kind in ("lengths", "rows"):
        counts, rows = torch.randint(keys + 1, (batch,)), torch.randint(queries + 1, (batch,))
        visible = key < counts.reshape(batch, 1, 1, 1)
        if kind == "lengths":
            return masks.lengths(rng.choice((counts, counts.int(), counts.tolist()))), visible
        return masks.lengths(counts, rows), visible & (torch.arange(queries)[:, None] < rows.reshape(batch, 1, 1, 1))
    if kind == "padding":
        edge = torch.randint(keys + 1, (batch, 1))
        keep = rng.choice((key < edge, key >= edge, torch.rand(batch, keys) < 0.7))
        return masks.padding(rng.choice((keep, keep.long()))), keep.reshape(batch, 1, 1, keys)
    if kind == "documents":
        ids = rng.choice(((torch.rand(batch, keys) < 0.05).cumsum(1), torch.randint(-1, 3, (batch, keys))))
        visible = torch.zeros(batch, 1, queries, keys, dtype=torch.bool)
        for sample in range(batch):
            for query, at in enumerate(position[sample].flatten().tolist()):
                if 0 <= at < keys:
                    visible[sample, 0, query] = ids[sample] == ids[sample, at]
        return masks.documents(ids), visible
    flags = torch.rand(random_score_shape(rng, (batch, heads, queries, keys))) < rng.choice((0.02, 0.5, 0.98))
    flags = flags.mT.contiguous().mT if rng.random() < 0.3 else flags
    return (masks.allow(flags), flags) if rng.random() < 0.5 else (masks.block(flags), ~flags)
