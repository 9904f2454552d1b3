"""Both gradients and the transposed convolution, by every algorithm."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch.nn.functional as F
from common import (
    assert_close,
    assert_gives,
    assert_matches_reference,
    guarded,
    normal,
    pick,
    run_python,
    steps,
    tensor,
)
from conv_cases import KINDS, draw_case, torch_conv, torch_gradients
from oracle import pulled_back
from terms import DRIFT, term_sizes

import stridewise as sw
from stridewise.backends.cpu.gemm import weight_gradient as gemm_gradient
from stridewise.backends.shared import long_sums

pytestmark = pytest.mark.kernels


def like(rng, y):
    """A random gradient, usually in the result's own layout."""
    return normal(rng, y.shape, y.dtype, pick(rng, None, *["first" if y.flags.c_contiguous else "last"] * 3))


def check_with_gradients(rng, x, w, b, options, algorithm="auto"):
    want = torch_conv(x, w, b, **options)
    conv = partial(sw.conv, bias=b, algorithm=algorithm, **options)
    y, pullback = sw.vjp(conv, x, w)
    dy = like(rng, y)
    wanted = want, *torch_gradients(dy, x, w, **options)
    sw.tree_map(assert_close, (y, *pullback(dy)), wanted, term_sizes(pulled_back(conv), dy, x, w))


@pytest.mark.draws(25)
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients_match_pytorch(rng, kind):
    x, w, b, options = draw_case(rng, kind)
    algorithm = pick(rng, "auto", pick(rng, *sw.conv_algorithms(x, w, **options)))
    check_with_gradients(rng, x, w, b, options, algorithm)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 12, 150, 131), (12, 1, 3, 3), {"groups": 12, "stride": 2}),
        ((2, 20, 9001), (20, 1, 5), {"groups": 20, "dilation": 3}),
        ((1, 16, 12, 40, 40), (16, 1, 3, 3, 3), {"groups": 16}),
        ((2, 16, 30, 30), (16, 1, 19, 19), {"groups": 16, "stride": 2}),
        ((2, 27, 20, 20), (18, 3, 9, 9), {"groups": 9}),
        ((2, 5, 20, 20), (20, 1, 9, 9), {"groups": 5}),
        ((2, 90, 25, 41), (70, 90, 1, 1), {}),
        ((2, 300, 15, 15), (20, 300, 1, 1), {}),
        ((2, 3, 130, 1300), (3, 3, 3, 3), {}),
        ((2, 3, 101, 90), (40, 3, 7, 7), {"stride": 2}),
        ((7, 40, 23, 23), (24, 40, 3, 3), {}),
        ((1, 16, 67, 70), (16, 16, 5, 5), {}),
        ((3, 20, 14, 14), (100, 20, 1, 1), {}),
    ],
)
def test_shapes_that_are_cut_into_many_tasks(rng, x, w, options, layout):
    options = options | {"padding": [(size // 2, size // 2) for size in w[2:]]}
    check_with_gradients(rng, normal(rng, x, layout=layout), normal(rng, w), None, options)


@pytest.mark.draws(6)
@pytest.mark.parametrize("kind", KINDS)
def test_nan_and_inf_spoil_only_what_the_plain_formula_spoils(rng, kind):
    x, w, _, options = draw_case(rng, kind)
    dy = like(rng, sw.conv(x, w, **options))
    spoiled = dy.copy(order="K")
    for array in (x, spoiled):
        array[tuple(pick(rng, 0, n - 1, rng.integers(n)) for n in array.shape)] = pick(rng, np.nan, np.inf)
    calls = [partial(sw.conv, x, w, algorithm=name) for name in sw.conv_algorithms(x, w, **options)]
    calls += [partial(sw.conv_grad_input, spoiled, w, x.shape), partial(sw.conv_grad_weight, dy, x, w.shape)]
    for call in calls:
        got, want = call(**options), call(**options, algorithm="reference")
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(want))
        sizes = term_sizes(call.func, *call.args, **call.keywords, **options)
        assert_close(*(np.where(np.isfinite(want), y, 0) for y in (got, want)), sizes)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    ("channels", "outputs", "groups"), [(16, 16, 16), (16, 16, 1), (3, 3, 1), (3, 32, 1)]
)
def test_operands_that_are_one_broadcast_number(layout, channels, outputs, groups, rng):
    x, w = normal(rng, (2, channels, 9, 10), layout=layout), normal(rng, (outputs, channels // groups, 3, 3))
    for stride in (1, 2):
        options = {"groups": groups, "stride": stride, "padding": [(1, 1)] * 2}
        ones = np.broadcast_to(np.float32(1), x.shape)
        assert_gives(y := torch_conv(ones, w, **options), sw.conv, ones, w, **options)
        dy = np.broadcast_to(np.float32(2), y.shape)
        for x_given in (x, ones):
            dx, dw = torch_gradients(dy, x_given, w, **options)
            assert_gives(dw, sw.conv_grad_weight, dy, x_given, w.shape, **options)
        assert_gives(dx, sw.conv_grad_input, dy, w, x.shape, **options)


@pytest.mark.cpu
@pytest.mark.draws(12)
def test_winograd_matches_pytorch(rng):
    groups, rank, dtype = pick(rng, 1, 1, 2), pick(rng, 2, 2, 3), pick(rng, "f4", "f8")
    lengths = [int(rng.integers(3, 30 if rank == 2 else 9)) for _ in range(rank)]
    x = normal(rng, (2, groups * pick(rng, 3, 16, 21), *lengths), dtype, layout=None)
    w = normal(rng, (groups * pick(rng, 5, 32, 70), x.shape[1] // groups, *[2, 3, 3][-rank:]), dtype)
    options = {"padding": [tuple(rng.integers(0, 3, 2).tolist()) for _ in lengths], "groups": groups}
    check_with_gradients(rng, x, w, normal(rng, len(w), dtype), options, "winograd")


@pytest.mark.cpu
def test_winograd_stays_accurate_on_a_deep_sum_far_from_zero(rng):
    x, w = normal(rng, (2, 256, 28, 28), layout="last") + 3, normal(rng, (64, 256, 3, 3))
    with sw.profile() as profile:
        y = sw.conv(x, w, padding=1)
    assert "winograd" in [step.algorithm for step in profile.steps]
    assert_close(
        y, torch_conv(x, w, padding=[(1, 1)] * 2), term_sizes(sw.conv, x, w, padding=1, algorithm="direct")
    )


@pytest.mark.draws(8)
@pytest.mark.parametrize("kind", KINDS)
def test_conv_transpose_matches_pytorch(rng, kind):
    x, w, _, options = draw_case(rng, kind)
    x = normal(rng, (len(x), len(w), *(min(n, 12) + 2 for n in x.shape[2:])), x.dtype, layout=None)
    options["padding"] = [min(before, 1) for before, _ in options["padding"]]
    options["output_padding"] = [
        int(rng.integers(max(pair))) for pair in zip(options["stride"], options["dilation"])
    ]
    b = normal(rng, w.shape[1] * options["groups"], x.dtype)
    want = getattr(F, f"conv_transpose{x.ndim - 2}d")(tensor(x), tensor(w), tensor(b), **options)
    assert_matches_reference(lambda x: sw.conv_transpose(x, w, b, **options), x, want=want)


def test_conv_transpose_with_output_padding_beyond_the_stride():
    y = sw.conv_transpose(
        np.full((1, 1, 8, 8), 0.5), np.ones((1, 3, 2, 2)), padding=3, dilation=2, output_padding=1
    )
    np.testing.assert_array_equal(y, np.full((1, 3, 5, 5), 2.0), strict=True)


@pytest.mark.parametrize("flip_kernel", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("padding", ["same", "causal", "full", "valid"])
def test_conv_transpose_is_the_adjoint(rng, padding, size, flip_kernel):
    dy, w = normal(rng, (2, 4, 7), "f8"), normal(rng, (4, 3, size), "f8")
    options = {"stride": 2, "padding": padding, "flip_kernel": flip_kernel}
    dx = sw.conv_transpose(dy, w, **options)
    x = normal(rng, dx.shape, "f8")
    assert (dx * x).sum() == pytest.approx((sw.conv(x, w, **options) * dy).sum())
    assert padding != "same" or dx.shape == (2, 3, 14)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular", "replicate"])
def test_the_gradient_functions_are_the_pullback(rng, mode):
    x, w = normal(rng, (2, 4, 9, 8)), normal(rng, (6, 2, 3, 2))
    options = {"stride": (2, 1), "padding": 2, "groups": 2, "padding_mode": mode, "flip_kernel": True}
    y, pullback = sw.vjp(partial(sw.conv, **options), x, w)
    dy = like(rng, y)
    dx, dw = pullback(dy)
    assert_gives(dx, sw.conv_grad_input, dy, w, x.shape, **options)
    assert_gives(dw, sw.conv_grad_weight, dy, x, w.shape, **options)
    for gradient, array in ((dx, x), (dw, w)):
        assert_close((gradient * array).sum(), (dy * y).sum(), abs(dy * y).sum())


def test_bad_arguments_name_their_cause():
    x, w = np.ones((1, 2, 8)), np.ones((2, 2, 3))
    for call, message in (
        (lambda: sw.conv(x, w, algorithm="winograd"), "'winograd' cannot run this call.*direct"),
        (lambda: sw.conv_transpose(x, np.ones((3, 2, 3))), r"needs \(2, outputs // groups"),
        (lambda: sw.conv_transpose(x, w, stride=2, output_padding=2), "less than stride 2"),
        (lambda: sw.conv_transpose(x, w, padding=5), "removes all 10 elements"),
        (lambda: sw.conv_grad_input(x, w, (1, 2, 8)), r"dy has shape \(1, 2, 8\).*has \(1, 2, 6\)"),
        (lambda: sw.conv_grad_weight(x, x, (2, 2, 3)), "dy has shape"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def peak_bytes(call):
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


@pytest.mark.cpu
@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_depthwise_call_into_out_needs_under_a_megabyte(layout):
    """The first call in a process, whose peak counts the arena and scratch. Kernels allocate nothing."""
    code = f"""
    import tracemalloc
    x, out = (np.ones((64, 256, n), np.float32) for n in (1024, 1023))
    if {layout == "last"}:
        x, out = (a.transpose(0, 2, 1).copy().transpose(0, 2, 1) for a in (x, out))
    sw.conv(x[:1, :16, :16], np.ones((16, 1, 2), np.float32), groups=16)
    sw.compile(sw.conv).explain(x, np.ones((256, 1, 2), np.float32), groups=256)
    tracemalloc.start()
    sw.conv(x, np.ones((256, 1, 2), np.float32), groups=256, out=out)
    print(tracemalloc.get_traced_memory()[1], out.min(), out.max())
    """
    peak, low, high = run_python(code, STRIDEWISE_NUM_THREADS=2).stdout.split()[-3:]
    assert int(peak) < 1e6
    assert low == high == "2.0"


@pytest.mark.cpu
def test_groups_cost_no_allocations_and_no_steps(fixed_sizes):
    x, counts = np.ones((4, 256, 64), np.float32), []
    for groups in (256, 1):
        call = partial(
            sw.conv,
            x,
            np.ones((256, 256 // groups, 2), np.float32),
            groups=groups,
            out=np.empty((4, 256, 63), "f4"),
        )
        with sw.profile() as profile:
            call()
        counts.append((peak_bytes(call) // 1024, len(profile.steps)))
    assert counts[0][0] <= counts[1][0]
    assert counts[0][1] <= 2


@pytest.mark.cpu
@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_wide_window_to_few_channels_needs_little_scratch(layout):
    code = f"""
    import tracemalloc
    x = np.ones((16, 224, 224, 64), np.float32).transpose(0, 3, 1, 2)
    x = np.ascontiguousarray(x) if {layout == "first"} else x
    tracemalloc.start()
    y = sw.conv(x, np.ones((3, 64, 9, 9), np.float32), padding=4)
    print(tracemalloc.get_traced_memory()[1] - y.nbytes, y.max())
    """
    peak, largest = run_python(code, STRIDEWISE_NUM_THREADS=2).stdout.split()
    assert int(peak) < 64e6
    assert float(largest) == 64 * 81


def test_a_pointwise_convolution_of_one_column_of_a_wider_image(rng):
    x, w = normal(rng, (1, 3, 64, 5))[..., :1], normal(rng, (1, 3, 1, 1))
    check_with_gradients(rng, x, w, None, {"padding": [(0, 0)] * 2})


@pytest.mark.parametrize("step", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_strided_vectors_end_at_their_last_element(step, dtype):
    x = guarded((31 * step + 1,), dtype, at_end=True)
    x[:] = np.arange(len(x))
    assert sw.relu(x[::step]).tolist() == list(range(0, len(x), step))


@pytest.mark.parametrize(
    ("x", "w", "groups"),
    [
        ((1, 16, 90, 90), (16, 16, 90, 90), 1),
        ((1, 1024, 14, 14), (64, 512, 14, 14), 2),
        ((1, 8, 300, 300), (8, 1, 300, 300), 8),
    ],
)
def test_very_long_sums_stay_accurate(x, w, groups):
    y = sw.conv(np.full(x, 0.1, np.float32), np.ones(w, np.float32), groups=groups)
    assert_close(y, np.full(y.shape, total := 0.1 * np.prod(w[1:])), sizes=DRIFT * total)


@pytest.mark.parametrize("x", [(1, 16, 2, 100_001), (1, 16, 4, 129, 131)])
def test_a_weight_gradient_over_long_inner_axes_stays_accurate(x):
    dw = sw.conv_grad_weight(np.ones(x, np.float32), np.full(x, 0.1, np.float32), (16, 16, *[1] * len(x[2:])))
    assert_close(dw, np.full(dw.shape, total := 0.1 * np.prod(x[2:])), sizes=DRIFT * total)


@pytest.mark.draws(12)
def test_split_sums_keep_their_values(rng, monkeypatch):
    monkeypatch.setattr(long_sums, "_MOST_TERMS", 40)
    monkeypatch.setattr(gemm_gradient, "_MOST_PARTIAL_BYTES", 1 << 17)
    monkeypatch.setattr(gemm_gradient, "L2_BYTES", 2048)
    check_with_gradients(rng, *draw_case(rng, pick(rng, "dense", "wide groups", "depthwise")))


def test_a_result_that_no_memory_holds_is_refused_at_once():
    with pytest.raises(MemoryError, match="2000000002, 2000000002"):
        sw.conv(np.ones((1, 1, 4, 4)), np.ones((1, 1, 3, 3)), padding=10**9)


def test_a_huge_dilation_pads_nothing_in_memory():
    y = sw.conv(np.ones((1, 3, 4, 4)), np.ones((8, 3, 3, 3)), padding="same", dilation=10**5)
    assert (y == 3).all()


@pytest.mark.draws(10)
def test_a_pointwise_weight_gradient_computes_its_wider_input_in_its_prologue(rng, on_cpu):
    channels = rng.permutation([pick(rng, 2, 9, 24, 40), pick(rng, 41, 64, 150, 400)]).tolist()
    images, spatial = pick(rng, 1, 2, 5), [pick(rng, 2, 7, 23) for _ in range(pick(rng, 1, 2))]
    stride, dtype = pick(rng, 1, 1, 2), pick(rng, np.float32, np.float64)
    x = normal(rng, (images, channels[1], *(n * stride for n in spatial)), dtype, "last")
    dy = normal(rng, (images, channels[0], *spatial), dtype, "last")
    gate = normal(rng, (images, max(channels), *[1] * len(spatial)), dtype)

    def gradient(dy, x, gate):
        dy, x = (sw.silu(a) * gate if a.shape[1] == gate.shape[1] else a for a in (dy, x))
        return sw.conv_grad_weight(dy, x, (*channels, *[1] * len(spatial)), stride=stride)

    assert_matches_reference(gradient, dy, x, gate)
    if on_cpu and stride == 1:
        assert steps(gradient, dy, x, gate)[0].startswith("silu, multiply > conv weight gradient")
