"""Recurrent layers, for the front ends. They have no public form."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..ir.node import Array
from ..primitives.cells import Cell, Functions
from ..primitives.elementwise import REFERENCES
from ..primitives.recurrence import Recurrence, next_state
from .activations import sigmoid

# A task runs all the steps of its sequences, and Ctrl-C is heard only between tasks. So one loop reads at
# most this many weights: 4 GB of float32, which take a core 0.02 s from L2 and under a second from memory.
_MOST_WEIGHT_READS = 1 << 30
# A step of the smallest cell takes about as long as reading this many.
_LEAST_WEIGHTS = 4096

_TRACED: Functions = {**REFERENCES, "sigmoid": sigmoid}  # Traced arrays follow NumPy's own functions.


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
    steps, hidden = x.shape[0], r.shape[2]
    zeros = x.constant(np.zeros((1, x.shape[2], hidden), x.dtype))
    first = [zeros if part is None else part for part in state]
    if steps == 1:
        return _one_step(cell, x, r, lengths, first, vectors)

    def loop(x: Array, ends: Array | None, state: Sequence[Array]) -> tuple[Array, list[Array]]:
        ends = x.constant(np.full((1, 1), np.iinfo(np.int64).max)) if ends is None else ends
        state = [np.broadcast_to(part, (*x.shape[1:3], hidden)) for part in state]
        y = x.apply(Recurrence(cell, forwards), r, np.broadcast_to(ends, x.shape[1:3]), *state, *vectors)
        return y[: x.shape[0]], [y[x.shape[0] + number] for number in range(cell.states)]

    # Doubling keeps the classes of lengths few, each with its plan.
    parts, most_steps = 1, max(2, _MOST_WEIGHT_READS // (r.shape[1] * hidden + _LEAST_WEIGHTS))
    while steps > parts * most_steps:
        parts *= 2
    if parts == 1:
        return loop(x, None if lengths is None else lengths[:, None], first)

    pieces, last, directions = [], first, range(x.shape[2])
    for part in range(parts):
        start, end = steps * part // parts, steps * (part + 1) // parts
        spans = [(start, end) if d < forwards else (steps - end, steps - start) for d in directions]
        inputs = _stacked([x[t:stop, :, d] for d, (t, stop) in enumerate(spans)], 2)
        ends = None if lengths is None else _stacked([lengths.astype(np.int64) - t for t, _ in spans], 1)
        y, last = loop(inputs, ends, last)
        pieces.append(y)
    ordered = (pieces if d < forwards else pieces[::-1] for d in directions)
    return _stacked([np.concatenate([y[:, :, d] for y in ys]) for d, ys in enumerate(ordered)], 2), last


def _one_step(
    cell: Cell, x: Array, r: Array, lengths: Array | None, state: Sequence[Array], vectors: Sequence[Array]
) -> tuple[Array, list[Array]]:
    """A stream's step needs no loop. As a matrix product, its weights are divided among the threads."""
    by_direction = [
        next_state(cell, _TRACED, x[0, :, d], r[d], [part[:, d] for part in state], [v[d] for v in vectors])
        for d in range(x.shape[2])
    ]
    new = [_stacked(parts, 1) for parts in zip(*by_direction)]
    if lengths is None:
        return new[0][None], new
    runs = (lengths > 0)[:, None, None]
    return np.where(runs, new[0], 0)[None], [np.where(runs, now, before) for now, before in zip(new, state)]


def _stacked(arrays: Sequence[Array], axis: int) -> Array:
    """`numpy.stack`, with no copy of a single array."""
    return np.stack(arrays, axis) if len(arrays) > 1 else np.expand_dims(arrays[0], axis)
