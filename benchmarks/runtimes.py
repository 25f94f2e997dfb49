"""Whole models on ONNX Runtime and OpenVINO, set up as their makers advise. Converted models are kept in a folder."""

import logging
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from headwise.models.copies import weight_sharing_copy

# None of the three then sends usage data: NNCF does so through OpenVINO's module.
sys.modules["openvino_telemetry"] = None
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Without VNNI, both runtimes' 16-bit sums overflow unless the weights keep to 7 bits. The speed is the same.
_FEATURES = torch.cpu.get_capabilities()
SEVEN_BITS = _FEATURES.get("avx2", False) and not (_FEATURES.get("avx512_vnni") or _FEATURES.get("avx_vnni"))


def cached(path: Path, write: Callable[[Path], object]) -> Path:
    """`path`, written first if it is missing. It appears last of all the files that `write` makes beside it."""
    if not path.exists():
        print(f"Converting {path}", file=sys.stderr, flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as drafts, warnings.catch_warnings(action="ignore"):
            write(Path(drafts, path.name))
            for draft in sorted(Path(drafts).iterdir(), key=lambda draft: draft.name == path.name):
                draft.replace(path.with_name(draft.name))
    return path


def arrays(batch):
    return {name: tensor.numpy() for name, tensor in batch.items()}


def onnx_session(model):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def openvino_request(model):
    import openvino as ov

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that all the contenders share
    }
    return ov.Core().compile_model(model, "CPU", settings).create_infer_request()


@dataclass
class Conversions:
    """`module` takes a batch's tensors in their order, gives one tensor, and holds a transformers `model`."""

    module: torch.nn.Module
    calibration: list[dict[str, torch.Tensor]]
    folder: Path

    def onnx_runtime(self, precision: str) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
        path = cached(self.folder / "float32.onnx", self._write_fused_onnx)
        if precision == "int8":
            path = cached(self.folder / f"{self._int8}.onnx", self._write_int8_onnx)
        session = onnx_session(path)
        return lambda feeds: session.run(None, feeds)[0]

    def openvino(self, precision: str) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
        path = cached(self.folder / "float32.xml", self._write_openvino)
        if precision == "int8":
            path = cached(self.folder / f"{self._int8}.xml", self._write_int8_openvino)
        request = openvino_request(path)
        return lambda feeds: request.infer(feeds, share_inputs=True)[0]

    @property
    def _int8(self):
        return "int8-narrow" if SEVEN_BITS else "int8"

    @property
    def _example(self):
        return self.calibration[0]

    @property
    def _takes_text(self):
        return "input_ids" in self._example

    def _write_fused_onnx(self, path):
        from onnxruntime.transformers.optimizer import optimize_model

        module, names = weight_sharing_copy(self.module), list(self._example)
        module.model.set_attn_implementation("eager")  # the form that the optimizer looks for
        axes = {name: {0: "batch", 1: "length"} for name in names} if self._takes_text else None
        options = {"input_names": names, "dynamic_axes": axes, "dynamo": False, "opset_version": 17}
        torch.onnx.export(module, tuple(self._example.values()), path, **options)
        config, kind = module.model.config, "bert" if self._takes_text else "vit"
        optimised = optimize_model(str(path), kind, config.num_attention_heads, config.hidden_size)
        fused = {name: count for name, count in optimised.get_fused_operator_statistics().items() if count}
        print(f"ONNX Runtime fused {fused}", file=sys.stderr)
        if fused.get("Attention", 0) + fused.get("MultiHeadAttention", 0) != config.num_hidden_layers:
            raise SystemExit("ONNX Runtime did not fuse every layer's attention, so it would be a weak peer")
        optimised.save_model_to_file(str(path))

    def _write_int8_onnx(self, path):
        from onnx import TensorProto
        from onnxruntime.quantization import QuantType, quantize_dynamic

        quantize_dynamic(
            self.folder / "float32.onnx",
            path,
            op_types_to_quantize=None if self._takes_text else ["MatMul", "Attention"],  # its int8 Conv is slower
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=SEVEN_BITS,
            extra_options={"DefaultTensorType": TensorProto.FLOAT},
        )

    def _write_openvino(self, path):
        import openvino as ov

        shapes = [(name, [-1, -1] if self._takes_text else list(t.shape)) for name, t in self._example.items()]
        model = ov.convert_model(self.module, example_input=self._example, input=shapes)
        ov.save_model(model, path, compress_to_fp16=False)

    def _write_int8_openvino(self, path):
        import nncf
        import openvino as ov

        nncf.set_log_level(logging.ERROR)
        overflow = nncf.OverflowFix.ENABLE if SEVEN_BITS else nncf.OverflowFix.DISABLE
        model = nncf.quantize(
            ov.Core().read_model(self.folder / "float32.xml"),
            nncf.Dataset([arrays(batch) for batch in self.calibration]),
            model_type=nncf.ModelType.TRANSFORMER,
            subset_size=len(self.calibration),
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow),
        )
        ov.save_model(model, path, compress_to_fp16=False)
