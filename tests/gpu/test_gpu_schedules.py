"""Plans for an H100 suit one, by what can be counted without it. A CPU would reward other schedules."""

import functools

import gpu_compilers
import h100
import numpy as np
import pytest
import warps
from devices import H100, require

import stridewise as sw
from stridewise.backends.gpu.reduce import schedule as reduce
from stridewise.backends.gpu.register_tile import schedule as register_tile
from stridewise.lang.dialects import CUDA

pytestmark = pytest.mark.cpu
require(gpu_compilers.missing())

UNITS = 132
# Neighbouring items on neighbouring elements score 1, and on elements far apart 8. A window with a stride
# of 3 reads every third element in one request and the others in the next, and one phase of a transposed
# convolution writes every second. A quarter more is for rows that do not start on a sector.
MOST_WASTE = {"load": 3.25, "store": 2.25}

planned = functools.cache(lambda name: h100.WORKLOADS[name]())


def scattered(launches):
    """Of the steps that move 2 MB, which takes as long as a launch."""
    large = {(step.name, step.shape, x.groups): x for step, x in launches if step.nbytes >= 2e6}
    return [
        f"{name} {shape}: each {kind} touches {waste:.1f} times the sectors that it needs"
        for (name, shape, _), launch in large.items()
        for kind, waste in warps.waste(launch).items()
        if waste > MOST_WASTE[kind]
    ]


def idle(launches):
    """A large step gives each unit a group, and one eight times as large gives it nearly two."""

    def fewest(step):
        size = max(step.nbytes / 4e6, step.flops / 1e8)
        return 0 if size < 1 else UNITS if size < 8 else 1.5 * UNITS

    return [f"{step.name} {step.shape}: {x.groups} groups" for step, x in launches if x.groups < fewest(step)]


def texts(launches):
    sources = {source.name: source for source in (launch.source(CUDA) for _, launch in launches)}
    return [source.text() for source in sources.values()]


@pytest.mark.parametrize("name", h100.WORKLOADS)
def test_neighbouring_items_touch_neighbouring_addresses(name):
    assert scattered(planned(name)) == []


@pytest.mark.parametrize("name", h100.WORKLOADS)
def test_large_steps_fill_the_device(name):
    assert idle(planned(name)) == []


@pytest.mark.parametrize("name", ["depthwise 7x7, last", "3x3 to 64, first"])
def test_the_widest_tiles_do_not_spill(name):
    assert gpu_compilers.spills(texts(planned(name)), "sm_90") == {}


@pytest.mark.slow
@pytest.mark.parametrize("target", gpu_compilers.NVIDIA)
def test_no_kernel_of_a_workload_spills(target):
    launches = [launch for name in h100.WORKLOADS for launch in planned(name)]
    assert gpu_compilers.spills(texts(launches), target) == {}


def block(x, first, depthwise, gate):
    """A stem, a depthwise convolution, a pool and a squeeze-excite gate."""
    x = sw.conv(sw.conv(x, first, stride=2, padding=1), depthwise, padding=1, groups=32)
    x = sw.upsample(sw.max_pool(x, 2), scale_factor=2)
    return x * sw.sigmoid(sw.conv(x.mean((2, 3), keepdims=True), gate))


BLOCK_WEIGHTS = [h100.blank(shape) for shape in ((32, 3, 3, 3), (32, 1, 3, 3), (32, 32, 1, 1))]


def test_a_few_plans_serve_many_images(rng):
    sizes = zip(rng.integers(2, 17, 60), *rng.integers(128, 513, (2, 60)))
    calls = [(h100.blank((n, 3, height, width)), *BLOCK_WEIGHTS) for n, height, width in sizes]
    assert h100.count_plans(block, calls) <= 5


def test_a_few_plans_serve_many_sentences():
    def attention(q, k, v):
        return sw.softmax(q @ k.mT, axis=-1) @ v

    calls = [[h100.blank((12, tokens, 32))] * 3 for tokens in range(5, 128)]
    assert h100.count_plans(attention, calls) <= 5


@pytest.mark.parametrize("shape", [(2, 3, 30, 30), (5, 3, 131, 64), (16, 3, 224, 224)])
def test_symbols_and_plain_ints_choose_the_same_kernels_and_grids(shape):
    def chosen(**options):
        step = sw.grad(lambda weights, x: block(x, *weights).sum())
        launches = h100.launches(step, BLOCK_WEIGHTS, h100.blank(shape), **options)
        return [(launch.source(CUDA).name, launch.groups) for _, launch in launches]

    assert chosen(varying=[(), (), (), (0, 2, 3)]) == chosen()


@pytest.mark.parametrize(("step", "waste"), [(1, 1), (2, 2), (4, 4), (64, 8)])
def test_sectors_are_counted_rightly(step, waste):
    ((_, launch),) = h100.launches(sw.relu, np.empty(step << 12, np.float32)[::step])
    assert warps.waste(launch) == {"load": waste, "store": 1}


def test_the_check_sees_items_that_lie_along_the_wrong_axis(monkeypatch):
    schedule = register_tile.forward

    def reversed_schedule(*arguments):
        return (s := schedule(*arguments))._replace(threads=s.threads[::-1])

    monkeypatch.setattr(register_tile, "forward", reversed_schedule)
    assert "each store touches 8.0 times" in "".join(
        scattered(h100.WORKLOADS["depthwise 3x3 dilation 2, first"]())
    )


def test_the_check_sees_a_team_that_reads_across_channels(monkeypatch):
    def mean():
        return h100.launches(lambda x: x.mean(axis=(0, 2, 3)), h100.blank((8, 30, 112, 112), True))

    assert not scattered(mean())
    monkeypatch.setattr(reduce, "NEIGHBOURS", 1)
    assert scattered(mean())


def test_the_check_sees_a_plan_for_a_smaller_device():
    assert idle(h100.WORKLOADS["depthwise 3x3, last"](properties=H100._replace(items_to_fill=1024)))


def test_the_check_sees_a_spill():
    (text,) = texts(h100.launches(sw.matmul, h100.blank((2048, 64)), h100.blank((64, 2048))))
    # Eight groups on one unit leave an item 32 registers.
    cramped = text.replace("__launch_bounds__(256, 1)", "__launch_bounds__(256, 8)")
    assert gpu_compilers.spills([cramped], "sm_90")
