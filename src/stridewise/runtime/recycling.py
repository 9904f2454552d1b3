"""A caching allocator for the large arrays of gradients, which a training loop makes on every step.

`malloc` hands such blocks back to the system, and fresh pages then cost more than filling them does.
A block that goes unused for a while is released.
"""

from __future__ import annotations

import collections
import sys
import time
from collections.abc import Callable

import numpy as np

from ..backends import idle
from ..ir.memory import aligned_bytes
from ..ir.node import Host

# `malloc` reuses smaller blocks by itself. The oldest free blocks go once there are more bytes than this.
# The newest stays whatever its size, as a training step's residuals do, until another size is asked for.
LEAST_BYTES, _MOST_FREE_BYTES = 1 << 20, 192 << 20
_PAGE = 4096

# Each with when it was freed. No lock: the ends are atomic, even inside a finaliser.
_free: collections.deque[tuple[Host, float]] = collections.deque()


class _Lease:
    """The base of every array in a block, so it goes when the last of them does."""

    def __init__(self, block: Host) -> None:
        self._block, self.__array_interface__ = block, block.__array_interface__

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or len(self._block) < LEAST_BYTES:  # At exit the module's names may be gone.
            return
        _free.append((self._block, time.monotonic()))
        _trim(spared=1)
        idle.watch()


def recycled_bytes(count: int) -> Host:
    """Uninitialised memory that starts on a page. Every view of it has the result as its base."""
    if count < LEAST_BYTES:
        return np.asarray(_Lease(aligned_bytes(count, _PAGE)))
    if (block := _take(count)) is None:
        _trim(spared=0)
        block = aligned_bytes(count, _PAGE)
    return np.asarray(_Lease(block))


def _take(count: int) -> Host | None:
    for _ in range(len(_free)):
        if entry := _pop():
            if len(entry[0]) == count:
                return entry[0]
            _free.append(entry)
            idle.watch()  # It may have looked while the block was off the list.
    return None


def _trim(spared: int) -> None:
    while len(_free) > spared and sum(len(block) for block, _ in _free.copy()) > _MOST_FREE_BYTES and _pop():
        pass


def _pop() -> tuple[Host, float] | None:
    try:
        return _free.popleft()
    except IndexError:  # Another thread was first.
        return None


def _release(before: float) -> None:
    for _ in range(len(_free)):
        if (entry := _pop()) and entry[1] >= before:
            _free.append(entry)


idle.register(_release)
