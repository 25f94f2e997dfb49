"""Rotary position embedding."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from headwise.backends.call import TorchFramework, is_readable, sum_dtype
from headwise.masks.layer_settings import check_count
from headwise.masks.shapes import Numbers, check_number, element_kind

_MOST_CACHED = 64  # positions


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
            turned_width(self.dim, self.dim)

    def forward(self, x: Tensor, positions: Numbers | None = None) -> Tensor:
        """Turn x [..., H, L, D] to `positions`, which is [L] or [B, L]; the default counts from 0."""
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            raise TypeError(f"x must be a floating-point tensor; got {getattr(x, 'dtype', type(x).__name__)}")
        if x.ndim < 3:
            raise ValueError(f"expected x of shape [..., H, L, D]; got {list(x.shape)}")
        head_dim = x.shape[-1]
        width = turned_width(self.dim, head_dim)
        positions = check_positions(positions, x)
        settings = _Settings(width, self.base, self.interleaved, x.ndim, sum_dtype(x.dtype))
        if _is_worth_caching(positions):
            cos, sin = _cached_cos_sin(settings, tuple(positions.flatten().tolist()), positions.shape)
        else:
            cos, sin = _cos_sin(settings, positions)
        part = x if width == head_dim else x[..., :width]
        pairs, axis = ((width // 2, 2), -1) if self.interleaved else ((2, width // 2), -2)
        partners = torch.unflatten(part, -1, pairs).flip(axis).flatten(-2)
        # Where tokens go before heads in memory they stay so, which lets a layer merge heads without a copy.
        turned = torch.addcmul(part * cos, partners, sin)
        if turned.dtype != x.dtype:
            turned = turned.to(x.dtype)
        if width == head_dim:
            return turned
        return torch.cat([turned.transpose(-3, -2), x.transpose(-3, -2)[..., width:]], -1).transpose(-3, -2)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, base={self.base}, interleaved={self.interleaved}"


def turned_width(dim: int | None, head_dim: int) -> int:
    width = head_dim if dim is None else dim
    if width % 2 or width > head_dim:
        raise ValueError(f"Rotary's dim must be even and at most the head size, {head_dim}; got {width}")
    return width


def counted(start: int | Tensor, count: int, device: torch.device) -> Tensor:
    """`count` positions from `start`, which may be [B, 1]."""
    if isinstance(start, Tensor):
        return torch.arange(count, device=device) + start
    return torch.arange(start, start + count, device=device)


def angle_tables(width: int, base: float, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and sines for positions [B, L], as float32 [B, L, width]. Both halves of a row are alike."""
    cos, sin = _cos_sin(_Settings(width, base, False, 3, torch.float32), positions)
    sin[..., : width // 2].neg_()
    return cos, sin


class _Settings(NamedTuple):
    width: int
    base: float
    interleaved: bool
    rank: int  # of x
    dtype: torch.dtype


def _cos_sin(settings: _Settings, positions: Tensor) -> tuple[Tensor, Tensor]:
    """What multiplies each feature, and what multiplies its partner. They broadcast against x."""
    width, base, interleaved, rank, dtype = settings
    # In float32 an angle at position 100,000 is off by 0.004.
    wide = torch.float32 if positions.device.type == "mps" else torch.float64
    frequencies = base ** (torch.arange(0, width, 2, dtype=wide, device=positions.device) / -width)
    samples = () if positions.ndim == 1 else (positions.shape[0], *[1] * (rank - 3))
    angles = positions.reshape(*samples, positions.shape[-1], 1).to(wide) * frequencies
    cos, sin, axis = angles.cos().to(dtype), angles.sin().to(dtype), -1 if interleaved else -2
    return torch.stack([cos, cos], axis).flatten(-2), torch.stack([-sin, sin], axis).flatten(-2)


def _is_worth_caching(positions: Tensor) -> bool:
    """In a decoding step, cos and sin take longer than the rotation, and every layer needs the same ones."""
    return is_readable(positions) and positions.dtype == torch.int64 and positions.numel() <= _MOST_CACHED


@functools.lru_cache(maxsize=8)
def _cached_cos_sin(settings: _Settings, positions: tuple[int, ...], shape: torch.Size) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):  # a later call may need to save them for a backward pass
        return _cos_sin(settings, torch.tensor(positions, device="cpu").view(shape))


def check_positions(positions: Numbers | None, x: Tensor) -> Tensor:
    samples, length = x.shape[0] if x.ndim > 3 else 1, x.shape[-2]
    if positions is None:
        return torch.arange(length, device=x.device)
    framework, kind = TorchFramework(x), element_kind(positions)
    if kind not in ("int", "float", "empty"):
        raise TypeError(f"positions must be numbers; got {kind}")
    found = (framework.floats if kind == "float" else framework.convert)(positions, "positions")
    rows = found.shape[0] if found.ndim == 2 else 1
    if found.ndim not in (1, 2) or found.shape[-1] != length or (rows != samples and rows != 1):
        raise ValueError(f"expected positions of shape {[length]} or {[samples, length]}; got {list(found.shape)}")
    return found
