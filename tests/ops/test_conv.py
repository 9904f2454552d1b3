import numpy as np
import pytest
import scipy.signal
from common import (
    LAYOUTS,
    assert_gives,
    assert_matches_reference,
    laid_out,
    normal,
    pick,
    steps,
)
from conv_cases import KINDS, draw_case, torch_conv

import stridewise as sw

pytestmark = pytest.mark.kernels


@pytest.mark.draws(10)
@pytest.mark.parametrize("kind", KINDS)
def test_matches_pytorch_and_the_reference(rng, kind):
    x, w, b, options = draw_case(rng, kind)
    want = torch_conv(x, w, b, **options)
    assert_gives(want, sw.conv, x, w, b, **options)
    assert_matches_reference(lambda x: sw.conv(x, w, b, **options), x, want=want)


@pytest.mark.draws(4)
@pytest.mark.parametrize("kind", KINDS)
def test_nan_and_inf_spoil_only_the_windows_that_hold_them(rng, kind):
    x, w, b, options = draw_case(rng, kind)
    for value in (np.nan, np.inf):
        x[tuple(rng.integers(x.shape))] = value
    assert_matches_reference(lambda x: sw.conv(x, w, b, activation="relu", **options), x)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 17, 49])
@pytest.mark.parametrize("groups", [1, 20])
def test_every_count_of_rows_in_a_tile(rng, rows, groups):
    x, w = normal(rng, (2, 20, 1, rows), layout="last"), normal(rng, (20, 20 // groups, 1, 3))
    want = torch_conv(x, w, padding=[(0, 0), (1, 1)], groups=groups)
    assert_gives(want, sw.conv, x, w, padding=(0, 1), groups=groups)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 64, 40, 40), (200, 64, 3, 3), {"padding": [(1, 1)] * 2}),
        ((1, 700, 5, 5), (600, 700, 1, 1), {"padding": [(0, 0)] * 2}),
        ((1, 24, 9000), (24, 1, 40), {"padding": [(39, 0)], "groups": 24}),
        ((1, 16, 300), (16, 1, 3), {"padding": [(2, 2)], "groups": 16, "stride": 70}),
        ((1, 16, 33, 33), (16, 1, 31, 31), {"padding": [(15, 15)] * 2, "groups": 16}),
    ],
)
def test_shapes_that_are_cut_into_many_tasks(rng, x, w, options):
    x, w = normal(rng, x, layout="last"), normal(rng, w)
    assert_gives(torch_conv(x, w, **options), sw.conv, x, w, **options)


@pytest.mark.draws(4)
@pytest.mark.parametrize("mode", ["edge", "wrap", "reflect", "symmetric"])
def test_padding_modes_follow_numpy(rng, mode):
    x, w = (
        normal(rng, (2, 5, pick(rng, 1, 2, 9), pick(rng, 1, 4, 40)), layout=None),
        normal(rng, (4, 5, 1, 1)),
    )
    padding = [tuple(rng.integers(0, 7, 2).tolist()) for _ in range(2)]
    want = torch_conv(np.pad(x, [(0, 0), (0, 0), *padding], mode), w, padding=[(0, 0)] * 2)
    assert_gives(want, sw.conv, x, w, padding=padding, padding_mode=mode)


@pytest.mark.parametrize(
    ("ours", "same"), [("replicate", "edge"), ("circular", "wrap"), ("constant", "zeros")]
)
def test_padding_modes_have_two_names(rng, ours, same):
    x, w = normal(rng, (1, 2, 6)), normal(rng, (2, 2, 3))
    assert (sw.conv(x, w, padding=2, padding_mode=ours) == sw.conv(x, w, padding=2, padding_mode=same)).all()


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("mode", ["valid", "same", "full"])
def test_a_flipped_kernel_is_scipys_convolution(rng, size, mode):
    x, w = normal(rng, (9, 8)), normal(rng, (size, 3))
    want = scipy.signal.convolve(x, w, mode, method="direct")
    assert_gives(want[None, None], sw.conv, x[None, None], w[None, None], padding=mode, flip_kernel=True)


@pytest.mark.parametrize(("side", "count"), [(5, 2), (20, 1)])
def test_a_gate_is_loaded_with_its_input_unless_the_weights_outweigh_that(rng, on_cpu, side, count):
    x, gate = normal(rng, (1, 600, side, side), np.float32, "last"), normal(rng, (600, 1, 1), np.float32)
    w = normal(rng, (100, 600, 1, 1), np.float32)

    def project(x, gate):
        return sw.conv(x * gate, w)

    assert_matches_reference(project, x, gate)
    if on_cpu:
        assert len(steps(project, x, gate)) == count


def test_padding_by_name():
    ones = np.ones((1, 1, 8)), np.ones((1, 1, 3))
    assert sw.conv(*ones, stride=2, padding="same").ravel().tolist() == [3, 3, 3, 2]
    assert sw.conv(*ones, dilation=2, padding="causal").ravel().tolist() == [1, 1, 2, 2, 3, 3, 3, 3]
    squares = sw.conv([[[1, 4, 9, 16, 25]]], [[[1, 2, 3, 4]]], padding="same", flip_kernel=True)
    assert (squares.ravel().tolist(), squares.dtype) == ([6, 20, 50, 100, 134], np.float32)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("lengths", "stride"), [((125,), 2), ((5, 95), 3), ((6, 32), (2, 1)), ((3, 4, 63), 2), ((29, 29), 2)]
)
def test_a_window_of_one_pixel_at_a_stride(rng, lengths, stride, groups):
    x, w = normal(rng, (2, 20 * groups, *lengths)), normal(rng, (24 * groups, 20, *[1] * len(lengths)))
    b, options = normal(rng, len(w)), {"stride": stride, "groups": groups}
    want = torch_conv(x, w, b, padding=[(0, 0)] * len(lengths), **options).numpy()
    assert_matches_reference(lambda x, w: sw.conv(x, w, b, **options), x, w, want=want)


def test_a_group_reads_its_own_channels():
    x = np.ones((1, 2, 8, 8), np.float32) * np.float32([1, 2])[:, None, None]
    assert sw.conv(x, np.ones((32, 1, 3, 3)), groups=2)[0, :, 0, 0].tolist() == [9] * 16 + [18] * 16


@pytest.mark.parametrize("channels", [1, 3, 32])
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_the_result_has_the_memory_order_of_x(rng, layout, channels):
    y = sw.conv(normal(rng, (2, channels, 6, 7), layout=layout), normal(rng, (5, channels, 3, 3)))
    assert (y if layout == "first" else y.transpose(0, 2, 3, 1)).flags.c_contiguous


@pytest.mark.parametrize("groups", [1, 16])
def test_broadcast_inputs_and_weights(rng, groups):
    for axis in range(4):
        x, w = (normal(rng, shape) for shape in ((2, 16, 6, 6), (16, 16 // groups, 3, 3)))
        x, w = (np.broadcast_to(laid_out(rng, a.take([0], axis)), a.shape) for a in (x, w))
        want = torch_conv(x, w, padding=[(1, 1)] * 2, groups=groups)
        assert_gives(want, sw.conv, x, w, padding=1, groups=groups)


def test_empty_batches_and_channels():
    assert sw.conv(np.ones((0, 3, 8, 8)), np.ones((4, 3, 3, 3))).shape == (0, 4, 6, 6)
    assert sw.conv(np.ones((1, 3, 8)), np.ones((0, 3, 3))).shape == (1, 0, 6)
    assert sw.conv(np.ones((1, 0, 3)), np.ones((2, 0, 3)), [5.0, 7.0]).tolist() == [[[5], [7]]]


@pytest.mark.parametrize(
    ("x", "w", "options", "error", "message"),
    [
        ((8, 8), (1, 1, 3, 3), {}, sw.ShapeError, r"batch, channels.*\(8, 8\).*x\[None\]"),
        ((1, 3, 8, 8), (4, 3, 3), {}, sw.ShapeError, r"\(4, 3, 3\).*2 positive sizes"),
        ((1, 6, 8, 8), (4, 3, 3, 3), {}, sw.ShapeError, "6 channels.*expects 3.*groups=2"),
        ((1, 8, 8, 3), (4, 3, 3, 3), {}, sw.ShapeError, r"channels-last.*transpose\(0, 3, 1, 2\)"),
        ((1, 6, 8, 8), (4, 2, 3, 3), {"groups": 3}, sw.ShapeError, "groups=3 does not divide the 4 output"),
        ((1, 6, 8, 8), (4, 1, 3, 3), {"groups": 4}, sw.ShapeError, "groups=4 does not divide the 6 channels"),
        ((1, 1, 8), (1, 1, 3), {"groups": 0}, ValueError, "groups must be at least 1"),
        ((1, 1, 4), (1, 1, 3), {"dilation": 2}, sw.ShapeError, "5 elements.*length 4.*add 1 more"),
        ((1, 1, 0), (1, 1, 1), {"padding": 1}, sw.ShapeError, "empty spatial axis"),
        ((1, 1, 8), (1, 1, 3), {"stride": (1, 1)}, sw.ShapeError, "stride.*2 entries.*1 spatial"),
        ((1, 1, 8), (1, 1, 3), {"stride": 1.5}, TypeError, "stride must be an integer, not 1.5"),
        ((1, 1, 8), (1, 1, 3), {"stride": 2**62}, ValueError, "stride must be under"),
        ((1, 1, 8), (1, 1, 3), {"padding": -1}, ValueError, "padding must be at least 0"),
        ((1, 1, 8), (1, 1, 3), {"padding": "SAME"}, ValueError, "'SAME' is unknown.*same"),
        ((1, 1, 8), (1, 1, 3), {"padding_mode": "mirror"}, ValueError, "'mirror' is unknown.*reflect"),
        ((1, 1, 8), (1, 1, 3), {"activation": "swish"}, ValueError, "'swish' is unknown.*silu"),
        ((1, 1, 8), (2, 1, 3), {"bias": np.ones(3)}, sw.ShapeError, r"bias.*\(3,\).*2 channels"),
    ],
)
def test_bad_arguments_name_their_cause(x, w, options, error, message):
    with pytest.raises(error, match=message):
        sw.conv(np.ones(x), np.ones(w), **options)
