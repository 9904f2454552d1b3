"""Arithmetic on shapes and strides.

Strides count elements. An *order* lists an array's axes from the outermost in memory to the innermost.
The stride of an axis of length 1 never moves an address, but it is kept because it tells the order:
a channels-last image with one channel should give a channels-last result.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import ShapeError
from .symbolic import as_size, is_static

Shape = tuple[int, ...]
Strides = tuple[int, ...]
Order = tuple[int, ...]

_remembered = functools.lru_cache(maxsize=1024)  # A network asks the same few questions thousands of times.


def ceil_div(a: int, b: int) -> int:
    """The first form is an instruction shorter, and in the second a symbol that divides `a` cancels."""
    return (a + (b - 1)) // b if type(b) is int and b > 0 else -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


@dataclass(unsafe_hash=True)
class Range:
    """Python's `range`, for bounds that may be symbols."""

    step: int  # It is compared first, which spares ranges with different steps a guard.
    start: int
    stop: int

    def __init__(self, start: int, stop: int | None = None, step: int = 1) -> None:
        self.start, stop = (0, start) if stop is None else (start, stop)
        self.length = max(-((self.start - stop) // step), 0)
        self.step = int(step) if self.length > 1 else 1
        self.stop = self.start + self.length * self.step

    @staticmethod
    def of(part: slice, length: int) -> Range:
        """`range(length)[part]`"""
        step = 1 if part.step is None else operator.index(part.step)
        if not step:
            raise ValueError("slice step cannot be zero")
        first, last = (0, length) if step > 0 else (-1, length - 1)

        def edge(index: Any, otherwise: int) -> int:
            if index is None:
                return otherwise
            number = as_size(index)
            return max(number + length, first) if number < 0 else min(number, last)

        start, stop = (first, last) if step > 0 else (last, first)
        return Range(edge(part.start, start), edge(part.stop, stop), step)

    @property
    def last(self) -> int:
        return self.stop - self.step

    def reversed(self) -> Range:
        return Range(self.last, self.start - self.step, -self.step)


def is_short_vector(shape: Shape, length: int) -> bool:
    """Whether it is under that length, and has at most one axis longer than 1.

    Passes ask this and not whether an array is small, which for each layer would change at another size.
    """
    return sum(n > 1 for n in shape) <= 1 and math.prod(shape) < length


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
    """NumPy's own function would specialise symbols."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, -len(shape)):
            if length < 0 or (length != 1 != result[axis] and length != result[axis]):
                raise ShapeError(f"cannot broadcast shapes {' and '.join(map(str, shapes))}")
            if result[axis] == 1 or (length != 1 and is_static(length)):
                result[axis] = length
    return tuple(result)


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


def merge_inner_axes(shape: Shape, axes: Sequence[int], arrays: Sequence[Strides]) -> list[tuple[int, ...]]:
    """`merge_axes`, for a kernel whose results are the same either way. It may leave the first axis apart.

    Every second row of an image merges with the batch only at even heights, which is not worth a guard.
    """
    if len(inner := merge_axes(shape, axes[1:], arrays)) > 1:
        second = inner[0][0]
        if not is_static([strides[axes[0]] - strides[second] * shape[second] for strides in arrays]):
            return merge_axes(shape, axes[:1], arrays) + inner
    return merge_axes(shape, axes, arrays)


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
