"""A trace that has values, for gradients outside `compile`.

The function runs on every call, so it may branch. Its arrays are still nodes, and are computed, fused, when
Python asks for a value or the function ends. What is computed at once is a *piece*, and finds its plan by its
outline. A piece takes in all the arrays that the function still holds, so the next starts where it ended.

Since work is put off, each array is copied as the function uses it: a loop may refill one buffer.
"""

from __future__ import annotations

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import TracingError
from ..interop.arrays import Location, as_argument, kind_of, locate
from ..interop.kind import ArrayKind
from ..ir.devices import Device, on_host
from ..ir.dtypes import DType
from ..ir.layout import Order
from ..ir.node import Argument, Host, Node, Spec, apply, walk
from ..primitives.sizes import FromSizes
from ..primitives.views import base_of
from ..runtime.program import NativeProgram, native_program
from ..runtime.size_classes import Layout, PlanCache, SizeClasses, Sizes
from ..runtime.snapshots import same_bits, snapshot
from ..trace.tracing import Trace, Traced
from .backward import Nodes, backward, remembered_backward
from .outline import Outline

# Kernels compile in a bound such as the 0 and 6 of ReLU6. A larger integer is more likely a length or a
# loop's counter, and becomes an argument.
_LARGEST_CONSTANT = 6

# A function that reads a value now and then has one backward plan. One that reads more is taken for a loop.
_FEW_PIECES = 4

_programs, _classes = PlanCache[NativeProgram](), SizeClasses[NativeProgram]()


class _Added(NamedTuple):
    """What an operation's formula has added to a trace."""

    results: Node | Nodes
    numbers: dict[Node, Host]  # The arguments that it made of its numbers.


_formulas = PlanCache[_Added]()


class Piece(NamedTuple):
    """A plan, with the nodes that it reads and those of its last results, which are kept."""

    program: NativeProgram
    leaves: Nodes
    keep: Nodes

    def run(self, known: dict[Node, Host], kind: ArrayKind | None = None) -> list[Host]:
        """New arrays for its outputs. The nodes to keep are added to `known`."""
        program, leaves, keep = self
        results = program.allocate_for(kind) if kind else program.allocate_recycled()
        program.run(map(known.__getitem__, leaves), results)
        outputs = len(results) - len(keep)
        known.update(zip(keep, results[outputs:]))
        return results[:outputs]


class ConcreteTrace(Trace):
    """Arrays and floats that the function meets become arguments: so a new one plans nothing anew."""

    has_values = True

    def __init__(self, copies: bool = True) -> None:
        """It needs no `copies` if none of the user's code will run before the results are computed."""
        super().__init__()
        self._copies = copies
        self._snapshots: dict[Location, tuple[weakref.ref[Any], Node]] = {}
        self.known: dict[Node, Host] = {}
        self.kind: ArrayKind | None = None
        self.reads = 0  # Of arrays and values, which may differ on the next call.
        self._recent: list[weakref.ref[Traced]] = []  # The arrays that have been made since the last piece.
        self._pieces, self._piece_of = 0, dict[Node, int]()

    def fork(self, known: dict[Node, Host]) -> ConcreteTrace:
        """A trace that goes on from here with those values, for a pullback. Its own are dropped with it."""
        trace = ConcreteTrace(copies=False)
        trace.known, trace.kind = dict(known), self.kind
        trace._arguments, trace._pieces, trace._piece_of = self._arguments, self._pieces, self._piece_of
        trace.device, trace._is_placed = self.device, self._is_placed
        return trace

    @property
    def is_loop(self) -> bool:
        return self._pieces > _FEW_PIECES

    @property
    def computed(self) -> Container[Node]:
        return self.known if self._pieces else ()

    def register(self, x: Traced) -> int:
        self._recent.append(weakref.ref(x))
        return super().register(x)

    def table(self, table: FromSizes) -> Node:
        return apply(table)

    def remembered(self, key: object, formula: Callable[[], Any]) -> Any:
        """`formula()`, whose traced results follow from `key`. Training meets the same nodes in each step."""
        key = key, self._arguments, self.device
        if (found := _formulas.get(key)) is None:
            reads, first, y = self.reads, self._arguments, formula()
            if self.reads != reads:
                return y
            numbers = dict(itertools.islice(reversed(self.known.items()), self._arguments - first))
            results = tuple(x.node for x in y) if type(y) is tuple else y.node
            found = _formulas.keep(key, _Added(results, numbers))
        else:
            self.known |= found.numbers
            self._arguments += len(found.numbers)
        nodes = found.results
        return tuple(Traced(self, x) for x in nodes) if isinstance(nodes, tuple) else Traced(self, nodes)

    def capture(self, value: Any, what: str) -> Node:
        self.reads += 1
        self.kind = self.kind or kind_of(value)
        array = as_argument(value, what)
        self.place(array, what)
        if not self._copies:
            return self._argument(array)
        location, owner = locate(value, array)
        old_owner, node = self._snapshots.get(location, (None, None))
        if not (old_owner and node and old_owner() is owner() and same_bits(array, self.known[node])):
            node = self._argument(snapshot(array))
            self._snapshots[location] = owner, node
        return node

    def is_unchanged(self, value: Any, node: Node) -> bool:
        return not self._copies or same_bits(as_argument(value, "an argument"), self.known[node])

    def number(self, value: float, dtype: DType) -> Node:
        if type(value) is int and abs(value) <= _LARGEST_CONSTANT:
            return super().number(value, dtype)
        with np.errstate(over="ignore"):
            return self._argument(np.array(value, dtype))

    def _argument(self, array: Host) -> Node:
        node = self.argument(Spec.of(array)).node
        self.known[node] = array
        return node

    def value(self, node: Node) -> Host:
        self.reads += 1
        if node not in self.known:
            if not self.is_open and not all(map(self._has, walk([node], self.known.__contains__))):
                raise TracingError(
                    "this array was traced by a call of vjp that has ended, and its values are gone: return "
                    "it, rather than keep it in a variable outside the function"
                )
            held = [x.node for reference in self._recent if (x := reference()) is not None]
            self._recent.clear()
            wanted = list(dict.fromkeys([node, *self._unknown_bases(held)]))
            for part in walk(wanted, self._piece_of.__contains__):
                self._piece_of.setdefault(part, self._pieces)
            self._pieces += 1
            self.compute([], keep=wanted)
        return on_host(self.known[node])

    def _has(self, node: Node) -> bool:
        return node in self.known or type(node.primitive) is not Argument

    def _unknown_bases(self, nodes: Iterable[Node]) -> list[Node]:
        return [x for x in dict.fromkeys(map(base_of, nodes)) if not (x in self.known or x.is_known)]

    def backward(self, outputs: Nodes, cotangents: Nodes, variables: Nodes) -> Nodes:
        """A loop's backward pass is computed in the forward pass's pieces, so its turns share a plan too."""
        if not self.is_loop:
            return remembered_backward(outputs, cotangents, variables)
        stored: set[Node] = set()

        def compute(gradients: Nodes) -> None:
            if new := self._unknown_bases(gradients):
                self.compute([], keep=new)
            for spent in stored.difference(map(base_of, gradients)):
                stored.remove(spent)
                del self.known[spent]
            stored.update(new)

        return backward(
            outputs, cotangents, variables, lambda x: self._piece_of.get(x, self._pieces), compute
        )

    def compute(self, outputs: Sequence[Node], keep: Sequence[Node] = ()) -> list[Host]:
        """New arrays for the outputs. The nodes to `keep` become known, in whatever layout suits."""
        return self.piece(outputs, keep).run(self.known, self.kind)

    def piece(self, outputs: Sequence[Node], keep: Sequence[Node] = ()) -> Piece:
        """It also serves other values of the known nodes, in the same layouts."""
        nodes = *outputs, *keep
        leaves = tuple(node for node in walk(nodes, self.known.__contains__) if node in self.known)
        arrays = [self.known[node] for node in leaves]
        key = nodes, len(outputs), leaves, tuple(array.strides for array in arrays), self.device
        if (program := _programs.get(key)) is None:
            orders = *(node.order for node in outputs), *(None for _ in keep)
            specs = tuple(map(Spec.of, arrays))
            program = _programs.keep(key, _program(*Outline.of(nodes, leaves), specs, orders, self.device))
        return Piece(program, leaves, tuple(keep))


@functools.lru_cache(maxsize=PlanCache.CAPACITY)
def _program(
    outline: Outline,
    numbers: Sizes,
    specs: tuple[Spec, ...],
    orders: tuple[Order | None, ...],
    device: Device | None,
) -> NativeProgram:
    """`specs` are the leaves', and `orders` the results'. A size becomes a symbol once it is seen to vary."""
    layouts, sizes = [], list[int]()
    for spec in specs:
        layout, strides = Layout.of(spec)
        layouts.append(layout)
        sizes += *spec.shape, *strides

    def plan(sizes: Sizes) -> NativeProgram:
        started, left = time.perf_counter(), iter(sizes)
        given = [layout.spec(tuple(itertools.islice(left, len(layout.order))), left) for layout in layouts]
        nodes = outline.graph([apply(Argument(*numbered)) for numbered in enumerate(given)], left)
        results = [None if o is None else Spec.dense(y.shape, y.dtype, o) for y, o in zip(nodes, orders)]
        return native_program(nodes, results, len(given), started, device=device)

    return _classes.for_sizes((outline, orders, device, *layouts), (*sizes, *numbers), plan, ())
