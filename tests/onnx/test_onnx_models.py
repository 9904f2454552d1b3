"""The benchmarks' networks, exported from PyTorch, against ONNX Runtime."""

import sys

import pytest
from common import ROOT
from onnx_support import assert_same_network_outputs, floats, oracle

import stridewise as sw
import stridewise.onnx
from stridewise import models

sys.path.append(str(ROOT))
from benchmarks import networks
from benchmarks.onnx import TEN_OTHERS, exported
from benchmarks.tasks import TASKS

pytestmark = pytest.mark.large

slow = pytest.mark.slow


def assert_matches(path, *inputs):
    session, expected = stridewise.onnx.load(path), oracle(path)
    for x in inputs:
        feed = {session.get_inputs()[0].name: x}
        assert_same_network_outputs(session.run(None, feed), expected.run(None, feed))


@pytest.mark.parametrize("name", [TEN_OTHERS[0], *(pytest.param(n, marks=slow) for n in TEN_OTHERS[1:])])
def test_classifiers(name, tmp_path):
    assert_matches(*exported(name, 1, tmp_path))


@slow
@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize("name", TASKS)
def test_other_tasks(name, opset, tmp_path):
    TASKS[name].export(2, tmp_path / "m.onnx", opset_version=opset)
    assert_matches(tmp_path / "m.onnx", TASKS[name].samples(2))


@pytest.mark.parametrize(
    ("name", "opset", "shapes"),
    [
        ("recogniser", 13, [(1, 3, 48, 100), (2, 3, 48, 57)]),
        pytest.param("detector", 12, [(1, 3, 64, 96)], marks=slow),
        pytest.param("detector", 17, [(1, 3, 64, 96), (2, 3, 160, 32)], marks=slow),
        pytest.param("unet", 11, [(1, 3, 24, 40), (3, 3, 64, 16)], marks=slow),
        pytest.param("audio", 11, [(1, 1, 1000), (3, 1, 4321)], marks=slow),
    ],
)
def test_open_batch_and_size(name, opset, shapes, rng, tmp_path):
    open_axes = (0, *range(2 + (name == "recogniser"), len(shapes[0])))
    task = TASKS[name]._replace(shape=shapes[0][1:], free_axes=open_axes)
    task.export(1, tmp_path / "m.onnx", opset_version=opset)
    assert_matches(tmp_path / "m.onnx", *(floats(rng, *shape) for shape in shapes))


@slow
@pytest.mark.cpu
@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenetv2_100", "resnet18"])
def test_an_imported_graph_takes_the_steps_of_the_one_written_by_hand(name, tmp_path):
    path, x = exported(name, 1, tmp_path)
    session, model = stridewise.onnx.load(path), models.load(name, str(networks.weights_file(name, tmp_path)))
    with sw.profile() as imported:
        session.run(None, {session.get_inputs()[0].name: x})
    with sw.profile() as written:
        model(x)
    assert [(s.name, s.algorithm) for s in imported.steps] == [(s.name, s.algorithm) for s in written.steps]
