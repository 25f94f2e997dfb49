"""The angles of a transformers rotary module, in float32."""

import torch
from torch import Tensor, nn

_TABLED = 4096  # positions. Beside attention over more than that, a call of the module costs nothing


def reads_length(rotary: nn.Module) -> bool:
    """Whether its angles depend on the greatest position in a call. Such a module also changes itself as it runs."""
    kinds = vars(rotary).get("rope_type")
    return any(
        kind == "longrope" or "dynamic" in str(kind) for kind in (kinds.values() if type(kinds) is dict else [kinds])
    )


class Angles:
    """Of the kinds that a stack names in `rotations`. It is a snapshot, unless the module reads the length."""

    def __init__(self, rotary: nn.Module, kinds: list[str]) -> None:
        self.reads_length = reads_length(rotary)
        self._rotary, self._kinds = rotary, kinds
        self._float = torch.empty(0, dtype=torch.float32, device="cpu")  # the module gives angles of this one's type
        positions = torch.arange(_TABLED, device="cpu")[None]
        self._tables = [] if self.reads_length else [(cos[0], sin[0]) for cos, sin in self._compute(positions)]

    def at(self, chosen: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        """For some of a call's positions: each kind's cosines and sines, and if those are tables, the rows to take."""
        if self._tables and chosen.dtype is torch.int64:
            rows = chosen.tolist()
            if min(map(min, rows)) >= 0 and max(map(max, rows)) < _TABLED:
                return [(cos, sin, chosen) for cos, sin in self._tables]
        # One more slot holds the whole call's greatest position, so that every chunk of it is scaled alike.
        chosen = torch.cat([chosen, positions.amax(1, keepdim=True)], 1)
        return [(cos[:, :-1], sin[:, :-1], None) for cos, sin in self._compute(chosen)]

    def _compute(self, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        run = self._rotary if self.reads_length else self._rotary.forward
        angles = (run(self._float, positions, *filter(None, [kind])) for kind in self._kinds)
        return [(cos.contiguous(), sin.contiguous()) for cos, sin in angles]
