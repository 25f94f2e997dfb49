"""Train a small encoder-decoder to sort digits, then decode with caches.

    python examples/sort_numbers.py

The encoder uses self attention over padded input. The decoder uses causal self attention with rotary positions, and
cross attention to the encoder. Training takes under a minute.
"""

import argparse

import torch
from torch import Tensor, nn

import headwise as hw
from headwise import masks

DIGITS, START, END = 10, 10, 11
LONGEST = 12
WIDTH, HEADS, DEPTH = 64, 4, 2


def make_batch(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Digits [B, LONGEST], how many of each row are real, and those sorted and followed by END."""
    digits = torch.randint(DIGITS, (size, LONGEST))
    counts = torch.randint(1, LONGEST + 1, (size,))
    digits[torch.arange(LONGEST) >= counts[:, None]] = END
    return digits, counts, nn.functional.pad(digits.sort().values, (0, 1), value=END)


def feed_forward() -> nn.Module:
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


class EncoderBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = hw.MultiHeadAttention(WIDTH, HEADS)
        self.feed_forward = feed_forward()

    def forward(self, x: Tensor, real: masks.Mask) -> Tensor:
        x = x + self.attention(self.norm(x), mask=real)
        return x + self.feed_forward(x)


class DecoderBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_norm, self.cross_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.self_attention = hw.MultiHeadAttention(WIDTH, HEADS, rotary=hw.Rotary())
        self.cross_attention = hw.MultiHeadAttention(WIDTH, HEADS)
        self.feed_forward = feed_forward()

    def forward(self, x: Tensor, memory: Tensor, real: masks.Mask, caches: tuple) -> Tensor:
        x = x + self.self_attention(self.self_norm(x), mask=masks.causal(), cache=caches[0])
        x = x + self.cross_attention(self.cross_norm(x), memory, mask=real, cache=caches[1])
        return x + self.feed_forward(x)


class Sorter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(END + 1, WIDTH)
        # Averaging cannot tell 7 3 from 7 7 3 3, so the encoder is also told where each digit stands.
        self.places = nn.Parameter(torch.randn(LONGEST, WIDTH))
        self.encoder = nn.ModuleList(EncoderBlock() for _ in range(DEPTH))
        self.decoder = nn.ModuleList(DecoderBlock() for _ in range(DEPTH))
        self.memory_norm = nn.LayerNorm(WIDTH)
        self.readout = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, END + 1))

    def encode(self, digits: Tensor, real: masks.Mask) -> Tensor:
        x = self.embedding(digits) + self.places
        for block in self.encoder:
            x = block(x, real)
        return self.memory_norm(x)

    def decode(self, tokens: Tensor, memory: Tensor, real: masks.Mask, caches: list | None = None) -> Tensor:
        x = self.embedding(tokens)
        for block, pair in zip(self.decoder, caches or [(None, None)] * DEPTH, strict=True):
            x = block(x, memory, real, pair)
        return self.readout(x)

    def forward(self, digits: Tensor, counts: Tensor, answer: Tensor) -> Tensor:
        """Logits for every token of `answer` in one pass, each from the tokens before it."""
        real = masks.lengths(counts)
        return self.decode(nn.functional.pad(answer[:, :-1], (1, 0), value=START), self.encode(digits, real), real)

    @torch.no_grad()
    def sort(self, digits: Tensor, counts: Tensor) -> Tensor:
        """The answer, one token a step. Each block has a cache that grows, and one that holds the encoder's keys."""
        real = masks.lengths(counts)
        memory = self.encode(digits, real)
        caches = [(hw.KVCache(), hw.KVCache(fixed=True)) for _ in self.decoder]
        tokens = [torch.full((len(digits), 1), START)]
        for _ in range(LONGEST + 1):
            tokens.append(self.decode(tokens[-1], memory, real, caches).argmax(-1))
        return torch.cat(tokens[1:], 1)


def train(model: Sorter, steps: int) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps)
    for step in range(1, steps + 1):
        digits, counts, answer = make_batch(64)
        loss = nn.functional.cross_entropy(model(digits, counts, answer).flatten(0, 1), answer.flatten())
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step:5}  loss {loss.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small encoder-decoder to sort digits.")
    parser.add_argument("--steps", type=int, default=1000, help="training steps (default: %(default)s)")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    torch.manual_seed(0)
    model = Sorter()
    train(model, steps)

    digits, counts, answer = make_batch(1000)
    found = model.eval().sort(digits, counts)
    for given, result in zip(digits[:4].tolist(), found[:4].tolist(), strict=True):
        print(*(digit for digit in given if digit < DIGITS), "->", *(digit for digit in result if digit < DIGITS))
    print(f"{(found == answer).all(1).float().mean():.1%} of {len(found):,} new lists sorted exactly")


if __name__ == "__main__":
    main()
