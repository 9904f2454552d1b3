"""One function of the sizes gives the depthwise kernels' cuts, and their scratch holds every block."""

import math

import numpy as np
import pytest
from common import normal, pick

import stridewise as sw
from stridewise.backends.cpu.depthwise import schedule
from stridewise.backends.cpu.depthwise.cuts import Cut, DepthwiseAxis
from stridewise.backends.cpu.depthwise.weight_gradient import DepthwiseWeightGradient
from stridewise.backends.cpu.fused_depthwise.schedule import cut_bands
from stridewise.backends.cpu.gemm.tiling import choose_tile
from stridewise.backends.shared.steps import reading, writing
from stridewise.ir.layout import ceil_div
from stridewise.ir.node import Spec
from stridewise.ir.plan import Buffer, MemRef, Step
from stridewise.ir.size_function import settle
from stridewise.ir.symbolic import ShapeEnv, maximum
from stridewise.ir.templates import fill

pytestmark = pytest.mark.cpu

FLOAT32 = np.dtype(np.float32)


def same_axis(length, size, stride, dilation, is_transposed):
    """With "same" padding, which follows the length."""
    outputs, halo = ceil_div(length, stride), (size - 1) * dilation
    before = maximum((outputs - 1) * stride + halo + 1 - length, 0) // 2
    if is_transposed:
        return DepthwiseAxis(outputs, length, size, 1, dilation, halo - before, stride)
    return DepthwiseAxis(length, outputs, size, stride, dilation, before)


def draw_layer(rng, rank, is_packed, kind=schedule.Depthwise):
    """A function from a batch and lengths to an algorithm."""
    channels, is_transposed = pick(rng, 8, 37, 96, 960), pick(rng, False, True)
    windows = [(pick(rng, 1, 3, 5), pick(rng, 1, 2, 3), pick(rng, 1, 1, 2, 5)) for _ in range(rank)]

    def layer(images, *lengths):
        axes = tuple(same_axis(n, *window, is_transposed) for n, window in zip(lengths, windows))
        y = Spec((images, channels), FLOAT32, (channels, 1))
        s = schedule.schedule_for(y, axes[-1], (1, 1))._replace(is_packed=is_packed)
        return kind("conv", 0, y, axes, s, images, channels)

    return layer


def draw_sizes(rng, rank):
    """No axis has a single input or output, whose stride would be arbitrary."""
    return int(2 ** rng.uniform(0, 9)), *(int(2 ** rng.uniform(2, 24 / rank)) for _ in range(rank))


def image(a, lengths):
    """Channels-first if it is to be packed."""
    if a.schedule.is_packed:
        spatial = [math.prod(lengths[axis:]) for axis in range(len(lengths) + 1)]
    else:
        spatial = [1, *(a.channels * math.prod(lengths[axis + 1 :]) for axis in range(len(lengths)))]
    strides = a.channels * math.prod(lengths), *spatial
    return MemRef(Buffer("arena"), 0, (a.images, a.channels, *lengths), FLOAT32, strides)


def assert_one_function_serves(rng, rank, numbers):
    env = ShapeEnv(draw_sizes(rng, rank))
    function, tree = settle(env, numbers(*env.inputs))
    for sizes in (draw_sizes(rng, rank) for _ in range(50)):
        values = function(sizes)
        assert values is not None, sizes
        assert fill(tree, values) == numbers(*sizes), sizes


@pytest.mark.draws(3)
@pytest.mark.parametrize("kind", [schedule.Depthwise, DepthwiseWeightGradient])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_one_function_gives_the_launch_at_every_size(rng, rank, is_packed, kind):
    layer, w = draw_layer(rng, rank, is_packed, kind), MemRef(Buffer("constant"), 0, (9, 9), FLOAT32, (9, 1))

    def numbers(*sizes):
        a = layer(*sizes)
        x, y = image(a, [axis.length for axis in a.axes]), image(a, [axis.outputs for axis in a.axes])
        second, result = (w, y) if kind is schedule.Depthwise else (y, w)
        return a.launch(Step(None, reading(x), (second,), writing(result), y.shape, "", "", 0), reading(x))

    assert_one_function_serves(rng, rank, numbers)


@pytest.mark.draws(8)
def test_one_function_cuts_the_bands_at_every_size(rng):
    layer, depth = draw_layer(rng, 2, is_packed=False), pick(rng, 3, 16, 192)

    def numbers(*sizes):
        a = layer(*sizes)
        tile = choose_tile(a.channels, a.schedule.reducer.lanes)
        shape = ceil_div(a.channels, tile.columns), depth, tile.columns
        w, flops = MemRef(Buffer("constant"), 0, shape, FLOAT32, ()), a.images * a.pixels * a.channels * depth
        return cut_bands(a.axes, a.blocks().strips, tile, w, a.images, flops)

    assert_one_function_serves(rng, 2, numbers)


@pytest.mark.draws(8)
def test_no_part_of_a_cut_is_longer_than_its_bound(rng):
    unit, units = int(rng.integers(1, 9)), int(rng.integers(1, 200))
    cut = Cut(units * unit + int(rng.integers(unit)), int(rng.integers(1, units + 1)), unit)
    edges = [units * part // cut.parts * unit for part in range(cut.parts)] + [cut.total]
    for parts in range(1, cut.parts + 1):
        assert max(end - first for first, end in zip(edges, edges[parts:])) <= cut.longest(parts)


@pytest.mark.kernels
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(("stride", "size", "padding"), [(2, 3, 0), (2, 3, 1), (3, 19, 1), (4, 5, 9)])
def test_padding_that_arrives_at_run_time_gives_the_same_bits(
    rng, monkeypatch, stride, size, padding, layout
):
    x, w = normal(rng, (2, 20, 9, 23), layout=layout), normal(rng, (20, 1, 3, size))

    def run():
        return sw.compile(lambda x: sw.conv_transpose(x, w, stride=stride, padding=padding, groups=20))(x)

    expected, asked = run(), []
    monkeypatch.setattr(schedule, "is_static", asked.append)
    np.testing.assert_array_equal(run(), expected)
    assert asked
