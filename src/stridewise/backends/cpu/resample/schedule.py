"""Resizing, pooling and folding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import cast

from ....ir.dtypes import name_of
from ....ir.layout import Strides, ceil_div, channels_last, dense_strides, merge_axes
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, Formula, MemRef, Step, Term
from ....ir.symbolic import is_static, maximum
from ....primitives.elementwise import in_order
from ....primitives.resample import Argmax, AxisTaps, Resample, Unpool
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
from .kernel import ResampleArguments, resample
from .listing import listing_bytes
from .tables import PIECE, tap_axis, terms_of

# Where each input is read more often than this, the axes are worth a step each.
_MOST_READS = 32
# With larger windows, one addition for each costs less than a comparison for each of their elements.
_MOST_GATHERED = 64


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
        piece, pieces, direct = PIECE, ceil_div(length, PIECE), None
        rows = [extent(shape, run) for run in outer]
        if self.line and (along := taps[line[0]]):
            inner, is_alone = extent(shape, line[1:]), len(_tapped(taps)) == 1
            if reads_directly(along, is_alone):
                is_dense, lines = stride_along(x.operands[0], line) == 1, (rows[-1], math.prod(rows))
                direct, piece = direct_line(along, inner, is_dense, lines, lanes, positions[line[0]])
                pieces, rows[-1] = ceil_div(along.outputs, piece), ceil_div(rows[-1], direct.rows)
            else:
                terms = terms_of(
                    along, inner, lanes, dtype, indices.dtype if indices else None, positions[line[0]]
                )
                pieces = cast(int, terms.piece_count)

        def strides(array: MemRef) -> Strides:
            return tuple(stride_along(array, run) for run in (*outer, line))

        extents = *rows, pieces if self.line or not is_static(pieces) or pieces > 1 else Fixed(1)
        size = math.prod(extents)
        task_size = ceil_div(TASK_ELEMENTS * size, maximum(source.size, node.size))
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
            axes=tuple(tap_axis(along, dtype) if run and (along := taps[run[0]]) else None for run in outer),
            position_steps=tuple(positions[run[-1]] if run and any(positions) else Fixed(0) for run in outer),
            elements=math.prod(source.shape[2:]),
            piece=piece,
            length=length,
            terms=terms,
            prefetcher=prefetcher,
            size=size,
            task_size=task_size,
        )
        scratch = 3 * terms.packed_bytes if terms else 0
        reducer = Reducer(self.resample.kind, name_of(dtype), lanes)
        if direct:
            return Launch(
                resample_directly,
                reducer,
                (arguments, direct),
                ceil_div(size, task_size),
                listing_bytes(cast(int, direct.most_listed), lanes),
            )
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
    """If vectors can run along the channels, and the windows are small. Otherwise a scatter is quicker."""
    if not (gather := unpool.as_gather()) or node.inputs[1].strides[1] != 1:
        return None
    if node.shape[1] < max(2, lanes_for(node.dtype) // 2):
        return None
    if math.prod(along.most for along in unpool.taps if along) > _MOST_GATHERED:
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
