"""One launch for a step and its siblings."""

from __future__ import annotations

from collections.abc import Sequence

from ..launch import Launch
from .kernel import PartArguments, PartSchedule, joined


def join_launches(parts: Sequence[Launch]) -> Launch:
    """None reads another's work. They are sorted, so that each set of kernels is compiled once."""
    parts = sorted(parts, key=lambda part: (part.kernel.__name__, len(part.arrays), len(part.numbers)))
    (group_size,) = {part.group_size for part in parts}
    return Launch(
        joined,
        tuple(PartSchedule(part.kernel.__name__, part.schedule, part.aligns) for part in parts),
        tuple(PartArguments(part.groups, part.arguments) for part in parts),
        sum(part.groups for part in parts),
        group_size,
    )
