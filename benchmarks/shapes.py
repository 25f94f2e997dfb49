"""The calls that the kernel benchmarks time."""

from typing import NamedTuple

import torch

from benchmarks.peers import Problem
from headwise import masks


class Shape(NamedTuple):
    name: str
    batch: int
    heads: int
    length: int
    width: int
    masking: str | None

    @property
    def sizes(self):
        return self.batch, self.heads, self.length, self.width

    @property
    def label(self):
        return f"{self.name}, {' x '.join(map(str, self.sizes))}"

    def build(self, dtype=torch.float32):
        """The problem for the peers, and the same mask for headwise."""
        torch.manual_seed(0)
        tensors = [torch.randn(self.sizes).to(dtype) for _ in "qkv"]
        if self.masking == "causal":
            return Problem(*tensors, lambda b, h, i, j: j <= i, causal=True), masks.causal()
        if self.masking == "lengths":
            counts = torch.arange(1, self.batch + 1) * (self.length // self.batch)
            return Problem(*tensors, lambda b, h, i, j: j < counts[b], key_lengths=counts), masks.lengths(counts)
        if self.masking == "window":
            return Problem(*tensors, lambda b, h, i, j: (j <= i) & (i - j < 256)), masks.window(255)
        if self.masking == "documents":
            ids = torch.arange(self.length) // 300
            mask = masks.causal() & masks.documents(ids[None])
            return Problem(*tensors, lambda b, h, i, j: (j <= i) & (ids[i] == ids[j])), mask
        return Problem(*tensors), None


FORWARD = [
    Shape("short, causal", 32, 16, 10, 32, "causal"),
    Shape("BERT 128", 8, 12, 128, 64, None),
    Shape("ViT", 8, 12, 197, 64, None),
    Shape("BERT 512", 2, 12, 512, 64, None),
    Shape("Whisper encoder", 1, 6, 1500, 64, None),
    Shape("GPT-2, causal", 1, 12, 1024, 64, "causal"),
    Shape("Llama, causal", 1, 8, 2048, 128, "causal"),
    Shape("key lengths 16 to 256", 16, 12, 256, 64, "lengths"),
    Shape("causal window of 256", 1, 8, 4096, 64, "window"),
    Shape("causal documents of 300", 1, 8, 4096, 64, "documents"),
]
TRAINING = [shape for shape in FORWARD if shape.name.startswith(("BERT", "GPT-2"))]


def useful_flops(problem):
    """Of the forward pass, counting only the pairs that a query sees."""
    q, k, v = problem[:3]
    seen = 1.0 if problem.sees is None else problem.visible().double().mean().item()
    return 2 * seen * q[..., 0].numel() * k.shape[2] * (q.shape[3] + v.shape[3])


def fused_projection(tensors, power_of_two=False):
    """The same values as views of one [B, length, 3 x H x D] array, whose rows may be padded to a power of two."""
    batch, heads, length, width = tensors[0].shape
    used = 3 * heads * width
    rows = tensors[0].new_zeros(batch, length, 1 << (used - 1).bit_length() if power_of_two else used)
    views = rows[..., :used].unflatten(2, (3, heads, width)).permute(2, 0, 3, 1, 4)
    return [view.copy_(tensor) for view, tensor in zip(views, tensors, strict=True)]
