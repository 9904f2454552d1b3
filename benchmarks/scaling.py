"""An estimate, from one thread's times and the plans' tasks, of how networks scale to many cores."""

from argparse import ArgumentParser, Namespace
from math import ceil
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks import networks
from benchmarks.models import DEFAULT_MODELS
from benchmarks.options import count
from benchmarks.report import Report

CORES = [2, 8, 16, 64]
# Assumed, as for a server of several dies. A shared step takes about ten transfers of a cache line to start
# and end, and then a thread looks at each other thread's share for work to steal.
START_SECONDS, LOOK_SECONDS = 1e-6, 50e-9
# Assumed: weights come from memory or a far cache, which give all the cores so many bytes a second.
SHARED_BYTES_A_SECOND = 200e9


class StepCost(NamedTuple):
    name: str
    seconds: float  # On one thread.
    tasks: int  # 1 for a step that is too small to share.
    weight_bytes: int

    def on(self, cores: int) -> float:
        if self.tasks == 1:
            return self.seconds
        longest = self.seconds * ceil(self.tasks / cores) / self.tasks
        return max(longest, self.weight_bytes / SHARED_BYTES_A_SECOND) + START_SECONDS + LOOK_SECONDS * cores


def step_costs(name: str, batch: int, calls: int) -> list[StepCost]:
    import stridewise as sw
    import stridewise.models
    from stridewise.backends.cpu.runtime import linking
    from stridewise.runtime.plan_store import PlanStore

    sw.set_num_threads(1)
    model, x, times = stridewise.models.load(name, "random"), networks.images(batch), []
    planned_anew = mock.patch.object(PlanStore, "find", return_value=None)
    with planned_anew, mock.patch.object(linking, "link", wraps=linking.link) as link:
        model(x)
    for _ in range(calls):
        with sw.profile() as profile:
            model(x)
        times.append([step.seconds for step in profile.steps])
    plan, launches = link.call_args.args
    return [
        StepCost(
            step.name,
            seconds,
            launch.tasks if linking.is_shared(step) else 1,
            sum(array.nbytes for array in step.inputs if array.buffer.kind == "constant"),
        )
        for step, launch, seconds in zip(plan.steps, launches, np.min(times, 0), strict=True)
    ]


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", default=DEFAULT_MODELS, metavar="MODEL", help="any of stridewise.models.names()")
    add("--batch", type=count, default=1, help="images in each call (%(default)s)")


def run(options: Namespace) -> Report:
    rows, data = [], {}
    for name in options.models:
        steps = step_costs(name, options.batch, options.rounds)
        alone = sum(step.seconds for step in steps)
        gains = {cores: alone / sum(step.on(cores) for step in steps) for cores in CORES}
        serial = sum(step.seconds for step in steps if step.tasks == 1) / alone
        row = {"network": name, "steps": str(len(steps)), "in serial steps": f"{serial:.1%}"}
        rows.append(row | {f"{cores} cores": f"{gain:.1f}" for cores, gain in gains.items()})
        data[name] = {"estimated_speedups": gains, "steps": [step._asdict() for step in steps]}
    return Report([rows], data)
