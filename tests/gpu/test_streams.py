"""CuPy arrays and torch tensors on CUDA or HIP. These run under `--device cuda` and `--device hip`."""

import gc
import importlib
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from common import assert_close, assert_is_result, normal

import stridewise as sw
from stridewise.backends import cache
from stridewise.backends.gpu.drivers import cudnn, owners
from stridewise.backends.gpu.drivers.streams import StreamDriver
from stridewise.errors import DeviceError, DTypeError
from stridewise.interop.arrays import host_view

pytestmark = pytest.mark.gpu


class Library:
    """CuPy or torch, in the same words."""

    def __init__(self, name):
        self.is_torch, self.module = name == "torch", importlib.import_module(name)
        self.owner = getattr(owners, name)()
        self.type = self.module.Tensor if self.is_torch else self.module.ndarray
        cuda = self.module.cuda
        self.gpus = cuda.device_count() if self.is_torch else cuda.runtime.getDeviceCount()

    def put(self, array, gpu=0):
        driver = owners.driver_of(self.owner, gpu)
        return driver.wrap(driver.upload(array))

    def stream(self):
        """One that does not wait for the default stream, as a context."""
        cuda = self.module.cuda
        return cuda.stream(cuda.Stream()) if self.is_torch else cuda.Stream(non_blocking=True)


@pytest.fixture
def shim(request):
    """None on a real GPU."""
    return importlib.import_module("shim") if request.config.getoption("--shim") else None


@pytest.fixture
def family(request):
    return request.config.getoption("--device")


@pytest.fixture
def torch_gpu(shim, family, monkeypatch):
    if shim:
        shim.install_torch(family, monkeypatch)
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this build of torch sees no GPU")
    return Library("torch")


@pytest.fixture
def cupy_gpu():
    pytest.importorskip("cupy")
    return Library("cupy")


@pytest.fixture(params=["cupy_gpu", "torch_gpu"])
def gpu(request):
    return request.getfixturevalue(request.param)


def reference(fn, *args):
    return sw.compile(fn, reference=True)(*args)


def assert_all_close(got, want):
    sw.tree_map(assert_close, sw.to_numpy(got), want)


def assert_same_as(got, fn, *args):
    """It is what the reference makes of that call on the host."""
    assert_is_result(sw.to_numpy(got), fn, *args)


def layer(x, w):
    return sw.conv(x, w, padding=1, activation="silu")


@pytest.fixture
def x_and_w(rng):
    return normal(rng, (2, 3, 6, 7)), normal(rng, (4, 3, 3, 3))


def test_a_result_is_the_same_kind_of_array_in_the_same_order(gpu, rng):
    x, w = normal(rng, (2, 3, 6, 7), layout="last"), normal(rng, (4, 3, 3, 3))
    y, want = layer(gpu.put(x), gpu.put(w)), reference(layer, x, w)
    assert type(y) is gpu.type
    assert sw.to_numpy(y).strides == want.strides
    assert_same_as(y, layer, x, w)


def test_every_kind_of_kernel_matches_the_reference(gpu, rng):
    def loss(x, dense, depthwise, table, grid, labels):
        h = sw.conv(sw.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect"), dense)
        h = sw.max_pool(sw.conv(h, depthwise, groups=16, padding=1), 2)
        logits = sw.linear(sw.grid_sample(h, grid).mean(axis=(2, 3)), sw.take(table, labels, 0))
        return sw.cross_entropy(logits, labels)

    shapes = (2, 16, 8, 8), (16, 16, 3, 3), (16, 1, 3, 3), (5, 16), (2, 3, 3, 2)
    arrays = [*(normal(rng, shape) / 4 for shape in shapes), np.array([1, 0])]
    step = sw.value_and_grad(loss, argnums=(0, 1, 2, 3))
    with sw.profile() as profile:
        got = sw.compile(step)(*map(gpu.put, arrays))
    assert_same_as(got, step, *arrays)
    assert {"matmul", "direct", "resample", "gather", "reduce", "elementwise"} <= {
        s.algorithm for s in profile.steps
    }
    assert min(step.seconds for step in profile.steps) > 0


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ml_dtypes.bfloat16])
def test_each_float_type_is_read_in_place(torch_gpu, rng, dtype):
    x = normal(rng, (5, 9), dtype)
    y = sw.tanh(torch_gpu.put(x))
    assert str(y.dtype) == f"torch.{x.dtype}"
    assert_same_as(y, sw.tanh, x)


def test_views_are_read_and_written_in_place(gpu, rng):
    x = normal(rng, (6, 9))
    whole, view, want = gpu.put(x), np.s_[1:4, 1::2], x.copy()
    sw.relu(whole[view], out=whole[2:5, 1::2])  # They overlap.
    want[2:5, 1::2] = np.maximum(x[view], 0)
    assert_all_close(whole, want)
    assert sw.relu(whole[:0]).shape == (0, 9)


def test_negative_strides_and_misalignment(cupy_gpu, rng):
    x = normal(rng, (6, 9))
    whole = cupy_gpu.put(x)
    assert_all_close(sw.relu(whole[::-1, ::-2]), np.maximum(x[::-1, ::-2], 0))
    with pytest.raises(DTypeError, match="unaligned"):
        sw.relu(cupy_gpu.type((3,), np.float32, whole.data + 2, (4,)))


def test_to_device_gives_cupy_arrays(cupy_gpu, family, rng):
    tree = {"x": normal(rng, (2, 3, 4, 5), layout="last"), "n": 3}
    moved = sw.to_device(tree, family)
    assert family in sw.devices()
    assert (type(moved["x"]), moved["x"].strides, moved["n"]) == (cupy_gpu.type, tree["x"].strides, 3)
    assert_all_close(moved["x"], tree["x"])


def test_to_device_gives_tensors_where_cupy_is_missing(torch_gpu, family, monkeypatch):
    monkeypatch.setattr(owners, "cupy", lambda: importlib.import_module("cupy_that_is_missing"))
    assert sw.to_device(np.ones(3), family).is_cuda
    monkeypatch.setattr(torch_gpu.module.cuda, "is_available", lambda: False)
    with pytest.raises(DeviceError, match=r"needs CuPy or torch .* sees no GPU.* `(cuda|rocm)` extra"):
        sw.to_device(np.ones(3), family)


def test_work_goes_on_the_current_stream(gpu, x_and_w):
    """The weights are a constant, which one stream uploads, and another is still using when it is dropped."""
    x, w = x_and_w
    compiled = sw.compile(lambda x: layer(x, w))
    first, second = gpu.stream(), gpu.stream()
    with first:
        early = compiled(gpu.put(x))
    with second:
        assert_same_as(compiled(gpu.put(x)), layer, x, w)
        late = compiled(gpu.put(x))
    del compiled
    gc.collect()
    with first:
        assert_same_as(early, layer, x, w)
    with second:
        assert_same_as(late, layer, x, w)


def test_a_warm_call_does_not_wait(gpu, x_and_w, monkeypatch):
    compiled, arrays = sw.compile(lambda x, w, scale: layer(x, w) * scale), list(map(gpu.put, x_and_w))
    compiled(*arrays, 2.0)
    with monkeypatch.context() as patch:
        patch.setattr(host_view(arrays[0], "x").device.runtime, "wait", None)
        y = compiled(*arrays, 3.0)
    assert_same_as(y, lambda x, w: 3 * layer(x, w), *x_and_w)


def test_threads_share_a_plan_on_streams_of_their_own(gpu, x_and_w):
    x, w = x_and_w

    def work(scale):
        with gpu.stream():
            return sw.to_numpy(layer(gpu.put(scale * x), gpu.put(w)))

    with ThreadPoolExecutor(3) as pool:
        for scale, y in enumerate(pool.map(work, range(6))):
            assert_is_result(y, layer, scale * x, w)


def test_arrays_choose_the_gpu_and_do_not_mix(gpu, x_and_w):
    if gpu.gpus < 2:
        pytest.skip("there is one GPU")
    x, w = x_and_w
    y = layer(gpu.put(x, 1), gpu.put(w, 1))
    assert (host_view(y, "y").device.gpu, gpu.owner.current_gpu()) == (1, 0)
    assert_same_as(y, layer, x, w)
    with pytest.raises(DeviceError, match=r"`x` is on \w+:1 .* `weight` on \w+:0"):
        layer(gpu.put(x, 1), gpu.put(w, 0))


def test_owners_and_the_host_do_not_mix(cupy_gpu, torch_gpu, x_and_w):
    x, w = x_and_w
    with pytest.raises(DeviceError, match=r"through CuPy.* on cpu.*sw\.to_device"):
        layer(cupy_gpu.put(x), w)
    with pytest.raises(DeviceError, match=r"through CuPy.* through torch.*torch\.as_tensor"):
        layer(cupy_gpu.put(x), torch_gpu.put(w))


def test_exhausted_memory_and_a_bad_index_leave_it_usable(gpu, rng):
    x = normal(rng, (4, 3))
    table = gpu.put(x)
    # The result alone fits the GPU, so the allocator is asked, and the two together do not.
    side = math.isqrt(int(0.6 * host_view(table, "x").device.properties.memory_bytes / 4))
    with pytest.raises(MemoryError, match=r"no memory left for [\d,.]+ MB.*smaller batch"):
        sw.compile(lambda a: (a + a.T, a * a.T))(gpu.put(np.ones((side, 1), np.float32)))
    with pytest.raises(IndexError, match="17"):
        sw.take(table, gpu.put(np.array([0, 17])), 0)
    assert_all_close(sw.take(table, gpu.put(np.array([3, 0])), 0), x[[3, 0]])


def test_binaries_are_cached_for_each_compiler_and_architecture(gpu, rng, monkeypatch, tmp_path):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    known = owners.driver_of(gpu.owner, 0)

    def compiled_and_loaded():
        fresh = StreamDriver(gpu.owner, 0, gpu.owner.card(0), known.runtime)
        monkeypatch.setitem(owners._drivers, (gpu.owner.name, 0), fresh)
        before = cache.counts()
        assert_all_close(sw.relu(gpu.put(np.float32([-1, 2]))), np.float32([0, 2]))
        return tuple(np.subtract(cache.counts(), before))

    assert [compiled_and_loaded(), compiled_and_loaded()] == [(1, 0), (0, 1)]
    assert gpu.owner.card(0).architecture in known.runtime.compiler
    monkeypatch.setattr(known.runtime, "compiler", "another")
    assert compiled_and_loaded() == (1, 0)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("wrap", [lambda fn: fn, sw.compile], ids=["eager", "compiled"])
def test_torch_gets_gradients(torch_gpu, x_and_w, rng, dtype, wrap):
    (x, w), dy = (array.astype(dtype) for array in x_and_w), normal(rng, (2, 4, 6, 7), dtype)
    tensors = [torch_gpu.put(array).requires_grad_() for array in (x, w)]
    y = wrap(layer)(*tensors)
    got = torch_gpu.module.autograd.grad(y, tensors, torch_gpu.put(dy))
    assert (y._base, [gradient.is_cuda for gradient in got]) == (None, [True, True])
    assert_same_as(got, lambda x, w, dy: sw.vjp(layer, x, w)[1](dy), x, w, dy)


def test_a_tracked_tensor_is_never_detached(torch_gpu, x_and_w):
    x, w = map(torch_gpu.put, x_and_w)
    w.requires_grad_()
    with pytest.raises(DTypeError, match="requires a gradient"):
        sw.compile(lambda x: layer(x, w))(x)


# cuDNN


@pytest.fixture
def with_cudnn(cupy_gpu, x_and_w, family, shim):
    is_offered = "cudnn" in sw.conv_algorithms(*map(cupy_gpu.put, x_and_w))
    assert is_offered or not shim
    if not is_offered:
        pytest.skip("cuDNN is not installed")
    return cupy_gpu


def with_gradients(algorithm, **options):
    def both(x, w):
        y, pullback = sw.vjp(lambda x, w: sw.conv(x, w, algorithm=algorithm, **options), x, w)
        return y, *pullback(np.tanh(y))

    return both


def algorithms_run(fn, *args):
    with sw.profile() as profile:
        result = sw.compile(fn)(*args)
    return result, [step.algorithm for step in profile.steps if "conv" in step.name]


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 3, 9, 8), (5, 3, 3, 2), {"stride": (2, 1), "padding": (1, 0)}),
        ((2, 8, 7, 7), (12, 2, 3, 3), {"groups": 4, "dilation": 2, "padding": 2}),
        ((2, 6, 11), (6, 1, 3), {"groups": 6, "stride": 3}),
        ((1, 2, 4, 5, 6), (3, 2, 2, 3, 3), {"padding": ((0, 1), (2, 1), (1, 1))}),
    ],
    ids=["dense", "grouped", "depthwise", "uneven"],
)
def test_cudnn_takes_all_groups_in_one_call(with_cudnn, shim, rng, x_shape, w_shape, options, layout):
    x, w = normal(rng, x_shape, layout=layout), normal(rng, w_shape) / 4
    arrays = with_cudnn.put(x), with_cudnn.put(w)
    if not shim and "cudnn" not in sw.conv_algorithms(*arrays, **options):
        pytest.skip("cuDNN declines it")
    got, algorithms = algorithms_run(with_gradients("cudnn", **options), *arrays)
    assert algorithms == ["cudnn"] * 3 if shim else algorithms[0] == "cudnn"
    assert_same_as(got, with_gradients("auto", **options), x, w)


@pytest.mark.cuda
def test_cudnn_gets_a_graph_for_each_size(with_cudnn, rng):
    conv, w = sw.compile(lambda x, w: sw.conv(x, w, algorithm="cudnn")), normal(rng, (2, 2, 3, 3))
    for shape in [(2, 2, 5, 5), (3, 2, 6, 7), (4, 2, 9, 8)]:
        x = normal(rng, shape)
        assert_same_as(conv(with_cudnn.put(x), with_cudnn.put(w)), sw.conv, x, w)


@pytest.mark.cuda
def test_cudnn_is_given_aligned_memory_on_the_current_stream(with_cudnn, x_and_w):
    def unaligned(array):
        longer = with_cudnn.put(np.append(np.float32(0), array))
        return with_cudnn.type(array.shape, array.dtype, longer.data + 4, array.strides)

    want = reference(sw.conv, *x_and_w)
    with with_cudnn.stream():
        out = unaligned(np.zeros_like(want))
        assert_same_as(sw.conv(*map(unaligned, x_and_w), algorithm="cudnn", out=out), sw.conv, *x_and_w)


@pytest.mark.cuda
@pytest.mark.shim
def test_cudnn_is_held_to_float32_one_order_and_a_workspace(with_cudnn, shim):
    calls = shim.cudnn.graphs[-1].calls
    refused = {note.name for note in calls["deselect_numeric_notes"][0]}
    assert {"TENSOR_CORE", "DOWN_CONVERT_INPUTS", "NONDETERMINISTIC"} <= refused
    assert calls["deselect_workspace_greater_than"] == (256 << 20,)


@pytest.mark.cuda
@pytest.mark.shim
def test_ours_run_where_cudnn_declines(with_cudnn, shim, rng, monkeypatch):
    monkeypatch.setattr(shim.cudnn, "declined", {"CONV_WGRAD"})
    x, w = normal(rng, (1, 2, 5, 5)), normal(rng, (2, 2, 3, 3))
    got, algorithms = algorithms_run(with_gradients("cudnn"), with_cudnn.put(x), with_cudnn.put(w))
    assert sorted(algorithms) == ["cudnn", "cudnn", "direct"]
    assert_same_as(got, with_gradients("auto"), x, w)
    assert "cudnn" not in sw.conv_algorithms(with_cudnn.put(x.astype(np.float64)), with_cudnn.put(w))


@pytest.mark.cuda
def test_ours_run_where_cudnn_is_missing(cupy_gpu, x_and_w, monkeypatch):
    driver = owners.driver_of(cupy_gpu.owner, 0)
    monkeypatch.setattr(driver, "_libraries", [cudnn.Cudnn(driver)])
    monkeypatch.setitem(sys.modules, "cudnn", None)
    arrays = list(map(cupy_gpu.put, x_and_w))
    assert sw.conv_algorithms(*arrays) == ["direct", "matmul", "reference"]
    assert_same_as(sw.conv(*arrays, algorithm="fastest"), sw.conv, *x_and_w)


@pytest.mark.cuda
def test_fastest_times_cudnn_too(with_cudnn, rng, monkeypatch, tmp_path):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))  # It remembers no winner.
    runs, run = [], cudnn._Graph.run
    monkeypatch.setattr(cudnn._Graph, "run", lambda *arguments: runs.append(run(*arguments)))
    x, w = normal(rng, (1, 2, 4, 9)), normal(rng, (3, 2, 2, 2))
    y = sw.conv(with_cudnn.put(x), with_cudnn.put(w), algorithm="fastest")
    assert runs
    assert_same_as(y, sw.conv, x, w)
