"""Symbols follow Python's integers, and their guards hold just where every comparison comes out the same."""

import math
import operator
import random

import numpy as np
import pytest

from stridewise import TracingError
from stridewise.ir.size_function import settle
from stridewise.ir.symbolic import ShapeEnv, deferred, hint, is_static, less, maximum, minimum, select
from stridewise.ir.templates import Words, fill

ARITHMETIC = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.floordiv,
    operator.mod,
    minimum,
    maximum,
    less,
]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]


def program(seed, sizes):
    """Random arithmetic on the sizes: its values, and the outcomes of a few comparisons among them."""
    rng, values = random.Random(seed), list(sizes)

    def operand():
        return rng.choice(values) if rng.random() < 0.7 else rng.choice([-3, -1, 1, 2, 4, 6, 12])

    for _ in range(12):
        values.append(rng.choice(ARITHMETIC)(rng.choice(values), operand()))
    return values, [rng.choice(COMPARISONS)(rng.choice(values), operand()) for _ in range(2)]


def test_the_function_gives_what_plain_integers_give_wherever_its_guards_hold():
    rng, served, refused = random.Random(0), 0, 0
    for seed in range(400):
        env = ShapeEnv((rng.randint(2, 9), rng.randint(2, 9)))
        try:
            symbols, outcomes = program(seed, env.inputs)
        except ZeroDivisionError:
            continue
        function, tree = settle(env, symbols)
        for sizes in ((rng.randint(-2, 12), rng.randint(-2, 12)) for _ in range(12)):
            try:
                expected = program(seed, sizes)
            except ZeroDivisionError:
                continue
            values = function(sizes)
            assert (values is not None) == (expected[1] == outcomes), (seed, sizes)
            assert values is None or fill(tree, values) == expected[0], (seed, sizes)
            served, refused = served + (values is not None), refused + (values is None)
    assert min(served, refused) > 500


@pytest.mark.parametrize(
    "use",
    [
        int,
        float,
        range,
        np.arange,
        np.zeros,
        np.asarray,
        lambda n: "ab"[:n],
        lambda n: np.float32(2) * n,
        math.sqrt,
    ],
)
def test_whatever_needs_a_number_specialises(use):
    env = ShapeEnv((5,))
    assert repr(use(env.inputs[0])) == repr(use(5))
    function, _ = settle(env, ())
    assert [n for n in range(10) if function((n,))] == [5]


def test_equal_formulas_are_one_symbol_and_need_no_guard():
    h, w = (env := ShapeEnv((5, 7))).inputs
    assert (h + 2) * (w + 2) * 64 // (2 * w + 4) is 32 * h + 64
    assert is_static(h * w * 384 // (w * h))
    assert is_static((4 * h + 3) % 2)
    assert hint(select(less(h, w), h, w)) == 5
    assert settle(env, ())[0]((100, 3))


def test_a_deferred_function_runs_for_each_size_and_its_flags_are_guarded():
    table = deferred(lambda n: (np.arange(n), n * n, n > 10))
    env = ShapeEnv((5,))
    array, square, is_long = table(env.inputs[0] + 1)
    function, tree = settle(env, (array, Words.of([1, square])))
    assert is_long is False
    assert [x.tolist() for x in fill(tree, function((2,)))] == [[0, 1, 2], [1, 9]]
    assert function((10,)) is None


def test_a_settled_plan_takes_no_new_guard():
    env = ShapeEnv((5,))
    assert env.inputs[0] > 2
    settle(env, ())
    assert env.inputs[0] > 1
    with pytest.raises(TracingError, match="settled"):
        bool(env.inputs[0] > 3)


@pytest.mark.parametrize("kind", [np.int64, type("Subclass", (int,), {})])
def test_an_extreme_of_a_symbol_and_any_kind_of_integer_is_a_number(kind):
    (size,) = ShapeEnv((5,)).inputs
    assert minimum(kind(2), size) < maximum(size, kind(9)) - 6
