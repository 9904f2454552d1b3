"""The size limit, which keeps a few bytes of a file from asking for all the memory there is."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from stridewise.onnx._errors import ModelError

DEFAULT_SIZE_LIMIT = 1 << 32
MOST_AXES = 16  # Operators add axes of their own, up to twice as many, and NumPy broadcasts at most 32.

_size_limit = ContextVar("size_limit", default=DEFAULT_SIZE_LIMIT)


@contextmanager
def limited_to(size_limit: int) -> Iterator[None]:
    token = _size_limit.set(size_limit)
    try:
        yield
    finally:
        _size_limit.reset(token)


def check_size(shape: Sequence[int], dtype: np.dtype, what: str) -> None:
    """An empty tensor is held to the limit as if its empty axes had one element."""
    if len(shape) > MOST_AXES:
        raise ModelError(f"{what} has {len(shape)} axes, and the limit is {MOST_AXES}")
    if any(length < 0 for length in shape):
        raise ModelError(f"{what} has a negative length in its shape {tuple(shape)}")
    size = math.prod(max(length, 1) for length in shape) * dtype.itemsize
    if size > _size_limit.get():
        raise ModelError(
            f"{what} of shape {tuple(shape)} takes {size:,} bytes, and the limit is {_size_limit.get():,}: "
            "pass a larger size_limit to load if the model is sound"
        )
