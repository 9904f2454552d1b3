"""Small ONNX models written as text, and ONNX Runtime as their oracle."""

import os

import ml_dtypes
import numpy as np
import onnx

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


def assert_same_outputs(ours, theirs, terms=4):
    """An element may be off by a few roundings of itself and of its terms, whose total size is `terms`."""
    assert [(y.shape, y.dtype) for y in ours] == [(y.shape, y.dtype) for y in theirs]
    for y, expected in zip(ours, theirs):
        if y.dtype.kind in "biu":
            np.testing.assert_array_equal(y, expected)
        else:
            eps = float(ml_dtypes.finfo(y.dtype).eps)
            np.testing.assert_allclose(y.astype(float), expected.astype(float), 4 * eps, 2 * eps * terms)


def assert_same_network_outputs(ours, theirs):
    """A network's terms are not at hand, so the median output that is not 0 stands for their size.

    A thousand terms of either sign add up to 1/32 of their sizes, and each has the rounding errors of dozens
    of layers, taken as 32 times its own. ResNet-50 and the U-Net use a third and a half of that bound.
    """
    assert len(ours) == len(theirs)
    for y, expected in zip(ours, theirs):
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)].astype(float))
        assert_same_outputs([y], [expected], 32 * 32 * np.median(sizes) if sizes.size else 0)


def assert_matches_oracle(proto, terms=4, **inputs):
    """Returns the names of the steps that the model took."""
    with sw.profile() as profile:
        outputs = load(proto).run(None, inputs)
    assert_same_outputs(outputs, oracle(proto).run(None, inputs), terms)
    return [step.name for step in profile.steps]


def plans_over(proto, feeds):
    """Holds each result against ONNX Runtime's, and gives the number of plans that each call made."""
    ours, theirs, counts = load(proto), oracle(proto), []
    for feed in feeds:
        with sw.profile() as profile:
            assert_same_outputs(ours.run(None, feed), theirs.run(None, feed), terms=64)
        counts.append(profile.plans)
    return counts
