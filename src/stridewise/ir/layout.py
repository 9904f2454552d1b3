"""Arithmetic on shapes and strides.

Strides count elements. An *order* lists an array's axes from the outermost in memory to the innermost.
The stride of an axis of length 1 never moves an address, but it is kept because it tells the order:
a channels-last image with one channel should give a channels-last result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

Shape = tuple[int, ...]
Strides = tuple[int, ...]
Order = tuple[int, ...]

_remembered = functools.lru_cache(maxsize=1024)  # A network asks the same few questions thousands of times.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


@_remembered
def dense_strides(shape: Shape, order: Order | None = None) -> Strides:
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


@_remembered
def order_of(shape: Shape, strides: Strides) -> Order:
    """A broadcast axis keeps its place."""
    moving = [axis for axis, stride in enumerate(strides) if stride]
    ranked = iter(sorted(moving, key=lambda axis: (-abs(strides[axis]), shape[axis] == 1)))
    return tuple(next(ranked) if stride else axis for axis, stride in enumerate(strides))


@_remembered
def broadcast_shapes(*shapes: Shape) -> Shape:
    return np.broadcast_shapes(*shapes)


def same_addresses(shape: Shape, a: Strides, b: Strides) -> bool:
    return all(length == 1 or x == y for length, x, y in zip(shape, a, b))


@_remembered
def broadcast_strides(shape: Shape, strides: Strides, target: Shape) -> Strides:
    added = len(target) - len(shape)
    return (0,) * added + tuple(s if n == m else 0 for n, s, m in zip(shape, strides, target[added:]))


def merge_axes(shape: Shape, axes: Iterable[int], arrays: Sequence[Strides]) -> list[tuple[int, ...]]:
    """Gathers `axes`, in the order given, into runs that every array can walk with one stride.

    Axes of length 1 are dropped. A run's stride is that of its last axis.
    """
    runs: list[tuple[int, ...]] = []
    for axis in axes:
        if shape[axis] == 1:
            continue
        if runs and all(strides[runs[-1][-1]] == strides[axis] * shape[axis] for strides in arrays):
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return runs


@_remembered
def reshape_strides(shape: Shape, strides: Strides, target: Shape) -> Strides | None:
    """The strides that show the same memory with the target shape, if there are any."""
    if 0 in shape:
        return dense_strides(target)
    runs = merge_axes(shape, range(len(shape)), [strides])
    result, left, step = [], 1, 1
    for length in reversed(target):
        if left == 1 and length > 1:
            run = runs.pop()
            left, step = math.prod(shape[axis] for axis in run), strides[run[-1]]
        if left % length:
            return None
        result.append(step)
        left, step = left // length, step * length
    return tuple(reversed(result))
