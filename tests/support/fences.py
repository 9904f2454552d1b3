"""Tries each launch with everything that it may touch between guard pages.

In a real call, intermediate arrays and scratch lie side by side in an arena, where a stray access is unseen.
So just before a launch runs, it is run twice on copies: once with each input, output, table and the scratch
against a guard page at its start, and once at its end. An access outside kills the test. A write to a byte
that is no element of an output, such as a gap in a strided one, fails it.
"""

import collections
import ctypes
import functools
import itertools

import numpy as np
from common import guarded

from stridewise.backends.cpu.runtime import arenas, executable, jit, linking
from stridewise.backends.cpu.runtime.executable import CpuExecutable
from stridewise.ir.memory import address_of
from stridewise.ir.plan import MemRef

_Kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)
_Step = collections.namedtuple("_Step", "name inputs arrays")
_NO_BASES = np.zeros(1, np.int64)
_load = CpuExecutable.__init__


def install(monkeypatch):
    """For plans that are linked from now on. Their arenas end at a guard page too."""
    link = linking.link

    def link_with_trials(plan, launches):
        """The launches go along in the linked plan, so they get the same sizes."""
        steps = [_Step(step.name, step.inputs, step.epilogue.arrays) for step in plan.steps]
        return link(plan, launches), list(zip(steps, launches))

    monkeypatch.setattr(linking, "link", link_with_trials)
    CpuExecutable.__init__ = _load_with_trials  # For good: a later test may meet one of these plans.
    monkeypatch.setattr(arenas, "borrow", lambda size: (guarded(size, np.uint8, at_end=True), []))


def _load_with_trials(self, linked, constants):
    if isinstance(linked, executable.Linked):
        return _load(self, linked, constants)
    _load(self, linked[0], constants)
    segments, self._segments = self._segments, []
    for first, end, then in segments:
        for number in range(first, end):
            trial = functools.partial(_try, *linked[1][number])
            self._segments += [
                executable._Segment(number, number, trial),
                executable._Segment(number, number + 1),
            ]
        self._segments.append(executable._Segment(end, end, then))


def _try(step, launch, loaded, arrays, _):
    inputs = step.inputs
    known = {*inputs, *step.arrays}

    def copy_of(leaf, at_end):
        if not isinstance(leaf, MemRef):
            return _Copy(leaf, address_of(leaf), at_end, is_output=False)
        if leaf not in known:  # An algorithm may have given an input another shape.
            leaf = next((x for x in inputs if (x.buffer, x.offset) == (leaf.buffer, leaf.offset)), leaf)
        return _Copy(leaf, loaded.address_of(leaf, arrays), at_end, is_output=leaf not in inputs)

    def link(stage, at_end):
        key, leaves = stage.flatten()
        moved = [leaf if isinstance(leaf, int) else copy_of(leaf, at_end) for leaf in leaves]
        words = np.array(
            [w for x in moved for w in ([x] if isinstance(x, int) else [0, x.address])], np.int64
        )
        return _Kernel(jit.function(stage.kernel.__name__, key, stage.trace)), words, moved

    # The stages of a chain take one task at a time: once afresh, and once going on from the task before.
    spans = list(itertools.pairwise(range(launch.tasks + 1) if launch.producers else (0, launch.tasks)))
    for at_end in (False, True):
        stages = [link(stage, at_end) for stage in launch.stages]
        scratch = guarded(launch.scratch_bytes, np.uint8, at_end)
        scratch[...] = 0xFF
        for (first, end), (kernel, words, _) in itertools.product(spans, stages):
            kernel(
                address_of(words),
                address_of(_NO_BASES),
                first,
                end,
                address_of(scratch),
                at_end and first > 0,
            )
        copies = (x for *_, moved in stages for x in moved if isinstance(x, _Copy))
        assert all(x.is_intact() for x in copies), f"{step.name} wrote outside its outputs"


class _Copy:
    """The bytes from an array's first in memory to its last."""

    def __init__(self, array, address, at_end, is_output):
        itemsize = array.dtype.itemsize
        strides = [stride * (itemsize if isinstance(array, MemRef) else 1) for stride in array.strides]
        reaches = [(length - 1) * stride for length, stride in zip(array.shape, strides)]
        is_empty = 0 in array.shape
        before = 0 if is_empty else -sum(min(reach, 0) for reach in reaches)
        size = 0 if is_empty else sum(map(abs, reaches)) + itemsize
        self._original = np.frombuffer((ctypes.c_uint8 * size).from_address(address - before), np.uint8)
        self._bytes = guarded(size, np.uint8, at_end)
        self._bytes[...] = self._original
        self._elements = lambda memory: np.ndarray(array.shape, f"u{itemsize}", memory, before, strides)
        self._is_output, self.address = is_output, address_of(self._bytes) + before

    def is_intact(self):
        """But for an output's elements."""
        if self._is_output:
            self._elements(self._bytes)[...] = self._elements(self._original)
        return np.array_equal(self._bytes, self._original)
