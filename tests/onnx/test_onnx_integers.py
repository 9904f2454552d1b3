"""Products of 8-bit integers give NumPy's exact sums, at the extremes of each type."""

import numpy as np
import pytest
from onnx_support import load, model

import stridewise as sw

pytestmark = pytest.mark.kernels


def extremes(rng, shape, dtype):
    """All at one end, where an instruction that saturates would show, or at either, or anywhere."""
    limits = np.iinfo(dtype)
    ends = [[limits.min], [limits.max], [limits.min, limits.max], range(limits.min, limits.max + 1)]
    return rng.choice(ends[rng.integers(4)], shape).astype(dtype)


def sums(rng, node, x_shape, w_shape, zeros):
    """The node's result, with the weight as a constant or an input, and its two operands less their zeros."""
    x_type, w_type = map(str, rng.choice(["uint8", "int8"], 2))
    x, w = extremes(rng, x_shape, x_type), extremes(rng, w_shape, w_type)
    x_zero, w_zero = extremes(rng, (), x_type), extremes(rng, zeros if rng.integers(2) else (), w_type)
    feed = {"x": x, "w": w} if rng.integers(2) else {"x": x}
    ports = ", ".join(f"{a.dtype}[{', '.join('?' * a.ndim)}] {name}" for name, a in feed.items())
    graph = f"({ports}) => (int32[] y) {{ y = {node}(x, w, x_zero, w_zero) }}"
    constants = {"x_zero": x_zero, "w_zero": w_zero.ravel()} | ({} if "w" in feed else {"w": w})
    (y,) = load(model(graph, **constants)).run(None, feed)
    return y, x.astype(np.int64) - x_zero, w.astype(np.int64) - w_zero


@pytest.mark.draws(12)
def test_matrix_products(rng):
    rows, depth, columns = rng.integers(1, (20, rng.choice([9, 3000]), 70)).tolist()
    stack = [(), (3,), (2, 1)][rng.integers(3)]
    y, x, w = sums(rng, "MatMulInteger", (*stack, rows, depth), (depth, columns), (columns,))
    np.testing.assert_array_equal(y, x @ w)


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"),
    [(1, 3, 16), (1, 32, 40), (1, 18, 9), (1, 33, 8), (1, 64, 2), (24, 1, 1), (8, 4, 4), (2, 32, 16)],
)
@pytest.mark.draws(2)
def test_convolutions(rng, groups, inputs, outputs):
    size, stride, padding = rng.choice([1, 3, 3, 5]).item(), *rng.integers((1, 0), 3).tolist()
    node = f"ConvInteger <group = {groups}, strides = {[stride] * 2}, pads = {[padding] * 4}>"
    shapes = (2, groups * inputs, 9, 7), (groups * outputs, inputs, size, size), (groups * outputs, 1, 1, 1)
    y, x, w = sums(rng, node, *shapes)
    padded = np.pad(x, [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]
    by_group = (
        windows.reshape(2, groups, inputs, *windows.shape[2:]),
        w.reshape(groups, outputs, *w.shape[1:]),
    )
    np.testing.assert_array_equal(y, np.einsum("ngchwij,gocij->ngohw", *by_group).reshape(y.shape))


@pytest.mark.parametrize("depth", [258, 259, 40_001])
def test_the_largest_sums_are_exact_and_wrap_as_int32_does(depth):
    x = np.full((1, depth, 1), 255, np.uint8)
    graph = "(uint8[1, n, 1] x, uint8[1, 1, n] row) => (int32[] y, int32[] z) "
    graph += "{ y = ConvInteger(x, x)  z = MatMulInteger(row, x) }"
    outputs = load(model(graph)).run(None, {"x": x, "row": x.reshape(1, 1, -1)})
    assert [y.item() for y in outputs] == [np.int64(depth * 255**2).astype(np.int32)] * 2


@pytest.mark.cpu
def test_a_quantised_layer_is_one_product_with_its_requantising(rng, pytestconfig):
    if pytestconfig.getoption("--symbolic"):
        pytest.skip("a symbolic depth may be odd, and is padded")
    graph = "(uint8[8, 32] x) => (uint8[] y) { y = QLinearMatMul(x, s, zero, w, s, zero, s, zero) }"
    session = load(model(graph, s=np.float32(0.01), zero=np.uint8(9), w=extremes(rng, (32, 48), "uint8")))
    with sw.profile() as profile:
        session.run(None, {"x": extremes(rng, (8, 32), "uint8")})
    assert [step.algorithm for step in profile.steps] == ["matmul"]
