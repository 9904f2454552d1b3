"""Compiled functions and models travel to other processes."""

import copy
import pickle

import numpy as np
import pytest
from common import run_python

import stridewise as sw
import stridewise.models

pytestmark = pytest.mark.cpu


def squares(x):
    return (x * x).sum()


@sw.compile
def doubled(x):
    return x * 2


@sw.grad
def slope(x):
    return (x * x).sum()


class Scaler:
    def __init__(self, factor):
        self.factor = np.array(factor)

    @sw.compile
    def scaled(self, x):
        return x * self.factor


@pytest.mark.parametrize(
    "fn",
    [
        doubled,
        sw.compile(squares),
        sw.compile(slope),
        sw.compile(sw.relu, reference=True),
        sw.compile(sw.value_and_grad(squares)),
        Scaler(3.0).scaled,
    ],
)
@pytest.mark.parametrize("duplicate", [lambda fn: pickle.loads(pickle.dumps(fn)), copy.deepcopy])
def test_a_compiled_function_pickles_after_use(fn, duplicate):
    x = np.array([1.0, -2.0])
    want, twin = fn(x), duplicate(fn)
    np.testing.assert_equal(twin(x), want)
    assert twin.explain(x) == fn.explain(x)


def test_a_function_decorated_in_the_main_script_pickles_by_name_or_by_value(tmp_path):
    code = f"""
    import pickle, cloudpickle, pathlib
    offset = np.arange(2.0)

    @sw.compile
    def shifted(x, *, by=1):
        return x + offset * by

    @sw.grad
    def slope(x):
        return (x * offset).sum()

    print(*pickle.loads(pickle.dumps(shifted))(np.ones(2)), *pickle.loads(pickle.dumps(slope))(np.ones(2)))
    pathlib.Path({str(tmp_path / "fn")!r}).write_bytes(cloudpickle.dumps([shifted, slope]))
    """
    assert run_python(code).stdout.split() == ["1.0", "2.0", "0.0", "1.0"]
    functions = pickle.loads((tmp_path / "fn").read_bytes())
    assert [fn(np.ones(2)).tolist() for fn in functions] == [[1, 2], [0, 1]]


def test_a_model_pickles_with_its_weights_and_edited_params(rng):
    model = stridewise.models.load("mobilenetv2_100", weights="random", num_classes=3)
    images = rng.standard_normal((1, 3, 32, 32), np.float32)
    logits = model(images)
    model.params["classifier.bias"][:] = 7
    twin = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(twin(images), logits)
    assert (twin.params["classifier.bias"].tolist(), twin.labels) == ([7, 7, 7], model.labels)
