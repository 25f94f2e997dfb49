from tests.pruning.conftest import steady_clock

__all__ = ["steady_clock"]
