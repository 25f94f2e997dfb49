"""The names that a function's code mentions."""

from collections.abc import Iterator
from types import CodeType


def names_in(code: CodeType) -> Iterator[str]:
    """Its globals, attributes, keywords and strings, with those of the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        else:
            yield from (each for each in (constant if isinstance(constant, tuple) else [constant]) if type(each) is str)
