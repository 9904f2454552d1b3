"""A loaded model."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import stridewise as sw
from stridewise import _pickles, frontend
from stridewise.frontend import Array, NotKnownError, PlanCache, Weights, compile_pure, constant
from stridewise.onnx._errors import ModelError, UnsupportedError
from stridewise.onnx._feed import checked_feed
from stridewise.onnx._graph import Model, Port, as_plain_data, from_plain_data, open_axes, type_name
from stridewise.onnx._limits import DEFAULT_SIZE_LIMIT, limited_to
from stridewise.onnx._open import open_model, weights_of

# The most elements of an input whose values decide shapes. Each new value is traced anew, and what follows
# from it is computed by NumPy, which is right for a list of sizes and wrong for an image.
_LARGEST_STATIC_INPUT = 64


def load(
    model: str | os.PathLike[str] | bytes, device: str = "cpu", *, size_limit: int = DEFAULT_SIZE_LIMIT
) -> Session:
    """Reads an ONNX model from a path or from its bytes.

    It runs on `device`: "cpu", "opencl", "cuda" or "hip".
    No tensor, be it a weight or a result on the way, may take more than `size_limit` bytes.
    """
    if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
        raise TypeError(
            f"load takes a path or bytes, not {type(model).__name__}: "
            "an onnx.ModelProto gives its bytes with SerializeToString()"
        )
    if isinstance(size_limit, bool) or not isinstance(size_limit, int) or size_limit < 1:
        raise ValueError(f"size_limit must be a positive number of bytes, not {size_limit!r}")
    frontend.find_device(device)  # Raises if it is missing, before the file is read.
    source = Path(model) if isinstance(model, str | os.PathLike) else bytes(model)
    parsed, weights = open_model(source, size_limit)
    return Session(parsed, device, weights)


class _StaticInputsError(Exception):
    """Tracing cannot go on without the values of the inputs in `args`."""


class Session:
    """A model that is ready to run. `load` makes one. Threads may share it, and it pickles."""

    def __init__(self, model: Model, device: str, weights: Weights | None = None) -> None:
        self._model, self._device, self._weights = model, device, weights or weights_of(model)
        self._output_names = tuple(port.name for port in model.outputs)
        self._functions = PlanCache[Any]()
        self._static: frozenset[str] = frozenset()  # The inputs that were found to decide shapes.

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickles.reduced("session", as_plain_data(self._model), self._device)

    def __repr__(self) -> str:
        inputs = ", ".join(port.name for port in self.get_inputs())
        return f"<Session from {inputs or 'no input'} to {', '.join(self._output_names)}>"

    def get_inputs(self) -> list[Port]:
        """The inputs that `run` needs, each with its `name`, `shape`, `type` and NumPy `dtype`."""
        return [_copy(p) for p in self._model.inputs.values() if p.name not in self._model.graph.constants]

    def get_outputs(self) -> list[Port]:
        """The outputs, described as the inputs are."""
        return list(map(_copy, self._model.outputs))

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[np.ndarray]:
        """The outputs of those names, or all for None, as new row-major NumPy arrays."""
        outputs: list[Array] = self._call(lambda function, inputs: function(inputs), output_names, input_feed)
        return outputs if self._device == "cpu" else list(sw.to_numpy(outputs))

    def explain(self, input_feed: Mapping[str, Any]) -> str:
        """Prints the fused steps that `run` takes for these inputs, and returns that text."""
        text: str = self._call(lambda function, inputs: function.explain(inputs), None, input_feed)
        return text

    def _call(self, use: Callable[..., Any], names: Sequence[str] | None, feed: Mapping[str, Any]) -> Any:
        outputs, arrays = self._chosen(names), checked_feed(self._model, feed, self._device)
        while True:
            static = {name: np.array(sw.to_numpy(x)) for name, x in arrays.items() if name in self._static}
            inputs = {name: x for name, x in arrays.items() if name not in static}
            if self._device != "cpu":
                inputs = sw.to_device(inputs, self._device)
            try:
                return use(self._function(outputs, static, inputs), inputs)
            except _StaticInputsError as error:
                self._static = self._static.union(error.args)

    def _chosen(self, names: Sequence[str] | None) -> tuple[str, ...]:
        if isinstance(names, str | Mapping):
            raise TypeError(
                f"run takes a list of output names or None, and then the inputs, not {type(names).__name__}"
            )
        if unknown := [name for name in names or () if name not in self._output_names]:
            raise ValueError(f"the model has no output {unknown[0]!r}: it has {list(self._output_names)}")
        return tuple(names or self._output_names)

    def _function(
        self, outputs: tuple[str, ...], static: dict[str, np.ndarray], inputs: dict[str, Array]
    ) -> Any:
        key = (
            outputs,
            tuple(inputs),
            *((name, array.shape, array.dtype, array.tobytes()) for name, array in static.items()),
        )
        if (function := self._functions.get(key)) is None:
            traced = functools.partial(_trace, self._model, self._weights, outputs, static)
            varying = [open_axes(self._model.inputs[name], len(x.shape)) for name, x in inputs.items()]
            function = self._functions.keep(key, compile_pure(traced, self._weights, key, varying))
        return function


def restored(model: Any, device: str) -> Session:
    return Session(from_plain_data(model), device)


def _copy(port: Port) -> Port:
    return port._replace(shape=None if port.shape is None else list(port.shape))


def _trace(
    model: Model,
    weights: Weights,
    outputs: tuple[str, ...],
    static: dict[str, np.ndarray],
    inputs: dict[str, Array],
) -> list[Array]:
    with frontend.forks_postponed:  # A process that finds its plans stored needs no operator.
        from stridewise.onnx._interpret import Interpreter
    given = inputs | {name: constant(array) for name, array in static.items()}
    try:
        with limited_to(model.size_limit):
            results = Interpreter(weights).run(model.graph, given, outputs)
    except NotKnownError as error:
        needed = error.needed(inputs)
        if large := [name for name in needed if inputs[name].size > _LARGEST_STATIC_INPUT]:
            raise UnsupportedError(
                f"a shape or a branch in the model depends on the values in input {large[0]!r}, and only "
                f"inputs of up to {_LARGEST_STATIC_INPUT} elements may decide those"
            ) from None
        raise _StaticInputsError(*needed) from None
    declared = {port.name: port.type for port in model.outputs}
    for name, y in zip(outputs, results):
        if declared[name] not in (None, type_name(y.dtype)):
            raise ModelError(f"output {name!r} is declared a {declared[name]}, and is a {type_name(y.dtype)}")
    return [y.in_order() for y in results]
