"""Connectionist temporal classification (Graves and others, 2006): a sum over all alignments of a target.

An alignment walks through the *states* blank, first label, blank, second label, ..., blank. At each step it
stays, moves on by one, or skips a blank between labels that differ. The states are held as *pairs*: pair i
has the ith label, counted from 1, and the blank after it. Pair 0 has no label. The inputs are:

- emissions, (steps, batch, pairs): the log probability of each pair's label, and in pair 0 of a blank
- skips, (batch, pairs): whether an alignment may skip each pair's blank
- the number of steps and of labels in each sequence, both (batch,)
"""

from __future__ import annotations

import numpy as np

from ..ir.dtypes import DType
from ..ir.node import Array, Host, Node, Primitive, Spec, apply
from .sizes import FromSizes, counting

# The number of pairs is a multiple of this, so that a kernel needs no partial vectors.
PAIR_MULTIPLE = 8
# What the cost counts for a state: an exponential and a logarithm.
_STATE_OPERATIONS = 80

LABEL, BLANK = 0, 1


class Trellis(Primitive):
    """The forward or backward variables as logarithms, with the axes (steps + 1, batch, 2, pairs).

    Forward, row t sums the ways to arrive at a state in step t. Backward, row t + 1 sums the ways to finish
    from a state in step t. Neither has that step's own emission. Rows past a sequence's end are -inf.
    """

    is_backward: bool
    wide: DType  # These logarithms reach thousands, and their differences are what counts.
    is_residual = True

    def infer(self, *inputs: Node) -> Spec:
        steps, batch, pairs = inputs[0].shape
        return Spec.dense((steps + 1, batch, 2, pairs), self.wide, (1, 0, 2, 3))

    def reference(self, *arrays: Host) -> Host:
        emissions, skips, input_lengths, target_lengths = arrays
        steps, batch, pairs = emissions.shape
        by_state = np.stack(np.broadcast_arrays(emissions, emissions[..., :1]), -1).reshape(
            steps, batch, 2 * pairs
        )
        y = np.full((steps + 1, batch, 2 * pairs), -np.inf)
        for n, (length, labels) in enumerate(zip(input_lengths, target_lengths)):
            states = slice(1, 2 * labels + 2)
            rows, emitted = y[: length + 1, n, states], by_state[:length, n, states]
            may_skip = (np.arange(2 * pairs) % 2 == BLANK) & skips[n].repeat(2)
            may_skip = may_skip[states][1:-1]
            if self.is_backward:
                rows, emitted, may_skip = rows[::-1, ::-1], emitted[::-1, ::-1], may_skip[::-1]
            rows[0, :2] = 0
            for t, emission in enumerate(emitted):
                rows[t + 1] = before = rows[t] + emission
                rows[t + 1, 1:] = np.logaddexp(before[1:], before[:-1])
                rows[t + 1, 2:] = np.logaddexp(rows[t + 1, 2:], np.where(may_skip, before[:-2], -np.inf))
        return y.reshape(steps + 1, batch, pairs, 2).swapaxes(2, 3).astype(self.wide)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        raise NotImplementedError("ctc_loss has no second derivative")

    def flops(self, node: Node) -> int:
        return _STATE_OPERATIONS * node.size

    def label(self) -> str:
        return f"ctc {'backward' if self.is_backward else 'forward'} variables"


class Ctc(Primitive):
    """The log likelihood of each target, which is the backward variable of the first blank in row 0."""

    wide: DType

    def infer(self, *inputs: Node) -> Spec:
        return Spec.dense(inputs[0].shape[1:2], inputs[0].dtype)

    def reference(self, *arrays: Host) -> Host:
        return Trellis(True, self.wide).reference(*arrays)[0, :, BLANK, 0].astype(arrays[0].dtype)

    def gradient(self, position: int, dy: Array, y: Array, *inputs: Array) -> Array:
        """Each emission's is the probability that an alignment uses it: NaN if there is none."""
        emissions, *others = inputs
        (steps, _, pairs), input_lengths = emissions.shape, others[1]
        forward, backward = (emissions.apply(Trellis(back, self.wide), *others) for back in (False, True))
        likelihood = backward[0, :, BLANK, :1]
        # Most states are so unlikely that they would be denormals, which are slow, here or times dy.
        least = float(np.log(np.finfo(dy.dtype).tiny / np.finfo(dy.dtype).eps))

        def visits(state: int, emitted: Array) -> Array:
            through = forward[:-1, :, state] + backward[1:, :, state] + emitted.astype(self.wide)
            logarithm = (through - likelihood).astype(dy.dtype)
            return np.where(logarithm < least, 0, np.exp(logarithm.clip(least)))

        # `table` would make constants of plain sizes here, and so each length a graph of its own.
        times, places = (
            dy.with_node(apply(FromSizes(counting, (n,), (n,), np.dtype(np.int32)))) for n in (steps, pairs)
        )
        blanks = visits(BLANK, emissions[..., :1]).sum(2, keepdims=True)
        counts = (times[:, None] < input_lengths) & (dy != 0)  # A loss that is left out spreads no NaN.
        shares = np.where(places == 0, blanks, visits(LABEL, emissions))
        return np.where(counts[..., None], shares * dy[:, None], 0)
