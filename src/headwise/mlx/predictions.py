"""Feed an MLX module a batch, and read its output as rows of numbers, as `running/predictions.py` does in torch."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import mlx.core as mx
import numpy as np
from mlx import nn

from headwise.masks import Mask
from headwise.masks.terms import unpadded_tokens
from headwise.running import probes

Batch: TypeAlias = mx.array | tuple[mx.array, ...] | list[mx.array] | Mapping[str, Any]
Output = Literal["logits", "values"]

_IGNORED = -100


@dataclass(frozen=True)
class Call:
    given: Batch
    arguments: tuple[mx.array, ...]
    keywords: dict[str, Any]
    labels: mx.array | None
    main: mx.array  # the input that tells the examples apart

    def run(self, model: nn.Module) -> Any:
        takes_labels = "labels" in inspect.signature(model.__call__).parameters
        return model(*self.arguments, **{k: v for k, v in self.keywords.items() if k != "labels" or takes_labels})

    def real(self, shape: tuple[int, ...]) -> np.ndarray:
        """Booleans [B, T], False on padding, from whichever of the batch's masks has that shape."""
        for name, value in self.keywords.items():
            found = unpadded_tokens(value, shape[-1], np) if isinstance(value, Mask) else None
            if isinstance(value, mx.array) and name.endswith("attention_mask"):
                found = np.array(value != 0)
            if found is not None and found.shape == shape:
                return found
        return np.ones(shape, bool)


def calls_of(batches: Iterable[Batch]) -> Iterator[Call]:
    """Empty batches are left out."""
    if isinstance(batches, Mapping | mx.array | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be a list or other iterable of batches, got {type(batches).__name__}: use [batch]"
        )
    for given in batches:
        parts = [given] if isinstance(given, mx.array) else given
        if isinstance(parts, Mapping) and (names := [k for k, v in parts.items() if isinstance(v, mx.array)]):
            main = parts[min(names, key=lambda name: "mask" in name or name == "labels")]
            call = Call(given, (), dict(parts), parts.get("labels"), main)
        elif isinstance(parts, tuple | list) and len(parts) in (1, 2) and all(isinstance(x, mx.array) for x in parts):
            call = Call(given, (parts[0],), {}, parts[1] if len(parts) == 2 else None, parts[0])
        else:
            raise TypeError(
                f"a batch must be an MLX array, an (x, y) pair of them, or the model's keyword arguments. "
                f"Got {given!r:.60}"
            )
        if call.main.size:
            yield call


class Reader:
    """Reads the outputs for one batch of `examples`. `result` is that of the unchanged model."""

    def __init__(self, call: Call, result: object, examples: int, output: Output | None) -> None:
        self.call, self.examples = call, examples
        self.original = self.rows(result)
        self.real = call.real(self.original.shape[:2])
        self.are_logits = self._chooses(result) if output is None else output == "logits"

    def rows(self, result: object) -> mx.array:
        """[B, T, C] in float32."""
        values = _values(result).astype(mx.float32)
        values = values[None] if self.examples == 1 and len(values) != 1 else values
        if len(values) != self.examples:
            raise ValueError(f"expected an output for each of {self.examples} examples, got shape {values.shape}")
        return values.reshape(self.examples, -1, values.shape[-1] if values.ndim > 1 else 1)

    def per_example(self, values: mx.array, counted: np.ndarray | None = None) -> mx.array:
        """[B, T] to [B]: the mean over each example's real rows, or over those that are `counted`."""
        weights = mx.array(self.real if counted is None else counted)
        return mx.where(weights, values, 0).sum(1) / mx.maximum(weights.sum(1), 1)

    def divergences(self, result: object) -> mx.array:
        """[B]: KL divergence from the original for logits, and half the squared distance for values."""
        if not self.are_logits:
            return self.per_example(mx.square(self.rows(result) - self.original).sum(-1) / 2)
        theirs = nn.log_softmax(self.original)
        return self.per_example((mx.exp(theirs) * (theirs - nn.log_softmax(self.rows(result)))).sum(-1))

    def probe(self) -> mx.array:
        """A random direction for each row, [B, T, C], and zeros on padding."""
        inputs = np.array(self.call.main.astype(mx.float32))
        if inputs.shape[:1] != (self.examples,):
            inputs = np.broadcast_to(inputs, (self.examples, *inputs.shape))
        unpadded = zip(inputs, self.call.real(inputs.shape[:2]), strict=True)
        seeds = np.array([probes.seed_of(example[keep]) for example, keep in unpadded])
        starts = probes.window_starts(seeds[:, None], self.real.cumsum(1) - 1)[self.real]
        width = self.original.shape[-1]
        noise = np.lib.stride_tricks.sliding_window_view(probes.noise_for(width), width)[starts]
        found = np.zeros(self.original.shape, np.float32)
        if self.are_logits:
            found[self.real] = probes.for_logits(noise, np.array(mx.softmax(self.original, -1))[self.real])
        else:
            found[self.real] = probes.for_values(noise)
        return mx.array(found)

    def targets(self) -> tuple[mx.array, np.ndarray] | None:
        """The labels, and which rows [B, T] have one. None if they do not fit the output."""
        labels, shape = self.call.labels, self.original.shape
        if labels is None or not (self.are_logits or labels.size == self.original.size):
            return None
        if self.are_logits:
            wrong = ((labels != _IGNORED) & ((labels < 0) | (labels >= shape[-1]))).any().item()
            if wrong or not mx.issubdtype(labels.dtype, mx.integer) or labels.size != self.real.size:
                raise ValueError(
                    f"labels must be {self.real.size} class ids from 0 to {shape[-1] - 1}, one a prediction; got "
                    f'{labels.shape} {labels.dtype}. For a regression, pass output="values"'
                )
        labels = labels.reshape(*shape[:2], -1)
        return labels, self.real & np.array((labels != _IGNORED).any(-1))

    def label_losses(self, labels: mx.array, labelled: np.ndarray, result: object) -> mx.array:
        """[B]: cross-entropy, or squared error for values."""
        rows, counted = self.rows(result), labels != _IGNORED
        if self.are_logits:
            return self.per_example(nn.losses.cross_entropy(rows, (labels * counted)[..., 0]), labelled)
        errors = mx.square(mx.where(counted, rows - labels, 0)).sum(-1)
        return self.per_example(errors / mx.maximum(counted.sum(-1), 1), labelled)

    def _chooses(self, result: object) -> bool:
        """Whether the output is logits: one row an example, or a row a position with a class for each."""
        values, labels = _values(result), self.call.labels
        axes = values.ndim - (self.examples > 1 or len(values) == 1)  # of one example's output
        has_classes = labels is not None and mx.issubdtype(labels.dtype, mx.integer)
        is_named = isinstance(result, Mapping) and "logits" in result
        return is_named or (axes > 0 and values.shape[-1] > 1 and (axes == 1 or has_classes))


def _values(result: object) -> mx.array:
    if isinstance(result, Mapping):
        result = result.get("logits", list(result.values()))
    for part in result if isinstance(result, tuple | list) else [result]:
        if isinstance(part, mx.array) and mx.issubdtype(part.dtype, mx.floating) and part.ndim:
            return part
    raise TypeError(f"the model must return a float array with a row an example, got {type(result).__name__}")
