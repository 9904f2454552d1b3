"""Reductions over whole axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

import stridewise as sw
from stridewise.frontend import Array, axes_of, constant, is_float
from stridewise.onnx._graph import Node
from stridewise.onnx._operators.table import Flag, Ints, Known, operator, single_axis
from stridewise.onnx._values import cut

Axes = tuple[int, ...]


def _sum(x: Array, axes: Axes) -> Array:
    return x.sum(axes, x.dtype, keepdims=True)


def _extreme(kind: str, x: Array, axes: Axes) -> Array:
    if x.size:
        return getattr(x, kind)(axes, keepdims=True)
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    limits: Any = (-np.inf, np.inf) if is_float(x.dtype) else (False, True)
    if x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return np.broadcast_to(constant(limits[kind == "min"], x.dtype), shape)


def _real(x: Array) -> Array:
    return x if is_float(x.dtype) else x.astype(np.float64)


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    peak = _extreme("max", x, axes)
    peak = np.where(np.isinf(peak), 0, peak)
    return np.log(_sum(np.exp(x - peak), axes)) + peak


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
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(_real(x), axes),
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


@operator("CumSum", "CumProd", widens=True)
def cumulative(x: Array, axis: Known, *, exclusive: Flag = 0, reverse: Flag = 0, node: Node) -> Array:
    """Each step combines the totals so far with themselves, shifted twice as far as the last time."""
    along, combine = single_axis(axis.item(), x.ndim), np.add if node.operator == "CumSum" else np.multiply

    def shifted(y: Array, distance: int) -> Array:
        kept = cut(y, along, slice(distance, None) if reverse else slice(-distance))
        width = (0, distance) if reverse else (distance, 0)
        return sw.pad(
            kept, [width if a == along else (0, 0) for a in range(y.ndim)], "constant", combine.identity
        )

    if not x.size:
        return x
    x = shifted(x, 1) if exclusive else x
    distance = 1
    while distance < x.shape[along]:
        x, distance = combine(x, shifted(x, distance)), 2 * distance
    return x
