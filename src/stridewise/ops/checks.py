"""Checks that several operations share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import ParamSpec

import numpy as np

from ..graph.program import cpu_backend
from ..ir.dtypes import DType
from ..ir.layout import Shape
from ..ir.node import Array

P = ParamSpec("P")


def is_number(value: object) -> bool:
    """Whether it has a value now, which a traced float has not."""
    return isinstance(value, (float, int, np.floating, np.integer))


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


def check_fits_memory(shape: Shape, dtype: DType, name: str) -> None:
    """Planning checks this too, but a formula that makes tables of a result's length must know before."""
    if (size := math.prod(max(n, 1) for n in shape) * dtype.itemsize) > max(
        cpu_backend().memory_bytes, 1 << 36
    ):
        raise MemoryError(f"{name} has a result of shape {shape}, which takes {size / 1e9:,.1f} GB of memory")
