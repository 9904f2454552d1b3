"""Follows the addresses that a work-group of a launch computes, to count what its warps ask of memory.

A *request* is one load or store by the 32 items of a warp, and memory serves it in *sectors* of 32 bytes.
Only integers are computed. A float, and an integer that comes from an array of the call, are unknown: None.
"""

import operator
from collections import defaultdict

import numpy as np

from stridewise.lang.program import Branch, Literal, Loop

WARP, SECTOR = 32, 32
# A loop runs only this many of its iterations, evenly spaced, and each stands for its share of the rest.
ITERATIONS = 3

_OPAQUE = ("get", "set", "barrier", "claim", "shuffle_xor")
_OPERATIONS = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "negative", "less", "less_equal")},
    **{"equal": np.equal, "not_equal": np.not_equal, "divide": operator.floordiv, "remainder": operator.mod},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "select": np.where},
    **{"shift_left": operator.lshift, "shift_right": operator.rshift, "absolute": np.abs},
    **{"cast": np.asarray, "bitcast": np.asarray},
    "multiply_high": lambda a, b: a.astype(np.uint64) * b.astype(np.uint64) >> np.uint64(32),
}


def waste(launch):
    """For "load" and "store": the sectors that requests touch, over the fewest that could hold the bytes."""
    return {kind: touched / needed for kind, (touched, needed, _) in _sectors(launch).items() if needed}


def wide_share(launch):
    """For "load" and "store": the share of the needed sectors that go by 16 bytes an item."""
    return {kind: wide / needed for kind, (_, needed, wide) in _sectors(launch).items() if needed}


def _sectors(launch):
    program, totals = launch.trace(), defaultdict(lambda: np.zeros(3))
    for group in {launch.groups * 3 // 7, launch.groups * 5 // 8}:
        with np.errstate(all="ignore"):
            _Group(launch, program, group, totals).run(program.body, np.ones(launch.group_size, bool), 1.0)
    return totals


class _Group:
    def __init__(self, launch, program, number, totals):
        self.totals, self.arrays = totals, dict(zip(program.parameters, launch.arrays))
        self.words = iter(np.array(launch.numbers, launch.index.element))
        items = np.arange(launch.group_size)
        self.places = {"group": number, "item": items, "item_by_warps": items, "warp_size": WARP}
        # A pointer is its base and a number of elements.
        self.values = {base: (base, 0) for base in (*program.parameters, *dict(program.shared))}

    def value(self, operand):
        if not isinstance(operand, Literal):
            return self.values.get(operand)
        type, number = operand
        return None if type.is_float else np.array(int(number) % 2**64, np.uint64).astype(type.element)

    def run(self, statements, active, weight):
        for statement in statements if active.any() else ():
            if isinstance(statement, Loop):
                start, stop, step = map(self.value, statement[1:4])
                count = int(np.where(active, -((start - stop) // step), 0).max())
                sampled = min(count, ITERATIONS)
                for iteration in (count * (2 * i + 1) // (2 * sampled) for i in range(sampled)):
                    self.values[statement.counter] = counter = start + iteration * step
                    self.run(statement.body, active & (counter < stop), weight * count / sampled)
            elif isinstance(statement, Branch):
                holds = self.value(statement.condition)
                self.run(statement.body, active if holds is None else active & holds, weight)
                self.run(statement.otherwise, active & (False if holds is None else ~holds), weight)
            else:
                self.values[statement.result] = self.compute(statement, active, weight)

    def compute(self, instruction, active, weight):
        result, operation, operands, _ = instruction
        values = list(map(self.value, operands))
        if operation == "offset":
            (base, at), step = values
            return base, at + step.astype(np.int64)
        if operation == "address":  # Each buffer is aligned.
            return np.array(getattr(self.arrays[operands[0]], "offset", 0) % 256)
        if (kind := operation.removesuffix("_aligned")) in ("load", "store"):
            (base, at), array = values[0], self.arrays.get(values[0][0])
            if base in self.arrays:
                size, lanes = array.dtype.itemsize, (result or operands[1]).type.lanes
                together = 1 if kind == operation else lanes
                for lane in range(0, lanes, together):
                    self.count(kind, (at + lane) * size, together * size, active, weight)
            is_table = isinstance(array, np.ndarray) and array.dtype.kind == "i"
            return array.take(at, mode="clip") if is_table else None
        if operation in ("word", *self.places):
            value = next(self.words) if operation == "word" else self.places[operation]
        elif operation in _OPAQUE or result.type.is_float or result.type.lanes > 1:
            return None
        elif any(value is None for value in values):
            # An index from an array is taken as the same for all items. Its element is the caller's choice.
            return np.array(0, result.type.element) if result.type.element == "int32" else None
        else:
            value = _OPERATIONS[operation](*values)
        return np.asarray(value).astype(result.type.element)

    def count(self, kind, addresses, itemsize, active, weight):
        def distinct(numbers):
            ordered = np.sort(np.where(active, numbers, -(2**62)).reshape(-1, WARP))
            return (np.diff(ordered, prepend=-(2**62)) > 0).sum(axis=1)

        needed = -(-distinct(addresses) * itemsize // SECTOR)
        touched = distinct(addresses // SECTOR).sum() * -(-itemsize // SECTOR)
        self.totals[kind] += weight * np.array([touched, needed.sum(), needed.sum() * (itemsize >= 16)])
