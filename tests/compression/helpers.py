"""Small models outside transformers, and data for them."""

import torch
from torch import nn

import headwise as hw
from tests.tiny_models import tiny_inputs, with_lively_weights


class Classifier(nn.Module):
    """Residual layers of ours, read at the first token."""

    def __init__(self, layers=2, classes=2, **options):
        super().__init__()
        self.layers = nn.ModuleList(hw.MultiHeadAttention(16, 4, **options) for _ in range(layers))
        self.head = nn.Linear(16, classes)

    def forward(self, x, mask=None):
        for layer in self.layers:
            x = x + layer(x, mask=mask)
        return self.head(x[:, 0])


def seeded(make, *args, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return with_lively_weights(make(*args, **options))


def torch_encoder(batch_first):
    layer = nn.TransformerEncoderLayer(16, 4, 24, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)


def vectors(count=4, batch=16, length=5, name="x"):
    generator = torch.Generator().manual_seed(1)
    return [{name: torch.randn(batch, length, 16, generator=generator)} for _ in range(count)]


def family_batches(family, count=3, batch=16):
    return [tiny_inputs(family, batch=batch, seed=seed) for seed in range(count)]


def as_tensor(scores):
    return torch.tensor(list(scores.values()), dtype=torch.float64)


def state_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def has_state(model, state):
    now = model.state_dict()
    return now.keys() == state.keys() and all(torch.equal(now[name], value) for name, value in state.items())
