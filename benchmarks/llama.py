"""GPT-2 and Llama models on llama.cpp, through its C interface.

pip compiles llama-cpp-python for the processor that it runs on. Ready-made builds may use no AVX at all.
"""

import ctypes
import logging
from functools import partial

import numpy as np
import torch

from benchmarks.runtimes import cached

CONTEXT = 512


class LlamaCpp:
    """One sequence at a time. Tokens go in and logits come out, so no tokenizer is needed."""

    def __init__(self, model, folder, precision, flash_attention):
        import llama_cpp

        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        self.library, self.vocabulary = llama_cpp, model.config.vocab_size
        llama_cpp.llama_backend_init()
        path = cached(folder / "float32.gguf", partial(_write_gguf, model))
        if precision == "int8":
            path = cached(folder / "q8_0.gguf", partial(_write_q8_0, path))
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = settings.n_ubatch = CONTEXT
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int(flash_attention)
        weights = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self.context = weights and llama_cpp.llama_init_from_model(weights, settings)
        if not self.context:
            raise SystemExit(f"llama.cpp cannot open {path}")

    def prompt(self, tokens):
        """The logits after the last token."""
        self._forget()
        return self._feed(tokens)

    def generate(self, tokens, count):
        chosen = [int(self.prompt(tokens).argmax())]
        while len(chosen) < count:
            chosen.append(int(self._feed(chosen[-1:]).argmax()))
        return chosen

    def all_logits(self, tokens):
        self._forget()
        return self._feed(tokens, wanted=(ctypes.c_int8 * len(tokens))(*[1] * len(tokens)))

    def _forget(self):
        self.library.llama_memory_clear(self.library.llama_get_memory(self.context), False)

    def _feed(self, tokens, wanted=None):
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        batch = self.library.llama_batch_get_one(ids, len(tokens))
        batch.logits = wanted
        if status := self.library.llama_decode(self.context, batch):
            raise SystemExit(f"llama_decode gave {status}")
        shape = (len(tokens) if wanted else 1, self.vocabulary)
        return np.ctypeslib.as_array(self.library.llama_get_logits(self.context), shape)


def _write_q8_0(source, path):
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp cannot quantize {source}")


def _write_gguf(model, path):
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
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight.detach().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
