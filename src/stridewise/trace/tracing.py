"""The traced array: it follows NumPy, and builds nodes where NumPy would compute."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..errors import DTypeError, ShapeError, TracingError
from ..interop.arrays import host_view
from ..ir.devices import Device, DeviceArray, mixed_devices
from ..ir.dtypes import FLOAT32, FLOAT64, DType, check_dtype, compute_dtype, is_float
from ..ir.layout import Order, Shape
from ..ir.node import Argument, Host, Node, Primitive, Spec, apply, scalar
from ..ir.symbolic import Symbol, SymFloat, SymInt, is_static, read_by_user
from ..primitives.contraction import Convolution
from ..primitives.elementwise import COMPARISONS, Bound, Clip, cast, in_order, operation_of
from ..primitives.reduction import Kind, Moment, Reduce
from ..primitives.sizes import FromSizes, counting, size_scalar
from ..primitives.views import Detach, GradientSource, base_of
from . import indexing, ufuncs
from .aliases import Aliases
from .capture import Captures, constant
from .functions import FUNCTIONS

# What each stands for in type promotion.
_NUMBERS: dict[type, Any] = {int: int, float: float, SymInt: int, SymFloat: float}


class Trace:
    """One run of a function on traced arrays."""

    # What is wrong with one of its arrays that is met outside it.
    fault = (
        "was traced by another call of a compiled or differentiated function: pass it as an argument or "
        "return it, rather than keep it in a variable outside the function"
    )

    # Whether the code that is running is the user's, which gets plain ints for shapes.
    specialises = False
    has_shown_shape = False  # To such code.

    def __init__(
        self,
        captures: Captures | None = None,
        device: Device | None = None,
        is_placed: bool = False,
        marked: Container[int] = (),
    ) -> None:
        """`is_placed` says that the device is settled, even if it is the CPU.

        Traced arrays get serial numbers as they are made. Each that is `marked` gets a node of its own.
        """
        self._serials, self.marked = itertools.count(), marked
        self.captures, self.device, self._is_placed = captures or Captures(), device, is_placed
        self.is_open = True
        self.variables, self._arguments = itertools.count(), 0
        self.constants: set[Node] = set()  # The arrays and floats that the function has brought.

    @contextmanager
    def running(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)
            self.is_open = False

    @contextmanager
    def keeping_symbols(self) -> Iterator[None]:
        """For our own code, inside a function of the user's."""
        before, self.specialises = self.specialises, False
        try:
            yield
        finally:
            self.specialises = before

    def shown(self, shape: Shape) -> Shape:
        """As the code that is running should see it."""
        self.has_shown_shape |= self.specialises
        return tuple(map(read_by_user, shape)) if self.specialises else shape

    def register(self, x: Traced) -> int:
        """The serial number of an array that is new, or has a new node."""
        return next(self._serials)

    def table(self, table: FromSizes) -> Node:
        return constant(table.reference()) if is_static(table) else apply(table)

    def argument(self, spec: Spec, weak: bool = False) -> Traced:
        """Stands for the next of the arrays that each call will bring."""
        self._arguments += 1
        x = Traced(self, apply(Argument(self._arguments - 1, spec)), weak)
        return x if spec.shape or weak else x.view(x.node)  # An array with no axes is no number.

    def capture(self, value: Any, what: str) -> Node:
        array = host_view(value, what)
        if isinstance(array, DeviceArray):  # A constant on the host is copied to wherever it is needed.
            self.place(array, what)
        self.constants.add(node := self.captures.node(value, array, what))
        return node

    def place(self, array: Host | DeviceArray, what: str) -> None:
        """The first array that has axes decides where the function runs, and the others must agree."""
        device = array.device if isinstance(array, DeviceArray) else None
        if not (self._is_placed or self.device):
            self.device, self._is_placed = device, bool(array.shape)
        elif (device or array.shape) and (device and device.memory_space) != (
            self.device and self.device.memory_space
        ):
            raise mixed_devices(what, device, "the function's other arrays", self.device)

    def number(self, value: float, dtype: DType) -> Node:
        if isinstance(value, Symbol):
            return size_scalar(value, dtype)
        node = scalar(value, dtype)
        self.constants.update([node] * (type(value) is not int))
        return node

    def value(self, node: Node) -> Host:
        raise TracingError(
            "a traced array has no values yet, so it cannot decide a branch or become a number or a NumPy "
            "array: use np.where to choose, or pass an int, bool or string, which compile takes as fixed"
        )

    def array(self, value: Any, what: str = "an operand") -> Traced:
        """`value` as an array of this trace. One that is not traced becomes a constant."""
        if not isinstance(value, Traced):
            return Traced(self, self.capture(value, what))
        if value.trace is not self or not self.is_open:
            raise TracingError(f"{what} {value.trace.fault}")
        return value

    def is_unchanged(self, value: Any, node: Node) -> bool:
        """Whether an array still holds what was captured as that node, if this trace has values."""
        return True

    def node(self, value: Any, dtype: DType) -> Node:
        """An array or a number, converted."""
        is_number = type(value) in _NUMBERS
        return self.number(value, dtype) if is_number else cast(self.array(value).node, dtype)

    def operands(self, values: Sequence[Any]) -> tuple[list[Any], list[ufuncs.Promotable]]:
        """The values as traced arrays or Python numbers, and what each brings to type promotion."""
        operands = [value if type(value) in _NUMBERS else self.array(value) for value in values]
        types = [
            (float if x.weak else x.dtype) if isinstance(x, Traced) else _NUMBERS[type(x)] for x in operands
        ]
        return operands, types


class _Overwritten(Trace):
    """Holds the arrays that an in-place operator has changed through a view."""

    fault = (
        "shares memory with a view that an operator such as += has changed, which a traced array cannot "
        "follow: write `view = view + ...`, or change a copy()"
    )

    def __init__(self) -> None:
        super().__init__()
        self.is_open, self.specialises = False, True

    def value(self, node: Node) -> Host:
        raise TracingError(f"a traced array {self.fault}")


_OVERWRITTEN = _Overwritten()

# The trace whose function is running in this thread.
current: ContextVar[Trace | None] = ContextVar("trace", default=None)


class Traced(NDArrayOperatorsMixin):
    """A `weak` one stands for a Python float, which takes the type of the array that it meets."""

    __slots__ = ("__weakref__", "_aliases", "node", "serial", "trace", "weak")

    def __init__(self, trace: Trace, node: Node, weak: bool = False) -> None:
        self.trace, self.node, self.weak, self.serial = trace, node, weak, trace.register(self)
        if self.serial in trace.marked:
            self.node = apply(GradientSource(next(trace.variables)), node)
        self._aliases: Aliases | None = None

    def with_node(self, node: Node) -> Traced:
        return Traced(self.trace, node)

    def view(self, node: Node) -> Traced:
        """`with_node`, where NumPy would give a view of this array's memory."""
        self._aliases = self._aliases or Aliases(self.trace, self)
        if not self._aliases.holds(node):  # A reshape has had to copy.
            return self.with_node(node)
        view = Traced(self._aliases.trace, node)
        view._aliases = self._aliases
        if not self._aliases.add(view):
            view.trace = _OVERWRITTEN
        return view

    def constant(self, value: Any) -> Traced:
        """A table that a formula needs. It is the same node on every call, wherever that runs."""
        return self.with_node(constant(value))

    def table(self, rule: Callable[..., Any], arguments: tuple[Any, ...], shape: Shape, dtype: Any) -> Traced:
        """`constant(rule(*arguments))`, for arguments that may hold symbols."""
        return self.with_node(self.trace.table(FromSizes(rule, arguments, shape, np.dtype(dtype))))

    def count(self, number: int) -> Traced:
        """A number of elements, in this array's type."""
        is_constant = self.node.is_constant and is_static(number)
        return self.with_node((scalar if is_constant else size_scalar)(number, self.dtype))

    def apply(self, primitive: Primitive, *others: Any) -> Traced:
        """A primitive, with this array as its first input."""
        return self.with_node(apply(primitive, self.node, *(self.trace.array(x).node for x in others)))

    @property
    def shape(self) -> Shape:
        return self.trace.shown(self.node.shape)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return self.node.ndim

    @property
    def size(self) -> int:
        return self.trace.shown((self.node.size,))[0]

    def __repr__(self) -> str:
        return f"Traced({self.dtype}, shape={self.node.shape})"

    # Views

    def __len__(self) -> int:
        if not self.node.shape:
            raise TypeError("an array with no axes has no length")
        return self.trace.shown(self.node.shape[:1])[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Traced:
        view = self.view(indexing.indexed(self.node, index))
        return view if view.node.shape else view.copy()  # One element is a number in NumPy, not a view.

    def reshape(self, *shape: Any) -> Traced:
        return self.view(indexing.reshaped(self.node, shape[0] if len(shape) == 1 else shape))

    def ravel(self) -> Traced:
        flat = self.reshape(-1)
        return flat if in_order(self.node) is self.node else flat.copy()

    def flatten(self) -> Traced:
        return self.ravel().copy()

    def transpose(self, *axes: Any) -> Traced:
        return self.view(indexing.transposed(self.node, axes[0] if len(axes) == 1 else axes or None))

    @property
    def T(self) -> Traced:
        return self.transpose()

    @property
    def mT(self) -> Traced:
        return self.swapaxes(-2, -1)

    def swapaxes(self, axis1: int, axis2: int) -> Traced:
        axes, (a,), (b,) = list(range(self.ndim)), *(indexing.axes_of(x, self.ndim) for x in (axis1, axis2))
        axes[a], axes[b] = b, a
        return self.transpose(axes)

    def squeeze(self, axis: Any = None) -> Traced:
        axes = indexing.axes_of(axis, self.ndim)
        if axis is not None and any(self.node.shape[a] != 1 for a in axes):
            raise ShapeError(f"cannot squeeze axis {axis} of {self.node.shape}: its length is not 1")
        return self.reshape([n for a, n in enumerate(self.node.shape) if n != 1 or a not in axes])

    def astype(self, dtype: Any, copy: bool = True) -> Traced:
        if self.dtype == dtype and dtype is not None and not self.weak:
            return self.copy() if copy else self
        dtype = check_dtype(np.dtype(dtype).newbyteorder("="), "astype's result")
        return self.with_node(cast(self.node, dtype))

    def copy(self) -> Traced:
        return Traced(self.trace, self.node, self.weak)

    def detach(self) -> Traced:
        """The same values, through which no gradient flows."""
        return self.apply(Detach())

    def in_order(self, order: Order | None = None) -> Traced:
        """Dense, with its axes in that memory order, row-major by default. It is copied only if need be."""
        return self.with_node(in_order(self.node, order))

    # Reductions

    def _reduce(self, kind: Kind, axis: Any) -> Traced:
        axes = indexing.axes_of(axis, self.ndim)
        if kind in ("max", "min") and any(self.node.shape[a] == 0 for a in axes):
            raise ShapeError(f"{kind} has no value over an empty axis: the shape is {self.node.shape}")
        wide = cast(self.node, compute_dtype(self.dtype))
        axes = tuple(sorted(a for a in axes if self.node.shape[a] != 1))
        return self.with_node(apply(Reduce(kind, axes), wide) if axes else wide)

    def _finish(self, dtype: Any, axis: Any, keepdims: bool) -> Traced:
        y = self.astype(dtype)
        return y if keepdims else y.squeeze(axis=indexing.axes_of(axis, self.ndim)).copy()

    def _count(self, axis: Any) -> int:
        return math.prod(self.node.shape[a] for a in indexing.axes_of(axis, self.ndim))

    def _float_dtype(self, dtype: Any) -> DType:
        return np.dtype(dtype) if dtype is not None else self.dtype if is_float(self.dtype) else FLOAT64

    def sum(self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
        return self._accumulate("sum", axis, dtype, keepdims)

    def prod(self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
        return self._accumulate("prod", axis, dtype, keepdims)

    def _accumulate(self, kind: Kind, axis: Any, dtype: Any, keepdims: bool) -> Traced:
        if dtype is None:
            dtype = self.dtype if is_float(self.dtype) else np.uint64 if self.dtype.kind == "u" else np.int64
        return self.astype(dtype)._reduce(kind, axis)._finish(dtype, axis, keepdims)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> Traced:
        return self._reduce("max", axis)._finish(self.dtype, axis, keepdims)

    def min(self, axis: Any = None, *, keepdims: bool = False) -> Traced:
        return self._reduce("min", axis)._finish(self.dtype, axis, keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Traced:
        return self._first_equal(self.max(axis, keepdims=True), axis, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Traced:
        return self._first_equal(self.min(axis, keepdims=True), axis, keepdims)

    def _first_equal(self, extreme: Traced, axis: int | None, keepdims: bool) -> Traced:
        axes = indexing.axes_of(axis if axis is None else operator.index(axis), self.ndim)
        count = self._count(axis)
        shape = tuple(n if a in axes else 1 for a, n in enumerate(self.node.shape))
        places = self.table(counting, (count,), shape, np.int32 if count < 2**31 else np.int64)
        found: Any = np.where((self == extreme) | (self != self), places, count)
        first: Traced = found.min(axis, keepdims=keepdims).astype(np.int64)
        return first

    def moments(self, axis: Any) -> tuple[Traced, Traced, Traced]:
        """A centre, the mean as measured from it, and the variance. The axes stay, with length 1."""
        axes = tuple(sorted(indexing.axes_of(axis, self.ndim)))
        if self._is_rounded_sum():
            origin = centre = self.constant(self.dtype.type(0))
        else:
            origin = self[tuple(slice(1 if a in axes else None) for a in range(self.ndim))].detach()
            centre = (origin + self.apply(Moment(axes, False), origin, origin)).detach()
        offset, variance = (self.apply(Moment(axes, kind), origin, centre) for kind in (False, True))
        return centre, offset, variance

    def _is_rounded_sum(self) -> bool:
        """A float32 convolution's own rounding is far above what float64 loses by measuring it from 0."""
        node = self.node.inputs[0] if operation_of(self.node) == "add" else self.node
        return self.dtype == FLOAT32 and isinstance(node.primitive, Convolution)

    def mean(self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
        dtype = self._float_dtype(dtype)
        total = self.astype(compute_dtype(dtype))._reduce("sum", axis)
        mean: Traced = total / total.count(self._count(axis))
        return mean._finish(dtype, axis, keepdims)

    def var(self, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Traced:
        dtype = self._float_dtype(dtype)
        x = self.astype(compute_dtype(dtype))
        count = self._count(axis)
        variance: Traced = x.moments(axis)[2] if count else x._reduce("sum", axis)
        if ddof or not count:
            variance = variance * x.count(count) / x.count(max(count - ddof, 0))
        return variance._finish(dtype, axis, keepdims)

    def std(self, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Traced:
        variance: Any = self.var(axis, dtype, ddof=ddof, keepdims=keepdims)
        # The root's slope at 0 is infinite: this way equal values get a gradient of 0 rather than NaN.
        deviation: Traced = variance.apply(Bound("maximum"), variance.dtype.type(0)) ** 0.5
        return deviation

    def clip(self, min: Any = None, max: Any = None) -> Traced:
        if self.dtype.kind in "iu":  # A bound outside the type's range binds nothing.
            min = None if type(min) is int and min <= np.iinfo(self.dtype).min else min
            max = None if type(max) is int and max >= np.iinfo(self.dtype).max else max
        return self._clipped(np.maximum, min)._clipped(np.minimum, max)

    def _clipped(self, ufunc: np.ufunc, bound: Any) -> Traced:
        if bound is None:
            return self.copy()
        promoted = ufunc(self, bound)
        return Traced(self.trace, apply(Clip(ufunc.__name__), *base_of(promoted.node).inputs), promoted.weak)

    def _in_place(self, result: Traced) -> Traced:
        """`x += y` gives x a new node of the same type, which every other name for x then sees."""
        if self.weak:
            return result
        if not is_float(self.dtype) and not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise DTypeError(f"an in-place operator cannot store {result.dtype} in an array of {self.dtype}")
        result = result.astype(self.dtype)
        is_number = not (self.node.shape or self._aliases)
        if is_number or result.node.shape != self.node.shape:  # Neither is changed in NumPy.
            return result
        for alias in self._aliases.write(self) if self._aliases else ():
            alias.trace = _OVERWRITTEN
        self.node, self.serial = result.node, result.serial
        self.trace.register(self)
        self._aliases = Aliases(self.trace, self)
        return self

    __iadd__, __isub__, __imul__, __itruediv__, __ipow__, __imatmul__, __iand__, __ior__, __ixor__ = (
        lambda self, other, name=name: self._in_place(getattr(operator, name)(self, other))
        for name in ("add", "sub", "mul", "truediv", "pow", "matmul", "and_", "or_", "xor")
    )

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Traced:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if name not in ufuncs.RULES:
            raise TracingError(f"numpy.{name} is not available on traced arrays")
        if options:
            raise TracingError(
                f"numpy.{name} takes no `{next(iter(options))}` with traced arrays: use its result"
            )
        operands, types = self.trace.operands(inputs)
        dtypes = ufuncs.operand_dtypes(ufunc, types)
        if name in COMPARISONS and int in types and dtypes[0].kind in "iu" and dtypes[0].itemsize < 8:
            dtypes = (np.dtype(np.int64),) * 2  # The number may lie outside the array's range.
        if name == "power" and type(operands[1]) in (int, float) and operands[1] in ufuncs.SIMPLE_POWERS:
            operands[1] = self.with_node(scalar(operands[1], dtypes[1]))
        nodes = map(self.trace.node, operands, dtypes)
        node = ufuncs.RULES[name](*nodes)
        weak = node.dtype == FLOAT64 and not any(isinstance(t, np.dtype) for t in types)
        return Traced(self.trace, node, weak)

    def __array_function__(self, function: Callable[..., Any], _: Any, args: Any, options: Any) -> Any:
        if function not in FUNCTIONS:
            raise TracingError(f"{function.__module__}.{function.__name__} is not available on traced arrays")
        many = function in (np.concatenate, np.stack)
        first = list(map(self.trace.array, args[0])) if many else self.trace.array(args[0])
        return FUNCTIONS[function](first, *args[1:], **options)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"`{name}` is not available on traced arrays")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Host:
        value = self.trace.value(self.node)
        if is_float(self.dtype) and self.trace.is_open:  # NumPy asks unseen, as in np.mean([a, b]).
            raise TracingError(
                "a traced array would lose its gradient as a NumPy array: join traced arrays with np.stack, "
                "and read plain values with item() or tolist(), or return them with has_aux"
            )
        return np.array(value, dtype)

    def tolist(self) -> Any:
        return self.trace.value(self.node).tolist()

    def item(self) -> Any:
        return self.trace.value(self.node).item()

    def __bool__(self) -> bool:
        return bool(self.trace.value(self.node))

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TracingError(
            "a traced array cannot be changed in place: build a new one, with np.where for one"
        )


_ABSTRACT = Trace()


def placeholder(shape: Sequence[int], dtype: Any) -> Traced:
    """An array with no values, for following shapes through a function."""
    return Traced(_ABSTRACT, apply(Argument(0, Spec.dense(tuple(shape), np.dtype(dtype)))))
