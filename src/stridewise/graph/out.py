"""The checks on an `out=` array, all made before anything is written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import DTypeError, ShapeError
from ..interop.arrays import host_view, kind_of
from ..ir.devices import DeviceArray
from ..ir.node import Host, Spec


def writable(out: Any, what: str) -> Host:
    if not (isinstance(out, np.ndarray) or kind_of(out)):
        raise DTypeError(f"{what} must be an array to write into, not {type(out).__name__}")
    target = host_view(out, what)
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise ValueError(f"{what} is read-only")
    return target


def check_fit(out: Host, results: Sequence[Spec], what: str) -> None:
    if len(results) > 1:
        raise ValueError(f"{what} is for one result, and this call has {len(results)}")
    (result,) = results
    if out.shape != result.shape:
        raise ShapeError(f"{what} has shape {out.shape}, and the result {result.shape}")
    if out.dtype.newbyteorder("=") != result.dtype:
        raise DTypeError(f"{what} holds {out.dtype}, and the result {result.dtype}")


def check_distinct(out: Host, what: str) -> None:
    covered = out.itemsize
    for stride, length in sorted((abs(s), n) for s, n in zip(out.strides, out.shape) if n > 1 and out.size):
        if stride < covered:
            raise ValueError(
                f"{what} has elements that share memory (strides {out.strides}): pass a plain array"
            )
        covered += stride * (length - 1)


def overlaps(out: Host | DeviceArray, array: Host | DeviceArray) -> bool:
    if isinstance(out, DeviceArray) and isinstance(array, DeviceArray):
        return out.device.memory_space == array.device.memory_space and out.device.overlap(out, array)
    return isinstance(out, np.ndarray) and isinstance(array, np.ndarray) and np.may_share_memory(out, array)
