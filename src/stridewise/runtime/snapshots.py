"""Copies of users' arrays, for work that is done after the user's code has moved on."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..ir.devices import DeviceArray, on_host, span_of
from ..ir.node import Argument, Node, Spec, apply
from ..primitives.elementwise import elementwise
from ..primitives.reduction import Reduce
from .program import NativeProgram, native_program, result_spec
from .size_classes import PlanCache, SizeClasses


def snapshot(array: Any) -> Any:
    """A copy on the same device. A broadcast array, or one of overlapping windows, is not expanded."""
    if not isinstance(array, DeviceArray):
        span = span_of(0, array.shape, array.strides, array.itemsize)
        if len(span) < array.nbytes:
            lowest = array[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides)]
            memory = as_strided(lowest, (len(span) // array.itemsize,), (array.itemsize,))
            return np.ndarray(array.shape, array.dtype, memory.copy(), -span.start, array.strides)
    return array.copy(order="K") if _is_small(array) else computed(_itself, array)


def same_bits(a: Any, b: Any) -> bool:
    """For arrays of one shape and type on one device. NaN equals NaN here, and -0.0 differs from 0.0."""
    if _is_small(a):
        return bool(a.tobytes() == b.tobytes())
    bits = np.dtype(f"u{a.itemsize}")
    words = (x._replace(dtype=bits) if isinstance(x, DeviceArray) else x.view(bits) for x in (a, b))
    return not (a.size and on_host(computed(_largest_difference, *words)).any())


def _is_small(array: Any) -> bool:
    """Whether NumPy, on one thread, is done before a plan would be."""
    return not isinstance(array, DeviceArray) and array.nbytes < 1 << 19


def _itself(x: Node) -> Node:
    return x


def _largest_difference(a: Node, b: Node) -> Node:
    differences = elementwise("bitwise_xor", a, b)
    axes = tuple(axis for axis, length in enumerate(a.shape) if length > 1)
    return apply(Reduce("max", axes), differences) if axes else differences


_programs, _classes = PlanCache[NativeProgram](), SizeClasses[NativeProgram]()


def computed(formula: Callable[..., Node], *arrays: Any) -> Any:
    specs = tuple(map(Spec.of, arrays))
    device = arrays[0].device if isinstance(arrays[0], DeviceArray) else None

    def plan(specs: Sequence[Spec]) -> NativeProgram:
        y = formula(*(apply(Argument(position, spec)) for position, spec in enumerate(specs)))
        return native_program([y], [result_spec(y)], len(specs), time.perf_counter(), device=device)

    if (program := _programs.get((formula, specs, device))) is None:
        program = _programs.keep(
            (formula, specs, device), _classes.for_arrays((formula, device), specs, plan)
        )
    results = program.allocate_recycled()
    program.run(arrays, results)
    return results[0]
