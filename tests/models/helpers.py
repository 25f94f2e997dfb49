"""An independent way to switch heads off, and ways to compare models."""

import copy
import json

import torch
import transformers

import headwise as hw
from headwise.models.heads import attention_sites
from tests.tiny_models import CAUSAL, VOCAB, tiny_inputs


def some_heads(model):
    """In every stack: heads from both ends of layer 0, and one from layer 1. Under GQA both are left uneven."""
    return [head for head in hw.list_heads(model) if (head.layer, head.index) in ((0, 0), (0, 2), (0, 3), (1, 1))]


def first_layers(model):
    return [head for head in hw.list_heads(model) if head.layer == 0 or head.index == 2]


def zeroed(model, heads):
    """A copy in which the value of these heads never reaches the output: their columns of the projection are zero."""
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for site in attention_sites(twin):
            for position, head in enumerate(site.heads):
                if head in heads:
                    site.output.weight[:, position * site.head_size : (position + 1) * site.head_size] = 0
    return twin


@torch.no_grad()
def forward(model, family):
    inputs = tiny_inputs(family)
    output = model(**inputs)[0]
    return output[inputs["attention_mask"].bool()] if family in CAUSAL else output


def generate(model, family, **options):
    """The logits of each step, which show far more than the tokens of a random model would."""
    inputs = {name: value for name, value in tiny_inputs(family).items() if name != "decoder_input_ids"}
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**inputs, **settings, **options).logits)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-5, rtol=1e-4)


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def tiny_tokenizer():
    words = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *(f"w{index}" for index in range(5, VOCAB))]
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
