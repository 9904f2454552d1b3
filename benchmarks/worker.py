"""A process that runs one contender, and is suspended whenever it has nothing to do."""

import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

import numpy as np

from benchmarks import BenchmarkError

Result = np.ndarray | tuple[np.ndarray, ...]
Call = Callable[[], Result]
# A contender takes a thread count, gets ready, and returns the call to time. It is pickled to reach
# its process, and it imports its library itself, so that no process holds another's thread pool.
Contender = Callable[[int], Call]

MALLOC_SETTINGS = {"MALLOC_TRIM_THRESHOLD_": str(16 << 30), "MALLOC_MMAP_MAX_": "0"}
# The largest arrays take 64 MiB, and a call with gradients and layout changes holds about ten.
HEAP_BYTES = 1 << 30
# The share of a turn that is added, untimed, to wake the threads and refill the caches.
WARM_UP_SHARE = 0.2


def environment(threads: int) -> dict[str, str]:
    """The environment of any process that is measured. The caller's settings of malloc are left out."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    return inherited | {"STRIDEWISE_NUM_THREADS": str(threads), "OMP_NUM_THREADS": str(threads)}


class Worker:
    """The harness's handle on the process. Leaving its `with` block ends the process."""

    def __init__(self, name: str, threads: int) -> None:
        self.name = name
        self.threads = threads
        self.connection, far_end = Pipe()
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(far_end.fileno())],
                env=environment(threads) | MALLOC_SETTINGS,
                pass_fds=[far_end.fileno()],
                stdout=sys.stderr,  # Standard output is for the report alone.
                process_group=0,  # If the harness is killed, the system hangs up a suspended group.
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()

    def load(self, contender: Contender) -> tuple[np.ndarray, ...]:
        """Gets the contender ready, and returns the arrays that its call gives."""
        return self._ask((contender, self.threads))

    def take_turn(self, seconds: float) -> list[float]:
        """Repeats the call for about `seconds`, and returns the time that each one took."""
        return self._ask(seconds)

    def apply(self, function: Callable[[Call], Any]) -> Any:
        """Runs `function(call)` in the process."""
        return self._ask(function)

    def _ask(self, request: object) -> Any:
        self.process.send_signal(signal.SIGCONT)
        try:
            self.connection.send(request)
            reply = self.connection.recv()
        except (EOFError, ConnectionError):
            raise BenchmarkError(f"{self.name} died with status {self.process.wait()}") from None
        if isinstance(reply, BenchmarkError):
            raise BenchmarkError(f"{self.name} failed: {reply}")
        self.process.send_signal(signal.SIGSTOP)
        # Until it has stopped its threads spin, and the next contender's might all be woken on one core.
        os.waitpid(self.process.pid, os.WUNTRACED)
        return reply


def time_calls(call: Call, seconds: float) -> list[float]:
    times = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def take_turn(call: Call, seconds: float) -> list[float]:
    if hasattr(call, "take_turn"):  # It has a clock of its own.
        return call.take_turn(seconds)
    time_calls(call, seconds * WARM_UP_SHARE)
    return time_calls(call, seconds)


def touch_heap() -> None:
    bytearray(HEAP_BYTES)  # Filled and freed at once, which leaves its pages with malloc.


def serve(connection: Connection) -> None:
    """The process's side: answers each `load`, and each `take_turn` that follows it."""
    touch_heap()
    while True:
        match connection.recv():
            case contender, threads:
                call = None  # The last case's sessions and threads go before the next one's come.
                call = contender(threads)
                call()  # The first call may compile. The result to check is that of the path that gets timed.
                result = call()
                connection.send(result if isinstance(result, tuple) else (result,))
            case function if callable(function):
                connection.send(function(call))
            case seconds:
                connection.send(take_turn(call, seconds))


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as harness:
        try:
            serve(harness)
        except (EOFError, ConnectionError):
            pass  # The harness has gone.
        except BenchmarkError as error:
            harness.send(error)
        except Exception:
            harness.send(BenchmarkError(traceback.format_exc().rstrip()))
