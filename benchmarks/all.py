"""Every suite that a CPU can run.

It writes their JSON, redraws the charts and can refresh the manual's tables.
"""

import json
import os
import re
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from benchmarks import BenchmarkError, machine, overview
from benchmarks.models import DEFAULT_MODELS
from benchmarks.onnx import OTHER_TASKS, TEN_OTHERS
from benchmarks.options import add_filter_option, chosen
from benchmarks.report import Report

DOCS = Path(__file__).parents[1] / "docs"


class Run(NamedTuple):
    arguments: str
    rounds: int
    environment: tuple[tuple[str, str], ...] = ()
    needs: str = ""  # A feature of the CPU, by LLVM's name. Without it the run is left out.


HEADLINE = " ".join(DEFAULT_MODELS)
# ONNX Runtime has no switch that holds it to an instruction set.
AVX2 = (("STRIDEWISE_ISA", "avx2"), ("ONEDNN_MAX_CPU_ISA", "AVX2"))
RUNS = {
    "headline": Run(f"onnx {HEADLINE} --memory", 31),
    "networks": Run(f"onnx {' '.join(TEN_OTHERS + OTHER_TASKS)}", 7),
    "torch-compile": Run("torch_compile", 15),
    "streams": Run("streams", 5),
    "packages": Run("packages", 5),
    "precision": Run("precision", 7),
    "attention": Run("attention", 5),
    "idioms": Run("idioms", 5),
    "autocast": Run(
        "training mobilenetv2_100 efficientnet_b0 mlp --autocast --no-memory", 3, needs="avx512bf16"
    ),
    "batch-16": Run(f"onnx {HEADLINE} --batch 16", 3),
    "one-thread": Run(f"onnx {HEADLINE} --threads 1", 7),
    "avx2": Run(f"onnx {HEADLINE} --contenders stridewise,openvino", 7, AVX2, needs="avx512f"),
    "training": Run("training", 3),
    "convolutions": Run("operations --seconds 0.04", 5),
    "memory": Run("memory --seconds 0.04", 5),
    "sweep": Run("sweep --plot {charts}/sweep.png", 3),
    "small": Run("small", 7),
    "startup": Run("startup", 5),
    "contention": Run("contention", 5),
    "growth": Run("growth", 3),
    "scaling": Run("scaling", 15),
    "audio": Run("audio", 7),
    "jax": Run("jax", 3),
    "opencl": Run("opencl", 3),
}


def add_options(parser: ArgumentParser) -> None:
    add_filter_option(parser)
    add = parser.add_argument
    add("--results", type=Path, default=Path("results"), metavar="DIR", help="for the JSON (%(default)s)")
    add(
        "--publish",
        action="store_true",
        help="put the tables into docs/performance.md, and the charts beside it",
    )
    parser.set_defaults(rounds=None)  # Each run has a number that suits it.


def measure(name: str, options: Namespace) -> str:
    """Runs one in a process of its own, and returns its report."""
    suite, *arguments = RUNS[name].arguments.split()
    arguments = [argument.format(charts=charts(options)) for argument in arguments]
    common = {"threads": options.threads, "rounds": options.rounds or RUNS[name].rounds, "work": options.work}
    flags = [
        f"--{flag}={value}" for flag, value in (common | {"json": options.results / f"{name}.json"}).items()
    ]
    command = [sys.executable, "-m", "benchmarks", suite, *flags, *arguments]
    done = subprocess.run(
        command, env=os.environ | dict(RUNS[name].environment), stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        raise BenchmarkError(f"the run {name!r} ended with status {done.returncode}")
    return done.stdout


def charts(options: Namespace) -> Path:
    return DOCS if options.publish else options.results


def publish(name: str, report: str) -> None:
    """Replaces what stands between the page's two comments that name the run."""
    page, tables = DOCS / "performance.md", (part for part in report.split("\n\n") if part.startswith("|"))
    text = re.sub(r"-{3,}", "--", re.sub(r" +", " ", "\n\n".join(tables)))
    text += f"\n\nMeasured on {machine.processor()}."
    between = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: f"{text}\n", page.read_text("utf-8")), "utf-8")


def run(options: Namespace) -> Report:
    outcomes, failures = [], []
    for name in (progress := tqdm(chosen(RUNS, options.filter), unit="suite", disable=None)):
        progress.set_description(name)
        if (needs := RUNS[name].needs) and needs not in machine.features():
            outcomes.append({"run": name, "figures": f"none: it needs a CPU with {needs}"})
            continue
        try:
            report = measure(name, options)
        except BenchmarkError as error:  # A missing peer must not lose the other runs.
            failures.append(str(error))
            continue
        progress.write(f"## {name}\n\n{report}")
        outcomes.append({"run": name, "figures": str(options.results / f"{name}.json")})
        if options.publish:
            publish(name, report)
    saved = {path.stem: json.loads(path.read_text()) for path in options.results.glob("*.json")}
    if saved.keys() >= set(overview.RUNS):
        overview.plot(saved, charts(options) / "speed.png")
    if failures:
        raise BenchmarkError("; ".join(failures))
    return Report([outcomes], {"runs": outcomes})
