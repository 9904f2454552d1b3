"""Recurrent layers, for the front ends. They have no public form."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..ir.node import Array
from ..primitives.cells import Cell
from ..primitives.recurrence import Recurrence

# A task runs all the steps of its sequences, and Ctrl-C is heard only between tasks. So one loop reads at
# most this many weights: 4 GB of float32, which take a core 0.02 s from L2 and under a second from memory.
_MOST_WEIGHT_READS = 1 << 30
# A step of the smallest cell takes about as long as reading this many.
_LEAST_WEIGHTS = 4096


def recurrence(
    cell: Cell,
    x: Array,
    r: Array,
    lengths: Array | None,
    state: Sequence[Array | None],
    vectors: Sequence[Array],
    forwards: int,
) -> tuple[Array, list[Array]]:
    """The hidden values of every step, and the last state. The arrays are as for `Recurrence`.

    But `lengths` has the batch's axis alone. Without it every step runs, and a missing state is zeros.
    """
    (steps, batch, directions, _), hidden = x.shape, r.shape[2]
    zeros = np.broadcast_to(x.trace.array(x.dtype.type(0)), (batch, directions, hidden))
    last = [zeros if part is None else part for part in state]

    def loop(x: Array, lengths: Array | None, state: list[Array]) -> tuple[Array, list[Array]]:
        ends = x.trace.array(np.int64(np.iinfo(np.int64).max)) if lengths is None else lengths
        ends = np.broadcast_to(ends, (batch, directions))
        y = x.apply(Recurrence(cell, forwards), r, ends, *state, *vectors)
        return y[: x.shape[0]], [y[x.shape[0] + number] for number in range(cell.states)]

    # Doubling keeps the classes of lengths few, each with its plan.
    parts, most_steps = 1, max(2, _MOST_WEIGHT_READS // (r.shape[1] * hidden + _LEAST_WEIGHTS))
    while steps > parts * most_steps:
        parts *= 2
    if parts == 1:
        return loop(x, None if lengths is None else lengths[:, None], last)

    pieces = []
    for part in range(parts):
        start, end = steps * part // parts, steps * (part + 1) // parts
        spans = [(start, end) if d < forwards else (steps - end, steps - start) for d in range(directions)]
        inputs = _stacked([x[first:stop, :, d] for d, (first, stop) in enumerate(spans)], 2)
        left = None if lengths is None else _stacked([lengths.astype(np.int64) - t for t, _ in spans], 1)
        y, last = loop(inputs, left, last)
        pieces.append(y)
    ordered = (pieces if d < forwards else pieces[::-1] for d in range(directions))
    return _stacked([np.concatenate([y[:, :, d] for y in ys]) for d, ys in enumerate(ordered)], 2), last


def _stacked(arrays: Sequence[Array], axis: int) -> Array:
    """`numpy.stack`, with no copy of a single array."""
    return np.stack(arrays, axis) if len(arrays) > 1 else np.expand_dims(arrays[0], axis)
