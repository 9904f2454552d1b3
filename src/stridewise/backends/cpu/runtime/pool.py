"""The process's one thread pool.

Its workers are native threads that never hold the GIL. They are started, put to sleep and woken through
CPython's own thread functions, which need no GIL either and exist on every platform.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from typing import Any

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
        for number, record in enumerate(self._records[1:], 1):
            lock = _new_lock()
            _acquire(lock, 1)
            record[[ThreadWord.LOCK, ThreadWord.POOL, ThreadWord.NUMBER]] = lock, self.address, number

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
_retired: list[Pool] = []
_lock = threading.Lock()


def current() -> Pool:
    if (pool := _pool) is None or pool.size != threads.get_num_threads():
        with _lock:
            return _resized(threads.get_num_threads())
    return pool


def _resized(size: int) -> Pool:
    """Retired pools are used again, so a limit that comes and goes with every request leaks nothing."""
    global _pool
    if _pool is not None:
        if _pool.size == size:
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
