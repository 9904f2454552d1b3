"""From a file to a model and its weights, by way of the disk cache.

Importing `onnx` and checking a graph take longer than ONNX Runtime takes to its first result. So a model that
has been read is remembered under its file's digest: the graph, and where in the file each weight lies.
"""

from __future__ import annotations

import math
import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stridewise import frontend
from stridewise.frontend import Weights
from stridewise.onnx._errors import ModelError
from stridewise.onnx._graph import Model

_LARGEST_FILE = 1 << 31  # Protobuf's own limit. Larger models keep their weights in external data.
_OLDEST_ONNX = "1.19"  # Earlier releases hand out the bits of a bfloat16 tensor as integers.
# Integers may be in the file in another form than in memory. A short list of them is remembered as it is.
_MOST_INTEGERS = 4096
_MOST_QUANTISED = 64  # More 8-bit integers than this are a layer's weights, which stay out of the cache.
_ALIGNMENT = 8  # A tensor's name, type and shape lie between two arrays, and take more than this.


class _Place(NamedTuple):
    """Of an array in the file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def open_model(source: Path | bytes, size_limit: int | None) -> tuple[Model, Weights]:
    data, digest = _contents(source)
    key = f"{digest} {size_limit}"
    if remembered := frontend.recall(key):
        template, places = remembered
        data = np.require(data, requirements="W")
        found = [_aligned(data, place) if isinstance(place, _Place) else place for place in places]
        return frontend.fill(template, found), Weights(found, key)

    with frontend.forks_postponed:
        _check_onnx()
        from stridewise.onnx._read import read_model
    text = source if isinstance(source, bytes) else data.tobytes()
    del data
    model, arrays = read_model(text, source if isinstance(source, Path) else None, size_limit)
    if arrays is None:
        return model, weights_of(model)
    if (places := _places(text, arrays)) is not None:
        positions = {id(array): position for position, array in enumerate(arrays)}
        frontend.remember(key, (frontend.with_holes(model, np.ndarray, lambda x: positions[id(x)]), places))
    return model, Weights(arrays, key)


def weights_of(model: Model) -> Weights:
    """For a model that no one file determines."""
    arrays: list[np.ndarray] = []
    frontend.with_holes(model, np.ndarray, arrays.append)
    outline = frontend.encode((model, [(x.shape, x.dtype) for x in arrays]), arrays)
    return Weights(arrays, frontend.digest([np.frombuffer(outline, np.uint8), *arrays]))


def _contents(source: Path | bytes) -> tuple[np.ndarray, str]:
    """With their digest."""
    what = repr(str(source)) if isinstance(source, Path) else "the data"

    def checked(size: int) -> int:
        if size >= _LARGEST_FILE:
            raise ModelError(f"{what} has {size:,} bytes, and an ONNX file has under 2 GiB")
        return size

    if isinstance(source, bytes):
        data = np.frombuffer(source, np.uint8, checked(len(source)))
        return data, frontend.digest([data])
    if not stat.S_ISREG(source.stat().st_mode):
        raise ModelError(f"{what} is not a file")
    with source.open("rb") as file:
        return frontend.read_with_digest(file, checked(os.fstat(file.fileno()).st_size))


def _places(text: bytes, arrays: list[np.ndarray]) -> list[Any] | None:
    """Protobuf does not say where it found a field. None if the file holds an array in another form."""
    places: list[Any] = []
    end = 0
    for array in arrays:
        if _is_short(array):
            places.append(array)
        elif (offset := text.find(np.ravel(array).view(np.uint8).data, end)) < 0:
            return None
        else:
            places.append(_Place(offset, array.shape, array.dtype))
            end = offset + array.nbytes + _ALIGNMENT
    return places


def _is_short(array: np.ndarray) -> bool:
    if array.dtype in (np.int8, np.uint8):
        return array.size <= _MOST_QUANTISED
    return array.size <= (_MOST_INTEGERS if array.dtype.kind in "biu" else 1)


def _aligned(data: np.ndarray, place: _Place) -> np.ndarray:
    """Moves the array down by a few bytes. That is far quicker than new memory, whose pages would fault."""
    start = place.offset - place.offset % _ALIGNMENT
    data[start : start + place.nbytes] = data[place.offset : place.offset + place.nbytes]
    return np.ndarray(place.shape, place.dtype, data, start)


def _check_onnx() -> None:
    remedy = 'run pip install ".[onnx]" in a clone of Stridewise'
    try:
        import onnx
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"reading ONNX models needs onnx: {remedy}", name=error.name) from error
    if np.lib.NumpyVersion(onnx.__version__) < f"{_OLDEST_ONNX}.0rc1":
        raise ImportError(
            f"reading ONNX models needs onnx {_OLDEST_ONNX} or later, and {onnx.__version__} is installed: "
            f"{remedy}",
            name="onnx",
        )
