"""y[row, column] = sum over pixels of narrow[pixel, row] * wide[pixel, column].

This is the weight gradient of a pointwise convolution on channels-last arrays. Both are far larger than the
result, so neither is packed as a whole. A task adds the outer products of a chunk of its pixels to its own
block of one split's result (split-K). It *packs* the chunk into scratch: the narrow array at once, and the
wide one through its prologue, a panel at a time, which stays in L1. Results are padded to whole tiles, and
what the padding holds means nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....ir.dots import Dot
from ....ir.memory import CACHE_LINE
from ....lang.builder import Builder, Int, Value, Variable, select
from ....lang.memory import Pointer
from ....lang.program import Type
from ....lang.vectors import at_most
from ...shared.access import Fused, Tensor
from ..gemm.kernel import RegisterTile, microkernel_step, prefetch_rows
from ..launch import Tasks
from ..loops import Grid, Partition, Span, runs, unravel, vector_loop

# After so many pixels, about 200 cycles, a tile prefetches a little more of the next chunk.
_PREFETCH_PERIOD = 32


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
    tiles: Value
    packed: Tensor

    @staticmethod
    def of(operand: OuterOperand, number: Value, each: int, scratch: Pointer) -> _Block:
        first, end = (tile * each for tile in operand.blocks.span(number))
        source = operand.source.with_scalars_loaded()
        source = source.moved(*[0] * (len(source.operands[0].strides) - 1), first)
        packed = Tensor(scratch + operand.packed_at, (operand.pitch, 1))
        width = at_most(end, operand.channels) - first
        return _Block(source, first, width, operand.blocks.length(number), packed)

    def pack(
        self, k: Builder, pixels: Sequence[Int], chunk: Span, first: Int, width: Int, lanes: int
    ) -> None:
        """Of its channels, `width` from the `first`."""
        row = k.variable(0)
        with runs(k, *chunk, pixels) as (index, low, high), k.loop(low, high) as pixel:
            source, target = self.source.at(*index, pixel).moved(first), self.packed.at(row.value)
            row.value += 1

            def vector(at: Int, width: int, count: Value | None) -> None:
                target.moved(at).store(source.moved(at).load(k, width, count))

            if isinstance(width, int):
                for at in range(0, width, lanes):
                    vector(at, lanes, None)
            else:
                vector_loop(k, k.convert(0), width, lanes, vector, unrolls=False)


class _NextChunk:
    """Prefetches some channels of some pixels, evenly over so many calls of `advance`."""

    def __init__(self, k: Builder, array: Tensor, channels: Value, pixels: Value, calls: Value) -> None:
        self.k, itemsize = k, array.data.itemsize
        self.width, self.pitch = channels * itemsize, array.strides[0] * itemsize
        self.pixel, self.offset = k.variable(array.data.address), k.variable(0)
        lines = (self.width + (CACHE_LINE - 1)) // CACHE_LINE * pixels
        self.left, self.each = k.variable(lines), (lines + calls - 1) // calls

    def advance(self) -> None:
        lines = at_most(self.each, self.left.value)
        self.left.value -= lines
        with self.k.loop(lines):
            pixel, offset = Pointer(self.pixel.value, "uint8"), self.offset.value
            (pixel + offset).prefetch()
            goes_on = offset + CACHE_LINE < self.width
            self.offset.value = select(goes_on, offset + CACHE_LINE, 0)
            self.pixel.value = (pixel + select(goes_on, 0, self.pitch)).address


def outer_products(
    k: Builder, tasks: Tasks, schedule: tuple[RegisterTile, Dot | None], a: OuterArguments
) -> None:
    (tile, dot), element = schedule, a.y.data.storage
    scratch, vector = tasks.scratch.viewed_as(element), Type(element, tile.lanes)

    def products(values: Tensor, w: Tensor, depth: Value, ahead: list[_NextChunk]) -> list[list[Variable]]:
        totals = [[k.variable(0.0, vector) for _ in range(tile.vectors)] for _ in range(tile.rows)]
        with k.loop(0, depth, _PREFETCH_PERIOD) as first:
            for array in ahead:
                array.advance()
            with k.loop(first, at_most(first + _PREFETCH_PERIOD, depth)) as pixel:
                rows = [values.at(pixel).data + i for i in range(tile.rows)]
                microkernel_step(totals, rows, w.at(pixel).data, dot)
        return totals

    with k.loop(tasks.first, tasks.end) as task:
        split, row_block, column_block = a.grid.coordinates(task)
        narrow = _Block.of(a.narrow, row_block, tile.rows, scratch)
        wide = _Block.of(a.wide, column_block, tile.columns, scratch)
        first, end = a.splits.span(split)
        with k.loop(first, end) as chunk:
            top, bottom = span = a.chunks.span(chunk)
            *index, pixel = unravel(bottom, a.pixels)
            calls = narrow.tiles * wide.tiles * ((bottom - top + (_PREFETCH_PERIOD - 1)) // _PREFETCH_PERIOD)
            ahead = [
                _NextChunk(k, array.at(*index).moved(pixel), block.width, bottom - top, calls)
                for block in (narrow, wide)
                for array in block.source.along_rows
            ]
            narrow.pack(k, a.pixels, span, 0, narrow.width, tile.lanes)
            with k.loop(0, wide.width, tile.columns) as column:
                with k.when(column + tile.columns <= wide.width):
                    wide.pack(k, a.pixels, span, column, tile.columns, tile.lanes)
                with k.otherwise():
                    wide.pack(k, a.pixels, span, column, wide.width - column, tile.lanes)
                with k.loop(0, narrow.width, tile.rows) as row:
                    y = a.y.at(split).moved(narrow.first + row, wide.first + column)
                    prefetch_rows(k, Fused.writing(y), tile.rows, tile.columns)
                    totals = products(narrow.packed.moved(0, row), wide.packed, bottom - top, ahead)
                    with k.when(chunk != first):
                        for i, own in enumerate(totals):
                            for j, total in enumerate(own):
                                total.value += y.moved(i, j * tile.lanes).load(tile.lanes)
                    y.store_tile([[total.value for total in own] for own in totals])
