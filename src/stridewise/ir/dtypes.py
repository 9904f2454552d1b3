"""The element types that arrays may have."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..errors import DTypeError

DType = np.dtype[Any]

BOOL, FLOAT32, FLOAT64 = np.dtype(bool), np.dtype(np.float32), np.dtype(np.float64)
INT32 = np.dtype(np.int32)
_FLOATS = ("float16", "bfloat16", "float32", "float64")


@functools.cache
def name_of(dtype: DType) -> str:
    """`dtype.name`, which NumPy works out anew, slowly, each time."""
    return dtype.name


def is_float(dtype: DType) -> bool:
    return name_of(dtype) in _FLOATS


def compute_dtype(dtype: DType) -> DType:
    """The type in which a storage type is summed."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize == 2 else dtype


def check_dtype(dtype: DType, what: str) -> DType:
    if not (is_float(dtype) or dtype.kind in "biu"):
        kind = "complex numbers" if dtype.kind == "c" else "elements"
        raise DTypeError(
            f"{what} holds {kind} of type {dtype}, which Stridewise does not support: "
            f"use bool, an integer type or one of {', '.join(_FLOATS)}"
        )
    return dtype
