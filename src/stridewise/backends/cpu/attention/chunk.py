"""Attention in tiles, with a running softmax (Milakov and Gimelshein, 2018; Dao and others, 2022).

A *chunk* of one head's queries meets its keys a *block* at a time. Vectors run along the queries, so the
scores have a row for each key, and the softmax never combines a vector's lanes. A chunk is walked in *panels*
of a register tile's width. For each query, the *peak* is its largest score so far, and the *total* is the sum
of exp(score - peak).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ....lang.builder import Builder, Int, Value, fma, select
from ....lang.functions import exp_of_nonpositive
from ....lang.vectors import at_least, at_most, join, lane_numbers, split
from ....primitives.attention import Operands, Weighting
from ...shared.access import Fused, Tensor, is_fixed
from ...shared.attention import gain, is_kept, lowest, masked, of_head, reciprocal
from ..gemm.kernel import RegisterTile
from ..launch import Tasks
from ..loops import INTERLEAVED, Grid
from .matrices import (
    Update,
    accumulate,
    clear,
    copy_transposed,
    multiply,
    overwrite,
    pack,
    transposed_block,
    turned,
)


class AttentionSchedule(NamedTuple):
    weighting: Weighting
    element: str
    tiles: tuple[RegisterTile, ...]  # By rising vectors.
    block: int  # Keys.
    pitch: int  # Of each matrix in scratch that has a column for each query.


class Scratch(NamedTuple):
    """The matrices in scratch, and their axes. The kernel gets each one's offset."""

    q: Any  # (query, channel)
    k: Any  # (key, channel)
    v: Any
    mask: Any  # (a vector's queries, key)
    q_columns: Any  # (channel, query)
    sums: Any  # (channel, query): the result, or q's gradient.
    scores: Any  # (key, query)
    peak: Any  # (1, query)
    total: Any
    factor: Any  # What a new peak multiplies the sums by.
    # The rest are for the gradient alone.
    dy: Any = 0  # (query, channel)
    dy_columns: Any = 0
    d_scores: Any = 0  # (key, query)
    delta: Any = 0  # (1, query)
    block_peaks: Any = 0  # (block, query)


class AttentionArguments(NamedTuple):
    operands: Operands  # With q as a prologue.
    grid: Grid  # The leading axes, and then the chunks, or for a gradient the splits.
    queries: Int
    keys: Int
    channels: Int
    value_channels: Int
    chunk: Int  # Queries, in whole panels.
    offsets: Scratch
    channel_pitch: Int  # Of each matrix in scratch that has a column for each channel.


class _Block(NamedTuple):
    first: Value
    keys: Value


class _Panel(NamedTuple):
    block: _Block
    left: Value  # Its first query, counted within the chunk.
    queries: Value
    keys: Value  # Those of the block that any of its queries sees. There may be none.


class Chunk:
    """The steps that the kernels are made of."""

    def __init__(
        self,
        k: Builder,
        s: AttentionSchedule,
        a: AttentionArguments,
        tasks: Tasks,
        head: list[Value],
        head_number: Value,
        first: Value,
    ) -> None:
        """Packs its queries, and starts their sums."""
        self.k, self.s, self.a, self.first, self.lanes = k, s, a, first, s.tiles[0].lanes
        self.queries, self.first_row = at_most(a.queries - first, a.chunk), head_number * a.queries + first
        x = of_head(a.operands, head)
        by_query = {name: own.moved(first) for name in ("q", "dy", "delta") if (own := getattr(x, name))}
        self.operands = x._replace(masks=tuple(mask.moved(first) for mask in x.masks), **by_query)
        pitches = dict.fromkeys(("q", "k", "v", "dy"), a.channel_pitch) | {"mask": s.block}
        start = tasks.scratch.viewed_as(s.element)
        self.scratch = m = Scratch(
            *(Tensor(start + at, (pitches.get(name, s.pitch), 1)) for name, at in a.offsets._asdict().items())
        )
        pack(k, self.operands.q.with_scalars_loaded(), m.q, self.queries, a.channels, self.lanes)
        copy_transposed(k, m.q, m.q_columns, self.queries, a.channels, self.lanes)
        clear(k, m.sums, at_least(k.convert(a.channels), a.value_channels), self.queries, self.lanes)
        clear(k, m.peak, 1, self.queries, self.lanes, lowest(s.element))
        clear(k, m.total, 1, self.queries, self.lanes)

    def load(self, row: Tensor, query: Value) -> Value:
        return row.moved(0, query).load(self.lanes)

    @contextmanager
    def blocks(self) -> Iterator[_Block]:
        keys = at_most(self.first + self.queries, self.a.keys) if self.s.weighting.is_causal else self.a.keys
        with self.k.loop(0, keys, self.s.block) as first:
            yield _Block(first, at_most(keys - first, self.s.block))

    @contextmanager
    def panels(self, block: _Block) -> Iterator[_Panel]:
        width = self.s.tiles[-1].columns
        with self.k.loop(0, self.queries, width) as left:
            queries, keys = at_most(self.queries - left, width), block.keys
            if self.s.weighting.is_causal:
                keys = at_most(at_least(self.first + left + queries - block.first, 0), keys)
            yield _Panel(block, left, queries, keys)

    @contextmanager
    def vectors(self, panel: _Panel) -> Iterator[tuple[Value, Value]]:
        """Yields each one's first query, counted within the panel and within the chunk."""
        with self.k.loop(0, panel.queries, self.lanes) as column:
            yield column, panel.left + column

    def pack_keys(self, block: _Block, factor: Value | None = None) -> None:
        keys = Fused.reading(self.operands.k.moved(block.first))
        pack(self.k, keys, self.scratch.k, block.keys, self.a.channels, self.lanes, factor)

    def pack_values(self, block: _Block) -> None:
        values = Fused.reading(self.operands.v.moved(block.first))
        pack(self.k, values, self.scratch.v, block.keys, self.a.value_channels, self.lanes)

    def score(self, panel: _Panel, scores: Tensor) -> None:
        k, m, weighting = self.k, self.scratch, self.s.weighting
        shape = panel.keys, self.a.channels, panel.queries

        def scaled(place: Tensor, column: Value, product: Value) -> Any:
            return weighting.scaled(product, self.operands.scales)

        multiply(k, self.s.tiles, (m.k, m.q_columns.moved(0, panel.left), scores), shape, scaled)
        if not (weighting.fills or weighting.is_causal):
            return
        with self.vectors(panel) as (column, query):
            for mask, fill in zip(self.operands.masks, weighting.fills):
                self._mask(panel, scores.moved(0, column), mask.moved(query, panel.block.first), fill, query)
            if weighting.is_causal:
                diagonal = self.first + query - panel.block.first
                with k.loop(at_least(diagonal + 1, 0), panel.keys) as key:
                    place, sees = (
                        scores.moved(key, column),
                        lane_numbers(k, self.lanes) >= (key - diagonal).cast("int32"),
                    )
                    place.store(select(sees, place.load(self.lanes), -math.inf))

    def _mask(self, panel: _Panel, scores: Tensor, mask: Tensor, fill: float, query: Value) -> None:
        k, lanes, packed = self.k, self.lanes, self.scratch.mask

        def apply(place: Tensor, value: Value) -> None:
            place.store(masked(place.load(lanes), value, fill))

        if is_fixed(mask.strides[0], 0):
            with k.loop(panel.keys) as key:
                apply(scores.moved(key), mask.moved(0, key).load().splat(lanes))
            return
        pack(k, Fused.reading(mask), packed, at_most(self.queries - query, lanes), panel.keys, lanes)
        with k.loop(0, panel.keys, lanes) as key:
            for number, value in enumerate(transposed_block(packed.moved(0, key), lanes)):
                apply(scores.moved(key).moved(number), value != 0 if mask.data.storage == "bool" else value)

    def exponentiate(self, panel: _Panel, scores: Tensor, drops: bool = False, sums: bool = True) -> None:
        """Makes each score exp(score - peak), and with `sums` brings the peaks and totals up to date.

        It takes several keys at once, since one exp is a long chain of instructions.
        """
        k, m, lanes, group = self.k, self.scratch, self.lanes, range(INTERLEAVED)
        with self.vectors(panel) as (column, query):
            line, before = scores.moved(0, column), self.load(m.peak, query)
            for number in group[:-1]:  # They fill up the last group.
                line.moved(panel.keys).moved(number).store(k.convert(-math.inf, before.type))

            def load_group(key: Value) -> Value:
                return join([line.moved(key).moved(number).load(lanes) for number in group])

            peaks = k.variable(join([before] * INTERLEAVED))
            with k.loop(0, panel.keys, INTERLEAVED) as key:
                peaks.value = at_least(peaks.value, load_group(key))
            peak = functools.reduce(at_least, split(peaks.value, INTERLEAVED))
            totals = k.variable(0.0, before.type)
            with k.loop(0, panel.keys, INTERLEAVED) as key:
                powers = split(exp_of_nonpositive(load_group(key) - join([peak] * INTERLEAVED)), INTERLEAVED)
                totals.value += sum(powers[1:], powers[0])
                for number, power in enumerate(powers):
                    line.moved(key).moved(number).store(power)
            if sums:
                factor = exp_of_nonpositive(before - peak)
                total = fma(self.load(m.total, query), factor, totals.value)
                for row, value in ((m.peak, peak), (m.total, total), (m.factor, factor)):
                    row.moved(0, query).store(value)
            if drops and self.operands.dropout:
                with k.loop(panel.keys) as key:
                    line.moved(key).store(line.moved(key).load(lanes) * self._kept(panel, query, key))

    def _kept(self, panel: _Panel, query: Value, key: Value) -> Value:
        """1 where dropout keeps a weight, and otherwise 0."""
        rows = lane_numbers(self.k, self.lanes).bitcast("uint32") + (self.first_row + query).cast("uint32")
        return is_kept(self.operands.dropout, rows, panel.block.first + key).cast(self.s.element)

    def add_weighted(
        self, panel: _Panel, rows: Tensor, channels: Int, weights: Tensor, update: Update
    ) -> None:
        """Adds the block's keys or values to the sums."""
        matrices = turned(rows), weights, self.scratch.sums.moved(0, panel.left)
        multiply(self.k, self.s.tiles, matrices, (channels, panel.keys, panel.queries), update)

    def normalise(self) -> None:
        k, m = self.k, self.scratch
        with k.loop(0, self.queries, self.lanes) as query:
            factor = reciprocal(self.load(m.total, query), self.s.weighting)
            with k.loop(self.a.value_channels) as channel:
                place = m.sums.moved(channel, query)
                y = place.load(self.lanes) * factor
                place.store(select(factor > 0, y, 0.0) if self.s.weighting.zeroes == "all" else y)

    def pack_dy(self) -> None:
        k, m, channels = self.k, self.scratch, self.a.value_channels
        pack(k, Fused.reading(self.operands.dy), m.dy, self.queries, channels, self.lanes)
        copy_transposed(k, m.dy, m.dy_columns, self.queries, channels, self.lanes)
        with k.loop(self.queries) as query:
            m.delta.moved(0, query).store(self.operands.delta.moved(query).load())

    def differentiate(self, panel: _Panel, scores: Tensor, keeps: Value) -> None:
        """Turns the first walk's powers into weights, makes the scores' gradient, and adds to q's."""
        k, m, lanes, d_scores = self.k, self.scratch, self.lanes, self.scratch.d_scores.moved(0, panel.left)
        with k.when(keeps == 0):
            self.score(panel, scores)
            self.exponentiate(panel, scores, sums=False)
        shape = panel.keys, self.a.value_channels, panel.queries
        multiply(k, self.s.tiles, (m.v, m.dy_columns.moved(0, panel.left), d_scores), shape, overwrite)
        with self.vectors(panel) as (column, query):
            # Scores that were made again are measured from the final peak, which is the last block's.
            then = self.load(m.block_peaks.moved(panel.block.first // self.s.block * keeps), query)
            factor = exp_of_nonpositive(then - self.load(m.peak, query))
            factor *= reciprocal(self.load(m.total, query), self.s.weighting)
            delta, gained = self.load(m.delta, query), gain(self.operands.scales)
            with k.loop(panel.keys) as key:
                weight, slope = (
                    scores.moved(key, column).load(lanes) * factor,
                    d_scores.moved(key, column).load(lanes),
                )
                kept = self._kept(panel, query, key) if self.operands.dropout else 1.0
                scores.moved(key, column).store(weight * kept)
                d_scores.moved(key, column).store(weight * (slope * kept - delta) * gained)
        if self.s.weighting.is_causal:
            # The gradients of k and v take all panels at once, and their last tile passes the block's end.
            end = (panel.block.keys + (self.s.tiles[0].rows - 1)) & -self.s.tiles[0].rows
            for matrix in (scores, d_scores):
                clear(k, matrix.moved(panel.keys), end - panel.keys, panel.queries, lanes)
        self.add_weighted(panel, m.k, self.a.channels, d_scores, accumulate)
