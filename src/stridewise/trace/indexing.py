"""NumPy's ways to name axes, shapes and slices, checked and turned into views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ShapeError
from ..ir.layout import Range, Shape
from ..ir.node import Array
from ..ir.symbolic import SymInt, as_size, specialised
from ..primitives.views import Reshape, Slice, Transpose, View
from .table import sizes_of


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """One axis, several, or all of them for None, counted from the front."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    given = tuple(axis) if isinstance(axis, (tuple, list)) else (axis,)
    given = specialised(given) if SymInt in map(type, given) else given
    if not all(isinstance(a, (int, np.integer)) for a in given):
        raise TypeError(f"axis must be an integer or a tuple of integers, not {axis!r}")
    for a in given:
        if not -ndim <= a < ndim:
            raise np.exceptions.AxisError(a, ndim)
    axes = tuple(int(a) % ndim for a in given)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"axis={axis} names an axis twice")
    return axes


def one_axis(axis: Any, ndim: int) -> int:
    if axis is None or isinstance(axis, (tuple, list)):
        raise TypeError(f"axis must be one integer, not {axis!r}")
    return axes_of(axis, ndim)[0]


def along(x: Array, axis: int, index: Any) -> Array:
    """`x[:, :, index]`, at any axis."""
    return x[(slice(None),) * axis + (index,)]


def reshaping(shape: Shape, lengths: Any) -> Reshape:
    new = given = sizes_of(lengths)
    known, size = math.prod(n for n in given if n != -1), math.prod(shape)
    if given.count(-1) == 1 and known:
        new = tuple(size // known if n == -1 else n for n in given)
    if math.prod(new) != size or any(n < 0 for n in new):
        raise ShapeError(f"cannot reshape {shape}, which has {size} elements, to {given}")
    return Reshape(new)


def transposing(shape: Shape, axes: Any) -> Transpose:
    given = axes.tolist() if isinstance(axes, np.ndarray) else list(axes) if type(axes) is range else axes
    order = axes_of(given, len(shape)) if axes is not None else tuple(reversed(range(len(shape))))
    if len(order) != len(shape):
        raise ShapeError(f"transpose needs each of the {len(shape)} axes of {shape} once, not {axes}")
    return Transpose(order)


def is_basic(item: Any) -> bool:
    """Whether that item of an index gives a view."""
    is_listed = item is None or item is ... or isinstance(item, (slice, int, np.integer, SymInt))
    return is_listed and not isinstance(item, bool)


def unnamed_axes(shape: Shape, items: Sequence[Any], named: int) -> int:
    """How many axes the ... in an index stands for."""
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can have only one ...")
    if named > len(shape):
        raise IndexError(f"too many indices for an array of shape {shape}")
    return len(shape) - named


def slicing(shape: Shape, index: Sequence[Any]) -> tuple[View, View]:
    """For an index whose items are all basic."""
    items = list(index)
    unnamed = unnamed_axes(shape, items, sum(item is not None and item is not ... for item in items))
    gap = items.index(...) if ... in items else len(items)
    items[gap : gap + 1] = [slice(None)] * unnamed

    ranges: list[Range] = []
    new: list[int] = []
    for item in items:
        if item is None:
            new.append(1)
            continue
        length = shape[len(ranges)]
        if isinstance(item, slice):
            ranges.append(Range.of(item, length))
            new.append(ranges[-1].length)
        elif -length <= item < length:
            start = as_size(item + length if item < 0 else item)
            ranges.append(Range(start, start + 1))
        else:
            raise IndexError(f"index {item} is out of range for axis {len(ranges)}, of length {length}")
    return Slice(tuple(ranges)), Reshape(tuple(new))
