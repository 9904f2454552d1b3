"""Finds the plan for a call whose sizes have not been met, or makes one that serves many more.

Calls of one *kind* differ only in their sizes. A size is planned as a symbol if the caller says that it
varies, or once it has been seen to. The sizes at which a plan's guards hold are its *class*. Symbols and
plain numbers lead to the same arithmetic, so a result's bits do not depend on which plan it came from.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ..ir.dtypes import DType
from ..ir.layout import Order, Shape, order_of
from ..ir.node import Spec
from ..ir.size_function import SizeFunction, settle
from ..ir.symbolic import ShapeEnv, is_integer
from ..ir.templates import fill

T = TypeVar("T")
Sizes = tuple[int, ...]

# A function that reads its arguments' shapes has a class for each size.
_MOST_CLASSES = 1024


class PlanCache(dict[object, T], Generic[T]):
    """Forgets its oldest entry when it is full."""

    CAPACITY = 256

    def keep(self, key: object, value: T) -> T:
        for oldest in list(self)[: max(0, len(self) + 1 - self.CAPACITY)]:
            self.pop(oldest, None)
        self[key] = value
        return value


class Layout(NamedTuple):
    """A spec without its sizes. Those are its lengths, and the strides that leave gaps or repeat elements."""

    dtype: DType
    order: Order
    is_dense: tuple[bool, ...]  # From the innermost axis out: whether it starts where the one before ends.

    @staticmethod
    def of(spec: Spec) -> tuple[Layout, list[int]]:
        """Also gives the strides that are not dense."""
        order, is_dense, others, end = order_of(spec.shape, spec.strides), [], [], 1
        for axis in reversed(order):
            is_dense.append((stride := spec.strides[axis]) == end)
            others += [] if is_dense[-1] else [stride]
            end = stride * max(spec.shape[axis], 1) or end
        return Layout(spec.dtype, order, tuple(is_dense)), others

    def spec(self, shape: Shape, others: Iterator[int]) -> Spec:
        strides, end = [0] * len(shape), 1
        for axis, is_dense in zip(reversed(self.order), self.is_dense):
            strides[axis] = end if is_dense else next(others)
            end = strides[axis] * max(shape[axis], 1) or end
        return Spec(shape, self.dtype, tuple(strides))


def integers_in(value: Any) -> list[int]:
    """The sizes in an argument such as `5`, `(None, 7)` or a list of shapes."""
    if isinstance(value, (list, tuple)):
        return [number for part in value for number in integers_in(part)]
    return [int(value)] if is_integer(value) else []


def with_integers(value: Any, integers: Iterator[int]) -> Any:
    """The argument with others in their place. Its sequences become tuples."""
    if isinstance(value, (list, tuple)):
        return tuple(with_integers(part, integers) for part in value)
    return next(integers) if is_integer(value) else value


class SizeClass(NamedTuple):
    fixed: tuple[int | None, ...]  # None for the sizes that are symbols.
    function: SizeFunction
    template: Callable[[], Any]  # What was planned, with holes.

    def at(self, sizes: Sizes) -> tuple[Any] | None:
        """What was planned, at these sizes, if they are in the class."""
        if any(fixed is not None and fixed != size for fixed, size in zip(self.fixed, sizes)):
            return None
        values = self.function([size for fixed, size in zip(self.fixed, sizes) if fixed is None])
        return None if values is None else (fill(self.template(), values),)


class Store(Protocol):
    """Classes that outlive the process."""

    def classes(self, kind: Hashable) -> Iterator[SizeClass]: ...

    def find(self, kind: Hashable, sizes: Sizes) -> tuple[SizeClass, Any] | None: ...

    def add(self, kind: Hashable, new: SizeClass) -> None: ...


class _Kind:
    def __init__(self, sizes: Sizes) -> None:
        self.classes: list[SizeClass] = []  # The last that was used comes first.
        self.first_sizes = sizes
        self.varying: set[int] = set()
        self.read: set[int] = set()  # By the user's code, so that a symbol would only slow planning down.

    def notice(self, earlier: Sequence[int | None], sizes: Sizes) -> None:
        self.varying.update(i for i, size in enumerate(sizes) if size != earlier[i])

    def use(self, used: SizeClass) -> None:
        self.classes = [used, *(other for other in self.classes if other is not used)][:_MOST_CLASSES]


class SizeClasses(Generic[T]):
    """What is planned is a tree of plain data (`ir/nested.py`), such as a program."""

    def __init__(self, store: Store | None = None) -> None:
        self._kinds, self._store = PlanCache[_Kind](), store

    def for_arrays(
        self,
        kind: Hashable,
        specs: Sequence[Spec],
        plan: Callable[..., T],
        varying: Sequence[Collection[int]] = (),
        numbers: Sequence[int] = (),
    ) -> T:
        """`plan(specs, *numbers)`. `varying` has each array's axes that will vary, as `numbers` will."""
        layouts, sizes, known = [], [*numbers], set(range(len(numbers)))
        for spec, axes in itertools.zip_longest(specs, varying, fillvalue=()):
            assert isinstance(spec, Spec)
            layout, strides = Layout.of(spec)
            known.update(len(sizes) + axis for axis in axes if axis < len(spec.shape))
            layouts.append(layout)
            sizes += *spec.shape, *strides

        def with_specs(symbols: Sizes) -> T:
            left = iter(symbols[len(numbers) :])
            made = [layout.spec(tuple(itertools.islice(left, len(layout.order))), left) for layout in layouts]
            return plan(made, *symbols[: len(numbers)])

        return self.for_sizes((kind, *layouts), tuple(sizes), with_specs, known)

    def for_sizes(
        self, kind: Hashable, sizes: Sizes, plan: Callable[[Sizes], T], varying: Collection[int]
    ) -> T:
        """`plan(sizes)`, which is called only if no earlier plan serves them."""
        calls = self._kinds.get(kind) or self._kinds.keep(kind, _Kind(sizes))
        calls.varying.update(varying)
        calls.notice(calls.first_sizes, sizes)
        for known in calls.classes:
            if found := known.at(sizes):
                calls.use(known)
                return found[0]  # type: ignore[no-any-return]
        if self._store and (stored := self._store.find(kind, sizes)):
            calls.use(stored[0])
            return stored[1]  # type: ignore[no-any-return]
        for other in self._store.classes(kind) if self._store else ():
            calls.notice(other.fixed, sizes)
        new = _planned(calls, sizes, plan)
        calls.use(new)
        if self._store:
            self._store.add(kind, new)
        found = new.at(sizes)
        assert found, "a plan's guards hold at its own hints"
        return found[0]  # type: ignore[no-any-return]


def _planned(calls: _Kind, sizes: Sizes, plan: Callable[[Sizes], Any]) -> SizeClass:
    """0 and 1 are never symbols, since nearly every pass would have to ask about them."""
    positions = [i for i in sorted(calls.varying - calls.read) if abs(sizes[i]) > 1]
    env = ShapeEnv(tuple(sizes[i] for i in positions))
    symbols = dict(zip(positions, env.inputs))
    function, template = settle(env, plan(tuple(symbols.get(i, size) for i, size in enumerate(sizes))))
    if env.is_read:
        calls.read.update(i for i, symbol in symbols.items() if symbol.low == symbol.high)
    return SizeClass(
        tuple(None if i in symbols else n for i, n in enumerate(sizes)), function, lambda: template
    )
