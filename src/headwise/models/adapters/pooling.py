"""How the families with no usual pooler turn their last state into one vector for each sample."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headwise.models.adapters.model_layouts import OwnPooling

_OLD_END = 2  # CLIP's first configs named this id by mistake. Their end token is the one with the highest id


def _end_token(model: Any, last: Tensor, arguments: Mapping[str, Any]) -> Tensor:
    ids, end = arguments["input_ids"], model.eos_token_id
    slots = (ids if end == _OLD_END else (ids == end).int()).argmax(1)
    return last[torch.arange(len(last), device="cpu"), slots]


CLASS_TOKEN = OwnPooling(lambda model, last, _: last[:, 0])
CLIP_IMAGE = OwnPooling(lambda model, last, _: model.post_layernorm(last[:, 0]), ("post_layernorm",))
CLIP_TEXT = OwnPooling(_end_token)
SIGLIP_IMAGE = OwnPooling(lambda model, last, _: model.head(last) if model.use_head else None, ("head",))
SIGLIP_TEXT = OwnPooling(lambda model, last, _: model.head(last[:, -1]), ("head",))
