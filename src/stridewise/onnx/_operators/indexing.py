"""Operators that pick elements."""

import itertools
import math

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import (
    Array,
    arange,
    axes_of,
    checked_indices,
    constant,
    flat_indices,
    is_listed,
    sizes_in,
    take_along_axis,
)
from stridewise.onnx._limits import check_size
from stridewise.onnx._operators.table import Flag, Ints, Sizes, operator, single_axis
from stridewise.onnx._values import along, as_scalar, cut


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
    x = x[tuple(slice(None if a == axis else length) for a, length in enumerate(indices.shape))]
    return take_along_axis(x, indices, axis, "GatherElements' `indices`")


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
    places = flat_indices(list(np.moveaxis(indices, -1, 0)), indexed, what).reshape(math.prod(batch), -1, 1)
    y = take_along_axis(x.reshape([math.prod(axes) for axes in (batch, indexed, row)]), places, 1, what)
    return y.reshape(indices.shape[:-1] + row)


@operator("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: Flag = 1, time_axis: Flag = 0) -> Array:
    if x.ndim < 2 or batch_axis == time_axis or lengths.shape != (x.shape[batch_axis],):
        raise ShapeError("it takes an axis of time, another of sequences, and a length for each sequence")
    if not x.size:
        return x
    count, what = x.shape[time_axis], "ReverseSequence's `sequence_lens`"
    ends = along(checked_indices(lengths, count + 1, what, wraps=False), batch_axis, x.ndim)
    times = along(arange(count), time_axis, x.ndim)
    return take_along_axis(x, np.where(times < ends, ends - 1 - times, times), time_axis, what)


@operator("OneHot")
def one_hot(indices: Array, depth: Sizes, values: Array, *, axis: int = -1) -> Array:
    if depth.size != 1 or values.shape != (2,):
        raise ShapeError("it takes one depth and two values")
    (count,), axis = sizes_in(depth.astype(np.int64)), single_axis(axis, indices.ndim + 1)
    if count < 1:
        raise ValueError(f"its depth must be positive, not {count}")
    check_size((*indices.shape, count), values.dtype, "its result")
    given, classes = (
        np.expand_dims(indices.astype(np.int64), axis),
        along(arange(count), axis, indices.ndim + 1),
    )
    is_hot = (
        given == classes if indices.dtype.kind == "u" else (given == classes) | (given == classes - count)
    )
    return np.where(is_hot, values[1], values[0])


@operator("EyeLike")
def eye_like(x: Array, *, dtype: np.dtype | None = None, k: int = 0) -> Array:
    if x.ndim != 2:
        raise ShapeError("it takes two axes")
    return np.triu(np.tril(np.ones_like(x, dtype), k), k)


@operator("Trilu")
def triangle(x: Array, k: Array = None, *, upper: Flag = 1) -> Array:
    if x.ndim < 2:
        raise ShapeError("it takes at least two axes")
    return (np.triu if upper else np.tril)(x, 0 if k is None else as_scalar(k))
