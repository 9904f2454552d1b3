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

from benchmarks import BenchmarkError, package_job
from benchmarks.harness import OURS, TOLERANCE, relative_error
from benchmarks.jobs import Marks, Times, in_rounds, load_results, ratio_and_row, run_job, save_stream
from benchmarks.options import add_filter_option, chosen, count
from benchmarks.package_inputs import (
    kokoro_files,
    page,
    photograph,
    piper_files,
    rapidocr_files,
    sentence,
    speech,
    yolo_files,
)
from benchmarks.package_job import CONTENDERS
from benchmarks.report import Report

# No telemetry, no check for updates, and no download or install of their own.
OFFLINE = {"ORT_DISABLE_TELEMETRY": "1", "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}


def spectrogram(sound: np.ndarray) -> np.ndarray:
    """What is heard. ONNX Runtime's own samples move by more than the tolerance with its optimiser."""
    frames = np.lib.stride_tricks.sliding_window_view(sound, 1024)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(1024)))


class Job(NamedTuple):
    load: Callable[..., object]  # In `package_job`.
    module: str
    inputs: int
    make_input: Callable[[np.random.Generator], object]
    files: Callable[[Path], Iterable[Path]] = lambda work: ()
    compared_as: Callable[[np.ndarray], np.ndarray] = np.asarray
    tolerance: float = TOLERANCE


# With and without its optimiser, ONNX Runtime's own spectrograms differ by up to 2e-4 of their largest value
# for Piper, and by 0.03 for Kokoro, which takes the phase of frequencies that hold only rounding error.
PIPER_TOLERANCE, KOKORO_TOLERANCE = 5e-4, 0.1

JOBS = {
    "RapidOCR, 4 pages": Job(package_job.rapidocr, "rapidocr", 4, page, rapidocr_files),
    "silero-vad, 8 minutes in steps of 32 ms": Job(
        package_job.silero_vad, "silero_vad", 8, lambda rng: speech(rng, 50, 70)
    ),
    "faster-whisper's voice detector, 3 times 10 minutes": Job(
        package_job.faster_whisper, "faster_whisper", 3, lambda rng: speech(rng, 570, 630)
    ),
    "Piper, 30 sentences": Job(
        package_job.piper, "piper", 30, sentence, piper_files, spectrogram, PIPER_TOLERANCE
    ),
    "Kokoro, 5 sentences": Job(
        package_job.kokoro, "kokoro_onnx", 5, sentence, kokoro_files, spectrogram, KOKORO_TOLERANCE
    ),
    "YOLO11n with suppression, 80 photographs": Job(
        package_job.yolo, "ultralytics", 80, photograph, yolo_files
    ),
}


def check_answer(job: Job, ours: np.ndarray, theirs: np.ndarray) -> float:
    """Texts, classes, times and lengths must be equal. For floats it returns `relative_error`."""
    if not theirs.size:
        raise BenchmarkError("onnxruntime finds nothing in these inputs, so there is nothing to compare")
    is_float = theirs.dtype.kind == "f"
    if ours.shape != theirs.shape or not (is_float or np.array_equal(ours, theirs)):
        raise BenchmarkError(f"{OURS} answers\n{ours}\nand onnxruntime\n{theirs}")
    error = relative_error(job.compared_as(ours), job.compared_as(theirs)) if is_float else 0.0
    if not error <= job.tolerance:  # Written so that a NaN fails.
        raise BenchmarkError(f"the answers differ by {error:.1e}, and the limit is {job.tolerance:.0e}")
    return error


def measure(job: Job, options: Namespace) -> tuple[float, Times]:
    if not find_spec(job.module):
        raise BenchmarkError(f"{job.module} is missing: pip install --no-deps -r benchmarks/packages.txt")
    rng, results = np.random.default_rng(0), options.work / "results.npz"
    stream = [job.make_input(rng) for _ in range(job.inputs)[: options.inputs]]
    arguments = job.load.__name__, save_stream(stream, options.work), results, *job.files(options.work)

    with TemporaryDirectory(prefix="stridewise-cache-") as cache:

        def turn(contender: str) -> Marks:
            return run_job(package_job.__name__, [contender, *arguments], options.threads, cache)

        answers = []
        for contender in CONTENDERS:  # This fills the cache.
            turn(contender)
            answers.append(load_results(results))
        error = max(check_answer(job, ours, theirs) for ours, theirs in zip(*answers))
        rounds = 0 if options.check else options.rounds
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
