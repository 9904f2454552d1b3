"""How many threads a call may use."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar

from ...._version import __version__

_MOST = 1024
_OPENMP_VARIABLE = "KMP_DUPLICATE_LIB_OK"  # Importing threadpoolctl sets it, which is not ours to do.
_chosen: int | None = None
_count: int | None = None

# What a front end sets around a call, to give it another number of threads than the process's. 0 is that one.
call_threads = ContextVar("call_threads", default=0)


def get_num_threads() -> int:
    """The threads that one call uses, the caller's own among them."""
    global _count
    if _count is None:
        _count = _default()
    return _count


def set_num_threads(n: int) -> None:
    """Sets the threads that later calls use. Results do not depend on it."""
    global _chosen, _count
    _chosen = _count = checked_threads(n)


def checked_threads(n: int) -> int:
    if not 1 <= operator.index(n) <= _MOST:
        raise ValueError(f"the number of threads must be from 1 to {_MOST}, not {n}")
    return operator.index(n)


def _default() -> int:
    if text := os.environ.get("STRIDEWISE_NUM_THREADS", "").strip():
        if not (text.isdecimal() and 1 <= int(text) <= _MOST):
            raise ValueError(f"STRIDEWISE_NUM_THREADS={text} must be a whole number from 1 to {_MOST}")
        return int(text)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [_MOST, cores]
    # It is other libraries' variable too, so a value that means nothing here is no error.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        limits.append(int(outermost))
    if sys.platform == "linux":
        limits += _quotas("/")
    return min(limits)


def _quotas(root: str) -> Iterator[int]:
    """The cores' worth of time, rounded up, that this process's control group and those above it allow."""
    try:
        memberships = os.fsdecode(_read(root, "proc/self/cgroup")).splitlines()
    except OSError:
        return
    for controllers, _, path in (line.partition(":")[2].partition(":") for line in memberships):
        if not controllers:
            mount, names = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may know its group by the host's path, and yet have it mounted at the top.
        groups = path.split("/")
        for depth in range(1, len(groups) + 1):
            with contextlib.suppress(OSError, ValueError):  # No limit is spelled "max" or -1.
                text = b" ".join(_read(root, mount, *groups[:depth], name) for name in names)
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:
                    yield -(-quota // period)


def _read(*path: str) -> bytes:
    with open(os.path.join(*path), "rb") as file:  # pathlib would add a tenth to the package's import time.
        return file.read()


def _count_again() -> None:
    """A forked worker is often given cores of its own."""
    global _count
    _count = _chosen


def _register() -> None:
    """Shows the pool to threadpoolctl, if version 3.2 or later is installed."""
    was_set = _OPENMP_VARIABLE in os.environ
    try:
        from threadpoolctl import LibController, register
    except ImportError:
        return
    finally:
        if not was_set:
            os.environ.pop(_OPENMP_VARIABLE, None)

    class Controller(LibController):  # type: ignore[misc]
        user_api = internal_api = "stridewise"
        # threadpoolctl knows a pool by a shared library. There is none of ours, and NumPy's is always loaded.
        filename_prefixes = ("_multiarray_umath",)
        get_num_threads = staticmethod(get_num_threads)
        set_num_threads = staticmethod(lambda num_threads: set_num_threads(min(max(num_threads, 1), _MOST)))
        get_version = staticmethod(lambda: __version__)

    register(Controller)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_again)
_register()
