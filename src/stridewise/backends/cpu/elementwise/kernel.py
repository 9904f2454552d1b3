"""Elementwise work on broadcast operands."""

from __future__ import annotations

from typing import NamedTuple

from ....lang.builder import Builder, Int, Value, select
from ....lang.vectors import at_most, join, transpose
from ...shared.access import Fused, Tensor, is_fixed
from ..launch import Tasks
from ..loops import Partition, runs, vector_loop


class ElementwiseArguments(NamedTuple):
    y: Fused
    extents: tuple[Int, ...]
    size: Int
    task_size: Int


def elementwise(k: Builder, tasks: Tasks, lanes: int, a: ElementwiseArguments) -> None:
    """A task is a range of elements, in the order in which they lie in the result."""
    y = a.y.with_scalars_loaded()
    with runs(k, *tasks.span(a.task_size, a.size), a.extents) as (index, low, high):
        line = y.at(*index)

        def vector(at: Value, width: int, count: Value | None) -> None:
            line.moved(at).store(k, width, count)

        vector_loop(k, low, high, lanes, vector, unrolls=False, overlaps=True)


def interleaving(k: Builder, tasks: Tasks, schedule: tuple[int, int], a: ElementwiseArguments) -> None:
    """For results with a short innermost axis, such as RGB. That axis is y's first, and not in `extents`."""
    (lanes, members), y = schedule, a.y.with_scalars_loaded()
    interleaved = [member * lanes + lane for lane in range(lanes) for member in range(members)]
    with runs(k, *tasks.span(a.task_size, a.size), a.extents) as (index, low, high):
        lines = [y.at(member, *index) for member in range(members)]
        with k.when(high - low >= lanes), k.loop(low, high, lanes) as element:
            at = at_most(element, high - lanes)  # The last vector overlaps the one before.
            values = [line.evaluate(k, [t.moved(at).load(lanes) for t in line.operands]) for line in lines]
            for tensor, vectors in zip(lines[0].results, zip(*values)):
                target = tensor.moved(at).data
                target.store(join([vector.splat(lanes) for vector in vectors]).shuffle(interleaved))
        with k.otherwise(), k.loop(low, high) as at, k.loop(members) as member:
            y.at(member, *index).moved(at).store(k, 1)


class TransposeArguments(NamedTuple):
    y: Fused
    extents: tuple[Int, ...]  # The outer axes, blocks of rows and blocks of columns.
    rows: Int
    columns: Int
    row_blocks: Partition  # Of the whole tiles. The last block also takes what is left.
    column_blocks: Partition
    size: Int  # In blocks.
    task_size: Int


def transposing(k: Builder, tasks: Tasks, tile: tuple[int, int, int], a: TransposeArguments) -> None:
    """For operands whose contiguous axis is not the result's.

    `tile` is a vector's lanes, and then a tile's rows and columns: as many, unless the whole axis has fewer.
    """
    (lanes, height, width), y = tile, a.y.with_scalars_loaded()

    def span(block: Value, cut: Partition, blocks: Int, length: Int, side: int) -> tuple[Value, Value]:
        low, high = cut.span(block)
        return low * side, select(block + 1 == blocks, length, high * side)

    def load(tensor: Tensor) -> list[Value]:
        rows, columns = tensor.strides
        if is_fixed(rows, 1) and not (is_fixed(columns, 0) or is_fixed(columns, 1)):
            transposed = Tensor(tensor.data, (columns, rows))
            return transpose([transposed.at(min(n, width - 1)).load(lanes, height) for n in range(lanes)])
        return [tensor.at(row).load(lanes, width) for row in range(height)]

    with (
        runs(k, *tasks.span(a.task_size, a.size), a.extents) as ((*outer, row_block), first, end),
        k.loop(first, end) as column_block,
    ):
        top, bottom = span(row_block, a.row_blocks, a.extents[-2], a.rows, height)
        left, right = span(column_block, a.column_blocks, a.extents[-1], a.columns, width)
        plane = y.at(*outer)
        with k.loop(top, bottom, height) as row, k.loop(left, right, width) as column:
            # The last tile overlaps the one before, which the same task has just written.
            here = plane.moved(at_most(row, bottom - height), at_most(column, right - width))
            tiles = [load(tensor) for tensor in here.operands]
            for i in range(height):
                for tensor, value in zip(here.results, here.evaluate(k, [rows[i] for rows in tiles])):
                    tensor.at(i).store(value.splat(lanes), width)
