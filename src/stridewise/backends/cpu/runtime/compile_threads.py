"""The threads that compile. LLVM needs no GIL, and cannot be interrupted, so the caller only waits for them.

`concurrent.futures` would deadlock with a fork, which takes that module's lock before it waits for ours.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

_NAME = "stridewise-compile"
# Windows hears Ctrl-C only between waits.
_WAIT_SECONDS = 0.1


def side_by_side(function: Callable[[T], U], items: Sequence[T], most: int) -> list[U]:
    """`map` on so many threads. After Ctrl-C each finishes its item, and both exit and fork wait for that."""
    waiting = list(enumerate(items))
    unclaimed, results, ended = iter(waiting), dict[int, U](), queue.SimpleQueue[None]()

    def work() -> None:
        with contextlib.suppress(Exception):  # The caller meets it again, when it makes what is missing.
            for number, item in unclaimed:
                results[number] = function(item)
        ended.put(None)

    try:
        started = 0
        with contextlib.suppress(RuntimeError):  # The system refuses a thread.
            while started < min(most, len(items)) and threading.main_thread().is_alive():
                threading.Thread(target=work, name=_NAME, daemon=False).start()
                started += 1
        while started:
            with contextlib.suppress(queue.Empty):
                ended.get(timeout=_WAIT_SECONDS)
                started -= 1
    finally:
        waiting.clear()
    return [results[number] if number in results else function(item) for number, item in enumerate(items)]


def _join() -> None:
    for thread in threading.enumerate():
        if thread.name == _NAME and thread.is_alive():
            thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_join)
