"""Recurrent layers: one matrix product projects the inputs of all the steps, and one loop runs them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np

import stridewise as sw
from stridewise import ShapeError
from stridewise.frontend import ACTIVATIONS, Activation, Array, Cell, Gru, Lstm, Rnn, constant, recurrence
from stridewise.onnx._operators.table import Flag, operator

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]

# The activations that take an alpha or a beta, with its default.
_ALPHAS = {
    "affine": 1.0,
    "elu": 1.0,
    "hardsigmoid": 0.2,
    "leakyrelu": 0.01,
    "scaledtanh": 1.0,
    "thresholdedrelu": 1.0,
}
_BETAS = {"affine": 0.0, "hardsigmoid": 0.5, "scaledtanh": 1.0}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each that takes an alpha or a beta uses up the next of those that are given."""
    found, unused = [], ((_ALPHAS, iter(alphas)), (_BETAS, iter(betas)))
    for name in map(str.lower, names):
        if name not in ACTIVATIONS:
            raise ValueError(f"its activation {name!r} is none of {', '.join(ACTIVATIONS)}")
        parameters = (next(given, defaults[name]) if name in defaults else 0.0 for defaults, given in unused)
        found.append(Activation(name, *parameters))
    return found


def layer(
    cell: Cell,
    inputs: tuple[Array, Array, Array, Array, Array, Array],
    initial: Sequence[Array],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float = math.inf,
    direction: Direction = "forward",
    layout: Flag = 0,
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

    if not clip > 0:
        raise ValueError(f"its clip must be positive, not {clip}")
    each, chosen = len(cell.activations), _activations(activations, activation_alpha, activation_beta)
    if len(chosen) not in (0, each * directions, each * 2):
        raise ValueError(f"it must have {each} activations for each direction, and has {len(chosen)} in all")
    by_direction = (tuple(chosen[d * each : (d + 1) * each]) or cell.activations for d in range(directions))
    cells = [replace(cell, activations=own, clip=clip) for own in by_direction]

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
    y, last = _run(cells, projected, r, lengths, state, vectors, forwards=int(direction != "reverse"))
    if lengths is not None:  # As in ONNX Runtime, an empty sequence ends in zeros whatever it starts in.
        last = [np.where((lengths > 0)[:, None, None], part, 0) for part in last]
    return [y.swapaxes(0, 1), *last] if layout else [y.swapaxes(1, 2), *(a.swapaxes(0, 1) for a in last)]


def _run(
    cells: Sequence[Cell],
    x: Array,
    r: Array,
    lengths: Array,
    state: Sequence[Array],
    vectors: Sequence[Array],
    forwards: int,
) -> tuple[Array, list[Array]]:
    """`recurrence`, with a cell for each direction. Those that differ need a loop each."""
    if cells[0] == cells[-1]:
        return recurrence(cells[0], x, r, lengths, state, vectors, forwards)
    ys, lasts = [], []
    for d, cell in enumerate(cells):
        own = slice(d, d + 1)
        first = [None if part is None else part[:, own] for part in state]
        y, last = recurrence(cell, x[:, :, own], r[own], lengths, first, [v[own] for v in vectors], 1 - d)
        ys.append(y)
        lasts.append(last)
    return np.concatenate(ys, 2), [np.concatenate(parts, 1) for parts in zip(*lasts)]


@operator("RNN", ignores=["hidden_size"], widens=True, passes_to=layer)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array = None,
    lengths: Array = None,
    initial_h: Array = None,
    **options: Any,
) -> Array:
    return layer(Rnn(), (x, w, r, bias, lengths, None), [initial_h], **options)


@operator("LSTM", ignores=["hidden_size"], widens=True, passes_to=layer)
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
    input_forget: Flag = 0,
    **options: Any,
) -> Array:
    cell = Lstm(is_coupled=bool(input_forget))
    return layer(cell, (x, w, r, bias, lengths, peepholes), [initial_h, initial_c], **options)


@operator("GRU", ignores=["hidden_size"], widens=True, passes_to=layer)
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array = None,
    lengths: Array = None,
    initial_h: Array = None,
    *,
    linear_before_reset: Flag = 0,
    **options: Any,
) -> Array:
    cell = Gru(resets_product=bool(linear_before_reset))
    return layer(cell, (x, w, r, bias, lengths, None), [initial_h], **options)
