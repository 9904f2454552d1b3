"""Resizing, pooling and folding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import cast

from ....ir.dtypes import name_of
from ....ir.layout import Strides, ceil_div, channels_last, dense_strides, merge_axes, round_up
from ....ir.memory import CACHE_LINE
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, Formula, MemRef, Step, Term
from ....ir.symbolic import is_static, maximum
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
from .direct import resample_directly
from .direct_schedule import direct_line, reads_directly
from .enlarging import RING, Ring, enlarge
from .kernel import ResampleArguments, resample
from .listing import listing_bytes
from .tables import PIECE, reads_within, tap_axis, terms_of

# Where each input is read more often than this, the axes are worth a step each.
_MOST_READS = 32
# Scattering one value of a window takes as long as comparing so many vectors of its elements.
_MOST_GATHERED = 3
# With windows larger than 2×2, it takes so many vectors of channels to repay finding a pixel's windows.
_GATHERED_VECTORS = 6
# In a pixel whose taps take longer to find than to apply.
_FEW_VECTORS = 4
# Such pixels' own axis gets a step if the other axes then grow so much, which keeps its buffer small.
_LEAST_GROWTH = 3
# Lines of outputs in a task that keeps a ring, which it must first fill.
_FEWEST_ENLARGED = 16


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
        length, rows = extent(shape, line), tuple(extent(shape, run) for run in outer)
        pieces, outer_taps = ceil_div(length, PIECE), [taps[run[0]] if run else None for run in outer]

        def strides(array: MemRef) -> Strides:
            return tuple(stride_along(array, run) for run in (*outer, line))

        a = ResampleArguments(
            bind(x, strides, streams=True),
            bind(y, strides, streams=True),
            tensor(indices, (*strides(indices)[:-1], strides(indices)[-1] or 1)) if indices else None,
            tensor(argmax, strides(argmax)) if argmax else None,
            (*rows, pieces if self.line or not is_static(pieces) or pieces > 1 else Fixed(1)),
            axes=tuple(tap_axis(along, dtype) if along else None for along in outer_taps),
            position_steps=tuple(positions[run[-1]] if run and any(positions) else Fixed(0) for run in outer),
            elements=math.prod(source.shape[2:]),
            piece=PIECE,
            length=length,
        )
        lanes, inner, work = lanes_for(dtype), extent(shape, line[1:]), maximum(source.size, node.size)
        reducer = Reducer(self.resample.kind, name_of(dtype), lanes)
        if not self.line or not (along := taps[line[0]]):
            a, tasks = _in_tasks(a, work)
            return Launch(resample, reducer, a, tasks)

        if reads_directly(along, is_alone=not any(outer_taps)):
            is_dense, lines = strides(x.operands[0])[-1] == 1, (rows[-1], math.prod(rows))
            direct, piece = direct_line(along, inner, is_dense, lines, lanes, positions[line[0]])
            extents = *rows[:-1], ceil_div(rows[-1], cast(int, direct.rows)), ceil_div(along.outputs, piece)
            a, tasks = _in_tasks(a._replace(extents=extents, piece=piece), work)
            scratch = listing_bytes(cast(int, direct.most_listed), lanes)
            return Launch(resample_directly, reducer, (a, direct), tasks, scratch)

        terms = terms_of(along, inner, lanes, dtype, indices.dtype if indices else None, positions[line[0]])
        a = a._replace(extents=(*rows, terms.piece_count), terms=terms)
        x_lines, pieces = source.size // extent(source.shape, line), cast(int, terms.piece_count)
        is_enlarged = reducer.kind == "sum" and _is_enlarged(outer_taps)
        if len(outer) > 1 and source.nbytes >= 8 * PREFETCHED_BYTES:  # Two lines of outputs ahead.
            lead = (1 + ceil_div(x_lines, math.prod(rows))) * strides(x.operands[0])[-2]
            vectors = (x_lines if is_enlarged else math.prod(rows)) * ceil_div(length, lanes)
            prefetcher = Prefetcher(lead, ceil_div(x.operands[0].nbytes, vectors))
            a = a._replace(x=bind(x, strides), prefetcher=prefetcher)
        scratch = 3 * terms.packed_bytes
        if not is_enlarged:
            a, tasks = _in_tasks(a, work)
            return Launch(resample, reducer, a, tasks, scratch)
        ring = Ring(scratch, pitch := round_up(length, CACHE_LINE))
        a, tasks = _in_tasks(a, work, least=_FEWEST_ENLARGED * pieces)
        return Launch(
            enlarge, reducer, (a, ring), tasks, scratch + RING * (pitch * dtype.itemsize + 8 * pieces)
        )


def _in_tasks(a: ResampleArguments, elements: int, least: int = 1) -> tuple[ResampleArguments, int]:
    """With the pieces in a task, and the number of tasks."""
    size = math.prod(cast("tuple[int, ...]", a.extents))
    task_size = maximum(ceil_div(TASK_ELEMENTS * size, elements), least)
    return a._replace(size=size, task_size=task_size), ceil_div(size, task_size)


def _is_enlarged(outer_taps: Sequence[Taps | None]) -> bool:
    """Whether only the last axis has taps, and grows by half or more, which repays the ring."""
    *others, last = outer_taps
    return (
        last is not None
        and not any(others)
        and 2 * last.outputs >= 3 * last.length
        and reads_within(last, RING)
    )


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
    """If vectors can run along the channels, and the windows are small. Otherwise a scatter is quicker."""
    if not (gather := unpool.as_gather()) or node.inputs[1].strides[1] != 1:
        return None
    lanes, window = lanes_for(node.dtype), math.prod(along.most for along in unpool.taps if along)
    if node.shape[1] < max(2, lanes // 2) or window > _MOST_GATHERED * lanes:
        return None
    if node.shape[1] < _GATHERED_VECTORS * lanes and window > 4:
        return None
    adjoint, (dy, argmax) = gather[0], (reshape(source, gather[1]) for source in node.inputs)
    spec = Spec.dense(unpool.shape, node.dtype, channels_last(dy.ndim))
    algorithm = Unpooling(unpool.label(), unpool.flops(node), spec, adjoint, ())
    return reshape(apply(algorithm, with_channels_inside(dy), argmax), node.shape)


def lower(node: Node, primitive: Resample | Argmax) -> Node:
    *y, x = node.inputs
    resampling = primitive if isinstance(primitive, Resample) else Resample("max", primitive.taps)
    taps, tapped = primitive.taps, _tapped(primitive.taps)
    if not y and len(tapped) > 1 and primitive.flops(node) > _MOST_READS * maximum(x.size, node.size):
        return _in_steps(x, resampling, [[axis] for axis in tapped])
    order = [axis for axis in x.order if axis in tapped or x.shape[axis] > 1]
    line = tuple(order[max(map(order.index, tapped)) :])
    if y and any(axis > 1 for axis in line[1:]):  # Positions must not change along the inner axes.
        return lower(apply(primitive, *y, in_order(x)), primitive)
    if (channels := extent(x.shape, line[1:])) >= lanes_for(x.dtype):
        # Short pixels take their own axis first, while they are few. The others then have long lines.
        outer = tuple(axis for axis in tapped if axis != line[0])
        is_short = not y and outer and channels <= _FEW_VECTORS * lanes_for(x.dtype)
        if is_short and extent(node.shape, outer) >= _LEAST_GROWTH * extent(x.shape, outer):
            return _in_steps(x, resampling, [line[:1], outer])
        line = ()
    elif len(merge_axes(x.shape, line, [x.strides])) > 1:
        x = in_order(x, x.order)
    if not y:
        return apply(Resampling(*standing_for(node, x.order), resampling, line), x)
    main = y[0].primitive if isinstance(y[0].primitive, Resampling) else None
    if main is not None and (main.resample.taps, main.line) != (taps, line):
        main = None
    return apply(Indices(*standing_for(node, x.order), resampling, line, fuses_into=main), *y, x)


def _in_steps(x: Node, whole: Resample, steps: Sequence[Sequence[int]]) -> Node:
    """Each step takes some of the axes."""
    for axes in steps:
        taps = tuple(along if axis in axes else None for axis, along in enumerate(whole.taps))
        part = Resample(whole.kind, taps, whole.label())
        x = lower(apply(part, x), part)
    return x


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
