"""Sessions: their interface, what they refuse, external data and pickling."""

import gc
import os
import pickle
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import pytest
from common import LAYOUTS, ROOT, laid_out, run_python
from onnx_support import assert_same_outputs, floats, load, model, oracle

import stridewise as sw
import stridewise.onnx
from stridewise.backends.cpu.backend import CpuBackend
from stridewise.onnx import ModelError, UnsupportedError

TERMS = 27 * 2  # Of the network below: its window, times the gain.


@pytest.fixture
def network(rng):
    return model(
        """(float[batch, 3, height, ?] image, float[] gain) =>
        (float[batch, 4, ?, ?] features, int64[?] best) {
            mixed = Conv<pads = [1, 1, 1, 1]>(image, w)
            features = Mul(mixed, gain)
            means = ReduceMean<axes = [2, 3], keepdims = 0>(features)
            best = ArgMax<axis = 1, keepdims = 0>(means)
        }""",
        w=floats(rng, 4, 3, 3, 3),
    )


@pytest.fixture
def feed(rng):
    return {"image": floats(rng, 2, 3, 8, 9), "gain": np.array(2, np.float32)}


def test_the_manuals_example_runs():
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/onnx.md").read_text(), re.S)
    names = {}
    exec(block, names)
    np.testing.assert_array_equal(names["y"], 1)


def test_ports_are_described_as_onnx_runtime_does(network):
    session = load(network)
    assert [(p.name, p.shape, p.type) for p in (*session.get_inputs(), session.get_outputs()[0])] == [
        ("image", ["batch", 3, "height", None], "tensor(float)"),
        ("gain", None, "tensor(float)"),
        ("features", ["batch", 4, None, None], "tensor(float)"),
    ]
    ours, theirs = session.get_inputs()[0], oracle(network).get_inputs()[0]
    assert (ours.name, ours.shape, ours.type) == (theirs.name, theirs.shape, theirs.type)
    assert repr(session) == "<Session from image, gain to features, best>"


def test_outputs_are_chosen_by_name(network, feed):
    session = load(network)
    features, best = oracle(network).run(None, feed)
    assert_same_outputs(session.run(None, feed), [features, best], TERMS)
    assert_same_outputs(session.run(["best", "features"], feed), [best, features], TERMS)
    with sw.profile() as profile:
        assert_same_outputs(session.run(output_names=["features"], input_feed=feed), [features], TERMS)
    assert not any("max" in step.name for step in profile.steps)


def test_one_session_serves_any_size(network, feed, rng):
    session, expected = load(network), oracle(network)
    for shape in [(1, 3, 5, 5), (3, 3, 9, 20), (1, 3, 5, 5)]:
        feed["image"] = floats(rng, *shape)
        assert_same_outputs(session.run(None, feed), expected.run(None, feed), TERMS)
    empty = session.run(None, feed | {"image": floats(rng, 0, 3, 5, 5)})
    assert [y.shape for y in empty] == [(0, 4, 5, 5), (0,)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_give_new_row_major_arrays(rng, layout):
    graph = "(float[2,3,4] x) => (float[] a, float[] x, float[] w) { a = Transpose(x) }"
    session, x = load(model(graph, w=np.ones(3, np.float32))), laid_out(rng, floats(rng, 2, 3, 4), layout)
    for _ in range(2):
        outputs = session.run(None, {"x": x})
        assert_same_outputs(outputs, [x.T, x, np.ones(3, np.float32)])
        assert all(y.flags.c_contiguous and not np.shares_memory(x, y) for y in outputs)
        outputs[2][:] = 0


def test_lists_numbers_and_swapped_bytes_take_the_declared_type():
    session = load(model("(float[2] x, float y) => (float[2] z) { z = Add(x, y) }"))
    for x in ([1, 2], np.array([1, 2], ">f4")):
        assert_same_outputs(session.run(None, {"x": x, "y": 0.5}), [np.float32([1.5, 2.5])])


def test_an_input_with_an_initializer_may_be_left_out():
    session = load(model("(int64[1] x, int64[1] y) => (int64[1] z) { z = Add(x, y) }", y=np.array([10])))
    assert [port.name for port in session.get_inputs()] == ["x"]
    assert session.run(None, {"x": [1]})[0] == 11
    assert session.run(None, {"x": [1], "y": [2]})[0] == 3


def test_inputs_that_decide_shapes_are_followed_call_by_call(rng):
    graph = "(float[12] x, int64[2] half) => (float[] y) { shape = Add(half, half)  y = Reshape(x, shape) }"
    session, x, half = load(model(graph)), floats(rng, 12), np.array([1, 3])
    assert session.run(None, {"x": x, "half": half})[0].shape == (2, 6)
    half[:] = 3, 1
    assert session.run(None, {"x": x, "half": half})[0].shape == (6, 2)
    np.testing.assert_array_equal(session.run(None, {"x": -x, "half": [1, 3]})[0], -x.reshape(2, 6))


@pytest.mark.parametrize("device", ["opencl", "cuda", "hip"])
def test_other_devices(network, feed, device):
    if device not in sw.devices():
        with pytest.raises(sw.DeviceError):
            load(network, device=device)
        pytest.skip(f"there is no {device} device")
    session, expected = load(network, device=device), oracle(network).run(None, feed)
    with mock.patch.object(CpuBackend, "link", side_effect=AssertionError("a plan ran on the CPU")):
        assert_same_outputs(session.run(None, feed), expected, TERMS)
    resident = sw.to_device(feed, device)
    assert_same_outputs(pickle.loads(pickle.dumps(session)).run(None, resident), expected, TERMS)
    with pytest.raises(sw.DeviceError, match=f"'image' is on {device}.* the session on cpu"):
        load(network).run(None, resident)
    reshaper = load(model("(float[] x, int64[1] n) => (float[] y) { y = Reshape(x, n) }"), device=device)
    inputs = {"x": resident["image"], "n": sw.to_device(np.array([-1]), device)}
    assert_same_outputs(reshaper.run(None, inputs), [feed["image"].ravel()])


def test_threads_share_a_session(network, feed):
    session = load(network)
    feeds = [feed | {"gain": np.array(gain, np.float32)} for gain in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, outputs in zip(feeds, pool.map(lambda inputs: session.run(None, inputs), feeds)):
            assert_same_outputs(outputs, oracle(network).run(None, inputs), 27 * inputs["gain"])


@pytest.mark.cpu
def test_a_pickle_needs_neither_the_file_nor_onnx(network, feed, tmp_path):
    onnx.save(network, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    session = stridewise.onnx.load(tmp_path / "m.onnx")
    outputs = session.run(None, feed)
    for name in ("m.onnx", "w"):
        (tmp_path / name).unlink()
    (tmp_path / "job").write_bytes(pickle.dumps((session, feed, outputs)))
    code = """
    import os, pickle, sys
    sys.modules["onnx"] = None
    session, feed, outputs = pickle.load(open(os.environ["JOB"], "rb"))
    print(*map(np.array_equal, session.run(None, feed), outputs))
    try:
        sw.onnx.load(b"")
    except ModuleNotFoundError as error:
        print(error)
    """
    same, missing = run_python(code, JOB=tmp_path / "job").stdout.splitlines()
    assert same == "True True"
    assert 'pip install ".[onnx]"' in missing


@pytest.mark.cpu
def test_weights_are_held_once_and_packed_once(rng, tmp_path):
    w = floats(rng, 1024, 2048)
    onnx.save(model("(float[N, 1024] x) => (float[] y) { y = MatMul(x, w) }", w=w), tmp_path / "m.onnx")
    feeds = [{"x": floats(rng, rows, 1024)} for rows in (30, 60)]

    def used():
        session = stridewise.onnx.load(tmp_path / "m.onnx")
        for inputs in feeds:
            session.run(None, inputs)
        return session

    used()  # Compiles the kernels.
    gc.collect()
    tracemalloc.start()
    try:
        session = used()
        held = tracemalloc.get_traced_memory()[0]
        del session
        gc.collect()
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 2.3 * w.nbytes
    assert left < 0.3 * w.nbytes


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"picture": 0}, ValueError, r"no input 'picture': it takes \['image', 'gain'\]"),
        ({"gain": ...}, ValueError, "input 'gain' is missing"),
        ({"image": np.ones((1, 4, 8, 8), "f4")}, sw.ShapeError, r"\(1, 4, 8, 8\).*\('batch', 3, 'height'"),
        ({"image": np.ones((3, 8, 8), "f4")}, sw.ShapeError, r"'image' has shape \(3, 8, 8\)"),
        ({"image": np.ones((1, 3, 8, 8))}, sw.DTypeError, "'image' holds float64.*takes float32"),
        ({"gain": "two"}, sw.DTypeError, "input 'gain'"),
        ({"gain": None}, sw.DTypeError, "input 'gain'"),
        ({"gain": np.ones(7, "f4")}, sw.ShapeError, r"Mul node 'features', on .* \(2, 4, 8, 9\), \(7,\)"),
    ],
)
def test_wrong_inputs(network, feed, change, error, cause):
    with pytest.raises(error, match=cause):
        load(network).run(None, {name: x for name, x in (feed | change).items() if x is not ...})


def test_wrong_calls(network, feed, tmp_path):
    session = load(network)
    for call, error, cause in [
        (lambda: session.run(["means"], feed), ValueError, "no output 'means'"),
        (lambda: session.run("best", feed), TypeError, "list of output names"),
        (lambda: session.run(None, [feed["image"]]), TypeError, "dict from names to arrays"),
        (lambda: stridewise.onnx.load(network), TypeError, "SerializeToString"),
        (lambda: stridewise.onnx.load(tmp_path / "absent.onnx"), FileNotFoundError, "absent.onnx"),
        (lambda: stridewise.onnx.load(tmp_path), ModelError, "is not a file"),
        (lambda: load(network, device="abacus"), ValueError, "abacus"),
        (lambda: load(network, size_limit=0), ValueError, "size_limit"),
    ]:
        with pytest.raises(error, match=cause):
            call()


def test_all_that_is_unsupported_is_named_in_one_message():
    graph = """(float[4] x, bool c, string[1] s) => (float[] y) {
        a = StringNormalizer(x)
        b = StringNormalizer(x)
        d = com.example.Relu(x)
        e = Resize<mode = "lanczos">(x, , x)
        f = Cast<to = 14>(x)
        g = LSTM<output_sequence = 1>(x, x, x)
        y = If(c) <then_branch = t () => (float[] p) { p = RegexFullMatch(x) },
                   else_branch = e () => (float[] q) { q = Relu(x) }>
    }"""
    with pytest.raises(UnsupportedError) as caught:
        load(model(graph))
    assert str(caught.value).partition(": ")[2].split("; ") == [
        "LSTM with attribute output_sequence",
        "RegexFullMatch",
        "Resize with mode='lanczos'",
        "StringNormalizer (2 times)",
        "com.example.Relu",
        "tensors of type complex64",
        "tensors of type string",
    ]


@pytest.mark.parametrize(("opset", "cause"), [(6, "Add in opset 6"), (1000, "has opset 1000")])
def test_opsets_out_of_range(opset, cause):
    with pytest.raises(UnsupportedError, match=cause):
        load(model("(float[1] x) => (float[1] y) { y = Add(x, x) }", opset))


def test_a_file_cut_anywhere_is_refused(network):
    data = network.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ModelError, match="truncated"):
            stridewise.onnx.load(data[:length])


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("a = Add(x, y)  y = Relu(a)", "cycle: Add node 'a' -> Relu node 'y' -> Add node 'a'"),
        ("y = Add(x, y)", "cycle"),
        ("y = Add(x, z)", "reads 'z', which no node"),
        ("a = Relu(x)", "reads 'y', which no node"),
        ("y = Relu(x)  y = Abs(x)", "'y', which is already defined"),
        ("y = Add(x)", "has 1 inputs, and takes at least 2"),
        ("y, z = Relu(x)", "has 2 outputs, and takes at most 1"),
        ("y = Conv(x, , x)", "no name for its input W"),
        ("y = MaxPool(x)", "lacks its attribute kernel_shape"),
        ("y = Softmax<axis = 1.5>(x)", "axis, which must hold int"),
        ("y = Squeeze<axes = [0]>(x)", "axes, which its opset does not define"),
    ],
)
def test_broken_graphs_are_refused_at_load(nodes, cause):
    with pytest.raises(ModelError, match=cause):
        load(model(f"(float[1] x) => (float[1] y) {{ {nodes} }}"))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Add(x, n)", r"'n' is a tensor\(int64\), and must be a tensor\(float\)"),
        ("y = Sigmoid(n)", r"tensor\(int64\), which ONNX does not allow"),
        ("y = Shape(x)", r"declared a tensor\(float\), and is a tensor\(int64\)"),
        ("y = Gather(x, n)", "Gather node 'y'.*index 5 is out of range"),
        ("y = Softmax<axis = 3>(x)", "Softmax node 'y'.*axis 3 is out of bounds"),
    ],
)
def test_nodes_that_do_not_fit_their_inputs(nodes, cause):
    with pytest.raises(ModelError, match=cause):
        load(model(f"(float[1] x) => (float[1] y) {{ {nodes} }}", n=[5])).run(None, {"x": [0]})


def test_nodes_may_come_in_any_order_and_number():
    chain = [f"v{i + 1} = Identity(v{i})" for i in range(3000)]
    session = load(model(f"(float[1] v0) => (float[1] v3000) {{ {' '.join(reversed(chain))} }}"))
    assert session.run(None, {"v0": [7]})[0] == 7


@pytest.mark.parametrize(
    ("dims", "cause"),
    [([2**20, 2**20], "the limit is 4,294,96"), ([5], "has 16 bytes"), ([-2, -2], "negative length")],
)
def test_a_weight_whose_shape_is_not_its_size(dims, cause):
    proto = model("(float[1] x) => (float[] y) { y = Add(x, w) }", w=np.ones(4, np.float32))
    proto.graph.initializer[0].dims[:] = dims
    with pytest.raises(ModelError, match=f"tensor 'w' .*{cause}"):
        load(proto)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Expand(x, huge)",
        "y = Tile(x, huge)",
        "y = ConstantOfShape(huge)",
        "y = Resize(x, , , huge)",
        "pads = Concat<axis = 0>(huge, huge)  y = Pad(x, pads)",
        "y = Range(one, far, one)",
        "y = Conv<pads = [1000000000000, 0]>(x, x)",
        "y = MaxPool<kernel_shape = [2000000000], pads = [1999999999, 0]>(x)",
        "y = ConvTranspose<output_shape = [2000000000]>(x, x)",
        "a = ConstantOfShape(column)  b = Transpose(a)  y = Add(a, b)",
    ],
)
def test_results_past_the_size_limit_are_refused_before_they_are_made(nodes):
    numbers = {"huge": [1, 2**20, 2**20], "column": [2**20, 1], "one": np.float32(1), "far": np.float32(1e12)}
    session = load(model(f"(float[1, 1, 1] x) => (float[] y) {{ {nodes} }}", **numbers))
    with pytest.raises(ModelError, match=r"the limit is 4,294,96|under 2\*\*31"):
        session.run(None, {"x": [[[1]]]})


def test_the_size_limit_can_be_set(network, feed):
    with pytest.raises(ModelError, match=r"tensor 'w' .* 432 bytes, and the limit is 431: pass a larger"):
        load(network, size_limit=431)
    with pytest.raises(ModelError, match=r"with tensor 'b' the model takes 800 bytes, and the limit is 799"):
        load(model("() => (float[] y) { y = Add(a, b) }", a=np.ones(50), b=np.ones(50)), size_limit=799)
    with pytest.raises(ModelError, match=r"Conv node 'mixed'.* the limit is 600"):
        load(network, size_limit=600).run(None, feed)
    with pytest.raises(ModelError, match=r"'x' of shape \(100000, 100000\)"):
        load(model("(float[100000, 100000] x) => (float[] y) { y = Relu(x) }"))


@pytest.fixture
def saved(network, tmp_path):
    """Saves the network in a folder, with its weight outside the file. Takes entries to change."""
    folder = tmp_path / "model"
    (folder / "data").mkdir(parents=True)
    weight = network.graph.initializer[0]
    for path in (folder / "data" / "w", tmp_path / "outside"):
        path.write_bytes(bytes(3) + weight.raw_data)

    def save(**changes):
        proto = onnx.ModelProto.FromString(network.SerializeToString())
        (tensor,) = proto.graph.initializer
        tensor.ClearField("raw_data")
        tensor.data_location = tensor.EXTERNAL
        for key, value in ({"location": "data/w", "offset": 3, "length": 432} | changes).items():
            tensor.external_data.add(key=key, value=str(value))
        (folder / "m.onnx").write_bytes(proto.SerializeToString())
        return folder / "m.onnx"

    return save


def test_external_data(network, feed, saved, monkeypatch):
    monkeypatch.chdir(saved().parent)
    assert_same_outputs(
        stridewise.onnx.load("m.onnx").run(None, feed), oracle(network).run(None, feed), TERMS
    )
    with pytest.raises(ModelError, match="pass load its path"):
        stridewise.onnx.load(saved().read_bytes())


def test_external_data_among_links_into_one_store(network, feed, saved, tmp_path):
    blob = saved(location="weights")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "m.onnx").symlink_to(blob)
    (tmp_path / "snapshot" / "weights").symlink_to(blob.parent / "data" / "w")
    session = stridewise.onnx.load(tmp_path / "snapshot" / "m.onnx")
    assert_same_outputs(session.run(None, feed), oracle(network).run(None, feed), TERMS)


@pytest.mark.parametrize("location", ["../outside", "data/../../outside", "link", "{}/outside"])
def test_external_data_outside_the_folder(saved, tmp_path, location):
    (tmp_path / "model" / "link").symlink_to(tmp_path / "outside")
    with pytest.raises(ModelError, match="outside the model's folder"):
        stridewise.onnx.load(saved(location=location.format(tmp_path)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *(
            ({"location": name}, "no such file")
            for name in ("absent", "data", "", "pipe", "loop", "x" * 5000)
        ),
        ({"location": "a\0b"}, "no file name"),
        ({"offset": 4}, "bytes 4 to 436 of .* which has 435"),
        ({"offset": -1}, "bytes -1 to"),
        ({"offset": "far"}, "no number"),
        ({"length": 2**60}, "take 432 bytes"),
    ],
)
def test_bad_external_data(saved, tmp_path, changes, cause):
    os.mkfifo(tmp_path / "model" / "pipe")
    (tmp_path / "model" / "loop").symlink_to("loop")
    with pytest.raises(ModelError, match=cause):
        stridewise.onnx.load(saved(**changes))


def test_explain(network, feed, capsys):
    assert "conv 3×3" in load(network).explain(feed)
    assert "conv 3×3" in capsys.readouterr().out
