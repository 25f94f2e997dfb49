"""Where the attention modules of transformers keep their heads. A new family is one row of FAMILIES."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Layout:
    """The attribute names of one kind of attention module."""

    inputs: Mapping[str, str]  # each input projection, and what it gives: "q", "k", "v", or several side by side
    output: str  # the output projection; after "../", a path from the module's parent
    counts: tuple[str, ...] = ()  # attributes that hold the number of heads
    widths: tuple[str, ...] = ()  # attributes that hold the heads' total width
    shared_bias: bool = False  # the layers share one position bias, with a row for each of the original heads


_QKV = {"q_proj": "q", "k_proj": "k", "v_proj": "v"}
_BERT = Layout(
    {"query": "q", "key": "k", "value": "v"}, "../output.dense", ("num_attention_heads",), ("all_head_size",)
)
_BART = Layout(_QKV, "out_proj", ("num_heads",))
_VIT = Layout(_QKV, "o_proj", ("num_attention_heads",))
_LLAMA = Layout(_QKV, "o_proj")

# Keyed by the family's package in transformers.models. A module has the first of its family's layouts that fits.
FAMILIES: dict[str, tuple[Layout, ...]] = {
    "bart": (_BART,),
    "bert": (_BERT,),
    "dinov2": (_VIT,),
    "distilbert": (Layout({"q_lin": "q", "k_lin": "k", "v_lin": "v"}, "out_lin", ("n_heads",)),),
    "gemma2": (_LLAMA,),
    "gpt2": (
        Layout({"c_attn": "qkv"}, "c_proj", ("num_heads",), ("split_size",)),
        Layout({"q_attn": "q", "c_attn": "kv"}, "c_proj", ("num_heads",), ("split_size",)),
    ),
    "llama": (_LLAMA,),
    "mistral": (_LLAMA,),
    "modernbert": (Layout({"Wqkv": "qkv"}, "Wo"),),
    "qwen2": (_LLAMA,),
    "qwen3": (_LLAMA,),
    "roberta": (_BERT,),
    "t5": (Layout({"q": "q", "k": "k", "v": "v"}, "o", widths=("inner_dim",), shared_bias=True),),
    "vit": (_VIT,),
    "wav2vec2": (_BART,),
    "whisper": (_BART,),
    "xlm_roberta": (_BERT,),
}

# Heads of other families can be listed, gated and recorded, though not removed, if one of these fits.
_LAYOUTS = (
    *(layout for layouts in FAMILIES.values() for layout in layouts),
    Layout(_QKV, "dense"),
    Layout({"qkv_proj": "qkv"}, "o_proj"),
    Layout({"query_key_value": "qkv"}, "dense"),
)

# These act before the softmax. Any other part with weights might mix the heads' outputs, which would defeat a gate.
_HARMLESS_PARTS = {"q_norm", "k_norm", "q_layernorm", "k_layernorm", "relative_attention_bias"}
_HEAD_SIZES = ("head_dim", "attention_head_size", "key_value_proj_dim", "head_size")


def family_of(module: nn.Module) -> str | None:
    """The package in transformers.models that defines the module's class."""
    package = type(module).__module__.split(".")
    return package[2] if package[:2] == ["transformers", "models"] else None


def uses_attention_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def head_size_of(module: nn.Module) -> int | None:
    return next((size for name in _HEAD_SIZES if isinstance(size := getattr(module, name, None), int)), None)


def layout_of(module: nn.Module, parent: nn.Module | None) -> Layout | None:
    """The layout that accounts for every part of an attention module, if there is one."""
    children = dict(module.named_children())
    weighted = {name for name, child in children.items() if next(child.parameters(), None) is not None}
    for layout in FAMILIES.get(family_of(module) or "", _LAYOUTS):
        if (
            children.keys() >= layout.inputs.keys()
            and weighted <= {*layout.inputs, layout.output, *_HARMLESS_PARTS}
            and output_of(module, parent, layout) is not None
        ):
            return layout
    return None


def output_of(module: nn.Module, parent: nn.Module | None, layout: Layout) -> nn.Module | None:
    owner = parent if layout.output.startswith("../") else module
    for name in layout.output.removeprefix("../").split("."):
        owner = getattr(owner, name, None)
    return owner if isinstance(owner, nn.Module) else None
