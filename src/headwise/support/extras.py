"""Optional dependencies."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f'this needs {package}, which is not installed: pip install "headwise[{extra}]"', name=package
        ) from None


def is_mlx_module(value: object) -> bool:
    """Told without importing MLX."""
    return any(kind.__module__.startswith("mlx.nn.") for kind in type(value).__mro__)
