"""Small matrices in scratch: copying them in, transposing them and multiplying them.

Each has room for whole register tiles and whole vectors. What lies past its rows and columns may be any
value, and never reaches one inside them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ....lang.builder import Builder, Int, Value
from ....lang.program import Type
from ....lang.vectors import transpose
from ...shared.access import Fused, Tensor
from ..gemm.kernel import RegisterTile, microkernel_step
from ..loops import vector_loop

Update = Callable[[Tensor, Value, Value], Value]  # From a vector's place, its column and its product.


def pack(
    k: Builder,
    source: Fused,
    target: Tensor,
    rows: Int,
    columns: Int,
    lanes: int,
    factor: Value | None = None,
) -> None:
    """Copies from any strides and any type."""
    with k.loop(rows) as row:

        def vector(at: Value, width: int, count: Value | None) -> None:
            value = source.moved(row, at).load(k, width, count).cast(target.data.storage)
            target.moved(row, at).store(value if factor is None else value * factor)

        vector_loop(k, k.convert(0), k.convert(columns), lanes, vector)


def transposed_block(source: Tensor, lanes: int) -> list[Value]:
    return transpose([source.moved(row).load(lanes) for row in range(lanes)])


def copy_transposed(k: Builder, source: Tensor, target: Tensor, rows: Int, columns: Int, lanes: int) -> None:
    """The rows and columns are those of the source."""
    with k.loop(0, rows, lanes) as row, k.loop(0, columns, lanes) as column:
        for number, vector in enumerate(transposed_block(source.moved(row, column), lanes)):
            target.moved(column, row).moved(number).store(vector)


def clear(k: Builder, target: Tensor, rows: Int, columns: Int, lanes: int, value: float = 0.0) -> None:
    with k.loop(rows) as row, k.loop(0, columns, lanes) as column:
        target.moved(row, column).store(k.convert(value, Type(target.data.storage, lanes)))


def turned(matrix: Tensor) -> Tensor:
    return Tensor(matrix.data, matrix.strides[::-1])


def overwrite(place: Tensor, column: Value, product: Value) -> Value:
    return product


def accumulate(place: Tensor, column: Value, product: Value) -> Value:
    return place.load(product.type.lanes) + product


def multiply(
    k: Builder,
    tiles: Sequence[RegisterTile],
    matrices: tuple[Tensor, Tensor, Tensor],
    shape: tuple[Int, Int, Int],
    update: Update,
) -> None:
    """`c = update(a @ b)`, for a shape of (rows, depth, columns). Only `a` may be `turned`.

    `tiles` has one for each number of vectors, up to a panel's.
    """
    (a, b, c), (rows, depth, columns), widest = matrices, shape, tiles[-1]
    lanes = widest.lanes
    with k.loop(0, columns, widest.columns) as column:
        for tile in tiles:
            is_needed = columns - column > tile.columns - lanes
            fits = is_needed if tile is widest else is_needed & (columns - column <= tile.columns)
            with k.when(fits), k.loop(0, rows, tile.rows) as row:
                type = Type(c.data.storage, lanes)
                totals = [[k.variable(0.0, type) for _ in range(tile.vectors)] for _ in range(tile.rows)]
                with k.loop(depth) as step:
                    values = [a.moved(row).moved(i).moved(0, step).data for i in range(tile.rows)]
                    microkernel_step(totals, values, b.moved(0, column).moved(step).data)
                for i, line in enumerate(totals):
                    for j, total in enumerate(line):
                        place = c.moved(row, column).moved(i, j * lanes)
                        place.store(update(place, column + j * lanes, total.value))
