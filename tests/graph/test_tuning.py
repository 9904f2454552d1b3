"""The clock is faked, so no test depends on which algorithm is really the fastest."""

import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from common import LAYOUTS, assert_gives, assert_is_result, normal

import stridewise as sw
from stridewise.backends.cpu.backend import CpuBackend
from stridewise.cli import _cache
from stridewise.runtime import records, tuning

pytestmark = pytest.mark.cpu

X, W = np.linspace(-1, 1, 160, dtype=np.float32).reshape(1, 4, 40), np.ones((8, 4, 5), np.float32)


class Clock:
    """Moves only when a trial runs, by the time set for its algorithm."""

    def __init__(self):
        self.now, self.runs = 0.0, []
        self.seconds = {"direct": 3e-4, "matmul": 2e-4, "fft": 1e-4}

    def run(self, name, trial):
        trial()
        self.runs.append(name)
        self.now += self.seconds[name]


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    clock, race = Clock(), tuning._race

    def fake_race(trials):
        return race({name: lambda name=name: clock.run(name, trials[name]) for name in trials})

    monkeypatch.setattr(tuning, "_race", fake_race)
    monkeypatch.setattr(tuning, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(tuning, "_winners", {})
    monkeypatch.setattr(CpuBackend, "identity", lambda self: "a test device")
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    return clock


def tuned(x=X, w=W, **options):
    """Plans a convolution anew, checks its values, and returns the algorithms that a profile saw."""
    with sw.profile() as profile:
        y = sw.compile(lambda x: sw.conv(x, w, **options), tune=True)(x)
    assert_is_result(y, sw.conv, x, w, **options | {"algorithm": "fastest"})
    return [step.algorithm for step in profile.steps]


def restart(clock):
    """Leaves only what is on disk, as for a new process."""
    tuning._winners.clear()
    clock.runs.clear()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_winner_runs_and_trials_stay_out_of_the_profile(rng, clock, layout):
    assert tuned(normal(rng, X.shape, layout=layout)) == ["fft"]
    assert clock.runs[:6] == ["direct", "matmul", "fft"] * 2


def test_fastest_by_name_with_variable_and_broadcast_inputs(rng, clock):
    dy, w = np.broadcast_to(np.float32(2), (2, 4, 23)), normal(rng, (4, 3, 7))
    want = sw.conv_transpose(dy, w, stride=2, algorithm="reference")
    assert_gives(want, sw.conv_transpose, dy, w, stride=2, algorithm="fastest")
    assert set(clock.runs) == {"direct", "matmul", "fft"}


def test_nothing_is_timed_when_there_is_no_choice(clock):
    assert "fft" not in tuned(algorithm="direct")
    dy = sw.conv(X, W)
    want = sw.conv_grad_weight(dy, X, W.shape, algorithm="reference")
    assert_gives(want, sw.conv_grad_weight, dy, X, W.shape, algorithm="fastest")
    assert (clock.runs, records.count()) == ([], 0)


def test_a_hopeless_candidate_runs_once_and_slow_ones_briefly(clock):
    clock.seconds = {"direct": 60, "matmul": 1.1, "fft": 1}
    assert tuned() == ["fft"]
    assert Counter(clock.runs) == {"direct": 1, "matmul": 3, "fft": 3}


def test_the_winner_is_remembered_on_disk_and_in_memory(clock):
    tuned()
    restart(clock)
    assert tuned() == ["fft"]
    assert records.clear() == 1
    assert tuned() == ["fft"]
    assert clock.runs == []


def test_a_record_is_of_version_2_and_names_no_class(tmp_path):
    sw.conv_grad_input(sw.conv(X, W, algorithm="fastest"), W, X.shape, algorithm="fastest")
    texts = [file.read_text() for file in tmp_path.glob("*.v2.tuning")]
    written = sorted((record["version"], record["call"]["operation"]) for record in map(json.loads, texts))
    assert (written, records.count()) == ([(2, "conv"), (2, "conv_grad_input")], 2)
    assert all(text.islower() for text in texts)  # The name of any class has a capital.


def test_each_call_and_device_has_its_own_record(rng, monkeypatch):
    tuned()
    tuned(padding=1)
    tuned(normal(rng, X.shape, layout="last"))
    sw.compile(sw.conv, tune=True)(X, W)  # These weights are packed on every call.
    monkeypatch.setattr(CpuBackend, "identity", lambda self: "another device")
    tuned()
    assert records.count() == 5


@pytest.mark.parametrize(
    "damage",
    [
        *(b"", b'{"version": 1, "ca', b"\xff\xfe\x00", b"[1]"),
        *({"algorithm": name} for name in ("winograd", "reference", "fastest", ["fft"])),
        *({"version": "one"}, {"call": {}}),
    ],
    ids=str,
)
def test_a_bad_record_is_replaced(clock, tmp_path, damage):
    tuned()
    (file,) = tmp_path.glob("*.tuning")
    good = file.read_bytes()
    file.write_bytes(damage if isinstance(damage, bytes) else json.dumps(json.loads(good) | damage).encode())
    restart(clock)
    assert tuned() == ["fft"]
    assert file.read_bytes() == good


def test_a_newer_record_is_neither_used_nor_overwritten(clock, tmp_path):
    tuned()
    (file,) = tmp_path.glob("*.tuning")
    newer = json.dumps(json.loads(file.read_text()) | {"version": records.VERSION + 1, "algorithm": "direct"})
    file.write_text(newer)
    restart(clock)
    assert tuned() == ["fft"]
    assert (file.read_text(), records.count()) == (newer, 1)


@pytest.mark.filterwarnings("ignore:Stridewise cannot cache")
def test_an_unwritable_folder_leaves_the_winner_in_memory(clock, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert tuned() == ["fft"]
    clock.runs.clear()
    assert (tuned(), clock.runs) == (["fft"], [])


def test_writers_that_race_agree_on_one_winner():
    names = [f"algorithm {number}" for number in range(8)]
    with ThreadPoolExecutor(len(names)) as pool:
        winners = set(pool.map(lambda name: records.settle({}, names, name), names))
    assert (winners, records.count()) == ({records.read({}, names)}, 1)


def test_a_file_system_without_links_keeps_records(monkeypatch):
    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    records.settle({}, ["fft"], "fft")
    assert records.read({}, ["fft"]) == "fft"


def test_the_cache_command_counts_and_clears_records(capsys):
    records.settle({}, ["fft"], "fft")
    assert _cache.summary().endswith("and 1 tuning record")
    _cache.run("clear")
    assert capsys.readouterr().out.startswith("Removed 1 file from")
    assert records.count() == 0
