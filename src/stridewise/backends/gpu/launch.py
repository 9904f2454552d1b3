"""A kernel with its arguments and its number of work-groups."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ir.devices import span_of
from ...ir.dtypes import name_of
from ...ir.plan import Buffer, MemRef
from ...lang.builder import Builder, Value
from ...lang.c import print_c
from ...lang.dialects import Dialect
from ...lang.groups import group_number, item_in_group, next_word
from ...lang.memory import Pointer
from ...lang.program import Function, Type
from .. import cache
from ..shared.arguments import Leaf, outline, received
from .driver import Source
from .index_space import Divisor, Fault, Item

# The report of a bad index has memory of its own, which each call clears.
FAULT_BUFFER, FAULT_BYTES = Buffer("arena", 1), 16
# Under this, sums of a few indices and offsets fit in 32 bits, which a GPU computes several times faster.
_NARROW = 1 << 30


def fault(step: int) -> Fault:
    flag = MemRef(FAULT_BUFFER, 0, (), np.dtype("int32"), ())
    return Fault(flag, MemRef(FAULT_BUFFER, 8, (), np.dtype("int64"), ()), step + 1)


@dataclass(frozen=True)
class Launch:
    kernel: Callable[[Builder, Item, Any, Any], None]
    schedule: object  # Compiled in.
    arguments: Any
    groups: int
    group_size: int
    error: Callable[[int], Exception] | None = None  # For the index that its kernel reports.

    @functools.cached_property
    def _flattened(self) -> tuple[object, list[Leaf]]:
        leaves: list[Leaf] = []
        return outline(self.arguments, leaves), leaves

    @property
    def arrays(self) -> list[Any]:
        """Operands and tables, in the order of the kernel's pointers."""
        return [leaf for leaf in self._flattened[1] if not isinstance(leaf, int)]

    @functools.cached_property
    def index(self) -> Type:
        operands = (leaf for leaf in self.arrays if isinstance(leaf, MemRef))
        spans = (len(span_of(0, operand.shape, operand.strides, 1)) for operand in operands)
        largest = max(self.groups * self.group_size, _largest(self.arguments), *spans)
        return Type("int32" if largest < _NARROW else "int64")

    @property
    def words(self) -> bytes:
        """The end of the kernel's structure, padded as C pads it."""
        numbers = [leaf for leaf in self._flattened[1] if isinstance(leaf, int)] or [0]
        data = np.array(numbers, self.index.element).tobytes()
        return data + bytes(-len(data) % 8)

    def source(self, dialect: Dialect) -> Source:
        details = dialect.name, self.schedule, self._flattened[0], self.group_size, self.index
        name = cache.key(self.kernel.__name__, *details)
        return Source(name, functools.partial(self._text, name, dialect))

    def _text(self, name: str, dialect: Dialect) -> str:
        return print_c(self.trace(), name, dialect, self.group_size, self.index)

    def trace(self) -> Function:
        k = Builder(index=self.index)

        def read(leaf: Leaf) -> Value | Pointer:
            return next_word(k) if isinstance(leaf, int) else Pointer(k.parameter(), name_of(leaf.dtype))

        item = Item(group_number(k), item_in_group(k), self.group_size)
        self.kernel(k, item, self.schedule, received(self.arguments, read))
        return k.program


def _largest(tree: Any) -> int:
    if isinstance(tree, Divisor):
        return _largest(tree.value)
    if isinstance(tree, tuple):
        return max(map(_largest, tree), default=0)
    return abs(tree) if isinstance(tree, int) else tree.size if isinstance(tree, np.ndarray) else 0
