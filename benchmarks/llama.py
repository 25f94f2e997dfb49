"""GPT-2 and Llama models on llama.cpp, through its C interface.

pip compiles llama-cpp-python for the processor that it runs on. Ready-made builds may use no AVX at all.
"""

import ctypes
import logging
import weakref
import zlib
from functools import cache

import numpy as np
import torch

from benchmarks.runtimes import cached

FORMATS = {"int8": "Q8_0", "int4": "Q4_0", "float32": "F32", "bfloat16": "BF16", "float16": "F16"}
ATTENTIONS = ("plain", "flash", "q8-keys")  # the last is plain, with the cache's keys in Q8_0
_BATCH = 512  # llama.cpp's own default


@cache
def library():
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama_cpp.llama_backend_init()
    return llama_cpp


def features():
    """The instructions and kernels that it was compiled with."""
    return library().llama_print_system_info().decode().replace(" = 1 |", "").strip()


class Weights:
    def __init__(self, path):
        self.path, llama = path, library()
        self.handle = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        if not self.handle:
            raise SystemExit(f"llama.cpp cannot open {path}")
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.handle))
        weakref.finalize(self, llama.llama_model_free, self.handle)


class Context:
    """One sequence of at most `length` tokens. Tokens go in and logits come out, so no tokenizer is needed."""

    def __init__(self, weights, length, attention="plain"):
        self.weights, self.attention, self.library = weights, attention, library()
        settings = self.library.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = length, length, _BATCH
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int(attention == "flash")
        if attention == "q8-keys":
            settings.type_k = self.library.GGML_TYPE_Q8_0
        self.handle = self.library.llama_init_from_model(weights.handle, settings)
        if not self.handle:
            raise SystemExit(f"llama.cpp cannot run {weights.path}")
        self.remembered = 0
        weakref.finalize(self, self.library.llama_free, self.handle)

    def remember(self, tokens):
        """Every later prompt begins with these. Their cache is kept in a file, as reading a long prompt is slow."""
        ids, source = _ids(tokens), self.weights.path

        def write(path):
            self._feed(tokens)
            self.library.llama_state_seq_save_file(self.handle, bytes(path), 0, ids, len(ids))

        name = f"{source.stem}-{self.attention}-{zlib.crc32(ids):08x}.state"
        path, count = cached(source.parent / "prompts" / name, write), ctypes.c_size_t()
        if not self.library.llama_state_seq_load_file(self.handle, bytes(path), 0, ids, len(ids), ctypes.byref(count)):
            raise SystemExit(f"llama.cpp cannot read {path}")
        self.remembered = len(tokens)

    def generate(self, prompt, count):
        """Greedily, with no sampler."""
        self._rewind()
        chosen = [int(self._feed(prompt[self.remembered :]).argmax())]
        while len(chosen) < count:
            chosen.append(int(self._feed(chosen[-1:]).argmax()))
        return chosen

    def all_logits(self, tokens):
        self._rewind()
        return self._feed(tokens, wanted=(ctypes.c_int8 * len(tokens))(*[1] * len(tokens)))

    def _rewind(self):
        self.library.llama_memory_seq_rm(self.library.llama_get_memory(self.handle), 0, self.remembered, -1)

    def _feed(self, tokens, wanted=None):
        ids = _ids(tokens)
        batch = self.library.llama_batch_get_one(ids, len(tokens))
        batch.logits = wanted
        if status := self.library.llama_decode(self.handle, batch):
            raise SystemExit(f"llama_decode gave {status}")
        shape = (len(tokens) if wanted else 1, self.weights.vocabulary)
        return np.ctypeslib.as_array(self.library.llama_get_logits(self.handle), shape)


def _ids(tokens):
    return (ctypes.c_int32 * len(tokens))(*tokens)


def quantize(source, path):
    """To the format that `path` is named after."""
    settings = library().llama_model_quantize_default_params()
    settings.ftype = getattr(library(), f"LLAMA_FTYPE_{'ALL' if path.stem == 'F32' else 'MOSTLY'}_{path.stem}")
    if library().llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp cannot quantize {source}")


def write_gguf(model, path):
    """In the model's dtype, float32 or bfloat16."""
    import gguf

    config, is_gpt2 = model.config, model.config.model_type == "gpt2"
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if is_gpt2:
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    family = gguf.MODEL_ARCH.GPT2 if is_gpt2 else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(family, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if is_gpt2 and weight.ndim == 2 and ".h." in name:  # Conv1D holds its transpose
            weight = weight.T
        elif name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        name, weight = names.get_name(name, (".weight", ".bias")), weight.detach().contiguous()
        if weight.dtype == torch.bfloat16 and weight.ndim == 2:  # NumPy has no such type
            writer.add_tensor(name, weight.view(torch.int16).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
