"""Tiny decoders with short heads, and a float64 formula for them."""

import copy

import torch
from transformers import AttentionInterface

import headwise as hw
from tests.acceleration.helpers import decoder

FUSED = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3")
FIRST, WINDOW, SLIDING = 16, 9, 40
QUICK = {"window": WINDOW, "eval_texts": 0, "progress": False}


def stock(family="llama", **config):
    """Any sliding window is wider than a short head's, and shorter than the texts."""
    sliding = {"sliding_window": SLIDING} if family in ("mistral", "gemma2", "gemma3") else {}
    return decoder(family, **{**sliding, **config})


def shorten(model, keep=0.5, **options):
    """Later heads rank first, so each layer has some of both kinds. Returns the short ones."""
    scores = {head: head.index for head in hw.list_heads(model)}
    return hw.prune_cache(model, keep=keep, scores=scores, **{**QUICK, **options}).short_heads


def texts(length=70):
    """One that is whole, and one each with padding on the left, on the right and between its tokens."""
    keep = torch.ones(4, length, dtype=torch.long)
    keep[1, :11] = keep[2, -13:] = keep[3, 7:12] = keep[3, -20:-14] = 0
    ids = torch.randint(3, 64, keep.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids * keep, "attention_mask": keep, "position_ids": (keep.cumsum(1) - 1).clamp(min=0)}


def rows(batch, chosen):
    return {name: value[chosen] for name, value in batch.items()}


def seen_by(is_short, keep, sliding=None, window=WINDOW):
    """[Q, K] for one text, a key at a time."""
    seen = torch.zeros(len(keep), len(keep), dtype=torch.bool)
    for query in range(len(keep)):
        tokens = [key for key in range(query + 1) if keep[key]]
        held = tokens[:FIRST] + tokens[-window:] if is_short else tokens
        seen[query, [key for key in held if sliding is None or query - key < sliding]] = True
    return seen


def formula(model, short, batch, removed=(), window=WINDOW, see=None):
    """The logits of a stock model whose attention is written out here. `see` is shown each layer's outputs."""
    keep = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).tolist()

    def attend(module, q, k, v, _, scaling, sliding_window=None, softcap=None, **options):
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = q @ k.mT * scaling
        scores = scores if softcap is None else softcap * (scores / softcap).tanh()
        seen = (torch.stack([seen_by(kind, row, sliding_window, window) for row in keep])[:, None] for kind in (0, 1))
        whole, less = (scores.masked_fill(~each, -torch.inf).softmax(-1).nan_to_num() @ v for each in seen)
        names = [f"{module.layer_idx}.{head}" for head in range(q.shape[1])]
        is_short, is_gone = (torch.tensor([name in some for name in names]).view(-1, 1, 1) for some in (short, removed))
        outputs = torch.where(is_short, less, whole) * ~is_gone
        if see is not None:
            see(module.layer_idx, outputs, less)
        return outputs.transpose(1, 2), None

    AttentionInterface.register("short_formula", attend)
    twin = copy.deepcopy(model).double()
    twin.config._attn_implementation = "short_formula"
    return twin(**batch, use_cache=False).logits


def assert_logits(found, expected, keep=None, tolerance=2e-4):
    real = slice(None) if keep is None else keep.bool()
    torch.testing.assert_close(found[real].double(), expected[real].double(), atol=tolerance, rtol=0)


def in_pieces(model, batch, cuts, cache=None):
    """The logits, and the cache."""
    parts = []
    for start, stop in zip([0, *cuts], [*cuts, batch["input_ids"].shape[1]], strict=True):
        piece = {name: value[:, start * (name != "attention_mask") : stop] for name, value in batch.items()}
        output = model(**piece, cache=cache, use_cache=True)
        cache = output.cache
        parts.append(output.logits)
    return torch.cat(parts, 1), cache
