"""What a user does with each pickled thing, by public names alone. Version 0.1.0 gave the expected results."""

import importlib

import torch

import headwise as hw

IDS = torch.tensor([[5, 9, 3, 14, 7, 2], [8, 4, 11, 6, 0, 0]])
TEXTS = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}
PUBLIC_MODULES = ("headwise", "headwise.masks", "headwise.compat", "headwise.distributed")


def wave(*shape):
    """Inputs that depend on no random generator."""
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64) ** 1.5).sin().float().reshape(shape)


def inputs_of(model):
    if model.config.model_type == "whisper":
        return {"input_features": wave(2, 4, 12), "decoder_input_ids": IDS[:, :4]}
    return {**TEXTS, "decoder_input_ids": IDS[:, :4]} if model.config.is_encoder_decoder else TEXTS


def run(model):
    if hasattr(model, "config"):
        return model(**inputs_of(model)).logits
    if isinstance(model, torch.nn.Transformer):
        return model(wave(2, 6, 8), wave(2, 4, 8), src_key_padding_mask=IDS == 0, memory_key_padding_mask=IDS == 0)
    if isinstance(model, torch.nn.MultiheadAttention):
        return model(wave(2, 4, 8), wave(2, 6, 8), wave(2, 6, 8), key_padding_mask=IDS == 0)
    return model(wave(2, 6, 8), mask=hw.masks.causal())


def use_model(model):
    heads = hw.list_heads(model)
    found = {"heads": list(map(str, heads)), "weights": list(model.state_dict()), "output": run(model)}
    if hasattr(model, "config") and model.config.model_type == "llama":
        options = {"max_new_tokens": 2, "do_sample": False, "cache_implementation": "static", "prefill_chunk_size": 3}
        found["steps"] = model.generate(IDS[:1], output_logits=True, return_dict_in_generate=True, **options).logits
    with hw.record(model, heads[-1:]) as maps:
        run(model)
    with hw.gate_heads(model, {heads[0]: 0.5}):
        gated = run(model)
    return {**found, "map": maps[heads[-1]], "gated": gated, "cut again": run(hw.remove_heads(model, heads[:1]))}


def use_caches(stored):
    layer, growing, fixed = stored
    step = wave(2, 1, 8)
    return len(growing), layer(step, mask=hw.masks.causal(), cache=growing), layer(step, cache=fixed), growing.keys


def use_masks(masks):
    return {name: hw.attention_weights(wave(2, 2, 6, 4), wave(2, 2, 6, 4), mask) for name, mask in masks.items()}


def use_report(report):
    curves = [line.get_xydata().tolist() for line in report.plot().axes[0].lines]
    return report.to_dict(), report.speedup, report.heads.after, report.removed[0].layer, curves, "heads" in str(report)


def use_view(view):
    drawn = [image.get_array() for panel in view.figure("0.1").axes for image in panel.images]
    return view.notes, torch.tensor(drawn[0].tolist()), "Stored" in view.html, len(view.figure().axes) > 0


def use_names(names):
    return [name for (home, name), thing in names.items() if getattr(importlib.import_module(home), name) is not thing]


def use_mlx_layer(layer):
    return torch.tensor(layer(importlib.import_module("mlx.core").array(wave(2, 6, 8).tolist())).tolist())


TRANSFORMERS_MODELS = (
    "patched_bert",
    "patched_whisper",
    "pruned_bert",
    "pruned_llama",
    "pruned_t5",
    "pruned_gpt2",
    "repaired_llama",
)
USES = {
    **dict.fromkeys(TRANSFORMERS_MODELS, use_model),
    **dict.fromkeys(("patched_torch", "pruned_torch", "compat_layer"), use_model),
    **dict.fromkeys(("layer", "additive_layer", "pruned_layer"), use_model),
    "mlx_layer": use_mlx_layer,
    "caches": use_caches,
    "rotary": lambda rotary: rotary(wave(2, 2, 6, 8)),
    "masks": use_masks,
    "heads": lambda heads: [(head.stack, head.layer, head.index, head == head.name) for head in heads],
    "scores": lambda scores: {head.name: scores[head.name] for head in scores},
    "maps": lambda maps: {head.name: maps[head.name] for head in maps},
    "generated_maps": lambda maps: {head.name: maps[head] for head in maps},
    "report": use_report,
    "roles": lambda roles: (roles.to_dict(), roles.top("entropy", 2), roles.describe("0.1")),
    "text_view": use_view,
    "image_view": use_view,
    "stats": lambda stats: stats._asdict(),
    "explanation": lambda explanation: explanation._asdict(),
    "names": use_names,
}
