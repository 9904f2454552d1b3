"""Every gradient rule: against PyTorch, and against finite differences to second order."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import assert_matches_reference, normal, pick, steps
from oracle import assert_matches_pytorch, pulled_back

import stridewise as sw
from stridewise.autodiff import eager_trace
from stridewise.primitives.elementwise import GRADIENTS, REFERENCES
from stridewise.primitives.views import Detach
from stridewise.runtime.size_classes import PlanCache, SizeClasses

pytestmark = pytest.mark.kernels

IMAGE, CHANNELS = (2, 5, 6, 7), (5,)
INDICES, LABELS = np.array([[4, 0, -1], [2, 2, 0]]), np.arange(84).reshape(2, 6, 7) % 5
ACTIVATIONS = [
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "sigmoid"),
    *("hardsigmoid", "hardswish", "hardtanh", "tanh", "softplus", "softsign", "logsigmoid"),
]


class Case(NamedTuple):
    ours: Callable
    theirs: Callable
    shapes: tuple = (IMAGE,)


def both(fn, *shapes):
    """A formula that reads the same in PyTorch, given the module to take functions from."""
    return Case(partial(fn, np), partial(fn, torch), shapes or (IMAGE,))


def functional(name, *shapes, theirs=None, **options):
    ours, theirs = getattr(sw, name), getattr(F, theirs or name)
    return Case(partial(ours, **options), partial(theirs, **options), shapes or (IMAGE,))


def padded(mode):
    widths = [(0, 0), (0, 0), (2, 1), (0, 3)]
    return Case(lambda x: sw.pad(x, widths, mode), lambda x: F.pad(x, (0, 3, 2, 1), mode))


def torch_tanh_gelu(x):
    """PyTorch's own adds 1 to a tanh, which loses the tail's digits."""
    return x * torch.sigmoid((x + 0.044715 * x**3) * (8 / np.pi) ** 0.5)


def torch_batch_norm(x, mean, variance, weight, bias):
    mean, variance, weight, bias = (a[:, None, None] for a in (mean, variance, weight, bias))
    return (x - mean) / (variance.exp() + 1e-5).sqrt() * weight + bias


CASES = {
    **{name: functional(name) for name in ACTIVATIONS},
    "hardsigmoid": Case(sw.hardsigmoid, lambda x: F.relu6(x + 3) / 6),  # PyTorch's slope is a float32.
    "gelu tanh": Case(partial(sw.gelu, approximate="tanh"), torch_tanh_gelu),
    "celu alpha": functional("celu", alpha=0.5),
    "softplus beta": functional("softplus", beta=2.0, threshold=3.0),
    "prelu": functional("prelu", IMAGE, CHANNELS),
    "prelu of one slope": functional("prelu", IMAGE, (1,)),
    "glu": Case(lambda x: sw.glu(x, 2), lambda x: F.glu(x, 2)),
    "arithmetic": both(lambda m, a, b, c: (a - b) * -c / (b * b + 1) + c, IMAGE, (5, 1, 7), ()),
    "two broadcasts": both(lambda m, a, b: a * b + a, (4, 1, 3), (5, 1)),
    "exponentials": both(lambda m, x: m.exp(x) + m.expm1(-x) * m.tanh(x)),
    "logarithms": both(lambda m, x: m.log(abs(x) + 1) * m.sign(x) + m.log1p(m.square(x))),
    "roots": both(lambda m, x: m.sqrt(x * x + 1) + m.reciprocal(x * x + 2)),
    "fixed powers": both(lambda m, x: x**3 + x**0 + (x - 9) ** -2 + (x * x + 1) ** 1.7 + 2.0**x),
    "power": both(lambda m, a, b: (a * a + 0.5) ** b, IMAGE, (7,)),
    "extremes": both(lambda m, a, b: m.maximum(a, b) + 2 * m.minimum(a, -b), IMAGE, (6, 1)),
    "clip": both(lambda m, x, low: m.clip(x, -abs(low), abs(low) + 0.5), IMAGE, (7,)),
    "where": both(lambda m, a, b: m.where(a > b, a * a, b), IMAGE, (7,)),
    "sum": both(lambda m, x: x.sum((0, 2)) * x.sum()),
    "mean": both(lambda m, x: x.mean(1, keepdims=True) * x),
    "max and min": both(lambda m, x: m.amax(x, (1, 3)) * m.amin(x, (1, 3))),
    "var and std": Case(lambda x: x.var(1) + x.std(1, ddof=1), lambda x: x.var(1, False) + x.std(1)),
    "reshape": both(lambda m, x: x.reshape(10, -1) * x.swapaxes(1, 3).reshape(10, -1)),
    "transpose": Case(lambda x: x.transpose(2, 0, 3, 1), lambda x: x.permute(2, 0, 3, 1)),
    "slices": both(lambda m, x: x[1, 1::3, None, ::2, 2:6] * x[0, :2, None, 3:, ::2] + x[..., :0].sum()),
    "reversed slices": Case(lambda x: x[::-1, :, 4::-3, -2::-2], lambda x: x.flip(0, 2, 3)[..., 1::3, 1::2]),
    "broadcast": both(lambda m, x: m.broadcast_to(x, IMAGE), (5, 1, 7)),
    "concatenate": both(lambda m, a, b: m.concatenate([a, b * b, a], 1), IMAGE, (2, 3, 6, 7)),
    "stack": both(lambda m, a, b: m.stack([a * b, b], -2), IMAGE, IMAGE),
    "split": Case(lambda x: np.multiply(*np.split(x, 2, 2)), lambda x: torch.mul(*x.chunk(2, 2))),
    "diff": both(lambda m, x: m.diff(x, 2, 1)),
    **{f"pad {mode}": padded(mode) for mode in ("constant", "reflect", "replicate", "circular")},
    "pad's value": Case(
        lambda x, value: sw.pad(x, [(1, 2)], constant_values=value),
        lambda x, value: F.pad(x - value, (1, 2)) + value,
        ((4,), ()),
    ),
    "take": Case(lambda x: sw.take(x, INDICES, 1), lambda x: x[:, INDICES]),
    "take flat": Case(lambda x: sw.take(x, INDICES), lambda x: x.ravel()[INDICES]),
    "linear": functional("linear", IMAGE, (9, 7), (9,)),
    "matmul": Case(sw.matmul, torch.matmul, ((2, 1, 4, 5), (3, 5, 6))),
    "matrix and vectors": both(lambda m, a, b, c: a @ b @ c, (4,), (4, 5), (5,)),
    "matrix and stack": both(lambda m, a, b: a @ b, (4, 6), IMAGE),
    "softmax": Case(lambda x: sw.softmax(x, 1), lambda x: x.softmax(1)),
    "log_softmax": Case(sw.log_softmax, lambda x: x.log_softmax(-1)),
    "logsumexp": Case(lambda x: sw.logsumexp(x, 2), lambda x: x.logsumexp(2)),
    "batch_norm": Case(
        lambda x, mean, variance, *affine: sw.batch_norm(x, mean, np.exp(variance), *affine),
        torch_batch_norm,
        (IMAGE, *[CHANNELS] * 4),
    ),
    "batch_norm_train": Case(
        lambda x, *affine: sw.batch_norm_train(x, np.zeros(5), np.ones(5), *affine)[0],
        lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True),
        (IMAGE, CHANNELS, CHANNELS),
    ),
    "cross_entropy": Case(
        lambda x: sw.cross_entropy(x, LABELS, label_smoothing=0.2, ignore_index=3),
        lambda x: F.cross_entropy(x, torch.from_numpy(LABELS), label_smoothing=0.2, ignore_index=3),
    ),
    "cross_entropy soft": functional("cross_entropy", IMAGE, IMAGE, reduction="none"),
    "max_pool": functional("max_pool", theirs="max_pool2d", kernel_size=2),
    "max_pool overlapping": functional(
        "max_pool", theirs="max_pool2d", kernel_size=3, stride=2, padding=1, dilation=(1, 2), ceil_mode=True
    ),
    "max_pool 1-D": functional("max_pool", (2, 3, 20), theirs="max_pool1d", kernel_size=4, stride=3),
    "max_pool 3-D": functional("max_pool", (1, 3, 4, 5, 6), theirs="max_pool3d", kernel_size=2, padding=1),
    "avg_pool": functional("avg_pool", theirs="avg_pool2d", kernel_size=3, stride=2, ceil_mode=True),
    "avg_pool 3-D": functional(
        "avg_pool", (1, 3, 4, 5, 6), theirs="avg_pool3d", kernel_size=2, padding=1, count_include_pad=False
    ),
    "conv with reflection": Case(
        lambda x, w, b: sw.conv(x, w, b, padding=1, padding_mode="reflect", activation="silu"),
        lambda x, w, b: F.silu(F.conv2d(F.pad(x, [1] * 4, "reflect"), w, b)),
        (IMAGE, (4, 5, 3, 2), (4,)),
    ),
    "conv_transpose": functional(
        "conv_transpose", IMAGE, (5, 3, 3, 2), (3,), theirs="conv_transpose2d", stride=2, output_padding=1
    ),
}


@pytest.mark.draws(1)
@pytest.mark.parametrize("name", CASES)
def test_gradients_match_pytorch(rng, name):
    ours, theirs, shapes = CASES[name]
    for dtype, layout, mode in zip(
        ("f4", "f8"), *map(rng.permutation, (["first", "last"], ["eager", "compiled"]))
    ):
        args = [normal(rng, shape, dtype, layout) for shape in shapes]
        assert_matches_pytorch(rng, ours, theirs, args, [mode, "reference"])


@pytest.mark.parametrize(
    "name",
    [
        *("gelu", "prelu", "mean", "var and std", "reshape", "reversed slices", "pad reflect", "softmax"),
        *("batch_norm_train", "max_pool overlapping", "avg_pool", "conv with reflection", "conv_transpose"),
    ],
)
def test_a_plan_that_was_made_at_another_size_gives_the_same_bits(rng, monkeypatch, name):
    def gradients(sizes):
        """At the last of the sizes, having met no others."""
        monkeypatch.setattr(eager_trace, "_programs", PlanCache())
        monkeypatch.setattr(eager_trace, "_classes", SizeClasses())
        eager_trace._program.cache_clear()
        return [sw.grad(lambda args: (ours(*args) ** 2).sum())(args) for args in sizes][-1]

    ours, _, shapes = CASES[name]
    images = [(2, 5, 6, 7), (3, 5, 10, 10), (3, 5, 12, 11), (4, 5, 14, 13)]
    sizes = [[normal(rng, image if shape == IMAGE else shape) for shape in shapes] for image in images]
    np.testing.assert_equal(gradients(sizes), gradients(sizes[-1:]))


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    "name", ["linear", "matmul", "avg_pool", "max_pool", "conv_transpose", "take", "pad reflect", "slices"]
)
def test_the_gradient_of_a_plain_sum_reaches_kernels_as_one_broadcast_number(rng, name, layout):
    ours, _, shapes = CASES[name]

    def gradients(args, scale):
        return sw.grad(lambda args: ours(*args).sum() * scale)(args)

    assert_matches_reference(gradients, [normal(rng, shape, "f8", layout) for shape in shapes], 2.0)


def test_every_elementwise_operation_on_floats_has_a_rule():
    on_floats = {name for name in REFERENCES if not name.startswith(("bitwise", "invert", "less", "greater"))}
    assert on_floats - GRADIENTS.keys() == {
        "equal",
        "not_equal",
        "left_shift",
        "right_shift",
    }


@pytest.mark.parametrize("name", [*ACTIVATIONS, "gelu tanh", "celu alpha", "softplus beta"])
def test_activations_at_their_kinks_and_where_exp_overflows(rng, name):
    x = np.array([0, -0.0, 1, -1, 1.5, 3, -3, 6, 20, 100, -100, 1e4, -1e4], np.float32)
    assert_matches_pytorch(rng, *CASES[name][:2], [x])


@pytest.mark.parametrize(
    "case",
    [
        both(lambda m, x: abs(x)),
        both(lambda m, x: m.clip(x, -1, 1)),
        both(lambda m, x: m.maximum(x, x[:1]) - 3 * m.minimum(x, x[1:])),
        both(lambda m, x: m.amax(x, 1) + m.amin(x)),
        both(lambda m, x: abs(x) ** abs(x[:1])),
        Case(lambda x: (x * 0).std(1), lambda x: (x * 0).std(1, False)),
        *(CASES[name] for name in ("max_pool", "max_pool overlapping")),
    ],
    ids=["abs", "clip", "extremes", "reductions", "power", "std", "max_pool", "max_pool overlapping"],
)
def test_ties_go_as_in_pytorch(rng, case):
    assert_matches_pytorch(rng, case.ours, case.theirs, [rng.integers(-1, 2, IMAGE).astype(np.float32)])


def test_a_nan_takes_the_gradient_of_a_maximum():
    assert sw.grad(np.max)(np.array([1, np.nan, 2])).tolist() == [0, 1, 0]
    assert sw.grad(lambda x: sw.max_pool(x, 3).sum())(np.array([[[1, np.nan, 2]]])).tolist() == [[[0, 1, 0]]]


def test_the_first_maximum_of_a_window_takes_its_gradient():
    dx = sw.grad(lambda x: sw.max_pool(x, 2).sum())(np.array([[[[1.0, 2], [2, 2]]]]))
    assert dx.tolist() == [[[[0, 1], [0, 0]]]]


def test_a_peak_takes_the_gradient_of_every_window_that_holds_it():
    x = np.pad(np.ones((1, 1, 1, 1)), [(0, 0), (0, 0), (1, 1), (1, 1)])
    np.testing.assert_array_equal(sw.grad(lambda x: sw.max_pool(x, 2, stride=1).sum())(x), 4 * x)


def test_a_window_that_straddles_the_input_passes_no_gradient():
    _, pullback = sw.vjp(lambda x: sw.max_pool(x, 2, padding=1, dilation=2), np.ones((1, 2, 1)))
    assert pullback(np.ones((1, 2, 1)))[0].tolist() == [[[0], [0]]]


def test_logsigmoid_is_smooth_at_zero():
    assert sw.grad(sw.grad(sw.logsigmoid))(0.0) == -0.25


@pytest.mark.parametrize("name", ["softmax", "batch_norm_train", "max_pool", "take", "conv with reflection"])
def test_an_empty_batch_has_zero_gradients(rng, name):
    ours, _, (image, *others) = CASES[name]
    args = [normal(rng, shape) for shape in ((0, *image[1:]), *others)]
    gradients = sw.grad(lambda args: ours(*args).sum())(args)
    for gradient, x in zip(gradients, args, strict=True):
        np.testing.assert_array_equal(gradient, np.zeros_like(x), strict=True)


# Finite differences


def assert_matches_differences(rng, fn, args, order=2):
    """Along random directions, in float64. Each order checks the pullback of the one before."""
    y, pullback = sw.vjp(fn, *args)
    dy = sw.tree_map(lambda y: rng.standard_normal(y.shape), y)
    directions, step = [rng.standard_normal(x.shape) for x in args], 1e-6

    def along(distance):
        moved, _ = sw.vjp(fn, *(np.asarray(x + distance * v) for x, v in zip(args, directions)))
        return sum(map(np.vdot, moved, dy)) if isinstance(y, tuple) else np.vdot(moved, dy)

    slope = sum(map(np.vdot, pullback(dy), directions))
    assert slope == pytest.approx((along(step) - along(-step)) / (2 * step), rel=1e-5, abs=1e-6)
    if order > 1:
        assert_matches_differences(rng, pulled_back(fn), [dy, *args], order - 1)


@pytest.mark.parametrize("name", CASES)
def test_two_orders_match_finite_differences(rng, name):
    ours, _, shapes = CASES[name]
    assert_matches_differences(rng, ours, [rng.standard_normal(shape) for shape in shapes])


@pytest.mark.draws(1)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("name", ["conv", "conv_transpose", "conv_grad_input", "conv_grad_weight"])
def test_two_orders_of_convolution_match_finite_differences(rng, name, rank):
    groups, layout = pick(rng, 1, 2, 4), pick(rng, "first", "last")
    options = {
        "stride": [pick(rng, 1, 2) for _ in range(rank)],
        "dilation": [pick(rng, 1, 2) for _ in range(rank)],
        "padding": [(pick(rng, 0, 1), pick(rng, 0, 2)) for _ in range(rank)],
        "groups": groups,
        "flip_kernel": pick(rng, False, True),
    }
    x = normal(rng, (2, 4, *(7, 6, 5)[:rank]), "f8", layout)
    w = normal(rng, (8, 4 // groups, *(3, 2, 2)[:rank]), "f8")
    dy = normal(rng, sw.conv(x, w, **options).shape, "f8", layout)
    args, shape = {
        "conv": ([x, w], {}),
        "conv_transpose": ([dy, w], {}),
        "conv_grad_input": ([dy, w], {"input_shape": x.shape}),
        "conv_grad_weight": ([dy, x], {"weight_shape": w.shape}),
    }[name]
    assert_matches_differences(rng, partial(getattr(sw, name), **options, **shape), args)


SECOND_ORDER = {
    "upsample": (lambda x: sw.upsample(x * x, (4, 9), mode="cubic"), IMAGE),
    "grid_sample": (lambda x, grid: sw.grid_sample(x, grid, padding_mode="border"), (2, 3, 6), (2, 9, 1)),
    "unfold": (lambda x: sw.unfold(x, 2, padding=1) ** 2, IMAGE),
    "adaptive_max_pool": (lambda x: sw.adaptive_max_pool(x, 4) ** 2, IMAGE),
    "group_norm": (lambda x, weight: sw.group_norm(x, 2, weight), (2, 4, 5), (4,)),
    "scatter": (lambda x: sw.scatter(x, INDICES, 5, reduce="prod"), (2, 3, 4)),
}


@pytest.mark.parametrize("name", SECOND_ORDER)
def test_two_orders_of_resampling_and_the_like_match_finite_differences(rng, name):
    fn, *shapes = SECOND_ORDER[name]
    assert_matches_differences(rng, fn, [rng.standard_normal(shape) for shape in shapes])


def test_the_check_fails_on_a_wrong_rule(rng, monkeypatch):
    """The rule reads dy backwards, which a dy of ones would hide. No other test has this shape."""
    monkeypatch.setitem(GRADIENTS, "exp", lambda i, dy, y, x: dy[::-1] * y)
    with pytest.raises(AssertionError):
        assert_matches_differences(rng, np.exp, [rng.standard_normal(1009)], order=1)


def test_the_check_fails_on_a_rule_that_is_wrong_only_at_second_order(rng, monkeypatch):
    monkeypatch.setitem(GRADIENTS, "exp", lambda i, dy, y, x: dy * y.apply(Detach()))
    x = rng.standard_normal(1013)
    assert_matches_differences(rng, np.exp, [x], order=1)
    with pytest.raises(AssertionError):
        assert_matches_differences(rng, np.exp, [x], order=2)


@pytest.mark.parametrize(
    ("parts", "is_joined"),
    [
        ([np.s_[:, 4:], np.s_[:, :1], np.s_[:, 1:4]], True),
        ([np.s_[:, :2], np.s_[:, 3:]], True),
        ([np.s_[:, :2], np.s_[:, 2:5]], True),
        ([np.s_[:, :4], np.s_[:, 2:]], False),
        ([np.s_[1:, :3], np.s_[:, 3:]], False),
    ],
)
def test_the_gradient_of_a_split_array_is_a_concatenation(rng, parts, is_joined):
    x, want = normal(rng, (3, 6)), np.zeros((3, 6))
    for number, part in enumerate(parts, 2):
        want[part] += number * np.cos(x[part].astype(np.float64) * number)
    gradient = sw.grad(lambda x: sum(np.sin(x[part] * n).sum() for n, part in enumerate(parts, 2)))
    np.testing.assert_allclose(sw.compile(gradient)(x), want, atol=1e-5)
    assert any("pad" in name for name in steps(gradient, x)) != is_joined
