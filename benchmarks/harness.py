"""Sets contenders against each other: checks that they agree, then times them in turns."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from statistics import median

import numpy as np
from tqdm import tqdm

from benchmarks import BenchmarkError
from benchmarks.options import chosen
from benchmarks.worker import Contender, Worker

OURS = "stridewise"
TOLERANCE = 1e-4  # Of the largest value.

# A case makes the files that it needs and returns its contenders by name. It is called only if chosen.
Case = Callable[[], dict[str, Contender]]
# Takes each contender's results, and gives its error or raises.
Check = Callable[[Mapping[str, tuple[np.ndarray, ...]]], dict[str, float]]


@dataclass(frozen=True)
class Comparison:
    """The outcome of one case."""

    name: str
    times: dict[str, list[list[float]]]  # Seconds, by contender, round and call.
    errors: dict[str, float]  # Each contender's distance from the reference, as in `relative_error`.

    @property
    def medians(self) -> dict[str, float]:
        return {name: median(chain(*rounds)) for name, rounds in self.times.items()}

    @property
    def round_medians(self) -> dict[str, list[float]]:
        return {name: [median(calls) for calls in rounds] for name, rounds in self.times.items()}

    @property
    def fastest_peer(self) -> str | None:
        return min(self.times.keys() - {OURS}, key=self.medians.get, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's median time over ours, if both sides ran."""
        if OURS not in self.times or not self.fastest_peer:
            return None
        return self.medians[self.fastest_peer] / self.medians[OURS]

    @property
    def round_ratios(self) -> list[float]:
        if self.ratio is None:
            return []
        rounds = zip(self.round_medians[self.fastest_peer], self.round_medians[OURS])
        return [theirs / ours for theirs, ours in rounds]


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, as a share of the largest expected value."""
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def check_agreement(
    results: Mapping[str, tuple[np.ndarray, ...]], peer_tolerance: float = TOLERANCE
) -> dict[str, float]:
    """Holds every result against the reference, which is the first peer's, and returns the errors."""
    reference = next((name for name in results if name != OURS), OURS)
    shapes = {name: [array.shape for array in arrays] for name, arrays in results.items()}
    errors = {}
    for name, arrays in results.items():
        if shapes[name] != shapes[reference]:
            raise BenchmarkError(f"{name} gives shapes {shapes[name]}, and {reference} {shapes[reference]}")
        errors[name] = float(np.max(list(map(relative_error, arrays, results[reference]))))
        limit = TOLERANCE if name == OURS else peer_tolerance
        if not errors[name] <= limit:  # Written so that a NaN fails.
            raise BenchmarkError(
                f"{name} differs from {reference} by {errors[name]:.1e} of the largest value, "
                f"and the limit is {limit:.0e}"
            )
    return errors


def compare(
    name: str,
    case: Case,
    options: Namespace,
    check: Check,
    worker_for: Callable[[str], Worker],
    progress: tqdm,
) -> Comparison:
    contenders = {key: contender for key, contender in case().items() if key in options.contenders}
    if not contenders:
        raise BenchmarkError("none of the chosen contenders runs this case: leave it out with --filter")
    workers = list(map(worker_for, contenders))
    results = {worker.name: worker.load(contenders[worker.name]) for worker in workers}
    errors = check(results)
    times = {key: [] for key in contenders}
    for _ in range(options.rounds):
        for worker in workers:
            times[worker.name].append(worker.take_turn(options.seconds))
        workers.append(workers.pop(0))  # Another goes first in the next round.
        progress.update()
    return Comparison(name, times, errors)


def compare_all(
    cases: Mapping[str, Case], options: Namespace, check: Check | None = None
) -> list[Comparison]:
    """Runs the cases that pass the filter. By default their results must agree."""
    check = check or partial(check_agreement, peer_tolerance=getattr(options, "peer_tolerance", TOLERANCE))
    names = chosen(cases, options.filter)
    comparisons = []
    with (
        tqdm(total=len(names) * options.rounds, unit="round", leave=False, disable=None) as progress,
        ExitStack() as stack,
    ):
        worker_for = cache(lambda key: stack.enter_context(Worker(key, options.threads)))
        for name in names:
            progress.set_description(name)
            try:
                comparisons.append(compare(name, cases[name], options, check, worker_for, progress))
            except BenchmarkError as error:
                raise BenchmarkError(f"{name}: {error}") from None
    return comparisons
