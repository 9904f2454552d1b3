"""NumPy's products. Each is a matrix product, or else a broadcast product and a sum."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShapeError
from ..ir.dtypes import compute_dtype
from ..ir.node import Array
from . import ufuncs
from .indexing import axes_of, one_axis
from .table import implements, sizes_of, traced


@implements(np.tensordot, np.linalg.tensordot, arrays=2)
def tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    pair = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    inner_a, inner_b = (axes_of(sizes_of(named), x.ndim) for named, x in zip(pair, (a, b), strict=True))
    lengths = [a.shape[axis] for axis in inner_a]
    if lengths != [b.shape[axis] for axis in inner_b]:
        raise ShapeError(f"cannot sum axes {inner_a} of {a.shape} against axes {inner_b} of {b.shape}")
    left: Array = np.moveaxis(a, inner_a, range(-len(lengths), 0))
    right: Array = np.moveaxis(b, inner_b, range(len(lengths)))
    rows, columns, depth = (
        left.shape[: a.ndim - len(lengths)],
        right.shape[len(lengths) :],
        math.prod(lengths),
    )
    if not lengths:
        return a.reshape(rows + (1,) * b.ndim) * b
    y = left.reshape(math.prod(rows), depth) @ right.reshape(depth, math.prod(columns))
    return y.reshape(rows + columns).copy()


@implements(np.dot, arrays=2)
def dot(a: Array, b: Array) -> Array:
    if not (a.ndim and b.ndim):
        return a * b
    if a.ndim == b.ndim == 1:
        return vecdot(a, b)
    return a @ b if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner, arrays=2)
def inner(a: Array, b: Array) -> Array:
    return dot(a, b if b.ndim < 2 else b.mT)


@implements(np.linalg.vecdot, arrays=2)
def vecdot(x1: Array, x2: Array, *, axis: int = -1) -> Array:
    a, b = (np.moveaxis(x, axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"cannot multiply vectors of lengths {a.shape[-1]} and {b.shape[-1]}")
    return einsum("...i,...i", a, b)


implements(np.vdot, arrays=2)(lambda a, b: vecdot(a.ravel(), b.ravel()))
implements(np.outer, np.linalg.outer, arrays=2)(lambda a, b: a.reshape(a.size, 1) * b.ravel())
implements(np.linalg.matmul, arrays=2)(lambda x1, x2: x1 @ x2)
implements(np.linalg.multi_dot, arrays=0)(lambda arrays: functools.reduce(dot, traced(*arrays)))


@implements(np.kron, arrays=2)
def kron(a: Array, b: Array) -> Array:
    ndim = max(a.ndim, b.ndim)
    a, b = (x.reshape((1,) * (ndim - x.ndim) + x.shape) for x in (a, b))
    y = np.expand_dims(a, tuple(range(1, 2 * ndim, 2))) * np.expand_dims(b, tuple(range(0, 2 * ndim, 2)))
    return y.reshape([m * n for m, n in zip(a.shape, b.shape)])


@implements(np.cross, np.linalg.cross, arrays=2)
def cross(a: Array, b: Array, *, axis: int = -1) -> Array:
    if any(x.shape[one_axis(axis, x.ndim)] != 3 for x in (a, b)):
        raise ShapeError(f"cross takes vectors of 3 along axis {axis}, not shapes {a.shape} and {b.shape}")
    u, v = (list(np.moveaxis(x, axis, 0)) for x in (a, b))
    return np.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axis)


class _Labelled(NamedTuple):
    """An operand of `einsum`, with a letter for each axis."""

    x: Array
    labels: str

    def summed(self, kept: str) -> _Labelled:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        labels = "".join(label for label in self.labels if label in kept)
        return _Labelled(self.x.sum(axes, self.x.dtype), labels) if axes else self

    def lengths(self, labels: str) -> list[int]:
        """1 for a letter that it lacks."""
        return [self.x.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels]

    def arranged(self, labels: str) -> Array:
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return self.x.transpose(order).reshape(self.lengths(labels))


def _labelled(x: Array, labels: str) -> _Labelled:
    """Takes the diagonal of the axes that share a letter."""
    while label := next((label for label in labels if labels.count(label) > 1), None):
        first, last = labels.index(label), labels.rindex(label)
        if x.shape[first] != x.shape[last]:
            raise ShapeError(f"the axes called {label!r} have lengths {x.shape[first]} and {x.shape[last]}")
        x = x.diagonal(0, first, last)
        labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + label
    return _Labelled(x, labels)


def _contracted(a: _Labelled, b: _Labelled, kept: str) -> _Labelled:
    shared = "".join(label for label in a.labels if label in b.labels)
    for label, m, n in zip(shared, a.lengths(shared), b.lengths(shared)):
        if 1 != m != n != 1:
            raise ShapeError(f"the axes called {label!r} have lengths {m} and {n}")
    # An axis that only one side really has is summed there.
    common = "".join(label for label, m, n in zip(shared, a.lengths(shared), b.lengths(shared)) if m == n)
    a, b = a.summed(kept + common), b.summed(kept + common)
    batch = "".join(label for label in shared if label in kept)
    inner = "".join(label for label in common if label not in kept)
    rows, columns = ("".join(label for label in side.labels if label not in shared) for side in (a, b))
    if not (inner and rows + columns):
        labels = a.labels + columns
        return _Labelled(a.arranged(labels) * b.arranged(labels), labels).summed(kept)
    m, depth, n = map(math.prod, (a.lengths(rows), a.lengths(inner), b.lengths(columns)))
    left = a.arranged(batch + rows + inner).reshape(*a.lengths(batch), m, depth)
    y = left @ b.arranged(batch + inner + columns).reshape(*b.lengths(batch), depth, n)
    return _Labelled(
        y.reshape([*y.shape[:-2], *a.lengths(rows), *b.lengths(columns)]), batch + rows + columns
    )


def _spelled(operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """From the form in which a list of numbers follows each array."""
    letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
    arrays = operands[:-1:2]
    lists = [*operands[1::2], *operands[2 * len(arrays) :]]
    terms = ["".join("..." if n is ... else letters[n] for n in numbers) for numbers in lists]
    return "->".join([",".join(terms[: len(arrays)]), *terms[len(arrays) :]]), arrays


def _terms(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result. Greek ones stand for the dots."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    is_formed = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*terms, result))
    spare = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms)]
    fits = all(n == 0 or (n > 0 and "..." in term) for n, term in zip(spare, terms))
    if not (is_formed and fits and len(terms) == len(ranks)):
        raise ShapeError(f"the equation {equation!r} does not fit its inputs, which have {list(ranks)} axes")
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    unnamed = "".join(chr(0x3B1 + axis) for axis in range(max(spare)))
    result = result.replace("...", unnamed)
    terms = [term.replace("...", unnamed[len(unnamed) - n :]) for n, term in zip(spare, terms)]
    if len(set(result)) < len(result) or not set(result) <= set("".join(terms)):
        raise ShapeError(f"the result in the equation {equation!r} repeats a letter or has a new one")
    return terms, result


@implements(np.einsum, arrays=0)
def einsum(*operands: Any, optimize: Any = False, dtype: Any = None) -> Array:
    """From the left, each time with the operand that leaves the fewest axes. No size affects that order."""
    equation, given = (operands[0], operands[1:]) if isinstance(operands[0], str) else _spelled(operands)
    arrays = traced(*given)
    dtype = ufuncs.common_dtype([x.dtype for x in arrays]) if dtype is None else np.dtype(dtype)
    terms, result = _terms(equation, [x.ndim for x in arrays])
    product, *others = (_labelled(x.astype(compute_dtype(dtype)), term) for x, term in zip(arrays, terms))
    while others:
        needed = [result + "".join(x.labels for x in others if x is not other) for other in others]
        ranks = [len(set(product.labels + other.labels) & set(kept)) for other, kept in zip(others, needed)]
        chosen = ranks.index(min(ranks))
        product = _contracted(product, others.pop(chosen), needed[chosen])
    return product.summed(result).arranged(result).astype(dtype)
