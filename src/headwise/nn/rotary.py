"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor, nn

from headwise.backends.call import TorchFramework, sum_dtype
from headwise.layer_settings import check_count
from headwise.shapes import check_number, element_kind


class Rotary(nn.Module):
    """Turns pair i of each head's features by the angle position * base ** (-2i / dim).

    It holds no tensors, so layers can share one, and casting a model does not round its frequencies.

    Args:
        dim: how many of a head's leading features to turn; the default is all of them.
        base: sets the longest wavelength.
        interleaved: pair features 2i and 2i + 1, as GPT-J does. The default pairs i and i + dim / 2, as Llama does.
    """

    def __init__(self, dim: int | None = None, *, base: float = 10000.0, interleaved: bool = False) -> None:
        super().__init__()
        self.dim = None if dim is None else check_count(dim, "dim")
        self.base = check_number(base, "base")
        self.interleaved = interleaved
        if self.base <= 0:
            raise ValueError(f"base must be positive; got {base}")
        if self.dim is not None:
            self.turned_width(self.dim)

    def forward(self, x: Tensor, positions: Any = None) -> Tensor:
        """Turn x [..., H, L, D] to `positions`, which is [L] or [B, L]; the default counts from 0."""
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            raise TypeError(f"x must be a floating-point tensor; got {getattr(x, 'dtype', type(x).__name__)}")
        if x.ndim < 3:
            raise ValueError(f"expected x of shape [..., H, L, D]; got {list(x.shape)}")
        width, dtype = self.turned_width(x.shape[-1]), sum_dtype(x.dtype)
        # In float32 an angle at position 100,000 is off by 0.004.
        wide = torch.float32 if x.device.type == "mps" else torch.float64
        frequencies = self.base ** (torch.arange(0, width, 2, dtype=wide, device=x.device) / -width)
        angles = _along_tokens(positions, x).to(wide) * frequencies
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        pair_axis, pairs = (-1, (width // 2, 2)) if self.interleaved else (-2, (2, width // 2))
        # Tokens go before heads, the order in memory that lets a layer merge heads without a copy.
        tokens = x.transpose(-3, -2)
        first, second = tokens[..., :width].unflatten(-1, pairs).unbind(pair_axis)
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_axis).flatten(-2)
        if width < x.shape[-1]:
            turned = torch.cat([turned, tokens[..., width:]], -1)
        return turned.to(x.dtype).transpose(-3, -2)

    def turned_width(self, head_dim: int) -> int:
        width = head_dim if self.dim is None else self.dim
        if width % 2 or width > head_dim:
            raise ValueError(f"Rotary's dim must be even and at most the head size, {head_dim}; got {width}")
        return width

    def extra_repr(self) -> str:
        return f"dim={self.dim}, base={self.base}, interleaved={self.interleaved}"


def _along_tokens(positions: Any, x: Tensor) -> Tensor:
    """Positions that broadcast against [..., L, H, D]."""
    samples, length = x.shape[0] if x.ndim > 3 else 1, x.shape[-2]
    if positions is None:
        return torch.arange(length, device=x.device)[:, None, None]
    framework, kind = TorchFramework(x), element_kind(positions)
    if kind not in ("int", "float", "empty"):
        raise TypeError(f"positions must be numbers; got {kind}")
    found = (framework.floats if kind == "float" else framework.convert)(positions, "positions")
    rows = found.shape[0] if found.ndim == 2 else 1
    if found.ndim not in (1, 2) or found.shape[-1] != length or (rows != samples and rows != 1):
        raise ValueError(f"expected positions of shape {[length]} or {[samples, length]}; got {list(found.shape)}")
    leading = (rows, *[1] * (x.ndim - 4)) if found.ndim == 2 and x.ndim > 3 else ()
    return found.reshape((*leading, length, 1, 1))
