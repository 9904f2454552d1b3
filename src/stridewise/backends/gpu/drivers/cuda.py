"""CUDA's driver API, through cuda-bindings."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from ....errors import DeviceError
from ....lang.dialects import CUDA
from ..driver import Library
from . import nvrtc
from .cudnn import Cudnn
from .streams import StreamDriver


@functools.cache
def started() -> Any:
    """The API. If it cannot be had, the error says what to install."""
    try:
        api = import_module("cuda.bindings.driver")
    except ImportError as error:
        raise DeviceError(f"CUDA needs cuda-bindings ({error}): install Stridewise's `cuda` extra") from None
    try:
        (status,) = api.cuInit(0)
    except RuntimeError:
        raise DeviceError("NVIDIA's driver (libcuda) was not found: install it, for an NVIDIA GPU") from None
    if status:
        raise DeviceError(
            f"NVIDIA's driver has no GPU to offer ({status.name}): check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    driver, compiler = api.cuDriverGetVersion()[1] // 1000, nvrtc.version()[0]
    if driver < compiler:
        raise DeviceError(
            f"NVIDIA's driver is for CUDA {driver}, and cannot load what NVRTC {compiler} makes: update it, "
            f"or install the cuda-bindings and NVRTC of CUDA {driver}"
        )
    return api


class Cuda:
    """It works in the GPU's primary context, as CuPy and torch do."""

    dialect = CUDA

    def __init__(self, gpu: int, architecture: str) -> None:
        self._api, self._gpu, self._target = started(), gpu, nvrtc.target_for(architecture)
        self.compiler: object = self._target, nvrtc.version()
        self._context = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", gpu))
        self._context_handle = int(self._context)
        # The bindings take several times longer to make their own object of a number than to use one.
        self._stream = functools.lru_cache(self._api.CUstream)

    def _call(self, name: str, *arguments: Any) -> Any:
        results = getattr(self._api, name)(*arguments)
        if results[0]:
            self._fail(name, results[0])
        return results[-1]

    def _fail(self, name: str, status: Any) -> NoReturn:
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise MemoryError(f"cuda:{self._gpu} has no memory left for {name}: free some arrays")
        raise DeviceError(f"{name} failed on cuda:{self._gpu} with {status.name}")

    def libraries(self, driver: StreamDriver) -> Sequence[Library]:
        return [Cudnn(driver)]

    def compile(self, text: str) -> bytes:
        return nvrtc.compile(text, self._target).code

    def enter(self) -> bool:
        """The owner has usually made it current."""
        if is_other := int(self._api.cuCtxGetCurrent()[1] or 0) != self._context_handle:
            self._call("cuCtxPushCurrent", self._context)
        return is_other

    def leave(self, before: bool) -> None:
        if before:
            self._call("cuCtxPopCurrent")

    def load(self, code: bytes, name: str) -> Any:
        return self._call("cuModuleGetFunction", self._call("cuModuleLoadData", code), name.encode())

    def launch(self, kernel: Any, groups: int, group_size: int, parameters: int, stream: int) -> None:
        on = self._stream(stream)
        (status,) = self._api.cuLaunchKernel(kernel, groups, 1, 1, group_size, 1, 1, 0, on, parameters, 0)
        if status:
            self._fail("cuLaunchKernel", status)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._call("cuMemcpyAsync", target, source, nbytes, stream)

    def wait(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def wait_for_all(self) -> None:
        self._call("cuCtxSynchronize")

    def record(self, stream: int) -> Any:
        event = self._call("cuEventCreate", 0)
        self._call("cuEventRecord", event, stream)
        return event

    def seconds_between(self, first: Any, last: Any) -> float:
        return float(self._call("cuEventElapsedTime", first, last)) / 1e3

    def destroy(self, event: Any) -> None:
        self._call("cuEventDestroy", event)

    def is_capturing(self, stream: int) -> bool:
        return bool(self._call("cuStreamIsCapturing", self._stream(stream)))

    def new_stream(self) -> int:
        return int(self._call("cuStreamCreate", int(self._api.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def begin_capture(self, stream: int) -> None:
        self._call(
            "cuStreamBeginCapture", stream, self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )

    def end_capture(self, stream: int) -> Any:
        graph = self._call("cuStreamEndCapture", stream)
        try:
            return self._call("cuGraphInstantiate", graph, 0)
        finally:
            self._call("cuGraphDestroy", graph)

    def launch_graph(self, graph: Any, stream: int) -> None:
        self._call("cuGraphLaunch", graph, self._stream(stream))

    def destroy_graph(self, graph: Any) -> None:
        self._call("cuGraphExecDestroy", graph)
