"""Where each family of transformers keeps its parts. A new family is one row of FAMILIES."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from headwise.models.adapters.layouts import BlockLayout, FeedForwardLayout, Location

Reads = Literal["first", "tokens"]  # of each text: its first slot alone, or that and its real tokens


def _sliding_window(location: Location, path: str = "sliding_window") -> int | None:
    """A module counts the query's own key."""
    return None if (span := location.find(path)) is None else span - 1


def _local_window(location: Location) -> int | None:
    """The model makes its masks from the config on each pass."""
    is_local = location.find("../attention_type") == "sliding_attention"
    return location.find("config.sliding_window") if is_local else None


@dataclass(frozen=True)
class AttentionLayout:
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
    subclass: str | None = None  # where it computes attention itself: the class in own_attention.py that does not
    scale: Callable[[Any], float] | None = None  # of the scores, if not `scaling` or else 1 / sqrt(head size)
    window: Callable[[Location], int | None] = _sliding_window  # how many keys a query sees on each side of its own
    rotation: str | None = None  # the path of the name by which it takes its angles from the model's rotary module
    when: Callable[[Any], bool] = lambda module: True


class TaskHead(NamedTuple):
    """A class with a task's head, which may not need the padded positions."""

    pooler: str | None = None  # a child that is handed every position
    reads: Callable[[Any], Reads | None] = lambda model: "first"  # None where it reads padding


@dataclass(frozen=True)
class ModelLayout:
    """What a family's base model does around its blocks. Paths start there, and may lead to nothing."""

    prefix: str  # of its classes' names
    output: str = "BaseModelOutput"
    blocks: str = "encoder.layer"
    embeddings: str = "embeddings"  # which holds the default position and token type ids
    tokens: str = "embeddings.word_embeddings"
    token_types: str | None = "embeddings.token_type_embeddings"
    positions: str | None = "embeddings.position_embeddings"
    projection: str | None = None
    rotary: str | None = None
    relative_bias: str | None = None
    buckets: str | None = None  # the function from distances to the rows of that bias
    pooler: str | None = "pooler"
    counts_past_padding: bool = False  # positions start after the padding id, and pass over padding tokens
    splits_texts: bool = False  # with no mask, a jump in the position ids starts another text
    tuple_keeps_none: bool = False
    classifier: TaskHead = TaskHead()  # noqa: RUF009
    multiple_choice: TaskHead = TaskHead()  # noqa: RUF009


class Family(NamedTuple):
    """An attention module or a block has the first of the layouts that fits it. With a `model`, it can be fused."""

    attention: tuple[AttentionLayout, ...]
    blocks: tuple[BlockLayout, ...]
    model: ModelLayout | None = None
    switches_to_eager: bool = False  # its `generate` does, when it needs the weights


_QKV = {"q_proj": "q", "k_proj": "k", "v_proj": "v"}
_SHORT = {"q": "q", "k": "k", "v": "v"}
_SIZES = ("num_attention_heads",), ("all_head_size",)
_BERT = AttentionLayout({"query": "q", "key": "k", "value": "v"}, "../output.dense", *_SIZES)
_BART = AttentionLayout(_QKV, "out_proj", ("num_heads",))
_VIT = AttentionLayout(_QKV, "o_proj", ("num_attention_heads",))
_LLAMA = AttentionLayout(_QKV, "o_proj")
_NEOX = AttentionLayout({"query_key_value": "q k v"}, "dense", interleaved=True)

_FC = FeedForwardLayout({"fc1": "up"}, "fc2", "activation_fn")
_GATED = FeedForwardLayout({"gate_proj": "gate", "up_proj": "up"}, "down_proj", "act_fn")

_BERT_BLOCK = BlockLayout(
    {
        "attention.self": "attention.output.LayerNorm",
        "crossattention.self": "crossattention.output.LayerNorm",
        "": "output.LayerNorm",
    },
    (FeedForwardLayout({"intermediate.dense": "up"}, "output.dense", "intermediate.intermediate_act_fn"),),
    first_norm="../embeddings.LayerNorm",
)
_BART_NORMS = {"self_attn": "self_attn_layer_norm", "encoder_attn": "encoder_attn_layer_norm", "": "final_layer_norm"}
_LLAMA_BLOCK = BlockLayout(
    {"self_attn": "input_layernorm", "mlp": "post_attention_layernorm"}, (_GATED,), pre_norm=True, last_norm="norm"
)
_WAV2VEC2_BLOCK = BlockLayout(
    {"attention": "layer_norm", "feed_forward": "final_layer_norm"},
    (FeedForwardLayout({"intermediate_dense": "up"}, "output_dense", "intermediate_act_fn"),),
    first_norm="layer_norm",
    when=lambda block: not hasattr(block, "adapter_layer"),
)

_BERT_MODEL = ModelLayout("Bert", "BaseModelOutputWithPoolingAndCrossAttentions", splits_texts=True)
_ROBERTA_MODEL = replace(_BERT_MODEL, prefix="Roberta", counts_past_padding=True, classifier=TaskHead("classifier"))
_POOLINGS: dict[str, Reads] = {"cls": "first", "mean": "tokens"}

# Keyed by the family's package in transformers.models.
FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("llama", "qwen2", "qwen3"), Family((_LLAMA,), (_LLAMA_BLOCK,))),
    "albert": Family(
        (replace(_BERT, output="dense", other_parts=("LayerNorm",)),),
        (
            BlockLayout(
                {"attention": "attention.LayerNorm", "": "full_layer_layer_norm"},
                (FeedForwardLayout({"ffn": "up"}, "ffn_output", "activation"),),
                first_norm="../embeddings.LayerNorm",
                depth=4,
            ),
        ),
    ),
    "bart": Family((_BART,), (BlockLayout(_BART_NORMS, (_FC,), first_norm="layernorm_embedding"),)),
    "bert": Family((_BERT,), (_BERT_BLOCK,), _BERT_MODEL),
    "bloom": Family(
        (
            replace(
                _NEOX,
                counts=("num_heads",),
                shared_bias=True,
                subclass="Bloom",
                when=lambda module: not (module.slow_but_exact and module.pretraining_tp > 1),  # never calls `dense`
            ),
        ),
        (
            BlockLayout(
                {"self_attention": "input_layernorm", "mlp": "post_attention_layernorm"},
                (FeedForwardLayout({"dense_h_to_4h": "up"}, "dense_4h_to_h", "gelu_impl", adds_residual=True),),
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
                subclass="Deberta",
                scale=lambda m: (m.attention_head_size * (1 + len({"c2p", "p2c"} & {*m.pos_att_type}))) ** -0.5,
            ),
        ),
        (_BERT_BLOCK,),
    ),
    "dinov2": Family(
        (_VIT,),
        (
            BlockLayout(
                {"attention": "norm1", "mlp": "norm2"},
                (_FC, _GATED),
                pre_norm=True,
                last_norm="../layernorm",
                output_scales={"attention": "layer_scale1.lambda1", "mlp": "layer_scale2.lambda1"},
            ),
        ),
    ),
    "distilbert": Family(
        (AttentionLayout({"q_lin": "q", "k_lin": "k", "v_lin": "v"}, "out_lin", ("n_heads",)),),
        (
            BlockLayout(
                {"attention": "sa_layer_norm", "ffn": "output_layer_norm"},
                (FeedForwardLayout({"lin1": "up"}, "lin2", "activation"),),
                first_norm="../embeddings.LayerNorm",
            ),
        ),
        ModelLayout("DistilBert", blocks="transformer.layer", token_types=None, pooler=None),
    ),
    "electra": Family(
        (_BERT,),
        (_BERT_BLOCK,),
        replace(
            _BERT_MODEL,
            prefix="Electra",
            output="BaseModelOutputWithPastAndCrossAttentions",
            projection="embeddings_project",
            pooler=None,
            classifier=TaskHead("classifier"),
            multiple_choice=TaskHead(
                "sequence_summary", lambda model: "first" if model.sequence_summary.summary_type == "first" else None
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
            AttentionLayout({"c_attn": "q k v"}, "c_proj", ("num_heads",), ("split_size",)),
            AttentionLayout({"q_attn": "q", "c_attn": "k v"}, "c_proj", ("num_heads",), ("split_size",)),
        ),
        (
            BlockLayout(
                {"attn": "ln_1", "crossattention": "ln_cross_attn", "mlp": "ln_2"},
                (FeedForwardLayout({"c_fc": "up"}, "c_proj", "act"),),
                pre_norm=True,
                last_norm="ln_f",
            ),
        ),
    ),
    "mistral": Family(
        (replace(_LLAMA, window=partial(_sliding_window, path="config.sliding_window")),), (_LLAMA_BLOCK,)
    ),
    "modernbert": Family(
        (AttentionLayout({"Wqkv": "q k v"}, "Wo", window=_local_window, rotation="../attention_type"),),
        (
            BlockLayout(
                {"attn": "attn_norm", "mlp": "mlp_norm"},
                (FeedForwardLayout({"Wi": "gate up"}, "Wo", "act"),),
                pre_norm=True,
                first_norm="embeddings.norm",
                last_norm="final_norm",
            ),
        ),
        ModelLayout(
            "ModernBert",
            blocks="layers",
            tokens="embeddings.tok_embeddings",
            token_types=None,
            positions=None,
            rotary="rotary_emb",
            pooler=None,
            classifier=TaskHead(reads=lambda model: _POOLINGS.get(model.config.classifier_pooling)),
            multiple_choice=TaskHead(
                reads=lambda model: "tokens" if model.config.classifier_pooling in _POOLINGS else None
            ),
        ),
    ),
    "mpnet": Family(
        (AttentionLayout(_SHORT, "o", *_SIZES, shared_bias=True, subclass="MPNet"),),
        (replace(_BERT_BLOCK, sublayers={"attention.attn": "attention.LayerNorm", "": "output.LayerNorm"}),),
        ModelLayout(
            "MPNet",
            "BaseModelOutputWithPooling",
            token_types=None,
            relative_bias="encoder.relative_attention_bias",
            buckets="encoder.relative_position_bucket",
            counts_past_padding=True,
            tuple_keeps_none=True,
            classifier=TaskHead("classifier"),
        ),
    ),
    "roberta": Family((_BERT,), (_BERT_BLOCK,), _ROBERTA_MODEL),
    "t5": Family(
        (AttentionLayout(_SHORT, "o", widths=("inner_dim",), shared_bias=True),),
        (
            BlockLayout(
                {
                    "layer.0.SelfAttention": "layer.0.layer_norm",
                    "layer.1.EncDecAttention": "layer.1.layer_norm",
                    "layer.1.DenseReluDense": "layer.1.layer_norm",
                    "layer.2.DenseReluDense": "layer.2.layer_norm",
                },
                (
                    FeedForwardLayout({"wi": "up"}, "wo", "act"),
                    FeedForwardLayout({"wi_0": "gate", "wi_1": "up"}, "wo", "act"),
                ),
                pre_norm=True,
                last_norm="final_layer_norm",
            ),
        ),
    ),
    "vit": Family(
        (_VIT,),
        (
            BlockLayout(
                {"attention": "layernorm_before", "mlp": "layernorm_after"}, (_FC,), True, last_norm="layernorm"
            ),
        ),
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
    "whisper": Family(
        (_BART,), (BlockLayout(_BART_NORMS, (_FC,), pre_norm=True, last_norm="layer_norm"),), switches_to_eager=True
    ),
    "xlm_roberta": Family((_BERT,), (_BERT_BLOCK,), replace(_ROBERTA_MODEL, prefix="XLMRoberta")),
}

# Per-token sinks and block selection change the answer. Any other module that asks for them is refused as it runs.
UNSUPPORTED_OPTIONS = {"sinks": r"Inkling2\w*(Sliding|Full)Attention", "block_indices": "MiniMaxM3VLAttention"}

# A family with no row has its heads found if one of these layouts fits, and nothing else.
OTHERS = Family(
    tuple(
        replace(
            layout,
            counts=() if layout.shared_bias else ("num_heads", "num_attention_heads", "n_heads"),
            window=_sliding_window,
            rotation=None,
        )
        for layout in (
            *(layout for family in FAMILIES.values() for layout in family.attention if not layout.subclass),
            AttentionLayout(_QKV, "dense"),
            AttentionLayout({"qkv_proj": "q k v"}, "o_proj", counts_by_config=True),
            _NEOX,
        )
    ),
    (),
)
