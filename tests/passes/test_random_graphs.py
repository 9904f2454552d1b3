"""Any graph gives the same values and gradients compiled as through the reference."""

import graphs
import numpy as np
import pytest
from common import OPERATIONS, assert_agrees_with_reference, normal, pick

import stridewise as sw

pytestmark = pytest.mark.kernels


def assert_same(rng, fn, arguments, graph):
    assert_agrees_with_reference(rng, sw.compile(fn)(*arguments), fn, arguments, graph)


def check(rng, graph):
    assert_same(rng, graph, graph.arguments, graph)
    count = len(graph.arguments)
    dy = [normal(rng, y.shape, y.dtype, None) for y in sw.compile(graph, reference=True)(*graph.arguments)]

    def values_and_gradients(*arrays):
        y, pullback = sw.vjp(graph, *arrays[:count])
        return [*y, *pullback(list(arrays[count:]))]

    assert_same(rng, values_and_gradients, [*graph.arguments, *dy], graph)


@pytest.mark.draws(8)
def test_rematerialization_and_loop_fusion_at_any_size(rng, monkeypatch):
    for module in ("rematerialize", "fuse_loops"):
        monkeypatch.setattr(f"stridewise.passes.{module}._LEAST_SIZE", 2)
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
    assert set(OPERATIONS) - graphs.RECIPES.keys() == set()


def test_a_small_error_is_noticed(rng):
    graph = graphs.Graph(rng, np.float64, size=4)
    scales = iter([1 + 1e-11, 1])  # For the compiled function, which is traced first, and for the reference.

    def fn(*arguments):
        scale = next(scales, 1)
        return [(y + 9) * scale for y in graph(*arguments)]

    with pytest.raises(AssertionError, match="result 0"):
        assert_same(rng, fn, graph.arguments, graph)
