"""The pool, the arenas and the floating-point mode."""

import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from common import normal, run_python

import stridewise as sw
from stridewise.backends.cpu.runtime import executable
from stridewise.frontend import call_threads

pytestmark = pytest.mark.cpu

NETWORK = """
    rng = np.random.default_rng(0)
    x, w, d = (rng.standard_normal(s, np.float32) for s in ((2, 32, 40, 40), (32, 32, 3, 3), (32, 1, 3, 3)))
    @sw.compile
    def network(x):
        h = sw.conv(sw.conv(x, w, padding=1), d, groups=32, activation="silu")
        return sw.conv(h * h.mean((2, 3), keepdims=True), w[..., :1, :1]) / x.sum()
    want = network(x)
"""


@pytest.fixture
def scope():
    names = {"np": np, "sw": sw}
    threads = sw.get_num_threads()
    exec(textwrap.dedent(NETWORK), names)
    yield names["network"], names["x"], names["want"]
    sw.set_num_threads(threads)


def test_any_number_of_threads_gives_the_same_bits(scope):
    network, x, want = scope
    for threads in (1, 2, 3, 16):
        sw.set_num_threads(threads)
        assert sw.get_num_threads() == threads
        assert all(network(x).tobytes() == want.tobytes() for _ in range(20))


def test_a_thread_that_goes_on_with_packed_rows_gives_the_same_bits(rng, scope):
    """The weights are large, so several tasks multiply each block of rows."""
    x, w = normal(rng, (3, 64, 9, 9), layout="last"), normal(rng, (400, 32, 3, 3))
    conv = sw.compile(lambda x: sw.conv(x, w, groups=2, algorithm="matmul"))
    sw.set_num_threads(1)
    alone = conv(x)
    np.testing.assert_allclose(alone, sw.conv(x, w, groups=2, algorithm="reference"), atol=1e-4)
    for threads in (2, 3, 7) * 5:
        sw.set_num_threads(threads)
        np.testing.assert_array_equal(conv(x), alone)


def test_concurrent_calls_with_their_own_numbers_of_threads_give_the_same_bits(scope):
    network, x, want = scope

    def call_often(count):
        call_threads.set(count)
        return {network(x).tobytes() for _ in range(30)}

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(call_often, [1, 2, 5, 0, 3])) == [{want.tobytes()}] * 5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_call_wakes_only_the_workers_of_its_team():
    code = """
    import os, pathlib, time
    from stridewise.frontend import call_threads

    def workers_asleep():
        '''How often each has left its core, once all are asleep.'''
        tasks = [x for x in pathlib.Path("/proc/self/task").iterdir() if int(x.name) != os.getpid()]
        while any("sleeping" not in (x / "status").read_text() for x in tasks):
            time.sleep(0.01)
        return {x.name: (x / "status").read_text().partition("voluntary")[2] for x in tasks}

    assert workers_asleep() == {}
    call_threads.set(4)
    network(x)
    for count in (1, 3, 2, 4, 0):
        before = workers_asleep()
        call_threads.set(count)
        assert all(network(x).tobytes() == want.tobytes() for _ in range(5))
        after = workers_asleep()
        assert after.keys() == before.keys()
        print(sum(after[name] != before[name] for name in after))
    """
    done = run_python(NETWORK + code, STRIDEWISE_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1)
    assert done.stdout.split() == ["0", "2", "1", "3", "0"]


def test_concurrent_callers_get_the_serial_results(scope):
    network, x, _ = scope
    inputs = [x[:, :, : 20 + i] + i for i in range(8)]
    sw.set_num_threads(4)

    def call_often(x):
        sw.set_num_threads(2 + x.shape[2] % 3)
        return {network(x).tobytes() for _ in range(30)}

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(call_often, inputs))
    assert results == [{network(x).tobytes()} for x in inputs]


def test_a_plan_cut_into_segments_gives_the_same_bits(scope, monkeypatch):
    network, x, want = scope
    monkeypatch.setattr(executable, "_SEGMENT_SECONDS", 2e-5)
    fresh = sw.compile(network.__wrapped__)
    assert fresh(x).tobytes() == want.tobytes()
    with sw.profile():
        assert fresh(x).tobytes() == want.tobytes()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_a_call_works():
    code = """
    import os, threading
    stop = threading.Event()
    def call_until_stopped():
        while not stop.is_set():
            network(x)
    threading.Thread(target=call_until_stopped).start()
    codes = []
    for _ in range(5):
        if not (child := os.fork()):
            os._exit(int((network(x) != want).any() or sw.tanh(np.zeros(9)).any()))
        codes.append(os.waitpid(child, 0)[1])
    stop.set()
    print(codes)
    """
    assert run_python(NETWORK + code, STRIDEWISE_NUM_THREADS=3).stdout == "[0, 0, 0, 0, 0]\n"


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="reads Linux's /proc")
def test_workers_work_then_sleep_and_end_with_their_pool():
    code = """
    import os, time
    def workers():
        time.sleep(0.3)
        tasks = [f"/proc/self/task/{t}" for t in os.listdir("/proc/self/task") if int(t) != os.getpid()]
        word = lambda path, position: open(path).read().split()[position]
        return [(word(f"{t}/stat", 2), int(word(f"{t}/schedstat", 0))) for t in tasks]
    ((state, before),) = workers()
    for _ in range(50):
        network(x)
    ((_, after),) = workers()
    sw.set_num_threads(1)
    network(x)
    print(state, after > before, workers())
    """
    assert (
        run_python(NETWORK + code, STRIDEWISE_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1).stdout == "S True []\n"
    )


def test_a_warm_call_allocates_only_its_result():
    code = """
    import tracemalloc
    tracemalloc.start()
    y = network(x)
    print(tracemalloc.get_traced_memory()[1] - y.nbytes)
    """
    assert 0 <= int(run_python(NETWORK + code).stdout) < 2 * 4096  # It starts on a page.


def test_a_contraction_flushes_denormals_and_restores_the_callers_mode(rng):
    tiny = np.full((4, 16, 64, 64), 1e-40, np.float32)
    assert not sw.conv(tiny, normal(rng, (16, 16, 3, 3))).any()
    assert (tiny * 2 > 0).all()
    assert (sw.relu(tiny) == tiny).all()


def test_bad_thread_counts_are_named():
    with pytest.raises(ValueError, match="from 1 to 1024, not 0"):
        sw.set_num_threads(0)
    assert (
        "STRIDEWISE_NUM_THREADS=two must"
        in run_python("sw.relu(1.0)", False, STRIDEWISE_NUM_THREADS="two").stderr
    )
