"""Devices other than the CPU, and arrays on them, as the layers above a driver see them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import DeviceError
from .dtypes import DType
from .layout import Shape
from .node import Host, Spec

if TYPE_CHECKING:
    from .backend import Backend


class DeviceArray(NamedTuple):
    """It has the attributes of a NumPy array that planning reads. The offset and the strides count bytes."""

    device: Device
    memory: Any  # The driver's own handle, which keeps the memory alive.
    offset: int
    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    source: Any = None  # The user's array, if it shows one.

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def size(self) -> int:  # type: ignore[override,unused-ignore]
        return math.prod(self.shape)

    @property
    def span(self) -> range:
        """The bytes of its memory from the lowest that it shows to the highest."""
        return span_of(self.offset, self.shape, self.strides, self.itemsize)


def span_of(offset: int, shape: Shape, strides: tuple[int, ...], itemsize: int) -> range:
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides)]
    low, high = (offset + sum(bound(reach, 0) for reach in reaches) for bound in (min, max))
    return range(offset, offset) if 0 in shape else range(low, high + itemsize)


class Shortcut(NamedTuple):
    """Runs a plan straight on a library's own arrays, if they are like those of an earlier call."""

    types: tuple[type, ...]  # Of the arrays, exactly.
    describe: Callable[[Sequence[Any]], Hashable]  # Equal for arrays that differ only in their addresses.
    # From the arrays and the host's numbers to new results. None declines, as for a misaligned array.
    run: Callable[[list[Any], Sequence[Any]], list[Any] | None]


class Device:
    """One library's way to one device: an OpenCL queue, or CuPy or torch on one GPU."""

    family: str  # "opencl", "cuda" or "hip".
    name: str  # For messages, such as "opencl (NVIDIA H100)".

    @property
    def backend(self) -> Backend:
        raise NotImplementedError

    @property
    def memory_space(self) -> object:
        """Equal for devices whose arrays may meet in one call."""
        return self

    def allocate(self, nbytes: int) -> Any:
        """Memory of at least one byte, for work that is ordered after all that is queued.

        Raises MemoryError.
        """
        raise NotImplementedError

    def write(self, data: Host) -> Any:
        """New memory that holds these bytes."""
        raise NotImplementedError

    def read(self, array: DeviceArray, span: range) -> Host:
        """Those bytes of the array's memory, once queued work has written them."""
        raise NotImplementedError

    def wrap(self, array: DeviceArray) -> Any:
        """The library's own array, with no copy."""
        raise NotImplementedError

    def overlap(self, a: DeviceArray, b: DeviceArray) -> bool:
        """Whether they may share memory."""
        raise NotImplementedError

    def shortcut(self, executable: Any, arguments: Sequence[Any], specs: Sequence[Spec]) -> Shortcut | None:
        """For later calls with arguments like these, and results with those specs."""
        return None

    def allocator(self, specs: Sequence[Spec]) -> Callable[[], list[DeviceArray]]:
        """It makes new arrays, for specs with no gaps."""
        return lambda: list(map(self.empty, specs))

    def empty(self, spec: Spec) -> DeviceArray:
        """For a spec with no gaps."""
        shape, dtype, strides = spec
        memory = self.allocate(max(math.prod(shape), 1) * dtype.itemsize)
        return DeviceArray(self, memory, 0, shape, dtype, tuple(n * dtype.itemsize for n in strides))

    def upload(self, array: Host, spec: Spec | None = None) -> DeviceArray:
        """A copy with the spec's strides, or else with the same, gaps included."""
        strides = tuple(stride * array.itemsize for stride in spec.strides) if spec else array.strides
        span = span_of(0, array.shape, strides, array.itemsize)
        if array.size and array.flags.c_contiguous and strides == array.strides:
            data = array.reshape(-1).view(np.uint8)
        else:
            data = np.zeros(max(len(span), array.itemsize), np.uint8)
            np.ndarray(array.shape, array.dtype, data, -span.start, strides)[...] = array
        return DeviceArray(self, self.write(data), -span.start, array.shape, array.dtype, strides)

    def download(self, array: DeviceArray) -> Host:
        """A copy in the same memory order, with no gaps."""
        span = array.span
        data = self.read(array, span) if span else np.empty(array.itemsize, np.uint8)
        view: Host = np.ndarray(array.shape, array.dtype, data, array.offset - span.start, array.strides)
        is_dense = len(span) == view.nbytes and min(view.strides, default=0) >= 0
        return view if is_dense else view.copy(order="K")


def on_host(array: Host | DeviceArray) -> Host:
    return array.device.download(array) if isinstance(array, DeviceArray) else array


def device_of(arrays: Mapping[str, Any]) -> Device | None:
    """Where a call on these named arrays runs. None is the CPU. A host array with no axes goes anywhere."""
    places = {name: x.device if isinstance(x, DeviceArray) else None for name, x in arrays.items()}
    first, device = next(((name, place) for name, place in places.items() if place), ("", None))
    for name, place in places.items():
        if device and (place.memory_space != device.memory_space if place else arrays[name].shape):
            raise mixed_devices(first, device, name, place)
    return device


def mixed_devices(name: str, device: Device | None, other_name: str, other: Device | None) -> DeviceError:
    here, there = (place.name if place else "cpu" for place in (device, other))
    remedy = "move one with sw.to_device"
    if device and other and device.family == other.family != "opencl":
        remedy = "put both on one GPU, and view one as the other's kind with cupy.asarray or torch.as_tensor"
    return DeviceError(
        f"{name} is on {here} and {other_name} on {there}{' in another context' * (here == there)}, and "
        f"Stridewise copies nothing unasked: {remedy}"
    )
