"""What a traced array has of `numpy.ndarray`: its methods, its operators and NumPy's protocols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..errors import ShapeError
from ..ir.dtypes import check_dtype
from ..ir.layout import broadcast_shapes
from ..ir.node import Array
from ..primitives.elementwise import cast
from ..primitives.views import Broadcast
from . import dispatch, indexing, reductions, subscripts, ufuncs
from .table import sizes_of
from .unsupported import missing_attribute


def _method(function: Any) -> Callable[..., Array]:
    return lambda x, *args, **options: dispatch.call_function(x, function, (x, *args), options)


def _in_place(ufunc: np.ufunc) -> Callable[..., Array]:
    def method(x: Array, other: Any) -> Array:
        result = ufunc(x, other)
        if x.weak:
            return result
        result = ufuncs.fit_to_store(result, x.dtype)
        if x.is_number or result.node.shape != x.node.shape:  # Neither is changed in NumPy.
            return result
        x.overwrite(result)
        return x

    return method


class NumpyMethods(NDArrayOperatorsMixin):
    """The base of `Traced`, which is what `self` always is."""

    __slots__ = ()

    @property
    def itemsize(self: Array) -> int:
        return int(self.dtype.itemsize)

    @property
    def nbytes(self: Array) -> int:
        size: int = self.size
        return size * int(self.itemsize)

    @property
    def real(self: Array) -> Array:
        return self

    # Views and copies

    def __len__(self: Array) -> int:
        if not self.node.shape:
            raise TypeError("an array with no axes has no length")
        length: int = self.trace.shown(self.node.shape[:1])[0]
        return length

    def __iter__(self: Array) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    __getitem__, __setitem__ = subscripts.read, subscripts.write

    def reshape(self: Array, *shape: Any, order: str = "C") -> Array:
        lengths = shape[0] if len(shape) == 1 else shape
        if _is_column_major(order):
            return self.T.reshape(sizes_of(lengths)[::-1]).T
        return self.viewed(indexing.reshaping(self.node.shape, lengths))

    def ravel(self: Array, order: str = "C") -> Array:
        x = self.T if _is_column_major(order) else self
        flat = x.reshape(-1)
        return flat if x.is_number or x.alias.is_contiguous else flat.copy()

    def flatten(self: Array, order: str = "C") -> Array:
        return self.ravel(order).copy()

    def transpose(self: Array, *axes: Any) -> Array:
        return self.viewed(indexing.transposing(self.node.shape, axes[0] if len(axes) == 1 else axes or None))

    @property
    def T(self: Array) -> Array:
        return self.transpose()

    @property
    def mT(self: Array) -> Array:
        return self.swapaxes(-2, -1)

    def swapaxes(self: Array, axis1: int, axis2: int) -> Array:
        axes, (a, b) = list(range(self.ndim)), (indexing.one_axis(x, self.ndim) for x in (axis1, axis2))
        axes[a], axes[b] = b, a
        return self.transpose(axes)

    def squeeze(self: Array, axis: Any = None) -> Array:
        axes = indexing.axes_of(axis, self.ndim)
        if axis is not None and any(self.node.shape[a] != 1 for a in axes):
            raise ShapeError(f"cannot squeeze axis {axis} of {self.node.shape}: its length is not 1")
        return self.reshape([n for a, n in enumerate(self.node.shape) if n != 1 or a not in axes])

    def broadcast(self: Array, shape: Any) -> Array:
        """`numpy.broadcast_to`."""
        target = sizes_of(shape)
        if broadcast_shapes(self.node.shape, target) != target:
            raise ShapeError(f"cannot broadcast {self.node.shape} to {target}")
        return (self.copy() if self.is_number else self).as_array().viewed(Broadcast(target))

    def astype(self: Array, dtype: Any, copy: bool = True) -> Array:
        if self.dtype == dtype and dtype is not None and not self.weak:
            return self.copy("K") if copy else self
        dtype = check_dtype(np.dtype(dtype).newbyteorder("="), "astype's result")
        return self.with_node(cast(self.node, dtype))

    def __copy__(self: Array, memo: Any = None) -> Array:
        return self.copy("K")

    __deepcopy__ = __copy__

    # Those that are also NumPy's functions

    sum, prod, max, min, any, all = map(_method, (np.sum, np.prod, np.max, np.min, np.any, np.all))
    mean, var, std, argmax, argmin = map(_method, (np.mean, np.var, np.std, np.argmax, np.argmin))
    cumsum, cumprod, argsort, argpartition = map(
        _method, (np.cumsum, np.cumprod, np.argsort, np.argpartition)
    )
    take, repeat, diagonal = map(_method, (np.take, np.repeat, np.diagonal))
    clip, round, dot, nonzero = map(_method, (np.clip, np.round, np.dot, np.nonzero))
    searchsorted, conj, conjugate = _method(np.searchsorted), __copy__, __copy__
    moments = reductions.moments

    # Changes in place

    __iadd__, __isub__, __imul__, __ipow__ = map(_in_place, (np.add, np.subtract, np.multiply, np.power))
    __itruediv__, __ifloordiv__, __imod__ = map(_in_place, (np.divide, np.floor_divide, np.remainder))
    __iand__, __ior__, __ixor__ = map(_in_place, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    __ilshift__, __irshift__, __imatmul__ = map(_in_place, (np.left_shift, np.right_shift, np.matmul))

    def fill(self: Array, value: Any) -> None:
        self[...] = value

    def sort(self: Array, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        self.overwrite(np.sort(self, indexing.one_axis(axis, self.ndim)))

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return dispatch.call_ufunc(self, ufunc, method, inputs, options)

    def __array_function__(self, function: Callable[..., Any], _: Any, args: Any, options: Any) -> Any:
        return dispatch.call_function(self, function, args, options)

    def __getattr__(self, name: str) -> NoReturn:
        raise missing_attribute(name)

    # Plain values, which only a trace outside `compile` has

    def tolist(self: Array) -> Any:
        return self.trace.value(self.node).tolist()

    def item(self: Array, *index: Any) -> Any:
        return self.trace.value(self.node).item(*index)

    def __bool__(self: Array) -> bool:
        return bool(self.trace.value(self.node))

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)


def _is_column_major(order: str) -> bool:
    if order not in ("C", "F"):
        raise ValueError(f"order={order!r} depends on a layout, which a traced array lacks: use 'C' or 'F'")
    return order == "F"
