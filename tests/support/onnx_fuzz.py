"""Mutates small models of our own. `python onnx_fuzz.py SEED COUNT` prints what became of each mutant.

A mutant must be refused with one of the documented errors, or give ONNX Runtime's result. Where that
refuses it, or meets values that are not finite, which it does not carry through as the plain formulas do,
the mutant must give the result of its own graph's NumPy reference.
"""

import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import numpy as np
import onnx
from common import pick
from onnx import AttributeProto, numpy_helper
from onnx_support import assert_same_network_outputs, floats, model, oracle

import stridewise as sw
import stridewise.onnx
from stridewise.onnx._operators import OPERATORS

SIZE_LIMIT = 1 << 18  # So that whatever is accepted is also quick.
NUMBERS = [-(2**63), -(2**31), -5, -2, -1, -1, 0, 0, 1, 1, 2, 2, 3, 4, 7, 64, 5000, 2**31, 2**63 - 1]
REALS = [0, -1, 0.3, 1, 2.5, 1e-30, 1e30, np.inf, np.nan]

GRAPHS = {
    11: """(float[N, 4, 6, 7] x) => (float[] y, int64[] z) {
        a = Pad<mode = "reflect">(x, pads)
        b = Conv<group = 2, strides = [1, 2], dilations = [1, 1], pads = [1, 0, 1, 0]>(a, w, bias)
        c = BatchNormalization<epsilon = 0.01>(b, scale, bias, bias, scale)
        d = Clip(c, low, high)
        e, z = MaxPool<kernel_shape = [2, 2], strides = [2, 1], ceil_mode = 1>(d)
        y = Softmax<axis = 1>(e)
    }""",
    13: """(float[N, 4, 6, 7] x) => (float[] y, float[] z) {
        a = Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">(x, , scales)
        b = AveragePool<kernel_shape = [3, 2], pads = [1, 0, 1, 1], count_include_pad = 1>(a)
        c = ConvTranspose<group = 2, strides = [2, 1], output_padding = [1, 0]>(b, w)
        d = DepthToSpace<blocksize = 2, mode = "CRD">(c)
        y = LeakyRelu<alpha = 0.2>(d)
        z = InstanceNormalization(x, scale, bias)
    }""",
    17: """(float[N, 4, 6, 7] x) => (float[] y, int64[] z) {
        shape = Shape(x)
        front = Slice(shape, first, second)
        rest = Constant<value_ints = [-1, 4]>()
        sizes = Concat<axis = 0>(front, rest)
        a = Transpose<perm = [0, 2, 3, 1]>(x)
        b = Reshape(a, sizes)
        c = LayerNormalization<axis = -1>(b, scale, bias)
        d = MatMul(c, square)
        e = ReduceMean<axes = [1], keepdims = 0>(d)
        y = Gemm<transB = 1, alpha = 0.5>(e, square, bias)
        z = ArgMax<axis = 1>(x)
    }""",
    18: """(float[N, 4, 6, 7] x, int64[2] picks) => (float[] y, int32[] z) {
        a, b = Split<axis = 1, num_outputs = 2>(x)
        c = Greater(a, b)
        d = Where(c, a, high)
        e = Gather<axis = 3>(d, picks)
        f = Tile(e, repeats)
        g = Unsqueeze(f, second)
        h = ReduceMax(g, second)
        y = Flatten<axis = 2>(h)
        size = Size(c)
        count = Range(size, end, step)
        i = Expand(count, repeats)
        z = Cast<to = 6>(i)
    }""",
}


def original(rng):
    opset, fixed = pick(rng, *GRAPHS), np.random.default_rng(0)
    weights = {"w": floats(fixed, 4, 2, 3, 3), "square": floats(fixed, 4, 4), "bias": floats(fixed, 4)}
    weights |= {"scale": np.float32([1, 2, 3, 4]), "scales": np.float32([1, 1, 1.5, 0.75])}
    weights |= {"low": np.float32(-1), "high": np.float32(2), "pads": [0, 0, 1, 2, 0, 0, 0, 1]}
    weights |= {"first": [0], "second": [1], "repeats": [1, 2, 1, 1], "end": 200, "step": 7}
    proto = model(GRAPHS[opset], opset)
    used = {name for node in proto.graph.node for name in node.input}
    return model(GRAPHS[opset], opset, **{name: w for name, w in weights.items() if name in used})


def change_entry(rng, values, choices):
    """Replaces, adds or removes one entry of a repeated field."""
    position = int(rng.integers(len(values) + 1))
    values[position : position + pick(rng, 1, 1, 1, 0)] = [pick(rng, *choices)] * pick(rng, 1, 1, 1, 1, 0)


def change_attribute(rng, proto):
    attribute = pick(rng, *(attribute for node in proto.graph.node for attribute in node.attribute))
    if attribute.type == AttributeProto.INTS:
        change_entry(rng, attribute.ints, NUMBERS)
    elif attribute.type == AttributeProto.STRING:
        attribute.s = pick(rng, b"edge", b"nearest", b"cubic", b"DCR", b"align_corners", b"", b"\xff")
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = pick(rng, *REALS)
    else:
        attribute.i = pick(rng, *NUMBERS)


def add_attribute(rng, proto):
    node = pick(rng, *proto.graph.node)
    name, formal = pick(rng, *sorted(onnx.defs.get_schema(node.op_type).attributes.items()), ("axis", None))
    kind = formal.type.name if formal else "INT"
    numbers = [pick(rng, *NUMBERS) for _ in range(pick(rng, 1, 2, 2, 4))]
    word = pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID", "ceil")
    value = {"INTS": numbers, "FLOAT": float(pick(rng, *REALS)), "STRING": word}.get(kind, numbers[0])
    if name not in [attribute.name for attribute in node.attribute]:
        node.attribute.append(onnx.helper.make_attribute(name, value))


def change_values(rng, proto):
    tensor = pick(rng, *proto.graph.initializer)
    values = numpy_helper.to_array(tensor).copy()
    values.flat[rng.integers(values.size)] = pick(rng, *(NUMBERS if values.dtype.kind == "i" else REALS[:5]))
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def change_tensor(rng, proto):
    tensor = pick(rng, *proto.graph.initializer)
    if rng.integers(2):
        change_entry(rng, tensor.dims, NUMBERS)
    else:
        tensor.data_type = rng.integers(30)


def change_input(rng, proto):
    tensor = proto.graph.input[0].type.tensor_type
    pick(rng, *tensor.shape.dim).dim_value = pick(rng, *NUMBERS)
    if not rng.integers(4):
        del tensor.shape.dim[rng.integers(len(tensor.shape.dim))]


def rewire(rng, proto):
    names = ["", "x", *(name for node in proto.graph.node for name in (*node.input, *node.output))]
    node = pick(rng, *proto.graph.node)
    change_entry(rng, pick(rng, node.input, node.input, node.output), names)


def change_operator(rng, proto):
    node = pick(rng, *proto.graph.node)
    repeatable = (name for name in OPERATORS if not name.startswith(("Random", "Multinomial")))
    node.op_type = pick(rng, *sorted(filter(onnx.defs.has, repeatable)))
    schema = onnx.defs.get_schema(node.op_type)
    del node.attribute[:], node.input[schema.max_input :]


def change_opset(rng, proto):
    proto.opset_import[0].version = rng.integers(-1, 32)


CHANGES = [change_attribute, add_attribute, change_values, change_operator, rewire] * 2
CHANGES += [change_tensor, change_input, change_opset]


def mutant(rng):
    proto = original(rng)
    if rng.integers(4):
        pick(rng, *CHANGES)(rng, proto)
        return proto.SerializeToString()
    data = bytearray(proto.SerializeToString())
    for _ in range(pick(rng, 1, 1, 3)):
        start = rng.integers(len(data))
        data[start : start + pick(rng, 1, 1, 1, 0, 9)] = rng.bytes(pick(rng, 1, 1, 1, 0))
    return bytes(data)


def run_oracle(data, feed):
    try:
        return oracle(data).run(None, feed)
    except Exception:
        return None


class Judge:
    """ONNX Runtime in a process of its own, as some mutants end it."""

    def __init__(self):
        self.process = None

    def run(self, data, feed):
        self.process = self.process or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.process.submit(run_oracle, data, feed).result()
        except BrokenProcessPool:
            self.process = None
            return None


def outcome(rng, judge):
    data = mutant(rng)
    try:
        session, feed = stridewise.onnx.load(data, size_limit=SIZE_LIMIT), {}
        for port in session.get_inputs():
            shape = [length if isinstance(length, int) else 2 for length in port.shape or ()]
            feed[port.name] = np.asarray(rng.uniform(-2, 2, shape)).astype(port.dtype)
        outputs = session.run(None, feed)
    except (stridewise.onnx.ModelError, sw.ShapeError):
        return "refused"
    except IndexError as error:
        if "out of range: use" not in str(error):
            raise
        return "refused"
    expected = judge.run(data, feed)
    if expected is not None and all(np.isfinite(y).all() for y in (*outputs, *expected)):
        assert_same_network_outputs(outputs, expected)
        return "matched"
    with mock.patch.object(sw, "compile", functools.partial(sw.compile, reference=True)):
        assert_same_network_outputs(outputs, stridewise.onnx.load(data).run(None, feed))
    return "consistent"


def main(seed, count):
    judge = Judge()
    for number in range(count):
        print(number, end=" ", flush=True)  # After a crash or a hang, this says which mutant it was.
        print(outcome(np.random.default_rng([seed, number]), judge), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
