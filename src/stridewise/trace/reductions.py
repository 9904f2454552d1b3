"""NumPy's reductions and running totals."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import ShapeError
from ..ir.dtypes import BOOL, FLOAT32, FLOAT64, DType, compute_dtype, is_float, name_of
from ..ir.node import Array
from ..primitives.contraction import Convolution
from ..primitives.elementwise import Bound, cast, operation_of
from ..primitives.reduction import COMBINERS, Kind, Moment, Reduce, identity
from ..primitives.scan import Scan
from ..primitives.views import reshape
from .indexing import along, axes_of, one_axis
from .table import implements, positions

# An axis longer than this is searched as rows of the second length, so that no table is as long as the data.
_LONGEST_TABLE, _ROW = 1 << 16, 1 << 12


def _count(x: Array, axis: Any) -> int:
    return math.prod(x.node.shape[a] for a in axes_of(axis, x.ndim))


def _reduced(x: Array, kind: Kind, axis: Any, where: Any = True) -> Array:
    """In the type that it is computed in. The axes stay, with length 1."""
    wide = x.with_node(cast(x.node, compute_dtype(x.dtype)))
    if where is not True:
        neutral = wide.dtype.type(identity(kind, name_of(wide.dtype)))
        wide = np.where(_mask(x, where), wide, neutral)
    axes = tuple(sorted(a for a in axes_of(axis, x.ndim) if x.shape[a] != 1))
    return wide.apply(Reduce(kind, axes)) if axes else wide


def _mask(x: Array, where: Any) -> Array:
    mask = x.trace.array(where, "`where`").astype(BOOL)
    mask.broadcast(x.shape)  # Raises unless it is the mask alone that broadcasts.
    return mask


def _counted(x: Array, axis: Any, where: Any) -> Array:
    """The number of terms in each result, in the type of `x`."""
    if where is True:
        return x.count(_count(x, axis))
    return _mask(x, where).broadcast(x.shape).sum(axis, keepdims=True).astype(x.dtype)


def finished(y: Array, dtype: Any, axis: Any, keepdims: bool) -> Array:
    """A reduction's result in its own type, and by default without the axes."""
    dropped = () if keepdims else axes_of(axis, y.ndim)
    node = y.node if y.dtype == dtype else y.astype(dtype).node
    return y.with_node(reshape(node, [n for a, n in enumerate(node.shape) if a not in dropped]))


def _total_dtype(x: Array, dtype: Any) -> Any:
    if dtype is not None:
        return dtype
    return x.dtype if is_float(x.dtype) else np.uint64 if x.dtype.kind == "u" else np.int64


def float_dtype(x: Array, dtype: Any = None) -> DType:
    return np.dtype(dtype) if dtype is not None else x.dtype if is_float(x.dtype) else FLOAT64


def _reduction(kind: Kind, x: Array, axis: Any, keepdims: bool, initial: Any, where: Any) -> Array:
    y = _reduced(x, kind, axis, where)
    if initial is not None:
        y = COMBINERS[kind](y, y.with_node(y.trace.node(initial, y.dtype)))
    return finished(y, x.dtype, axis, keepdims)


def _total(kind: Kind) -> Callable[..., Array]:
    def total(
        a: Array,
        axis: Any = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Array:
        return _reduction(kind, a.astype(_total_dtype(a, dtype)), axis, keepdims, initial, where)

    return total


def _extreme(kind: Kind) -> Callable[..., Array]:
    def extreme(
        a: Array, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Array:
        if initial is None and where is not True:
            raise ValueError(f"{kind} has no value where nothing is chosen: pass `initial` with `where`")
        if initial is None and not _count(a, axis):
            raise ShapeError(f"{kind} has no value over an empty axis: the shape is {a.shape}")
        return _reduction(kind, a, axis, keepdims, initial, where)

    return extreme


def _logical(kind: Kind) -> Callable[..., Array]:
    def logical(a: Array, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Array:
        return _reduction(kind, a.astype(BOOL), axis, keepdims, None, where)

    return logical


def _log_sum_exp(a: Array, axis: Any, keepdims: bool = False) -> Array:
    dtype = np.logaddexp(a, a).dtype
    x = a.astype(compute_dtype(dtype))
    peak = _reduced(x, "max", axis).detach()
    peak = np.where(np.isinf(peak), 0, peak)
    return finished(np.log(_reduced(np.exp(x - peak), "sum", axis)) + peak, dtype, axis, keepdims)


# The rules of `ufunc.reduce`.
REDUCING: dict[np.ufunc, Callable[..., Array]] = {
    np.add: implements(np.sum)(_total("sum")),
    np.multiply: implements(np.prod)(_total("prod")),
    np.maximum: implements(np.max, np.amax)(_extreme("max")),
    np.minimum: implements(np.min, np.amin)(_extreme("min")),
    np.logical_or: implements(np.any)(_logical("max")),
    np.logical_and: implements(np.all)(_logical("min")),
    np.logaddexp: _log_sum_exp,
}

# Positions of extremes


def _position_of(kind: Kind) -> Callable[..., Array]:
    def position(a: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
        axes = axes_of(axis if axis is None else one_axis(axis, a.ndim), a.ndim)
        extreme = getattr(a, kind)(axes, keepdims=True)
        steps = {along: math.prod(a.shape[i] for i in axes if i > along) for along in axes}
        return finished(_first_equal(a, extreme, steps, 0, _count(a, axes)), np.int64, axes, keepdims)

    return position


def _first_equal(x: Array, extreme: Array, steps: dict[int, int], first: int, end: int) -> Array:
    """The least place at which `x` holds the extreme or a NaN, or else `end`.

    Places count from `first`, in so many `steps` along some axes.
    """
    if (axis := next((a for a in steps if x.shape[a] > _LONGEST_TABLE), None)) is not None:
        # The last row may overlap the one before, which does no harm to a minimum.
        length, step = x.shape[axis], steps[axis]
        rows = along(x, axis, slice(length // _ROW * _ROW))
        rows = rows.reshape(*x.shape[:axis], length // _ROW, _ROW, *x.shape[axis + 1 :])
        split = {a + (a >= axis): n for a, n in steps.items()} | {axis: step * _ROW}
        in_rows = _first_equal(rows, np.expand_dims(extreme, axis), split, first, end).squeeze(axis)
        last = along(x, axis, slice(length - _ROW, None))
        return np.minimum(in_rows, _first_equal(last, extreme, steps, first + (length - _ROW) * step, end))
    dtype = np.int32 if end < 2**31 else np.int64
    places = x.astype(dtype).count(first)  # It is no constant, so the sum of the tables is not folded.
    for a, step in steps.items():
        places = places + positions(x, x.shape[a], x.ndim - 1 - a, dtype) * step
    return _reduced(np.where((x == extreme) | (x != x), places, end), "min", tuple(steps))


implements(np.argmax)(_position_of("max"))
implements(np.argmin)(_position_of("min"))

# Means and variances


def moments(x: Array, axis: Any) -> tuple[Array, Array, Array]:
    """A centre, the mean as measured from it, and the variance. The axes stay, with length 1."""
    axes = tuple(sorted(axes_of(axis, x.ndim)))
    if _is_rounded_sum(x):
        origin = centre = x.constant(x.dtype.type(0))
    else:
        origin = x[tuple(slice(1 if a in axes else None) for a in range(x.ndim))].detach()
        centre = (origin + x.apply(Moment(axes, False), origin, origin)).detach()
    offset, variance = (x.apply(Moment(axes, kind), origin, centre) for kind in (False, True))
    return centre, offset, variance


def _is_rounded_sum(x: Array) -> bool:
    """A float32 convolution's own rounding is far above what float64 loses by measuring it from 0."""
    node = x.node.inputs[0] if operation_of(x.node) == "add" else x.node
    return bool(x.dtype == FLOAT32) and isinstance(node.primitive, Convolution)


@implements(np.mean)
def mean(
    a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Array:
    dtype = float_dtype(a, dtype)
    x = a.astype(compute_dtype(dtype))
    return finished(_reduced(x, "sum", axis, where) / _counted(x, axis, where), dtype, axis, keepdims)


@implements(np.var)
def var(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: float | None = None,
) -> Array:
    dtype, ddof = float_dtype(a, dtype), ddof if correction is None else correction
    x, count = a.astype(compute_dtype(dtype)), _count(a, axis)
    if where is not True:
        deviations = np.where(_mask(x, where), x - mean(x, axis, keepdims=True, where=where), 0)
        variance = _reduced(deviations**2, "sum", axis) / np.maximum(_counted(x, axis, where) - ddof, 0)
    else:
        variance = moments(x, axis)[2] if count else _reduced(x, "sum", axis)
        if ddof or not count:
            variance = variance * x.count(count) / x.count(max(count - ddof, 0))
    return finished(variance, dtype, axis, keepdims)


def root(x: Array, degree: float = 2) -> Array:
    """Its slope at 0 is infinite: this way the gradient there is 0 rather than NaN."""
    return x.apply(Bound("maximum"), x.dtype.type(0)) ** (1 / degree)


@implements(np.std)
@functools.wraps(var, ("__annotations__",))
def std(a: Array, *args: Any, **options: Any) -> Array:
    return root(var(a, *args, **options))


# Running totals


def _scan(kind: Kind) -> Callable[..., Array]:
    def scan(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
        x = a.ravel() if axis is None or not a.ndim else a
        axis = one_axis(axis or 0, x.ndim)
        x = x.astype(_total_dtype(a, dtype) if kind in ("sum", "prod") or dtype else a.dtype)
        if x.shape[axis] == 1:
            return x
        return x.astype(compute_dtype(x.dtype)).apply(Scan(kind, axis)).astype(x.dtype)

    return scan


# The rules of `ufunc.accumulate`.
SCANNING: dict[np.ufunc, Callable[..., Array]] = {
    np.add: implements(np.cumsum)(_scan("sum")),
    np.multiply: implements(np.cumprod)(_scan("prod")),
    np.maximum: _scan("max"),
    np.minimum: _scan("min"),
    np.logical_or: lambda a, axis: _scan("max")(a.astype(BOOL), axis),
    np.logical_and: lambda a, axis: _scan("min")(a.astype(BOOL), axis),
}


def _enter_cumulative(function: Any, ufunc: np.ufunc) -> None:
    @implements(function)
    def cumulative(
        x: Array, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
    ) -> Array:
        if axis is None and x.ndim > 1:
            raise ShapeError(f"{function.__name__} needs an axis for an array of shape {x.shape}")
        y = SCANNING[ufunc](x, axis, dtype)
        widths = [(int(include_initial and a == one_axis(axis or 0, y.ndim)), 0) for a in range(y.ndim)]
        return np.pad(y, widths, constant_values=ufunc.identity)


if hasattr(np, "cumulative_sum"):  # From NumPy 2.1.
    _enter_cumulative(np.cumulative_sum, np.add)
    _enter_cumulative(np.cumulative_prod, np.multiply)
