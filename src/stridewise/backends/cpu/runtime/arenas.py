"""The memory that calls borrow for their intermediate arrays and scratch.

A free list holds the arenas that no call is using, as many as calls have run at once. Small arenas share one
list, and stay. Large ones have a list for each power of two, which is emptied once unused for a while.
"""

from __future__ import annotations

import time

from ....ir.memory import aligned_bytes
from ....ir.node import Host
from ... import idle

# The usual networks need less than this for a few images.
_SMALL_BYTES = 32 << 20


class _LargeList(list[Host]):
    used = 0.0  # When an arena last came back.

    def append(self, arena: Host) -> None:
        self.used = time.monotonic()
        super().append(arena)
        idle.watch()


_small: list[Host] = []
_large: dict[int, _LargeList] = {}  # By the bits in their size.


def borrow(size: int) -> tuple[Host, list[Host]]:
    """At least so many bytes, and the free list to put them back on."""
    free_list = _large.setdefault(size.bit_length(), _LargeList()) if size > _SMALL_BYTES else _small
    try:
        if len(arena := free_list.pop()) >= size:
            return arena, free_list
        del arena  # Freed before its successor is made.
    except IndexError:
        pass
    return aligned_bytes(size, 128), free_list


def _release(before: float) -> None:
    """An arena that a call is using is on no list."""
    for free_list in _large.copy().values():
        if free_list.used < before:
            free_list.clear()


idle.register(_release)
