"""Stridewise alone on many convolutions, each as a share of the machine's arithmetic or memory limit."""

import os
from argparse import ArgumentParser, Namespace
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np
from tqdm import tqdm

from benchmarks import chart, machine, shapes
from benchmarks.options import add_filter_option, chosen
from benchmarks.report import Report
from benchmarks.shares import LEAST_SECONDS, LEAST_SHARE, WORKS, Job, Outcome, measure
from benchmarks.worker import MALLOC_SETTINGS, environment, touch_heap


def jobs() -> dict[str, Job]:
    """Every case, under a name such as "groups of 6, last, weight gradient"."""
    return {
        f"{shape}, {layout}, {work}": Job(shape, layout, work, convolution, np.dtype(dtype))
        for dtype, convolutions in [("float32", shapes.FLOAT32), ("float64", shapes.FLOAT64)]
        for shape, convolution in convolutions.items()
        for layout, work in product(["first", "last"], WORKS)
    }


def measure_all(jobs: list[Job], options: Namespace) -> list[Outcome]:
    """Runs them in a new process, since malloc reads its settings only at the start."""
    os.environ.update(environment(options.threads) | MALLOC_SETTINGS)
    measure_one = partial(measure, threads=options.threads, rounds=options.rounds, seconds=options.seconds)
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=touch_heap) as process:
        return list(
            tqdm(process.map(measure_one, jobs), total=len(jobs), unit="case", leave=False, disable=None)
        )


def row(name: str, outcome: Outcome) -> dict[str, str]:
    return {
        "case": name,
        "share": f"{outcome.share:.0%}",
        "limit": outcome.limit,
        "time (ms)": f"{outcome.seconds * 1e3:.3f}",
        "peak (GFLOP/s)": f"{outcome.flop_rate / 1e9:.0f}",
        "copy (GB/s)": f"{outcome.byte_rate / 1e9:.0f}",
    }


def add_options(parser: ArgumentParser) -> None:
    add_filter_option(parser)
    parser.add_argument("--seconds", type=float, default=0.01, help="length of a case's turn (%(default)s)")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw the shares here")
    parser.set_defaults(rounds=5)


def run(options: Namespace) -> Report:
    cases = jobs()
    names = chosen(cases, options.filter)
    outcomes = measure_all([cases[name] for name in names], options)
    if options.plot:
        chart.plot(outcomes, options.plot, f"{machine.processor()}, {options.threads} threads")
    ranked = dict(sorted(zip(names, outcomes), key=lambda case: case[1].share))
    shares, cliffs = [outcome.share for outcome in outcomes], sum(outcome.is_cliff for outcome in outcomes)
    summary = {"cases": len(shares), "minimum": min(shares), "median": median(shares), "cliffs": cliffs}
    summary_row = {
        "cases": str(len(shares)),
        **{f"{key} share": f"{summary[key]:.0%}" for key in ["minimum", "median"]},
        f"over {LEAST_SECONDS * 1e6:.0f} µs and under {LEAST_SHARE:.0%}": str(cliffs),
    }
    data = [{"name": name, **asdict(outcome)} for name, outcome in ranked.items()]
    return Report(
        [[row(*case) for case in ranked.items()], [summary_row]], {"cases": data, "summary": summary}
    )
