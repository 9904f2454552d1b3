"""`IOBinding`: inputs and outputs that are named once, for many runs."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.onnx._graph import Model
from stridewise.onnx._interface.providers import check_device
from stridewise.onnx._interface.values import OrtValue, dtype_of


class IOBinding:
    """Each run reads the inputs where they lie, and copies its results into the outputs that have memory."""

    def __init__(self, session: Any) -> None:
        self._model: Model = session._session._model
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}  # One that has no value leaves the memory to each run.
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        _check_name(name, list(self._model.inputs), "input")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue._value)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_device(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        _check_name(name, [port.name for port in self._model.outputs], "output")
        self._outputs[name] = self._results[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_device(device_type)
        array = None if buffer_ptr is None else _array_at(buffer_ptr, shape, element_type)
        self.bind_ortvalue_output(name, OrtValue(array))

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return list(self._results.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(result._value) for result in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """The CPU has no queue to wait for."""

    def synchronize_outputs(self) -> None:
        """The CPU has no queue to wait for."""

    def _run(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        if not self._outputs:
            raise RuntimeError("no output is bound: call bind_output first")
        for (name, bound), y in zip(self._outputs.items(), run(list(self._outputs), self._inputs)):
            if not bound.is_tensor():
                self._results[name] = OrtValue(y)
            elif ((memory := bound.numpy()).shape, memory.dtype) == (y.shape, y.dtype):
                memory[...] = y
            else:
                raise RuntimeError(
                    f"output {name!r} is {y.dtype} of shape {y.shape}, "
                    f"and is bound to {memory.dtype} of shape {memory.shape}"
                )


def _check_name(name: str, names: list[str], kind: str) -> None:
    if name not in names:
        raise RuntimeError(f"the model has no {kind} {name!r}: it has {names}")


def _array_at(address: int, shape: Sequence[int] | None, element_type: Any) -> np.ndarray:
    """The caller's own memory, which it must keep alive."""
    if shape is None or element_type is None:
        raise ValueError("a buffer_ptr needs its element_type and shape")
    dtype = dtype_of(element_type)
    nbytes = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or (nbytes and not address):
        raise ValueError(f"no array of shape {tuple(shape)} can lie at address {address}")
    memory = memoryview((ctypes.c_char * nbytes).from_address(address))
    return np.frombuffer(memory, dtype).reshape(shape)
