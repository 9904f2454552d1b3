"""Recurrent layers, as text recognisers end with. Time is unrolled: each step is a GEMM in the plan."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import Array, constant
from stridewise.onnx._errors import UnsupportedError
from stridewise.onnx._operators.table import Flag, operator

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
# An RNN cell: from a direction's number, a step's projected input, its recurrent weight and bias, and
# the state, to the next state. The hidden values come first in a state.
Cell: TypeAlias = Callable[[int, Array, Array, Array, list[Array]], list[Array]]

_MOST_STEPS = 4096  # Tracing and planning take about 2 ms for each.


def _unrolled(
    cell: Cell,
    gates: int,
    inputs: tuple[Array, Array, Array, Array, Array],
    initial: Sequence[Array],
    direction: Direction,
    layout: int,
) -> list[Array]:
    """The hidden values of every step, and then each part of the last state."""
    x, w, r, bias, lengths = inputs
    directions = 1 + (direction == "bidirectional")
    if x.ndim != 3 or r.ndim != 3 or not x.size:
        raise ShapeError("its input and weights must have three axes, none of them empty")
    x = x.swapaxes(0, 1) if layout else x
    initial = [part.swapaxes(0, 1) if layout and part is not None else part for part in initial]
    (steps, batch, features), hidden = x.shape, r.shape[2]
    shapes = [
        *((w, (directions, gates * hidden, features)), (r, (directions, gates * hidden, hidden))),
        *((bias, (directions, 2 * gates * hidden)), (lengths, (batch,))),
        *((part, (directions, batch, hidden)) for part in initial),
    ]
    for array, shape in shapes:
        if array is not None and array.shape != shape:
            raise ShapeError(f"its input of shape {array.shape} must have shape {shape}")
    if steps > _MOST_STEPS:
        raise UnsupportedError(f"it has {steps} steps, and at most {_MOST_STEPS} are unrolled")

    zeros = constant(np.zeros((batch, hidden), x.dtype))
    histories, last_states = [], []
    for d in range(directions):
        input_bias, recurrent_bias = (None, None) if bias is None else np.split(bias[d], 2)
        projected = sw.linear(x, w[d], input_bias)
        state, history = [zeros if part is None else part[d] for part in initial], {}
        for step in reversed(range(steps)) if d or direction == "reverse" else range(steps):
            new = cell(d, projected[step], r[d], recurrent_bias, state)
            if lengths is None:
                state, history[step] = new, new[0]
            else:
                is_running = (lengths > step)[:, None]
                state = [np.where(is_running, now, before) for now, before in zip(new, state)]
                history[step] = np.where(is_running, new[0], 0)
        histories.append([history[step] for step in range(steps)])
        if lengths is not None:  # As in ONNX Runtime, an empty sequence ends in zeros whatever it starts in.
            state = [np.where((lengths > 0)[:, None], part, 0) for part in state]
        last_states.append(state)
    y = np.stack([h for step in zip(*histories) for h in step]).reshape(steps, directions, batch, hidden)
    last = [np.stack(parts, layout) for parts in zip(*last_states)]
    return [y.transpose(2, 0, 1, 3) if layout else y, *last]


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

    def cell(d: int, projected: Array, r: Array, bias: Array, state: list[Array]) -> list[Array]:
        def gate(total: Array, number: int, c: Array) -> Array:
            return sw.sigmoid(total if peepholes is None else total + np.split(peepholes[d], 3)[number] * c)

        h, c = state
        i, o, f, candidate = np.split(sw.linear(h, r, bias) + projected, 4, 1)
        c = gate(f, 2, c) * c + gate(i, 0, c) * np.tanh(candidate)
        return [gate(o, 1, c) * np.tanh(c), c]

    return _unrolled(cell, 4, (x, w, r, bias, lengths), [initial_h, initial_c], direction, layout)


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

    def cell(_: int, projected: Array, r: Array, bias: Array, state: list[Array]) -> list[Array]:
        (h,) = state
        new, old = np.split(projected, 3, 1), np.split(sw.linear(h, r, bias), 3, 1)
        update, reset = sw.sigmoid(new[0] + old[0]), sw.sigmoid(new[1] + old[1])
        if linear_before_reset:
            recalled = reset * old[2]
        else:
            recalled = sw.linear(reset * h, np.split(r, 3)[2], None if bias is None else np.split(bias, 3)[2])
        return [(1 - update) * np.tanh(new[2] + recalled) + update * h]

    return _unrolled(cell, 3, (x, w, r, bias, lengths), [initial_h], direction, layout)
