"""Runs a partitioned graph: each part as a compiled function, and the nodes between them on the host."""

from __future__ import annotations

import functools
import itertools
import os
import time
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import stridewise as sw
from stridewise import frontend
from stridewise.frontend import Array, Budget, Size, Weights
from stridewise.onnx._errors import ModelError, TerminatedError, UnsupportedError
from stridewise.onnx._graph import Graph, HostStep, Node, Part, Port, Program, open_axes
from stridewise.onnx._limits import bytes_in
from stridewise.onnx._sequence import TensorSequence

# The most elements of a value that decides a shape or a branch. Each becomes a symbol of its own.
MOST_SIZES = 64

default_seed: int | None = None  # For the random operators that have none of their own.

Values = dict[str, Any]  # By name: an array, a sequence, or None for an empty optional.


class Scope(NamedTuple):
    """Where a graph lies."""

    graphs: tuple[Graph, ...]  # Those around it, and then itself.
    path: tuple[object, ...]  # It names the graph's plans on disk.
    weights: Weights
    device: str
    precision: str


class Run(NamedTuple):
    """One call of a session."""

    budget: Budget
    should_stop: Callable[[], bool]
    explained: dict[object, str] | None = None  # The text of each step so far, for `explain`.


class Executor:
    def __init__(self, program: Program, scope: Scope) -> None:
        constants = ChainMap(*(graph.constants for graph in reversed(scope.graphs)))
        self._weights = {name: constants[name] for name in program.weights}
        self.program, self.graph = program, scope.graphs[-1]
        self._steps = [
            (_Compiled(step, scope) if isinstance(step, Part) else _OnHost(step, scope), last_read)
            for step, last_read in program.steps
        ]

    def __call__(self, given: Values, run: Run) -> list[Any]:
        values, made, before = self._weights | given, dict[str, int](), run.budget.held
        held = before
        _check_stop(run)
        for step, last_read in self._steps:
            for name, value in zip(step.outputs, step(values, run)):
                if name:
                    values[name], made[name] = value, bytes_in(value)
                    held += made[name]
            for name in last_read:
                del values[name]
                held -= made.pop(name, 0)
            run.budget.held = held
            run.budget.check(0, "its nodes' results")
            _check_stop(run)
        run.budget.held = before
        return [values[name] for name in self.program.outputs]

    def explain(self, given: Values, run: Run) -> None:
        """Of several steps, each needs the values of those before it, so they run."""
        if len(self._steps) == 1 and isinstance(step := self._steps[0][0], _Compiled):
            step.explain(step.arguments(given), run)
        else:
            self(given, run)


def _check_stop(run: Run) -> None:
    if run.should_stop():
        raise TerminatedError("Exiting due to terminate flag being set to true.")


class _Compiled:
    def __init__(self, part: Part, scope: Scope) -> None:
        self._part, self._scope, self.outputs = part, scope, part.outputs
        self._function: Any = None
        self._calls, self._seed = itertools.count(), default_seed

    def __call__(self, values: Values, run: Run) -> Sequence[Array]:
        arguments = self.arguments(values)
        if run.explained is not None:
            self.explain(arguments, run)
        results: list[Array] = self._function(*arguments)
        return results

    def explain(self, arguments: list[Any], run: Run) -> None:
        assert run.explained is not None
        run.explained[self] = self._function.steps_text(*arguments)

    def arguments(self, values: Values) -> list[Any]:
        """The arrays, the state for random numbers if it draws any, and then the sizes."""
        part, scope = self._part, self._scope
        arrays = [_tensor(values, name) for name in part.arrays]
        if part.draws:
            call = next(self._calls)
            entropy = int.from_bytes(os.urandom(8)) if self._seed is None else abs(hash((self._seed, call)))
            arrays.append(np.array([call, entropy], np.uint64))
        if scope.device != "cpu":  # With no array there, it would run on the host.
            arrays = sw.to_device(arrays or [np.zeros(1, bool)], scope.device)
        if self._function is None:
            ports = {port.name: port for port in scope.graphs[-1].inputs}
            varying = [open_axes(ports.get(name), len(x.shape)) for name, x in zip(part.arrays, arrays)]
            traced, name = functools.partial(_trace, part, scope.graphs, scope.weights), (scope.path, part)
            self._function = frontend.compile_pure(traced, scope.weights, name, scope.precision, varying)
        return arrays + [_as_sizes(_tensor(values, name), name) for name in part.sizes]


def _tensor(values: Values, name: str) -> Array:
    if (value := values[name]) is None or type(value) is TensorSequence:
        raise ModelError(f"{name!r} must be a tensor, and is {'a sequence' if value else 'empty'}")
    return value


def _as_sizes(value: Array, name: str) -> tuple[Any, ...]:
    array = value if type(value) is np.ndarray else np.asarray(sw.to_numpy(value))
    if array.size > MOST_SIZES:
        raise UnsupportedError(
            f"a shape or a branch in the model depends on the values in {name!r}, which has {array.size:,}, "
            f"and only up to {MOST_SIZES} may decide those"
        )
    return array.shape, array.dtype, *map(_as_size, array.ravel().tolist())


def _as_size(number: float) -> Size | str:
    """Whole numbers are symbols. Any other, and -0.0, is traced anew for each value, so it goes as text."""
    return Size(number) if number % 1 == 0 and repr(number) != "-0.0" else float(number).hex()


def _trace(part: Part, graphs: tuple[Graph, ...], weights: Weights, *arguments: Any) -> list[Array]:
    with frontend.forks_postponed:  # A process that finds its plans stored needs no operator.
        from stridewise.onnx._interpret import Interpreter
    given = dict(zip(part.arrays, arguments))
    for name, (shape, dtype, *numbers) in zip(part.sizes, arguments[len(arguments) - len(part.sizes) :]):
        numbers = [float.fromhex(n) if isinstance(n, str) else n for n in numbers]
        given[name] = frontend.from_sizes(numbers, shape, dtype)
    interpreter = Interpreter(weights, arguments[len(part.arrays)] if part.draws else None)
    return [y.in_order() for y in interpreter.run(graphs, given, part.outputs)]


class _OnHost:
    def __init__(self, step: HostStep, scope: Scope) -> None:
        with frontend.forks_postponed:
            from stridewise.onnx._interpret import apply_on_host
        self._node: Node = scope.graphs[-1].nodes[step.position]
        self._apply, self._device, self.outputs = apply_on_host, scope.device, self._node.outputs
        self._bodies = {}
        for key, program in step.bodies.items():
            graphs, path = (*scope.graphs, self._node.graphs[key]), (*scope.path, step.position, key)
            self._bodies[key] = Executor(program, scope._replace(graphs=graphs, path=path))

    def __call__(self, values: Values, run: Run) -> Sequence[Any]:
        node, start = self._node, time.perf_counter()
        if run.explained is not None:
            run.explained[self] = f"{node}, on the host"
        inputs = [values[name] if name else None for name in node.inputs]
        bodies = {key: _Body(body, values, run, self._device) for key, body in self._bodies.items()}
        results = self._apply(node, inputs if self._device == "cpu" else sw.to_numpy(inputs), bodies)
        if frontend.is_profiling() and not bodies:
            _recorder(node.operator, getattr(results[0], "shape", ()))(start, time.perf_counter())
        return results


@functools.lru_cache(maxsize=256)
def _recorder(operator: str, shape: tuple[int, ...]) -> Callable[[float, float], None]:
    return frontend.step_recorder(operator, shape, "numpy")


class _Body(NamedTuple):
    """A subgraph as a function on the host's values."""

    executor: Executor
    outer: Values
    run: Run
    device: str

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self.executor.graph.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self.executor.graph.results

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.inputs):
            raise ModelError(f"its subgraph takes {len(self.inputs)} inputs, and must take {len(inputs)}")
        given = {name: self.outer[name] for name in self.executor.program.captured}
        results = self.executor(given | {port.name: x for port, x in zip(self.inputs, inputs)}, self.run)
        return results if self.device == "cpu" else list(sw.to_numpy(results))
