"""Where each family of transformers keeps its parts. A new family is one row of FAMILIES."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from headwise.models.adapters.layouts import BlockLayout, FeedForwardLayout, Location


class LastToken(NamedTuple):
    """Of each text: the last slot whose id is not this one, whatever the mask says."""

    padding_id: int | None


# Of each text: its first slot alone, that and its real tokens, so many of its last slots, or its last token.
Reads = Literal["first", "tokens"] | int | LastToken


def _sliding_window(location: Location, path: str = "sliding_window") -> int | None:
    """A module counts the query's own key."""
    return None if (span := location.find(path)) is None else span - 1


def _layer_type(location: Location) -> str | None:
    return dict(enumerate(location.find("config.layer_types") or ())).get(location.find("layer_idx"))


def _config_window(location: Location) -> int | None:
    """The model makes its masks from the config on each pass."""
    return _sliding_window(location, "config.sliding_window")


def _window_by_layer_type(location: Location) -> int | None:
    return _config_window(location) if _layer_type(location) == "sliding_attention" else None


def _local_window(location: Location) -> int | None:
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
    softcap: str | None = None  # the attribute that caps its scores
    rotation: Callable[[Location], str | None] = lambda location: None  # as in `Site`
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
    token_scale: str | None = None
    token_types: str | None = "embeddings.token_type_embeddings"
    positions: str | None = "embeddings.position_embeddings"
    projection: str | None = None
    rotary: str | None = None
    relative_bias: str | None = None
    buckets: str | None = None  # the function from distances to the rows of that bias
    pooler: str | None = "pooler"
    counts_past_padding: bool = False  # positions start after the padding id, and pass over padding tokens
    splits_texts: bool = False  # with no mask or cache, a jump in the position ids starts another text
    tuple_keeps_none: bool = False
    classifier: TaskHead = TaskHead()  # noqa: RUF009
    multiple_choice: TaskHead = TaskHead()  # noqa: RUF009
    language_model: str | None = None  # for a decoder: the class that adds the output layer
    logit_softcap: str | None = None
    returns_unwanted_cache: bool = False  # one that it was given, with use_cache=False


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
_LLAMA = AttentionLayout(_QKV, "o_proj", rotation=lambda location: "")
_QWEN = replace(_LLAMA, window=_window_by_layer_type)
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
_GEMMA_BLOCK = replace(
    _LLAMA_BLOCK,
    sublayers={"self_attn": "input_layernorm", "mlp": "pre_feedforward_layernorm"},
    output_norms={"self_attn": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"},
    norm_offset=1.0,
)
_HEAD_NORMS = {"query_norm": "q_norm", "key_norm": "k_norm"}
_WAV2VEC2_BLOCK = BlockLayout(
    {"attention": "layer_norm", "feed_forward": "final_layer_norm"},
    (FeedForwardLayout({"intermediate_dense": "up"}, "output_dense", "intermediate_act_fn"),),
    first_norm="layer_norm",
    when=lambda block: not hasattr(block, "adapter_layer"),
)

_BERT_MODEL = ModelLayout("Bert", "BaseModelOutputWithPoolingAndCrossAttentions", splits_texts=True)
_ROBERTA_MODEL = replace(_BERT_MODEL, prefix="Roberta", counts_past_padding=True, classifier=TaskHead("classifier"))
_POOLINGS: dict[str, Reads] = {"cls": "first", "mean": "tokens"}
_GEMMA_MODEL: dict[str, Any] = {
    "token_scale": "embed_tokens.embed_scale",
    "logit_softcap": "config.final_logit_softcapping",
    "returns_unwanted_cache": True,
}


def _decoder(prefix: str, **differences: Any) -> ModelLayout:
    usual = ModelLayout(
        prefix,
        "BaseModelOutputWithPast",
        blocks="layers",
        tokens="embed_tokens",
        token_types=None,
        positions=None,
        rotary="rotary_emb",
        pooler=None,
        splits_texts=True,
        classifier=TaskHead("score", lambda model: LastToken(model.config.get_text_config().pad_token_id)),
        language_model=f"{prefix}ForCausalLM",
    )
    return replace(usual, **differences)


# Keyed by the family's package in transformers.models.
FAMILIES: dict[str, Family] = {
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
        (replace(_QWEN, softcap="attn_logit_softcapping"),), (_GEMMA_BLOCK,), _decoder("Gemma2", **_GEMMA_MODEL)
    ),
    "gemma3": Family(
        (replace(_QWEN, rotation=_layer_type),),
        (replace(_GEMMA_BLOCK, head_norms=_HEAD_NORMS),),
        _decoder("Gemma3Text", language_model="Gemma3ForCausalLM", **_GEMMA_MODEL),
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
        _decoder(
            "GPT2",
            output="BaseModelOutputWithPastAndCrossAttentions",
            blocks="h",
            tokens="wte",
            token_types="wte",
            positions="wpe",
            rotary=None,
            language_model="GPT2LMHeadModel",
        ),
    ),
    "llama": Family((_LLAMA,), (_LLAMA_BLOCK,), _decoder("Llama", returns_unwanted_cache=True)),
    "mistral": Family((replace(_LLAMA, window=_config_window),), (_LLAMA_BLOCK,), _decoder("Mistral")),
    "modernbert": Family(
        (
            AttentionLayout(
                {"Wqkv": "q k v"}, "Wo", window=_local_window, rotation=lambda at: at.find("../attention_type")
            ),
        ),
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
    "phi3": Family(
        (replace(_LLAMA, inputs={"qkv_proj": "q k v"}, counts_by_config=True, window=_config_window),),
        (
            replace(
                _LLAMA_BLOCK,
                feed_forwards=(FeedForwardLayout({"gate_up_proj": "gate up"}, "down_proj", "activation_fn"),),
            ),
        ),
        _decoder("Phi3"),
    ),
    "qwen2": Family((_QWEN,), (_LLAMA_BLOCK,), _decoder("Qwen2")),
    "qwen3": Family((_QWEN,), (replace(_LLAMA_BLOCK, head_norms=_HEAD_NORMS),), _decoder("Qwen3")),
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
            softcap=None,
            rotation=lambda location: None,
        )
        for layout in (
            *(layout for family in FAMILIES.values() for layout in family.attention if not layout.subclass),
            AttentionLayout(_QKV, "dense"),
            _NEOX,
        )
    ),
    (),
)
