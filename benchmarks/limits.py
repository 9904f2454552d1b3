"""The most arithmetic and the fastest copy that the machine offers at this moment."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from statistics import median
from threading import Barrier

import numpy as np

from benchmarks.worker import time_calls
from stridewise.backends.cpu import isa
from stridewise.backends.cpu.runtime import jit
from stridewise.lang.builder import Builder
from stridewise.lang.memory import Pointer
from stridewise.lang.program import INDEX, Function

# Two units with a latency of 4 or 5 cycles need 10 independent sums, and NEON's four need 16.
# Half the registers and 4 more is 12 or 20, which leaves room for the factor.
SUMS = isa.current().registers // 2 + 4
# One native call takes about half a millisecond, so that waiting for the GIL between calls does not count.
STEPS_A_CALL = 200_000
BYTES_A_CALL = 16 << 20


def multiply_adds(element: str, lanes: int) -> Function:
    """Adds the square of `vectors[0]` to each later vector, `steps` times over, all in registers."""
    k = Builder()
    vectors, steps = Pointer(k.parameter(), element), k.parameter(INDEX)
    places = [vectors + (1 + index) * lanes for index in range(SUMS)]
    factor, sums = vectors.load(lanes), [k.variable(place.load(lanes)) for place in places]
    with k.loop(steps):
        for total in sums:
            total.add_product(factor, factor)
    for place, total in zip(places, sums):
        place.store(total.value)
    return k.program


def total_rate(calls: Sequence[Callable[[], object]], work: float, seconds: float) -> float:
    """The work done in a second while each call, which does `work`, repeats on a thread of its own."""
    together = Barrier(len(calls))

    def rate(call: Callable[[], object]) -> float:
        call()  # Brings the arrays into this core's caches.
        together.wait()
        return work / median(time_calls(call, seconds))

    with ThreadPoolExecutor(len(calls)) as pool:
        return sum(pool.map(rate, calls))


@cache
def _kernel(dtype: np.dtype, lanes: int) -> Callable[[np.ndarray, int], None]:
    address = jit.function("multiply_adds", (dtype, SUMS), partial(multiply_adds, dtype.name, lanes))
    return ctypes.CFUNCTYPE(None, np.ctypeslib.ndpointer(dtype), ctypes.c_int64)(address)


def peak_arithmetic(dtype: np.dtype, threads: int, seconds: float) -> float:
    """Floating-point operations a second."""
    lanes = isa.current().lanes(dtype.itemsize)
    kernel = _kernel(dtype, lanes)
    operands = np.random.default_rng(0).random((threads, 1 + SUMS, lanes), dtype)
    calls = [partial(kernel, vectors, STEPS_A_CALL) for vectors in operands]
    return total_rate(calls, 2 * lanes * SUMS * STEPS_A_CALL, seconds)


@lru_cache(maxsize=1)  # Fresh pages take longer than the copies that are timed.
def _pairs(threads: int, length: int) -> np.ndarray:
    return np.ones((threads, 2, 1, length), np.uint8)


def copy_rate(size: int, threads: int, seconds: float) -> float:
    """Bytes read or written a second, by a copy whose source and target take `size` bytes together."""
    length = size // (2 * threads)
    # Assigning to row 0 many times over makes NumPy repeat a short copy without coming back for the GIL.
    rows = np.zeros(max(1, BYTES_A_CALL // (2 * length)), np.intp)
    calls = [partial(target.__setitem__, rows, source) for source, target in _pairs(threads, length)]
    return total_rate(calls, 2 * length * len(rows), seconds)
