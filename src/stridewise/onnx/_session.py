"""A loaded model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import stridewise as sw
from stridewise import _pickles, frontend
from stridewise.frontend import Budget, PlanCache, Weights
from stridewise.onnx._errors import ModelError
from stridewise.onnx._execute import Executor, Run, Scope, Values
from stridewise.onnx._feed import checked_feed
from stridewise.onnx._graph import Model, Part, Port, Program, as_plain_data, from_plain_data, type_name
from stridewise.onnx._limits import limited_to
from stridewise.onnx._open import open_model, weights_of
from stridewise.onnx._sequence import TensorSequence


def load(
    model: str | os.PathLike[str] | bytes,
    device: str = "cpu",
    *,
    size_limit: int | None = None,
    precision: str = "float32",
) -> Session:
    """Reads an ONNX model from a path or from its bytes.

    It runs on `device`: "cpu", "opencl", "cuda" or "hip".
    Its weights and all that a call makes may take `size_limit` bytes together. By default that is 4 GiB more
    than three times its files. `precision` is as for `stridewise.compile`.
    """
    if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
        raise TypeError(
            f"load takes a path or bytes, not {type(model).__name__}: "
            "an onnx.ModelProto gives its bytes with SerializeToString()"
        )
    if size_limit is not None and (type(size_limit) is not int or size_limit < 1):
        raise ValueError(f"size_limit must be a positive number of bytes, not {size_limit!r}")
    frontend.checked_precision(precision)
    frontend.find_device(device)  # Raises if it is missing, before the file is read.
    source = Path(model) if isinstance(model, str | os.PathLike) else bytes(model)
    parsed, weights = open_model(source, size_limit)
    return Session(parsed, device, weights, precision)


class Session:
    """A model that is ready to run. `load` makes one. Threads may share it, and it pickles."""

    def __init__(
        self, model: Model, device: str, weights: Weights | None = None, precision: str = "float32"
    ) -> None:
        self._model, self._device, self._weights = model, device, weights or weights_of(model)
        self._precision = precision
        self._outputs = {port.name: port for port in model.outputs}
        self._output_names = tuple(port.name for port in model.outputs)
        self._executors = PlanCache[tuple[Executor, list[bool]]]()
        self._kept = [self._weights.nbytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickles.reduced("session", as_plain_data(self._model), self._device, self._precision)

    def __repr__(self) -> str:
        inputs = ", ".join(port.name for port in self.get_inputs())
        return f"<Session from {inputs or 'no input'} to {', '.join(self._output_names)}>"

    def get_inputs(self) -> list[Port]:
        """The inputs with no initializer, each with its `name`, `shape`, `type` and NumPy `dtype`."""
        return [_copy(p) for p in self._model.inputs.values() if p.name not in self._model.graph.constants]

    def get_outputs(self) -> list[Port]:
        """The outputs, described as the inputs are."""
        return list(map(_copy, self._model.outputs))

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The outputs of those names, or all for None, as new row-major NumPy arrays."""
        return self._run(output_names, input_feed, bool)

    def explain(self, input_feed: Mapping[str, Any]) -> str:
        """Prints the fused steps that `run` takes for these inputs, and returns that text."""
        given, texts = checked_feed(self._model, input_feed, self._device), dict[object, str]()
        with limited_to(budget := Budget(self._model.size_limit, self._kept)):
            self._executor(self._output_names, given)[0].explain(given, Run(budget, bool, texts))
        print(text := frontend.Explanation("\n\n".join(texts.values())))
        return text

    def _run(
        self, output_names: Sequence[str] | None, feed: Mapping[str, Any], should_stop: Callable[[], bool]
    ) -> list[Any]:
        names, given = self._chosen(output_names), checked_feed(self._model, feed, self._device)
        executor, are_new = self._executor(names, given)
        with limited_to(budget := Budget(self._model.size_limit, self._kept)):
            results = executor(given, Run(budget, should_stop))
            results = results if self._device == "cpu" else sw.to_numpy(results)
            results = [y if is_new else _own(y, budget) for y, is_new in zip(results, are_new)]
        for name, y in zip(names, results):
            _check_type(self._outputs[name], y)
        return results

    def _chosen(self, names: Sequence[str] | None) -> tuple[str, ...]:
        if names is None:
            return self._output_names
        if isinstance(names, str | Mapping):
            raise TypeError(
                f"run takes a list of output names or None, and then the inputs, not {type(names).__name__}"
            )
        if unknown := [name for name in names if name not in self._outputs]:
            raise ValueError(f"the model has no output {unknown[0]!r}: it has {list(self._output_names)}")
        return tuple(names or self._output_names)

    def _executor(self, outputs: tuple[str, ...], given: Values) -> tuple[Executor, list[bool]]:
        """Also says which outputs are new arrays as they come: those that a part makes for them alone."""
        if found := self._executors.get(key := (outputs, *given)):
            return found
        graph = self._model.graph._replace(inputs=tuple(self._model.inputs[name] for name in given))
        if (program := frontend.recall(stored := (self._weights.fingerprint, key))) is None:
            with frontend.forks_postponed:
                from stridewise.onnx._partition import partition
            frontend.remember(stored, program := partition(graph, outputs))
        executor = Executor(program, Scope((graph,), (), self._weights, self._device, self._precision))
        return self._executors.keep(key, (executor, _are_new(program)))


def restored(model: Any, device: str, precision: str = "float32") -> Session:
    return Session(from_plain_data(model), device, precision=precision)


def _copy(port: Port) -> Port:
    return port._replace(shape=None if port.shape is None else list(port.shape))


def _are_new(program: Program) -> list[bool]:
    made = {name for step, _ in program.steps if isinstance(step, Part) for name in step.outputs}
    firsts = {name: position for position, name in reversed(list(enumerate(program.outputs)))}
    return [name in made and firsts[name] == position for position, name in enumerate(program.outputs)]


def _own(value: Any, budget: Budget) -> Any:
    """What comes from the host may be a view of an input, a weight or another output."""
    if value is None:
        return None
    if type(value) is TensorSequence:
        return [_own(x, budget) for x in value.tensors]
    budget.check(value.nbytes, "an output")
    budget.held += value.nbytes
    return np.array(value, order="C")


def _check_type(port: Port, value: Any) -> None:
    y = value[0] if type(value) is list and value else value
    if port.dtype is not None and getattr(y, "dtype", port.dtype) != port.dtype:
        raise ModelError(f"output {port.name!r} is declared a {port.type}, and is a {type_name(y.dtype)}")
