"""How much slower EfficientNet-B0 gets with four times more threads than cores, or beside a second copy."""

import multiprocessing
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.synchronize import Event
from statistics import mean, median

import numpy as np
from tqdm import trange

from benchmarks import BenchmarkError, networks
from benchmarks.report import Report, span
from benchmarks.worker import take_turn

MODEL = "efficientnet_b0"
ALONE = "alone"
CROWDING = 4
START_SECONDS = 120


def forward(threads: int) -> Callable[[], np.ndarray]:
    import stridewise.models

    stridewise.set_num_threads(threads)
    model, images = stridewise.models.load(MODEL, "random"), networks.images(1)
    model(images)
    return lambda: model(images)


def second_copy(threads: int, is_ready: Event, is_wanted: Event) -> None:
    call = forward(threads)
    is_ready.set()
    while is_wanted.wait():
        call()


@contextmanager
def running(is_wanted: Event) -> Iterator[None]:
    is_wanted.set()
    yield
    is_wanted.clear()


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=0.3, help="length of one turn (%(default)s)")


def run(options: Namespace) -> Report:
    import stridewise as sw

    call, context = forward(options.threads), multiprocessing.get_context("spawn")
    is_ready, is_wanted = context.Event(), context.Event()
    context.Process(target=second_copy, args=(options.threads, is_ready, is_wanted), daemon=True).start()
    if not is_ready.wait(START_SECONDS):
        raise BenchmarkError("the second copy did not start")
    cases = {
        ALONE: (options.threads, False),
        f"{CROWDING} times the threads": (CROWDING * options.threads, False),
        "beside a second copy": (options.threads, True),
    }
    # A turn counts by its mean, since the calls that lose their core for a time slice may be few.
    turns = {name: [] for name in cases}
    for _ in trange(options.rounds, unit="round", leave=False, disable=None):
        for name, (threads, has_company) in cases.items():
            sw.set_num_threads(threads)
            with running(is_wanted) if has_company else nullcontext():
                turns[name].append(mean(take_turn(call, options.seconds)))
    table = [
        {
            "case": name,
            "time (ms)": f"{median(seconds) * 1e3:.2f}",
            "over alone": f"{median(seconds) / median(turns[ALONE]):.2f}",
            "by round": span(np.divide(seconds, turns[ALONE]), 2),
        }
        for name, seconds in turns.items()
    ]
    return Report([table], {"model": MODEL, "round_mean_seconds": turns})
