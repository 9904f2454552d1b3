"""Attention and its gradients. One kernel serves any numbers of heads, tokens and channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ....ir.dtypes import DType, name_of
from ....ir.layout import Range, Shape, Strides, ceil_div, round_up
from ....ir.node import Node, Spec, apply
from ....ir.plan import Expression, MemRef, Step
from ....ir.symbolic import is_static, less, maximum, minimum, select
from ....primitives.attention import Attention, AttentionGradient, Weighting, multiplies_by_number
from ....primitives.views import Slice, reshape
from ...shared.access import Tensor
from ...shared.arguments import Fixed
from ...shared.attention import as_stored, tensors
from ...shared.steps import standing_for
from ..algorithm import FEWEST_SPLITS, MANY_TASKS, CpuAlgorithm, bind, lanes_for, tensor
from ..gemm.kernel import RegisterTile
from ..gemm.tiling import odd_lines, tiles_for
from ..launch import Launch
from ..loops import INTERLEAVED, Grid
from ..reduce.schedule import sum_splits
from .chunk import AttentionArguments, AttentionSchedule, Scratch
from .kernel import Gradients, attention, attention_gradients

# A panel's scores for a block take 16 KB on AVX2, which is half of L1.
_BLOCK = 128
# Each chunk packs all keys and values again, which for this many queries costs about 2% of the arithmetic.
# Every panel's width divides it.
_CHUNK = 96
# The gradient keeps a chunk's scores between its two walks for so many keys, in 2 MB of scratch. Beyond that
# it computes them again, which is a sixth product beside five.
_MOST_KEPT_KEYS = 4096
# Each split of a head has its own gradients of k and v, so there are few, and only where heads are few.
_MOST_SPLITS, _ENOUGH_HEADS = 4, 16
# Each matrix has room for a multiple of this many rows and channels: every tile's rows, and any lanes.
_ROOM = 16


class _Tiled(CpuAlgorithm):
    weighting: Weighting

    @property
    def name(self) -> str:
        return "attention"

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        return True

    def _schedule(self, dtype: DType, most_queries: int) -> AttentionSchedule:
        """A tile has 4 or 8 rows, which divide the usual numbers of channels."""
        lanes = lanes_for(dtype)
        tiles = (RegisterTile(8 if x.rows == 8 else 4, x.vectors, lanes) for x in tiles_for(3 * lanes, lanes))
        pitch = odd_lines(most_queries, dtype.itemsize)
        return AttentionSchedule(self.weighting, name_of(dtype), tuple(tiles), _BLOCK, pitch)

    def _arguments(
        self,
        prologue: Expression,
        others: Sequence[MemRef],
        s: AttentionSchedule,
        chunk: int,
        parts: int,
        kept: int | None,
    ) -> tuple[AttentionArguments, int]:
        """With the bytes of scratch. `kept` is None but for a gradient, which keeps so many keys' scores."""
        q, (k, v, *_), itemsize = prologue.operands[0], others, np.dtype(s.element).itemsize
        channels = round_up(maximum(q.shape[-1], v.shape[-1]), _ROOM)
        channel_pitch = odd_lines(channels, itemsize)
        by_query, by_key = round_up(chunk, _ROOM) * channel_pitch, _BLOCK * channel_pitch
        by_channel = channels * s.pitch
        scores = ((_BLOCK if kept is None else kept) + INTERLEAVED) * s.pitch
        sizes = [by_query, by_key, by_key, _ROOM * _BLOCK, by_channel, by_channel, scores, *[s.pitch] * 3]
        if kept is not None:
            sizes += by_query, by_channel, _BLOCK * s.pitch, s.pitch, kept // _BLOCK * s.pitch
        *offsets, end = itertools.accumulate(sizes, initial=0)
        operands = tensors(self.weighting, [q, *others], _tensor)
        arguments = AttentionArguments(
            operands._replace(q=bind(prologue, _strides)),
            Grid.of([*q.shape[:-2], parts]),
            queries=q.shape[-2],
            keys=k.shape[-2],
            channels=q.shape[-1],
            value_channels=v.shape[-1],
            chunk=chunk,
            offsets=Scratch(*offsets),
            channel_pitch=channel_pitch,
        )
        return arguments, end * itemsize


def _strides(array: MemRef) -> Strides:
    return array.strides


def _tensor(array: MemRef, strides: Strides) -> Tensor:
    return tensor(array, strides, tiled=True)


def _chunk(queries: int, chunks: int, s: AttentionSchedule) -> int:
    return round_up(ceil_div(queries, chunks), s.tiles[-1].columns)


class Attending(_Tiled):
    multiplies_keys: bool  # By a number, which is then its last input.

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return True

    def launch(self, step: Step, prologue: Expression) -> Launch:
        assert step.main
        schedule, (*leading, queries, _) = self._schedule(step.main.dtype, 2 * _CHUNK), step.shape
        heads = math.prod(leading)
        # Chunks are up to twice as long where that leaves enough tasks.
        wanted = minimum(ceil_div(queries, _CHUNK), ceil_div(MANY_TASKS, heads))
        chunk = _chunk(queries, maximum(wanted, ceil_div(queries, 2 * _CHUNK)), schedule)
        chunks = ceil_div(queries, chunk)
        arrays = list(step.weights)
        key_factor = arrays.pop() if self.multiplies_keys else None
        shared, scratch = self._arguments(prologue, arrays, schedule, chunk, chunks, None)
        arguments = shared, bind(step.epilogue, _strides), key_factor
        return Launch(attention, schedule, arguments, heads * chunks, scratch, flushes_denormals=True)


class Differentiating(_Tiled):
    """Its result is flat, and holds the gradients of q, k and v in the shapes that `_parts` gives."""

    def launch(self, step: Step, prologue: Expression) -> Launch:
        assert step.main
        (q, k, v, *_), (result,) = step.main.inputs, step.epilogue.results
        schedule, splits, keys = self._schedule(result.dtype, _CHUNK), _splits(q), k.shape[-2]
        chunk = _chunk(q.shape[-2], ceil_div(q.shape[-2], _CHUNK), schedule)
        keeps = 1 - less(_MOST_KEPT_KEYS, keys)
        kept = select(keeps, round_up(keys, _BLOCK), _BLOCK)
        shared, scratch = self._arguments(prologue, step.weights, schedule, chunk, splits, kept)
        parts = tuple(
            (start, (math.prod(shape[1:]), math.prod(shape[-2:]), shape[-1], Fixed(1)))
            for start, shape in _parts(q, k, v)
        )
        tasks = math.prod(q.shape[:-2]) * splits
        arguments = shared, Gradients(result, parts, keeps)
        return Launch(attention_gradients, schedule, arguments, tasks, scratch, flushes_denormals=True)


def _splits(q: Node) -> int:
    wanted = ceil_div(_ENOUGH_HEADS, math.prod(q.shape[:-2]))
    return minimum(_MOST_SPLITS, wanted, ceil_div(q.shape[-2], 2 * _CHUNK))


def _parts(q: Node, k: Node, v: Node) -> list[tuple[int, Shape]]:
    """Where each gradient starts, and its shape: (split, ..., token, channel), with room for whole tiles."""
    splits = _splits(q)
    splits = splits if is_static(splits) else maximum(splits, FEWEST_SPLITS)  # An axis of 1 needs a guard.
    # Tokens that were rounded up would leave no gap at some lengths, which would be a class of their own.
    shapes = [
        (count, *x.shape[:-2], x.shape[-2] + _ROOM, round_up(x.shape[-1], _ROOM))
        for x, count in ((q, 1), (k, splits), (v, splits))
    ]
    return list(zip(itertools.accumulate(map(math.prod, shapes), initial=0), shapes))


def lower(node: Node, primitive: Attention) -> Node:
    last, (q, k, v, *others) = node.ndim - 1, node.inputs
    order = *(axis for axis in node.order if axis != last), last
    k, *factor = k.inputs if multiplies_by_number(k) else [k]
    algorithm = Attending(*standing_for(node, order), primitive.weighting, bool(factor))
    return apply(algorithm, q, as_stored(k), as_stored(v), *others, *factor)


def lower_gradient(node: Node, primitive: AttentionGradient) -> Node:
    """Equal applications are one node, so the three gradients are views of one step's result."""
    q, k, v, *others = node.inputs
    parts, (title, work, _) = _parts(q, k, v), standing_for(node)
    whole = Spec.dense((sum(math.prod(shape) for _, shape in parts),), node.dtype)
    y = apply(
        Differentiating(title, work, whole, primitive.weighting), q, as_stored(k), as_stored(v), *others
    )
    start, shape = parts[primitive.position]
    part = reshape(apply(Slice((Range(start, start + math.prod(shape)),)), y), shape)
    part = apply(Slice(tuple(map(Range, (shape[0], *node.shape)))), part)
    return reshape(part, node.shape) if shape[0] == 1 else sum_splits(part, _splits(q))
