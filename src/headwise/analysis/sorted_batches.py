"""sentence-transformers sorts its inputs by length and runs them in batches. Give their maps back as one, unsorted."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headwise.analysis.stitching import History, follow, followers_of
from headwise.models.adapters.sentence import is_pipeline
from headwise.models.edits import Edit


def follow_batches(edit: Edit, model: nn.Module, histories: list[History]) -> None:
    """Have `encode` and `predict` leave in `histories` a map for each of their inputs, in the caller's order."""
    for module in filter(is_pipeline, model.modules()):
        edit.set(module, "_inference", partial(_infer, module))
        follow(edit, module, histories)


def _infer(pipeline: Any, inputs: list[object], **options: Any) -> object:
    batches: dict[History, list[Tensor]] = {history: [] for history in followers_of(pipeline)}
    latest = {history: history.stitched() for history in batches if not history.is_empty}

    def collect(*_: object) -> None:
        for history, found in batches.items():
            if not history.is_empty and history.stitched() is not latest.get(history):  # a Router leaves towers idle
                latest[history] = history.stitched()
                found.append(latest[history])

    with Edit(local=True) as edit:
        edit.after(pipeline, collect)
        result = type(pipeline)._inference(pipeline, inputs, **options)
    places = np.argsort([-pipeline._input_length(each) for each in inputs]).tolist()  # as the library sorts
    pads_left = getattr(getattr(pipeline, "tokenizer", None), "padding_side", None) == "left"
    for history, found in batches.items():
        if sum(map(len, found)) == len(inputs) > 0:
            history.write(_unsorted(found, places, history.blank, pads_left=pads_left), 0, 0, reordered=False)
    return result


def _unsorted(batches: list[Tensor], places: list[int], blank: float, *, pads_left: bool) -> Tensor:
    """Each batch is padded to the longest, on the side that the tokenizer pads."""
    rows, columns = (max(batch.shape[axis] for batch in batches) for axis in (-2, -1))
    whole = batches[0].new_full((len(places), *batches[0].shape[1:-2], rows, columns), blank)
    for batch, own in zip(batches, torch.tensor(places).split(list(map(len, batches))), strict=True):
        ends = [slice(-size, None) if pads_left else slice(size) for size in batch.shape[-2:]]
        whole[own, ..., ends[0], ends[1]] = batch
    return whole
