"""Reductions, split where they are long or would leave the device idle. With no atomics, results repeat."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....ir.dtypes import name_of
from ....ir.layout import Strides, ceil_div, merge_axes, round_up
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import less, maximum, minimum, select
from ....primitives.reduction import Reduce
from ....primitives.views import reshape
from ...shared.reducer import Reducer
from ...shared.steps import extent, stride_along, writing
from ..algorithm import GPU_LANES, WARP, GpuAlgorithm, always_divides, bind, lanes_along, power_of_two_above
from ..driver import Properties
from ..index_space import IndexSpace
from ..launch import Launch
from ..teams import NEIGHBOURS, Team
from .kernel import ReduceArguments, ReduceSchedule, reduce

# Terms for one work-item. The most bounds the rounding error, and with fewer it is not worth starting.
_MOST_TERMS, _FEWEST_TERMS = 256, 8
# A second stage would cost more than it saves, unless a work-item has more terms or the array more elements.
_SHORT, _LARGE = 64, 1 << 19


class Reduction(GpuAlgorithm):
    """With several splits, the first reduced axis of the result counts them, and a later stage joins them."""

    reduce: Reduce
    team: int

    @property
    def name(self) -> str:
        return "reduce"

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return True

    def iteration_space(self, node: Node) -> object:
        return self.reduce.axes, node.shape, self.team

    def launch(self, step: Step, prologue: Expression, number: int) -> Launch:
        assert step.main
        return _launch(self.device, [step.main], prologue, [step.epilogue])


def launch_with_reductions(device: Properties, step: Step) -> Launch:
    """For elementwise work with fused reductions."""
    ys = [writing(y) for y in step.epilogue.sums]
    return _launch(device, step.reductions, step.epilogue._replace(sums=()), ys)


def _launch(device: Properties, nodes: Sequence[Node], source: Expression, ys: list[Expression]) -> Launch:
    stages = [node.primitive for node in nodes if isinstance(node.primitive, Reduction)]
    x, shape, axes, team = nodes[0].inputs[0], nodes[0].shape, stages[0].reduce.axes, stages[0].team
    arrays = [array.strides for array in source.arrays]
    reduced = merge_axes(x.shape, (a for a in x.order if a in axes), arrays) or [()]
    arrays += [array.strides for y in ys for array in y.arrays]
    kept = merge_axes(x.shape, (a for a in x.order if a not in axes), arrays) or [()]
    is_inner = _is_inner(x, axes)
    along = (reduced if is_inner else kept)[-1]
    length, lanes = extent(x.shape, along), 1
    # On a GPU, lanes would take turns at a heavy epilogue while other work-items idle.
    if not device.has_shared_memory or all(y.formula.is_light for y in ys):
        expressions = source, *([] if is_inner else ys)
        lanes = lanes_along(device, length, along, *expressions, is_summed=is_inner)
    results = [ceil_div(extent(x.shape, run), lanes if run == along else 1) for run in kept]
    terms = [ceil_div(extent(x.shape, run), lanes if run == along else 1) for run in reduced]

    def source_strides(array: MemRef) -> Strides:
        return 0, *(stride_along(array, run) for run in (*kept, *reduced, along))

    def result_strides(array: MemRef) -> Strides:
        return array.strides[axes[0]], *(stride_along(array, run) for run in (*kept, kept[-1]))

    splits = shape[axes[0]]
    spaces = IndexSpace.of([splits, *results]), IndexSpace.of(terms)
    epilogues = tuple(bind(y, result_strides) for y in ys)
    split_terms = ceil_div(math.prod(terms), splits)
    bits = Team.of(team, device.group_size, is_inner) if device.has_shared_memory else None
    ragged = None if always_divides(lanes, length) else length
    arguments = ReduceArguments(bind(source, source_strides), epilogues, *spaces, split_terms, bits, ragged)
    reducers = tuple(Reducer(stage.reduce.kind, name_of(stage.result.dtype), lanes) for stage in stages)
    schedule = ReduceSchedule(reducers, is_inner)
    groups = ceil_div(splits * math.prod(results) * team, device.group_size)
    return Launch(reduce, schedule, arguments, groups, device.group_size)


def lower(device: Properties, node: Node, primitive: Reduce) -> Node:
    (x,), axes, splits = node.inputs, primitive.axes, 0
    while splits != 1:
        terms = extent(x.shape, axes)
        results, team = x.size // terms, 1
        if device.has_shared_memory and _is_inner(x, axes):
            team = power_of_two_above(maximum(minimum(terms, WARP), terms // _FEWEST_TERMS))
            enough = maximum(WARP, power_of_two_above(device.items_to_fill // results))
            team = minimum(team, device.group_size, enough)
        elif device.has_shared_memory:
            results = select(less(0, results % GPU_LANES), results, results // GPU_LANES)
            most = maximum(1, device.group_size // minimum(NEIGHBOURS, power_of_two_above(results)))
            enough = minimum(terms // _FEWEST_TERMS, device.items_to_fill // results)
            team = minimum(most, power_of_two_above(enough))
        # Whole waves of work-groups, since one group more would take as long as another wave.
        filling = minimum(device.items_to_fill // (results * team), terms // (team * _FEWEST_TERMS))
        is_worthwhile = less(3, filling) * maximum(less(team * _SHORT, terms), less(_LARGE, x.size))
        splits = round_up(ceil_div(terms, team * _MOST_TERMS), maximum(1, filling * is_worthwhile))
        shape = tuple(splits if a == axes[0] else 1 if a in axes else n for a, n in enumerate(x.shape))
        spec = Spec.dense(shape, x.dtype, x.order)
        x = apply(Reduction(primitive.label(), x.size, spec, device, primitive, team), x)
    return x


def reduce_splits(device: Properties, x: Node, primitive: Reduce) -> Node:
    """The reduction of a first axis of partial results, without that axis."""
    return reshape(lower(device, apply(primitive, x), primitive) if x.shape[0] > 1 else x, x.shape[1:])


def _is_inner(x: Node, axes: Sequence[int]) -> bool:
    return next((axis in axes for axis in reversed(x.order) if x.shape[axis] > 1), True)
