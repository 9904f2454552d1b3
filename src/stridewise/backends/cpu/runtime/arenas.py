"""The memory that calls borrow for their intermediate arrays and scratch.

A free list holds the arenas that no call is using, as many as calls have run at once. Small arenas share one
list, and stay. Large ones have a list for each power of two, which is dropped once unused for a while.
"""

from __future__ import annotations

import time

from ....ir.memory import aligned_bytes
from ....ir.node import Host

# The usual networks need less than this for a few images.
_SMALL_BYTES = 32 << 20
# Fresh pages cost about 0.3 s a gigabyte, so making an arena anew after this long adds only a few percent.
_KEPT_SECONDS = 10.0

_small: list[Host] = []
_large: dict[int, tuple[float, list[Host]]] = {}  # With when each was last asked for.


def borrow(size: int) -> tuple[Host, list[Host]]:
    """At least so many bytes, and the free list to put them back on."""
    free_list = _free_list(size) if _large or size > _SMALL_BYTES else _small
    try:
        if len(arena := free_list.pop()) >= size:
            return arena, free_list
        del arena  # Freed before its successor is made.
    except IndexError:
        pass
    return aligned_bytes(size, 128), free_list


def _free_list(size: int) -> list[Host]:
    now, free_list = time.monotonic(), _small
    if size > _SMALL_BYTES:
        _, free_list = _large.get(size.bit_length(), (now, []))
        _large[size.bit_length()] = now, free_list
    for bits, (asked, _) in _large.copy().items():
        if now - asked > _KEPT_SECONDS:
            _large.pop(bits, None)
    return free_list
