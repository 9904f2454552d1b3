"""Reading and writing safetensors files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import stridewise as sw
from stridewise.models._errors import WeightsError, needs, reason

_FLOATS = ("F16", "BF16", "F32", "F64")


def read(path: Path) -> dict[str, np.ndarray]:
    """A file's weights as float32, without the batch counters that PyTorch stores beside them."""
    with needs("safetensors", "reading weights"):
        import safetensors

    try:
        with path.open("rb") as stream, safetensors.safe_open(path, "np") as file:
            keys = [key for key in file.keys() if not key.endswith(".num_batches_tracked")]  # noqa: SIM118
            types = {key: file.get_slice(key).get_dtype() for key in keys}
            for key, kind in types.items():
                if kind not in _FLOATS:
                    raise WeightsError(f"{path} stores {key} as {kind}, not as one of {', '.join(_FLOATS)}")
            raw = {}
            if "BF16" in types.values():  # NumPy has no such type, and only the slower reader gives bytes.
                raw = dict(safetensors.deserialize(stream.read()))  # type: ignore[no-untyped-call]
            stored = {key: _widen(raw[key]) if types[key] == "BF16" else file.get_tensor(key) for key in keys}
    except OSError as error:
        raise WeightsError(f"cannot read weights from {path}: {reason(error)}") from error
    except safetensors.SafetensorError as error:
        raise WeightsError(f"{path} is not a safetensors file, or is cut short ({reason(error)})") from error
    return {key: array.astype(np.float32, copy=False) for key, array in stored.items()}


def _widen(tensor: Mapping[str, Any]) -> np.ndarray:
    """A bfloat16 is the upper half of a float32."""
    bits = np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16
    return bits.view(np.float32).reshape(tensor["shape"])


def save(path: str | os.PathLike[str], arrays: Mapping[str, ArrayLike]) -> None:
    """Write arrays to a safetensors file, which is replaced whole or not at all.

    They may be on any device and have any strides: they are made contiguous, as safetensors assumes.
    """
    with needs("safetensors", "saving weights"):
        import safetensors.numpy

    contiguous = {key: np.asarray(sw.to_numpy(array), order="C") for key, array in arrays.items()}
    try:
        content = safetensors.numpy.save(contiguous)
    except safetensors.SafetensorError as error:
        raise TypeError(f"arrays must be a flat dict of numeric arrays ({reason(error)})") from error

    target = Path(path).resolve()
    draft = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:  # Name the caller's file, not the draft.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)
