"""Join the pieces of attention maps that generation makes, step by step."""

import copy
from collections.abc import Mapping
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from headwise.models.edits import Edit, lasting_attribute
from headwise.nn.observers import Pass

if TYPE_CHECKING:
    from transformers import GenerationMixin

_KEYS_COMPARED = 16
_FOLLOWERS = "_headwise_follower_"


class Piece(NamedTuple):
    weights: Tensor  # [B, ..., heads, Q, K]
    row: int
    column: int
    step: int | None  # of the beam search that made it

    @property
    def end(self) -> int:
        return self.row + self.weights.shape[-2]

    def before(self, row: int) -> "Piece":
        cut = self.end - row
        return self._replace(weights=self.weights[..., :-cut, :]) if cut > 0 else self


class History:
    """One attention module's passes over one sequence. `blank` fills in the keys that a query could not see."""

    blank = 0.0  # the default for stored pickles that lack it

    def __init__(self, blank: float = 0.0, *, is_decoder: bool = False, keys_are_queries: bool = False) -> None:
        self.blank = blank
        self.is_decoder, self.keys_are_queries = is_decoder, keys_are_queries
        self.pieces: list[Piece] = []
        self.step: int | None = None  # set while a beam search runs
        self.is_mixed = False  # a sample's pieces come from different sequences
        self._whole: Tensor | None = None

    @property
    def is_empty(self) -> bool:
        return not self.pieces

    @property
    def end(self) -> int:
        return self.pieces[-1].end if self.pieces else 0

    def write(self, weights: Tensor, row: int, column: int, *, reordered: bool) -> None:
        """Add a pass whose first query is at `row` and first key at `column`. A gap starts a new map."""
        if self.step and row == 0 and weights.shape[-2] == self.end + 1:
            # Beam search with no cache repeats the earlier rows, which beams that have ended still need.
            weights, row = weights[..., -1:, :].clone(), self.end
        if row > self.end or (self.pieces and self.pieces[-1].weights.shape[:-2] != weights.shape[:-2]):
            self.pieces = []
        if row < self.end:  # the cache was cut back, as after a rejected draft
            self.pieces = [piece.before(row) for piece in self.pieces if piece.row < row]
        self.is_mixed = bool(self.pieces) and (self.is_mixed or (reordered and self.step is None))
        self.pieces.append(Piece(weights, row, column, self.step))
        self._whole = None

    def stitched(self) -> Tensor:
        if self._whole is None:
            self._whole = _join(self.pieces, self.blank)
            if self.step is None:  # drop the pieces, so that the map is in memory only once
                self.pieces = [Piece(self._whole, self.pieces[0].row, 0, None)]
        return self._whole

    def crop(self, length: int) -> None:
        """Forget a decoder's tokens from `length` on."""
        if self.is_decoder and self.end > length:
            self.pieces, self._whole = [piece.before(length) for piece in self.pieces if piece.row < length], None
            if self.pieces and self.keys_are_queries:
                last = self.pieces[-1]
                self.pieces[-1] = last._replace(weights=last.weights[..., : length - last.column])

    def choose_beams(self, beams: Tensor | None) -> None:
        """Keep the sequences that a search returned. `beams` [sequences, steps] has each one's beams, then -1."""
        if all(piece.step is None for piece in self.pieces):
            return
        if beams is None:
            self.is_mixed = True
            return
        chosen = []
        for weights, row, column, step in self.pieces:
            if (step or 0) < beams.shape[1]:
                beam = beams[:, step or 0].long().to(weights.device)
                if int(beam.max()) >= len(weights):  # not a pass over the beams, such as a vision tower's
                    chosen = self.pieces
                    break
                picked = weights[beam]
                picked[beam < 0] = self.blank
                chosen.append(Piece(picked, row, column, None))
        self.pieces = [piece._replace(step=None) for piece in chosen]
        self._whole = None


Tape = History  # its name in stored pickles


class SampleOrder:
    """Detects that a cache's samples were reordered, by comparing its last few keys from pass to pass."""

    def __init__(self) -> None:
        self.keys: Tensor | None = None
        self.start = 0

    def has_changed(self, seen: Pass, end: int) -> bool:
        """`end` is the place in the whole sequence after the pass's last key."""
        earlier, start, first = self.keys, self.start, seen.first_key
        self.start = max(first, end - _KEYS_COMPARED)
        self.keys = seen.k[..., self.start - first : end - first, :].detach().clone()
        if earlier is None or len(earlier) == 1 or not seen.extends_cache:
            return False
        before = earlier[..., max(0, first - start) :, :]
        now = seen.k[..., max(0, start - first) :, :][..., : before.shape[-2], :]
        if before.shape != now.shape or torch.equal(before, now):
            return False
        # Keys also change without being reordered, as when a cache is quantised or cropped.
        return all(any(torch.equal(sample, other) for other in before) for sample in now)


def _join(pieces: list[Piece], blank: float) -> Tensor:
    first = pieces[0]
    if len(pieces) == 1 and first.column == 0:
        return first.weights
    keys = pieces[-1].column + pieces[-1].weights.shape[-1]  # any others were cut from the cache
    whole = first.weights.new_full((*first.weights.shape[:-2], pieces[-1].end - first.row, keys), blank)
    for piece in pieces:
        rows = slice(piece.row - first.row, piece.end - first.row)
        whole[..., rows, piece.column : piece.column + piece.weights.shape[-1]] = piece.weights[
            ..., : keys - piece.column
        ]
    return whole


def follow_generation(edit: Edit, model: nn.Module, histories: Mapping[nn.Module, History]) -> None:
    """Have beam search and assisted generation leave in `histories` only the sequences that they return.

    They reorder and crop the cache where no hook sees it. `generate` looks them up on the model's class, so the model
    gets a subclass. They are private methods: if transformers renames one, SampleOrder still detects the reordering.
    """
    for module in model.modules():
        if hasattr(type(module), "_beam_search"):
            edit.set(module, "__class__", _following(lasting_attribute(module, "__class__")))
            follow(edit, module, [histories[part] for part in module.modules() if part in histories])


def follow(edit: Edit, module: nn.Module, histories: list[History]) -> None:
    """Several `record` blocks may share one replaced method, so each leaves its histories under a name of its own."""
    edit.set(module, f"{_FOLLOWERS}{id(edit)}", lambda: histories if edit.applies() else [])


def followers_of(module: object) -> list[History]:
    """The histories that this thread is recording on `module`."""
    followers = [value for name, value in vars(module).copy().items() if name.startswith(_FOLLOWERS)]
    return [history for follower in followers for history in follower()]


@cache
def _following(kind: type["GenerationMixin"]) -> type:
    def search(model: Any, *args: Any, **kwargs: Any) -> object:
        histories = followers_of(model)
        if not histories or not {"generation_config", "logits_processor"} <= kwargs.keys():
            return kind._beam_search(model, *args, **kwargs)

        def count_step(_: Tensor, scores: Tensor) -> Tensor:
            for history in histories:
                history.step = (history.step or 0) + 1
            return scores

        asked, processors = kwargs["generation_config"], kwargs["logits_processor"]
        kwargs.update(generation_config=copy.copy(asked), logits_processor=type(processors)([*processors, count_step]))
        kwargs["generation_config"].return_dict_in_generate = True
        for history in histories:
            history.step = 0
        try:
            result: Any = kind._beam_search(model, *args, **kwargs)
        finally:
            for history in histories:
                history.step = None
        for history in histories:
            history.choose_beams(getattr(result, "beam_indices", None))
        return result if asked.return_dict_in_generate else result.sequences

    @wraps(kind._assisted_decoding)  # `generate` reads its signature
    def assisted(model: Any, *args: Any, **kwargs: Any) -> object:
        result = kind._assisted_decoding(model, *args, **kwargs)
        for history in followers_of(model):
            history.crop(kwargs["cache"].get_seq_length())
        return result

    methods = {"_beam_search": search, "_assisted_decoding": assisted}
    return type(kind.__name__, (kind,), methods | {"__module__": kind.__module__})
