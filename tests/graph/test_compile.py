import collections
import copy
import gc
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from common import assert_gives, assert_is_result, normal, run_python

import stridewise as sw

Pair = collections.namedtuple("Pair", "first second")


def counted(fn):
    """`fn` compiled, and a list that grows each time it is traced."""
    traces = []

    def wrapper(*args, **kwargs):
        traces.append(1)
        return fn(*args, **kwargs)

    return sw.compile(wrapper), traces


def test_arguments_and_results_nest():
    @sw.compile
    def fn(params, x, *, name):
        return {"y": Pair(x * params["w"][0], [params["w"][1] + 1]), "name": name, "nothing": None}

    result = fn({"w": [np.full(2, 3.0), np.zeros(1)]}, np.ones(2), name="n")
    assert sw.tree_map(lambda leaf: np.asarray(leaf).tolist(), result) == {
        "y": Pair([3, 3], [[1]]),
        "name": "n",
        "nothing": None,
    }
    assert isinstance(result["y"], Pair)


def test_floats_and_arrays_are_read_afresh_and_floats_never_widen():
    fn, traces = counted(lambda x, rate, step: x * (rate / 2) + step.astype(x.dtype))
    x = np.ones(3, np.float32)
    for rate, step in ((2.0, 0), (np.float64(4), 1), (np.float32(6), 2)):
        y = fn(x, rate, np.array(step))
        assert (y[0], y.dtype) == (rate / 2 + step, np.float32)
    assert len(traces) == 1


def test_ints_bools_and_shapes_trace_again():
    fn, traces = counted(lambda x, n: x * (10 if n is True else n))
    assert [fn(np.ones(size), n)[0] for size, n in ((1, 1), (1, True), (1, 2), (2, 2), (1, 1))] == [
        1,
        10,
        2,
        2,
        1,
    ]
    assert len(traces) == 4


def test_repeated_tracing_warns_once_and_names_the_argument():
    fn = sw.compile(lambda x, options: x + options["step"])
    with pytest.warns(RuntimeWarning, match=r"values of `options\['step'\]`.*0-d array") as caught:
        assert [fn(np.zeros(1), {"step": step})[0] for step in range(20)] == list(range(20))
    assert [warning.filename for warning in caught] == [__file__]


def test_reading_many_shapes_warns_once_at_the_users_line():
    fn = sw.compile(lambda x: x / len(x))
    with pytest.warns(RuntimeWarning, match="32 shapes or layouts of `x`: reading a `shape`") as caught:
        assert [fn(np.full(n, 2.0 * n))[0] for n in range(1, 80)] == [2] * 79
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reference", [False, True])
def test_many_shapes_earn_no_warning_if_none_is_read(reference):
    fn = sw.compile(lambda x: x.reshape(-1, 1).mean(), reference=reference)
    assert [fn(np.full(n, 2.0)) for n in range(1, 80)] == [2] * 79


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_constants_are_copied_once_for_all_shapes(wrap):
    w = np.ones((2, 2), np.float32)
    held = wrap(w)
    fn = sw.compile(lambda x: sw.linear(x, held) + x @ w.T)
    assert fn(np.ones((1, 2))).tolist() == [[4, 4]]
    w[:] = 7
    assert fn(np.ones((1, 2))).tolist() == [[4, 4]]
    assert fn(np.ones((3, 2))).tolist() == [[4, 4]] * 3


def test_weights_are_folded_and_packed_once_for_all_shapes(rng):
    w, statistics = normal(rng, (256, 256, 3, 3)), np.ones((4, 256), np.float32)
    fn = sw.compile(lambda x: sw.batch_norm(sw.conv(x, w), *statistics))
    fn(normal(rng, (1, 256, 5, 5)))
    gc.collect()
    tracemalloc.start()
    fn(normal(rng, (2, 256, 4, 6)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < w.nbytes / 2


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_folding_a_large_weight_after_small_ones_peaks_no_higher_than_they_all_take():
    code = """
    import pathlib, re
    from stridewise.trace.capture import constant
    from stridewise.passes.fold_constants import fold
    from stridewise.primitives.elementwise import elementwise
    def megabytes(field):
        return int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) >> 10
    sizes = [4] * 12 + [32]
    nodes = [elementwise("negative", constant(np.full(n << 18, i, "f4"))) for i, n in enumerate(sizes)]
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    assert [values[-1] for values in fold(nodes)] == [-i for i in range(len(sizes))]
    print(megabytes("VmHWM") - before - sum(sizes))
    """
    assert int(run_python(code).stdout) < 16


def test_a_temporary_is_not_mistaken_for_an_earlier_one():
    fn = sw.compile(lambda x: sum(x * np.full(3, float(i)) for i in range(5)))
    assert fn(np.ones(3)).tolist() == [10] * 3


def test_results_belong_to_the_caller():
    constant = np.ones(3)
    fn = sw.compile(lambda x: (x, constant, (y := x + 1), y.reshape(1, 3), y[1:]))
    x = np.zeros(3)
    first = fn(x)
    for result in first:
        result[...] = -1
    assert [y.sum() for y in (x, constant, *fn(x))] == [0, 3, 0, 3, 3, 3, 2]
    assert all((y == -1).all() for y in first)


def test_equal_results_are_separate_arrays():
    first, second = sw.compile(sw.grad(lambda a, b: (a + b).sum(), (0, 1)))(np.ones(2), np.ones(2))
    first *= 3
    assert second.tolist() == [1, 1]


def test_a_compiled_function_may_close_over_an_outer_variable():
    assert sw.grad(lambda a: sw.compile(lambda x: (x * a).sum())(np.full(2, 3.0)))(np.ones(2)).tolist() == [
        3,
        3,
    ]


def test_a_compiled_function_inlines_into_another():
    inner = sw.compile(sw.relu)
    with sw.profile() as profile:
        assert sw.compile(lambda x: inner(x - 1) * 2)(np.arange(3.0)).tolist() == [0, 0, 2]
    assert len(profile.steps) == 1


def test_a_method_is_compiled_for_each_instance():
    class Scale:
        def __init__(self, factor):
            self.factor = np.array([factor])

        @sw.compile
        def __call__(self, x):
            return x * self.factor

    assert [Scale(factor)(np.ones(1))[0] for factor in (2.0, 3.0)] == [2, 3]


def test_the_reference_runs_no_kernel(rng, capsys):
    x, w = normal(rng, (1, 3, 8)), normal(rng, (2, 3, 3))
    fn = sw.compile(reference=True)(lambda x: sw.conv(x, w, activation="relu"))
    with sw.profile() as profile:
        y = fn(x)
    assert not profile.steps
    assert_gives(y, sw.conv, x, w, activation="relu")
    assert fn.explain(x).count("reference") == 2


def test_a_traced_array_that_escapes_is_refused():
    kept = []
    sw.compile(lambda x: kept.append(x) or x)(np.ones(2))
    for use in (
        lambda: kept[0] + 1,
        lambda: sw.relu(kept[0]),
        lambda: sw.compile(lambda y: y + kept[0])(np.ones(2)),
    ):
        with pytest.raises(sw.TracingError, match="another call"):
            use()


def test_an_unusable_argument_is_named():
    with pytest.raises(sw.DTypeError, match=r"params\['w'\] holds complex"):
        sw.compile(lambda x, params: x)(np.ones(1), {"w": np.ones(1, complex)})


def test_tree_map_matches_dicts_by_key_and_names_a_difference():
    assert sw.tree_map(lambda a, b: a - b, {"a": 5, "b": (7,)}, {"b": (1,), "a": 2}) == {"a": 3, "b": (6,)}
    with pytest.raises(ValueError, match=r"tree\['b'\]: 1 items and 2 items"):
        sw.tree_map(max, {"b": [1]}, {"b": [1, 2]})


@pytest.mark.cpu
def test_new_sizes_compile_almost_nothing():
    from stridewise import models

    model, sizes = (
        models.load("efficientnet_b0", "random"),
        np.random.default_rng(0).permutation(range(40, 200)),
    )
    with warnings.catch_warnings(action="error"):
        for size in sizes[:20]:
            model(np.zeros((1, 3, size, size), np.float32))
        with sw.profile() as profile:
            for height, width in zip(sizes[20:120], sizes[::-1]):
                model(np.zeros((1, 3, height, width), np.float32))
    assert profile.plans <= 10
    assert profile.kernels_compiled + profile.kernels_loaded <= 5


def test_a_scratch_array_may_be_edited_during_a_trace():
    def fn(x):
        scratch = np.zeros(100)
        for i in range(3):
            scratch[1] += 10**i  # An element that a sample of the array would miss.
            x = x + scratch
        return x

    assert sw.compile(fn)(np.zeros(100))[:3].tolist() == [0, 123, 0]


@pytest.mark.parametrize(
    ("wrap", "derive"),
    [(torch.from_numpy, lambda w: w.T), (np.asarray, lambda w: w * 2)],
    ids=["view", "new"],
)
def test_a_weight_that_each_trace_derives_is_kept_once_for_all_shapes(rng, wrap, derive):
    w = wrap(rng.standard_normal((700, 700)))
    fn = sw.compile(lambda x: x @ derive(w))
    fn(np.ones((20, 700)))
    tracemalloc.start()
    for rows in (19, 18, 17):
        x = normal(rng, (rows, 700), "f8")
        assert_is_result(fn(x), sw.matmul, x, np.asarray(derive(w)))
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < w.nbytes


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_compiled_method_of_a_copy_uses_the_copys_arrays(duplicate):
    class Layer:
        @sw.compile
        def forward(self, x):
            return x * self.weight

    layer, x = Layer(), np.ones(2)
    layer.weight = np.full(2, 2.0)
    assert layer.forward(x).tolist() == [2, 2]
    other = duplicate(layer)
    other.weight = np.full(2, 3.0)
    assert (other.forward(x).tolist(), layer.forward(x).tolist()) == ([3, 3], [2, 2])


def test_a_closed_over_tensor_that_requires_a_gradient_raises_once_gradients_are_on():
    w = torch.ones(2, requires_grad=True)
    fn = sw.compile(lambda x: x * w)
    with torch.no_grad():
        assert fn(torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(sw.DTypeError, match="requires a gradient"):
        fn(torch.ones(2))
