"""Loop fusion: steps that loop over the same large arrays become one pass over memory.

Those are elementwise steps and reductions, such as a broadcast formula, its gradient, and the sums over that
gradient for each small operand. The reductions become fused reductions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..ir.layout import Order, is_short_vector
from ..ir.node import Node
from ..primitives.views import base_of
from .fuse import MOST_OPERANDS, FusionGroup, parts_of

# A shorter vector is in L1 when the next step reads it.
_LEAST_SIZE = 4096
# Beyond these a pass runs out of registers, or of the streams that hardware prefetches.
_MOST_TERMS, _MOST_SUMS, _MOST_ARRAYS = 64, 6, 8
# How many steps back a partner is looked for, which keeps planning linear.
_REACH = 48


class _Loop(NamedTuple):
    """A step as a loop over arrays of one shape."""

    first: Node
    terms: list[Node]
    sums: list[Node]
    iteration_space: object | None
    arrays: set[Node]  # The large ones that it reads.

    @property
    def extent(self) -> tuple[object, Order]:
        return self.first.shape, tuple(axis for axis in self.first.order if self.first.shape[axis] > 1)


class _Step:
    def __init__(self, group: FusionGroup, loop: _Loop | None = None) -> None:
        self.group, self.loop = group, loop or _as_loop(group)
        self.makes = set(group.nodes)
        self.sources = {source for node in self.makes for source in node.inputs} - self.makes
        self.needs = {part for source in self.sources for part in parts_of(source)}


def fuse_loops(groups: Sequence[FusionGroup]) -> list[FusionGroup]:
    steps: list[_Step] = []
    for group in groups:
        step = _Step(group)
        nearest = range(len(steps) - 1, max(len(steps) - _REACH, 0) - 1, -1) if step.loop else ()
        for position in nearest:
            if _can_share(steps[position], step) and (merged := _merged(steps[position:], step)):
                steps[position:] = merged
                break
        else:
            steps.append(step)
    return [step.group for step in steps]


def _as_loop(group: FusionGroup) -> _Loop | None:
    first, terms, sums, iteration_space = group.first, group.epilogue, [], None
    if group.algorithm:
        if (iteration_space := group.algorithm.iteration_space(first)) is None:
            return None
        first, terms, sums = first.inputs[0], group.prologue, [first]
    if first.size < 2:
        return None
    sources = {source for node in (*terms, *sums) for source in node.inputs}.difference(terms)
    arrays = {source for source in sources if source.size == first.size}
    inner = next(axis for axis in reversed(first.order) if first.shape[axis] > 1) - first.ndim
    if any(-inner <= x.ndim and x.strides[inner] not in (0, 1) and 1 in x.strides for x in (*arrays, *terms)):
        return None  # It transposes, which takes a kernel of its own.
    return _Loop(first, terms, sums, iteration_space, arrays)


def _can_share(earlier: _Step, later: _Step) -> bool:
    a, b = earlier.loop, later.loop
    if (
        not (a and b)
        or (b.arrays.isdisjoint(a.terms) and b.arrays.isdisjoint(a.arrays))
        or a.extent != b.extent
    ):
        return False
    if a.iteration_space and b.iteration_space and a.iteration_space != b.iteration_space:
        return False
    # A view of the earlier step's work, or a sum of it, exists only once that step ends.
    made = (source for source in later.sources if not earlier.makes.isdisjoint(parts_of(source)))
    return (
        all(source in a.terms and base_of(source) is source for source in made)
        and len(a.terms) + len(b.terms) <= _MOST_TERMS
        and len(a.sums) + len(b.sums) <= _MOST_SUMS
        and len((a.arrays | b.arrays).difference(a.terms)) <= _MOST_ARRAYS
        and len((earlier.sources | later.sources) - earlier.makes) <= MOST_OPERANDS
        and not is_short_vector(a.first.shape, _LEAST_SIZE)
    )


def _merged(steps: Sequence[_Step], later: _Step) -> list[_Step] | None:
    """The steps with `later` inside their first, unless it needs one that needs the first."""
    earlier, *between = steps
    before, after, waiting = [], [], set[Node]()
    for step in between:
        if step.needs.isdisjoint(earlier.makes) and step.needs.isdisjoint(waiting):
            before.append(step)
        else:
            after.append(step)
            waiting |= step.makes
    if not later.needs.isdisjoint(waiting):
        return None
    a, b = earlier.loop, later.loop
    assert a
    assert b
    arrays = (a.arrays | b.arrays).difference(a.terms)
    both = _Loop(a.first, a.terms + b.terms, a.sums + b.sums, a.iteration_space or b.iteration_space, arrays)
    group = FusionGroup(a.first, earlier.group.position, epilogue=both.terms, sums=both.sums)
    return [*before, _Step(group, both), *_afterwards(earlier.group), *after, *_afterwards(later.group)]


def _afterwards(group: FusionGroup) -> list[_Step]:
    """A fused reduction has no epilogue, so the one that it had becomes a step of its own."""
    if not (group.main and group.epilogue):
        return []
    return [_Step(FusionGroup(group.epilogue[-1], group.position, epilogue=group.epilogue))]
