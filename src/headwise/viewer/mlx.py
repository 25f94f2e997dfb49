"""Run an MLX module for `view`."""

from typing import Any

from headwise.mlx.recording import Maps, record
from headwise.mlx.taps import call_with, twin_of


def run_module(model: Any, inputs: object) -> Maps:
    """The maps are lazy, so those of a view that is too large are never computed."""
    if inputs is None or isinstance(inputs, str | list):
        raise TypeError(
            "an MLX module's inputs must be an array, a tuple of arguments or a dict of keyword arguments, as in "
            f"view(model, x, tokens=words); got {type(inputs).__name__}"
        )
    model = twin_of(model)
    with record(model) as maps:
        call_with(model, inputs)
    if not maps:
        raise ValueError("there is nothing to show: no head ran on these inputs")
    return maps
