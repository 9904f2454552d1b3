"""Outside `compile`, an operation that meets the same traced arrays again is not traced again."""

import numpy as np

import stridewise as sw
from stridewise.graph.eager import operation


def counted(formula):
    calls = []

    @operation("x", floats=("gain",))
    def scaled(x, gain, *, out=None):
        calls.append(gain)
        return formula(x, gain)

    return scaled, calls


def test_the_formula_runs_once_and_its_numbers_keep_their_places():
    scaled, calls = counted(lambda x, gain: x * gain * 10.0)
    for x, after in ((1.0, 2.0), (3.0, 5.0), (4.0, 7.0)):
        value, slope = sw.value_and_grad(lambda x, after: (scaled(x, 0.5) * after).sum())(
            np.full(2, x), after
        )
        assert (value, *slope) == (10 * x * after, 5 * after, 5 * after)
    assert calls == [0.5]


def test_other_floats_give_other_results():
    scaled, _ = counted(lambda x, gain: x * gain)
    for gain in (2.0, 3.0):
        assert sw.grad(lambda x, gain: scaled(x, gain).sum())(np.ones(1), gain) == gain
    for position in (0, 1):
        loss = sw.value_and_grad(lambda gains, x, i: scaled(x, gains[i]).sum(), (0, 1))
        assert loss((2.0, 3.0), np.ones(1), position)[0] == 2 + position


def test_a_formula_that_reads_an_array_of_its_own_runs_every_time():
    table = np.ones(1)
    scaled, _ = counted(lambda x, gain: x * table)
    for table[0] in (2.0, 3.0):
        assert sw.grad(lambda x: scaled(x, 1.0).sum())(np.ones(1)) == table
