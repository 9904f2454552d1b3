"""Attention and its gradients, in the terms of `chunk.py`."""

from __future__ import annotations

from typing import Any, NamedTuple

from ....lang.builder import Builder, Int, Value, fma
from ....lang.memory import Pointer
from ...shared.access import Fused, Tensor
from ..launch import Tasks
from ..loops import vector_loop
from .chunk import AttentionArguments, AttentionSchedule, Chunk
from .matrices import accumulate, clear, copy_transposed, multiply


class Gradients(NamedTuple):
    result: Any
    # Where those of q, k and v start in it, each with its strides along (split, head, token, channel).
    parts: tuple[tuple[Int, tuple[Int, ...]], ...]
    keeps_scores: Int  # 1 if scratch holds a chunk's scores for all keys, and 0 if it holds one block's.


def attention(
    k: Builder,
    tasks: Tasks,
    s: AttentionSchedule,
    arguments: tuple[AttentionArguments, Fused, Pointer | None],
) -> None:
    """A task is one chunk."""
    a, y, key_factor = arguments
    with k.loop(tasks.first, tasks.end) as task:
        *head, number = a.grid.coordinates(task)
        chunk = Chunk(k, s, a, tasks, head, task // a.grid.extents[-1], number * a.chunk)
        m = chunk.scratch
        with chunk.blocks() as block:
            chunk.pack_keys(block, key_factor.load() if key_factor else None)
            chunk.pack_values(block)
            # All panels use the same columns of scores, which so stay in L1.
            with chunk.panels(block) as panel:
                chunk.score(panel, m.scores)
                chunk.exponentiate(panel, m.scores, drops=True)

                def rescale(place: Tensor, column: Value, product: Value) -> Value:
                    return fma(place.load(chunk.lanes), chunk.load(m.factor, panel.left + column), product)

                chunk.add_weighted(panel, m.v, a.value_channels, m.scores, rescale)
        chunk.normalise()
        copy_transposed(k, m.sums, m.q, a.value_channels, chunk.queries, chunk.lanes)
        results = y.with_scalars_loaded().at(*head).moved(chunk.first)
        with k.loop(chunk.queries) as query:

            def store(at: Value, lanes: int, count: Value | None) -> None:
                results.moved(query, at).store(k, lanes, count, m.q.moved(query, at).load(lanes))

            vector_loop(k, k.convert(0), k.convert(a.value_channels), chunk.lanes, store, unrolls=False)


def attention_gradients(
    k: Builder, tasks: Tasks, s: AttentionSchedule, arguments: tuple[AttentionArguments, Gradients]
) -> None:
    """A task is one *split* of a head: every so many chunks, which add to its own gradients of k and v.

    Each chunk walks the keys twice, first for the peaks and totals.
    """
    a, g = arguments
    splits, lanes = a.grid.extents[-1], s.tiles[0].lanes
    with k.loop(tasks.first, tasks.end) as task:
        *head, number = a.grid.coordinates(task)
        dq, dk, dv = (Tensor(g.result + start, strides) for start, strides in g.parts)
        dq, dk, dv = dq.at(0, task // splits), dk.at(number, task // splits), dv.at(number, task // splits)
        clear(k, dk, a.keys, a.channels, lanes)
        clear(k, dv, a.keys, a.value_channels, lanes)
        with k.loop(number * a.chunk, a.queries, k.convert(splits) * a.chunk) as first:
            chunk = Chunk(k, s, a, tasks, head, task // splits, first)
            m, keeps = chunk.scratch, k.convert(g.keeps_scores)
            chunk.pack_dy()
            with chunk.blocks() as block:
                chunk.pack_keys(block)
                with chunk.panels(block) as panel:
                    scores = m.scores.moved(block.first * keeps, panel.left)
                    chunk.score(panel, scores)
                    chunk.exponentiate(panel, scores)
                    peaks = m.block_peaks.moved(block.first // s.block * keeps)
                    with chunk.vectors(panel) as (_, query):
                        peaks.moved(0, query).store(chunk.load(m.peak, query))
            with chunk.blocks() as block:
                chunk.pack_keys(block)
                chunk.pack_values(block)
                weights = m.scores.moved(block.first * keeps)
                with chunk.panels(block) as panel:
                    chunk.differentiate(panel, weights.moved(0, panel.left), keeps)
                for rows, columns, channels, total in (
                    (weights, m.dy, a.value_channels, dv),
                    (m.d_scores, m.q, a.channels, dk),
                ):
                    shape = block.keys, chunk.queries, channels
                    multiply(k, s.tiles, (rows, columns, total.moved(block.first)), shape, accumulate)
            copy_transposed(k, m.sums, dq.moved(first), a.channels, chunk.queries, lanes)
