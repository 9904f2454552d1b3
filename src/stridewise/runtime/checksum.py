"""Tells whether an array has changed."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir.devices import DeviceArray
from ..ir.node import Host, Node, apply
from ..primitives.elementwise import cast, elementwise
from ..primitives.reduction import Reduce
from .snapshots import computed, same_bits, snapshot

# CRC-32 is several times slower than memory, so a kernel first sums each 4 KB of a large array into one word.
# Each word has its own odd factor, so that exchanged values and flipped signs change the sum too.
_FACTORS = np.array([zlib.crc32(b"%d" % n) >> 1 | 1 for n in range(1024)], np.int32)
_WORTH_A_KERNEL = 1 << 16


def watch(array: Any) -> Callable[[Any], bool]:
    """A test of whether an array holds what this one holds now. On a GPU, a copy is quick enough."""
    if isinstance(array, DeviceArray):
        return functools.partial(same_bits, snapshot(array))
    expected = checksum(array)
    return lambda later: checksum(later) == expected


def checksum(array: Host) -> int:
    if not array.flags.c_contiguous:
        array = array[tuple(slice(None if stride else 1) for stride in array.strides)]  # Undoes broadcasting.
        array = np.ascontiguousarray(array.transpose(np.argsort(array.strides)[::-1]))
    data = array.reshape(-1).view(np.uint8)
    if len(data) < _WORTH_A_KERNEL:
        return zlib.crc32(data.data)
    whole = len(data) - len(data) % _FACTORS.nbytes
    sums = computed(_weighted_sums, data[:whole].view(np.int32).reshape(-1, len(_FACTORS)), _FACTORS)
    return zlib.crc32(data[whole:].data, zlib.crc32(sums.data))


def _weighted_sums(words: Node, factors: Node) -> Node:
    products = elementwise("multiply", *(cast(x, np.dtype(np.int64)) for x in (words, factors)))
    return apply(Reduce("sum", (1,)), products)
