"""Operators that run on the host: choices by value, suppression and transforms."""

import numpy as np
import pytest
from onnx_support import assert_matches_oracle, assert_same_outputs, floats, load, model, oracle, plans_over

TYPES = {"float32": "float", "float64": "double"}


def single(call, outputs, opset=17, terms=4, **inputs):
    """Holds one node against ONNX Runtime. `outputs` are declared as in "float[] y, int64[] i"."""
    inputs = {name: np.asarray(x) for name, x in inputs.items()}
    ports = ", ".join(f"{TYPES.get(x.dtype.name, x.dtype.name)}[] {name}" for name, x in inputs.items())
    names = ", ".join(port.split()[1] for port in outputs.split(","))
    assert_matches_oracle(model(f"({ports}) => ({outputs}) {{ {names} = {call} }}", opset), terms, **inputs)


@pytest.mark.parametrize(
    "x",
    [np.float32([[0, np.nan, -0.0], [1, 0, -2]]), np.eye(3, dtype=bool)[None], np.ones((2, 0), "i8"), 3, 0],
)
def test_nonzero(x):
    single("NonZero(x)", "int64[] y", x=x)


@pytest.mark.parametrize("axis", ["", "<axis = 0>", "<axis = -1>"])
@pytest.mark.parametrize("count", [0, 2, 4, 20])
def test_compress(rng, axis, count):
    single(f"Compress {axis} (x, keep)", "float[] y", x=floats(rng, 3, 4), keep=rng.random(count) < 0.6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize(("axis", "k"), [(0, 0), (0, 3), (1, 1), (1, 7), (1, 40), (-1, 2)])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_takes_the_first_of_equal_values(rng, dtype, axis, k, largest):
    x = np.rint(3 * floats(rng, 3, 40, 5)).astype(dtype)  # With zeros of both signs.
    outputs = f"{TYPES.get(dtype, dtype)}[] y, int64[] i"
    single(f"TopK <axis = {axis}, largest = {largest}> (x, k)", outputs, x=x, k=[k])


def test_top_k_of_distinct_values_of_nothing_and_with_k_as_an_attribute(rng):
    single("TopK <k = 30> (x)", "float[] y, int64[] i", opset=9, x=floats(rng, 2, 900))
    single("TopK(x, k)", "float[] y, int64[] i", x=floats(rng, 0, 9), k=[2])


@pytest.mark.parametrize(("largest", "order"), [(1, [1, 4, 2, 0]), (0, [3, 0, 2, 1])])
def test_top_k_counts_nan_as_the_largest(largest, order):
    graph = f"(float[5] x) => (float[] y, int64[] i) {{ y, i = TopK <largest = {largest}> (x, k) }}"
    x = np.float32([1, -np.nan, np.inf, -np.inf, np.nan])
    assert load(model(graph, k=[4])).run(["i"], {"x": x})[0].tolist() == order


@pytest.mark.parametrize("options", ["", "<sorted = 0>", "<axis = 0>", "<axis = -1, sorted = 0>"])
@pytest.mark.parametrize("shape", [(12, 2), (2, 1, 15), (9,)])
def test_unique(rng, options, shape):
    x = rng.integers(-1, 2, shape).astype(np.float32)
    single(f"Unique {options} (x)", "float[] y, int64[] firsts, int64[] inverse, int64[] counts", x=x)


def detections(rng, images, classes, count):
    """Boxes around a few dozen objects, as centres and sides, with many equal scores."""
    objects = rng.uniform([0, 0, 10, 10], [640, 640, 120, 120], (40, 4))
    boxes = objects[rng.integers(40, size=(images, count))] + rng.normal(0, 6, (images, count, 4))
    return boxes.astype(np.float32), rng.random((images, classes, count), np.float32).round(2)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize(
    ("sizes", "most", "iou"),
    [
        ((2, 3, 200), 9, 0.5),
        ((1, 1, 5000), 2**62, 0.6),
        ((1, 2, 300), 300, 0),
        ((1, 1, 300), 200, 1),
        ((1, 2, 0), 5, 0.5),
        ((1, 1, 9), 0, 0.5),
    ],
)
def test_suppression(rng, centred, sizes, most, iou):
    boxes, scores = detections(rng, *sizes)
    if not centred:  # Corners come in either order.
        sides = boxes[..., 2:] * rng.choice(np.float32([-0.5, 0.5]), boxes[..., 2:].shape)
        boxes = np.concatenate([boxes[..., :2] - sides, boxes[..., :2] + sides], 2)
    boxes[:, ::17], boxes[:, ::19], scores[..., ::23] = 0, np.nan, np.nan
    limits = {"most": [most], "iou": np.float32([iou]), "least": np.float32([0.25])}
    call = f"NonMaxSuppression <center_point_box = {centred}> (boxes, scores, most, iou, least)"
    single(call, "int64[] y", boxes=boxes, scores=scores, **limits)


def test_an_overlap_at_the_threshold_and_thresholds_left_out():
    given = {
        "boxes": np.float32([[[0, 0, 1, 2], [0, 0, 1, 1], [0, 2, 1, 3]]]),
        "scores": np.float32([[[-1, -2, -3]]]),
    }
    single(
        "NonMaxSuppression(boxes, scores, most, iou)", "int64[] y", **given, most=[5], iou=np.float32([0.5])
    )
    single("NonMaxSuppression(boxes, scores, most)", "int64[] y", **given, most=[5])
    single("NonMaxSuppression(boxes, scores)", "int64[] y", **given)


@pytest.mark.parametrize(
    "choice",
    [
        "above = Greater(scores, least) found = NonZero(above) places = Gather(found, two)",
        """found = NonMaxSuppression <center_point_box = 1> (boxes, scores, most, iou, least)
        places = Gather <axis = 1> (found, two)""",
    ],
    ids=["NonZero", "NonMaxSuppression"],
)
def test_a_new_count_plans_nothing(rng, monkeypatch, choice):
    monkeypatch.setattr("stridewise.runtime.plan_store.PlanStore._entries", lambda *_: iter(()))
    graph = f"""(float[1, 60, 4] boxes, float[1, 1, 60] scores, float least) => (float[] y) {{
        {choice}
        chosen = Gather <axis = 1> (boxes, places)
        y = Add(chosen, chosen)
    }}"""
    proto, (boxes, scores) = model(graph, two=2, most=[99], iou=np.float32(0.5)), detections(rng, 1, 1, 60)
    feeds = [
        {"boxes": boxes, "scores": scores, "least": np.array(n, np.float32)} for n in (0.1, 0.3, 0.5, 0.7)
    ]
    assert len({oracle(proto).run(None, feed)[0].shape for feed in feeds}) > 1
    first, *later = plans_over(proto, feeds)
    assert first
    assert not any(later)


@pytest.mark.parametrize(
    ("options", "parts"),
    [("", 1), ("", 2), ("<onesided = 1>", 1), ("<inverse = 1>", 2), ("<inverse = 1, onesided = 1>", 2)],
)
@pytest.mark.parametrize(("rest", "opset"), [("", 17), ("", 20), (", length", 17), (', "", axis', 20)])
def test_dft(rng, options, parts, rest, opset):
    given = {name: value for name, value in {"length": 4, "axis": 1}.items() if name in rest}
    single(f"DFT {options} (x{rest})", "float[] y", opset, 64, x=floats(rng, 2, 4, 16, parts), **given)


@pytest.mark.parametrize(("onesided", "parts"), [(1, 1), (0, 1), (0, 2)])
@pytest.mark.parametrize("rest", ["window", '"", length', "window, length"])
def test_stft(rng, onesided, parts, rest):
    given = {
        name: x for name, x in {"window": rng.random(16, np.float32), "length": 16}.items() if name in rest
    }
    call = f"STFT <onesided = {onesided}> (x, step, {rest})"
    single(call, "float[] y", terms=128, x=floats(rng, 2, 63, parts), step=5, **given)


def test_frames_of_any_length_against_the_definition(rng):
    """ONNX Runtime loses a digit or two where the length is no power of 2."""
    x, turns = floats(rng, 1, 30, 1), np.outer(np.arange(20), np.arange(11)) / 20
    spectra = np.stack([x[:, start : start + 20, 0] for start in (0, 5, 10)], 1) @ np.exp(-2j * np.pi * turns)
    proto = model('(float[1, n, 1] x) => (float[] y) { y = STFT(x, step, "", length) }', step=5, length=20)
    expected = np.stack([spectra.real, spectra.imag], -1).astype(np.float32)
    assert_same_outputs(load(proto).run(None, {"x": x}), [expected], terms=20)


@pytest.mark.parametrize("shape", [(3, 3), (2, 4, 2, 2)])
def test_determinant(rng, shape):
    single("Det(x)", "float[] y", terms=16, x=floats(rng, *shape))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("y, i = TopK(x, huge)", "cannot take 1000000000 elements from an axis of length 1"),
        ("y = DFT(x, huge)", "the limit is 1,000,000"),
        ("y = STFT(x, one, , long)", "its frames of shape"),
        ("y = STFT(x, one, , huge)", "cannot cut 9000 samples"),
        ("y = Det(x)", "square matrices"),
        ("i = NonMaxSuppression(x, x) y = Cast <to = 1> (i)", r"boxes of shape \(batch, count, 4\)"),
    ],
)
def test_errors_name_their_cause(rng, call, message):
    proto = model(f"(float[1, n, 1] x) => (float[] y) {{ {call} }}", huge=[10**9], one=1, long=4000)
    with pytest.raises(ValueError, match=message):
        load(proto, size_limit=10**6).run(None, {"x": floats(rng, 1, 9000, 1)})


def test_a_windowed_constant_has_no_bin_that_rounding_made_zero(rng):
    """A speech model divides each bin's parts to find its phase, and silence is such a constant."""
    window = np.float32(np.sin(np.pi * np.arange(20) / 20) ** 2)
    proto = model("(float[n, 20, 1] x) => (float[] y) { y = STFT(x, step, window) }", step=5, window=window)
    (y,) = load(proto).run(None, {"x": np.broadcast_to(floats(rng, 500, 1, 1), (500, 20, 1))})
    exact = np.fft.rfft(window.astype(float))
    assert y.dtype == np.float32
    assert y[..., exact != 0, :].any(-1).all()
    assert ((y[:, :, 0, 1] > 0) & (y[:, :, 0, 1] < 1e-37)).all()


@pytest.mark.parametrize(("aligns", "y"), [(0, 0), (1, -1)])
def test_where_an_affine_grid_puts_a_lone_row(aligns, y):
    call = f"y = AffineGrid <align_corners = {aligns}> (x, size)"
    proto = model(f"(float[1, 2, 3] x) => (float[] y) {{ {call} }}", 20, size=[1, 1, 1, 3])
    (grid,) = load(proto).run(None, {"x": np.eye(2, 3, dtype=np.float32)[None]})
    assert grid[..., 1].tolist() == [[[y, y, y]]]
