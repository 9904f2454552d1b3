"""Resizing, pooling and folding."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ....ir.dtypes import DType, name_of
from ....ir.layout import Strides, ceil_div, channels_last, dense_strides, merge_axes, round_up
from ....ir.memory import CACHE_LINE, aligned_zeros
from ....ir.node import Host, Node, Spec, apply
from ....ir.plan import Expression, Formula, MemRef, Step, Term
from ....primitives.elementwise import in_order
from ....primitives.resample import Argmax, AxisTaps, Resample, Unpool
from ....primitives.taps import Taps
from ....primitives.views import reshape
from ...shared.arguments import Fixed
from ...shared.reducer import Reducer
from ...shared.steps import Run, extent, reading, standing_for, stride_along, without_sums
from ..algorithm import TASK_ELEMENTS, CpuAlgorithm, bind, lanes_for, tensor, with_channels_inside
from ..gemm.tiling import PREFETCHED_BYTES
from ..launch import Launch
from ..loops import Prefetcher
from .kernel import ResampleArguments, TapAxis, Terms, resample

# Elements in a piece of a line, which leaves room in L1 for the lines that it is made of.
_PIECE = 2048
_MOST_UNROLLED, _MOST_UNROLLED_TERMS = 4, 10
# Where each input is read more often than this, the axes are worth a step each.
_MOST_READS = 32


class Resampling(CpuAlgorithm):
    resample: Resample
    line: Run  # The resampled axis that vectors run along, and those inside it. Empty if there is none.

    @property
    def name(self) -> str:
        return "resample"

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return list(operations) == ["cast"] and self._walks_line(node.inputs[0], operands)

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return self._walks_line(node, operands)

    def _walks_line(self, node: Node, arrays: Sequence[Strides]) -> bool:
        return len(merge_axes(node.shape, self.line, arrays)) <= 1

    def launch(self, step: Step, prologue: Expression) -> Launch:
        assert step.main
        return self._launch(step.main, prologue, without_sums(step.epilogue), *step.epilogue.sums)

    def _launch(
        self,
        node: Node,
        x: Expression,
        y: Expression,
        indices: MemRef | None = None,
        argmax: MemRef | None = None,
    ) -> Launch:
        source = node.inputs[-1 if isinstance(self, Indices) else 0]
        shape, taps, dtype = node.shape, self.resample.taps, source.dtype
        positions: Strides = (0,) * node.ndim
        if indices or argmax:
            positions = (0, 0, *dense_strides((source.shape if indices else shape)[2:]))
        arrays = [*x.operands, *y.arrays, *filter(None, (indices, argmax))]
        outer = _runs(node, taps, self.line, [positions, *(array.strides for array in arrays)])
        line = self.line or outer.pop()
        assert self.line or not taps[line[0]], "a line with taps must be packed"
        if not outer or taps[outer[0][0]]:  # One kernel serves a batch of one and of many.
            outer = [(), *outer]
        length, lanes, terms = extent(shape, line), lanes_for(dtype), None
        pieces = ceil_div(length, _PIECE)
        if self.line and (along := taps[line[0]]):
            index = indices.dtype if indices else None
            terms = _terms(along, length // along.outputs, lanes, dtype, index, positions[line[0]])
            pieces = len(terms.pieces)

        def strides(array: MemRef) -> Strides:
            return tuple(stride_along(array, run) for run in (*outer, line))

        extents = *(extent(shape, run) for run in outer), pieces if pieces > 1 or terms else Fixed(1)
        size = math.prod(extents)
        task_size = ceil_div(TASK_ELEMENTS * size, max(source.size, node.size))
        prefetcher, vectors = Prefetcher(0, 0), node.size // length * ceil_div(length, lanes)
        if terms and len(outer) > 1 and source.nbytes >= 8 * PREFETCHED_BYTES:  # Two lines of outputs ahead.
            lines = 1 + ceil_div(source.size // extent(source.shape, line), node.size // length)
            lead = lines * strides(x.operands[0])[-2]
            prefetcher = Prefetcher(lead, ceil_div(x.operands[0].nbytes, vectors))
        arguments = ResampleArguments(
            bind(x, strides, streams=not prefetcher.lead),
            bind(y, strides, streams=True),
            tensor(indices, (*strides(indices)[:-1], strides(indices)[-1] or 1)) if indices else None,
            tensor(argmax, strides(argmax)) if argmax else None,
            extents,
            axes=tuple(_axis(along, dtype) if run and (along := taps[run[0]]) else None for run in outer),
            position_steps=tuple(positions[run[-1]] if run and any(positions) else Fixed(0) for run in outer),
            elements=math.prod(source.shape[2:]),
            piece=_PIECE,
            length=length,
            terms=terms,
            prefetcher=prefetcher,
            size=size,
            task_size=task_size,
        )
        scratch = 3 * terms.packed_bytes if terms else 0
        reducer = Reducer(self.resample.kind, name_of(dtype), lanes)
        return Launch(resample, reducer, arguments, ceil_div(size, task_size), scratch)


class Indices(Resampling):
    """Inputs: the maxima, whose step it joins if it can, and x."""

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return False

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return False

    def launch(self, step: Step, prologue: Expression) -> Launch:
        assert step.main
        (x,) = step.weights
        nothing = Expression(Formula((Term("main", name_of(x.dtype)),), ()), ())
        return self._launch(step.main, reading(x), nothing, *step.epilogue.results)


class Unpooling(Resampling):
    """Inputs: dy and the argmax. Each input gathers from the windows that hold it, so it is written once."""

    def launch(self, step: Step, prologue: Expression) -> Launch:
        assert step.main
        return self._launch(step.main, prologue, step.epilogue, argmax=step.weights[0])


def lower_unpool(node: Node, unpool: Unpool) -> Node | None:
    """If vectors can run along the channels. Otherwise a scatter is quicker."""
    if not (gather := unpool.as_gather()) or node.inputs[1].strides[1] != 1:
        return None
    if node.shape[1] < max(2, lanes_for(node.dtype) // 2):
        return None
    adjoint, (dy, argmax) = gather[0], (reshape(source, gather[1]) for source in node.inputs)
    spec = Spec.dense(unpool.shape, node.dtype, channels_last(dy.ndim))
    algorithm = Unpooling(unpool.label(), unpool.flops(node), spec, adjoint, ())
    return reshape(apply(algorithm, with_channels_inside(dy), argmax), node.shape)


def lower(node: Node, primitive: Resample | Argmax) -> Node:
    *y, x = node.inputs
    resampling = primitive if isinstance(primitive, Resample) else Resample("max", primitive.taps)
    taps, tapped = primitive.taps, _tapped(primitive.taps)
    if not y and len(tapped) > 1 and primitive.flops(node) > _MOST_READS * max(x.size, node.size):
        for axis in tapped:
            own_taps = tuple(along if a == axis else None for a, along in enumerate(taps))
            one = Resample(resampling.kind, own_taps, primitive.label())
            x = lower(apply(one, x), one)
        return x
    order = [axis for axis in x.order if axis in tapped or x.shape[axis] > 1]
    line = tuple(order[max(map(order.index, tapped)) :])
    if y and any(axis > 1 for axis in line[1:]):  # Positions must not change along the inner axes.
        return lower(apply(primitive, *y, in_order(x)), primitive)
    if extent(x.shape, line[1:]) >= lanes_for(x.dtype):
        line = ()
    elif len(merge_axes(x.shape, line, [x.strides])) > 1:
        x = in_order(x, x.order)
    if not y:
        return apply(Resampling(*standing_for(node, x.order), resampling, line), x)
    main = y[0].primitive if isinstance(y[0].primitive, Resampling) else None
    if main is not None and (main.resample.taps, main.line) != (taps, line):
        main = None
    return apply(Indices(*standing_for(node, x.order), resampling, line, fuses_into=main), *y, x)


def _tapped(taps: AxisTaps) -> list[int]:
    return [axis for axis, along in enumerate(taps) if along]


def _runs(node: Node, taps: AxisTaps, line: Run, arrays: Sequence[Strides]) -> list[Run]:
    """The axes outside the line, in memory order. Each that has taps is a run by itself."""
    runs: list[Run] = []
    outside = (axis for axis in node.order if axis not in line)
    for has_taps, group in itertools.groupby(outside, lambda axis: bool(taps[axis])):
        axes = list(group)
        runs += [(axis,) for axis in axes] if has_taps else merge_axes(node.shape, axes, arrays)
    return runs


@functools.lru_cache(maxsize=32)
def _axis(taps: Taps, dtype: DType) -> TapAxis:
    table, most = taps.table, int(taps.table.counts.max())
    sources, weights = (np.pad(column, (0, _MOST_UNROLLED)) for column in (table.sources, table.weights))
    bound = Fixed(most) if most <= _MOST_UNROLLED else most
    return TapAxis(table.starts, sources, weights.astype(dtype), bound)


@functools.lru_cache(maxsize=32)
def _terms(taps: Taps, inner: int, lanes: int, dtype: DType, index: DType | None, plane_step: int) -> Terms:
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

    each = max(1, _PIECE * taps.outputs // (max(taps.length, taps.outputs) * lanes))
    edges, length = np.append(np.arange(0, count, each), count), taps.length * inner
    low = _reduce_by_key(np.minimum, vectors // each, sources, len(edges) - 1, length)
    high = np.maximum(_reduce_by_key(np.maximum, vectors // each, sources + 1, len(edges) - 1, 0), low)
    reads = np.repeat(low, each * most)[: shape[0]] if unrolls else np.empty(shape[0], np.int64)
    reads[slots] = offsets[firsts]
    positions = None if index is None else (np.arange(length + lanes) // inner * plane_step).astype(index)
    pieces = np.stack([edges[:-1], edges[1:], low, high], axis=1)
    packed_bytes = round_up((int((high - low).max()) + lanes) * dtype.itemsize, CACHE_LINE)
    unrolled = Fixed(most if unrolls else 0)
    return Terms(pieces, starts, reads, chosen, weights, positions, outputs, packed_bytes, unrolled)


def _reduce_by_key(combine: np.ufunc, keys: Host, values: Host, count: int, start: int) -> Host:
    """The values combined by key."""
    combined = np.full(count, start, np.int64)
    combine.at(combined, keys, values)
    return combined
