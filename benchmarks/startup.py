"""How long a new process takes to import Stridewise, and to reach EfficientNet-B0's first result."""

import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tqdm import trange

from benchmarks import BenchmarkError, networks
from benchmarks.report import Report, span
from benchmarks.worker import environment

MODEL = "efficientnet_b0"

FIRST_RESULT = """\
import numpy as np
import stridewise.models

model = stridewise.models.load({model!r}, weights={weights!r})
print(model(np.ones({shape}, np.float32)).argmax())
"""

# Timed from the inside: two whole processes differ by more than this in noise alone.
IMPORT_TIME = """\
import time
import numpy

start = time.perf_counter()
import stridewise
print(time.perf_counter() - start)
"""


def run_program(program: str, variables: dict[str, str]) -> tuple[float, str]:
    """Starts an interpreter, and returns the seconds until its first line of output, and that line."""
    command = [sys.executable, "-u", "-c", program]
    start = time.perf_counter()
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise BenchmarkError(f"this program ended with status {process.returncode}:\n{program}")
    return seconds, line


def time_round(weights: Path, threads: int) -> dict[str, float]:
    first_result = FIRST_RESULT.format(model=MODEL, weights=str(weights), shape=(1, *networks.IMAGE_SHAPE))
    with TemporaryDirectory(prefix="stridewise-cache-") as cache:
        variables = environment(threads) | {"STRIDEWISE_CACHE_DIR": cache}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        cold, _ = run_program(first_result, variables)
        warm, _ = run_program(first_result, variables)
        _, import_time = run_program(IMPORT_TIME, variables)
    return {
        "first result, empty cache": cold,
        "first result, warm cache": warm,
        "import stridewise, after numpy": float(import_time),
    }


def add_options(parser: ArgumentParser) -> None:
    """The common options are all that this suite needs."""


def run(options: Namespace) -> Report:
    weights = networks.weights_file(MODEL, options.work)
    progress = trange(1 + options.rounds, unit="round", leave=False, disable=None)
    # The first round is dropped: it writes bytecode and brings the files into memory.
    _, *rounds = [time_round(weights, options.threads) for _ in progress]
    table, cases = [], []
    for name in rounds[0]:
        seconds = [times[name] for times in rounds]
        table.append({"case": name, "median (s)": f"{median(seconds):.3f}", "by round": span(seconds, 3)})
        cases.append({"name": name, "median_seconds": median(seconds), "round_seconds": seconds})
    return Report([table], {"model": MODEL, "cases": cases})
