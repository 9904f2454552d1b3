"""Many sizes, many calls, and graphs and arrays that are large. Work is counted, never timed."""

import collections
import gc
import itertools
import os
import sys
import time
import tracemalloc

import numpy as np
import pytest
from common import run_python

import stridewise as sw
from stridewise.backends import idle
from stridewise.backends.cpu.runtime import arenas
from stridewise.runtime import recycling

pytestmark = pytest.mark.cpu
needs_proc = pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's /proc")

NETWORK = """
    import mmap, warnings
    from stridewise.backends import cache
    warnings.filterwarnings("ignore", ".* has been traced for")
    megabytes = lambda: int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE / 1e6
    rng = np.random.default_rng(0)
    w, d = rng.standard_normal((16, 3, 3, 3), np.float32), rng.standard_normal((16, 1, 3, 3), np.float32)
    network = sw.compile(lambda x: sw.conv(sw.conv(x, w, activation="relu"), d, groups=16).mean((2, 3)))
    gradient = sw.grad(lambda x: (sw.conv(x, w, padding=1) ** 2).sum())
"""
SLOW = pytest.mark.slow


@needs_proc
@pytest.mark.parametrize(
    "call",
    [
        "sw.conv(x, w, activation='relu')",
        pytest.param("network(x)", marks=SLOW),
        pytest.param("gradient(x)", marks=SLOW),
        pytest.param("sw.softmax(sw.max_pool(x, 2), 1)", marks=SLOW),
        pytest.param("sw.upsample(x, (50, 60), mode='linear', antialias=True)", marks=SLOW),
    ],
)
@pytest.mark.subprocess
def test_over_2000_sizes_memory_levels_off_and_kernels_are_rarely_new(call):
    code = f"""
    sizes = rng.permutation([(1, 3, height, width) for height in range(12, 100) for width in range(12, 100)])
    for half in (sizes[:1000], sizes[1000:2000]):
        for shape in half:
            x = np.ones(shape, np.float32)
            {call}
        print(megabytes(), sum(cache.counts()))
    """
    memory, kernels, later_memory, later_kernels = map(float, run_python(NETWORK + code).stdout.split())
    assert later_memory - memory < 5
    assert later_kernels < 60
    assert later_kernels - kernels <= 10


@needs_proc
@pytest.mark.subprocess
def test_over_100000_calls_memory_stays_flat():
    code = """
    x = np.ones((1, 3, 8, 8), np.float32)
    for calls in (1000, 50_000):
        for number in range(calls):
            network(x), sw.leaky_relu(x, number / 7)
        print(megabytes())
    """
    before, after = map(float, run_python(NETWORK + code).stdout.split())
    assert after - before < 0.5  # Five bytes a call.


def test_a_large_arena_is_kept_while_it_is_needed_and_then_released(monkeypatch):
    def seconds_pass(seconds):
        now = time.monotonic() + seconds
        monkeypatch.setattr(time, "monotonic", lambda: now)

    def held_after(call):
        call()
        idle.release_unused()
        return tracemalloc.get_traced_memory()[0] // 40e6

    x, matrix = np.ones((2600, 2000)), np.ones((2000, 1))
    large, small = lambda: two_steps(x), lambda: sw.relu(matrix)
    two_steps = sw.compile(lambda x: sw.avg_pool(x[None, None], 2, stride=1) @ matrix[1:])
    monkeypatch.setattr(arenas, "_large", {})
    tracemalloc.start()
    try:
        held = [held_after(large)]
        for call in (small, large, small, small):
            seconds_pass(6)
            held.append(held_after(call))
    finally:
        tracemalloc.stop()
    assert held == [1, 1, 1, 1, 0]


def test_the_last_block_is_recycled_whatever_its_size_until_another_size_is_needed(monkeypatch):
    monkeypatch.setattr(recycling, "_MOST_FREE_BYTES", 3 << 20)
    monkeypatch.setattr(recycling, "_free", collections.deque())
    recycling.recycled_bytes(2 << 20)
    recycling.recycled_bytes(4 << 20)
    ((kept, _),) = recycling._free
    assert np.shares_memory(recycling.recycled_bytes(4 << 20), kept)
    other = recycling.recycled_bytes(5 << 20)
    assert not recycling._free
    assert len(other) == 5 << 20


IDLE = """
    import mmap, os, threading, time
    from stridewise.backends import idle
    megabytes = lambda: int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE / 1e6
    threads = lambda: len(os.listdir("/proc/self/task"))
    two_steps = sw.compile(lambda x: sw.avg_pool(sw.avg_pool(x, 2, stride=1), 8).sum())
    gradient = lambda x: sw.grad(lambda x: (x * x).sum())(x).max()
    x = np.ones((1, 1, 4001, 3001), np.float32)
    is_right = lambda: (two_steps(x), gradient(x)) == (500 * 375, 2)
    def comes_true(condition):
        return any(condition() or time.sleep(0.05) for _ in range(1200))
    idle.KEPT_SECONDS = 1.0
"""


@needs_proc
@pytest.mark.subprocess
def test_an_idle_process_gives_its_memory_back_and_so_does_its_child():
    code = """
    def gives_back():
        assert is_right()
        held, running = megabytes(), threads()
        return comes_true(lambda: megabytes() < held - 120 and threads() == running - 1)
    assert gives_back()
    assert is_right()
    held = megabytes()
    if not (child := os.fork()):
        os._exit(not (megabytes() < held - 120 and gives_back()))
    print(os.waitpid(child, 0)[1])
    """
    assert run_python(IDLE + code).stdout == "0\n"


@pytest.mark.subprocess
def test_memory_is_never_released_under_a_call():
    code = """
    from concurrent.futures import ThreadPoolExecutor
    idle.KEPT_SECONDS = 0.001
    with ThreadPoolExecutor(3) as pool:
        print(all(pool.map(lambda _: is_right(), range(6))))
    """
    assert run_python(IDLE + code).stdout == "True\n"


def blocks(x, weights):
    for pointwise, depthwise in weights:
        h = sw.silu(sw.group_norm(sw.conv(x, depthwise, padding=1, groups=16), 4))
        x = x + sw.conv(h * sw.sigmoid(h.mean((2, 3), keepdims=True)), pointwise)
    return x.mean()


def costs(fn, batch=1, width=20, depth=2):
    """The calls that Python makes to plan, the arithmetic and traffic of the steps, and the arena's bytes."""
    shapes = (16, 16, 1, 1), (16, 1, 3, 3)
    weights = [[np.zeros(shape, np.float32) for shape in shapes] for _ in range(depth)]
    x, calls = np.zeros((batch, 16, 20, width), np.float32), itertools.count()
    sw.compile(fn).explain(x, weights)  # Tracing kernels is no part of it.
    compiled = sw.compile(fn)
    gc.collect()
    sys.setprofile(lambda *_: next(calls))
    try:
        compiled.explain(x, weights)
    finally:
        sys.setprofile(None)
    ((program, *_),) = compiled._entries.values()
    steps = program.steps
    return np.array(
        [next(calls), sum(s.flops for s in steps), sum(s.nbytes for s in steps), program.summary.arena_bytes]
    )


@pytest.mark.parametrize("larger", [{"batch": 10}, {"width": 200}, {"depth": 20}], ids=str)
@pytest.mark.parametrize("fn", [blocks, pytest.param(sw.grad(blocks, 1), marks=SLOW)], ids=["value", "grad"])
def test_ten_times_the_size_costs_about_ten_times_as_much(fn, larger):
    assert (costs(fn, **larger) < 13 * costs(fn)).all()


def test_a_graph_of_5000_nodes_and_its_gradient_need_no_deep_stack():
    def fn(x):
        for _ in range(1250):
            x = np.maximum(x[::-1] + 1, 0) * 1.0
        return x

    y, dx = sw.compile(lambda x: (fn(x), sw.grad(lambda x: fn(x).sum())(x)))(np.arange(3.0))
    assert (y.tolist(), dx.tolist()) == ([1250, 1251, 1252], [1, 1, 1])


@pytest.mark.slow
class TestMoreThan2To31Elements:
    """Pages of zeros that are only read take no memory. The results of 4.4 GB do."""

    SHAPE = 33, 64, 1024, 1024

    @pytest.fixture(params=["first", "last"])
    def x(self, request):
        """Zeros, but for a 1 near the start and a 2 near the end."""
        images, channels, *pixels = self.SHAPE
        if request.param == "last":
            x = np.zeros((images, *pixels, channels), np.float32).transpose(0, 3, 1, 2)
        else:
            x = np.zeros(self.SHAPE, np.float32)
        x[0, 1, 8, 8], x[32, 63, 1016, 1016] = 1, 2
        return x

    def test_reductions(self, x):
        total, largest, by_channel = sw.compile(lambda x: (x.sum(), x.max((1, 2, 3)), x.sum((0, 2, 3))))(x)
        assert (total, largest[[0, 32]].tolist(), by_channel[[1, 63]].tolist()) == (3, [1, 2], [1, 2])

    def test_windows(self, x):
        depthwise, dense = np.ones((64, 1, 3, 3), np.float32), np.ones((16, 64, 3, 3), np.float32)
        for y in (sw.conv(x, depthwise, stride=8, groups=64), sw.max_pool(x, 8), sw.avg_pool(x, 8) * 64):
            assert (y[0, 1, 1, 1], y[32, 63, 127, 127], y.sum()) == (1, 2, 3)
        dw = sw.conv_grad_weight(np.ones_like(y), x, depthwise.shape, stride=8, groups=64)
        assert (dw[63, 0, 0, 0], dw.sum()) == (2, 3)
        if x.strides[1] == x.itemsize:  # Channels-first, it would first be transposed into 9 GB.
            y = sw.conv(x, dense, stride=8)
            assert (y[32, 15, 127, 127], y.sum()) == (2, 48)

    def test_one_long_axis(self):
        x = np.zeros(2**31 + 2**20, np.float32)
        x[-5] = 2
        assert sw.take(x, np.array([len(x) - 5, -5, 0]), 0).tolist() == [2, 2, 0]
        assert sw.compile(np.argmax)(x.reshape(-1, 1024), 1)[-1] == 1019
        assert sw.matmul(x.reshape(-1, 1024), np.ones((1024, 2), np.float32))[-1].tolist() == [2, 2]
        assert sw.conv(x[None, None], np.ones((1, 1, 64), np.float32), stride=64)[0, 0, -2:].tolist() == [
            0,
            2,
        ]

    @pytest.mark.parametrize(
        "fn",
        [
            lambda x: np.broadcast_to(x, (33, 64, 2**20)) * 1,
            lambda x: sw.pad(x, [(0, 0), (0, 0), (2**19, 2**19 - 1)], "edge"),
            lambda x: sw.conv(np.broadcast_to(x[:, :1], (33, 1, 2**20)), np.ones((64, 1, 1), np.float16)),
        ],
        ids=["elementwise", "pad", "conv"],
    )
    def test_results(self, fn):
        x = np.repeat(np.arange(33, dtype=np.float16), 64).reshape(33, 64, 1)
        y = sw.compile(fn)(x)
        assert y.size > 2**31
        assert all((image.view(np.int16) == want.view(np.int16)).all() for image, want in zip(y, x))
