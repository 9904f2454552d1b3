"""The thread pool's native side: `run`, which callers enter, and `serve`, the life of a worker.

It is work stealing. For each launch the caller distributes the tasks into one *share* for each thread, and
then works like any other: a thread claims tasks from the front of its own share, then steals from the back of
the others'. A launch ends when its tasks are done, whoever did them, so a worker that is asleep or
descheduled holds nothing up.

A share is one word, (next task, end), changed only by compare-and-swap. A thread reads what the launch is
*after* its claim succeeds, and the launch cannot end before that claim is done, so a thread that wakes late
can never run one launch's tasks with another's arguments.

A call's *team* is the first so many threads of the pool. The others get no share and are not woken.
"""

from __future__ import annotations

from enum import IntEnum

from ....lang.builder import Builder, Int, Value, select
from ....lang.memory import Pointer
from ....lang.program import INDEX, Function, Type
from ....lang.threads import Atomic, call, float_mode, pause, set_float_mode
from ....lang.vectors import at_least

LINE = 16  # Words that different threads write lie 128 bytes apart, as some CPUs fetch lines in pairs.

# A waiting thread spins this often, about 5 µs, which covers the gap between two launches. Then it yields
# its core on each look, and a worker that has seen nothing for about 200 µs goes to sleep.
_SPINS, _YIELDS = 200, 400


class PoolWord(IntEnum):
    THREADS, QUIT, WORKERS = range(3)  # The last counts those that have not ended.
    ACQUIRE, RELEASE, YIELD = range(3, 6)  # Addresses of C functions.
    OWNED = LINE
    EPOCH, LAUNCH, BASES, SCRATCH, SCRATCH_BYTES, TEAM = range(2 * LINE, 2 * LINE + 6)
    PENDING = 3 * LINE
    SLEEPERS = 4 * LINE
    RECORDS = 5 * LINE


class ThreadWord(IntEnum):
    """A thread's record starts with its share."""

    ASLEEP, LOCK, POOL, NUMBER = range(LINE, LINE + 4)
    SIZE = 2 * LINE


class PlanWord(IntEnum):
    ARRAYS, ITEMS_AT, DATA_AT, SCRATCH_AT, SCRATCH_BYTES, LAUNCHES = range(6)


class LaunchWord(IntEnum):
    """`STAGES` is the address of a table of (kernel, arguments), and `STAGE_COUNT` its length."""

    STAGES, STAGE_COUNT, FIRST, END, FLOAT_MODE, IS_SHARED, SIZE = range(7)


class _Team:
    """The first so many threads of a pool."""

    def __init__(self, k: Builder, words: Pointer, threads: Value) -> None:
        self.k, self.words, self.threads = k, words, threads

    def __getitem__(self, word: PoolWord) -> Atomic:
        return Atomic(self.words + word)

    def record(self, thread: Int) -> Pointer:
        return self.words + (PoolWord.RECORDS + thread * ThreadWord.SIZE)

    def publish(self, launch: Pointer, first: Value, end: Value) -> None:
        k = self.k
        (self.words + PoolWord.LAUNCH).viewed_as("pointer").store(launch.address)
        self[PoolWord.PENDING].store(end - first)
        with k.loop(self.threads) as thread:
            low, high = (first + (end - first) * t // self.threads for t in (thread, thread + 1))
            Atomic(self.record(thread)).store(high << 32 | low)
        self.wake()

    def wake(self) -> None:
        k = self.k
        self[PoolWord.EPOCH].add(1)
        with k.when(self[PoolWord.SLEEPERS].load() > 0), k.loop(1, self.threads) as thread:
            record = self.record(thread)
            with k.when(Atomic(record + ThreadWord.ASLEEP).exchange(0) != 0):
                call(self.words + PoolWord.RELEASE, (record + ThreadWord.LOCK).follow("uint8"))

    def work(self, me: Int) -> None:
        """Claims and runs tasks until every share is empty."""
        k, words = self.k, self.words
        done, reached = k.variable(0), k.variable(-1)  # The launch cannot end before this call does.
        with k.loop(self.threads) as distance:
            thread = distance + me
            share = Atomic(self.record(select(thread < self.threads, thread, thread - self.threads)))
            with k.repeat():
                seen = share.load()
                low, high = seen & 0xFFFFFFFF, seen >> 32
                k.leave_if(low >= high)
                count, own = at_least((high - low) // 3, 1), distance == 0
                with k.when(share.replace(seen, select(own, seen + count, seen - (count << 32)))):
                    first = select(own, low, high - count)
                    scratch = (words + PoolWord.SCRATCH).follow("uint8")
                    scratch += (words + PoolWord.SCRATCH_BYTES).load() * me
                    launch, bases = ((words + w).follow("int64") for w in (PoolWord.LAUNCH, PoolWord.BASES))
                    _execute(launch, bases, first, first + count, scratch, first == reached.value)
                    done.value, reached.value = done.value + count, first + count
        with k.when(done.value > 0):
            self[PoolWord.PENDING].add(-done.value)

    def idle(self, looks: Value) -> None:
        with self.k.when(looks < _SPINS):
            pause(self.k)
        with self.k.otherwise():
            call(self.words + PoolWord.YIELD)

    def sleep(self, record: Pointer, epoch: Value) -> None:
        """The thread's lock serves as a semaphore: whoever clears the flag of a sleeper releases it once."""
        k, asleep = self.k, Atomic(record + ThreadWord.ASLEEP)
        asleep.exchange(1)
        self[PoolWord.SLEEPERS].add(1)
        waits = k.variable(1)
        with k.when(self[PoolWord.EPOCH].load() != epoch):
            waits.value = 1 - asleep.exchange(0)
        with k.when(waits.value != 0):
            lock = (record + ThreadWord.LOCK).follow("uint8")
            call(self.words + PoolWord.ACQUIRE, lock, k.convert(1).cast("int32"))
        self[PoolWord.SLEEPERS].add(-1)


def _execute(
    launch: Pointer, bases: Pointer, first: Value, end: Value, scratch: Pointer, resumes: Value
) -> None:
    """A lone kernel gets all the tasks in one call. The kernels of a chain take turns, task by task."""
    k, count = first.k, (launch + LaunchWord.STAGE_COUNT).load()
    stages, step = (launch + LaunchWord.STAGES).follow("int64"), select(count == 1, end - first, 1)
    set_float_mode((launch + LaunchWord.FLOAT_MODE).load())
    with k.loop(first, end, step) as task, k.loop(0, 2 * count, 2) as at:
        arguments, goes_on = (stages + at + 1).follow("int64"), resumes | (task != first)
        call(stages + at, arguments, bases, task, task + step, scratch, goes_on.cast("int64"))


def run() -> Function:
    """run(plan, first launch, end, the record of the team's last thread, a tuple of NumPy arrays)

    The first array is the arena. The table of base addresses is written at its start: null, and then each
    array's data. While another caller owns the pool, this one runs its launches alone.
    """
    k = Builder()
    plan, start, stop = Pointer(k.parameter(), "int64"), k.parameter(INDEX), k.parameter(INDEX)
    last, arrays = Pointer(k.parameter(), "int64"), Pointer(k.parameter(), "uint8")
    team = _Team(k, (last + ThreadWord.POOL).follow("int64"), (last + ThreadWord.NUMBER).load() + 1)

    items = (arrays + (plan + PlanWord.ITEMS_AT).load()).viewed_as("pointer")
    data_at = (plan + PlanWord.DATA_AT).load()
    arena = (items.follow("uint8") + data_at).follow("uint8")
    bases = arena.viewed_as("pointer")
    bases.viewed_as("int64").store(k.convert(0))
    with k.loop((plan + PlanWord.ARRAYS).load()) as i:
        (bases + (i + 1)).store(((items + i).follow("uint8") + data_at).follow("uint8").address)
    scratch = arena + (plan + PlanWord.SCRATCH_AT).load()

    callers_mode, owns = float_mode(k), k.variable(0)
    with k.loop(start, stop) as number:
        launch = plan + (PlanWord.LAUNCHES + number * LaunchWord.SIZE)
        first, end = (launch + LaunchWord.FIRST).load(), (launch + LaunchWord.END).load()
        divisible = (end - first > 1) & (team.threads > 1) & ((launch + LaunchWord.IS_SHARED).load() != 0)
        with k.when(divisible & (owns.value == 0)), k.when(team[PoolWord.OWNED].replace(0, 1)):
            owns.value = 1
            team[PoolWord.TEAM].store(team.threads)
            (team.words + PoolWord.BASES).viewed_as("pointer").store(bases.address)
            (team.words + PoolWord.SCRATCH).viewed_as("pointer").store(scratch.address)
            (team.words + PoolWord.SCRATCH_BYTES).store((plan + PlanWord.SCRATCH_BYTES).load())
        with k.when(divisible & (owns.value != 0)):
            team.publish(launch, first, end)
            team.work(0)
            looks = k.variable(0)
            with k.repeat():
                k.leave_if(team[PoolWord.PENDING].load() == 0)
                team.idle(looks.value)
                looks.value += 1
        with k.otherwise():
            _execute(launch, bases, first, end, scratch, k.convert(False, Type("bool")))
    with k.when(owns.value != 0):
        team[PoolWord.OWNED].store(0)
    set_float_mode(callers_mode)
    return k.program


def wake() -> Function:
    """wake(pool)"""
    k = Builder()
    words = Pointer(k.parameter(), "int64")
    _Team(k, words, (words + PoolWord.THREADS).load()).wake()
    return k.program


def serve() -> Function:
    """serve(the thread's record)"""
    k = Builder()
    record = Pointer(k.parameter(), "int64")
    words, me = (record + ThreadWord.POOL).follow("int64"), (record + ThreadWord.NUMBER).load()
    served, looks = k.variable(0), k.variable(0)
    with k.repeat():
        epoch = Atomic(words + PoolWord.EPOCH).load()
        team = _Team(k, words, Atomic(words + PoolWord.TEAM).load())
        with k.when((epoch != served.value) & (me < team.threads)):
            served.value, looks.value = epoch, 0
            team.work(me)
        with k.otherwise():
            k.leave_if(team[PoolWord.QUIT].load() != 0)
            team.idle(looks.value)
            looks.value += 1
            with k.when(looks.value > _SPINS + _YIELDS):
                team.sleep(record, epoch)
    Atomic(words + PoolWord.WORKERS).add(-1)
    return k.program
