import json

import numpy as np
import pytest
from common import normal, run_python

import stridewise as sw


@pytest.fixture
def profile(rng):
    w, x = normal(rng, (32, 16, 3, 3)), normal(rng, (1, 16, 12, 12), layout="last")
    fn = sw.compile(lambda x: sw.max_pool(sw.conv(x, w, algorithm="direct"), 2))
    with sw.profile() as profile:
        for _ in range(3):
            fn(x)
    fn(x)
    return profile


def test_steps_have_their_counts_and_rates(profile):
    conv, pool = profile.steps
    assert (conv.name, conv.shape, conv.algorithm, conv.calls) == ("conv 3×3", (1, 32, 10, 10), "direct", 3)
    assert (conv.flops, pool.bytes) == (2 * 32 * 100 * 16 * 9, 4 * 32 * (100 + 25))
    assert conv.gflops == pytest.approx(3 * conv.flops / conv.seconds / 1e9)
    assert pool.gbps == pytest.approx(3 * pool.bytes / pool.seconds / 1e9)
    assert conv.share + pool.share == pytest.approx(1)
    assert profile.plans == 1
    assert profile.compile_seconds > 0


def test_the_table_shows_each_figure_and_compiling_apart(profile):
    heading, *lines = str(profile).splitlines()
    assert heading.split() == ["#", "step", "result", "algorithm", "calls", "ms", "share", "GFLOP/s", "GB/s"]
    assert any("max pool 2×2 stride 2" in line and "1×32×5×5" in line for line in lines)
    assert lines[-1].startswith("Compiling: ")


def test_the_trace_is_chromes_format(profile, tmp_path):
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["cat"] for event in events] == ["compile", *["direct", "resample"] * 3]
    assert {event["ph"] for event in events} == {"X"}
    assert sum(event["dur"] for event in events[1:]) == pytest.approx(profile.seconds * 1e6)


def test_profiles_nest():
    with sw.profile() as outer:
        sw.relu(np.ones(2))
        with sw.profile() as inner:
            sw.relu(np.ones(2))
    assert [p.steps[0].calls for p in (outer, inner)] == [2, 1]


def test_the_environment_prints_a_profile_at_exit():
    assert "maximum" in run_python("sw.relu(np.ones(2))", STRIDEWISE_PROFILE=1).stderr
    assert run_python("sw.relu(np.ones(2))", STRIDEWISE_PROFILE=0).stderr == ""
