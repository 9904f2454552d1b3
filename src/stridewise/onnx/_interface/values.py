"""`OrtValue`: a tensor, a sequence of tensors or an empty optional, on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.onnx._graph import type_name
from stridewise.onnx._interface.errors import refusal
from stridewise.onnx._interface.providers import check_device

# The numbers of `onnx.TensorProto`, whose import takes longer than a small model's load.
_ELEMENT_TYPES = {
    "float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7,
    "bool": 9, "float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16,
}  # fmt: skip


def dtype_of(element_type: Any) -> np.dtype:
    """From a NumPy type, or ONNX's number for one."""
    given = element_type if isinstance(element_type, int) else np.dtype(element_type).name
    name = next((name for name, number in _ELEMENT_TYPES.items() if given in (name, number)), None)
    if name is None:
        raise refusal(f"the element type {given!r}", f"it has {', '.join(_ELEMENT_TYPES)}")
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  It teaches NumPy the name.
    return np.dtype(name)


class OrtValue:
    """It shares the memory of the array that it is made from, if that is row-major."""

    def __init__(self, value: np.ndarray | list[np.ndarray] | None) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        check_device(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise TypeError(f"an OrtValue is made from a NumPy array, not {type(numpy_obj).__name__}")
        return cls(np.asarray(numpy_obj, dtype_of(numpy_obj.dtype), order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, onnx_element_type: int) -> OrtValue:
        """The same bits, as another type of that size."""
        if (dtype := dtype_of(onnx_element_type)).itemsize != data.itemsize:
            raise RuntimeError(f"{data.dtype} cannot be viewed as {dtype}, which has another size")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, dtype_of(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> np.ndarray:
        if not isinstance(self._value, np.ndarray):
            raise RuntimeError(
                f"this OrtValue is {'a sequence' if self.has_value() else 'empty'}, not a tensor"
            )
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        old, new = self.numpy(), np.asarray(data)
        if (new.size, new.dtype) != (old.size, old.dtype):
            raise RuntimeError(
                f"{new.dtype} of shape {new.shape} cannot fill {old.dtype} of shape {old.shape}"
            )
        old[...] = new.reshape(old.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if isinstance(self._value, list) and self._value:
            return f"seq({type_name(self._value[0].dtype)})"
        return type_name(self.numpy().dtype)

    def element_type(self) -> int:
        return _ELEMENT_TYPES[self.numpy().dtype.name]

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False
