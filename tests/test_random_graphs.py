"""Any graph gives the same values and gradients compiled as through the reference."""

import graphs
import numpy as np
import pytest
from support import TOLERANCES, normal, pick

import stridewise as sw

pytestmark = pytest.mark.kernels


def assert_same(rng, fn, arguments, graph):
    reference = sw.compile(fn, reference=True)
    tolerance = 10 * TOLERANCES[np.dtype(graph.dtype).name]

    def nudged():
        shakes = (1 + rng.standard_normal(x.shape) * tolerance / 100 for x in arguments)
        return reference(*((x * shake).astype(x.dtype) for x, shake in zip(arguments, shakes)))

    results = zip(sw.compile(fn)(*arguments), reference(*arguments), strict=True)
    for number, (got, want) in enumerate(results):
        assert (got.dtype, got.shape, got.strides) == (want.dtype, want.shape, want.strides), str(graph)
        error, bound = abs(got - want).max(), tolerance * max(1, abs(want).max())
        if not error <= bound:  # At a tie or a kink, the last bits move the reference just as far.
            bound += 4 * max(abs(nudged()[number] - want).max() for _ in range(20))
        assert error <= bound, f"result {number} of\n{graph}"


def check(rng, graph):
    assert_same(rng, graph, graph.arguments, graph)
    count = len(graph.arguments)
    dy = [normal(rng, y.shape, y.dtype, None) for y in sw.compile(graph, reference=True)(*graph.arguments)]

    def values_and_gradients(*arrays):
        y, pullback = sw.vjp(graph, *arrays[:count])
        return [*y, *pullback(list(arrays[count:]))]

    assert_same(rng, values_and_gradients, [*graph.arguments, *dy], graph)


@pytest.mark.draws(8)
def test_recomputing_and_sharing_passes_at_any_size(rng, monkeypatch):
    for module in ("recompute", "merge"):
        monkeypatch.setattr(f"stridewise.graph.{module}._LEAST_SIZE", 2)
    test_values_and_gradients_match_the_reference(rng)


@pytest.mark.draws(8)
def test_values_and_gradients_match_the_reference(rng):
    check(rng, graphs.Graph(rng, pick(rng, np.float32, np.float64), size=int(rng.integers(3, 12))))


@pytest.mark.slow
@pytest.mark.draws(1)
@pytest.mark.parametrize("name", graphs.RECIPES)
def test_each_operation_among_others(rng, name):
    check(rng, graphs.having(rng, name, size=6))


@pytest.mark.slow
@pytest.mark.parametrize("name", graphs.SPATIAL | graphs.REDUCTIONS | graphs.MOVES)
def test_each_kernel_alone(rng, name):
    """It needs no PyTorch and compiles little, so an emulator can run it."""
    check(rng, graphs.having(rng, name, size=1))


def test_the_graphs_cover_every_public_operation():
    operations = {name for name in sw.__all__ if ".ops." in getattr(getattr(sw, name), "__module__", "")}
    assert operations - graphs.RECIPES.keys() == {"conv_algorithms"}


def test_a_small_error_is_noticed(rng):
    graph = graphs.Graph(rng, np.float64, size=4)
    scales = iter([1 + 1e-7, 1])  # For the compiled function, which is traced first, and for the reference.

    def fn(*arguments):
        scale = next(scales, 1)
        return [(y + 9) * scale for y in graph(*arguments)]

    with pytest.raises(AssertionError, match="result 0"):
        assert_same(rng, fn, graph.arguments, graph)
