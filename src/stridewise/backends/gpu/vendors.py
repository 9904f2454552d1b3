"""Which driver serves a name or an array. Each is imported only when it is needed."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ...errors import DeviceError
from ...ir.arrays import ArrayKind, wrap_result
from ...ir.devices import DeviceArray

if TYPE_CHECKING:
    from .driver import Driver

NAMES = ("opencl",)


def default(name: str) -> Driver:
    """The device that `to_device` means by that name. If there is none, the error says what to install."""
    try:
        from . import opencl
    except ImportError as error:
        raise DeviceError(f"OpenCL needs pyopencl ({error}): install Stridewise's `opencl` extra") from None
    return opencl.default()


def _is_opencl(value: Any) -> bool:
    module = sys.modules.get("pyopencl.array")
    return module is not None and isinstance(value, module.Array)


def _opencl_view(value: Any, what: str) -> DeviceArray:
    from . import opencl

    return opencl.view(value, what)


KINDS = [
    ArrayKind(_is_opencl, _opencl_view, wrap_result, owner=lambda array: array, mark_written=lambda _: None)
]
