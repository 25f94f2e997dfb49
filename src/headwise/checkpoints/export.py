"""Write an encoder as ONNX, and check it in ONNX Runtime."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headwise.checkpoints.loading import quiet_transformers
from headwise.models.heads import attention_sites
from headwise.support.extras import require
from headwise.support.files import PathLike, atomic_file

_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-2}  # as shares of an output's largest value
_FREE_AXES = {"input_ids": "tokens", "attention_mask": "tokens", "token_type_ids": "tokens", "input_values": "samples"}


class Exported(NamedTuple):
    part: str  # the class that was written: of an encoder-decoder, its encoder's
    inputs: list[str]
    outputs: list[str]
    error: float  # the largest difference from PyTorch, as a share of that output's largest value


class _TensorsOnly(nn.Module):
    def __init__(self, encoder: nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.encoder, self.inputs, self.outputs = encoder, inputs, outputs

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        result = self.encoder(**dict(zip(self.inputs, tensors, strict=True)), return_dict=True)
        return tuple(result[name] for name in self.outputs)


def export_onnx(model: Any, path: PathLike, tokenizer: Any = None) -> Exported:
    """Write a transformers encoder in standard operators, for any batch size and length.

    The file appears only if ONNX Runtime agrees with PyTorch on other shapes than the one that was traced.
    """
    require("onnxscript", "onnx")
    runtime = require("onnxruntime", "onnx")
    encoder = _encoder_of(model)
    sample = partial(_sample_inputs, encoder, _takes_segments(encoder, tokenizer))
    traced = sample(batch=2, length=12)
    with torch.no_grad():
        outputs = [name for name, value in encoder(**traced, return_dict=True).items() if isinstance(value, Tensor)]
    wrapper = _TensorsOnly(encoder, list(traced), outputs).eval()
    with atomic_file(path) as draft, _stock_attention(encoder):
        _trace(wrapper, traced).save(draft, external_data=False)
        settings = runtime.SessionOptions()
        settings.log_severity_level, settings.intra_op_num_threads = 3, torch.get_num_threads()
        session = runtime.InferenceSession(draft, settings, providers=["CPUExecutionProvider"])
        checks = [sample(batch=1, length=5), sample(batch=3, length=150)]
        error = torch.stack([error for inputs in checks for error in _errors(session, wrapper, inputs)]).max().item()
        if not error <= _TOLERANCES[encoder.dtype]:
            raise ValueError(f"ONNX Runtime's output differs from PyTorch's by {error:.2%}, so nothing was written")
    return Exported(type(encoder).__name__, list(traced), outputs, error)


def _encoder_of(model: Any) -> Any:
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    if any(site.causal for site in attention_sites(encoder, emptied=True)):
        raise ValueError(f"export writes encoders, and {type(model).__name__} is a decoder: open it with headwise.load")
    if model.dtype not in _TOLERANCES:
        raise ValueError(f"ONNX Runtime cannot check a model in {model.dtype}: choose float32 or float16")
    size = sum(parameter.nbytes for parameter in encoder.parameters())
    if size > _MAX_BYTES:
        raise ValueError(f"an ONNX file holds 2 GB at most, and this model has {size / 1e9:.1f}: try float16")
    return encoder


def _takes_segments(encoder: Any, tokenizer: Any) -> bool:
    """The file should ask for what the tokenizer gives."""
    return (
        getattr(encoder.config, "type_vocab_size", 0) > 1
        and "token_type_ids" in inspect.signature(encoder.forward).parameters
        and (tokenizer is None or "token_type_ids" in tokenizer.model_input_names)
    )


def _sample_inputs(encoder: Any, segments: bool, batch: int, length: int) -> dict[str, Tensor]:
    config, kind = encoder.config, encoder.main_input_name
    generator = torch.Generator().manual_seed(batch)
    if kind == "input_ids":
        length = min(length, getattr(config, "max_position_embeddings", length + 2) - 2)  # RoBERTa counts from 2
        keep = torch.ones(batch, length, dtype=torch.int64)
        keep[1:, length // 2 :] = 0
        inputs = {kind: torch.randint(config.vocab_size, keep.shape, generator=generator), "attention_mask": keep}
        if segments:
            inputs["token_type_ids"] = torch.randint(2, keep.shape, generator=generator)
        return {name: tensor.to(encoder.device) for name, tensor in inputs.items()}
    if kind == "pixel_values" and hasattr(config, "image_size"):
        sides = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
        shape = [config.num_channels, *sides]
    elif kind == "input_features" and hasattr(config, "max_source_positions"):
        shape = [config.num_mel_bins, 2 * config.max_source_positions]
    elif kind == "input_values" and hasattr(config, "inputs_to_logits_ratio"):
        shape = [length * config.inputs_to_logits_ratio]
    else:
        raise ValueError(
            f"export knows text, image and speech encoders, and not the {kind} of {type(encoder).__name__}"
        )
    return {kind: torch.randn(batch, *shape, generator=generator).to(encoder.device, encoder.dtype)}


def _trace(wrapper: _TensorsOnly, inputs: dict[str, Tensor]) -> Any:
    axes = [{0: "batch", 1: _FREE_AXES[name]} if name in _FREE_AXES else {0: "batch"} for name in inputs]
    try:
        with _quiet_exporter():
            program: Any = torch.onnx.export(
                wrapper,
                (tuple(inputs.values()),),
                input_names=wrapper.inputs,
                output_names=wrapper.outputs,
                dynamic_shapes=(tuple(axes),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise ValueError(f"PyTorch cannot export {type(wrapper.encoder).__name__} to ONNX: {cause}") from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths in them
    return program


def _errors(session: Any, wrapper: _TensorsOnly, inputs: dict[str, Tensor]) -> Iterator[Tensor]:
    try:
        results = session.run(None, {name: tensor.cpu().numpy() for name, tensor in inputs.items()})
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise ValueError(f"ONNX Runtime cannot run the exported model, so nothing was written: {error}") from error
    with torch.no_grad():
        expected = [output.float().cpu() for output in wrapper(tuple(inputs.values()))]
    for result, output in zip(results, expected, strict=True):
        yield (torch.from_numpy(result) - output).abs().max() / output.abs().max().clamp_min(1e-6)


@contextmanager
def _stock_attention(encoder: Any) -> Iterator[None]:
    before = encoder.config._attn_implementation
    encoder.config._attn_implementation = "eager"
    try:
        yield
    finally:
        encoder.config._attn_implementation = before


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Its warnings are for PyTorch's developers. The check of the result is what counts."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), quiet_transformers():
            yield
    finally:
        logging.disable(disabled)
