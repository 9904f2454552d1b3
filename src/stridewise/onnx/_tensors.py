"""From ONNX's tensors to arrays, whether their values lie in the model or in a file beside it."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from stridewise.onnx._errors import ModelError
from stridewise.onnx._limits import reserve

_NAMES: dict[int, str] = {code: name.lower() for name, code in TensorProto.DataType.items()}
_SUPPORTED = {"bool", "float16", "bfloat16", "float", "double"}
_SUPPORTED |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


def is_supported(code: int) -> bool:
    return _NAMES.get(code) in _SUPPORTED


def element_name(code: int) -> str:
    return _NAMES.get(code, f"number {code}")


def dtype_of(code: int) -> np.dtype:
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def external_file(tensor: TensorProto, model_path: Path | None) -> Path | None:
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    what = f"the external data of tensor {tensor.name!r}"
    if model_path is None:
        raise ModelError(f"{what} cannot be found from the model's bytes: pass load its path")
    return _beside(model_path, {x.key: x.value for x in tensor.external_data}.get("location", ""), what)


def read_tensor(tensor: TensorProto, external: Path | None) -> np.ndarray:
    """An array that keeps no part of the parsed file alive."""
    what, shape, dtype = f"tensor {tensor.name!r}", tuple(tensor.dims), dtype_of(tensor.data_type)
    reserve(shape, dtype, what)
    size = math.prod(shape) * dtype.itemsize
    if external:
        data = _external_data(tensor, size, external)
    elif tensor.HasField("raw_data"):
        data = tensor.raw_data
    else:
        try:
            return numpy_helper.to_array(tensor)
        except ValueError as error:
            raise ModelError(f"{what} does not hold the values of its shape {shape}: {error}") from None
    if len(data) != size:
        raise ModelError(f"{what} has {len(data):,} bytes, and {dtype} of shape {shape} takes {size:,}")
    if dtype.kind == "b":  # Kernels count on a bool's byte being 0 or 1.
        return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape)


def _external_data(tensor: TensorProto, size: int, path: Path) -> bytes:
    what = f"the external data of tensor {tensor.name!r}"
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    except ValueError as error:
        raise ModelError(f"{what} has an offset or length that is no number: {error}") from None
    if length != size:
        raise ModelError(f"{what} has length {length:,}, and its shape and type take {size:,} bytes")
    available = path.stat().st_size
    if not 0 <= offset <= available - size:
        raise ModelError(
            f"{what} is bytes {offset:,} to {offset + size:,} of {str(path)!r}, which has {available:,}"
        )
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _beside(model_path: Path, location: str | bytes, what: str) -> Path:
    """The file that a model names, which must lie in the model's folder once links are followed.

    If the model is itself a link, as in Hugging Face's cache, its target's folder counts too.
    """
    if not isinstance(location, str) or "\0" in location:
        raise ModelError(f"{what} is in {location!r}, which is no file name")
    path = Path(os.path.realpath(model_path.parent / location))
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    if Path(location).is_absolute() or not any(map(path.is_relative_to, folders)):
        raise ModelError(
            f"{what} is in {location!r}, outside the model's folder: move it there, under a relative name"
        )
    if not os.path.isfile(path):
        raise ModelError(f"{what} is in {location!r}, and the model's folder has no such file")
    return path
