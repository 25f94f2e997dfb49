"""From tokens to heads and back, with the checks that both layers make on their inputs."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from headwise.masks.layer_settings import not_an_array


def split_heads(x: Tensor, heads: int, head_dim: int) -> Tensor:
    """[..., length, heads x head_dim] as [..., heads, length, head_dim], without a copy."""
    *leading, length, _ = x.shape
    if _is_one_token(length):
        return x.view(*leading, heads, 1, head_dim)
    return x.view(*leading, length, heads, head_dim).transpose(-3, -2)


def merge_heads(x: Tensor) -> Tensor:
    """The inverse of `split_heads`."""
    *leading, heads, length, head_dim = x.shape
    return x.reshape(*leading, 1, heads * head_dim) if _is_one_token(length) else x.transpose(-3, -2).flatten(-2)


def in_projections(module: nn.MultiheadAttention) -> list[tuple[Tensor, Tensor | None]]:
    """The weight and bias that make queries, keys and values in torch's layer."""
    packed, bias = module.in_proj_weight, module.in_proj_bias
    weights = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight) if packed is None else packed.chunk(3)
    return list(zip(weights, (None,) * 3 if bias is None else bias.chunk(3), strict=True))


def check_tokens(x: object, name: str, width: int) -> None:
    if not isinstance(x, Tensor):
        raise not_an_array(x, name, "a torch.Tensor")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got a {'nested' if x.is_nested else x.layout} one")
    if x.ndim < 2 or x.shape[-1] != width:
        raise ValueError(f"expected {name} with a length axis and a last axis of {width}; got {list(x.shape)}")


def project(projection: Callable[[Tensor], Tensor], x: Tensor, name: str, owner: nn.Module) -> Tensor:
    """`projection(x)`, with a clear error if x does not suit the parameters of `owner`.

    They are read only after a failure, as quantised, offloaded and autocast projections take inputs unlike them.
    """
    try:
        return projection(x)
    except RuntimeError:
        weight = next(owner.parameters(), x)
        if x.device != weight.device:
            raise ValueError(f"expected {name} on the layer's device, {weight.device}; got {x.device}") from None
        if x.dtype != weight.dtype and not (torch._C._is_any_autocast_enabled() and _autocasts(x, weight)):
            raise TypeError(f"expected {name} in the layer's dtype, {weight.dtype}; got {x.dtype}") from None
        raise


def not_scriptable(layer: nn.Module) -> NotImplementedError:
    return NotImplementedError(f"torch.jit.script cannot compile headwise's {type(layer).__name__}: use torch.export")


def _is_one_token(length: int) -> bool:
    """One token needs no transpose, which spares a decoding step four operations. Traces must serve any length."""
    return type(length) is int and not torch.compiler.is_compiling() and length == 1


def _autocasts(*tensors: Tensor) -> bool:
    return all(tensor.is_floating_point() and tensor.dtype != torch.float64 for tensor in tensors)
