"""Tells whether arrays have changed."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends import forks
from ..ir.devices import DeviceArray
from ..ir.memory import without_repeats
from ..ir.node import Host
from .snapshots import same_bits, snapshot

# CRC-32 is several times slower than memory, but it needs no table of addresses.
_WORTH_A_KERNEL = 1 << 16


def watch(array: Any) -> Callable[[Any], bool]:
    """A test of whether an array holds what this one holds now. On a GPU, a copy is quick enough."""
    if isinstance(array, DeviceArray):
        return functools.partial(same_bits, snapshot(array))
    expected = checksum(array)
    return lambda later: checksum(later) == expected


def checksum(array: Host) -> int | bytes:
    if not array.flags.c_contiguous:
        array = without_repeats(array)
        array = np.ascontiguousarray(array.transpose(np.argsort(array.strides)[::-1]))
    data = array.reshape(-1).view(np.uint8)
    return zlib.crc32(data.data) if len(data) < _WORTH_A_KERNEL else checksums([data])()


def checksums(arrays: Sequence[Host]) -> Callable[[], bytes]:
    """A function that gives the checksum of what the arrays then hold. The caller keeps them alive.

    They have no gaps. An edit goes unnoticed with a chance of at most 2^-64. Each process has its own keys.
    """
    return _kernel()(arrays)


@functools.cache
def _kernel() -> Callable[[Sequence[Host]], Callable[[], bytes]]:
    """`import stridewise` leaves the back end to its first use."""
    with forks.postponed:
        from ..backends.cpu.checksum import Checksums

    return Checksums
