"""NVIDIA's run-time compiler, which needs no GPU."""

from __future__ import annotations

import functools
from importlib import import_module
from typing import Any, NamedTuple

from ....errors import DeviceError

# Only `fma` is fused, denormals are kept, and quotients and roots are rounded correctly, all as on the CPU.
# `--minimal` leaves out the headers for textures and the like, which take longer than most kernels.
OPTIONS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--std=c++17", "--minimal")


class Output(NamedTuple):
    code: bytes
    log: str


@functools.cache
def _api() -> Any:
    try:
        api = import_module("cuda.bindings.nvrtc")
        api.nvrtcVersion()  # The first call loads the library.
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"CUDA needs NVRTC ({cause}): install Stridewise's `cuda` extra") from None
    return api


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_api(), name)(*arguments)
    if status:
        raise DeviceError(f"{name} failed with {status.name}")
    return results


def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def target_for(architecture: str) -> str:
    """A GPU that is newer than NVRTC gets PTX, which its driver compiles."""
    (known,), number = _call("nvrtcGetSupportedArchs"), int(architecture.removeprefix("sm_"))
    if number < min(known):
        raise DeviceError(
            f"NVRTC {version()[0]} compiles for sm_{min(known)} and later, and this GPU is {architecture}: "
            "install the cuda-bindings and NVRTC of an older CUDA"
        )
    return architecture if number in known else f"compute_{max(n for n in known if n < number)}"


def compile(text: str, target: str, *more: str) -> Output:
    options = [option.encode() for option in (f"--gpu-architecture={target}", *OPTIONS, *more)]
    (program,) = _call("nvrtcCreateProgram", text.encode(), b"stridewise.cu", 0, [], [])
    try:
        (status,) = _api().nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise DeviceError(f"NVRTC could not compile a kernel for {target} ({status.name}):\n{log}")
        return Output(_fetch(program, "CUBIN" if target.startswith("sm_") else "PTX"), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def _fetch(program: Any, what: str) -> bytes:
    (size,) = _call(f"nvrtcGet{what}Size", program)
    data = bytearray(size)
    _call(f"nvrtcGet{what}", program, data)
    return bytes(data)
