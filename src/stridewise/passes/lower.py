"""Lowering: the back end picks an algorithm for each primitive, and the rest follows the orders it leaves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..backends.shared.summation import MOST_TERMS
from ..ir.backend import Backend
from ..ir.dtypes import BOOL, FLOAT64, name_of
from ..ir.layout import reshape_strides, same_addresses
from ..ir.node import Argument, Node, Spec, apply, rewrite, scalar, walk, walk_variables
from ..primitives.assemble import Assemble, assemble_in_place
from ..primitives.contraction import Convolution
from ..primitives.elementwise import Copy, Elementwise, cast, elementwise
from ..primitives.gather import Gather, Indexed, Scatter
from ..primitives.pad import Pad
from ..primitives.reduction import Kind, Moment, Reduce, identity, is_zero
from ..primitives.resample import Resample
from ..primitives.sizes import FromSizes, size_scalar
from ..primitives.taps import in_stages
from ..primitives.views import Reshape, Transpose, View, base_of, broadcast, reapply, reshape

# Names the algorithm for a convolution whose inputs are laid out, given whether its result keeps their order.
Chooser = Callable[[Node, bool], str]


class _ResultCopy(Copy):
    """A copy into one of the call's results, which must happen on every call even if it is constant."""

    position: int
    foldable = False


class _IndexCheck(Gather):
    """A gather whose result nobody reads, and so nobody would fold."""

    foldable = False


def lower(outputs: Sequence[Node], backend: Backend, choose: Chooser) -> list[Node]:
    feed_windows = _feeding_windows(outputs)

    def rule(node: Node, inputs: list[Node]) -> Node:
        primitive = node.primitive
        if not node.size:
            return broadcast(scalar(0, node.dtype), node.shape)
        if isinstance(primitive, Elementwise) and (moved := _before_reshape(node, inputs)):
            return moved
        if isinstance(primitive, (Argument, FromSizes, Elementwise, View)):
            return reapply(primitive, inputs)
        if isinstance(primitive, Assemble):
            return assemble_in_place(node.shape, primitive.parts, inputs)
        if isinstance(primitive, Pad) and not inputs[0].size:
            return broadcast(inputs[1], node.shape)
        if not all(source.size for source in inputs):  # Results of no terms.
            kind: Kind = primitive.kind if isinstance(primitive, (Reduce, Scatter)) else "sum"
            return broadcast(scalar(identity(kind, name_of(node.dtype)), node.dtype), node.shape)
        if isinstance(primitive, Moment):
            return _moment(primitive, backend, *inputs)
        if isinstance(primitive, Resample):
            return _resample(primitive, backend, *inputs)
        keep_order = node not in feed_windows
        node = apply(primitive, *inputs)
        if isinstance(primitive, Convolution) and not primitive.dot:
            node = apply(replace(primitive, algorithm=choose(node, keep_order)), *inputs)
        return backend.lower(node, keep_order)

    return rewrite(outputs, rule)


def index_checks(outputs: Sequence[Node]) -> list[Node]:
    """An empty gather or scatter has no step. For each, this gives a gather that only checks its indices."""
    checks = []
    for node in walk(outputs):
        if isinstance(indexed := node.primitive, Indexed) and not node.size and node.inputs[1].size:
            indices = reshape(node.inputs[1], (node.inputs[1].size,))
            gather = _IndexCheck(0, indexed.length, indexed.what, indexed.wraps)
            checks.append(apply(gather, broadcast(scalar(0, BOOL), (indexed.length,)), indices))
    return checks


def _resample(resample: Resample, backend: Backend, x: Node) -> Node:
    """A sum of very many taps takes the axes one at a time, and a long axis in stages."""
    counts = [taps.most if taps else 1 for taps in resample.taps]
    if resample.kind != "sum" or math.prod(counts) <= MOST_TERMS:
        return backend.lower(apply(resample, x), False)
    for axis, taps in enumerate(resample.taps):
        if taps:
            for stage in in_stages(taps, MOST_TERMS // 4) if counts[axis] > MOST_TERMS else [taps]:
                alone = tuple(stage if a == axis else None for a in range(x.ndim))
                x = _resample(replace(resample, taps=alone), backend, x)
    return x


def _moment(moment: Moment, backend: Backend, x: Node, origin: Node, centre: Node) -> Node:
    """Float32 takes one pass for both moments, summed in float64. Otherwise the centre takes another."""
    dtype = FLOAT64 if backend.has_float64 else x.dtype
    axes = tuple(axis for axis in moment.axes if x.shape[axis] > 1)

    def mean(terms: Node) -> Node:
        total = backend.lower(apply(Reduce("sum", axes), terms), False) if axes else terms
        return elementwise("divide", total, size_scalar(moment.count(x), dtype))

    def square(value: Node) -> Node:
        return elementwise("multiply", value, value)

    def minus(a: Node, b: Node) -> Node:
        return cast(a, dtype) if is_zero(b) else elementwise("subtract", cast(a, dtype), cast(b, dtype))

    origin = centre if dtype == x.dtype else origin
    shifted = minus(x, origin)
    if not moment.is_variance:
        offset = mean(shifted) if centre is origin else minus(mean(shifted), minus(centre, origin))
        return cast(offset, x.dtype)
    variance = minus(mean(square(shifted)), square(mean(shifted)))
    return cast(elementwise("maximum", variance, scalar(0, dtype)), x.dtype)


def _feeding_windows(outputs: Sequence[Node]) -> set[Node]:
    """The nodes that a later convolution or resampling needs.

    A change of layout pays off over those steps.
    """
    feeding: set[Node] = set()
    for node in reversed(walk_variables(outputs)):
        if node in feeding or isinstance(node.primitive, (Convolution, Resample)):
            feeding.update(node.inputs)
    return feeding


def _before_reshape(node: Node, inputs: Sequence[Node]) -> Node | None:
    """Moves elementwise work ahead of a reshape where it can, to join the step that makes its input."""
    latest = max(inputs, key=lambda source: (source.size, source.depth))
    if (
        isinstance(node.primitive, Copy)
        or latest.shape != node.shape
        or not isinstance(latest.primitive, Reshape)
    ):
        return None
    (made,) = latest.inputs
    if made.is_constant or not made.inputs or isinstance(made.primitive, View):
        return None
    expanded = [broadcast(source, node.shape) if source.shape else source for source in inputs]
    if any(x.shape and reshape_strides(x.shape, x.strides, made.shape) is None for x in expanded):
        return None
    operands = (reshape(x, made.shape) if x.shape else x for x in expanded)
    return reshape(apply(node.primitive, *operands), node.shape)


def into_results(outputs: Sequence[Node], specs: Sequence[Spec]) -> list[Node]:
    """For each output, a node whose memory can be the array with that spec: its own base, or a copy."""
    results: list[Node] = []
    for position, (node, spec) in enumerate(zip(outputs, specs)):
        base = base_of(node)
        is_computed = bool(base.inputs) and not base.is_constant
        fits = _shows_whole_base(node) and same_addresses(node.shape, node.strides, spec.strides)
        direct = is_computed and fits and base not in results
        results.append(base if direct else apply(_ResultCopy(spec.strides, position), node))
    return results


def _shows_whole_base(node: Node) -> bool:
    while isinstance(node.primitive, View):
        if not isinstance(node.primitive, (Reshape, Transpose)):
            return False
        (node,) = node.inputs
    return True
