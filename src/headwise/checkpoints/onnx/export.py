"""Trace the model, and check the file in ONNX Runtime before it appears."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headwise.checkpoints.networks import has_random_pooler, quiet_transformers
from headwise.checkpoints.onnx.inputs import prose_inputs, sample_inputs, takes_segments
from headwise.checkpoints.onnx.int8 import trace_as_int8
from headwise.models.adapters.sentence import (
    PROMPT_LENGTH,
    has_routes,
    is_pipeline,
    network_of,
    served_outputs,
    skips_prompt,
    trace_prompt_length,
)
from headwise.models.adapters.transformers import models_in
from headwise.models.copies import frozen_copy
from headwise.models.heads import attention_sites
from headwise.models.patching import patch
from headwise.models.quantized import restore_floats
from headwise.support.extras import require
from headwise.support.files import PathLike, atomic_file

_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-2}  # as shares of an output's largest value
_INT8_TOLERANCE = 0.15  # as a share of an output's length. Pretrained encoders lose 2% to 11%.
_FREE_AXES = {"input_ids": "tokens", "attention_mask": "tokens", "token_type_ids": "tokens", "input_values": "samples"}


class Exported(NamedTuple):
    part: str  # the class that was written: of an encoder-decoder, its encoder's
    inputs: list[str]
    outputs: list[str]
    error: float  # the largest difference from PyTorch, as a share of that output's largest value; in int8, of lengths
    settings: dict[str, object]  # what a pipeline does to a text before its model runs


class _TensorsOnly(nn.Module):
    def __init__(self, model: nn.Module, inputs: list[str], *, is_traced: bool = False) -> None:
        super().__init__()
        self.model, self.inputs, self.is_traced = model, inputs, is_traced

    def named(self, tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
        inputs: dict[str, Any] = dict(zip(self.inputs, tensors, strict=True))
        if is_pipeline(self.model):
            return served_outputs(self.model, trace_prompt_length(self.model, inputs) if self.is_traced else inputs)
        result = self.model(**inputs, return_dict=True)
        if has_random_pooler(self.model):
            result = {name: value for name, value in result.items() if name != "pooler_output"}
        return {name: value for name, value in result.items() if isinstance(value, Tensor)}

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(self.named(tensors).values())


@torch.no_grad()
def export_onnx(model: Any, path: PathLike, tokenizer: Any = None, precision: str = "float32") -> Exported:
    """Write an encoder or a pipeline in standard operators, for any batch size and length.

    The file appears only if ONNX Runtime agrees with PyTorch on other shapes than the one that was traced.
    """
    require("onnxscript", "onnx")
    runtime = require("onnxruntime", "onnx")
    served = _served_part(frozen_copy(model), precision)
    encoder = network_of(served)
    sample = partial(sample_inputs, encoder, takes_segments(encoder, tokenizer))
    traced, *checks = sample(batch=2, length=12), sample(batch=1, length=5), sample(batch=3, length=150)
    if precision == "int8" and tokenizer is not None:
        checks = [prose_inputs(encoder, tokenizer, list(traced))]
    for length, inputs in enumerate((traced, *checks), 2) if skips_prompt(served) else ():
        inputs[PROMPT_LENGTH] = torch.tensor([length], device=encoder.device)
    reference = _TensorsOnly(served, list(traced))
    outputs = list(reference.named(tuple(traced.values())))
    settings = {"max_seq_length": served.max_seq_length, "prompts": served.prompts} if is_pipeline(served) else {}

    program = _trace(_TensorsOnly(_traceable(served, precision), list(traced), is_traced=True).eval(), traced, outputs)
    program.model.metadata_props.update({name: json.dumps(value) for name, value in settings.items()})
    with atomic_file(path) as draft:
        program.save(draft, external_data=False)
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
        try:
            session = runtime.InferenceSession(draft, options, providers=["CPUExecutionProvider"])
            results = [session.run(None, {name: part.cpu().numpy() for name, part in each.items()}) for each in checks]
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise ValueError(f"ONNX Runtime cannot run the exported model, so nothing was written: {error}") from error
        order, most = (2, _INT8_TOLERANCE) if precision == "int8" else (torch.inf, _TOLERANCES[encoder.dtype])
        errors = [
            _error(
                torch.from_numpy(result), expected, inputs.get("attention_mask") if precision == "int8" else None, order
            )
            for inputs, found in zip(checks, results, strict=True)
            for result, expected in zip(found, reference(tuple(inputs.values())), strict=True)
        ]
        if not (worst := torch.stack(errors).max().item()) <= most:
            cure = ": export it in float32" * (precision == "int8")
            raise ValueError(
                f"ONNX Runtime's output differs from PyTorch's by {worst:.2%}, so nothing was written{cure}"
            )
    return Exported(type(served).__name__, list(traced), outputs, worst, settings)


def _served_part(model: Any, precision: str) -> Any:
    network = network_of(model)
    part = network.get_encoder() if network is model and network.config.is_encoder_decoder else model
    if any(site.causal for site in attention_sites(part, emptied=True)):
        name = type(network).__name__
        raise ValueError(f"export writes encoders, and {name} is a decoder: open it with headwise.load")
    if has_routes(model):
        raise ValueError(
            "this pipeline has a Router, and a file holds one route: export a pipeline of each route's modules"
        )
    if network.dtype not in _TOLERANCES:
        raise ValueError(f"ONNX Runtime cannot check a model in {network.dtype}: choose float32 or float16")
    if precision == "int8" and (network.dtype != torch.float32 or network.device.type != "cpu"):
        raise ValueError("int8 is made from a float32 model on the CPU: leave out --dtype and --device")
    size = sum(parameter.nbytes for parameter in part.parameters()) // (3 if precision == "int8" else 1)
    if size > _MAX_BYTES:
        raise ValueError(f"an ONNX file holds 2 GB at most, and this model has {size / 1e9:.1f}: try int8 or float16")
    return part


def _traceable(model: nn.Module, precision: str) -> nn.Module:
    """A copy that computes with ONNX's own operators, and so can only be traced."""
    from headwise.checkpoints.onnx.attention import NAME

    twin = patch(frozen_copy(model))
    restore_floats(twin.parameters())
    if precision == "int8":
        trace_as_int8(twin)
    for inner in models_in(twin):
        inner.config._attn_implementation = NAME
    return twin


def _trace(wrapper: _TensorsOnly, inputs: dict[str, Tensor], outputs: list[str]) -> Any:
    from headwise.checkpoints.onnx.attention import OPSET

    axes = [{0: "batch", 1: _FREE_AXES[name]} if name in _FREE_AXES else {0: "batch"} for name in inputs]
    axes = [{} if name == PROMPT_LENGTH else free for name, free in zip(inputs, axes, strict=True)]
    try:
        with _quiet_exporter():
            program: Any = torch.onnx.export(
                wrapper,
                (tuple(inputs.values()),),
                input_names=wrapper.inputs,
                output_names=outputs,
                dynamic_shapes=(tuple(axes),),
                opset_version=OPSET,
                optimize=False,  # which would fuse rotary positions into a node that takes only one batch size
                verbose=False,
            )
            require("onnxscript.optimizer", "onnx").optimize_ir(program.model)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise ValueError(f"PyTorch cannot export {type(wrapper.model).__name__} to ONNX: {cause}") from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths in them
    return program


def _error(result: Tensor, expected: Tensor, mask: Tensor | None, order: float) -> Tensor:
    """With a `mask`, over real tokens alone."""
    expected = expected.float().cpu()
    if mask is not None and expected.shape[:2] == mask.shape:
        result, expected = result[mask.bool()], expected[mask.bool()]
    size = partial(torch.linalg.vector_norm, ord=order)
    return size(result - expected) / size(expected).clamp_min(1e-6)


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
