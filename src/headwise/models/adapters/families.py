"""Where each family of transformers keeps its parts. A new family is one row of FAMILIES."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import nn

from headwise.models.adapters import distances, pooling
from headwise.models.adapters.layouts import BlockLayout, FeedForwardLayout, Location
from headwise.models.adapters.model_layouts import LanguageModelLayout, LastToken, ModelLayout, Reads, TaskHead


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


def _deberta_position_inputs(attention: Any) -> dict[str, str]:
    terms = {"c2p": ("k", "pos_key_proj"), "p2c": ("q", "pos_query_proj")}
    used = [terms[term] for term in terms if attention.relative_attention and term in attention.pos_att_type]
    return {role: role if attention.share_att_key else own for role, own in used}


def _adds_its_positions(embeddings: Any) -> bool:
    return getattr(embeddings, "position_biased_input", False) or not getattr(embeddings, "position_embeddings", None)


def _is_usual_deberta(model: Any) -> bool:
    """A layer reads as many rows of the relative positions as its own span says."""
    rows = getattr(getattr(model.encoder, "rel_embeddings", None), "num_embeddings", None)
    reads_all = all(2 * part.pos_ebd_size == rows for part in model.modules() if hasattr(part, "pos_ebd_size"))
    return model.z_steps <= 1 and _adds_its_positions(model.embeddings) and reads_all


def _is_t5_side(model: Any, is_decoder: bool) -> bool:
    """One class serves for both, and each of its parts is told which. A flag can switch the relative bias off."""
    parts = model.config, *model.modules()
    adds_bias = all(part.has_relative_attention_bias for part in parts if hasattr(part, "relative_attention_bias"))
    return adds_bias and all(getattr(part, "is_decoder", is_decoder) == is_decoder for part in parts)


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
    position_inputs: Callable[[Any], Mapping[str, str]] = lambda module: {}  # likewise
    when: Callable[[Any], bool] = lambda module: True


class Family(NamedTuple):
    """An attention module, a block or a model has the first of the layouts that fits it. A model's lets it be fused."""

    attention: tuple[AttentionLayout, ...]
    blocks: tuple[BlockLayout, ...]
    models: tuple[ModelLayout, ...] = ()
    switches_to_eager: bool = False  # its `generate` does, when it needs the weights


_QKV = {"q_proj": "q", "k_proj": "k", "v_proj": "v"}
_SHORT = {"q": "q", "k": "k", "v": "v"}
_SIZES = ("num_attention_heads",), ("all_head_size",)
_BERT = AttentionLayout({"query": "q", "key": "k", "value": "v"}, "../output.dense", *_SIZES)
_BART = AttentionLayout(_QKV, "out_proj", ("num_heads",))
_CLIP = replace(_BART, scale=lambda module: module.scale)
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
_CLIP_BLOCK = BlockLayout(
    {"self_attn": "layer_norm1", "mlp": "layer_norm2"}, (_FC,), pre_norm=True, last_norm="../final_layer_norm"
)
_HEAD_NORMS = {"query_norm": "q_norm", "key_norm": "k_norm"}
_WAV2VEC2_BLOCK = BlockLayout(
    {"attention": "layer_norm", "feed_forward": "final_layer_norm"},
    (FeedForwardLayout({"intermediate_dense": "up"}, "output_dense", "intermediate_act_fn"),),
    first_norm="layer_norm",
    when=lambda block: not hasattr(block, "adapter_layer"),
)

_POOLINGS: dict[str, Reads] = {"cls": "first", "mean": "tokens"}


def _heads(classifier: TaskHead = TaskHead(), multiple_choice: TaskHead = TaskHead()) -> dict[str, TaskHead]:  # noqa: B008
    return {"ForSequenceClassification": classifier, "ForMultipleChoice": multiple_choice}


_BERT_MODEL = ModelLayout(
    "Bert", "BaseModelOutputWithPoolingAndCrossAttentions", splits_texts=True, task_heads=_heads()
)
_ROBERTA_MODEL = replace(
    _BERT_MODEL, prefix="Roberta", counts_past_padding=True, task_heads=_heads(TaskHead("classifier"))
)
_BARE = ModelLayout("", embeddings=None, tokens=None, token_types=None, positions=None, pooler=None)
_TOWER = replace(_BARE, output="BaseModelOutputWithPooling", blocks="encoder.layers", ties_last_state=False)
_TEXT_TOWER = replace(
    _TOWER, embeddings="embeddings", tokens="embeddings.token_embedding", positions="embeddings.position_embedding"
)
_IMAGE_TOWER = replace(_TOWER, convolutions=("embeddings.patch_embedding",), patches="embeddings")
_VIT_MODEL = replace(_IMAGE_TOWER, convolutions=("embeddings.patch_embeddings.projection",))


def _decoder(prefix: str, language_model: LanguageModelLayout | None = None, **differences: Any) -> ModelLayout:
    classifier = TaskHead("score", lambda model: LastToken(model.config.get_text_config().pad_token_id))
    usual = replace(
        _BARE,
        prefix=prefix,
        output="BaseModelOutputWithPast",
        blocks="layers",
        causal=True,
        tokens="embed_tokens",
        rotary="rotary_emb",
        splits_texts=True,
        task_heads={"ForSequenceClassification": classifier},
        language_model=language_model or LanguageModelLayout(f"{prefix}ForCausalLM"),
    )
    return replace(usual, **differences)


def _gemma(prefix: str, language_model: str) -> ModelLayout:
    capped = LanguageModelLayout(language_model, softcap="config.final_logit_softcapping")
    return _decoder(prefix, capped, token_scale="embed_tokens.embed_scale", returns_unwanted_cache=True)


def _two_stacks(
    prefix: str,
    language_model: LanguageModelLayout,
    encoder: Mapping[str, Any] = {},
    decoder: Mapping[str, Any] = {},
    **both: Any,
) -> tuple[ModelLayout, ModelLayout]:
    """An encoder and a decoder, by how they differ from BART's."""
    usual = replace(_BARE, prefix=prefix, suffix="Encoder", blocks="layers")
    usual = replace(usual, tokens="embed_tokens", positions="embed_positions")
    output = "BaseModelOutputWithPastAndCrossAttentions"
    crossing = replace(usual, suffix="Decoder", output=output, causal=True, crosses=True, language_model=language_model)
    return replace(usual, **both, **encoder), replace(crossing, **both, **decoder)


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
    "bart": Family(
        (_BART,),
        (BlockLayout(_BART_NORMS, (_FC,), first_norm="layernorm_embedding"),),
        _two_stacks(
            "Bart",
            LanguageModelLayout("BartForConditionalGeneration", "model.decoder", bias="final_logits_bias"),
            token_scale="embed_tokens.embed_scale",
            first_position="embed_positions.offset",
        ),
    ),
    "bert": Family((_BERT,), (_BERT_BLOCK,), (_BERT_MODEL,)),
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
    "clip": Family(
        (_CLIP,),
        (replace(_CLIP_BLOCK, first_norm="../pre_layrnorm"),),
        (
            replace(_TEXT_TOWER, prefix="CLIPText", causal=True, own_pooling=pooling.CLIP_TEXT),
            replace(_IMAGE_TOWER, prefix="CLIPVision", own_pooling=pooling.CLIP_IMAGE),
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
                position_inputs=_deberta_position_inputs,
            ),
        ),
        (_BERT_BLOCK,),
        (
            ModelLayout(
                "DebertaV2",
                when=_is_usual_deberta,
                relative_states="encoder.rel_embeddings",
                relative_norm="encoder.LayerNorm",
                buckets=distances.deberta_buckets,
                padding_sees_all=True,
                pooler=None,
                task_heads=_heads(TaskHead("pooler"), TaskHead("pooler")),
            ),
        ),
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
        (replace(_VIT_MODEL, prefix="Dinov2", blocks="encoder.layer", own_pooling=pooling.CLASS_TOKEN),),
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
        (ModelLayout("DistilBert", blocks="transformer.layer", token_types=None, pooler=None, task_heads=_heads()),),
    ),
    "electra": Family(
        (_BERT,),
        (_BERT_BLOCK,),
        (
            replace(
                _BERT_MODEL,
                prefix="Electra",
                output="BaseModelOutputWithPastAndCrossAttentions",
                projection="embeddings_project",
                pooler=None,
                task_heads=_heads(
                    TaskHead("classifier"),
                    TaskHead(
                        "sequence_summary",
                        lambda model: "first" if model.sequence_summary.summary_type == "first" else None,
                    ),
                ),
            ),
        ),
    ),
    "gemma2": Family(
        (replace(_QWEN, softcap="attn_logit_softcapping"),), (_GEMMA_BLOCK,), (_gemma("Gemma2", "Gemma2ForCausalLM"),)
    ),
    "gemma3": Family(
        (replace(_QWEN, rotation=_layer_type),),
        (replace(_GEMMA_BLOCK, head_norms=_HEAD_NORMS),),
        (_gemma("Gemma3Text", "Gemma3ForCausalLM"),),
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
        (
            _decoder(
                "GPT2",
                LanguageModelLayout("GPT2LMHeadModel"),
                output="BaseModelOutputWithPastAndCrossAttentions",
                blocks="h",
                tokens="wte",
                token_types="wte",
                positions="wpe",
                rotary=None,
            ),
        ),
    ),
    "llama": Family((_LLAMA,), (_LLAMA_BLOCK,), (_decoder("Llama", returns_unwanted_cache=True),)),
    "marian": Family(
        (_BART,),
        (BlockLayout(_BART_NORMS, (_FC,)),),
        _two_stacks(
            "Marian",
            LanguageModelLayout("MarianMTModel", "model.decoder", bias="final_logits_bias"),
            decoder={"scales_embeds": True},
            token_scale="embed_scale",
        ),
    ),
    "mistral": Family((replace(_LLAMA, window=_config_window),), (_LLAMA_BLOCK,), (_decoder("Mistral"),)),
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
        (
            ModelLayout(
                "ModernBert",
                blocks="layers",
                tokens="embeddings.tok_embeddings",
                token_types=None,
                positions=None,
                rotary="rotary_emb",
                pooler=None,
                task_heads=_heads(
                    TaskHead(reads=lambda model: _POOLINGS.get(model.config.classifier_pooling)),
                    TaskHead(reads=lambda model: "tokens" if model.config.classifier_pooling in _POOLINGS else None),
                ),
            ),
        ),
    ),
    "mpnet": Family(
        (AttentionLayout(_SHORT, "o", *_SIZES, shared_bias=True, subclass="MPNet"),),
        (replace(_BERT_BLOCK, sublayers={"attention.attn": "attention.LayerNorm", "": "output.LayerNorm"}),),
        (
            ModelLayout(
                "MPNet",
                "BaseModelOutputWithPooling",
                token_types=None,
                relative_bias="encoder.relative_attention_bias",
                buckets=distances.mpnet_buckets,
                counts_past_padding=True,
                tuple_keeps_none=True,
                task_heads=_heads(TaskHead("classifier")),
            ),
        ),
    ),
    "nomic_bert": Family(
        (_LLAMA,),
        (
            BlockLayout(
                {"self_attn": "post_attention_layernorm", "mlp": "post_mlp_layernorm"},
                (_GATED,),
                first_norm="embeddings.LayerNorm",
            ),
        ),
        (
            ModelLayout(
                "NomicBert",
                "BaseModelOutputWithPooling",
                when=lambda model: len(model.layers) <= model.config.num_hidden_layers,
                blocks="layers",
                embeddings=None,
                positions=None,
                rotary="rotary_emb",
                task_heads={"ForSequenceClassification": TaskHead()},
            ),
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
        (_decoder("Phi3"),),
    ),
    "qwen2": Family((_QWEN,), (_LLAMA_BLOCK,), (_decoder("Qwen2"),)),
    "qwen3": Family((_QWEN,), (replace(_LLAMA_BLOCK, head_norms=_HEAD_NORMS),), (_decoder("Qwen3"),)),
    "roberta": Family((_BERT,), (_BERT_BLOCK,), (_ROBERTA_MODEL,)),
    "siglip": Family(
        (_CLIP,),
        (
            replace(_CLIP_BLOCK, when=lambda block: not hasattr(block.self_attn.config, "image_size")),
            replace(_CLIP_BLOCK, last_norm="../post_layernorm"),
        ),
        (
            replace(_TEXT_TOWER, prefix="SiglipText", own_pooling=pooling.SIGLIP_TEXT),
            replace(_IMAGE_TOWER, prefix="SiglipVision", own_pooling=pooling.SIGLIP_IMAGE),
        ),
    ),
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
                rms_norm="T5LayerNorm",
            ),
        ),
        _two_stacks(
            "T5",
            LanguageModelLayout(
                "T5ForConditionalGeneration",
                "decoder",
                scale=lambda model: model.model_dim**-0.5 if model.config.scale_decoder_outputs else 1.0,
            ),
            encoder={
                "when": lambda model: _is_t5_side(model, is_decoder=False),
                "wrapper": "T5EncoderModel",
                "output": "BaseModelOutputWithPastAndCrossAttentions",
            },
            decoder={"when": lambda model: _is_t5_side(model, is_decoder=True)},
            suffix="Stack",
            blocks="block",
            positions=None,
            relative_bias="block.0.layer.0.SelfAttention.relative_attention_bias",
            buckets=distances.t5_buckets,
        ),
    ),
    "vit": Family(
        (_VIT,),
        (
            BlockLayout(
                {"attention": "layernorm_before", "mlp": "layernorm_after"}, (_FC,), True, last_norm="layernorm"
            ),
        ),
        (
            replace(
                _VIT_MODEL,
                prefix="ViT",
                blocks="layers",
                pooler="pooler",
                task_heads={"ForImageClassification": TaskHead()},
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
        (_BART,),
        (BlockLayout(_BART_NORMS, (_FC,), pre_norm=True, last_norm="layer_norm"),),
        _two_stacks(
            "Whisper",
            LanguageModelLayout("WhisperForConditionalGeneration", "model.decoder", "proj_out"),
            encoder={
                "tokens": None,
                "convolutions": ("conv1", "conv2"),
                "activation": nn.functional.gelu,
                "ignores_mask": True,
            },
            decoder={"splits_texts": True},
        ),
        switches_to_eager=True,
    ),
    "xlm_roberta": Family((_BERT,), (_BERT_BLOCK,), (replace(_ROBERTA_MODEL, prefix="XLMRoberta"),)),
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
            scale=None,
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
