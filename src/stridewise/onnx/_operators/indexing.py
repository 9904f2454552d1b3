"""Operators that pick elements."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import Array, arange, axes_of, constant, is_listed, sizes_in, take_along_axis
from stridewise.onnx._operators.table import Flag, Ints, operator, single_axis
from stridewise.onnx._values import as_scalar, cut


@operator("Slice")
def slice_axes(
    x: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Array:
    chosen = axes_of(list(range(len(starts))) if axes is None else axes, x.ndim)
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(chosen) == len(steps):
        raise ShapeError(f"its starts {starts}, ends {ends}, axes and steps must be equally many")
    for axis, start, end, step in zip(chosen, starts, ends, steps):
        # Going backwards from before the first element, ONNX starts at that element, and Python nowhere.
        x = cut(x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x


def _out_of_range(index: int, length: int) -> IndexError:
    return IndexError(f"index {index} is out of range for an axis of length {length}")


@operator("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = single_axis(axis, x.ndim)
    if is_listed(indices) and indices.size:
        given, length = sizes_in(indices), x.shape[axis]
        for index in (index for index in (min(given), max(given)) if not -length <= index < length):
            raise _out_of_range(index, length)
        positions = [index + length if index < 0 else index for index in given]
        step = positions[1] - positions[0] if len(positions) > 1 else 1
        if step > 0 and all(b - a == step for a, b in itertools.pairwise(positions)):  # They are a view.
            picked = cut(x, axis, slice(positions[0], positions[-1] + 1, step))
            return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return sw.take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = single_axis(axis, x.ndim)
    lengths = [length for a, length in enumerate(zip(x.shape, indices.shape)) if a != axis]
    if indices.ndim != x.ndim or any(have < wanted for have, wanted in lengths):
        raise ShapeError(f"its indices must have the data's axes, none of them longer but axis {axis}")
    if indices.size and not x.size:
        raise IndexError("it has indices into empty data")
    x = x[tuple(slice(None if a == axis else length) for a, length in enumerate(indices.shape))]
    return take_along_axis(x, indices, axis, "GatherElements' `indices`")


def flat_indices(indices: Array, lengths: Sequence[int], what: str) -> Array:
    """The row-major positions of the points whose coordinates lie along the last axis."""
    if len(lengths) == 1:
        return indices[..., 0]
    flat = 0
    for axis, length in enumerate(lengths):
        column = indices[..., axis]
        # Looking a coordinate up checks it against its own axis. What a wrong one gives is arbitrary.
        checked = take_along_axis(arange(length), column.reshape(column.size), 0, what)
        flat = flat * length + checked.reshape(column.shape)
    return np.clip(flat, 0, math.prod(lengths) - 1)


@operator("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    if not (0 <= batch_dims < indices.ndim and 0 < indices.shape[-1] <= x.ndim - batch_dims):
        raise ShapeError(f"its indices do not fit its data, with batch_dims={batch_dims}")
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ShapeError(f"its indices and data must agree in their first {batch_dims} axes")
    end, what = batch_dims + int(indices.shape[-1]), "GatherND's `indices`"
    batch, indexed, row = x.shape[:batch_dims], x.shape[batch_dims:end], x.shape[end:]
    if not indices.size:
        return np.broadcast_to(constant(0, x.dtype), indices.shape[:-1] + row)
    if 0 in indexed:
        raise IndexError("it has indices into empty data")
    places = flat_indices(indices, indexed, what).reshape(math.prod(batch), -1, 1)
    y = take_along_axis(x.reshape([math.prod(axes) for axes in (batch, indexed, row)]), places, 1, what)
    return y.reshape(indices.shape[:-1] + row)


@operator("Trilu")
def triangle(x: Array, k: Array = None, *, upper: Flag = 1) -> Array:
    if x.ndim < 2:
        raise ShapeError("it takes at least two axes")
    rows, columns = map(arange, x.shape[-2:])
    diagonals, edge = columns - rows[:, None], 0 if k is None else as_scalar(k)
    return np.where(diagonals >= edge if upper else diagonals <= edge, x, constant(0, x.dtype))
