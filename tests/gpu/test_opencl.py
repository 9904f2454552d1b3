"""What is OpenCL's own: pyopencl's arrays, queues, events and pools, and devices with no float64."""

import gc
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import devices
import numpy as np
import pytest
from common import OPERATIONS, assert_close, assert_is_result, compile_with_symbols, normal, run_python
from device_calls import (
    CALLS,
    COLUMNS,
    W,
    X,
    assert_same,
    assert_same_as,
    block,
    check_operation,
    loss,
    on,
    there,
    view_like,
)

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


@pytest.fixture
def queue():
    return opencl.default().commands


@pytest.fixture
def other_queue(queue):
    return cl.CommandQueue(queue.context)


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


# Operations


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


def test_out_may_be_a_sub_buffer_that_overlaps_x(queue):
    conv, memory = partial(sw.conv, padding=1), there(np.concatenate([X, X[:1]]))
    part = cl.array.Array(queue, X.shape, X.dtype, data=memory.data.get_sub_region(X[0].nbytes, X.nbytes))
    assert_same_as(conv(memory[:2], there(W), out=part), conv, X, W)


# Queues, events and memory


def test_a_warm_call_sets_only_the_arguments_that_changed(other_queue, monkeypatch):
    """The buffers are too large for a result to take their place in the pool."""
    images = np.tile(X, (1, 1, 4, 4))
    function, (x, twin, w) = sw.compile(block), on(other_queue, (images, -images, W))
    given, set_arg = [], cl.Kernel.set_arg
    monkeypatch.setattr(cl.Kernel, "set_arg", lambda *call: given.append(id(call[2])) or set_arg(*call))
    kept = [function(x, w) for _ in range(3)]
    for array, values, changed in [(x, images, []), (twin, -images, [twin]), (twin, -images, [])]:
        given.clear()
        kept.append(y := function(array, w))
        assert set(given) == {id(other.base_data) for other in (y, *changed)}
        assert_same_as(y, block, values, W, queue=other_queue)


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
def test_another_context_and_no_queue(queue):
    elsewhere = cl.array.to_device(cl.CommandQueue(cl.Context([queue.device])), W)
    with pytest.raises(sw.DeviceError, match="in another context"):
        sw.conv(there(X), elsewhere)
    with pytest.raises(sw.DeviceError, match=r"no command queue.*with_queue"):
        sw.relu(there(X).with_queue(None))


def test_an_unaligned_array_is_refused(queue):
    with pytest.raises(sw.DTypeError, match="unaligned"):
        sw.relu(cl.array.Array(queue, 4, np.float32, data=there(X).data, offset=2))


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


def test_rotate_says_that_its_sine_needs_float64(narrow_queue):
    with pytest.raises(sw.DeviceError, match="has no float64"):
        check_operation("rotate", narrow_queue)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "rotate"])
def test_no_other_operation_needs_float64(narrow_queue, name):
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


def test_sums_in_vectors_have_one_plan_and_the_same_bits_at_any_length(rng):
    def reductions(x):
        return (x * x).sum(1), x.max(1)

    rows = [normal(rng, (3, length)) for length in (21, 32, 3, 36)]
    any_length = compile_with_symbols(reductions, [{1}])
    with sw.profile() as profile:
        results = sw.to_numpy([any_length(there(x)) for x in rows])
    assert profile.plans == 1
    for x, result in zip(rows, results):
        assert_is_result(result, reductions, x)
    np.testing.assert_equal(sw.to_numpy(sw.compile(reductions)(there(rows[1]))), results[1])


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
