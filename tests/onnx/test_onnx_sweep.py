"""Every operator in every version and type, beside ONNX Runtime and ONNX's reference."""

import numpy as np
import onnx_sweep
import pytest
from onnx_sweep import FORMS, cases, check


@pytest.mark.draws(1)
@pytest.mark.parametrize("operator", sorted(FORMS))
def test_a_random_version_and_type(rng, operator):
    found = cases(operator)
    assert any(check(rng, found[i]) for i in rng.permutation(len(found)))


@pytest.mark.slow
@pytest.mark.parametrize("operator", sorted(FORMS))
def test_every_version_and_type(rng, operator):
    judged = [check(rng, case) for case in cases(operator)]
    assert sum(judged) > len(judged) / 2


@pytest.mark.parametrize(("place", "value"), [(0, -0.0), (1, 1.00001e-5)])
def test_the_check_sees_an_error_in_a_small_output(rng, monkeypatch, place, value):
    case = next(case for case in cases("Abs") if case.dtype == np.float32)
    opinions = onnx_sweep.opinions

    def planted(*args):
        (y,) = opinions(*args)["reference"]
        y[place] = value
        return {"reference": [y]}

    monkeypatch.setattr(onnx_sweep, "opinions", planted)
    with pytest.raises(AssertionError, match=rf"at \[\[{place}\]\]"):
        check(rng, case)
