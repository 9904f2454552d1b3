"""A caching allocator for the large arrays of eager gradients, which a training loop makes on every step.

`malloc` hands such blocks back to the system, and fresh pages then cost more than filling them does.
"""

from __future__ import annotations

import collections

import numpy as np

from ..ir.memory import aligned_bytes
from ..ir.node import Host

# `malloc` reuses smaller blocks by itself. The oldest free blocks go once there are more bytes than this.
LEAST_BYTES, _MOST_FREE_BYTES = 1 << 20, 192 << 20

_free: collections.deque[Host] = collections.deque()  # No lock: its ends are atomic, even inside a finaliser.


class _Lease:
    """The base of every array in a block, so it goes when the last of them does."""

    def __init__(self, block: Host) -> None:
        self._block, self.__array_interface__ = block, block.__array_interface__

    def __del__(self, free: collections.deque[Host] = _free) -> None:
        free.append(self._block)
        while sum(map(len, free.copy())) > _MOST_FREE_BYTES and (_pop(free) is not None):
            pass


def recycled_bytes(count: int) -> Host:
    """Uninitialised memory that starts on a page."""
    for _ in range(len(_free)):
        if (block := _pop(_free)) is not None:
            if len(block) == count:
                return np.asarray(_Lease(block))
            _free.append(block)
    return np.asarray(_Lease(aligned_bytes(count, 4096)))


def _pop(free: collections.deque[Host]) -> Host | None:
    try:
        return free.popleft()
    except IndexError:  # Another thread was first.
        return None
