"""Rules for views, copies and conversions. The passes choose the layouts, so most of them cost nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.frontend import Array, Traced, axes_of, take_along_axis
from stridewise.torch._examples import DeclinedError
from stridewise.torch._rules import translates

_ARRAYS = Traced, list, tuple  # In an index.


def _listed(numbers: tuple[Any, ...]) -> tuple[int, ...]:
    """PyTorch takes `f(1, 2)` and `f((1, 2))` alike."""
    return tuple(numbers[0]) if len(numbers) == 1 and isinstance(numbers[0], Sequence) else numbers


@translates("contiguous", "clone", promotes="none")
def _same(input: Array, *, memory_format: Any = None) -> Array:
    return input


@translates("to", "type_as", "float", "double", "half", "bfloat16", promotes="all")
def _converted(input: Array, *how: Any, **options: Any) -> Array:
    """Every rule's result is given the type that PyTorch's has."""
    return input


@translates("detach", promotes="none")
def _detach(input: Array) -> Array:
    return input.detach()


@translates("reshape", "view", promotes="none")
def _reshape(input: Array, *shape: Any) -> Array:
    return input.reshape(_listed(shape))


@translates("view_as", "reshape_as", promotes="none")
def _reshape_as(input: Array, other: Array) -> Array:
    return input.reshape(other.shape)


@translates("flatten", promotes="none")
def _flatten(input: Array, start_dim: int = 0, end_dim: int = -1) -> Array:
    (first,), (last,) = axes_of(start_dim, input.ndim), axes_of(end_dim, input.ndim)
    merged = math.prod(input.shape[first : last + 1])
    return input.reshape(*input.shape[:first], merged, *input.shape[last + 1 :])


@translates("unflatten", promotes="none")
def _unflatten(input: Array, dim: int, sizes: Sequence[int]) -> Array:
    (axis,) = axes_of(dim, input.ndim)
    return input.reshape((*input.shape[:axis], *sizes, *input.shape[axis + 1 :]))


@translates("unsqueeze", promotes="none")
def _unsqueeze(input: Array, dim: int) -> Array:
    return np.expand_dims(input, dim)


@translates("squeeze", promotes="none")
def _squeeze(input: Array, dim: Any = None) -> Array:
    return input.squeeze([axis for axis in axes_of(dim, input.ndim) if input.shape[axis] == 1])


@translates("permute", promotes="none")
def _permute(input: Array, *dims: Any) -> Array:
    return input.transpose(_listed(dims))


@translates("transpose", promotes="none")
def _transpose(input: Array, dim0: int, dim1: int) -> Array:
    return input.swapaxes(dim0, dim1)


@translates("t", promotes="none")
def _t(input: Array) -> Array:
    return input.T


@translates("expand", promotes="none")
def _expand(input: Array, *size: Any) -> Array:
    lengths = _listed(size)
    shape = [input.shape[axis] if n == -1 else n for axis, n in enumerate(lengths, -len(lengths))]
    return np.broadcast_to(input, shape)


@translates("expand_as", promotes="none")
def _expand_as(input: Array, other: Array) -> Array:
    return np.broadcast_to(input, other.shape)


@translates("flip", promotes="none")
def _flip(input: Array, *axes: Any, dims: Any = None) -> Array:
    return np.flip(input, _listed(axes or (dims,)))


@translates("getitem", promotes="none")
def _getitem(input: Any, index: Any) -> Array:
    """Unlike NumPy, PyTorch applies the integers in an index before its tensors."""
    items = index if isinstance(index, tuple) else (index,)
    arrays = [item for item in items if isinstance(item, _ARRAYS)]
    if not arrays:
        return input[index]
    if not all(map(_holds_positions, arrays)):
        raise DeclinedError("its index is a mask, a nested list or a tensor with no axes")
    view = input[tuple(slice(None) if isinstance(item, _ARRAYS) else item for item in items)]
    rest = (slice(None) if item is None or isinstance(item, slice) else item for item in items)
    return view[tuple(item for item in rest if item is ... or isinstance(item, (slice, *_ARRAYS)))]


def _holds_positions(item: Any) -> bool:
    if isinstance(item, Traced):
        return bool(item.ndim) and item.dtype.kind == "i"
    return all(type(number) is int for number in item)


@translates("cat", "concat", promotes="all")
def _cat(tensors: Sequence[Array], dim: int = 0) -> Array:
    return np.concatenate(list(tensors), dim)


@translates("stack", promotes="all")
def _stack(tensors: Sequence[Array], dim: int = 0) -> Array:
    return np.stack(list(tensors), dim)


@translates("split", promotes="none")
def _split(input: Array, split_size: Any, dim: int = 0) -> list[Array]:
    if isinstance(split_size, Sequence):
        return list(np.split(input, list(itertools.accumulate(split_size[:-1])), dim))
    parts = -(-input.shape[dim] // split_size)
    return list(np.split(input, [split_size * part for part in range(1, parts)], dim))


@translates("chunk", promotes="none")
def _chunk(input: Array, chunks: int, dim: int = 0) -> list[Array]:
    return _split(input, math.ceil(input.shape[dim] / chunks), dim)


@translates("unbind", promotes="none")
def _unbind(input: Array, dim: int = 0) -> list[Array]:
    return [part.squeeze(dim) for part in _split(input, 1, dim)]


@translates("index_select", promotes="none")
def _index_select(input: Array, dim: int, index: Array) -> Array:
    (axis,) = axes_of(dim, input.ndim)
    indices = index.reshape([index.size if a == axis else 1 for a in range(input.ndim)])
    return take_along_axis(input, indices, axis, "index_select's `index`", wraps=False)


@translates("gather", promotes="none")
def _gather(input: Array, dim: int, index: Array) -> Array:
    (axis,) = axes_of(dim, input.ndim)
    if index.ndim != input.ndim:
        raise DeclinedError("its index has other axes than its input")
    x = input[tuple(slice(None if a == axis else length) for a, length in enumerate(index.shape))]
    return take_along_axis(x, index, axis, "gather's `index`", wraps=False)


@translates("take_along_dim", promotes="none")
def _take_along_dim(input: Array, indices: Array, dim: int | None = None) -> Array:
    return np.take_along_axis(input, indices.ravel() if dim is None else indices, dim)


@translates("movedim", "moveaxis", promotes="none")
def _movedim(input: Array, source: Any, destination: Any) -> Array:
    return np.moveaxis(input, source, destination)


@translates("roll", promotes="none")
def _roll(input: Array, shifts: Any, dims: Any = None) -> Array:
    return np.roll(input, shifts, None if dims in ((), []) else dims)


@translates("tile", "repeat", promotes="none")
def _tile(input: Array, *counts: Any, dims: Any = None) -> Array:
    return np.tile(input, _listed(counts or (dims,)))


@translates("repeat_interleave", promotes="none")
def _repeat_interleave(
    input: Array, repeats: int, dim: int | None = None, *, output_size: Any = None
) -> Array:
    if isinstance(repeats, Traced):
        raise DeclinedError("its counts are in a tensor")
    return np.repeat(input, repeats, dim)


@translates("tril", promotes="none")
def _tril(input: Array, diagonal: int = 0) -> Array:
    return np.tril(input, diagonal)


@translates("triu", promotes="none")
def _triu(input: Array, diagonal: int = 0) -> Array:
    return np.triu(input, diagonal)


@translates("diagonal", promotes="none")
def _diagonal(input: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return input.diagonal(offset, dim1, dim2)


@translates("diag", promotes="none")
def _diag(input: Array, diagonal: int = 0) -> Array:
    return np.diag(input, diagonal)


@translates("trace", promotes="none")
def _trace(input: Array) -> Array:
    return np.trace(input)
