"""Know a layer norm or an RMS norm by what it computes, whatever its class and its attributes are called."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from headwise.models.structure import Norm

_LARGE, _SMALL = 32.0, 1e-3  # sizes of input at which eps is of no account, and at which it shows


@dataclass(frozen=True, eq=False, kw_only=True)
class MeasuredNorm(Norm):
    gain: Tensor
    shift: Tensor
    epsilon: float

    @property
    def weight(self) -> Tensor:
        return self.gain

    @property
    def bias(self) -> Tensor:
        return self.shift

    @property
    def eps(self) -> float:
        return self.epsilon

    @property
    def centred(self) -> bool:
        return self.kind == "layer"


def measured_norm(module: nn.Module, like: Tensor) -> MeasuredNorm | None:
    """None unless the module is such a norm. `like` has the width, dtype and device of what it reads."""
    is_small = all(weight.shape[:-1].numel() == 1 for weight in module.parameters(recurse=False))
    if module._modules or not is_small or not like.is_floating_point() or like.ndim < 2 or like.shape[-1] < 2:
        return None
    places = torch.arange(like.shape[-1], dtype=torch.float64, device="cpu")
    unit = _normalised((-1) ** places, centred=True)
    other = _LARGE * (0.5 + places.square().sin())
    probes = torch.stack([_LARGE * unit, -_LARGE * unit, _SMALL * unit, other]).to(like.device, like.dtype)
    try:
        found = module.forward(probes[None])[0].cpu().double()
        up, down, small, wanted = found.view(probes.shape)
    except Exception:  # the user's code, on a shape that it may not take
        return None
    gain, shift = (up - down) / (2 * unit), (up + down) / 2
    shrinkage = float((small - shift).norm() / (up - shift).norm())
    tolerance = max(1e-3, 4 * torch.finfo(like.dtype).eps) * (wanted - shift).norm()
    for centred in (True, False):
        if (gain * _normalised(other, centred) + shift - wanted).norm() < tolerance and shrinkage > 0:
            eps = max(0.0, _SMALL**2 * (shrinkage**-2 - 1))
            return MeasuredNorm(module, "layer" if centred else "rms", gain=gain, shift=shift, epsilon=eps)
    return None


def _normalised(x: Tensor, centred: bool) -> Tensor:
    x = x - x.mean() if centred else x
    return x / x.square().mean().sqrt()
