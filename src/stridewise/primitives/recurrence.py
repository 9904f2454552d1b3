"""A recurrent layer's loop over time. The input's projection is an ordinary matrix product before it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..ir.node import Array, Host, Node, Primitive, Spec
from .cells import Cell, Functions, Terms
from .elementwise import REFERENCES

# What the cost counts for a gate's activation and its share of the cell's arithmetic.
_GATE_OPERATIONS = 30


class Recurrence(Primitive):
    """Runs a cell over the steps of each sequence, in each direction. The inputs are:

    - x, the projected input: (steps, batch, directions, gates * hidden)
    - r, the recurrent weights: (directions, gates * hidden, hidden)
    - lengths, integers: (batch, directions)
    - each array of the first state: (batch, directions, hidden)
    - each of the cell's vectors: (directions, hidden)

    The result is (steps + states, batch, directions, hidden): the hidden values of each step, and then the
    last state. A step past a sequence's length gives zeros, and leaves the state as it is.
    """

    cell: Cell
    forwards: int  # So many directions run from the first step to the last, and the others back.

    def infer(self, *inputs: Node) -> Spec:
        x, r, *_ = inputs
        return Spec.dense((x.shape[0] + self.cell.states, *x.shape[1:3], r.shape[2]), x.dtype)

    def reference(self, *arrays: Host) -> Host:
        x, r, lengths, *others = arrays
        cell, steps = self.cell, len(x)
        y = np.zeros((steps + cell.states, *x.shape[1:3], r.shape[2]), x.dtype)
        for d, weights in enumerate(r.astype(np.float64)):
            state = [part[:, d].astype(np.float64) for part in others[: cell.states]]
            vectors = [vector[d] for vector in others[cell.states :]]
            for t in range(steps) if d < self.forwards else reversed(range(steps)):
                new = next_state(cell, REFERENCES, x[t, :, d], weights, state, vectors)
                is_running = t < lengths[:, d, None]
                state = [np.where(is_running, now, before) for now, before in zip(new, state)]
                y[t, :, d] = np.where(is_running, new[0], 0)
            y[steps:, :, d] = state
        return y

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        raise NotImplementedError(f"{self.label()} has no gradient: recurrent layers are for inference only")

    def flops(self, node: Node) -> int:
        return node.inputs[0].size * (2 * node.shape[3] + _GATE_OPERATIONS)

    def label(self) -> str:
        return self.cell.name


def next_state(
    cell: Cell, f: Functions, x: Array, r: Array, state: Sequence[Array], vectors: Sequence[Array]
) -> list[Array]:
    """One step in one direction, on whole arrays: x is (batch, gates * hidden), and r as for a direction."""
    hidden = r.shape[1]

    def by_gate(array: Array, gates: range) -> list[Array]:
        return [array[:, gate * hidden : (gate + 1) * hidden] for gate in gates]

    values: list[Array] = []
    for stage, gates in enumerate(cell.stages):
        product = (values or state)[0] @ r[gates.start * hidden : gates.stop * hidden].T
        terms = Terms(by_gate(x, gates), by_gate(product, range(len(gates))), state, values, vectors)
        values = cell.formula(stage, f, terms)
    return values
