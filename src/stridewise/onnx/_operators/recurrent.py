"""Recurrent layers: one matrix product projects the inputs of all the steps, and one loop runs them."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import Array, Cell, Gru, Lstm, constant, recurrence
from stridewise.onnx._errors import UnsupportedError
from stridewise.onnx._operators.table import Flag, operator

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]


def _layer(
    cell: Cell,
    inputs: tuple[Array, Array, Array, Array, Array, Array],
    initial: Sequence[Array],
    direction: Direction,
    layout: int,
) -> list[Array]:
    """The hidden values of every step, and then each part of the last state."""
    x, w, r, bias, lengths, peepholes = inputs
    directions = 1 + (direction == "bidirectional")
    if x.ndim != 3 or r.ndim != 3 or not x.size:
        raise ShapeError("its input and weights must have three axes, none of them empty")
    initial = [part.swapaxes(0, 1) if layout and part is not None else part for part in initial]
    batch, features, hidden = x.shape[1 - layout], x.shape[2], r.shape[2]
    columns = cell.stages[-1].stop * hidden
    shapes = [
        *((w, (directions, columns, features)), (r, (directions, columns, hidden))),
        *((bias, (directions, 2 * columns)), (lengths, (batch,)), (peepholes, (directions, 3 * hidden))),
        *((part, (directions, batch, hidden)) for part in initial),
    ]
    for array, shape in shapes:
        if array is not None and array.shape != shape:
            raise ShapeError(f"its input of shape {array.shape} must have shape {shape}")

    vectors = [] if peepholes is None else np.split(peepholes, 3, 1)
    if bias is not None:
        bias, recurrent_bias = np.split(bias, 2, 1)
        if isinstance(cell, Gru) and cell.resets_product:  # The reset scales the candidate's bias too.
            vectors = [recurrent_bias[:, 2 * hidden :]]
            recurrent_bias = np.where(constant(np.arange(columns) < 2 * hidden), recurrent_bias, 0)
        bias = (bias + recurrent_bias).reshape(directions * columns)
    projected = sw.linear(x, w.reshape(directions * columns, features), bias)
    projected = projected.reshape(*x.shape[:2], directions, columns).swapaxes(0, layout)
    state = [None if part is None else part.swapaxes(0, 1) for part in initial]
    y, last = recurrence(cell, projected, r, lengths, state, vectors, forwards=int(direction != "reverse"))
    if lengths is not None:  # As in ONNX Runtime, an empty sequence ends in zeros whatever it starts in.
        last = [np.where((lengths > 0)[:, None, None], part, 0) for part in last]
    return [y.swapaxes(0, 1), *last] if layout else [y.swapaxes(1, 2), *(a.swapaxes(0, 1) for a in last)]


def _check_activations(given: Sequence[str], usual: list[str]) -> None:
    if [name.lower() for name in given] not in ([], usual, usual * 2):
        raise UnsupportedError(f"its activations are {given}, and only {usual} are supported")


@operator("LSTM", ignores=["hidden_size"], widens=True)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array = None,
    lengths: Array = None,
    initial_h: Array = None,
    initial_c: Array = None,
    peepholes: Array = None,
    *,
    activations: Sequence[str] = (),
    direction: Direction = "forward",
    input_forget: Literal[0] = 0,
    layout: Flag = 0,
) -> Array:
    _check_activations(activations, ["sigmoid", "tanh", "tanh"])
    return _layer(Lstm(), (x, w, r, bias, lengths, peepholes), [initial_h, initial_c], direction, layout)


@operator("GRU", ignores=["hidden_size"], widens=True)
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array = None,
    lengths: Array = None,
    initial_h: Array = None,
    *,
    activations: Sequence[str] = (),
    direction: Direction = "forward",
    layout: Flag = 0,
    linear_before_reset: Flag = 0,
) -> Array:
    _check_activations(activations, ["sigmoid", "tanh"])
    cell = Gru(resets_product=bool(linear_before_reset))
    return _layer(cell, (x, w, r, bias, lengths, None), [initial_h], direction, layout)
