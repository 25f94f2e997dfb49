"""What the rows and columns of a map stand for: tokens, the patches of an image, or bare positions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from headwise.viewer.arrays import to_numpy
from headwise.viewer.tokens import is_byte_level, labels_of, tokens_of, visible

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

Query = int | tuple[int, int]  # a position, or the row and column of a patch

_MOST_LEADING_TOKENS = 8  # a class token, with a distillation token or registers
_LONGEST_IMAGE_SIDE = 640


@dataclass(frozen=True, eq=False)
class Picture:
    pixels: np.ndarray  # [height, width, 3] bytes
    rows: int
    columns: int
    first: int  # the position of the top left patch


@dataclass(frozen=True, eq=False)
class Axis:
    """One sample's positions, without its padding."""

    slots: np.ndarray  # where each stands in the padded array
    tokens: list[str]
    labels: list[str]
    second: int | None = None  # where the second sentence of a pair starts
    picture: Picture | None = None
    predicts: bool = False  # each label also names the token that follows

    def position(self, query: Query) -> int:
        if isinstance(query, tuple | list):
            if self.picture is None:
                raise ValueError("a row and a column name a patch, and these queries are no image's: give one number")
            (row, column), picture = query, self.picture
            if not (0 <= row < picture.rows and 0 <= column < picture.columns):
                raise ValueError(
                    f"there is no patch {row},{column}: the image has {picture.rows} x {picture.columns}, from 0"
                )
            return picture.first + row * picture.columns + column
        if not -len(self.labels) <= query < len(self.labels):
            raise ValueError(f"there is no query {query}: there are {len(self.labels)}, counted from 0")
        return query % len(self.labels)

    def predicting(self) -> "Axis":
        """For cross-attention, whose row for one token fetches what the decoder needs to write the next."""
        labels = [f"{label} → {following}" for label, following in pairwise(self.labels)]
        return replace(self, labels=[*labels, self.labels[-1]], predicts=True)


@dataclass(frozen=True, eq=False)
class Sequences:
    """What is known of a batch of sequences. Each field has one entry a sample."""

    tokens: list[list[str]] | None = None
    keep: np.ndarray | None = None
    segments: list[list[int | None]] | None = None
    images: list[np.ndarray] | None = None
    byte_level: bool | None = None
    typed: list[dict[int, str]] | None = None  # the text behind each unknown token, by position
    is_decoder_input: bool = False
    grid: tuple[int, int] | None = None  # the images' rows and columns of patches, where the model tells

    def length(self) -> int | None:
        """The padded length, if it is known."""
        if self.keep is not None:
            return self.keep.shape[1]
        return None if self.tokens is None else max(map(len, self.tokens))

    def samples(self) -> int | None:
        return next((len(field) for field in (self.tokens, self.keep, self.images) if field is not None), None)

    def after_prompt(self, length: int) -> "Sequences":
        """The same, behind that many learnt tokens."""
        prompt = [f"[prompt {number}]" for number in range(1, length + 1)]
        return replace(
            self,
            tokens=self.tokens and [[*prompt, *row] for row in self.tokens],
            keep=None if self.keep is None else np.pad(self.keep, ((0, 0), (length, 0)), constant_values=True),
            segments=self.segments and [[*[None] * length, *row] for row in self.segments],
            typed=self.typed and [{length + position: text for position, text in row.items()} for row in self.typed],
        )

    def check(self, samples: int, lengths: set[int]) -> None:
        """Raise unless this describes that many samples, of one of these lengths."""
        for name, field in (("tokens", self.tokens), ("an attention_mask", self.keep), ("images", self.images)):
            if field is not None and len(field) != samples:
                raise ValueError(f"the weights hold {samples} samples, but there are {name} for {len(field)}")
        found = " or ".join(map(str, sorted(lengths)))
        if self.fits(lengths):
            return
        if self.images is not None:
            raise ValueError(f"{found} positions do not tile this image: give the image as the model saw it")
        raise ValueError(
            f"there are {self.length()} tokens, but the weights have {found} positions: "
            "give a token for each, special and padding tokens included"
        )

    def fits(self, lengths: set[int]) -> bool:
        if self.images is not None:
            return any(self.axis(0, length).picture for length in lengths)
        return self.length() in (None, *lengths)

    def axis(self, sample: int, length: int, padded_left: bool = False) -> Axis:
        if self.images is not None:
            return _image_axis(self.images[sample], length, self.grid)
        if self.length() != length:
            return _numbered(np.arange(length))
        slots = np.arange(length) if self.keep is None else np.flatnonzero(self.keep[sample])
        if self.tokens is None:
            return _numbered(slots)
        tokens = self.tokens[sample]
        if len(tokens) == length:
            tokens = [tokens[slot] for slot in slots]
        elif self.keep is None:
            slots = slots[length - len(tokens) :] if padded_left else slots[: len(tokens)]
        elif len(tokens) != len(slots):
            raise ValueError(f"sample {sample} has {len(tokens)} tokens, but its attention_mask keeps {len(slots)}")
        segments = [] if self.segments is None else [self.segments[sample][slot] for slot in slots]
        second = segments.index(1) if 1 in segments and 0 in segments else None
        labels = labels_of(tokens, self.byte_level)
        for place, slot in enumerate(slots.tolist()) if self.typed else ():
            if (text := (self.typed or [])[sample].get(slot, "").strip()) not in ("", tokens[place]):
                labels[place] += f" {visible(text)}"
        return Axis(slots, tokens, labels, second)


def sequences_of(batch: Mapping[str, Any], tokenizer: "Tokenizer | None" = None, prefix: str = "") -> Sequences:
    """What a tokenizer's output says of its sequences. `prefix` is "decoder_" for the decoder's."""
    ids, mask = (batch.get(prefix + name) for name in ("input_ids", "attention_mask"))
    tokens = segments = byte_level = None
    if not prefix and getattr(batch, "encodings", None):
        tokens = [encoding.tokens for encoding in batch.encodings]  # type: ignore[attr-defined]
        segments = [encoding.sequence_ids for encoding in batch.encodings]  # type: ignore[attr-defined]
    elif not prefix and batch.get("token_type_ids") is not None:
        segments = _rows(batch["token_type_ids"]).tolist()
    if ids is not None and tokenizer is not None:
        tokens, byte_level = [tokens_of(tokenizer, row) for row in _rows(ids).tolist()], is_byte_level(tokenizer)
    keep = None if mask is None or _rows(mask).ndim != 2 else _rows(mask) != 0
    if keep is not None and ids is not None and keep.shape != _rows(ids).shape:
        keep = None  # it covers a cache too
    if segments is not None and ids is not None and np.shape(segments) != _rows(ids).shape:
        segments = None
    return Sequences(
        tokens, keep, segments, byte_level=byte_level, is_decoder_input=bool(prefix) and tokens is not None
    )


def read_tokens(tokens: object) -> list[list[str]]:
    """One list of tokens, or one a sample, as one a sample."""
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(tokens, list | tuple | range) or len(tokens) == 0:
        raise TypeError(f"tokens must be a list of strings, or one such list a sample, not {tokens!r:.60}")
    several = all(isinstance(row, list | tuple | np.ndarray) for row in tokens)
    return [list(map(str, row)) for row in cast("list[list[object]]", tokens if several else [tokens])]


def read_images(images: object) -> list[np.ndarray]:
    """PIL images or arrays, with channels first or last, as RGB bytes."""
    images = list(to_numpy(images)) if getattr(images, "ndim", 0) == 4 else images
    return [_rgb(image) for image in (images if isinstance(images, list | tuple) else [images])]


def _rgb(image: object) -> np.ndarray:
    pixels = np.atleast_3d(to_numpy(image.convert("RGB") if hasattr(image, "convert") else image))
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or pixels.dtype.kind not in "buif":
        raise ValueError(f"an image must be a PIL image or a [height, width, 3] array, not {image!r:.60}")
    step = math.ceil(max(pixels.shape[:2]) / _LONGEST_IMAGE_SIDE)
    pixels = pixels[::step, ::step, :3]
    if pixels.dtype != np.uint8:  # normalised in some unknown way
        pixels = np.nan_to_num(pixels.astype(np.float32))
        pixels = np.rint(255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1))
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8)


def _image_axis(pixels: np.ndarray, length: int, grid: tuple[int, int] | None) -> Axis:
    """Square patches in reading order, after a few leading tokens."""
    grid = grid or _likely_grid(pixels.shape[1] / pixels.shape[0], length)
    if grid is None or not 0 <= (first := length - math.prod(grid)) <= _MOST_LEADING_TOKENS:
        return _numbered(np.arange(length))
    rows, columns = grid
    tokens = [f"[extra {number}]" if number else "[CLS]" for number in range(first)]
    tokens += [f"patch {row},{column}" for row in range(rows) for column in range(columns)]
    return Axis(np.arange(length), tokens, tokens, picture=Picture(pixels, rows, columns, first))


def _likely_grid(aspect: float, length: int) -> tuple[int, int] | None:
    """The rows and columns of square patches that fit an image of this width over height."""
    grids = [
        (rows, patches // rows)
        for patches in range(max(length - _MOST_LEADING_TOKENS, 1), length + 1)
        for rows in range(1, patches + 1)
        if patches % rows == 0
    ]
    rows, columns = min(grids, key=lambda grid: (round(abs(math.log(grid[1] / grid[0] / aspect)), 2), -math.prod(grid)))
    # 197 positions are 14 x 14 patches and a class token, though a 4:3 photo could be cut into 12 x 16 and five over.
    was_made_square = rows != columns and length - rows * columns > 1 and math.isqrt(length) ** 2 >= length - 1
    if was_made_square or not (columns / (rows + 1) < aspect < (columns + 1) / rows):
        return None
    return rows, columns


def _numbered(slots: np.ndarray) -> Axis:
    numbers = [str(number) for number in range(len(slots))]
    return Axis(slots, numbers, numbers)


def _rows(array: object) -> np.ndarray:
    return np.atleast_2d(to_numpy(array))
