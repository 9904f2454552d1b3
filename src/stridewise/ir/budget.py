"""A bound on the memory that a model may take, which a front end sets around each call."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

_SMALL_BYTES = 4096  # Such a table is less than the plan around it, and not worth the time to count it.


class BudgetError(MemoryError):
    pass


@dataclass
class Budget:
    limit: int
    kept: list[int]  # One number, which all its calls share: the bytes in its weights and constants.
    held: int = 0  # By this call, between its plans.

    def check(self, nbytes: int, what: str) -> None:
        if (total := nbytes + self.kept[0] + self.held) > self.limit:
            raise BudgetError(f"with {what} the model takes {total:,} bytes, and the limit is {self.limit:,}")

    def keep(self, owner: object, nbytes: int) -> None:
        """Counts them for as long as their owner lives."""
        _add(self.kept, nbytes)
        weakref.finalize(owner, _add, self.kept, -nbytes).atexit = False


def _add(total: list[int], nbytes: int) -> None:
    total[0] += nbytes


budget: ContextVar[Budget | None] = ContextVar("budget", default=None)


def check_budget(nbytes: int, what: str) -> None:
    if (allowed := budget.get()) is not None:
        allowed.check(nbytes, what)


def made_in_budget(make: Callable[[], T], nbytes: int, what: str) -> T:
    """`make()`, which counts for as long as it lives."""
    if nbytes < _SMALL_BYTES or (allowed := budget.get()) is None:
        return make()
    allowed.check(nbytes, what)
    allowed.keep(made := make(), nbytes)
    return made


def is_budget_tight() -> bool:
    """Whether what is kept takes half of the limit, so that a cache should let go of what it can."""
    return (allowed := budget.get()) is not None and 2 * allowed.kept[0] > allowed.limit
