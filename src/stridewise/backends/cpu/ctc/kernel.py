"""CTC's forward and backward variables. A task fills one sequence's, with vectors along its pairs."""

from __future__ import annotations

from ....lang.builder import Builder, Value, Variable
from ...shared.ctc import Team, TrellisArguments, fill_trellis
from ..launch import Tasks


def trellis(k: Builder, tasks: Tasks, schedule: tuple[bool, int], a: TrellisArguments) -> None:
    is_backward, lanes = schedule

    def pass_on(value: Value, carried: Variable) -> Value:
        before, carried.value = carried.value, value
        if is_backward:
            return value.shuffle(range(1, lanes + 1), before)
        return before.shuffle(range(lanes - 1, 2 * lanes - 1), value)

    with k.loop(tasks.first, tasks.end) as sequence:
        fill_trellis(k, Team(lanes, lanes, 0, pass_on), is_backward, a, sequence)
