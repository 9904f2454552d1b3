"""Any graph gives the same values and gradients compiled as through the reference."""

import graphs
import numpy as np
import pytest
from common import OPERATIONS, assert_close, normal, pick
from terms import allowed_error, term_sizes, unit

import stridewise as sw

pytestmark = pytest.mark.kernels


def assert_same(rng, fn, arguments, graph):
    reference = sw.compile(fn, reference=True)

    def nudged():
        shakes = (1 + rng.uniform(-1, 1, x.shape) * unit(x.dtype) for x in arguments)
        return reference(*((x * shake).astype(x.dtype) for x, shake in zip(arguments, shakes)))

    results = zip(sw.compile(fn)(*arguments), reference(*arguments), term_sizes(fn, *arguments), strict=True)
    for number, (got, want, sizes) in enumerate(results):
        assert (got.dtype, got.shape, got.strides) == (want.dtype, want.shape, want.strides), str(graph)
        if (abs(got - want) > allowed_error(sizes, got.dtype)).any():
            # At a tie or a kink, the last bits move that element of the reference beyond its bound too.
            moves = np.max([abs(nudged()[number] - want) for _ in range(20)], 0) / unit(got.dtype)
            sizes = np.where(moves > 4 * sizes, 4 * moves, sizes)
        try:
            assert_close(got, want, sizes)
        except AssertionError as error:
            raise AssertionError(f"result {number} of\n{graph}\n{error}") from None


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
