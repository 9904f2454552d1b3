"""CuPy arrays and torch tensors on CUDA or HIP. These run under `--device cuda` and `--device hip`."""

import gc
import importlib
import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from common import assert_is_result, normal
from gpu_arrays import assert_all_close, assert_same_as, layer, reference

import stridewise as sw
from stridewise.backends import cache
from stridewise.backends.gpu.drivers import owners
from stridewise.errors import DeviceError, DTypeError
from stridewise.interop.arrays import host_view

pytestmark = pytest.mark.gpu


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


def test_a_constant_outlives_the_work_of_each_threads_default_stream(cupy_gpu, x_and_w):
    """All of those streams have one handle. This driver is new, and has met no other."""
    (x, w), known = x_and_w, owners.driver_of(cupy_gpu.owner, 0)
    fresh, compiled = type(known)(cupy_gpu.owner, 0, cupy_gpu.owner.card(0), known.runtime), []
    with (
        mock.patch.dict(owners._drivers, {(cupy_gpu.owner.name, 0): fresh}),
        ThreadPoolExecutor(1) as other_thread,
        cupy_gpu.module.cuda.Stream(ptds=True),
    ):

        def there(work):
            with cupy_gpu.module.cuda.Stream(ptds=True):
                return work()

        compiled.append(sw.compile(lambda x: layer(x, w)))
        compiled[0](cupy_gpu.put(x))
        late = other_thread.submit(there, lambda: compiled[0](cupy_gpu.put(x))).result()
        compiled.clear()
        gc.collect()
        sw.to_numpy(cupy_gpu.put(np.zeros_like(w)))  # It may take the constant's memory, if that is free.
        assert_is_result(other_thread.submit(there, lambda: sw.to_numpy(late)).result(), layer, x, w)
        sw.compile(lambda x: layer(x, 2 * w))(cupy_gpu.put(x))
        assert not fresh._retired


def test_a_warm_call_does_not_wait(gpu, x_and_w, monkeypatch):
    compiled, arrays = sw.compile(lambda x, w, scale: layer(x, w) * scale), list(map(gpu.put, x_and_w))
    compiled(*arrays, 2.0)
    with monkeypatch.context() as patch:
        patch.setattr(host_view(arrays[0], "x").device.runtime, "wait", None)
        patch.setattr(host_view(arrays[0], "x").device.runtime, "copy", None)  # From the host, that may wait.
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
        fresh = type(known)(gpu.owner, 0, gpu.owner.card(0), known.runtime)
        monkeypatch.setitem(owners._drivers, (gpu.owner.name, 0), fresh)
        before = cache.counts()
        assert_all_close(sw.compile(sw.relu)(gpu.put(np.float32([-1, 2]))), np.float32([0, 2]))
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
