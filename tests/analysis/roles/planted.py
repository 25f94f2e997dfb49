"""A model whose heads do just what a test tells them to, and text with known topics and syntax."""

import random

import torch
from torch import nn

import headwise as hw
from tests.data.tokenizer import tokenizer_for

TOPICS = [[f"topic{topic}word{word}" for word in "abcdefghijkl"] for topic in "abcdefgh"]
TOKENIZER = tokenizer_for(word for topic in TOPICS for word in topic)
FIRST_WORD = TOKENIZER.convert_tokens_to_ids(TOPICS[0][0])


class Planted(nn.Module):
    """Each rule maps (ids of queries, ids of keys, their positions) to the keys that its head favours."""

    def __init__(self, rules, mask=None):
        super().__init__()
        self.rules, self.mask = rules, mask
        self.embedding = nn.Embedding(len(TOKENIZER), 32)
        self.attention = hw.MultiHeadAttention(32, len(rules), head_dim=2, bias=False)
        with torch.no_grad():
            self.attention.q_proj.weight.zero_()
            weight = self.embedding.weight.normal_(generator=torch.Generator().manual_seed(0))
            weight[FIRST_WORD + 1 :: 2] = weight[FIRST_WORD::2]  # words come in pairs of synonyms

    def forward(self, ids):
        place = torch.arange(ids.shape[1])
        scores = [rule(ids[:, :, None], ids[:, None], place[:, None], place) for rule in self.rules]
        bias = torch.stack([score.float().expand(len(ids), len(place), len(place)) for score in scores], 1)
        return self.attention(self.embedding(ids), mask=self.mask, score_bias=20 * bias)


def passages(count=8):
    """Four sentences each, which use the twelve words of one topic once."""
    draw = random.Random(0)
    shuffled = [draw.sample(TOPICS[number % len(TOPICS)], 12) for number in range(count)]
    return [" ".join(" ".join(words[start : start + 3]) + "." for start in range(0, 12, 3)) for words in shuffled]


def treebank(count=60):
    """The governor of "a" is "xx", in two pieces, and that of "b" is "zzz", the word with the most pieces."""
    draw = random.Random(0)
    lines = []
    for _ in range(count):
        words = draw.sample(["a", "b", "xx", "zzz", *TOPICS[0][:3]], 7)
        for number, word in enumerate(words, 1):
            governor, relation = {"a": ("xx", "det"), "b": ("zzz", "case")}.get(word, (None, "root"))
            head = 0 if governor is None else words.index(governor) + 1
            lines.append(f"{number}\t{word}\t_\t_\t_\t_\t{head}\t{relation}\t_\t_\n")
        lines.append("\n")
    return "".join(lines)
