"""Producer fusion: an expanding convolution runs inside the tasks of the depthwise one that reads it."""

import numpy as np
import pytest
from common import assert_matches_reference, normal, pick, steps

import stridewise as sw
from stridewise.backends.cpu import lowering
from stridewise.backends.cpu.backend import CpuBackend
from stridewise.backends.cpu.gemm.schedule import ConvGemm
from stridewise.backends.cpu.launch import Launch

pytestmark = pytest.mark.kernels


def is_fused(names):
    return any(name.count("conv") == 2 for name in names)


def draw_block(rng, dtype):
    group, window = pick(rng, 1, 1, 1, 2), pick(rng, 1, 1, 1, 3)
    inputs, wide = (3 if window > 1 else pick(rng, 8, 16, 21)), 2 * pick(rng, 16, 24, 35, 72, 101)
    sizes, activation = [pick(rng, 1, 2, 3, 3, 5) for _ in range(2)], pick(rng, sw.relu6, sw.silu)
    expand, narrow, bias = (
        normal(rng, shape, dtype) / 3
        for shape in ((wide, inputs, window, window), (wide, group, *sizes), (wide,))
    )
    first = {"stride": pick(rng, 1, 1, 2), "padding": window // 2}
    second = {
        "stride": [pick(rng, 1, 1, 2, 3, 7) for _ in sizes],
        "dilation": [pick(rng, 1, 1, 2) for _ in sizes],
        "padding": [tuple(rng.integers(0, size + pick(rng, 0, 9), 2).tolist()) for size in sizes],
        "groups": wide // group,
    }
    results = pick(rng, [0], [1], [0, 1])

    def block(x):
        h = activation(sw.conv(x, expand, bias, **first))
        y = activation(sw.conv(h, narrow, bias, **second))
        return [(y, abs(y).mean((2, 3)))[result] for result in results]

    sides = 17 + pick(rng, 0, 12, 130) + int(rng.integers(5)), 17 + int(rng.integers(pick(rng, 3, 60)))
    return block, normal(rng, (pick(rng, 1, 1, 3), inputs, *sides), dtype, "last")


@pytest.mark.draws(16)
def test_fused_convolutions_match_the_reference(rng, on_cpu, monkeypatch):
    if on_cpu and rng.integers(2):  # Little scratch makes the bands move their rows.
        monkeypatch.setattr(
            "stridewise.backends.cpu.fused_depthwise.schedule.L2_BYTES", pick(rng, 1 << 10, 1 << 14)
        )
    block, x = draw_block(rng, pick(rng, np.float32, np.float32, np.float64))
    assert_matches_reference(block, x)
    assert is_fused(steps(block, x)) == on_cpu


@pytest.mark.cpu
def test_rows_that_are_kept_and_rows_that_are_recomputed_give_the_same_bits(rng):
    expand, depthwise = normal(rng, (96, 16, 1, 1)), normal(rng, (96, 1, 5, 5))
    block = sw.compile(lambda x: sw.conv(sw.silu(sw.conv(x, expand)), depthwise, padding=2, groups=96))
    x, before = normal(rng, (1, 16, 200, 60), layout="last"), sw.get_num_threads()
    try:
        sw.set_num_threads(1)
        alone = block(x)
        for threads in (2, 3, 7) * 5:
            sw.set_num_threads(threads)
            np.testing.assert_array_equal(block(x), alone)
    finally:
        sw.set_num_threads(before)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "finish",
    [
        lambda h, y: (h, y),
        lambda h, y: y + h,
        lambda h, y: (y, h[:, :3] * 2),
        lambda h, y: (y, h.mean((2, 3))),
        lambda h, y: np.concatenate([h, y], 1),
    ],
)
def test_an_array_that_something_else_needs_is_stored(rng, finish):
    expand, depthwise = normal(rng, (32, 8, 1, 1)), normal(rng, (32, 1, 3, 3))

    def fn(x):
        h = sw.conv(x, expand)
        return finish(h, sw.conv(h, depthwise, padding=1, groups=32))

    assert_matches_reference(fn, normal(rng, (2, 8, 12, 11), layout="last"))


@pytest.mark.cpu
def test_producer_fusion_needs_no_buffer_for_the_wide_array(rng):
    expand, depthwise = normal(rng, (96, 16, 1, 1)), normal(rng, (96, 1, 3, 3))
    block = sw.compile(lambda x: sw.conv(sw.conv(x, expand), depthwise, groups=96))
    assert "1 steps, 0.00 MB of buffers" in block.explain(normal(rng, (1, 16, 99, 99), layout="last"))


@pytest.mark.parametrize("stride", [2, 3])
def test_a_band_between_two_rows_of_a_transposed_convolution(rng, stride):
    expand, depthwise = normal(rng, (64, 8, 1, 1)), normal(rng, (64, 1, 1, 3))

    def fn(x):
        return sw.conv_transpose(sw.conv(x, expand), depthwise, stride=(stride, 1), padding=(4, 1), groups=64)

    assert_matches_reference(fn, normal(rng, (1, 8, 6, 1101), layout="last"))


@pytest.mark.cpu
def test_rows_too_long_for_a_cache_are_not_fused(rng):
    expand, depthwise = normal(rng, (32, 4, 1, 1)), normal(rng, (32, 1, 1, 3))
    x = normal(rng, (1, 4, 1, 50_000), layout="last")
    assert not is_fused(steps(lambda x: sw.conv(sw.conv(x, expand), depthwise, groups=32), x))


@pytest.mark.cpu
def test_a_chain_of_any_length_moves_into_an_algorithm_that_takes_it(rng, monkeypatch, fixed_sizes):
    plans, weights = [], normal(rng, (4, 16, 16, 1, 1))
    monkeypatch.setattr(ConvGemm, "takes_producers", lambda self, node, chain: len(chain) <= 2)
    monkeypatch.setattr(CpuBackend, "link", lambda self, plan: plans.append(plan))

    def fn(x):
        for w, activation in zip(weights, ("relu", "silu", "tanh", None)):
            x = sw.conv(x, w, activation=activation)
        return x

    sw.compile(fn).explain(normal(rng, (1, 16, 9, 9), layout="last"))
    first, last = plans[0].steps
    assert [step.name.split()[-1] for step in (first, *last.producers)] == ["maximum", "silu", "tanh"]
    assert [step.epilogue.results[0].buffer.kind for step in last.producers] == ["scratch"] * 2
    assert plans[0].arena_bytes == first.epilogue.results[0].nbytes


@pytest.mark.cpu
def test_the_kernels_of_a_chain_run_in_order_on_each_task(monkeypatch):
    def append_digit(k, tasks, digit, y):
        number = tasks.scratch.viewed_as("int64")
        number.store((number.load() * 10 if digit > 1 else tasks.first * 10) + digit)
        (y + tasks.first).store(number.load())

    def launch(step):
        *producers, last = (Launch(append_digit, i, step.epilogue.results[0], 5, 8) for i in (1, 2, 3, 4))
        return last._replace(producers=tuple(producers))

    monkeypatch.setattr(lowering, "_launch", launch)
    assert sw.compile(lambda x: x + 1)(np.arange(5)).tolist() == [1234, 11234, 21234, 31234, 41234]
