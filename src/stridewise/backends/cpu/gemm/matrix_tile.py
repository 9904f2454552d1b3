"""The GEMM's microkernel on matrix registers: two by two of sums, two of x and two of the weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ....ir.dots import Dot
from ....lang.builder import Builder, Int, Value, select
from ....lang.matrices import SIDE, Matrix, matrices
from ....lang.program import Type
from ....lang.vectors import at_most, first_lanes
from ...shared.access import Tensor, local_rows


class MatrixTile(NamedTuple):
    """The upper matrices take a tile's first rows and the lower its last. In a short tile they overlap."""

    k: Builder
    sums: Sequence[Sequence[Matrix]]
    xs: Sequence[Matrix]
    ws: Sequence[Matrix]

    def for_columns(self, columns: int) -> MatrixTile:
        count = 1 if columns <= SIDE else 2
        return self._replace(sums=[line[:count] for line in self.sums], ws=self.ws[:count])

    def multiply(
        self, x: Tensor, w: Tensor, rows: Value, depth: Int, y: Tensor, prefetch: Callable[[], None]
    ) -> None:
        """y = x @ w, all with contiguous rows. It calls `prefetch` once for each step of depth."""
        k = self.k
        tops, rest = (k.convert(0), rows - self.xs[0].rows), k.convert(depth) % SIDE
        whole = depth - rest

        def add(x: Tensor, w: Tensor) -> None:
            for number, matrix in enumerate(self.ws):
                matrix.load(w.moved(0, number * SIDE).data, w.strides[0])
            for top, matrix, line in zip(tops, self.xs, self.sums):
                matrix.load(x.moved(top).data, x.strides[0])
                for sums, weights in zip(line, self.ws):
                    sums.add_product(matrix, weights)

        for line in self.sums:
            for sums in line:
                sums.clear()
        with k.loop(0, whole, SIDE) as first:
            add(x.moved(0, first), w.moved(first))
            for _ in range(SIDE):
                prefetch()
        with k.when(rest > 0):
            add(*self._filled_up(x.moved(0, whole), w.moved(whole), rows, rest))
        for top, line in zip(tops, self.sums):
            for number, sums in enumerate(line):
                sums.store(y.moved(top, number * SIDE).data, y.strides[0])

    def _filled_up(self, x: Tensor, w: Tensor, rows: Value, depth: Value) -> tuple[Tensor, Tensor]:
        """Copies of the last few steps of depth. Both end in zeros, so no infinity meets one."""
        k, element, columns = self.k, w.data.storage, len(self.ws) * SIDE
        zeros = k.convert(0, Type(element, SIDE))
        x_copy, w_copy = local_rows(k, element, 2 * SIDE, SIDE), local_rows(k, element, SIDE, columns)
        with k.loop(rows) as row:
            x_copy.at(row).store(select(first_lanes(depth, SIDE), x.at(row).data.load(SIDE, depth), zeros))
        with k.loop(SIDE) as step:
            for column in range(0, columns, SIDE):
                weights = w.moved(at_most(step, depth - 1), column).load(SIDE)
                w_copy.moved(step, column).store(select(step < depth, weights, zeros))
        return x_copy, w_copy


@contextmanager
def matrix_tile(k: Builder, dot: Dot, shortest: Int) -> Iterator[MatrixTile]:
    """For tiles of `shortest` rows or one more, and at most 32."""
    rows = at_most(shortest, SIDE)
    with matrices(k, dot, [rows] * 6 + [SIDE] * 2) as registers:
        yield MatrixTile(k, (registers[:2], registers[2:4]), registers[4:6], registers[6:])
