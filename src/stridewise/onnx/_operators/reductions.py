"""Reductions over whole axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.frontend import Array, axes_of, is_float
from stridewise.onnx._graph import Node
from stridewise.onnx._operators.table import Flag, Ints, Known, operator, single_axis
from stridewise.onnx._values import cut

Axes = tuple[int, ...]


def _sum(x: Array, axes: Axes) -> Array:
    return x.sum(axes, x.dtype, keepdims=True)


def _extreme(kind: str, x: Array, axes: Axes) -> Array:
    if x.size:
        return getattr(x, kind)(axes, keepdims=True)
    limits: Any = (-np.inf, np.inf) if is_float(x.dtype) else (False, True)
    if x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return getattr(x, kind)(axes, keepdims=True, initial=limits[kind == "min"])


def _real(x: Array) -> Array:
    return x if is_float(x.dtype) else x.astype(np.float64)


# Each keeps the axes that it reduces.
_REDUCTIONS: dict[str, Callable[[Array, Axes], Array]] = {
    "ReduceSum": _sum,
    "ReduceMean": lambda x, axes: x.mean(axes, keepdims=True),
    "ReduceMax": lambda x, axes: _extreme("max", x, axes),
    "ReduceMin": lambda x, axes: _extreme("min", x, axes),
    "ReduceProd": lambda x, axes: x.prod(axes, x.dtype, keepdims=True),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(_sum(np.square(_real(x)), axes)),
    "ReduceLogSum": lambda x, axes: np.log(_sum(_real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: np.logaddexp.reduce(_real(x), axes, keepdims=True),
}


@operator(*_REDUCTIONS, widens=True)
def reduce(
    x: Array, axes: Ints | None = None, *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0, node: Node
) -> Array:
    named = {single_axis(axis, x.ndim) for axis in axes or ()}
    chosen = axes_of(sorted(named) if named or noop_with_empty_axes else None, x.ndim)
    y = _REDUCTIONS[node.operator](x, chosen).astype(x.dtype)
    return y if keepdims else y.squeeze(chosen)


@operator("ArgMax", "ArgMin")
def position_of_extreme(
    x: Array, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0, node: Node
) -> Array:
    axis, find = single_axis(axis, x.ndim), np.argmax if node.operator == "ArgMax" else np.argmin
    y = x.shape[axis] - 1 - find(np.flip(x, axis), axis) if select_last_index else find(x, axis)
    return np.expand_dims(y, axis) if keepdims else y


@operator("CumSum", "CumProd")
def cumulative(x: Array, axis: Known, *, exclusive: Flag = 0, reverse: Flag = 0, node: Node) -> Array:
    along, combine = single_axis(axis.item(), x.ndim), np.add if node.operator == "CumSum" else np.multiply
    flipped = along if reverse else ()
    terms = np.flip(x, flipped)
    if exclusive and x.size:
        widths = [(int(a == along), 0) for a in range(x.ndim)]
        terms = np.pad(cut(terms, along, slice(-1)), widths, constant_values=combine.identity)
    return np.flip(combine.accumulate(terms, along, x.dtype), flipped)
