"""A GPU beside PyTorch with cuDNN in strict float32: operations, training and a first result."""

import pickle
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import BenchmarkError, gpu_contenders, memory, networks, operations
from benchmarks.harness import OURS, Comparison, compare_all
from benchmarks.models import PYTORCH_LAYOUTS
from benchmarks.options import add_comparison_options, chosen, count
from benchmarks.report import Report
from benchmarks.rows import ROWS, report_rows
from benchmarks.startup import run_program
from benchmarks.worker import Contender, environment

MODEL, PEER = "mobilenetv2_100", "pytorch"
TRAINING, FIRST_RESULT = f"training: {MODEL}", f"first result: {MODEL}"
STARTS = 3  # Of each program that is timed to its first result.

PROGRAMS = {
    OURS: """\
import numpy as np
import stridewise as sw
import stridewise.models

model = stridewise.models.load({model!r}, weights={weights!r}, device={device!r})
print(sw.to_numpy(model(sw.to_device(np.ones({shape}, np.float32), {device!r}))).argmax())
""",
    PEER: """\
from benchmarks import gpu_contenders, networks

torch, place = gpu_contenders.strict_torch({device!r}, searches=False)
with torch.inference_mode():
    print(networks.load({model!r}, {weights!r}).to(place)(torch.ones({shape}, device=place)).argmax().item())
""",
}


def output_of(function: partial, threads: int) -> object:
    """Calls it in a new process, so that this one never holds the GPU."""
    program = "import pickle, sys; sys.stdout.buffer.write(pickle.dumps(pickle.load(sys.stdin.buffer)()))"
    done = subprocess.run(
        [sys.executable, "-c", program],
        input=pickle.dumps(function),
        env=environment(threads),
        stdout=subprocess.PIPE,
    )
    if done.returncode:
        raise BenchmarkError(f"{function.func.__name__} ended with status {done.returncode}")
    return pickle.loads(done.stdout)


def operation_contenders(variant: object, options: Namespace) -> dict[str, Contender]:
    return {
        OURS: partial(gpu_contenders.our_operation, variant, options.device, options.tune),
        PEER: partial(gpu_contenders.pytorch_operation, variant, options.device),
    }


def training_contenders(options: Namespace) -> dict[str, Contender]:
    given = MODEL, networks.weights_file(MODEL, options.work), options.batch, options.device
    return {
        OURS: partial(gpu_contenders.our_training, *given, options.tune),
        **{
            key: partial(gpu_contenders.pytorch_training, *given, layout)
            for key, layout in PYTORCH_LAYOUTS.items()
        },
    }


def training_figures(comparison: Comparison, options: Namespace) -> dict[str, dict[str, float]]:
    figures = {"training (images/s)": {key: options.batch / s for key, s in comparison.medians.items()}}
    if options.device != "cpu":
        contenders = training_contenders(options)
        figures["training, peak memory (MB)"] = {
            key: output_of(partial(gpu_contenders.peak_bytes, contenders[key]), options.threads) / 1e6
            for key in comparison.times
        }
    return figures


def first_result_figures(options: Namespace) -> dict[str, dict[str, float]]:
    """From the start of a new process. PyTorch has no cache, so its two figures differ by noise."""
    weights, shape = str(networks.weights_file(MODEL, options.work)), (1, *networks.IMAGE_SHAPE)
    keys = [key for key in PROGRAMS if key in options.contenders]
    times = {state: {key: [] for key in keys} for state in ("empty", "warm")}
    for key in keys * min(STARTS, options.rounds):
        program = PROGRAMS[key].format(model=MODEL, weights=weights, shape=shape, device=options.device)
        with TemporaryDirectory(prefix="stridewise-cache-") as cache:
            # NVRTC has a cache of its own, in the driver's.
            variables = environment(options.threads) | {
                "STRIDEWISE_CACHE_DIR": cache,
                "CUDA_CACHE_PATH": cache,
            }
            for by_contender in times.values():
                by_contender[key].append(run_program(program, variables)[0])
    return {
        f"first result, {state} cache (s)": {key: median(seconds) for key, seconds in by_contender.items()}
        for state, by_contender in times.items()
    }


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cuda", "hip", "cpu"], default="cuda", help="cpu only tries the suite out")
    add("--batch", type=count, default=64, help="images in each training step (%(default)s)")
    add("--tune", action="store_true", help="let each of our convolutions take the fastest, cuDNN included")
    add_comparison_options(parser, [OURS, *PYTORCH_LAYOUTS], seconds=0.1)
    parser.set_defaults(rounds=5)


def run(options: Namespace) -> Report:
    variants = operations.variants() | {
        f"{memory.GROUP}: {name}, {row}": memory.Variant(operation, **settings)
        for name, operation in memory.OPERATIONS.items()
        for row, settings in ROWS.items()
    }
    cases = {name: partial(operation_contenders, variant, options) for name, variant in variants.items()}
    cases[TRAINING] = partial(training_contenders, options)
    names = chosen([*cases, FIRST_RESULT], options.filter)
    if not (gpu := output_of(partial(gpu_contenders.describe, options.device), options.threads)):
        raise BenchmarkError("PyTorch sees no GPU: this suite needs one, and a build of PyTorch for it")

    comparisons = compare_all(cases, options) if names != [FIRST_RESULT] else []
    figures = training_figures(comparisons[-1], options) if TRAINING in names else {}
    figures |= first_result_figures(options) if FIRST_RESULT in names else {}
    rows = report_rows(comparisons, [*operations.GROUPS, memory.GROUP])
    table = [
        {"figure": name} | {key: f"{value:.4g}" for key, value in values.items()}
        for name, values in figures.items()
    ]
    conditions = gpu | {"tuned": str(options.tune)}
    return Report([*rows.tables, table, [conditions]], rows.data | conditions | {"figures": figures})
