"""The taps of an axis, as the kernel reads them."""

from __future__ import annotations

import numpy as np

from ....ir.dtypes import DType
from ....ir.layout import ceil_div, round_up
from ....ir.memory import CACHE_LINE, aligned_zeros
from ....ir.node import Host
from ....ir.symbolic import deferred
from ....primitives.taps import Taps, recent_tables, under_windows
from ...shared.arguments import Fixed
from ...shared.tap_arguments import computed, unrolled
from ...shared.taps import MOST_UNROLLED, Computed
from .kernel import TapAxis, Terms

# Elements in a piece of a line, which leaves room in L1 for the lines that it is made of.
PIECE = 2048
_MOST_UNROLLED_TERMS = 10


def tap_axis(taps: Taps, dtype: DType) -> TapAxis | Computed:
    """Dilated windows take divisions, as does the transpose of a long stride. A short table spares those."""
    if taps.sliding:
        is_plain = taps.sliding.window.dilation == 1
    else:
        window = taps.original.arguments[0] if taps.original.rule is under_windows else None
        is_plain = window is not None and window.dilation == 1 and window.stride <= MOST_UNROLLED
    return computed(taps) if is_plain or taps.is_long else _listed(taps, dtype)


def reads_within(taps: Taps, count: int) -> bool:
    """Whether the taps of each output lie among so many neighbours."""
    if sliding := taps.sliding:
        return sliding.window.reach <= count
    return not taps.is_long and _reads_within(taps, count)


@deferred
def _reads_within(taps: Taps, count: int) -> bool:
    table = taps.table
    return bool((table.sources - table.sources[table.starts[table.targets]] < count).all())


@deferred
@recent_tables
def _listed(taps: Taps, dtype: DType) -> TapAxis:
    table = taps.table
    sources, weights = (np.append(column, [0] * MOST_UNROLLED) for column in (table.sources, table.weights))
    return TapAxis(table.starts, sources, weights.astype(dtype), unrolled(taps.most))


@deferred
@recent_tables
def terms_of(taps: Taps, inner: int, lanes: int, dtype: DType, index: DType | None, plane_step: int) -> Terms:
    """The nth taps of a vector's outputs make one term, or several if they lie more than a vector apart."""
    table, outputs = taps.table, taps.outputs * inner
    targets, sources = ((column[:, None] * inner + np.arange(inner)).ravel() for column in table[:2])
    ranks = np.repeat(np.arange(len(table.sources)) - table.starts[table.targets], inner)
    vectors, count = targets // lanes, ceil_div(outputs, lanes)
    _, alike = np.unique(vectors * (ranks.max(initial=0) + 1) + ranks, return_inverse=True)
    lowest = _reduce_by_key(np.minimum, alike, sources, len(alike), taps.length * inner)[alike]
    offsets = sources - (sources - lowest) % lanes
    keys = alike * (taps.length * inner) + offsets
    _, firsts, terms = np.unique(keys, return_index=True, return_inverse=True)
    owners = vectors[firsts]
    starts = np.searchsorted(owners, np.arange(count + 1)).astype(np.int64)
    most = int(np.diff(starts).max())
    unrolls = 0 < most <= _MOST_UNROLLED_TERMS  # Empty terms then fill each vector's up to that many.
    slots = np.arange(len(firsts)) + (owners * most - starts[owners] if unrolls else 0)
    shape = (count * most if unrolls else len(firsts), lanes)
    chosen, weights = aligned_zeros(shape, np.dtype(np.int32)), aligned_zeros(shape, dtype)
    chosen[slots[terms], targets % lanes] = sources - offsets
    weights[slots[terms], targets % lanes] = np.repeat(table.weights, inner)

    each = max(1, PIECE * taps.outputs // (max(taps.length, taps.outputs) * lanes))
    edges, length = np.append(np.arange(0, count, each), count), taps.length * inner
    low = _reduce_by_key(np.minimum, vectors // each, sources, len(edges) - 1, length)
    high = np.maximum(_reduce_by_key(np.maximum, vectors // each, sources + 1, len(edges) - 1, 0), low)
    reads = np.repeat(low, each * most)[: shape[0]] if unrolls else np.empty(shape[0], np.int64)
    reads[slots] = offsets[firsts]
    positions = None if index is None else (np.arange(length + lanes) // inner * plane_step).astype(index)
    pieces = np.stack([edges[:-1], edges[1:], low, high], axis=1)
    packed_bytes = round_up((int((high - low).max()) + lanes) * dtype.itemsize, CACHE_LINE)
    fixed = Fixed(most if unrolls else 0)
    return Terms(pieces, len(pieces), starts, reads, chosen, weights, positions, outputs, packed_bytes, fixed)


def _reduce_by_key(combine: np.ufunc, keys: Host, values: Host, count: int, start: int) -> Host:
    """The values combined by key."""
    combined = np.full(count, start, np.int64)
    combine.at(combined, keys, values)
    return combined
