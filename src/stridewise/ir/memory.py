"""Aligned memory on the host."""

from __future__ import annotations

import math

import numpy as np

from .dtypes import DType
from .node import Host

CACHE_LINE = 64


def aligned_bytes(count: int, alignment: int = CACHE_LINE) -> Host:
    """Uninitialised memory that starts on a cache line."""
    raw = np.empty(count + alignment, np.uint8)
    start = -address_of(raw) % alignment
    return raw[start : start + count]


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Host:
    array = aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    array[...] = 0
    return array


def address_of(array: Host) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def without_repeats(array: Host) -> Host:
    """A view that undoes broadcasting: each axis of stride 0 has a length of at most 1."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
