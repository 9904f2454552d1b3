"""The traced array: it follows NumPy, and builds nodes where NumPy would compute."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..errors import ShapeError, TracingError
from ..ir.dtypes import BOOL, FLOAT64, DType, check_dtype, compute_dtype, is_float
from ..ir.layout import Shape
from ..ir.node import Argument, Node, Spec, apply, scalar
from ..primitives import views
from ..primitives.elementwise import cast, elementwise
from ..primitives.reduction import Kind, Reduce
from . import indexing, ufuncs
from .capture import Captures


class Trace:
    """One run of a function on traced arrays."""

    def __init__(self, captures: Captures) -> None:
        self.captures = captures
        self.is_open = True

    def array(self, value: Any, what: str = "an operand") -> Traced:
        """`value` as an array of this trace. One that is not traced becomes a constant."""
        if not isinstance(value, Traced):
            return Traced(self, self.captures.node(value, what))
        if value.trace is not self or not self.is_open:
            raise TracingError(
                f"{what} was traced by another call of a compiled function: pass it as an argument or "
                "return it, rather than keep it in a variable outside the function"
            )
        return value

    def node(self, value: Any, dtype: DType) -> Node:
        """An array or a number, converted."""
        is_number = type(value) in (int, float)
        return scalar(value, dtype) if is_number else cast(self.array(value).node, dtype)

    def operands(self, values: Sequence[Any]) -> tuple[list[Any], list[ufuncs.Promotable]]:
        """The values as traced arrays or Python numbers, and what each brings to type promotion."""
        operands = [value if type(value) in (int, float) else self.array(value) for value in values]
        types = [(float if x.weak else x.dtype) if isinstance(x, Traced) else type(x) for x in operands]
        return operands, types


class Traced(NDArrayOperatorsMixin):
    """A `weak` one stands for a Python float, which takes the type of the array that it meets."""

    __slots__ = ("node", "trace", "weak")

    def __init__(self, trace: Trace, node: Node, weak: bool = False) -> None:
        self.trace, self.node, self.weak = trace, node, weak

    def with_node(self, node: Node) -> Traced:
        return Traced(self.trace, node)

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return self.node.ndim

    @property
    def size(self) -> int:
        return self.node.size

    def __repr__(self) -> str:
        return f"Traced({self.dtype}, shape={self.shape})"

    # Views

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Traced:
        return self.with_node(indexing.indexed(self.node, index))

    def reshape(self, *shape: Any) -> Traced:
        return self.with_node(indexing.reshaped(self.node, shape[0] if len(shape) == 1 else shape))

    def ravel(self) -> Traced:
        return self.reshape(-1)

    flatten = ravel

    def transpose(self, *axes: Any) -> Traced:
        return self.with_node(indexing.transposed(self.node, axes[0] if len(axes) == 1 else axes or None))

    @property
    def T(self) -> Traced:
        return self.transpose()

    def squeeze(self, axis: Any = None) -> Traced:
        axes = indexing.axes_of(axis, self.ndim)
        if axis is not None and any(self.shape[a] != 1 for a in axes):
            raise ShapeError(f"cannot squeeze axis {axis} of {self.shape}: its length is not 1")
        return self.reshape([n for a, n in enumerate(self.shape) if n != 1 or a not in axes])

    def astype(self, dtype: Any, copy: bool = True) -> Traced:
        if dtype is self.dtype and not self.weak:
            return self
        return self.with_node(
            cast(self.node, check_dtype(np.dtype(dtype).newbyteorder("="), "astype's result"))
        )

    def copy(self) -> Traced:
        return self

    # Reductions

    def _reduce(self, kind: Kind, axis: Any) -> Traced:
        axes = indexing.axes_of(axis, self.ndim)
        if kind != "sum" and any(self.shape[a] == 0 for a in axes):
            raise ShapeError(f"{kind} has no value over an empty axis: the shape is {self.shape}")
        wide = cast(self.node, compute_dtype(self.dtype))
        axes = tuple(sorted(a for a in axes if self.shape[a] != 1))
        return self.with_node(apply(Reduce(kind, axes), wide) if axes else wide)

    def _finish(self, dtype: Any, axis: Any, keepdims: bool) -> Traced:
        return (
            self.astype(dtype)
            if keepdims
            else self.astype(dtype).squeeze(axis=indexing.axes_of(axis, self.ndim))
        )

    def _count(self, axis: Any) -> int:
        return math.prod(self.shape[a] for a in indexing.axes_of(axis, self.ndim))

    def _float_dtype(self, dtype: Any) -> DType:
        return np.dtype(dtype) if dtype is not None else self.dtype if is_float(self.dtype) else FLOAT64

    def sum(self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
        if dtype is None:
            dtype = self.dtype if is_float(self.dtype) else np.uint64 if self.dtype.kind == "u" else np.int64
        return self.astype(dtype)._reduce("sum", axis)._finish(dtype, axis, keepdims)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> Traced:
        return self._reduce("max", axis)._finish(self.dtype, axis, keepdims)

    def min(self, axis: Any = None, *, keepdims: bool = False) -> Traced:
        return self._reduce("min", axis)._finish(self.dtype, axis, keepdims)

    def mean(self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
        dtype = self._float_dtype(dtype)
        mean: Traced = self.astype(compute_dtype(dtype))._reduce("sum", axis) / self._count(axis)
        return mean._finish(dtype, axis, keepdims)

    def var(self, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Traced:
        dtype = self._float_dtype(dtype)
        x = self.astype(compute_dtype(dtype))
        deviation = x - x.mean(axis, keepdims=True)
        variance: Traced = (deviation * deviation)._reduce("sum", axis) / max(self._count(axis) - ddof, 0)
        return variance._finish(dtype, axis, keepdims)

    def std(self, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Traced:
        deviation: Traced = self.var(axis, dtype, ddof=ddof, keepdims=keepdims) ** 0.5
        return deviation

    def clip(self, min: Any = None, max: Any = None) -> Any:
        x: Any = self
        x = x if min is None else np.maximum(x, min)
        return x if max is None else np.minimum(x, max)

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Traced:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if name not in ufuncs.RULES:
            raise TracingError(f"numpy.{name} is not available on traced arrays")
        (target,) = options.pop("out", (None,))
        if options or not (target is None or (target is inputs[0] and isinstance(target, Traced))):
            option = next(iter(options), "out")
            raise TracingError(f"numpy.{name} takes no `{option}` with traced arrays: use its result instead")
        operands, types = self.trace.operands(inputs)
        nodes = map(self.trace.node, operands, ufuncs.operand_dtypes(ufunc, types))
        node = ufuncs.RULES[name](*nodes)
        weak = node.dtype == FLOAT64 and not any(isinstance(t, np.dtype) for t in types)
        if target is not None and not target.weak:  # `x += y` binds x to a new array of the same type.
            return self.with_node(node).astype(target.dtype if is_float(target.dtype) else node.dtype)
        return Traced(self.trace, node, weak)

    def __array_function__(self, function: Callable[..., Any], _: Any, args: Any, options: Any) -> Any:
        if function not in _FUNCTIONS:
            raise TracingError(f"{function.__module__}.{function.__name__} is not available on traced arrays")
        return _FUNCTIONS[function](self.trace.array(args[0]), *args[1:], **options)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"`{name}` is not available on traced arrays")

    def _needs_values(self, *args: Any, **options: Any) -> NoReturn:
        raise TracingError(
            "a traced array has no values yet, so it cannot decide a branch or become a number or a NumPy "
            "array: use np.where to choose, or pass an int, bool or string, which compile takes as fixed"
        )

    __bool__ = __int__ = __float__ = __index__ = __array__ = item = _needs_values

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TracingError(
            "a traced array cannot be changed in place: build a new one, with np.where for one"
        )


def _where(condition: Traced, chosen: Any, other: Any) -> Traced:
    operands, types = condition.trace.operands([chosen, other])
    nodes = (condition.trace.node(operand, ufuncs.common_dtype(types)) for operand in operands)
    return condition.with_node(elementwise("where", cast(condition.node, BOOL), *nodes))


def _flip(x: Traced, axis: Any = None) -> Traced:
    axes = indexing.axes_of(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if a in axes else 1) for a in range(x.ndim))]


def _expand_dims(x: Traced, axis: Any) -> Traced:
    ndim, lengths = x.ndim + np.size(axis), iter(x.shape)
    axes = indexing.axes_of(axis, ndim)
    return x.reshape([1 if a in axes else next(lengths) for a in range(ndim)])


def _broadcast_to(x: Traced, shape: Any) -> Traced:
    target = np.broadcast_shapes(shape)
    if np.broadcast_shapes(x.shape, target) != target:
        raise ShapeError(f"cannot broadcast {x.shape} to {target}")
    return x.with_node(views.broadcast(x.node, target))


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(Traced, name) for name in ("sum", "mean", "var", "std", "max", "min")},
    np.amax: Traced.max,
    np.amin: Traced.min,
    np.ravel: Traced.ravel,
    np.squeeze: Traced.squeeze,
    np.reshape: lambda x, shape: x.reshape(shape),
    np.transpose: lambda x, axes=None: x.transpose(axes),
    np.clip: lambda x, a_min=None, a_max=None, **bounds: x.clip(**{"min": a_min, "max": a_max, **bounds}),
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.where: _where,
    np.flip: _flip,
    np.expand_dims: _expand_dims,
    np.broadcast_to: _broadcast_to,
}

_ABSTRACT = Trace(Captures())


def placeholder(shape: Sequence[int], dtype: Any) -> Traced:
    """An array with no values, for following shapes through a function."""
    return Traced(_ABSTRACT, apply(Argument(0, Spec.dense(tuple(shape), np.dtype(dtype)))))
