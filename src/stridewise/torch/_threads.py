"""Stridewise's threads and PyTorch's take turns on the same cores.

Stridewise's workers sleep 0.2 ms after their last task. PyTorch's belong to OpenMP and spin for several
milliseconds, during which a plan would run on half of the cores. Settings such as OMP_WAIT_POLICY are read
before a back end is loaded, so OpenMP is asked to release its threads instead. It restarts them by itself.
"""

from __future__ import annotations

import ctypes
import math
import os
import time
from collections.abc import Callable
from typing import TypeVar

import torch

import stridewise as sw

T = TypeVar("T")

# Releasing one of OpenMP's threads and starting it again takes 0.2 ms on an AMD EPYC. A plan that takes
# this long for each thread loses more than that to their spinning.
_WORTH_A_RELEASE = 0.5e-3
_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft, which keeps its settings.

_pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
_process = os.getpid()  # In a forked child, OpenMP would wait for threads that only the parent has.
_chosen = _followed = 0  # Stridewise's own number of threads, and the one that was last set here.


def taking_turns(run: Callable[..., T]) -> Callable[..., T]:
    """Wraps a plan's `run`. If its last call took long enough, OpenMP's threads are released first."""
    seconds = math.inf

    def run_in_turn(*arrays: object) -> T:
        nonlocal seconds
        threads = _follow_pytorch()
        if _pause and threads > 1 and seconds > threads * _WORTH_A_RELEASE and os.getpid() == _process:
            _pause(_SOFT_PAUSE)
        start = time.perf_counter()
        outcome = run(*arrays)
        seconds = time.perf_counter() - start
        return outcome

    return run_in_turn


def _follow_pytorch() -> int:
    """Sets Stridewise's number of threads to the smaller of its own and PyTorch's."""
    global _chosen, _followed
    if sw.get_num_threads() != _followed:
        _chosen = sw.get_num_threads()
    _followed = min(_chosen, torch.get_num_threads())
    sw.set_num_threads(_followed)
    return _followed
