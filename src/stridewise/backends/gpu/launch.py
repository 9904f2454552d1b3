"""A kernel with its arguments and its number of work-groups."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ir.dtypes import name_of
from ...ir.plan import Buffer, MemRef
from ...ir.symbolic import deferred, hint, is_integer, maximum, specialised
from ...lang.alignment import add_aligned_path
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
    aligns: bool = False  # Whether the device needs aligned vectors to move each in one instruction.

    @functools.cached_property
    def _flattened(self) -> tuple[object, list[Leaf]]:
        leaves: list[Leaf] = []
        return outline(self.arguments, leaves), leaves

    @property
    def arrays(self) -> list[Any]:
        """Operands and tables, in the order of the kernel's pointers."""
        return [leaf for leaf in self._flattened[1] if not is_integer(leaf)]

    @functools.cached_property
    def index(self) -> Type:
        operands = (leaf for leaf in self.arrays if isinstance(leaf, MemRef))
        spans = (1 + sum(abs(s) * (n - 1) for n, s in zip(x.shape, x.strides)) for x in operands)
        largest = maximum(self.groups * self.group_size, _largest(self.arguments), *spans)
        return Type("int32" if largest < _NARROW else "int64")

    @property
    def numbers(self) -> list[int]:
        """The end of the kernel's structure, which C does not allow to be empty."""
        return [leaf for leaf in self._flattened[1] if is_integer(leaf)] or [0]

    def source(self, dialect: Dialect) -> Source:
        details = (
            dialect.name,
            specialised(self.schedule),
            self._flattened[0],
            int(self.group_size),
            self.index,
            self.aligns,
        )
        name = cache.key(self.kernel.__name__, *details)
        return Source(name, functools.partial(self._text, name, dialect))

    def _text(self, name: str, dialect: Dialect) -> str:
        return print_c(self.trace(), name, dialect, self.group_size, self.index)

    def trace(self) -> Function:
        k = Builder(index=self.index)

        def read(leaf: Leaf) -> Value | Pointer:
            return next_word(k) if isinstance(leaf, int) else Pointer(k.parameter(), name_of(leaf.dtype))

        item = Item(group_number(k), item_in_group(k), self.group_size)
        self.kernel(k, item, specialised(self.schedule), received(self.arguments, read))
        if self.aligns:
            add_aligned_path(k)
        return k.program


def _largest(tree: Any) -> int:
    if isinstance(tree, Divisor):
        return _largest(tree.value)
    if isinstance(tree, tuple):
        return maximum(0, *map(_largest, tree))
    if is_integer(tree):
        return maximum(tree, -tree)
    return _size_of(tree) if isinstance(hint(tree), np.ndarray) else 0


@deferred
def _size_of(table: Any) -> int:
    return int(table.size)
