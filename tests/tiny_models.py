"""Tiny random models of the transformers families, and inputs for them. Nothing is downloaded."""

import torch
import transformers

VOCAB = 64
_TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_DECODER = {**SMALL, **_TOKENS, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8, "hidden_size": 48}
_IMAGES = {**SMALL, "image_size": 16, "patch_size": 8}
_TWO_STACKS = {
    **_TOKENS,
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "decoder_start_token_id": 1,
}

# Two layers a stack. Four heads of size 8, or six in BLOOM and, on two KV heads, in the Llama-like families.
_RECIPES = {
    "bert": ("BertForSequenceClassification", {**SMALL, **_TOKENS}),
    "roberta": ("RobertaForMaskedLM", {**SMALL, **_TOKENS}),
    "electra": ("ElectraForSequenceClassification", {**SMALL, **_TOKENS, "embedding_size": 16}),
    "mpnet": ("MPNetModel", {**SMALL, **_TOKENS}),
    "albert": ("AlbertForSequenceClassification", {**SMALL, **_TOKENS, "embedding_size": 16, "num_hidden_groups": 2}),
    "deberta_v2": (
        "DebertaV2ForSequenceClassification",
        {
            **SMALL,
            **_TOKENS,
            "pooler_hidden_size": 32,
            "relative_attention": True,
            "pos_att_type": ["p2c", "c2p"],
            "position_buckets": 8,
            "share_att_key": True,
        },
    ),
    "distilbert": (
        "DistilBertForSequenceClassification",
        {**_TOKENS, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    ),
    "modernbert": (
        "ModernBertForMaskedLM",
        {**SMALL, **_TOKENS, "cls_token_id": 1, "sep_token_id": 2, "local_attention": 4},
    ),
    "nomic_bert": ("NomicBertForSequenceClassification", {**SMALL, **_TOKENS}),
    "gpt2": ("GPT2LMHeadModel", {**_TOKENS, "n_embd": 32, "n_layer": 2, "n_head": 4}),
    "bloom": ("BloomForCausalLM", {**_TOKENS, "hidden_size": 48, "n_layer": 2, "n_head": 6}),
    "vit": ("ViTForImageClassification", _IMAGES),
    "dinov2": ("Dinov2Model", _IMAGES),
    "t5": (
        "T5ForConditionalGeneration",
        {**_TOKENS, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    ),
    "bart": ("BartForConditionalGeneration", {**_TWO_STACKS, "forced_eos_token_id": None}),
    "marian": ("MarianMTModel", {**_TWO_STACKS, "forced_eos_token_id": None, "scale_embedding": True}),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**_TWO_STACKS, "num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None},
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        {
            **SMALL,
            **_TOKENS,
            "conv_dim": (8, 8),
            "conv_kernel": (4, 3),
            "conv_stride": (4, 2),
            "num_conv_pos_embeddings": 4,
            "num_conv_pos_embedding_groups": 2,
            "mask_time_prob": 0.0,
            "layerdrop": 0.0,
        },
    ),
    "llama": ("LlamaForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", {**_DECODER, "sliding_window": 4}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**_DECODER, "sliding_window": 4, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    ),
    "gemma3": (
        "Gemma3ForCausalLM",
        {
            **_DECODER,
            "sliding_window": 4,
            "layer_types": ["sliding_attention", "full_attention"],
            "query_pre_attn_scalar": 12,
        },
    ),
    "phi3": ("Phi3ForCausalLM", {**_DECODER, "partial_rotary_factor": 0.5}),
}

FAMILIES = tuple(_RECIPES)
CAUSAL = ("gpt2", "bloom", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3")
SEQ2SEQ = ("t5", "bart", "marian", "whisper")
GENERATING = (*CAUSAL, *SEQ2SEQ)


def tiny_model(family, *, seed=0, architecture=None, **config):
    """A stock model in eval mode. `config` overrides its settings, `attn_implementation` among them."""
    default, settings = _RECIPES[family]
    model_class = getattr(transformers, architecture or default)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return with_lively_weights(model_class(model_class.config_class(**{**settings, **config})))


def other_model(model_type, auto="AutoModel", **config):
    """A model of any type, with eager attention."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**SMALL, **_TOKENS, **config})
    return with_lively_weights(getattr(transformers, auto).from_config(config, attn_implementation="eager"))


def with_lively_weights(model):
    """Stock initialisation gives near-uniform attention and zero biases, which would hide most mistakes."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name in (getattr(model, "_keys_to_ignore_on_save", None) or ()):  # Marian's sinusoids
                continue
            if parameter.ndim == 2:
                parameter.normal_(std=1.0 if "relative_attention_bias" in name else 0.2)
            elif name.endswith("bias"):
                parameter.normal_(std=0.1)
    return model.eval()


def in_dtype(model, dtype):
    """As `from_pretrained` gives it. `to` would round the rotary frequencies too, which no checkpoint holds."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def tiny_inputs(family, *, batch=2, length=7, padded=True, seed=0):
    """Keyword arguments for a forward pass.

    With `padded`, the last text has two pad tokens: on the left for CAUSAL, else on the right. SEQ2SEQ models also get
    five `decoder_input_ids`. Images give 5 positions, Whisper's audio 10 and wav2vec2's `length`.
    """
    generator = torch.Generator().manual_seed(seed)
    if family in ("vit", "dinov2"):
        inputs = {"pixel_values": torch.randn(batch, 3, 16, 16, generator=generator)}
    elif family == "whisper":
        inputs = {"input_features": torch.randn(batch, 8, 20, generator=generator)}
    elif family == "wav2vec2":
        inputs = {"input_values": torch.randn(batch, 8 * length + 4, generator=generator)}
    else:
        keep = torch.ones(batch, length, dtype=torch.long)
        if padded:
            keep[-1, slice(2) if family in CAUSAL else slice(-2, None)] = 0
        ids = torch.randint(3, VOCAB, (batch, length), generator=generator)
        inputs = {"input_ids": ids * keep, "attention_mask": keep}
    if family in SEQ2SEQ:
        inputs["decoder_input_ids"] = torch.randint(3, VOCAB, (batch, 5), generator=generator)
    return inputs
