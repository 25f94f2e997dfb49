"""Carries the torch tests' cases over to MLX."""

import pytest
import torch

from tests.backends.gpu.devices import moved

mx = pytest.importorskip("mlx.core")


def to_mlx(value):
    def convert(tensor):
        held = tensor.detach().float() if tensor.is_floating_point() else tensor
        return mx.array(held.contiguous().numpy()).astype(getattr(mx, _name(tensor.dtype).replace("bool", "bool_")))

    return moved(value, convert)


def to_torch(array):
    return torch.tensor(array.tolist(), dtype=getattr(torch, _name(array.dtype))).reshape(array.shape)


def _name(dtype):
    return str(dtype).rpartition(".")[2]
