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
from benchmarks.options import add_filter_option, chosen
from benchmarks.report import Report
from benchmarks.shares import LEAST_RATIO, Job, Outcome, measure
from benchmarks.worker import Worker

LAYOUTS = ["first", "last"]


def jobs() -> dict[str, Job]:
    """Every case, under a name such as "groups of 6, last, weight gradient"."""
    convolutions = [
        (shape, layout, ConvolutionCall(convolution, layout == "last", work, np.dtype(dtype)))
        for dtype, listed in [("float32", shapes.FLOAT32), ("float64", shapes.FLOAT64)]
        for (shape, convolution), layout, work in product(listed.items(), LAYOUTS, WORKS)
    ]
    resamplings = [
        (shape, layout, ResamplingCall(resampling, layout == "last", work))
        for (shape, resampling), layout, work in product(shapes.RESAMPLINGS.items(), LAYOUTS, WORKS[:2])
    ]
    return {
        f"{shape}, {layout}, {call.work}": Job(shapes.family(shape), layout, call)
        for shape, layout, call in convolutions + resamplings
    }


def measure_all(cases: dict[str, Job], options: Namespace) -> dict[str, Outcome]:
    outcomes = {}
    with Worker(OURS, options.threads) as ours, Worker("pytorch", options.threads) as pytorch:
        for name, job in tqdm(cases.items(), unit="case", leave=False, disable=None):
            try:
                outcomes[name] = measure(job, ours, pytorch, options)
            except BenchmarkError as error:
                raise BenchmarkError(f"{name}: {error}") from None
    return outcomes


def loss_row(name: str, outcome: Outcome) -> dict[str, str]:
    return {
        f"call under {LEAST_RATIO}": name,
        f"{OURS} (ms)": f"{outcome.seconds * 1e3:.3f}",
        "pytorch (ms)": f"{outcome.pytorch_seconds * 1e3:.3f}",
        "ratio": f"{outcome.ratio:.3f}",
    }


def summarise(outcomes: list[Outcome]) -> dict[str, float]:
    ratios = [outcome.ratio for outcome in outcomes]
    return {
        "calls": len(outcomes),
        "geometric_mean_ratio": geometric_mean(ratios),
        "least_ratio": min(ratios),
        "losses": sum(outcome.is_loss for outcome in outcomes),
        "median_share": median(outcome.share for outcome in outcomes),
    }


def summary_row(family: str, summary: dict[str, float]) -> dict[str, str]:
    return {
        "family": family,
        "calls": str(summary["calls"]),
        "geometric mean": f"{summary['geometric_mean_ratio']:.2f}",
        "least ratio": f"{summary['least_ratio']:.2f}",
        f"under {LEAST_RATIO}": str(summary["losses"]),
        "median share": f"{summary['median_share']:.0%}",
    }


def report(outcomes: dict[str, Outcome]) -> Report:
    """A table of the families, and one of the losses. The JSON has every call."""
    families: dict[str, list[Outcome]] = {}
    for outcome in outcomes.values():
        families.setdefault(outcome.family, []).append(outcome)
    summaries = {name: summarise(own) for name, own in (families | {"all": [*outcomes.values()]}).items()}
    ranked = sorted(outcomes.items(), key=lambda case: case[1].ratio)
    losses = [loss_row(name, outcome) for name, outcome in ranked if outcome.is_loss]
    data = {"cases": [{"name": name, **asdict(outcome)} for name, outcome in ranked], "summaries": summaries}
    return Report([[summary_row(*family) for family in summaries.items()], losses], data)


def add_options(parser: ArgumentParser) -> None:
    add_filter_option(parser)
    add = parser.add_argument
    add("--seconds", type=float, default=0.01, help="length of one contender's turn (%(default)s)")
    add("--plot", type=Path, metavar="FILE.png", help="also draw the ratios and shares here")
    parser.set_defaults(rounds=5)


def run(options: Namespace) -> Report:
    cases = jobs()
    outcomes = measure_all({name: cases[name] for name in chosen(cases, options.filter)}, options)
    if options.plot:
        chart.plot(list(outcomes.values()), options.plot, f"{machine.processor()}, {options.threads} threads")
    return report(outcomes)
