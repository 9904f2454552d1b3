"""A plan that was made at one size is right at every other that it serves.

At each size, a function that has met other sizes must give the reference's values, and just the bits or the
error of a fresh function, which is planned with plain ints.
"""

import contextlib
import io
import math
import re

import graphs
import numpy as np
import onnx_support
import pytest
from common import assert_agrees_with_reference, compile_with_symbols, normal, pick
from elastic_graphs import ElasticGraph, like

import stridewise as sw
from stridewise.ir.symbolic import SymInt

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore:.* has been traced for")]

MOST_ELEMENTS = 100_000
# Each has kernels or shape rules of its own.
FAMILIES = {
    "convolution": ["conv", "conv_transpose", "conv_grad_weight"],
    "named algorithm": ["direct", "unfolded", "fft"],
    "winograd": ["winograd"],
    "pooling": ["max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool", "fold"],
    "resizing": ["upsample", "upsample", "grid_sample"],
    "norm": ["batch_norm_train", "instance_norm", "group_norm", "layer_norm"],
    "reduction": ["softmax", "log_softmax", "sum", "var", "argmax", "gate"],
    "product": ["matmul", "linear"],
    "pad and gather": ["pad", "take", "scatter"],
    "join": ["concatenate", "stack", "split"],
    "view": ["slice", "reshape", "transpose", "flip", "diff"],
    "broadcast": ["add", "where"],
}


class _UnplannedError(Exception):
    pass


def outcome(function, *arrays):
    """All that a caller can tell of the results, or the error."""
    try:
        return [(y.dtype, y.shape, y.strides, y.tobytes()) for y in function(*arrays)]
    except (sw.ShapeError, IndexError) as error:
        return re.sub(r"holds -?\d+", "holds one", repr(error))  # A kernel may meet any bad index first.


class Sweep:
    """Calls one compiled function at many sizes. `shapes(lengths)` gives those of its arguments."""

    def __init__(self, rng, fn, examples, shapes, title=""):
        self.rng, self.fn, self.examples, self.shapes, self.title = rng, fn, examples, shapes, title
        self.layout = pick(rng, "first", "last")
        self.met, self.reuses, self._may_plan = [], 0, True
        self.compiled = compile_with_symbols(self._traced, [range(x.ndim) for x in examples])

    def _traced(self, *arrays):
        if not self._may_plan:
            raise _UnplannedError
        return self.fn(*arrays)

    def _arrays(self, shapes):
        return [like(self.rng, x, shape, self.layout) for x, shape in zip(self.examples, shapes)]

    def is_served(self, lengths):
        """Whether the guards of an earlier plan hold."""
        arrays, self._may_plan = self._arrays(self.shapes(lengths)), False
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                return bool(self.compiled.explain(*arrays))
        except _UnplannedError:
            return False
        finally:
            self._may_plan = True

    def fits(self, lengths):
        return max(map(math.prod, self.shapes(lengths))) <= MOST_ELEMENTS

    def check(self, shapes):
        arrays, story = self._arrays(shapes), f"{self.title}\n{self.layout} at {shapes}, after {self.met}"
        with sw.profile() as profile:
            got = outcome(self.compiled, *arrays)
        fresh = outcome(sw.compile(self.fn), *arrays)
        if isinstance(got, str) or isinstance(fresh, str):
            assert got == fresh, story
            assert got == outcome(sw.compile(self.fn, reference=True), *arrays), story
        else:
            differing = [number for number, y in enumerate(got) if y != fresh[number]]
            assert not differing, f"other bits than a fresh function's, in {story}"
            assert_agrees_with_reference(self.rng, self.compiled(*arrays), self.fn, arrays, story)
            self.reuses += not profile.plans and shapes[0] not in self.met
        self.met.append(shapes[0])

    def at(self, lengths, changes=()):
        lengths = moved(lengths, changes)
        if self.fits(lengths):
            self.check(self.shapes(lengths))

    def edge(self, lengths, axis, far):
        """Bisects towards `far`, for the last length that a plan serves and the first that none does."""
        near = lengths[axis]
        while far > near and not self.fits(moved(lengths, {axis: far})):
            far = (near + far) // 2
        if self.is_served(moved(lengths, {axis: far})):
            return [far]
        while abs(far - near) > 1:
            middle = (near + far) // 2
            near, far = (middle, far) if self.is_served(moved(lengths, {axis: middle})) else (near, middle)
        return [near, far]

    def run(self, lengths, free):
        """`free` has the axes of `lengths` that may change."""
        rng, spatial = self.rng, [axis for axis in free if axis > 1]
        start = moved(lengths, dict.fromkeys(spatial, lengths[-1]))  # Equal lengths, which then differ.
        start = start if self.fits(start) else lengths
        self.check(self.shapes(start))
        for far in (2, 300):
            axis = pick(rng, *free)
            for length in set(self.edge(start, axis, far)) - {start[axis]}:
                self.at(start, {axis: length})
        # Kernels take their last, partial tile at run time, so its edge need not be a class's.
        axis, tiles = pick(rng, *spatial or free), pick(rng, 4, 6, 8, 16, 32) * pick(rng, 1, 2)
        for length in (tiles, tiles + pick(rng, -1, 1)):
            self.at(start, {axis: length})
        for length in (0, 1):
            self.at(start, {pick(rng, *free): length})
        self.at(start, {axis: int(rng.integers(2, 2 * start[axis] + 1)) for axis in free})
        # One argument alone changes, so that it broadcasts or does not fit.
        shapes = self.shapes(start)
        number = rng.integers(len(shapes))
        if shape := shapes[number]:
            axis = rng.integers(len(shape))
            shapes[number] = moved(shape, {axis: pick(rng, 1, shape[axis] + 1)})
            self.check(shapes)
        self.assert_reuses(start, free)

    def assert_reuses(self, start, free):
        """A class may take every second length or fewer, so that the sizes so far may all have missed it."""
        nearby = (moved(start, {axis: start[axis] + step}) for step in range(-4, 17) for axis in free)
        new = (lengths for lengths in nearby if min(lengths) > 1 and lengths not in self.met)
        if not self.reuses and (served := next(filter(self.is_served, new), None)):
            self.check(self.shapes(served))
        assert self.reuses, f"every size was planned anew: {self.met} in\n{self.title}"


def moved(lengths, changes):
    return tuple(dict(changes).get(axis, length) for axis, length in enumerate(lengths))


def sweep_values(rng, graph):
    sweep = Sweep(rng, graph, graph.arguments, lambda lengths: graph.shapes(lengths)[0], graph)
    sweep.run(graph.lengths, graph.free)


def sweep_gradients(rng, graph):
    count = len(graph.arguments)

    def values_and_gradients(*arrays):
        y, pullback = sw.vjp(graph, *arrays[:count])
        return [*y, *pullback(list(arrays[count:]))]

    def shapes(lengths):
        arguments, results = graph.shapes(lengths)
        return arguments + results

    dy = [normal(rng, shape, graph.dtype) for shape in graph.shapes(graph.lengths)[1]]
    Sweep(rng, values_and_gradients, [*graph.arguments, *dy], shapes, graph).run(graph.lengths, graph.free)


@pytest.mark.draws(1)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_its_gradients(rng, family, on_cpu):
    recipes = [name for name in FAMILIES[family] if on_cpu or name not in ("winograd", "fft")] or ["conv"]
    sweep_gradients(rng, graphs.having(rng, pick(rng, *recipes), size=1, kind=ElasticGraph))


@pytest.mark.draws(2)
@pytest.mark.parametrize("sweep", [sweep_values, sweep_gradients])
def test_random_graphs(rng, sweep):
    sweep(rng, ElasticGraph(rng, pick(rng, np.float32, np.float64), size=int(rng.integers(3, 7))))


@pytest.mark.draws(1)
@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_recurrent_layers(rng, operator, gates):
    hidden = pick(rng, 3, 16, 20)
    weights = {name: normal(rng, (2, gates * hidden, n)) / n for name, n in (("w", 5), ("r", hidden))}

    def model(steps, batch):
        layer = f'y, h = {operator}<hidden_size = {hidden}, direction = "bidirectional">(x, w, r)'
        ports = f"(float[{steps}, {batch}, 5] x) => (float[?, ?, ?, ?] y, float[?, ?, ?] h)"
        return onnx_support.model(f"{ports} {{{layer}}}", **weights)

    def run(session):
        return lambda x: session.run(None, {"x": x})

    proto, plans = model("T", "N"), 0
    ours, oracle = run(onnx_support.load(proto)), run(onnx_support.oracle(proto))
    sizes = [(6, 6), (0, 3), (3, 0), (1, 3), (5, 1), *((n, 6) for n in rng.integers(2, 40, 3).tolist())]
    sizes += [(7, batch) for batch in range(2, 6)]
    for size in sizes:
        x = normal(rng, (*size, 5))
        with sw.profile() as profile:
            got = outcome(ours, x)
        plans += profile.plans
        assert got == outcome(run(onnx_support.load(model(*size))), x), size
        if x.size:
            onnx_support.assert_same_outputs(ours(x), oracle(x))
    assert plans < len(sizes)


def sweep_of_a_slice(rng):
    """With no guard on where it ends, the slice takes all of a longer axis: wrong, but within bounds."""
    lengths = 3, 2, 5
    Sweep(rng, lambda x: [x[..., :6] * 2], [normal(rng, lengths)], lambda n: [n]).run(lengths, [2])


def test_a_missing_guard_is_noticed(rng, monkeypatch):
    sweep_of_a_slice(rng)
    keep_side = SymInt._keep_side
    monkeypatch.setattr(SymInt, "_keep_side", lambda size, edge: edge in (6, 7) or keep_side(size, edge))
    with pytest.raises(AssertionError, match="other bits than a fresh"):
        sweep_of_a_slice(rng)


def test_a_plan_for_each_size_is_noticed(rng):
    sweep = Sweep(rng, lambda x: [x * int(x.size)], [normal(rng, (3, 2, 5))], lambda n: [n])
    with pytest.raises(AssertionError, match="every size was planned anew"):
        sweep.run((3, 2, 5), [2])
