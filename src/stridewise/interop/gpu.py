"""The kinds of array that lie on a GPU. A driver is imported when the first of its arrays arrives."""

from __future__ import annotations

import functools
from typing import Any

from ..ir.devices import DeviceArray
from .kind import ArrayKind, is_instance, wrap_result
from .torch import TORCH, check_untracked


def _is_opencl(value: Any) -> bool:
    return is_instance(value, "pyopencl.array", "Array")


def _opencl_view(value: Any, what: str) -> DeviceArray:
    from ..backends.gpu.drivers import opencl

    return opencl.view(value, what)


def _is_cupy(value: Any) -> bool:
    return is_instance(value, "cupy", "ndarray")


def _cupy_view(value: Any, what: str) -> DeviceArray:
    from ..backends.gpu.drivers import owners

    return owners.cupy().view(value)


@functools.cache
def torch_owner() -> Any:
    from ..backends.gpu.drivers import owners

    return owners.torch()


def _tensor_view(value: Any, what: str) -> DeviceArray:
    check_untracked(value, what)
    view: DeviceArray = torch_owner().view(value, what)
    return view


GPU_KINDS = [
    ArrayKind(_is_opencl, _opencl_view, wrap_result, owner=lambda array: array, mark_written=lambda _: None),
    ArrayKind(_is_cupy, _cupy_view, wrap_result, owner=lambda array: array, mark_written=lambda _: None),
    TORCH._replace(matches=lambda value: TORCH.matches(value) and value.is_cuda, unwrap=_tensor_view),
]
