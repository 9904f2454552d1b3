"""What users stored with a released version still opens. The files in data/v1 were written by 6a89ad4."""

import io
import lzma
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from common import ROOT

import stridewise as sw
from stridewise import _pickles
from stridewise.backends.cpu.backend import CpuBackend
from stridewise.runtime import tuning

pytestmark = pytest.mark.cpu

VERSION_1 = ROOT / "tests/data/v1"


def pattern(*shape):
    """The stored weights repeat like this too, so that whole models compress to a few kilobytes."""
    return np.resize(np.sin(np.arange(251, dtype=np.float32) ** 2), shape)


def opened(name):
    return pickle.loads(lzma.decompress((VERSION_1 / f"{name}.pickle.xz").read_bytes()))


def assert_as_stored(name, got):
    with np.load(VERSION_1 / "results.npz") as results:
        np.testing.assert_allclose(got, results[name], rtol=1e-4, atol=1e-6)


def test_a_compiled_function():
    assert_as_stored("function", opened("function")(pattern(1, 3, 5, 5)))


def test_a_gradient():
    gradient = opened("gradient")
    assert_as_stored("gradient", gradient(pattern(7))[1])
    assert "reference" in gradient.explain(pattern(7))


def test_every_public_function_and_class():
    stored = opened("public_names")
    assert len(stored) == 65
    assert [name for name, value in stored.items() if value is not getattr(sw, name)] == []


@pytest.mark.parametrize("name", ["mobilenetv2_100", "efficientnet_b0", "resnet18"])
def test_a_model(name):
    model = opened(name)
    assert_as_stored(name, model(pattern(1, 3, 32, 32)))
    assert (model.name, model.input_shape, model.labels[2]) == (name, (3, 224, 224), "class 2")
    assert model.preprocess(ROOT / "examples/cat.jpg").shape == (1, 3, 224, 224)
    assert name == "resnet18" or model.params["classifier.bias"].tolist() == [7, 7, 7]


def test_an_onnx_session():
    session = opened("session")
    (y,) = session.run(None, {"x": pattern(1, 3, 5, 5), "flag": np.array(True)})
    assert_as_stored("session", y)
    assert [(port.name, port.shape) for port in session.get_inputs()] == [("x", ["N", 3, 5, 5]), ("flag", [])]


def test_tuning_records(monkeypatch, tmp_path):
    for record in VERSION_1.glob("*.tuning"):
        shutil.copy(record, tmp_path)
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(CpuBackend, "identity", lambda self: "a test device")
    monkeypatch.setattr(tuning, "_winners", {})
    monkeypatch.setattr(tuning, "_race", lambda trials: pytest.fail("the record was not found"))
    x, w, taps = pattern(1, 8, 12, 12), pattern(8, 8, 3, 3), pattern(8, 4, 5)
    with sw.profile() as profile:
        sw.conv_grad_input(sw.conv(x, w, algorithm="fastest"), w, x.shape, algorithm="fastest")
        sw.compile(lambda x: sw.conv(x, taps), tune=True)(pattern(1, 4, 40))
    assert [step.algorithm for step in profile.steps] == ["fft"] * 3


def test_an_old_pickle_opens_in_a_process_that_has_imported_nothing():
    code = "import lzma, numpy, pickle, sys; print(pickle.load(lzma.open(sys.argv[1]))(numpy.ones(1))[1])"
    command = [sys.executable, "-c", code, VERSION_1 / "gradient.pickle.xz"]
    assert subprocess.check_output(command, text=True).strip() == "[1.]"


@pytest.mark.parametrize("name", ["function", "gradient", "efficientnet_b0", "session"])
def test_a_new_pickle_names_only_the_restoring_function_and_public_ones(name):
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    named, old = set(), opened(name)
    new = Recorder(io.BytesIO(pickle.dumps(old))).load()
    assert type(new) is type(old)
    assert {pair for pair in named if pair[0].startswith("stridewise.")} == {
        ("stridewise._pickles", "restore")
    }


def test_a_pickle_of_a_newer_format_is_refused_by_name():
    with pytest.raises(pickle.UnpicklingError, match="newer Stridewise, in format 3"):
        _pickles.restore(3, "model")
