"""Models as people write them, which no adapter knows."""

import math
from collections import namedtuple

import torch
from torch import nn
from torch.nn import functional

import headwise as hw

VOCAB, WIDTH, HEADS, UNITS = 37, 32, 4, 96
CAUSAL = hw.masks.causal()


class RootMeanSquare(nn.Module):
    def __init__(self):
        super().__init__()
        self.extra, self.tiny = nn.Parameter(torch.zeros(WIDTH)), 1e-4

    def forward(self, x):
        return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.tiny).type_as(x) * (1 + self.extra)


class Standardise(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return self.a * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6) + self.b


def sequential(units=UNITS, activation=nn.GELU):
    return nn.Sequential(nn.Linear(WIDTH, units), activation(), nn.Linear(units, WIDTH), nn.Dropout(0.1))


class Swiglu(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2 = nn.Linear(WIDTH, UNITS, bias=False), nn.Linear(UNITS, WIDTH, bias=False)
        self.w3 = nn.Linear(WIDTH, UNITS, bias=False)

    def forward(self, x):
        return self.w2(functional.silu(self.w1(x)) * self.w3(x))


class FusedGeglu(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.back = nn.Linear(WIDTH, 2 * UNITS), nn.Linear(UNITS, WIDTH)

    def forward(self, x):
        value, gate = self.both(x).chunk(2, dim=-1)
        return self.back(value * functional.gelu(gate))


class ByFormula(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_fc, self.c_proj = nn.Linear(WIDTH, UNITS), nn.Linear(UNITS, WIDTH)

    def forward(self, x):
        x = self.c_fc(x)
        return self.c_proj(0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))


class FixedSplit(FusedGeglu):
    """Its code states its width."""

    def forward(self, x):
        value, gate = self.both(x).split(UNITS, dim=-1)
        return self.back(value * functional.gelu(gate))


class NormedUnits(ByFormula):
    """Each unit depends on the others."""

    def forward(self, x):
        units = self.c_fc(x).relu()
        return self.c_proj(functional.layer_norm(units, units.shape[-1:]))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 3), nn.ModuleList(Swiglu() for _ in range(3))

    def forward(self, x):
        tokens = x.reshape(-1, WIDTH)
        shares, chosen = self.router(tokens).softmax(-1).topk(2)
        result = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            result[rows] += shares[rows, places, None] * expert(tokens[rows])
        return result.view_as(x)


class Block(nn.Module):
    def __init__(self, mlp=sequential, norm=lambda: nn.LayerNorm(WIDTH), heads=HEADS, **attention):
        super().__init__()
        self.one, self.mix = norm(), hw.MultiHeadAttention(WIDTH, heads, **attention)
        self.two, self.think = norm(), mlp()

    def forward(self, x):
        x = x + self.mix(self.one(x), mask=CAUSAL)
        return x + self.think(self.two(x))


class Parallel(Block):
    def forward(self, x):
        normed = self.one(x)
        mixed, thought = self.mix(normed, mask=CAUSAL), self.think(normed)
        return x + (mixed + thought)


class Scaled(Block):
    """With a norm and a learnt scale on what attention gives, and a feed-forward sublayer that has no module."""

    def __init__(self):
        super().__init__(mlp=nn.Identity)
        self.three, self.gamma = nn.RMSNorm(WIDTH), nn.Parameter(torch.rand(WIDTH))
        self.widen, self.narrow = nn.Linear(WIDTH, UNITS), nn.Linear(UNITS, WIDTH)

    def forward(self, x):
        x = x + self.gamma * self.three(self.mix(self.one(x), mask=CAUSAL))
        return x + self.narrow(self.widen(self.two(x)).relu_().square()) / 2


class Gpt(nn.Module):
    def __init__(self, block=Block, norm=lambda: nn.LayerNorm(WIDTH), shared=False):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(16, WIDTH)
        self.stack = nn.ModuleList([block()] * 2 if shared else [block(), block()])
        self.end, self.say = norm(), nn.Linear(WIDTH, VOCAB, bias=False)
        self.say.weight = self.words.weight
        self.register_buffer("offsets", torch.rand(WIDTH))
        self.register_buffer("steps", torch.arange(16), persistent=False)
        nn.init.normal_(self.words.weight, std=0.2)

    def states(self, ids):
        x = self.words(ids) + self.places(self.steps[: ids.shape[1]]) / 4 + self.offsets / 4
        for block in self.stack:
            x = block(x)
        return self.end(x)

    def forward(self, ids):
        return self.say(self.states(ids))


class NanoGpt(Gpt):
    def forward(self, idx, targets=None):
        if targets is None:
            return self.say(self.states(idx)[:, [-1], :]), None
        logits = self.say(self.states(idx))
        return logits, functional.cross_entropy(logits.view(-1, VOCAB), targets.view(-1))


class Llama(Gpt):
    Output = namedtuple("Output", "states logits")

    def __init__(self):
        super().__init__(lambda: Block(Swiglu, RootMeanSquare, num_kv_heads=2, rotary=hw.Rotary()), RootMeanSquare)
        del self.say

    def forward(self, ids):
        return self.Output(states := self.states(ids), states @ self.words.weight.T / 2)


class PostNorm(nn.Module):
    def __init__(self, decodes):
        super().__init__()
        self.own = hw.MultiHeadAttention(WIDTH, HEADS)
        self.cross = hw.MultiHeadAttention(WIDTH, HEADS) if decodes else None
        self.dense, self.norms = sequential(activation=nn.ReLU), nn.ModuleList(Standardise() for _ in range(3))

    def forward(self, x, memory=None):
        x = self.norms[0](x + self.own(x, mask=None if memory is None else CAUSAL))
        if memory is not None:
            x = self.norms[1](x + self.cross(x, memory))
        return self.norms[2](x + self.dense(x))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.say = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.encoder, self.decoder = (nn.ModuleList([PostNorm(decodes)]) for decodes in (False, True))

    def forward(self, src, tgt):
        return self.say(self.decoder[0](self.words(tgt), self.encoder[0](self.words(src)))).log_softmax(-1)


class TorchTranslator(nn.Module):
    """Batch first outside, and length first inside."""

    def __init__(self):
        super().__init__()
        self.words, self.say = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.core = nn.Transformer(WIDTH, HEADS, 1, 1, UNITS, norm_first=True)

    def forward(self, src, tgt):
        mask = nn.Transformer.generate_square_subsequent_mask(tgt.shape[1], dtype=self.say.weight.dtype)
        return self.say(self.core(self.words(src.T), self.words(tgt.T), tgt_mask=mask).transpose(0, 1))


class Loose(nn.Module):
    """A classifier of images, whose sublayers lie in two lists."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 4, 4)
        self.looks = nn.ModuleList(nn.MultiheadAttention(WIDTH, HEADS, batch_first=True) for _ in range(2))
        self.thinks = nn.ModuleList(FusedGeglu() for _ in range(2))
        self.head = nn.Sequential(nn.Linear(WIDTH, 24), nn.Tanh(), nn.Linear(24, 5))

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        for look, think in zip(self.looks, self.thinks, strict=True):
            x = x + look(x, x, x)[0]
            x = x + think(x)
        return self.head(x.mean(1))


BUILDERS = {
    "gpt": Gpt,
    "nano": lambda: NanoGpt(lambda: Block(ByFormula)),
    "llama": Llama,
    "parallel": lambda: Gpt(lambda: Parallel(FusedGeglu)),
    "scaled": lambda: Gpt(Scaled, nn.Identity),
    "shared": lambda: Gpt(shared=True),
    "experts": lambda: Gpt(lambda: Block(Experts)),
    "translator": Translator,
    "torch": TorchTranslator,
    "loose": Loose,
}


def own_model(name, seed=0):
    torch.manual_seed(seed)
    model = BUILDERS[name]() if isinstance(name, str) else name()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    return model.eval()


def own_batch(name, seed=0, size=8):
    """As many examples as tokens, so that shapes do not tell which axis is which."""
    generator = torch.Generator().manual_seed(seed)
    if name == "loose":
        return {"images": torch.randn(size, 3, 8, 16, generator=generator)}
    ids, more = torch.randint(VOCAB, (2, size, 8), generator=generator)
    return {"src": more, "tgt": ids} if name in ("translator", "torch") else ids


@torch.no_grad()
def logits_of(model, batch):
    if isinstance(model, NanoGpt):
        return model(batch, batch)[0]
    result = model(**batch) if isinstance(batch, dict) else model(batch)
    return getattr(result, "logits", result)
