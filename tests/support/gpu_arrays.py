"""A pytest plugin with the fixtures for tests that pass a device's own arrays."""

import importlib

import device_calls
import devices
import pytest
from common import assert_close, assert_is_result, normal

import stridewise as sw
from stridewise.backends.gpu.drivers import owners
from stridewise.graph.devices import why_not


def pytest_generate_tests(metafunc):
    """Where `--device` names CUDA or HIP, that one. Otherwise all that are present, or why OpenCL is not."""
    if "each_device" in metafunc.fixturenames:
        if (named := metafunc.config.getoption("--device")) in ("cuda", "hip"):
            names = [pytest.param(named, marks=pytest.mark.gpu)]
        else:
            present = [name for name in sw.devices() if name not in ("cpu", "opencl")]
            names = [pytest.param(name, marks=pytest.mark.cpu) for name in ("opencl", *present)]
        metafunc.parametrize("each_device", names, indirect=True)


@pytest.fixture
def each_device(request):
    devices.require(why_not(request.param))
    device_calls.device = request.param
    yield request.param
    device_calls.device = "opencl"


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

    def capture(self, work):
        """What `work()` gives, and a function that replays it on the current stream."""
        if self.is_torch:
            graph = self.module.cuda.CUDAGraph()
            begin, end = graph.capture_begin, lambda: graph.capture_end() or graph.replay
        else:
            stream = self.module.cuda.get_current_stream()
            begin, end = stream.begin_capture, lambda: stream.end_capture().launch
        begin()
        try:
            result = work()
        finally:
            replay = end()
        return result, replay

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
