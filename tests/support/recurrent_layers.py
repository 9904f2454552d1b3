"""Recurrent layers as functions of traced arrays, for the tests of their kernels."""

import numpy as np

from stridewise.frontend import Gru, Lstm, Rnn, recurrence

CELLS = {
    "lstm": Lstm(),
    "rnn": Rnn(),
    "gru": Gru(resets_product=True),
    "gru in two stages": Gru(resets_product=False),
}


def layer(cell, hidden, lengths=None):
    """A bidirectional one with seeded weights, for x of shape (steps, batch, features)."""

    def apply(x):
        rng, columns = np.random.default_rng(0), cell.stages[-1].stop * hidden

        def weights(*shape):
            return x.constant((rng.standard_normal(shape) / shape[-1] ** 0.5).astype(x.dtype))

        projected = (x @ weights(2 * columns, x.shape[2]).T).reshape(*x.shape[:2], 2, columns)
        ends = None if lengths is None else x.constant(np.int32(lengths))
        return recurrence(cell, projected, weights(2, columns, hidden), ends, [None] * cell.states, [], 1)

    return apply
