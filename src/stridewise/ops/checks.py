"""Checks that several operations share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import ParamSpec

import numpy as np

from ..ir.node import Array
from ..ir.symbolic import maximum
from ..primitives.gather import Refusal
from ..runtime.program import backend_of

P = ParamSpec("P")


def checked(check: Callable[..., None]) -> Callable[[Callable[P, Array]], Callable[P, Array]]:
    """Calls `check` with the arguments of each call, before the operation.

    A formula cannot check its floats: it runs once, for all their values.
    """

    def decorate(operation: Callable[P, Array]) -> Callable[P, Array]:
        @functools.wraps(operation)
        def public(*args: P.args, **kwargs: P.kwargs) -> Array:
            check(*args, **kwargs)
            return operation(*args, **kwargs)

        return public

    return decorate


def unless(is_wrong: Array, message: str) -> Array:
    """A 1 to multiply by, for a check on values: the call raises ValueError if the bool `is_wrong` holds."""
    one = is_wrong.constant(np.ones(1, np.int32))
    return one.apply(Refusal(0, 1, message), is_wrong.astype(np.int64).reshape(1)).reshape(())


def check_fits_memory(x: Array, lengths: Sequence[int], name: str) -> None:
    """For a result like `x` with those spatial lengths. The planner's check comes after tables are built."""
    shape = (*x.shape[:2], *lengths)
    size = math.prod(maximum(n, 1) for n in shape) * x.dtype.itemsize
    if size > backend_of(x.trace.device).memory_bytes:
        raise MemoryError(f"{name} has a result of shape {shape}, which takes {size / 1e9:,.1f} GB of memory")
