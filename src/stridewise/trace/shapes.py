"""NumPy's functions that rearrange, join, split and repeat."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from ..errors import ShapeError, TracingError
from ..ir.layout import Range, broadcast_shapes
from ..ir.node import Array
from ..ir.symbolic import as_size, is_integer
from ..primitives.assemble import Assemble
from ..primitives.pad import Pad, pads
from . import ufuncs
from .indexing import along, axes_of, one_axis
from .table import implements, is_traced, positions, sizes_of, traced

# Views

implements(np.reshape)(lambda a, shape, order="C": a.reshape(shape, order=order))
implements(np.ravel)(lambda a, order="C": a.ravel(order))
implements(np.squeeze)(lambda a, axis=None: a.squeeze(axis))
implements(np.transpose)(lambda a, axes=None: a.transpose(axes))
implements(np.swapaxes)(lambda a, axis1, axis2: a.swapaxes(axis1, axis2))
implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x: x.mT)
implements(np.broadcast_to)(lambda array, shape: array.broadcast(shape))
implements(np.copy)(lambda a, order="K": a.copy(order))
implements(np.astype)(lambda x, dtype, copy=True: x.astype(dtype, copy))
implements(np.flipud)(lambda m: m[::-1])
implements(np.fliplr)(lambda m: m[:, ::-1])


@implements(np.flip)
def flip(m: Array, axis: Any = None) -> Array:
    axes = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if a in axes else 1) for a in range(m.ndim))]


@implements(np.rot90)
def rot90(m: Array, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    first, second = axes_of(axes, m.ndim)
    flipped = flip(m, [(), second, (first, second), first][k % 4])
    return flipped.swapaxes(first, second) if k % 2 else flipped


@implements(np.expand_dims)
def expand_dims(a: Array, axis: Any) -> Array:
    ndim, lengths = a.ndim + np.size(axis), iter(a.shape)
    axes = axes_of(axis, ndim)
    return a.reshape([1 if i in axes else next(lengths) for i in range(ndim)])


@implements(np.moveaxis)
def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    sources, destinations = (axes_of(sizes_of(axes), a.ndim) for axes in (source, destination))
    if len(sources) != len(destinations):
        raise ShapeError(f"moveaxis has {len(sources)} sources and {len(destinations)} destinations")
    moved, others = dict(zip(destinations, sources)), (axis for axis in range(a.ndim) if axis not in sources)
    return a.transpose([moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


@implements(np.broadcast_arrays, arrays=0)
def broadcast_arrays(*args: Any) -> tuple[Array, ...]:
    arrays = traced(*args)
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape else x.broadcast(shape) for x in arrays)


@implements(np.meshgrid, arrays=0)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing={indexing!r} is unknown: use 'xy' or 'ij'")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [
        x.reshape([-1 if a == axis else 1 for a in range(len(xi))]) for x, axis in zip(traced(*xi), axes)
    ]
    return tuple(x.copy() if copy else x for x in (lines if sparse else broadcast_arrays(*lines)))


def _at_least(x: Array, ndim: int) -> Array:
    if x.ndim >= ndim:
        return x
    return x.reshape((1,) * (min(ndim, 2) - x.ndim) + x.shape + (1,) * (ndim == 3))


def _enter_at_least(function: Any, ndim: int) -> None:
    @implements(function, arrays=0)
    def at_least(*arys: Any) -> Any:
        arrays = tuple(_at_least(x, ndim) for x in traced(*arys))
        return arrays if arrays[1:] else arrays[0]


for _ndim, _function in enumerate((np.atleast_1d, np.atleast_2d, np.atleast_3d), 1):
    _enter_at_least(_function, _ndim)

# Joining and splitting


@implements(np.concatenate, arrays=0)
def concatenate(arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None) -> Array:
    arrays = traced(*arrays)
    if axis is None:
        arrays, axis = [x.ravel() for x in arrays], 0
    first, axis = arrays[0], one_axis(axis, arrays[0].ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for x in arrays:
        if x.ndim != first.ndim or (x.shape[:axis], x.shape[axis + 1 :]) != (before, after):
            raise ShapeError(
                f"cannot join {first.shape} and {x.shape} along axis {axis}: the others must match"
            )
    dtype = ufuncs.common_dtype([x.dtype for x in arrays]) if dtype is None else dtype
    parts = [x.astype(dtype) for x in arrays if x.shape[axis]] or [first.astype(dtype)]
    if len(parts) == 1:
        return parts[0]
    edges = [0, *accumulate(x.shape[axis] for x in parts)]
    boxes = tuple((*map(Range, before), Range(*span), *map(Range, after)) for span in pairwise(edges))
    order = max(parts, key=lambda x: x.size).node.order
    return parts[0].apply(Assemble((*before, edges[-1], *after), boxes, order), *parts[1:])


@implements(np.stack, arrays=0)
def stack(arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> Array:
    return concatenate([expand_dims(x, axis) for x in traced(*arrays)], axis, dtype=dtype)


@implements(np.hstack, arrays=0)
def hstack(tup: Sequence[Any], *, dtype: Any = None) -> Array:
    arrays = [_at_least(x, 1) for x in traced(*tup)]
    return concatenate(arrays, int(arrays[0].ndim > 1), dtype=dtype)


@implements(np.vstack, arrays=0)
def vstack(tup: Sequence[Any], *, dtype: Any = None) -> Array:
    return concatenate([_at_least(x, 2) for x in traced(*tup)], dtype=dtype)


@implements(np.column_stack, arrays=0)
def column_stack(tup: Sequence[Any]) -> Array:
    return concatenate([x.reshape(x.size, 1) if x.ndim < 2 else x for x in traced(*tup)], 1)


implements(np.dstack, arrays=0)(lambda tup: concatenate([_at_least(x, 3) for x in traced(*tup)], 2))
implements(np.append, arrays=2)(lambda arr, values, axis=None: concatenate([arr, values], axis))


@implements(np.array_split)
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    axis, edges = one_axis(axis, ary.ndim), indices_or_sections
    if not np.iterable(edges):
        if (sections := int(edges)) < 1:
            raise ShapeError(f"cannot split an axis into {sections} parts")
        each, longer = divmod(ary.shape[axis], sections)
        edges = [each * part + min(part, longer) for part in range(1, sections)]
    return [along(ary, axis, slice(*span)) for span in pairwise([0, *edges, None])]


@implements(np.split)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    length, edges = ary.shape[one_axis(axis, ary.ndim)], indices_or_sections
    if not np.iterable(edges):
        if (sections := int(edges)) < 1 or length % sections:
            raise ShapeError(f"cannot split an axis of length {length} into {sections} equal parts")
        edges = [length // sections * part for part in range(1, sections)]
    return array_split(ary, edges, axis)


implements(np.vsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, -ary.ndim))
implements(np.hsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ary.ndim > 1)))
implements(np.dsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))
if hasattr(np, "unstack"):  # From NumPy 2.1.
    implements(np.unstack)(lambda x, *, axis=0: tuple(moveaxis(x, axis, 0)))


@implements(np.delete)
def delete(arr: Array, obj: Any, axis: int | None = None) -> Array:
    x, axis = (arr.ravel(), 0) if axis is None else (arr, one_axis(axis, arr.ndim))
    return along(
        x, axis, np.delete(np.arange(int(x.shape[axis])), np.asarray(obj) if is_traced(obj) else obj)
    )


# Repeating


@implements(np.roll)
def roll(a: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return roll(a.ravel(), shift, 0).reshape(a.shape)
    is_computed = is_traced(shift) and shift.dtype.kind in "iu" and not shift.ndim
    shifts, axes = (shift,) if is_computed else sizes_of(shift), sizes_of(axis)
    (count,) = broadcast_shapes((len(shifts),), (len(axes),))
    y = a.copy()
    for by, given in zip((shifts * count)[:count], axes * count):
        length = a.shape[moved := one_axis(given, a.ndim)]
        if length and is_computed:
            y = along(y, moved, (positions(a, length) - shift.astype(np.int64)) % length)
        elif length:
            edge = length - by if 0 <= by < length else -by if -length < by < 0 else -by % length
            y = concatenate(array_split(y, [edge], moved)[::-1], moved)
    return y


def _copies(x: Array, outer: Sequence[int], inner: Sequence[int]) -> Array:
    """Each axis is repeated whole `outer` times, and each of its elements `inner` times."""
    if any(count < 0 for count in (*outer, *inner)):
        raise ValueError(f"an array cannot be repeated {min(*outer, *inner)} times")
    lengths = list(zip(outer, x.shape, inner))
    used = [(n, i % 3 == 1) for i, n in enumerate(chain(*lengths)) if n != 1]
    spread = x.reshape([n if is_own else 1 for n, is_own in used]).broadcast([n for n, _ in used])
    return spread.reshape([before * n * after for before, n, after in lengths]).copy()


@implements(np.tile)
def tile(A: Array, reps: Any) -> Array:
    counts = sizes_of(reps)
    x = A.reshape((1,) * (len(counts) - A.ndim) + A.shape)
    return _copies(x, (1,) * (x.ndim - len(counts)) + counts, (1,) * x.ndim)


@implements(np.repeat)
def repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    x, axis = (a.ravel(), 0) if axis is None else (a, one_axis(axis, a.ndim))
    if is_integer(repeats):
        return _copies(x, (1,) * x.ndim, [as_size(repeats) if i == axis else 1 for i in range(x.ndim)])
    return along(x, axis, np.arange(int(x.shape[axis])).repeat(np.asarray(repeats)))


_MODES = "constant", "edge", "wrap", "reflect", "symmetric"


@implements(np.pad)
def pad(array: Array, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Array:
    if mode not in _MODES:
        raise TracingError(f"numpy.pad has no mode {mode!r} on traced arrays: use one of {', '.join(_MODES)}")
    if isinstance(pad_width, dict):
        named = {one_axis(axis, array.ndim): _pairs(width, 1)[0] for axis, width in pad_width.items()}
        pad_width = [named.get(axis, (0, 0)) for axis in range(array.ndim)]
    widths = tuple((as_size(before), as_size(after)) for before, after in _pairs(pad_width, array.ndim))
    if any(width < 0 for width in chain(*widths)):
        raise ValueError(f"pad_width={pad_width!r} must not be negative")
    if mode != "constant" and any(any(width) and not n for width, n in zip(widths, array.shape)):
        raise ShapeError(f"mode={mode!r} has nothing to repeat along an empty axis of {array.shape}")
    stages = [(widths, constant_values)]
    if _is_sequence(constant_values):  # Each side in turn, so that a corner goes to the later axis.
        sides = [(axis, side) for axis in range(array.ndim) for side in (0, 1)]
        masks = ([[(a, s) == place for s in (0, 1)] for a in range(array.ndim)] for place in sides)
        alone = (tuple(tuple(map(operator.mul, w, m)) for w, m in zip(widths, mask)) for mask in masks)
        stages = list(zip(alone, chain(*_pairs(constant_values, array.ndim))))
    y = array.copy()
    for stage, fill in stages:
        y = y.apply(Pad(stage, mode), y.with_node(y.trace.node(fill, y.dtype))) if pads(stage) else y
    return y


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list)) or bool(getattr(value, "ndim", 0))


def _pairs(given: Any, count: int) -> list[Any]:
    """It is broadcast to a (before, after) for each axis."""
    rows = list(given) if _is_sequence(given) else [given]
    rows = [list(row) for row in rows] if rows and _is_sequence(rows[0]) else [rows]
    if len(rows) not in (1, count) or any(len(row) not in (1, 2) for row in rows):
        raise ShapeError(
            f"pad takes a number, a (before, after) or one for each of {count} axes, not {given!r}"
        )
    return [(row[0], row[-1]) for row in (rows * count)[:count]]


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Array, window_shape: Any, axis: Any = None) -> Array:
    """A copy."""
    sizes = sizes_of(window_shape)
    axes = range(x.ndim) if axis is None else [one_axis(a, x.ndim) for a in sizes_of(axis)]
    if len(sizes) != len(axes):
        raise ShapeError(f"window_shape={window_shape!r} must have a length for each of {len(axes)} axes")
    for size, a in zip(sizes, axes):
        if not 0 <= size <= x.shape[a]:
            raise ShapeError(f"a window of {size} does not fit an axis of length {x.shape[a]}")
        x = moveaxis(along(x, a, positions(x, x.shape[a] - size + 1, 1) + positions(x, size)), a + 1, -1)
    return x
