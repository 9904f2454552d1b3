"""The Fourier transforms of frames, by `numpy.fft`. It releases the GIL, so threads share the rows."""

from __future__ import annotations

import _thread
import contextlib
from collections.abc import Callable

import numpy as np
import numpy.fft  # NumPy would import it within a call, which a fork might interrupt.

from ...ir.layout import ceil_div, round_up
from ...ir.node import Host, Node, apply
from ...primitives.elementwise import in_order
from ...primitives.fourier import Fourier, Irfft
from ..shared.steps import standing_for
from .library import LibraryAlgorithm
from .runtime import pool

# A thread is started for so many samples: about 0.15 ms, or twice what that takes.
_THREAD_SAMPLES = 1 << 16
# The most in a task: about a millisecond. Each call of NumPy's computes its twiddle factors anew.
_TASK_SAMPLES = 1 << 19
# NumPy transforms up to so many rows in one vector, and those that are left one by one. So where tasks start
# at its multiples, each row is computed in the same way for any number of threads.
_VECTOR_ROWS = 16


class Transform(LibraryAlgorithm):
    """Its input is row-major."""

    primitive: Fourier

    @property
    def name(self) -> str:
        return "fft"

    def compute(self, y: Host, *inputs: Host) -> None:
        points, is_inverse = self.primitive.points, isinstance(self.primitive, Irfft)
        samples, parts = (y, *inputs) if is_inverse else (*inputs, y)
        samples = samples.reshape(-1, points)
        bins = parts.reshape(len(samples), -1).view(f"c{2 * y.itemsize}")
        threads = max(1, min(pool.current().size, samples.size // _THREAD_SAMPLES))
        tasks = round_up(ceil_div(samples.size, _TASK_SAMPLES), threads)
        task_rows = round_up(ceil_div(len(samples), tasks), _VECTOR_ROWS)

        def transform(task: int) -> None:
            rows = slice(task * task_rows, (task + 1) * task_rows)
            with np.errstate(all="ignore"):  # Unless it divides, NumPy converts float32 to float64 and back.
                if is_inverse:
                    np.fft.irfft(bins[rows], points, out=samples[rows])
                else:
                    np.fft.rfft(samples[rows], norm="forward", out=bins[rows])

        _run_tasks(transform, ceil_div(len(samples), task_rows), threads)


def _run_tasks(run: Callable[[int], None], count: int, threads: int) -> None:
    """On the caller's thread and some new ones. They write the plan's memory, so no task outlives the call.

    `threading` would wait for each thread to start and to end. Here one that starts late finds nothing to do.
    """
    waiting = list(range(count))
    unclaimed, errors = iter(waiting), list[Exception]()
    locks = [_thread.allocate_lock() for _ in range(threads - 1)]

    def work(lock: _thread.LockType) -> None:
        with lock:
            try:
                for task in unclaimed:
                    run(task)
            except Exception as error:
                errors.append(error)

    try:
        with contextlib.suppress(RuntimeError):  # The system refuses a thread.
            for lock in locks:
                _thread.start_new_thread(work, (lock,))
        for task in unclaimed:
            run(task)
    finally:
        waiting.clear()
        for lock in locks:
            with lock:
                pass
    if errors:
        raise errors[0]


def lower(node: Node, primitive: Fourier) -> Node:
    return apply(Transform(*standing_for(node), primitive), in_order(node.inputs[0]))
