"""The one packed matrix of each weight, and the owner of a rounded weight's integers.

Engines find a matrix by the values that it was packed from, so tied modules, fast paths and copies all share it.
"""

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from headwise.acceleration.rounding import dequantize, quantize, row_chunks
from headwise.backends.cpu import core
from headwise.backends.cpu.packed import GROUP, TURN, Matrix, Quantized, instruction_set
from headwise.models.edits import undo_attributes
from headwise.models.linear import Linear
from headwise.models.quantized import INPUT_SCALES, ROUNDINGS, QuantizedParameter, is_quantized, restore_floats
from headwise.models.writes import contents

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ROUNDED = ("int8", "int4")

_matrices: WeakValueDictionary[Hashable, Matrix] = WeakValueDictionary()
_lock = threading.RLock()


@dataclass(eq=False)
class Rounding:
    """The format of a weight, and the integers that were chosen for it. All that hold the weight share this."""

    precision: str  # in which any other values of the weight are packed, each to the nearest
    input_scale: Tensor | None = None
    turned: bool = False
    is_table: bool = False
    is_transposed: bool = False
    matrix: Matrix | None = None
    source: Hashable = None  # the `contents` of the floats that `matrix` was made from. None if they were dropped
    _expansions: dict[torch.dtype, Hashable] = field(default_factory=dict, init=False)  # their `contents`
    _stored: Any = field(default=None, init=False)  # a pickle's unpacked matrix, which stays where there is no core

    @staticmethod
    def of(values: Tensor | Quantized, holders: Sequence[tuple[nn.Module, str]], floats: Tensor | None) -> "Rounding":
        """`floats` is the parameter, if it keeps its values."""
        is_table = all(isinstance(module, nn.Embedding) for module, _ in holders)
        return Rounding("", is_table=is_table, is_transposed=Linear(holders[0][0]).is_transposed)._with(values, floats)

    @property
    def stored_as(self) -> str:
        """The precision of the weight while it keeps its values."""
        return self.precision if self.matrix is None else self.matrix.precision

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the parameter."""
        assert self.matrix is not None
        return (self.matrix.out_features, self.matrix.in_features)[:: -1 if self.is_transposed else 1]

    def fits(self, weight: Tensor) -> bool:
        """A module may have been given a weight of another width since."""
        return self.input_scale is None or len(self.input_scale) == weight.shape[not self.is_transposed]

    def expanded(self, dtype: torch.dtype) -> Tensor:
        """The values of the integers, in the parameter's layout."""
        if self.matrix is None:
            rows = dequantize(self._stored) if isinstance(self._stored, Quantized) else self._stored
            return (rows.T if self.is_transposed else rows).to(dtype).contiguous()
        floats = torch.empty(self.shape, dtype=dtype, device="cpu")
        rows = floats.T if self.is_transposed else floats
        for chunk in row_chunks(rows):
            rows[chunk] = self.matrix.rows(torch.arange(*chunk.indices(len(rows)), device="cpu"))
        return floats

    def pack(self, weight: Tensor) -> Matrix:
        """For floats in the parameter's layout."""
        found = contents(weight)
        if self.matrix is not None and self._stands_for(found, weight.dtype):
            return self.matrix
        scale = None if self.input_scale is None else contents(self.input_scale)
        key = found, scale, self.precision, self.turned, self.is_table, self.is_transposed, instruction_set()
        with _lock:
            if (matrix := _matrices.get(key)) is None:
                matrix = _matrices[key] = Matrix(self._nearest(weight), self.is_table)
            return matrix

    def cut(self, whole: Tensor, part: Tensor, indices: Sequence[int], axis: int) -> "Rounding | None":
        """For `part`, which is those `indices` of `whole`. The integers stay, unless the cut splits a run of inputs."""
        if not part.numel() or not self.fits(whole):
            return None
        floats = None if isinstance(whole, QuantizedParameter) else part
        values = None
        if self.matrix and (floats is None or (is_packable(whole) and self._stands_for(contents(whole), whole.dtype))):
            values = self.matrix.unpacked()
        kept, left = torch.tensor(indices, device="cpu"), replace(self, matrix=None, source=None)
        if not isinstance(values, Quantized):
            values = None
        elif axis == self.is_transposed:
            values = values._replace(weight=values.weight[kept], scale=values.scale[kept])
        elif (values := _columns(values, kept)) is None:
            left.precision = "int8"  # rounding to 4 bits with no error correction would cost more than the cut
        if axis != self.is_transposed and self.input_scale is not None:
            left.input_scale = self.input_scale[kept]
        if values is None and floats is not None:
            return left
        return left._with(left._nearest(part) if values is None else values, floats)

    def _stands_for(self, found: Hashable, dtype: torch.dtype) -> bool:
        if self.source is None and dtype not in self._expansions:
            self._expansions[dtype] = contents(self.expanded(dtype))
        return found == (self.source or self._expansions[dtype])

    def _nearest(self, weight: Tensor) -> Tensor | Quantized:
        rows = weight.detach().T if self.is_transposed else weight.detach()
        return quantize(rows, self.input_scale, self.precision, self.turned) if self.precision in ROUNDED else rows

    def _with(self, values: Tensor | Quantized, floats: Tensor | None) -> "Rounding":
        matrix = Matrix(values, self.is_table)
        # Where the floats are the integers' own values, 4 bits would round any fine-tuning away.
        precision = "int8" if matrix.precision == "int4" and floats is None else matrix.precision
        source = None if floats is None else contents(floats)
        return Rounding(precision, matrix.input_scale, matrix.turned, self.is_table, self.is_transposed, matrix, source)

    def __deepcopy__(self, _: object) -> "Rounding":
        return self

    def __getstate__(self) -> dict[str, object]:
        with core.safe_to_fork_afterwards():
            return vars(self) | {"matrix": None, "_stored": self.matrix.unpacked() if self.matrix else self._stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _expansions={})
        if core.absence is None and self._stored is not None:
            with core.safe_to_fork_afterwards():
                self.matrix, self._stored = Matrix(self._stored, self.is_table), None


def is_packable(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype in DTYPES


def rounding_of(module: nn.Module, name: str) -> Rounding | None:
    """None for a weight that runs as floats."""
    weight, found = module._parameters.get(name), vars(module).get(ROUNDINGS, {})
    if isinstance(weight, QuantizedParameter):
        rounding = weight.rounding
    elif name in found or name not in vars(module).get(INPUT_SCALES, {}):
        rounding = found.get(name)
    else:
        scale, is_table = vars(module)[INPUT_SCALES][name], isinstance(module, nn.Embedding)
        rounding = Rounding("int8", scale, False, is_table, Linear(module).is_transposed)
    if rounding is None or rounding.precision not in ROUNDED or not isinstance(weight, Tensor) or not weight.numel():
        return None
    return rounding if rounding.fits(weight) else None


def is_packed_table(module: nn.Module) -> bool:
    """Any other embedding table is read where it lies."""
    if not isinstance(module, nn.Embedding):
        return False
    return is_quantized(module._parameters.get("weight")) or rounding_of(module, "weight") is not None


def holders_of(model: nn.Module) -> dict[int, list[tuple[nn.Module, str]]]:
    """By the id of each parameter, the modules that hold it and its name there."""
    holders = defaultdict(list)
    for module in model.modules():
        for name, weight in module._parameters.items():
            holders[id(weight)].append((module, name))
    return holders


def rounded_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str, Rounding]]:
    """A tied weight comes once for each module that holds it."""
    for module in model.modules():
        for name in module._parameters:
            if (rounding := rounding_of(module, name)) is not None:
                yield module, name, rounding


def matrix_of(linear: Linear) -> Matrix:
    """All of the weight that `linear` is a part of, as it is now. It also takes an embedding table."""
    weight, is_transposed = linear.merged, linear.is_transposed
    if is_quantized(weight) and weight.rounding.is_transposed == is_transposed:
        return weight.rounding.matrix
    rounding = rounding_of(linear.base, linear.weights.name) or Rounding("float", is_transposed=is_transposed)
    return rounding.pack(weight.detach() if isinstance(weight, QuantizedParameter) else weight)


def drop_rounding(model: nn.Module) -> None:
    """For a private copy: whatever is packed from it is in floats."""
    restore_floats(model.parameters())
    for module in model.modules():
        undo_attributes(module, [ROUNDINGS, INPUT_SCALES])


def _columns(values: Quantized, kept: Tensor) -> Quantized | None:
    """None where the kept columns were turned or grouped with others."""
    is_int4 = values.weight.dtype == torch.uint8
    run = TURN if values.turned else GROUP if is_int4 else 1
    if not torch.equal(kept, (kept[::run, None] // run * run + torch.arange(run, device="cpu")).flatten()):
        return None
    scale = None if values.input_scale is None else values.input_scale[kept]
    if is_int4:
        return Quantized(
            values.weight[:, kept[::2] // 2], values.scale[:, kept[::GROUP] // GROUP], scale, values.turned
        )
    return Quantized(values.weight[:, kept], values.scale, scale, values.turned)
