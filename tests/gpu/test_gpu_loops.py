"""Sessions on a device, through loops and at changing sizes: `--device`'s, or else OpenCL."""

import devices
import numpy as np
import pytest
from onnx_support import assert_same_outputs, floats, load, model, oracle

from stridewise.graph.devices import why_not

pytestmark = pytest.mark.kernels

DECODER = """(int64 count, float[steps, batch, 4] x) => (float[] y, float[] trail) {
    all, last = GRU <hidden_size = 8> (x, w, r)
    y, trail = Loop(count, "", last)
    <body = turn (int64 i, bool more, float[1, batch, 8] h) => (bool on, float[1, batch, 8] g, float[] seen) {
        mixed = MatMul(h, square)
        g = Tanh(mixed)
        seen = ReduceMax <keepdims = 0> (g)
        on = Identity(more)
    }>
}"""


@pytest.fixture
def device(request):
    name = request.config.getoption("--device").replace("cpu", "opencl")
    devices.require(why_not(name))
    return name


def test_a_recurrent_layer_feeds_a_loop_at_any_size(device, rng):
    shapes = {"w": (1, 24, 4), "r": (1, 24, 8), "square": (8, 8)}
    proto = model(DECODER, **{name: floats(rng, *shape) / 4 for name, shape in shapes.items()})
    ours, theirs = load(proto, device=device), oracle(proto)
    for count, steps, batch in [(3, 5, 2), (1, 7, 3), (4, 6, 3)]:
        feed = {"count": np.array(count), "x": floats(rng, steps, batch, 4)}
        assert_same_outputs(ours.run(None, feed), theirs.run(None, feed), terms=64)
