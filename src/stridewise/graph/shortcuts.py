"""Repeats a call on GPU arrays without reading them one by one.

A GPU waits for its host, and a training step brings hundreds of arrays. So once a call has run the ordinary
way, with all its checks, a later one whose arguments are described alike goes straight to the same plan.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Generic, TypeVar

import numpy as np

from ..ir.budget import check_budget
from ..ir.devices import DeviceArray
from ..runtime import profiling
from ..runtime.program import Program
from ..runtime.size_classes import PlanCache

T = TypeVar("T")

_OWN_KEYS = (int, bool, str, type(None))  # Once their types are known.


@dataclass
class _Form:
    """Calls whose leaves have the same types. For each kind of leaf, it tells which are of that kind."""

    arrays: list[bool]
    numbers: list[bool]  # Floats and arrays with no axes, on the host.
    plain: list[bool]  # Fixed in the plan, like the others, but fit to be keys.
    others: list[bool]
    describe: Callable[[Sequence[Any]], Hashable]
    known: PlanCache[tuple[Any, int, Any]] = field(default_factory=PlanCache, compare=False)


class Shortcuts(Generic[T]):
    """For one function. `hashable` makes a key of a leaf that is fixed in the plan."""

    def __init__(
        self, hashable: Callable[[Any], Hashable] = lambda leaf: leaf, counts_memory: bool = False
    ) -> None:
        self._hashable, self._counts_memory, self.forms = hashable, counts_memory, PlanCache[_Form]()

    def run(self, structure: Hashable, leaves: Sequence[Any]) -> tuple[list[Any], T] | None:
        """The results and what was noted with the call, if one like it has been."""
        form = self.forms.get((structure, *map(type, leaves)))
        if form is None or profiling.active:
            return None
        arrays, numbers, key = self._read(form, leaves)
        if (known := form.known.get(key)) is None:
            return None
        run, nbytes, extra = known
        if self._counts_memory:
            check_budget(nbytes, "its buffers and results")
        return None if (results := run(arrays, numbers)) is None else (results, extra)

    def _read(self, form: _Form, leaves: Sequence[Any]) -> tuple[list[Any], list[Any], Hashable]:
        arrays, numbers = (
            [*compress(leaves, form.arrays)],
            [*compress(leaves, form.numbers)] if form.numbers else [],
        )
        key: tuple[Any, ...] = form.describe(arrays), *compress(leaves, form.plain)
        if form.others:
            key += (*map(self._hashable, compress(leaves, form.others)),)
        if numbers:
            key += (*[type(x) is float or (x.shape, x.dtype) for x in numbers],)
        return arrays, numbers, key

    def note(
        self,
        structure: Hashable,
        leaves: Sequence[Any],
        positions: Collection[int],
        arguments: Sequence[Any],
        program: Program,
        extra: T,
    ) -> None:
        """A call has just run that program, whose arguments it made of the leaves at those positions."""
        if profiling.active or (shortcut := program.shortcut(arguments)) is None:
            return
        kinds = ["plain" if type(leaf) in _OWN_KEYS else "others" for leaf in leaves]
        for position, argument in zip(positions, arguments):
            leaf = leaves[position]
            if isinstance(argument, DeviceArray) and type(leaf) in shortcut.types:
                kinds[position] = "arrays"
            elif type(leaf) is float or (type(leaf) is np.ndarray and leaf is argument):
                kinds[position] = "numbers"
            else:
                return
        masks = {
            kind: [other == kind for other in kinds] if kind in kinds else []
            for kind in ("arrays", "numbers", "plain", "others")
        }
        new, key = _Form(**masks, describe=shortcut.describe), (structure, *map(type, leaves))  # type: ignore[arg-type]
        if (form := self.forms.get(key) or self.forms.keep(key, new)) == new:
            form.known.keep(self._read(form, leaves)[2], (shortcut.run, program.nbytes, extra))
