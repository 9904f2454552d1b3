"""Runs the whole suite on another device: `pytest --device opencl`.

Tests pass NumPy arrays, so a back end stands in for the CPU's that copies each array to the device at its own
strides, runs the plan there, and copies the results back. tests/gpu/test_devices.py passes real device
arrays.
"""

import os
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import pocl
import pytest

from stridewise.backends.gpu.backend import GpuBackend
from stridewise.backends.gpu.driver import gpu_properties
from stridewise.backends.gpu.drivers import vendors
from stridewise.runtime import program

H100 = gpu_properties("H100", units=132, memory_bytes=80 << 30)


# A copy from the host would spoil the tests of CUDA's and HIP's own arrays, which count and capture.
_poisons = ContextVar("poisons", default=False)


@contextmanager
def _poisoning(is_on):
    token = _poisons.set(is_on)
    try:
        yield
    finally:
        _poisons.reset(token)


class Copying(GpuBackend):
    def __init__(self, driver):
        super().__init__(driver)
        self.driver = driver

    def link(self, plan):
        return super().link(plan), plan.arguments

    def load(self, linked, constants):
        return _Executable(super().load(linked[0], constants), self.driver, linked[1])

    def trial(self, plan, arrays):
        return GpuBackend(self.driver).trial(plan, arrays)


class _Executable:
    def __init__(self, executable, driver, arguments):
        self.executable, self.driver, self.arguments = executable, driver, arguments

    def run(self, arrays, record=None):
        given, results = arrays[: self.arguments], arrays[self.arguments :]
        copies = [array if not array.shape else self.driver.upload(array) for array in given]
        copies += map(self.driver.upload, results)
        with _poisoning(True):
            self.executable.run(tuple(copies), record)
        for result, copy in zip(results, copies[self.arguments :]):
            result[...] = self.driver.download(copy)

    run_timed = run


def install(name, like_h100):
    """Memory is poisoned, and has its exact size so that a checker sees each stray access."""
    with pocl.large_stacks():
        driver = vendors.default(name)
    if like_h100:
        driver.properties = H100._replace(memory_bytes=driver.properties.memory_bytes)
    allocate = driver.allocate

    def poisoned(nbytes):
        if nbytes >= 1 << 28 or not (name == "opencl" or _poisons.get()):
            return allocate(nbytes)
        with _poisoning(False):
            return driver.write(np.full(nbytes, 0xFF, np.uint8))

    driver.allocate = poisoned
    backend = Copying(driver)
    program.cpu_backend = lambda: backend


def require(missing):
    """Skips a module for the reason given, if there is one. Where CI runs, nothing may be missing."""
    if missing and os.environ.get("CI"):
        pytest.fail(missing, pytrace=False)
    if missing:
        pytest.skip(missing, allow_module_level=True)
