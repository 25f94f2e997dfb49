"""Runs a case from tests/cases.py on a device and a backend, and brings the answer back to the CPU."""

import dataclasses

import pytest
import torch

import headwise as hw
from headwise import masks

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
CUDA = pytest.param("cuda", marks=needs_cuda)
MPS = pytest.param("mps", marks=needs_mps)


def moved(value, convert):
    """`value` with `convert` applied to each tensor in it, inside masks too."""
    if isinstance(value, masks.Mask):
        return type(value)(*(moved(getattr(value, field.name), convert) for field in dataclasses.fields(value)))
    return convert(value) if isinstance(value, torch.Tensor) else value


def arguments_on(device, case, **changes):
    named = {**case.options, **case.floats(), "mask": case.mask, **changes}
    return {name: moved(value, lambda tensor: tensor.to(device)) for name, value in named.items()}


def runner(case, device, backend):
    def run(**changes):
        with hw.use_backend(backend):
            return hw.attention(**arguments_on(device, case, **changes)).cpu()

    return run


def qkv(device, queries, keys, *, batch=2, heads=4, kv_heads=2, width=16, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = (batch, heads, queries, width), (batch, kv_heads, keys, width), (batch, kv_heads, keys, width)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def both(backend, *arguments, **options):
    """The answers of `backend` and of the reference."""
    answers = []
    for name in (backend, "reference"):
        with hw.use_backend(name):
            answers.append(hw.attention(*arguments, **options))
    return answers
