"""Many convolutions, pools and resizings, each beside PyTorch and as a share of the machine's limit."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
from tqdm import tqdm

from benchmarks import BenchmarkError, chart, machine, shapes
from benchmarks.calls import WORKS, ConvolutionCall, ResamplingCall
from benchmarks.harness import OURS
from benchmarks.options import add_filter_option, chosen, count
from benchmarks.report import Report
from benchmarks.shares import LEAST_RATIO, LEAST_SECONDS, LEAST_SHARE, Job, Outcome, measure
from benchmarks.worker import Worker

LAYOUTS = ["first", "last"]


def jobs() -> dict[str, Job]:
    """Every case, under a name such as "groups of 6, last, weight gradient"."""
    convolutions = [
        Job(shape, layout, ConvolutionCall(convolution, layout == "last", work, np.dtype(dtype)))
        for dtype, listed in [("float32", shapes.FLOAT32), ("float64", shapes.FLOAT64)]
        for (shape, convolution), layout, work in product(listed.items(), LAYOUTS, WORKS)
    ]
    resamplings = [
        Job(shape, layout, ResamplingCall(resampling, layout == "last", work))
        for (shape, resampling), layout, work in product(shapes.RESAMPLINGS.items(), LAYOUTS, WORKS[:2])
    ]
    return {f"{job.shape}, {job.layout}, {job.call.work}": job for job in convolutions + resamplings}


def measure_all(cases: dict[str, Job], options: Namespace) -> dict[str, Outcome]:
    outcomes = {}
    with Worker(OURS, options.threads) as ours, Worker("pytorch", options.threads) as pytorch:
        for name, job in tqdm(cases.items(), unit="case", leave=False, disable=None):
            try:
                outcomes[name] = measure(job, ours, pytorch, options)
            except BenchmarkError as error:
                raise BenchmarkError(f"{name}: {error}") from None
    return outcomes


def row(name: str, outcome: Outcome) -> dict[str, str]:
    return {
        "case": name,
        "ratio": f"{outcome.ratio:.2f}",
        f"{OURS} (ms)": f"{outcome.seconds * 1e3:.3f}",
        "pytorch (ms)": f"{outcome.pytorch_seconds * 1e3:.3f}",
        "share": f"{outcome.share:.0%}",
        "limit": outcome.limit,
    }


def summarise(outcomes: list[Outcome]) -> dict[str, float]:
    ratios, shares = [outcome.ratio for outcome in outcomes], [outcome.share for outcome in outcomes]
    return {
        "cases": len(outcomes),
        "geometric_mean_ratio": geometric_mean(ratios),
        "minimum_ratio": min(ratios),
        "losses": sum(ratio < LEAST_RATIO for ratio in ratios),
        "minimum": min(shares),
        "median": median(shares),
        "cliffs": sum(outcome.is_cliff for outcome in outcomes),
    }


def summary_row(summary: dict[str, float]) -> dict[str, str]:
    return {
        "cases": str(summary["cases"]),
        "geometric mean ratio": f"{summary['geometric_mean_ratio']:.2f}",
        "minimum ratio": f"{summary['minimum_ratio']:.2f}",
        f"under {LEAST_RATIO}": str(summary["losses"]),
        **{f"{key} share": f"{summary[key]:.0%}" for key in ["minimum", "median"]},
        f"over {LEAST_SECONDS * 1e6:.0f} µs and under {LEAST_SHARE:.0%}": str(summary["cliffs"]),
    }


def add_options(parser: ArgumentParser) -> None:
    add_filter_option(parser)
    add = parser.add_argument
    add("--seconds", type=float, default=0.01, help="length of one contender's turn (%(default)s)")
    add("--worst", type=count, default=20, help="ratios to print; the JSON has them all (%(default)s)")
    add("--plot", type=Path, metavar="FILE.png", help="also draw the shares here")
    parser.set_defaults(rounds=5)


def run(options: Namespace) -> Report:
    cases = jobs()
    outcomes = measure_all({name: cases[name] for name in chosen(cases, options.filter)}, options)
    if options.plot:
        chart.plot(list(outcomes.values()), options.plot, f"{machine.processor()}, {options.threads} threads")
    ranked, summary = (
        sorted(outcomes.items(), key=lambda case: case[1].ratio),
        summarise([*outcomes.values()]),
    )
    tables = [[row(*case) for case in ranked[: options.worst]], [summary_row(summary)]]
    data = [{"name": name, **asdict(outcome)} for name, outcome in ranked]
    return Report(tables, {"cases": data, "summary": summary})
