"""Real pyopencl arrays through the public interface. `pytest --device opencl` covers the kernels in depth."""

import gc
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import devices
import ml_dtypes
import numpy as np
import pytest
from common import LAYOUTS, OPERATIONS, assert_close, assert_is_result, normal, run_python
from oracle import pulled_back
from terms import term_sizes

import stridewise as sw
from stridewise.graph.devices import why_not

devices.require(why_not("opencl"))

import pyopencl as cl  # noqa: E402
import pyopencl.array  # noqa: E402
import pyopencl.tools  # noqa: E402
from pyopencl.characterize import has_coarse_grain_buffer_svm  # noqa: E402

from stridewise.backends.gpu import launch  # noqa: E402
from stridewise.backends.gpu.drivers import opencl  # noqa: E402

pytestmark = pytest.mark.cpu

there = partial(sw.to_device, device="opencl")
reference = sw.compile(reference=True)

_rng = np.random.default_rng(0)
X, W, GRID = (_rng.standard_normal(s, np.float32) for s in [(2, 8, 6, 10), (8, 8, 3, 3), (2, 3, 5, 2)])
GAINS, COLUMNS = _rng.random(8, np.float32) + 0.5, np.arange(10) * 3 % 5
ROWS = X[:, :, 0, 0].copy()

# An operation's positional arguments, and then its keywords. Any other takes X alone.
CALLS = {
    "conv": (X, W, GAINS, {"padding": 1, "activation": "silu"}),
    "conv_transpose": (X, W, {"stride": 2}),
    "conv_grad_input": (X, W, X.shape, {"padding": 1}),
    "conv_grad_weight": (X, X, W.shape, {"padding": 1}),
    "max_pool": (X, 2, {"return_indices": True}),
    "avg_pool": (X, 3, {}),
    "lp_pool": (X, 2, 2, {}),
    "adaptive_avg_pool": (X, (4, 3), {}),
    "adaptive_max_pool": (X, (4, 3), {}),
    "upsample": (X, {"scale_factor": 1.5, "mode": "bilinear"}),
    "grid_sample": (X, GRID, {}),
    "pixel_shuffle": (X, 2, {}),
    "pixel_unshuffle": (X, 2, {}),
    "unfold": (X, 2, {}),
    "fold": (X[:, :, 0], 11, (2,), {}),
    "pad": (X, [(0, 0), (0, 0), (1, 2), (2, 0)], {"constant_values": 0.3}),
    "take": (X, COLUMNS, -1, {}),
    "scatter": (X, COLUMNS, 6, {"axis": -1, "reduce": "mean"}),
    "batch_norm": (X, GAINS, GAINS, GAINS, {"eps": 0.1}),
    "batch_norm_train": (X, GAINS, GAINS, {"momentum": 0.3}),
    "group_norm": (X, 2, GAINS, GAINS, {}),
    "layer_norm": (X, 10, {}),
    "dropout": (X, 0.25, {"seed": 3}),
    "linear": (ROWS, W[..., 0, 0], GAINS, {}),
    "matmul": (X, X.swapaxes(2, 3), {}),
    "cross_entropy": (ROWS, np.array([1, 7]), {"label_smoothing": 0.1}),
    "prelu": (X, GAINS, {}),
}


@pytest.fixture
def queue():
    return opencl.default().commands


@pytest.fixture
def other_queue(queue):
    return cl.CommandQueue(queue.context)


def on(queue, tree):
    return sw.tree_map(lambda x: x.with_queue(queue) if isinstance(x, cl.array.Array) else x, there(tree))


def fetched(tree, queue=None):
    """The host's copy of a tree of arrays, which must be on that queue."""

    def fetch(array):
        assert isinstance(array, cl.array.Array)
        assert array.queue == (queue or opencl.default().commands)
        return sw.to_numpy(array)

    return sw.tree_map(fetch, tree)


def assert_same(got, want, queue=None, sizes=None):
    """A tree of arrays on that queue has the values and types of one on the host."""

    def compare(a, b, sizes):
        assert a.dtype == b.dtype
        assert_close(a, b, sizes)

    sw.tree_map(compare, fetched(got, queue), want, want if sizes is None else sizes)


def assert_same_as(got, fn, *args, queue=None, **options):
    """It is what the reference makes of that call on the host."""
    assert_same(got, reference(fn)(*args, **options), queue, term_sizes(fn, *args, **options))


def check_operation(name, queue):
    *args, keywords = CALLS.get(name, (X, {}))
    function = partial(getattr(sw, name), **keywords)
    assert_same_as(function(*on(queue, args)), function, *args, queue=queue)


def view_like(x):
    """A device array with the very strides of x, at an offset in its memory."""
    return (driver := opencl.default()).wrap(driver.upload(x))


def block(x, w):
    return sw.silu(sw.conv(x, w, padding=1)).mean(axis=(2, 3))


def loss(w, x):
    return (block(x, w) ** 2).sum()


@contextmanager
def held_back(queue):
    """Nothing that is queued inside runs until the block ends, so whatever waits for it hangs."""
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, [gate])
    try:
        yield
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)


def waits(array):
    return any(
        event.command_execution_status != cl.command_execution_status.COMPLETE for event in array.events
    )


# Moving


def test_devices_lists_what_works():
    assert sw.devices()[:2] == ["cpu", "opencl"]
    with pytest.raises(sw.DeviceError, match="'gpu' is unknown: use one of cpu, opencl"):
        sw.to_device(X, "gpu")


def test_a_tree_moves_there_and_back():
    tree = {"x": X, "more": [COLUMNS, (np.array(2.0), X[:0], X > 0)], "rate": 0.1, "name": "a", "none": None}
    moved = there(tree)
    assert isinstance(moved["more"][1][0], cl.array.Array)
    assert [moved[key] for key in ("rate", "name", "none")] == [0.1, "a", None]
    assert there(moved)["x"] is moved["x"]
    assert sw.to_device(tree, "cpu")["x"] is sw.to_numpy(tree)["x"] is X
    np.testing.assert_equal(sw.to_numpy(moved), tree)
    np.testing.assert_equal(sw.to_device(moved, "cpu"), tree)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_moving_keeps_the_memory_order_and_drops_the_gaps(rng, layout):
    x = normal(rng, X.shape, layout=layout)
    for moved in (there(x), sw.to_numpy(view_like(x))):
        assert moved.strides == x.copy(order="K").strides
        np.testing.assert_array_equal(sw.to_numpy(moved), x)


def test_awkward_host_arrays_move():
    import torch

    tensor = torch.from_numpy(X).permute(0, 2, 3, 1)
    assert_same(there(tensor), X.transpose(0, 2, 3, 1))
    assert_same(there(tensor.bfloat16()), X.transpose(0, 2, 3, 1).astype(ml_dtypes.bfloat16))
    assert_same(there(X.astype(">f4")), X)
    assert_same(there(np.broadcast_to(GAINS, (3, 8))), np.tile(GAINS, (3, 1)))
    for refused, message in ((tensor.requires_grad_(), "requires a gradient"), (X * 1j, "complex")):
        with pytest.raises(sw.DTypeError, match=message):
            there(refused)


# Operations


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation(queue, name):
    check_operation(name, queue)


@pytest.mark.parametrize("algorithm", ["direct", "matmul", "reference", "fastest"])
def test_every_algorithm(algorithm):
    x, w = there((X, W))
    assert algorithm in (*sw.conv_algorithms(x, w), "fastest")
    assert_same_as(sw.conv(x, w, algorithm=algorithm), sw.conv, X, W)


@pytest.mark.parametrize(
    "cut", [np.s_[1:], np.s_[:, :, 1:, 2:], np.s_[..., ::3], np.s_[::-1, :, ::-1], np.s_[1:1]], ids=str
)
def test_pyopencls_views(cut):
    assert_same_as(sw.conv(there(X)[cut], there(W)), sw.conv, X[cut], W)


def test_the_result_has_the_memory_order_of_x():
    last = X.transpose(0, 2, 3, 1).copy()
    y = sw.conv(there(last).transpose((0, 3, 1, 2)), there(W))
    assert_is_result(y.transpose((0, 2, 3, 1)).get().transpose(0, 3, 1, 2), sw.conv, X, W)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_floats(half):
    x = X.astype(half)
    assert_same_as(sw.conv(there(x), there(W)), sw.conv, x, W)


def test_integers_wrap_as_numpys_do(monkeypatch):
    monkeypatch.undo()  # It is an optimiser that would take a signed overflow for impossible.
    x = np.int32([2**31 - 1, -(2**31), 5])
    function = sw.compile(lambda x: (x + 1 > x, x - 1 < x, (x * 2) // 2, -x < 0, abs(x) < 0))
    assert_same(function(there(x)), function(x))


def test_a_float_may_be_a_device_array_with_no_axes():
    assert_same(sw.leaky_relu(*there((X, np.array(0.5, np.float32)))), np.maximum(X, X / 2))


def test_shared_virtual_memory(queue):
    if not has_coarse_grain_buffer_svm(queue.device):
        pytest.skip("the device has no shared virtual memory")
    x = cl.array.to_device(queue, X, allocator=pyopencl.tools.SVMAllocator(queue.context, queue=queue))
    assert_same(sw.relu(x[:1], out=x[1:]), np.maximum(X[:1], 0))
    assert_same(x[:1], X[:1])


def test_results_are_arrays_that_pyopencl_computes_with(queue):
    y = sw.relu(cl.array.to_device(queue, X) * 2)
    assert_close((y + 1).get(), np.maximum(2 * X, 0) + 1)


@pytest.mark.parametrize("name", ["conv", "conv_grad_weight", "max_pool", "scatter", "layer_norm", "pad"])
def test_64_bit_indices(other_queue, monkeypatch, name):
    """A new queue has no plans yet."""
    monkeypatch.setattr(launch, "_NARROW", 0)
    widths, source = set(), launch.Launch.source
    monkeypatch.setattr(
        launch.Launch, "source", lambda x, dialect: widths.add(x.index.bits) or source(x, dialect)
    )
    check_operation(name, other_queue)
    assert widths == {64}


@pytest.mark.parametrize(
    ("group_size", "layout"), [(256, "last"), pytest.param(64, "first", marks=pytest.mark.slow)]
)
def test_a_small_gpu_takes_the_largest_tiles(rng, other_queue, group_size, layout):
    """With an H100's schedules, only a huge convolution would."""
    opencl.driver_of(other_queue).properties = devices.H100._replace(group_size=group_size, items_to_fill=2)
    x, w = normal(rng, (2, 17, 11, 11), layout=layout), normal(rng, (61, 17, 2, 3))
    y = sw.conv(*on(other_queue, (x, w)), padding="same")
    assert_same_as(y, sw.conv, x, w, padding="same", queue=other_queue)


@pytest.mark.slow
def test_elements_that_lie_over_2_to_the_31_apart(queue):
    if queue.device.max_mem_alloc_size <= 2**31 + 8:
        pytest.skip("the device has no buffer that large")
    memory = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 2**31 + 8)
    far = cl.array.Array(queue, (2, 8), np.int8, data=memory, strides=(2**31, 1))
    values = np.arange(16, dtype=np.int8).reshape(2, 8)
    for row, offset in zip(values, (0, 2**31)):
        cl.enqueue_copy(queue, memory, row, dst_offset=offset)
    assert_same(sw.compile(lambda x: x + x)(far), 2 * values)


def test_a_step_with_very_many_operands_fits_the_devices_limit_on_arguments(queue, monkeypatch):
    sizes, enqueue = [], opencl._Queue.launch

    def measured(self, kernel, groups, group_size, memories, numbers):
        sizes.append(8 * len(memories) + len(numbers))
        enqueue(self, kernel, groups, group_size, memories, numbers)

    monkeypatch.setattr(opencl._Queue, "launch", measured)
    terms = [np.float32(i) * X for i in range(70)]
    function = sw.compile(lambda x, w, terms: sum(terms, sw.conv(x, w, padding=1)))
    assert_same_as(function(*there((X, W, terms))), function, X, W, terms)
    assert max(sizes) <= 1024  # What OpenCL promises.


# out=


@pytest.mark.parametrize("layout", ["first", "sliced", "reversed"])
def test_out_is_written_and_nothing_beside_it(rng, queue, layout):
    out = view_like(normal(rng, X.shape, layout=layout))
    whole = cl.array.Array(queue, out.base_data.size // 4, np.float32, data=out.base_data)
    before = whole.get()
    assert sw.conv(there(X), there(W), padding=1, out=out) is out
    assert_same_as(out, sw.conv, X, W, padding=1)
    assert (whole.get() != before).sum() == X.size


def test_out_may_overlap_x(queue):
    conv = partial(sw.conv, padding=1)
    x = there(X)
    assert_same_as(conv(x, there(W), out=x), conv, X, W)
    memory = there(np.concatenate([X, X[:1]]))
    assert_same_as(conv(memory[:2], there(W), out=memory[1:]), conv, X, W)
    memory = there(np.concatenate([X, X[:1]]))
    part = cl.array.Array(queue, X.shape, X.dtype, data=memory.data.get_sub_region(X[0].nbytes, X.nbytes))
    assert_same_as(conv(memory[:2], there(W), out=part), conv, X, W)
    pooled = sw.relu(there(abs(X)))
    assert_same_as(conv(pooled, there(W), out=pooled), conv, abs(X), W)


# Gradients and compile


@pytest.mark.parametrize(
    "transform", [lambda fn: fn, sw.compile, reference], ids=["eager", "compiled", "reference"]
)
def test_gradients(transform):
    function = sw.value_and_grad(loss, argnums=(0, 1))
    assert_same_as(transform(function)(*there((W, X))), function, W, X)


def test_nested_gradients():
    function = sw.grad(lambda x: (sw.grad(lambda x: sw.tanh(x).sum())(x) ** 2).sum())
    assert_same_as(function(there(X)), function, X)


def test_an_eager_gradient_may_branch_and_close_over_arrays():
    gains = there(GAINS)
    function = sw.grad(lambda x: (x * gains).sum() * (2.0 if x.sum() > 0 else 3.0))
    assert_same([function(there(x)) for x in (GAINS, -GAINS)], [2 * GAINS, 3 * GAINS])


def test_a_pullback_is_called_later_and_inside_compile():
    y, pullback = sw.vjp(block, *there((X, W)))
    assert_same_as((y, *pullback(there(ROWS))), pulled_back(block), ROWS, X, W)
    assert_same_as((y, *sw.compile(pullback)(there(ROWS))), pulled_back(block), ROWS, X, W)


def test_a_compiled_function_closes_over_host_and_device_arrays():
    w = there(W)
    function = sw.compile(lambda x: block(x, w) * GAINS)
    assert_same_as(function(there(X)), lambda x: block(x, W) * GAINS, X)
    w.fill(0)
    assert_same_as(function(there(X[:1])), lambda x: block(x, W) * GAINS, X[:1])
    assert_same(sw.compile(lambda scale: w + scale)(2.0), np.full_like(W, 2))


def test_one_compiled_function_serves_the_cpu_and_the_device():
    function = sw.compile(lambda x: (x * GAINS, x, np.ones(3, np.float32)))
    assert_same(function(there(ROWS)), function(ROWS))


def test_floats_and_seeds_are_read_afresh():
    def noisy(x, p, seed):
        return sw.dropout(x, p, seed=seed) * p

    function, x = sw.compile(noisy), there(X)
    with sw.profile() as profile:
        results = [function(x, p, np.array(seed)) for p, seed in [(0.25, 1), (0.5, 2)]]
    assert profile.plans == 1
    results.append(function(x, 0.5, there(np.array(3))))
    assert_same_as(results, lambda x: [noisy(x, *rest) for rest in [(0.25, 1), (0.5, 2), (0.5, 3)]], X)


def test_tuning():
    assert_same_as(sw.compile(block, tune=True)(*there((X, W))), block, X, W)


def test_the_profile_has_the_devices_times():
    function, (x, w) = sw.compile(block), there((np.tile(X, (1, 1, 8, 8)), W))
    with sw.profile() as profile:
        y = function(x, w)
    assert_same_as(y, block, sw.to_numpy(x), W)
    assert all(step.seconds > 0 for step in profile.steps)
    assert max(profile.steps, key=lambda step: step.seconds).name.startswith("conv")


# Queues, events and memory


def test_a_plan_neither_waits_for_the_device_nor_copies_to_the_host(other_queue, monkeypatch):
    step, (w, x) = sw.compile(lambda w, x, rate: w - rate * sw.grad(loss)(w, x)), on(other_queue, (W, X))
    step(w, x, 0.1)
    with ThreadPoolExecutor(1) as pool, held_back(other_queue), monkeypatch.context() as patch:
        patch.delattr(cl, "enqueue_copy")
        updated = pool.submit(step, w, x, 0.5).result(timeout=60)
        assert waits(updated)
    assert_same_as(updated, lambda w, x: w - 0.5 * sw.grad(loss)(w, x), W, X, queue=other_queue)


def test_a_call_waits_for_work_on_other_queues(queue, other_queue):
    x = there(np.zeros_like(X))
    sw.relu(x)
    with held_back(other_queue):
        x.add_event(cl.enqueue_copy(other_queue, x.data, X, is_blocking=False))
        y = sw.relu(x)
        time.sleep(0.1)  # Time enough to read the zeros.
    assert_same(y, np.maximum(X, 0))


def test_other_queues_wait_for_results_and_for_inputs_to_be_read(queue, other_queue):
    x, out = on(other_queue, (X, np.zeros_like(X)))
    sw.softmax(x, out=sw.softmax(x))
    with held_back(other_queue):
        y = sw.softmax(x)
        sw.softmax(x, out=out)
        assert all(map(waits, (x, y, out)))
        copies = [sw.relu(array.with_queue(queue)) for array in (y, out)]
    assert_same_as(copies, lambda x: [sw.softmax(x)] * 2, X)


def test_memory_that_another_queue_reads_is_not_reused(other_queue):
    x, negative = there((abs(X), -abs(X)))
    sw.relu(sw.relu(x).with_queue(other_queue))
    with held_back(other_queue):
        y = sw.relu(sw.relu(x).with_queue(other_queue))
        zeros = [sw.relu(negative) for _ in range(64)]
        zeros[-1].finish()
    assert_same(y, abs(X), other_queue)


def test_an_out_of_order_queue(queue):
    unordered = cl.CommandQueue(
        queue.context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    )
    function, (w, x) = sw.compile(sw.grad(loss)), on(unordered, (W, X))
    for gradient in [function(w, x) for _ in range(20)]:
        assert_same_as(gradient, sw.grad(loss), W, X, queue=unordered)


def test_threads_share_kernels_queues_and_arrays(queue, other_queue):
    function, w = sw.compile(block), there(W)

    def work(number):
        x = on(other_queue if number % 2 else queue, X * number)
        return sw.to_numpy(function(x, w))

    with ThreadPoolExecutor(4) as pool:
        for number, y in enumerate(pool.map(work, range(40))):
            assert_is_result(y, block, X * number, W)


def test_warm_calls_take_their_memory_from_the_pool(other_queue):
    function, (x, w), pool = sw.compile(block), on(other_queue, (X, W)), opencl.driver_of(other_queue)._pool
    function(x, w)
    managed = pool.managed_bytes
    for _ in range(30):
        function(x, w).finish()
    assert (pool.managed_bytes, pool.active_bytes) == (managed, 0)
    assert managed > 0
    assert len(w.events) <= 8


def test_idle_memory_is_given_back(other_queue, monkeypatch):
    monkeypatch.setattr(opencl, "_IDLE_SHARE", 0)
    for length in (1000, 10):
        sw.relu(on(other_queue, np.ones(length, np.float32)))
    assert opencl.driver_of(other_queue)._pool.managed_bytes < 1000


def test_constants_are_shared_between_shapes_and_go_with_their_function(other_queue):
    function, constants = sw.compile(lambda x: sw.conv(x, W * 3)), opencl.driver_of(other_queue)._constants
    for x in (X, X[:1]):
        function(on(other_queue, x))
    assert len(constants) == 1
    del function
    gc.collect()
    assert not constants


# Errors, each of which leaves the library usable


@pytest.fixture
def then_usable(queue):
    yield
    check_operation("conv", queue)


@pytest.mark.usefixtures("then_usable")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sw.conv(x, W), r"conv's `x` is on opencl \(.+\) and conv's `weight` on cpu.*sw.to_device"),
        (lambda x: sw.conv(X, there(W)), "`weight` is on opencl .* `x` on cpu"),
        (lambda x: sw.softmax(x, out=X.copy()), "`x` is on opencl .* `out` on cpu"),
        (lambda x: sw.softmax(X, out=x), "`out` is on opencl .* `x` on cpu"),
        (lambda x: sw.compile(block)(x, W), "`x` is on opencl .* `w` on cpu"),
        (lambda x: sw.compile(lambda w: block(x, w))(W), "on opencl .* on cpu"),
        (lambda x: sw.grad(loss)(W, x), "on opencl .* on cpu"),
        (lambda x: sw.vjp(sw.relu, x)[1](X), "on cpu .* on opencl"),
        (
            lambda x: sw.conv(x, cl.array.to_device(cl.CommandQueue(cl.Context(x.context.devices)), W)),
            "in another context",
        ),
        (lambda x: sw.relu(x.with_queue(None)), "no command queue.*with_queue"),
    ],
)
def test_mixed_devices(call, message):
    with pytest.raises(sw.DeviceError, match=message):
        call(there(X))


def test_an_unaligned_array_is_refused(queue):
    with pytest.raises(sw.DTypeError, match="unaligned"):
        sw.relu(cl.array.Array(queue, 4, np.float32, data=there(X).data, offset=2))


@pytest.mark.usefixtures("then_usable")
@pytest.mark.parametrize("index", [10, -11, 2**32 + 1])
def test_a_bad_index_is_named_and_nothing_is_written(index):
    x, out, indices = there((X, X, np.append(COLUMNS[1:], index)))
    for call in (partial(sw.take, x, indices, 3, out=out), partial(sw.scatter, x, indices, 10, axis=3)):
        with pytest.raises(IndexError, match=f"holds {index},"):
            call()
    assert_same(out, X)
    assert_same(sw.take(x, there(COLUMNS), 3, out=out), X[..., COLUMNS])


@pytest.fixture
def narrow_queue(other_queue, monkeypatch):
    """On a device with no float64, whose compiler refuses the type."""
    driver, source = opencl.driver_of(other_queue), launch.Launch.source
    driver.properties = driver.properties._replace(has_float64=False)

    def checked(launch, dialect):
        assert not re.search(r"double|\d\.\d+(e[-+]\d+)?\)", source(launch, dialect).text())
        return source(launch, dialect)

    monkeypatch.setattr(launch.Launch, "source", checked)
    return other_queue


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_operation_needs_float64(narrow_queue, name):
    """Nor does its gradient, which is only planned and built."""
    check_operation(name, narrow_queue)
    x, *others, keywords = CALLS.get(name, (X, {}))

    def total(x):
        y = getattr(sw, name)(x, *others, **keywords)
        return (y[0] if isinstance(y, tuple) else y).var()

    assert "steps" in sw.compile(sw.grad(total)).explain(on(narrow_queue, x))


def test_python_floats_and_gradients_need_no_float64(narrow_queue):
    def step(x, rate, eps):
        gradient = sw.grad(lambda x: (sw.dropout(sw.group_norm(x, 2, eps=eps), rate, seed=1) ** 3).mean())(x)
        return np.minimum(gradient * (1 - rate) ** 2 / np.sqrt(eps), 1e300 * rate)

    got = sw.compile(step)(on(narrow_queue, X), 0.25, 1e-3)
    assert_same_as(got, step, X, 0.25, 1e-3, queue=narrow_queue)


def test_float64_on_a_device_without_it(narrow_queue, monkeypatch):
    x, wide, integers = on(narrow_queue, (X, X.astype(np.float64), COLUMNS))
    monkeypatch.setattr(opencl, "default", lambda: opencl.driver_of(narrow_queue))
    for call in (
        partial(sw.relu, wide),
        partial(there, np.ones(3)),
        partial(sw.compile(lambda x: x * np.ones(10)), x),
        partial(sw.compile(lambda x: x.astype(np.float64).sum().astype(np.float32)), x),
        partial(sw.compile(lambda x: x.mean()), integers),
    ):
        with pytest.raises(sw.DeviceError, match=r"float64.*to float32"):
            call()
    np.testing.assert_array_equal(sw.to_numpy(wide), X)
    check_operation("conv", narrow_queue)


def test_exhausted_memory():
    """PoCL can be told to have little. It counts only single buffers, and the planner the whole."""
    if "PoCL" not in opencl.default().commands.device.platform.version:
        pytest.skip("needs PoCL as the default device")
    code = """
    x = sw.to_device(np.ones((1, 1, 4, 4), np.float32), "opencl")
    for call in (
        lambda: sw.pad(x, [(0, 0), (0, 0), (0, 12_000), (0, 12_000)]),
        lambda: sw.to_device(np.zeros(2**27, np.float32), "opencl"),
        lambda: sw.upsample(x, 10**6),
    ):
        try:
            call()
        except MemoryError as error:
            print(error)
    print(sw.to_numpy(sw.pad(x, [(0, 0), (0, 0), (0, 2), (0, 2)])).sum())
    """
    result, upload, plan, total = run_python(code, POCL_MEMORY_LIMIT=1).stdout.splitlines()
    assert re.match(r"opencl \(.+\) has no memory left for 576.4 MB.*smaller batch", result)
    assert "no memory left for 536.9 MB" in upload
    assert "4,000.0 GB" in plan
    assert total == "16.0"


@pytest.mark.usefixtures("then_usable")
def test_memory_that_runs_out_only_at_a_launch(monkeypatch):
    """As it does with drivers that allocate late."""

    def exhausted(*_):
        raise cl.MemoryError(
            cl._cl._ErrorRecord("clEnqueueNDRangeKernel", cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, "")
        )

    with monkeypatch.context() as patch:
        patch.setattr(cl, "enqueue_nd_range_kernel", exhausted)
        with pytest.raises(MemoryError, match="no memory left for this call"):
            sw.relu(there(X))


@pytest.mark.parametrize(
    ("prelude", "remedy"),
    [("sys.modules['pyopencl'] = None", "install Stridewise's `opencl` extra"), ("", "pocl-opencl-icd")],
    ids=["pyopencl", "driver"],
)
def test_a_missing_part_says_what_to_install(tmp_path, prelude, remedy):
    code = f"""
    import sys
    from stridewise.cli import main
    {prelude}
    print("opencl" in sw.devices(), sw.relu(np.ones(2)).sum())
    main(["info"])
    sw.to_device(np.ones(2), "opencl")
    """
    done = run_python(code, check=False, OCL_ICD_VENDORS=tmp_path)
    assert done.stdout.startswith("False 2.0")
    assert re.search(f"^Device opencl +unavailable.*{remedy}", done.stdout, re.MULTILINE)
    assert re.search(f"DeviceError: .*{remedy}", done.stderr.splitlines()[-1])


def test_a_process_ends_only_after_its_queued_work(tmp_path):
    """PoCL compiles a new kernel on a thread of its own, and crashes if the process ends meanwhile."""
    code = """
    import atexit
    atexit.register(lambda: print(y.events[-1].command_execution_status))  # The last to run.
    y = sw.gelu(sw.to_device(np.ones(5, np.float32), "opencl"))
    """
    assert int(run_python(code, POCL_CACHE_DIR=tmp_path).stdout) == cl.command_execution_status.COMPLETE


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_and_not_a_hang():
    code = """
    import os, signal
    x = sw.to_device(np.ones(2, np.float32), "opencl")
    y = sw.relu(x)
    if not (child := os.fork()):
        signal.alarm(60)
        for call in (lambda: sw.relu(x), lambda: sw.to_numpy(y), lambda: sw.to_device(np.ones(2), "opencl")):
            try:
                call()
            except sw.DeviceError as error:
                print(error)
        print(sw.relu(np.ones(3)).sum())
    else:
        print(os.waitpid(child, 0)[1], sw.to_numpy(sw.relu(y)).sum())
    """
    *errors, child, parent = run_python(code).stdout.splitlines()
    assert ["forked" in error and "spawn" in error for error in errors] == [True] * 3
    assert (child, parent) == ("3.0", "0 2.0")
