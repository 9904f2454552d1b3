"""Several kernels as one. Each is a *part*, with a range of the work-groups."""

from __future__ import annotations

from typing import Any, NamedTuple

from ....lang.alignment import add_aligned_path
from ....lang.builder import Builder, Int
from ....lang.groups import when_group
from ..elementwise.kernel import elementwise, transposing
from ..index_space import Item
from ..reduce.kernel import reduce

# A schedule is hashed by its repr, which for a function would hold an address.
_KERNELS: dict[str, Any] = {kernel.__name__: kernel for kernel in (elementwise, transposing, reduce)}


class PartSchedule(NamedTuple):
    kernel: str
    schedule: object
    aligns: bool


class PartArguments(NamedTuple):
    groups: Int
    arguments: Any


def joined(k: Builder, item: Item, s: tuple[PartSchedule, ...], a: tuple[PartArguments, ...]) -> None:
    for (kernel, schedule, aligns), (groups, arguments) in zip(s, a):
        with when_group(k, item.group.within(groups)):
            _KERNELS[kernel](k, item, schedule, arguments)
            if aligns:
                add_aligned_path(k)
        item = item._replace(group=item.group - groups)
