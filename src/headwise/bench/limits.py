"""The most work that `headwise bench` takes on. More would run for hours, or out of memory."""

SAMPLES = 1024  # in a batch
LENGTH = 32_768
SECONDS = 600
ROUNDS = 1000
TEXTS = 100_000
BATCH_TOKENS = 524_288
BATCH_SECONDS = 4800
TENSOR_VALUES = 2**32


def check_size(size: float, limit: int, what: str) -> None:
    if size > limit:
        raise ValueError(
            f"a pass would hold {size:,.0f} {what}, and the limit is {limit:,}: time a smaller batch, or shorter inputs"
        )
