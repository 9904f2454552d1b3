"""cuDNN as an algorithm. These run under `--device cuda`, where a warning of its failure is an error."""

import sys
from functools import partial
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest
from common import normal
from gpu_arrays import assert_same_as, reference

import stridewise as sw
from stridewise.backends.gpu.drivers import cudnn, owners

pytestmark = [pytest.mark.gpu, pytest.mark.cuda]


@pytest.fixture
def with_cudnn(cupy_gpu, x_and_w):
    if not find_spec("cudnn"):
        pytest.skip("cuDNN's frontend is not installed")
    assert "cudnn" in sw.conv_algorithms(*map(cupy_gpu.put, x_and_w))
    return cupy_gpu


def with_gradients(algorithm, **options):
    def both(x, w):
        y, pullback = sw.vjp(lambda x, w: sw.conv(x, w, algorithm=algorithm, **options), x, w)
        return y, *pullback(np.tanh(y))

    return both


def algorithms_run(fn, *args):
    with sw.profile() as profile:
        result = sw.compile(fn)(*args)
    return result, [step.algorithm for step in profile.steps if "conv" in step.name]


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 3, 9, 8), (5, 3, 3, 2), {"stride": (2, 1), "padding": (1, 0)}),
        ((2, 8, 7, 7), (12, 2, 3, 3), {"groups": 4, "dilation": 2, "padding": 2}),
        ((2, 6, 11), (6, 1, 3), {"groups": 6, "stride": 3}),
        ((1, 2, 4, 5, 6), (3, 2, 2, 3, 3), {"padding": ((0, 1), (2, 1), (1, 1))}),
    ],
    ids=["dense", "grouped", "depthwise", "uneven"],
)
def test_cudnn_takes_all_groups_in_one_call(with_cudnn, shim, rng, x_shape, w_shape, options, layout):
    x, w = normal(rng, x_shape, layout=layout), normal(rng, w_shape) / 4
    arrays = with_cudnn.put(x), with_cudnn.put(w)
    if not shim and "cudnn" not in sw.conv_algorithms(*arrays, **options):
        pytest.skip("cuDNN declines it")
    got, algorithms = algorithms_run(with_gradients("cudnn", **options), *arrays)
    assert algorithms == ["cudnn"] * 3 if shim else algorithms[0] == "cudnn"
    assert_same_as(got, with_gradients("auto", **options), x, w)


def test_cudnn_gets_a_graph_for_each_size(with_cudnn, rng):
    conv, w = sw.compile(lambda x, w: sw.conv(x, w, algorithm="cudnn")), normal(rng, (2, 2, 3, 3))
    images = [normal(rng, shape) for shape in [(2, 2, 5, 5), (3, 2, 6, 7), (4, 2, 9, 8), (5, 2, 7, 9)]]
    with sw.profile() as profile:
        results = [conv(with_cudnn.put(x), with_cudnn.put(w)) for x in images]
    assert profile.plans <= 2
    for x, y in zip(images, results):
        assert_same_as(y, sw.conv, x, w)


def test_cudnn_is_given_aligned_memory_on_the_current_stream(with_cudnn, x_and_w):
    def unaligned(array):
        longer = with_cudnn.put(np.append(np.float32(0), array))
        return with_cudnn.type(array.shape, array.dtype, longer.data + 4, array.strides)

    want = reference(sw.conv, *x_and_w)
    with with_cudnn.stream():
        out = unaligned(np.zeros_like(want))
        assert_same_as(sw.conv(*map(unaligned, x_and_w), algorithm="cudnn", out=out), sw.conv, *x_and_w)


@pytest.mark.shim
def test_cudnn_is_held_to_float32_one_order_and_a_workspace(with_cudnn, shim, x_and_w):
    sw.conv(*map(with_cudnn.put, x_and_w), stride=3, algorithm="cudnn")
    calls = shim.cudnn.graphs[-1].calls
    refused = {note.name for note in calls["deselect_numeric_notes"][0]}
    assert {"TENSOR_CORE", "DOWN_CONVERT_INPUTS", "NONDETERMINISTIC"} <= refused
    assert calls["deselect_workspace_greater_than"] == (256 << 20,)


@pytest.mark.shim
def test_ours_run_where_cudnn_declines(with_cudnn, shim, rng, monkeypatch):
    monkeypatch.setattr(shim.cudnn, "declined", {"CONV_WGRAD"})
    x, w = normal(rng, (1, 2, 5, 5)), normal(rng, (2, 2, 3, 3))
    got, algorithms = algorithms_run(with_gradients("cudnn"), with_cudnn.put(x), with_cudnn.put(w))
    assert sorted(algorithms) == ["cudnn", "cudnn", "direct"]
    assert_same_as(got, with_gradients("auto"), x, w)
    assert "cudnn" not in sw.conv_algorithms(with_cudnn.put(x.astype(np.float64)), with_cudnn.put(w))


def test_ours_run_where_cudnn_is_missing(cupy_gpu, x_and_w, monkeypatch):
    driver = owners.driver_of(cupy_gpu.owner, 0)
    monkeypatch.setattr(driver, "_libraries", [cudnn.Cudnn(driver)])
    monkeypatch.setitem(sys.modules, "cudnn", None)
    arrays = list(map(cupy_gpu.put, x_and_w))
    assert sw.conv_algorithms(*arrays) == ["direct", "matmul", "reference"]
    assert_same_as(sw.conv(*arrays, algorithm="fastest"), sw.conv, *x_and_w)


def test_fastest_times_cudnn_too(with_cudnn, rng, monkeypatch, tmp_path):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))  # It remembers no winner.
    runs, run = [], cudnn._Graph.__call__
    monkeypatch.setattr(cudnn._Graph, "__call__", lambda *arguments: runs.append(run(*arguments)))
    x, w = normal(rng, (1, 2, 4, 9)), normal(rng, (3, 2, 2, 2))
    y = sw.conv(with_cudnn.put(x), with_cudnn.put(w), algorithm="fastest")
    assert runs
    assert_same_as(y, sw.conv, x, w)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_arrays_go_to_tensor_cores_as_they_are(with_cudnn, torch_gpu, shim, rng, half):
    x, w, dy = (normal(rng, shape, half) for shape in [(2, 16, 6, 7), (8, 16, 3, 3), (2, 8, 4, 5)])

    def both(algorithm):
        conv = partial(sw.conv, algorithm=algorithm)
        return lambda x, w, dy: (conv(x, w), *sw.vjp(conv, x, w)[1](dy))

    got, algorithms = algorithms_run(both("cudnn"), *map(torch_gpu.put, (x, w, dy)))
    assert algorithms == ["cudnn"] * 3
    assert_same_as(got, both("auto"), x, w, dy)
    (library,) = owners.driver_of(torch_gpu.owner, 0).libraries
    kinds = {
        key[0].kind for key, graph in library._graphs.items() if graph and key[0].element == x.dtype.name
    }
    assert len(kinds) == 3, "cuDNN declined 16-bit inputs with a float32 result, so they were widened"
    for graph in shim.cudnn.graphs[-3:] if shim else ():
        (node,), refused = graph.real.nodes, {note.name for note in graph.calls["deselect_numeric_notes"][0]}
        assert {np.dtype(shim.cudnn.TYPES[x.data_type.name]) for x in node.inputs.values()} == {x.dtype}
        assert refused >= {"DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION"}
        assert "TENSOR_CORE" not in refused


def test_a_precision_of_bfloat16_rounds_float32_for_tensor_cores(with_cudnn, rng):
    x, w = normal(rng, (2, 16, 6, 7)), normal(rng, (8, 16, 3, 3))
    conv = sw.compile(partial(sw.conv, algorithm="cudnn"), precision="bfloat16")
    rounded = (a.astype(ml_dtypes.bfloat16).astype(np.float32) for a in (x, w))
    assert_same_as(conv(with_cudnn.put(x), with_cudnn.put(w)), sw.conv, *rounded)


@pytest.mark.shim
@pytest.mark.parametrize("other", [np.float32, np.float16], ids=["float32 weights", "16 bits declined"])
def test_float32_is_never_rounded_for_tensor_cores(with_cudnn, shim, rng, monkeypatch, other):
    monkeypatch.setattr(shim.cudnn, "declined", {"HALF"} if other is np.float16 else set())
    x, w = normal(rng, (1, 8, 5, 3 + np.dtype(other).itemsize), np.float16), normal(rng, (8, 8, 2, 2), other)
    assert_same_as(sw.conv(with_cudnn.put(x), with_cudnn.put(w), algorithm="cudnn"), sw.conv, x, w)
    assert "TENSOR_CORE" in {note.name for note in shim.cudnn.graphs[-1].calls["deselect_numeric_notes"][0]}


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dtype", "is_cudnns"),
    [
        ((8, 64, 56, 56), (64, 64, 3, 3), np.float32, True),
        ((1, 64, 8, 8), (64, 64, 3, 3), np.float32, False),
        ((64, 96, 28, 28), (144, 96, 1, 1), np.float32, False),
        ((64, 96, 28, 28), (144, 96, 1, 1), np.float16, True),
        ((8, 3, 224, 224), (64, 3, 7, 7), np.float32, False),
        ((8, 128, 56, 56), (128, 64, 3, 3), np.float32, False),
    ],
    ids=["dense", "small", "bound by memory", "16 bits", "few channels", "grouped"],
)
def test_the_default_takes_cudnn_where_it_must_win(with_cudnn, x_shape, w_shape, dtype, is_cudnns):
    arrays = (with_cudnn.put(np.zeros(shape, dtype)) for shape in (x_shape, w_shape))
    conv = sw.compile(lambda x, w: sw.conv(x, w, groups=x_shape[1] // w_shape[1]))
    assert ("cudnn" in conv.explain(*arrays)) is is_cudnns


def test_a_stored_plan_holds_cudnns_calls(with_cudnn, rng, monkeypatch):
    from onnx_support import model

    from stridewise.onnx import load

    monkeypatch.setattr(cudnn, "_FEWEST_FLOPS", 0)
    x, w = normal(rng, (1, 32, 4, 4)), normal(rng, (32, 32, 3, 3))
    graph = model("(float[1,32,4,4] x, float[32,32,3,3] w) => (float[1,32,2,2] y) {y = Conv(x, w)}")
    for plans in (1, 0):
        with sw.profile() as profile:
            session = load(graph.SerializeToString(), device="cuda")
            (y,) = session.run(None, {"x": with_cudnn.put(x), "w": with_cudnn.put(w)})
        assert (profile.plans, [step.algorithm for step in profile.steps]) == (plans, ["cudnn"])
        assert_same_as(y, sw.conv, x, w)


def test_a_replayed_plan_holds_cudnns_calls(with_cudnn, shim, x_and_w):
    x, w = x_and_w
    step, kept = sw.compile(with_gradients("cudnn")), []
    before = shim and shim.machine.counts["graph launches"]
    for scale in range(1, 5):
        kept.append(step(with_cudnn.put(x / scale), with_cudnn.put(w)))
    for scale, results in enumerate(kept, 1):
        assert_same_as(results, with_gradients("auto"), x / scale, w)
    assert not shim or shim.machine.counts["graph launches"] > before


@pytest.mark.shim
def test_engines_that_need_a_missing_cublas_are_refused(with_cudnn, shim, x_and_w, monkeypatch):
    (library,), (x, w) = owners.driver_of(with_cudnn.owner, 0).libraries, x_and_w
    for stride, has_cublas in enumerate([True, False], 4):
        monkeypatch.setattr(library, "has_cublas", has_cublas)
        sw.conv(with_cudnn.put(x), with_cudnn.put(w), stride=stride, algorithm="cudnn")
        assert ("deselect_behavior_notes" in shim.cudnn.graphs[-1].calls) is not has_cublas


def test_a_cudnn_that_is_installed_and_fails_is_an_error_in_tests(with_cudnn, x_and_w, monkeypatch):
    def broken():
        raise RuntimeError("no libcudnn")

    driver = owners.driver_of(with_cudnn.owner, 0)
    monkeypatch.setattr(driver, "_libraries", [cudnn.Cudnn(driver)])
    monkeypatch.setattr(sys.modules["cudnn"], "create_handle", broken)
    with pytest.raises(RuntimeWarning, match=r"cuDNN does not start \(no libcudnn\)"):
        sw.conv_algorithms(*map(with_cudnn.put, x_and_w))
