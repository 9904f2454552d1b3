"""The process's one thread pool.

Its workers are native threads that never hold the GIL. They are started, put to sleep and woken through
CPython's own thread functions, which need no GIL either and exist on every platform.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from typing import Any, NamedTuple

import numpy as np

from ....ir.memory import address_of, aligned_bytes
from . import jit, loader, scheduler, threads
from .scheduler import PoolWord, ThreadWord

SERVE, WAKE = jit.Request("serve", (), scheduler.serve), jit.Request("wake", (), scheduler.wake)


def _c_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_new_lock = _c_function("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _c_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _c_function("PyThread_release_lock", None, ctypes.c_void_p)
_start_thread = _c_function("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield


class Team(NamedTuple):
    """The threads that work on a call: the caller, and the pool's first workers."""

    size: int
    address: int  # Of its last thread's record, which leads to the pool.
    pool_size: int  # Each of these needs scratch, since a worker that is late from a larger team may join in.


class Pool:
    """Its size is fixed, and its few kilobytes are never freed, so no thread can outlive them."""

    def __init__(self, size: int) -> None:
        self.size = size
        count = PoolWord.RECORDS + size * ThreadWord.SIZE
        words = loader.immortal(aligned_bytes(8 * count, 128).view(np.int64))
        words[:] = 0
        self._words, self.address = words, address_of(words)
        words[PoolWord.THREADS] = size
        functions = {PoolWord.ACQUIRE: _acquire, PoolWord.RELEASE: _release, PoolWord.YIELD: _yield}
        for word, function in functions.items():
            words[word] = ctypes.cast(function, ctypes.c_void_p).value or 0
        self._records = words[PoolWord.RECORDS :].reshape(size, ThreadWord.SIZE)
        self._records[:, ThreadWord.POOL], self._records[:, ThreadWord.NUMBER] = self.address, range(size)
        for record in self._records[1:]:
            record[ThreadWord.LOCK] = lock = _new_lock()
            _acquire(lock, 1)
        self.teams = {n: Team(n, address_of(record), size) for n, record in enumerate(self._records, 1)}

    @property
    def has_workers(self) -> bool:
        return bool(self._words[PoolWord.WORKERS])

    def start(self) -> None:
        self._words[PoolWord.QUIT] = 0
        for record in self._records[1:]:
            # If the system refuses a thread, the others claim its share.
            if _start_thread(jit.function(*SERVE), address_of(record)) != -1:
                self._words[PoolWord.WORKERS] += 1

    def retire(self) -> None:
        """Ends the workers. A caller that is still inside finishes its tasks alone."""
        self._words[PoolWord.QUIT] = 1
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(jit.function(*WAKE))(self.address)


_pool: Pool | None = None
_setting = 0  # The process's number of threads when the pool was chosen.
_retired: list[Pool] = []
_lock = threading.Lock()


def current() -> Team:
    """The pool grows to the largest team that is asked for, and shrinks only with the process's setting."""
    setting = threads.get_num_threads()
    size = threads.call_threads.get() or setting
    if (pool := _pool) is None or pool.size < size or setting != _setting:
        with _lock:
            pool = _resized(size, setting)
    return pool.teams[size]


def _resized(size: int, setting: int) -> Pool:
    """Retired pools are used again, so a limit that comes and goes with every request leaks nothing."""
    global _pool, _setting
    may_shrink, _setting = setting != _setting, setting
    if _pool is not None:
        if _pool.size == size or (_pool.size > size and not may_shrink):
            return _pool
        old, _pool = _pool, None
        old.retire()
        _retired.append(old)
    if pool := next((old for old in _retired if old.size == size and not old.has_workers), None):
        _retired.remove(pool)
    pool = pool or Pool(size)
    pool.start()
    _pool = pool
    return pool


def _forget() -> None:
    """A forked child has none of the workers, so it starts its own."""
    global _pool, _retired, _lock
    _pool, _retired, _lock = None, [], threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
