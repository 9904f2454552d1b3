"""`upsample` in every mode and rank."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import assert_close, assert_gives, normal, pick, run_python, steps, tensor
from oracle import assert_matches_pytorch, draw_image

import stridewise as sw

pytestmark = pytest.mark.kernels

KINDS = {
    **{mode: {"mode": mode} for mode in ("nearest", "nearest-exact", "linear", "cubic", "area")},
    **{f"{mode} antialiased": {"mode": mode, "antialias": True} for mode in ("linear", "cubic")},
}


def interpolate(x, mode, **options):
    """PyTorch has cubic and antialiased resizing only for images, so other ranks go an axis at a time."""
    rank = x.ndim - 2
    if mode.startswith("nearest"):  # Where a position falls on an edge, its float64 picks other pixels.
        pixels = torch.arange(x[0, 0].numel(), dtype=torch.float32).reshape(1, 1, *x.shape[2:])
        return x.flatten(2)[:, :, F.interpolate(pixels, mode=mode, **options)[0, 0].long()]
    if rank == 2 or not (mode == "cubic" or options.get("antialias")):
        prefix = ("", "bi", "tri")[rank - 1] if mode in ("linear", "cubic") else ""
        return F.interpolate(x, mode=prefix + mode, **options)
    target = "size" if "size" in options else "scale_factor"
    for axis, amount in enumerate(options[target], 2):
        lines = x.movedim(axis, -1)
        resized = interpolate(lines.reshape(1, -1, 1, x.shape[axis]), mode, **options | {target: (1, amount)})
        x = resized.reshape(*lines.shape[:-1], -1).movedim(-1, axis)
    return x


def draw_options(rng, x, kind):
    lengths, options = x.shape[2:], dict(KINDS[kind])
    if options["mode"] in ("linear", "cubic"):
        options["align_corners"] = pick(rng, False, False, True)
    if rng.integers(2):
        return options | {"size": [int(rng.integers(2, 3 * n + 2)) for n in lengths]}
    return options | {"scale_factor": [pick(rng, 2.0, 3.0, 1.625, *[0.5, 0.6875] * (n > 3)) for n in lengths]}


@pytest.mark.draws(1)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients_match_pytorch(rng, kind, rank):
    x = draw_image(rng, rank, least=2)
    options = draw_options(rng, x, kind)
    assert_matches_pytorch(rng, partial(sw.upsample, **options), partial(interpolate, **options), [x])


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_doubling_in_many_tasks(rng, mode, layout):
    x, options = normal(rng, (2, 19, 70, 45), layout=layout), {"scale_factor": 2, "mode": mode}
    assert_matches_pytorch(
        rng, partial(sw.upsample, **options), partial(interpolate, **options), [x], ["eager"]
    )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic", "area"])
def test_a_single_pixel_is_broadcast_to_all(mode):
    assert_close(sw.upsample(np.full((1, 2, 1, 1), 3.0), (4, 1), mode=mode), np.full((1, 2, 4, 1), 3))


def test_modes_have_pytorchs_spellings_too(rng):
    x = normal(rng, (1, 2, 3, 4), "f8")
    for array, spelling, mode in (
        (x, "bilinear", "linear"),
        (x, "bicubic", "cubic"),
        (x[None], "trilinear", "linear"),
    ):
        np.testing.assert_array_equal(sw.upsample(array, 5, mode=spelling), sw.upsample(array, 5, mode=mode))


def test_a_scale_factor_is_the_step_and_a_size_sets_it():
    ramp = np.broadcast_to(np.arange(7.0), (1, 3, 7, 7))
    for target, step in (({"scale_factor": 1.5}, 1 / 1.5), ({"size": 10}, 7 / 10)):
        y = sw.upsample(ramp, mode="linear", **target)
        assert y.shape == (1, 3, 10, 10)
        assert_close(y[0, 0, 0], np.clip((np.arange(10) + 0.5) * step - 0.5, 0, 6))


def test_one_output_pixel_is_the_middle_or_the_first_corner():
    x = np.arange(10).reshape(1, 1, 10)
    assert sw.upsample(x, 1, mode="linear").item() == 4.5
    assert sw.upsample(x, 1, mode="linear", align_corners=True).item() == 0


@pytest.mark.draws(1)
@pytest.mark.parametrize("kind", KINDS)
def test_nan_and_inf_spoil_just_the_pixels_that_weigh_them(rng, kind):
    """Also in the gradient. A factor of 2 or 1/2 keeps the weights exact, so that none is nearly 0."""
    options = KINDS[kind] | {"scale_factor": (2.0, pick(rng, 2.0, 0.5))}
    x = normal(rng, (2, 9, 8, 22), layout=pick(rng, "first", "last"))
    y, pullback = sw.vjp(partial(sw.upsample, **options), x)
    for function, like in ((partial(sw.upsample, **options), x), (lambda dy: pullback(dy)[0], y)):
        impulse, pixel = np.zeros_like(like), tuple(rng.integers(like.shape))
        impulse[pixel] = 1
        weights = function(impulse)
        for value in (np.nan, np.inf):
            impulse[pixel] = value
            np.testing.assert_array_equal(~np.isfinite(function(impulse)), weights != 0)


def test_a_tap_of_no_weight_spreads_no_nan():
    x = np.array([[[1, np.nan, 3]]])
    for mode in ("linear", "cubic"):
        assert_close(sw.upsample(x, 3, mode=mode), x)
        assert_close(sw.upsample(x, 5, mode=mode, align_corners=True)[..., ::2], x)


def test_a_deep_shrink_averages_all_of_a_long_axis(rng):
    x = normal(rng, (1, 2, 5000, 3)) + 1
    for options in (KINDS["area"], KINDS["linear antialiased"]):
        assert_gives(interpolate(tensor(x), size=(2, 3), **options), sw.upsample, x, (2, 3), **options)


@pytest.mark.cpu
@pytest.mark.parametrize("layout", ["first", "last"])
def test_bilinear_doubling_is_one_step_each_way(rng, layout):
    double = partial(sw.upsample, scale_factor=2, mode="bilinear")
    x = normal(rng, (2, 19, 70, 45), layout=layout)
    assert len(steps(double, x)) == len(steps(lambda x, dy: sw.vjp(double, x)[1](dy), x, double(x))) == 1


@pytest.mark.cpu
def test_bilinear_doubling_allocates_only_its_result():
    """In a process of its own, since this one copies each launch's arrays between guard pages."""
    code = """
    import tracemalloc
    double = lambda x: sw.upsample(x, scale_factor=2, mode="bilinear")
    first = np.ones((4, 64, 64, 64), np.float32)
    for x in (first, first.transpose(0, 3, 1, 2)):
        y, pullback = sw.vjp(double, x)
        for call in (lambda: double(x), lambda: pullback(y)[0]):
            call()
            tracemalloc.start()
            result = call()
            print(tracemalloc.get_traced_memory()[1] - result.nbytes)
            tracemalloc.stop()
    """
    surpluses = list(map(int, run_python(code).stdout.split()))
    assert len(surpluses) == 4
    assert max(surpluses) < 1 << 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "size.*scale_factor"),
        ({"size": 4, "scale_factor": 2}, "size.*scale_factor"),
        ({"size": 0}, "size.*0"),
        ({"size": (4, 4, 4)}, r"size.*\(4, 4, 4\)"),
        ({"size": 2.5}, r"size.*2\.5"),
        ({"scale_factor": (2, 2, 2)}, r"scale_factor.*\(2, 2, 2\)"),
        *(({"scale_factor": factor}, "scale_factor") for factor in (0.1, 0, -2, np.nan, np.inf, "2")),
        ({"size": 4, "mode": "lanczos"}, "'lanczos' is unknown.*nearest-exact"),
        ({"size": 4, "align_corners": True}, "align_corners"),
        ({"size": 4, "mode": "area", "antialias": True}, "antialias"),
    ],
)
def test_bad_arguments_name_their_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sw.upsample(np.ones((1, 1, 5, 5)), **options)


def test_an_empty_axis_has_nothing_to_upsample():
    with pytest.raises(sw.ShapeError, match=r"\(1, 1, 0, 5\)"):
        sw.upsample(np.ones((1, 1, 0, 5)), 4)
