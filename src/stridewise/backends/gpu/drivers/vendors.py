"""Which driver serves a device's name. Each is imported only when it is needed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....errors import DeviceError

if TYPE_CHECKING:
    from ..driver import Driver

NAMES = ("opencl", "cuda", "hip")
CAVEATS = {"hip": "ROCm has not run on hardware"}


def default(name: str) -> Driver:
    """The device that `to_device` means by that name. If there is none, the error says what to install."""
    return _opencl() if name == "opencl" else _current_gpu(name)


def _opencl() -> Driver:
    try:
        from . import opencl
    except ImportError as error:
        raise DeviceError(f"OpenCL needs pyopencl ({error}): install Stridewise's `opencl` extra") from None
    return opencl.default()


def _current_gpu(family: str) -> Driver:
    """CuPy's, or else torch's."""
    from . import cuda, hip, owners

    vendor, start = ("CUDA", cuda.started) if family == "cuda" else ("ROCm", hip.started)
    start()
    causes = []
    for find in (owners.cupy, owners.torch):
        try:
            if (owner := find()).family != family:
                raise DeviceError(f"{owner.name} is not built for {vendor}")
            gpu = owner.current_gpu()
        except (ImportError, DeviceError) as error:
            causes.append(" ".join(str(error).split()))
        else:
            return owners.driver_of(owner, gpu)
    raise DeviceError(
        f"{vendor} needs CuPy or torch to hold its arrays ({'; '.join(causes)}): install Stridewise's "
        f"`{vendor.lower()}` extra"
    )
