"""Branches and loops. A loop runs on the host, and calls its body's compiled parts on each turn."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from stridewise import ShapeError
from stridewise.frontend import Array
from stridewise.onnx._graph import Node, Port
from stridewise.onnx._limits import bytes_in, current_budget, reserve
from stridewise.onnx._operators.table import Ints, Known, operator, single_axis


class Body(Protocol):
    """A subgraph, as a function on the host's values."""

    inputs: Sequence[Port]
    outputs: Sequence[Port]

    def __call__(self, *inputs: Any) -> list[Any]: ...


@operator("If", gives_tensors=False)
def branch(condition: Known, *, then_branch: Callable[[], Array], else_branch: Callable[[], Array]) -> Array:
    """Only the branch that is taken is traced, or run."""
    return then_branch() if condition.item() else else_branch()


class _Turns:
    """What a loop carries from turn to turn, and what it gathers. Both count against the size limit."""

    def __init__(self, carried: Sequence[Any], ports: Sequence[Port]) -> None:
        if len(ports) < len(carried):
            raise ValueError(f"its body must give the {len(carried)} values that it carries")
        self.carried, self._ports = list(carried), ports[len(carried) :]
        self._gathered: list[list[np.ndarray]] = [[] for _ in self._ports]
        self._budget = current_budget()
        self._held = self._budget.held

    def add(self, results: Sequence[Any]) -> None:
        self.carried, new = list(results[: len(self.carried)]), results[len(self.carried) :]
        for arrays, y in zip(self._gathered, new):
            if not isinstance(y, np.ndarray) or (
                arrays and (y.shape, y.dtype) != (arrays[0].shape, arrays[0].dtype)
            ):
                raise ShapeError("its body must give a tensor of one shape and type to gather on every turn")
            arrays.append(y)
        self._held += sum(map(bytes_in, new))
        self._budget.held = self._held + sum(map(bytes_in, self.carried))
        self._budget.check(0, "a loop's results")

    def stacked(self) -> list[np.ndarray]:
        return list(map(_stacked, self._gathered, self._ports))


def _stacked(arrays: list[np.ndarray], port: Port) -> np.ndarray:
    if not arrays:
        shape = (n if isinstance(n, int) else 0 for n in port.shape or ())
        return np.empty((0, *shape), port.dtype or np.float32)
    reserve((len(arrays), *arrays[0].shape), arrays[0].dtype)
    return np.array(arrays)


@operator("Loop", on_host=True, gives_tensors=False)
def loop(count: Array = None, condition: Array = None, *carried: Any, body: Body) -> list[Any]:
    """As in ONNX Runtime, the body's condition ends a loop that was given none, too."""
    if not body.outputs:
        raise ValueError("its body must give a condition")
    turns, condition = _Turns(carried, body.outputs[1:]), np.array(True) if condition is None else condition
    ranks = [len(port.shape or ()) for port in body.inputs]
    for turn in itertools.count() if count is None else range(count.item()):
        if not np.asarray(condition).item():
            break
        counters = (np.full((1,) * rank, n) for n, rank in zip((np.int64(turn), True), [*ranks, 0, 0]))
        condition, *results = body(*counters, *turns.carried)
        turns.add(results)
    return [*turns.carried, *turns.stacked()]


@operator("Scan", on_host=True)
def scan(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    directions: Ints = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    node: Node,
) -> list[Array]:
    if not 0 < num_scan_inputs <= len(inputs) - (node.version < 9):
        raise ValueError(f"it cannot scan {num_scan_inputs} of its inputs")
    if node.version < 9:
        return _scan_batch(body, inputs[0], inputs[1:-num_scan_inputs], inputs[-num_scan_inputs:], directions)
    scanned = [
        np.moveaxis(x, single_axis(axis, x.ndim), 0)[:: -1 if is_reversed else 1]
        for x, axis, is_reversed in _each(inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions)
    ]
    turns = _scanned(body, inputs[:-num_scan_inputs], scanned)
    return turns.carried + [
        np.moveaxis(y[:: -1 if is_reversed else 1], 0, single_axis(axis, y.ndim))
        for y, axis, is_reversed in _each(turns.stacked(), scan_output_axes, scan_output_directions)
    ]


def _each(arrays: Sequence[Array], *settings: Ints) -> Iterable[tuple[Any, ...]]:
    """Each array with its settings, which are 0 if they are left out."""
    if any(len(given) not in (0, len(arrays)) for given in settings):
        raise ValueError(f"it must have an axis and a direction for each of {len(arrays)} arrays")
    return zip(arrays, *(given or [0] * len(arrays) for given in settings))


def _scanned(body: Body, state: Sequence[Array], scanned: Sequence[Array]) -> _Turns:
    if len({len(x) for x in scanned}) > 1:
        raise ShapeError("the axes that it scans must be equally long")
    turns = _Turns(state, body.outputs)
    for turn in range(len(scanned[0])):
        turns.add(body(*turns.carried, *(x[turn, ...].copy() for x in scanned)))
    return turns


def _scan_batch(
    body: Body, lengths: Array, state: Sequence[Array], scanned: Sequence[Array], directions: Ints
) -> list[Array]:
    """In opset 8 every array starts with a batch axis, and the second is scanned as far as `lengths` says."""
    batch, most = scanned[0].shape[:2]
    lengths = [most] * batch if lengths is None else lengths.tolist()
    if len(lengths) != batch or not all(0 < length <= most for length in lengths):
        raise ShapeError(f"it must have {batch} lengths from 1 to {most}")
    samples = _Turns((), body.outputs)
    for sample, length in enumerate(lengths):
        rows = [
            x[sample, :length][:: -1 if is_reversed else 1] for x, is_reversed in _each(scanned, directions)
        ]
        turns = _scanned(body, [x[sample, ...] for x in state], rows)
        padded = (np.pad(y, [(0, most - length)] + [(0, 0)] * (y.ndim - 1)) for y in turns.stacked())
        samples.add([*turns.carried, *padded])
    return samples.stacked()
