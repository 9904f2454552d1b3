"""ONNX's own backend suite, for our operators on float, integer and bool tensors."""

import functools
import re
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from common import ROOT
from onnx.backend.test.loader import DATA_DIR, load_model_tests
from onnx_support import assert_matches_oracle, load

import stridewise.onnx
from stridewise.onnx._operators import OPERATORS

TYPES = {"BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"}
TYPES |= {f"{kind}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)}

# The counts are those of the onnx release that the `test` extra pins.
OPERATOR_CASES, EXPANDED_CASES = 917, 487

# These ask for what docs/onnx.md lists as missing, and must be refused.
REFUSED = re.compile(r"test_(training_dropout|scatternd_.*(add|multiply|max|min|mean))")
# This one divides by the elements that ceil_mode lets a window overhang. ONNX Runtime and PyTorch do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# Spelled out as they are, these round by more than their tolerance: to 0, or at each step in float16.
INEXACT = re.compile(r"test_(logsoftmax_small_log.*_expanded(_ver18)?|attention_4d_causal_fp16_expanded)$")


def graphs(graph):
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from graphs(attribute.g)


def is_ours(case):
    """Decided from the model alone, so that an importer which refuses too much cannot shrink the suite."""
    for graph in graphs(case.model.graph):
        types = [port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)]
        types += [a.i for node in graph.node for a in node.attribute if a.name == "to"]
        if not TYPES.issuperset(map(onnx.TensorProto.DataType.Name, types)):
            return False
        if any(node.domain or node.op_type not in OPERATORS for node in graph.node):
            return False
    return True


@functools.cache
def suite():
    """The cases by operator. "expanded" holds those that spell out a function in other operators."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    groups = defaultdict(list)
    for case in filter(is_ours, cases):
        groups["expanded" if "_expanded" in case.name else case.model.graph.node[-1].op_type].append(case)
    return groups


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def run_case(case):
    session = load(case.model)
    rtol, atol = case.rtol, 1e-3 if INEXACT.match(case.name) else case.atol
    for inputs, expected in case.data_sets:
        feed = {port.name: as_array(x) for port, x in zip(session.get_inputs(), inputs, strict=True)}
        if case.name == DISPUTED:
            assert_matches_oracle(case.model, **feed)
            continue
        for y, wanted in zip(session.run(None, feed), map(as_array, expected), strict=True):
            assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
            if y.dtype.kind in "biu":
                np.testing.assert_array_equal(y, wanted)
            else:  # The suite's own runner allows bfloat16 two units in its last place.
                least = 2**-6 if y.dtype.name == "bfloat16" else 0
                np.testing.assert_allclose(y.astype(float), wanted.astype(float), max(rtol, least), atol)


def failures(cases):
    assert cases
    found = {}
    for case in cases:
        try:
            if REFUSED.match(case.name):
                with pytest.raises(stridewise.onnx.ModelError, match=r"training mode|with reduction="):
                    run_case(case)
            else:
                run_case(case)
        except (Exception, pytest.fail.Exception) as error:
            found[case.name] = f"{type(error).__name__}: {error}"
    return found


def test_how_many_cases_run():
    names = [case.name for operator in OPERATORS for case in suite()[operator]]
    assert (len(names), len(suite()["expanded"])) == (OPERATOR_CASES, EXPANDED_CASES)
    assert sum(bool(REFUSED.match(name)) for name in names) == 15


@pytest.mark.parametrize("operator", sorted(OPERATORS))
def test_every_case_of_an_operator(operator):
    assert failures(suite()[operator]) == {}


@pytest.mark.parametrize("step", [40, pytest.param(1, marks=pytest.mark.slow)])
def test_functions_spelled_out_in_our_operators(step):
    assert failures(suite()["expanded"][::step]) == {}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(Path(DATA_DIR, "light").glob("*.onnx")), ids=lambda path: path.stem)
def test_the_suites_whole_networks(path):
    """They have constant weights, and are fed a ramp."""
    session = stridewise.onnx.load(path)
    ramps = {p.name: np.arange(np.prod(p.shape)).reshape(p.shape) for p in session.get_inputs()}
    (y,) = session.run(None, {name: (ramp / ramp.size).astype(np.float32) for name, ramp in ramps.items()})
    expected = as_array(onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb")))
    np.testing.assert_allclose(y, expected, rtol=2e-3, atol=1e-7)


def test_the_manual_lists_the_operators():
    page = (ROOT / "docs" / "onnx.md").read_text("utf-8")
    table = page.partition("## Operators")[2].partition("###")[0]
    listed = [name for row in re.findall(r"^\| [^|]+ \| (`.*) \|$", table, re.M) for name in row.split()]
    assert sorted(listed) == sorted(f"`{name}`" for name in OPERATORS)
    assert f"{OPERATOR_CASES} cases" in page
