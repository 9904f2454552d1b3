"""The traced array: it follows NumPy, and builds nodes where NumPy would compute."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from ..errors import TracingError
from ..interop.arrays import host_view
from ..ir.devices import Device, DeviceArray, mixed_devices
from ..ir.dtypes import DType, is_float
from ..ir.layout import Order, Shape
from ..ir.node import Argument, Host, Node, Primitive, Spec, apply, scalar
from ..ir.symbolic import Symbol, SymFloat, SymInt, is_static, read_by_user
from ..primitives.elementwise import cast, in_order
from ..primitives.sizes import FromSizes, size_scalar
from ..primitives.views import Detach, GradientSource, View
from . import ufuncs
from .aliases import Alias, Step, followed
from .capture import Captures, constant
from .methods import NumpyMethods

# What each stands for in type promotion.
_NUMBERS: dict[type, Any] = {int: int, float: float, SymInt: int, SymFloat: float}
_AS_IT_IS = nullcontext()


class Trace:
    """One run of a function on traced arrays."""

    # Whether the code that is running is the user's, which gets plain ints for shapes.
    specialises = False
    has_shown_shape = False  # To such code.
    has_values = False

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

    def __call__(self, *args: Any, **options: Any) -> NoReturn:
        """NumPy's method `x.trace()` has the name of the attribute that holds this."""
        raise TracingError("`x.trace()` is not available on traced arrays: use np.trace(x)")

    @property
    def computed(self) -> Container[Node]:
        """Once it has computed some nodes, all those whose values it holds."""
        return ()

    @contextmanager
    def running(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)
            self.is_open = False

    def keeping_symbols(self) -> AbstractContextManager[None]:
        """For our own code, inside a function of the user's."""
        return self._unspecialised() if self.specialises else _AS_IT_IS

    @contextmanager
    def _unspecialised(self) -> Iterator[None]:
        self.specialises = False
        try:
            yield
        finally:
            self.specialises = True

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
        return x if spec.shape or weak else x.as_array()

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
            "array: use np.where to choose, np.stack to join, sw.take(table, x, 0) to index a NumPy array "
            "and np.zeros_like for an array to fill, or pass an int, bool or string, which compile takes "
            "as fixed"
        )

    def array(self, value: Any, what: str = "an operand") -> Traced:
        """`value` as an array of this trace. One that is not traced becomes a constant."""
        if not isinstance(value, Traced):
            return Traced(self, self.capture(value, what))
        if value.trace is not self or not self.is_open:
            raise TracingError(
                f"{what} was traced by another call of a compiled or differentiated function: pass it as an "
                "argument or return it, rather than keep it in a variable outside the function"
            )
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


# The trace whose function is running in this thread.
current: ContextVar[Trace | None] = ContextVar("trace", default=None)


class Traced(NumpyMethods):
    """A `weak` one stands for a Python float, which takes the type of the array that it meets."""

    __slots__ = ("__weakref__", "_alias", "_order", "node", "serial", "trace", "weak")

    def __init__(self, trace: Trace, node: Node, weak: bool = False) -> None:
        self.trace, self.node, self.weak, self.serial = trace, node, weak, trace.register(self)
        if self.serial in trace.marked:
            self.node = apply(GradientSource(next(trace.variables)), node)
        self._alias: Alias | None = None
        self._order = "K"  # That of a copy, in NumPy's terms.

    def with_node(self, node: Node, weak: bool = False) -> Traced:
        return Traced(self.trace, node, weak)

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
        return self.trace.shown(self.node.shape) if self.trace.specialises else self.node.shape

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

    def detach(self) -> Traced:
        """The same values, through which no gradient flows."""
        return self.apply(Detach())

    def in_order(self, order: Order | None = None) -> Traced:
        """Dense, with its axes in that memory order, row-major by default. It is copied only if need be."""
        return self.with_node(in_order(self.node, order))

    # Memory that arrays share

    @property
    def is_number(self) -> bool:
        """Whether it stands for a NumPy scalar, such as a sum, which nothing changes or shares."""
        return not (self.node.shape or self._alias)

    @property
    def alias(self) -> Alias:
        self._alias = self._alias or Alias.owning(self, self._order)
        return self._alias

    def as_array(self) -> Traced:
        """Itself, as an array even if it has no axes."""
        self._alias = self.alias
        return self

    def copy(self, order: str = "C") -> Traced:
        """Plans choose their own layouts, so the order only decides which reshapes are views."""
        copy = Traced(self.trace, self.node, self.weak)
        copy._order = order
        return copy

    def viewed(self, *steps: View) -> Traced:
        return self.share_with(self.with_node(followed(self.node, steps, self.trace.computed)), steps)

    def share_with(self, view: Traced, steps: Sequence[Step]) -> Traced:
        """`view`, which holds what these steps lead to, as a part of this array's memory."""
        if not self.is_number:
            view._alias = self.alias.shared_with(view, steps, self.node)
        return view

    def overwrite(self, value: Traced) -> None:
        """`self[...] = value`, for one of this shape and type. Every name and every view then sees it."""
        alias, computed = self.alias, self.trace.computed
        for array in alias.write(value.node, computed):
            if array is not self and array.alias.is_apart_from(alias):  # It keeps its values and its serial.
                if (
                    type(alias.memory.node.primitive) is GradientSource
                    and array.serial not in self.trace.marked
                ):
                    array.node = array.alias.read(computed)
                continue
            is_given = array is self and not self.trace.marked  # Or else its owner's marker comes between.
            new = self.with_node(value.node if is_given else array.alias.read(computed))
            array.node, array.serial = new.node, new.serial
            if not array.alias.path:
                array.alias.memory.node = new.node  # It may have been marked.
            self.trace.register(array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Host:
        value = self.trace.value(self.node)
        if is_float(self.dtype) and self.trace.is_open:  # NumPy asks unseen, as in np.mean([a, b]).
            raise TracingError(
                "a traced array would lose its gradient as a NumPy array: join traced arrays with np.stack, "
                "make an array to fill with np.zeros_like, and read plain values with item() or tolist(), "
                "or return them with has_aux"
            )
        return np.array(value, dtype)


_ABSTRACT = Trace()


def placeholder(shape: Sequence[int], dtype: Any) -> Traced:
    """An array with no values, for following shapes through a function."""
    return Traced(_ABSTRACT, apply(Argument(0, Spec.dense(tuple(shape), np.dtype(dtype)))))
