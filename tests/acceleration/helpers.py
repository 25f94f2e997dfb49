"""Tiny models of each fused family, and ways to tell which path a call took."""

import copy

import torch
import transformers
from torch.overrides import TorchFunctionMode

import headwise as hw
from tests.tiny_models import CAUSAL, tiny_model, with_lively_weights

VOCAB = 200
PAD = 1
_TOKENS = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 2}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 52}
_USUAL = {**_TOKENS, **_SIZES, "max_position_embeddings": 40}
_RECIPES = {
    "Bert": _USUAL,
    "Roberta": _USUAL,
    "XLMRoberta": _USUAL,
    "Electra": {**_USUAL, "embedding_size": 20},
    "MPNet": _USUAL,
    "DistilBert": {**_TOKENS, "dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 52, "max_position_embeddings": 40},
    "ModernBert": {**_USUAL, "cls_token_id": 0, "sep_token_id": 2, "local_attention": 4},
    "NomicBert": _USUAL,
    "DebertaV2": {
        **_USUAL,
        "pooler_hidden_size": 32,
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 8,
        "norm_rel_ebd": "layer_norm",
    },
}
ENCODERS = tuple(family for family in _RECIPES if family != "DebertaV2")  # whose padding has rules of its own
DECODERS = tuple(family for family in CAUSAL if family != "bloom")
PRECISIONS = ("float32", "int8")


def encoder(family="Bert", head="Model", *, seed=0, **config):
    kind = getattr(transformers, family + head)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = with_lively_weights(kind(kind.config_class(**{**_RECIPES[family], **config})))
        with torch.no_grad():
            for norm in (module for module in model.modules() if isinstance(module, torch.nn.LayerNorm)):
                norm.weight.uniform_(0.5, 1.5)
    return model


def decoder(family="llama", **options):
    """Stock norms all have the same weights, which would hide a mix-up."""
    model, generator = tiny_model(family, **options), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for module in model.modules():
            if type(module).__name__.endswith("Norm"):
                module.weight += torch.rand(module.weight.shape, generator=generator) - 0.5
    return model


def prompts():
    """As `texts`, in the decoders' vocabulary, with the positions that `generate` would give."""
    keep = texts()["attention_mask"]
    ids = (3 + texts()["input_ids"] % 60) * keep
    return {"input_ids": ids, "attention_mask": keep, "position_ids": (keep.cumsum(1) - 1).clamp(min=0)}


def texts(seed=0):
    """A full row, right padding, left padding and holes."""
    keep = torch.ones(4, 13, dtype=torch.long)
    keep[1, 6:] = keep[2, :4] = keep[3, 2::3] = 0
    ids = torch.randint(3, VOCAB, keep.shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids.masked_fill(keep == 0, PAD), "attention_mask": keep}


def accelerated(model, precision="float32", **options):
    return hw.accelerate(copy.deepcopy(model), precision=precision, **options)


def is_fused(model, precision="float32"):
    return hw.explain_model(model)[0][1:3] == ("fused", precision)


def in_float64(model, *args, **inputs):
    """What the stock model gives."""
    inputs = {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}
    return hw.unpatch(copy.deepcopy(model)).double()(*(x.double() for x in args), **inputs)


def assert_near(found, expected, precision="float32", keep=None):
    found, expected = (x.double() if keep is None else x.double()[keep.bool()] for x in (found, expected))
    if precision == "float32":
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    else:
        assert (found - expected).norm() < 0.12 * expected.norm()


class Products(TorchFunctionMode):
    """Counts the projections that PyTorch computes."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function in (torch.nn.functional.linear, torch.addmm)
        return function(*args, **(kwargs or {}))


def natively(model, *args, **inputs):
    """The output of a call that must leave no projection to PyTorch."""
    with torch.no_grad(), Products() as products:
        output = model(*args, **inputs)
    assert products.count == 0, hw.explain_model(model)
    return output


def fused(model, *args, **inputs):
    """The output of a call that the stack must serve."""
    output = natively(model, *args, **inputs)
    assert model.base_model.forward.fallback_reason is None
    return output
