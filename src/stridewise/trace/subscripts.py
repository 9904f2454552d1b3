"""`x[index]` and `x[index] = value` for every kind of index, and NumPy's functions that do the same."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..errors import DTypeError, ShapeError, TracingError
from ..ir.dtypes import BOOL, is_float
from ..ir.layout import Shape, broadcast_shapes
from ..ir.node import Array, Host
from ..primitives.gather import Gather
from ..primitives.reduction import COMBINERS, Kind
from . import creation, gathering
from .aliases import Pick, Step
from .indexing import is_basic, one_axis, slicing, unnamed_axes
from .masked import NO_SHAPE, Masked
from .table import implements, is_traced, sizes_of
from .unsupported import missing

_INDEX = "an index array"


class _Points(NamedTuple):
    """An index with arrays in it. They name neighbouring axes of `view`, from `axis` on."""

    view: Array
    axis: int
    arrays: list[Any]

    @property
    def mask(self) -> Array | None:
        """If a traced mask is the only array."""
        first, *others = self.arrays
        return first if is_traced(first) and first.dtype == BOOL and not others else None

    def flattened(self) -> tuple[Array, Array]:
        """The view with those axes made one, and the points' positions along that."""
        x, axis, coordinates = self.view, self.axis, list[Any]()
        for array in self.arrays:
            is_mask = array.dtype == BOOL
            coordinates += np.nonzero(places_of(array, "this use of a mask")) if is_mask else [array]
        lengths = x.shape[axis : axis + len(coordinates)]
        try:
            is_empty = 0 in broadcast_shapes(*(array.shape for array in coordinates))
        except ShapeError as error:
            raise IndexError(f"the index arrays do not fit together: {error}") from None
        for array, length in zip(coordinates, lengths):
            for index in (int(array.min()), int(array.max())) if not (is_empty or is_traced(array)) else ():
                if not -length <= index < length:
                    raise IndexError(f"index {index} is out of range for an axis of length {length}")
        arrays = [x.trace.array(array, _INDEX) for array in coordinates]
        flat = gathering.flat_indices(np.broadcast_arrays(*arrays) if is_empty else arrays, lengths, _INDEX)
        return x.reshape(*x.shape[:axis], math.prod(lengths), *x.shape[axis + len(lengths) :]), flat


def _index_array(x: Array, item: Any) -> Any:
    """NumPy's arrays stay as they are, so that they can be checked now."""
    if type(item) is Masked or is_traced(item) or hasattr(item, "__cuda_array_interface__"):
        array = x.trace.array(item, _INDEX)
    elif creation.holds_traced(item):
        array = creation.array(x, item)
    else:
        array = np.asarray(item)
        array = array if array.size or isinstance(item, np.ndarray) else array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise IndexError(f"an index holds integers, slices, None, ... and masks, not {array.dtype}")
    if array.dtype == BOOL and not array.ndim:
        raise TracingError("a single bool cannot index a traced array: use None to add an axis, or np.where")
    return array


def _points(x: Array, index: tuple[Any, ...]) -> _Points:
    """As in NumPy, the points go first unless the arrays and integers stand side by side in the index."""
    items = [item if is_basic(item) else _index_array(x, item) for item in index]
    widths = [item.ndim if not is_basic(item) and item.dtype == BOOL else 1 for item in items]
    named = sum(width for item, width in zip(items, widths) if item is not None and item is not ...)
    unnamed = unnamed_axes(x.shape, items, named)
    basic, arrays, axes, places, axis = list[Any](), [], list[int](), [], 0
    for place, (item, width) in enumerate(zip(items, widths)):
        if item is None or item is ... or isinstance(item, slice):
            basic.append(item)
            axis += unnamed if item is ... else 1
            continue
        places.append(place)
        basic += [item] if is_basic(item) else [slice(None)] * width
        if not is_basic(item):
            arrays.append((item, axis))
            axes += range(axis, axis + width)
            axis += width
    view = x.viewed(*slicing(x.shape, basic))
    for array, axis in arrays:
        if array.dtype == BOOL and array.shape != (lengths := view.shape[axis : axis + array.ndim]):
            raise IndexError(f"a mask of shape {array.shape} cannot index axes of lengths {lengths}")
    first = axes[0] if places[-1] - places[0] < len(places) else 0
    return _Points(np.moveaxis(view, axes, range(first, first + len(axes))), first, [x for x, _ in arrays])


def places_of(mask: Any, what: str) -> Host:
    """Where a mask holds, for a result whose shape depends on that."""
    if is_traced(mask) and not mask.trace.has_values:
        raise TracingError(f"{what} {NO_SHAPE}")
    return np.asarray(mask.astype(BOOL, copy=False))


def read(x: Array, index: Any) -> Array:
    items = index if isinstance(index, tuple) else (index,)
    if all(map(is_basic, items)):
        view = x.viewed(*slicing(x.node.shape, items))
        return view if view.ndim or ... in items else view.copy()  # One element is a number in NumPy.
    with x.trace.keeping_symbols():
        points = _points(x, items)
        if points.mask is not None and not points.axis and not x.trace.has_values:
            return Masked.of(points.view, points.mask)
        flat, indices = points.flattened()
        y = gathering.taken(flat, indices, points.axis, _INDEX)
        if y.ndim and all(is_basic(item) or (is_traced(item) and item.is_number) for item in items):
            return x.share_with(y.copy(), _picking(x, items))
        if not (points.axis and indices.ndim):
            return y.copy()
        # NumPy keeps the points outermost in memory, which decides whether a later reshape copies.
        own, first = range(points.axis, points.axis + indices.ndim), range(indices.ndim)
        return np.moveaxis(np.moveaxis(y, own, first).copy(), first, own)


def _picking(x: Array, items: tuple[Any, ...]) -> list[Step]:
    """For an index that is basic but for some traced integers, such as the result of `argmax`."""
    named = [item for item in items if item is not None]
    gap = next((place for place, item in enumerate(named) if item is ...), len(named))
    axes = (place if place < gap else place - len(named) + x.ndim for place in range(len(named)))
    shape, picks = list(x.shape), list[Step]()
    for axis, item in zip(axes, named):
        if is_traced(item):
            index = gathering.as_indices(item, _INDEX).reshape((1,) * x.ndim)
            picks.append(Pick(Gather(axis, shape[axis], _INDEX), index.node))
            shape[axis] = 1
    return [*picks, *slicing(tuple(shape), [0 if is_traced(item) else item for item in items])]


def write(x: Array, index: Any, value: Any) -> None:
    items = index if isinstance(index, tuple) else (index,)
    with x.trace.keeping_symbols():
        if not all(map(is_basic, items)):
            _write_points(_points(x, items), value, None)
            return
        view = x.as_array().viewed(*slicing(x.shape, items))
        # After `x[i] += 1` it is there already.
        if (value := _fitted(x, value, view.shape).broadcast(view.shape)).node is not view.node:
            view.overwrite(value.copy())


def _fitted(x: Array, value: Any, shape: Shape) -> Array:
    """In the type of `x`, with as many axes as that shape, to which it must broadcast."""
    y = x.with_node(x.trace.node(value, x.dtype))
    spare, lengths = max(y.ndim - len(shape), 0), ((1,) * len(shape) + y.shape)[y.ndim :]
    if any(n != 1 for n in y.shape[:spare]) or any(1 != n != wanted for n, wanted in zip(lengths, shape)):
        raise ShapeError(f"cannot assign a value of shape {y.shape} to elements of shape {shape}")
    return y.reshape(lengths)


def _write_points(points: _Points, value: Any, kind: Kind | None) -> None:
    view, axis, mask = points.view, points.axis, points.mask
    if mask is not None and kind is None:
        before, after = view.shape[:axis], view.shape[axis + mask.ndim :]
        if type(value) is Masked and not axis:
            view.overwrite(Masked.of(view, mask).replaced_in(view, value))
            return
        value = view.with_node(view.trace.node(value, view.dtype))
        if value.ndim <= len(after) or value.shape[-1 - len(after)] == 1:  # It is the same at every point.
            same = _fitted(view, value, (*before, 1, *after))
            same = same.reshape(same.shape[:axis] + (1,) * mask.ndim + same.shape[axis + 1 :])
            view.overwrite(np.where(mask.reshape(mask.shape + (1,) * len(after)), same, view))
            return
    x, indices = points.flattened()
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    values = _fitted(x, value, before + indices.shape + after)
    if kind is None and all(n == 1 for n in values.shape[axis : axis + indices.ndim]):
        values = values.reshape(*values.shape[:axis], 1, *values.shape[axis + indices.ndim :])
    else:
        values = values.broadcast(before + indices.shape + after).reshape(*before, indices.size, *after)
    if indices.size:
        vector = indices.reshape([indices.size if a == axis else 1 for a in range(x.ndim)])
        view.overwrite(gathering.scattered(x, vector, values, axis, kind, _INDEX).reshape(view.shape).copy())


def combine_at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    """`ufunc.at`."""
    kind = next((kind for kind, combiner in COMBINERS.items() if combiner is ufunc), None)
    if kind is None and ufunc is not np.subtract:
        raise missing(f"numpy.{ufunc.__name__}.at")
    if not is_traced(a):
        raise TracingError(
            f"numpy.{ufunc.__name__}.at cannot put traced values in a NumPy array: start from "
            "np.zeros_like(x, shape=...), or use sw.scatter"
        )
    items = indices if isinstance(indices, tuple) else (indices,)
    if all(map(is_basic, items)):
        a[indices] = ufunc(a[indices], b)
    elif not is_float(a.dtype) and is_float(dtype := a.trace.array(b).dtype):
        raise DTypeError(f"numpy.{ufunc.__name__}.at cannot store {dtype} in an array of {a.dtype}")
    else:
        _write_points(_points(a, items), b if kind else -a.with_node(a.trace.node(b, a.dtype)), kind or "sum")


# NumPy's functions


@implements(np.take, arrays=2)
def take(a: Array, indices: Array, axis: int | None = None, *, mode: str = "raise") -> Array:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode={mode!r} is unknown: use raise, wrap or clip")
    x, axis, what = *((a.ravel(), 0) if axis is None else (a, one_axis(axis, a.ndim))), "take's `indices`"
    if mode != "raise" and x.shape[axis]:
        indices = gathering.as_indices(indices, what)
        indices = indices % x.shape[axis] if mode == "wrap" else indices.clip(0, x.shape[axis] - 1)
    return gathering.taken(x, indices, axis, what).copy()


def _other_lengths(arr: Array, indices: Array, axis: int, name: str) -> tuple[Shape, Shape]:
    """Those of the axes before and after this one, along which the two broadcast."""
    if indices.ndim != arr.ndim:
        raise ShapeError(f"{name} needs indices with as many axes as {arr.shape}, not {indices.shape}")
    lengths = broadcast_shapes(*(x.shape[:axis] + x.shape[axis + 1 :] for x in (arr, indices)))
    return lengths[:axis], lengths[axis:]


@implements(np.take_along_axis, arrays=2)
def take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Array:
    x, axis = (arr.ravel(), 0) if axis is None else (arr, one_axis(axis, arr.ndim))
    before, after = _other_lengths(x, indices, axis, "take_along_axis")
    x = x.broadcast((*before, x.shape[axis], *after))
    return gathering.gathered(x, indices, axis, "take_along_axis's `indices`")


@implements(np.put_along_axis, arrays=0)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    _check_traced(arr, "put_along_axis")
    x, axis = (arr.reshape(-1), 0) if axis is None else (arr, one_axis(axis, arr.ndim))
    indices = x.trace.array(indices, what := "put_along_axis's `indices`")
    before, after = _other_lengths(x, indices, axis, "put_along_axis")
    if (before, after) != (x.shape[:axis], x.shape[axis + 1 :]):
        raise ShapeError(f"{what} of shape {indices.shape} must broadcast to {x.shape}, but for axis {axis}")
    values = _fitted(x, values, (*before, indices.shape[axis], *after))
    values = values.broadcast((*before, values.shape[axis], *after))
    arr[...] = gathering.scattered(x, indices, values, axis, None, what).reshape(arr.shape)


@implements(np.copyto, arrays=0)
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    _check_traced(dst, "copyto")
    dst[...] = src if where is True else np.where(where, _fitted(dst, src, dst.shape), dst)


def _check_traced(target: Any, name: str) -> None:
    if not is_traced(target):
        raise TracingError(
            f"numpy.{name} cannot put traced values in a NumPy array: start from np.zeros_like"
        )


@implements(np.unravel_index)
def unravel_index(indices: Array, shape: Any) -> tuple[Array, ...]:
    lengths, what = sizes_of(shape), "unravel_index's `indices`"
    rest = gathering.as_indices(indices, what)
    coordinates = []
    for length in reversed(lengths[1:]):
        rest, coordinate = divmod(rest, length)
        coordinates.append(coordinate)
    return gathering.checked_indices(rest, lengths[0], f"the first axis of {what}", False), *coordinates[::-1]


def _enter_by_values(function: Any) -> None:
    implements(function)(lambda a: function(places_of(a, f"numpy.{function.__name__}")))


for _function in (np.nonzero, np.flatnonzero, np.argwhere):
    _enter_by_values(_function)
