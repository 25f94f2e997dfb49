"""Where each family of transformers keeps its parts. A new family is one row of FAMILIES."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from headwise.models.adapters.layouts import Mlp, Plan


@dataclass(frozen=True)
class Layout:
    """The attribute names of one kind of attention module."""

    inputs: Mapping[str, str]  # each input projection, and what it gives: "q", "k", "v", or several side by side
    output: str
    counts: tuple[str, ...] = ()  # attributes that hold the number of heads
    widths: tuple[str, ...] = ()  # attributes that hold the heads' total width
    counts_by_config: bool = False  # it reads its number of heads from the config on each pass
    interleaved: bool = False  # a fused projection gives q, k and v for one head, then for the next
    shared_bias: bool = False  # it is handed a position bias with a row for each of the original heads
    extras: tuple[str, ...] = ()  # projections that it may have, with rows for each head
    other_parts: tuple[str, ...] = ()  # parts with weights that have nothing to do with any one head
    stand_in: str | None = None  # where it computes attention itself: the class in own_attention.py that does not
    scale: Callable[[Any], float] | None = None  # of the scores, if not `scaling` or else 1 / sqrt(head size)
    span: Callable[[Any], int | None] = lambda module: getattr(module, "sliding_window", None)  # its window, plus 1
    when: Callable[[Any], bool] = lambda module: True


class Family(NamedTuple):
    """A module has the first of the layouts that fits it, and a block the first of the plans."""

    layouts: tuple[Layout, ...]
    plans: tuple[Plan, ...]


_QKV = {"q_proj": "q", "k_proj": "k", "v_proj": "v"}
_SHORT = {"q": "q", "k": "k", "v": "v"}
_SIZES = ("num_attention_heads",), ("all_head_size",)
_BERT = Layout({"query": "q", "key": "k", "value": "v"}, "../output.dense", *_SIZES)
_BART = Layout(_QKV, "out_proj", ("num_heads",))
_VIT = Layout(_QKV, "o_proj", ("num_attention_heads",))
_LLAMA = Layout(_QKV, "o_proj")
_NEOX = Layout({"query_key_value": "q k v"}, "dense", interleaved=True)

_FC = Mlp({"fc1": "up"}, "fc2", "activation_fn")
_GATED = Mlp({"gate_proj": "gate", "up_proj": "up"}, "down_proj", "act_fn")

_BERT_BLOCK = Plan(
    {
        "attention.self": "attention.output.LayerNorm",
        "crossattention.self": "crossattention.output.LayerNorm",
        "": "output.LayerNorm",
    },
    (Mlp({"intermediate.dense": "up"}, "output.dense", "intermediate.intermediate_act_fn"),),
    first_norm="../embeddings.LayerNorm",
)
_BART_NORMS = {"self_attn": "self_attn_layer_norm", "encoder_attn": "encoder_attn_layer_norm", "": "final_layer_norm"}
_LLAMA_BLOCK = Plan(
    {"self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}, (_GATED,), pre_norm=True, last_norm="norm"
)
_WAV2VEC2_BLOCK = Plan(
    {"attention": "layer_norm", "feed_forward": "final_layer_norm"},
    (Mlp({"intermediate_dense": "up"}, "output_dense", "intermediate_act_fn"),),
    first_norm="layer_norm",
    when=lambda block: not hasattr(block, "adapter_layer"),
)

# Keyed by the family's package in transformers.models.
FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("bert", "electra", "roberta", "xlm_roberta"), Family((_BERT,), (_BERT_BLOCK,))),
    **dict.fromkeys(("llama", "qwen2", "qwen3"), Family((_LLAMA,), (_LLAMA_BLOCK,))),
    "albert": Family(
        (replace(_BERT, output="dense", other_parts=("LayerNorm",)),),
        (
            Plan(
                {"attention": "attention.LayerNorm", "": "full_layer_layer_norm"},
                (Mlp({"ffn": "up"}, "ffn_output", "activation"),),
                first_norm="../embeddings.LayerNorm",
                depth=4,
            ),
        ),
    ),
    "bart": Family((_BART,), (Plan(_BART_NORMS, (_FC,), first_norm="layernorm_embedding"),)),
    "bloom": Family(
        (
            replace(
                _NEOX,
                counts=("num_heads",),
                shared_bias=True,
                stand_in="Bloom",
                when=lambda module: not (module.slow_but_exact and module.pretraining_tp > 1),  # never calls `dense`
            ),
        ),
        (
            Plan(
                {"self_attention": "input_layernorm", "mlp": "post_attention_layernorm"},
                (Mlp({"dense_h_to_4h": "up"}, "dense_4h_to_h", "gelu_impl", adds_residual=True),),
                pre_norm=True,
                first_norm="word_embeddings_layernorm",
                last_norm="ln_f",
                when=lambda block: not block.apply_residual_connection_post_layernorm,
            ),
        ),
    ),
    "deberta_v2": Family(
        (
            replace(
                _BERT,
                inputs={"query_proj": "q", "key_proj": "k", "value_proj": "v"},
                extras=("pos_query_proj", "pos_key_proj"),
                stand_in="Deberta",
                scale=lambda m: (m.attention_head_size * (1 + len({"c2p", "p2c"} & {*m.pos_att_type}))) ** -0.5,
            ),
        ),
        (_BERT_BLOCK,),
    ),
    "dinov2": Family(
        (_VIT,),
        (
            Plan(
                {"attention": "norm1", "mlp": "norm2"},
                (_FC, _GATED),
                pre_norm=True,
                last_norm="../layernorm",
                output_scales={"attention": "layer_scale1.lambda1", "mlp": "layer_scale2.lambda1"},
            ),
        ),
    ),
    "distilbert": Family(
        (Layout({"q_lin": "q", "k_lin": "k", "v_lin": "v"}, "out_lin", ("n_heads",)),),
        (
            Plan(
                {"attention": "sa_layer_norm", "ffn": "output_layer_norm"},
                (Mlp({"lin1": "up"}, "lin2", "activation"),),
                first_norm="../embeddings.LayerNorm",
            ),
        ),
    ),
    "gemma2": Family(
        (_LLAMA,),
        (
            replace(
                _LLAMA_BLOCK,
                sublayers={"self_attn": "input_layernorm", "mlp": "pre_feedforward_layernorm"},
                output_norms={"self_attn": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"},
                norm_offset=1.0,
            ),
        ),
    ),
    "gpt2": Family(
        (
            Layout({"c_attn": "q k v"}, "c_proj", ("num_heads",), ("split_size",)),
            Layout({"q_attn": "q", "c_attn": "k v"}, "c_proj", ("num_heads",), ("split_size",)),
        ),
        (
            Plan(
                {"attn": "ln_1", "crossattention": "ln_cross_attn", "mlp": "ln_2"},
                (Mlp({"c_fc": "up"}, "c_proj", "act"),),
                pre_norm=True,
                last_norm="ln_f",
            ),
        ),
    ),
    "mistral": Family((replace(_LLAMA, span=lambda module: module.config.sliding_window),), (_LLAMA_BLOCK,)),
    "modernbert": Family(
        (Layout({"Wqkv": "q k v"}, "Wo"),),
        (
            Plan(
                {"attn": "attn_norm", "mlp": "mlp_norm"},
                (Mlp({"Wi": "gate up"}, "Wo", "act"),),
                pre_norm=True,
                first_norm="embeddings.norm",
                last_norm="final_norm",
            ),
        ),
    ),
    "mpnet": Family(
        (Layout(_SHORT, "o", *_SIZES, shared_bias=True, stand_in="MPNet"),),
        (replace(_BERT_BLOCK, sublayers={"attention.attn": "attention.LayerNorm", "": "output.LayerNorm"}),),
    ),
    "t5": Family(
        (Layout(_SHORT, "o", widths=("inner_dim",), shared_bias=True),),
        (
            Plan(
                {
                    "layer.0.SelfAttention": "layer.0.layer_norm",
                    "layer.1.EncDecAttention": "layer.1.layer_norm",
                    "layer.1.DenseReluDense": "layer.1.layer_norm",
                    "layer.2.DenseReluDense": "layer.2.layer_norm",
                },
                (Mlp({"wi": "up"}, "wo", "act"), Mlp({"wi_0": "gate", "wi_1": "up"}, "wo", "act")),
                pre_norm=True,
                last_norm="final_layer_norm",
            ),
        ),
    ),
    "vit": Family(
        (_VIT,),
        (Plan({"attention": "layernorm_before", "mlp": "layernorm_after"}, (_FC,), True, last_norm="layernorm"),),
    ),
    "wav2vec2": Family(
        (_BART,),
        (
            _WAV2VEC2_BLOCK,
            replace(
                _WAV2VEC2_BLOCK,
                pre_norm=True,
                first_norm=None,
                last_norm="layer_norm",
                when=lambda block: block.adapter_layer is None,
            ),
        ),
    ),
    "whisper": Family((_BART,), (Plan(_BART_NORMS, (_FC,), pre_norm=True, last_norm="layer_norm"),)),
}

# A family with no row has its heads found if one of these layouts fits, and nothing else.
OTHERS = Family(
    tuple(
        replace(layout, counts=() if layout.shared_bias else ("num_heads", "num_attention_heads", "n_heads"))
        for layout in (
            *(layout for family in FAMILIES.values() for layout in family.layouts if not layout.stand_in),
            Layout(_QKV, "dense"),
            Layout({"qkv_proj": "q k v"}, "o_proj", counts_by_config=True),
            _NEOX,
        )
    ),
    (),
)
