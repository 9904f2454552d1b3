"""Models and the commands on each device that is present."""

import pickle
import re
from collections import Counter
from functools import partial

import numpy as np
import pytest
from common import ROOT, normal, run_python
from onnx_support import model

import stridewise as sw
from stridewise import models
from stridewise.cli import main
from stridewise.graph.devices import find, place_of
from stridewise.models import _efficientnet

CAT = ROOT / "examples" / "cat.jpg"


@pytest.fixture
def resnet(each_device):
    return models.load("resnet18", "random", num_classes=3, device=each_device)


def places(*trees):
    found = set()
    sw.tree_map(lambda array: found.add(place_of(array)), trees)
    return found


def test_the_manuals_example_runs(each_device, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/devices.md").read_text("utf-8"), re.DOTALL)
    exec(example.replace('"opencl"', repr(each_device)), {})
    assert capsys.readouterr().out == "(8, 1, 3, 3)\n"


def test_a_models_arrays_are_on_its_device(each_device, resnet):
    assert places(resnet.preprocess(CAT), resnet.params, resnet.state) == {each_device}
    with pytest.raises(sw.DeviceError, match=f"images are on cpu and the model on {each_device}"):
        resnet(np.zeros((1, 3, 8, 8), np.float32))


def test_a_model_pickles_and_saves_with_its_edits(each_device, resnet, tmp_path):
    sw.relu(sw.to_device(np.float32([7, 7, 7]), each_device), out=resnet.params["fc.bias"])
    twin = pickle.loads(pickle.dumps(resnet))
    assert (twin.device, places(twin.params, twin.state)) == (each_device, {each_device})
    models.save(tmp_path / "model.safetensors", twin.params | twin.state)
    assert models.load("resnet18", tmp_path / "model.safetensors").params["fc.bias"].tolist() == [7, 7, 7]


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.subprocess
def test_classify_agrees_with_the_cpu(each_device):
    """In a new process, so with the driver as users have it."""
    code = "from stridewise.cli import main; main(['classify', {!r}, '--device', {!r}])"
    ours, cpus = (run_python(code.format(str(CAT), device)).stdout for device in (each_device, "cpu"))
    assert "cat" in ours
    for line, expected in zip(ours.splitlines()[1:], cpus.splitlines()[1:], strict=True):
        (share, label), (expected_share, expected_label) = line.split("%"), expected.split("%")
        assert (float(share), label) == (pytest.approx(float(expected_share), abs=0.11), expected_label)


def test_efficientnet_has_no_step_for_padding_reshaping_a_norm_or_an_activation(each_device):
    """Its 81 convolutions and its head are a step each. The only others are the stages of its means."""
    network = models.load("efficientnet_b0", "random", device=each_device)
    rows = network.explain(network.preprocess(CAT)).splitlines()[1:-1]
    main_ops = Counter(next(iter(re.findall(r"\b(conv|matmul|sum)\b", row)), row) for row in rows)
    assert main_ops == {"conv": 81, "matmul": 1, "sum": main_ops["sum"]}


def assert_trains_as_on_the_cpu(each_device, network, images):
    """In float64: statistics of a dozen values magnify float32's rounding, and rectifiers flip on it."""

    def loss(params, state, images, labels):
        logits, state = network.apply(params, state, images, train=True)
        return sw.cross_entropy(logits, labels), state

    step = sw.compile(sw.value_and_grad(loss, has_aux=True))
    floats = sw.tree_map(lambda array: array.astype(np.float64), (network.params, network.state, images))
    arguments = *floats, np.arange(len(images))
    results = step(*sw.to_device(arguments, each_device))
    assert places(results) == {each_device}
    # A bias that a later batch norm cancels has a gradient of mere rounding, hence the absolute bound.
    compare = partial(np.testing.assert_allclose, rtol=1e-7, atol=1e-9)
    sw.tree_map(compare, sw.to_numpy(results), step(*arguments))


def test_a_short_mobilenet_trains_as_on_the_cpu(each_device, rng, monkeypatch):
    monkeypatch.setattr(_efficientnet, "MOBILENETV2", [_efficientnet.Stage(1, 32, 3, 1, expansion=1)])
    network = models.load("mobilenetv2_100", "random", num_classes=3)
    assert_trains_as_on_the_cpu(each_device, network, normal(rng, (3, 3, 8, 10)))


@pytest.mark.slow
def test_mobilenetv2_trains_as_on_the_cpu(each_device, rng):
    network = models.load("mobilenetv2_100", "random", num_classes=3)
    assert_trains_as_on_the_cpu(each_device, network, normal(rng, (3, 3, 40, 56)))


def test_profile_and_info_name_the_device(each_device, tmp_path, capsys):
    path, name = tmp_path / "model.onnx", find(each_device).properties.name
    path.write_bytes(model("(float[4,4] x) => (float[4,4] y) {y = MatMul(x, x)}").SerializeToString())
    assert main(["profile", str(path), "--device", each_device, "--calls", "2"]) == main(["info"]) == 0
    out = capsys.readouterr().out
    assert f"2 calls on {find(each_device).name}" in out
    assert re.search(r"matmul +4×4 +direct +2 ", out)
    assert re.search(f"^Device {each_device} +{re.escape(name)}", out, re.MULTILINE)
    assert re.search(r"^Device hip +.+\. ROCm has not run on hardware$", out, re.MULTILINE)
