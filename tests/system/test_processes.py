"""Threads, children, interrupts and exit: what servers and data loaders do to a library."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
from common import run_python

from stridewise.backends.cpu.runtime import threads
from stridewise.backends.cpu.runtime.threads import _quotas

pytestmark = [pytest.mark.cpu, pytest.mark.subprocess]
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
needs_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")

# `is_right(n)` runs a convolution that is large enough for the pool. Each n needs kernels of its own.
WORK = """
    import os, signal, sys, threading, time
    def is_right(n=3):
        y = sw.conv(np.ones((2, 16, 40, 40), "f4"), np.ones((16, 16, 1, n), "f4"), algorithm="direct")
        return bool((y == 16 * n).all())
"""


def test_eight_threads_get_the_serial_results_cold_and_warm(tmp_path):
    code = """
    import sys, threading
    from concurrent.futures import ThreadPoolExecutor
    rng = np.random.default_rng(0)
    x, w, d = (rng.standard_normal(s, np.float32) for s in ((2, 16, 40, 40), (16, 16, 3, 3), (16, 1, 3, 3)))
    def network(x):
        return sw.conv(sw.relu(sw.conv(x, w, padding=1) * 2), d, groups=16).mean((2, 3))
    def calls(compiled):
        grad = sw.grad(lambda x: (sw.conv(x, d, groups=16) ** 2).sum())
        return [compiled, compiled, grad, sw.silu, lambda x: sw.conv(x, w, algorithm="fft")]
    shared, together = calls(sw.compile(network)), threading.Barrier(8)
    def results(number, calls):
        mine = x[:, :, number % 3 :] + np.float32(number)
        return [calls[(number // 2 + turn) % len(calls)](mine).tobytes() for turn in range(10)]
    def race(number):
        together.wait()
        return results(number, shared)
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as pool:
        cold, warm = list(pool.map(race, range(8))), list(pool.map(race, range(8)))
    serial = [results(number, calls(sw.compile(network))) for number in range(8)]
    print(cold == serial, warm == serial)
    """
    assert run_python(code, STRIDEWISE_CACHE_DIR=tmp_path, STRIDEWISE_NUM_THREADS=3).stdout == "True True\n"


@needs_fork
def test_children_forked_all_through_another_threads_first_calls_work(tmp_path):
    """The forks come while that thread imports the back end, while it compiles and while it runs."""
    code = """
    reached, children = threading.Semaphore(0), []
    def pause(frame, event, _):
        place = frame.f_globals["__name__"].rpartition(".")[2], frame.f_code.co_name
        if event == "call" and place in places:
            places.remove(place)
            reached.release()
            time.sleep(0.1)
    places = [("codegen", "<module>"), ("fuse", "<module>"), ("codegen", "_emit"), ("arenas", "borrow")]
    threading.setprofile(pause)
    stops = len(places)
    threading.Thread(target=is_right).start()
    for _ in range(stops):
        assert reached.acquire(timeout=200)
        if not (child := os.fork()):
            signal.alarm(200)
            os._exit(not is_right())
        children.append(child)
    print([os.waitpid(child, 0)[1] for child in children], is_right())
    """
    done = run_python(WORK + code, STRIDEWISE_CACHE_DIR=tmp_path, STRIDEWISE_NUM_THREADS=2)
    assert done.stdout == "[0, 0, 0, 0] True\n"


def test_eight_threads_share_a_cold_onnx_session(tmp_path):
    code = """
    import sys, threading, onnx.parser, stridewise.onnx
    from concurrent.futures import ThreadPoolExecutor
    model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 17]>
        g (float[n, 16, 40, 40] x, int64[2] shape) => (float[a, b] y) {
            p = MaxPool<kernel_shape=[3, 3]>(x)  s = Sigmoid(p)  y = Reshape(s, shape)
        }''').SerializeToString()
    session, together = sw.onnx.load(model), threading.Barrier(8)
    def result(number, session):
        x = np.random.default_rng(number).random((1 + number % 2, 16, 40, 40), np.float32)
        return session.run(None, {"x": x, "shape": np.array([1 + number // 4, -1])})[0].tolist()
    def race(number):
        together.wait()
        return [result(number, session) for _ in range(2)]
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as pool:
        print(list(pool.map(race, range(8))) == [[result(n, sw.onnx.load(model))] * 2 for n in range(8)])
    """
    assert run_python(code, STRIDEWISE_CACHE_DIR=tmp_path, STRIDEWISE_NUM_THREADS=3).stdout == "True\n"


def run_script(folder, code):
    """From a file, which a spawned worker can import again."""
    (script := folder / "script.py").write_text(
        "import numpy as np, stridewise as sw" + textwrap.dedent(code)
    )
    environment = os.environ | {"STRIDEWISE_NUM_THREADS": "2"}
    done = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_workers_of_each_start_method_work(tmp_path):
    code = """
    import multiprocessing as mp
    if __name__ == "__main__":
        assert is_right()
        for method in mp.get_all_start_methods():
            with mp.get_context(method).Pool(2) as workers:
                print(method, workers.map(is_right, [3, 3]))
    """
    lines = run_script(tmp_path, WORK + code).splitlines()
    assert "spawn [True, True]" in lines
    assert all(line.endswith("[True, True]") for line in lines)


@pytest.mark.parametrize(
    "method", [pytest.param("fork", marks=needs_fork), pytest.param("spawn", marks=pytest.mark.slow)]
)
def test_a_data_loaders_workers_work(tmp_path, method):
    code = f"""
    import torch
    class Blurred(torch.utils.data.Dataset):
        def __len__(self):
            return 8
        def __getitem__(self, number):
            return sw.avg_pool(torch.full((1, 3, 200, 200 + number), float(number)), 2).mean()
    if __name__ == "__main__":
        Blurred()[0]
        loader = torch.utils.data.DataLoader(Blurred(), 4, num_workers=2, multiprocessing_context={method!r})
        print(torch.cat([*loader, *loader]).tolist() == [*range(8)] * 2)
    """
    assert run_script(tmp_path, code) == "True\n"


# Each takes many seconds. Powers are more work than their count of operations says, and slow to compile.
LONG_CALLS = {
    "one step": "sw.conv(ones(64, 64, 100, 100), ones(64, 64, 51, 51), algorithm='direct')",
    "many steps": "repeat(1000, lambda x: x @ x, ones(900, 900))",
    "FFT": "sw.conv(ones(64, 64, 200, 200), ones(8, 64, 180, 180), algorithm='fft')",
    "powers": "sw.compile(lambda x: (x ** x.T).sum())(ones(10**5, 10**5))",
    "compile": "repeat(48, lambda x: x**x, ones(10**7).astype('f8'))",
}


@needs_timers
@pytest.mark.parametrize(
    "name",
    [
        "one step",
        "FFT",
        "compile",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("many steps", "powers")),
    ],
)
def test_ctrl_c_is_heard_within_a_second_of_work_and_the_next_call_is_right(name):
    """Time is the process's own CPU time, so a busy machine changes nothing."""
    code = f"""
    import functools
    ones = lambda *shape: np.broadcast_to(np.full(shape[1:] or shape, 0.5, "f4"), shape)
    repeat = lambda n, f, x: sw.compile(lambda x: functools.reduce(lambda x, _: f(x), range(n), x))(x)
    assert is_right()
    heard = [time.process_time()]
    def listen(*_):
        heard.append(time.process_time())
        if heard[-1] - heard[0] > 1.2:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, listen)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        {LONG_CALLS[name]}
    except KeyboardInterrupt:
        print(np.diff(heard).max(), is_right(), is_right(2), flush=True)
    os._exit(0)
    """
    longest, *rights = run_python(WORK + code, STRIDEWISE_NUM_THREADS=1).stdout.split()
    assert float(longest) < 1
    assert rights == ["True", "True"]


@needs_timers
@pytest.mark.draws(1)
def test_interrupts_at_any_moment_leave_later_calls_right(rng, tmp_path):
    code = f"""
    assert is_right(1)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    interrupts = 0
    for number, delay in enumerate({(10 ** rng.uniform(-5, -1.5, 100)).tolist()}):
        sw.set_num_threads(1 + number % 3)
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            for _ in range(100):
                assert is_right(1 + number // 25)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interrupts += 1
    print(interrupts > 20, [is_right(n) for n in range(1, 5)])
    """
    assert run_python(WORK + code, STRIDEWISE_CACHE_DIR=tmp_path).stdout == f"True {[True] * 4}\n"


EXITS = {
    "daemons that run": """
    assert is_right()
    for _ in range(3):
        threading.Thread(target=lambda: all(iter(is_right, False)), daemon=True).start()
    """,
    "daemons that compile": """
    os.environ["STRIDEWISE_CACHE_DIR"] = sys.argv[1]
    assert is_right()
    for first in (4, 20):
        threading.Thread(target=lambda n: all(map(is_right, range(n, 40))), args=[first], daemon=True).start()
    """,
    "a first call at exit": """
    import atexit
    os.environ["STRIDEWISE_CACHE_DIR"] = sys.argv[1]
    atexit.register(lambda: is_right() or os._exit(1))
    """,
}


@pytest.mark.draws(1)
@pytest.mark.parametrize("name", EXITS)
def test_exit_is_clean(rng, tmp_path, name):
    code = f"\n    sys.argv.append({str(tmp_path)!r}){EXITS[name]}time.sleep({rng.uniform(0, 0.1)})"
    assert run_python(WORK + code, STRIDEWISE_NUM_THREADS=3).stderr == ""


@pytest.fixture
def cores(monkeypatch):
    """The default number of threads on a host where this process may use 16 cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(threads, "_quotas", lambda _: [])

    def cores(omp="", ours=""):
        monkeypatch.setenv("OMP_NUM_THREADS", omp)
        monkeypatch.setenv("STRIDEWISE_NUM_THREADS", ours)
        return threads._default()

    return cores


def test_omp_num_threads_only_limits_and_our_variable_overrules(cores):
    assert [cores(omp) for omp in ("", "3", " 4,2", "99", "0", "many")] == [16, 3, 4, 16, 16, 16]
    assert cores("3", ours="20") == 20


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("membership", "files", "count"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "nonsense"}, 16),
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1f",
            {"cpu/cpu.cfs_quota_us": "4", "cpu/cpu.cfs_period_us": "1"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_the_default_respects_a_control_groups_quota(cores, monkeypatch, tmp_path, membership, files, count):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(threads, "_quotas", lambda _: _quotas(tmp_path))
    assert cores() == count


def test_the_core_loads_only_while_forks_wait():
    """A child would wait for ever for a module that another thread had been loading."""
    code = """
    import sys
    from stridewise.backends import forks

    class Watcher:
        def find_spec(self, name, *_):
            if name.startswith("stridewise.") and not forks.postponed._is_owned():
                print(name.split(".")[1])

    sys.meta_path.insert(0, Watcher())
    import stridewise.models, stridewise.onnx

    sw.grad(lambda w: sw.conv(np.ones((1, 3, 8, 8), "f4"), w).sum())(np.ones((3, 3, 3, 3), "f4"))
    """
    assert set(run_python(code).stdout.split()) == {"frontend", "models", "onnx"}


def test_loading_the_operations_keeps_a_name_that_was_assigned():
    assert run_python("sw.conv = 'mine'; sw.max_pool; print(sw.conv)").stdout == "mine\n"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_forked_child_counts_its_own_cores_unless_a_number_was_set():
    code = """
    import os
    for chosen in (False, True):
        sw.set_num_threads(5) if chosen else sw.get_num_threads()
        if not os.fork():
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            os._exit(sw.get_num_threads())
        print(os.waitstatus_to_exitcode(os.wait()[1]), end=" ")
    """
    assert run_python(code, STRIDEWISE_NUM_THREADS="").stdout == "1 5 "


@pytest.mark.parametrize("modules", ["stridewise, threadpoolctl", "threadpoolctl, stridewise"])
def test_threadpoolctl_limits_the_threads_whichever_is_imported_first(modules):
    code = f"""if True:
    import {modules}
    stridewise.set_num_threads(5)
    with threadpoolctl.threadpool_limits(2):
        pools = threadpoolctl.threadpool_info()
        print([pool["num_threads"] for pool in pools if pool["user_api"] == "stridewise"])
        print(stridewise.get_num_threads())
    print(stridewise.get_num_threads())
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["[2]", "2", "5"]


def test_an_idle_process_uses_no_cpu():
    code = """
    assert is_right()
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.5)
    print(time.process_time() - before)
    """
    assert float(run_python(WORK + code, STRIDEWISE_NUM_THREADS=4, OPENBLAS_NUM_THREADS=1).stdout) < 0.02


def test_a_limit_that_comes_and_goes_makes_no_more_pools():
    code = """
    from stridewise.backends.cpu.runtime import pool
    pools = set()
    for number in range(300):
        sw.set_num_threads(1 + number % 3)
        assert is_right()
        pools.add(pool.current().address)
        while any(old.has_workers for old in pool._retired):
            time.sleep(0.0001)
    print(len(pools))
    """
    assert run_python(WORK + code).stdout == "3\n"
