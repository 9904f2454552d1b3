"""The rules that every operation follows: kinds of array, types, and `out=`."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from common import LAYOUTS, assert_close, normal
from terms import term_sizes

import stridewise as sw


@pytest.fixture
def case(rng):
    x, w = normal(rng, (2, 16, 9, 10)), normal(rng, (16, 16, 3, 3))
    want, sizes = sw.compile(sw.conv, reference=True)(x, w, padding=1), term_sizes(sw.conv, x, w, padding=1)
    return x, w, partial(assert_close, want=want, sizes=sizes)


def test_unaligned_byte_swapped_and_read_only_inputs(case):
    x, w, assert_is_conv = case
    unaligned = np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    record = np.zeros(x.shape, [("flag", "u1"), ("value", "f4")])
    record["value"] = x
    for odd in (unaligned, x.astype(">f4"), record["value"]):
        assert_is_conv(sw.conv(odd, w.astype(">f4"), padding=1))
        assert_is_conv(sw.compile(lambda x: sw.conv(x, w, padding=1))(odd))


@pytest.mark.parametrize(
    ("x", "w", "result"),
    [("f4", "f8", "f4"), ("f8", "f4", "f8"), ("u1", "f8", "f8"), ("?", "i8", "f4"), ("f2", "f4", "f2")],
)
def test_the_result_has_the_first_float_type(x, w, result):
    y = sw.conv(np.ones((1, 2, 3), x), np.ones((1, 2, 3), w))
    assert (y.dtype, y.item()) == (result, 6)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "operation",
    [
        lambda x, w: sw.conv(x, w, padding=1, activation="silu"),
        lambda x, w: sw.conv(x, w[..., :1, :1]),
        lambda x, w: sw.conv(x, w[:, :1], groups=16),
        lambda x, w: sw.avg_pool(x, 2),
        lambda x, w: sw.softmax(x, 1),
    ],
)
def test_half_floats_are_stored_as_they_are(rng, operation, half):
    x, w = normal(rng, (2, 16, 9, 10), half, "last"), normal(rng, (16, 16, 3, 3), half)
    y = operation(x, w)
    assert y.dtype == half
    assert_close(y, operation(x.astype(np.float32), w.astype(np.float32)), term_sizes(operation, x, w))


def test_half_floats_are_summed_in_float32():
    assert sw.matmul(np.ones(4000, np.float16), np.ones(4000, np.float16)) == 4000


def test_a_torch_tensor_gives_a_torch_tensor(case):
    x, w, assert_is_conv = case
    x, w = torch.from_numpy(x), torch.from_numpy(w).requires_grad_()
    with torch.no_grad():
        for y in (sw.conv(x, w, padding=1), sw.compile(sw.conv)(x, w, padding=1)):
            assert isinstance(y, torch.Tensor)
            assert_is_conv(y.numpy())
    assert sw.conv(x, w).requires_grad


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ones(2, complex), "relu's `x` holds complex"),
        (np.ma.masked_array([1.0]), "masked array"),
        (["a"], "type <U1"),
        ([[1], [1, 2]], "not an array"),
        (None, "not None"),
        (torch.empty(2, device="meta"), "cannot read in place"),
    ],
)
def test_what_is_no_array_of_numbers_is_refused(value, message):
    with pytest.raises(sw.DTypeError, match=message):
        sw.relu(value)


def test_surplus_and_unknown_arguments_are_pythons_errors():
    for call in (lambda: sw.relu(1.0, 2), lambda: sw.relu(1.0, x=2), lambda: sw.relu(1.0, dim=2), sw.relu):
        with pytest.raises(TypeError, match=r"relu\(\)"):
            call()
    with pytest.raises(TypeError, match="`alpha` must be a number, not '1'"):
        sw.elu([1.0], "1")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_at_any_strides(rng, case, layout):
    x, w, assert_is_conv = case
    out = normal(rng, x.shape, layout=layout)
    assert sw.conv(x, w, padding=1, out=out) is out
    assert_is_conv(out)
    assert_close(sw.relu(x, out=out), np.maximum(x, 0))


def test_out_may_overlap_an_input_or_be_byte_swapped(case):
    x, w, assert_is_conv = case
    assert_is_conv(sw.conv(x, w, padding=1, out=np.empty(x.shape, ">f4")))
    assert_is_conv(sw.conv(x, w, padding=1, out=x))
    line = np.arange(100.0)
    assert sw.relu(line, out=line[::-1]).tolist() == list(range(100))


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.zeros(4), r"shape \(4,\), and the result \(3,\)"),
        (np.zeros(3, np.float32), "holds float32, and the result float64"),
        (np.broadcast_to(0.0, 3), "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,)), "share memory"),
        ([0.0] * 3, "not list"),
    ],
)
def test_a_wrong_out_is_refused_before_anything_is_written(out, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sw.relu(np.ones(3), out=out)
    assert not np.any(out)


def test_a_new_float_plans_nothing():
    x = np.float32([-1, 1])
    sw.leaky_relu(x, 0.1)
    with sw.profile() as profile:
        assert [sw.leaky_relu(x, slope)[0] for slope in (0.5, 2, np.float32(4))] == [-0.5, -2, -4]
    assert profile.plans == 0


def test_torch_notices_a_write_into_out():
    weight, out = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * out).sum()
    sw.relu(torch.zeros(3), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_floats_that_make_no_sense_are_refused_on_every_call():
    x = np.ones(3)
    assert sw.hardtanh(x, 2.0, 3.0).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match=r"min_val=2\.0 is over its max_val=1\.0"):
        sw.hardtanh(x, 2.0, 1.0)
    with pytest.raises(ValueError, match="must not be 0"):
        sw.compile(lambda x: sw.celu(x, alpha=0.0))(x)
