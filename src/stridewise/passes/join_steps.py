"""Horizontal fusion: small steps that do not need each other become *siblings*, and share one launch.

On a GPU a launch costs more than a step that finishes a reduction, updates a statistic or packs a weight.
Such steps are put off until one of them is needed, and then all that are ready go together. The same is done
backwards, which moves up those that were left alone. Each step's arithmetic stays as it was.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..ir.node import Node
from ..ir.symbolic import hint
from .fuse import FusionGroup, parts_of

# A GPU moves this much in the time of two or three launches. To put off more would keep much memory alive.
_MOST_BYTES = 24 << 20
# Each set of steps is a kernel to compile, and larger sets repeat less often.
_MOST_STEPS = 6
# AMD's GPUs hold arguments in about 100 scalar registers. Far more make the compiler reserve local memory.
_MOST_ARGUMENT_BYTES = 2048


class _Set(NamedTuple):
    """Steps that can run at once. One must come after another if it `needs` what that `makes`."""

    groups: list[FusionGroup]
    makes: set[Node]
    needs: set[Node]
    argument_bytes: int | None  # None for a step that keeps a launch to itself.

    def reversed(self) -> _Set:
        return self._replace(makes=self.needs, needs=self.makes)


def join_steps(groups: Sequence[FusionGroup], results: Sequence[Node], room: int) -> list[FusionGroup]:
    """`room` is how many bytes of arguments a launch takes, or 0 if the back end joins no steps."""
    if not room:
        return list(groups)
    read = [*results, *(source for group in groups for source in _sources(group))]
    stored = {part for node in read for part in parts_of(node)}
    sets = [_alone(group, stored) for group in groups]
    for _ in ("forwards", "backwards"):
        sets = [each.reversed() for each in _put_off(sets, room)][::-1]
    return [replace(each.groups[0], siblings=each.groups[1:]) for each in sets]


def _sources(group: FusionGroup) -> set[Node]:
    return {source for node in group.nodes for source in node.inputs}.difference(group.nodes)


def _alone(group: FusionGroup, stored: set[Node]) -> _Set:
    makes, sources, first = set(group.nodes), _sources(group), group.first
    needs = {part for source in sources for part in parts_of(source)}
    is_loop = not group.algorithm or group.algorithm.iteration_space(first) is not None
    is_small = sum(hint(x.nbytes) for x in (first, *sources)) <= _MOST_BYTES
    # Each array takes a pointer, an offset and strides, and each axis a divisor. All may have 64 bits.
    arrays = len(sources) + len(makes & stored)
    axes = 3 + max(sum(hint(length) > 1 for length in x.shape) for x in (first, *sources))
    size = 8 * (arrays * (2 + axes) + 4 * axes + 8)
    return _Set([group], makes, needs, size if is_loop and is_small else None)


def _put_off(sets: Sequence[_Set], room: int) -> Iterator[_Set]:
    waiting: list[_Set] = []  # In an order in which they can run.
    for new in sets:
        after = max((i + 1 for i, other in enumerate(waiting) if other.makes & new.needs), default=0)
        if new.argument_bytes is None:
            yield from waiting[:after]
            del waiting[:after]
            yield new
            continue
        for position in range(after, len(waiting)):
            if both := _joined(waiting[position], new, room):
                waiting[position] = both
                break
        else:
            waiting.append(new)
        if len(waiting) > _MOST_STEPS:
            yield waiting.pop(0)
    yield from waiting


def _joined(a: _Set, b: _Set, room: int) -> _Set | None:
    size, groups = (a.argument_bytes or 0) + (b.argument_bytes or 0), a.groups + b.groups
    fits = size <= min(room, _MOST_ARGUMENT_BYTES) and len(groups) <= _MOST_STEPS
    return _Set(groups, a.makes | b.makes, a.needs | b.needs, size) if fits else None
