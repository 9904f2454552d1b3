"""Holds the inputs of a call against what the model declares."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from stridewise import DeviceError, DTypeError, ShapeError, to_numpy
from stridewise.frontend import Array, host_view
from stridewise.onnx._graph import Model, Port
from stridewise.onnx._sequence import TensorSequence


def checked_feed(model: Model, feed: Mapping[str, Any], device: str) -> dict[str, Array]:
    """The inputs as arrays on the host or on the session's device, in the model's order."""
    if not isinstance(feed, Mapping):
        raise TypeError(f"the inputs must be a dict from names to arrays, not {type(feed).__name__}")
    if feed.keys() != model.inputs.keys():
        required = [name for name in model.inputs if name not in model.graph.constants]
        optional = [name for name in required if "optional" in model.inputs[name].containers]
        feed = dict.fromkeys(optional) | dict(feed)
        if unknown := [name for name in feed if name not in model.inputs]:
            raise ValueError(f"the model has no input {unknown[0]!r}: it takes {required}")
        if missing := [name for name in required if name not in feed]:
            raise ValueError(f"input {missing[0]!r} is missing: the model takes {required}")
    return {name: _contained(port, feed[name], device) for name, port in model.inputs.items() if name in feed}


def _contained(port: Port, value: Any, device: str) -> Any:
    if value is None and "optional" in port.containers:
        return None
    if "seq" not in port.containers:
        return _checked(port, value, device)
    if not isinstance(value, list | tuple):
        raise TypeError(f"input {port.name!r} takes a list of arrays, not {type(value).__name__}")
    return TensorSequence.of(to_numpy([_checked(port._replace(shape=None), item, device) for item in value]))


def _checked(port: Port, value: Any, device: str) -> Array:
    if type(value) is np.ndarray and value.dtype == port.dtype and _fits(value.shape, port.shape):
        return value
    what = f"input {port.name!r}"
    array: Array = host_view(value, what)
    is_on_gpu = not isinstance(array, np.ndarray)
    if is_on_gpu and array.device.family != device:
        raise DeviceError(
            f"{what} is on {array.device.name}, and the session on {device}: move it with sw.to_device"
        )
    if array.dtype != port.dtype:
        assert port.dtype is not None, "only an output may have no type"
        if isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
            array = _from_python(value, array, port.dtype, what)
        elif np.can_cast(array.dtype, port.dtype, "equiv"):
            array = np.asarray(value, port.dtype)
        else:
            raise DTypeError(
                f"{what} holds {array.dtype}, and the model takes {port.dtype}: convert it with astype"
            )
    if not _fits(array.shape, port.shape):
        raise ShapeError(f"{what} has shape {array.shape}, and the model takes {tuple(port.shape or ())}")
    return value if is_on_gpu else array


def _from_python(value: Any, plain: np.ndarray, dtype: np.dtype, what: str) -> np.ndarray:
    """Python's numbers have no type, so their values decide: 255 and 2.0 fit a uint8, and 256 and 2.5 do not.

    `plain` is the array that NumPy makes of them unasked, in which large integers may have been rounded.
    """
    with np.errstate(all="ignore"), contextlib.suppress(OverflowError, ValueError):
        array = np.asarray(value, dtype)
        if dtype.kind not in "iu" or np.array_equal(array, plain):
            return array
    raise DTypeError(f"{what} holds numbers that do not fit {dtype}, which the model takes")


def _fits(shape: tuple[int, ...], declared: list[int | str | None] | None) -> bool:
    for length, wanted in zip(shape, declared or ()):
        if length != wanted and type(wanted) is int:
            return False
    return declared is None or len(shape) == len(declared)
