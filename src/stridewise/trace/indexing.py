"""NumPy's ways to name axes, shapes and slices, checked and turned into views."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..errors import ShapeError, TracingError
from ..ir.layout import Range
from ..ir.node import Node
from ..ir.symbolic import SymInt, as_size, specialised
from ..primitives import views


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """One axis, several, or all of them for None, counted from the front."""
    if axis is None:
        return tuple(range(ndim))
    given = specialised(tuple(axis) if isinstance(axis, (tuple, list)) else (axis,))
    if not all(isinstance(a, (int, np.integer)) for a in given):
        raise TypeError(f"axis must be an integer or a tuple of integers, not {axis!r}")
    for a in given:
        if not -ndim <= a < ndim:
            raise np.exceptions.AxisError(a, ndim)
    axes = tuple(int(a) % ndim for a in given)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"axis={axis} names an axis twice")
    return axes


def reshaped(x: Node, lengths: Any) -> Node:
    given = tuple(map(as_size, lengths if np.iterable(lengths) else (lengths,)))
    known = math.prod(n for n in given if n != -1)
    shape = given
    if given.count(-1) == 1 and known:
        shape = tuple(x.size // known if n == -1 else n for n in given)
    if math.prod(shape) != x.size or any(n < 0 for n in shape):
        raise ShapeError(f"cannot reshape {x.shape}, which has {x.size} elements, to {given}")
    return views.reshape(x, shape)


def transposed(x: Node, axes: Any) -> Node:
    order = axes_of(axes, x.ndim) if axes is not None else tuple(reversed(range(x.ndim)))
    if len(order) != x.ndim:
        raise ShapeError(f"transpose needs each of the {x.ndim} axes of {x.shape} once, not {axes}")
    return views.transpose(x, order)


def indexed(x: Node, index: Any) -> Node:
    items = list(index) if isinstance(index, tuple) else [index]
    for item in items:
        basic = item is None or item is ... or isinstance(item, (slice, int, np.integer, SymInt))
        if not basic or isinstance(item, bool):
            raise TracingError(
                f"a traced array takes integers, slices, None and ... as indices, not {type(item).__name__}"
            )
    unnamed = x.ndim - sum(item is not None and item is not ... for item in items)
    if unnamed < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for an array of shape {x.shape}")
    gap = items.index(...) if ... in items else len(items)
    items[gap : gap + 1] = [slice(None)] * unnamed

    ranges: list[Range] = []
    shape: list[int] = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        length = x.shape[len(ranges)]
        if isinstance(item, slice):
            ranges.append(Range.of(item, length))
            shape.append(ranges[-1].length)
        elif -length <= item < length:
            start = as_size(item + length if item < 0 else item)
            ranges.append(Range(start, start + 1))
        else:
            raise IndexError(f"index {item} is out of range for axis {len(ranges)}, of length {length}")
    return views.reshape(views.cut(x, dict(enumerate(ranges))), shape)
