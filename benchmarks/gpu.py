"""A GPU beside PyTorch with cuDNN, with TF32 off and on: operations, training and a first result."""

import math
import pickle
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

from tqdm import tqdm

from benchmarks import BenchmarkError, gpu_contenders, memory, networks, operations
from benchmarks.harness import OURS, Case, Comparison, check_agreement, compare
from benchmarks.options import add_comparison_options, chosen, count
from benchmarks.report import Report
from benchmarks.rows import ROWS, report_rows, summarise
from benchmarks.startup import run_program
from benchmarks.worker import Contender, Worker, environment

MODELS, PEER, TF32 = ["mobilenetv2_100", "resnext50_32x4d"], "pytorch", "-tf32"
FIRST_RESULT = f"first result: {MODELS[0]}"
STARTS = 3  # Of each program that is timed to its first result.
GROUPS = [*operations.GROUPS, memory.GROUP]
# For training, each peer's layout and compiler. Each also runs with TF32.
TRAINERS = {
    PEER: ("contiguous_format", None),
    "pytorch-last": ("channels_last", None),
    "inductor": ("channels_last", "inductor"),
}
# TF32 keeps 10 bits, and a network adds up the errors of fifty layers. Ours are held to the usual limit.
PEER_TOLERANCE = 0.1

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

torch, place = gpu_contenders.torch_for({device!r}, searches=False)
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


def filling(variant: operations.Variant, megabytes: float) -> operations.Variant:
    """With its batch doubled until x and y together are that large."""
    c = variant.convolution
    while 4 * (math.prod(c.x_shape) + math.prod(c.y_shape)) < 1e6 * megabytes:
        c = replace(c, x_shape=(2 * c.x_shape[0], *c.x_shape[1:]))
    return replace(variant, convolution=c)


def operation_contenders(variant: object, options: Namespace) -> dict[str, Contender]:
    return {
        OURS: partial(gpu_contenders.our_operation, variant, options.device, options.tune),
        PEER: partial(gpu_contenders.pytorch_operation, variant, options.device, False),
        PEER + TF32: partial(gpu_contenders.pytorch_operation, variant, options.device, True),
    }


def training_contenders(model: str, through_torch: bool, options: Namespace) -> dict[str, Contender]:
    given = model, networks.weights_file(model, options.work), options.batch, options.device
    in_torch = partial(gpu_contenders.pytorch_training, *given)
    return {
        OURS: partial(in_torch, "contiguous_format", False, OURS)
        if through_torch
        else partial(gpu_contenders.our_training, *given, options.tune),
        **{
            key + TF32 * tf32: partial(in_torch, layout, tf32, backend)
            for tf32 in (False, True)
            for key, (layout, backend) in TRAINERS.items()
        },
    }


def all_cases(options: Namespace) -> dict[str, Case]:
    """Those that the targets are about come first, in case the run is cut short."""
    variants = {name: filling(variant, options.megabytes) for name, variant in operations.variants().items()}
    variants |= {
        f"{memory.GROUP}: {name}, {row}": memory.Variant(operation, **settings)
        for name, operation in memory.OPERATIONS.items()
        for row, settings in ROWS.items()
    }
    singles = {name: partial(operation_contenders, variant, options) for name, variant in variants.items()}
    training = {
        f"{how}: {model}": partial(training_contenders, model, how != "training", options)
        for how in ("training", "through torch.compile")
        for model in MODELS
    }
    return {name: case for name, case in singles.items() if name.startswith("grouped")} | training | singles


def outcomes(
    cases: Mapping[str, Case], options: Namespace
) -> Iterator[tuple[str, Comparison | BenchmarkError, dict[str, int]]]:
    """With each contender's peak memory. After a failure the processes start anew, and the run goes on."""
    workers: dict[str, Worker] = {}
    check = partial(check_agreement, peer_tolerance=options.peer_tolerance)
    with tqdm(total=len(cases) * options.rounds, leave=False, disable=None) as progress, ExitStack() as stack:

        def worker_for(key: str) -> Worker:
            workers[key] = workers.get(key) or stack.enter_context(Worker(key, options.threads))
            return workers[key]

        for name, case in cases.items():
            progress.set_description(name)
            try:
                outcome = compare(name, case, options, check, worker_for, progress)
                measured = outcome.times if options.device != "cpu" else ()
                peaks = {key: workers[key].apply(gpu_contenders.peak_bytes) for key in measured}
            except BenchmarkError as error:
                stack.close()
                workers.clear()
                outcome, peaks = error, {}
            yield name, outcome, peaks


def first_result_figures(options: Namespace) -> dict[str, dict[str, float]]:
    """From the start of a new process. PyTorch has no cache, so its two figures differ by noise."""
    weights, shape = str(networks.weights_file(MODELS[0], options.work)), (1, *networks.IMAGE_SHAPE)
    keys = [key for key in PROGRAMS if key in options.contenders]
    times = {state: {key: [] for key in keys} for state in ("empty", "warm")}
    for key in keys * min(STARTS, options.rounds):
        program = PROGRAMS[key].format(model=MODELS[0], weights=weights, shape=shape, device=options.device)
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


def report(
    comparisons: Sequence[Comparison], figures: dict[str, dict[str, float]], facts: dict[str, object]
) -> Report:
    """A case's ratio is over the peers in true float32. That over all, with TF32, stands beside it."""
    strict = [
        replace(case, times={key: times for key, times in case.times.items() if not key.endswith(TF32)})
        for case in comparisons
    ]
    rows, summary = report_rows(strict, GROUPS), summarise(comparisons, GROUPS)
    for row, data, case in zip(rows.tables[0], rows.data["cases"], comparisons):
        data |= {"median_seconds": case.medians, "ratio_with_tf32": case.ratio}
        row |= {f"{key} (ms)": f"{seconds * 1e3:.3f}" for key, seconds in case.medians.items()}
        row |= {"ratio with TF32": f"{case.ratio:.2f}"} if case.ratio else {}
    for row in rows.tables[1]:
        row["with TF32"] = f"{summary[row['ratios of']]['geometric_mean']:.3g}"
    table = [
        {"figure": name} | {key: f"{value:.4g}" for key, value in values.items()}
        for name, values in figures.items()
    ]
    conditions = {key: str(value) for key, value in facts.items() if key != "failures"}
    data = rows.data | facts | {"summary_with_tf32": summary, "figures": figures}
    return Report([*rows.tables, table, [conditions]], data)


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cuda", "hip", "cpu"], default="cuda", help="cpu only tries the suite out")
    add("--batch", type=count, default=128, help="images in each training step (%(default)s)")
    # Four times an H100's cache, and at least 65 µs of its memory's time.
    add("--megabytes", type=float, default=200, help="least size of a convolution's x and y (%(default)s)")
    add("--tune", action="store_true", help="let each of our convolutions take the fastest, cuDNN included")
    add_comparison_options(parser, [OURS, *TRAINERS, *(key + TF32 for key in TRAINERS)], seconds=0.1)
    parser.set_defaults(rounds=5, peer_tolerance=PEER_TOLERANCE)


def run(options: Namespace) -> Report:
    """`--json` is written after each case."""
    cases = all_cases(options)
    names = chosen([*cases, FIRST_RESULT], options.filter)
    if not (gpu := output_of(partial(gpu_contenders.describe, options.device), options.threads)):
        raise BenchmarkError("PyTorch sees no GPU: this suite needs one, and a build of PyTorch for it")
    comparisons, figures, failures = [], {}, {}
    facts = gpu | {"tuned": options.tune, "megabytes": options.megabytes, "failures": failures}
    for name, outcome, peaks in outcomes({name: cases[name] for name in names if name in cases}, options):
        if isinstance(outcome, BenchmarkError):
            failures[name] = str(outcome)
            tqdm.write(f"{name}: FAILED: {outcome}", file=sys.stderr)
        else:
            comparisons.append(outcome)
            if name.partition(": ")[2] in MODELS:
                figures[f"{name} (images/s)"] = {key: options.batch / s for key, s in outcome.medians.items()}
            if peaks:
                figures[f"{name}, peak memory (MB)"] = {key: nbytes / 1e6 for key, nbytes in peaks.items()}
            times = ", ".join(f"{key} {seconds * 1e3:.3f} ms" for key, seconds in outcome.medians.items())
            tqdm.write(f"{name}: {times}", file=sys.stderr)
        if options.json:
            report(comparisons, figures, facts).save(options.json, options)
    figures |= first_result_figures(options) if FIRST_RESULT in names else {}
    whole = report(comparisons, figures, facts)
    if failures:
        print(whole.markdown(options))
        raise BenchmarkError(f"these cases failed: {'; '.join(failures)}")
    return whole
