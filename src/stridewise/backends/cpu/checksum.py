"""A checksum of any number of arrays, in one launch that runs at the speed of memory.

It is the NH hash of UMAC. Each 8 bytes are added to their own random key, the sum's two halves are
multiplied, and a block's products are added up. Whatever two contents a block has had, the chance over the
keys that their sums are equal is at most 2^-32. Each block has two sums with keys of their own, which makes
that 2^-64. The sums of different blocks are never joined.

An array is cut into equal *streams* of whole cache lines, and a *tail*. A task takes a block of each stream.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Sequence

import numpy as np

from ...ir.memory import CACHE_LINE, address_of, aligned_bytes
from ...ir.node import Host, Spec
from ...ir.plan import Buffer, Expression, Formula, MemRef, Plan, Step
from ...lang.builder import Builder, Value
from ...lang.memory import Pointer
from ...lang.program import Type
from ...lang.vectors import split
from . import isa
from .launch import Launch, Tasks
from .loops import table_row
from .runtime import linking
from .runtime.executable import CpuExecutable

# A Zen 2 core reads 9 GB/s from one stream, and 16 from four that it prefetches this many bytes ahead.
_STREAMS, _AHEAD = 4, 1024
# The keys of a block's two sums fill half of a 32 KB L1 cache.
_SUMS, _BLOCK_BYTES = 2, 8192
# A tail is a block too, in which the bytes after the last whole word count as a word each.
_TAIL_BYTES = _STREAMS * CACHE_LINE
_SUMS_OF_A_TASK = (_STREAMS + 1) * _SUMS
_WORD = np.dtype(np.uint64)

# Drawn at import, so that all threads have the same.
_keys = aligned_bytes(_SUMS * _BLOCK_BYTES)
_keys[...] = np.frombuffer(os.urandom(_keys.nbytes), np.uint8)


def checksum(k: Builder, tasks: Tasks, lanes: int, arguments: tuple[Pointer, Pointer, Pointer]) -> None:
    """A task's row has its first block's address, the blocks' length and distance, and its tail's length."""
    (table, keys, sums), parts = arguments, range(0, CACHE_LINE, 8 * lanes)

    def term(words: Value, number: int, at: Value) -> Value:
        keyed = words + (keys + number * _BLOCK_BYTES + at).viewed_as("uint64").load(words.type.lanes)
        return (keyed & 0xFFFFFFFF) * (keyed >> 32)

    with k.loop(tasks.first, tasks.end) as task:
        _, length, distance, tail_length = table_row(table, task, 4)
        blocks = [(table + 4 * task).follow("uint8") + stream * distance for stream in range(_STREAMS)]
        vectors = [[k.variable(0, Type("uint64", lanes)) for _ in range(_SUMS)] for _ in blocks]
        with k.loop(0, length, CACHE_LINE) as line:
            for block in blocks:
                (block + line + _AHEAD).prefetch(once=True)  # The plan's own arrays stay in the cache.
            for part, (block, totals) in itertools.product(parts, zip(blocks, vectors)):
                words = (block + line + part).viewed_as("uint64").load(lanes)
                for number, total in enumerate(totals):
                    total.value += term(words, number, line + part)

        tail, whole = blocks[-1] + length, tail_length & -8
        totals = [k.variable(0, Type("uint64")) for _ in range(_SUMS)]
        with k.loop(0, whole, 8) as at:
            for number, total in enumerate(totals):
                total.value += term((tail + at).viewed_as("uint64").load(), number, at)
        with k.loop(tail_length - whole) as at:
            for number, total in enumerate(totals):
                total.value += term((tail + whole + at).load().cast("uint64"), number, whole + 8 * at)

        joined = [functools.reduce(Value.__add__, split(x.value, lanes)) for x in itertools.chain(*vectors)]
        for number, value in enumerate([*joined, *(total.value for total in totals)]):
            (sums + _SUMS_OF_A_TASK * task + number).store(value)


class Checksums:
    """Of whatever some arrays hold when it is called. They have no gaps, and the caller keeps them alive."""

    def __init__(self, arrays: Sequence[Host]) -> None:
        starts, sizes = np.array([(address_of(x), x.nbytes) for x in arrays], np.int64).reshape(-1, 2).T
        streams = sizes // _TAIL_BYTES * CACHE_LINE
        counts = np.maximum(1, -(-streams // _BLOCK_BYTES))
        starts, sizes, streams, firsts = np.repeat(
            [starts, sizes, streams, counts.cumsum() - counts], counts, 1
        )
        offsets = (np.arange(len(starts)) - firsts) * _BLOCK_BYTES
        lengths = np.minimum(streams - offsets, _BLOCK_BYTES)
        tails = np.where(offsets + lengths == streams, sizes % _TAIL_BYTES, 0)
        self._table = np.stack([starts + offsets, lengths, streams, tails], 1)
        self._executable = _executable(len(self._table))

    def __call__(self) -> bytes:
        sums = np.empty((len(self._table), _SUMS_OF_A_TASK), _WORD)
        self._executable.run((self._table, sums))
        return sums.tobytes()


@functools.lru_cache(256)
def _executable(tasks: int) -> CpuExecutable:
    table = MemRef(Buffer("argument"), 0, (tasks, 4), np.dtype(np.int64), (4, 1))
    sums = MemRef(Buffer("result"), 0, (tasks, _SUMS_OF_A_TASK), _WORD, (_SUMS_OF_A_TASK, 1))
    # The scheduler sees only the table, so the bytes behind it are declared as work: 8 operations each.
    work = 8 * tasks * _STREAMS * _BLOCK_BYTES
    step = Step(None, None, (table,), Expression(Formula((), ()), (), (sums,)), sums.shape, "", "", work)
    launch = Launch(checksum, isa.current().lanes(8), (table, _keys, sums), tasks)
    plan = Plan((step,), 1, (Spec.dense(sums.shape, _WORD),), (), 0)
    return CpuExecutable(linking.link(plan, [launch]), ())
