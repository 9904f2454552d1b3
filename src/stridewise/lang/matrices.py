"""Matrix registers, as in Intel's AMX, and the widening dot product (`ir/dots.py`) of two of them.

A matrix is up to 16 rows of 16 words. Where the target has no such registers, they lie in local memory.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ..ir.dots import Dot
from .builder import Builder, Int, Value
from .memory import Pointer, local_array
from .narrow import multiply_add
from .program import Type

SIDE = 16
_REGISTERS = 8


class Matrix(NamedTuple):
    k: Builder
    dot: Dot
    number: int
    rows: Int
    memory: Pointer | None  # If it stands in for the register.

    def clear(self) -> None:
        if self.memory is None:
            self.k.do("matrix_clear", detail=self.number)
            return
        with self.k.loop(self.rows) as row:
            (self.memory + row * SIDE).store(self._zeros)

    def load(self, start: Pointer, pitch: Int) -> None:
        if self.memory is None:
            self.k.do("matrix_load", start.address, self.k.convert(pitch * 4), detail=self.number)
            return
        with self.k.loop(self.rows) as row:
            (self.memory + row * SIDE).store((start + row * pitch).load(SIDE))

    def store(self, start: Pointer, pitch: Int) -> None:
        if self.memory is None:
            self.k.do("matrix_store", start.address, self.k.convert(pitch * 4), detail=self.number)
            return
        with self.k.loop(self.rows) as row:
            (start + row * pitch).store((self.memory + row * SIDE).load(SIDE))

    def add_product(self, x: Matrix, w: Matrix) -> None:
        """The 16 words of a row are summed apart, and then added. So a long sum is blocked."""
        if self.memory is None or x.memory is None or w.memory is None:
            self.k.do("matrix_dot", detail=(self.dot, self.number, x.number, w.number))
            return
        with self.k.loop(self.rows) as row:
            total, sums = self.k.variable(self._zeros), self.memory + row * SIDE
            with self.k.loop(SIDE) as step:
                value = (x.memory + row * SIDE + step).load()
                multiply_add(total, value, (w.memory + step * SIDE).load(SIDE), self.dot)
            sums.store(sums.load(SIDE) + total.value)

    @property
    def _zeros(self) -> Value:
        return self.k.convert(0, Type(self.dot.element, SIDE))


@contextmanager
def matrices(k: Builder, dot: Dot, rows: Sequence[Int]) -> Iterator[list[Matrix]]:
    """Up to eight, with so many rows each. The thread's registers are released afterwards."""
    if dot not in k.matrix_dots:
        yield [Matrix(k, dot, n, x, local_array(k, dot.element, SIDE * SIDE)) for n, x in enumerate(rows)]
        return
    # The layout of `ldtilecfg`: a palette, the bytes in each register's rows, and then their numbers.
    widths = [4 * SIDE * (number < len(rows)) for number in range(_REGISTERS)]
    layout = local_array(k, "uint8", 64)
    for at, word in enumerate(struct.unpack("<8q", struct.pack("<B15x8H32x", 1, *widths))):
        (layout.viewed_as("int64") + at).store(k.convert(word))
    for number, count in enumerate(rows):
        (layout + 48 + number).store(k.convert(count).cast("uint8"))
    k.do("matrix_configure", layout.address)
    yield [Matrix(k, dot, number, count, None) for number, count in enumerate(rows)]
    k.do("matrix_release")
