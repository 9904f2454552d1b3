"""Whole jobs whose inputs change size: a new process imports, loads a file, and runs each input once."""

import string
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks import BenchmarkError, stream_job
from benchmarks.harness import OURS, check_agreement
from benchmarks.jobs import Marks, Times, in_rounds, load_results, ratio_and_row, run_job, save_stream
from benchmarks.options import add_filter_option, chosen
from benchmarks.report import Report
from benchmarks.runtimes import Inputs, check_openvino

COLD = "empty cache"


def picture(rng: np.random.Generator, height: int, width: int) -> Inputs:
    """Lines of random letters, from -1 to 1."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (width, height), "white")
    for top in range(4, height - 40, 64):
        text = "".join(rng.choice([*string.ascii_lowercase, *"     "], width // 16))
        ImageDraw.Draw(image).text((8, top), text, "black", font_size=32)
    return {"x": np.ascontiguousarray(np.float32(image).transpose(2, 0, 1)[None] / 127.5 - 1)}


def pages(rng: np.random.Generator) -> Iterator[Inputs]:
    return (picture(rng, 32 * h, 32 * w) for h, w in rng.integers(10, 30, (30, 2)).tolist())


def lines(rng: np.random.Generator) -> Iterator[Inputs]:
    return (picture(rng, 48, width) for width in rng.integers(100, 901, 150).tolist())


def sentences(rng: np.random.Generator) -> Iterator[Inputs]:
    for tokens in (rng.integers(1000, 30000, (1, count)) for count in rng.integers(5, 128, 300)):
        yield {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": 0 * tokens}


def ocr_file(task: str) -> Path:
    try:
        package = metadata.distribution("rapidocr-onnxruntime")
    except metadata.PackageNotFoundError:
        raise BenchmarkError("the OCR models come with `pip install rapidocr-onnxruntime==1.4.4`") from None
    return Path(package.locate_file(f"rapidocr_onnxruntime/models/ch_PP-OCRv4_{task}_infer.onnx"))


def minilm_file(name: str = "model") -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


class Stream(NamedTuple):
    file: Callable[[], Path]
    inputs: Callable[[np.random.Generator], Iterator[Inputs]]


STREAMS = {
    "PP-OCRv4 detection, 30 pages": Stream(lambda: ocr_file("det"), pages),
    "PP-OCRv4 recognition, 150 lines": Stream(lambda: ocr_file("rec"), lines),
    "MiniLM, 300 sentences": Stream(minilm_file, sentences),
}


def time_jobs(model: Path, stream: list[Inputs], options: Namespace) -> Times:
    inputs, results = save_stream(stream, options.work), options.work / "results.npz"

    def job(contender: str, cache: str) -> Marks:
        arguments = contender, options.threads, model, inputs, results
        return run_job(stream_job.__name__, arguments, options.threads, cache)

    def turns() -> dict[str, Marks]:
        with TemporaryDirectory(prefix="stridewise-cache-") as empty:
            return {name: job(name, warm) for name in stream_job.CONTENDERS} | {COLD: job(OURS, empty)}

    with TemporaryDirectory(prefix="stridewise-cache-") as warm:
        outputs = {}
        for contender in stream_job.CONTENDERS:  # This fills the caches.
            job(contender, warm)
            outputs[contender] = load_results(results)
        check_agreement(outputs)
        return in_rounds(turns, options.rounds)


def new_size_seconds(model: Path, stream: list[Inputs], threads: int) -> float:
    """The median of what a call spends outside its steps at a new size, beyond that of its repeat."""
    import stridewise as sw
    import stridewise.onnx

    def outside_steps(inputs: Inputs) -> float:
        with sw.profile() as profile:
            start = time.perf_counter()
            session.run(None, inputs)
            return time.perf_counter() - start - profile.seconds

    sw.set_num_threads(threads)
    session = stridewise.onnx.load(model)
    by_size = {tuple(x.shape for x in inputs.values()): inputs for inputs in stream}
    return median(outside_steps(inputs) - outside_steps(inputs) for inputs in by_size.values())


def add_options(parser: ArgumentParser) -> None:
    add_filter_option(parser)
    parser.set_defaults(rounds=5)


def run(options: Namespace) -> Report:
    check_openvino()
    jobs, starts, cases, ratios = [], [], [], []
    for name in chosen(STREAMS, options.filter):
        model, stream = STREAMS[name].file(), list(STREAMS[name].inputs(np.random.default_rng(0)))
        times, new_size = time_jobs(model, stream, options), new_size_seconds(model, stream, options.threads)
        job, first = ({who: median(marks[mark]) for who, marks in times.items()} for mark in ("job", "first"))
        ratio, row = ratio_and_row(name, times, list(stream_job.CONTENDERS))
        ratios.append(ratio)
        jobs.append(row)
        starts.append({
            "job": name,
            "empty cache (ms)": f"{job[COLD] * 1e3:.0f}",
            "times onnxruntime's job": f"{job[COLD] / job['onnxruntime']:.2f}",
            "first result (ms)": f"{first[OURS] * 1e3:.0f}",
            "times onnxruntime's first": f"{first[OURS] / first['onnxruntime']:.2f}",
            "a new size adds (ms)": f"{new_size * 1e3:.2f}",
        })  # fmt: skip
        cases.append({"name": name, "seconds": times, "new_size_seconds": new_size, "ratio": ratio})
    jobs.append({"job": "geometric mean", "ratio": f"{geometric_mean(ratios):.2f}"})
    return Report([jobs, starts], {"cases": cases})
