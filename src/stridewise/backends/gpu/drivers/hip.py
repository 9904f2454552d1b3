"""HIP's runtime and its compiler, through ctypes.

A process may hold several copies of ROCm, since torch brings its own. Streams and memory belong to one, so
the calls are looked up among what the owner of the arrays is linked to.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from pathlib import Path
from typing import Any

from ....errors import DeviceError
from ....lang.dialects import HIP
from ..driver import Library
from .streams import StreamDriver

# Only `fma` is fused, denormals are kept, and quotients and roots are rounded correctly, all as on the CPU.
OPTIONS = (
    "-O3",
    "-ffp-contract=off",
    "-fno-gpu-flush-denormals-to-zero",
    "-fhip-fp32-correctly-rounded-divide-sqrt",
    "-std=c++17",
)

_DRIVER_FILES = ("/dev/kfd", "/dev/dxg")  # Linux's, and that of Linux inside Windows.
_OUT_OF_MEMORY, _ANY_DIRECTION = 2, 4  # hipErrorOutOfMemory and hipMemcpyDefault.
_NON_BLOCKING, _RELAXED = 1, 2  # hipStreamNonBlocking and hipStreamCaptureModeRelaxed.
_MOST_ITEMS = 2**32 - 1  # In one launch.

_NEW = POINTER(c_void_p)
_PARAMETERS: dict[str, list[Any]] = {
    "hipRuntimeGetVersion": [POINTER(c_int)],
    "hipGetDevice": [POINTER(c_int)],
    "hipSetDevice": [c_int],
    "hipGetLastError": [],
    "hipGetErrorName": [c_int],
    "hipModuleLoadData": [_NEW, c_char_p],
    "hipModuleGetFunction": [_NEW, c_void_p, c_char_p],
    "hipModuleLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "hipMemcpyAsync": [c_void_p, c_void_p, c_size_t, c_int, c_void_p],
    "hipStreamSynchronize": [c_void_p],
    "hipDeviceSynchronize": [],
    "hipEventCreate": [_NEW],
    "hipEventRecord": [c_void_p, c_void_p],
    "hipEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "hipEventDestroy": [c_void_p],
    "hipStreamIsCapturing": [c_void_p, POINTER(c_int)],
    "hipStreamCreateWithFlags": [_NEW, c_uint],
    "hipStreamBeginCapture": [c_void_p, c_int],
    "hipStreamEndCapture": [c_void_p, _NEW],
    "hipGraphInstantiateWithFlags": [_NEW, c_void_p, c_ulonglong],
    "hipGraphLaunch": [c_void_p, c_void_p],
    "hipGraphDestroy": [c_void_p],
    "hipGraphExecDestroy": [c_void_p],
    "hiprtcCreateProgram": [_NEW, c_char_p, c_char_p, c_int, c_void_p, c_void_p],
    "hiprtcCompileProgram": [c_void_p, c_int, POINTER(c_char_p)],
    "hiprtcGetProgramLogSize": [c_void_p, POINTER(c_size_t)],
    "hiprtcGetProgramLog": [c_void_p, c_char_p],
    "hiprtcGetCodeSize": [c_void_p, POINTER(c_size_t)],
    "hiprtcGetCode": [c_void_p, c_char_p],
    "hiprtcDestroyProgram": [_NEW],
}


def started() -> None:
    """A quick check, which saves importing an owner where there is no AMD GPU."""
    if not any(map(os.path.exists, _DRIVER_FILES)):
        raise DeviceError("AMD's driver (/dev/kfd) was not found: install ROCm, for an AMD GPU on Linux")


def _functions(extension: str) -> dict[str, Any]:
    try:
        runtime = ctypes.CDLL(extension)
        compiler = runtime if hasattr(runtime, "hiprtcCreateProgram") else _compiler_beside(runtime)
        found = {name: getattr(compiler if "rtc" in name else runtime, name) for name in _PARAMETERS}
    except (OSError, AttributeError) as error:
        raise DeviceError(f"ROCm's runtime or hiprtc is missing ({error}): install ROCm 6 or later") from None
    for name, function in found.items():
        function.argtypes = _PARAMETERS[name]
        function.restype = c_char_p if name == "hipGetErrorName" else c_int
    return found


def _compiler_beside(runtime: Any) -> Any:
    place = (c_char_p * 4)()  # A Dl_info, which starts with the name of the file that holds an address.
    ctypes.CDLL(None).dladdr(runtime.hipSetDevice, place)
    folder = Path(os.fsdecode(place[0] or b"")).parent
    return ctypes.CDLL(str(min(folder.glob("libhiprtc.so*"), default="libhiprtc.so")))


class Hip:
    dialect = HIP

    def __init__(self, gpu: int, architecture: str, extension: str) -> None:
        self._api, self._gpu, self._architecture = _functions(extension), gpu, architecture
        self.compiler: object = architecture, self._get(c_int, "hipRuntimeGetVersion")
        self._loaded: list[bytes] = []  # The runtime may read a module's code as late as its first launch.

    def _call(self, name: str, *arguments: Any) -> None:
        if not (status := self._api[name](*arguments)):
            return
        if "rtc" in name:
            raise DeviceError(f"{name} failed with status {status}")
        self._api["hipGetLastError"]()  # Or the owner would find it after its next launch.
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"hip:{self._gpu} has no memory left for {name}: free some arrays")
        cause = self._api["hipGetErrorName"](status).decode()
        raise DeviceError(f"{name} failed on hip:{self._gpu} with {cause}")

    def _get(self, type: Any, name: str, *arguments: Any) -> Any:
        """For a call whose first parameter takes its result."""
        result = type()
        self._call(name, byref(result), *arguments)
        return result.value

    def libraries(self, driver: StreamDriver) -> Sequence[Library]:
        return ()

    def compile(self, text: str) -> bytes:
        options = [option.encode() for option in (f"--offload-arch={self._architecture}", *OPTIONS)]
        program = self._get(c_void_p, "hiprtcCreateProgram", text.encode(), b"stridewise.hip", 0, None, None)
        try:
            if self._api["hiprtcCompileProgram"](program, len(options), (c_char_p * len(options))(*options)):
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise DeviceError(f"hiprtc could not compile a kernel for {self._architecture}:\n{log}")
            return self._fetch(program, "Code")
        finally:
            self._call("hiprtcDestroyProgram", byref(c_void_p(program)))

    def _fetch(self, program: int, what: str) -> bytes:
        size = c_size_t()
        self._call(f"hiprtcGet{what}Size", program, byref(size))
        data = ctypes.create_string_buffer(size.value + 1)
        self._call(f"hiprtcGet{what}", program, data)
        return data.raw[: size.value]

    def enter(self) -> int:
        if (before := int(self._get(c_int, "hipGetDevice"))) != self._gpu:
            self._call("hipSetDevice", self._gpu)
        return before

    def leave(self, before: int) -> None:
        if before != self._gpu:
            self._call("hipSetDevice", before)

    def load(self, code: bytes, name: str) -> Any:
        self._loaded.append(code)
        module = self._get(c_void_p, "hipModuleLoadData", code)
        return self._get(c_void_p, "hipModuleGetFunction", module, name.encode())

    def launch(self, kernel: Any, groups: int, group_size: int, parameters: int, stream: int) -> None:
        if groups * group_size > _MOST_ITEMS:
            raise DeviceError(
                f"a step needs {groups * group_size:,} work-items, and HIP launches at most {_MOST_ITEMS:,}: "
                "use a smaller batch"
            )
        grid, block = (groups, 1, 1), (group_size, 1, 1)
        self._call("hipModuleLaunchKernel", kernel, *grid, *block, 0, stream, parameters, None)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._call("hipMemcpyAsync", target, source, nbytes, _ANY_DIRECTION, stream)

    def wait(self, stream: int) -> None:
        self._call("hipStreamSynchronize", stream)

    def wait_for_all(self) -> None:
        self._call("hipDeviceSynchronize")

    def record(self, stream: int) -> Any:
        event = self._get(c_void_p, "hipEventCreate")
        self._call("hipEventRecord", event, stream)
        return event

    def seconds_between(self, first: Any, last: Any) -> float:
        return float(self._get(c_float, "hipEventElapsedTime", first, last)) / 1e3

    def destroy(self, event: Any) -> None:
        self._call("hipEventDestroy", event)

    def is_capturing(self, stream: int) -> bool:
        self._call("hipStreamIsCapturing", stream, byref(status := c_int()))
        return bool(status.value)

    def new_stream(self) -> int:
        return int(self._get(c_void_p, "hipStreamCreateWithFlags", _NON_BLOCKING))

    def begin_capture(self, stream: int) -> None:
        self._call("hipStreamBeginCapture", stream, _RELAXED)

    def end_capture(self, stream: int) -> Any:
        self._call("hipStreamEndCapture", stream, byref(graph := c_void_p()))
        try:
            return self._get(c_void_p, "hipGraphInstantiateWithFlags", graph, 0)
        finally:
            self._call("hipGraphDestroy", graph)

    def launch_graph(self, graph: Any, stream: int) -> None:
        self._call("hipGraphLaunch", graph, stream)

    def destroy_graph(self, graph: Any) -> None:
        self._call("hipGraphExecDestroy", graph)
