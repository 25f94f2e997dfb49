"""The weights file of formats 2 to 4. A rounded weight is stored as a plain matrix, and packed for each processor.

Its tensors are named NAME:weight, NAME:scale and NAME:input_scale. NAME:turned and NAME:transposed are only marks.
"""

from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from headwise.acceleration.rounding import dequantize
from headwise.backends.cpu.packed import GROUP, Quantized
from headwise.checkpoints.checksums import Checksums
from headwise.models.manifest import Manifest


def pieces_of(name: str, quantized: Quantized, is_transposed: bool) -> dict[str, Tensor]:
    weight, scale, input_scale, turned = quantized
    # Weights that read one input share its scales, and a file cannot hold a tensor twice.
    input_scale = torch.ones(weight.shape[1], dtype=torch.float32) if input_scale is None else input_scale.clone()
    marks = [mark for mark, holds in (("turned", turned), ("transposed", is_transposed)) if holds]
    pieces = {"weight": weight, "scale": scale, "input_scale": input_scale}
    pieces |= {mark: torch.ones(1, dtype=torch.bool) for mark in marks}
    return {f"{name}:{part}": piece for part, piece in pieces.items()}


class RoundedFile:
    """Reads and checks a weight when it is asked for. The file is not mapped, so none of it stays in the process."""

    def __init__(self, file: Path, manifest: Manifest) -> None:
        from safetensors import SafetensorError, safe_open

        self._name, self._checksums = manifest.weights_file, Checksums(file, manifest)
        try:
            self._file = safe_open(file, "pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"{self._name} is damaged or was not fully downloaded: copy it again ({error})") from None
        self._parts: dict[str, set[str]] = defaultdict(set)
        for key in self._file.keys():  # noqa: SIM118 - it cannot be iterated
            name, _, part = key.partition(":")
            self._parts[name].add(part)
        self.shapes = {name: self._checked_shape(name) for name, parts in self._parts.items() if parts != {""}}

    def unrounded(self) -> dict[str, Tensor]:
        """Copied into memory that torch owns, where writes can be watched."""
        return {name: self._read(name).clone() for name in self._parts if name not in self.shapes}

    def quantized(self, name: str) -> Quantized:
        pieces = {part: self._read(f"{name}:{part}") for part in self._parts[name]}
        weight, scale, input_scale = pieces["weight"], pieces["scale"], pieces["input_scale"]
        lowest, highest = input_scale.aminmax()
        if not 0 < float(lowest) <= float(highest) < torch.inf:
            raise ValueError(f"{self._name} is damaged: the input scales of {name} must be positive and finite")
        return Quantized(weight, scale, input_scale.clone(), "turned" in pieces)

    def expanded(self, name: str) -> Tensor:
        """As float32, in the shape of the parameter."""
        weight = dequantize(self.quantized(name))
        return weight.T.contiguous() if "transposed" in self._parts[name] else weight

    def _read(self, key: str) -> Tensor:
        tensor = self._file.get_tensor(key)
        self._checksums.check(key, tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else b"")
        return tensor

    def _checked_shape(self, name: str) -> tuple[int, int]:
        """That of the parameter."""
        parts = self._parts[name]
        if parts - {"turned", "transposed"} != {"weight", "scale", "input_scale"}:
            raise ValueError(
                f"{self._name} is damaged: {name} needs the pieces weight, scale and input_scale; got {sorted(parts)}"
            )
        slices = (self._file.get_slice(f"{name}:{part}") for part in ("weight", "scale", "input_scale"))
        found = [(each.get_dtype(), *each.get_shape()) for each in slices]
        outputs, inputs = (piece[1] if len(piece) > 1 else 0 for piece in found[::2])
        groups = -(-inputs // GROUP)
        int8 = [("I8", outputs, inputs), ("F32", outputs), ("F32", inputs)]
        int4 = [("U8", outputs, groups * GROUP // 2), ("F16", outputs, groups), ("F32", inputs)]
        if found not in (int8, int4) or not outputs * inputs:
            raise ValueError(f"{self._name} is damaged: the pieces of {name} do not fit each other: {found}")
        return (inputs, outputs) if "transposed" in parts else (outputs, inputs)
