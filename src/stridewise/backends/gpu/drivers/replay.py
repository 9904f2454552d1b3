"""Launches a warm plan as one CUDA or HIP graph.

A graph holds addresses, and a call's arrays move: a training step makes new weights each time. So a small
array that has been seen to move is *staged*: the graph uses a place of its own for it, and one launch copies
all such arguments in, and another all such results out. The addresses of the other arrays choose the graph.
A graph is recorded when they come for the second time, and until then the steps are launched one by one.
"""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from ....errors import DeviceError
from ....ir.layout import round_up
from .protocols import Memory
from .streams import StreamDriver, StreamQueue
from .transfers import Transfers

# How much may be staged for each of a plan's steps. An H100 copies it in a third of a microsecond, and
# launching a step from Python takes several.
STAGED_BYTES = 512 << 10
# Nor is a larger array worth a second copy in memory. An allocator has few places for it, which soon repeat.
_LARGEST_STAGED = 16 << 20
# Of the GPU's memory, for all plans together. A model has a plan for each size, and later ones go without.
_STAGED_SHARE = 1 / 32
ALIGNMENT = 256  # As the allocators give.
# A plan keeps this many graphs for a stream. Once it has, they are all dropped after so many calls that found
# none, which bounds the share of time spent on recording.
_MOST_GRAPHS, _MISSES_TO_FORGET = 8, 256


class Movable(NamedTuple):
    """Memory whose address each call brings."""

    role: Literal["read", "written", "scratch"]
    nbytes: int  # From its address on. 0 if it cannot be staged.


class _Graph:
    """Destroying one would spoil a capture, and a finalizer may run in any. So the next recording does it."""

    def __init__(self, driver: StreamDriver, handle: Any, held: list[Memory]) -> None:
        self.handle, self._held = handle, held
        weakref.finalize(self, driver.dropped_graphs.append, handle).atexit = False


class _Staging:
    def __init__(self, driver: StreamDriver, movables: Sequence[Movable], staged: Sequence[int]) -> None:
        """Those of like size are neighbours in `staged`, since a launch gives each as many work-groups."""
        *starts, self.nbytes = itertools.accumulate(
            (round_up(movables[i].nbytes, ALIGNMENT) for i in staged), initial=0
        )
        self._memory = driver.allocate(self.nbytes) if staged else Memory(0, None)
        with driver.recording:
            driver.stagings.add(self)
        self.places = {i: self._memory.address + start for i, start in zip(staged, starts)}
        self.others = [i for i in range(len(movables)) if i not in self.places]
        self._read, self._written = (
            [i for i in staged if movables[i].role == x] for x in ("read", "written")
        )
        self._read_at, self._written_at = ([self.places[i] for i in x] for x in (self._read, self._written))
        self._in, self._out = (
            Transfers(driver, [movables[i].nbytes for i in x]) for x in (self._read, self._written)
        )

    def key(self, addresses: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(addresses.__getitem__, self.others))

    def copy_in(self, addresses: Sequence[int], stream: int) -> None:
        self._in.run(list(map(addresses.__getitem__, self._read)), self._read_at, stream)

    def copy_out(self, addresses: Sequence[int], stream: int) -> None:
        self._out.run(self._written_at, list(map(addresses.__getitem__, self._written)), stream)


def _room_left(driver: StreamDriver) -> float:
    with driver.recording:
        return _STAGED_SHARE * driver.properties.memory_bytes - sum(x.nbytes for x in driver.stagings)


class Replay:
    """The graphs of a plan of so many steps on one stream, for one thread at a time."""

    def __init__(self, driver: StreamDriver, movables: Sequence[Movable], steps: int) -> None:
        self._driver, self._movables, self._budget = driver, movables, steps * STAGED_BYTES
        self.staging = _Staging(driver, movables, ())
        self._graphs: dict[tuple[int, ...], _Graph | None] = {}
        self._seen: set[tuple[int, ...]] = set()
        self._last: Sequence[int] = ()  # The addresses of the last call that found no graph.
        self._misses = 0

    def graph_for(
        self, addresses: Sequence[int], enqueue: Callable[[StreamQueue, Sequence[int]], None]
    ) -> Any:
        """None if the steps must be launched one by one, as `enqueue(queue, addresses)` does."""
        if (key := self.staging.key(addresses)) not in self._graphs:
            self._stage_what_moved(addresses)
            if not self._is_worth_recording(key := self.staging.key(addresses)):
                return None
            used = [self.staging.places.get(i, address) for i, address in enumerate(addresses)]
            self._graphs[key] = self._record(lambda queue: enqueue(queue, used))
        return (graph := self._graphs[key]) and graph.handle

    def _stage_what_moved(self, addresses: Sequence[int]) -> None:
        last, self._last, staging = self._last, addresses, self.staging
        sizes = [movable.nbytes for movable in self._movables]
        moved = (i for i in staging.others if last and last[i] != addresses[i])
        small = sorted((i for i in moved if 0 < sizes[i] <= _LARGEST_STAGED), key=sizes.__getitem__)
        totals = itertools.accumulate(map(sizes.__getitem__, small))
        room = min(self._budget - staging.nbytes, _room_left(self._driver)) if small else 0
        if added := [i for i, total in zip(small, totals) if total <= room]:
            staged = sorted([*staging.places, *added], key=sizes.__getitem__)
            try:
                staging = _Staging(self._driver, self._movables, staged)
            except MemoryError:  # The call itself needs none of it.
                self._budget = 0
                return
            self._graphs.clear()
            self.staging, self._seen = staging, {staging.key(last)}

    def _is_worth_recording(self, key: tuple[int, ...]) -> bool:
        self._misses += 1
        if self._misses > _MISSES_TO_FORGET:
            self._misses = 0
            self._seen.clear()
            if len(self._graphs) == _MOST_GRAPHS:
                self._graphs.clear()
        is_known = key in self._seen
        self._seen.add(key)
        return is_known and len(self._graphs) < _MOST_GRAPHS

    def _record(self, enqueue: Callable[[StreamQueue], None]) -> _Graph | None:
        """Another thread spoils a capture if it waits for the whole GPU just then."""
        driver, runtime = self._driver, self._driver.runtime
        with driver.recording:
            while driver.dropped_graphs:
                runtime.destroy_graph(driver.dropped_graphs.pop())
            queue = StreamQueue(driver, driver.recording_stream)
            try:
                runtime.begin_capture(queue.stream)
                try:
                    enqueue(queue)
                finally:
                    graph = _Graph(driver, runtime.end_capture(queue.stream), queue.held)
            except (DeviceError, MemoryError, RuntimeError) as error:
                message = f"a plan could not be recorded as a graph ({error}), so it is launched step by step"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
                return None
        return graph
