"""How many threads a call may use."""

from __future__ import annotations

import operator
import os

_MOST = 1024
_count: int | None = None


def get_num_threads() -> int:
    """The threads that one call uses, the caller's own among them."""
    global _count
    if _count is None:
        _count = _default()
    return _count


def set_num_threads(n: int) -> None:
    """Sets the threads that later calls use. Results do not depend on it."""
    global _count
    if not 1 <= operator.index(n) <= _MOST:
        raise ValueError(f"the number of threads must be from 1 to {_MOST}, not {n}")
    _count = operator.index(n)


def _default() -> int:
    if text := os.environ.get("STRIDEWISE_NUM_THREADS", "").strip():
        if not (text.isdecimal() and 1 <= int(text) <= _MOST):
            raise ValueError(f"STRIDEWISE_NUM_THREADS={text} must be a whole number from 1 to {_MOST}")
        return int(text)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
