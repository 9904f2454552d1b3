"""Random graphs that take many sizes.

A graph's *lengths* are the shape of its first argument, and some of those axes are *free*. An axis of a later
argument *follows* the axis of the value that it was made to fit, as a skip connection's width does.
"""

import contextlib

import graphs
import numpy as np
from common import laid_out

import stridewise as sw
from stridewise.frontend import Spec, tracing


class ElasticGraph(graphs.Graph):
    """It keeps only the nodes that also work at other lengths."""

    def _first_shape(self):
        """The free lengths are unlike any that a recipe picks, so that a weight seldom follows by chance."""
        rank, self._leaders = self.pick(1, 2, 2, 2, 3), {}
        channels = self.pick(1, 3, 4, 8, *[16, 20, 36] * (rank < 3))
        self.lengths = 7, channels, *[(43,), (14, 18), (6, 11, 10)][rank - 1]
        self.free = [axis for axis in range(rank + 2) if axis != 1 or not self.rng.integers(5)]
        self._other_lengths = [n + 6 * (axis in self.free) for axis, n in enumerate(self.lengths)]
        return self.lengths

    def _admit(self, function, operands, leaves):
        source, shapes = operands[0], self._shapes(self._other_lengths)
        moving = {n: axis for axis, n in enumerate(self.values[source].shape) if n != shapes[source][axis]}
        for leaf in range(leaves, len(self.values)):
            self._leaders[leaf] = source, [moving.get(n) for n in self.values[leaf].shape]
            if moving.keys() & self.values[leaf].shape and leaf not in self._arguments:
                self._arguments.append(leaf)
        self._result_shape(function, operands, shapes)

    def _result_shape(self, function, operands, shapes):
        """Adds the shapes of its new operands to `shapes`."""
        for leaf in set(operands) - shapes.keys():
            source, axes = self._leaders[leaf]
            own = self.values[leaf].shape
            shapes[leaf] = tuple(n if axis is None else shapes[source][axis] for n, axis in zip(own, axes))
        with tracing() as argument:
            return function(*(argument(Spec.dense(shapes[n], np.dtype(self.dtype))) for n in operands)).shape

    def _shapes(self, lengths):
        """Of each value. From a node that refuses its operands on, they are those that the graph grew at."""
        shapes = {0: tuple(lengths)}
        with contextlib.suppress(sw.ShapeError, IndexError):
            for number, _, function, operands in self._nodes:
                shapes[number] = self._result_shape(function, operands, shapes)
        grown = self.values[: self._activations[-1] + 1]
        return {number: x.shape for number, x in enumerate(grown)} | shapes

    def shapes(self, lengths):
        """Those of the arguments, and those of the results."""
        shapes = self._shapes(lengths)
        return [shapes[n] for n in self._arguments], [shapes[n] for n in self._results]


def like(rng, x, shape, layout):
    """An array of another shape, with values drawn from those of `x`."""
    values = rng.choice(x.ravel(), shape)
    return laid_out(rng, (values * rng.uniform(0.9, 1.1, shape)).astype(x.dtype), layout)
