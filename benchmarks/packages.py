"""Whole jobs in packages that use ONNX Runtime, unchanged: on that, and after `replace_onnxruntime()`.

They need `pip install --no-deps -r benchmarks/packages.txt`.
"""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks import BenchmarkError, package_inputs, package_job
from benchmarks.harness import OURS, check_agreement
from benchmarks.jobs import Marks, Times, in_rounds, load_results, ratio_and_row, run_job, save_stream
from benchmarks.options import add_filter_option, chosen, count
from benchmarks.package_inputs import page, photograph, sentence, speech
from benchmarks.package_job import CONTENDERS
from benchmarks.report import Report

# No telemetry, no check for updates, and no download or install of their own.
OFFLINE = {"ORT_DISABLE_TELEMETRY": "1", "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}


class Job(NamedTuple):
    load: Callable[..., object]  # In `package_job`.
    module: str
    inputs: int
    make_input: Callable[[np.random.Generator], object]
    files: Callable[[Path], Iterable[Path]] = lambda work: ()


JOBS = {
    "RapidOCR, 4 pages": Job(package_job.rapidocr, "rapidocr", 4, page, package_inputs.rapidocr_files),
    "silero-vad, 8 minutes in steps of 32 ms": Job(
        package_job.silero_vad, "silero_vad", 8, lambda rng: speech(rng, 50, 70)
    ),
    "faster-whisper's voice detector, 3 times 10 minutes": Job(
        package_job.faster_whisper, "faster_whisper", 3, lambda rng: speech(rng, 570, 630)
    ),
    "Piper, 30 sentences": Job(
        package_job.piper, "piper", 30, lambda rng: sentence(rng, 3, 20), package_inputs.piper_files
    ),
    "Kokoro, 5 sentences": Job(
        package_job.kokoro, "kokoro_onnx", 5, lambda rng: sentence(rng, 3, 14), package_inputs.kokoro_files
    ),
    "YOLO11n with suppression, 80 photographs": Job(
        package_job.yolo, "ultralytics", 80, photograph, package_inputs.yolo_files
    ),
}


def check_answers(answers: dict[str, tuple[np.ndarray, ...]]) -> float:
    """Texts, classes and times must be equal. Returns how far our floats lie from ONNX Runtime's."""
    for ours, theirs in zip(*answers.values()):
        if not theirs.size:
            raise BenchmarkError("ONNX Runtime finds nothing in these inputs, so there is nothing to compare")
        if theirs.dtype.kind != "f" and not np.array_equal(ours, theirs):
            raise BenchmarkError(f"{OURS} answers\n{ours}\nand onnxruntime\n{theirs}")
    floats = {who: tuple(x for x in arrays if x.dtype.kind == "f") for who, arrays in answers.items()}
    return check_agreement(floats)[OURS] if floats[OURS] else 0.0


def measure(job: Job, options: Namespace) -> tuple[float, Times]:
    if not find_spec(job.module):
        raise BenchmarkError(f"{job.module} is missing: pip install --no-deps -r benchmarks/packages.txt")
    rng, results = np.random.default_rng(0), options.work / "results.npz"
    stream = [job.make_input(rng) for _ in range(job.inputs)[: options.inputs]]
    arguments = job.load.__name__, save_stream(stream, options.work), results, *job.files(options.work)

    with TemporaryDirectory(prefix="stridewise-cache-") as cache:

        def turn(contender: str) -> Marks:
            return run_job(package_job.__name__, [contender, *arguments], options.threads, cache)

        answers = {}
        for contender in CONTENDERS:  # This fills the cache.
            turn(contender)
            answers[contender] = load_results(results)
        error, rounds = check_answers(answers), 0 if options.check else options.rounds
        return error, in_rounds(lambda: {contender: turn(contender) for contender in CONTENDERS}, rounds)


def add_options(parser: ArgumentParser) -> None:
    add_filter_option(parser)
    parser.add_argument("--check", action="store_true", help="only compare the answers")
    parser.add_argument("--inputs", type=count, metavar="N", help="cut each job short, after so many inputs")
    parser.set_defaults(rounds=5)


def run(options: Namespace) -> Report:
    options.work = options.work.resolve()
    # The packages give no count of their own, or 1, and ONNX Runtime would take the machine's cores.
    threads = {"ORT_INTRA_OP_NUM_THREADS": str(options.threads)}
    os.environ.update(OFFLINE | threads, YOLO_CONFIG_DIR=str(options.work))
    rows, cases, failures = [], [], []
    for name in chosen(JOBS, options.filter):
        try:
            error, times = measure(JOBS[name], options)
        except BenchmarkError as failure:
            failures.append(f"{name}: {failure}")
            continue
        ratio, row = ratio_and_row(name, times, CONTENDERS) if times else (None, {"job": name})
        rows.append(row | {"difference": f"{error:.0e}"})
        cases.append({"name": name, "seconds": times, "relative_error": error, "ratio": ratio})
    if failures:
        raise BenchmarkError("\n".join(failures))
    if not options.check:
        rows.append({"job": "geometric mean", "ratio": f"{geometric_mean(x['ratio'] for x in cases):.2f}"})
    return Report([rows], {"cases": cases})
