"""The node cases of ONNX's backend suite, but for strings and `ai.onnx.ml`, and its whole networks."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from common import ROOT
from onnx.backend.test.loader import DATA_DIR, load_model_tests
from onnx_support import assert_matches_oracle, load, oracle

import stridewise.onnx
from stridewise.onnx._operators import OPERATORS

TYPES = {"BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"}
TYPES |= {f"{kind}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)}

# These ask for what docs/onnx.md lists as missing, as do those with other types, and must be refused.
REFUSED = re.compile(r"test_(adagrad|adam|momentum|nesterov|gradient|flexattention|image|dequantize_?packed)")
# These expect the numbers that NumPy draws.
RANDOM = re.compile(r"test_(bernoulli|training_dropout(_default)?(_mask)?$)")
# This one divides by the elements that ceil_mode lets a window overhang. ONNX Runtime and PyTorch do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# Spelled out, these round by more than their tolerance: to 0, or at each step in float16.
INEXACT = re.compile(r"test_(logsoftmax_small_log.*_expanded(_ver18)?|attention_4d_causal_fp16(_expanded)?)$")


def types_in(case):
    ports = "".join(str(port.type) for port in (*case.model.graph.input, *case.model.graph.output))
    return {onnx.TensorProto.DataType.Name(int(code)) for code in re.findall(r"elem_type: (\d+)", ports)}


@functools.cache
def suite():
    """Chosen by the models alone, so that an importer which refuses too much cannot shrink it."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    cases = [case for case in cases if all(node.domain != "ai.onnx.ml" for node in case.model.graph.node)]
    return [case for case in cases if "STRING" not in types_in(case)]


def as_value(value):
    """An array, a list of them for a sequence, or None for an empty optional."""
    if value is None or isinstance(value, list):
        return value and list(map(as_value, value))
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def feeds(case):
    for inputs, expected in case.data_sets:
        yield (
            {port.name: as_value(x) for port, x in zip(case.model.graph.input, inputs)},
            as_value(list(expected)),
        )


def assert_expected(y, wanted, rtol, atol):
    if wanted is None:
        assert y is None
    elif isinstance(wanted, list):
        assert isinstance(y, list)
        for pair in zip(y, wanted, strict=True):
            assert_expected(*pair, rtol, atol)
    else:
        assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
        if y.dtype.kind in "biu":
            np.testing.assert_array_equal(y, wanted)
        else:  # The suite's own runner allows bfloat16 two units in its last place.
            least = 2**-6 if y.dtype.name == "bfloat16" else 0
            np.testing.assert_allclose(y.astype(float), wanted.astype(float), max(rtol, least), atol)


def failure(case, runtime=load, atol=0):
    """The error, or None if the runtime passes the case."""
    try:
        session = runtime(case.model)
        for feed, expected in feeds(case):
            assert_expected(session.run(None, feed), expected, case.rtol, max(atol, case.atol))
    except Exception as error:
        return error
    return None


def is_accounted_for(case, error):
    if (REFUSED.match(case.name) and "_expanded" not in case.name) or not types_in(case) <= TYPES:
        return isinstance(error, stridewise.onnx.UnsupportedError)
    if RANDOM.match(case.name) or case.name == DISPUTED:
        return isinstance(error, AssertionError) and "Mismatched elements" in str(error)
    return error is None or bool(INEXACT.match(case.name) and failure(case, atol=1e-3) is None)


def surprises(errors):
    return {case.name: repr(error)[:400] for case, error in errors if not is_accounted_for(case, error)}


def test_a_case_of_each_operator_and_a_sample_of_the_rest():
    single = {case.model.graph.node[0].op_type: case for case in suite() if len(case.model.graph.node) == 1}
    assert surprises((case, failure(case)) for case in [*single.values(), *suite()[::40]]) == {}


@pytest.mark.slow
def test_we_pass_97_percent_of_the_cases_that_onnx_runtime_passes():
    errors = [(case, failure(case)) for case in suite()]
    judged = [error for case, error in errors if failure(case, oracle) is None]
    assert len(judged) > len(errors) / 2
    assert judged.count(None) >= 0.97 * len(judged)
    assert surprises(errors) == {}


def test_the_disputed_case_gives_onnx_runtimes_result():
    (case,) = (case for case in suite() if case.name == DISPUTED)
    assert_matches_oracle(case.model, **next(feeds(case))[0])


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(Path(DATA_DIR, "light").glob("*.onnx")), ids=lambda path: path.stem)
def test_the_suites_whole_networks(path):
    """They have constant weights, and are fed a ramp."""
    session = stridewise.onnx.load(path)
    ramps = {p.name: np.arange(np.prod(p.shape)).reshape(p.shape) for p in session.get_inputs()}
    (y,) = session.run(None, {name: (ramp / ramp.size).astype(np.float32) for name, ramp in ramps.items()})
    expected = as_value(onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb")))
    np.testing.assert_allclose(y, expected, rtol=2e-3, atol=1e-7)


def test_the_manual_lists_the_operators():
    page = (ROOT / "docs" / "onnx.md").read_text("utf-8")
    table = page.partition("## Operators")[2].partition("###")[0]
    listed = [name for row in re.findall(r"^\| [^|]+ \| (`.*) \|$", table, re.M) for name in row.split()]
    names = (name.removeprefix("com.microsoft.") for name in OPERATORS)
    assert sorted(listed) == sorted(f"`{name}`" for name in names)
