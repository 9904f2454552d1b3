"""NumPy's functions on traced arrays. Each gets its first argument traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..errors import ShapeError, TracingError
from ..ir.dtypes import BOOL
from ..ir.layout import Range, broadcast_shapes
from ..ir.node import Array
from ..ir.symbolic import as_size
from ..primitives import views
from ..primitives.assemble import Assemble
from ..primitives.elementwise import cast, elementwise
from . import indexing, ufuncs


def _where(condition: Array, chosen: Any = None, other: Any = None) -> Array:
    if chosen is None or other is None:
        raise TracingError(
            "numpy.where needs all three arguments on traced arrays: a shape cannot depend on values"
        )
    operands, types = condition.trace.operands([chosen, other])
    nodes = (condition.trace.node(operand, ufuncs.common_dtype(types)) for operand in operands)
    return condition.with_node(elementwise("where", cast(condition.node, BOOL), *nodes))


def _flip(x: Array, axis: Any = None) -> Array:
    axes = indexing.axes_of(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if a in axes else 1) for a in range(x.ndim))]


def _expand_dims(x: Array, axis: Any) -> Array:
    ndim, lengths = x.ndim + np.size(axis), iter(x.node.shape)
    axes = indexing.axes_of(axis, ndim)
    return x.reshape([1 if a in axes else next(lengths) for a in range(ndim)])


def _broadcast_to(x: Array, shape: Any) -> Array:
    target = tuple(map(as_size, shape if np.iterable(shape) else (shape,)))
    if broadcast_shapes(x.node.shape, target) != target:
        raise ShapeError(f"cannot broadcast {x.node.shape} to {target}")
    return x.view(views.broadcast(x.node, target))


def _concatenate(arrays: Sequence[Array], axis: int | None = 0) -> Array:
    if axis is None:
        arrays, axis = [x.ravel() for x in arrays], 0
    first, (axis,) = arrays[0], indexing.axes_of(axis, arrays[0].ndim)
    before, after = first.node.shape[:axis], first.node.shape[axis + 1 :]
    for x in arrays:
        if x.ndim != first.ndim or (x.node.shape[:axis], x.node.shape[axis + 1 :]) != (before, after):
            raise ShapeError(
                f"cannot join {first.node.shape} and {x.node.shape} along axis {axis}: the others must match"
            )
    dtype = ufuncs.common_dtype([x.dtype for x in arrays])
    parts = [x.astype(dtype) for x in arrays if x.node.shape[axis]] or [first.astype(dtype)]
    edges = [0, *accumulate(x.node.shape[axis] for x in parts)]
    boxes = tuple((*map(Range, before), Range(*span), *map(Range, after)) for span in pairwise(edges))
    order = max(parts, key=lambda x: x.node.size).node.order
    assembly = Assemble((*before, edges[-1], *after), boxes, order)
    return parts[0].apply(assembly, *parts[1:]) if len(parts) > 1 else parts[0].copy()


def _split(x: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    (axis,) = indexing.axes_of(axis, x.ndim)
    length, edges = x.node.shape[axis], indices_or_sections
    if not np.iterable(edges):
        if (sections := int(edges)) < 1 or length % sections:
            raise ShapeError(f"cannot split an axis of length {length} into {sections} equal parts")
        edges = [length // sections * part for part in range(1, sections)]
    return [x[(slice(None),) * axis + (slice(*span),)] for span in pairwise([0, *edges, None])]


def _diff(x: Array, n: int = 1, axis: int = -1) -> Array:
    if n < 0:
        raise ValueError(f"diff's order must be at least 0, not {n}")
    (axis,) = indexing.axes_of(axis, x.ndim)
    before, difference = (slice(None),) * axis, np.not_equal if x.dtype == BOOL else np.subtract
    for _ in range(n):
        x = difference(x[*before, 1:], x[*before, :-1])
    return x


def _method(name: str) -> Callable[..., Any]:
    return lambda x, *args, **options: getattr(x, name)(*args, **options)


_REDUCTIONS = ("sum", "mean", "var", "std", "max", "min", "prod", "argmax", "argmin")

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): _method(name) for name in (*_REDUCTIONS, "ravel", "squeeze", "swapaxes")},
    np.amax: _method("max"),
    np.amin: _method("min"),
    np.reshape: lambda x, shape: x.reshape(shape),
    np.transpose: lambda x, axes=None: x.transpose(axes),
    np.clip: lambda x, a_min=None, a_max=None, **bounds: x.clip(**{"min": a_min, "max": a_max, **bounds}),
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: lambda x: x.size,
    np.where: _where,
    np.flip: _flip,
    np.expand_dims: _expand_dims,
    np.broadcast_to: _broadcast_to,
    np.concatenate: _concatenate,
    np.stack: lambda arrays, axis=0: _concatenate([_expand_dims(x, axis) for x in arrays], axis),
    np.split: _split,
    np.diff: _diff,
}
