"""Warm calls on CUDA and HIP: our own graphs, the shortcut to them, and calls in a user's capture."""

import gc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from common import assert_is_result, normal
from gpu_arrays import assert_all_close, assert_same_as, layer

import stridewise as sw
from stridewise.backends.gpu.drivers import owners, replay
from stridewise.errors import DeviceError, DTypeError
from stridewise.interop.arrays import host_view

pytestmark = pytest.mark.gpu


def long(x, w, rate):
    """Its steps depend on each other, so they are enough to be replayed, however they are joined."""
    for _ in range(5):
        x = sw.softmax(x @ w * rate)
    return x, x.T @ x + w


@pytest.fixture
def arrays(rng):
    return normal(rng, (3, 5)), normal(rng, (5, 5))


@pytest.fixture
def counted(shim):
    """Gives what the shim has counted since it was last called, or None on a real GPU."""

    def since():
        counts, shim.machine.counts = shim.machine.counts, Counter()
        return counts

    if not shim:
        return lambda: None
    since()
    return since


@pytest.fixture
def caching_allocator(shim, monkeypatch):
    if shim:
        monkeypatch.setattr(shim.machine, "reuses_memory", True)


def test_a_replay_follows_pointers_and_floats(gpu, arrays, counted):
    """Every array is kept, so no address comes twice. Nothing is read until all calls are queued."""
    (x, w), step, calls = arrays, sw.compile(long), []
    for n in range(1, 7):
        given = gpu.put(x * n), gpu.put(w / n), 0.5 * n
        counted()
        calls.append((step(*given), given))
        if n > 1 and (counts := counted()):
            assert (counts["graphs"], counts["graph launches"]) == (n == 2, 1)
            assert counts["waits"] == counts["copies from the host"] == 0
            assert n == 2 or counts["launches"] == 3
    for results, given in calls:
        assert_same_as(results, long, *sw.to_numpy(given))


@pytest.mark.usefixtures("caching_allocator")
def test_arrays_too_large_to_stage_choose_among_graphs(gpu, arrays, counted, monkeypatch):
    monkeypatch.setattr(replay, "STAGED_BYTES", 0)
    (x, w), step = arrays, sw.compile(lambda x, w: long(x, w, 2.0)[1])
    batches, weights = [gpu.put(x * n) for n in range(1, 4)], gpu.put(w)
    for _ in range(4):
        for n, batch in enumerate(batches, 1):
            assert_same_as(step(batch, weights), lambda x, w: long(x, w, 2.0)[1], x * n, w)
    if counts := counted():
        assert (counts["graphs"], counts["graph launches"]) == (3, 9)


@pytest.mark.shim
@pytest.mark.usefixtures("caching_allocator")
def test_graphs_are_few_and_go_with_their_plan(cupy_gpu, arrays, counted, monkeypatch):
    monkeypatch.setattr(replay, "STAGED_BYTES", 0)
    (x, w), step = arrays, sw.compile(long)
    batches, weights = [cupy_gpu.put(x) for _ in range(20)], cupy_gpu.put(w)
    gc.collect()
    counted()
    for batch in batches * 3:
        step(batch, weights, 1.0)
    assert counted()["graphs"] == 8
    step = sw.compile(long)
    gc.collect()
    for _ in range(3):
        step(batches[0], weights, 1.0)
    assert counted()["graphs destroyed"] == 8


@pytest.mark.shim
def test_the_plans_for_many_sizes_share_a_bound_on_their_memory(cupy_gpu, arrays, rng, monkeypatch):
    gc.collect()
    driver, step, kept = owners.driver_of(cupy_gpu.owner, 0), sw.compile(long), []
    most = sum(staging.nbytes for staging in driver.stagings) + 4096
    monkeypatch.setattr(replay, "_STAGED_SHARE", most / driver.properties.memory_bytes)
    for rows in [*range(3, 9)] * 2:
        given = cupy_gpu.put(normal(rng, (rows, 5))), cupy_gpu.put(arrays[1])
        kept.append((step(*given, 1.0), given))
    assert most - 1024 < sum(staging.nbytes for staging in driver.stagings) <= most + 1024  # With padding.
    for results, given in kept:
        assert_same_as(results, long, *sw.to_numpy(given), 1.0)


def test_a_replay_follows_sizes(gpu, arrays, rng):
    step, w = sw.compile(long), arrays[1]
    inputs = [normal(rng, (rows, 5)) for rows in (3, 4, 6) * 3]
    for x, results in [(x, step(gpu.put(x), gpu.put(w), 1.5)) for x in inputs]:
        assert_same_as(results, long, x, w, 1.5)


def test_a_plan_that_is_the_same_at_every_length_copies_no_more_than_an_array_holds(gpu, arrays, rng):
    def first_few(x, w, rates):
        return long(x * rates[:5], w, 1.0)

    step, kept = sw.compile(first_few), []
    for length in (8, 4000, 4000, 4000, 9, 9, 9):
        kept.append(given := list(map(gpu.put, (*arrays, normal(rng, (length,))))))
        assert_same_as(step(*given), first_few, *sw.to_numpy(given))


def test_a_replay_takes_views_and_hundreds_of_arrays(cupy_gpu, arrays, rng):
    def many(x, w, terms):
        return long(x, w, 1.0), [term + term for term in terms]

    step, table = sw.compile(many), normal(rng, (140, 2999))
    whole, weights = cupy_gpu.put(table), cupy_gpu.put(arrays[1])
    for start in range(4):  # Reversed, with gaps, and at each alignment.
        x, terms = np.s_[start + 2 :: -1, :10:2], [np.s_[row, start : start + 2990] for row in range(140)]
        got = step(whole[x][:3], weights, [whole[term] for term in terms])
        assert_same_as(got, many, table[x][:3], arrays[1], [table[term] for term in terms])


def test_a_replay_reports_a_bad_index_and_only_then(gpu, arrays, counted):
    def picked(x, w, rows):
        return long(sw.take(x, rows, 0), w, 1.0)

    step, kept = sw.compile(picked), []
    for row in (0, 1, 2, 17, 1):
        kept.append(given := (*map(gpu.put, arrays), gpu.put(np.array([2, row]))))
        if row == 17:
            with pytest.raises(IndexError, match="17"):
                step(*given)
        else:
            assert_same_as(step(*given), picked, *sw.to_numpy(given))
    assert not (counts := counted()) or counts["graph launches"] == 4


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_replay_one_plan(gpu, arrays, own_streams):
    (x, w), step = arrays, sw.compile(long)

    def calls(n):
        return sw.to_numpy([step(gpu.put(x + n), gpu.put(w), float(rate)) for rate in range(4)])

    def work(n):
        if not own_streams:
            return calls(n)
        with gpu.stream():
            return calls(n)

    with ThreadPoolExecutor(3) as pool:
        for n, results in enumerate(pool.map(work, range(3))):
            for rate, result in enumerate(results):
                assert_is_result(result, long, x + n, w, float(rate))


@pytest.mark.shim
def test_a_recording_that_another_thread_spoils_costs_only_speed(cupy_gpu, arrays, shim, monkeypatch):
    begin, step, given = shim.machine.begin_capture, sw.compile(long), list(map(cupy_gpu.put, arrays))

    def spoiled(gpu, stream, mode):
        begin(gpu, stream, mode)
        shim.machine.capture_of(gpu, stream).is_spoiled = True

    monkeypatch.setattr(shim.machine, "begin_capture", spoiled)
    with pytest.warns(RuntimeWarning, match="launched step by step"):
        results = [step(*given, 2.0) for _ in range(3)]
    assert_same_as(results, lambda x, w: [long(x, w, 2.0)] * 3, *arrays)
    assert not shim.machine.captures


# The shortcut


def test_a_repeated_eager_call_tells_its_arguments_apart(gpu, x_and_w):
    x, w = x_and_w
    last = x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    calls = [(x, {"padding": 1}), (last, {"padding": 1}), (x, {"padding": 2}), (x, {"padding": (1, 2)})]
    calls += [(x, {"padding": (2, 1)}), (x, {"stride": 2}), (x[:1], {"stride": 2})]
    for array, options in calls * 2:
        assert_is_result(
            sw.to_numpy(sw.conv(gpu.put(array), gpu.put(w), **options)), sw.conv, array, w, **options
        )
    with pytest.raises(TypeError, match="stride"):
        sw.conv(gpu.put(x), gpu.put(w), stride=2.0)
    for slope in (0.5, 0.25, 2, 3):
        assert_same_as(sw.leaky_relu(gpu.put(x), slope), sw.leaky_relu, x, slope)


def test_a_repeated_call_takes_a_new_seed_and_is_profiled(gpu, arrays):
    noisy, x = sw.compile(lambda x, seed: {"y": sw.dropout(x, 0.5, seed=seed), "n": 3}), arrays[0]
    for seed in range(3):
        got = noisy(gpu.put(x), np.array(seed))
        assert_all_close(got["y"], sw.compile(sw.dropout, reference=True)(x, 0.5, seed=seed))
        assert got["n"] == 3
    with sw.profile() as profile:
        noisy(gpu.put(x), np.array(0))
    assert profile.steps


def test_a_repeated_call_loses_no_gradient_or_negation(torch_gpu, arrays):
    torch, x = torch_gpu.module, torch_gpu.put(arrays[0])
    for function in (sw.tanh, sw.compile(sw.tanh)):
        tracked = torch_gpu.put(arrays[0])
        function(tracked)
        with torch.no_grad():
            assert function(tracked.requires_grad_()).grad_fn is None
        assert function(tracked).grad_fn is not None
        with pytest.raises(DTypeError, match="negation is pending"):
            function(torch._neg_view(x))


def test_a_repeated_call_refuses_a_misaligned_array(cupy_gpu):
    whole = cupy_gpu.put(np.ones(9, np.float32))
    sw.relu(whole[:3])
    with pytest.raises(DTypeError, match="unaligned"):
        sw.relu(cupy_gpu.type((3,), np.float32, whole.data + 2, (4,)))


# A user's capture


@pytest.mark.usefixtures("caching_allocator")
def test_a_captured_call_replays_with_its_floats_constants_and_buffers(gpu, arrays):
    """By then the function is gone, and other work has taken what memory was free."""
    x, w = arrays

    def closed(x, rate):
        return sw.leaky_relu(long(x, w, rate)[1], 0.5)

    with gpu.stream():
        step, given = sw.compile(closed), gpu.put(x)
        for _ in range(3):
            sw.leaky_relu(step(given, 1.0), 0.25)
        got, launch = gpu.capture(lambda: sw.leaky_relu(step(given, 3.0), 0.125))  # noqa: F821
        del step
        gc.collect()
        sw.compile(lambda x: x @ (2 * w))(given)
        others = [gpu.put(np.ones(n, np.uint8)) for n in (100, 256, 512, 768, 1024) for _ in range(3)]
        for scale in (1, 2):
            sw.relu(gpu.put(abs(x) * scale), out=given)
            launch()
            assert_same_as(got, lambda x: sw.leaky_relu(closed(x, 3.0), 0.125), abs(x) * scale)
        assert all(sw.to_numpy(other).all() for other in others)


def test_a_sort_has_no_indices_to_check_and_is_captured(gpu, arrays):
    with gpu.stream():
        in_order, x = sw.compile(lambda x: np.sort(x)), gpu.put(arrays[0])
        in_order(x)
        got, launch = gpu.capture(lambda: in_order(x))
        launch()
        np.testing.assert_array_equal(sw.to_numpy(got), np.sort(arrays[0]))


def test_a_plan_may_be_dropped_during_a_capture(gpu, arrays):
    def work():
        steps.clear()
        gc.collect()
        return sw.relu(given[0])

    with gpu.stream():
        steps, given = [sw.compile(lambda x: long(x, arrays[1], 1.0))], [gpu.put(arrays[0])]
        for _ in range(4):
            sw.relu(steps[0](*given)[0])
        got, launch = gpu.capture(work)
        launch()
        assert_same_as(got, sw.relu, arrays[0])


def profiled(x):
    with sw.profile():
        sw.relu(x)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("call", "is_warm", "why"),
    [
        (lambda x, w, rows: sw.take(x, rows, 0), True, "check its indices"),
        (lambda x, w, rows: sw.conv(x, w, algorithm="reference"), True, "the reference"),
        (lambda x, w, rows: profiled(x), True, "is profiled"),
        (lambda x, w, rows: sw.to_numpy(x), True, "reads an array on the host"),
        (lambda x, w, rows: sw.grad(lambda x: layer(x, w).sum())(x), True, "on the host"),
        (
            lambda x, w, rows: sw.compile(lambda x: x * np.float32(range(7)))(x),
            False,
            "once before the capture",
        ),
    ],
)
def test_a_call_that_cannot_be_captured_is_refused_and_spoils_nothing(gpu, x_and_w, call, is_warm, why):
    def refused():
        with pytest.raises(DeviceError, match=f"cannot be captured in a graph, since it .*{why}"):
            call(*given)
        return sw.relu(given[0])

    with gpu.stream():
        given = list(map(gpu.put, (*x_and_w, np.array([1, 0]))))
        sw.relu(given[0])
        if is_warm:
            call(*given)
        got, launch = gpu.capture(refused)
        launch()
        assert_same_as(got, sw.relu, x_and_w[0])


def test_each_gpu_has_graphs_of_its_own(gpu, arrays):
    if gpu.gpus < 2:
        pytest.skip("there is one GPU")
    step = sw.compile(long)
    for which in (0, 1) * 3:
        results = step(*(gpu.put(array, which) for array in arrays), 1.0)
        assert_same_as(results, long, *arrays, 1.0)
        assert (host_view(results[0], "y").device, gpu.owner.current_gpu()) == (
            owners.driver_of(gpu.owner, which),
            0,
        )
