"""Matrix products."""

import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from stridewise import ShapeError
from stridewise.frontend import Array, broadcast_shapes, is_float
from stridewise.onnx._limits import check_size
from stridewise.onnx._operators.table import Flag, operator
from stridewise.onnx._values import cut


@operator("MatMul")
def matmul(a: Array, b: Array) -> Array:
    if is_float(a.dtype):
        return a @ b
    # The GEMM kernels are for floats, which would round large integers.
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[-2]:
        raise ShapeError(f"cannot multiply {a.shape} by {b.shape}")
    terms = left[..., None] * right[..., None, :, :]
    check_size(terms.shape, terms.dtype, "the array of its terms")
    return terms.sum(-2, a.dtype).squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))


@operator("Gemm", widens=True)
def gemm(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Array:
    if b.ndim != 2:
        raise ShapeError("its second input must have two axes")
    y = matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta:
        np.broadcast_to(c, y.shape)  # Raises unless it is `c` alone that broadcasts.
        y = y + (c if beta == 1 else c * beta)
    return y.astype(a.dtype)


class _Labelled(NamedTuple):
    """An operand of Einsum, with a letter for each axis."""

    x: Array
    labels: str

    def summed(self, kept: str) -> "_Labelled":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        labels = "".join(label for label in self.labels if label in kept)
        return _Labelled(self.x.sum(axes, self.x.dtype), labels)

    def lengths(self, labels: str) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def broadcast(self, lengths: dict[str, int]) -> "_Labelled":
        shape = tuple(lengths.get(label, length) for label, length in zip(self.labels, self.x.shape))
        check_size(shape, self.x.dtype, "a broadcast input")
        return self._replace(x=np.broadcast_to(self.x, shape))

    def arranged(self, labels: str) -> Array:
        return self.x.transpose([self.labels.index(label) for label in labels])


def _labelled(x: Array, labels: str) -> _Labelled:
    """Takes the diagonal of the axes that share a letter."""
    for label in [label for label, count in Counter(labels).items() for _ in range(count - 1)]:
        first, last = labels.index(label), labels.rindex(label)
        if (length := x.shape[first]) != x.shape[last]:
            raise ShapeError(f"the axes called {label!r} have lengths {length} and {x.shape[last]}")
        others = [axis for axis in range(x.ndim) if axis not in (first, last)]
        flat = x.transpose([first, last, *others]).reshape(length**2, *(x.shape[axis] for axis in others))
        x, labels = cut(flat, 0, slice(None, None, length + 1)), label + "".join(labels[a] for a in others)
    return _Labelled(x, labels)


def _contracted(a: _Labelled, b: _Labelled, kept: str) -> _Labelled:
    a, b = a.summed(kept + b.labels), b.summed(kept + a.labels)
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = ("".join(label for label in shared if (label in kept) == keep) for keep in (True, False))
    rows, columns = ("".join(label for label in side.labels if label not in shared) for side in (a, b))
    if any(1 != m != n != 1 for m, n in zip(a.lengths(inner), b.lengths(inner))):
        raise ShapeError(f"the axes called {inner!r} have lengths {a.lengths(inner)} and {b.lengths(inner)}")
    lengths = broadcast_shapes(tuple(a.lengths(inner)), tuple(b.lengths(inner)))
    a, b = (side.broadcast(dict(zip(inner, lengths))) for side in (a, b))
    depth = math.prod(lengths)
    left = a.arranged(batch + rows + inner).reshape(*a.lengths(batch), math.prod(a.lengths(rows)), depth)
    right = b.arranged(batch + inner + columns)
    y = matmul(left, right.reshape(*b.lengths(batch), depth, math.prod(b.lengths(columns))))
    check_size(y.shape, y.dtype, "a product")
    y = y.reshape([*y.shape[:-2], *a.lengths(rows), *b.lengths(columns)])
    return _Labelled(y, batch + rows + columns)


@operator("Einsum", widens=True)
def einsum(*inputs: Array, equation: str) -> Array:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    is_formed = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*terms, result))
    spare = [x.ndim - len(term.replace("...", "")) for x, term in zip(inputs, terms)]
    fits = all(n == 0 or (n > 0 and "..." in term) for n, term in zip(spare, terms))
    if not (is_formed and fits and len(terms) == len(inputs)):
        raise ShapeError(f"its equation {equation!r} does not fit its inputs")
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    unnamed = "".join(chr(0x3B1 + axis) for axis in range(max(spare)))  # Greek letters stand for the dots.
    result = result.replace("...", unnamed)
    terms = [term.replace("...", unnamed[len(unnamed) - n :]) for n, term in zip(spare, terms)]
    if len(set(result)) < len(result) or not set(result) <= set("".join(terms)):
        raise ShapeError(f"the result in its equation {equation!r} repeats a letter or has a new one")
    product, *others = map(_labelled, inputs, terms)
    for position, other in enumerate(others, 2):
        product = _contracted(product, other, result + "".join(terms[position:]))
    return product.summed(result).arranged(result)
