"""Reductions, in stages where they are long. Where they are cut depends on the shape alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....ir.backend import Algorithm
from ....ir.dtypes import DType, name_of
from ....ir.layout import Shape, Strides, ceil_div, merge_axes, round_up
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import less, maximum
from ....primitives.reduction import Reduce
from ....primitives.views import reshape
from ...shared.reducer import Reducer
from ...shared.steps import extent, stride_along, writing
from .. import isa
from ..algorithm import FEWEST_SPLITS, TASK_ELEMENTS, CpuAlgorithm, bind, lanes_for_formulas, source_of
from ..launch import Launch
from ..loops import INTERLEAVED, Partition
from .kernel import TOTALS_BYTES, ReduceArguments, ReduceSchedule, reduce_inner, reduce_outer

# The most terms in one split, along the vectors and across them. Either way an accumulator adds up a few
# hundred, which bounds the rounding error, and a long reduction becomes many tasks.
_INNER_TERMS, _OUTER_TERMS = 8192, 256
# That is for vectors of this many bytes or more. Narrower ones hold fewer accumulators, and take fewer terms.
_WIDE_VECTOR = 32
# The last stage takes this many partial results. Across the vectors that is 256 bands to an accumulator.
_MOST_PARTIALS = 2048
# A sum of more pixels than this is split even if it is short, so that all layers have two stages at any size.
_FEW_PIXELS = 15
# Fusing a sum over the batch confines a task to one image, which must be this wide and have this many pixels.
_LEAST_FUSED_WIDTH, _LEAST_FUSED_PIXELS = 8, 32


class Reduction(CpuAlgorithm):
    """With several splits, the first reduced axis of the result counts them, and a later stage joins them."""

    reduce: Reduce
    terms: int  # It takes the first so many of the reduced elements.

    @property
    def name(self) -> str:
        return "reduce"

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return True

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return True

    def iteration_space(self, node: Node) -> object:
        axes = self.reduce.axes
        return axes, node.shape, _reduces_inner_axis(node.inputs[0], axes)

    def launch(self, step: Step, prologue: Expression) -> Launch:
        assert step.main
        return _launch([step.main], prologue, [step.epilogue])


def launch_with_reductions(step: Step) -> Launch:
    """For elementwise work with fused reductions."""
    ys = [writing(y) for y in step.epilogue.sums]
    return _launch(step.reductions, step.epilogue._replace(sums=()), ys)


def _launch(nodes: Sequence[Node], source: Expression, ys: Sequence[Expression]) -> Launch:
    reductions = [node.primitive for node in nodes if isinstance(node.primitive, Reduction)]
    reduces = [reduction.reduce for reduction in reductions]
    x, shape, axes = nodes[0].inputs[0], nodes[0].shape, reduces[0].axes
    arrays = [array.strides for array in source.arrays]
    reduced = merge_axes(x.shape, (a for a in x.order if a in axes), arrays) or [()]
    arrays += [array.strides for y in ys for array in y.arrays]
    kept = merge_axes(x.shape, (a for a in x.order if a not in axes), arrays)
    kept = [()] * (2 - len(kept)) + kept  # One kernel serves a batch of one and of many.
    inner, lanes = _reduces_inner_axis(x, axes), lanes_for_formulas(source, *ys)
    walked = [*kept, *reduced] if inner else [*kept[:-1], *reduced, kept[-1]]

    def source_strides(array: MemRef) -> Strides:
        return 0, *(stride_along(array, run) for run in walked)

    def result_strides(array: MemRef) -> Strides:
        return array.strides[axes[0]], *(stride_along(array, run) for run in kept)

    splits, terms, results = shape[axes[0]], reductions[0].terms, math.prod(shape)
    task_size = ceil_div(TASK_ELEMENTS, ceil_div(terms, splits))
    task_size = task_size if inner else round_up(task_size, INTERLEAVED * lanes)
    arguments = ReduceArguments(
        bind(source, source_strides, tiled=not inner, streams=True),
        tuple(bind(y, result_strides) for y in ys),
        kept=(splits, *(extent(x.shape, run) for run in kept)),
        reduced=tuple(extent(x.shape, run) for run in reduced),
        splits=Partition.of(terms, splits),
        results=results,
        task_size=task_size,
    )
    reducers = tuple(Reducer(reduce.kind, name_of(node.dtype), lanes) for reduce, node in zip(reduces, nodes))
    schedule = ReduceSchedule(reducers, unrolls=len(nodes) <= 2 and source.formula.is_light)
    kernel, scratch = (reduce_inner, 0) if inner else (reduce_outer, len(nodes) * TOTALS_BYTES)
    return Launch(kernel, schedule, arguments, ceil_div(results, task_size), scratch)


def lower(node: Node, reduce: Reduce) -> Node:
    (x,) = node.inputs
    if partials := _fused_stage(x, reduce):
        return _joined(partials, reduce)
    most = _FEW_PIXELS if _sums_pixels(x, reduce) else _most_terms(x, reduce)
    return _joined(_split(x, reduce), reduce) if extent(x.shape, reduce.axes) > most else _stage(x, reduce)


def partial_sums(splits: int, shape: Shape, dtype: DType) -> Spec:
    """The result of a split-K step, which may leave the end of its first axis unwritten."""
    return Spec.dense((maximum(FEWEST_SPLITS, splits), *shape), dtype)


def sum_splits(x: Node, splits: int) -> Node:
    """The sum over the first axis of `partial_sums`, without that axis."""
    reduce = Reduce("sum", (0,))
    y = _joined(x, reduce) if splits > _MOST_PARTIALS else _stage(x, reduce, terms=splits)
    return reshape(y, x.shape[1:])


def _joined(x: Node, reduce: Reduce) -> Node:
    """From partial results to the whole."""
    while _sums_pixels(x, reduce) or extent(x.shape, reduce.axes) > _MOST_PARTIALS:
        x = _split(x, reduce)
    return _stage(x, reduce)


def _sums_pixels(x: Node, reduce: Reduce) -> bool:
    """Whether it runs over several axes outside the vectors, as over the pixels of a channels-last image."""
    return sum(x.shape[axis] > 1 for axis in reduce.axes) > 1 and not _reduces_inner_axis(x, reduce.axes)


def _split(x: Node, reduce: Reduce) -> Node:
    splits = ceil_div(extent(x.shape, reduce.axes), _most_terms(x, reduce))
    return _stage(x, reduce, maximum(FEWEST_SPLITS, splits))


def _stage(x: Node, reduce: Reduce, splits: int = 1, main: Algorithm | None = None, terms: int = 0) -> Node:
    shape = [1 if axis in reduce.axes else length for axis, length in enumerate(x.shape)]
    shape[reduce.axes[0]] = splits
    spec = Spec.dense(tuple(shape), x.dtype, x.order)
    terms = terms or extent(x.shape, reduce.axes)
    return apply(Reduction(reduce.label(), x.size, spec, reduce, terms, fuses_into=main), x)


def _reduces_inner_axis(x: Node, axes: Sequence[int]) -> bool:
    """Whether vectors run along a reduced axis: the innermost, unless it is short and a kept one is not."""
    groups = ([a for a in x.order if (a in axes) == is_reduced] for is_reduced in (True, False))
    merged = (merge_axes(x.shape, group, [x.strides]) for group in groups)
    reduced, kept = (extent(x.shape, runs[-1]) if runs else 1 for runs in merged)
    is_inner = next((axis in axes for axis in reversed(x.order) if x.shape[axis] > 1), True)
    return is_inner and not less(1, reduced) * less(reduced, 5) * less(4, kept)


def _most_terms(x: Node, reduce: Reduce) -> int:
    if not _reduces_inner_axis(x, reduce.axes):
        return _OUTER_TERMS
    return _INNER_TERMS * min(isa.current().vector_bytes, _WIDE_VECTOR) // _WIDE_VECTOR


def _fused_stage(x: Node, reduce: Reduce) -> Node | None:
    """For a sum over the pixels of, say, `relu(conv(...))`: a first stage, which the convolution computes."""
    pixels, has_batch = Reduce("sum", tuple(range(2, x.ndim))), reduce.axes[0] == 0
    if x.ndim < 3 or Reduce(reduce.kind, reduce.axes[has_batch:]) != pixels:
        return None
    source = source_of(x)
    if not (isinstance(main := source.primitive, CpuAlgorithm) and source.shape == x.shape):
        return None
    if not (splits := main.reduction_splits(source)):
        return None
    if has_batch and (x.shape[-1] < _LEAST_FUSED_WIDTH or math.prod(x.shape[2:]) < _LEAST_FUSED_PIXELS):
        return None
    return _stage(x, pixels, splits, main)
