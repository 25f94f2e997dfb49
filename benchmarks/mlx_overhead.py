"""`headwise.mlx.attention` against calling `mx.fast` directly, with its mask made outside the timing."""

from functools import partial

import mlx.core as mx

import headwise as hw
from headwise import masks
from headwise.support.timing import best_times


def rows():
    """Each case's name, B x H x Q x K x D, our keywords and MLX's."""
    counts = mx.array([128, 96, 64, 32])
    keep = mx.arange(128) < counts[:, None]
    bias = mx.random.normal((1, 12, 128, 128))
    return [
        ("no mask", (4, 12, 128, 128, 64), {}, {}),
        ("causal", (1, 12, 256, 256, 64), {"mask": masks.causal()}, {"mask": "causal"}),
        ("window of 64", (1, 12, 256, 256, 64), {"mask": masks.window(63)}, {"mask": "causal", "window_size": 64}),
        ("key lengths", (4, 12, 128, 128, 64), {"mask": masks.lengths(counts)}, {"mask": keep[:, None, None]}),
        ("score bias", (4, 12, 128, 128, 64), {"score_bias": bias}, {"mask": bias}),
        ("decode", (1, 12, 1, 1024, 64), {"mask": masks.causal()}, {}),
        ("tiny, causal", (2, 5, 4, 6, 20), {"mask": masks.causal()}, {"mask": "causal"}),
    ]


def evaluated(call):
    mx.eval(call())


def main():
    print(f"MLX {mx.__version__} on {mx.default_device()}, float32\n")
    print("| Case | B x H x Q x K x D | mx.fast, ms | Ours, ms | Extra time |\n|---|---|---|---|---|")
    for name, sizes, our_options, their_options in rows():
        batch, heads, queries, keys, width = sizes
        arrays = [mx.random.normal((batch, heads, length, width)) for length in (queries, keys, keys)]
        ours = partial(hw.mlx.attention, *arrays, **our_options)
        direct = partial(mx.fast.scaled_dot_product_attention, *arrays, scale=width**-0.5, **their_options)
        if not mx.allclose(ours(), direct(), atol=1e-5):
            raise SystemExit(f"the outputs differ for {name}")
        times = best_times({"ours": partial(evaluated, ours), "direct": partial(evaluated, direct)})
        cells = " x ".join(map(str, sizes)), f"{times['direct'] * 1e3:.3f}", f"{times['ours'] * 1e3:.3f}"
        print(f"| {name} | {' | '.join(cells)} | {times['ours'] / times['direct'] - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
