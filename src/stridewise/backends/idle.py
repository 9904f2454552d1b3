"""Gives cached memory back to the system once nothing has used it for a while.

One thread does that. It starts when something is first kept, and ends when nothing is, so an idle process
soon has neither the memory nor the thread.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import sys
import time
from collections.abc import Callable

# Fresh pages cost about 0.3 s a gigabyte, so making a block anew after this long adds only a few percent.
KEPT_SECONDS = 10.0
_LOOKS = 4  # In that time.

# Each drops what was last used before the time that it is given.
_caches: list[Callable[[float], None]] = []
_last_kept = 0.0
# Held while the thread lives. Nobody waits for it, so a finaliser or a signal handler may call `watch`.
_watching = _thread.allocate_lock()


def register(release: Callable[[float], None]) -> None:
    _caches.append(release)


def watch() -> None:
    """A cache calls it after it has taken something in."""
    global _last_kept
    _last_kept = time.monotonic()
    if _watching.acquire(blocking=False):
        try:
            # Not `threading`, whose locks a finaliser may have interrupted. Exit does not wait for it.
            _thread.start_new_thread(_serve, ())
        except RuntimeError:  # The system has no thread to give, or the interpreter is ending.
            _watching.release()


def release_unused() -> bool:
    """Returns whether anything may still be kept."""
    before = time.monotonic() - KEPT_SECONDS
    for release in _caches:
        release(before)
    return _last_kept >= before


def _serve() -> None:
    try:
        while release_unused():
            time.sleep(KEPT_SECONDS / _LOOKS)
        # glibc holds on to freed blocks of up to 32 MiB.
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(ctypes.c_size_t(0))
    finally:
        _watching.release()
    if release_unused():  # Something came after the last look, while the lock was still held.
        watch()


def _start_afresh() -> None:
    """A forked child has no such thread. It drops what it inherits, whose pages a write would copy."""
    global _watching
    _watching = _thread.allocate_lock()
    for release in _caches:
        release(float("inf"))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
