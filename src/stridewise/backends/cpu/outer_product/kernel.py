"""y[row, column] = sum over pixels of narrow[pixel, row] * wide[pixel, column].

This is the weight gradient of a pointwise convolution on channels-last arrays. Both are far larger than the
result, so neither is packed as a whole. A task *packs* a chunk of its pixels into scratch, the wide array
through its prologue, and adds the chunk's outer products to its own block of one split's result (split-K).
Results are padded to whole tiles, and what the padding holds means nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....ir.dots import Dot
from ....ir.memory import CACHE_LINE
from ....lang.builder import Builder, Int, Value, Variable
from ....lang.memory import Pointer
from ....lang.program import Type
from ....lang.vectors import at_most
from ...shared.access import Fused, Tensor
from ..gemm.kernel import RegisterTile, microkernel_step, prefetch_line
from ..launch import Tasks
from ..loops import Grid, Partition, runs, unravel, vector_loop


class OuterOperand(NamedTuple):
    """One of the two arrays."""

    source: Fused  # Axes (*pixel, channel).
    channels: Int
    blocks: Partition  # Of tiles, along this operand's channels.
    packed_at: Int
    pitch: Int  # Between the packed pixels.


class OuterArguments(NamedTuple):
    narrow: OuterOperand
    wide: OuterOperand
    y: Tensor  # (split, row, column)
    grid: Grid  # (split, block of rows, block of columns)
    pixels: tuple[Int, ...]
    chunks: Partition
    splits: Partition  # Of chunks.


class _Block(NamedTuple):
    """A task's channels of one operand."""

    source: Fused
    first: Value
    width: Value
    packed: Tensor

    @staticmethod
    def of(operand: OuterOperand, number: Value, each: int, scratch: Pointer) -> _Block:
        first, end = (tile * each for tile in operand.blocks.span(number))
        source = operand.source.with_scalars_loaded()
        source = source.moved(*[0] * (len(source.operands[0].strides) - 1), first)
        packed = Tensor(scratch + operand.packed_at, (operand.pitch, 1))
        return _Block(source, first, at_most(end, operand.channels) - first, packed)

    def pack(self, k: Builder, pixels: Sequence[Int], top: Value, bottom: Value, lanes: int) -> None:
        row = k.variable(0)
        with runs(k, top, bottom, pixels) as (index, low, high), k.loop(low, high) as pixel:
            source, target = self.source.at(*index, pixel), self.packed.at(row.value)
            row.value += 1

            def vector(at: Value, width: int, count: Value | None) -> None:
                target.moved(at).store(source.moved(at).load(k, width, count))

            vector_loop(k, k.convert(0), self.width, lanes, vector)


def outer_products(
    k: Builder, tasks: Tasks, schedule: tuple[RegisterTile, Dot | None, int], a: OuterArguments
) -> None:
    """The schedule is the tile, and how many lines of each pixel in the next chunk a tile prefetches."""
    (tile, dot, lines), element = schedule, a.y.data.storage
    scratch, vector = tasks.scratch.viewed_as(element), Type(element, tile.lanes)
    line = CACHE_LINE // scratch.itemsize

    def add_pixels(
        totals: list[list[Variable]], values: Tensor, w: Tensor, depth: Value, ahead: Sequence[Tensor]
    ) -> None:
        fetched = [(k.variable(t.data.address), t.strides[0] * t.data.itemsize) for t in ahead]
        with k.loop(depth) as pixel:
            for position, step in fetched:
                prefetch_line(position, step)
            microkernel_step(
                totals, [values.at(pixel).data + i for i in range(tile.rows)], w.at(pixel).data, dot
            )

    with k.loop(tasks.first, tasks.end) as task:
        split, row_block, column_block = a.grid.coordinates(task)
        narrow = _Block.of(a.narrow, row_block, tile.rows, scratch)
        wide = _Block.of(a.wide, column_block, tile.columns, scratch)
        first, end = a.splits.span(split)
        with k.loop(first, end) as chunk:
            top, bottom = a.chunks.span(chunk)
            for block in (narrow, wide):
                block.pack(k, a.pixels, top, bottom, tile.lanes)
            *index, pixel = unravel(bottom, a.pixels)
            coming = [
                (t.at(*index).moved(pixel), block.width)
                for block in (narrow, wide)
                for t in block.source.along_rows
            ]
            channel = k.variable(0)
            with k.loop(0, wide.width, tile.columns) as column, k.loop(0, narrow.width, tile.rows) as row:
                totals = [[k.variable(0.0, vector) for _ in range(tile.vectors)] for _ in range(tile.rows)]
                arrays = totals, narrow.packed.moved(0, row), wide.packed.moved(0, column), bottom - top
                with k.when((channel.value < wide.width) | (channel.value < narrow.width)):
                    starts = [channel.value + i * line for i in range(lines)]
                    add_pixels(*arrays, [t.moved(0, at_most(at, n - 1)) for at in starts for t, n in coming])
                    channel.value += lines * line
                with k.otherwise():
                    add_pixels(*arrays, [])
                y = a.y.at(split).moved(narrow.first + row, wide.first + column)
                targets = (y.moved(i, j * tile.lanes) for i in range(tile.rows) for j in range(tile.vectors))
                places = list(zip(targets, (total for own in totals for total in own)))
                with k.when(chunk != first):
                    for place, total in places:
                        total.value += place.load(tile.lanes)
                for place, total in places:
                    place.store(total.value)
