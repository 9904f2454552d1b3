"""Small ONNX models written as text, and ONNX Runtime as their oracle."""

import os

import numpy as np
import onnx
from support import assert_close

import stridewise as sw
import stridewise.onnx

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is on by default, and read as the library starts.
import onnxruntime

onnxruntime.set_default_logger_severity(4)


def model(graph, opset=17, **weights):
    """A model from a graph in ONNX's text syntax, such as "(float[N] x) => (float[N] y) {y = Relu(x)}"."""
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> graph {graph}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), n) for n, w in weights.items())
    return proto


def load(proto, **options):
    return stridewise.onnx.load(proto.SerializeToString(), **options)


def oracle(source):
    """An ONNX Runtime session that runs the graph as it is written, from a model, its bytes or its path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_same_outputs(ours, theirs, tolerance=None):
    assert [y.dtype for y in ours] == [y.dtype for y in theirs]
    for y, expected in zip(ours, theirs):
        assert_close(y, expected, tolerance)


def assert_matches_oracle(proto, tolerance=None, **inputs):
    """Returns the names of the steps that the model took."""
    with sw.profile() as profile:
        outputs = load(proto).run(None, inputs)
    assert_same_outputs(outputs, oracle(proto).run(None, inputs), tolerance)
    return [step.name for step in profile.steps]
