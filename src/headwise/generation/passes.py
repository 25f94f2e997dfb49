"""The logits for each next token: from the last pass if its draft was right, and otherwise from a new pass."""

import copy
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headwise.generation.cache import PagedCache
from headwise.generation.drafts import MOST_TEXTS, Drafter, draft
from headwise.generation.filters import Floats
from headwise.generation.processors import Ids
from headwise.models.adapters.calls import Source

_PASSES_BETWEEN_LOOKS = 16  # at the model, when only another thread could have changed it


class FusedSteps(Protocol):
    """A model's native step, which gives the bits that calling the model would."""

    @property
    def reads_length(self) -> bool:
        """Whether its rotary scaling does, so that a token's logits depend on the others in the pass."""

    def look(self) -> bool:
        """Catch up with the model. False if it has changed since the last look, or needs its modules to run."""

    def step(
        self, ids: Tensor, keep: Tensor | None, positions: Tensor | None, cache: Any, source: Source | None
    ) -> Tensor | None:
        """float32 [B, L, V]. None, with the cache as it was, if only calling the model gives the right answer."""


class Request(NamedTuple):
    """What `generate` has prepared for a loop."""

    model: Any
    fused: FusedSteps
    prompt: Tensor
    inputs: dict[str, Any]  # the keyword arguments of the prompt's pass. `encoder_outputs` has each text only once
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    restart: float  # past so many tokens, the model's own `prepare_inputs_for_generation` starts another cache
    source_ids: Tensor | None  # what the encoder read, if that was text


def copies_of(config: Any) -> int:
    """How many rows `generate` gives each text."""
    return max(config.num_beams, config.num_return_sequences)


def with_source_repeated(model: Any, inputs: dict[str, Any], copies: int) -> dict[str, Any]:
    """As stock's set-up would have left them."""
    if (outputs := inputs.get("encoder_outputs")) is None:
        return inputs
    _, repeated = model._expand_inputs_for_generation(copies, True, encoder_outputs=copy.copy(outputs))
    return inputs | repeated


class _ReusedTensors:
    """A pass leaves the processor's caches cold, and making a tensor then takes tens of microseconds."""

    def __init__(self) -> None:
        self._by_length: dict[int, tuple[Ids, Tensor]] = {}

    def holding(self, rows: list[list[int]]) -> Tensor:
        """It is overwritten at the next call."""
        if (length := len(rows[0])) not in self._by_length:
            array = np.empty((len(rows), length), np.int64)
            self._by_length[length] = array, torch.from_numpy(array)
        array, tensor = self._by_length[length]
        array[:] = rows
        return tensor


class Passes:
    """If `may_change`, others' code runs between tokens, and may put a hook or a gate on the model or write to it."""

    def __init__(self, request: Request, may_change: bool) -> None:
        self._request, self._may_change, self._copies = request, may_change, copies_of(request.config)
        self._model, self._fused, self._restart = request.model, request.fused, request.restart
        inputs = self._inputs = request.inputs
        self.cache: Any = inputs.get("cache")
        self._source, self._mask_name = None, "attention_mask"
        if (encoded := inputs.get("encoder_outputs")) is not None:
            self._source, self._mask_name = Source(encoded[0], inputs.get("attention_mask")), "decoder_attention_mask"
        mask = inputs.get(self._mask_name)
        self._keep: NDArray[np.bool_] | None = None if mask is None else (mask != 0).numpy()
        self._first_positions = [] if mask is None else mask.long().sum(1).tolist()  # with none, the cache counts
        if self._source is None:
            self._first_positions = [last + 1 for last in inputs["position_ids"][:, -1].tolist()]
        self._tokens, self._positions = _ReusedTensors(), _ReusedTensors()
        self._fed = 0  # slots after the prompt's, with any draft
        self._passes = 0
        self._drafters: dict[int, Drafter] = {}
        self._drafted = 0  # the tokens that the drafters have been shown
        self._ahead: list[dict[int, int]] = []  # the guesses that are yet to be checked: each slot's tokens, by row
        self._logits: Floats = np.empty(0, np.float32)  # of the last pass, [B, L, V]

    def prefill(self) -> Floats:
        """The copies of a prompt that beams or samples need are computed once, and share its pages."""
        ids, config, copies, own = self._request.prompt, self._request.config, self._copies, self._own_cache
        if copies == 1 or not (isinstance(own, PagedCache) and not own.get_seq_length() and self._fused.look()):
            return self._last_logits(self._model._prefill(ids, config, self._repeated_inputs))
        inputs = {name: each[::copies] if isinstance(each, Tensor) else each for name, each in self._inputs.items()}
        logits = self._last_logits(self._model._prefill(ids[::copies], config, inputs))
        self.cache.batch_repeat_interleave(copies)
        return logits.repeat(copies, 0)

    def reorder(self, rows: Ids) -> None:
        """Each row goes on from that of `rows`, which is of the same text. So what was read of the source stays."""
        if self.cache is not None and rows.tolist() != list(range(len(rows))):
            self._own_cache.reorder_cache(torch.from_numpy(rows))

    def after(self, ids: Ids, rows: list[int], room: float) -> Floats:
        """[B, V], after the last token of `ids`. Only `rows` are computed, and a draft is at most `room` long."""
        if self._ahead:
            guessed = self._ahead[0]
            if all(guessed[row] == ids.item(row, -1) for row in rows) and (not self._may_change or self._fused.look()):
                del self._ahead[0]
                return self._logits[:, -1 - len(self._ahead)]
            self.drop_draft()
        if self._may_change or self._passes % _PASSES_BETWEEN_LOOKS == 0:
            self._fused.look()
        self._passes += 1
        if self.cache is not None and self._inputs["use_cache"] and not self._is_restarting(ids.shape[1]):
            slots = self._draft(ids, rows, room)
            # A draft may be what the engine refuses, as when it runs past the model's last position.
            if (slots and self._step(ids, rows, slots)) or self._step(ids, rows, []):
                return self._logits[:, 0]
        return self._call_model(ids)

    @property
    def is_cache_shown(self) -> bool:
        """Then it must hold every row to the end, as stock's does."""
        return self._request.config.return_dict_in_generate or getattr(self.cache, "_is_user_defined", False)

    def drop_draft(self) -> None:
        """Leave in the cache only what single steps would have."""
        if count := len(self._ahead):
            self._ahead = []
            self.cache.crop(-count)
            self._fed -= count
            self._keep = None if self._keep is None else self._keep[:, :-count]

    @property
    def _own_cache(self) -> Any:
        return getattr(self.cache, "self_attention_cache", self.cache)

    @cached_property
    def _repeated_inputs(self) -> dict[str, Any]:
        return with_source_repeated(self._model, self._inputs, self._copies)

    def _is_restarting(self, length: int) -> bool:
        return length > self._restart and self.cache.get_seq_length() <= self._restart

    def _draft(self, ids: Ids, rows: list[int], room: float) -> list[tuple[int, ...]]:
        if room < 1 or len(rows) > MOST_TEXTS or self._fused.reads_length:
            return []
        for row in rows:
            if (drafter := self._drafters.get(row)) is None:
                self._drafters[row] = Drafter(self._source_of(row) + ids[row].tolist())
            else:
                for place in range(self._drafted, ids.shape[1]):
                    drafter.add(ids.item(row, place))
        self._drafted = ids.shape[1]
        until_restart = self._restart - ids.shape[1]
        return draft([self._drafters[row] for row in rows], room if until_restart < 0 else min(room, until_restart))

    def _source_of(self, row: int) -> list[int]:
        """A summary quotes it."""
        ids = self._request.source_ids
        return [] if ids is None else ids[row // self._copies].tolist()

    def _step(self, ids: Ids, rows: list[int], slots: list[tuple[int, ...]]) -> bool:
        length = 1 + len(slots)
        tokens = [[ids.item(row, -1)] * length for row in range(len(ids))]
        for row, *guesses in zip(rows, *slots, strict=True):
            tokens[row][1:] = guesses
        keep = self._extended_keep(len(ids), rows, length)
        places = self._positions_of(self._fed, self._fed + length)
        positions = self._positions.holding(places) if places else None
        mask = None if keep is None else torch.from_numpy(keep)
        logits = self._fused.step(self._tokens.holding(tokens), mask, positions, self.cache, self._source)
        if logits is None:
            return False
        self._ahead = [dict(zip(rows, slot, strict=True)) for slot in slots]
        self._logits, self._keep, self._fed = logits.numpy(), keep, self._fed + length
        return True

    def _positions_of(self, start: int, stop: int) -> list[list[int]]:
        """Of these slots after the prompt's."""
        return [list(range(first + start, first + stop)) for first in self._first_positions]

    def _extended_keep(self, texts: int, rows: list[int], length: int) -> NDArray[np.bool_] | None:
        """The other rows become padding, which the engine skips."""
        if self._keep is None and len(rows) == texts:
            return None
        past = np.ones((texts, self.cache.get_seq_length()), np.bool_) if self._keep is None else self._keep
        new = np.zeros((texts, length), np.bool_)
        new[rows] = True
        return np.concatenate([past, new], 1)

    def _call_model(self, ids: Ids) -> Floats:
        """A step of transformers' own loop."""
        self._keep, self._fed = self._extended_keep(len(ids), list(range(len(ids))), 1), self._fed + 1
        inputs: dict[str, Any] = self._repeated_inputs | {"cache": self.cache}
        if (prompt := inputs.get("position_ids")) is not None:
            inputs["position_ids"] = torch.cat([prompt, prompt.new_tensor(self._positions_of(0, self._fed))], 1)
        if self._keep is not None:
            mask = inputs.get(self._mask_name)
            inputs[self._mask_name] = torch.from_numpy(self._keep).to(torch.int64 if mask is None else mask.dtype)
        new = 1 if inputs["use_cache"] else None
        prepared = self._model.prepare_inputs_for_generation(torch.from_numpy(ids), next_sequence_length=new, **inputs)
        return self._last_logits(self._model(**prepared, return_dict=True))

    def _last_logits(self, outputs: Any) -> Floats:
        self.cache = outputs.get("cache", self.cache)
        return outputs.logits[:, -1].to(torch.float32, copy=True).numpy(force=True)
