"""Runs and reports whole jobs, each of which is a new process that works through a stream of inputs."""

import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import numpy as np
from tqdm import trange

from benchmarks import BenchmarkError
from benchmarks.harness import OURS
from benchmarks.report import span
from benchmarks.worker import environment

Marks = dict[str, float]  # The seconds to the "first" result, and for the whole "job".
Times = dict[str, dict[str, list[float]]]  # By contender, mark and round.


def save_stream(stream: Sequence[object], work: Path) -> Path:
    np.save(path := work / "stream.npy", np.fromiter(stream, object))
    return path


def load_results(path: Path) -> tuple[np.ndarray, ...]:
    with np.load(path) as saved:
        return tuple(saved.values())


def run_job(module: str, arguments: Sequence[object], threads: int, cache: str) -> Marks:
    variables = environment(threads) | {"STRIDEWISE_CACHE_DIR": cache}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise BenchmarkError(f"{' '.join(command[2:5])} ended with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def in_rounds(turns: Callable[[], dict[str, Marks]], rounds: int) -> Times:
    times = defaultdict(lambda: defaultdict(list))
    for _ in trange(rounds, unit="round", leave=False, disable=None):
        for name, marks in turns().items():
            for mark, seconds in marks.items():
                times[name][mark].append(seconds)
    return times


def ratio_and_row(name: str, times: Times, contenders: Sequence[str]) -> tuple[float, dict[str, str]]:
    job = {who: median(times[who]["job"]) for who in contenders}
    peer = min(job.keys() - {OURS}, key=job.get)
    ratio, by_round = job[peer] / job[OURS], np.divide(times[peer]["job"], times[OURS]["job"])
    row = {f"{who} (ms)": f"{seconds * 1e3:.0f}" for who, seconds in job.items()}
    return ratio, {"job": name} | row | {"ratio": f"{ratio:.2f}", "by round": span(by_round, 2)}
