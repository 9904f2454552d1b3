"""Strides, windows, padding and dilation far from the usual: right values, in few steps and little memory."""

from functools import partial

import numpy as np
import pytest
from common import assert_close, assert_gives, normal, pick
from conv_cases import torch_conv, torch_gradients
from oracle import pulled_back
from terms import term_sizes

import stridewise as sw

pytestmark = pytest.mark.kernels


def check_all_three(rng, x, w, **options):
    y = torch_conv(x, w, **options)
    dy = normal(rng, y.shape, x.dtype, pick(rng, "first", "last"))
    dx, dw = torch_gradients(dy, x, w, **options)
    assert_gives(y, sw.conv, x, w, **options)
    assert_gives(dx, sw.conv_grad_input, dy, w, x.shape, **options)
    assert_gives(dw, sw.conv_grad_weight, dy, x, w.shape, **options)


def operands(rng, lengths, window, channels):
    groups, inputs, outputs = channels
    x = normal(rng, (pick(rng, 1, 2), groups * inputs, *lengths), layout=pick(rng, "first", "last"))
    return x, normal(rng, (groups * outputs, inputs, *window))


def planned(fn, *arrays):
    compiled = sw.compile(fn)
    compiled.explain(*arrays)
    ((program, *_),) = compiled._entries.values()
    return program


@pytest.mark.draws(20)
def test_an_input_gradient_with_many_phases(rng):
    rank, channels = (
        pick(rng, 1, 1, 2, 2, 3),
        pick(rng, (1, 1, 8), (1, 3, 2), (1, 16, 4), (3, 1, 1), (2, 2, 8)),
    )
    most = (40, 9, 4)[rank - 1]
    window, stride = (rng.integers(1, n + 1, rank).tolist() for n in (2 * most, most))
    dilation = [pick(rng, 1, 1, 1, 2, 3) if rank < 3 else 1 for _ in window]
    padding = [tuple(rng.integers(0, size + 1, 2).tolist()) for size in window]
    reaches = [(size - 1) * step + 1 for size, step in zip(window, dilation)]
    lengths = [max(1, n - sum(p)) + pick(rng, 0, rng.integers(4 * most)) for n, p in zip(reaches, padding)]
    x, w = operands(rng, lengths, window, channels)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": channels[0]}
    dy = normal(rng, torch_conv(x, w, **options).shape, layout=pick(rng, "first", "last"))
    assert_gives(torch_gradients(dy, x, w, **options)[0], sw.conv_grad_input, dy, w, x.shape, **options)


@pytest.mark.draws(8)
def test_an_input_gradient_with_many_dilated_phases(rng):
    channels = pick(rng, (1, 3, 2), (1, 16, 4), (3, 1, 1), (2, 2, 8))
    stride = pick(rng, [67], [80], [9, 11], [10, 8], [1, 70])
    window = [step + int(rng.integers(2 * step)) for step in stride]
    dilation = [pick(rng, 2, 3) for _ in window]
    padding = [tuple(rng.integers(0, size, 2).tolist()) for size in window]
    x, w = operands(rng, [3 * size + int(rng.integers(30)) for size in window], window, channels)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": channels[0]}
    dy = normal(rng, torch_conv(x, w, **options).shape, layout=pick(rng, "first", "last"))
    assert_gives(torch_gradients(dy, x, w, **options)[0], sw.conv_grad_input, dy, w, x.shape, **options)


@pytest.mark.parametrize(("window", "stride", "dilation"), [(64, 32, 3), (70, 32, 2), (9, 32, 7)])
def test_dilated_phases_take_few_steps(window, stride, dilation):
    x, w = np.zeros((1, 21, 16, 16), np.float32), np.zeros((21, 4, window, window), np.float32)
    assert len(planned(partial(sw.conv_transpose, stride=stride, dilation=dilation), x, w).steps) <= 24


def test_a_nan_stays_in_its_window_where_phases_have_unequal_taps(rng):
    x = normal(rng, (1, 4, 9))
    x[0, 2, 3] = np.nan
    y = sw.conv_transpose(x, normal(rng, (4, 1, 21)), stride=8)
    assert np.flatnonzero(np.isnan(y)).tolist() == list(range(24, 45))


@pytest.mark.parametrize(
    ("x", "outputs", "window", "stride"),
    [
        ((1, 21, 16, 16), 21, 64, 32),
        ((1, 21, 16, 16), 2, 640, 320),
        ((1, 1026, 200), 1, 1024, 256),
        ((1, 64, 200), 1, 10241, 2560),
        ((1, 4, 9, 9), 3, 3, 300),
    ],
)
def test_a_transposed_convolution_takes_few_steps_and_no_more_memory_than_its_arrays(
    x, outputs, window, stride
):
    x, w = np.zeros(x, np.float32), np.zeros((x[1], outputs, *[window] * len(x[2:])), np.float32)
    fn = partial(sw.conv_transpose, stride=stride)
    result = 4 * outputs * ((x.shape[-1] - 1) * stride + window) ** (x.ndim - 2)
    program = planned(fn, x, w)
    assert len(program.steps) <= 10
    assert program.summary.arena_bytes < 3 * (x.nbytes + w.nbytes + result)


def test_one_plan_serves_a_sub_pixel_convolution_of_many_lengths(rng):
    fn = partial(sw.conv_transpose, weight=normal(rng, (8, 1, 40)), stride=16, padding=5)
    compiled, xs = sw.compile(fn), [normal(rng, (2, 8, n), layout="last") for n in (20, 31, 57, 400)]
    results = list(map(compiled, xs[:2]))
    with sw.profile() as profile:
        results += map(compiled, xs[2:])
    assert profile.plans == 0
    for x, y in zip(xs, results):
        np.testing.assert_array_equal(y, sw.compile(fn)(x))


@pytest.mark.draws(16)
def test_windows_that_are_mostly_padding(rng):
    rank, channels = pick(rng, 1, 2, 2), pick(rng, (1, 16, 16), (1, 16, 16), (1, 2, 1), (8, 1, 1))
    far = 2000 if rank == 1 else 40
    lengths, window = rng.integers(1, 9, rank).tolist(), rng.integers(1, 5, rank).tolist()
    stride, dilation = ([pick(rng, 1, 2, far - 1, far) for _ in window] for _ in range(2))
    least = [((size - 1) * step + 1) // 2 for size, step in zip(window, dilation)]
    padding = [(n + pick(rng, 0, 1, far, n), n + pick(rng, 0, far, n)) for n in least]
    x, w = operands(rng, lengths, window, channels)
    check_all_three(rng, x, w, stride=stride, dilation=dilation, padding=padding, groups=channels[0])


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize(("far", "stride"), [(2048, 1), (20480, 1), (20480, 20480)])
def test_far_padding_and_dilation_take_no_memory(rng, far, stride, groups):
    """PyTorch and the reference get 32 for `far`, at which the same taps meet the same pixels."""
    x, w = normal(rng, (1, 16, 32, 32), layout="last"), normal(rng, (16, 16 // groups, 3, 3))
    options = {
        "padding": far if stride == 1 else 2 * far,
        "dilation": far,
        "stride": stride,
        "groups": groups,
    }
    dy = normal(rng, (1, 16, 32, 32) if stride == 1 else (1, 16, 3, 3), layout="last")
    all_three = pulled_back(partial(sw.conv, **options))
    assert planned(all_three, dy, x, w).summary.arena_bytes < 8 * x.nbytes
    near = options | {
        "padding": [(32 if stride == 1 else 64,) * 2] * 2,
        "dilation": 32,
        "stride": min(stride, 32),
    }
    wanted = torch_conv(x, w, **near), *torch_gradients(dy, x, w, **near)
    sizes = term_sizes(pulled_back(partial(sw.conv, **near)), dy, x, w)
    sw.tree_map(assert_close, sw.compile(all_three)(dy, x, w), wanted, sizes)


@pytest.mark.draws(6)
def test_a_long_window_to_one_or_two_channels(rng):
    size, dilation, rows = int(rng.integers(26, 60)), pick(rng, 1, 1, 2), pick(rng, (), (), (3,))
    lengths, window = (*rows, size * dilation + int(rng.integers(100, 200))), (*[2] * len(rows), size)
    x, w = operands(rng, lengths, window, (1, 10, pick(rng, 1, 2)))
    options = {"padding": [tuple(rng.integers(0, n, 2).tolist()) for n in window], "dilation": dilation}
    assert_gives(torch_conv(x, w, **options), sw.conv, x, w, **options)


@pytest.mark.parametrize(("images", "outputs"), [(1, 20), (5, 20), (40, 3)])
def test_a_window_that_is_the_whole_image(rng, images, outputs):
    x, w = normal(rng, (images, 6, 4, 5), layout=pick(rng, "first", "last")), normal(rng, (outputs, 6, 4, 5))
    check_all_three(rng, x, w, padding=[(0, 0)] * 2)
    np.testing.assert_array_equal(sw.compile(lambda x: sw.conv(x, w))(x), sw.conv(x, w))


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(("groups", "outputs"), [(1, 16), (1, 80), (2, 48)])
def test_a_weight_gradient_with_few_weights_to_an_output(rng, groups, outputs, layout):
    x, w = normal(rng, (2, 4 * groups, 40, 141), layout=layout), normal(rng, (groups * outputs, 4, 2, 3))
    options = {"padding": [(1, 0), (1, 1)], "stride": 2, "groups": groups}
    dy = normal(rng, torch_conv(x, w, **options).shape, layout=layout)
    assert_gives(torch_gradients(dy, x, w, **options)[1], sw.conv_grad_weight, dy, x, w.shape, **options)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("x", [(2, 131, 30, 23), (1, 128, 1), (3, 128, 1, 5, 2)])
@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_pointwise_convolution_to_one_or_two_channels(rng, x, outputs, layout):
    x, w = normal(rng, x, layout=layout), normal(rng, (outputs, x[1], *[1] * len(x[2:])))
    check_all_three(rng, x, w, padding=[(0, 0)] * (x.ndim - 2))


@pytest.mark.draws(10)
def test_a_depthwise_convolution_at_a_long_stride(rng):
    rank, channels = pick(rng, 1, 2, 2, 3), pick(rng, 8, 21, 32, 41, 70)
    window = [*rng.integers(1, 4, rank - 1).tolist(), int(rng.integers(1, 17))]
    stride = [*rng.integers(1, 4, rank - 1).tolist(), pick(rng, 5, 8, 11)]
    dilation = [pick(rng, 1, 1, 2) for _ in window]
    padding = [tuple(rng.integers(0, size + 2, 2).tolist()) for size in window]
    lengths = [2 * size + int(rng.integers(3 * step)) for size, step in zip(window, stride)]
    lengths[-1] += pick(rng, 0, 9 * stride[-1])
    x = normal(rng, (2, channels, *lengths), pick(rng, np.float32, np.float64), "last")
    w = normal(rng, (channels, 1, *window), x.dtype)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": channels}
    assert_gives(torch_conv(x, w, **options), sw.conv, x, w, **options)


def test_a_long_sum_at_a_long_stride_with_an_epilogue(rng):
    x, w, bias = (
        normal(rng, (1, 21, 48, 180), layout="last"),
        normal(rng, (21, 1, 40, 40)),
        normal(rng, (21,)),
    )
    options = {"stride": 20, "padding": [(3, 3)] * 2, "groups": 21}
    wanted = np.maximum(np.asarray(torch_conv(x, w, **options)) + bias[:, None, None], 0)
    assert_gives(wanted, sw.conv, x, w, bias, activation="relu", **options)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 67, 5, 7), (2, 67, 3, 3), {}),  # One or two outputs on short rows.
        ((1, 64, 19), (1, 64, 4), {"stride": 2}),
        ((2, 5, 4, 51), (7, 5, 3, 3), {}),  # Outputs that fill one vector.
        ((7, 16, 2, 2), (20, 16, 3, 3), {}),  # Many tiny images.
        ((6, 32, 3), (40, 16, 5), {"groups": 2}),
        ((2, 2, 90), (40, 2, 16), {"stride": 8}),  # Fewer windows than outputs.
        ((1, 17, 6, 7), (18, 17, 3, 4), {"stride": 2}),  # Phases that share one copy of the weights.
    ],
)
def test_few_outputs_and_tiny_images(rng, x, w, options):
    x, w = normal(rng, x, layout="last"), normal(rng, w)
    check_all_three(rng, x, w, padding=[(size // 2,) * 2 for size in w.shape[2:]], **options)
