"""Where intermediate arrays are placed."""

import itertools

import pytest

from stridewise.ir.size_function import settle
from stridewise.ir.symbolic import ShapeEnv
from stridewise.ir.templates import fill
from stridewise.passes.plan_memory import LiveRange, place, place_symbolic

pytestmark = pytest.mark.cpu


@pytest.mark.draws(20)
def test_arrays_that_live_at_once_never_overlap_or_cross_the_workspaces_end(rng):
    def live_range():
        return LiveRange(
            int(rng.integers(1, 2 ** rng.integers(1, 14))), *sorted(rng.integers(30, size=2).tolist())
        )

    live_ranges, held = [live_range() for _ in range(60)], [live_range() for _ in range(rng.integers(6))]
    *starts, workspace = itertools.accumulate((-(-x.size // 64) * 64 for x in held), initial=0)
    offsets = place(live_ranges, list(zip(starts, held)), workspace)
    placed = list(zip(offsets + starts, live_ranges + held))
    assert all(at >= 0 and at % 64 == 0 and not at < workspace < at + x.size for at, x in placed)
    for (a, x), (b, y) in itertools.combinations(placed, 2):
        assert x.last < y.first or y.last < x.first or a + x.size <= b or b + y.size <= a


@pytest.mark.draws(10)
def test_symbolic_offsets_keep_arrays_apart_and_inside_the_block_at_any_sizes(rng):
    def draw_sizes():
        return tuple(int(2 ** rng.uniform(1, 22)) for _ in range(40))

    env, lives = ShapeEnv(draw_sizes()), [sorted(rng.integers(30, size=2).tolist()) for _ in range(40)]
    function, tree = settle(env, place_symbolic([LiveRange(n, *live) for n, live in zip(env.inputs, lives)]))
    for sizes in (draw_sizes() for _ in range(10)):
        offsets, end = fill(tree, function(sizes))
        placed = [(at, LiveRange(n, *live)) for at, n, live in zip(offsets, sizes, lives)]
        assert all(at % 64 == 0 and 0 <= at <= end - x.size for at, x in placed)
        for (a, x), (b, y) in itertools.combinations(placed, 2):
            assert x.last < y.first or y.last < x.first or a + x.size <= b or b + y.size <= a


def test_a_smaller_array_is_centred_on_a_larger_one():
    assert place([LiveRange(256, 0, 1), LiveRange(1024, 2, 3), LiveRange(512, 1, 2)]) == [384, 0, 1024]
