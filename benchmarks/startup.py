"""How long a new process takes to import Stridewise, and to reach a first result or gradient."""

import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from statistics import median
from tempfile import TemporaryDirectory

from tqdm import trange

from benchmarks import BenchmarkError, networks
from benchmarks.options import add_filter_option, chosen
from benchmarks.report import Report, span
from benchmarks.worker import environment

MODEL = "efficientnet_b0"

FIRST_RESULT = """\
import numpy as np
import stridewise.models

model = stridewise.models.load({model!r}, weights={weights!r})
print(model(np.ones({shape}, np.float32)).argmax())
"""

FIRST_GRADIENT = """\
import stridewise as sw
from benchmarks.chains import CHAINS

chain = CHAINS["small chain"]
step = sw.compile(sw.value_and_grad(lambda *arguments: chain.loss(sw, *arguments)))
value, grads = step(*chain.arguments())
print(value)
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


def programs(options: Namespace) -> dict[str, str]:
    """The programs that pass the filter, by name."""

    def first_result() -> str:
        weights = networks.weights_file(MODEL, options.work)
        return FIRST_RESULT.format(model=MODEL, weights=str(weights), shape=(1, *networks.IMAGE_SHAPE))

    writers = {"first result": first_result, "first gradient": lambda: FIRST_GRADIENT}
    return {name: writers[name]() for name in chosen(writers, options.filter)}


def time_round(programs: dict[str, str], threads: int) -> dict[str, float]:
    variables = environment(threads)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    times = {}
    for name, program in programs.items():
        with TemporaryDirectory(prefix="stridewise-cache-") as cache:
            for state in ["empty", "warm"]:
                seconds, _ = run_program(program, variables | {"STRIDEWISE_CACHE_DIR": cache})
                times[f"{name}, {state} cache"] = seconds
    _, import_time = run_program(IMPORT_TIME, variables)
    return times | {"import stridewise, after numpy": float(import_time)}


def add_options(parser: ArgumentParser) -> None:
    add_filter_option(parser)


def run(options: Namespace) -> Report:
    sources = programs(options)
    progress = trange(1 + options.rounds, unit="round", leave=False, disable=None)
    # The first round is dropped: it writes bytecode and brings the files into memory.
    _, *rounds = [time_round(sources, options.threads) for _ in progress]
    table, cases = [], []
    for name in rounds[0]:
        seconds = [times[name] for times in rounds]
        table.append({"case": name, "median (s)": f"{median(seconds):.3f}", "by round": span(seconds, 3)})
        cases.append({"name": name, "median_seconds": median(seconds), "round_seconds": seconds})
    return Report([table], {"model": MODEL, "cases": cases})
