"""`x[mask]` inside `compile`, where its length is not known.

All of `x` is kept, with the mask beside it. That serves for whatever ends in a reduction, or in an assignment
under the same mask, as `loss[mask].mean()` and `y[mask] = np.exp(x[mask])` do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..errors import TracingError
from ..ir.dtypes import name_of
from ..ir.node import Array
from ..primitives.gather import Refusal
from ..primitives.reduction import identity
from . import ufuncs
from .indexing import axes_of
from .table import is_traced

NO_SHAPE = (
    "has a shape that depends on values, which compile cannot trace: keep every element, with "
    "np.where(mask, x, 0) or x.sum(where=mask), count with mask.sum(), or select outside the function"
)


def _reduction(name: Any) -> Callable[..., Any]:
    def reduce(self: Masked, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
        axes, mask = axes_of(axis, self.ndim), self._mask
        later = tuple(a + mask.ndim - 1 for a in axes if a)
        if 0 not in axes:
            return Masked(getattr(self._values, name)(later, keepdims=keepdims, **options), mask)
        needs_elements = name in ("max", "min") and "initial" not in options
        options |= {"initial": identity(name, name_of(self.dtype))} if needs_elements else {}
        y = getattr(self._values, name)(
            (*range(mask.ndim), *later), keepdims=True, where=self._where, **options
        )
        if needs_elements:
            is_empty = (~mask.any()).astype(np.int64).reshape((1,) * y.ndim)
            y = y.apply(Refusal(0, 1, f"x[mask].{name}() has no value: the mask selects nothing"), is_empty)
        y = y.reshape(y.node.shape[mask.ndim - 1 :])
        return y if keepdims else y.squeeze(axes).copy()

    return reduce


_REDUCTIONS = "sum", "prod", "mean", "var", "std", "max", "min", "any", "all"


class Masked(NDArrayOperatorsMixin):
    """The mask covers the first axes of the values, which count as one."""

    def __init__(self, values: Array, mask: Array) -> None:
        self._values, self._mask = values, mask

    @staticmethod
    def of(x: Array, mask: Array) -> Masked:
        """The other elements become 0, so that no NaN reaches their gradients."""
        masked = Masked(x, mask.copy())
        masked._values = np.where(masked._where, x, x.dtype.type(0))
        return masked

    @property
    def dtype(self) -> Any:
        return self._values.dtype

    @property
    def ndim(self) -> int:
        return int(self._values.ndim - self._mask.ndim + 1)

    @property
    def _where(self) -> Array:
        return self._mask.reshape(self._mask.node.shape + (1,) * (self.ndim - 1))

    def _operand(self, other: Any) -> Any:
        """As an array that broadcasts with the values."""
        if type(other) is Masked:
            if other._mask.node is not self._mask.node or other.ndim != self.ndim:
                raise TracingError(f"work on the selections of two masks {NO_SHAPE}")
            return other._values
        if np.ndim(other) >= self.ndim:
            raise TracingError(f"work on x[mask] and an array of as many axes {NO_SHAPE}")
        if not is_traced(other):
            return other
        like = np.result_type(other, self.dtype) if other.weak else other.dtype
        return np.where(self._where, other.astype(like), like.type(0))

    def replaced_in(self, x: Array, new: Masked) -> Array:
        """The array that it was selected from, after `x[mask] = new`."""
        return np.where(self._where, self._operand(new).astype(x.dtype), x).broadcast(x.node.shape).copy()

    def astype(self, dtype: Any) -> Masked:
        return Masked(self._values.astype(dtype), self._mask)

    def clip(self, min: Any = None, max: Any = None) -> Masked:
        return Masked(self._values.clip(self._operand(min), self._operand(max)), self._mask)

    sum, prod, mean, var, std, max, min, any, all = map(_reduction, _REDUCTIONS)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))
        if ufunc is np.matmul and inputs[0] is self and self.ndim > 1 and 0 < np.ndim(inputs[1]) <= 2:
            values = self._values @ inputs[1]
        elif method == "__call__" and not (ufunc.signature or options) and ufunc.nout == 1:
            values = ufunc(*map(self._operand, inputs))
        else:
            raise TracingError(f"numpy.{ufunc.__name__} of x[mask] {NO_SHAPE}")
        if out is None:
            return Masked.of(values, self._mask)
        if type(out) is not Masked:
            self.__array__()
        out._values[...] = Masked.of(ufuncs.fit_to_store(values, out.dtype), self._mask)._values
        return out

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        if function is np.where and len(args) == 3:
            return Masked(np.where(*map(self._operand, args)), self._mask)
        if function.__name__ in (*_REDUCTIONS, "clip") and args[0] is self:
            return getattr(self, function.__name__)(*args[1:], **options)
        if function is np.ndim:
            return self.ndim
        raise TracingError(f"numpy.{function.__name__} of x[mask] {NO_SHAPE}")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TracingError(f"x[mask] {NO_SHAPE}")

    __len__ = __getitem__ = __iter__ = __bool__ = __array__
    shape = size = property(__array__)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"`{name}` is not available on x[mask], which {NO_SHAPE}")
