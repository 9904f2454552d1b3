"""Resizing, pooling and folding."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ....ir.dtypes import DType, name_of
from ....ir.layout import Strides, dense_strides
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, Formula, MemRef, Step, Term, is_light
from ....ir.symbolic import deferred
from ....primitives.resample import Argmax, Resample, Unpool
from ....primitives.taps import Taps, recent_tables
from ....primitives.views import reshape
from ...shared.arguments import Fixed
from ...shared.reducer import Reducer
from ...shared.steps import reading, standing_for, without_sums
from ...shared.tap_arguments import computed, needs_float64
from ...shared.taps import Computed
from ..algorithm import GpuAlgorithm, Walk, over_items
from ..driver import Properties
from ..launch import Launch
from .kernel import ResampleArguments, TapAxis, resample


class Resampling(GpuAlgorithm):
    """Inputs: x, and for the gradient of a maximum the argmax."""

    resample: Resample

    @property
    def name(self) -> str:
        return "resample"

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return is_light(operations)

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        indices, argmax = (next(iter(arrays), None) for arrays in (step.epilogue.sums, step.weights))
        return self._launch(step, prologue, without_sums(step.epilogue), indices, argmax)

    def _launch(
        self, step: Step, x: Expression, y: Expression, indices: MemRef | None, argmax: MemRef | None
    ) -> Launch:
        assert step.main
        taps, source, extra = self.resample.taps, step.main.inputs[-1 if indices else 0], indices or argmax
        plane = (source.shape if indices else step.shape)[2:]
        tapped = {axis for axis, along in enumerate(taps) if along}
        plane_strides = (0, 0, *dense_strides(plane)) if extra else (0,) * len(taps)
        expressions = [x, y, *([reading(extra)] if extra else [])]
        arrays = [plane_strides, *(array.strides for each in expressions for array in each.arrays)]
        walk = Walk.over(step.shape, step.main.order, arrays, tapped)
        in_plane = {axis for axis, stride in enumerate(plane_strides) if stride}
        walk = walk.in_vectors(self.device, *expressions, unless=tapped | in_plane)
        run_taps = [taps[run[0]] if run else None for run in walk.runs]
        arguments = ResampleArguments(
            walk.bind(x),
            walk.bind(y),
            walk.tensor(indices) if indices else None,
            walk.tensor(argmax) if argmax else None,
            walk.space,
            axes=tuple(_axis(self.device, along, source.dtype) if along else None for along in run_taps),
            plane_strides=tuple((run and plane_strides[run[-1]]) or Fixed(0) for run in walk.runs),
            plane_size=math.prod(plane),
        )
        reducer = Reducer(self.resample.kind, name_of(source.dtype), walk.lanes)
        return over_items(self.device, resample, reducer, arguments, walk.space.size)


class Indices(Resampling):
    """Inputs: the maxima, whose step it fuses into if it can, and x."""

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return False

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return False

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        (x,), (indices,) = step.weights, step.epilogue.results
        nothing = Expression(Formula((Term("main", name_of(x.dtype)),), ()), ())
        return self._launch(step, reading(x), nothing, indices, None)


def lower(device: Properties, node: Node, primitive: Resample | Argmax) -> Node:
    if isinstance(primitive, Argmax):
        maxima = node.inputs[0].primitive
        main = maxima if isinstance(maxima, Resampling) and maxima.resample.taps == primitive.taps else None
        algorithm = Indices(*standing_for(node), device, Resample("max", primitive.taps), fuses_into=main)
        return apply(algorithm, *node.inputs)
    return apply(Resampling(*standing_for(node), device, primitive), *node.inputs)


def lower_unpool(device: Properties, node: Node, unpool: Unpool) -> Node | None:
    if not (gather := unpool.as_gather()):
        return None
    adjoint, (dy, argmax) = gather[0], (reshape(source, gather[1]) for source in node.inputs)
    spec = Spec.dense(unpool.shape, node.dtype, argmax.order)
    algorithm = Resampling(unpool.label(), unpool.flops(node), spec, device, adjoint)
    return reshape(apply(algorithm, dy, argmax), node.shape)


def _axis(device: Properties, taps: Taps, dtype: DType) -> TapAxis | Computed:
    if taps.is_long and (device.has_float64 or not needs_float64(taps)):
        return computed(taps)
    return _listed(taps, dtype)


@deferred
@recent_tables
def _listed(taps: Taps, dtype: DType) -> TapAxis:
    table = taps.table
    index = np.int32 if max(taps.length, len(table.sources)) < 2**31 else np.int64
    return TapAxis(table.starts.astype(index), table.sources.astype(index), table.weights.astype(dtype))
