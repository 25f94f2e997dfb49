"""torch's Transformer and our layer, accelerated, beside torch's own in eval mode: python -m benchmarks.layers

One table alone, say: --models encoder --precisions int8
"""

import copy
import warnings
from functools import partial

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import headwise as hw
from benchmarks.race import Race, flags

_STEPS = 32  # of decoding, in each timed call
# Batch, length, width, heads, and then each kind's own.
_SHAPES = {
    "encoder": (
        (8, 32, 256, 8, 4, 1024),  # layers, feed-forward units
        (1, 16, 256, 8, 4, 1024),
        (16, 100, 256, 8, 4, 1024, "padded"),
        (4, 300, 192, 6, 3, 2048, "causal"),
        (64, 12, 64, 4, 2, 128),
    ),
    "transformer": ((8, 24, 512, 8, 3, 2048), (1, 10, 128, 4, 2, 512)),
    "layer": ((32, 10, 512, 16), (1, 10, 20, 4), (1, 50, 96, 3), (8, 128, 768, 12), (2, 512, 768, 12)),
    "drop-in": ((32, 10, 512, 16), (1, 10, 20, 4)),
    "decoding": ((1, 64, 128, 4, 4), (1, 512, 512, 8, 2), (8, 1000, 768, 12, 12)),  # key-value heads
}


def both_paths(call):
    """With and without torch's fused kernels, since either may be the faster."""

    def without_them():
        torch.backends.mha.set_fastpath_enabled(False)
        output = call()
        torch.backends.mha.set_fastpath_enabled(True)
        return output

    return [call, without_them]


def stack_flops(stack, batch, length):
    weights = sum(weight.numel() for weight in stack.parameters() if weight.ndim == 2)
    attentions = [module for module in stack.modules() if isinstance(module, nn.MultiheadAttention)]
    return batch * length * (2 * weights + sum(4 * length * each.embed_dim for each in attentions))


def encoder(race, batch, length, width, heads, layers, units, masked=""):
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, heads, units, batch_first=True), layers).eval()
    inputs, lengths = {"src": torch.randn(batch, length, width)}, [length] * batch
    if masked == "padded":
        lengths = torch.linspace(length // 4, length, batch).int().tolist()
        inputs["src_key_padding_mask"] = torch.arange(length) >= torch.tensor(lengths)[:, None]
    if masked == "causal":
        inputs |= {"mask": nn.Transformer.generate_square_subsequent_mask(length), "is_causal": True}
    call = partial(stock, **inputs)
    makers = {
        "stock": lambda _: both_paths(call),
        "headwise": lambda precision: partial(race.accelerated(stock, precision), **inputs),
    }
    work = f"{batch} x {length} x {width}, {layers} layers" + f", {masked}" * bool(masked)
    race.time("nn.TransformerEncoder", work, makers, sum(stack_flops(stock, 1, each) for each in lengths))


def transformer(race, batch, length, width, heads, layers, units):
    """In its default layout, which is length first."""
    stock = nn.Transformer(width, heads, layers, layers, units).eval()
    source, target = torch.randn(2, length, batch, width)
    inputs = {"src": source, "tgt": target, "tgt_mask": stock.generate_square_subsequent_mask(length)}
    makers = {
        "stock": lambda _: partial(stock, **inputs),
        "headwise": lambda precision: partial(race.accelerated(stock, precision), **inputs),
    }
    work = f"{batch} x {length} x {width}, {layers} + {layers} layers"
    race.time("nn.Transformer", work, makers, stack_flops(stock, batch, length))


def layer(race, batch, length, width, heads, is_drop_in=False):
    theirs = nn.MultiheadAttention(width, heads, batch_first=True).eval()
    x = torch.randn(batch, length, width)

    def attend(module, keys):
        return module(x, keys, keys, need_weights=False)[0]

    def ours(precision):
        if not is_drop_in:
            return partial(race.accelerated(hw.MultiHeadAttention.from_torch(theirs), precision), x)
        return partial(attend, race.accelerated(nn.Sequential(theirs), precision)[0], x)

    makers = {
        "stock": lambda _: [partial(attend, theirs, x), partial(attend, theirs, x.clone())],  # other keys: unfused
        "headwise": ours,
    }
    name, work = "The drop-in layer" if is_drop_in else "The layer", f"{batch} x {length} x {width}, {heads} heads"
    race.time(name, work, makers, stack_flops(theirs, batch, length))


class PlainDecoder:
    """A rotary layer's steps in plain PyTorch, with one input projection, a table of angles and room for all keys."""

    def __init__(self, layer, cache):
        parts = layer.q_proj, layer.k_proj, layer.v_proj
        self.weight, self.bias = (torch.cat([getattr(part, name) for part in parts]) for name in ("weight", "bias"))
        self.output, self.size, self.context = copy.deepcopy(layer.out_proj), layer.head_dim, len(cache)
        self.heads, self.kv_heads = layer.num_heads, layer.num_kv_heads
        self.keys, self.values = (nn.functional.pad(each, (0, 0, 0, _STEPS)) for each in (cache.keys, cache.values))
        angles = torch.arange(self.context + _STEPS)[:, None] * 1e4 ** (torch.arange(0, self.size, 2) / -self.size)
        self.cos, self.sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)

    def __call__(self, tokens):
        for at, x in enumerate(tokens, self.context):
            qkv = nn.functional.linear(x, self.weight, self.bias).view(len(x), -1, 1, self.size)
            qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], 1)
            qk = torch.addcmul(qk * self.cos[at], qk.roll(self.size // 2, -1), self.sin[at])
            q, k = qk.split([self.heads, self.kv_heads], 1)
            self.keys[:, :, at : at + 1], self.values[:, :, at : at + 1] = k, v
            q = q.view(len(x), self.kv_heads, -1, self.size)  # as rows of their key-value head, which is then read once
            heads = scaled_dot_product_attention(q, self.keys[:, :, : at + 1], self.values[:, :, : at + 1])
            output = self.output(heads.reshape(len(x), 1, -1))
        return output


def decoding(race, batch, context, width, heads, kv_heads):
    stock = hw.MultiHeadAttention(width, heads, num_kv_heads=kv_heads, rotary=hw.Rotary()).eval()
    prompt, tokens = torch.randn(batch, context, width), torch.randn(_STEPS, batch, 1, width).unbind()
    causal = hw.masks.causal()

    def prefilled(module):
        module(prompt, mask=causal, cache=(cache := hw.KVCache()))
        return module, cache

    def decode(module, cache):
        cache.crop(context)
        for x in tokens:
            output = module(x, mask=causal, cache=cache)
        return output

    makers = {
        "stock": lambda _: partial(PlainDecoder(*prefilled(stock)), tokens),
        "headwise": lambda precision: partial(decode, *prefilled(race.accelerated(stock, precision))),
    }
    weights = sum(weight.numel() for weight in stock.parameters())
    work = f"{batch} x {width} after {context}, {heads} / {kv_heads} heads"
    race.time("A decoding step", work, makers, _STEPS * batch * (2 * weights + 4 * context * width), batches=_STEPS)


@torch.no_grad()
def main():
    options = flags(__doc__, tuple(_SHAPES), (), ()).parse_args()
    race, drop_in = Race(options, ()), partial(layer, is_drop_in=True)
    warnings.filterwarnings("ignore", "enable_nested_tensor|The PyTorch API of nested")
    torch.manual_seed(0)
    for (name, shapes), measure in zip(_SHAPES.items(), (encoder, transformer, layer, drop_in, decoding), strict=True):
        for shape in shapes if name in options.models else ():
            measure(race, *shape)


if __name__ == "__main__":
    main()
