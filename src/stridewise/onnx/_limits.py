"""The size limit, which keeps a few bytes of a file from asking for all the memory there is."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from stridewise.frontend import Budget, BudgetError, budget
from stridewise.onnx._errors import ModelError
from stridewise.onnx._sequence import TensorSequence

# By default a model may take this much, and so many times its files: for its weights and their packed forms.
DEFAULT_BYTES, DEFAULT_COPIES = 1 << 32, 3
MOST_AXES = 16  # Operators add axes of their own, up to twice as many, and NumPy broadcasts at most 32.
MOST_NESTING = 16  # Of subgraphs.
MOST_CALL_DEPTH = 64  # Of functions. ONNX's inliner recurses, on the C stack.
MOST_INLINED_NODES = 1 << 18
_ARRAY_BYTES = 128  # What an array takes besides its elements, so that empty ones count too.
_REMEDY = "pass a larger size_limit to load if the model is sound"


@contextmanager
def limited_to(allowed: Budget) -> Iterator[None]:
    token = budget.set(allowed)
    try:
        yield
    except BudgetError as error:
        raise ModelError(f"{error}: {_REMEDY}") from None
    finally:
        budget.reset(token)


def current_budget() -> Budget:
    allowed = budget.get()
    assert allowed is not None, "a model is read and run under a limit"
    return allowed


def check_size(shape: Sequence[int], dtype: np.dtype, what: str) -> None:
    """For one tensor, even a view. An empty one is held to the limit as if its empty axes had one element."""
    if len(shape) > MOST_AXES:
        raise ModelError(f"{what} has {len(shape)} axes, and the limit is {MOST_AXES}")
    if any(length < 0 for length in shape):
        raise ModelError(f"{what} has a negative length in its shape {tuple(shape)}")
    size, limit = math.prod(max(length, 1) for length in shape) * dtype.itemsize, current_budget().limit
    if size > limit:
        raise ModelError(
            f"{what} of shape {tuple(shape)} takes {size:,} bytes, and the limit is {limit:,}: {_REMEDY}"
        )


def reserve(shape: Sequence[int], dtype: Any, what: str = "its result") -> None:
    """For an array that NumPy is about to make: it must fit beside all that the model holds."""
    check_size(shape, np.dtype(dtype), what)
    current_budget().check(math.prod(shape) * np.dtype(dtype).itemsize, what)


def reserve_sequence(count: int) -> None:
    current_budget().check(count * _ARRAY_BYTES, f"a sequence of {count:,} tensors")


def bytes_in(value: Any) -> int:
    """Of a tensor on any device, a sequence or an optional."""
    arrays = len(value) if type(value) is TensorSequence else 1
    return 0 if value is None else _ARRAY_BYTES * arrays + int(value.nbytes)
