"""Buffer reuse: gives each intermediate array a place in one block of memory, for as long as it is needed."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.arrays import CACHE_LINE
from ..ir.layout import round_up
from ..ir.node import Node


def place(writes: Sequence[Sequence[Node]], last_reads: dict[Node, int]) -> tuple[dict[Node, int], int]:
    """Offsets for what each step writes, and the arena's size.

    Each array takes the lowest gap that fits, so the same few places are used again while they are in
    cache. What a step writes never overlaps what it reads, and kernels rely on that.
    """
    offsets: dict[Node, int] = {}
    live: list[tuple[int, int, int]] = []  # Start, end and last read, by start.
    size = 0
    for step, nodes in enumerate(writes):
        live = [span for span in live if span[2] >= step]
        for node in nodes:
            if node in offsets:  # An earlier step wrote another part of it.
                continue
            length, start = round_up(node.nbytes, CACHE_LINE), 0
            for begin, end, _ in live:
                if start + length <= begin:
                    break
                start = end
            offsets[node] = start
            live = sorted([*live, (start, start + length, last_reads[node])])
            size = max(size, start + length)
    return offsets, size
